package export

import (
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stepcheck/cmd/internal/cli"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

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
