package serve

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// A meter shows a server's counts under vLLM's names.
type meter struct {
	registry                                            *prometheus.Registry
	ttft, itl, tpot, e2el, prompts, outputs, stepTokens prometheus.Histogram
}

func newMeter(s *Server) *meter {
	m := &meter{registry: prometheus.NewRegistry()}
	labels := prometheus.Labels{"model_name": strings.ToValidUTF8(s.name, "?"), "simulated": "true"}
	add := promauto.With(prometheus.WrapRegistererWith(labels, prometheus.WrapRegistererWithPrefix("vllm:", m.registry)))
	for name, read := range map[string]func() float64{
		"num_requests_running":                  func() float64 { running, _ := s.engine.Load(); return float64(running) },
		"num_requests_waiting":                  func() float64 { _, waiting := s.engine.Load(); return float64(waiting) },
		"kv_cache_usage_perc":                   s.engine.KVUsage,
		"request_success_total":                 func() float64 { return float64(s.totals.Finished) },
		"prompt_tokens_total":                   func() float64 { return float64(s.totals.PromptTokens) },
		"generation_tokens_total":               func() float64 { return float64(s.totals.OutputTokens) },
		"num_preemptions_total":                 func() float64 { return float64(s.engine.Counts().Preemptions) },
		"prefix_cache_queries_total":            func() float64 { return float64(s.engine.Counts().PromptTokens) },
		"prefix_cache_hits_total":               func() float64 { return float64(s.engine.Counts().CachedTokens) },
		"spec_decode_num_draft_tokens_total":    func() float64 { return float64(s.engine.Counts().DraftTokens) },
		"spec_decode_num_accepted_tokens_total": func() float64 { return float64(s.engine.Counts().AcceptedTokens) },
	} {
		locked := func() float64 {
			s.mu.Lock()
			defer s.mu.Unlock()
			return read()
		}
		if strings.HasSuffix(name, "_total") {
			add.NewCounterFunc(prometheus.CounterOpts{Name: name}, locked)
		} else {
			add.NewGaugeFunc(prometheus.GaugeOpts{Name: name}, locked)
		}
	}
	histogram := func(name string, least float64) prometheus.Histogram {
		return add.NewHistogram(prometheus.HistogramOpts{Name: name, Buckets: prometheus.ExponentialBuckets(least, 2, 18)})
	}
	m.ttft, m.itl = histogram("time_to_first_token_seconds", 1e-3), histogram("inter_token_latency_seconds", 1e-3)
	m.tpot, m.e2el = histogram("request_time_per_output_token_seconds", 1e-3), histogram("e2e_request_latency_seconds", 1e-3)
	m.prompts, m.outputs = histogram("request_prompt_tokens", 1), histogram("request_generation_tokens", 1)
	m.stepTokens = histogram("iteration_tokens_total", 1)
	return m
}

// observe notes that a job has got tokens.
func (m *meter) observe(j *job, now time.Time) {
	if j.first.IsZero() {
		j.first = now
		m.ttft.Observe(now.Sub(j.arrived).Seconds())
	} else {
		m.itl.Observe(now.Sub(j.latest).Seconds())
	}
	j.latest = now
	r := &j.request
	if !r.Finished() {
		return
	}
	m.e2el.Observe(now.Sub(j.arrived).Seconds())
	m.prompts.Observe(float64(r.Prompt))
	m.outputs.Observe(float64(r.Generated()))
	if r.Generated() > 1 {
		m.tpot.Observe(now.Sub(j.first).Seconds() / float64(r.Generated()-1))
	}
}
