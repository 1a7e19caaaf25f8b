package watch

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stepcheck/model"
	"stepcheck/parse"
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

// Idle returns the GPUs that ran no kernel in any sample of the window.
func (m *meter) Idle() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.worked)), func(index int) bool { return m.worked[index] })
}

// Hottest returns the highest temperature of any GPU, and of any GPU's memory.
func (m *meter) Hottest() (gpu, memory model.Optional[float64]) { return m.hottest, m.hottestMemory }

// Clock returns the mean clock of the multiprocessors.
func (m *meter) Clock() model.Optional[float64] { return m.clock.value() }

// Throttled returns the percentage of samples in which heat or power held a GPU back.
func (m *meter) Throttled() model.Optional[float64] { return m.throttled.value() }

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
