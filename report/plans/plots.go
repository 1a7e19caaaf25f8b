package plans

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report/chart"
)

func (r *result) plots() (plots []chart.Plot) {
	if len(r.Plans) > 1 {
		plots = append(plots, chart.Plot{Name: "rates", Chart: r.ranking(), Caption: "What ranks the plans, with the first in green and rough ones in grey. Whiskers are the range."})
	}
	if len(r.Front) > 0 {
		plots = append(plots, chart.Plot{Name: "pareto", Chart: r.pareto(), Caption: "Up and right is better. Each grey dot is one layout at one load. " +
			"A line joins a device's best runs among those that keep any limit on TTFT, and the numbers are the plans. " +
			"A plan lies under its line where it has capacity to spare."})
	}
	return plots
}

// ranking has what ranks the plans: a cost if they have one, and else their rates or their GPUs.
func (r *result) ranking() chart.Ranking {
	ranking := chart.Ranking{Title: "Highest rate within the SLO: more is better", Label: r.RateUnit}
	value := func(_ row, rate float64) float64 { return rate }
	switch {
	case r.Priced() && r.Rate > 0:
		ranking = chart.Ranking{Title: fmt.Sprintf("Cost of %g %s within the SLO: less is better", r.Rate, r.RateUnit), Label: "cost of the GPUs for an hour"}
		value = func(p row, _ float64) float64 { return p.HourlyCost.Value }
	case r.Priced():
		ranking = chart.Ranking{Title: "Cost within the SLO: less is better", Label: fmt.Sprintf("cost of the %d GPUs for a million tokens, in and out", r.GPUs)}
		value = func(p row, rate float64) float64 {
			paid := p.Rate / p.Score / p.HourlyCost.Value // over the cost of the GPUs that it uses
			return p.TotalCost.Value * paid * p.Rate / cmp.Or(rate, p.Rate)
		}
	case r.Rate > 0:
		ranking = chart.Ranking{Title: fmt.Sprintf("GPUs for %g %s within the SLO: fewer is better", r.Rate, r.RateUnit), Label: "GPUs"}
		value = func(p row, _ float64) float64 { return float64(p.GPUs) }
	}
	short := strings.NewReplacer(" x ", "x", " prefill", "", " decode", "")
	for _, p := range r.Plans {
		bar := chart.Rank{Name: fmt.Sprintf("%d: %s, %s", p.number, short.Replace(p.Layout), p.On), Value: value(p, p.Rate), Color: chart.Blue}
		if p.RateRange != nil && r.Rate == 0 {
			low, high := value(p, p.RateRange[0]), value(p, p.RateRange[1])
			bar.Span = chart.Span{Low: min(low, high), High: max(low, high)}
		}
		switch {
		case p.number == 1:
			bar.Color = chart.Green
		case p.Evidence != scenario.Supported:
			bar.Color = chart.Grey
		}
		ranking.Bars = append(ranking.Bars, bar)
	}
	return ranking
}

// pareto divides by the price, if there is one for all, so that the highest point is the cheapest.
func (r *result) pareto() chart.Chart {
	label, place := "output tokens a second for each GPU", func(p plan.Point) chart.Point { return chart.Point{X: p.UserRate, Y: p.GPURate} }
	if r.Priced() {
		label = "million output tokens for each unit of cost"
		place = func(p plan.Point) chart.Point {
			return chart.Point{X: p.UserRate, Y: p.GPURate * 3600 / 1e6 / float64(p.Price)}
		}
	}
	series := func(s chart.Series, points []plan.Point) chart.Series {
		for _, p := range points {
			s.Points, s.Tips = append(s.Points, place(p)), append(s.Tips, fmt.Sprintf("%s on %s, budget %d", p.Layout, p.On, p.Budget))
		}
		return s
	}
	keeping := lo.Filter(r.Points, func(p plan.Point, _ int) bool { return p.KeepsTTFT })
	all := []chart.Series{series(chart.Series{Kind: chart.Dots, Color: chart.Grey}, keeping)}
	colors := []chart.Color{chart.Blue, chart.Orange, chart.Red, chart.Purple, chart.Sky}
	for i, front := range lo.PartitionBy(r.Front, func(p plan.Point) string { return p.On }) {
		all = append(all, series(chart.Series{Name: front[0].On, Color: colors[i%len(colors)]}, front))
	}
	points := lo.Map(r.Plans, func(p row, _ int) plan.Point {
		return plan.Point{On: p.On, Layout: p.Layout, Budget: p.Budget, UserRate: p.UserRate, GPURate: p.OutputRate / float64(p.GPUs), Price: p.Server.Price}
	})
	numbers := lo.Map(r.Plans, func(p row, _ int) string { return strconv.Itoa(p.number) })
	if len(points) > 1 {
		all = append(all, series(chart.Series{Name: "other plans", Kind: chart.Dots, Color: chart.Black, Labels: numbers[1:]}, points[1:]))
	}
	if len(points) > 0 {
		all = append(all, series(chart.Series{Name: "the first plan", Kind: chart.Dots, Color: chart.Green, Labels: numbers[:1]}, points[:1]))
	}
	return chart.Chart{
		Title: "Throughput against each user's speed", Note: fmt.Sprintf("%d simulated runs", len(keeping)), Series: all,
		X: chart.Axis{Label: "output tokens a second for each user (1 / mean TPOT)", Log: true}, Y: chart.Axis{Label: label, Zero: true},
	}
}
