package suite_test

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/report/check"
	"stepcheck/testdata/need"
)

func pct(v check.Percent) *check.Percent { return &v }

func load(t *testing.T, text string, flags suite.Flags) ([]suite.Run, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	if err := os.WriteFile("suite.yaml", []byte(text), 0o666); err != nil {
		t.Fatal(err)
	}
	return suite.Load("suite.yaml", flags)
}

func TestVersion1OpensWhole(t *testing.T) {
	dir := filepath.Join(need.Root(t), "testdata", "compat")
	in := func(name string) string { return filepath.Join(dir, name) }
	got, err := suite.Load(in("suite-v1.yaml"), suite.Flags{})
	if err != nil {
		t.Fatal(err)
	}
	l4, defaultLimits := model.Spec{Device: "l4"}, check.Limits{MaxMAPE: pct(10)}
	want := []suite.Run{{
		Name: "built-in", Log: suite.Paths{in("part1.log"), in("part2.log")}, Informational: true,
		Flags: suite.Flags{
			Deploy: model.Spec{
				Model: in("config.json"), Device: "l4", TP: 2, WeightBits: "8", KVBits: "fp8",
				ExpertParallel: model.Some(true), Scheduling: "sync", Eager: model.Some(false),
			},
			Input:     input.Flags{Format: "scheduler", Clock: "wall", Where: "phase=decode", Warmup: 5, Strict: true},
			PerfModel: perfmodel.Flags{Calibration: in("calibration.json")},
		},
		Limits: check.Limits{MaxMAPE: pct(1), MaxBias: pct(2), MaxP95: pct(3), MinScored: pct(4), MinSteps: new(5), Tolerance: pct(6)},
	}, {
		Name: "own.csv", Log: suite.Paths{in("own.csv")}, Limits: defaultLimits,
		Flags: suite.Flags{Deploy: l4, Input: input.Flags{Map: "context=c,tokens=t,time_ms=ms", Warmup: 2}, PerfModel: perfmodel.Flags{Ideal: true}},
	}, {
		Name: "own.txt", Log: suite.Paths{in("own.txt")}, Limits: defaultLimits,
		Flags: suite.Flags{
			Deploy: model.Spec{Model: "./config.json", Device: "l4"}, Sample: 200,
			Input: input.Flags{Pattern: `(?<context>\d+) (?<tokens>\d+) (?<time_ms>\S+)`, Warmup: 2},
			PerfModel: perfmodel.Flags{
				Command: "./model {context} {tokens} {hbm}", Set: map[string]string{"hbm": "4000"}, ResultPattern: `time (\S+)`,
				Timeout: 5 * time.Second, Jobs: 3, Cache: in("answers"), ModelVersion: "v7",
			},
		},
	}, {
		Name: "own.csv #2", Log: suite.Paths{in("own.csv")}, Limits: defaultLimits,
		Flags: suite.Flags{Deploy: l4, Input: input.Flags{Warmup: 2}, PerfModel: perfmodel.Flags{Worker: "./worker"}},
	}}
	for i := range want {
		want[i].PerfModel = want[i].PerfModel.RelativeTo(dir)
		if len(got) != len(want) || !reflect.DeepEqual(got[i], want[i]) {
			t.Errorf("run %d of %d is\n%+v, want\n%+v", i, len(got), got[i], want[i])
		}
	}
}

func TestAFlagsProjectorReplacesTheSuites(t *testing.T) {
	const text = "runs: [{log: a, tp: 2, command: theirs, set: {a: 1, b: 1}}]"
	runs, err := load(t, text, suite.Flags{PerfModel: perfmodel.Flags{Ideal: true}, Deploy: model.Spec{TP: 4}})
	if err != nil || !reflect.DeepEqual(runs[0].PerfModel, perfmodel.Flags{Ideal: true}) || runs[0].Deploy.TP != 4 {
		t.Errorf("%+v, error %v", runs, err)
	}
	runs, err = load(t, text, suite.Flags{PerfModel: perfmodel.Flags{Worker: "mine", Set: map[string]string{"b": "2"}}})
	if want := (perfmodel.Flags{Worker: "mine", Set: map[string]string{"a": "1", "b": "2"}}); err != nil || !reflect.DeepEqual(runs[0].PerfModel, want) {
		t.Errorf("%+v, error %v", runs, err)
	}
}

func TestBadSuites(t *testing.T) {
	for text, want := range map[string]string{
		"schema: stepcheck.suite/2\nruns: [{log: a, new: 1}]": "newer release",
		"runs: []":                                     "no runs",
		"runs:\n- {log: a}\n-\n":                       "run 2 names no log",
		"runs: [{model: a}]":                           "run 1 names no log",
		"runs:\n- {log: a, max-map: 3}":                `line 2: unknown key "max-map"; did you mean "max-mape"?`,
		"runs:\n- {log: a, max-mape: .nan}":            "line 2: expected a percentage",
		"runs:\n- log: a\n  max-mape: 7,5":             "line 3: expected a percentage",
		"runs:\n- {log: a, min-scored: 101}":           "run a: min-scored cannot be over 100",
		"runs:\n- {log: a, timeout: 30}":               "a duration such as 30s",
		"runs: [{log: a, ideal: true, worker: b}]":     "--ideal and --worker each choose",
		"runs: [{log: a, name: x}, {log: b, name: x}]": `two runs have the name "x"`,
	} {
		if _, err := load(t, text, suite.Flags{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: error %v, want %q", text, err, want)
		}
	}
}

func TestAWrittenSuiteLoads(t *testing.T) {
	run := suite.Run{Name: "no", Log: suite.Paths{"true"}, Limits: check.Limits{MaxBias: pct(0)}}
	run.Deploy = model.Spec{WeightBits: "8", Eager: model.Some(false)}
	var file bytes.Buffer
	if err := suite.Write(&file, []suite.Run{run}); err != nil {
		t.Fatal(err)
	}
	run.PerfModel = run.PerfModel.RelativeTo(".")
	if got, err := load(t, file.String(), suite.Flags{}); err != nil || !reflect.DeepEqual(got, []suite.Run{run}) {
		t.Errorf("%s\nloads as %+v, error %v", &file, got, err)
	}
}
