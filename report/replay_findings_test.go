package report_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// A fault changes a steady run, and returns the seconds that its finding should account for.
type fault func([]projector.Result) float64

func slowing(factor float64, chosen func(int, model.Totals) bool) fault {
	return func(results []projector.Result) float64 { return slow(results, factor, chosen) }
}

func late(i int, _ model.Totals) bool { return i >= 3000 }

// shiftTime books two thirds of each step with prefill on the step before it.
func shiftTime(results []projector.Result) (moved float64) {
	for i := 10; i < len(results); i += 10 {
		part := results[i].Step.Seconds * 2 / 3
		results[i].Step.Seconds -= part
		results[i-1].Step.Seconds += part
		moved += part
	}
	return moved
}

func marking(from, to int, mark func(*projector.Result)) fault {
	return func(results []projector.Result) (seconds float64) {
		for i := from; i < to; i++ {
			mark(&results[i])
			seconds += results[i].Step.Seconds
		}
		return seconds
	}
}

func kinds(s *report.Summary) string {
	var all []string
	for _, f := range s.Findings {
		all = append(all, f.Kind)
	}
	return strings.Join(all, " ")
}

func TestEachFaultGivesItsFindingAndNoOther(t *testing.T) {
	for name, c := range map[string]struct {
		fault fault
		kind  string
		says  string
	}{
		"none":        {slowing(1, late), "", ""},
		"short queue": {marking(1000, 1300, func(r *projector.Result) { r.Step.Queue = model.Some(4) }), "", ""},
		"long queue":  {marking(1000, 3000, func(r *projector.Result) { r.Step.Queue = model.Some(4) }), "saturated", "requests waiting"},
		"slower":      {slowing(1.08, late), "drift", "8% slower"},
		"faster":      {slowing(1.08, func(i int, _ model.Totals) bool { return i < 1200 }), "drift", "faster"},
		"prefill slower": {
			slowing(1.08, func(i int, b model.Totals) bool { return i >= 3200 && b.Prefills > 0 }), "drift", "steps with prefill got",
		},
		"spell":              {slowing(1.35, func(i int, _ model.Totals) bool { return i >= 2000 && i < 2250 }), "slowdown", "% slower than usual"},
		"spell at the start": {slowing(1.35, func(i int, _ model.Totals) bool { return i < 250 }), "slowdown", "from 0 s into the run"},
		"spell to the end":   {slowing(2.4, func(i int, _ model.Totals) bool { return i >= 3800 }), "slowdown", "for the last"},
		"brief spell":        {slowing(1.35, func(i int, _ model.Totals) bool { return i >= 2000 && i < 2040 }), "", ""},
		"slight stall":       {slowing(3, func(i int, _ model.Totals) bool { return i == 777 }), "", ""},
		"full cache":         {marking(1000, 2000, func(r *projector.Result) { r.Step.KVUsage = model.Some(0.99) }), "kv_full", "full for 25% of the run"},
		"stalls":             {slowing(20, func(i int, _ model.Totals) bool { return i == 777 || i == 2009 || i == 3000 }), "stall", "3 steps"},
		"warmup":             {slowing(9, func(i int, _ model.Totals) bool { return i < 3 }), "warmup", "--warmup 3"},
		"large decodes": {
			slowing(1.25, func(_ int, b model.Totals) bool { return b.Prefills == 0 && b.Decodes >= 16 }), "shape", "-20.0% on decode steps that have 16-19 requests",
		},
		"timer":         {shiftTime, "timer", "wrong step"},
		"extrapolation": {marking(100, 300, func(r *projector.Result) { r.Estimate.Extrapolated = true }), "extrapolation", "200 steps"},
	} {
		// A projector that is off by a constant factor must lead to the same findings.
		for _, scale := range []float64{1, 0.3} {
			t.Run(fmt.Sprint(name, " x", scale), func(t *testing.T) {
				results := steady(4000)
				seconds := c.fault(results)
				for i := range results {
					results[i].Estimate.Seconds *= scale
				}
				s := summarise(t, report.Options{}, results)
				if kinds(s) != c.kind {
					t.Fatalf("got %+v, want %q", s.Findings, c.kind)
				}
				for _, f := range s.Findings {
					near(t, "seconds", f.Seconds, seconds, 0.25)
					if text := f.Message + f.Advice; scale == 1 && !strings.Contains(text, c.says) || len(f.Evidence) == 0 || len(f.Lines) == 0 || f.Advice == "" {
						t.Errorf("want %q with evidence, lines and advice; got %+v", c.says, f)
					}
				}
			})
		}
	}
}

func TestFindingsInALogLongerThanTheSample(t *testing.T) {
	results := steady(60000)
	drift := slow(results, 1.08, func(i int, _ model.Totals) bool { return i >= 42500 })
	stall := slow(results, 50, func(i int, _ model.Totals) bool { return i == 31234 })
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "drift stall" || s.Findings[1].Lines[0].Line != 31235 || s.Worst[0].Iteration != 31234 {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "drift", s.Findings[0].Seconds, drift, 0.1)
	near(t, "stall", s.Findings[1].Seconds, stall, 0.05)
}

func TestDriftUnderNoise(t *testing.T) {
	for ramp, want := range map[float64]string{0: "", 0.08: "slower", -0.08: "faster"} {
		results, random := steady(4000), rand.New(rand.NewPCG(3, 4))
		for i := range results {
			results[i].Step.Seconds *= (1 + ramp*float64(i)/4000) * (1 + 0.08*random.NormFloat64())
		}
		s := summarise(t, report.Options{}, results)
		if drifts := kinds(s) == "drift"; drifts != (want != "") || drifts && !strings.Contains(s.Findings[0].Message, want) {
			t.Errorf("a ramp of %g: got %+v", ramp, s.Findings)
		}
	}
}

func TestTimerExplainsOnlyWhatItCauses(t *testing.T) {
	// An RTX A6000 needs 20 ms to read these weights, and longer for a prefill.
	options, results := report.Options{Deployment: deployment(t, "rtx-a6000")}, steady(4000)
	if got := kinds(summarise(t, options, results)); got != "impossible" {
		t.Errorf("decode steps of 13 ms: got %q", got)
	}
	slow(results, 2, func(_ int, b model.Totals) bool { return b.Prefills == 0 })
	for i := range results {
		results[i].Estimate.Seconds = results[i].Step.Seconds
	}
	shiftTime(results)
	if got := kinds(summarise(t, options, results)); got != "timer" {
		t.Errorf("prefills of 20 ms after slow decodes: got %q", got)
	}
	results[1999].Step.Seconds += 1.5
	if s := summarise(t, options, results); kinds(s) != "timer stall" || len(s.Findings[1].Lines) != 1 {
		t.Errorf("a real stall before a prefill: got %+v", s.Findings)
	}
}

func TestDriftOfOneEngine(t *testing.T) {
	drifting := steady(4000)
	slow(drifting, 1.08, late)
	var results []projector.Result
	for i, r := range steady(4000) {
		drifting[i].Step.Engine = 1
		results = append(results, r, drifting[i])
	}
	if s := summarise(t, report.Options{}, results); kinds(s) != "drift" || s.Findings[0].Engine != model.Some(1) {
		t.Errorf("got %+v", s.Findings)
	}
}

func TestAShortSlowdownShowsInALongLog(t *testing.T) {
	results := steady(60000)
	lost := slow(results, 1.35, func(i int, _ model.Totals) bool { return i >= 41000 && i < 41250 })
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "slowdown" || s.Findings[0].Lines[0].Line != 41001 || s.Findings[0].Lines[1].Line != 41250 {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[0].Seconds, lost, 0.05)
}

// A benchmark's first steps may be faster than any later ones.
func TestAFastStartIsNotTheStandard(t *testing.T) {
	results := steady(8000)
	slow(results, 0.8, func(i int, _ model.Totals) bool { return i < 100 })
	if s := summarise(t, report.Options{}, results); kinds(s) != "" {
		t.Errorf("got %+v", s.Findings)
	}
	lost := slow(results, 1.35, func(i int, _ model.Totals) bool { return i >= 3000 && i < 3250 })
	stall := slow(results, 60, func(i int, _ model.Totals) bool { return i == 3101 })
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "slowdown stall" {
		t.Fatalf("a spell with a stall in it: got %+v", s.Findings)
	}
	near(t, "slowdown", s.Findings[0].Seconds, lost, 0.1)
	near(t, "stall", s.Findings[1].Seconds, stall, 0.01)
}

func TestAWindowIsJudgedByTheStepsBeforeIt(t *testing.T) {
	results, options := steady(8000), report.Options{Window: 10 * time.Second}
	slow(results, 1.4, func(i int, _ model.Totals) bool { return i >= 2000 && i < 3000 })
	if s := summarise(t, options, results); kinds(s) != "" {
		t.Errorf("a spell that is over: got %+v", s.Findings)
	}
	slow(results, 1.4, func(i int, _ model.Totals) bool { return i >= 7000 })
	s := summarise(t, options, results)
	if kinds(s) != "slowdown" {
		t.Fatalf("a spell that fills the window: got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[0].Seconds, 10-10/1.4, 0.05)
}

func TestShapeLeavesOutAStall(t *testing.T) {
	results := steady(4000)
	large := func(_ int, b model.Totals) bool { return b.Prefills == 0 && b.Decodes >= 16 }
	off := slow(results, 1.25, large)
	results[slices.IndexFunc(results[100:], func(r projector.Result) bool { return large(0, r.Step.Batch.Totals()) })+100].Step.Seconds += 2
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "shape stall" {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[0].Seconds, off, 0.02)
}

func TestOneSlowEngineOfTwelve(t *testing.T) {
	results := steady(12000)
	for i := range results {
		results[i].Step.Engine = i / 1000
	}
	if s := summarise(t, report.Options{}, results); kinds(s) != "" {
		t.Errorf("an even fleet: got %+v", s.Findings)
	}
	lost := slow(results, 1.09, func(i int, _ model.Totals) bool { return i/1000 == 10 })
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "slow_engine" || s.Findings[0].Engine != model.Some(10) || !strings.Contains(s.Findings[0].Message, "9% slower") {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[0].Seconds, lost, 0.1)
}

func TestRunsOfOneDeploymentAreAFleet(t *testing.T) {
	var runs []*replay.Summary
	for i, factor := range []float64{1, 1.09, 1.01, 1.5} {
		results, run := steady(500), testRun()
		slow(results, factor, func(int, model.Totals) bool { return true })
		run.Spec.TP = 1 + i/3 // the last is another deployment
		run.Spec.NumGPUBlocks = 9000 + i
		runs = append(runs, summarise(t, report.Options{Run: run}, results))
	}
	for i, run := range replay.NewOverview(runs).Runs {
		if want := map[int]string{1: "slow_engine"}[i]; kinds(run) != want {
			t.Errorf("run %d: got %+v, want %q", i, run.Findings, want)
		}
	}
}

// A model with no floor is far off on the many small steps, and nearly right on the few large ones.
func TestShapeNamesTheStepsThatAreOff(t *testing.T) {
	var results []projector.Result
	for i := range 40 {
		results = append(results, result(0.006, 0.045, 0, 40+2*i))
	}
	results = append(results, slices.Repeat([]projector.Result{result(0.14, 0.12, 0, 8000)}, 12)...)
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "shape" || !strings.Contains(s.Findings[0].Message, "40-118 tokens; on the other steps its MAPE is 16.7%") {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[0].Seconds, 40*(0.045-0.006), 1e-9)
}

func TestAnMoEModelThatIsTooFastMayHaveServedText(t *testing.T) {
	for name, want := range map[string]bool{"qwen3-30b-a3b": true, "llama-3.1-8b": false} {
		d, results := deployment(t, "h200"), steady(1000)
		d.Model = lo.Must(model.LookupModel(name))
		slow(results, 10, func(int, model.Totals) bool { return true }) // or the hardware could not do it
		for i := range results {
			results[i].Estimate.Seconds *= 10
		}
		slow(results, 1.3, func(_ int, totals model.Totals) bool { return totals.Phase() == model.Decode && totals.Requests() >= 8 })
		s := summarise(t, report.Options{Deployment: d}, results)
		f, found := lo.Find(s.Findings, func(f replay.Finding) bool { return f.Kind == "shape" })
		if !found || strings.Contains(f.Advice, "--no-random-tokens") != want {
			t.Errorf("%s: got %+v", name, s.Findings)
		}
	}
}

func TestAFewLongStepsCanBeAnOverload(t *testing.T) {
	run := testRun()
	run.Spec.TokenBudget = 256
	results := slices.Concat(slices.Repeat([]projector.Result{result(7, 7, 0, 256)}, 12), slices.Repeat([]projector.Result{result(1, 1, 9, 1)}, 30))
	if s := summarise(t, report.Options{Run: run}, results); kinds(s) != "saturated" || s.Findings[0].Seconds != 84 {
		t.Errorf("got %+v", s.Findings)
	}
}

func TestADailyOverloadShowsInTwoWeeks(t *testing.T) {
	const day = 8640 // steps of 10 s, as long as a default log's windows
	results := slices.Repeat([]projector.Result{result(10, 10, 9, 1)}, 14*day)
	for i := range results {
		step := &results[i].Step
		step.Queue, step.KVUsage = model.Some(0), model.Some(0.5)
		switch {
		case i%day >= 5000 && i%day < 5060: // ten minutes a day
			step.Queue, step.KVUsage = model.Some(50), model.Some(0.99)
		case i%7 == 0 && i%day < 4000: // a request that is caught on its way in
			step.Queue = model.Some(1)
		}
	}
	results[0].Step.IDs = []string{"a"}
	s := summarise(t, report.Options{WhatIf: "whatif"}, results)
	if kinds(s) != "kv_full saturated" || !strings.Contains(s.Findings[1].Evidence[0], "in 14 stretches") ||
		!strings.Contains(s.Findings[1].Advice, "\nwhatif --where time=49700s..50600s --to") {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "seconds", s.Findings[1].Seconds, 14*600, 0)
	if s = summarise(t, report.Options{}, results[:4000]); kinds(s) != "" {
		t.Errorf("without an overload: %+v", s.Findings)
	}
}

func TestInterferenceAdvisesASmallerBudget(t *testing.T) {
	// Every twentieth step also computes a prompt of 8,000 tokens, and takes 400 ms in place of 20.
	var results []projector.Result
	for i := range 1000 {
		r := withIDs(result(0.02, 0.02, 100+i, 1), "a")
		if i%20 == 19 {
			r = withIDs(result(0.4, 0.4, 100+i, 1, 0, 8000), "a", fmt.Sprint(i))
		}
		results = append(results, r)
	}
	s := summarise(t, report.Options{WhatIf: "stepcheck whatif run.log"}, results)
	const command = "\nstepcheck whatif run.log --to max-num-batched-tokens=1024,2048,4096"
	if kinds(s) != "interference" || !strings.HasSuffix(s.Findings[0].Advice, command) || s.Latency.ITLTailPct["others_prefill"] != 100 {
		t.Fatalf("got %+v and %v", s.Findings, s.Latency.ITLTailPct)
	}
	near(t, "seconds", s.Findings[0].Seconds, 50*0.38, 1e-9)
}

// readings returns a second's readings for 200 s from start, of a GPU that is throttled
// from a given second on, and of another that is idle.
func readings(t *testing.T, start float64, throttledFrom int) *parse.TelemetryReader {
	t.Helper()
	file := "time_s,gpu,power_w,gpu_temp_c,sm_clock_mhz,gpu_util_pct,throttle\n"
	for second := range 200 {
		state := "280,70,1800,99,none"
		if second >= throttledFrom {
			state = "250,88,1500,99,sw-thermal"
		}
		file += fmt.Sprintf("%.1f,0,%s\n%.1[1]f,1,20,30,210,0,idle\n", start+float64(second), state)
	}
	r, err := parse.NewTelemetryReader(strings.NewReader(file), "gpu.csv", "")
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestDriftCitesThrottling(t *testing.T) {
	results := steady(4000) // a step starts every 50 ms, so step 3000 does at 150 s
	slow(results, 1.08, late)
	out := files{}
	f := summarise(t, report.Options{Telemetry: readings(t, 1.7e9, 150), Create: out.create}, results).Findings[0]
	if !strings.Contains(f.Message, "throttling (sw-thermal)") || out["plots/telemetry.png"] == nil ||
		!slices.Contains(f.Evidence, "The GPUs' clock was 1,500 MHz in the slow stretch and 1,800 in the fast one.") {
		t.Errorf("got %+v", f)
	}
	f = summarise(t, report.Options{Telemetry: readings(t, 1.7e9, 999)}, results).Findings[0]
	if strings.Contains(f.Message, "throttling") || !slices.Contains(f.Evidence, "The telemetry shows no throttling that coincides with it.") {
		t.Errorf("without throttling, got %+v", f)
	}
}

func TestTelemetryThatCannotBeAlignedIsNotUsed(t *testing.T) {
	for want, results := range map[string][]projector.Result{"none of its readings": steady(100), "does not say when": fourSteps()} {
		if s := summarise(t, report.Options{Telemetry: readings(t, 1.6e9, 0)}, results); len(s.Notes) != 1 || !strings.Contains(s.Notes[0], want) {
			t.Errorf("got %q, want %q", s.Notes, want)
		}
	}
}

func TestAPauseBetweenStepsIsFoundAndAnIdleSpellIsNot(t *testing.T) {
	var results []projector.Result
	for i := range 300 {
		r, start := withIDs(result(0.01, 0.01, 100+i%150, 1), fmt.Sprint(i/150)), 0.01*float64(i)
		if i >= 100 {
			start += 0.4
		}
		if i >= 150 { // the first request has ended
			start += 5
		}
		r.Step.Start = model.Some(start)
		results = append(results, r)
	}
	s := summarise(t, report.Options{}, results)
	if kinds(s) != "pause" || s.Findings[0].At[0].Step != 100 {
		t.Fatalf("got %+v", s.Findings)
	}
	near(t, "its length", s.Findings[0].Seconds, 0.4, 1e-9)
	near(t, "its place", s.Findings[0].At[0].AtS, 1.4, 1e-9)
}

// Twice the budget halves the steps, and saves at most a decode step's time for each that goes.
func TestALargerBudgetIsAdvisedOnlyWhereItCanGain(t *testing.T) {
	for full, want := range map[float64]string{0.03: "at most 50% to its capacity", 0.4: "would gain little"} {
		var results []projector.Result
		for i := range 400 {
			results = append(results, result(full, full, 0, 511-i%3, 500, 1+i%3))
		}
		results = append(results, slices.Repeat([]projector.Result{result(0.02, 0.02, 500, 1)}, 20)...)
		if s := summarise(t, report.Options{}, results); kinds(s) != "saturated" || !strings.Contains(s.Findings[0].Advice, want) {
			t.Errorf("steps of %g s: %+v", full, s.Findings)
		}
	}
}

func TestALongWindowIsASampleThatKeepsItsStalls(t *testing.T) {
	results := steady(150_000)
	added := slow(results, 40, func(i int, _ model.Totals) bool { return i == 100_001 })
	whole, window := summarise(t, report.Options{}, results), summarise(t, report.Options{Window: time.Hour}, results)
	near(t, "steps", float64(window.Steps), float64(whole.Steps), 0.02)
	near(t, "time", window.ActualS, whole.ActualS, 0.005)
	near(t, "MAPE", window.MAPEPct, whole.MAPEPct, 0.05)
	near(t, "p99 ITL", window.Serving.TokenGapMS.Value.P99, whole.Serving.TokenGapMS.Value.P99, 0.03)
	if kinds(window) != "stall" || !strings.Contains(fmt.Sprint(window.Notes), "sample") {
		t.Fatalf("got %+v, %v", window.Findings, window.Notes)
	}
	near(t, "the stall", window.Findings[0].Seconds, added, 0.05)
}
