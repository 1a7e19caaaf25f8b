package metrics

import (
	"encoding/json"
	"maps"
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
		f.addCount("conversations", "Conversations", s.ByTurn[0].Count())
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
	f.add("max_concurrent_requests", "Most requests in flight", orNaN(s.PeakConcurrency))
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
	completed, concurrency := float64(s.Completed), float64(s.Header.Traffic.Concurrency)
	if concurrency == 0 {
		concurrency = orNaN(s.PeakConcurrency)
	}
	add("Time taken for tests (s)", s.Duration.Seconds())
	add("Number of concurrency", concurrency)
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

// Figures returns the group's figures, under the keys that they have for a whole run.
func (g Group) Figures() []record.Figure {
	var f figures
	completed := float64(g.Completed)
	f.addCount("completed", "completed", g.Completed)
	f.addCount("failed", "failed", g.Failed)
	f.add("mean_input_tokens", "input", orNaN(g.InputTokens)/completed)
	f.add("mean_cached_tokens", "cached", orNaN(g.CachedTokens)/completed)
	f.add("output_throughput", "out tok/s", orNaN(g.OutputRate()))
	f.add("mean_ttft_ms", "TTFT mean", g.TTFT.Mean())
	f.add("median_ttft_ms", "p50", g.TTFT.Percentile(50))
	f.add("p99_ttft_ms", "p99", g.TTFT.Percentile(99))
	f.add("median_tpot_ms", "TPOT p50", g.TPOT.Percentile(50))
	f.add("median_e2el_ms", "E2EL p50", g.E2EL.Percentile(50))
	f.add("attainment_pct", "in SLO %", orNaN(g.Attainment()))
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

func (o *object) add(name string, value any) {
	if !slices.ContainsFunc(*o, func(m member) bool { return m.name == name }) {
		*o = append(*o, member{name, value})
	}
}

func (o *object) addFigures(figures []record.Figure) {
	for _, f := range figures {
		o.add(f.Key, f.Value)
	}
}

func (o *object) addGroups(name, key string, groups []Group) {
	var list []object
	for _, g := range groups {
		members := object{{key, g.Number}}
		members.addFigures(g.Figures())
		list = append(list, members)
	}
	if len(list) > 0 {
		o.add(name, list)
	}
}

func (o object) MarshalJSON() ([]byte, error) {
	data := []byte{'{'}
	for i, m := range o {
		pair, err := json.Marshal(map[string]any{m.name: m.value})
		if err != nil {
			return nil, err
		}
		if i > 0 {
			data = append(data, ',')
		}
		data = append(data, pair[1:len(pair)-1]...)
	}
	return append(data, '}'), nil
}

// MarshalJSON writes the flat object of "vllm bench serve --save-result", with further keys.
// A figure that is not known is left out, or null where vllm bench has null.
func (s *Summary) MarshalJSON() ([]byte, error) {
	o := s.setupJSON()
	o.addFigures(s.Totals())
	o.add("request_goodput", nil)
	for _, l := range s.Latencies() {
		o.addFigures(s.Statistics(l))
	}
	o.addFigures(s.Means())
	o.addFigures(s.Counts())
	o.add("interrupted", s.Ending.Interrupted)
	if s.Ending.ClientCPU > 0 {
		o.add("client_cpu_pct", s.Ending.ClientCPU)
	}
	var evalscope object
	evalscope.addFigures(s.Evalscope())
	o.addGroups("by_turn", "turn", s.ByTurn)
	o.addGroups("by_replica", "replica", s.ByReplica)
	o.add("failures", append([]Failure{}, s.Failures...))
	o.add("warnings", append([]model.Warning{}, s.Warnings...))
	o.add("evalscope", evalscope)
	o.add("traffic", s.Header.Traffic)
	for _, name := range slices.Sorted(maps.Keys(s.Header.Metadata)) {
		o.add(name, s.Header.Metadata[name])
	}
	return o.MarshalJSON()
}

func (s *Summary) setupJSON() object {
	h, t := s.Header, s.Header.Traffic
	o := object{
		{"schema", Schema}, {"simulated", h.Simulated}, {"runs", s.Runs},
		{"date", h.Start.Format("20060102-150405")},
		{"endpoint_type", h.Backend}, {"backend", h.Backend},
		{"label", unlessZero(h.Label, nil)}, {"model_id", h.Model}, {"tokenizer_id", unlessZero(h.Tokenizer, nil)},
		{"num_prompts", s.Count()},
		{"request_rate", unlessZero(t.Rate, "inf")},
		{"burstiness", unlessZero(t.Burstiness, 1)},
		{"max_concurrency", unlessZero(t.Concurrency, nil)},
	}
	if t.Arrival == "uniform" {
		o[len(o)-2].value = "inf"
	}
	if h.Evidence != "" {
		o = append(o, object{{"evidence", h.Evidence}, {"because", append([]string{}, h.Because...)}}...)
	}
	if t.RampTo > 0 {
		o = append(o, object{{"ramp_up_strategy", t.Ramp}, {"ramp_up_start_rps", t.Rate}, {"ramp_up_end_rps", t.RampTo}}...)
	}
	if len(h.Replicas) > 0 {
		o = append(o, object{{"urls", h.Replicas}, {"route", h.Route}}...)
	}
	if !h.Objectives.IsZero() {
		o.add("objectives", h.Objectives)
	}
	return o
}

func unlessZero[T comparable](value T, otherwise any) any {
	if value == *new(T) {
		return otherwise
	}
	return value
}
