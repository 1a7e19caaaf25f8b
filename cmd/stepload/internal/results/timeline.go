package results

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/projector/load/metrics"
	"stepcheck/report/chart"
)

const (
	maxDots    = 4000
	maxWindows = 300
)

// latencyStack shows each request at its scheduled time, so that a growing queue is a slope.
func latencyStack(s *metrics.Summary) chart.Stack {
	var first, each, whole, failed []chart.Point
	for i := range s.Requests {
		r := &s.Requests[i]
		point := func(t time.Duration) chart.Point {
			return chart.Point{X: (r.Scheduled - s.From).Seconds(), Y: metrics.Milliseconds(t)}
		}
		if r.TTFT.Known {
			first = append(first, point(r.Wait()+r.TTFT.Value))
		}
		if r.TPOT.Known {
			each = append(each, point(r.TPOT.Value))
		}
		if r.Cause == "" {
			whole = append(whole, point(r.End-r.Scheduled))
		} else {
			failed = append(failed, point(r.End-r.Scheduled))
		}
	}
	var stack chart.Stack
	x := chart.Axis{Label: "time (s)"}
	if len(s.Ending.Server) > 0 {
		x.Max = (s.To - s.From).Seconds()
	}
	add := func(label string, points []chart.Point, limit time.Duration) {
		if len(points) > 0 {
			dots := chart.Series{Kind: chart.Dots, Points: thin(points)}
			stack = append(stack, WithSLO(chart.Chart{X: x, Y: chart.Axis{Label: label, Zero: true}, Series: []chart.Series{dots}}, limit))
		}
	}
	add("TTFT (ms)", first, s.Options.Objective.TTFT)
	add("TPOT (ms)", each, s.Options.Objective.TPOT)
	add("E2EL (ms)", whole, s.Options.Objective.E2EL)
	stack[0].Title, stack[0].Note = "Latency over time", "Times count from the scheduled time."
	if len(failed) > 0 {
		last := &stack[len(stack)-1]
		last.Y.Max = 0 // a request that timed out may lie far above the SLO
		last.Series = append(last.Series, chart.Series{Name: "failed or interrupted", Kind: chart.Dots, Color: chart.Red, Points: thin(failed)})
	}
	if len(whole) > maxDots {
		stack[0].Note += fmt.Sprintf(" Of %d requests, the fastest and slowest of each stretch are shown.", len(whole))
	}
	return stack
}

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

// thin keeps the lowest and highest point of each stretch, so that no outlier is lost.
func thin(points []chart.Point) []chart.Point {
	if len(points) <= maxDots {
		return points
	}
	byY := func(a, b chart.Point) int { return cmp.Compare(a.Y, b.Y) }
	var kept []chart.Point
	for stretch := range slices.Chunk(points, 2*len(points)/maxDots+1) {
		kept = append(kept, slices.MinFunc(stretch, byY), slices.MaxFunc(stretch, byY))
	}
	return kept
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
