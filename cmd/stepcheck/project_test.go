package main

import (
	"fmt"
	"math"
	"os/exec"
	"path/filepath"
	"testing"

	"stepcheck/model"
	"stepcheck/projector/scenario"
	"stepcheck/testdata/need"
)

// The "real" rows of these runs serve the same 128 requests on 1, 2 and 4 devices.
func TestProjectAgainstMeasuredSpeedups(t *testing.T) {
	t.Parallel()
	measured := map[int]float64{1: 153.34, 2: 92.16, 4: 60.06}
	for tp := range measured {
		p := resultOf[scenario.Projection](t, 0, "project", need.Shared(t, fmt.Sprintf("data/steps/b300-dense/tp%d.csv", tp)),
			"--where", "segment=real", "-m", "qwen3-32b", "-d", "b300", "-g", fmt.Sprint(tp),
			"--to", "b300,tp=1", "--to", "b300,tp=2", "--to", "b300,tp=4", "--to", "l4,tp=1")
		for _, o := range p.Targets[:3] {
			truth := measured[tp] / measured[o.TP]
			t.Logf("tp=%d to %d: %.3f (%.3f to %.3f), measured %.3f", tp, o.TP, o.Speedup, o.SpeedupLow, o.SpeedupHigh, truth)
			switch {
			case o.TP == tp && (o.Speedup != 1 || o.SpeedupHigh != 1):
				t.Error("the source against itself is not exactly 1")
			case math.Abs(o.Speedup/truth-1) > 0.07:
				t.Error("over 7% off")
			case truth < o.SpeedupLow || truth > o.SpeedupHigh || o.SpeedupHigh > 1.15*o.Speedup:
				t.Error("the range misses the truth, or is wider than 15%")
			}
		}
		if l4 := p.Targets[3]; l4.Fits != model.Some(false) || l4.Memory.WeightsFit || l4.Evidence != scenario.Withheld {
			t.Errorf("65 GB of weights fit in 24: %+v", l4)
		}
	}
}

// Were the fitted device projected with the calibration and a device of another family without,
// the difference would pass for a speed-up. There and back would then not give 1.
func TestProjectTreatsBothSidesAlike(t *testing.T) {
	t.Parallel()
	run := []string{need.Shared(t, "data/steps/h100/chunk-1024.log.gz"), "-m", "qwen2.5-32b", "-w", "fp8", "--kv-bits", "fp8", "--scheduling", "sync"}
	there := resultOf[scenario.Projection](t, 0, append([]string{"project", "-d", "h100-sxm", "--to", "b200"}, run...)...)
	fit := filepath.Join(t.TempDir(), "fit.json")
	if out, err := exec.Command("stepcheck", append([]string{"calibrate", "-d", "h100-sxm", "--out", fit}, run...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	back := resultOf[scenario.Projection](t, 0, append([]string{"project", "-d", "b200", "--to", "h100-sxm", "--calibration", fit}, run...)...)
	if product := there.Targets[0].Speedup * back.Targets[0].Speedup; math.Abs(product-1) > 1e-6 {
		t.Errorf("there and back is a speed-up of %g", product)
	}
}

// BenchmarkProject times a projection onto twenty targets, calibration included, by turns
// with a replay of the same 730 MB log.
//
//	go test ./cmd/stepcheck -run '^$' -bench Project -benchtime 3x
func BenchmarkProject(b *testing.B) {
	r := newReplayBench(b)
	r.save(b, "text")
	args := append([]string{"project"}, r.command(r.path("text")).Args[2:]...)
	args[len(args)-1] = r.path("projection") // in place of the replay's folder
	for _, device := range []string{"a100-sxm-80", "h100-sxm", "h200", "b200", "mi300x"} {
		for _, tp := range []string{"1", "2", "4", "8"} {
			args = append(args, "--to", device+",tp="+tp)
		}
	}
	var replays, projections float64
	for b.Loop() {
		replays += timed(b, r.command(r.path("text")))
		projections += timed(b, exec.Command(r.program, args...))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(projections/float64(b.N), "project-s")
	b.ReportMetric(projections/replays, "x-replay")
}

// A pipeline's steps take as long either way, but stages that take turns keep each device waiting for half of them.
func TestStagesThatTakeTurnsCostTwice(t *testing.T) {
	log := filepath.Join(need.Root(t), "testdata", "sample", "chat.jsonl.gz")
	got := resultOf[struct {
		Targets []struct {
			Rate float64 `json:"tokens_per_s_per_gpu"`
		}
	}](t, 0, "project", log, "--to", "pp=2,server-version=0.21,0.32").Targets
	between(t, "overlapping over taking turns", model.Some(got[1].Rate/got[0].Rate), 1.9, 2.1)
}
