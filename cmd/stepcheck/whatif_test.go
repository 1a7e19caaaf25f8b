package main

import (
	"bytes"
	"errors"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/testdata/need"
)

type served struct {
	TTFT   float64               `json:"mean_ttft_ms"`
	ITL    float64               `json:"mean_itl_ms"`
	P99ITL float64               `json:"p99_itl_ms"`
	E2EL   float64               `json:"mean_e2el_ms"`
	Steps  float64               `json:"steps"`
	Ranges map[string][2]float64 `json:"ranges"`
}

type whatifAnswer struct {
	Measured, Source served
	Targets          []served
}

// One server ran the same requests under three token budgets. One log must foretell the other two.
// The expected figures are those that the data's own README gives.
func TestWhatifForetellsMeasuredBudgets(t *testing.T) {
	truth := map[string]served{
		"512":  {TTFT: 746, ITL: 30.5, P99ITL: 54.0, E2EL: 6750, Steps: 9528},
		"1024": {TTFT: 575, ITL: 32.6, P99ITL: 87.8, E2EL: 7000, Steps: 8847},
		"8196": {TTFT: 359, ITL: 36.8, P99ITL: 433.8, E2EL: 7612, Steps: 7902},
	}
	log := filepath.Join(need.Shared(t, "data/steps/h100"), "chunk-1024.jsonl.gz")
	answer := resultOf[whatifAnswer](t, 0, "whatif", log, "--to", "max-num-batched-tokens=512,8196")
	within := func(what string, got, want, pct float64) {
		t.Logf("%s: %.1f, measured %.1f, %+.1f%%", what, got, want, 100*(got/want-1))
		if !(100*math.Abs(got/want-1) <= pct) {
			t.Errorf("%s is off by more than %g%%", what, pct)
		}
	}
	within("the log's own TTFT, as read", answer.Measured.TTFT, truth["1024"].TTFT, 2)
	within("the log's own TTFT, simulated", answer.Source.TTFT, truth["1024"].TTFT, 10)
	for i, budget := range []string{"512", "8196"} {
		got, want := answer.Targets[i], truth[budget]
		within(budget+": p99 ITL", got.P99ITL, want.P99ITL, 5)
		within(budget+": mean E2EL", got.E2EL, want.E2EL, 5)
		within(budget+": mean ITL", got.ITL, want.ITL, 3)
		within(budget+": steps", got.Steps, want.Steps, 4)
		t.Logf("%s: ranges of p99 ITL %.1f, mean E2EL %.0f, mean ITL %.1f", budget, got.Ranges["p99_itl_ms"], got.Ranges["mean_e2el_ms"], got.Ranges["mean_itl_ms"])
	}
}

// An engine that waits for its peers' prefills has long steps with small batches. A calibration
// that ignored the peers would take those for outliers, and serve the run 40% too fast.
func TestWhatifRepeatsASimulatedRunOfEnginesInLockstep(t *testing.T) {
	spec := model.Spec{Model: "qwen3-30b-a3b", Device: "h200", DP: 4}
	server, err := scenario.Open(perfmodel.Flags{}, spec, func(model.Warning) error { return nil })
	mustWork(t, err)
	defer server.Close()
	var log bytes.Buffer
	writer, err := parse.NewWriter(&log, model.Run{Spec: server.Spec}, "jsonl")
	mustWork(t, err)
	job := scenario.Job{Workload: load.Options{Requests: 150, Rate: 15}}
	job.Steps = func(_ int, step *model.Step) error { return writer.Write(step) }
	mustWork(t, job.Workload.PromptTokens.UnmarshalText([]byte("200-9000")))
	_, err = scenario.Run(t.Context(), *server, job)
	mustWork(t, errors.Join(err, writer.Flush()))
	path := filepath.Join(t.TempDir(), "steps.jsonl")
	mustWork(t, os.WriteFile(path, log.Bytes(), 0o600))

	answer := resultOf[whatifAnswer](t, 0, "whatif", path, "--to", "load=1x")
	between(t, "simulated over logged E2EL", model.Some(answer.Source.E2EL/answer.Measured.E2EL), 0.98, 1.02)
}

// BenchmarkWhatif times five targets, calibration included, by turns with a replay of the same log.
//
//	go test ./cmd/stepcheck -run '^$' -bench Whatif -benchtime 3x
func BenchmarkWhatif(b *testing.B) {
	r := newReplayBench(b)
	r.save(b, "text")
	args := append([]string{"whatif"}, r.command(r.path("text")).Args[2:]...)
	args[len(args)-1] = r.path("whatif") // in place of the replay's folder
	args = append(args, "--to", "max-num-batched-tokens=512,4096", "--to", "h100-sxm", "--to", "tp=1", "--to", "load=1.5x")
	var replays, whatifs float64
	for b.Loop() {
		replays += timed(b, r.command(r.path("text")))
		whatifs += timed(b, exec.Command(r.program, args...))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(whatifs/float64(b.N), "whatif-s")
	b.ReportMetric(whatifs/replays, "x-replay")
}
