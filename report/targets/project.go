package targets

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

type outcome = *scenario.Outcome

func outcomeLabel(o outcome) string { return o.Label }

// Projection says what a log's batches would take on the targets of those lists.
func Projection(p *scenario.Projection, lists []scenario.TargetList) *report.Document {
	all := append([]outcome{p.Source}, p.Targets...)
	names := newNames(p.Targets, outcomeLabel)
	name := func(o outcome) string { return names.of(o.Label) }
	maps := heatMaps(lists, "speedup", "Where a row or a column stops changing, more of that resource no longer pays.",
		func(i int) float64 {
			if !usable(p.Targets[i]) {
				return math.NaN()
			}
			return p.Targets[i].Speedup
		},
		func(x, y chart.Axis, values [][]float64) chart.Picture {
			return chart.HeatMap{Title: "Speed-up on the same batches", Factors: true, X: x, Y: y, Values: values}
		})
	source := cmp.Or(p.Source.Deployment, fmt.Sprintf("%d x %s", p.Source.TP, cmp.Or(p.Source.Device, "an unnamed device")))
	d := &report.Document{
		Title: "Projection onto other hardware", Subtitle: source + ", from " + p.Log, Simulated: p.Simulated, Data: p, DataFile: "projection.json",
		Facts: []report.Fact{
			{Name: "log", Value: fmt.Sprintf("%s: %s, detail %s, clock %s", p.Log, human.Plural(p.Steps, "step"), p.Detail, p.Clock)},
			{Name: "source", Value: source},
			{Name: "projector", Value: fmt.Sprintf("%s; off by %s on the source's steps", p.Projector, human.Percent(p.ErrorPct))},
		},
		Notes: p.Notes,
		Sections: []report.Section{
			{Title: names.title(), File: "projection.csv", Table: report.NewTable(all, projectionColumns(p, names)...)},
			{Plots: append(maps, speedupPlot(all, name))},
			{Title: "The mean step of each phase, and the further speed-up from doubling a resource",
				Table: report.NewTable(all, append([]report.Column[outcome]{report.Text("", "target", name)}, stepColumns()...)...)},
			{Title: "Memory of one device", Reach: report.OnPage, Note: "The run's largest batch holds " + human.Plural(p.PeakKVTokens, "token") + ".",
				Table: memoryTable(all)},
		},
	}
	if !slices.ContainsFunc(p.Targets, usable) {
		d.Tone = report.Bad
	}
	return conclude(d, p.Targets, func(answered []outcome) string {
		return projectionVerdict(*p.Source, lo.Filter(answered, func(o outcome, _ int) bool { return usable(o) }))
	})
}

func timesOf(o outcome) *scenario.Times { return o.Times }

func projectionColumns(p *scenario.Projection, common names) []report.Column[outcome] {
	type figures = scenario.Times
	return columns(common, outcomeLabel, func(o outcome) []string { return o.Notes }, slices.Concat(
		[]report.Column[outcome]{
			report.Text("device", "", func(o outcome) string { return o.Device }),
			report.Number("tp", "tp", human.Whole, func(o outcome) int { return o.TP }),
			report.Text("fits", "", func(o outcome) string {
				return map[model.Optional[bool]]string{model.Some(true): "true", model.Some(false): "false"}[o.Fits]
			}),
			report.Text("", "fits", fits),
		},
		report.Within(timesOf,
			report.Number("total_s", "total", human.Seconds, func(t figures) float64 { return t.TotalS }),
			report.Number("speedup", "speed-up", times, func(t figures) float64 { return t.Speedup }).
				Range(func(t figures) *[2]float64 { return &[2]float64{t.SpeedupLow, t.SpeedupHigh} }),
			report.Number("tokens_per_s_per_gpu", "tok/s/GPU", human.Number, func(t figures) float64 { return t.TokensPerSPerGPU }),
			report.Number("decode_tokens_per_s_per_gpu", "", nil, func(t figures) float64 { return t.DecodeTokensPerSPerGPU }),
			report.Number("cost_per_million_tokens", "cost/M tok", human.Number, func(t figures) optional { return t.CostPerMillionTokens }),
			report.Number("cost_per_million_decode_tokens", "", nil, func(t figures) optional { return t.CostPerMillionDecodeTokens }),
			report.Text("bound", "bound", func(t figures) string { return string(t.Bound.Or("")) }),
		),
		lo.Map(stepColumns(), func(c report.Column[outcome], _ int) report.Column[outcome] { return c.Only(report.InFile) }),
		[]report.Column[outcome]{
			report.Text("detail", "", func(outcome) string { return string(p.Detail) }),
			report.Flag("simulated", "", func(outcome) bool { return p.Simulated }),
		},
	)...)
}

func stepColumns() []report.Column[outcome] {
	var columns []report.Column[scenario.Times]
	for phase := range model.Phase(model.NumPhases) {
		columns = append(columns, report.Number(phase.String()+"_step_s", phase.String()+" step", human.Seconds,
			func(t scenario.Times) float64 { return cmp.Or(t.Phases[phase.String()].StepS, math.NaN()) }))
	}
	for _, resource := range [][2]string{{"flops", "FLOP/s"}, {"bandwidth", "bandwidth"}, {"link", "link"}} {
		columns = append(columns, report.Number("sensitivity_"+resource[0], "2x "+resource[1], times,
			func(t scenario.Times) float64 { return cmp.Or(t.Sensitivity[resource[0]], math.NaN()) }))
	}
	return report.Within(timesOf, columns...)
}

func memoryTable(all []outcome) report.Table {
	bytes := func(name string, value func(*scenario.Memory) int64) report.Column[outcome] {
		return report.Number("", name, func(n float64) string { return human.Bytes(int64(n)) }, func(o outcome) int64 { return value(o.Memory) })
	}
	return report.NewTable(lo.Filter(all, func(o outcome, _ int) bool { return o.Memory != nil }),
		report.Text("", "target", outcomeLabel),
		report.Text("", "deployment", func(o outcome) string { return o.Deployment }),
		bytes("weights", func(m *scenario.Memory) int64 { return m.WeightBytes }),
		bytes("peak KV", func(m *scenario.Memory) int64 { return m.PeakKVBytes }),
		bytes("room for KV", func(m *scenario.Memory) int64 { return m.KVSpaceBytes }),
		report.Text("", "fits", fits),
	)
}

func fits(o outcome) string {
	switch {
	case !o.Fits.Known:
		return "unknown"
	case o.Fits.Value:
		return "yes"
	case o.Memory.WeightsFit:
		return "no: KV"
	}
	return "no: weights"
}

func usable(o outcome) bool { return o.Times != nil && o.Fits.Or(true) }

func speedupPlot(all []outcome, name func(outcome) string) chart.Plot {
	c := chart.Ranking{Title: "Speed-up on the same batches", Label: "speed-up (source = 1)", Guide: 1, Note: "The batches are held fixed."}
	for _, o := range all {
		if o.Times == nil {
			continue
		}
		bar := chart.Rank{Name: name(o), Value: o.Speedup, Span: chart.Span{Low: o.SpeedupLow, High: o.SpeedupHigh}, Color: chart.Blue}
		if !o.Fits.Or(true) {
			bar.Name, bar.Color = name(o)+" (does not fit)", chart.Grey
		}
		c.Bars = append(c.Bars, bar)
	}
	return chart.Plot{Name: "speedup", Chart: c, Caption: "Speed-up over the source on the same batches. Whiskers are the range."}
}

func projectionVerdict(source scenario.Outcome, fitting []outcome) string {
	if len(fitting) == 0 {
		return "The run's largest batches do not fit in the memory of any target, so their speed-ups are rough."
	}
	first, span := best(fitting, sureSpeedup), "exact"
	if first.SpeedupLow != first.SpeedupHigh {
		span = between(human.Number, [2]float64{first.SpeedupLow, first.SpeedupHigh})
	}
	text := fmt.Sprintf("On %s these batches would take %s instead of %s, a speed-up of %s (%s; %s).",
		first.Label, human.Seconds(first.TotalS), human.Seconds(source.TotalS), times(first.Speedup), span, first.Evidence)
	faster := lo.Filter(fitting, func(o outcome, _ int) bool { return o.Speedup > first.Speedup })
	if len(faster) > 0 {
		text += " Projected faster, but rough and by less than their range: " + joined(lo.Take(faster, 4), outcomeLabel) + "."
	} else if len(fitting) > 1 {
		text += " No other target that fits is projected faster."
	}
	source.Label = "the source"
	return text + cheapest(append([]outcome{&source}, fitting...))
}

func sureSpeedup(o outcome) float64 { return o.Sure(o.Speedup, o.SpeedupLow) }

// cheapest names the outcome that costs least, and those that the ranges cannot tell from it.
func cheapest(all []outcome) string {
	priced := lo.Filter(all, func(o outcome, _ int) bool { return o.CostPerMillionTokens.Known })
	if len(priced) < 2 {
		return ""
	}
	first := best(priced, func(o outcome) float64 { return sureSpeedup(o) / o.Speedup / o.CostPerMillionTokens.Value })
	text := fmt.Sprintf(" Of those with a price, %s costs least: %s a million tokens (%s).", first.Label, human.Number(first.CostPerMillionTokens.Value), first.Evidence)
	near := lo.Filter(lo.Without(priced, first), func(o outcome, _ int) bool {
		return o.CostPerMillionTokens.Value/first.CostPerMillionTokens.Value < max(first.Speedup/first.SpeedupLow, o.SpeedupHigh/o.Speedup)
	})
	if len(near) > 0 {
		text += " Too close to call: " + joined(near, outcomeLabel) + "."
	}
	return text
}
