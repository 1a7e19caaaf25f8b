package sweep

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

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

// Results hold a row for each point that is known so far. A search's points become
// known one at a time.
type Results struct {
	Rows     []Row
	Searches []searched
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
	Point   Point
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

// newRow returns the row of a finished point, and keeps no reference to the summary.
func newRow(p Point, s *metrics.Summary) Row {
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

// figure is NaN if the point does not have it.
func (r Row) figure(key string) float64 { return results.Value(r.figures, key) }

func (r Row) has(key string) bool { return !math.IsNaN(r.figure(key)) }

// Count returns how many points have the status.
func (all *Results) Count(status Status) int {
	return lo.CountBy(all.Rows, func(r Row) bool { return r.Status == status })
}

// HasSteps reports whether any point has a step log, and so whether there is a suite.
func (all *Results) HasSteps() bool {
	return slices.ContainsFunc(all.Rows, func(r Row) bool { return r.Steps != "" })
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

// Files lists what a sweep may write or remove, as globs.
func Files() []string {
	return []string{report.PageFile, "sweep.json", "sweep.csv", SuiteFile, "plots/sweep-*.png"}
}

// write puts the page, the table, the plots and the suite into the sweep's folder.
func (all *Results) write(dir string) error {
	err := results.Write(command, dir, all.Document(), "plots/sweep-*.png")
	if err != nil || !all.HasSteps() {
		return err
	}
	return outdir.WriteFile(command, filepath.Join(dir, SuiteFile), func(w io.Writer) error { return all.writeSuite(w, dir) })
}

// deployment names a point's server, and its clock if that is locked.
func deployment(p Point) string {
	if p.Clock == Unlocked {
		return p.Server.Name
	}
	return fmt.Sprintf("%s at %s", p.Server.Name, p.Clock)
}

// byLoad orders rows by their rate, and then those of closed loops by their concurrency.
func byLoad(a, b Row) int {
	return cmp.Or(cmp.Compare(a.Point.Load.Concurrency, b.Point.Load.Concurrency), cmp.Compare(a.Point.Load.Rate, b.Point.Load.Rate))
}

// repeats returns the rows of each point.
func (all *Results) repeats() [][]Row {
	var ordered []Row // as the loads rise, since a later repeat of a search may try other rates
	for _, rows := range lo.PartitionBy(all.Rows, func(r Row) series { return seriesOf(r.Point) }) {
		slices.SortStableFunc(rows, byLoad)
		ordered = append(ordered, rows...)
	}
	return lo.PartitionBy(ordered, func(r Row) string { return r.Point.First().Name() })
}

func (all *Results) repeated() bool {
	return slices.ContainsFunc(all.Rows, func(r Row) bool { return r.Point.Repeat > 1 })
}

func finished(rows []Row) []Row {
	return lo.Filter(rows, func(r Row, _ int) bool { return r.Status == Finished })
}

// means returns a row for each point, with the means of the repeats that are finished.
func (all *Results) means() []Row {
	return lo.Map(all.repeats(), func(rows []Row, _ int) Row {
		done := finished(rows)
		mean := lo.FirstOr(done, rows[0])
		mean.Point, mean.figures, mean.warnings = mean.Point.First(), nil, nil
		var figures []record.Figure
		for _, r := range done {
			figures, mean.warnings = append(figures, r.figures...), append(mean.warnings, r.warnings...)
		}
		for _, values := range lo.PartitionBy(figures, func(f record.Figure) string { return f.Key }) {
			values[0].Value = lo.MeanBy(values, func(f record.Figure) float64 { return f.Value })
			mean.figures = append(mean.figures, values[0])
		}
		if all.repeated() {
			mean.figures = append(mean.figures, record.Figure{Key: "runs", Value: float64(len(done))})
		}
		return mean
	})
}

// A comparison is of one point with that of the first server and clock, at the same workload and load.
type comparison struct {
	Point       string               `json:"point"`
	Baseline    string               `json:"baseline"`
	Differences []results.Difference `json:"differences"`
	Conclusion  string               `json:"conclusion"`
}

func (all *Results) comparisons() (found []comparison) {
	sample := func(rows []Row) results.Sample {
		return lo.Map(finished(rows), func(r Row, _ int) []record.Figure { return r.tested })
	}
	load := func(rows []Row) string { return fmt.Sprint(rows[0].Point.Workload.Name, rows[0].Point.Load) }
	for _, points := range lo.PartitionBy(all.repeats(), load) {
		for _, other := range points[1:] {
			c := comparison{Point: other[0].Point.First().Name(), Baseline: points[0][0].Point.First().Name()}
			c.Differences = results.Differences(sample(points[0]), sample(other))
			if len(c.Differences) > 0 {
				c.Conclusion = results.Conclusion(c.Point, c.Baseline, c.Differences)
				found = append(found, c)
			}
		}
	}
	return found
}

// A searched is the result of one for a server, a clock and a workload.
type searched struct {
	Point    Point // less its Load
	Bracket  scenario.Bracket
	Finished bool
}

// An answer is the repeats of one search.
type answer struct {
	point   Point
	repeats []searched
}

func (all *Results) answers() []answer {
	searches := lo.PartitionBy(all.Searches, func(s searched) series { return seriesOf(s.Point) })
	return lo.Map(searches, func(repeats []searched, _ int) answer { return answer{repeats[0].Point, repeats} })
}

func (a answer) finished() []searched {
	return lo.Filter(a.repeats, func(s searched, _ int) bool { return s.Finished })
}

// lowest returns the finished repeat that found the lowest rate, which is the one to rely on.
func (a answer) lowest() searched {
	return lo.MinBy(a.finished(), func(x, y searched) bool { return x.Bracket.Met < y.Bracket.Met })
}

// rate is 0 if no search is finished, or one has met the SLO at no rate.
func (a answer) rate() float64 { return a.lowest().Bracket.Met }

func (a answer) name() string { return deployment(a.point) + ", " + a.point.Workload.Name }

func (a answer) String() string {
	figures := a.point.Workload.Run.Figures
	text := fmt.Sprintf("%s (%g%% of requests within %s)", a.lowest().finding(unit(a.point.Workload)), figures.Attainment, figures.Objective)
	rates := lo.Map(a.finished(), func(s searched, _ int) string { return fmt.Sprint(s.Bracket.Met) })
	if len(lo.Uniq(rates)) > 1 {
		text += "; that is the lowest of the repeats, which found " + strings.Join(rates, ", ")
	}
	return text
}

func unit(w *Workload) string { return results.RateUnit(!w.Run.Workload.Turns.IsZero()) }

func (s searched) finding(unit string) string {
	b := s.Bracket
	switch {
	case !s.Finished:
		return "the search for the highest rate is not finished"
	case b.Met == 0:
		return fmt.Sprintf("even %g %s a second miss the SLO", b.Missed, unit)
	case b.Missed == 0:
		return fmt.Sprintf("even %g %s a second, the end of the search, meet the SLO", b.Met, unit)
	}
	return fmt.Sprintf("%g %s a second meet the SLO, and %g do not", b.Met, unit, b.Missed)
}

// A series is the points that differ only in their load.
type series struct {
	Server   string `json:"server"`
	Clock    int    `json:"clock_mhz,omitempty"`
	Workload string `json:"workload"`
}

func seriesOf(p Point) series { return series{p.Server.Name, int(p.Clock), p.Workload.Name} }

type jsonPoint struct {
	Name string `json:"name"`
	series
	Repeat      int                `json:"repeat"`
	Rate        float64            `json:"rate,omitempty"`
	Concurrency int                `json:"concurrency,omitempty"`
	Status      Status             `json:"status"`
	Error       string             `json:"error,omitempty"`
	Simulated   bool               `json:"simulated"`
	Steps       string             `json:"steps,omitempty"`
	Warnings    []model.Warning    `json:"warnings,omitempty"`
	Figures     map[string]float64 `json:"figures"`
}

type jsonSearch struct {
	series
	Repeat   int     `json:"repeat"`
	Finished bool    `json:"finished"`
	Met      float64 `json:"highest_rate_met,omitempty"`
	Missed   float64 `json:"lowest_rate_missed,omitempty"`
}

// MarshalJSON writes sweep.json.
func (all *Results) MarshalJSON() ([]byte, error) {
	file := struct {
		Schema      string       `json:"schema"`
		Points      []jsonPoint  `json:"points"`
		Searches    []jsonSearch `json:"searches"`
		Comparisons []comparison `json:"comparisons,omitempty"`
	}{Schema: "stepload.sweep/1", Searches: []jsonSearch{}, Comparisons: all.comparisons()}
	for _, r := range all.Rows {
		load := r.Point.Options().Workload
		point := jsonPoint{r.Point.Name(), seriesOf(r.Point), r.Point.Repeat, load.Rate, load.Concurrency, r.Status, r.Failure, r.Simulated, r.Steps, r.warnings, map[string]float64{}}
		for _, f := range r.figures {
			point.Figures[f.Key] = f.Value
		}
		file.Points = append(file.Points, point)
	}
	for _, s := range all.Searches {
		file.Searches = append(file.Searches, jsonSearch{seriesOf(s.Point), s.Point.Repeat, s.Finished, s.Bracket.Met, s.Bracket.Missed})
	}
	return json.Marshal(file)
}

// writeSuite lists the step logs, for a file in dir.
func (all *Results) writeSuite(w io.Writer, dir string) error {
	var runs []suite.Run
	for _, r := range all.Rows {
		if r.Steps == "" {
			continue
		}
		run := suite.Run{Name: r.Point.Name(), Log: suite.Paths{r.Steps}}
		run.Deploy = r.Point.Server.Deployment
		run.Deploy.Model, run.Deploy.Device = seenFrom(dir, run.Deploy.Model), seenFrom(dir, run.Deploy.Device)
		runs = append(runs, run)
	}
	return suite.Write(w, runs)
}

// seenFrom returns name as a path from dir if it is a file's, and else unchanged.
func seenFrom(dir, name string) string {
	_, err := os.Stat(name)
	if err != nil || filepath.IsAbs(name) {
		return name
	}
	path, err := filepath.Abs(name)
	if err != nil {
		return name
	}
	relative, err := filepath.Rel(dir, path)
	if err == nil {
		return filepath.ToSlash(relative)
	}
	return path
}
