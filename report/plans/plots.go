package plans

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/plan"
	"stepcheck/report"
	"stepcheck/report/chart"
)

func (r *result) plots() (plots []chart.Plot) {
	if len(r.Front) > 0 {
		plots = append(plots, chart.Plot{Name: "pareto", Chart: r.pareto(), Caption: "Up and right is better. Each grey dot is one layout at one load. " +
			"A line joins a device's best runs among those that keep any limit on TTFT, and the numbers are the plans."})
	}
	if len(r.Plans) > 1 {
		plots = append(plots, chart.Plot{Name: "rates", Chart: r.rates(), Caption: "Each plan's rate, in order of rank. Whiskers are the range."})
	}
	return plots
}

func (r *result) rates() chart.Ranking {
	bars := lo.Map(r.Plans, func(p row, i int) chart.Rank {
		ends := lo.FromPtr(p.RateRange)
		return chart.Rank{Name: fmt.Sprintf("%d: %d x %s", i+1, p.GPUs, p.On), Value: p.Rate, Span: chart.Span{Low: ends[0], High: ends[1]}}
	})
	return chart.Ranking{Title: "Highest rate within the SLO", Label: r.RateUnit, Guide: r.Rate, Bars: bars}
}

func (r *result) pareto() chart.Chart {
	place := func(p plan.Point, _ int) chart.Point { return chart.Point{X: p.UserRate, Y: p.GPURate} }
	keeping := lo.Filter(r.Points, func(p plan.Point, _ int) bool { return p.KeepsTTFT })
	series := []chart.Series{{Kind: chart.Dots, Color: chart.Grey, Points: lo.Map(keeping, place)}}
	colors := []chart.Color{chart.Blue, chart.Orange, chart.Green, chart.Red, chart.Purple, chart.Sky}
	for i, front := range lo.PartitionBy(r.Front, func(p plan.Point) string { return p.On }) {
		series = append(series, chart.Series{Name: front[0].On, Color: colors[i%len(colors)], Points: lo.Map(front, place)})
	}
	plans := chart.Series{Name: "plans", Kind: chart.Dots, Color: chart.Black}
	for i, p := range r.Plans {
		plans.Points = append(plans.Points, chart.Point{X: p.UserRate, Y: p.OutputRate / float64(p.GPUs)})
		plans.Labels = append(plans.Labels, strconv.Itoa(i+1))
	}
	if len(r.Plans) > 0 {
		series = append(series, plans)
	}
	return chart.Chart{
		Title: "Throughput against each user's speed", Note: fmt.Sprintf("%d simulated runs", len(keeping)), Series: series,
		X: chart.Axis{Label: "output tokens a second for each user (1 / mean TPOT)", Log: true},
		Y: chart.Axis{Label: "output tokens a second for each GPU", Zero: true},
	}
}

// frontTable has a row for each run of neighbouring points with one layout.
func (r *result) frontTable() report.Table {
	type stretch struct{ from, to plan.Point }
	var stretches []stretch
	for i, p := range r.Front {
		if i == 0 || p.On != r.Front[i-1].On || p.Layout != r.Front[i-1].Layout {
			stretches = append(stretches, stretch{from: p})
		}
		stretches[len(stretches)-1].to = p
	}
	span := func(from, to float64) string {
		return strings.Join(lo.Uniq([]string{human.Number(from), human.Number(to)}), " to ")
	}
	return report.NewTable(stretches,
		report.Text("", "on", func(s stretch) string { return s.from.On }),
		report.Text("", "layout", func(s stretch) string { return s.from.Layout }),
		report.Text("", "tok/s for each user", func(s stretch) string { return span(s.from.UserRate, s.to.UserRate) }),
		report.Text("", "tok/s for each GPU", func(s stretch) string { return span(s.from.GPURate, s.to.GPURate) }),
	)
}
