// Package watch watches over a load: it keeps the GPUs' telemetry beside the request
// records, turns it into figures, and exports both to Prometheus and Application Insights.
package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Options are the flags of telemetry and export, and their keys in a plan. All is off by default.
type Options struct {
	Source   string        `name:"telemetry" yaml:"telemetry,omitempty" group:"Telemetry" placeholder:"SOURCE" help:"Sample this machine's GPUs with dcgmi, nvidia-smi or auto (the first that works), or any machine's at a dcgm-exporter URL."`
	Interval time.Duration `name:"telemetry-interval" yaml:"telemetry-interval,omitempty" group:"Telemetry" placeholder:"D" help:"Time between samples (default: 1s)."`
	GPUs     []int         `name:"gpus" yaml:"gpus,omitempty,flow" group:"Telemetry" placeholder:"N" help:"The GPUs that the server uses, by index (default: all)."`

	Prometheus  string        `yaml:"prometheus,omitempty" group:"Export" placeholder:"[HOST:]PORT" help:"Serve live metrics at /metrics, on 127.0.0.1 unless a host is given."`
	AppInsights bool          `yaml:"app-insights,omitempty" group:"Export" help:"Send live metrics to the Azure resource that APPLICATIONINSIGHTS_CONNECTION_STRING names."`
	Every       time.Duration `name:"app-insights-interval" yaml:"app-insights-interval,omitempty" group:"Export" placeholder:"D" help:"Time between sendings (default: 15s)."`
	HostLabel   string        `yaml:"host-label,omitempty" group:"Export" placeholder:"NAME" help:"This machine's name in the metrics (default: its host name)."`
}

func (o Options) period() time.Duration { return cmp.Or(o.Interval, time.Second) }

// Check reports what is wrong with the options. It starts nothing.
func (o Options) Check() error {
	_, badAddress := cli.MetricsAddress(o.Prometheus)
	switch {
	case o.Source == "" && o.Interval != 0:
		return errors.New("telemetry-interval needs telemetry, such as auto")
	case o.Source != "" && o.sources() == nil:
		return fmt.Errorf("%w\nFor dcgm-exporter, give its URL, such as http://127.0.0.1:9400/metrics",
			document.Unknown("telemetry source", o.Source, []string{"auto", "dcgmi", "nvidia-smi"}))
	case o.period() < 10*time.Millisecond:
		return fmt.Errorf("telemetry-interval must be at least 10ms, not %s", o.Interval)
	case o.Every < 0:
		return fmt.Errorf("app-insights-interval must be above zero, not %s", o.Every)
	case o.Prometheus != "" && badAddress != nil:
		return badAddress
	}
	return CheckGPUs(o.GPUs)
}

// CheckGPUs reports what is wrong with a list of GPUs.
func CheckGPUs(gpus []int) error {
	if lo.Min(gpus) < 0 || len(lo.Uniq(gpus)) < len(gpus) {
		return fmt.Errorf("gpus must be different indices from 0 up, not %s", ListGPUs(gpus))
	}
	return nil
}

// ListGPUs joins indices with commas, as NVIDIA's tools take them.
func ListGPUs(gpus []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(gpus), "[]"), " ", ",")
}

// A Monitor serves any number of runs, one at a time. It is safe for concurrent use, and a nil one does nothing.
type Monitor struct {
	opts     Options
	sampler  *sampler     // nil without telemetry
	insights *insights    // nil unless asked for
	server   *http.Server // of the registry; likewise

	registry *prometheus.Registry
	requests *prometheus.CounterVec
	observe  map[string]func(float64) // by the names of requestSeries

	mu        sync.Mutex
	point     string
	latest    map[int]parse.Sample // of each GPU
	recording *recording
}

// Start starts what the options ask for. Defer Close.
func Start(ctx context.Context, o Options, warn func(format string, args ...any)) (*Monitor, error) {
	name, _ := os.Hostname()
	host := strings.ToValidUTF8(cmp.Or(o.HostLabel, name, "unknown"), "?")
	m := newMonitor(o, host)
	err := o.Check()
	if err == nil && o.AppInsights {
		m.insights, err = startInsights(os.Getenv(connectionVariable), host, cmp.Or(o.Every, 15*time.Second), warn)
	}
	if err == nil && o.Prometheus != "" {
		m.server, err = cli.ServeMetrics(o.Prometheus, m.registry)
	}
	if err == nil && o.Source != "" {
		m.sampler = &sampler{period: o.period(), silence: 20*time.Second + 3*o.period(), emit: m.sample, warn: warn}
		err = m.sampler.start(ctx, o.sources())
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func newMonitor(o Options, host string) *Monitor {
	m := &Monitor{opts: o, registry: prometheus.NewRegistry(), observe: map[string]func(float64){}, latest: map[int]parse.Sample{}}
	ours := prometheus.WrapRegistererWithPrefix("stepload_", prometheus.WrapRegistererWith(prometheus.Labels{"host": host}, m.registry))
	ours.MustRegister(m)
	add := promauto.With(ours)
	m.requests = add.NewCounterVec(prometheus.CounterOpts{Name: "requests_total", Help: "Requests that have ended, by outcome."}, []string{"outcome"})
	buckets := []float64{.001, .002, .005, .01, .015, .02, .03, .05, .075, .1, .15, .2, .3, .5, .75, 1, 2, 5, 10, 20, 50, 100, 200, 500}
	for _, s := range requestSeries {
		if s.isCounter() {
			m.observe[s.name] = add.NewCounter(prometheus.CounterOpts{Name: s.name, Help: s.help}).Add
		} else {
			m.observe[s.name] = add.NewHistogram(prometheus.HistogramOpts{Name: s.name, Help: s.help, Buckets: buckets}).Observe
		}
	}
	return m
}

// Close stops the sampler, and lets the exporters send what is left.
func (m *Monitor) Close() {
	if m.sampler != nil {
		m.sampler.stop()
	}
	if m.insights != nil {
		m.insights.close()
	}
	if m.server != nil {
		_ = m.server.Close()
	}
}

type number = model.Optional[float64]

// A series is one quantity of a T, under its names for Prometheus and for Application Insights.
// The second is that of reporter.py, where it has the series.
type series[T any] struct {
	name, insights, help string
	of                   func(T) number
}

func (s series[T]) isCounter() bool { return strings.HasSuffix(s.name, "_total") }

var gpuSeries = []series[parse.Sample]{
	{"gpu_power_watts", "power", "Power draw.", func(s parse.Sample) number { return s.Power }},
	{"gpu_energy_joules_total", "", "Energy used since the driver was loaded.", func(s parse.Sample) number { return s.Energy }},
	{"gpu_temperature_celsius", "temp", "Temperature of the GPU.", func(s parse.Sample) number { return s.Temperature }},
	{"gpu_memory_temperature_celsius", "memp", "Temperature of the GPU's memory.", func(s parse.Sample) number { return s.MemoryTemp }},
	{"gpu_sm_clock_mhz", "sm_clock", "Clock of the multiprocessors.", func(s parse.Sample) number { return s.Clock }},
	{"gpu_memory_clock_mhz", "memory_clock", "Clock of the memory.", func(s parse.Sample) number { return s.MemoryClock }},
	{"gpu_utilization_percent", "gpu_util", "Share of the time that a kernel ran.", func(s parse.Sample) number { return s.Utilization }},
	{"gpu_memory_utilization_percent", "memory_util", "Share of the time that memory was in use.", func(s parse.Sample) number { return s.MemoryUtil }},
	{"gpu_throttled", "throttled", "1 while heat or power holds the GPU back.", throttled},
}

func throttled(s parse.Sample) number {
	return number{Value: float64(min(s.Throttle.Value.Forced(), 1)), Known: s.Throttle.Known}
}

// requestSeries are those of a request that succeeded.
var requestSeries = []series[*record.Record]{
	{"time_to_first_token_seconds", "latency", "Time from sending a request to its first token.", func(r *record.Record) number { return per(r.TTFT(), 1e9) }},
	{"time_per_output_token_seconds", "latency1", "A request's mean time between tokens.", func(r *record.Record) number { return per(r.TPOT(), 1e9) }},
	{"request_duration_seconds", "e2e_latency", "Time from sending a request to its end.", func(r *record.Record) number { return model.Some((r.End - r.Sent).Seconds()) }},
	{"prompt_tokens_total", "prompt_tokens", "Prompt tokens of successful requests.", func(r *record.Record) number { return per(r.PromptTokens, 1) }},
	{"output_tokens_total", "output_tokens", "Output tokens of successful requests.", func(r *record.Record) number { return per(r.OutputTokens, 1) }},
}

func per[T int | float64 | time.Duration](v model.Optional[T], unit float64) number {
	return number{Value: float64(v.Value) / unit, Known: v.Known}
}

// Point names the part of a sweep that begins; "" is the time between two.
func (m *Monitor) Point(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.point = name
}

// Observe exports a request that has ended. It never waits for a collector.
func (m *Monitor) Observe(r *record.Record) {
	if m == nil || m.server == nil && m.insights == nil || r.Warmup || r.Cause == record.Interrupted {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	outcome := cmp.Or(string(r.Cause), "success")
	m.requests.WithLabelValues(outcome).Inc()
	m.insights.add("requests", properties{Point: m.point, Outcome: outcome}, model.Some(1.0))
	for _, s := range requestSeries {
		v := s.of(r)
		if r.Cause != "" || !v.Known {
			continue
		}
		m.observe[s.name](v.Value)
		if !s.isCounter() {
			v.Value *= 1000 // to ms
		}
		m.insights.add(s.insights, properties{Point: m.point}, v)
	}
}

func (m *Monitor) sample(sample parse.Sample) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest[sample.GPU] = sample
	m.recording.add(sample)
	for _, s := range gpuSeries {
		m.insights.add(s.insights, properties{Point: m.point, GPU: strconv.Itoa(sample.GPU)}, s.of(sample))
	}
}

// Describe sends Prometheus nothing: which series there are depends on what the GPUs tell.
func (m *Monitor) Describe(chan<- *prometheus.Desc) {}

// Collect gives Prometheus the point, and the GPUs' latest readings unless the sampler has died since.
func (m *Monitor) Collect(out chan<- prometheus.Metric) {
	m.mu.Lock()
	point, latest := m.point, maps.Clone(m.latest)
	m.mu.Unlock()
	if point != "" {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("point_info", "The point of the sweep that is running.", []string{"point"}, nil), prometheus.GaugeValue, 1, point)
	}
	for index, sample := range latest {
		for _, s := range gpuSeries {
			kind := prometheus.GaugeValue
			if s.isCounter() {
				kind = prometheus.CounterValue
			}
			if s.of(sample).Known && unixTime(time.Now())-sample.Time <= 3*m.opts.period().Seconds()+2 {
				out <- prometheus.MustNewConstMetric(prometheus.NewDesc(s.name, s.help, []string{"gpu"}, nil), kind, s.of(sample).Value, strconv.Itoa(index))
			}
		}
	}
}

// A recording is the samples of one run.
type recording struct {
	gpus    []int // all if empty
	samples []parse.Sample
	writer  *parse.TelemetryWriter
	err     error
}

func (r *recording) add(s parse.Sample) {
	if r == nil || len(r.gpus) > 0 && !slices.Contains(r.gpus, s.GPU) {
		return
	}
	r.samples = append(r.samples, s)
	if r.err == nil {
		r.err = r.writer.Write(s)
	}
}

// Record writes the samples of some GPUs, or of those that the options name, to a new file until Finish.
// It begins with the latest ones, so that the run has samples on both sides.
func (m *Monitor) Record(create func() (io.Writer, error), gpus []int) error {
	if m == nil || m.sampler == nil {
		return nil
	}
	file, err := create()
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recording = &recording{gpus: lo.CoalesceSliceOrEmpty(gpus, m.opts.GPUs)}
	m.recording.writer, m.recording.err = parse.NewTelemetryWriter(file)
	for _, index := range slices.Sorted(maps.Keys(m.latest)) {
		m.recording.add(m.latest[index])
	}
	return nil
}

// Finish ends the recording, and returns the figures of the run's stretch of it.
func (m *Monitor) Finish(ctx context.Context, s *metrics.Summary) (record.Figures, error) {
	if m == nil || m.sampler == nil {
		return nil, nil
	}
	from, to := unixTime(s.Header.Start.Add(s.From)), unixTime(s.Header.Start.Add(s.To))
	ctx, cancel := context.WithTimeout(ctx, 2*m.opts.period()) // the sampler may be dead
	defer cancel()
	m.mu.Lock()
	defer m.mu.Unlock()
	for ctx.Err() == nil && lo.SomeBy(lo.Values(m.latest), func(s parse.Sample) bool { return s.Time < to }) {
		m.mu.Unlock()
		backend.Pause(ctx, 5*time.Millisecond)
		m.mu.Lock()
	}
	r := m.recording
	m.recording = nil
	if r.err != nil {
		r.err = fmt.Errorf("cannot write the telemetry: %w", r.err)
	}
	return meter{from, to, m.opts.period().Seconds(), r.gpus, r.samples}.figures(s), r.err
}
