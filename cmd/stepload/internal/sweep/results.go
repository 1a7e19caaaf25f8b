package sweep

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
)

// command is whose the files of a sweep are.
const command = "stepload sweep"

// Results are sweep.json, with a row for each point that is known so far. A search's points become known one at a time.
type Results struct {
	Schema      string       `json:"schema"`
	Points      []Row        `json:"points"`
	Searches    []search     `json:"searches"`
	Comparisons []comparison `json:"comparisons,omitempty"`
}

// Finished and the other two say how far a point has got.
const Finished, failed, waiting = "finished", "failed", "not run"

// A series is the points of one repeat that differ only in their load.
type series struct {
	Server   string `json:"server"`
	Clock    int    `json:"clock_mhz,omitempty"`
	Workload string `json:"workload"`
	Repeat   int    `json:"repeat"`
}

func seriesOf(p Point) series { return series{p.Server.Name, int(p.Clock), p.Workload.Name, p.Repeat} }

// deployment names the server, and its clock if that is locked.
func (s series) deployment() string {
	if s.Clock == 0 {
		return s.Server
	}
	return fmt.Sprintf("%s at %s", s.Server, Clock(s.Clock))
}

// name is the same in each repeat.
func (s series) name() string { return s.deployment() + ", " + s.Workload }

// A Row is one point's result.
type Row struct {
	Name string `json:"name"`
	series
	Rate        float64            `json:"rate,omitempty"`
	Concurrency int                `json:"concurrency,omitempty"`
	Status      string             `json:"status"`
	Error       string             `json:"error,omitempty"`
	Simulated   bool               `json:"simulated"`
	Steps       string             `json:"steps,omitempty"` // the step log's slash-separated path in the sweep's folder
	Warnings    model.Warnings     `json:"warnings,omitempty"`
	Figures     map[string]float64 `json:"figures"`

	point   Point
	meets   bool           // the workload's objective, at a load that can be kept up
	ordered record.Figures // as Figures
	tested  record.Figures // those by which points are told apart
}

func newRow(p Point) Row {
	load := p.Options().Workload
	return Row{Name: p.Name(), series: seriesOf(p), Rate: load.Rate, Concurrency: load.Concurrency, Status: waiting, Figures: map[string]float64{}, point: p}
}

// finish keeps no reference to the summary.
func (r *Row) finish(s *metrics.Summary) {
	steady := r.Rate > 0 && r.point.Options().Workload.RampTo == 0
	overloaded := steady && scenario.Overloaded(s.Requests)
	r.Status, r.Simulated, r.Warnings = Finished, s.Header.Simulated, slices.Clone(s.Warnings)
	r.meets, r.tested = s.Meets(s.Options.Attainment) && !overloaded, results.Tested(s)
	r.Warnings.AddIf(overloaded, "overloaded", "the latency was still growing, so the server cannot keep up this rate")
	if steady && !overloaded {
		r.Warnings = append(r.Warnings, scenario.Unsteady(s)...)
	}
	if len(s.Options.Percentiles) > 0 { // the table and the plots need the 99th
		s.Options.Percentiles = append(slices.Clone(s.Options.Percentiles), 99)
	}
	r.ordered = append(s.Totals(), s.AllStatistics()...)
	for _, f := range r.ordered {
		r.Figures[f.Key] = f.Value
	}
}

// byLoad orders rows by their rate, and then those of closed loops by their concurrency.
func byLoad(a, b Row) int {
	return cmp.Or(cmp.Compare(a.point.Load.Concurrency, b.point.Load.Concurrency), cmp.Compare(a.point.Load.Rate, b.point.Load.Rate))
}

// Count returns how many points have the status.
func (all *Results) Count(status string) int {
	return lo.CountBy(all.Points, func(r Row) bool { return r.Status == status })
}

// HasSteps reports whether any point has a step log, and so whether there is a suite.
func (all *Results) HasSteps() bool {
	return lo.SomeBy(all.Points, func(r Row) bool { return r.Steps != "" })
}

// Verdict returns the error that the command ends with.
func (all *Results) Verdict() error {
	const again = "the same command runs what is missing"
	switch s, missed := lo.Find(all.Searches, func(s search) bool { return s.Met == 0 }); {
	case all.Count(waiting) > 0:
		return fmt.Errorf("stopped with %d of the points finished; %s", all.Count(Finished), again)
	case all.Count(failed) > 0:
		return fmt.Errorf("%d of %d points failed; %s", all.Count(failed), len(all.Points), again)
	case missed:
		return cli.Failedf("%s meets the SLO of %s at no rate that was tried", s.deployment(), s.Workload)
	}
	return nil
}

// SuiteFile is in the sweep's folder, beside one that has a folder for each point.
const SuiteFile, pointsFolder = "suite.yaml", "points"

// Files lists what a sweep may write or remove, as globs.
func Files() []string {
	return []string{report.PageFile, "sweep.json", "sweep.csv", SuiteFile, "plots/sweep-*.png"}
}

// write puts the page, the table, the plots and the suite of the step logs into the sweep's folder.
func (all *Results) write(dir string) error {
	err := results.Write(command, dir, all.Document(), "plots/sweep-*.png")
	if err != nil || !all.HasSteps() {
		return err
	}
	runs := lo.FilterMap(all.Points, func(r Row, _ int) (suite.Run, bool) {
		run := suite.Run{Name: r.Name, Log: suite.Paths{r.Steps}}
		run.Deploy = r.point.Server.Deployment
		run.Deploy.Model, run.Deploy.Device = seenFrom(dir, run.Deploy.Model), seenFrom(dir, run.Deploy.Device)
		return run, r.Steps != ""
	})
	return outdir.WriteFile(command, filepath.Join(dir, SuiteFile), func(w io.Writer) error { return suite.Write(w, runs) })
}

// seenFrom returns name as a path from dir if it is a file's, and else unchanged.
func seenFrom(dir, name string) string {
	_, absent := os.Stat(name)
	path, err := filepath.Abs(name)
	if absent != nil || err != nil || filepath.IsAbs(name) {
		return name
	}
	relative, _ := filepath.Rel(dir, path) // there is none to another drive
	return cmp.Or(filepath.ToSlash(relative), path)
}

// repeats are the rows of one point.
type repeats struct {
	Row       // of the first that is finished, or else the first, under the point's own name
	completed []Row
}

// byPoint keeps each series together, in the order of its loads, since a later repeat of a search may try other rates.
func (all *Results) byPoint() []repeats {
	ordered := lo.FlatMap(lo.PartitionBy(all.Points, Row.name), func(rows []Row, _ int) []Row { return slices.SortedStableFunc(slices.Values(rows), byLoad) })
	return lo.Map(lo.PartitionBy(ordered, func(r Row) string { return r.point.First().Name() }), func(rows []Row, _ int) repeats {
		completed := lo.Filter(rows, func(r Row, _ int) bool { return r.Status == Finished })
		first := lo.FirstOr(completed, rows[0])
		first.Name = first.point.First().Name()
		return repeats{first, completed}
	})
}

// mean is NaN if no repeat has the figure.
func (r repeats) mean(key string) float64 {
	return stat.Mean(lo.FilterMap(r.completed, func(r Row, _ int) (float64, bool) { return r.Figures[key], lo.HasKey(r.Figures, key) }), nil)
}

func (r repeats) has(key string) bool { return !math.IsNaN(r.mean(key)) }

// A comparison is of one point with that of the first server and clock, at the same workload and load.
type comparison struct {
	Point       string               `json:"point"`
	Baseline    string               `json:"baseline"`
	Differences []results.Difference `json:"differences"`
	Conclusion  string               `json:"conclusion"`
}

func (all *Results) compare() {
	sample := func(r repeats) results.Sample {
		return lo.Map(r.completed, func(r Row, _ int) record.Figures { return r.tested })
	}
	for _, points := range lo.PartitionBy(all.byPoint(), func(r repeats) string { return fmt.Sprint(r.Workload, r.point.Load) }) {
		for _, other := range points[1:] {
			base, differences := points[0].Name, results.Differences(sample(points[0]), sample(other))
			if len(differences) > 0 {
				all.Comparisons = append(all.Comparisons, comparison{other.Name, base, differences, results.Conclusion(other.Name, base, differences)})
			}
		}
	}
}

// A search is the outcome of one for a series.
type search struct {
	series
	Finished bool    `json:"finished"`
	Met      float64 `json:"highest_rate_met,omitempty"`
	Missed   float64 `json:"lowest_rate_missed,omitempty"`

	point Point
}

// An answer is that of the finished repeat which found the lowest rate, and is the one to rely on.
// Its Met is 0 if none is finished, or one has met the SLO at no rate.
type answer struct {
	search
	rates []string // that the finished repeats found
}

func (all *Results) answers() []answer {
	return lo.Map(lo.PartitionBy(all.Searches, search.name), func(repeats []search, _ int) answer {
		done := lo.Filter(repeats, func(s search, _ int) bool { return s.Finished })
		a := answer{lo.MinBy(done, func(x, y search) bool { return x.Met < y.Met }), lo.Map(done, func(s search, _ int) string { return fmt.Sprint(s.Met) })}
		a.series, a.point = repeats[0].series, repeats[0].point
		return a
	})
}

func (a answer) unit() string { return results.RateUnit(!a.point.Workload.Run.Workload.Turns.IsZero()) }

func (a answer) String() string {
	text, figures := fmt.Sprintf("%g %s a second meet the SLO, and %g do not", a.Met, a.unit(), a.Missed), a.point.Workload.Run.Figures
	switch {
	case !a.Finished:
		text = "the search for the highest rate is not finished"
	case a.Met == 0:
		text = fmt.Sprintf("even %g %s a second miss the SLO", a.Missed, a.unit())
	case a.Missed == 0:
		text = fmt.Sprintf("even %g %s a second, the end of the search, meet the SLO", a.Met, a.unit())
	}
	text += fmt.Sprintf(" (%g%% of requests within %s)", figures.Attainment, figures.Objective)
	if len(lo.Uniq(a.rates)) > 1 {
		text += "; that is the lowest of the repeats, which found " + strings.Join(a.rates, ", ")
	}
	return text
}
