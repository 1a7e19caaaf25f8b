// Package watch watches over a load: it keeps the GPUs' telemetry beside the request
// records, turns it into figures, and feeds both to the exporters.
package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Options are the flags of telemetry and export, and their keys in a plan. All is off by default.
type Options struct {
	GPU    GPUOptions    `embed:"" yaml:",inline"`
	Export ExportOptions `embed:"" yaml:",inline"`
}

// Check reports what is wrong with the options. It starts nothing.
func (o Options) Check() error {
	if o.GPU.Source == "" && o.GPU.Interval != 0 {
		return errors.New("telemetry-interval needs telemetry, such as auto")
	}
	return cmp.Or(o.GPU.Check(), o.Export.Check())
}

// A Monitor serves any number of runs, one at a time. It is safe for concurrent use.
type Monitor struct {
	opts      GPUOptions
	exporters []exporter
	sampler   *sampler // nil without telemetry

	mu        sync.Mutex
	latest    map[int]parse.Sample // of each GPU
	recording *recording
}

// Start starts what the options ask for. Defer Close.
func Start(ctx context.Context, o Options, warn func(string)) (m *Monitor, err error) {
	err = o.Check()
	if err != nil {
		return nil, err
	}
	m = &Monitor{opts: o.GPU, latest: map[int]parse.Sample{}}
	m.exporters, err = startExporters(o.Export, o.GPU.Period(), warn)
	if err != nil || o.GPU.Source == "" {
		return m, err
	}
	m.sampler, err = startSampler(ctx, o.GPU, m.sample, warn)
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Close stops the sampler, and lets the exporters send what is left.
func (m *Monitor) Close() {
	if m.sampler != nil {
		m.sampler.Stop()
	}
	for _, e := range m.exporters {
		e.Close()
	}
}

// Point names the part of a sweep that begins; "" is the time between two.
func (m *Monitor) Point(name string) {
	for _, e := range m.exporters {
		e.Point(name)
	}
}

// Observe exports a request that has ended. It never waits for a collector.
func (m *Monitor) Observe(r *record.Record) {
	if m == nil || r.Warmup || r.Cause == record.Interrupted {
		return
	}
	for _, e := range m.exporters {
		e.Request(r)
	}
}

func (m *Monitor) sample(s parse.Sample) {
	for _, e := range m.exporters {
		e.Sample(s)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest[s.GPU] = s
	if m.recording != nil {
		m.recording.add(s)
	}
}

// The keys of the figures that a sweep's table shows.
const (
	IdleGPUs       = "idle_gpus"
	JoulesPerToken = "joules_per_output_token"
	MeanPower      = "mean_power_w"
)

// Samples reports whether the monitor has telemetry. A nil monitor has none.
func (m *Monitor) Samples() bool { return m != nil && m.sampler != nil }

// Record writes the samples of some GPUs to w, or of those that the options name, until Finish.
// It begins with the latest ones, so that the run has samples on both sides.
func (m *Monitor) Record(w io.Writer, gpus []int) {
	if len(gpus) == 0 {
		gpus = m.opts.GPUs
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recording = &recording{gpus: gpus}
	m.recording.writer, m.recording.err = parse.NewTelemetryWriter(w)
	for _, index := range slices.Sorted(maps.Keys(m.latest)) {
		m.recording.add(m.latest[index])
	}
}

// Finish ends the recording, and returns the figures of the run's stretch of it.
func (m *Monitor) Finish(ctx context.Context, s *metrics.Summary) ([]record.Figure, error) {
	from, end := s.Window()
	m.awaitSamplesAfter(ctx, end)
	m.mu.Lock()
	r := m.recording
	m.recording = nil
	m.mu.Unlock()
	if r.err != nil {
		r.err = fmt.Errorf("cannot write the telemetry: %w", r.err)
	}
	meter := newMeter(from, end, m.opts.Period(), r.gpus)
	for _, sample := range r.samples {
		meter.Add(sample)
	}
	return meter.figures(s), r.err
}

// awaitSamplesAfter gives up after two periods, since the sampler may be dead.
func (m *Monitor) awaitSamplesAfter(ctx context.Context, t time.Time) {
	ctx, cancel := context.WithTimeout(ctx, 2*m.opts.Period())
	defer cancel()
	for !m.sampledSince(t) && backend.Pause(ctx, 5*time.Millisecond) {
	}
}

func (m *Monitor) sampledSince(t time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.latest {
		if s.Time < unixTime(t) {
			return false
		}
	}
	return true
}

// A recording is the samples of one run.
type recording struct {
	gpus    []int // all if empty
	samples []parse.Sample
	writer  *parse.TelemetryWriter
	err     error
}

func (r *recording) add(s parse.Sample) {
	if len(r.gpus) > 0 && !slices.Contains(r.gpus, s.GPU) {
		return
	}
	r.samples = append(r.samples, s)
	if r.err == nil {
		r.err = r.writer.Write(s)
	}
}
