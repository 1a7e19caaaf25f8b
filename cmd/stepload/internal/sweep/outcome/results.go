// Package outcome presents the results of a sweep: as one table, as plots, and as a
// suite of its step logs.
package outcome

import (
	"fmt"
	"io"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report/page"
)

// Results hold a row for each point that is known so far. A search's points become
// known one at a time.
type Results struct {
	Rows     []Row
	Searches []Search
}

// Status says how far a point has got.
type Status string

const (
	Finished Status = "finished"
	Failed   Status = "failed"
	Waiting  Status = "not run"
)

// A Row is one point's result.
type Row struct {
	Point   plan.Point
	Status  Status
	Failure string

	Simulated bool
	Meets     bool   // the workload's objective, at a load that can be kept up
	Steps     string // the step log's slash-separated path in the sweep's folder, if it has one
	figures   []record.Figure
	tested    []record.Figure // those by which points are told apart
	warnings  []model.Warning
}

var overload = model.Warning{Kind: "overloaded", Message: "the latency was still growing, so the server cannot keep up this rate"}

// NewRow returns the row of a finished point, and keeps no reference to the summary.
func NewRow(p plan.Point, s *metrics.Summary) Row {
	row := Row{Point: p, Status: Finished, Simulated: s.Header.Simulated, Meets: s.Meets(s.Options.Attainment), figures: s.Totals()}
	row.warnings, row.tested = slices.Clone(s.Warnings), results.Tested(s)
	load := p.Options().Workload
	if load.Rate > 0 && load.RampTo == 0 {
		if scenario.Overloaded(s.Requests) {
			row.Meets, row.warnings = false, append(row.warnings, overload)
		} else {
			row.warnings = append(row.warnings, scenario.Unsteady(s)...)
		}
	}
	shown := *s // the table and the plots need the 99th percentile
	if len(s.Options.Percentiles) > 0 {
		shown.Options.Percentiles = append(slices.Clone(s.Options.Percentiles), 99)
	}
	for _, latency := range s.Latencies() {
		row.figures = append(row.figures, shown.Statistics(latency)...)
	}
	return row
}

func (r Row) figure(key string) model.Optional[float64] {
	f, ok := lo.Find(r.figures, func(f record.Figure) bool { return f.Key == key })
	return model.Optional[float64]{Value: f.Value, Known: ok}
}

// Count returns how many points have the status.
func (all *Results) Count(status Status) int {
	return lo.CountBy(all.Rows, func(r Row) bool { return r.Status == status })
}

// HasSteps reports whether any point has a step log, and so whether there is a suite.
func (all *Results) HasSteps() bool {
	return slices.ContainsFunc(all.Rows, func(r Row) bool { return r.Steps != "" })
}

func (all *Results) simulated() bool {
	return slices.ContainsFunc(all.Rows, func(r Row) bool { return r.Simulated })
}

// Verdict returns the error that the command ends with.
func (all *Results) Verdict() error {
	const again = "the same command runs what is missing"
	switch failed, waiting := all.Count(Failed), all.Count(Waiting); {
	case waiting > 0:
		return fmt.Errorf("stopped with %d of the points finished; %s", all.Count(Finished), again)
	case failed > 0:
		return fmt.Errorf("%d of %d points failed; %s", failed, len(all.Rows), again)
	}
	for _, s := range all.Searches {
		if s.Bracket.Met == 0 {
			return cli.Failedf("%s meets the SLO of %s at no rate that was tried", deployment(s.Point), s.Point.Workload.Name)
		}
	}
	return nil
}

// SuiteFile is the suite's name in the sweep's folder.
const SuiteFile = "suite.yaml"

// Files lists what Write may write or remove, as globs.
func Files() []string {
	return []string{page.File, "sweep.json", "sweep.csv", SuiteFile, "plots/sweep-*.png"}
}

// Write writes the page, the table, the plots and the suite into the sweep's folder.
func (all *Results) Write(dir string) error {
	files := page.Files{"sweep.csv": all.writeCSV, "sweep.json": page.JSON(all)}
	if all.HasSteps() {
		files[SuiteFile] = func(w io.Writer) error { return all.writeSuite(w, dir) }
	}
	return results.Write(dir, all.page(), files, "plots/sweep-*.png")
}

// deployment names a point's server, and its clock if that is locked.
func deployment(p plan.Point) string {
	if p.Clock == plan.Unlocked {
		return p.Server.Name
	}
	return fmt.Sprintf("%s at %s", p.Server.Name, p.Clock)
}
