//go:build linux

package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// writeDefaultLog writes so many days of vLLM's lines of statistics, under a load that comes and goes.
// It holds none of it, since a child's peak memory counts from its parent's.
func writeDefaultLog(b *testing.B, path string, days int) {
	file, err := os.Create(path)
	mustWork(b, err)
	for i := range days * 8640 {
		at, running := time.Date(2026, 3, 1, 0, 0, 10*i, 0, time.UTC), 4+i%97/8
		fmt.Fprintf(file, "INFO %s [loggers.py:335] Engine 000: Avg prompt throughput: %d.0 tokens/s, Avg generation throughput: %d.0 tokens/s, "+
			"Running: %d reqs, Waiting: 0 reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: 0.0%%\n", at.Format("01-02 15:04:05"), 300*running, 60*running, running, 0.4*float64(running))
	}
	mustWork(b, file.Close())
}

// BenchmarkVerbs gives the CPU time and the peak memory of each verb, at a usual size and at ten times that.
func BenchmarkVerbs(b *testing.B) {
	stepload := filepath.Join(b.TempDir(), "stepload")
	mustWork(b, exec.Command("go", "build", "-o", stepload, "../stepload").Run())
	for _, size := range []int{1, 10} {
		dir := b.TempDir()
		writeDefaultLog(b, filepath.Join(dir, "server.log"), size)
		const server = " -m qwen3-14b -d h200"
		for _, line := range []string{
			fmt.Sprintf("simulate%s --rate 5 -n %d --prompt-tokens exp:1500,12000 --output-tokens 50-400 -o run", server, 3000*size),
			"replay run/steps.jsonl", "check run/steps.jsonl", "compare run/steps.jsonl run/steps.jsonl", "diagnose run/steps.jsonl",
			"calibrate run/steps.jsonl --out fit.json", "convert run/steps.jsonl -o copy.jsonl", "project run/steps.jsonl --to b200 --to tp=2",
			"whatif run/steps.jsonl --to max-num-batched-tokens=512,2048", "plan run/steps.jsonl --gpus 4 --objective ttft=1s,tpot=30ms",
			"replay server.log -o windows" + server, "whatif server.log --to load=2x -o windows-whatif" + server,
		} {
			args, program := strings.Fields(line), "stepcheck"
			if args[0] == "simulate" {
				program = stepload
			}
			b.Run(fmt.Sprintf("%s %s/%dx", args[0], filepath.Base(args[1]), size), func(b *testing.B) {
				for b.Loop() {
					cmd := exec.Command(program, args...)
					cmd.Dir = dir
					if output, err := cmd.CombinedOutput(); err != nil {
						b.Fatalf("%v: %s", err, output)
					}
					b.ReportMetric((cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds(), "CPU-s")
					b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "MiB")
				}
			})
		}
	}
}
