package metrics

import (
	"math"
	"slices"
	"strconv"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// figures is a list that leaves out what is not known.
type figures []record.Figure

func (f *figures) add(key, label string, value float64) {
	if !math.IsNaN(value) && !math.IsInf(value, 0) {
		*f = append(*f, record.Figure{Key: key, Label: label, Value: value})
	}
}

func (f *figures) addCount(key, label string, n int) { f.add(key, label, float64(n)) }

func orNaN[T int64 | float64](o model.Optional[T]) float64 {
	if !o.Known {
		return math.NaN()
	}
	return float64(o.Value)
}

// Totals returns the figures that are one number each, under the keys of vllm bench serve
// where it has them.
func (s *Summary) Totals() []record.Figure {
	var f figures
	f.add("duration", "Duration (s)", s.Duration.Seconds())
	f.addCount("completed", "Completed requests", s.Completed)
	f.addCount("failed", "Failed requests", s.Failed)
	if len(s.ByTurn) > 0 {
		f.addCount("conversations", "Conversations", s.ByTurn[0].Completed+s.ByTurn[0].Failed+s.ByTurn[0].Interrupted)
	}
	f.add("total_input_tokens", "Input tokens", orNaN(s.InputTokens))
	f.add("total_cached_tokens", "  from the prefix cache", orNaN(s.CachedTokens))
	f.add("total_output_tokens", "Output tokens", orNaN(s.OutputTokens))
	f.add("request_throughput", "Request throughput (req/s)", orNaN(s.RequestRate()))
	f.add("request_goodput", "Goodput (req/s)", orNaN(s.Goodput()))
	f.add("attainment_pct", "SLO attainment (%)", orNaN(s.Attainment()))
	f.add("output_throughput", "Output token throughput (tok/s)", orNaN(s.OutputRate()))
	f.add("max_output_tokens_per_s", "  in the best second", orNaN(s.PeakOutputRate))
	f.add("total_token_throughput", "Total token throughput (tok/s)", orNaN(s.TokenRate()))
	f.addCount("max_concurrent_requests", "Most requests in flight", s.PeakConcurrency)
	for _, extra := range s.Ending.Figures {
		f.add(extra.Key, extra.Label, extra.Value)
	}
	return f
}

// Counts returns how many requests were left out of the figures or changed, and why.
func (s *Summary) Counts() []record.Figure {
	var f figures
	f.addCount("warmup_requests", "Warm-up requests", s.Warmups)
	f.addCount("interrupted_requests", "Interrupted requests", s.Interrupted)
	f.addCount("unsent", "Due but not sent", s.Ending.Unsent)
	if len(s.ByTurn) > 0 {
		f.addCount("abandoned_turns", "Turns not sent after a failed one", s.Ending.Abandoned)
	}
	f.addCount("clipped", "Clipped as too long", s.Ending.Clipped)
	f.addCount("skipped", "Skipped as too long", s.Ending.Skipped)
	f.addCount("empty_rows", "Empty rows of the trace", s.Ending.Empty)
	return f
}

// A Latency is a named distribution.
type Latency struct {
	Key, Label string
	*Distribution
}

// Latencies returns the distributions that are not empty.
func (s *Summary) Latencies() []Latency {
	return slices.DeleteFunc([]Latency{
		{"ttft", "TTFT", &s.TTFT},
		{"tpot", "TPOT", &s.TPOT},
		{"itl", "ITL", &s.ITL},
		{"e2el", "E2EL", &s.E2EL},
		{"ttft_including_client_queue", "TTFT from schedule", &s.TTFTScheduled},
		{"e2el_including_client_queue", "E2EL from schedule", &s.E2ELScheduled},
		{"client_queue_time", "Client queue time", &s.Wait},
		{"send_lag", "Send lag", &s.Lag},
	}, func(l Latency) bool { return l.Count() == 0 })
}

// Statistics returns a distribution's figures, with keys such as "p99_ttft_ms" and labels such as "p99".
func (s *Summary) Statistics(l Latency) []record.Figure {
	var f figures
	add := func(name string, value float64) { f.add(name+"_"+l.Key+"_ms", name, value) }
	add("mean", l.Mean())
	add("std", l.Std())
	add("median", l.Percentile(50))
	for _, p := range slices.Compact(slices.Sorted(slices.Values(s.Options.percentiles()))) {
		add("p"+strconv.FormatFloat(p, 'f', -1, 64), l.Percentile(p))
	}
	add("max", l.Percentile(100))
	return f
}

// Evalscope returns the fifteen figures of evalscope's perf report, under its names.
func (s *Summary) Evalscope() []record.Figure {
	var f figures
	add := func(name string, value float64) { f.add(name, name, value) }
	completed, concurrency := float64(s.Completed), s.Header.Traffic.Concurrency
	if concurrency == 0 {
		concurrency = s.PeakConcurrency
	}
	add("Time taken for tests (s)", s.Duration.Seconds())
	add("Number of concurrency", float64(concurrency))
	add("Total requests", completed+float64(s.Failed))
	add("Succeed requests", completed)
	add("Failed requests", float64(s.Failed))
	add("Output token throughput (tok/s)", orNaN(s.OutputRate()))
	add("Total token throughput (tok/s)", orNaN(s.TokenRate()))
	add("Request throughput (req/s)", orNaN(s.RequestRate()))
	add("Average latency (s)", s.E2EL.Mean()/1000)
	add("Average time to first token (s)", s.TTFT.Mean()/1000)
	add("Average time per output token (s)", s.TPOT.Mean()/1000)
	add("Average input tokens per request", orNaN(s.InputTokens)/completed)
	add("Average output tokens per request", orNaN(s.OutputTokens)/completed)
	add("Average package latency (s)", s.ITL.Mean()/1000)
	add("Average package per request", orNaN(s.GapsPerRequest))
	return f
}

// Means returns the figures of the average request.
func (s *Summary) Means() []record.Figure {
	var f figures
	f.add("mean_input_tokens", "Input tokens per request", orNaN(s.InputTokens)/float64(s.Completed))
	f.add("mean_output_tokens", "Output tokens per request", orNaN(s.OutputTokens)/float64(s.Completed))
	f.add("mean_gaps", "ITLs per request", orNaN(s.GapsPerRequest))
	return f
}
