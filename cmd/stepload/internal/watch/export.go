package watch

import (
	"cmp"
	"fmt"
	"iter"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// ExportOptions are the flags of export, and its keys in a plan.
type ExportOptions struct {
	Prometheus  string        `yaml:"prometheus,omitempty" group:"Export" placeholder:"[HOST:]PORT" help:"Serve live metrics at /metrics, on 127.0.0.1 unless a host is given."`
	AppInsights bool          `yaml:"app-insights,omitempty" group:"Export" help:"Send live metrics to the Azure resource that APPLICATIONINSIGHTS_CONNECTION_STRING names."`
	Every       time.Duration `name:"app-insights-interval" yaml:"app-insights-interval,omitempty" group:"Export" placeholder:"D" help:"Time between sendings (default: 15s)."`
	HostLabel   string        `yaml:"host-label,omitempty" group:"Export" placeholder:"NAME" help:"This machine's name in the metrics (default: its host name)."`
}

// Check reports what is wrong with the options.
func (o ExportOptions) Check() error {
	if o.Every < 0 {
		return fmt.Errorf("app-insights-interval must be above zero, not %s", o.Every)
	}
	if o.Prometheus != "" {
		_, err := cli.MetricsAddress(o.Prometheus)
		return err
	}
	return nil
}

// An exporter is safe for concurrent use, and only its Close may wait.
type exporter interface {
	// Point names the part of a sweep that the measurements from now on belong to.
	Point(name string)
	Sample(parse.Sample)
	Request(*record.Record)
	Close()
}

// startExporters returns the exporters that the options ask for. Samples come every period.
func startExporters(o ExportOptions, period time.Duration, warn func(string)) ([]exporter, error) {
	name, _ := os.Hostname()
	host := cmp.Or(o.HostLabel, name, "unknown")
	var exporters []exporter
	if o.AppInsights {
		to, err := parseConnection(os.Getenv(connectionVariable))
		if err != nil {
			return nil, err
		}
		exporters = append(exporters, startInsights(to, host, cmp.Or(o.Every, 15*time.Second), warn))
	}
	if o.Prometheus != "" {
		endpoint, err := startPrometheus(o.Prometheus, host, period)
		if err != nil {
			for _, e := range exporters {
				e.Close()
			}
			return nil, err
		}
		exporters = append(exporters, endpoint)
	}
	return exporters, nil
}

// A series is one quantity, under its name for each collector. The first part of the
// names in Application Insights is that of reporter.py, where it has the series.
type series struct{ prometheus, insights, help string }

var (
	power       = series{"gpu_power_watts", "power", "Power draw."}
	temperature = series{"gpu_temperature_celsius", "temp", "Temperature of the GPU."}
	memoryTemp  = series{"gpu_memory_temperature_celsius", "memp", "Temperature of the GPU's memory."}
	clock       = series{"gpu_sm_clock_mhz", "sm_clock", "Clock of the multiprocessors."}
	memoryClock = series{"gpu_memory_clock_mhz", "memory_clock", "Clock of the memory."}
	utilization = series{"gpu_utilization_percent", "gpu_util", "Share of the time that a kernel ran."}
	memoryUtil  = series{"gpu_memory_utilization_percent", "memory_util", "Share of the time that memory was in use."}
	throttled   = series{"gpu_throttled", "throttled", "1 while heat or power holds the GPU back."}

	firstToken = series{"time_to_first_token_seconds", "latency", "Time from sending a request to its first token."}
	tokenTime  = series{"time_per_output_token_seconds", "latency1", "A request's mean time between tokens."}
	wholeTime  = series{"request_duration_seconds", "e2e_latency", "Time from sending a request to its end."}

	requests     = series{"requests_total", "requests", "Requests that have ended, by outcome."}
	promptTokens = series{"prompt_tokens_total", "prompt_tokens", "Prompt tokens of successful requests."}
	outputTokens = series{"output_tokens_total", "output_tokens", "Output tokens of successful requests."}
)

// known yields the values that are not missing.
func known[T any](values map[series]model.Optional[T]) iter.Seq2[series, T] {
	return func(yield func(series, T) bool) {
		for s, v := range values {
			if v.Known && !yield(s, v.Value) {
				return
			}
		}
	}
}

func readings(s parse.Sample) iter.Seq2[series, float64] {
	return known(map[series]model.Optional[float64]{
		power: s.Power, temperature: s.Temperature, memoryTemp: s.MemoryTemp, clock: s.Clock,
		memoryClock: s.MemoryClock, utilization: s.Utilization, memoryUtil: s.MemoryUtil,
		throttled: {Value: float64(min(s.Throttle.Value.Forced(), 1)), Known: s.Throttle.Known},
	})
}

func latencies(r *record.Record) iter.Seq2[series, time.Duration] {
	return known(map[series]model.Optional[time.Duration]{
		firstToken: r.TTFT(), tokenTime: r.TPOT(), wholeTime: model.Some(r.End - r.Sent),
	})
}

func tokens(r *record.Record) iter.Seq2[series, int] {
	return known(map[series]model.Optional[int]{promptTokens: r.PromptTokens, outputTokens: r.OutputTokens})
}

// outcome is "success", or the cause of a failure.
func outcome(r *record.Record) string {
	if r.Cause == "" {
		return "success"
	}
	return string(r.Cause)
}

const prefix = "stepload_"

// An endpoint serves the metrics to Prometheus.
type endpoint struct {
	server    *http.Server
	requests  *prometheus.CounterVec
	tokens    map[series]prometheus.Counter
	latencies map[series]prometheus.Histogram
	shelfLife time.Duration // of a sample; a dead sampler's last readings must not stay on show

	mu      sync.Mutex
	point   string
	samples map[int]parse.Sample
}

func startPrometheus(address, host string, period time.Duration) (_ *endpoint, err error) {
	e, registry := newEndpoint(host, period)
	e.server, err = cli.ServeMetrics(address, registry)
	return e, err
}

func newEndpoint(host string, period time.Duration) (*endpoint, *prometheus.Registry) {
	registry := prometheus.NewRegistry()
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"host": strings.ToValidUTF8(host, "?")}, registry)
	e := &endpoint{
		requests:  prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + requests.prometheus, Help: requests.help}, []string{"outcome"}),
		tokens:    map[series]prometheus.Counter{},
		latencies: map[series]prometheus.Histogram{},
		shelfLife: 3*period + 2*time.Second,
		samples:   map[int]parse.Sample{},
	}
	labelled.MustRegister(e, e.requests)
	for _, s := range []series{promptTokens, outputTokens} {
		e.tokens[s] = prometheus.NewCounter(prometheus.CounterOpts{Name: prefix + s.prometheus, Help: s.help})
		labelled.MustRegister(e.tokens[s])
	}
	buckets := []float64{.001, .002, .005, .01, .015, .02, .03, .05, .075, .1, .15, .2, .3, .5, .75, 1, 2, 5, 10, 20, 50, 100, 200, 500}
	for _, s := range []series{firstToken, tokenTime, wholeTime} {
		e.latencies[s] = prometheus.NewHistogram(prometheus.HistogramOpts{Name: prefix + s.prometheus, Help: s.help, Buckets: buckets})
		labelled.MustRegister(e.latencies[s])
	}
	return e, registry
}

func (e *endpoint) Point(name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.point = name
}

func (e *endpoint) Sample(s parse.Sample) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.samples[s.GPU] = s
}

func (e *endpoint) Request(r *record.Record) {
	e.requests.WithLabelValues(outcome(r)).Inc()
	if r.Cause != "" {
		return
	}
	for s, d := range latencies(r) {
		e.latencies[s].Observe(d.Seconds())
	}
	for s, n := range tokens(r) {
		e.tokens[s].Add(float64(max(n, 0)))
	}
}

func (e *endpoint) Close() { _ = e.server.Close() }

// Describe sends nothing: which series there are depends on what the GPUs tell.
func (e *endpoint) Describe(chan<- *prometheus.Desc) {}

// Collect gives the gauges, and the energy counters.
func (e *endpoint) Collect(out chan<- prometheus.Metric) {
	for _, m := range e.current() {
		out <- m
	}
}

func (e *endpoint) current() (metrics []prometheus.Metric) {
	add := func(s series, kind prometheus.ValueType, v float64, label, value string) {
		desc := prometheus.NewDesc(prefix+s.prometheus, s.help, []string{label}, nil)
		metrics = append(metrics, prometheus.MustNewConstMetric(desc, kind, v, strings.ToValidUTF8(value, "?")))
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.point != "" {
		add(series{prometheus: "point_info", help: "The point of the sweep that is running."}, prometheus.GaugeValue, 1, "point", e.point)
	}
	for index, sample := range e.samples {
		if time.Since(time.UnixMilli(int64(sample.Time*1000))) > e.shelfLife {
			continue
		}
		for s, v := range readings(sample) {
			add(s, prometheus.GaugeValue, v, "gpu", strconv.Itoa(index))
		}
		if sample.Energy.Known {
			energy := series{prometheus: "gpu_energy_joules_total", help: "Energy used since the driver was loaded."}
			add(energy, prometheus.CounterValue, sample.Energy.Value, "gpu", strconv.Itoa(index))
		}
	}
	return metrics
}
