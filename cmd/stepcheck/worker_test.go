package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model/human"
	"stepcheck/report/check"
	"stepcheck/testdata/need"
)

const numpyModel = `
import argparse
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("-c")
parser.add_argument("-t")
args = parser.parse_args()
context, tokens = (np.array(text.split(), dtype=float) for text in (args.c, args.t))
print("total time:", 0.0155 + 1e-7 * context.sum() + 1.7e-4 * tokens.sum())
`

// BenchmarkWorker scores a measured log with one script that imports NumPy: all of it under
// the worker, start-up included, and its first 200 steps with a process for each.
func BenchmarkWorker(b *testing.B) {
	need.Python(b, "numpy")
	log := need.Shared(b, "data/steps/a6000/chunk-1024-2.log.gz")
	script := filepath.Join(b.TempDir(), "model.py")
	if err := os.WriteFile(script, []byte(numpyModel), 0o666); err != nil {
		b.Fatal(err)
	}
	template := human.Quote([]string{"python3", script}) + " -c {context} -t {tokens}"
	var command, worker pace
	for b.Loop() {
		command.check(b, log, "--command", template, "--where", "step=..199")
		worker.check(b, log, "--worker", template)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(command.perSecond(), "command-steps/s")
	b.ReportMetric(worker.perSecond(), "worker-steps/s")
	b.ReportMetric(worker.perSecond()/command.perSecond(), "worker/command")
}

// A pace is steps scored, and the wall time that they took.
type pace struct {
	steps int
	took  time.Duration
}

func (p *pace) check(b *testing.B, args ...string) {
	b.Helper()
	var stdout, stderr bytes.Buffer
	start := time.Now()
	status := program().Run(b.Context(), &cli.Env{Args: append([]string{"stepcheck", "check", "--json"}, args...), Stdout: &stdout, Stderr: &stderr})
	p.took += time.Since(start)
	var report check.Report
	if err := json.Unmarshal(stdout.Bytes(), &report); status != 0 || err != nil {
		b.Fatalf("exit status %d, error %v\n%s", status, err, &stderr)
	}
	p.steps += report.Runs[0].Groups[0].Count
}

func (p *pace) perSecond() float64 { return float64(p.steps) / p.took.Seconds() }
