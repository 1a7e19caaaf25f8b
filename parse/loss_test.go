package parse_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

// checkSubset fails unless every step is one of the original's, with its own time, and in order.
func checkSubset(t *testing.T, d dialect, loss string, got result, original []model.Step) {
	t.Helper()
	for _, step := range got.steps {
		i := slices.IndexFunc(original, func(want model.Step) bool { return d.same(step, want) })
		if i < 0 {
			t.Fatalf("%s: %s is not a step of the log", loss, brief(step))
		}
		original = original[i+1:]
	}
}

func eachDialect(t *testing.T, test func(*testing.T, dialect)) {
	t.Helper()
	for _, d := range dialects() {
		t.Run(d.name, func(t *testing.T) { test(t, d) })
	}
}

func TestWholeLogs(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		steps := traffic(1, 200)
		got := mustRead(t, joinLines(d.lines(steps)), d.options)
		checkSubset(t, d, "no loss", got, steps)
		if len(got.steps) != len(steps)-d.late || len(got.warnings) != d.late || got.run.Format != d.name || got.run.Detail != d.detail {
			t.Errorf("%d steps of %+v, with warnings %v", len(got.steps), got.run, got.warnings)
		}
	})
}

func TestAnyLineDeleted(t *testing.T) {
	long(t)
	eachDialect(t, func(t *testing.T, d dialect) {
		for seed := range uint64(4) {
			steps := traffic(seed, 20)
			lines := d.lines(steps)
			for i := 1; i < len(lines); i++ {
				got := mustRead(t, joinLines(slices.Delete(slices.Clone(lines), i, i+1)), d.options)
				loss := fmt.Sprintf("seed %d without line %d", seed, i+1)
				checkSubset(t, d, loss, got, steps)
				if len(got.steps) < len(steps)-d.late-2 {
					t.Fatalf("%s: only %d steps are left", loss, len(got.steps))
				}
				// A format with several lines to a step always shows the loss, and counts it once.
				if len(lines) > len(steps)+1 && len(got.steps)+got.run.Skipped != len(steps) {
					t.Fatalf("%s: %d steps and %d skipped: %v", loss, len(got.steps), got.run.Skipped, got.warnings)
				}
			}
		}
	})
}

func TestCutAtAnyByte(t *testing.T) {
	long(t)
	eachDialect(t, func(t *testing.T, d dialect) {
		steps := traffic(5, 4)
		log := joinLines(d.lines(steps))
		clock := mustRead(t, log, d.options).run.Clock
		for i := range log {
			for loss, part := range map[string]string{"before": log[:i], "from": log[i:]} {
				got := read(part, d.options)
				// A table cannot show whether it was saved without a newline or cut, and says so.
				if strings.Contains(fmt.Sprint(got.warnings), "the row is used, but") {
					got.steps = got.steps[:max(0, len(got.steps)-1)]
				}
				// So short a log may show only another of its timers, which the run then names.
				if got.run.Clock == clock {
					checkSubset(t, d, fmt.Sprint(loss, " byte ", i), got, steps)
				}
			}
		}
	})
}

// Two engines of two ranks each write to one file, and a container runtime splits some of the lines.
func TestLineDeletedAmongProcesses(t *testing.T) {
	d := dialects()[0]
	engines := [][]model.Step{traffic(6, 5), traffic(7, 5)}
	var lines []string
	for i := range 100 {
		for process := range 4 {
			engine, rank := process/2, process%2
			own := schedulerLines(engines[engine])
			if at := i - process; at >= 0 && at < len(own) {
				line := fmt.Sprintf("(Worker_DP%d_TP%d pid=%d) INFO 08-25 10:31:19 [runner.py:9] %s", engine, rank, process, own[at])
				if (i+process)%3 == 0 {
					lines = append(lines, "2025-08-25T10:31:19.5Z stdout P "+line[:len(line)-1])
					line = line[len(line)-1:]
				}
				lines = append(lines, "2025-08-25T10:31:19.5Z stdout F "+line)
			}
		}
	}
	for i := range lines {
		got := mustRead(t, joinLines(slices.Delete(slices.Clone(lines), i, i+1)), d.options)
		for engine, steps := range engines {
			var own result
			for _, step := range got.steps {
				if step.Engine == engine {
					step.Engine = 0
					own.steps = append(own.steps, step)
				}
			}
			checkSubset(t, d, fmt.Sprintf("engine %d without line %d", engine, i+1), own, steps)
			if len(own.steps) < len(steps)-1 {
				t.Fatalf("engine %d without line %d: only %s", engine, i+1, own.brief())
			}
		}
	}
}

// Losing whole steps' worth of lines can leave a block well formed. The contexts then show it.
func TestManyLinesLost(t *testing.T) {
	var steps []model.Step
	for i := range 20 {
		batch := model.Batch{model.NewRequest(100+i, 1), model.NewRequest(200+i, 1)}
		steps = append(steps, model.Step{IDs: []string{"a", "b"}, Batch: batch, Seconds: float64(i+1) / 1e3})
	}
	lines := schedulerLines(steps)
	const perStep, step12 = 8, 1 + 12*8
	for lostFrom, want := range map[int]string{step12: "gap in the log", step12 + 4: "damaged step", step12 + 7: "gap in the log"} {
		got := mustRead(t, joinLines(slices.Delete(slices.Clone(lines), lostFrom, lostFrom+perStep)), parse.Options{})
		if len(got.warnings) != 1 || got.warnings[0].Kind != want || strings.Contains(got.brief(), "112+1 213+1") {
			t.Errorf("a loss from line %d gives %s with warnings %v; want %q", lostFrom+1, got.brief(), got.warnings, want)
		}
	}
}
