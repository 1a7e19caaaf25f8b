package replay

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
)

const (
	telemetryBins = 1024
	mostGPUs      = 64
	idleUtil      = 2 // percent: a GPU that averages less took no part in the run
)

// A gauge is one of a GPU's readings.
type gauge int

const (
	power gauge = iota
	clock
	temperature
	throttled // 1 if the GPU was forced to slow down
	utilization
	readAt

	numGauges
)

// gpuReadings sum samples, less the values that are missing.
type gpuReadings struct {
	sums, counts [numGauges]float64
	Reasons      parse.Throttle
}

func readingOf(s *parse.Sample) (r gpuReadings) {
	r.Reasons = s.Throttle.Or(0).Forced()
	forced := model.Optional[float64]{Value: float64(min(r.Reasons, 1)), Known: s.Throttle.Known}
	for g, v := range [numGauges]model.Optional[float64]{s.Power, s.Clock, s.Temperature, forced, s.Utilization, model.Some(s.Time)} {
		if v.Known {
			r.sums[g], r.counts[g] = v.Value, 1
		}
	}
	return r
}

func (r *gpuReadings) merge(other gpuReadings) {
	floats.Add(r.sums[:], other.sums[:])
	floats.Add(r.counts[:], other.counts[:])
	r.Reasons |= other.Reasons
}

// Mean returns NaN if there was no value.
func (r gpuReadings) Mean(g gauge) float64 { return r.sums[g] / r.counts[g] }

// A gpuHistory has, for each GPU that was at work during a run, its readings in equal parts of the run.
type gpuHistory map[int]*[telemetryBins]gpuReadings

// During returns the readings in a stretch of time.
func (h gpuHistory) During(wall wallSpan) (sum gpuReadings) {
	for _, gpu := range slices.Sorted(maps.Keys(h)) {
		for i := range h[gpu] {
			at := h[gpu][i].Mean(readAt)
			if wall.Known && at >= wall.From && at < wall.To {
				sum.merge(h[gpu][i])
			}
		}
	}
	return sum
}

// wall returns when a stretch of the engine's step time was.
func (e *engine) wall(from, to float64) wallSpan {
	return merged(lo.Filter(e.Timeline.Periods, func(p period, _ int) bool { return p.At >= from && p.At < to })).Wall
}

// readGPUs sums the samples that fall within wall.
func readGPUs(r *parse.TelemetryReader, wall wallSpan) (gpuHistory, error) {
	h := gpuHistory{}
	var s parse.Sample
	err := r.Read(&s)
	for ; err == nil; err = r.Read(&s) {
		s.Time = s.TimeBeside(wall.From)
		place := (s.Time - wall.From) / (wall.To - wall.From)
		if !(place >= 0 && place < 1) {
			continue
		}
		if h[s.GPU] == nil {
			h[s.GPU] = new([telemetryBins]gpuReadings)
		}
		if len(h) > mostGPUs {
			return nil, fmt.Errorf("the telemetry has more than %d GPUs; give the file of one server", mostGPUs)
		}
		h[s.GPU][int(place*telemetryBins)].merge(readingOf(&s))
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	working := lo.OmitBy(h, func(gpu int, _ *[telemetryBins]gpuReadings) bool {
		return gpuHistory{gpu: h[gpu]}.During(wall).Mean(utilization) < idleUtil
	})
	if len(working) == 0 {
		return h, nil
	}
	return working, nil
}

// readTelemetry takes the readings during the run, or returns a note that says why there are none.
func (t *tally) readTelemetry(r *parse.TelemetryReader) (note string, err error) {
	if r == nil {
		return "", nil
	}
	wall := wholeOf(t.Engines).Wall
	if !wall.Known {
		return "The telemetry is not used: this log does not say when its steps ran. The recorder's log does.", nil
	}
	t.Telemetry, err = readGPUs(r, wall)
	if len(t.Telemetry) == 0 {
		note = fmt.Sprintf("The telemetry is not used: none of its readings lie within the log's times, %.0f to %.0f in Unix seconds.", wall.From, wall.To)
	}
	return note, err
}

// cite adds what the telemetry says of the slow stretch, against the fast one.
func (h gpuHistory) cite(f *Finding, fastStretch, slowStretch wallSpan) {
	const moreThrottled, lowerClock = 0.2, 0.97
	if len(h) == 0 {
		return
	}
	fast, slow := h.During(fastStretch), h.During(slowStretch)
	both := func(g gauge) bool { return fast.counts[g] > 0 && slow.counts[g] > 0 }
	for g, words := range [...][2]string{power: {"power", "W"}, clock: {"clock", "MHz"}, temperature: {"temperature", "°C"}} {
		if both(gauge(g)) {
			f.Evidence = append(f.Evidence, fmt.Sprintf("The GPUs' %s was %s %s in the slow stretch and %s in the fast one.",
				words[0], human.Number(slow.Mean(gauge(g))), words[1], human.Number(fast.Mean(gauge(g)))))
		}
	}
	const remedy = "Check the cooling and the power limit, or lock the clocks at a level that the GPUs can hold."
	switch {
	case slow.Mean(throttled)-fast.Mean(throttled) >= moreThrottled:
		f.Message += fmt.Sprintf(" It coincides with throttling (%s) in %s of the slow stretch's readings, against %s.",
			slow.Reasons, percent(slow.Mean(throttled)), percent(fast.Mean(throttled)))
		f.Advice = remedy
	case slow.Mean(clock) < lowerClock*fast.Mean(clock):
		f.Message += fmt.Sprintf(" It coincides with a GPU clock that is %s lower", percent(1-slow.Mean(clock)/fast.Mean(clock)))
		if slow.Reasons != 0 {
			f.Message += fmt.Sprintf(", under throttling (%s)", slow.Reasons)
		}
		f.Message += "."
		f.Advice = remedy
	case both(clock) || both(throttled):
		f.Evidence = append(f.Evidence, "The telemetry shows no throttling that coincides with it.")
		f.Advice = "Look at the plot of error against context, and at the host: other processes, CPU frequency and memory."
	default:
		f.Evidence = append(f.Evidence, "The telemetry has no clock or throttle readings for both stretches.")
	}
}
