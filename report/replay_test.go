package report_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"image/png"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// fourSteps has errors of -20%, +25%, 0% and -10%.
func fourSteps() []projector.Result {
	results := []projector.Result{
		withIDs(result(0.080, 0.100, 16, 100), "a"),
		withIDs(result(0.050, 0.040, 116, 1, 0, 59), "a", "b"),
		withIDs(result(0.010, 0.010, 59, 1), "b"),
		withIDs(result(0.045, 0.050, 60, 1, 117, 1), "b", "a"),
	}
	results[0].Estimate = model.Estimate{Seconds: 0.08, Breakdown: model.Breakdown{Linear: 0.06, Attention: 0.02}, FLOPs: 2e12, Bytes: 1e10, Bound: model.BoundCompute}
	results[1].Step.Queue, results[2].Step.Queue = model.Some(3), model.Some(0)
	return results
}

func TestFigures(t *testing.T) {
	s := summarise(t, report.Options{}, fourSteps())
	const exact, sketched = 1e-12, 0.004
	near(t, "efficiency", s.Efficiency, 0.185/0.2, exact)
	near(t, "MAPE", s.MAPEPct, (20+25+0+10)/4.0, exact)
	near(t, "bias", s.BiasPct, (-20+25+0-10)/4.0, exact)
	near(t, "p95", s.P95APEPct, 25, exact)
	near(t, "decode efficiency", s.Phases["decode"].Efficiency, 0.055/0.06, exact)
	near(t, "prefill tokens a second", s.Serving.PrefillTokensPerS, 159/0.2, exact)
	near(t, "decode tokens a second", s.Serving.DecodeTokensPerS, 4/0.2, exact)
	near(t, "batch size", s.Serving.BatchSize.Mean, 1.5, exact)
	near(t, "queue", s.Serving.Queue.Value.Mean, 1.5, exact)
	// The four tokens came after 40, 10, 50 and 60 ms: a sat the third step out.
	near(t, "mean gap", s.Serving.TokenGapMS.Value.Mean, 40, exact)
	near(t, "longest gap", s.Serving.TokenGapMS.Value.Max, 60, exact)
	near(t, "median gap", s.Serving.TokenGapMS.Value.P50, 40, sketched)
	near(t, "TFLOP/s", s.Work["all"].TFLOPS.Value, 2/0.1, exact)
	if s.Serving.TokenBudget.Known || s.Work["all"].ComputePct.Known || s.Worst[0].Iteration > 1 {
		t.Errorf("no budget or peak is known, and one of the first two steps is worst; got %+v", s)
	}
}

func TestFilesOfFourSteps(t *testing.T) {
	out := files{}
	var text strings.Builder
	if err := report.OfReplay(summarise(t, report.Options{Create: out.create, Projector: "mine"}, fourSteps())).WriteText(&text); err != nil {
		t.Fatal(err)
	}
	golden(t, "four-steps.txt", text.String())
	for _, name := range []string{"iterations.csv", "requests.csv", "summary.csv"} {
		golden(t, name, out[name].String())
	}
}

func TestEveryPlotOpens(t *testing.T) {
	for name, results := range map[string][]projector.Result{"one step": {result(1, 1, 0, 1)}, "many": steady(5000)} {
		out := files{}
		summarise(t, report.Options{Create: out.create, Deployment: deployment(t, "h100-sxm")}, results)
		if len(out) != 4+8+min(len(results)-1, 1) { // no requests.csv without ids, and no latency without a decode
			t.Errorf("%s: %d files", name, len(out))
		}
		for file, data := range out {
			if _, err := png.Decode(data); strings.HasSuffix(file, ".png") && err != nil {
				t.Errorf("%s: %s: %v", name, file, err)
			}
		}
	}
}

func TestFiguresMatchExactCalculation(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		seconds := rapid.Custom(func(r *rapid.T) float64 { return math.Exp(rapid.Float64Range(-14, 14).Draw(r, "log")) })
		var results []projector.Result
		var errs []float64
		var projected, actual float64
		for range rapid.IntRange(1, 60).Draw(r, "steps") {
			p, a := seconds.Draw(r, "projected"), seconds.Draw(r, "actual")
			results = append(results, result(p, a, rapid.IntRange(0, 1e6).Draw(r, "context"), rapid.IntRange(1, 3).Draw(r, "tokens")))
			errs, projected, actual = append(errs, 100*math.Abs(p-a)/a), projected+p, actual+a
		}
		s := summarise(t, report.Options{}, results)
		slices.Sort(errs)
		if want := errs[(95*len(errs)+99)/100-1]; math.Abs(s.P95APEPct-want) > 0.004*want+1e-5 && want < 1e12 {
			r.Errorf("p95 = %v, want %v", s.P95APEPct, want)
		}
		if math.Abs(s.Efficiency/(projected/actual)-1) > 1e-12 {
			r.Errorf("efficiency = %v, want %v", s.Efficiency, projected/actual)
		}
	})
}

func TestRowsKeepTimesOfAnySize(t *testing.T) {
	var results []projector.Result
	for seconds := 1.23456789e-9; seconds < 1e8; seconds *= 3.1 {
		results = append(results, result(seconds, 2, 0, 1), result(2, math.Ceil(seconds), 0, 1))
	}
	out := files{}
	summarise(t, report.Options{Create: out.create}, results)
	for i, row := range out.rows(t, "iterations.csv") {
		for column, want := range map[string]float64{"projected_s": results[i].Estimate.Seconds, "actual_s": results[i].Step.Seconds} {
			got, _ := strconv.ParseFloat(row[column], 64)
			near(t, column, got, want, max(1e-8, min(0.6e-9/want, 1e-4)))
		}
	}
}

func TestFailedAndUnsampledStepsAreLeftOutOfTheSums(t *testing.T) {
	results := fourSteps()
	results[1].Estimate, results[1].Err = model.Estimate{}, errors.New("no answer")
	results[2].Estimate, results[2].Unsampled = model.Estimate{}, true
	out := files{}
	s := summarise(t, report.Options{Create: out.create}, results)
	near(t, "projected time", s.ProjectedS, 0.125, 1e-12)
	near(t, "efficiency, in which the sampled decode step counts twice", s.Efficiency, (0.08+2*0.045)/(0.1+2*0.05), 1e-12)
	near(t, "decode tokens a second", s.Serving.DecodeTokensPerS, 4/0.2, 1e-12)
	if s.Steps != 2 || s.Failed != 1 || s.Unsampled != 1 || len(s.Notes) != 2 || !strings.Contains(out["report.html"].String(), "run.log:2: no answer") {
		t.Errorf("got %+v", s)
	}
	if rows := out.rows(t, "iterations.csv"); len(rows) != 3 || rows[1]["projected_s"] != "" || rows[1]["efficiency"] != "" || rows[1]["actual_s"] != "0.04" {
		t.Errorf("a failed step has a row without a projection, and an unsampled one has none; got %v", rows)
	}
	if row := out.rows(t, "requests.csv")[0]; row["projected_s"] != "" {
		t.Errorf("a request with an unscored step has no projection; got %v", row)
	}
}

func TestWhatCannotBeReportedIsAnError(t *testing.T) {
	failed := result(0, 1, 0, 1)
	failed.Err = errors.New("no answer")
	for want, r := range map[string]projector.Result{
		"has no request": result(1, 1), "took NaN s": result(1, math.NaN(), 0, 1), "projected at 1e+308 s": result(1e308, 1e-3, 0, 1),
		"2 ids for 1": withIDs(result(1, 1, 0, 1), "a", "b"), "every projection failed": failed,
	} {
		builder, err := report.New(report.Options{})
		if err == nil {
			err = builder.Add(&r)
		}
		if err == nil {
			_, err = builder.Finish(testRun(), 0)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTokenBudget(t *testing.T) {
	equalPrompts := slices.Repeat([]projector.Result{result(1, 1, 0, 512), result(1, 1, 512, 1)}, 20)
	if s := summarise(t, report.Options{}, equalPrompts).Serving; s.TokenBudget.Known || s.AtBudgetPct.Known {
		t.Errorf("equal prompts show no budget; got %+v", s)
	}

	results, full, seconds := steady(2000), 0.0, 0.0
	for _, r := range results {
		if r.Step.Batch.Totals().Tokens() == 512 {
			full, seconds = full+1, seconds+r.Step.Seconds
		}
	}
	s := summarise(t, report.Options{}, results).Serving
	near(t, "share at the budget", s.AtBudgetPct.Value, 100*full/2000, 1e-12)
	near(t, "capacity", s.CapacityPerS.Value, 512*full/seconds, 1e-9)

	stated := testRun()
	stated.Spec.TokenBudget = 8192
	if s := summarise(t, report.Options{Run: stated}, results).Serving; s.TokenBudget.Value != 8192 || s.AtBudgetPct != model.Some(0.0) || s.CapacityPerS.Known {
		t.Errorf("no step reaches the stated budget; got %+v", s)
	}
}

func TestEnginesAreReportedApart(t *testing.T) {
	var results []projector.Result
	for range 10 {
		other := withIDs(result(0.01, 0.04, 5, 1), "same")
		other.Step.Engine = 3
		results = append(results, withIDs(result(0.01, 0.01, 5, 1), "same"), other)
	}
	out := files{}
	s := summarise(t, report.Options{Create: out.create}, results)
	if len(s.Engines) != 2 || s.Engines[1].Engine != 3 || len(out.rows(t, "requests.csv")) != 2 || len(out.rows(t, "summary.csv")) != 6 {
		t.Fatalf("got %+v", s.Engines)
	}
	near(t, "the second engine's efficiency", s.Engines[1].Efficiency, 0.25, 1e-12)
	near(t, "decode tokens a second, of both", s.Serving.DecodeTokensPerS, 100+25, 1e-12)
}

func TestRequestsSurviveReorderingAbsenceAndPreemption(t *testing.T) {
	results := []projector.Result{withIDs(result(1, 1, 0, 8), "preempted"), withIDs(result(1, 1, 8, 1), "preempted")}
	for i := range 3000 {
		ids := []string{"long", "short" + strconv.Itoa(i/3)}
		if i%2 == 0 {
			slices.Reverse(ids)
		}
		results = append(results, withIDs(result(1, 1, 9, 1, 9, 1), ids...))
		if i == 99 {
			results = append(results, withIDs(result(1, 1, 0, 10), "preempted"), withIDs(result(1, 1, 10, 1), "preempted"))
		}
	}
	out := files{}
	summarise(t, report.Options{Create: out.create}, results)
	rows := out.rows(t, "requests.csv")
	if len(rows) != 1002 {
		t.Errorf("%d rows, want 1002", len(rows))
	}
	for _, row := range rows {
		// The gap holds the 100 steps without it and the step that recomputes it, which yields a token.
		want := map[string]string{"preempted": "4 18 1 101", "long": "3000 0 0 3"}[row["id"]]
		if got := row["steps"] + " " + row["prefill_tokens"] + " " + row["restarts"] + " " + row["max_gap_s"]; want != "" && got != want || want == "" && row["steps"] != "3" {
			t.Errorf("%s: steps, prefill, restarts and gap are %s", row["id"], got)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	const hostile = "=cmd(\"a,b\")<script>alert(1)</script>\x1b[2J\n"
	run, results, out := testRun(), fourSteps(), files{}
	run.Name, run.Spec.Model, run.SkippedFor = hostile, hostile, map[string]int{hostile: 1}
	results[0].Step.IDs[0], results[0].Step.Segment, results[0].Estimate.Bound = hostile, hostile, hostile
	s := summarise(t, report.Options{Run: run, Projector: hostile, Create: out.create}, results)
	for file, columns := range map[string][]string{"iterations.csv": {"segment", "file", "bound"}, "requests.csv": {"id", "file"}, "summary.csv": {"log"}} {
		for _, column := range columns {
			if got := out.rows(t, file)[0][column]; got != "'"+strings.ReplaceAll(hostile, "\x1b", `\x1b`) {
				t.Errorf("%s: %s = %q", file, column, got)
			}
		}
	}
	var text strings.Builder
	if err := report.OfReplay(s).WriteText(&text); err != nil || strings.Contains(text.String(), "\x1b") || strings.Contains(out["report.html"].String(), "<script>alert") {
		t.Errorf("the text steers the terminal or the page (%v)", err)
	}
}

func TestSimulatedIsSaidEverywhere(t *testing.T) {
	run, measured, simulated := testRun(), files{}, files{}
	summarise(t, report.Options{Run: run, Create: measured.create}, fourSteps())
	run.Simulated = true
	s := summarise(t, report.Options{Run: run, Create: simulated.create}, fourSteps())
	for name, data := range simulated {
		if bytes.Equal(data.Bytes(), measured[name].Bytes()) {
			t.Errorf("%s does not tell a simulated log from a measured one", name)
		}
	}
	var one, several strings.Builder
	b := summarise(t, report.Options{}, fourSteps())
	s.Name, b.Name = "a", "b"
	overview := replay.NewOverview([]*report.Summary{s, b})
	if err := errors.Join(report.OfReplay(s).WriteText(&one), report.OfOverview(overview).WriteText(&several)); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(one.String(), "Simulated") || !strings.Contains(several.String(), "a [1]") {
		t.Errorf("got\n%s\n%s", &one, &several)
	}
}

func TestTextFitsOneScreen(t *testing.T) {
	results := steady(4000)
	slow(results, 30, func(i int, _ model.Totals) bool { return i == 2 || i == 505 })
	slow(results, 1.3, func(i int, _ model.Totals) bool { return i > 3000 })
	for i := range results[2000:] {
		results[2000+i].Step.Queue, results[i].Estimate.Extrapolated = model.Some(5), true
	}
	var text strings.Builder
	s := summarise(t, report.Options{Deployment: deployment(t, "h100-sxm")}, results)
	if err := report.OfReplay(s).WriteText(&text); err != nil || len(s.Findings) < 5 {
		t.Fatal(err, s.Findings)
	}
	lines := strings.Split(text.String(), "\n")
	if len(lines) > 48 || slices.ContainsFunc(lines, func(line string) bool { return utf8.RuneCountInString(line) > 100 }) {
		t.Errorf("over 48 lines of 100 columns:\n%s", &text)
	}
}

func TestAddingAStepAllocatesNothing(t *testing.T) {
	builder, err := report.New(report.Options{Deployment: deployment(t, "h100-sxm"), Create: func(string) (io.Writer, error) { return io.Discard, nil }})
	if err != nil {
		t.Fatal(err)
	}
	results := fourSteps()
	if allocations := testing.AllocsPerRun(5000, func() {
		for i := range results {
			err = errors.Join(err, builder.Add(&results[i]))
		}
	}); allocations > 0 || err != nil {
		t.Errorf("%v allocations, error %v", allocations, err)
	}
}

// Scripts read summary.json, so no key of a released one may go or change its type.
func TestReleasedSummaryOpensWhole(t *testing.T) {
	data, err := os.ReadFile("../testdata/compat/summary-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	var s report.Summary
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&s); err != nil || s.Schema != "stepcheck.summary/1" || len(s.Findings) == 0 {
		t.Errorf("%v: %+v", err, s)
	}
}

func TestShareOfPeakIsOfTheUnitThatMultipliesTheWeights(t *testing.T) {
	for _, c := range []struct {
		weights                string
		activationBits         int
		bf16, fp8, fp4, wanted float64 // TFLOP/s
	}{
		{"16", 16, 100, 200, 400, 100},
		{"fp8", 16, 100, 200, 400, 200},
		{"fp8", 16, 100, 0, 0, 100},     // no such unit
		{"fp8", 16, 300, 200, 400, 300}, // an edited device, whose 16-bit unit is the faster
		{"int4", 16, 100, 200, 400, 100},
		{"mxfp4", 16, 100, 200, 400, 400},
		{"nvfp4", 16, 100, 200, 400, 400},
		{"32", 32, 100, 200, 400, 50},
	} {
		d := deployment(t, "h100-sxm")
		d.WeightBits, d.ActivationBits = c.weights, c.activationBits
		d.Device.BF16TFLOPS, d.Device.FP8TFLOPS, d.Device.FP4TFLOPS = c.bf16, c.fp8, c.fp4
		work := summarise(t, report.Options{Deployment: d}, fourSteps()).Work["all"]
		near(t, fmt.Sprint("the peak for ", c), 100*work.TFLOPS.Value/work.ComputePct.Value, c.wanted, 1e-12)
	}
}
