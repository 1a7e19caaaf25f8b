package main

import (
	"bytes"
	"encoding/json"
	"maps"
	"math"
	"os/exec"
	"slices"
	"testing"

	"stepcheck/testdata/need"
)

type loggedStep map[string]any

// measuredSteps returns a public run's steps, without their start times.
func measuredSteps(t *testing.T, name string) (steps []loggedStep) {
	log, err := exec.CommandContext(t.Context(), "stepcheck", "convert", need.Shared(t, "data/steps/"+name)).Output()
	mustWork(t, err)
	for line := range bytes.Lines(log) {
		var step loggedStep
		mustWork(t, json.Unmarshal(line, &step))
		delete(step, "start_s")
		steps = append(steps, step)
	}
	return steps[1:]
}

// stretched returns a copy of the steps as an engine's, with longer times, and the seconds that this adds.
func stretched(steps []loggedStep, engine int, factor float64) (copies []loggedStep, added float64) {
	for _, step := range steps {
		ms, _ := step["time_ms"].(float64)
		step = maps.Clone(step)
		step["engine"], step["time_ms"] = engine, ms*factor
		copies = append(copies, step)
		added += ms * (factor - 1) / 1e3
	}
	return copies, added
}

// wantFault expects one finding of the kind, for about that many seconds, and no other fault of the server's speed.
func wantFault(t *testing.T, steps []loggedStep, flags []string, kind string, seconds float64) {
	t.Helper()
	log := bytes.NewBufferString(`{"schema":"stepcheck.steps/1"}` + "\n")
	for _, step := range steps {
		mustWork(t, json.NewEncoder(log).Encode(step))
	}
	cmd := exec.CommandContext(t.Context(), "stepcheck", append([]string{"replay", "-", "--no-files", "--json"}, flags...)...)
	cmd.Stdin = log
	output, err := cmd.Output()
	mustWork(t, err)
	type finding struct {
		Kind    string
		Seconds float64
	}
	var summary struct{ Findings []finding }
	mustWork(t, json.Unmarshal(output, &summary))
	found := slices.DeleteFunc(summary.Findings, func(f finding) bool { return !slices.Contains([]string{"slowdown", "slow_engine", "kv_full"}, f.Kind) })
	if len(found) != 1 || found[0].Kind != kind || math.Abs(found[0].Seconds/seconds-1) > 0.2 {
		t.Errorf("got %v, want %s for %.3g s", found, kind, seconds)
	}
}

func TestFaultsPlantedInMeasuredRuns(t *testing.T) {
	for name, flags := range map[string][]string{
		"h100/chunk-1024.jsonl.gz": {"-m", "qwen2.5-32b", "-d", "h100-sxm", "-w", "fp8", "--kv-bits", "fp8", "--scheduling", "sync"},
		"b300-dense/tp1.csv":       {"-m", "qwen3-32b", "-d", "b300"},
	} {
		t.Run(name, func(t *testing.T) {
			steps := measuredSteps(t, name)
			spell, lost := stretched(steps[2500:2750], 0, 1.35)
			wantFault(t, slices.Concat(steps[:2500], spell, steps[2750:]), flags, "slowdown", lost)

			// Each engine gets another stretch of the run.
			var fleet []loggedStep
			for engine := range 12 {
				own, _ := stretched(steps[500+200*engine:][:600], engine, 1)
				if engine == 10 {
					own, lost = stretched(own, engine, 1.09)
				}
				fleet = append(fleet, own...)
			}
			wantFault(t, fleet, flags, "slow_engine", lost)
		})
	}
}
