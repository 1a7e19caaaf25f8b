package compare

import (
	"cmp"
	"fmt"
	"math"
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
	phases, sizes := lo.FilterReject(c.rows, func(r row, _ int) bool { return r.size == "" })
	slices.SortStableFunc(sizes, func(a, b row) int { return cmp.Compare(math.Abs(b.SpeedS), math.Abs(a.SpeedS)) }) // what cost or saved most first
	changed := lo.Filter(sizes, func(r row, _ int) bool { return r.clear() && r.sure() })
	d := &report.Document{
		Title: "Comparison of two runs", Subtitle: "B, " + c.B.Log + ", against A, " + c.A.Log,
		Facts:     []report.Fact{{Name: "A", Value: c.A.label()}, {Name: "B", Value: c.B.label()}},
		Simulated: c.Simulated, Notes: c.Notes, Data: c, DataFile: "comparison.json",
		Sections: []report.Section{{Table: c.Latency.table()}, c.causeSection()},
	}
	speed := report.Section{Title: "By phase and size", Table: c.changeTable(c.rows), Reach: report.InFile, File: "comparison.csv"}
	if len(c.Phases) > 0 {
		speed.Reach = report.OnPage
		d.Sections = append(d.Sections,
			report.Section{Table: c.workloadTable()},
			report.Section{Table: c.changeTable(phases), Note: c.split()},
			report.Section{Title: "Sizes that clearly changed", Table: c.changeTable(changed), Most: 6},
			report.Section{Plots: c.plots(phases, slices.ContainsFunc(sizes, row.sure))})
	}
	d.Sections = append(d.Sections, speed)
	d.Verdict, d.Tone = c.verdict(lo.FirstOrEmpty(sizes))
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
func (s Side) label() string { return strings.TrimSuffix(s.Log+" ("+s.Deployment+")", " ()") }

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

// plots shows only the sizes that are sure, if any is.
func (c *Comparison) plots(phases []row, sure bool) []chart.Plot {
	slowdown := chart.Chart{
		Title:  "Slowdown of B on comparable steps",
		X:      chart.Axis{Label: "size (requests if all decode, else tokens)", Log: true},
		Y:      chart.Axis{Label: "slowdown (%)", Zero: true},
		Series: []chart.Series{chart.Level("", 0)},
	}
	for phase := range model.Phase(model.NumPhases) {
		series := c.Phases[phase.String()].series(sure)
		if len(series.Points) > 0 {
			series.Name, series.Color = phase.String(), chart.Blue+chart.Color(phase)
			slowdown.Series = append(slowdown.Series, series)
		}
	}
	plots := []chart.Plot{
		{Name: "slowdown", Chart: slowdown, Caption: "Above zero, B is slower. Whiskers are 95% intervals; sizes with too few steps for one are left out, unless all are."},
		{Name: "split", Chart: splitChart(phases), Caption: "B's time less A's in each phase, split by its cause."},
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

func splitChart(phases []row) chart.Chart {
	split := chart.Chart{
		Title: "Where the difference in time comes from",
		Y:     chart.Axis{Label: "B's time less A's (s)", Zero: true},
		Series: []chart.Series{
			{Name: "workload", Kind: chart.Bars, Color: chart.Grey},
			{Name: "speed of comparable steps", Kind: chart.Bars, Color: chart.Red},
			{Name: "stalls", Kind: chart.Bars, Color: chart.Purple},
		},
	}
	for x, r := range phases {
		split.X.Names = append(split.X.Names, r.phase)
		for i, seconds := range []float64{r.WorkloadS, r.SpeedS, r.StallsS} {
			split.Series[i].Points = append(split.Series[i].Points, chart.Point{X: float64(x), Y: seconds})
		}
	}
	return split
}

const (
	materialPct   = 1    // a smaller change of speed is not worth a reader's time, however sure it is
	leastSharePct = 15   // nor is a cause with a smaller share of the change in latency
	fewCompared   = 0.5  // with a smaller share of steps compared, the slowdown says little of the run as a whole
	mostCompared  = 0.95 // with a smaller share of the time, the steps that were not compared deserve a note
	all           = "all"
)

// A row is the whole, a phase or a size, as tables list them.
type row struct {
	phase, size string
	Change
}

func (r row) name() string {
	if r.size == "" {
		return r.phase + " steps"
	}
	return r.phase + " steps of " + r.size
}

// clear reports whether the change is both sure and large enough to matter.
func (c Change) clear() bool {
	return c.LowPct.Known && c.LowPct.Value*c.HighPct.Value > 0 && math.Abs(c.SlowdownPct.Value) > materialPct
}

// verdict leads with what users felt, and goes on to the causes, and to the size in which most time is gained or lost.
func (c *Comparison) verdict(largest row) (string, report.Tone) {
	speed, tone := c.speedVerdict()
	few, lead := c.Compared > 0 && c.ComparedShare < fewCompared, c.Latency.lead()
	if c.Latency.ratio(lead) > 1 {
		tone = report.Bad
	} else if few && tone == report.Good {
		tone = report.Warn
	}
	said, settings, load := human.Notes{c.Latency.verdict()}, c.phrases("setting"), c.phrases("load")
	alike := c.loadKnown && !slices.ContainsFunc(c.Changes, func(cause Cause) bool { return cause.Kind == "load" })
	chance := len(c.Changes) == 0 && lead != ""
	said.AddIf(settings != "", "Settings differ: %s.", settings)
	said.AddIf(load != "", "The load differs: %s.", load)
	said.AddIf(alike && chance, "The settings and the requests are alike, so that may be the chance of when they arrived.")
	said.AddIf(alike && !chance, "The requests are alike.")
	shares := lo.FilterMap(slices.SortedStableFunc(slices.Values(c.Changes), byShare), func(cause Cause, _ int) (string, bool) {
		return fmt.Sprintf("%.0f%% to %s", cause.ExplainsPct.Value, cause.name()), math.Abs(cause.ExplainsPct.Value) >= leastSharePct
	})
	said.AddIf(len(shares) > 0, "The change in %s is due %s.", nameOf(c.Explained), human.List(shares, "and"))
	said.AddIf(c.compound, "Each alone would have done far less.")
	said = append(said, speed)
	said.AddIf(few, "Only %s of B's steps have a comparable step in A.", human.Percent(100*c.ComparedShare))
	said.AddIf(largest.clear() && largest.sure() && math.Abs(largest.SpeedS) > materialPct/100.0*c.B.ActualS,
		"By size, most time is gained or lost in %s: %s.", largest.name(), human.Signed(largest.SlowdownPct.Value))
	said.AddIf(c.ExpectedPct.Known, "The built-in model expects %s from the change of deployment.", human.Signed(c.ExpectedPct.Value))
	return strings.Join(lo.Compact(said), " "), tone
}

// phrases lists the first few causes of a kind.
func (c *Comparison) phrases(kind string) string {
	const most = 3
	all := lo.FilterMap(c.Changes, func(cause Cause, _ int) (string, bool) {
		return cause.name() + " went from " + cause.spell(cause.A) + " to " + cause.spell(cause.B), cause.Kind == kind && (!cause.effect || len(c.Changes) == 1)
	})
	if len(all) > most {
		all = append(all[:most], fmt.Sprintf("and %d more", len(all)-most))
	}
	return strings.Join(all, ", ")
}

func (c Cause) name() string {
	return cmp.Or(map[string]string{
		"max-num-batched-tokens": "the token budget (max-num-batched-tokens)", "enable-prefix-caching": "prefix caching", "server-version": "the release",
		cacheBlocks: "the KV cache's blocks", cacheTokens: "the KV cache's tokens", rate: "the rate", concurrency: "the requests in flight", promptTokens: "the mean prompt", outputTokens: "the mean output",
		prefixHits: "the prefix hit rate", stepTime: "the time of comparable steps",
	}[c.Setting], c.Setting)
}

func (c Cause) spell(value any) string {
	switch v := value.(type) {
	case nil:
		return "the default"
	case bool:
		return map[bool]string{true: "on", false: "off"}[v]
	case float64:
		if c.Kind == "setting" || c.Setting == concurrency {
			return human.Whole(v)
		}
		return human.Number(v) + map[string]string{rate: "/s", prefixHits: "%", stepTime: "x"}[c.Setting]
	}
	return fmt.Sprint(value)
}

func (c *Comparison) speedVerdict() (string, report.Tone) {
	pct, interval := c.SlowdownPct.Value, human.Signed(c.LowPct.Value)+" to "+human.Signed(c.HighPct.Value)
	switch {
	case !c.SlowdownPct.Known && (c.A.windows() || c.B.windows()):
		return "The speed of steps cannot be compared: that needs steps on both sides, or a minute of windows on both.", report.Warn
	case !c.SlowdownPct.Known:
		return "Not comparable: no step of B is similar to a step of A.", report.Warn
	case !c.LowPct.Known:
		return fmt.Sprintf("On comparable steps B's time differs by %s, but they are too few for an interval.", human.Signed(pct)), report.Warn
	case !c.clear() && c.HighPct.Value-c.LowPct.Value > 4*feltPct:
		return "The logs do not tell whether comparable steps changed their speed.", report.Warn
	case !c.clear():
		return fmt.Sprintf("Comparable steps show no clear change of speed: %s (%s).", human.Signed(pct), interval), report.Good
	case pct > 0:
		return fmt.Sprintf("On comparable steps B takes %s longer than A (%s).", human.Percent(pct), interval), report.Bad
	}
	return fmt.Sprintf("On comparable steps B takes %s less time than A (%s).", human.Percent(-pct), interval), report.Good
}

func (c *Comparison) split() string {
	return fmt.Sprintf("B's steps took %s against %s: %s from other batches, %s from the speed of comparable steps, %s from stalls.",
		human.Seconds(c.B.ActualS), human.Seconds(c.A.ActualS), signedSeconds(c.WorkloadS), signedSeconds(c.SpeedS), signedSeconds(c.StallsS))
}

func signedSeconds(s float64) string {
	if math.Abs(s) < 1e-6 {
		return "0 s"
	}
	if s > 0 {
		return "+" + human.Seconds(s)
	}
	return human.Seconds(s)
}
