package compare

import (
	"encoding/csv"
	"io"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

// WriteFiles writes comparison.json, comparison.csv, the plots and report.html, each to what
// create returns for its name. The page quotes command.
func (c *Comparison) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	return c.page(command).WriteFiles(create, page.Files{"comparison.json": page.JSON(c), "comparison.csv": c.writeCSV})
}

func (c *Comparison) writeCSV(w io.Writer) error {
	records := [][]string{{
		"phase", "size", "slowdown_pct", "slowdown_low_pct", "slowdown_high_pct",
		"steps_a", "steps_b", "compared", "speed_s", "stalls_s", "workload_s", "simulated",
	}}
	for _, r := range c.rows() {
		records = append(records, []string{
			r.phase, r.size, human.Cell(r.SlowdownPct), human.Cell(r.LowPct), human.Cell(r.HighPct),
			strconv.Itoa(r.StepsA), strconv.Itoa(r.StepsB), strconv.Itoa(r.Compared),
			human.Cell(model.Some(r.SpeedS)), human.Cell(model.Some(r.StallsS)), human.Cell(model.Some(r.WorkloadS)),
			strconv.FormatBool(c.Simulated),
		})
	}
	return csv.NewWriter(w).WriteAll(records)
}

func (c *Comparison) page(command string) *page.Page {
	verdict, tone := c.verdict()
	sizes := slices.DeleteFunc(c.rows(), func(r row) bool { return r.size == "" })
	return &page.Page{
		Title: "Comparison of two runs", Subtitle: "B, " + c.B.Log + ", against A, " + c.A.Log,
		Simulated: c.Simulated, Verdict: verdict, Tone: tone, Notes: c.Notes,
		Figures: []page.Figure{
			{Label: "Slowdown on comparable steps", Value: c.slowdown(), Hint: c.interval()},
			{Label: "Compared", Value: human.Percent(100 * c.ComparedShare), Hint: "of B's " + human.Plural(c.StepsB, "step")},
			{Label: "From speed", Value: signedSeconds(c.SpeedS), Hint: "B's time less A's"},
			{Label: "From workload", Value: signedSeconds(c.WorkloadS), Hint: "B's time less A's"},
		},
		Lead: []page.Table{
			{Title: "By phase", Note: c.split(), Table: changeTable(c.phaseRows())},
			{Title: "Workload", Table: c.workloadTable()},
		},
		Findings: c.findings(), NoFindings: "No size of step clearly changed its speed.",
		Plots:  c.plots(),
		Tables: []page.Table{{Title: "By size", Table: changeTable(sizes)}},
		Deployment: []page.Fact{
			{Name: "A", Value: c.A.label()}, {Name: "A's clock and detail", Value: c.A.Clock + ", " + string(c.A.Detail)},
			{Name: "B", Value: c.B.label()}, {Name: "B's clock and detail", Value: c.B.Clock + ", " + string(c.B.Detail)},
		},
		Command: command,
	}
}

func (c *Comparison) findings() (findings []page.Finding) {
	sizes := c.changedSizes()
	for _, r := range sizes[:min(len(sizes), sizesShown)] {
		findings = append(findings, page.Finding{
			Kind: lo.Ternary(r.SpeedS < 0, "faster", "slower"), Cost: signedSeconds(r.SpeedS),
			Message: "The time of " + r.name() + " changed by " + r.slowdown() + " (" + r.interval() + "), over " + human.Plural(r.Compared, "step") + ".",
		})
	}
	return findings
}

func (c *Comparison) plots() []page.Plot {
	note := lo.Ternary(c.Simulated, page.SimulatedNote, "")
	slowdown := chart.Chart{
		Title: "Slowdown of B on comparable steps", Note: note,
		X:      chart.Axis{Label: "size (requests if all decode, else tokens)", Log: true},
		Y:      chart.Axis{Label: "slowdown (%)", Zero: true},
		Series: []chart.Series{chart.Level("", 0)},
	}
	sure := slices.ContainsFunc(c.rows(), func(r row) bool { return r.size != "" && r.sure() })
	for phase := range model.Phase(model.NumPhases) {
		series := c.Phases[phase.String()].series(sure)
		if len(series.Points) > 0 {
			series.Name, series.Color = phase.String(), chart.Blue+chart.Color(phase)
			slowdown.Series = append(slowdown.Series, series)
		}
	}
	plots := []page.Plot{
		{Name: "slowdown", Chart: slowdown, Caption: "Above zero, B is slower. Whiskers are 95% intervals; sizes with too few steps for one are left out, unless all are."},
		{Name: "split", Chart: c.splitChart(note), Caption: "B's time less A's in each phase, split by its cause."},
	}
	if len(slowdown.Series) == 1 { // nothing is comparable
		return plots[1:]
	}
	return plots
}

func (c Change) sure() bool { return c.LowPct.Known && c.Compared >= minVotes }

// series returns the sizes that could be compared, or only those that are sure.
func (p Phase) series(onlySure bool) chart.Series {
	series := chart.Series{Kind: chart.Line}
	for _, s := range p.Sizes {
		if s.sure() || !onlySure && s.SlowdownPct.Known {
			series.Points = append(series.Points, chart.Point{X: float64(s.Min+s.Max) / 2, Y: s.SlowdownPct.Value})
			series.Spans = append(series.Spans, chart.Span{Low: s.LowPct.Value, High: s.HighPct.Value})
		}
	}
	return series
}

func (c *Comparison) splitChart(note string) chart.Chart {
	split := chart.Chart{
		Title: "Where the difference in time comes from", Note: note,
		Y: chart.Axis{Label: "B's time less A's (s)", Zero: true},
		Series: []chart.Series{
			{Name: "workload", Kind: chart.Bars, Color: chart.Grey},
			{Name: "speed of comparable steps", Kind: chart.Bars, Color: chart.Red},
			{Name: "stalls", Kind: chart.Bars, Color: chart.Purple},
		},
	}
	for x, r := range c.phaseRows() {
		split.X.Names = append(split.X.Names, r.phase)
		for i, seconds := range []float64{r.WorkloadS, r.SpeedS, r.StallsS} {
			split.Series[i].Points = append(split.Series[i].Points, chart.Point{X: float64(x), Y: seconds})
		}
	}
	return split
}
