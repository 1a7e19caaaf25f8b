package simulation

import (
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

func (all *Capacities) page() *report.Document {
	p := &report.Document{
		Program: results.Program, Title: "Capacity", Subtitle: all.question(), Simulated: true,
		Verdict: "No target meets the SLO at any rate.", Tone: report.Bad,
		Notes:    slices.Concat(all.notes(), all.warnings()),
		Sections: []report.Section{{Title: "Targets", Table: all.typed()}, {}}, Data: all, DataFile: "capacity.json",
	}
	if lo.SomeBy(all.Targets, func(c scenario.Capacity) bool { return len(c.Trials) > 0 }) {
		p.Sections[1].Plots = []chart.Plot{all.searchPlot()}
	}
	met := lo.Filter(all.Targets, func(c scenario.Capacity, _ int) bool { return c.Rate.Known })
	if len(met) == 0 {
		return p
	}
	fastest := lo.MaxBy(met, func(a, b scenario.Capacity) bool { return a.Rate.Value > b.Rate.Value })
	p.Verdict, p.Tone = fmt.Sprintf("%s meets the SLO at up to %g %s a second", all.name(fastest), fastest.Rate.Value, all.unit()), report.Good
	p.Verdict += lo.Ternary(len(met) > 1, ", the most of any target.", ".")
	priced := lo.Filter(met, func(c scenario.Capacity, _ int) bool { return c.OutputCost.Known })
	if len(priced) > 1 {
		cheapest := lo.MinBy(priced, func(a, b scenario.Capacity) bool { return a.OutputCost.Value < b.OutputCost.Value })
		p.Verdict += fmt.Sprintf(" Of those with a price, %s costs least: %s for a million output tokens, at %g %s a second.",
			all.name(cheapest), human.Number(cheapest.OutputCost.Value), cheapest.Rate.Value, all.unit())
		p.Sections[1].Plots = append(p.Sections[1].Plots, all.costPlot(priced))
	}
	run := results.Document(fastest.Summary)
	run.Title, run.Simulated = fmt.Sprintf("The run of %s at %g %s a second", all.name(fastest), fastest.Rate.Value, all.unit()), false // the page has said so
	p.Parts = []*report.Document{run}
	return p
}

func (all *Capacities) searchPlot() chart.Plot {
	searches := lo.FilterMap(all.Targets, func(c scenario.Capacity, _ int) (results.Search, bool) {
		trials := lo.Map(c.Trials, func(t scenario.Trial, _ int) chart.Point { return chart.Point{X: t.Rate, Y: t.Attainment} })
		return results.Search{Name: all.name(c), Trials: trials, Winner: c.Rate.Value}, len(trials) > 0
	})
	return results.SearchPlot("capacity", searches, all.Objectives, all.Attainment, all.unit(), report.SimulatedNote)
}

func (all *Capacities) costPlot(priced []scenario.Capacity) chart.Plot {
	bars := lo.Map(priced, func(c scenario.Capacity, _ int) chart.Rank {
		return chart.Rank{Name: all.name(c), Value: c.OutputCost.Value}
	})
	return chart.Plot{
		Name: "capacity-cost", Caption: "The cost of each target at its highest rate, in the currency of its price.",
		Chart: chart.Ranking{Title: "Cost", Label: "for a million output tokens", Note: report.SimulatedNote, Bars: bars},
	}
}

func (all *Capacities) typed() report.Table {
	columns := []report.Column[scenario.Capacity]{report.Text("", "target", all.name)}
	for _, col := range all.columns() {
		columns = append(columns, report.Number("", col.label, human.Number, col.value))
	}
	return report.NewTable(all.Targets, append(columns, report.Text("", "limited by", func(c scenario.Capacity) string { return c.LimitedBy }))...)
}
