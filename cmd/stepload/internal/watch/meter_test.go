package watch

import (
	"math"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
)

// The window is from second 100.5 to 400.5. Each case makes GPU 0's sample for a second.
func TestJoules(t *testing.T) {
	some := model.Some[float64]
	type sample = parse.Sample
	// Like dcgm-exporter, it reads a GPU that draws 200 W only every so many seconds.
	exporter := func(every float64) func(float64) sample {
		return func(at float64) sample {
			return sample{Power: some(999), Energy: some(200 * every * math.Floor(at/every))}
		}
	}
	silent := func(from, to float64, otherwise func(float64) sample) func(float64) sample {
		return func(at float64) sample {
			if from < at && at < to {
				return sample{}
			}
			return otherwise(at)
		}
	}
	steady := func(float64) sample { return sample{Power: some(200)} }
	for name, c := range map[string]struct {
		at     func(float64) sample
		joules float64
		err    string
	}{
		"steady power":           {at: steady, joules: 200 * 300},
		"rising power":           {at: func(at float64) sample { return sample{Power: some(at)} }, joules: (400.5*400.5 - 100.5*100.5) / 2},
		"the counter wins":       {at: exporter(1), joules: 200 * 300},
		"a slow counter":         {at: exporter(10), joules: 200 * 300},
		"too slow a counter":     {at: exporter(120), err: "-c 1000"},
		"a counter spans a gap":  {at: silent(150, 350, exporter(1)), joules: 200 * 300},
		"but not over the edge":  {at: silent(50, 200, exporter(1)), err: "cover only 67%"},
		"a counter starts again": {at: func(at float64) sample { return sample{Energy: some(200 * math.Mod(at, 250))} }, joules: 200 * 300},
		"a short gap in power":   {at: silent(150, 160, steady), joules: 200 * 300},
		"a long gap in power":    {at: silent(150, 250, steady), err: "cover only 67%"},
		"no reading":             {at: func(float64) sample { return sample{} }, err: "cover only 0%"},
	} {
		m := meter{from: 100.5, to: 400.5, period: 1}
		for at := 90.0; at < 410; at++ {
			s := c.at(at)
			s.Time = at
			m.samples = append(m.samples, s)
		}
		got, err := m.joules()
		if math.Abs(got-c.joules) > 1e-6 || (err == nil) != (c.err == "") || err != nil && !strings.Contains(err.Error(), c.err) {
			t.Errorf("%s: got %v, %v; want %v, %q", name, got, err, c.joules, c.err)
		}
	}
}

func TestMeterNeedsEveryGPUAndALongEnoughRun(t *testing.T) {
	for want, m := range map[string]meter{
		"GPU 1 cover only 0%": {from: 2, to: 8, period: 1, gpus: []int{0, 1}},
		"under 3 samples":     {from: 2, to: 4, period: 1},
	} {
		for at := range 10 {
			m.samples = append(m.samples, parse.Sample{Time: float64(at + 1), Power: model.Some(100.0)})
		}
		if _, err := m.joules(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestMeterKeepsToItsWindow(t *testing.T) {
	m := meter{from: 2, to: 5, period: 1}
	for i, throttle := range []parse.Throttle{0x4, 0x1, 0x2, 0x44, 0, 0x4} {
		at := float64(i + 1)
		m.samples = append(m.samples, parse.Sample{Time: at, Temperature: model.Some(10 * at), Clock: model.Some(100 * at), Throttle: model.Some(throttle)})
	}
	if f := m.figures(&metrics.Summary{}); f.Value("max_gpu_temp_c") != 50 || !math.IsNaN(f.Value("max_memory_temp_c")) || f.Value("mean_sm_clock_mhz") != 350 || f.Value("throttled_pct") != 25 {
		t.Errorf("got %v", f)
	}
}
