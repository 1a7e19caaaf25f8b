package drive

import (
	"bytes"
	"errors"
	"math"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	prometheus "github.com/prometheus/common/model"

	"stepcheck/model"
)

// A quantity is something that servers tell, under one name or another.
type quantity int

// The counters come first.
const (
	promptTokens quantity = iota
	outputTokens
	cachedTokens
	prefixQueries
	prefixHits
	draftTokens
	acceptedTokens
	preemptions

	running
	waiting
	kvUsage
	acceptance

	quantities
	counters = running
)

// names has vLLM's and SGLang's names of each quantity. The first that a page has is read.
var names = [quantities][]string{
	promptTokens:   {"vllm:prompt_tokens_total", "sglang:prompt_tokens_total"},
	outputTokens:   {"vllm:generation_tokens_total", "sglang:generation_tokens_total"},
	cachedTokens:   {"vllm:prompt_tokens_cached_total", "vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total"},
	prefixQueries:  {"vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total", "sglang:prompt_tokens_total"},
	prefixHits:     {"vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total"},
	draftTokens:    {"vllm:spec_decode_num_draft_tokens_total"},
	acceptedTokens: {"vllm:spec_decode_num_accepted_tokens_total"},
	preemptions:    {"vllm:num_preemptions_total", "sglang:num_retracted_requests_total"},
	running:        {"vllm:num_requests_running", "sglang:num_running_reqs"},
	waiting:        {"vllm:num_requests_waiting", "sglang:num_queue_reqs"},
	kvUsage:        {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"},
	acceptance:     {"sglang:spec_accept_rate"},
}

// A reading has the quantities of one server, over all its engines.
type reading [quantities]model.Optional[float64]

var errNoMetrics = errors.New("the page has none of vLLM's or SGLang's metrics")

// parse reads a page in Prometheus's text format.
func parse(page []byte) (r reading, err error) {
	parser := expfmt.NewTextParser(prometheus.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(page))
	if err != nil {
		return r, err
	}
	for q := range quantities {
		for _, name := range names[q] {
			if !r[q].Known {
				r[q] = combine(q, families[name].GetMetric())
			}
		}
	}
	for name := range families { // SGLang shows no series before its first request
		if strings.HasPrefix(name, "vllm:") || strings.HasPrefix(name, "sglang:") {
			return r, nil
		}
	}
	return r, errNoMetrics
}

// combine adds up the series of a count, and averages those of a share.
func combine(q quantity, series []*dto.Metric) model.Optional[float64] {
	sum, n := 0.0, 0
	for _, m := range series {
		v := m.GetCounter().GetValue() + m.GetGauge().GetValue() + m.GetUntyped().GetValue()
		if !math.IsNaN(v) && !math.IsInf(v, 0) && (q < counters || !repeats(m)) {
			sum += v
			n++
		}
	}
	if n > 0 && (q == kvUsage || q == acceptance) {
		sum /= float64(n)
	}
	return model.Optional[float64]{Value: sum, Known: n > 0}
}

// repeats reports whether a series of an SGLang gauge counts requests that another counts too:
// that of one priority, of a later pipeline stage, or of a further TP rank of one engine.
func repeats(m *dto.Metric) bool {
	labels := map[string]string{}
	for _, label := range m.GetLabel() {
		labels[label.GetName()] = label.GetValue()
	}
	later := func(rank string) bool { return labels[rank] != "" && labels[rank] != "0" }
	return labels["priority"] != "" || later("pp_rank") || later("tp_rank") && !later("dp_rank")
}

// since returns r with each counter less its value in first. It is false if one has fallen,
// as when the server has started again.
func (r reading) since(first reading) (_ reading, ok bool) {
	for q := range counters {
		r[q].Value -= first[q].Value
		if r[q].Value < 0 {
			return r, false
		}
	}
	return r, true
}

func ratio(part, whole model.Optional[float64]) model.Optional[float64] {
	if !part.Known || whole.Value <= 0 {
		return model.Optional[float64]{}
	}
	return model.Some(part.Value / whole.Value)
}
