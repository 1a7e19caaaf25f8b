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

// pointsFolder holds a folder for each point, in the sweep's.
const pointsFolder = "points"

// Document says what the sweep measured.
func (all *Results) Document() *report.Document {
	d := &report.Document{
		Program: results.Program, Title: "Sweep", Simulated: lo.SomeBy(all.Rows, func(r Row) bool { return r.Simulated }), Verdict: all.headline(),
		Subtitle: fmt.Sprintf("%d of %s finished", all.Count(Finished), human.Plural(len(all.Rows), "run")),
		Sections: []report.Section{
			{Plots: all.searchPlots()},
			all.points(),
			{Title: "Searches", Items: lo.Map(all.answers(), func(a answer, _ int) report.Item { return report.Item{Label: a.name(), Text: a.String()} })},
			{Title: "Differences", Items: lo.Map(all.comparisons(), func(c comparison, _ int) report.Item { return report.Item{Text: c.Conclusion} })},
			{Title: "Failures", Items: all.failures()},
			{Plots: all.plots()},
			{Reach: report.InFile, File: "sweep.csv", Table: all.everyFigure()},
		},
		Data: all, DataFile: "sweep.json",
	}
	if all.Verdict() != nil {
		d.Tone = report.Bad
	}
	for _, a := range all.answers() {
		if a.rate() > 0 {
			d.Figures = append(d.Figures, report.Figure{Label: a.name(), Value: fmt.Sprint(a.rate()), Hint: unit(a.point.Workload) + " a second within the SLO"})
		}
	}
	return d
}

// headline gives what went wrong, and the best that the sweep found for each workload.
func (all *Results) headline() string {
	var sentences []string
	err := all.Verdict()
	if err != nil {
		sentences = append(sentences, "Warning: "+err.Error()+".")
	}
	for _, rows := range all.byWorkload() {
		answers := lo.Filter(all.answers(), func(a answer, _ int) bool { return a.point.Workload == rows[0].Point.Workload })
		best := lo.MaxBy(answers, func(a, b answer) bool { return a.rate() > b.rate() })
		if best.rate() > 0 {
			sentences = append(sentences, best.name()+": "+best.String()+".")
			continue
		}
		most := lo.MaxBy(rows, func(a, b Row) bool {
			return a.figure("request_throughput") > b.figure("request_throughput")
		})
		sentences = append(sentences, fmt.Sprintf("The highest throughput of %s is %s requests a second, at %s.",
			most.Point.Workload.Name, human.Number(most.figure("request_throughput")), most.Point.Name()))
	}
	return strings.Join(sentences, " ")
}

type column struct{ key, title string }

var mainFigures = []column{
	{"runs", "runs"}, {"request_throughput", "req/s"}, {"output_throughput", "out tok/s"},
	{"median_ttft_ms", "TTFT p50"}, {"p99_ttft_ms", "p99"}, {"median_tpot_ms", "TPOT p50"}, {"p99_tpot_ms", "p99"},
	{"p99_e2el_ms", "E2EL p99"}, {"failed", "failed"}, {"attainment_pct", "in SLO %"},
	{"server_peak_kv_pct", "KV %"}, {watch.MeanPower, "W"}, {watch.JoulesPerToken, "J/token"}, {watch.IdleGPUs, "idle GPUs"},
}

func (all *Results) points() report.Section {
	columns := []report.Column[Row]{report.Text("", "point", Row.name).Link(Row.page)}
	for _, c := range mainFigures {
		columns = append(columns, report.Number("", c.title, human.Whole, func(r Row) float64 { return r.figure(c.key) }))
	}
	section := report.Section{Table: report.NewTable(all.means(), append(columns, report.Text("", "remarks", Row.remarks))...), Note: "Times are in ms."}
	if all.repeated() {
		section.Note += " Each figure is the mean of the point's runs."
	}
	for _, r := range all.Rows {
		for _, w := range r.warnings {
			section.Facts = append(section.Facts, report.Fact{Name: w.Kind, Value: "as in " + r.name() + ": " + w.Message})
		}
	}
	section.Facts = lo.UniqBy(section.Facts, func(f report.Fact) string { return f.Name })
	return section
}

// remarks names the kinds of a finished point's warnings.
func (r Row) remarks() string {
	if r.Status != Finished {
		return string(r.Status)
	}
	return strings.Join(lo.Uniq(lo.Map(r.warnings, func(w model.Warning, _ int) string { return w.Kind })), ", ")
}

func (r Row) name() string { return r.Point.Name() }

func (r Row) page() string {
	if r.Status != Finished {
		return ""
	}
	return path.Join(pointsFolder, r.name(), report.PageFile)
}

func (all *Results) everyFigure() report.Table {
	return report.NewTable(all.Rows, append([]report.Column[Row]{
		report.Text("point", "", Row.name),
		report.Text("server", "", func(r Row) string { return r.Point.Server.Name }),
		report.Number("clock_mhz", "", nil, func(r Row) model.Optional[int] { return results.Ordinal(int(r.Point.Clock)) }),
		report.Text("workload", "", func(r Row) string { return r.Point.Workload.Name }),
		report.Number("rate", "", nil, func(r Row) model.Optional[float64] { return results.Ordinal(r.Point.Options().Workload.Rate) }),
		report.Number("concurrency", "", nil, func(r Row) model.Optional[int] { return results.Ordinal(r.Point.Options().Workload.Concurrency) }),
		report.Text("status", "", func(r Row) string { return string(r.Status) }),
		report.Text("error", "", func(r Row) string { return r.Failure }),
		report.Flag("simulated", "", func(r Row) bool { return r.Simulated }),
	}, results.FigureColumns(all.Rows, func(r Row) []record.Figure { return r.figures })...)...)
}

// failures gives each cause once, with the first point that it cost.
func (all *Results) failures() []report.Item {
	return lo.FilterMap(lo.UniqBy(all.Rows, func(r Row) string { return r.Failure }), func(r Row, _ int) (report.Item, bool) {
		return report.Item{Label: r.name(), Details: strings.Split(r.Failure, "\n")}, r.Failure != ""
	})
}

// Preview says what a run of the plan would do.
func (all *Results) Preview(p *Plan) *report.Document {
	d := &report.Document{
		Verdict: fmt.Sprintf("%d of %d points to run, with a cooldown of %s between them.", all.Count(Waiting), len(all.Rows), *p.Cooldown),
		Sections: []report.Section{{Table: report.NewTable(all.Rows,
			report.Text("", "point", Row.name),
			report.Text("", "length", func(r Row) string { return length(r.Point) }),
			report.Text("", "status", func(r Row) string { return map[Status]string{Finished: "finished", Waiting: "to run"}[r.Status] }))},
			{Table: report.NewTable(p.Servers,
				report.Text("", "server", func(s *Server) string { return s.Name }),
				report.Text("", "command", (*Server).shownCommand))}},
		Data: all,
	}
	if slices.ContainsFunc(all.Searches, func(s searched) bool { return !s.Finished }) {
		d.Verdict += " Each search adds more, at rates that depend on what it measures."
	}
	if slices.ContainsFunc(p.Clocks, func(c Clock) bool { return c != Unlocked }) {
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

func length(p Point) string {
	switch w := p.Workload.Run.Workload; {
	case w.Requests > 0 && w.Duration > 0:
		return fmt.Sprintf("%d requests or %s", w.Requests, w.Duration)
	case w.Requests == 1:
		return "1 request"
	case w.Requests > 0:
		return fmt.Sprintf("%d requests", w.Requests)
	case w.Duration > 0:
		return w.Duration.String()
	case w.Trace != "":
		return "the whole trace"
	}
	return "the default number of requests"
}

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
