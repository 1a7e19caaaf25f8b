package metrics

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

func orNaN[T int64 | float64](o model.Optional[T]) float64 {
	if !o.Known {
		return math.NaN()
	}
	return float64(o.Value)
}

// Totals returns the figures that are one number each, under the keys of vllm bench serve
// where it has them.
func (s *Summary) Totals() (f record.Figures) {
	f.Add("duration", "Duration (s)", s.Duration.Seconds())
	f.Add("completed", "Completed requests", float64(s.Completed))
	f.Add("failed", "Failed requests", float64(s.Failed))
	if len(s.ByTurn) > 0 {
		f.Add("conversations", "Conversations", float64(s.ByTurn[0].Count()))
	}
	f.Add("total_input_tokens", "Input tokens", orNaN(s.InputTokens))
	f.Add("total_cached_tokens", "  from the prefix cache", orNaN(s.CachedTokens))
	f.Add("total_output_tokens", "Output tokens", orNaN(s.OutputTokens))
	f.Add("request_throughput", "Request throughput (req/s)", orNaN(s.RequestRate()))
	f.Add("request_goodput", "Goodput (req/s)", orNaN(s.Goodput()))
	f.Add("attainment_pct", "SLO attainment (%)", orNaN(s.Attainment()))
	f.Add("output_throughput", "Output token throughput (tok/s)", orNaN(s.OutputRate()))
	f.Add("max_output_tokens_per_s", "  in the best second", orNaN(s.PeakOutputRate))
	f.Add("total_token_throughput", "Total token throughput (tok/s)", orNaN(s.TokenRate()))
	f.Add("max_concurrent_requests", "Most requests in flight", orNaN(s.PeakConcurrency))
	for _, extra := range s.Ending.Figures {
		f.Add(extra.Key, extra.Label, extra.Value)
	}
	return f
}

// Counts returns how many requests were left out of the figures or changed, and why.
func (s *Summary) Counts() (f record.Figures) {
	f.Add("warmup_requests", "Warm-up requests", float64(s.Warmups))
	f.Add("interrupted_requests", "Interrupted requests", float64(s.Interrupted))
	f.Add("unsent", "Due but not sent", float64(s.Ending.Unsent))
	if len(s.ByTurn) > 0 {
		f.Add("abandoned_turns", "Turns not sent after a failed one", float64(s.Ending.Abandoned))
	}
	f.Add("clipped", "Clipped as too long", float64(s.Ending.Clipped))
	f.Add("skipped", "Skipped as too long", float64(s.Ending.Skipped))
	f.Add("empty_rows", "Empty rows of the trace", float64(s.Ending.Empty))
	return f
}

// A Latency is a named distribution.
type Latency struct {
	Key, Label string
	*Distribution
}

// Latencies returns the distributions that are not empty.
func (s *Summary) Latencies() []Latency {
	return slices.DeleteFunc(s.allLatencies(), func(l Latency) bool { return l.Count() == 0 })
}

func (s *Summary) allLatencies() []Latency {
	return []Latency{
		{"ttft", "TTFT", &s.TTFT},
		{"tpot", "TPOT", &s.TPOT},
		{"itl", "ITL", &s.ITL},
		{"e2el", "E2EL", &s.E2EL},
		{"ttft_including_client_queue", "TTFT from schedule", &s.TTFTScheduled},
		{"e2el_including_client_queue", "E2EL from schedule", &s.E2ELScheduled},
		{"client_queue_time", "Client queue time", &s.Wait},
		{"send_lag", "Send lag", &s.Lag},
	}
}

// Statistics returns a distribution's figures, with keys such as "p99_ttft_ms" and labels such as "p99".
func (s *Summary) Statistics(l Latency) (f record.Figures) {
	add := func(name string, value float64) { f.Add(name+"_"+l.Key+"_ms", name, value) }
	add("mean", l.Mean())
	add("std", l.Std())
	add("median", l.Percentile(50))
	for _, p := range slices.Compact(slices.Sorted(slices.Values(lo.CoalesceSliceOrEmpty(s.Options.Percentiles, []float64{90, 95, 99})))) {
		add("p"+strconv.FormatFloat(p, 'f', -1, 64), l.Percentile(p))
	}
	add("max", l.Percentile(100))
	return f
}

// AllStatistics returns those of every latency.
func (s *Summary) AllStatistics() record.Figures {
	return lo.FlatMap(s.Latencies(), func(l Latency, _ int) []record.Figure { return s.Statistics(l) })
}

// evalscope returns the fifteen figures of evalscope's perf report, under its names.
func (s *Summary) evalscope() (f record.Figures) {
	add := func(name string, value float64) { f.Add(name, name, value) }
	completed := float64(s.Completed)
	add("Time taken for tests (s)", s.Duration.Seconds())
	add("Number of concurrency", cmp.Or(float64(s.Header.Traffic.Concurrency), orNaN(s.PeakConcurrency)))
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
func (s *Summary) Means() (f record.Figures) {
	f.Add("mean_input_tokens", "Input tokens per request", orNaN(s.InputTokens)/float64(s.Completed))
	f.Add("mean_output_tokens", "Output tokens per request", orNaN(s.OutputTokens)/float64(s.Completed))
	f.Add("mean_gaps", "ITLs per request", orNaN(s.GapsPerRequest))
	return f
}

// Figures returns the group's figures, under the keys that they have for a whole run.
func (g Group) Figures() (f record.Figures) {
	completed := float64(g.Completed)
	f.Add("completed", "completed", float64(g.Completed))
	f.Add("failed", "failed", float64(g.Failed))
	f.Add("mean_input_tokens", "input", orNaN(g.InputTokens)/completed)
	f.Add("mean_cached_tokens", "cached", orNaN(g.CachedTokens)/completed)
	f.Add("output_throughput", "out tok/s", orNaN(g.OutputRate()))
	f.Add("mean_ttft_ms", "TTFT mean", g.TTFT.Mean())
	f.Add("median_ttft_ms", "p50", g.TTFT.Percentile(50))
	f.Add("p99_ttft_ms", "p99", g.TTFT.Percentile(99))
	f.Add("median_tpot_ms", "TPOT p50", g.TPOT.Percentile(50))
	f.Add("median_e2el_ms", "E2EL p50", g.E2EL.Percentile(50))
	f.Add("attainment_pct", "in SLO %", orNaN(g.Attainment()))
	return f
}

// Schema names the format of a summary.
const Schema = "stepload.summary/1"

// An object is a JSON object that keeps its order. The first member with a name wins.
type object []member

type member struct {
	name  string
	value any
}

func objectOf(figures ...record.Figures) object {
	return lo.Map(slices.Concat(figures...), func(f record.Figure, _ int) member { return member{f.Key, f.Value} })
}

func (o *object) addIf(applies bool, members object) {
	if applies {
		*o = append(*o, members...)
	}
}

func (o object) MarshalJSON() ([]byte, error) {
	var pairs [][]byte
	for _, m := range lo.UniqBy(o, func(m member) string { return m.name }) {
		pair, err := json.Marshal(map[string]any{m.name: m.value})
		if err != nil {
			return nil, err
		}
		pairs = append(pairs, pair[1:len(pair)-1])
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(pairs, []byte(","))), nil
}

// MarshalJSON writes the flat object of "vllm bench serve --save-result", with further keys.
// A figure that is not known is left out, or null where vllm bench has null.
func (s *Summary) MarshalJSON() ([]byte, error) {
	h, t := s.Header, s.Header.Traffic
	burstiness := unlessZero(t.Burstiness, 1)
	if t.Arrival == "uniform" {
		burstiness = "inf"
	}
	groups := func(key string, groups []Group) []object {
		return lo.Map(groups, func(g Group, _ int) object { return append(object{{key, g.Number}}, objectOf(g.Figures())...) })
	}
	o := object{
		{"schema", Schema}, {"simulated", h.Simulated}, {"runs", s.Runs}, {"date", h.Start.Format("20060102-150405")},
		{"endpoint_type", h.Backend}, {"backend", h.Backend},
		{"label", unlessZero(h.Label, nil)}, {"model_id", h.Model}, {"tokenizer_id", unlessZero(h.Tokenizer, nil)},
		{"num_prompts", s.Count()}, {"request_rate", unlessZero(t.Rate, "inf")}, {"burstiness", burstiness}, {"max_concurrency", unlessZero(t.Concurrency, nil)},
	}
	o.addIf(h.Evidence != "", object{{"evidence", h.Evidence}, {"because", append([]string{}, h.Because...)}})
	o.addIf(t.RampTo > 0, object{{"ramp_up_strategy", t.Ramp}, {"ramp_up_start_rps", t.Rate}, {"ramp_up_end_rps", t.RampTo}})
	o.addIf(len(h.Replicas) > 0, object{{"urls", h.Replicas}, {"route", h.Route}})
	o.addIf(!h.Objectives.IsZero(), object{{"objectives", h.Objectives}})
	o = slices.Concat(o, objectOf(s.Totals()), object{{"request_goodput", nil}}, objectOf(s.AllStatistics(), s.Means(), s.Counts()), object{{"interrupted", s.Ending.Interrupted}})
	o.addIf(s.Ending.ClientCPU > 0, object{{"client_cpu_pct", s.Ending.ClientCPU}})
	o.addIf(len(s.ByTurn) > 0, object{{"by_turn", groups("turn", s.ByTurn)}})
	o.addIf(len(s.ByReplica) > 0, object{{"by_replica", groups("replica", s.ByReplica)}})
	o = append(o, object{
		{"failures", append([]Failure{}, s.Failures...)}, {"warnings", append(model.Warnings{}, s.Warnings...)}, {"evalscope", objectOf(s.evalscope())}, {"traffic", t},
	}...)
	for _, name := range slices.Sorted(maps.Keys(h.Metadata)) {
		o = append(o, member{name, h.Metadata[name]})
	}
	return o.MarshalJSON()
}

func unlessZero[T comparable](value T, otherwise any) any {
	if value == *new(T) {
		return otherwise
	}
	return value
}
