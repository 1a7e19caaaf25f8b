package monitor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/gpu"
	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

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
		if s.Time < gpu.Unix(t) {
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
	meter := gpu.NewMeter(from, to, m.opts.Period(), r.gpus)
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
				"the energy includes GPUs that were idle throughout (%s); name the server's own with gpus, and sample its machine", gpu.List(idle))})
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
