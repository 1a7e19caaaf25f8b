package results

import (
	"fmt"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/projector/load/metrics"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

var mainLatencies = []string{"ttft", "tpot", "itl", "e2el"}

// plots returns those of a run's plots that have something to show.
func plots(s *metrics.Summary) (all []page.Plot) {
	if s.Completed == 0 {
		return nil
	}
	add := func(name, caption string, stack chart.Stack) {
		if len(stack) == 0 {
			return
		}
		if s.Header.Simulated {
			stack[0].Note = SimulatedNote + " " + stack[0].Note
		}
		all = append(all, page.Plot{Name: name, Caption: caption, Chart: stack})
	}
	o := s.Options.Objective
	add("requests", "Each request, at the time when it was due. A queue that grows is a slope in TTFT.", append(latencyStack(s), serverStack(s, delayPanels)...))
	add("throughput", "What the server delivered, and how many requests it had.", append(throughputStack(s), serverStack(s, workPanels)...))
	add("ttft", "TTFT by percentile. The two lines part where requests waited in the client.",
		percentiles("Time to first token (TTFT)", o.TTFT, fromScheduleAndSending(&s.TTFTScheduled, &s.TTFT)...))
	add("tpot", "ITL is each gap between tokens, so it shows stalls. TPOT is a request's mean gap.",
		percentiles("Inter-token latency (ITL) and time per output token (TPOT)", o.TPOT, curve("ITL", &s.ITL), curve("TPOT", &s.TPOT)))
	add("e2el", "E2EL by percentile.",
		percentiles("End-to-end latency (E2EL)", o.E2EL, fromScheduleAndSending(&s.E2ELScheduled, &s.E2EL)...))
	return all
}

func fromScheduleAndSending(scheduled, sent *metrics.Distribution) []chart.Series {
	return []chart.Series{curve("from the scheduled time", scheduled), curve("from sending", sent)}
}

// percentileAxis spreads out the tail: each step to the right is a named percentile.
func percentileAxis() (chart.Axis, []float64) {
	return chart.Axis{Label: "percentile", Names: []string{"min", "10", "25", "50", "75", "90", "95", "99", "99.9", "max"}},
		[]float64{0, 10, 25, 50, 75, 90, 95, 99, 99.9, 100}
}

// curve draws a distribution over the percentileAxis.
func curve(name string, d *metrics.Distribution) chart.Series {
	_, steps := percentileAxis()
	series := chart.Series{Name: name}
	for i, p := range steps {
		if d.Count() > 0 {
			series.Points = append(series.Points, chart.Point{X: float64(i), Y: d.Percentile(p)})
		}
	}
	return series
}

// percentiles returns one chart of the curves, or none if they are all empty.
func percentiles(title string, objective time.Duration, curves ...chart.Series) chart.Stack {
	curves = slices.DeleteFunc(curves, func(c chart.Series) bool { return len(c.Points) == 0 })
	if len(curves) == 0 {
		return nil
	}
	x, _ := percentileAxis()
	return chart.Stack{WithSLO(chart.Chart{Title: title, X: x, Y: chart.Axis{Label: "time (ms)", Zero: true}, Series: curves}, objective)}
}

// comparisonPlots shows the differences, and then each latency with a line for each run.
func comparisonPlots(sides []side) (all []page.Plot) {
	for i, s := range sides {
		if len(s.Differences) > 0 {
			all = append(all, page.Plot{Name: fmt.Sprintf("comparison-change-%d", i), Chart: changeRanking(s, sides[0]),
				Caption: "A change whose interval includes zero is not distinguishable from noise."})
		}
	}
	for _, key := range mainLatencies {
		var title string
		var curves []chart.Series
		for i, s := range sides {
			name := s.title + lo.Ternary(s.repeats[0].Summary.Header.Simulated, " (simulated)", "")
			for _, run := range s.repeats {
				l, found := lo.Find(run.Summary.Latencies(), func(l metrics.Latency) bool { return l.Key == key })
				if found {
					c := curve(name, l.Distribution)
					c.Color = chart.Blue + chart.Color(i)
					title, curves, name = l.Label, append(curves, c), ""
				}
			}
		}
		stack := percentiles(title, 0, curves...)
		if stack != nil {
			all = append(all, page.Plot{Name: "comparison-" + key, Caption: title + " by percentile, with a line for each run.", Chart: stack})
		}
	}
	return all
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
