package report_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// served returns n requests that run one after another, a second apart: a prefill of 100 ms,
// and then two decodes of 20 ms. Each arrived 50 ms before its first step.
func served(n int) (results []projector.Result) {
	for i := range n {
		id, start := fmt.Sprint("cmpl-", i), 1000+float64(i)
		steps := []projector.Result{result(0.1, 0.1, 0, 64), result(0.02, 0.02, 64, 1), result(0.02, 0.02, 65, 1)}
		steps[0].Step.Arrivals = []model.Arrival{{ID: id, At: start - 0.05}}
		for _, r := range steps {
			r.Step.Start = model.Some(start)
			start += r.Step.Seconds
			results = append(results, withIDs(r, id))
		}
	}
	return results
}

func TestLatenciesCountFromRecordedArrivals(t *testing.T) {
	s := summarise(t, report.Options{}, served(10))
	near(t, "queueing", s.Serving.QueueingMS.Value.Mean, 50, 1e-6)
	near(t, "TTFT", s.Serving.TTFTMS.Value.Mean, 150, 1e-6)
	near(t, "TPOT", s.Serving.TPOTMS.Value.Mean, 20, 1e-6)
	near(t, "E2EL", s.Serving.E2ELMS.Value.Mean, 190, 1e-6)
	near(t, "the share of queueing in the slowest TTFTs", s.Latency.TTFTTailPct["queueing"], 100.0/3, 1e-6)
	if l := s.Latency; !l.WallClock || l.Requests != 10 || l.CutAtEnd != 1 || l.Arrivals["recorded"] != 10 {
		t.Errorf("got %+v", l)
	}
}

func TestTheClientsTimesGiveTheQueueing(t *testing.T) {
	client := func(id string) (replay.ClientTimes, bool) {
		times := map[string]replay.ClientTimes{
			"cmpl-1": {TTFT: model.Some(700 * time.Millisecond), E2EL: 740 * time.Millisecond},
			"cmpl-2": {E2EL: 540 * time.Millisecond, OutputTokens: model.Some(3)}, // not streamed, and the log's last
		}
		return times[id], id != "cmpl-0"
	}
	slowest := summarise(t, report.Options{Client: client}, served(3)).Latency.Slowest
	near(t, "the streamed request's queueing", slowest[0].QueueingS.Value, 0.6, 1e-6)
	near(t, "its prefill", slowest[0].PrefillS, 0.1, 1e-6)
	near(t, "its decode", slowest[0].DecodeS, 0.04, 1e-6)
	near(t, "the other's queueing", slowest[1].QueueingS.Value, 0.4, 1e-6)
	if r := slowest[0]; r.ID != "cmpl-1" || r.FirstIteration != 3 || r.LastIteration != 5 {
		t.Errorf("got %+v", r)
	}
}

func TestAcceptance(t *testing.T) {
	// Three drafts a step. The contexts advance by 3, 1 and 4, so 2 + 0 + 3 of 9 were accepted.
	results := []projector.Result{withIDs(result(1, 1, 0, 8), "a")}
	for _, context := range []int{8, 11, 12, 16} {
		r := withIDs(result(1, 1, context, 4), "a")
		r.Step.Batch[0].Decoding = true
		results = append(results, r)
	}
	got := summarise(t, report.Options{}, results).Serving.Speculation.Value
	near(t, "acceptance", got.AcceptancePct, 100*5.0/9, 1e-9)
	near(t, "tokens a draft", got.TokensPerDraft, 8.0/3, 1e-9)
	near(t, "accepted tokens a second", got.AcceptedTokensPerS, 4*(8.0/3)/5, 1e-9)
}

func TestAWindowHoldsTheLastStretch(t *testing.T) {
	results := served(1000)
	slow(results, 1.4, func(i int, _ model.Totals) bool { return i >= 3*900 })
	window := 50 * 196 * time.Millisecond // fifty slow requests
	s := summarise(t, report.Options{Window: window}, results)
	near(t, "efficiency", s.Efficiency, 1/1.4, 1e-9)
	near(t, "TTFT", s.Serving.TTFTMS.Value.Mean, 50+140, 1e-6)
	if s.Steps != 150 || s.Latency.Requests != 50 {
		t.Errorf("%d steps and %d requests, want 150 and 50", s.Steps, s.Latency.Requests)
	}
}

// Perfetto needs the slices of a track in order and apart, and each request's marks nested.
func TestTheTraceKeepsItsFormat(t *testing.T) {
	results := served(3)
	results[1].Step.Start.Value -= 0.01 // overlapping timers
	results[8].Step.IDs[0] = "\"</script>\n"
	var file bytes.Buffer
	summarise(t, report.Options{Perfetto: &file}, results)
	var trace struct {
		TraceEvents []struct {
			Name, Ph, Cat string
			Pid, Tid      int
			Ts, Dur       int64
		}
	}
	if err := json.Unmarshal(file.Bytes(), &trace); err != nil {
		t.Fatal(err)
	}
	counts, ends := map[string]int{}, map[int][]int64{} // of each thread's open slices
	for _, e := range trace.TraceEvents {
		if e.Ph != "X" {
			continue
		}
		counts[e.Cat+" "+e.Name]++
		open := slices.DeleteFunc(ends[e.Tid], func(end int64) bool { return end <= e.Ts })
		inRequest := e.Cat == "request" && e.Name != "request"
		if e.Pid == 0 || e.Dur <= 0 || inRequest != (len(open) == 1) || inRequest && e.Ts+e.Dur > open[0] {
			t.Errorf("%+v is out of place", e)
		}
		ends[e.Tid] = append(open, e.Ts+e.Dur)
	}
	if counts[" prefill"] != 3 || counts[" decode"] != 6 || counts["request request"] != 4 || counts["request queued"] != 2 {
		t.Errorf("got %v", counts)
	}
}
