package compare

import (
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// Document says what the comparison found.
func (c *Comparison) Document() *report.Document {
	d := &report.Document{
		Title: "Comparison of two runs", Subtitle: "B, " + c.B.Log + ", against A, " + c.A.Log,
		Facts:     []report.Fact{{Name: "A", Value: c.A.label()}, {Name: "B", Value: c.B.label()}},
		Simulated: c.Simulated, Notes: c.Notes, Data: c, DataFile: "comparison.json",
		Sections: []report.Section{{Table: c.Latency.table()}, c.causeSection()},
	}
	speed := report.Section{Title: "By phase and size", Table: c.changeTable(c.rows()), Reach: report.InFile, File: "comparison.csv"}
	if len(c.Phases) > 0 {
		speed.Reach = report.OnPage
		d.Sections = append(d.Sections,
			report.Section{Table: c.workloadTable()},
			report.Section{Table: c.changeTable(c.phaseRows()), Note: c.split()},
			report.Section{Title: "Sizes that clearly changed", Table: c.changeTable(c.changedSizes()), Most: 6},
			report.Section{Plots: c.plots()})
	}
	d.Sections = append(d.Sections, speed)
	d.Verdict, d.Tone = c.verdict()
	return d
}

func (l Latency) table() report.Table {
	keys := lo.Filter([]string{"mean_ttft_ms", "p99_ttft_ms", "mean_itl_ms", "p99_itl_ms", "mean_tpot_ms", "mean_e2el_ms"},
		func(key string, _ int) bool {
			return (l.A[key].Known || l.B[key].Known) && !l.lacksQueueing(key)
		})
	return report.NewTable(keys,
		report.Text("", "latency", nameOf),
		report.Number("", "A", human.Millis, func(key string) model.Optional[float64] { return l.A[key] }),
		report.Number("", "B", human.Millis, func(key string) model.Optional[float64] { return l.B[key] }),
		report.Number("", "change", human.Signed, func(key string) float64 { return 100 * (l.ratio(key) - 1) }),
	)
}

func (c *Comparison) causeSection() report.Section {
	s := report.Section{Table: report.NewTable(c.Changes,
		report.Text("", "what changed", func(cause Cause) string { return cause.Setting }),
		report.Text("", "A", func(cause Cause) string { return cause.spell(cause.A) }),
		report.Text("", "B", func(cause Cause) string { return cause.spell(cause.B) }),
		report.Number("", "explains", func(pct float64) string { return human.Whole(pct) + "%" }, func(cause Cause) model.Optional[float64] { return cause.ExplainsPct }),
	)}
	if c.Explained != "" {
		s.Note = "A's requests were served again with each change alone, and with all the others. The shares are of the change in " + nameOf(c.Explained) + ", as a factor."
	}
	return s
}

// label names the log and its deployment.
func (s Side) label() string {
	if s.Deployment == "" {
		return s.Log
	}
	return s.Log + " (" + s.Deployment + ")"
}

func (c *Comparison) phaseRows() []row {
	return slices.DeleteFunc(c.rows(), func(r row) bool { return r.size != "" })
}

func (c *Comparison) workloadTable() report.Table {
	return report.NewTable([]*Side{&c.A, &c.B},
		report.Text("", "run", func(s *Side) string { return map[*Side]string{&c.A: "A", &c.B: "B"}[s] }),
		report.Number("", "steps", human.Whole, func(s *Side) int { return s.Steps }),
		report.Number("", "mean step", human.Seconds, func(s *Side) float64 { return s.ActualS / float64(s.Steps) }),
		report.Number("", "requests/step", human.Number, func(s *Side) float64 { return s.RequestsPerStep }),
		report.Number("", "tokens/step", human.Number, func(s *Side) float64 { return s.TokensPerStep }),
		report.Number("", "context/request", human.Number, func(s *Side) float64 { return s.ContextPerRequest }),
		report.Number("", "prefill tok/s", human.Number, func(s *Side) float64 { return float64(s.PrefillTokens) / s.ActualS }),
		report.Number("", "decode tok/s", human.Number, func(s *Side) float64 { return float64(s.DecodeTokens) / s.ActualS }),
	)
}

func (c *Comparison) changeTable(rows []row) report.Table {
	type maybe = model.Optional[float64]
	return report.NewTable(rows,
		report.Text("", "steps", func(r row) string { return strings.TrimSuffix(r.phase+", "+r.size, ", ") }).Nest(func(r row) bool { return r.size != "" && rows[0].size == "" }),
		report.Text("phase", "", func(r row) string { return r.phase }),
		report.Text("size", "", func(r row) string { return r.size }),
		report.Number("slowdown_pct", "slowdown", human.Signed, func(r row) maybe { return r.SlowdownPct }),
		report.Number("slowdown_low_pct", "95% from", human.Signed, func(r row) maybe { return r.LowPct }),
		report.Number("slowdown_high_pct", "to", human.Signed, func(r row) maybe { return r.HighPct }),
		report.Number("steps_a", "in A", human.Whole, func(r row) int { return r.StepsA }),
		report.Number("steps_b", "in B", human.Whole, func(r row) int { return r.StepsB }),
		report.Number("compared", "compared", human.Whole, func(r row) int { return r.Compared }),
		report.Number("speed_s", "speed", signedSeconds, func(r row) float64 { return r.SpeedS }),
		report.Number("stalls_s", "", nil, func(r row) float64 { return r.StallsS }),
		report.Number("workload_s", "workload", signedSeconds, func(r row) float64 { return r.WorkloadS }),
		report.Flag("simulated", "", func(row) bool { return c.Simulated }),
	)
}

func (c *Comparison) plots() []chart.Plot {
	note := ""
	if c.Simulated {
		note = report.SimulatedNote
	}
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
	plots := []chart.Plot{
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
