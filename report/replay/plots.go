package replay

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
	"stepcheck/report/chart"
)

// mostDots is how many steps a scatter shows, beside the outliers.
const mostDots = 4000

type plotter struct {
	*tally
	summary *Summary
	steps   []step   // those that scatters show
	tips    []string // for each of them
}

func plotsOf(t *tally, s *Summary, d *model.Deployment) Plots {
	p := plotter{tally: t, summary: s}
	var course []chart.Plot
	if s.Profile != nil {
		course = []chart.Plot{s.Profile.plot()}
	} else {
		course = append(p.latency(), p.load())
	}
	if t.Traffic != nil {
		return Plots{Course: course, Errors: append(p.level(), p.telemetry()...)}
	}
	p.steps = thin(t)
	p.tips = lo.Map(p.steps, func(s step, _ int) string {
		return "step " + human.Count(s.Iteration) + " at " + Elapsed(s.Start) + ": " + human.Seconds(s.Actual) + ", projected " + human.Seconds(s.Projected)
	})
	errors := []chart.Plot{
		p.projectedVsActual(), p.efficiency(), p.errorDistribution(),
		p.errorBy("tokens", "tokens in the step", func(s *step) int { return s.Tokens }),
		p.errorBy("context", "context: tokens cached before the step, over all its requests", func(s *step) int { return s.Context }),
		p.heatMap(),
	}
	if slices.ContainsFunc(p.steps, func(s step) bool { return s.FLOPs > 0 && s.Bytes > 0 }) {
		errors = append(errors, p.roofline(peaksOf(d)))
	}
	return Plots{Course: course, Errors: append(errors, p.telemetry()...)}
}

// note returns a plot's small print.
func (p plotter) note(text string) string {
	if p.summary.Simulated {
		return "SIMULATED, not measured. " + text
	}
	return text
}

// thin returns evenly spaced steps of the sample, and the outliers.
func thin(t *tally) []step {
	if t.Scored <= mostDots {
		return t.Sample
	}
	steps := lo.Map(t.Worst, func(s ranked[step], _ int) step { return *s.It })
	for i := range mostDots {
		steps = append(steps, t.Sample[i*len(t.Sample)/mostDots])
	}
	slices.SortFunc(steps, func(a, b step) int { return cmp.Compare(a.Iteration, b.Iteration) })
	return slices.Compact(steps)
}

// dotsNote returns the small print of a scatter.
func (p plotter) dotsNote() string {
	if len(p.steps) == p.Scored {
		return p.note("Every scored step.")
	}
	return p.note(fmt.Sprintf("%s of %s steps, with the outliers.", human.Count(len(p.steps)), human.Count(p.Scored)))
}

func phaseColor(phase model.Phase) chart.Color {
	return [model.NumPhases]chart.Color{chart.Blue, chart.Orange, chart.Green}[phase]
}

// dots returns a scatter of the steps, a series for each phase.
func (p plotter) dots(place func(*step) chart.Point) []chart.Series {
	var series []chart.Series
	for phase := range model.Phase(model.NumPhases) {
		s := chart.Series{Name: phase.String(), Kind: chart.Dots, Color: phaseColor(phase)}
		for i := range p.steps {
			if p.steps[i].Phase == phase {
				s.Points, s.Tips = append(s.Points, place(&p.steps[i])), append(s.Tips, p.tips[i])
			}
		}
		if len(s.Points) > 0 {
			series = append(series, s)
		}
	}
	return series
}

// zoomed returns an axis that holds mark and the bulk of the steps' values, so that a few
// outliers do not flatten the rest, and a note if that puts any at the edge.
func (p plotter) zoomed(label string, mark float64, value func(*step) float64) (chart.Axis, string) {
	values := make([]float64, min(len(p.Sample), mostDots))
	for i := range values {
		values[i] = value(&p.Sample[i*len(p.Sample)/len(values)])
	}
	slices.Sort(values)
	at := func(q float64) float64 { return values[int(math.Round(q*float64(len(values)-1)))] }
	reach := 4 * (at(0.95) - at(0.05))
	low, high := min(max(at(0.005), at(0.05)-reach), mark), max(min(at(0.995), at(0.95)+reach), mark)
	pad := max((high-low)/4, math.Abs(mark)/100, 0.01)
	axis := chart.Axis{Label: label, Min: low - pad, Max: high + pad}
	if slices.ContainsFunc(p.steps, func(s step) bool { return value(&s) < axis.Min || value(&s) > axis.Max }) {
		return axis, p.dotsNote() + " Those off the scale are drawn at its edge."
	}
	return axis, p.dotsNote()
}

const (
	linePoints  = 100
	mostColours = 5  // engines that are named; the others are grey
	mostLines   = 32 // engines that are drawn
)

// overTime gives charts whose points are at seconds into the run their axis.
func (p plotter) overTime(stack chart.Stack) chart.Stack {
	unit := "s"
	if slices.ContainsFunc(p.Engines, func(e *engine) bool { return e.Timeline.Whole().End > longRun }) {
		unit = "h"
		for _, series := range lo.FlatMap(stack, func(c chart.Chart, _ int) []chart.Series { return c.Series }) {
			for i := range series.Points {
				series.Points[i].X /= 3600
			}
		}
	}
	stack[0].X.Label = "step time so far (" + unit + "), idle time left out"
	if p.summary.Latency.WallClock {
		stack[0].X.Label = "time into the run (" + unit + ")"
	}
	return stack
}

const longRun = 7200 // seconds

// Elapsed writes a time into a run, or a stretch of one: in hours if it is long.
func Elapsed(seconds float64) string {
	if seconds > longRun {
		return fmt.Sprintf("%.2f h", seconds/3600)
	}
	return human.Seconds(seconds)
}

// line returns an engine's periods as a line. It runs on past those that have no value, and
// breaks where the engine was idle for long.
func line(e *engine, name string, color chart.Color, value func(period) float64) chart.Series {
	const idleShare, leastWindows = 0.05, 3
	s, whole := chart.Series{Name: name, Color: color}, e.Timeline.Whole()
	end, points, unit := whole.Start, linePoints, "steps"
	if e.Traffic != nil {
		points, unit = min(points, whole.Steps/leastWindows+1), "windows"
	}
	for _, w := range e.Timeline.Coarse(points) {
		if w.Start-end > idleShare*(whole.End-whole.Start) {
			s.Points, s.Tips = append(s.Points, chart.Point{X: end, Y: math.NaN()}), append(s.Tips, "")
		}
		end = w.End
		v := value(w)
		if math.IsNaN(v) {
			continue
		}
		tip := fmt.Sprintf("%s: %s %s, from %s", human.Number(v), unit, stats.Range{Low: w.First.Step, High: w.Last.Step}, Elapsed(w.Start))
		if v == 1e3*w.LongestITL && v > 0 {
			tip = fmt.Sprintf("%s, ended by step %s", human.Millis(v), human.Count(w.LongestAt))
		}
		s.Points, s.Tips = append(s.Points, chart.Point{X: w.Start + w.Seconds/2, Y: v}), append(s.Tips, tip)
	}
	return s
}

// marks returns a dot on the time axis for each place that a finding names.
func (p plotter) marks() chart.Series {
	s := chart.Series{Kind: chart.Dots, Color: chart.Red}
	for _, f := range p.summary.Findings {
		for _, m := range f.At {
			s.Name, s.Points = "findings", append(s.Points, chart.Point{X: m.AtS})
			s.Tips = append(s.Tips, fmt.Sprintf("%s: %s %s at %s", f.Kind, f.Unit, human.Count(m.Step), Elapsed(m.AtS)))
		}
	}
	return s
}

// NamedEngines returns the engines that findings are about, the worst first.
func (s *Summary) NamedEngines() []int {
	return lo.Uniq(lo.FilterMap(s.Findings, func(f Finding, _ int) (int, bool) { return f.Engine.Value, f.Engine.Known }))
}

// byImportance returns the engines that matter most first: those with findings, and then the least efficient.
func (p plotter) byImportance() []*engine {
	rank := lo.SliceToMap(p.Engines, func(e *engine) (int, float64) { return e.Number, e.Timeline.Whole().Scored.Efficiency() })
	named := p.summary.NamedEngines()
	for i, number := range named {
		rank[number] = float64(i - len(named))
	}
	return slices.SortedStableFunc(slices.Values(p.Engines), func(a, b *engine) int { return cmp.Compare(rank[a.Number], rank[b.Number]) })
}

// lines returns a line for each engine; name is that of the only one.
func (p plotter) lines(name string, color chart.Color, value func(period) float64) []chart.Series {
	if len(p.Engines) == 1 {
		return []chart.Series{line(p.Engines[0], name, color, value)}
	}
	var grey, named []chart.Series
	colours := mostColours
	found := len(p.summary.NamedEngines())
	if found > 0 && len(p.Engines) > mostColours {
		colours = min(found, mostColours)
	}
	for i, e := range lo.Slice(p.byImportance(), 0, mostLines) {
		if i < colours {
			named = append(named, line(e, fmt.Sprintf("engine %d", e.Number), chart.Blue+chart.Color(i), value))
		} else {
			grey = append(grey, line(e, "", chart.Grey, value))
		}
	}
	if len(grey) > 0 {
		grey[0].Name = "others"
	}
	slices.Reverse(named) // the last lies on top
	return append(grey, named...)
}

func (p plotter) linesNote() string {
	if len(p.Engines) > mostLines {
		return p.note(fmt.Sprintf("%d of %d engines: those with findings, and the least efficient.", mostLines, len(p.Engines)))
	}
	return p.note("")
}

// latency returns the plot of ITL and TTFT over the run, or none if the log shows neither.
func (p plotter) latency() []chart.Plot {
	var stack chart.Stack
	mean := func(w period) float64 { return cmp.Or(1e3*w.ITLSeconds, math.NaN()) / w.ITLs }
	longest := func(w period) float64 { return cmp.Or(1e3*w.LongestITL, math.NaN()) }
	itl := func(label string, series ...chart.Series) {
		stack = append(stack, chart.Chart{Y: chart.Axis{Label: label, Zero: true}, Series: append(series, p.marks())})
	}
	switch {
	case !p.summary.Serving.TokenGapMS.Known:
	case p.Traffic != nil:
		itl("mean ITL (ms)", p.lines("", chart.Blue, mean)...)
	case len(p.Engines) > 1:
		itl("longest ITL (ms)", p.lines("", chart.Orange, longest)...)
	default:
		itl("ITL (ms)", line(p.Engines[0], "longest", chart.Orange, longest), line(p.Engines[0], "mean", chart.Blue, mean))
	}
	caption := "ITL is the time between a request's tokens."
	firsts := lo.Map(p.Requests.sampled.All(), func(t sample.Pick[firstToken], _ int) firstToken { return t.Step })
	for _, slowest := range p.Requests.ByTTFT.First(shownSteps) {
		firsts = append(firsts, firstTokenOf(slowest.It))
	}
	if len(firsts) > 0 {
		dots := chart.Series{Kind: chart.Dots, Color: chart.Green}
		for _, t := range firsts {
			dots.Points = append(dots.Points, chart.Point{X: t.Arrival, Y: 1e3 * t.TTFT})
			dots.Tips = append(dots.Tips, fmt.Sprintf("%s, from step %s", human.Seconds(t.TTFT), human.Count(t.Step)))
		}
		stack = append(stack, chart.Chart{Y: chart.Axis{Label: "TTFT (ms), by arrival", Zero: true}, Series: []chart.Series{dots}})
		caption += " TTFT is the time to its first, and each green dot is a request."
	}
	if len(stack) == 0 {
		return nil
	}
	stack[0].Title, stack[0].Note = "Latency over the run", p.linesNote()
	return []chart.Plot{{Name: "latency", Chart: p.overTime(stack), Caption: caption}}
}

// level returns the plot of a model's efficiency on windows, if they make several stretches.
func (p plotter) level() []chart.Plot {
	s := chart.Series{Kind: chart.Dots, Color: chart.Blue}
	for _, part := range p.summary.Stretches {
		if part.EfficiencyWithin != nil {
			s.Points = append(s.Points, chart.Point{X: (part.StartS + part.EndS) / 2, Y: part.Efficiency.Value})
			s.Spans = append(s.Spans, chart.Span{Low: part.EfficiencyWithin[0], High: part.EfficiencyWithin[1]})
			s.Tips = append(s.Tips, fmt.Sprintf("%s, from %s to %s", human.Ratio(part.Efficiency.Value), Elapsed(part.StartS), Elapsed(part.EndS)))
		}
	}
	if len(s.Points) == 0 {
		return nil
	}
	return []chart.Plot{{Name: "efficiency", Caption: "Below 1, steps took longer than projected. Whiskers are 95% intervals.", Chart: p.overTime(chart.Stack{{
		Title: "Efficiency over the run", Note: p.note(""), Y: chart.Axis{Label: "projected / actual"}, Series: []chart.Series{chart.Level("", 1), s},
	}})}}
}

func (p plotter) efficiencyChart() chart.Chart {
	efficiency := func(s *step) float64 { return 1 / s.Ratio() }
	c := chart.Chart{Title: "Efficiency over the run", Y: chart.Axis{Label: "projected / actual", Zero: p.Traffic != nil}, Note: p.linesNote()}
	if len(p.Engines) == 1 && len(p.steps) > 0 { // else the colours are the engines'
		c.Y, c.Note = p.zoomed(c.Y.Label, 1, efficiency)
		c.Y.Min = max(c.Y.Min, 0)
		c.Series = p.dots(func(s *step) chart.Point { return chart.Point{X: s.Start, Y: efficiency(s)} })
	}
	c.Series = append(c.Series, chart.Level("", 1))
	c.Series = append(c.Series, p.lines("all "+p.summary.Unit()+"s", chart.Black, func(w period) float64 { return w.Scored.Efficiency() })...)
	return c
}

func (p plotter) efficiency() chart.Plot {
	return chart.Plot{Name: "efficiency", Chart: p.overTime(chart.Stack{p.efficiencyChart()}), Caption: "Below 1, steps took longer than projected. A line is the ratio of the sums in each period of time."}
}

// load returns the plot of the batch, the queue and the cache over the run.
func (p plotter) load() chart.Plot {
	stack := chart.Stack{{
		Title: "Load over the run", Note: p.linesNote(), Y: chart.Axis{Label: "requests a step", Zero: true},
		Series: p.lines("", chart.Blue, period.MeanRequests),
	}}
	add := func(label string, color chart.Color, value func(period) float64) {
		if slices.ContainsFunc(p.Engines, func(e *engine) bool { return value(e.Timeline.Whole()) > 0 }) {
			series := p.lines("", color, value)
			for i := range series {
				series[i].Name = "" // the first panel has the legend
			}
			stack = append(stack, chart.Chart{Y: chart.Axis{Label: label, Zero: true}, Series: series})
		}
	}
	add("requests waiting", chart.Red, period.MeanQueue)
	add("KV cache in use (%)", chart.Purple, func(w period) float64 { return 100 * w.KVUsage / float64(w.KVSteps) })
	add("prefix hits (%)", chart.Green, func(w period) float64 { return 100 * w.Cached / w.Prompt })
	return chart.Plot{Name: "load", Chart: p.overTime(stack), Caption: "A level that climbs and stays is a server that does not keep up."}
}

// telemetry lays the GPUs' readings, if there are any, under the efficiency, on the first engine's periods.
func (p plotter) telemetry() []chart.Plot {
	if len(p.Telemetry) == 0 {
		return nil
	}
	stack := chart.Stack{p.efficiencyChart()}
	stack[0].Title = "Efficiency and GPU telemetry"
	for g, label := range [...]string{power: "power (W a GPU)", clock: "clock (MHz)", temperature: "temperature (°C)", throttled: "share of readings throttled"} {
		s := line(p.Engines[0], "", chart.Blue+chart.Color(g), func(w period) float64 { return p.Telemetry.During(w.Wall).Mean(gauge(g)) })
		if len(s.Points) > 0 {
			stack = append(stack, chart.Chart{Y: chart.Axis{Label: label}, Series: []chart.Series{s}})
		}
	}
	return []chart.Plot{{Name: "telemetry", Chart: p.overTime(stack), Caption: fmt.Sprintf("Means over the GPUs that were at work: %v.", slices.Sorted(maps.Keys(p.Telemetry)))}}
}
