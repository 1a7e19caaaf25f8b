package sweep

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// Document says what the sweep measured.
func (all *Results) Document() *report.Document {
	failures := lo.FilterMap(lo.UniqBy(all.Points, func(r Row) string { return r.Error }), func(r Row, _ int) (report.Item, bool) {
		return report.Item{Label: r.Name, Details: strings.Split(r.Error, "\n")}, r.Error != "" // each cause once, with the first point that it cost
	})
	d := &report.Document{
		Program: results.Program, Title: "Sweep", Simulated: lo.SomeBy(all.Points, func(r Row) bool { return r.Simulated }),
		Subtitle: fmt.Sprintf("%d of %s finished", all.Count(Finished), human.Plural(len(all.Points), "run")), Data: all, DataFile: "sweep.json",
	}
	err := all.Verdict()
	if err != nil {
		d.Verdict, d.Tone = "Warning: "+err.Error()+".", report.Bad
	}
	var searches, curves []chart.Plot
	finished := lo.Filter(all.byPoint(), func(r repeats, _ int) bool { return r.Status == Finished })
	for _, points := range lo.PartitionBy(finished, func(r repeats) string { return r.Workload }) {
		answers := lo.Filter(all.answers(), func(a answer, _ int) bool { return a.Workload == points[0].Workload })
		d.Verdict, curves = strings.TrimSpace(d.Verdict+" "+best(points, answers)), append(curves, plots(points)...)
		if len(answers) > 0 {
			searches = append(searches, searchPlot(points, answers))
		}
	}
	d.Figures = lo.FilterMap(all.answers(), func(a answer, _ int) (report.Figure, bool) {
		return report.Figure{Label: a.name(), Value: fmt.Sprint(a.Met), Hint: a.unit() + " a second within the SLO"}, a.Met > 0
	})
	d.Sections = []report.Section{
		{Plots: searches},
		all.mainFigures(),
		{Title: "Searches", Items: lo.Map(all.answers(), func(a answer, _ int) report.Item { return report.Item{Label: a.name(), Text: a.String()} })},
		{Title: "Differences", Items: lo.Map(all.Comparisons, func(c comparison, _ int) report.Item { return report.Item{Text: c.Conclusion} })},
		{Title: "Failures", Items: failures},
		{Plots: curves},
		{Reach: report.InFile, File: "sweep.csv", Table: all.everyFigure()},
	}
	return d
}

// best says what the sweep found for one workload.
func best(points []repeats, answers []answer) string {
	highest := lo.MaxBy(answers, func(a, b answer) bool { return a.Met > b.Met })
	if highest.Met > 0 {
		return highest.name() + ": " + highest.String() + "."
	}
	most := lo.MaxBy(points, func(a, b repeats) bool { return a.mean("request_throughput") > b.mean("request_throughput") })
	return fmt.Sprintf("The highest throughput of %s is %s requests a second, at %s.", most.Workload, human.Number(most.mean("request_throughput")), most.Name)
}

type column struct{ key, title string }

func (all *Results) mainFigures() report.Section {
	section := report.Section{Note: "Times are in ms."}
	columns := []report.Column[repeats]{report.Text("", "point", func(r repeats) string { return r.Name }).Link(repeats.page)}
	if lo.SomeBy(all.Points, func(r Row) bool { return r.Repeat > 1 }) {
		section.Note += " Each figure is the mean of the point's runs."
		columns = append(columns, report.Number("", "runs", human.Whole, func(r repeats) int { return len(r.completed) }))
	}
	for _, c := range []column{
		{"request_throughput", "req/s"}, {"output_throughput", "out tok/s"},
		{"median_ttft_ms", "TTFT p50"}, {"p99_ttft_ms", "p99"}, {"median_tpot_ms", "TPOT p50"}, {"p99_tpot_ms", "p99"},
		{"p99_e2el_ms", "E2EL p99"}, {"failed", "failed"}, {"attainment_pct", "in SLO %"},
		{"server_peak_kv_pct", "KV %"}, {watch.MeanPower, "W"}, {watch.JoulesPerToken, "J/token"}, {watch.IdleGPUs, "idle GPUs"},
	} {
		columns = append(columns, report.Number("", c.title, human.Whole, func(r repeats) float64 { return r.mean(c.key) }))
	}
	for _, r := range all.Points {
		for _, w := range r.Warnings {
			section.Facts = append(section.Facts, report.Fact{Name: w.Kind, Value: "as in " + r.Name + ": " + w.Message})
		}
	}
	section.Facts = lo.UniqBy(section.Facts, func(f report.Fact) string { return f.Name })
	section.Table = report.NewTable(all.byPoint(), append(columns, report.Text("", "remarks", repeats.remarks))...)
	return section
}

// remarks names the kinds of a finished point's warnings.
func (r repeats) remarks() string {
	if r.Status != Finished {
		return r.Status
	}
	warnings := lo.FlatMap(r.completed, func(r Row, _ int) []model.Warning { return r.Warnings })
	return strings.Join(lo.Uniq(lo.Map(warnings, func(w model.Warning, _ int) string { return w.Kind })), ", ")
}

func (r repeats) page() string {
	if r.Status != Finished {
		return ""
	}
	return path.Join(pointsFolder, r.point.Name(), report.PageFile)
}

func (all *Results) everyFigure() report.Table {
	return results.FigureTable(all.Points, func(r Row) record.Figures { return r.ordered },
		report.Text("point", "", func(r Row) string { return r.Name }),
		report.Text("server", "", func(r Row) string { return r.Server }),
		report.Number("clock_mhz", "", nil, func(r Row) model.Optional[int] { return results.Ordinal(r.Clock) }),
		report.Text("workload", "", func(r Row) string { return r.Workload }),
		report.Number("rate", "", nil, func(r Row) model.Optional[float64] { return results.Ordinal(r.Rate) }),
		report.Number("concurrency", "", nil, func(r Row) model.Optional[int] { return results.Ordinal(r.Concurrency) }),
		report.Text("status", "", func(r Row) string { return r.Status }),
		report.Text("error", "", func(r Row) string { return r.Error }),
		report.Flag("simulated", "", func(r Row) bool { return r.Simulated }))
}

// Preview says what a run of the plan would do.
func (all *Results) Preview(p *Plan) *report.Document {
	d := &report.Document{
		Verdict: fmt.Sprintf("%d of %d points to run, with a cooldown of %s between them.", all.Count(waiting), len(all.Points), p.Cooldown),
		Sections: []report.Section{{Table: report.NewTable(all.Points,
			report.Text("", "point", func(r Row) string { return r.Name }),
			report.Text("", "length", Row.length),
			report.Text("", "status", func(r Row) string { return strings.Replace(r.Status, waiting, "to run", 1) }))},
			{Table: report.NewTable(p.Servers,
				report.Text("", "server", func(s *Server) string { return s.Name }),
				report.Text("", "command", (*Server).shownCommand))}},
		Data: all,
	}
	if lo.SomeBy(all.Searches, func(s search) bool { return !s.Finished }) {
		d.Verdict += " Each search adds more, at rates that depend on what it measures."
	}
	if slices.Max(p.Clocks) != Unlocked {
		d.Verdict += fmt.Sprintf(" GPU clocks are locked and restored with %s.", human.Quote(p.ClockCommand))
	}
	return d
}

func (s *Server) shownCommand() (text string) {
	for _, name := range slices.Sorted(maps.Keys(s.Env)) {
		text += name + "=... " // the value may be a secret
	}
	return cmp.Or(text+human.Quote(s.Command), "already running")
}

func (r Row) length() string {
	switch w := r.point.Workload.Run.Workload; {
	case w.Requests > 0 && w.Duration > 0:
		return fmt.Sprintf("%s or %s", human.Plural(w.Requests, "request"), w.Duration)
	case w.Requests > 0:
		return human.Plural(w.Requests, "request")
	case w.Duration > 0:
		return w.Duration.String()
	case w.Trace != "":
		return "the whole trace"
	}
	return "the default number of requests"
}

// plots returns those of one workload that have anything to show. Each has two panels of figures against throughput.
func plots(points []repeats) (all []chart.Plot) {
	workload := points[0].point.Workload
	add := func(file, title string, limit time.Duration, upper, lower column) {
		if !lo.SomeBy(points, func(r repeats) bool { return r.has(upper.key) }) {
			return
		}
		stack := chart.Stack{results.WithSLO(draw(points, upper), limit), results.WithSLO(draw(points, lower), limit)}
		stack[0].Title = title + " against throughput: " + workload.Name
		for i := range stack[1].Series {
			stack[1].Series[i].Name = "" // one legend serves both
		}
		all = append(all, chart.Plot{Name: "sweep-" + workload.Name + "-" + file, Caption: title + " at each load. Lower right is better.", Chart: stack})
	}
	slo := workload.Run.Figures.Objective
	for i, key := range []string{"ttft", "tpot", "e2el"} {
		add(key, strings.ToUpper(key), []time.Duration{slo.TTFT, slo.TPOT, slo.E2EL}[i], column{"median_" + key + "_ms", "median (ms)"}, column{"p99_" + key + "_ms", "99th percentile (ms)"})
	}
	add("energy", "GPU energy", 0, column{watch.JoulesPerToken, "per output token (J)"}, column{watch.MeanPower, "mean power (W)"})
	return all
}

func searchPlot(points []repeats, answers []answer) chart.Plot {
	lines := lo.Map(answers, func(a answer, _ int) results.Search {
		return results.Search{Name: a.deployment(), Winner: a.Met, Trials: lo.FilterMap(points, func(r repeats, _ int) (chart.Point, bool) {
			return chart.Point{X: r.Rate, Y: r.mean("attainment_pct")}, r.point.Load.Rate > 0 && r.name() == a.name()
		})}
	})
	workload := points[0].point.Workload
	plot := results.SearchPlot("sweep-"+workload.Name+"-search", lines, workload.Run.Figures.Objective, workload.Run.Figures.Attainment, answers[0].unit())
	plot.Caption = "The search for " + workload.Name + ". " + plot.Caption
	return plot
}

// draw joins the points of each server and clock in the order of their loads. A line of
// rates is kept apart from one of concurrencies.
func draw(points []repeats, panel column) chart.Chart {
	throughput := column{"output_throughput", "output tokens a second"}
	if !lo.EveryBy(points, func(r repeats) bool { return r.has(throughput.key) }) {
		throughput = column{"request_throughput", "requests a second"}
	}
	closed := func(r repeats) bool { return r.point.Load.Concurrency > 0 }
	line := func(r repeats) string {
		if closed(r) && !lo.EveryBy(points, closed) {
			return r.deployment() + ", closed loop"
		}
		return r.deployment()
	}
	c := chart.Chart{X: chart.Axis{Label: throughput.title, Zero: true}, Y: chart.Axis{Label: panel.title}}
	var values []float64
	for _, group := range lo.PartitionBy(points, line) {
		s := chart.Series{Name: line(group[0])}
		for _, r := range group {
			x, y := r.mean(throughput.key), r.mean(panel.key)
			if !math.IsNaN(x + y) {
				s.Tips = append(s.Tips, r.Name+": "+human.Number(y))
				s.Points, values = append(s.Points, chart.Point{X: x, Y: y}), append(values, y)
			}
		}
		c.Series = append(c.Series, s)
	}
	// Past saturation, latency gpoints so much that a linear axis would flatten all the rest.
	c.Y.Log = lo.Min(values) > 0 && lo.Max(values) > 20*lo.Min(values)
	c.Y.Zero = !c.Y.Log
	return c
}
