package main

import (
	"math"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// At the rate of a plan for a log's own arrivals, whatif must find the same latencies.
func TestPlanAgreesWithWhatif(t *testing.T) {
	log := filepath.Join(need.Root(t), "testdata", "sample", "synthetic.log.gz")
	plans := resultOf[struct {
		Plans []struct {
			Target  string
			TPOT    float64 `json:"tpot_ms"`
			Confirm string  `json:"confirm_command"`
		}
	}](t, 0, "plan", log, "--on", "h200", "--gpus", "2", "--arrival", "trace", "--objective", "tpot=15ms", "--max-num-batched-tokens", "1024").Plans
	speed := regexp.MustCompile(`--speed (\S+)`).FindStringSubmatch(plans[0].Confirm)[1]
	served := resultOf[struct {
		Targets []struct {
			TPOT float64 `json:"p90_tpot_ms"`
		}
	}](t, 0, "whatif", log, "--to", plans[0].Target+",load="+speed+"x").Targets[0]
	if !(math.Abs(served.TPOT/plans[0].TPOT-1) < 0.005) || served.TPOT > 15.05 {
		t.Errorf("%s: a p90 TPOT of %g ms in plan, and %g ms in whatif", plans[0].Target, plans[0].TPOT, served.TPOT)
	}
}

func cpuSeconds(b *testing.B, program, args string) (float64, []byte) {
	command := exec.Command(program, strings.Fields(args)...)
	command.Dir = b.TempDir()
	output, err := command.Output()
	mustWork(b, err)
	return (command.ProcessState.UserTime() + command.ProcessState.SystemTime()).Seconds(), output
}

// BenchmarkPlan gives plan's CPU time, with its page, as a share of aiconfigurator's for the same question.
//
//	pip install aiconfigurator==0.12.0
//	go test ./cmd/stepcheck -run '^$' -bench Plan -benchtime 1x
func BenchmarkPlan(b *testing.B) {
	peer := need.Program(b, "aiconfigurator")
	var ownS, peerS float64
	for b.Loop() {
		seconds, _ := cpuSeconds(b, peer, "cli default --model-path Qwen/Qwen3-32B --system h200_sxm --total-gpus 8 --isl 4000 --osl 500 --ttft 1000 --tpot 25")
		peerS += seconds
		seconds, _ = cpuSeconds(b, "stepcheck", "plan -m Qwen/Qwen3-32B --on h200 --gpus 8 --prompt-tokens 4000 --output-tokens 500 --objective ttft=1s,tpot=25ms")
		ownS += seconds
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ownS/float64(b.N), "plan-cpu-s")
	b.ReportMetric(peerS/float64(b.N), "aiconfigurator-cpu-s")
	b.ReportMetric(ownS/peerS, "x-aiconfigurator")
}

// BenchmarkSimulatorAgainstRelease gives the steps for each CPU-second of "stepload simulate", as a
// multiple of those of the first release, on plan's workload. It needs the repository's history.
func BenchmarkSimulatorAgainstRelease(b *testing.B) {
	dir := b.TempDir()
	build := exec.Command("sh", "-ec", `go build -o "$0/now" ./cmd/stepload; git archive 8457f16 | tar -x -C "$0"; cd "$0"; go build -o released ./cmd/stepload`, dir)
	build.Dir = need.Root(b)
	timed(b, build)
	stepsPerSecond := func(program string) float64 {
		seconds, output := cpuSeconds(b, filepath.Join(dir, program),
			"simulate -m qwen3-32b -d h200 --tp 4 --prompt-tokens 4000 --output-tokens 500 --rate 3 --requests 100000 --no-files --json")
		steps, err := strconv.ParseFloat(string(regexp.MustCompile(`"steps": (\d+)`).FindSubmatch(output)[1]), 64)
		mustWork(b, err)
		return steps / seconds
	}
	var now, released float64
	for b.Loop() {
		released += stepsPerSecond("released")
		now += stepsPerSecond("now")
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(now/float64(b.N), "steps/cpu-s")
	b.ReportMetric(now/released, "x-released")
}
