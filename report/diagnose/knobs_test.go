package diagnose_test

import (
	"bytes"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/external"
	"stepcheck/report/diagnose"
)

const calls = 20_000

var truth = map[string]float64{"link": 0.3, "memory": 0.8, "compute": 0.7, "kv": 0.85}

// knobbed is an 8B model on tp devices of 155 TFLOPS and 768 GB/s, with links of 31.5 GB/s.
func knobbed(tp float64, k map[string]float64, batch model.Batch) model.Estimate {
	t := batch.Totals()
	tokens := float64(t.Tokens())
	terms := []model.Term{
		{Name: "gemm", Seconds: max(15e9/768e9/k["memory"], 14e9*tokens/155e12/k["compute"]) / tp},
		{Name: "kv_read", Seconds: 131072 * float64(t.DecodeContext) / 768e9 / k["kv"] / tp},
		{Name: "all_reduce", Seconds: 1048576 * tokens * (tp - 1) / tp / 31.5e9 / k["link"]},
		{Name: "host", Seconds: 0.002},
	}
	return model.Estimate{Seconds: lo.SumBy(terms, func(t model.Term) float64 { return t.Seconds })}.WithTerms(terms...)
}

// madeWithKnobs returns a run of the roofline's times at the true knobs, with 2% of noise. Its steps have
// 1 to 40 decodes, and one in four has a chunk of a prompt.
func madeWithKnobs(tp float64, seed uint64) *diagnose.Run {
	run := &diagnose.Run{Log: model.Run{Name: "made", Detail: model.DetailRequests, Spec: model.Spec{TP: int(tp)}}}
	random := rand.New(rand.NewPCG(seed, 0))
	for range 5000 {
		batch := slices.Repeat(model.Batch{model.NewRequest(200+random.IntN(4000), 1)}, 1+random.IntN(40))
		if random.IntN(4) == 0 {
			batch = append(batch, model.NewRequest(0, 16+random.IntN(1000)))
		}
		estimate := knobbed(tp, truth, batch)
		seconds := estimate.Seconds * (1 + 0.02*random.NormFloat64())
		lo.Must0(run.Add(&projector.Result{Step: model.Step{Batch: batch, Seconds: seconds}, Estimate: estimate}))
	}
	return run
}

func ranges(texts ...string) []external.Knob {
	return lo.Map(texts, func(text string, _ int) external.Knob { return lo.Must(external.ParseKnob(text)) })
}

var four = ranges("link=0.05..1", "memory=0.05..1", "compute=0.05..1", "kv=0.05..1")

// fit fits the roofline, whose knobs are the true ones unless they are fitted, after edit has changed them.
func fit(t *testing.T, tp float64, seed uint64, wanted []external.Knob, edit func(map[string]float64)) *external.Knobs {
	t.Helper()
	run := madeWithKnobs(tp, seed)
	asked := 0
	c, err := diagnose.FitKnobs(wanted, []*diagnose.Run{run}, func(_ int, settings map[string]string, batches []model.Batch) ([]model.Estimate, error) {
		asked += len(batches)
		k := lo.Assign(truth, lo.MapValues(settings, func(text, _ string) float64 { return lo.Must(strconv.ParseFloat(text, 64)) }))
		edit(k)
		return lo.Map(batches, func(b model.Batch, _ int) model.Estimate { return knobbed(tp, k, b) }), nil
	}, calls)
	if err != nil {
		t.Fatal(err)
	}
	if asked > calls || asked != c.Calls {
		t.Errorf("the model was called %d times, and the fit counts %d", asked, c.Calls)
	}
	return c
}

func unchanged(map[string]float64) {}

func TestFourKnobsAreRecovered(t *testing.T) {
	for seed := range uint64(3) {
		c := fit(t, 2, seed, four, unchanged)
		for _, k := range c.Knobs {
			if math.Abs(k.Value/truth[k.Name]-1) > 0.03 || !k.Informed || k.AtBound {
				t.Errorf("seed %d: want %g, got %+v", seed, truth[k.Name], k)
			}
		}
		// The mean size of normal noise is 0.8 of its deviation.
		if math.Abs(*c.HeldOutMAPEPct-1.6) > 0.15 || len(c.Caveats) > 0 {
			t.Errorf("seed %d: got a held-out MAPE of %g%%, and the caveats %q", seed, *c.HeldOutMAPEPct, c.Caveats)
		}
	}
}

func TestTheLinkIsUninformedOnOneDevice(t *testing.T) {
	for _, k := range fit(t, 1, 1, four, unchanged).Knobs {
		if k.Informed == (k.Name == "link") || k.Informed && math.Abs(k.Value/truth[k.Name]-1) > 0.03 {
			t.Errorf("got %+v", k)
		}
	}
}

func TestKnobsThatMultiplyAreTied(t *testing.T) {
	c := fit(t, 1, 1, ranges("memory=0.3..1", "kv=0.3..1", "clock=0.5..1.5"), func(k map[string]float64) { k["kv"] *= k["clock"] })
	got := lo.Map(c.Knobs, func(k external.Knob, _ int) string { return strings.Join(k.TiedTo, ",") })
	if !slices.Equal(got, []string{"", "clock", "kv"}) {
		t.Errorf("got the ties %q", got)
	}
}

func TestAFitThatHidesAFaultSaysSo(t *testing.T) {
	c := fit(t, 1, 1, four, func(k map[string]float64) { k["kv"] /= 4 })
	caveats := strings.Join(c.Caveats, "\n")
	if !c.Knobs[3].AtBound || !strings.Contains(caveats, "'stepcheck diagnose'") || !strings.Contains(caveats, "kv_read is") {
		t.Errorf("got %+v", c)
	}
}

func TestAFailingModelEndsTheFit(t *testing.T) {
	broken, asked := errors.New("broken"), 0
	_, err := diagnose.FitKnobs(four, []*diagnose.Run{madeWithKnobs(1, 1)}, func(int, map[string]string, []model.Batch) ([]model.Estimate, error) {
		asked++
		return nil, broken
	}, calls)
	if !errors.Is(err, broken) || asked != 1 {
		t.Errorf("got %v after %d calls", err, asked)
	}
}

func TestAStoredCalibrationOpensWhole(t *testing.T) {
	stored := lo.Must(os.ReadFile("../../testdata/compat/knobs-v1.json"))
	c, err := external.ReadKnobs(bytes.NewReader(stored))
	if err != nil {
		t.Fatal(err)
	}
	var again bytes.Buffer
	lo.Must0(diagnose.KnobsDocument(c).WriteJSON(&again))
	if external.Settings(c.Knobs)["memory"] != "0.8804" || !bytes.Equal(again.Bytes(), stored) {
		t.Errorf("got %s", &again)
	}
}

func TestBadRangesAreRefused(t *testing.T) {
	for _, text := range []string{"kv", "kv=1", "kv=0.1-1", "kv=1..0.1", "kv=0...1", "kv=0..inf", "kv=nan..1", "=0..1"} {
		if k, err := external.ParseKnob(text); err == nil {
			t.Errorf("%q gave %+v", text, k)
		}
	}
}

// A trace lacks the host's 2 ms, and the model 3 ms of other kernels. No knob may make up for either.
func TestKnobsAreFittedToATracesTerms(t *testing.T) {
	run := &diagnose.Run{Log: model.Run{Kernels: []model.KernelSum{}}}
	for i := range 200 {
		batch := model.Batch{model.NewRequest(100*i, 1)}
		estimate := knobbed(1, truth, batch)
		terms := maps.Collect(estimate.Terms())
		kernels := &model.Kernels{Seconds: [model.NumClasses]float64{model.GEMM: terms["gemm"], model.Attention: terms["kv_read"], model.Other: 0.003}}
		step := model.Step{Batch: batch, Seconds: lo.Sum(kernels.Seconds[:]), Kernels: kernels}
		lo.Must0(run.Add(&projector.Result{Step: step, Estimate: estimate}))
	}
	c, err := diagnose.FitKnobs(ranges("memory=0.1..1"), []*diagnose.Run{run}, func(_ int, settings map[string]string, batches []model.Batch) ([]model.Estimate, error) {
		k := lo.Assign(truth, map[string]float64{"memory": lo.Must(strconv.ParseFloat(settings["memory"], 64))})
		return lo.Map(batches, func(b model.Batch, _ int) model.Estimate { return knobbed(1, k, b) }), nil
	}, calls)
	if err != nil || math.Abs(c.Knobs[0].Value-truth["memory"]) > 0.005 || !strings.Contains(strings.Join(c.Caveats, ""), "other is missing") {
		t.Errorf("got %+v, error %v", c, err)
	}
}
