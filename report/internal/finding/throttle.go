package finding

import (
	"fmt"

	"stepcheck/model/human"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/tally"
)

// readings returns the telemetry during a stretch of step time.
func readings(history *gpu.History, e *tally.Engine, from, to float64) gpu.Readings {
	var wall tally.Wall
	for _, w := range e.Timeline.Windows {
		if w.At >= from && w.At < to {
			wall.Merge(w.Wall)
		}
	}
	return history.During(wall)
}

// cite adds what the telemetry says of the slow stretch, against the fast one.
func cite(f *Finding, fast, slow gpu.Readings) {
	const moreThrottled, lowerClock = 0.2, 0.97
	for _, reading := range []struct {
		name, unit string
		fast, slow gpu.Mean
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
