package sweep

import (
	"math"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model/human"
	"stepcheck/report/chart"
)

// A plot is panels of figures, one above the other, against throughput.
type plot struct {
	file, title string
	panels      []column
}

var allPlots = []plot{
	{"ttft", "TTFT", []column{{"median_ttft_ms", "median (ms)"}, {"p99_ttft_ms", "99th percentile (ms)"}}},
	{"tpot", "TPOT", []column{{"median_tpot_ms", "median (ms)"}, {"p99_tpot_ms", "99th percentile (ms)"}}},
	{"e2el", "E2EL", []column{{"median_e2el_ms", "median (ms)"}, {"p99_e2el_ms", "99th percentile (ms)"}}},
	{"energy", "GPU energy", []column{{watch.JoulesPerToken, "per output token (J)"}, {watch.MeanPower, "mean power (W)"}}},
}

// byWorkload returns the finished points of each workload.
func (all *Results) byWorkload() [][]Row {
	return lo.PartitionBy(finished(all.means()), func(r Row) string { return r.Point.Workload.Name })
}

// plots returns those that have anything to show.
func (all *Results) plots() (plots []chart.Plot) {
	for _, rows := range all.byWorkload() {
		workload := rows[0].Point.Workload
		slo := workload.Run.Figures.Objective
		limits := map[string]time.Duration{"ttft": slo.TTFT, "tpot": slo.TPOT, "e2el": slo.E2EL}
		for _, p := range allPlots {
			if lo.SomeBy(rows, func(r Row) bool { return r.has(p.panels[0].key) }) {
				plots = append(plots, chart.Plot{
					Name: "sweep-" + workload.Name + "-" + p.file, Caption: p.title + " at each load. Lower right is better.", Chart: p.stack(rows, limits[p.file])})
			}
		}
	}
	return plots
}

func (p plot) stack(rows []Row, limit time.Duration) chart.Stack {
	stack := chart.Stack(lo.Map(p.panels, func(panel column, _ int) chart.Chart {
		return results.WithSLO(draw(rows, panel), limit)
	}))
	stack[0].Title = p.title + " against throughput: " + rows[0].Point.Workload.Name
	for i := range stack[1].Series {
		stack[1].Series[i].Name = "" // one legend serves both
	}
	return stack
}

// searchPlots returns a plot for each workload that was searched.
func (all *Results) searchPlots() (plots []chart.Plot) {
	for _, rows := range all.byWorkload() {
		workload := rows[0].Point.Workload
		if workload.Loads.Search == nil {
			continue
		}
		var lines []results.Search
		for _, a := range all.answers() {
			if a.point.Workload != workload {
				continue
			}
			trials := lo.FilterMap(rows, func(r Row, _ int) (chart.Point, bool) {
				return chart.Point{X: r.Point.Load.Rate, Y: r.figure("attainment_pct")}, r.Point.Load.Rate > 0 && seriesOf(r.Point) == seriesOf(a.point)
			})
			lines = append(lines, results.Search{Name: deployment(a.point), Trials: trials, Winner: a.rate()})
		}
		figures := workload.Run.Figures
		plot := results.SearchPlot("sweep-"+workload.Name+"-search", lines, figures.Objective, figures.Attainment, unit(workload))
		plot.Caption = "The search for " + workload.Name + ". " + plot.Caption
		plots = append(plots, plot)
	}
	return plots
}

// draw joins the points of each server and clock in the order of their loads. A line of
// rates is kept apart from one of concurrencies.
func draw(rows []Row, panel column) chart.Chart {
	throughput := column{"output_throughput", "output tokens a second"}
	if !lo.EveryBy(rows, func(r Row) bool { return r.has(throughput.key) }) {
		throughput = column{"request_throughput", "requests a second"}
	}
	closed := func(r Row) bool { return r.Point.Load.Concurrency > 0 }
	line := func(r Row) string {
		if closed(r) && !lo.EveryBy(rows, closed) {
			return deployment(r.Point) + ", closed loop"
		}
		return deployment(r.Point)
	}
	c := chart.Chart{X: chart.Axis{Label: throughput.title, Zero: true}, Y: chart.Axis{Label: panel.title}}
	var values []float64
	for _, group := range lo.PartitionBy(rows, line) {
		s := chart.Series{Name: line(group[0])}
		for _, r := range group {
			x, y := r.figure(throughput.key), r.figure(panel.key)
			if !math.IsNaN(x + y) {
				s.Tips = append(s.Tips, r.name()+": "+human.Number(y))
				s.Points, values = append(s.Points, chart.Point{X: x, Y: y}), append(values, y)
			}
		}
		c.Series = append(c.Series, s)
	}
	// Past saturation, latency grows so much that a linear axis would flatten all the rest.
	c.Y.Log = lo.Min(values) > 0 && lo.Max(values) > 20*lo.Min(values)
	c.Y.Zero = !c.Y.Log
	return c
}
