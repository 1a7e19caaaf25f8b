package parse

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/common/expfmt"
	prometheus "github.com/prometheus/common/model"

	"stepcheck/model"
)

// A Quantity is something that a server's /metrics tells, under one name or another.
type Quantity int

// The quantities. The counters come first.
const (
	PromptTokens Quantity = iota // with the cached ones
	OutputTokens
	CachedTokens
	PrefixQueries
	PrefixHits
	DraftTokens
	AcceptedTokens
	Preemptions
	draftsMade
	requestsEnded
	stepsRun

	Running
	Waiting
	KVUsage
	Acceptance
	serverStart

	quantities
	counters = Running
)

// quantityNames has vLLM's and SGLang's names of each. The first that a page has is read.
var quantityNames = [quantities][]string{
	PromptTokens:   {"vllm:prompt_tokens_total", "sglang:prompt_tokens_total"},
	OutputTokens:   {"vllm:generation_tokens_total", "sglang:generation_tokens_total"},
	CachedTokens:   {"vllm:prompt_tokens_cached_total", "vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total"},
	PrefixQueries:  {"vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total", "sglang:prompt_tokens_total"},
	PrefixHits:     {"vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total"},
	DraftTokens:    {"vllm:spec_decode_num_draft_tokens_total"},
	AcceptedTokens: {"vllm:spec_decode_num_accepted_tokens_total"},
	Preemptions:    {"vllm:num_preemptions_total", "sglang:num_retracted_requests_total"},
	draftsMade:     {"vllm:spec_decode_num_drafts_total"},
	requestsEnded:  {"vllm:request_success_total", "sglang:num_requests_total"},
	stepsRun:       {"vllm:iteration_tokens_total_count"},
	Running:        {"vllm:num_requests_running", "sglang:num_running_reqs"},
	Waiting:        {"vllm:num_requests_waiting", "sglang:num_queue_reqs"},
	KVUsage:        {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"},
	Acceptance:     {"sglang:spec_accept_rate"},
	serverStart:    {"vllm:generation_tokens_created"},
}

// histogramNames has those of histogramsOf. What older releases call the time per output token is the ITL.
var histogramNames = [...][]string{
	{"vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds", "sglang:inter_token_latency_seconds", "sglang:time_per_output_token_seconds"},
	{"vllm:time_to_first_token_seconds", "sglang:time_to_first_token_seconds"},
	{"vllm:request_time_per_output_token_seconds"},
	{"vllm:e2e_request_latency_seconds", "sglang:e2e_request_latency_seconds"},
	{"vllm:request_queue_time_seconds", "sglang:queue_time_seconds"},
	{"vllm:request_prompt_tokens", "sglang:prompt_tokens_histogram"},
	{"vllm:request_generation_tokens", "sglang:generation_tokens_histogram"},
}

const cacheInfo = "vllm:cache_config_info"

// MetricNames returns a pattern of the series that a [Page] reads, and one of a series that every page has.
func MetricNames() (all, always string) {
	names := append(slices.Concat(quantityNames[:]...), cacheInfo)
	for _, h := range histogramNames {
		names = append(names, "("+strings.Join(h, "|")+")_(bucket|sum|count)")
	}
	pattern := func(names []string) string { return strings.ReplaceAll(strings.Join(names, "|"), ":", "[:_]") }
	return pattern(names), pattern(quantityNames[Running])
}

// A Page is what one server's /metrics showed at one moment.
type Page struct {
	At        model.Optional[float64] // Unix time
	Spec      model.Spec
	Simulated bool

	engines map[string]seriesSums // by label
	ranks   int                   // the highest of SGLang's data-parallel ones, which share their counters
}

// seriesSums has the sum of the series of each name, and of each bound of a histogram.
type seriesSums map[seriesKey]struct{ sum, series float64 }

type seriesKey struct {
	name  string
	bound float64
}

// A Series is one of Prometheus's, made ready for the many pages that have it.
type Series struct {
	key    seriesKey
	labels prometheus.Metric
	engine string
	rank   int
	unused bool
}

// NewSeries takes a name with an underscore for its colon too, as some collectors write it.
func NewSeries(labels prometheus.Metric) Series {
	name := string(labels[prometheus.MetricNameLabel])
	server, rest, _ := strings.Cut(strings.Replace(name, ":", "_", 1), "_")
	s := Series{key: seriesKey{name: server + ":" + rest}, labels: labels, engine: string(labels["engine"]), rank: min(wholeNumber(string(labels["dp_rank"])), maxEngines-1)}
	s.key.bound, _ = strconv.ParseFloat(string(labels["le"]), 64)
	isGauge := slices.Contains(slices.Concat(quantityNames[counters:]...), s.key.name)
	s.unused = server != "vllm" && server != "sglang" || isGauge && repeatsAnother(labels) || math.IsNaN(s.key.bound)
	return s
}

// repeatsAnother reports whether a series of an SGLang gauge counts requests that another counts too:
// that of one priority, of a later pipeline stage, or of a further TP rank of one engine.
func repeatsAnother(labels prometheus.Metric) bool {
	later := func(rank prometheus.LabelName) bool { return labels[rank] != "" && labels[rank] != "0" }
	return labels["priority"] != "" || later("pp_rank") || later("tp_rank") && !later("dp_rank")
}

// Add adds the value of a series.
func (p *Page) Add(s *Series, value float64) {
	const most = 1e18 // so that sums stay finite
	if s.unused || !(math.Abs(value) < most) {
		return
	}
	if p.engines == nil {
		p.engines = map[string]seriesSums{}
	}
	if p.Spec.Model == "" {
		p.Spec.Server, _, _ = strings.Cut(s.key.name, ":")
		p.Spec.Model, p.Simulated = string(s.labels["model_name"]), s.labels["simulated"] == "true"
	}
	if s.key.name == cacheInfo {
		p.readCache(s.labels)
		return
	}
	if p.engines[s.engine] == nil {
		p.engines[s.engine] = seriesSums{}
	}
	r := p.engines[s.engine][s.key]
	r.sum, r.series = r.sum+value, r.series+1
	p.engines[s.engine][s.key], p.ranks = r, max(p.ranks, s.rank)
}

func (p *Page) readCache(labels prometheus.Metric) {
	for _, name := range []string{"block-size", "enable-prefix-caching", "gpu-memory-utilization"} {
		_ = p.Spec.Set(name, string(labels[prometheus.LabelName(model.Placeholder(name))])) // "None" states nothing
	}
	p.Spec.NumGPUBlocks, _ = strconv.Atoi(string(labels["num_gpu_blocks"]))
	if labels["cache_dtype"] != "auto" {
		p.Spec.KVBits = string(labels["cache_dtype"])
	}
}

// ErrNoMetrics is the error for a page of another program.
var ErrNoMetrics = errors.New("the page has none of vLLM's or SGLang's metrics")

// ReadPage reads Prometheus's text format.
func ReadPage(text []byte) (*Page, error) {
	parser := expfmt.NewTextParser(prometheus.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	p := &Page{}
	for _, sample := range samples {
		series := NewSeries(sample.Metric)
		p.Add(&series, float64(sample.Value))
		if sample.Timestamp > 0 {
			p.At = model.Some(float64(sample.Timestamp) / 1e3)
		}
	}
	if p.engines == nil {
		return nil, cmp.Or(err, ErrNoMetrics)
	}
	return p, err
}

// Counts has the quantities that a page tells.
type Counts [quantities]model.Optional[float64]

// Counts returns those of the whole server.
func (p *Page) Counts() Counts { return countsOf(slices.Collect(maps.Values(p.engines))...) }

// countsOf adds up the series of a count, and averages those of a share.
func countsOf(engines ...seriesSums) (c Counts) {
	for q := range quantities {
		for _, name := range quantityNames[q] {
			var sum, series float64
			for _, e := range engines {
				sum, series = sum+e[seriesKey{name: name}].sum, series+e[seriesKey{name: name}].series
			}
			if series == 0 {
				continue
			}
			if q >= KVUsage {
				sum /= series
			}
			c[q] = model.Some(sum)
			break
		}
	}
	return c
}

// Since returns c with each counter less its value in first. It is false if the server has started again.
func (c Counts) Since(first Counts) (_ Counts, ok bool) {
	for q := range counters {
		c[q].Value -= first[q].Value
		if c[q].Value < 0 {
			return c, false
		}
	}
	return c, !first[serverStart].Known || c[serverStart] == first[serverStart]
}

// histogramSince returns the values that the first of the named histograms has gained.
func (r seriesSums) histogramSince(before seriesSums, names []string) (h model.Histogram) {
	gain := func(key seriesKey) float64 { return r[key].sum - before[key].sum }
	i := slices.IndexFunc(names, func(name string) bool { return r[seriesKey{name: name + "_count"}].series > 0 })
	if i < 0 || gain(seriesKey{name: names[i] + "_count"}) <= 0 {
		return h
	}
	h.Count, h.Sum = gain(seriesKey{name: names[i] + "_count"}), gain(seriesKey{name: names[i] + "_sum"})
	bucket := names[i] + "_bucket"
	var bounds []float64
	for key := range r {
		if key.name == bucket && !math.IsInf(key.bound, 0) {
			bounds = append(bounds, key.bound)
		}
	}
	slices.Sort(bounds)
	from, below := 0.0, 0.0
	for _, bound := range bounds {
		within := gain(seriesKey{bucket, bound}) - below
		if within > 0 {
			h.Buckets, below = append(h.Buckets, model.Bucket{From: from, UpTo: bound, Count: within}), below+within
		}
		from = bound
	}
	return h
}
