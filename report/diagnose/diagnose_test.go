package diagnose_test

import (
	"context"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report/diagnose"
)

func diagnosed(t testing.TB, runs ...*diagnose.Run) *diagnose.Diagnosis {
	t.Helper()
	d, err := diagnose.New(runs)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func messages(d *diagnose.Diagnosis) []string {
	return lo.Map(d.Suspects, func(s diagnose.Suspect, _ int) string { return s.Message })
}

// sound returns the model that makes the steps of these tests.
func sound(tp int) roofline {
	return roofline{design: designs[0], machine: newMachine(32, 4096, 32, 14336, 128256, 2, float64(tp), 155e12, 768e9, 31.5e9), knobs: slices.Repeat([]float64{1}, knobs)}
}

// serving is a batch of 2 to 40 decodes, one time in three with a chunk of a prompt.
func serving(random *rand.Rand) model.Batch {
	batch := slices.Repeat(model.Batch{model.NewRequest(200+random.IntN(4000), 1)}, 2+random.IntN(39))
	if random.IntN(3) == 0 {
		batch = append(batch, model.NewRequest(random.IntN(12000), 16+random.IntN(1000)))
	}
	return batch
}

func decoding(random *rand.Rand) model.Batch {
	return slices.DeleteFunc(serving(random), func(r model.Request) bool { return !r.Decoding })
}

// made returns a run whose steps take the sound model's time, with 2% of noise and a few stalls.
func made(tp, steps int, workload func(*rand.Rand) model.Batch) *diagnose.Run {
	return madeBy(sound(tp), tp, steps, workload)
}

func madeBy(truth roofline, tp, steps int, workload func(*rand.Rand) model.Batch) *diagnose.Run {
	run := &diagnose.Run{Log: model.Run{Name: "made", Detail: model.DetailRequests, Spec: model.Spec{TP: tp}}}
	random := rand.New(rand.NewPCG(1, uint64(tp)))
	for i := range steps {
		batch := workload(random)
		estimate := lo.Must(truth.Project(context.Background(), batch))
		seconds := estimate.Seconds * (1 + 0.02*random.NormFloat64()) * lo.Ternary(i%97 == 50, 5.0, 1)
		lo.Must0(run.Add(&projector.Result{Step: model.Step{Batch: batch, Seconds: seconds}, Estimate: estimate}))
	}
	return run
}

func TestPlantedFaultsAreNamed(t *testing.T) {
	r, run := sound(2), made(2, 300, serving)
	for _, f := range faults {
		r.planted = f.planted
		d := diagnosed(t, r.on(run))
		// Noise of 2% is a MAPE of 1.6%, and one step in a hundred is a stall that is missed by 80%.
		if !r.named(d.Suspects) || d.CorrectedMAPEPct > 3 {
			t.Errorf("%s: got %q, and a corrected MAPE of %.1f%%", f.name, messages(d), d.CorrectedMAPEPct)
		}
	}
}

func TestASmallBiasDoesNotBendAFactor(t *testing.T) {
	r := sound(1)
	r.planted = map[int]float64{gemm: 1.03, kvRead: 4, host: 1.03}
	d := diagnosed(t, r.on(made(1, 300, serving)))
	if len(d.Suspects) != 1 || d.Suspects[0].Term != "kv_read" || d.Suspects[0].FactorLow > 4 || d.Suspects[0].FactorHigh < 4 {
		t.Errorf("got %q", messages(d))
	}
}

func TestAWrongShapeIsNamed(t *testing.T) {
	r := sound(1)
	r.terms = func(m machine, l load, k []float64) [5]float64 {
		terms := designs[0].terms(m, l, k)
		terms[gemm] = 1.2 * (m.weights + m.head) // it forgets that a large batch is bound by compute
		return terms
	}
	d := diagnosed(t, r.on(made(1, 300, serving)))
	if len(d.Suspects) != 1 {
		t.Fatalf("got %q", messages(d))
	}
	s := d.Suspects[0]
	if s.Term != "gemm" || s.Kind != "shape" || s.GrowsWith != "tokens" || s.ErrorPct["mixed"] > -20 || s.ErrorPct["decode"] < -5 {
		t.Errorf("got %+v", s)
	}
}

func TestATotalsErrorIsTracedToTheBatch(t *testing.T) {
	for want, planted := range map[string]map[int]float64{"context": {kvRead: 4}, "prefill_context": {prefill: 5}, "tp": {allReduce: 0}} {
		runs := lo.Map([]int{1, 2}, func(tp, _ int) *diagnose.Run {
			r := sound(tp)
			r.planted, r.total = planted, true
			return r.on(made(tp, 150, serving))
		})
		d := diagnosed(t, runs...)
		if len(d.Suspects) != 1 || d.Suspects[0].Term != "total" || d.Suspects[0].GrowsWith != want {
			t.Errorf("want an error that grows with %s, got %q", want, messages(d))
		}
	}
}

// In decode steps the weights and the host both take the same time in every step.
func TestTermsThatCannotBeToldApartAreTied(t *testing.T) {
	r := sound(1)
	r.planted = map[int]float64{gemm: 0.5}
	d := diagnosed(t, r.on(made(1, 300, decoding)))
	if len(d.Suspects) != 1 {
		t.Fatalf("got %q", messages(d))
	}
	s := d.Suspects[0]
	if !lo.Every(append(s.TiedWith, s.Term), []string{"gemm", "host"}) || !strings.Contains(s.Advice, "a run of many prompts") {
		t.Errorf("got %+v", s)
	}
}

// Prefill attention is under 1% of these steps, so a fault of 1.3 cannot show.
func TestAFaultThatCannotShowIsWithinItsTermsRange(t *testing.T) {
	r := sound(1)
	r.planted = map[int]float64{prefill: 1.3}
	d := diagnosed(t, r.on(made(1, 300, serving)))
	terms := lo.KeyBy(d.Terms, func(t diagnose.Term) string { return t.Term })
	if len(d.Suspects) > 0 || terms["prefill_attention"].FactorHigh < 1.3 || terms["gemm"].FactorHigh > 1.2 || terms["all_reduce"].FactorHigh != 0 {
		t.Errorf("got %q and %+v", messages(d), d.Terms)
	}
}

func TestAFaultOfOneDeploymentIsPlaced(t *testing.T) {
	right, wrong := sound(1), sound(2)
	wrong.planted = map[int]float64{kvRead: 3}
	runs := []*diagnose.Run{right.on(made(1, 150, serving)), wrong.on(made(2, 150, serving))}
	runs[1].Log.Name, runs[1].Log.Spec.KVBits = "fp8.log", "fp8"
	got := strings.Join(messages(diagnosed(t, runs...)), "\n")
	if !regexp.MustCompile(`^kv_read is right in made and (2\.[89]|3\.[012])x too high in fp8.log$`).MatchString(got) {
		t.Errorf("got %q", got)
	}
}

// The model does not divide its KV reads among the devices.
func TestAFaultThatGrowsWithTPHasAFactorForEach(t *testing.T) {
	d := diagnosed(t, lo.Map([]int{1, 2, 4}, func(tp, _ int) *diagnose.Run {
		r := sound(tp)
		r.planted = map[int]float64{kvRead: float64(tp)}
		return r.on(made(tp, 200, serving))
	})...)
	got := strings.Join(messages(d), "\n")
	if !regexp.MustCompile(`^kv_read is right at TP 1, (1\.9|2\.[01])x too high at TP 2 and (3\.[89]|4\.[0-2])x too high at TP 4$`).MatchString(got) {
		t.Errorf("got %q", got)
	}
}

// An all-reduce's latency and the host's time are both the same in every step.
func TestAMissingLatencyIsNotBlamedOnTheHostAlone(t *testing.T) {
	r := sound(2)
	r.terms = func(m machine, l load, k []float64) [5]float64 {
		terms := designs[0].terms(m, l, k)
		terms[allReduce] += 0.005
		return terms
	}
	d := diagnosed(t, sound(2).on(madeBy(r, 2, 300, serving)))
	if len(d.Suspects) != 1 {
		t.Fatalf("got %q", messages(d))
	}
	s := d.Suspects[0]
	if !lo.Every(append(s.TiedWith, s.Term), []string{"host", "all_reduce"}) || !strings.Contains(s.Advice, "profiler trace") || s.FactorHigh < 1 {
		t.Errorf("got %+v", s)
	}
}

// In decode steps, either term could be the one that is too high; but the weights cannot be read any faster.
func TestACorrectionPastThePeakIsRuledOut(t *testing.T) {
	r, run := sound(1), made(1, 300, decoding)
	r.knobs = []float64{1, 1, 1, 1, 1, 6, 1}
	run.Deployment = new(lo.T2(lo.Must2(model.Resolve(model.Spec{Model: "llama-3.1-8b", Device: "rtx-a6000"}))).A)
	d := diagnosed(t, r.on(run))
	if len(d.Suspects) != 1 || d.Suspects[0].Term != "host" || len(d.Suspects[0].TiedWith) > 0 {
		t.Errorf("got %q", messages(d))
	}
	run.Deployment = nil
	if d := diagnosed(t, r.on(run)); len(d.Suspects[0].TiedWith) == 0 {
		t.Errorf("on an unknown device, got %q", messages(d))
	}
}

func TestOneWrongEfficiencyIsOneSuspect(t *testing.T) {
	r := sound(2)
	r.planted = map[int]float64{gemm: 0.5, kvRead: 0.5, prefill: 0.5, allReduce: 0.5, host: 0.5}
	d := diagnosed(t, r.on(made(2, 300, serving)))
	if len(d.Suspects) != 1 || !strings.HasPrefix(d.Suspects[0].Message, "each of gemm and 4 other terms is 2.0x too low") || d.CorrectedMAPEPct > 3 {
		t.Errorf("got %q", messages(d))
	}
}

// A timer that is read too early makes a step look many times too fast.
func TestStepsThatAreFarTooShortAccuseNothing(t *testing.T) {
	truth, n := sound(2), 0
	truth.terms = func(m machine, l load, k []float64) [5]float64 {
		n++
		if n%60 == 0 {
			return [5]float64{0.002}
		}
		return designs[0].terms(m, l, k)
	}
	if d := diagnosed(t, sound(2).on(madeBy(truth, 2, 300, serving))); len(d.Suspects) > 0 {
		t.Errorf("got %q", messages(d))
	}
}

func TestAWrongUnitIsAnError(t *testing.T) {
	r := sound(1)
	r.planted = map[int]float64{gemm: 1e3, kvRead: 1e3, prefill: 1e3, host: 1e3}
	_, err := diagnose.New([]*diagnose.Run{r.on(made(1, 50, serving))})
	if err == nil || !strings.Contains(err.Error(), "check its unit") {
		t.Errorf("got %v", err)
	}
}

func TestTooFewStepsAreAnError(t *testing.T) {
	_, err := diagnose.New([]*diagnose.Run{made(1, 29, serving)})
	if err == nil || !strings.Contains(err.Error(), "at least 30 scored steps, and there are 29") {
		t.Errorf("got %v", err)
	}
}
