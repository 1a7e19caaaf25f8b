package check_test

import (
	"bytes"
	"encoding/xml"
	"errors"
	"math"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/benchmarks"
	"stepcheck/report/check"
)

// A part is so many identical steps of 1 s, projected at ratio. A ratio of 0 fails, and -1 is unsampled.
type part struct {
	steps int
	batch model.Batch
	ratio float64
}

func decodes(steps int, ratio float64) part {
	return part{steps, model.Batch{model.NewRequest(9, 1)}, ratio}
}

func mixed(steps, tokens int, ratio float64) part {
	return part{steps, model.Batch{model.NewRequest(9, 1), model.NewRequest(0, tokens)}, ratio}
}

func score(parts ...part) check.Score { return scoreTimed(1, parts...) }

func scoreTimed(seconds float64, parts ...part) check.Score {
	scorer := check.NewScorer()
	for _, p := range parts {
		r := projector.Result{Step: model.Step{Batch: p.batch, Seconds: seconds}, Estimate: model.Estimate{Seconds: p.ratio}, Unsampled: p.ratio < 0}
		if p.ratio == 0 {
			r.Err = errors.New("failed")
		}
		for range p.steps {
			_ = scorer.Add(&r)
		}
	}
	return scorer.Score(model.Run{Name: "a.log"})
}

func named(name string, s check.Score) check.Score {
	s.Name = name
	return s
}

func lines(findings []check.Finding) string {
	var all []string
	for _, f := range findings {
		all = append(all, f.String())
	}
	return strings.Join(all, "\n")
}

func TestLimits(t *testing.T) {
	some := func(pct check.Percent) *check.Percent { return &pct }
	skipping := score(decodes(30, 1), decodes(60, -1))
	skipping.Skipped = 10
	for name, c := range map[string]struct {
		run      check.Run
		outcome  check.Outcome
		failures string
	}{
		"no limits": {check.Run{Score: score(decodes(30, 9))}, check.Unchecked, ""},
		"on the limit": {
			check.Run{Score: score(decodes(30, 1.1)), Limits: check.Limits{MaxMAPE: some(10), MaxBias: some(10), MaxP95: some(10)}}, check.Passed, ""},
		"just over": {
			check.Run{Score: score(decodes(3, 1.1002)), Limits: check.Limits{MaxMAPE: some(10)}}, check.Failed,
			"all: MAPE 10.02% is over the limit of 10%"},
		"biases that cancel": {
			check.Run{Score: score(decodes(90, 1.1), mixed(30, 99, 0.7)), Limits: check.Limits{MaxBias: some(5)}}, check.Failed,
			"decode: bias 10.0% is over the limit of 5%\nmixed: bias -30.0% is over the limit of 5%"},
		"a tail": {
			check.Run{Score: score(decodes(90, 1), decodes(10, 1.5)), Limits: check.Limits{MaxMAPE: some(6), MaxP95: some(20)}}, check.Failed,
			"all: p95 error 50.0% is over the limit of 20%\ndecode: p95 error 50.0% is over the limit of 20%"},
		"too few to judge": {
			check.Run{Score: score(decodes(900, 1), mixed(19, 99, 2)), Limits: check.Limits{MaxMAPE: some(5)}}, check.Passed, ""},
		"few in the sample, and enough in the log": {
			check.Run{Score: score(decodes(900, 1), mixed(3, 99, 2), mixed(17, 99, -1)), Limits: check.Limits{MaxMAPE: some(5)}}, check.Failed,
			"mixed: MAPE 100.0% is over the limit of 5%"},
		"just enough": {
			check.Run{Score: score(decodes(900, 1), mixed(20, 99, 2)), Limits: check.Limits{MaxMAPE: some(5)}}, check.Failed,
			"mixed: MAPE 100.0% is over the limit of 5%"},
		"a phase that always fails": {
			check.Run{Score: score(decodes(980, 1), mixed(20, 99, 0)), Limits: check.Limits{MinScored: some(95)}}, check.Failed,
			"mixed: 0.0% of steps were scored, under the limit of 95%"},
		"failures allowed for": {
			check.Run{Score: score(decodes(99, 1), decodes(1, 0)), Limits: check.Limits{MinScored: some(99)}}, check.Passed, ""},
		"skipped counts, unsampled does not": {
			check.Run{Score: skipping, Limits: check.Limits{MinScored: some(95)}}, check.Failed,
			"all: 90.0% of steps were scored, under the limit of 95%"},
		"failures not allowed for": {
			check.Run{Score: score(decodes(99, 1), decodes(1, 0)), Limits: check.Limits{MaxMAPE: some(5)}}, check.Errored,
			"the projection of 1 step failed, and no min-scored limit allows for that"},
		"nothing scored": {
			check.Run{Score: score(decodes(3, 0)), Limits: check.Limits{MinScored: some(0)}, Informational: true}, check.Errored, "no step was scored"},
		"informational": {
			check.Run{Score: score(decodes(3, 2)), Limits: check.Limits{MaxMAPE: some(5)}, Informational: true}, check.Informational,
			"all: MAPE 100.0% is over the limit of 5%"},
		"overflow": {
			check.Run{Score: score(decodes(3, math.MaxFloat64)), Limits: check.Limits{MaxMAPE: some(5)}}, check.Failed,
			"all: MAPE 1e+300% is over the limit of 5%"},
	} {
		got := check.Judge([]check.Run{c.run}, nil).Runs[0]
		if got.Outcome != c.outcome || lines(got.Failures) != c.failures {
			t.Errorf("%s: %s with\n%s\nwant %s with\n%s", name, got.Outcome, lines(got.Failures), c.outcome, c.failures)
		}
	}
}

func TestBaseline(t *testing.T) {
	model := func(decode, small, large float64) check.Score {
		return score(decodes(2000, decode), mixed(1000, 99, small), mixed(20, 999, large))
	}
	baseline := &check.Baseline{Runs: []check.Score{model(1.05, 1, 1)}}
	for name, c := range map[string]struct {
		score           check.Score
		failures, moved string
	}{
		"same":    {score: model(1.05, 1, 1)},
		"renamed": {score: named("b.log", model(1.05, 1, 1))},
		"within tolerance": {score: model(1.059, 1, 1),
			moved: "decode, 1 request: MAPE 5.0% -> 5.9%; projected time +0.9%"},
		"as wrong the other way": {score: model(0.95, 1, 1),
			moved: "decode, 1 request: MAPE 5.0% -> 5.0%; projected time -9.5%"},
		"one size alone": {score: model(1.05, 1, 0.7),
			failures: "mixed, 512-1,023 tokens: the model got worse: MAPE 0.0% -> 30.0%; projected time -30.0%"},
		"other batches": {score: named("b.log", score(decodes(7, 3))),
			failures: "the log changed: it has other batches (7 steps, and 3,020 in the baseline)"},
		"other times": {score: scoreTimed(2, decodes(2000, 1.05), mixed(1000, 99, 1), mixed(20, 999, 1)),
			failures: "the log changed: it has the same batches with other measured times"},
		"other sample": {score: model(-1, 1, 1), failures: "the sample changed from 3,020 to 1,020 steps"},
	} {
		got := check.Judge([]check.Run{{Score: c.score}}, baseline).Runs[0]
		failures, _, _ := strings.Cut(lines(got.Failures), "; this says")
		failures, _, _ = strings.Cut(failures, "; ask for")
		if failures != c.failures || lines(got.Moved) != c.moved || (got.Outcome == check.Passed) != (c.failures == "") {
			t.Errorf("%s: %s with failures\n%s\nand moves\n%s", name, got.Outcome, failures, lines(got.Moved))
		}
	}
}

func TestNewFailuresAreWorseEvenWithinTheirLimit(t *testing.T) {
	baseline := &check.Baseline{Runs: []check.Score{score(decodes(100, 1))}}
	run := check.Run{Score: score(decodes(90, 1), decodes(10, 0)), Limits: check.Limits{MinScored: new(check.Percent(50.0))}}
	if got := lines(check.Judge([]check.Run{run}, baseline).Runs[0].Failures); !strings.Contains(got, "decode: the model got worse: steps scored 100.0% -> 90.0%") {
		t.Error(got)
	}
}

func TestRunsMissingOnEitherSide(t *testing.T) {
	a, b, c := score(decodes(1, 1)), named("b.log", score(decodes(2, 1))), named("c.log", score(decodes(3, 1)))
	report := check.Judge([]check.Run{{Score: named("moved/a.log", a)}, {Score: c}}, &check.Baseline{Runs: []check.Score{a, b}})
	if report.Runs[0].Outcome != check.Passed || report.Runs[1].Failures[0].Kind != "not_in_baseline" ||
		report.Outcome != check.Failed || !slices.Equal(report.Notes, []string{"The baseline also has b.log, which was not checked."}) {
		t.Errorf("%+v", report)
	}
}

func TestASavedBaselinePassesItsOwnModelWithNoTolerance(t *testing.T) {
	anyPart := rapid.Custom(func(t *rapid.T) part {
		return mixed(rapid.IntRange(1, 30).Draw(t, "steps"), rapid.IntRange(1, 9999).Draw(t, "tokens"), rapid.Float64Range(1e-9, 1e9).Draw(t, "ratio"))
	})
	rapid.Check(t, func(t *rapid.T) {
		s := score(rapid.SliceOfN(anyPart, 1, 5).Draw(t, "parts")...)
		s.Projector = rapid.StringOf(rapid.RuneFrom([]rune("a \t\n\"\\{}:,#é😀<\x1b\x7f\u0085\u2028"))).Draw(t, "projector")
		var file bytes.Buffer
		if err := (&check.Baseline{Runs: []check.Score{s}}).Write(&file); err != nil {
			t.Fatal(err)
		}
		baseline, err := check.ReadBaseline(&file)
		if err != nil || !reflect.DeepEqual(baseline.Runs, []check.Score{s}) {
			t.Fatalf("read %+v, error %v; wrote %+v", baseline, err, s)
		}
		got := check.Judge([]check.Run{{Score: s, Limits: check.Limits{Tolerance: new(check.Percent(0.0))}}}, baseline)
		if got.Outcome != check.Passed || len(got.Runs[0].Moved) > 0 {
			t.Fatalf("%+v", got)
		}
	})
}

func TestBaselineVersion1OpensWhole(t *testing.T) {
	data, err := os.ReadFile("../../testdata/compat/baseline-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	baseline, err := check.ReadBaseline(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	// The sample's steps, so that the digests too are held to what they were.
	want := score(decodes(30, 1.1), mixed(20, 99, 0.7), mixed(1, 99, 0), decodes(2, -1))
	want.Projector, want.Deployment, want.Clock, want.Detail = "built-in", "llama-3.1-8b on l4", "wall", model.DetailRequests
	want.Simulated, want.InSample, want.Idle, want.Skipped, want.Unselected = true, true, 3, 4, 5
	if got := check.Judge([]check.Run{{Score: want, Limits: check.Limits{MinScored: new(check.Percent(0.0))}}}, baseline); got.Outcome != check.Passed {
		t.Errorf("the same model got worse: %+v", got.Runs[0].Failures)
	}
	// That release gave each sampled step the same weight: (30 x 10% +- 20 x 30%) / 50.
	want.Reading, want.SampleEfficiency, want.Groups[0].MAPEPct, want.Groups[0].BiasPct = 0, 0, 18, -6
	want.Groups[1].Unsampled = 0
	want.Groups[0].P95APEPct = math.Round(want.Groups[0].P95APEPct) // the sketch's estimate may change
	if !reflect.DeepEqual(baseline.Runs, []check.Score{want}) {
		t.Errorf("read %+v\nwant %+v", baseline.Runs, want)
	}
	for _, c := range [][3]string{
		{"baseline/1", "baseline/2", "newer release"},
		{`"schema": "stepcheck.baseline/1",`, "", "names no schema"},
		{`"phase": "decode", "steps": 30`, `"phase": "decode", "steps": 29`, "do not add up"},
		{`"mape_pct": 18`, `"mape_pct": .nan`, "not finite"},
	} {
		if _, err := check.ReadBaseline(strings.NewReader(strings.Replace(string(data), c[0], c[1], 1))); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("with %s: error %v, want %q", c[1], err, c[2])
		}
	}
}

func TestUsersTextStaysText(t *testing.T) {
	const name = "a|b <img src=x> *c* @team\x1b[2J\n# d"
	report := check.Judge([]check.Run{{Score: named(name, score(decodes(1, 2))), Limits: check.Limits{MaxMAPE: new(check.Percent(1.0))}}}, nil)
	var text, markdown, junit strings.Builder
	if err := errors.Join(report.Document().WriteText(&text), report.Document().WriteMarkdown(&markdown), report.WriteJUnit(&junit)); err != nil {
		t.Fatal(err)
	}
	if strings.Contains(text.String(), "\x1b") {
		t.Errorf("the text can steer a terminal: %q", text.String())
	}
	if want := `| a\|b \<img src=x> \*c\* @&#8203;team` + "\ufffd" + `\[2J \# d | 1 |`; !strings.Contains(markdown.String(), want) {
		t.Errorf("the Markdown lacks %s:\n%s", want, markdown.String())
	}
	var parsed struct {
		Suite struct {
			Name string `xml:"name,attr"`
		} `xml:"testsuite"`
	}
	if err := xml.Unmarshal([]byte(junit.String()), &parsed); err != nil || parsed.Suite.Name != strings.ReplaceAll(name, "\x1b", "\ufffd") {
		t.Errorf("the JUnit suite is named %q, error %v", parsed.Suite.Name, err)
	}
}

// Source a has six results that are 2% off and one that is 100% off, and source b has three at 30%.
func TestResultsNameTheirWorstAndTheirOutliers(t *testing.T) {
	var results []benchmarks.Played
	add := func(n int, source, device, name string, projected float64) {
		for range n {
			results = append(results, benchmarks.Played{
				Source: model.Position{File: source, Line: len(results) + 1}, Device: device, Model: name, Experiment: strconv.Itoa(len(results)),
				Measured: benchmarks.Figures{TPOT: model.Some(100.0)}, Projected: benchmarks.Figures{TPOT: model.Some(projected)},
			})
		}
	}
	add(6, "a", "h200", "small", 102)
	add(1, "a", "h200", "large", 200)
	add(3, "b", "l4", "small", 70)
	r, err := check.JudgeResults(results, check.ResultOptions{})
	if err != nil {
		t.Fatal(err)
	}
	if want := (check.Worst{Figure: "TPOT", Device: "l4", Model: "small", Results: 3, MAPEPct: 30, BiasPct: -30}); r.Worst != want {
		t.Errorf("the worst is %+v, want %+v", r.Worst, want)
	}
	if len(r.Outliers) != 4 || r.Outliers[0].Source.Line != 7 || r.Outliers[0].ErrorPct != 100 {
		t.Errorf("the outliers are %+v", r.Outliers)
	}
	// (112 / 7 + 30) / 2
	if verdict := r.Document().Verdict; !strings.Contains(verdict, "2 data sources counting alike, it is 23.0%") {
		t.Error(verdict)
	}
}
