package watch

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

const (
	// leastCoverage is the share of a window that each GPU's readings must cover for its
	// energy to be told. The rest is filled in with that GPU's mean power.
	leastCoverage = 0.9
	// A window must span leastPeriods, and power is interpolated over at most gapPeriods.
	leastPeriods = 3
	gapPeriods   = 3
)

// The keys of the figures that a sweep's table shows.
const (
	IdleGPUs       = "idle_gpus"
	JoulesPerToken = "joules_per_output_token"
	MeanPower      = "mean_power_w"
)

// A meter sums up the samples of a window of time.
type meter struct {
	from, to, period float64
	gpus             []int          // that it expects to hear of
	samples          []parse.Sample // those around the window too
}

// energy is what one GPU used, by both ways of telling.
type energy struct {
	byCounter, byPower portion
	counter, power     point // the last reading of each that is known to be fresh
	repeated           bool  // the counter has stood still: the source is slower than the sampler
	stale              bool  // counter is the first reading, and of unknown age
	moved              bool
}

type point struct{ time, value float64 }

// A portion is the energy of those seconds of the window that readings cover.
type portion struct{ joules, seconds float64 }

// addCounter dates each value of the counter by when it was first seen.
func (m meter) addCounter(e *energy, s parse.Sample) {
	last, now := e.counter, point{s.Time, s.Energy.Value}
	switch {
	case !s.Energy.Known:
		return
	case last.time == 0:
	case now.value == last.value:
		e.repeated, e.stale = true, !e.moved
		return
	default:
		// The counter is exact over a gap of any length, unless part of it lies outside the window.
		inside := m.from <= last.time && now.time <= m.to
		if now.value > last.value && !e.stale && (inside || m.near(last, now)) {
			m.cover(&e.byCounter, last, now, now.value-last.value)
		}
		e.moved, e.stale = true, false
	}
	e.counter = now
}

func (m meter) addPower(e *energy, s parse.Sample) {
	if !s.Power.Known {
		return
	}
	last, now := e.power, point{s.Time, s.Power.Value}
	if m.near(last, now) {
		m.cover(&e.byPower, last, now, (last.value+now.value)/2*(now.time-last.time))
	}
	e.power = now
}

// near allows a second at least, since the tools' own readings are averages over that long.
func (m meter) near(a, b point) bool { return b.time-a.time <= max(gapPeriods*m.period, 1) }

// cover adds the window's share of the joules that were used from a to b.
func (m meter) cover(p *portion, a, b point, joules float64) {
	shared := min(b.time, m.to) - max(a.time, m.from)
	if shared > 0 {
		p.joules += joules * shared / (b.time - a.time)
		p.seconds += shared
	}
}

// joules returns what all the GPUs used in the window, or the reason why that cannot be told.
func (m meter) joules() (float64, error) {
	window := m.to - m.from
	if window < leastPeriods*m.period {
		return 0, fmt.Errorf("the run lasted under %d samples; make it longer, or shorten telemetry-interval", leastPeriods)
	}
	byGPU := lo.GroupBy(m.samples, func(s parse.Sample) int { return s.GPU })
	if len(m.gpus)+len(byGPU) == 0 {
		return 0, errors.New("there was no sample")
	}
	total := 0.0
	for _, index := range lo.Union(m.gpus, slices.Sorted(maps.Keys(byGPU))) {
		var e energy
		for _, s := range byGPU[index] {
			m.addCounter(&e, s)
			m.addPower(&e, s)
		}
		best, hint := e.byCounter, ""
		if e.repeated {
			hint = "; its readings change more slowly than they are sampled (start dcgm-exporter with -c 1000)"
		} else if best.seconds < leastCoverage*window && e.byPower.seconds > best.seconds {
			best = e.byPower
		}
		if best.seconds < leastCoverage*window {
			return 0, fmt.Errorf("the power readings of GPU %d cover only %.0f%% of the run%s", index, 100*best.seconds/window, hint)
		}
		total += best.joules * window / best.seconds
	}
	return total, nil
}

// figures leaves out what the readings do not tell, and says why in the summary's warnings.
func (m meter) figures(s *metrics.Summary) (f record.Figures) {
	inside := lo.Filter(m.samples, func(s parse.Sample, _ int) bool { return m.from <= s.Time && s.Time <= m.to })
	joules, err := m.joules()
	s.Warnings.AddIf(err != nil && s.Completed > 0 && !s.Ending.Interrupted, "no_energy", "energy is not reported: %v", err)
	if err == nil {
		f.Add("energy_j", "GPU energy (J)", joules)
		f.Add(JoulesPerToken, "  per output token", joules/float64(s.OutputTokens.Or(0)))
		f.Add("joules_per_request", "  per request", joules/float64(s.Completed))
		f.Add(MeanPower, "Mean power of all GPUs (W)", joules/(s.To-s.From).Seconds())
		told := lo.FilterMap(inside, func(s parse.Sample, _ int) (int, bool) { return s.GPU, s.Utilization.Known })
		worked := lo.FilterMap(inside, func(s parse.Sample, _ int) (int, bool) { return s.GPU, s.Utilization.Value > 0 })
		idle := slices.Sorted(slices.Values(lo.Without(lo.Uniq(told), worked...)))
		if len(idle) > 0 {
			f.Add(IdleGPUs, "GPUs that were idle throughout", float64(len(idle)))
		}
		s.Warnings.AddIf(len(idle) > 0, "idle_gpus", "the energy includes GPUs that were idle throughout (%s); name the server's own with gpus, and sample its machine", ListGPUs(idle))
	}
	add := func(key, label string, reduce func([]float64) float64, of func(parse.Sample) number) {
		f.Add(key, label, Over(inside, of, reduce).Or(math.NaN()))
	}
	add("max_gpu_temp_c", "Highest GPU temperature (C)", slices.Max, func(s parse.Sample) number { return s.Temperature })
	add("max_memory_temp_c", "Highest memory temperature (C)", slices.Max, func(s parse.Sample) number { return s.MemoryTemp })
	add("mean_sm_clock_mhz", "Mean GPU clock (MHz)", lo.Mean, func(s parse.Sample) number { return s.Clock })
	add("throttled_pct", "Throttled samples (%)", lo.Mean, func(s parse.Sample) number { return per(throttled(s), 0.01) })
	return f
}

// Over reduces the values that are known, if there are any.
func Over[T any](items []T, value func(T) number, reduce func([]float64) float64) number {
	known := lo.FilterMap(items, func(item T, _ int) (float64, bool) { return value(item).Value, value(item).Known })
	if len(known) == 0 {
		return number{}
	}
	return number{Value: reduce(known), Known: true}
}
