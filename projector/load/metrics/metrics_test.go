package metrics_test

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"
	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

const ms = time.Millisecond

// reply returns a request sent on time, with one token after each of the waits.
func reply(sent time.Duration, waits ...time.Duration) *record.Record {
	r := &record.Record{Scheduled: sent, Sent: sent, End: sent, AskedPrompt: 1000, AskedOutput: len(waits),
		PromptTokens: model.Some(1000), OutputTokens: model.Some(len(waits))}
	for _, wait := range waits {
		r.End += wait
		r.Events = append(r.Events, record.Event{At: r.End, Tokens: 1})
	}
	return r
}

func summarise(o metrics.Options, end record.End, all ...*record.Record) *metrics.Summary {
	a := metrics.New(record.Header{}, o)
	for _, r := range all {
		a.Add(r)
	}
	a.End(end)
	return a.Summary()
}

func keys(t *testing.T, s *metrics.Summary) (figures map[string]any) {
	data, err := json.Marshal(s)
	if err == nil {
		err = json.Unmarshal(data, &figures)
	}
	if err != nil {
		t.Fatal(err)
	}
	return figures
}

// expect takes NaN for a figure that must be absent.
func expect(t *testing.T, got any, want map[string]float64) {
	t.Helper()
	for key, value := range want {
		found, present := got.(map[string]any)[key]
		if number, _ := found.(float64); present == math.IsNaN(value) || math.Abs(number-value) > 1e-9 {
			t.Errorf("%s = %v, want %v", key, found, value)
		}
	}
}

func TestAStallShowsInTheGaps(t *testing.T) {
	waits := append([]time.Duration{500 * ms}, slices.Repeat([]time.Duration{20 * ms}, 100)...)
	waits[50] += time.Second
	figures := keys(t, summarise(metrics.Options{}, record.End{}, reply(0, waits...)))
	expect(t, figures, map[string]float64{
		"median_ttft_ms": 500, "mean_tpot_ms": 3000.0 / 100, "median_itl_ms": 20, "max_itl_ms": 1020, "p99_itl_ms": 20 + 0.01*1000,
		"mean_e2el_ms": 3500, "duration": 3.5, "output_throughput": 101 / 3.5, "total_token_throughput": 1101 / 3.5,
		"max_output_tokens_per_s": 26, // in the first second: at 500, 520 ... 980 ms is 25; in the last, 3000 ... 3500 ms is 26
	})
	want := map[string]float64{
		"Time taken for tests (s)": 3.5, "Number of concurrency": 1, "Total requests": 1, "Succeed requests": 1, "Failed requests": 0,
		"Output token throughput (tok/s)": 101 / 3.5, "Total token throughput (tok/s)": 1101 / 3.5, "Request throughput (req/s)": 1 / 3.5,
		"Average latency (s)": 3.5, "Average time to first token (s)": 0.5, "Average time per output token (s)": 0.03,
		"Average input tokens per request": 1000, "Average output tokens per request": 101,
		"Average package latency (s)": 0.03, "Average package per request": 100,
	}
	expect(t, figures["evalscope"], want)
}

func TestWhatIsNotKnownIsAbsent(t *testing.T) {
	whole, uncounted := reply(0, ms, ms), reply(0, ms, ms)
	whole.Events, uncounted.OutputTokens = nil, model.Optional[int]{}
	absent := math.NaN()
	expect(t, keys(t, summarise(metrics.Options{}, record.End{}, whole)), map[string]float64{
		"mean_e2el_ms": 2, "total_output_tokens": 2, "mean_ttft_ms": absent, "mean_tpot_ms": absent, "p99_itl_ms": absent, "total_cached_tokens": absent})
	expect(t, keys(t, summarise(metrics.Options{}, record.End{}, whole, uncounted)), map[string]float64{
		"mean_itl_ms": 1, "total_output_tokens": absent, "output_throughput": absent, "mean_tpot_ms": absent})
	expect(t, keys(t, summarise(metrics.Options{}, record.End{})), map[string]float64{"completed": 0, "request_throughput": absent})
}

func TestGoodputCountsFromTheScheduleAndAgainstFailures(t *testing.T) {
	late, failed, stopped, whole := reply(time.Second, 10*ms), reply(0, ms), reply(0, ms), reply(0, ms, ms)
	late.Scheduled, failed.Cause, stopped.Cause, whole.Events = 0, record.Cut, record.Interrupted, nil
	s := summarise(metrics.Options{Objective: record.Objectives{TTFT: 100 * ms, TPOT: 10 * ms, E2EL: 2 * time.Second}}, record.End{Unsent: 1},
		reply(0, 100*ms, 10*ms), reply(0, ms), // good
		reply(0, 101*ms), reply(0, ms, 11*ms), late, failed, whole, stopped)
	expect(t, keys(t, s), map[string]float64{"completed": 6, "failed": 1, "interrupted_requests": 1, "attainment_pct": 25, "request_goodput": 2 / 1.01,
		"max_ttft_ms": 101, "max_ttft_including_client_queue_ms": 1010})
	if !s.Meets(25) || s.Meets(25.1) {
		t.Error("Meets disagrees with an attainment of 25%")
	}
}

func TestGapsAreExact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		waits, sorted := []time.Duration{ms}, []float64{}
		for _, micros := range rapid.SliceOfN(rapid.IntRange(0, 600_000), 1, 40).Draw(t, "gaps") {
			waits, sorted = append(waits, time.Duration(micros)*time.Microsecond), append(sorted, float64(micros)/1000)
		}
		slices.Sort(sorted)
		p := rapid.Float64Range(0, 100).Draw(t, "p")
		rank := p / 100 * float64(len(sorted)-1)
		low, high := sorted[int(rank)], sorted[int(math.Ceil(rank))]
		gaps := summarise(metrics.Options{}, record.End{}, reply(0, waits...)).ITL
		mean, std := stat.PopMeanStdDev(sorted, nil)
		for _, pair := range [][2]float64{{gaps.Percentile(p), low + (high-low)*(rank-math.Floor(rank))}, {gaps.Mean(), mean}, {gaps.Std(), std}} {
			if math.Abs(pair[0]-pair[1]) > 1e-6 {
				t.Fatalf("got %v, want %v", pair[0], pair[1])
			}
		}
	})
}

func TestMergedRunsLineUpByTheirClocks(t *testing.T) {
	for after, want := range map[time.Duration]map[string]float64{
		time.Second:  {"duration": 3, "max_concurrent_requests": 2, "request_rate": 10},
		-time.Second: {"duration": 3, "max_concurrent_requests": 2, "request_rate": 10},
		time.Hour:    {"duration": 4, "max_concurrent_requests": 1, "request_rate": 5},
	} {
		h := record.Header{Start: time.Unix(1e9, 0), Traffic: record.Traffic{Rate: 5}}
		a := metrics.New(h, metrics.Options{})
		a.Add(reply(0, 2*time.Second))
		h.Start, h.Simulated = h.Start.Add(after), true
		a.Merge(h)
		a.Add(reply(0, 2*time.Second))
		figures := keys(t, a.Summary())
		if expect(t, figures, want); figures["simulated"] != true {
			t.Error("the merge lost the simulated mark")
		}
	}
}

func TestMergedRatesMayDifferOnlySideBySide(t *testing.T) {
	for after, warnings := range map[time.Duration]int{time.Second: 0, time.Hour: 1} {
		h := record.Header{Start: time.Unix(1e9, 0), Traffic: record.Traffic{Rate: 5}}
		a := metrics.New(h, metrics.Options{})
		a.Add(reply(0, 2*time.Second))
		a.End(record.End{})
		h.Start, h.Traffic.Rate = h.Start.Add(after), 10
		a.Merge(h)
		a.Add(reply(0, 2*time.Second))
		a.End(record.End{})
		if got := a.Summary().Warnings; len(got) != warnings {
			t.Errorf("%v apart: got %v", after, got)
		}
	}
}

func TestTheRunJudgesItself(t *testing.T) {
	for want, spoil := range map[string]func(*record.Record, *record.End){
		"":                  func(r *record.Record, _ *record.End) { r.PromptTokens.Value++ }, // a start token
		"behind":            func(r *record.Record, _ *record.End) { r.Scheduled -= 50 * ms },
		"held":              func(r *record.Record, _ *record.End) { r.Scheduled, r.Held = r.Scheduled-50*ms, 50*ms },
		"prompt_length":     func(r *record.Record, _ *record.End) { r.PromptTokens.Value += 30 },
		"output_length":     func(r *record.Record, _ *record.End) { r.AskedOutput++ },
		"untimed uncounted": func(r *record.Record, _ *record.End) { r.OutputTokens.Known = false },
		"bunched":           func(r *record.Record, _ *record.End) { r.Events[0].At = r.End },
		"untimed":           func(r *record.Record, _ *record.End) { r.Events = nil },
		"cached":            func(r *record.Record, _ *record.End) { r.CachedTokens = model.Some(900) },
		"busy":              func(_ *record.Record, e *record.End) { e.ClientCPU = 95 },
		"unsent":            func(_ *record.Record, e *record.End) { e.Unsent = 1 },
		"clipped":           func(_ *record.Record, e *record.End) { e.Clipped = 1 },
		"skipped":           func(_ *record.Record, e *record.End) { e.Skipped = 1 },
		"interrupted":       func(_ *record.Record, e *record.End) { e.Interrupted = true },
	} {
		r, end, got := reply(time.Second, 100*ms, 10*ms), record.End{}, ""
		spoil(r, &end)
		for _, w := range summarise(metrics.Options{Objective: record.Objectives{TPOT: time.Second}}, end, r).Warnings {
			got = strings.TrimSpace(got + " " + w.Kind)
		}
		if got != want {
			t.Errorf("got the warnings %q, want %q", got, want)
		}
	}
}

func TestALongRunKeepsASampleAndItsFigures(t *testing.T) {
	const n = metrics.MostKept * 5 / 4
	a := metrics.New(record.Header{}, metrics.Options{})
	for i := range n { // TTFT is 1 to n microseconds; the last tenth are sent a millisecond late
		r := reply(time.Duration(i)*time.Second, time.Duration(1+i*7%n)*time.Microsecond)
		r.Replica = 1 + i%2
		if i >= n*9/10 {
			r.Scheduled -= ms
		}
		a.Add(r)
	}
	s := a.Summary()
	if s.Count() != n || s.InputTokens.Value != 1000*n || s.ByReplica[1].TTFT.Count() != n/2 || s.Stride != 2 || math.Abs(float64(2*len(s.Requests))/n-1) > 0.01 {
		t.Errorf("%d requests, %v tokens, and %d kept at a stride of %d", s.Count(), s.InputTokens, len(s.Requests), s.Stride)
	}
	for name, ratio := range map[string]float64{
		"p99": s.TTFT.Percentile(99) / (0.99 * n / 1e3), "mean": s.TTFT.Mean() / (n / 2e3), "mean from the schedule": s.TTFTScheduled.Mean() / (n/2e3 + 0.1),
		"tokens over time": lo.Sum(lo.Values(s.Tokens)) / n,
	} {
		if math.Abs(ratio-1) > 1e-4 {
			t.Errorf("%s is off by a factor of %g", name, ratio)
		}
	}
	absent := math.NaN()
	expect(t, keys(t, s), map[string]float64{"num_prompts": n, "max_concurrent_requests": absent, "max_output_tokens_per_s": absent})
}

// A file of records is refused, or gives figures in which every request counts once.
func FuzzRecords(f *testing.F) {
	f.Add([]byte(`{"schema":"stepload.requests/1","run":"a"}
{"id":"a","scheduled_us":0,"sent_us":1,"end_us":9,"turn":1,"output_tokens":2,"event_us":[3,8],"event_tokens":[1,1]}
{"id":"b","scheduled_us":2,"held_us":1,"sent_us":4,"end_us":5,"replica":2,"cause":"cut"}
{"end":{"unsent":1}}`))
	f.Fuzz(func(t *testing.T, file []byte) {
		reader, err := record.NewReader(bytes.NewReader(file))
		if err != nil {
			return
		}
		a, read := metrics.New(reader.Header, metrics.Options{}), 0
		for r, err := reader.Read(); err == nil; r, err = reader.Read() {
			a.Add(r)
			read++
		}
		s := a.Summary()
		keys(t, s)
		if s.Count()+s.Warmups != read || s.Duration < 0 || s.E2EL.Count() != int64(s.Completed) {
			t.Errorf("%d records gave %+v", read, s)
		}
	})
}
