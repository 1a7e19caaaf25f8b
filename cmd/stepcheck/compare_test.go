package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/report/compare"
	"stepcheck/testdata/need"
)

// outputOf runs stepcheck, and returns what it prints.
func outputOf(t *testing.T, wantStatus int, args ...string) string {
	t.Helper()
	var stdout, stderr bytes.Buffer
	args = append([]string{"stepcheck"}, args...)
	if status := program().Run(t.Context(), &cli.Env{Args: args, Stdout: &stdout, Stderr: &stderr}); status != wantStatus {
		t.Fatalf("%v: exit status %d, want %d\n%s", args, status, wantStatus, &stderr)
	}
	return stdout.String()
}

// resultOf runs stepcheck with --json and no files, and decodes what it prints.
func resultOf[T any](t *testing.T, wantStatus int, args ...string) (result T) {
	t.Helper()
	output := outputOf(t, wantStatus, append(args, "--json", "--no-files")...)
	if err := json.Unmarshal([]byte(output), &result); err != nil {
		t.Fatal(err)
	}
	return result
}

// slowed writes a copy of a log in which the chosen steps take 8% longer.
func slowed(t *testing.T, path string, chosen func(model.Totals) bool) string {
	t.Helper()
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	data, err := os.ReadFile(path)
	must(err)
	reader, err := parse.NewReader(bytes.NewReader(data), parse.Options{})
	must(err)
	var copied bytes.Buffer
	writer, err := parse.NewWriter(&copied, reader.Run(), "jsonl")
	must(err)
	var step model.Step
	for err = reader.Read(&step); !errors.Is(err, io.EOF); err = reader.Read(&step) {
		must(err)
		if chosen(step.Batch.Totals()) {
			step.Seconds *= 1.08
		}
		must(writer.Write(&step))
	}
	must(writer.Flush())
	path = filepath.Join(t.TempDir(), "slowed.jsonl")
	must(os.WriteFile(path, copied.Bytes(), 0o666))
	return path
}

func between(t *testing.T, what string, got model.Optional[float64], low, high float64) {
	t.Helper()
	if !got.Known || got.Value < low || got.Value > high {
		t.Errorf("%s is %v, want %g to %g", what, got, low, high)
	}
}

// The two runs are one deployment under two token budgets, so comparable steps take as long.
func TestCompareMeasuredRuns(t *testing.T) {
	t.Parallel()
	a, b := need.Shared(t, "data/steps/h100/chunk-1024.log.gz"), need.Shared(t, "data/steps/h100/chunk-512.log.gz")

	c := resultOf[compare.Comparison](t, 0, "compare", a, b, "--max-slowdown", "3")
	between(t, "decode", c.Phases["decode"].SlowdownPct, -1, 1)
	between(t, "mixed", c.Phases["mixed"].SlowdownPct, -2, 2)

	c = resultOf[compare.Comparison](t, 1, "compare", a, slowed(t, b, func(model.Totals) bool { return true }), "--max-slowdown", "3")
	between(t, "all, slowed", c.SlowdownPct, 7, 9)
	between(t, "decode, slowed", c.Phases["decode"].SlowdownPct, 7, 9)

	large := slowed(t, b, func(t model.Totals) bool { return t.Phase() == model.Decode && t.Decodes >= 12 })
	c = resultOf[compare.Comparison](t, 1, "compare", a, large, "--max-slowdown", "5")
	between(t, "all, with large decodes slowed", c.SlowdownPct, -1, 5)
	for _, size := range c.Phases["decode"].Sizes {
		if size.Min >= 12 && size.Compared >= 100 {
			between(t, fmt.Sprint("decodes from ", size.Min), size.SlowdownPct, 6, 10)
		} else if size.Compared >= 100 {
			between(t, fmt.Sprint("decodes from ", size.Min), size.SlowdownPct, -2, 2)
		}
	}
}

// The two runs serve the same requests, so their difference is all speed.
func TestCompareFindsNoWorkloadInTheSameRequests(t *testing.T) {
	t.Parallel()
	c := resultOf[compare.Comparison](t, 0, "compare", need.Shared(t, "data/steps/b300-dense/tp2.csv"), need.Shared(t, "data/steps/b300-dense/tp4.csv"),
		"--where", "segment=real", "-m", "qwen3-32b", "-d", "b300", "-g", "2", "--b-tp", "4")
	const measured = 100 * (60.06/92.16 - 1)
	between(t, "the slowdown", c.SlowdownPct, measured-2, measured+2)
	between(t, "what the model expects", c.ExpectedPct, measured-6, measured+6)
}
