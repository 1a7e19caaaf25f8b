package recorder_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/testdata/need"
)

// play runs a scenario of testdata/engine.py, which fails if the recorder changes
// what the scheduler takes or returns, or lets an error of its own out.
func play(t testing.TB, scenario string, env ...string) (logs []string, stdout, stderr string) {
	t.Helper()
	dir := t.TempDir()
	_, err := recorder.Write(dir, true)
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), need.Python(t), "-B", "testdata/engine.py", scenario)
	cmd.Env = append(os.Environ(), "PYTHONPATH="+dir, recorder.FolderVariable+"=", "STEPCHECK_DEVICE=", "STEPCHECK_LOG_FILES=", "STEPCHECK_LOG_FREE=1")
	cmd.Env = append(cmd.Env, env...)
	var out, said bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &said
	if err := cmd.Run(); err != nil {
		t.Fatalf("%v\n%s", err, &said)
	}
	logs, _ = filepath.Glob(filepath.Join(dir, recorder.Logs))
	return logs, out.String(), said.String()
}

// read returns the only log's steps as text, with times in ms from the start of the scenario.
func read(t *testing.T, logs []string) (model.Run, []string) {
	t.Helper()
	if len(logs) != 1 {
		t.Fatalf("logs: %q", logs)
	}
	run, steps := readSteps(t, logs[0])
	return run, lo.Map(steps, func(s model.Step, _ int) string {
		return fmt.Sprintf("engine %d at %.0f for %.2f queue %d %q %v",
			s.Engine, (s.Start.Value-1e9)*1000, s.Seconds*1000, s.Queue.Value, s.IDs, s.Batch)
	})
}

// readSteps fails on any warning, such as that of a missing header.
func readSteps(t *testing.T, path string) (run model.Run, steps []model.Step) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	r, err := parse.NewReader(bytes.NewReader(data), parse.Options{Warn: func(w model.Warning) error { return errors.New(w.String()) }})
	for err == nil {
		var s model.Step
		err = r.Read(&s)
		if err == nil {
			steps = append(steps, s)
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return r.Run(), steps
}

func TestSyncSteps(t *testing.T) {
	logs, _, stderr := play(t, "synchronous")
	run, steps := read(t, logs)
	want := []string{
		// 1 ms to schedule, the device's time, and 2 ms to process the output.
		`engine 0 at 0 for 53.00 queue 7 ["a"] [{16 100 false}]`,
		// After an empty step of 13 ms and 5 s of idling.
		`engine 0 at 5066 for 23.00 queue 7 ["a" "last chunk" "drafts" "preempted" "b\"\n"] ` +
			`[{116 1 true} {40 1 false} {9 3 true} {0 30 false} {0 1 false}]`,
	}
	if !slices.Equal(steps, want) || strings.Contains(stderr, "warning") {
		t.Errorf("got\n%s\nwant\n%s\n%s", strings.Join(steps, "\n"), strings.Join(want, "\n"), stderr)
	}
	spec := model.Spec{
		Model: `org/"naïve"`, Config: []byte(`{"hidden_size":8,"limit":null,"type":"<class 'int'>"}`), Device: "AMD Instinct MI300X",
		TP: 2, PP: 1, DP: 1, DType: "bfloat16", WeightBits: "fp8", Scheduling: "sync", Eager: model.Some(false), TokenBudget: 2048, MaxRequests: 64,
		ServerVersion: "0.32.0", BlockSize: 16, NumGPUBlocks: 900,
	}
	if !reflect.DeepEqual(run.Spec, spec) {
		t.Errorf("header: got %+v, want %+v", run.Spec, spec)
	}
}

func TestAsyncSteps(t *testing.T) {
	logs, _, _ := play(t, "asynchronous")
	run, steps := read(t, logs)
	want := []string{
		// Outputs arrive at 50, 60 and 71 ms. Nothing overlaps the 2 ms in which the last is processed.
		`engine 3 at 0 for 50.00 queue 7 ["a"] [{0 100 false}]`,
		`engine 3 at 50 for 10.00 queue 7 ["a"] [{100 1 true}]`,
		`engine 3 at 60 for 13.00 queue 7 ["a"] [{101 1 true}]`,
		`engine 3 at 5075 for 33.00 queue 7 ["b"] [{0 5 false}]`,
	}
	if !slices.Equal(steps, want) || run.Spec.Scheduling != "async" || !strings.HasSuffix(logs[0], "-engine3.jsonl") {
		t.Errorf("%s, %s: got\n%s\nwant\n%s", logs[0], run.Spec.Scheduling, strings.Join(steps, "\n"), strings.Join(want, "\n"))
	}
}

func TestWarnsOnceAndKeepsWhatItHas(t *testing.T) {
	for scenario, cause := range map[string]string{
		"changed_interface": "scheduled_cached_reqs",
		"changed_request":   "without their prefixes",
		"unlisted_request":  "does not list every",
		"full_disk":         "No space left",
		"filling_disk":      "has only 3 MiB free",
		"endless_steps":     "never end",
		"spread_contexts":   "context parallelism",
		"one_process":       "--distributed-executor-backend mp",
	} {
		t.Run(scenario, func(t *testing.T) {
			logs, _, stderr := play(t, scenario)
			if _, steps := read(t, logs); len(steps) != 1 || strings.Count(stderr, "warning") != 1 || !strings.Contains(stderr, cause) {
				t.Errorf("%d steps, and it said:\n%s", len(steps), stderr)
			}
		})
	}
}

func TestServerRunsWithoutALog(t *testing.T) {
	for _, c := range []struct{ scenario, env, cause string }{
		{"unwritable_folder", "", "NotADirectoryError"},
		{"hundred_steps", "STEPCHECK_LOG_BYTES=64k", "STEPCHECK_LOG_BYTES must be a whole number"},
		{"hundred_steps", "STEPCHECK_LOG_FREE=9000000000000000000", "lower STEPCHECK_LOG_FREE"},
		{"old_v0", "", "this is vLLM 0.10.0, and the recorder needs 0.11.1 or later"},
		{"old_v1", "", "this is vLLM 0.11.0, and the recorder needs 0.11.1 or later"},
		{"plugin_on_old_vllm", "", "needs 0.35 or later"},
		{"plugin_without_timing", "", "--enable-logging-iteration-details"},
	} {
		logs, _, stderr := play(t, c.scenario, strings.Fields(c.env)...)
		if len(logs) > 0 || strings.Count(stderr, "warning: not recording") != 1 || !strings.Contains(stderr, c.cause) {
			t.Errorf("%s: logs %q, and it said:\n%s", c.scenario, logs, stderr)
		}
	}
}

func TestArrivalsPreemptionsAndSpeculation(t *testing.T) {
	logs, _, _ := play(t, "full_cache")
	run, steps := readSteps(t, logs[0])
	got := lo.Map(steps, func(s model.Step, _ int) string { return fmt.Sprint(s.KVUsage.Value, s.Preempted, len(s.Arrivals)) })
	// The preemption came in a step without a batch, and the resumed request does not arrive again.
	if want := []string{"0.5 [] 2", `1 [b"] 0`, "1 [] 0"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if want := []model.Arrival{{ID: "a", At: 1e9 - 0.25}, {ID: `b"`, At: 1e9 - 0.125}}; !slices.Equal(steps[0].Arrivals, want) {
		t.Errorf("arrivals: got %v, want %v", steps[0].Arrivals, want)
	}
	if s := run.Spec; s.SpeculativeTokens.Value != 3 || s.SpeculativeMethod != "eagle3" || s.DraftModel != "org/head" {
		t.Errorf("header: %+v", s)
	}
}

// contexts returns the context of each step's one request. Each part must open by itself.
func contexts(t *testing.T, logs []string) (all []int) {
	t.Helper()
	for _, log := range logs {
		_, steps := readSteps(t, log)
		for _, s := range steps {
			all = append(all, s.Batch[0].Context)
		}
	}
	return all
}

func TestRotation(t *testing.T) {
	all, _, _ := play(t, "hundred_steps", "STEPCHECK_LOG_BYTES=1000")
	if got := contexts(t, all); len(all) <= 20 || !slices.Equal(got, lo.RangeFrom(1, 100)) {
		t.Errorf("%d parts hold %v", len(all), got)
	}
	for _, part := range all {
		info, err := os.Stat(part)
		if err != nil || info.Size() > 1000 {
			t.Errorf("%s: %v, %v", part, info, err)
		}
	}
	kept, _, _ := play(t, "hundred_steps", "STEPCHECK_LOG_BYTES=1000", "STEPCHECK_LOG_FILES=3")
	if got := contexts(t, kept); !slices.Equal(got, contexts(t, all[len(all)-3:])) {
		t.Errorf("%q hold %v, which are not the last three parts", kept, got)
	}
	tiny, _, _ := play(t, "hundred_steps", "STEPCHECK_LOG_BYTES=1", "STEPCHECK_LOG_FILES=1")
	if got := contexts(t, tiny); !slices.Equal(got, []int{100}) {
		t.Errorf("a part smaller than a step holds %v", got)
	}
}

func TestHeaderIsWrittenAgainAfterCopytruncate(t *testing.T) {
	logs, _, _ := play(t, "copytruncate")
	if got := contexts(t, logs); !slices.Equal(got, lo.RangeFrom(51, 50)) {
		t.Errorf("got %v", got)
	}
}

func TestPlugin(t *testing.T) {
	logs, _, stderr := play(t, "plugin")
	run, steps := readSteps(t, logs[0])
	got := lo.Map(steps, func(s model.Step, _ int) string { return fmt.Sprint(s.Engine, s.Seconds, s.Batch) })
	if want := []string{"2 0.0245 [{16 100 false}]", "2 0.00525 [{116 1 true}]"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q\n%s", got, want, stderr)
	}
	if run.Format != "vllm-records" || run.Detail != model.DetailTotals || run.Spec.TP != 2 || run.Spec.NumGPUBlocks != 0 {
		t.Errorf("run: %+v", run)
	}
	logs, _, _ = play(t, "plugin_beside_scheduler")
	if len(logs) > 0 {
		t.Errorf("with the scheduler recording, the plug-in wrote %q too", logs)
	}
}

func TestSchedulersOwnErrorPassesThrough(t *testing.T) {
	if _, _, stderr := play(t, "scheduler_fails"); strings.Contains(stderr, "warning") {
		t.Error(stderr)
	}
}

// BenchmarkStep reports what the recorder adds to a step of 64 requests, with its
// write to the file, beside the same loop without it.
func BenchmarkStep(b *testing.B) {
	var bare, recorded float64
	for b.Loop() {
		var without, with float64
		_, stdout, _ := play(b, "cost")
		if _, err := fmt.Sscan(stdout, &without, &with); err != nil {
			b.Fatal(err)
		}
		bare, recorded = bare+without, recorded+with
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bare/float64(b.N), "bare-us/step")
	b.ReportMetric((recorded-bare)/float64(b.N), "added-us/step")
	b.ReportMetric((recorded-bare)/float64(b.N)/50, "x-50us-budget")
}
