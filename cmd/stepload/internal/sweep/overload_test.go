package sweep

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
)

// queue plays Poisson arrivals against one seat, whose requests take a second on average.
func queue(seed uint64, rate float64, count int) []metrics.Request {
	random := rand.New(rand.NewPCG(seed, 0))
	draw := func(mean float64) time.Duration { return time.Duration(random.ExpFloat64() * mean * 1e9) }
	requests := make([]metrics.Request, count)
	var at, free time.Duration
	for i := range requests {
		at += draw(1 / rate)
		free = max(free, at) + draw(1)
		requests[i].Record = record.Record{Scheduled: at, Sent: at, End: free}
	}
	return requests
}

func TestOverloadIsARateAboveTheThroughput(t *testing.T) {
	for seed := range uint64(50) {
		for rate, want := range map[float64]bool{0.1: false, 0.8: false, 1.4: true, 10: true} {
			if got := scenario.Overloaded(queue(seed, rate, 1000)); got != want {
				t.Errorf("seed %d, %g requests a second: got %v", seed, rate, got)
			}
		}
	}
}

func TestASearchDoesNotMeetItsObjectiveByOverload(t *testing.T) {
	p, err := ReadPlan(strings.NewReader("servers: [{command: x}]\nworkloads: [{objective: e2el=1h, search: {from: 0.5, to: 2}}]"))
	if err != nil {
		t.Fatal(err)
	}
	point := Point{Server: p.Servers[0], Workload: p.Workloads[0]}
	row := func(rate float64, count int) Row {
		point.Load.Rate = rate
		figures := metrics.New(record.Header{}, point.Workload.Run.Figures)
		for _, r := range queue(1, rate, count) {
			figures.Add(&r.Record)
		}
		figures.End(record.End{})
		row := newRow(point)
		row.finish(figures.Summary())
		return row
	}
	all := &Results{Points: []Row{row(0.5, 100), row(2, 100)}}
	if low, high := all.Points[0], all.Points[1]; !low.meets || high.meets || high.Figures["attainment_pct"] != 100 {
		t.Errorf("all requests are good at both rates, but only the lower can be kept up: %+v", all.Points)
	}
	if got := row(100, 4).Warnings; !slices.ContainsFunc(got, func(w model.Warning) bool { return w.Kind == "unsteady" }) {
		t.Errorf("four requests in a heap are too short a run: %v", got)
	}
	all.Searches = []search{{series: seriesOf(point), point: point, Met: 0.5, Missed: 2, Finished: true}}
	data, _ := json.Marshal(all)
	if text := text(t, all); strings.Count(text, "overloaded") != 2 || strings.Count(string(data), `"kind":"overloaded"`) != 1 {
		t.Errorf("want the higher rate marked, and the mark explained:\n%s\n%s", text, data)
	}
}

func TestRepeatedSearchesGiveTheLowestRate(t *testing.T) {
	point := Point{Server: &Server{Name: "a"}, Workload: &Workload{Name: "w"}}
	all := &Results{Searches: []search{
		{series: seriesOf(point), point: point, Met: 5, Missed: 6, Finished: true},
		{series: seriesOf(point), point: point, Met: 4, Missed: 5, Finished: true},
		{series: seriesOf(point), point: point, Met: 1},
	}}
	if got := text(t, all); !strings.Contains(got, "a, w 4 requests a second meet") || !strings.Contains(got, "which found 5, 4") {
		t.Error(got)
	}
}

func text(t *testing.T, all *Results) string {
	t.Helper()
	var out strings.Builder
	if err := all.Document().WriteText(&out); err != nil {
		t.Fatal(err)
	}
	return strings.Join(strings.Fields(out.String()), " ")
}
