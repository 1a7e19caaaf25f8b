package main

import (
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stepcheck/testdata/need"
)

// usage runs a program, and returns its CPU-seconds and its peak MiB.
func usage(b *testing.B, program, args string) (seconds, mebibytes float64) {
	command := exec.Command(program, strings.Fields(args)...)
	command.Dir = b.TempDir()
	_, err := command.Output()
	mustWork(b, err)
	state := command.ProcessState
	return (state.UserTime() + state.SystemTime()).Seconds(), float64(state.SysUsage().(*syscall.Rusage).Maxrss) / 1024
}

// BenchmarkPlan gives the CPU time of questions, with their pages, over that of the release for the manual's example.
// It needs the repository's history. If aiconfigurator is installed, two of them go to that as well.
//
//	pip install aiconfigurator==0.12.0
//	go test ./cmd/stepcheck -run '^$' -bench 'Plan$' -benchtime 1x
func BenchmarkPlan(b *testing.B) {
	const (
		example = "-m Qwen/Qwen3-32B --on h200 --gpus 8 --prompt-tokens 4000 --output-tokens 500 --objective ttft=1s,tpot=25ms"
		small   = "-m llama-3.1-8b -d h100-sxm --objective ttft=1s,tpot=25ms "
		asked   = "cli default --backend vllm --system h200_sxm --isl 4000 --osl 500 "
	)
	trace, dir := " --trace "+need.Shared(b, "data/traces/mooncake_conversation_2000.jsonl"), b.TempDir()
	build := exec.Command("sh", "-ec", `git archive 9207ba1 | tar -x -C "$0"; cd "$0"; go build -o released ./cmd/stepcheck`, dir)
	build.Dir = need.Root(b)
	timed(b, build)
	peer, noPeer := exec.LookPath("aiconfigurator")
	for _, q := range []struct{ name, args, peerArgs string }{
		{"example", example, asked + "--model-path Qwen/Qwen3-32B --total-gpus 8 --ttft 1000 --tpot 25"},
		{"conversations", small + "--gpus 8 --turns 8 --think exp:10s", ""},
		{"long-pauses", small + "--gpus 1 --turns 4 --think 5m --prompt-tokens 1000", ""},
		{"long-prompts", "-m llama-3.1-70b --on h200 --gpus 8 --prompt-tokens 128000 --output-tokens 1000 --objective ttft=30s,tpot=50ms", ""},
		{"long-outputs", "-m qwen3-30b-a3b --on h200 --gpus 8 --prompt-tokens 1000 --output-tokens exp:8000,30000 --objective ttft=2s,tpot=50ms", ""},
		{"experts", "-m deepseek-v3 --on h200 --gpus 32 --prompt-tokens 4000 --output-tokens 500 --objective ttft=2s,tpot=50ms",
			asked + "--model-path deepseek-ai/DeepSeek-V3 --total-gpus 32 --ttft 2000 --tpot 50"},
		{"trace", "-m llama-3.1-8b --on h200 --gpus 8 --objective ttft=3s,tpot=30ms" + trace, ""},
		{"four-devices", "-m deepseek-r1 --rate 10 --objective ttft=5s,tpot=50ms --on h200,price=3.5 --on b200,price=5.5 --on gb200,price=7 --on mi355x,price=4" + trace, ""},
	} {
		b.Run(q.name, func(b *testing.B) {
			for b.Loop() {
				released, _ := usage(b, filepath.Join(dir, "released"), "plan "+example)
				seconds, mebibytes := usage(b, "stepcheck", "plan "+q.args)
				b.ReportMetric(seconds, "cpu-s")
				b.ReportMetric(seconds/released, "x-released-example")
				b.ReportMetric(mebibytes, "MiB")
				if noPeer == nil && q.peerArgs != "" {
					peerSeconds, _ := usage(b, peer, q.peerArgs)
					b.ReportMetric(seconds/peerSeconds, "x-aiconfigurator")
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
