package results

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report/chart"
)

var mainLatencies = []string{"ttft", "tpot", "itl", "e2el"}

// drawn returns the plots that have something to show.
func drawn(plots ...chart.Plot) []chart.Plot {
	return lo.Filter(plots, func(p chart.Plot, _ int) bool {
		stack, isStack := p.Chart.(chart.Stack)
		return !isStack || len(stack) > 0
	})
}

func timePlots(s *metrics.Summary) []chart.Plot {
	return drawn(
		chart.Plot{Name: "requests", Caption: "Each request, at the time when it was due. A queue that grows is a slope in TTFT.",
			Chart: append(latencyStack(s), serverStack(s, true)...)},
		chart.Plot{Name: "throughput", Caption: "What the server delivered, and how many requests it had.",
			Chart: append(throughputStack(s), serverStack(s, false)...)})
}

func percentilePlots(s *metrics.Summary) []chart.Plot {
	const scheduled, sent = "from schedule", "from sending"
	o := s.Options.Objective
	return drawn(
		chart.Plot{Name: "ttft", Caption: "TTFT by percentile. The two lines part where requests waited in the client.",
			Chart: percentiles("Time to first token (TTFT)", o.TTFT, curve(scheduled, &s.TTFTScheduled), curve(sent, &s.TTFT))},
		chart.Plot{Name: "tpot", Caption: "ITL is each gap between tokens, so it shows stalls. TPOT is a request's mean gap.",
			Chart: percentiles("Inter-token latency (ITL) and time per output token (TPOT)", o.TPOT, curve("ITL", &s.ITL), curve("TPOT", &s.TPOT))},
		chart.Plot{Name: "e2el", Caption: "E2EL by percentile.",
			Chart: percentiles("End-to-end latency (E2EL)", o.E2EL, curve(scheduled, &s.E2ELScheduled), curve(sent, &s.E2EL))})
}

// The axis of percentiles spreads out the tail: each step to the right is a named one.
var (
	percentileSteps = []float64{0, 10, 25, 50, 75, 90, 95, 99, 99.9, 100}
	percentileAxis  = chart.Axis{Label: "percentile", Names: []string{"min", "10", "25", "50", "75", "90", "95", "99", "99.9", "max"}}
)

func curve(name string, d *metrics.Distribution) chart.Series {
	series := chart.Series{Name: name}
	for i, p := range percentileSteps {
		series.Points = append(series.Points, chart.Point{X: float64(i), Y: d.Percentile(p)})
		series.Tips = append(series.Tips, fmt.Sprintf("p%g: %s", p, human.Millis(d.Percentile(p))))
	}
	return series
}

// percentiles returns one chart of the curves, or none if they are all empty.
func percentiles(title string, objective time.Duration, curves ...chart.Series) chart.Stack {
	curves = slices.DeleteFunc(curves, func(c chart.Series) bool { return math.IsNaN(c.Points[0].Y) })
	if len(curves) == 0 {
		return nil
	}
	return chart.Stack{WithSLO(chart.Chart{Title: title, X: percentileAxis, Y: chart.Axis{Label: "time (ms)", Zero: true}, Series: curves}, objective)}
}

// plots shows the differences, and then each latency with a line for each run.
func (c comparison) plots() (all []chart.Plot) {
	for i, s := range c.Sides {
		if len(s.Differences) > 0 {
			all = append(all, chart.Plot{Name: fmt.Sprintf("comparison-change-%d", i), Chart: changeRanking(s, c.Sides[0]),
				Caption: "A change whose interval includes zero is not distinguishable from noise."})
		}
	}
	for _, key := range mainLatencies {
		var title string
		var curves []chart.Series
		for i, s := range c.Sides {
			name := c.heading(s)
			for _, run := range s.repeats {
				l, found := lo.Find(run.Summary.Latencies(), func(l metrics.Latency) bool { return l.Key == key })
				if found {
					line := curve(name, l.Distribution)
					line.Color = chart.Blue + chart.Color(i)
					title, curves, name = l.Label, append(curves, line), ""
				}
			}
		}
		all = append(all, chart.Plot{Name: "comparison-" + key, Caption: title + " by percentile, with a line for each run.", Chart: percentiles(title, 0, curves...)})
	}
	return drawn(all...)
}

func changeRanking(s, base side) chart.Ranking {
	r := chart.Ranking{Title: s.title + " against " + base.title, Label: "change (%)", Note: "Red is worse, green better, and grey not distinguishable."}
	colors := map[string]chart.Color{worse: chart.Red, better: chart.Green, same: chart.Grey}
	for _, d := range s.Differences {
		bar := chart.Rank{Name: d.Label, Value: d.Change, Span: chart.Span{Low: d.Low, High: d.High}, Color: colors[d.Verdict]}
		if d.vague() { // its whisker would flatten all the others
			bar.Name, bar.Span = d.Label+", too noisy", chart.Span{}
		}
		r.Bars = append(r.Bars, bar)
	}
	return r
}

// WithSLO draws a limit, unless it is 0, on a chart of times in ms. The axis reaches the limit
// if that leaves the data a fifth of its height.
func WithSLO(c chart.Chart, limit time.Duration) chart.Chart {
	if limit == 0 {
		return c
	}
	highest := 0.0
	for _, s := range c.Series {
		highest = max(highest, lo.Max(lo.Map(s.Points, func(p chart.Point, _ int) float64 { return p.Y })))
	}
	name, level := "SLO, "+limit.String(), metrics.Milliseconds(limit)
	switch {
	case level <= highest:
	case level <= 5*highest && !c.Y.Log:
		c.Y.Max = 1.05 * level
	default:
		name += " (off the chart)"
	}
	c.Series = append(c.Series, chart.Level(name, level))
	return c
}

// A Search is the rates that were tried for one deployment.
type Search struct {
	Name   string
	Trials []chart.Point // the attainment in percent at each rate, by rate
	Winner float64       // the highest rate that met the SLO, or 0
}

// SearchPlot shows the attainment at each rate, the share that the SLO asks for, and the winning rates.
func SearchPlot(name string, searches []Search, slo record.Objectives, attainment float64, unit string) chart.Plot {
	c := chart.Chart{
		Title: "Requests within " + slo.String(),
		X:     chart.Axis{Label: unit + " a second", Zero: true}, Y: chart.Axis{Label: "SLO attainment (%)", Zero: true},
		Series: []chart.Series{chart.Level(fmt.Sprintf("SLO, %g%%", attainment), attainment)},
	}
	for i, s := range searches {
		line := chart.Series{Name: s.Name, Color: chart.Blue + chart.Color(i), Points: s.Trials}
		line.Tips = lo.Map(s.Trials, func(p chart.Point, _ int) string {
			return fmt.Sprintf("%s: %s at %g a second", s.Name, human.Percent(p.Y), p.X)
		})
		if s.Winner > 0 {
			line.Name += fmt.Sprintf(": %g", s.Winner)
			c.Series = append(c.Series, chart.Series{Kind: chart.Guide, Color: line.Color, Points: []chart.Point{{X: s.Winner}, {X: s.Winner, Y: 100}}})
		}
		c.Series = append(c.Series, line)
	}
	return chart.Plot{Name: name, Chart: c, Caption: "Each dot is a rate that was tried. An upright line marks the highest that meets the SLO and can be kept up."}
}

const (
	maxDots    = 4000
	maxWindows = 300
)

// latencyStack shows each request at its scheduled time, so that a growing queue is a slope.
func latencyStack(s *metrics.Summary) (stack chart.Stack) {
	x, slo := chart.Axis{Label: "time (s)"}, s.Options.Objective
	if len(s.Ending.Server) > 0 {
		x.Max = (s.To - s.From).Seconds()
	}
	add := func(label string, limit time.Duration, value timing) {
		series := dots(s, value)
		if len(series.Points) > 0 {
			stack = append(stack, WithSLO(chart.Chart{X: x, Y: chart.Axis{Label: label, Zero: true}, Series: []chart.Series{series}}, limit))
		}
	}
	add("TTFT (ms)", slo.TTFT, func(r *metrics.Request) span { return knownIf(r.TTFT.Known, r.Wait()+r.TTFT.Value) })
	add("TPOT (ms)", slo.TPOT, func(r *metrics.Request) span { return r.TPOT })
	add("E2EL (ms)", slo.E2EL, func(r *metrics.Request) span { return knownIf(r.Cause == "", r.End-r.Scheduled) })
	if len(stack) == 0 { // a sample may have only failures
		return nil
	}
	stack[0].Title, stack[0].Note = "Latency over time", "Times count from the scheduled time."
	failed := dots(s, func(r *metrics.Request) span { return knownIf(r.Cause != "", r.End-r.Scheduled) })
	if len(failed.Points) > 0 {
		failed.Name, failed.Color = "failed or interrupted", chart.Red
		last := &stack[len(stack)-1]
		last.Y.Max = 0 // a request that timed out may lie far above the SLO
		last.Series = append(last.Series, failed)
	}
	if s.Completed > maxDots {
		stack[0].Note += " Only the extremes of each stretch are shown."
	}
	return stack
}

type span = model.Optional[time.Duration]

// A timing returns one of a request's times, if it has that.
type timing func(*metrics.Request) span

// serverStack leaves out each panel that was zero throughout.
func serverStack(s *metrics.Summary, delays bool) (stack chart.Stack) {
	for _, panel := range allServerSeries {
		if panel.delays != delays || !lo.SomeBy(s.Ending.Server, func(m sample) bool { return panel.value(m).Value > 0 }) {
			continue
		}
		c := chart.Chart{Y: chart.Axis{Label: panel.label, Zero: true}}
		for i, samples := range lo.PartitionBy(s.Ending.Server, func(m sample) int { return m.Replica }) {
			line := chart.Series{Color: chart.Orange + chart.Color(i)}
			if len(stack) == 0 { // one legend serves all
				line.Name = "the server's metrics"
				if samples[0].Replica > 0 {
					line.Name = fmt.Sprintf("replica %d", samples[0].Replica)
				}
			}
			for _, m := range samples {
				line.Points = append(line.Points, chart.Point{X: m.At - s.From.Seconds(), Y: panel.scale * panel.value(m).Or(math.NaN())})
			}
			c.Series = append(c.Series, line)
		}
		stack = append(stack, c)
	}
	return stack
}

// dots keeps, of many requests, the fastest and slowest of each stretch, so that no outlier is lost.
func dots(s *metrics.Summary, value timing) chart.Series {
	all := lo.Filter(lo.ToSlicePtr(s.Requests), func(r *metrics.Request, _ int) bool { return value(r).Known })
	if len(all) > maxDots {
		byTime := func(a, b *metrics.Request) int { return cmp.Compare(value(a).Value, value(b).Value) }
		all = lo.FlatMap(lo.Chunk(all, 2*len(all)/maxDots+1), func(stretch []*metrics.Request, _ int) []*metrics.Request {
			return []*metrics.Request{slices.MinFunc(stretch, byTime), slices.MaxFunc(stretch, byTime)}
		})
	}
	series := chart.Series{Kind: chart.Dots}
	for _, r := range all {
		series.Points = append(series.Points, chart.Point{X: (r.Scheduled - s.From).Seconds(), Y: metrics.Milliseconds(value(r).Value)})
		series.Tips = append(series.Tips, fmt.Sprintf("%s: %s %s", r.ID, human.Seconds(value(r).Value.Seconds()), r.Cause))
	}
	return series
}

func throughputStack(s *metrics.Summary) chart.Stack {
	x := chart.Axis{Label: "time (s)", Min: 0, Max: (s.To - s.From).Seconds()}
	stack := chart.Stack{{X: x, Y: chart.Axis{Label: "requests in flight", Zero: true}, Series: []chart.Series{{Points: inFlight(s)}}}}
	rates := tokenRates(s)
	if s.OutputTokens.Known && len(rates) > 0 {
		stack = slices.Insert(stack, 0, chart.Chart{X: x, Y: chart.Axis{Label: "output tokens/s", Zero: true}, Series: []chart.Series{{Points: rates}}})
	}
	stack[0].Title = "Load over time"
	if s.Failed+s.Interrupted > 0 {
		stack[0].Note = "Tokens are those of completed requests."
	}
	return stack
}

// tokenRates gives the rate in each window of whole seconds. A window that the run covers
// only in part is rated over that part, unless the part is too short to mean much.
func tokenRates(s *metrics.Summary) []chart.Point {
	from, to := s.From.Seconds(), s.To.Seconds()
	origin, width := math.Floor(from), math.Floor((to-from)/maxWindows)+1
	tokens := make([]float64, int((to-origin)/width)+1)
	for second, n := range s.Tokens {
		tokens[min(max(int((float64(second)-origin)/width), 0), len(tokens)-1)] += n
	}
	var points []chart.Point
	for i, n := range tokens {
		low, high := max(from, origin+float64(i)*width), min(to, origin+float64(i+1)*width)
		if high-low >= min(width, to-from)/4 {
			points = append(points, chart.Point{X: (low+high)/2 - from, Y: n / (high - low)})
		}
	}
	return points
}

// inFlight gives the mean number of requests in flight in each window.
func inFlight(s *metrics.Summary) []chart.Point {
	width := (s.To-s.From)/maxWindows + 1
	points := lo.Times(maxWindows, func(i int) chart.Point { return chart.Point{X: (float64(i) + 0.5) * width.Seconds()} })
	for _, r := range s.Requests {
		from, to := r.Sent-s.From, r.End-s.From
		for start := from.Truncate(width); start < to; start += width {
			points[start/width].Y += float64(s.Stride) * float64(min(to, start+width)-max(from, start)) / float64(width)
		}
	}
	return points
}
