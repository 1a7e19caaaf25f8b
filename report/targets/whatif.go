package targets

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

type answer = *scenario.Answer

func answerLabel(a answer) string { return a.Label }

// A figure is a number of a served run, by its key in the JSON.
type figure struct {
	key, name string
	unit      report.Unit
	reach     report.Reach
}

// figures are the columns of every table of served runs.
var figures = []figure{
	{"mean_ttft_ms", "mean TTFT", human.Millis, report.Everywhere},
	{"p99_ttft_ms", "p99 TTFT", human.Millis, report.OnPage},
	{"mean_tpot_ms", "mean TPOT", human.Millis, report.Everywhere},
	{"p99_tpot_ms", "p99 TPOT", human.Millis, report.OnPage},
	{"mean_itl_ms", "mean ITL", human.Millis, report.InFile},
	{"p99_itl_ms", "p99 ITL", human.Millis, report.Everywhere},
	{"mean_e2el_ms", "mean E2EL", human.Millis, report.Everywhere},
	{"p99_e2el_ms", "p99 E2EL", human.Millis, report.InFile},
	{"output_throughput", "output tok/s", human.Number, report.Everywhere},
	{"request_goodput", "goodput req/s", human.Number, report.Everywhere},
	{"attainment_pct", "within SLO", human.Percent, report.Everywhere},
	{"steps", "steps", human.Whole, report.OnPage},
	{"preemptions", "preemptions", human.Whole, report.Everywhere},
	{"cost_per_million_tokens", "cost/M tok", human.Number, report.Everywhere},
}

func figureOf(key string) figure {
	return figures[slices.IndexFunc(figures, func(f figure) bool { return f.key == key })]
}

// latencies are those that a verdict speaks of.
var latencies = []figure{figureOf("mean_ttft_ms"), figureOf("mean_tpot_ms"), figureOf("p99_itl_ms"), figureOf("mean_e2el_ms")}

func (f figure) of(a answer) string { return f.unit(a.Figure(f.key)) }

// ratio returns the figure of one answer over that of another.
func (f figure) ratio(a, to answer) float64 { return a.Figure(f.key) / to.Figure(f.key) }

func (f figure) column() report.Column[answer] {
	c := report.Number(f.key, f.name, f.unit, func(a answer) float64 { return a.Figure(f.key) }).
		Range(func(a answer) *[2]float64 { return a.Range(f.key) }).Only(f.reach)
	if f.key == "preemptions" {
		return c.Sparse()
	}
	return c
}

// answerColumns returns the label, some columns of the caller's, and the figures.
func answerColumns(own ...report.Column[answer]) []report.Column[answer] {
	columns := append([]report.Column[answer]{labelColumn(answerLabel, func(a answer) string { return caveat(a.Grade) })}, own...)
	for _, f := range figures {
		columns = append(columns, f.column())
	}
	return columns
}

// Served is the table of one workload on several targets.
func Served(answers []*scenario.Answer) report.Section {
	return report.Section{Table: report.NewTable(answers, answerColumns()...)}
}

// A WhatIf is a log's own requests, served again on some targets. It marshals to whatif.json.
type WhatIf struct {
	Schema    string             `json:"schema"`
	Log       string             `json:"log"`
	Projector string             `json:"projector"`
	Simulated bool               `json:"simulated"` // the log itself was
	Measured  *scenario.Answer   `json:"measured"`
	Source    *scenario.Answer   `json:"source"`
	Targets   []*scenario.Answer `json:"targets"`
	Notes     []string           `json:"notes"`

	source    *scenario.Source
	lists     []scenario.TargetList
	objective record.Objectives
}

// NewWhatIf gathers the answers for the targets of those lists, in order.
func NewWhatIf(log string, s *scenario.Source, lists []scenario.TargetList, answers []*scenario.Answer, slo record.Objectives) *WhatIf {
	return &WhatIf{
		Schema: "stepcheck.whatif/1", Log: log, Projector: s.Projector, Simulated: s.Simulated, Measured: s.Measured, Source: s.Baseline,
		Targets: answers, Notes: append([]string{}, s.Notes...), source: s, lists: lists, objective: slo,
	}
}

// Document says what would change.
func (w *WhatIf) Document() *report.Document {
	columns := answerColumns(
		report.Number("gpus", "", nil, func(a answer) float64 { return cmp.Or(float64(a.GPUs), math.NaN()) }),
		report.Text("error", "", func(a answer) string { return a.Error }),
		report.Flag("simulated_log", "", func(answer) bool { return w.Simulated }),
	)
	return &report.Document{
		Title: "The same requests under other settings", Subtitle: w.Log, Simulated: w.Simulated, Data: w, DataFile: "whatif.json",
		Facts: []report.Fact{
			{Name: "log", Value: w.Log + ": " + figureOf("steps").of(w.Measured) + " steps"},
			{Name: "source", Value: w.Source.Deployment},
			{Name: "projector", Value: w.Projector},
		},
		Verdict: w.verdict(), Notes: append([]string{w.trust()}, w.Notes...),
		Sections: []report.Section{
			{File: "whatif.csv", Table: report.NewTable(append([]answer{w.Measured, w.Source}, w.Targets...), columns...)},
			{Plots: append(w.heatMaps(), w.tradeOff()...)},
		},
	}
}

func answered(all []answer) []answer {
	return lo.Filter(all, func(a answer, _ int) bool { return a.Evidence != scenario.Withheld })
}

func (w *WhatIf) tradeOff() []chart.Plot {
	const mostLabels = 12
	if math.IsNaN(w.Source.Figure("p99_itl_ms")) {
		return nil
	}
	series := func(name string, color chart.Color, answers ...answer) chart.Series {
		s := chart.Series{Name: name, Kind: chart.Dots, Color: color}
		for _, a := range answers {
			s.Points = append(s.Points, chart.Point{X: a.Figure("mean_ttft_ms"), Y: a.Figure("p99_itl_ms")})
			s.Tips = append(s.Tips, a.Label)
			ends := a.Range("p99_itl_ms")
			if ends != nil && len(answers) <= mostLabels {
				s.Spans, s.Labels = append(s.Spans, chart.Span{Low: ends[0], High: ends[1]}), append(s.Labels, a.Label)
			}
		}
		return s
	}
	return []chart.Plot{{Name: "tradeoff", Caption: "Lower and further left is better. Whiskers are the range.", Chart: chart.Chart{
		Title: "Time to the first token against pauses between tokens",
		X:     chart.Axis{Label: "mean TTFT (ms)", Log: true}, Y: chart.Axis{Label: "p99 ITL (ms)", Log: true},
		Series: []chart.Series{
			series("measured", chart.Black, w.Measured), series("source, simulated", chart.Orange, w.Source), series("targets", chart.Blue, answered(w.Targets)...),
		},
	}}}
}

// heatMaps draws the change in each latency from the source.
func (w *WhatIf) heatMaps() (plots []chart.Plot) {
	for _, f := range latencies {
		plots = append(plots, heatMaps(w.lists, f.key, "Blue is better than the source, and red worse.",
			func(i int) float64 { return 100 * (f.ratio(w.Targets[i], w.Source) - 1) },
			func(x, y chart.Axis, values [][]float64) chart.Picture {
				return chart.HeatMap{Title: "Change in " + f.name + " from the source's " + f.of(w.Source) + " (%)", Full: 100, X: x, Y: y, Values: values}
			})...)
	}
	return plots
}

func (w *WhatIf) verdict() string {
	usable := answered(w.Targets)
	switch {
	case len(usable) == 0:
		return "No target can serve these requests."
	case !w.objective.IsZero():
		return w.verdictOnSLO(usable)
	}
	best := slices.MinFunc(usable, func(a, b answer) int { return cmp.Compare(w.meanChange(a), w.meanChange(b)) })
	return "With " + best.Label + ", " + w.trade(best) + "."
}

// meanChange is the sum of the logarithms of the latencies' ratios to the source's.
func (w *WhatIf) meanChange(a answer) (sum float64) {
	for _, f := range latencies {
		change := math.Log(f.ratio(a, w.Source))
		if !math.IsNaN(change) {
			sum += change
		}
	}
	return sum
}

// trade says which latencies a target lowers, and which it raises.
func (w *WhatIf) trade(a answer) string {
	const noticeable = 0.05
	var falls, rises []string
	for _, f := range latencies {
		switch change := f.ratio(a, w.Source) - 1; {
		case change < -noticeable:
			falls = append(falls, fmt.Sprintf("%s falls from %s to %s", f.name, f.of(w.Source), f.of(a)))
		case change > noticeable:
			rises = append(rises, fmt.Sprintf("%s rises from %s to %s", f.name, f.of(w.Source), f.of(a)))
		}
	}
	return cmp.Or(strings.Join(lo.Compact([]string{strings.Join(falls, ", "), strings.Join(rises, ", ")}), ", but "), "no latency changes by more than 5%")
}

func (w *WhatIf) verdictOnSLO(usable []answer) string {
	f := figureOf("attainment_pct")
	best := slices.MaxFunc(usable, func(a, b answer) int { return cmp.Compare(a.Figure(f.key), b.Figure(f.key)) })
	text := fmt.Sprintf("With %s, %s of the requests (%s) meet the SLO %s, against %s on the source.",
		best.Label, f.of(best), between(f.unit, best.Ranges[f.key]), w.objective, f.of(w.Source))
	near := lo.Filter(usable, func(a answer, _ int) bool { return a != best && a.Figure(f.key) >= best.Ranges[f.key][0] })
	switch {
	case best.Figure(f.key) <= w.Source.Figure(f.key):
		return "No target beats the source. " + text
	case len(near) > 0:
		return text + " Too close to call: " + joined(near, answerLabel) + "."
	}
	return text
}

// trust says how near the simulated source comes to the measurement.
func (w *WhatIf) trust() string {
	var misses []string
	for _, f := range latencies {
		miss := w.source.Miss(f.key)
		if miss.Known {
			misses = append(misses, f.name+" "+human.Signed(100*miss.Value))
		}
	}
	return "Simulated as it ran, the source is off by: " + strings.Join(misses, ", ") + "."
}
