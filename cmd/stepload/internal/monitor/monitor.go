// Package monitor watches over a load: it keeps the GPUs' telemetry beside the request
// records, turns it into figures, and feeds both to the exporters.
package monitor

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"stepcheck/cmd/stepload/internal/export"
	"stepcheck/cmd/stepload/internal/gpu"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// Options are the flags of telemetry and export, and their keys in a plan. All is off by default.
type Options struct {
	GPU    gpu.Options    `embed:"" yaml:",inline"`
	Export export.Options `embed:"" yaml:",inline"`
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
	opts      gpu.Options
	exporters []export.Exporter
	sampler   *gpu.Sampler // nil without telemetry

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
	m.exporters, err = export.Start(o.Export, o.GPU.Period(), warn)
	if err != nil || o.GPU.Source == "" {
		return m, err
	}
	m.sampler, err = gpu.Start(ctx, o.GPU, m.sample, warn)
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
