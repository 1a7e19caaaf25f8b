// Package gpu sums a telemetry file over the time that a run took, so that its readings
// can be set beside the steps.
package gpu

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"stepcheck/parse"
	"stepcheck/report/internal/tally"
)

const (
	bins     = 1024
	mostGPUs = 64
	idleUtil = 2 // percent: a GPU that averages less took no part in the run
)

// A History is the readings of the GPUs that were at work during a run.
type History struct {
	GPUs []int
	bins [bins]Readings
}

// Readings sum samples.
type Readings struct {
	Power, Clock, Temperature Mean
	Throttled                 Mean // the share of samples in which a GPU was forced to slow down
	Reasons                   parse.Throttle

	time Mean
}

// A Mean is of the readings that are not missing.
type Mean struct{ sum, n float64 }

// Value returns NaN if there was none.
func (m Mean) Value() float64 { return m.sum / m.n }

// Known reports whether there was any.
func (m Mean) Known() bool { return m.n > 0 }

func (m *Mean) add(v float64, known bool) {
	if known {
		m.merge(Mean{v, 1})
	}
}

func (m *Mean) merge(other Mean) { m.sum, m.n = m.sum+other.sum, m.n+other.n }

func (r *Readings) add(s *parse.Sample) {
	r.time.add(s.Time, true)
	r.Power.add(s.Power.Value, s.Power.Known)
	r.Clock.add(s.Clock.Value, s.Clock.Known)
	r.Temperature.add(s.Temperature.Value, s.Temperature.Known)
	forced := s.Throttle.Or(0).Forced()
	r.Throttled.add(float64(min(forced, 1)), s.Throttle.Known)
	r.Reasons |= forced
}

// Merge adds other.
func (r *Readings) Merge(other Readings) {
	r.time.merge(other.time)
	r.Power.merge(other.Power)
	r.Clock.merge(other.Clock)
	r.Temperature.merge(other.Temperature)
	r.Throttled.merge(other.Throttled)
	r.Reasons |= other.Reasons
}

type device struct {
	bins        [bins]Readings
	utilization Mean
}

// Read sums the samples that fall within wall. It returns nil if there are none.
func Read(r *parse.TelemetryReader, wall tally.Wall) (*History, error) {
	devices := map[int]*device{}
	var s parse.Sample
	for {
		err := r.Read(&s)
		if errors.Is(err, io.EOF) {
			return history(devices), nil
		} else if err != nil {
			return nil, err
		}
		place := (s.Time - wall.From) / (wall.To - wall.From)
		if !(place >= 0 && place < 1) {
			continue
		}
		if devices[s.GPU] == nil {
			if len(devices) == mostGPUs {
				return nil, fmt.Errorf("the telemetry has more than %d GPUs; give the file of one server", mostGPUs)
			}
			devices[s.GPU] = &device{}
		}
		devices[s.GPU].bins[int(place*bins)].add(&s)
		devices[s.GPU].utilization.add(s.Utilization.Value, s.Utilization.Known)
	}
}

func history(devices map[int]*device) *History {
	if len(devices) == 0 {
		return nil
	}
	all := slices.Sorted(maps.Keys(devices))
	h := &History{GPUs: slices.DeleteFunc(slices.Clone(all), func(n int) bool { return devices[n].utilization.Value() < idleUtil })}
	if len(h.GPUs) == 0 {
		h.GPUs = all
	}
	for _, n := range h.GPUs {
		for i := range h.bins {
			h.bins[i].Merge(devices[n].bins[i])
		}
	}
	return h
}

// During returns the readings in a stretch of time.
func (h *History) During(wall tally.Wall) Readings {
	var sum Readings
	for i := range h.bins {
		t := h.bins[i].time.Value()
		if wall.Known && t >= wall.From && t < wall.To {
			sum.Merge(h.bins[i])
		}
	}
	return sum
}
