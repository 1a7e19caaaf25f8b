package planreport

import (
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/plan"
	"stepcheck/report/chart"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteFiles writes plan.json, plan.csv, the plots and report.html, each to what create returns
// for its name. The page quotes command.
func (r *Report) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	p := &page.Page{
		Title: "What to deploy", Subtitle: r.Model, Simulated: r.Simulated,
		Verdict: r.verdict(), Tone: lo.Ternary(len(r.Plans) > 0, page.Good, page.Bad), Next: r.actions(),
		Notes: r.Notes, Deployment: r.facts(), Command: command,
	}
	if len(r.rows()) > 0 {
		p.Lead = []page.Table{{Title: "Plans", Note: r.key(), Table: r.table()}}
		p.Tables = []page.Table{{Title: "More on each plan", Note: "A target is for --to in 'stepload simulate' and 'stepcheck whatif'.", Table: r.details()}}
	}
	if len(r.Front) > 0 {
		p.Plots = []page.Plot{{Name: "pareto", Chart: r.pareto(), Caption: "Up and right is better. Each grey dot is one layout at one load. " +
			"A line joins a device's best runs among those that keep any limit on TTFT, and the numbers are the plans."}}
		p.Tables = append(p.Tables, page.Table{Title: "The Pareto front", Note: "Each stretch of a line that one layout holds.", Table: r.frontTable()})
	}
	if len(r.Plans) > 1 {
		p.Plots = append(p.Plots, page.Plot{Name: "rates", Chart: r.rates(), Caption: "Each plan's rate, in order of rank. Whiskers are the range."})
	}
	return p.WriteFiles(create, page.Files{"plan.json": page.JSON(r), "plan.csv": r.writeCSV})
}

func (r *Report) details() table.Table {
	columns := r.shown(false)
	t := table.Table{Header: slices.Concat([]string{"plan"}, names(columns), []string{"target"}), Left: []int{1 + len(columns)}}
	for i, p := range r.rows() {
		t.Add(slices.Concat([]string{strconv.Itoa(i + 1)}, cells(columns, p), []string{p.Target})...)
	}
	return t
}

func (r *Report) rates() chart.Ranking {
	bars := lo.Map(r.Plans, func(p Plan, i int) chart.Rank {
		ends := lo.FromPtr(p.RateRange)
		return chart.Rank{Name: fmt.Sprintf("%d: %d x %s", i+1, p.GPUs, p.On), Value: p.Rate, Span: chart.Span{Low: ends[0], High: ends[1]}}
	})
	return chart.Ranking{Title: "Highest rate within the SLO", Label: r.RateUnit, Guide: r.Rate, Bars: bars}
}

func (r *Report) pareto() chart.Chart {
	place := func(p plan.Point, _ int) chart.Point { return chart.Point{X: p.UserRate, Y: p.GPURate} }
	keeping := lo.Filter(r.answer.Points, func(p plan.Point, _ int) bool { return p.KeepsTTFT })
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
func (r *Report) frontTable() table.Table {
	t := table.Table{Header: []string{"on", "layout", "tok/s for each user", "tok/s for each GPU"}, Left: []int{1}}
	span := func(from, to float64) string {
		return lo.Ternary(from == to, "", human.Number(from)+" to ") + human.Number(to)
	}
	first := r.Front[0]
	for i, p := range r.Front {
		next := lo.NthOrEmpty(r.Front, i+1)
		if next.On != p.On || next.Layout != p.Layout {
			t.Add(p.On, p.Layout, span(first.UserRate, p.UserRate), span(first.GPURate, p.GPURate))
			first = next
		}
	}
	return t
}
