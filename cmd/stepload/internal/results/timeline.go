package results

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/report/chart"
)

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
	add("TTFT (ms)", slo.TTFT, func(r *metrics.Request) (time.Duration, bool) { return r.Wait() + r.TTFT.Value, r.TTFT.Known })
	add("TPOT (ms)", slo.TPOT, func(r *metrics.Request) (time.Duration, bool) { return r.TPOT.Value, r.TPOT.Known })
	add("E2EL (ms)", slo.E2EL, func(r *metrics.Request) (time.Duration, bool) { return r.End - r.Scheduled, r.Cause == "" })
	if len(stack) == 0 { // a sample may have only failures
		return nil
	}
	stack[0].Title, stack[0].Note = "Latency over time", "Times count from the scheduled time."
	failed := dots(s, func(r *metrics.Request) (time.Duration, bool) { return r.End - r.Scheduled, r.Cause != "" })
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

// A timing returns one of a request's times, if it has that.
type timing func(*metrics.Request) (time.Duration, bool)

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
	type dot struct {
		*metrics.Request
		took time.Duration
	}
	var all []dot
	for i := range s.Requests {
		took, has := value(&s.Requests[i])
		if has {
			all = append(all, dot{&s.Requests[i], took})
		}
	}
	if len(all) > maxDots {
		byTime := func(a, b dot) int { return cmp.Compare(a.took, b.took) }
		all = lo.FlatMap(lo.Chunk(all, 2*len(all)/maxDots+1), func(stretch []dot, _ int) []dot {
			return []dot{slices.MinFunc(stretch, byTime), slices.MaxFunc(stretch, byTime)}
		})
	}
	series := chart.Series{Kind: chart.Dots}
	for _, d := range all {
		series.Points = append(series.Points, chart.Point{X: (d.Scheduled - s.From).Seconds(), Y: metrics.Milliseconds(d.took)})
		series.Tips = append(series.Tips, fmt.Sprintf("%s: %s %s", d.ID, human.Seconds(d.took.Seconds()), d.Cause))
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
	points := make([]chart.Point, maxWindows)
	last, level := s.From, 0
	for at, next := range s.InFlight() {
		for at = min(at, s.To); last < at; {
			i := int((last - s.From) / width)
			until := min(at, s.From+time.Duration(i+1)*width)
			points[i].Y += float64(level) * float64(until-last) / float64(width)
			last = until
		}
		level = next
	}
	for i := range points {
		points[i].X = (float64(i) + 0.5) * width.Seconds()
	}
	return points
}
