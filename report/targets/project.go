package targets

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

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
	names := newNames(lo.Map(p.Targets, func(o outcome, _ int) string { return o.Label }))
	name := func(o outcome) string { return names.of(o.Label) }
	maps := heatMaps(lists, "speedup", "Where a row or a column stops changing, more of that resource no longer pays.",
		func(i int) float64 {
			if !usable(p.Targets[i], 0) {
				return math.NaN()
			}
			return p.Targets[i].Speedup
		},
		func(x, y chart.Axis, values [][]float64) chart.Picture {
			return chart.HeatMap{Title: "Speed-up on the same batches", Factors: true, X: x, Y: y, Values: values}
		})
	source := cmp.Or(p.Source.Deployment, fmt.Sprintf("%d x %s", p.Source.TP, cmp.Or(p.Source.Device, "an unnamed device")))
	return &report.Document{
		Title: "Projection onto other hardware", Subtitle: source + ", from " + p.Log, Simulated: p.Simulated, Data: p, DataFile: "projection.json",
		Facts: []report.Fact{
			{Name: "log", Value: fmt.Sprintf("%s: %s, detail %s, clock %s", p.Log, human.Plural(p.Steps, "step"), p.Detail, p.Clock)},
			{Name: "source", Value: source},
			{Name: "projector", Value: fmt.Sprintf("%s; off by %s on the source's steps", p.Projector, human.Percent(p.ErrorPct))},
		},
		Verdict: projectionVerdict(p), Tone: toneOf(lo.Filter(p.Targets, usable)), Notes: p.Notes,
		Sections: []report.Section{
			{Title: names.title(), File: "projection.csv", Table: report.NewTable(all, projectionColumns(p, name)...)},
			{Plots: append(maps, speedupPlot(all, name))},
			{Title: "The mean step of each phase, and the further speed-up from doubling a resource",
				Table: report.NewTable(all, append([]report.Column[outcome]{report.Text("", "target", name)}, stepColumns()...)...)},
			{Title: "Memory of one device", Reach: report.OnPage, Note: "The run's largest batch holds " + human.Plural(p.PeakKVTokens, "token") + ".",
				Table: memoryTable(all)},
		},
	}
}

func timesOf(o outcome) *scenario.Times { return o.Times }

func projectionColumns(p *scenario.Projection, name func(outcome) string) []report.Column[outcome] {
	type figures = scenario.Times
	type optional = model.Optional[float64]
	return slices.Concat(
		labelColumns(outcomeLabel, name, func(o outcome) string { return caveat(o.Grade, o.Notes...) }),
		[]report.Column[outcome]{
			report.Text("device", "", func(o outcome) string { return o.Device }),
			report.Number("tp", "tp", human.Whole, func(o outcome) int { return o.TP }),
			report.Text("fits", "", func(o outcome) string { return knownBool(o.Fits) }),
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
		gradeColumns(func(o outcome) scenario.Grade { return o.Grade }))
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

func knownBool(b model.Optional[bool]) string {
	if !b.Known {
		return ""
	}
	return strconv.FormatBool(b.Value)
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

func usable(o outcome, _ int) bool { return o.Times != nil && o.Fits.Or(true) }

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

func projectionVerdict(p *scenario.Projection) string {
	fitting := lo.Filter(p.Targets, usable)
	answered := lo.Filter(p.Targets, func(o outcome, _ int) bool { return o.Times != nil })
	if len(answered) == 0 {
		return withheld(lo.Map(p.Targets, func(o outcome, _ int) scenario.Grade { return o.Grade }))
	} else if len(fitting) == 0 {
		return "The run's largest batches do not fit in the memory of any target, so their speed-ups are rough."
	}
	best := slices.MaxFunc(fitting, func(a, b outcome) int { return cmp.Compare(sureSpeedup(a), sureSpeedup(b)) })
	span := "exact"
	if best.SpeedupLow != best.SpeedupHigh {
		span = between(human.Number, [2]float64{best.SpeedupLow, best.SpeedupHigh})
	}
	text := fmt.Sprintf("On %s these batches would take %s instead of %s, a speed-up of %s (%s; %s).",
		best.Label, human.Seconds(best.TotalS), human.Seconds(p.Source.TotalS), times(best.Speedup), span, best.Evidence)
	faster := lo.Filter(fitting, func(o outcome, _ int) bool { return o.Speedup > best.Speedup })
	if len(faster) > 0 {
		text += " Projected faster, but rough and by less than their range: " + joined(lo.Take(faster, 4), outcomeLabel) + "."
	} else if len(fitting) > 1 {
		text += " No other target that fits is projected faster."
	}
	source := *p.Source
	source.Label = "the source"
	return text + cheapest(append([]outcome{&source}, fitting...)) + othersWithheld(len(p.Targets)-len(answered))
}

// sureSpeedup lets a rough answer win only by more than its range.
func sureSpeedup(o outcome) float64 {
	if o.Evidence == scenario.Rough {
		return o.SpeedupLow
	}
	return o.Speedup
}

// cheapest names the outcome that costs least, and those that the ranges cannot tell from it.
func cheapest(all []outcome) string {
	priced := lo.Filter(all, func(o outcome, _ int) bool { return o.CostPerMillionTokens.Known })
	if len(priced) < 2 {
		return ""
	}
	sureCost := func(o outcome) float64 { return o.CostPerMillionTokens.Value * o.Speedup / sureSpeedup(o) }
	slices.SortStableFunc(priced, func(a, b outcome) int { return cmp.Compare(sureCost(a), sureCost(b)) })
	best := priced[0]
	text := fmt.Sprintf(" Of those with a price, %s costs least: %s a million tokens (%s).", best.Label, human.Number(best.CostPerMillionTokens.Value), best.Evidence)
	near := lo.Filter(priced[1:], func(o outcome, _ int) bool {
		return o.CostPerMillionTokens.Value/best.CostPerMillionTokens.Value < max(best.Speedup/best.SpeedupLow, o.SpeedupHigh/o.Speedup)
	})
	if len(near) > 0 {
		text += " Too close to call: " + joined(near, outcomeLabel) + "."
	}
	return text
}
