package parse

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/common/expfmt"
	prometheus "github.com/prometheus/common/model"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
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
	since   float64               // seconds from its server's page before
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
		for i := 0; i < len(quantityNames[q]) && !c[q].Known; i++ {
			key, sum, series := seriesKey{name: quantityNames[q][i]}, 0.0, 0.0
			for _, e := range engines {
				sum, series = sum+e[key].sum, series+e[key].series
			}
			c[q] = model.Optional[float64]{Value: sum, Known: series > 0}
			if q >= KVUsage {
				c[q].Value /= max(series, 1)
			}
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
	name := names[i] + "_bucket"
	buckets := lo.Filter(lo.Keys(r), func(key seriesKey, _ int) bool { return key.name == name && !math.IsInf(key.bound, 0) })
	slices.SortFunc(buckets, func(a, b seriesKey) int { return cmp.Compare(a.bound, b.bound) })
	from, below := 0.0, 0.0
	for _, key := range buckets {
		within := gain(key) - below
		if within > 0 {
			h.Buckets, below = append(h.Buckets, model.Bucket{From: from, UpTo: key.bound, Count: within}), below+within
		}
		from = key.bound
	}
	return h
}

// Pages turns the /metrics pages of some servers into windows: one for each engine, between two of its server's pages.
type Pages struct {
	Every float64        // the seconds that are expected between two pages, or 0
	Lost  map[string]int // the stretches that gave no window, by cause

	last    map[string]*Page  // by server
	engines map[engineKey]int // the number of each server's each engine
}

// Run returns what a log of such windows says of itself.
func (p *Page) Run() model.Run {
	spec := p.Spec
	if len(p.engines) > 1 {
		spec.DP, spec.NumGPUBlocks = len(p.engines), 0 // the front end adds up the engines' blocks
	}
	return model.Run{Format: pagesName, Clock: pagesClock, Detail: model.DetailWindows, Simulated: p.Simulated, Spec: spec}
}

// Add returns the windows that end with a server's page. After a restart, or a gap of several
// pages, there is none, and lost has the engines.
func (ps *Pages) Add(server string, page *Page) (windows []model.Step, lost []int) {
	const longestGap = 4.5 // pages
	if ps.last == nil {
		ps.last, ps.engines, ps.Lost = map[string]*Page{}, map[engineKey]int{}, map[string]int{}
	}
	before := cmp.Or(ps.last[server], page)
	page.since = page.At.Value - before.At.Value
	if page == before || !page.At.Known || page.since > 0 { // else it is the same page again
		ps.last[server] = page
	}
	if page == before || page != ps.last[server] {
		return nil, nil
	}
	_, continuous := page.Counts().Since(before.Counts())
	for _, label := range slices.Sorted(maps.Keys(page.engines)) {
		all := page.engines[label].windowSince(before.engines[label])
		for rank := range page.ranks + 1 {
			key := engineKey{server + "\n" + label, rank}
			ps.engines[key] = lo.ValueOr(ps.engines, key, len(ps.engines))
			step := oneOf(all, page.ranks+1)
			step.Engine, step.Segment, step.Start, step.Seconds = ps.engines[key], server, before.At, page.since
			windows, lost = append(windows, step), append(lost, step.Engine)
		}
	}
	switch {
	case !continuous:
		ps.Lost["restart"]++
	case ps.Every > 0 && before.since > 0 && page.since > longestGap*max(ps.Every, before.since): // Prometheus may scrape less often than it is asked about
		ps.Lost["gap"]++
	default:
		return windows, nil
	}
	return nil, lost
}

func (r seriesSums) windowSince(before seriesSums) model.Step {
	c, _ := countsOf(r).Since(countsOf(before))
	w := &model.Window{
		Running: c[Running].Value, PromptTokens: max(c[PromptTokens].Value-c[CachedTokens].Value, 0), OutputTokens: c[OutputTokens].Value,
		CachedTokens: c[CachedTokens], Requests: c[requestsEnded], Steps: c[stepsRun], Preemptions: c[Preemptions].Value,
		Drafts: c[draftsMade].Value, DraftTokens: c[DraftTokens].Value, AcceptedTokens: c[AcceptedTokens].Value,
	}
	for i, h := range histogramsOf(w) {
		*h = r.histogramSince(before, histogramNames[i])
	}
	return model.Step{Window: w, KVUsage: c[KVUsage], Queue: model.Optional[int]{Value: int(c[Waiting].Value), Known: c[Waiting].Known}}
}

const pagesName, pagesClock = "metrics", "server"

var metricLine = regexp.MustCompile(`^((?:vllm|sglang)[:_]\w+(?:\{.*\})?) +\S+(?: \d+)? *$`)

func isMetric(line []byte) bool {
	return (bytes.HasPrefix(line, []byte("vllm")) || bytes.HasPrefix(line, []byte("sglang"))) && metricLine.Match(line)
}

// savedPages gathers pages to the end, since their order is that of their counters and not of their files' names.
type savedPages struct {
	*log
	pages  []*Page
	text   []byte
	series map[string]bool // of the page in text
}

// add reports false for a line that starts the next page.
func (s *savedPages) add(line []byte) bool {
	match := metricLine.FindSubmatch(line)
	if match == nil || s.series[string(match[1])] {
		return match == nil
	}
	s.series[string(match[1])] = true
	s.text = append(append(s.text, match[0]...), '\n')
	return true
}

// openPages learns the deployment from the first page.
func openPages(l *log) decoder {
	s := &savedPages{log: l, series: map[string]bool{}}
	for r := range s.scanner.Ahead() {
		if !s.add(r.Text) {
			break
		}
	}
	page, err := ReadPage(s.text)
	if err == nil {
		s.run.Spec, s.run.Simulated = page.Run().Spec, page.Simulated
		s.resolve()
	}
	s.text, s.series = nil, map[string]bool{}
	return decoder{record: s.record, finish: s.finish}
}

func (s *savedPages) record(r *stream.Record) {
	const mostPages, mostSeries = 10_000, 1 << 20
	if !s.add(r.Text) {
		s.endPage(r.Line)
		s.add(r.Text)
	}
	s.within(r.Line, len(s.pages), mostPages, "saved pages")
	s.within(r.Line, len(s.series), mostSeries, "series in a page")
}

func (s *savedPages) endPage(line int) {
	page, err := ReadPage(s.text)
	s.fail(line, err)
	s.pages, s.text, s.series = append(s.pages, cmp.Or(page, &Page{})), s.text[:0], map[string]bool{}
}

func (s *savedPages) finish() {
	s.endPage(0)
	slices.SortStableFunc(s.pages, func(a, b *Page) int {
		x, y := a.Counts(), b.Counts()
		return cmp.Or(cmp.Compare(a.At.Value, b.At.Value), cmp.Compare(x[serverStart].Value, y[serverStart].Value), cmp.Compare(x[OutputTokens].Value, y[OutputTokens].Value))
	})
	if len(s.pages) == 1 {
		s.warn(0, "one page", "one page tells of all since the server's start; with --join, two tell of the time between them")
		s.pages[0].At = model.Optional[float64]{}
		s.pages = slices.Insert(s.pages, 0, &Page{})
	}
	var pages Pages
	for _, page := range s.pages {
		windows, lost := pages.Add("", page)
		if len(lost) > 0 {
			s.skipMany(1, 0, "restart", "the server started again between two pages, so that time is left out")
		}
		for _, step := range windows {
			if step.Start.Known && page.At.Known {
				s.emitWindow(&queued{Step: step})
			} else {
				s.emitUntimed(step)
			}
		}
	}
}

// emitUntimed makes a window as long as its steps took.
func (s *savedPages) emitUntimed(step model.Step) {
	w := step.Window
	step.Start, step.Seconds = model.Optional[float64]{}, w.Steps.Value*w.ITL.Mean()
	switch {
	case w.PromptTokens+w.OutputTokens == 0:
		s.run.Idle++
	case !w.Steps.Known:
		s.fail(0, errors.New("these pages have no times, and count no steps; 'stepload subscribe URL' reads them with their times"))
	case !(step.Seconds > 0):
		s.skipMany(1, 0, noTime, "nothing was decoded between two pages, so nothing tells how long that took")
	default:
		s.warnOnce(0, "untimed pages", "the pages have no times, so rates are those while the server had work")
		s.emitWindow(&queued{Step: step})
	}
}
