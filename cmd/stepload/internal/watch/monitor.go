// Package watch watches over a load: it keeps the GPUs' telemetry beside the request
// records, turns it into figures, and feeds both to the exporters.
package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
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

// observe exports a request that has ended. It never waits for a collector.
func (m *Monitor) observe(r *record.Record) {
	if r.Warmup || r.Cause == record.Interrupted {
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

// Run is [drive.Run] under the monitor, which takes setup.Figures for itself. Gpus, if
// not empty, replaces the list in the monitor's options.
func (m *Monitor) Run(ctx context.Context, o drive.Options, setup drive.Setup, gpus []int) (*metrics.Summary, error) {
	observe := setup.Observe
	if observe != nil {
		setup.Observe = func(r *record.Record) { m.observe(r); observe(r) }
	} else {
		setup.Observe = m.observe
	}
	if m.sampler == nil {
		return drive.Run(ctx, o, setup)
	}
	if len(gpus) == 0 {
		gpus = m.opts.GPUs
	}
	r, err := newRecording(setup.Out, gpus)
	if err != nil {
		return nil, err
	}
	m.record(r)
	setup.Figures = func(s *metrics.Summary) []record.Figure {
		_, end := s.Window()
		m.awaitSamplesAfter(ctx, end)
		m.record(nil)
		return m.figures(r, s)
	}
	summary, err := drive.Run(ctx, o, setup)
	m.record(nil)
	return summary, cmp.Or(err, r.finish(summary))
}

// record directs the samples to r, or nowhere. It begins with the latest ones, so that
// the run has samples on both sides.
func (m *Monitor) record(r *recording) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recording = r
	if r != nil {
		for _, index := range slices.Sorted(maps.Keys(m.latest)) {
			r.add(m.latest[index])
		}
	}
}

// awaitSamplesAfter gives up after two periods, since the sampler may be dead.
func (m *Monitor) awaitSamplesAfter(ctx context.Context, t time.Time) {
	ctx, cancel := context.WithTimeout(ctx, 2*m.opts.Period())
	defer cancel()
	for ctx.Err() == nil && !m.sampledSince(t) {
		time.Sleep(5 * time.Millisecond)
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

// figures leaves out what the readings do not tell, and says why in the summary's warnings.
func (m *Monitor) figures(r *recording, s *metrics.Summary) (figures []record.Figure) {
	add := func(key, label string, v model.Optional[float64]) {
		if v.Known {
			figures = append(figures, record.Figure{Key: key, Label: label, Value: v.Value})
		}
	}
	from, to := s.Window()
	meter := newMeter(from, to, m.opts.Period(), r.gpus)
	for _, sample := range r.samples {
		meter.Add(sample)
	}
	joules, err := meter.Joules()
	if err == nil {
		per := func(n float64) model.Optional[float64] {
			return model.Optional[float64]{Value: joules / n, Known: n > 0}
		}
		add("energy_j", "GPU energy (J)", model.Some(joules))
		add(JoulesPerToken, "  per output token", per(float64(s.OutputTokens.Or(0))))
		add("joules_per_request", "  per request", per(float64(s.Completed)))
		add(MeanPower, "Mean power of all GPUs (W)", per(to.Sub(from).Seconds()))
		idle := meter.Idle()
		if len(idle) > 0 {
			add(IdleGPUs, "GPUs that were idle throughout", model.Some(float64(len(idle))))
			s.Warnings = append(s.Warnings, model.Warning{Kind: "idle_gpus", Message: fmt.Sprintf(
				"the energy includes GPUs that were idle throughout (%s); name the server's own with gpus, and sample its machine", ListGPUs(idle))})
		}
	} else if s.Completed > 0 && !s.Ending.Interrupted {
		s.Warnings = append(s.Warnings, model.Warning{Kind: "no_energy", Message: fmt.Sprintf("energy is not reported: %v", err)})
	}
	hottest, hottestMemory := meter.Hottest()
	add("max_gpu_temp_c", "Highest GPU temperature (C)", hottest)
	add("max_memory_temp_c", "Highest memory temperature (C)", hottestMemory)
	add("mean_sm_clock_mhz", "Mean GPU clock (MHz)", meter.Clock())
	add("throttled_pct", "Throttled samples (%)", meter.Throttled())
	return figures
}

// A recording is the samples of one run.
type recording struct {
	gpus    []int // all if empty
	samples []parse.Sample

	file   *os.File // nil if the run writes no files
	writer *parse.TelemetryWriter
	err    error
}

// newRecording writes beside an earlier run's file until it is known that the new
// records replace that run's.
func newRecording(dir string, gpus []int) (*recording, error) {
	r := &recording{gpus: gpus}
	if dir == "" {
		return r, nil
	}
	name := results.TelemetryFile
	_, err := os.Stat(filepath.Join(dir, results.RecordsFile))
	if err == nil {
		name = fmt.Sprintf("telemetry-%d.csv", time.Now().UnixMilli())
	}
	err = os.MkdirAll(dir, 0o777)
	if err == nil {
		r.file, err = os.Create(filepath.Join(dir, name))
	}
	if err != nil {
		return nil, cannotWrite(err)
	}
	r.writer, r.err = parse.NewTelemetryWriter(r.file)
	return r, nil
}

func (r *recording) add(s parse.Sample) {
	if len(r.gpus) > 0 && !slices.Contains(r.gpus, s.GPU) {
		return
	}
	r.samples = append(r.samples, s)
	if r.file != nil && r.err == nil {
		r.err = r.writer.Write(s)
	}
}

// finish closes the file. The summary is nil if the run never began.
func (r *recording) finish(summary *metrics.Summary) error {
	if r.file == nil {
		return nil
	}
	err := cmp.Or(r.err, r.file.Close())
	dir := filepath.Dir(r.file.Name())
	switch {
	case summary == nil:
		err = os.Remove(r.file.Name())
	case summary.Completed > 0:
		err = cmp.Or(err, os.Rename(r.file.Name(), filepath.Join(dir, results.TelemetryFile)))
	}
	if err != nil {
		return cannotWrite(err)
	}
	return nil
}

func cannotWrite(err error) error { return fmt.Errorf("cannot write the telemetry: %w", err) }
