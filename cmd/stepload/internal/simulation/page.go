package simulation

import (
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

func (all *Capacities) page() *page.Page {
	p := &page.Page{
		Program: results.Program, Title: "Capacity", Subtitle: all.question(), Simulated: true,
		Verdict: "No target meets the SLO at any rate.", Tone: page.Bad,
		Notes: slices.Concat(all.notes(), all.warnings()),
		Lead:  []page.Table{{Title: "Targets", Table: all.table()}},
	}
	if lo.SomeBy(all.Targets, func(c scenario.Capacity) bool { return len(c.Trials) > 0 }) {
		p.Opening = []page.Plot{all.searchPlot()}
	}
	met := lo.Filter(all.Targets, func(c scenario.Capacity, _ int) bool { return c.Rate.Known })
	if len(met) == 0 {
		return p
	}
	fastest := lo.MaxBy(met, func(a, b scenario.Capacity) bool { return a.Rate.Value > b.Rate.Value })
	p.Verdict, p.Tone = fmt.Sprintf("%s meets the SLO at up to %g %s a second", all.name(fastest), fastest.Rate.Value, all.unit()), page.Good
	p.Verdict += lo.Ternary(len(met) > 1, ", the most of any target.", ".")
	priced := lo.Filter(met, func(c scenario.Capacity, _ int) bool { return c.OutputCost.Known })
	if len(priced) > 1 {
		cheapest := lo.MinBy(priced, func(a, b scenario.Capacity) bool { return a.OutputCost.Value < b.OutputCost.Value })
		p.Verdict += fmt.Sprintf(" Of those with a price, %s costs least: %s for a million output tokens, at %g %s a second.",
			all.name(cheapest), human.Number(cheapest.OutputCost.Value), cheapest.Rate.Value, all.unit())
		p.Opening = append(p.Opening, all.costPlot(priced))
	}
	run := results.RunPage(fastest.Summary)
	run.Title, run.Simulated = fmt.Sprintf("The run of %s at %g %s a second", all.name(fastest), fastest.Rate.Value, all.unit()), false // the page has said so
	p.Parts = []*page.Page{run}
	return p
}

func (all *Capacities) searchPlot() page.Plot {
	searches := lo.FilterMap(all.Targets, func(c scenario.Capacity, _ int) (results.Search, bool) {
		trials := lo.Map(c.Trials, func(t scenario.Trial, _ int) chart.Point { return chart.Point{X: t.Rate, Y: t.Attainment} })
		return results.Search{Name: all.name(c), Trials: trials, Winner: c.Rate.Value}, len(trials) > 0
	})
	return results.SearchPlot("capacity", searches, all.Objectives, all.Attainment, all.unit(), results.SimulatedNote)
}

func (all *Capacities) costPlot(priced []scenario.Capacity) page.Plot {
	bars := lo.Map(priced, func(c scenario.Capacity, _ int) chart.Rank {
		return chart.Rank{Name: all.name(c), Value: c.OutputCost.Value}
	})
	return page.Plot{
		Name: "capacity-cost", Caption: "The cost of each target at its highest rate, in the currency of its price.",
		Chart: chart.Ranking{Title: "Cost", Label: "for a million output tokens", Note: results.SimulatedNote, Bars: bars},
	}
}
