package targets

import (
	"cmp"
	"encoding/json"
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
	{"p99_ttft_ms", "p99 TTFT", human.Millis, report.Everywhere},
	{"mean_tpot_ms", "mean TPOT", human.Millis, report.Everywhere},
	{"p99_tpot_ms", "p99 TPOT", human.Millis, report.OnPage},
	{"mean_itl_ms", "mean ITL", human.Millis, report.OnPage},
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

// answerColumns has the figures after some columns of the caller's.
func answerColumns(common names, own ...report.Column[answer]) []report.Column[answer] {
	for _, f := range figures {
		c := report.Number(f.key, f.name, f.unit, func(a answer) float64 { return a.Figure(f.key) }).Range(func(a answer) *[2]float64 { return a.Range(f.key) }).Only(f.reach)
		if f.key == "preemptions" {
			c = c.Sparse()
		}
		own = append(own, c)
	}
	return columns(common, answerLabel, func(a answer) []string { return a.Notes }, own...)
}

// Served puts first in a comparison of simulated runs what each target would give, and adds that to its JSON.
func Served(d *report.Document, answers []*scenario.Answer) error {
	names := newNames(answers, answerLabel)
	for i := range d.Sections {
		d.Sections[i].Reach = max(d.Sections[i].Reach, report.OnPage)
	}
	d.Sections = slices.Insert(d.Sections, 0, report.Section{Title: names.title(), Table: report.NewTable(answers, answerColumns(names)...)})
	d.Tone = ""
	conclude(d, answers, func(answered []answer) string { return extremes(answered, nil, names) })
	data, err := scenario.JoinJSON(d.Data, map[string]any{"targets": answers})
	d.Data = json.RawMessage(data)
	return err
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
	names     names
	lists     []scenario.TargetList
	objective record.Objectives
}

// NewWhatIf gathers the answers for the targets of those lists, in order.
func NewWhatIf(log string, s *scenario.Source, lists []scenario.TargetList, answers []*scenario.Answer, slo record.Objectives) *WhatIf {
	return &WhatIf{
		Schema: "stepcheck.whatif/1", Log: log, Projector: s.Projector, Simulated: s.Simulated, Measured: s.Measured, Source: s.Baseline,
		Targets: answers, Notes: append([]string{}, s.Notes...), source: s, lists: lists, objective: slo,
		names: newNames(answers, answerLabel),
	}
}

// Document says what would change.
func (w *WhatIf) Document() *report.Document {
	columns := answerColumns(w.names,
		report.Number("gpus", "", nil, func(a answer) float64 { return cmp.Or(float64(a.GPUs), math.NaN()) }),
		report.Text("error", "", func(a answer) string { return a.Error }),
		report.Flag("simulated_log", "", func(answer) bool { return w.Simulated }),
	)
	extent := human.Whole(w.Measured.Figure("steps")) + " steps"
	if windows := w.Measured.Figure("windows"); windows > 0 {
		extent = human.Plural(int(windows), "window") + ", with a mean ITL of " + figureOf("mean_itl_ms").of(w.Measured)
	}
	return conclude(&report.Document{
		Title: "The same requests under other settings", Subtitle: w.Source.Deployment + ", from " + w.Log, Simulated: w.Simulated, Data: w, DataFile: "whatif.json",
		Facts: []report.Fact{
			{Name: "log", Value: w.Log + ": " + extent},
			{Name: "source", Value: w.Source.Deployment},
			{Name: "it has", Value: w.sourceValues()},
			{Name: "projector", Value: w.Projector},
		},
		Notes: append(w.trust(), w.Notes...),
		Sections: []report.Section{
			{Title: w.names.title(), File: "whatif.csv", Table: report.NewTable(append([]answer{w.Measured, w.Source}, w.Targets...), columns...)},
			{Plots: append(w.heatMaps(), w.tradeOff()...)},
		},
	}, w.Targets, w.verdict)
}

func (w *WhatIf) name(a answer) string { return w.names.of(a.Label) }

// sourceValues returns the source's own value of each key that a target changes.
func (w *WhatIf) sourceValues() string {
	return strings.Join(lo.Uniq(lo.FlatMap(w.Targets, func(a answer, _ int) []string {
		return lo.FilterMap(a.Changes, func(c scenario.Change, _ int) (string, bool) { return c.Key + "=" + c.Source, c.Source != "" })
	})), ", ")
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
			s.Tips = append(s.Tips, a.Label+": "+strings.Join(lo.Map(latencies, func(f figure, _ int) string { return f.name + " " + f.of(a) }), ", "))
			ends := a.Range("p99_itl_ms")
			if ends != nil && len(answers) <= mostLabels {
				s.Spans, s.Labels = append(s.Spans, chart.Span{Low: ends[0], High: ends[1]}), append(s.Labels, w.name(a))
			}
		}
		return s
	}
	return []chart.Plot{{Name: "tradeoff", Caption: "Lower and further left is better. Whiskers are the range.", Chart: chart.Chart{
		Title: "Time to the first token against pauses between tokens",
		X:     chart.Axis{Label: "mean TTFT (ms)", Log: true}, Y: chart.Axis{Label: "p99 ITL (ms)", Log: true},
		Series: []chart.Series{
			series("measured", chart.Black, w.Measured), series("source, simulated", chart.Orange, w.Source), series("targets", chart.Blue, scenario.Answered(w.Targets)...),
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

func (w *WhatIf) verdict(usable []answer) string {
	const mostTold = 2
	switch {
	case !w.objective.IsZero():
		return w.verdictOnSLO(usable)
	case len(usable) > mostTold:
		return extremes(usable, w.Source, w.names) + " With --objective, those of equal cost are ranked."
	}
	return strings.Join(lo.Map(usable, func(a answer, _ int) string {
		return fmt.Sprintf("With %s (%s), %s.", w.name(a), w.terms(a), w.trade(a))
	}), " ")
}

// terms gives an answer's evidence, and what it pays for if that is not what the source does.
func (w *WhatIf) terms(a answer) string {
	if a.GPUs == w.Source.GPUs && (!a.HourlyCost.Known || a.HourlyCost == w.Source.HourlyCost) {
		return string(a.Evidence)
	} else if a.HourlyCost.Known && w.Source.HourlyCost.Known {
		return fmt.Sprintf("%s; %s an hour for %s", a.Evidence, human.Number(a.HourlyCost.Value), human.Number(w.Source.HourlyCost.Value))
	}
	return fmt.Sprintf("%s; %s for %d", a.Evidence, human.Plural(a.GPUs, "GPU"), w.Source.GPUs)
}

// extremes says between which targets the main latencies lie. Without an SLO, none is the best. The source may be nil.
func extremes(usable []answer, source answer, common names) string {
	var spans []string
	for _, f := range []figure{figureOf("mean_ttft_ms"), figureOf("p99_itl_ms")} {
		byValue := func(a, b answer) int { return cmp.Compare(a.Figure(f.key), b.Figure(f.key)) }
		low, high := slices.MinFunc(usable, byValue), slices.MaxFunc(usable, byValue)
		span := fmt.Sprintf("%s goes from %s (%s) to %s (%s)", f.name, f.of(low), common.of(low.Label), f.of(high), common.of(high.Label))
		if f.of(low) == f.of(high) {
			span = f.name + " is " + f.of(low)
		}
		if source != nil {
			span += ", where the source has " + f.of(source)
		}
		spans = append(spans, span)
	}
	counts := lo.CountValuesBy(usable, func(a answer) scenario.Evidence { return a.Evidence })
	grades := lo.FilterMap([]scenario.Evidence{scenario.Supported, scenario.Rough}, func(e scenario.Evidence, _ int) (string, bool) {
		return fmt.Sprint(counts[e], " ", e), counts[e] > 0
	})
	return fmt.Sprintf("Over the targets (%s), %s.", strings.Join(grades, ", "), strings.Join(spans, "; "))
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
	text, whole := strings.Join(lo.Compact([]string{strings.Join(falls, ", "), strings.Join(rises, ", ")}), ", but "), figureOf("mean_e2el_ms")
	switch {
	case text == "":
		return "no latency changes by more than 5%"
	case math.Abs(whole.ratio(a, w.Source)-1) <= noticeable:
		return text + "; " + whole.name + " stays near " + whole.of(w.Source)
	}
	return text
}

// verdictOnSLO names the best of each class of targets that cost the same and get the same load.
func (w *WhatIf) verdictOnSLO(usable []answer) string {
	const mostClasses = 4
	f := figureOf("attainment_pct")
	text := fmt.Sprintf("On the source, %s of the requests meet the SLO %s at the engine, without the HTTP front end.", f.of(w.Source), w.objective)
	classes := lo.PartitionBy(usable, costClass)
	if len(classes) > mostClasses {
		shares := lo.Map(usable, func(a answer, _ int) float64 { return a.Figure(f.key) })
		return text + fmt.Sprintf(" On the targets it is %s. They differ in cost or load, so the table has the trade, and each one's evidence.",
			between(f.unit, [2]float64{lo.Min(shares), lo.Max(shares)}))
	}
	for _, class := range classes {
		first := best(class, func(a answer) float64 { return a.Sure(a.Figure(f.key), a.Ranges[f.key][0]-1e-9) })
		text += fmt.Sprintf(" With %s (%s) it is %s", w.name(first), w.terms(first), f.of(first))
		ends := first.Ranges[f.key]
		if f.unit(ends[0]) != f.unit(ends[1]) {
			text += " (" + between(f.unit, ends) + ")"
		}
		near := lo.Filter(class, func(a answer, _ int) bool { return a != first && a.Figure(f.key) >= first.Ranges[f.key][0] })
		switch {
		case len(near) > 0:
			text += "; too close to call at that cost: " + joined(lo.Take(near, mostClasses), w.name)
		case len(class) > 1:
			text += fmt.Sprintf(", the best of %d targets of equal cost", len(class))
		}
		text += "."
	}
	return text
}

// costClass is equal for targets that get the same load, and have the same price or, with none, the same hardware.
func costClass(a answer) string {
	paidFor := []string{"load", "device", "flops", "bandwidth", "link", "memory"}
	cost := fmt.Sprint(a.GPUs, " GPUs")
	if a.HourlyCost.Known {
		paidFor, cost = paidFor[:1], fmt.Sprintf("%.4g", a.HourlyCost.Value)
	}
	return fmt.Sprint(cost, lo.Filter(a.Changes, func(c scenario.Change, _ int) bool { return slices.Contains(paidFor, strings.ToLower(c.Key)) }))
}

// trust says how near the simulated source comes to the measurement.
func (w *WhatIf) trust() []string {
	misses := lo.FilterMap(append(latencies[:len(latencies):len(latencies)], figureOf("mean_itl_ms")), func(f figure, _ int) (string, bool) {
		miss := w.source.Miss(f.key)
		return f.name + " " + human.Signed(100*miss.Value), miss.Known && (f.key != "mean_itl_ms" || !w.source.Miss("mean_tpot_ms").Known)
	})
	if len(misses) == 0 || w.source.Evidence == scenario.Withheld {
		return nil
	}
	text := "Simulated as it ran, the source is off by: " + strings.Join(misses, ", ")
	if w.source.UnseenMS() >= 1 {
		text += ", allowing for a wait of " + human.Millis(w.source.UnseenMS()) + " that the measured TTFT and E2EL leave out"
	}
	return []string{text + "."}
}
