package replay

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"stepcheck/model/human"
	"stepcheck/parse"
)

const (
	telemetryBins = 1024
	mostGPUs      = 64
	idleUtil      = 2 // percent: a GPU that averages less took no part in the run
)

// A gpuHistory is the readings of the GPUs that were at work during a run.
type gpuHistory struct {
	GPUs []int
	bins [telemetryBins]gpuReadings
}

// gpuReadings sum samples.
type gpuReadings struct {
	Power, Clock, Temperature mean
	Throttled                 mean // the share of samples in which a GPU was forced to slow down
	Reasons                   parse.Throttle

	time mean
}

// A mean is of the readings that are not missing.
type mean struct{ sum, n float64 }

// Value returns NaN if there was none.
func (m mean) Value() float64 { return m.sum / m.n }

// Known reports whether there was any.
func (m mean) Known() bool { return m.n > 0 }

func (m *mean) add(v float64, known bool) {
	if known {
		m.merge(mean{v, 1})
	}
}

func (m *mean) merge(other mean) { m.sum, m.n = m.sum+other.sum, m.n+other.n }

func (r *gpuReadings) add(s *parse.Sample) {
	r.time.add(s.Time, true)
	r.Power.add(s.Power.Value, s.Power.Known)
	r.Clock.add(s.Clock.Value, s.Clock.Known)
	r.Temperature.add(s.Temperature.Value, s.Temperature.Known)
	forced := s.Throttle.Or(0).Forced()
	r.Throttled.add(float64(min(forced, 1)), s.Throttle.Known)
	r.Reasons |= forced
}

// Merge adds other.
func (r *gpuReadings) Merge(other gpuReadings) {
	r.time.merge(other.time)
	r.Power.merge(other.Power)
	r.Clock.merge(other.Clock)
	r.Temperature.merge(other.Temperature)
	r.Throttled.merge(other.Throttled)
	r.Reasons |= other.Reasons
}

type gpuBins struct {
	bins        [telemetryBins]gpuReadings
	utilization mean
}

// readTelemetry takes the readings during the run, or returns a note that says why there are none.
func (t *tally) readTelemetry(r *parse.TelemetryReader) (note string, err error) {
	if r == nil {
		return "", nil
	}
	var wall wallSpan
	for _, e := range t.Engines {
		wall.Merge(e.Timeline.Whole().Wall)
	}
	if !wall.Known {
		return "The telemetry is not used: this log does not say when its steps ran. The recorder's log does.", nil
	}
	t.Telemetry, err = readGPUs(r, wall)
	if t.Telemetry == nil {
		note = fmt.Sprintf("The telemetry is not used: none of its readings lie within the log's times, %.0f to %.0f in Unix seconds.", wall.From, wall.To)
	}
	return note, err
}

// readGPUs sums the samples that fall within wall. It returns nil if there are none.
func readGPUs(r *parse.TelemetryReader, wall wallSpan) (*gpuHistory, error) {
	devices := map[int]*gpuBins{}
	var s parse.Sample
	for {
		err := r.Read(&s)
		if errors.Is(err, io.EOF) {
			return newGPUHistory(devices), nil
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
			devices[s.GPU] = &gpuBins{}
		}
		devices[s.GPU].bins[int(place*telemetryBins)].add(&s)
		devices[s.GPU].utilization.add(s.Utilization.Value, s.Utilization.Known)
	}
}

func newGPUHistory(devices map[int]*gpuBins) *gpuHistory {
	if len(devices) == 0 {
		return nil
	}
	all := slices.Sorted(maps.Keys(devices))
	h := &gpuHistory{GPUs: slices.DeleteFunc(slices.Clone(all), func(n int) bool { return devices[n].utilization.Value() < idleUtil })}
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
func (h *gpuHistory) During(wall wallSpan) gpuReadings {
	var sum gpuReadings
	for i := range h.bins {
		t := h.bins[i].time.Value()
		if wall.Known && t >= wall.From && t < wall.To {
			sum.Merge(h.bins[i])
		}
	}
	return sum
}

// readingsOf returns the telemetry during a stretch of step time.
func readingsOf(history *gpuHistory, e *engine, from, to float64) gpuReadings {
	var wall wallSpan
	for _, w := range e.Timeline.Periods {
		if w.At >= from && w.At < to {
			wall.Merge(w.Wall)
		}
	}
	return history.During(wall)
}

// cite adds what the telemetry says of the slow stretch, against the fast one.
func cite(f *Finding, fast, slow gpuReadings) {
	const moreThrottled, lowerClock = 0.2, 0.97
	for _, reading := range []struct {
		name, unit string
		fast, slow mean
	}{
		{"clock", "MHz", fast.Clock, slow.Clock}, {"temperature", "°C", fast.Temperature, slow.Temperature}, {"power", "W", fast.Power, slow.Power},
	} {
		if reading.fast.Known() && reading.slow.Known() {
			f.Evidence = append(f.Evidence, fmt.Sprintf("The GPUs' %s was %s %s in the slow stretch and %s in the fast one.",
				reading.name, human.Number(reading.slow.Value()), reading.unit, human.Number(reading.fast.Value())))
		}
	}
	const remedy = "Check the cooling and the power limit, or lock the clocks at a level that the GPUs can hold."
	switch {
	case slow.Throttled.Value()-fast.Throttled.Value() >= moreThrottled:
		f.Message += fmt.Sprintf(" It coincides with throttling (%s) in %s of the slow stretch's readings, against %s.",
			slow.Reasons, percent(slow.Throttled.Value()), percent(fast.Throttled.Value()))
		f.Advice = remedy
	case slow.Clock.Value() < lowerClock*fast.Clock.Value():
		f.Message += fmt.Sprintf(" It coincides with a GPU clock that is %s lower", percent(1-slow.Clock.Value()/fast.Clock.Value()))
		if slow.Reasons != 0 {
			f.Message += fmt.Sprintf(", under throttling (%s)", slow.Reasons)
		}
		f.Message += "."
		f.Advice = remedy
	case fast.Clock.Known() && slow.Clock.Known() || fast.Throttled.Known() && slow.Throttled.Known():
		f.Evidence = append(f.Evidence, "The telemetry shows no throttling that coincides with it.")
		f.Advice = "Look at the plot of error against context, and at the host: other processes, CPU frequency and memory."
	default:
		f.Evidence = append(f.Evidence, "The telemetry has no clock or throttle readings for both stretches.")
	}
}
