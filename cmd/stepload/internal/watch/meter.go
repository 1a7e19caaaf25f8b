package watch

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stepcheck/model"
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

// A meter sums up the samples of a window of time. Give it those around the window too.
type meter struct {
	from, to, period float64
	gpus             map[int]*energy

	hottest, hottestMemory model.Optional[float64]
	clock, throttled       mean
	worked                 map[int]bool // of each GPU that tells its utilisation
}

// newMeter returns a meter for samples that come every period. It expects to hear of each of gpus.
func newMeter(from, to time.Time, period time.Duration, gpus []int) *meter {
	m := &meter{from: unixTime(from), to: unixTime(to), period: period.Seconds(), gpus: map[int]*energy{}, worked: map[int]bool{}}
	for _, index := range gpus {
		m.gpus[index] = &energy{}
	}
	return m
}

// Add takes the next sample.
func (m *meter) Add(s parse.Sample) {
	if m.gpus[s.GPU] == nil {
		m.gpus[s.GPU] = &energy{}
	}
	m.addCounter(m.gpus[s.GPU], s)
	m.addPower(m.gpus[s.GPU], s)
	if s.Time < m.from || s.Time > m.to {
		return
	}
	raise(&m.hottest, s.Temperature)
	raise(&m.hottestMemory, s.MemoryTemp)
	if s.Utilization.Known {
		m.worked[s.GPU] = m.worked[s.GPU] || s.Utilization.Value > 0
	}
	if s.Clock.Known {
		m.clock.add(s.Clock.Value)
	}
	if s.Throttle.Known {
		m.throttled.add(100 * float64(min(s.Throttle.Value.Forced(), 1)))
	}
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
func (m *meter) addCounter(e *energy, s parse.Sample) {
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

func (m *meter) addPower(e *energy, s parse.Sample) {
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
func (m *meter) near(a, b point) bool { return b.time-a.time <= max(gapPeriods*m.period, 1) }

// cover adds the window's share of the joules that were used from a to b.
func (m *meter) cover(p *portion, a, b point, joules float64) {
	shared := min(b.time, m.to) - max(a.time, m.from)
	if shared > 0 {
		p.joules += joules * shared / (b.time - a.time)
		p.seconds += shared
	}
}

// Joules returns what all the GPUs used in the window, or the reason why that cannot be told.
func (m *meter) Joules() (float64, error) {
	window := m.to - m.from
	if window < leastPeriods*m.period {
		return 0, fmt.Errorf("the run lasted under %d samples; make it longer, or shorten telemetry-interval", leastPeriods)
	}
	if len(m.gpus) == 0 {
		return 0, errors.New("there was no sample")
	}
	total := 0.0
	for _, index := range slices.Sorted(maps.Keys(m.gpus)) {
		e := m.gpus[index]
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

func raise(highest *model.Optional[float64], v model.Optional[float64]) {
	if v.Known && (!highest.Known || v.Value > highest.Value) {
		*highest = v
	}
}

type mean struct{ sum, count float64 }

func (m *mean) add(v float64) { m.sum, m.count = m.sum+v, m.count+1 }

func (m mean) value() model.Optional[float64] {
	if m.count == 0 {
		return model.Optional[float64]{}
	}
	return model.Some(m.sum / m.count)
}

// figures leaves out what the readings do not tell, and says why in the summary's warnings.
func (m *meter) figures(s *metrics.Summary) (figures []record.Figure) {
	add := func(key, label string, v model.Optional[float64]) {
		if v.Known {
			figures = append(figures, record.Figure{Key: key, Label: label, Value: v.Value})
		}
	}
	joules, err := m.Joules()
	if err == nil {
		per := func(n float64) model.Optional[float64] {
			return model.Optional[float64]{Value: joules / n, Known: n > 0}
		}
		add("energy_j", "GPU energy (J)", model.Some(joules))
		add(JoulesPerToken, "  per output token", per(float64(s.OutputTokens.Or(0))))
		add("joules_per_request", "  per request", per(float64(s.Completed)))
		add(MeanPower, "Mean power of all GPUs (W)", per((s.To - s.From).Seconds()))
		idle := slices.DeleteFunc(slices.Sorted(maps.Keys(m.worked)), func(index int) bool { return m.worked[index] })
		if len(idle) > 0 {
			add(IdleGPUs, "GPUs that were idle throughout", model.Some(float64(len(idle))))
			s.Warnings = append(s.Warnings, model.Warning{Kind: "idle_gpus", Message: fmt.Sprintf(
				"the energy includes GPUs that were idle throughout (%s); name the server's own with gpus, and sample its machine", ListGPUs(idle))})
		}
	} else if s.Completed > 0 && !s.Ending.Interrupted {
		s.Warnings = append(s.Warnings, model.Warning{Kind: "no_energy", Message: fmt.Sprintf("energy is not reported: %v", err)})
	}
	add("max_gpu_temp_c", "Highest GPU temperature (C)", m.hottest)
	add("max_memory_temp_c", "Highest memory temperature (C)", m.hottestMemory)
	add("mean_sm_clock_mhz", "Mean GPU clock (MHz)", m.clock.value())
	add("throttled_pct", "Throttled samples (%)", m.throttled.value())
	return figures
}
