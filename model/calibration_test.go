package model_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
)

func parameter(c *model.Calibration, name string) model.Parameter {
	p, _ := lo.Find(c.Fits[0].Parameters, func(p model.Parameter) bool { return p.Name == name })
	return p
}

func written(t *testing.T, c *model.Calibration) string {
	var b strings.Builder
	check(t, c.Write(&b))
	return b.String()
}

func TestFitRecoversTheMachineDespiteStalls(t *testing.T) {
	r := synthetic(t, llama("h100", 1), 4000)
	for i := 0; i < len(r.steps); i += 101 {
		r.steps[i].Seconds += 1
	}
	c := calibrate(t, r)
	gemm := parameter(c, "gemm_efficiency")
	within(t, "gemm efficiency", gemm.Value, 0.8*gemm.Default, 0.03)
	within(t, "outliers", float64(c.Fits[0].Runs[0].Outliers), 40, 0.4)

	other := deploy(t, model.Spec{Model: "qwen3-32b", Device: "h200"})
	for _, b := range []model.Batch{batch(16, 2000, 1), batch(1, 0, 4096)} {
		within(t, "another model and device", builtIn(t, c, other)(b), builtIn(t, nil, slowed(other))(b), 0.03)
	}
	if written(t, c) != written(t, calibrate(t, r)) {
		t.Error("the fit is not deterministic")
	}
}

func TestFitSaysWhatItCouldNotSee(t *testing.T) {
	c := calibrate(t, synthetic(t, llama("h100", 1), 1000).where(decoding))
	if p := parameter(c, "memory_efficiency"); !slices.Contains(p.TiedTo, "kernel_s") {
		t.Errorf("weights and kernels cost the same in every step, yet: %+v", p)
	}
	if p := parameter(c, "attention_efficiency"); p.Informed {
		t.Errorf("decodes hardly compute, yet: %+v", p)
	}
	if p := parameter(c, "link_efficiency"); p.Name != "" {
		t.Errorf("one device has no link, yet: %+v", p)
	}
}

func TestAWrongDeploymentEndsAtTheBounds(t *testing.T) {
	r := synthetic(t, llama("h100", 1), 500)
	r.deployment = deploy(t, llama("l4", 1))
	if p := parameter(calibrate(t, r), "memory_efficiency"); !p.AtBound || p.Value != 1 {
		t.Errorf("got %+v", p)
	}
}

func TestHeldOutErrorDoesNotSeeItsOwnBlocks(t *testing.T) {
	r := run{name: "alternating", deployment: deploy(t, llama("h100", 1))}
	for block := range 10 { // of 1.2 s each: 150 steps of 8 ms, or 100 of 12 ms
		step := model.Step{Batch: batch(4, 100, 1), Seconds: []float64{0.008, 0.012}[block%2]}
		r.steps = append(r.steps, slices.Repeat([]model.Step{step}, 150-50*(block%2))...)
	}
	// Fitted on the other kind of block, 750 steps are 50% high and 500 are 33% low.
	within(t, "held-out MAPE", calibrate(t, r).Fits[0].Runs[0].HeldOut[0].AfterPct, 43.3, 0.05)
}

func TestAFewStepsFitAndNoneDoNot(t *testing.T) {
	if c := calibrate(t, synthetic(t, llama("h100", 1), 3)); c.Fits[0].Runs[0].Steps != 3 || c.Fits[0].Runs[0].HeldOut != nil {
		t.Errorf("got %+v", c.Fits[0].Runs[0])
	}
	_, err := new(model.Fitter).Fit()
	wantError(t, err, "no steps")
}

func TestFitterMemoryDoesNotGrowWithTheLog(t *testing.T) {
	r := synthetic(t, llama("h100", 1), 2000)
	var fitter model.Fitter
	check(t, fitter.Begin(model.Run{}, r.deployment))
	heapAfter := func(passes int) int64 {
		for i := range passes * len(r.steps) {
			fitter.Add(&r.steps[i%len(r.steps)])
		}
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	if start := heapAfter(0); heapAfter(300)-start > 4<<20 { // the steps themselves would take 90 MB
		t.Error("the fitter keeps over 4 MiB")
	}
	runtime.KeepAlive(&fitter)
}

func TestCarrying(t *testing.T) {
	r := synthetic(t, llama("h100", 2), 1000)
	for i, s := range r.steps {
		if len(s.Batch) == 8 {
			r.steps[i].Seconds *= 1.3 // a quirk that only the correction can learn
		}
	}
	c, quirk := calibrate(t, r), batch(8, 1000, 1)
	uncorrected, _ := paired(t, c, r.deployment, r.deployment)
	if ratio := builtIn(t, c, r.deployment)(quirk) / uncorrected(quirk); ratio < 1.15 {
		t.Errorf("the correction gives %.2f", ratio)
	}
	edited, renamed := r.deployment, deploy(t, model.Spec{Config: llamaWith(`"a": 1`), Device: "h100", TP: 2})
	edited.Device.BandwidthGBs *= 2
	for _, to := range []struct {
		deployment model.Deployment
		distance   model.Distance
		note       string
	}{
		{renamed, model.SameDeployment, ""},
		{edited, model.SameFamily, "not its correction"},
		{deploy(t, llama("h100", 4)), model.SameFamily, "fitted on another deployment (llama-3.1-8b on 2 x h100-sxm, async)"},
		{deploy(t, llama("h100-pcie", 2)), model.SameFamily, "not link_latency_s, link_ramp_s, link_efficiency"},
		{deploy(t, llama("mi300x", 2)), model.OtherFamily, "none of it applies"},
	} {
		_, transfer, err := c.Cost(to.deployment)
		check(t, err)
		if transfer.Distance != to.distance || !strings.Contains(transfer.Note, to.note) || (transfer.Note == "") != (to.note == "") {
			t.Errorf("%s: got %+v", to.deployment, transfer)
		}
	}
}

// paired returns the estimates on the two sides of a speed-up.
func paired(t *testing.T, c *model.Calibration, source, target model.Deployment) (from, to func(model.Batch) float64) {
	t.Helper()
	a, b, _, err := c.Pair(source, target)
	check(t, err)
	return func(x model.Batch) float64 { return a.Price(x).Seconds }, func(x model.Batch) float64 { return b.Price(x).Seconds }
}

// The fit books a device that is slow at everything partly as host time, which would
// dominate the steps of a faster device.
func TestNothingCarriesToAnotherFamily(t *testing.T) {
	r := synthetic(t, model.Spec{Model: "llama-3.1-8b", Device: "rtx-a6000", Scheduling: "sync"}, 500)
	for i := range r.steps {
		r.steps[i].Seconds *= 1.3
	}
	c, b := calibrate(t, r), batch(8, 1000, 1)
	if host := parameter(c, "host_s"); host.Value < 2*host.Default {
		t.Fatalf("the host took none of it: %+v", host)
	}
	far := deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "b200", Scheduling: "sync"})
	from, to := paired(t, c, r.deployment, far)
	within(t, "the source", from(b), builtIn(t, nil, r.deployment)(b), 0)
	within(t, "the target", to(b), builtIn(t, nil, far)(b), 0)
	within(t, "the target alone", builtIn(t, c, far)(b), builtIn(t, nil, far)(b), 0)
}

// Each target differs from the source only in a name or in what these steps do not depend on.
func TestAPairGetsTheSameParameters(t *testing.T) {
	r := synthetic(t, llama("h100", 2), 500)
	c := calibrate(t, r)
	for i, p := range c.Fits[0].Parameters {
		if p.Name == "link_efficiency" {
			c.Fits[0].Parameters[i].Value = p.Default / 3
		}
	}
	mesh, prefill := r.deployment, batch(1, 0, 4096)
	mesh.Device.Link = "mesh" // between two devices it is as wide as the switch
	from, to := paired(t, c, r.deployment, mesh)
	within(t, "speed-up from another kind of link", from(prefill)/to(prefill), builtIn(t, nil, slowed(r.deployment))(prefill)/builtIn(t, nil, slowed(mesh))(prefill), 0.002)

	sync, decode := r.deployment, batch(40, 100, 1)
	sync.Scheduling = "sync"
	usual, _ := paired(t, c, r.deployment, sync)
	host := slices.IndexFunc(c.Fits[0].Parameters, func(p model.Parameter) bool { return p.Name == "host_s" })
	c.Fits[0].Parameters[host].Value = 20e-3
	from, _ = paired(t, c, r.deployment, sync)
	fitted, _ := paired(t, c, r.deployment, r.deployment)
	within(t, "the source with its fitted host", fitted(decode), 20e-3, 0.1)
	within(t, "the source with the default host", from(decode), usual(decode), 1e-9)
}

func TestKernelTimingsHoldForTheirDeviceAlone(t *testing.T) {
	h200, decode := deploy(t, llama("h200", 1)), batch(1, 10, 1)
	chip := h200
	chip.Device.ID, chip.Device.BandwidthGBs = "chip", 5000
	c := &model.Calibration{Fits: []model.DeviceFit{{
		Form: 3, Device: chip.Device, Scheduling: "async", Kernels: []model.KernelError{{Kernel: "gemm"}},
		Parameters: []model.Parameter{{Name: "memory_efficiency", Value: 0.42, Default: 0.84, Informed: true}},
	}}}
	within(t, "another of its family", builtIn(t, c, h200)(decode), builtIn(t, nil, h200)(decode), 1e-9)
	within(t, "the chip, whose 15 GB of weights take twice as long", builtIn(t, c, chip)(decode)-builtIn(t, nil, chip)(decode), 15e9/5000e9/0.84, 0.05)
}

// Of two fitted cards of a family, one is throttled. The H200 has no fit of its own.
func TestAnUnfittedDeviceDoesNotTakeTheFirstFit(t *testing.T) {
	healthy, throttled := synthetic(t, llama("h100", 1), 300), synthetic(t, llama("h100-pcie", 1), 300)
	for i := range throttled.steps {
		throttled.steps[i].Seconds *= 1.4
	}
	both, h200, b := calibrate(t, throttled, healthy), deploy(t, llama("h200", 1)), batch(1, 0, 4096)
	for i, source := range []run{throttled, healthy} {
		_, got := paired(t, both, source.deployment, h200)
		_, want := paired(t, &model.Calibration{Fits: both.Fits[i : i+1]}, source.deployment, h200)
		within(t, "the target of "+source.deployment.Device.ID, got(b), want(b), 0)
	}
	within(t, "the H200 alone, by the card with its link", builtIn(t, both, h200)(b), builtIn(t, nil, slowed(h200))(b), 0.03)
}

// The machine has 0.8 of the datasheet's arithmetic, and only 16-bit weights were measured.
func TestAnotherPrecisionFollowsTheFittedOne(t *testing.T) {
	c := calibrate(t, synthetic(t, llama("h100", 1), 1000))
	narrow := deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "h100", WeightBits: "fp8"})
	truth := slowed(narrow)
	truth.Device.FP8TFLOPS *= 0.8
	within(t, "an fp8 prefill", builtIn(t, c, narrow)(batch(1, 0, 4096)), builtIn(t, nil, truth)(batch(1, 0, 4096)), 0.03)
}

func TestEachDeviceGetsItsOwnFit(t *testing.T) {
	runs := []run{synthetic(t, llama("h100", 1), 300), synthetic(t, llama("l40s", 1), 300), synthetic(t, llama("h100", 2), 300)}
	c := calibrate(t, runs...)
	if len(c.Fits) != 2 || len(c.Fits[0].Runs) != 2 {
		t.Fatalf("got %+v", c.Fits)
	}
	for _, r := range runs {
		if mape := r.mape(builtIn(t, c, r.deployment)); mape > 1.5 {
			t.Errorf("%s: %.1f%%", r.deployment, mape)
		}
	}
}

func TestStepsOutsideTheFitAreMarked(t *testing.T) {
	r := synthetic(t, llama("h100", 1), 1000) // up to 48 decodes on 4,100 tokens, and 4,000 of prefill
	cost := costOf(t, calibrate(t, r), r.deployment)
	for _, step := range r.steps {
		if cost.Price(step.Batch).Extrapolated {
			t.Fatalf("a fitted step is marked: %v", step.Batch.Totals())
		}
	}
	for _, b := range []model.Batch{batch(100, 10, 1), batch(4, 100000, 1), batch(1, 0, 8192)} {
		if !cost.Price(b).Extrapolated {
			t.Errorf("not marked: %+v", b.Totals())
		}
	}
}

func TestCalibrationSurvivesItsFile(t *testing.T) {
	c := calibrate(t, synthetic(t, llama("h100", 2), 300))
	read, err := model.ReadCalibration(strings.NewReader(written(t, c)))
	if err != nil || !reflect.DeepEqual(read, c) {
		t.Errorf("got %.2000s and %v", written(t, read), err)
	}
}

func TestCalibrationOfVersion1OpensWhole(t *testing.T) {
	data, err := os.ReadFile("../testdata/compat/calibration-v1.json")
	check(t, err)
	c, err := model.ReadCalibration(bytes.NewReader(data))
	check(t, err)
	if got := written(t, c); got != strings.Replace(string(data), "calibration/1", "calibration/3", 1) {
		t.Errorf("written back as:\n%s", got)
	}
	cost, transfer, err := c.Cost(deploy(t, model.Spec{Model: "qwen3-30b-a3b", Device: "h100", TP: 2, WeightBits: "fp8", ExpertParallel: model.Some(true)}))
	if err != nil || transfer.Distance != model.SameDeployment || !c.Simulated() {
		t.Errorf("got %+v and %v", transfer, err)
	}
	// The times are those that the release which wrote the file gives.
	within(t, "a decode step", cost.Price(batch(32, 2000, 1)).Seconds, 0.0105738, 0.001)
	within(t, "a prefill", cost.Price(batch(1, 0, 3000)).Seconds, 0.0412937, 0.001)
	for _, damage := range [][3]string{
		{"calibration/1", "calibration/4", "newer release"},
		{"calibration/1", "summary/1", "expected"},
		{`"kv_efficiency"`, `"kv_eficiency"`, `did you mean "kv_efficiency"`},
		{`"value": 0.`, `"value": 7.`, "it must be from"},
		{`"factor": `, `"factor": -`, "a factor from"},
		{`"outliers"`, `"outlyers"`, "outlyers"},
		{"{", "", "not a calibration"},
	} {
		_, err := model.ReadCalibration(strings.NewReader(strings.ReplaceAll(string(data), damage[0], damage[1])))
		wantError(t, err, damage[2])
	}
}

func TestCalibrationOfVersion2OpensWhole(t *testing.T) {
	data, err := os.ReadFile("../testdata/compat/calibration-v2.json")
	check(t, err)
	c, err := model.ReadCalibration(bytes.NewReader(data))
	check(t, err)
	if got := written(t, c); got != strings.Replace(string(data), "calibration/2", "calibration/3", 1) {
		t.Errorf("written back as:\n%s", got)
	}
	// The file was fitted to steps and results of about 9.6 ms a token.
	within(t, "a decode step", builtIn(t, c, deploy(t, llama("h100", 1)))(batch(1, 100, 1)), 9.6e-3, 0.02)
	_, err = model.ReadCalibration(strings.NewReader(strings.Replace(string(data), `"form": 2`, `"form": 4`, 1)))
	wantError(t, err, "has the form 4")
}

func TestCalibrationOfVersion3OpensWhole(t *testing.T) {
	data, err := os.ReadFile("../testdata/compat/calibration-v3.json")
	check(t, err)
	c, err := model.ReadCalibration(bytes.NewReader(data))
	check(t, err)
	if got := written(t, c); got != string(data) {
		t.Errorf("written back as:\n%s", got)
	}
	// Its sample has this step at 9.6 ms.
	within(t, "a decode step", builtIn(t, c, deploy(t, llama("h100", 1)))(batch(1, 100, 1)), 9.6e-3, 0.02)
}

// The times are those that the release which wrote each file gives on its own deployment.
func TestOldCalibrationsKeepTheirTimes(t *testing.T) {
	data, err := os.ReadFile("testdata/old-calibrations.jsonl")
	check(t, err)
	for line := range bytes.Lines(data) {
		var old struct {
			Spec        model.Spec
			Calibration json.RawMessage
			Seconds     [3]float64
		}
		check(t, json.Unmarshal(line, &old))
		c, err := model.ReadCalibration(bytes.NewReader(old.Calibration))
		check(t, err)
		d := deploy(t, old.Spec)
		for i, b := range []model.Batch{batch(3, 500, 1), batch(48, 3000, 1), append(batch(20, 2000, 1), model.NewRequest(1000, 1500))} {
			within(t, d.String(), builtIn(t, c, d)(b), old.Seconds[i], 0.002)
		}
	}
}

func TestTheStoredSampleGivesTheFitAgain(t *testing.T) {
	r := synthetic(t, llama("h100", 2), 3000)
	stored := calibrate(t, r).Fits[0].Runs[0]
	again := run{deployment: deploy(t, *stored.Spec)}
	for _, text := range stored.Sample {
		words := strings.Fields(text)
		step := model.Step{Seconds: lo.Must(strconv.ParseFloat(words[0], 64)) / 1e3}
		for _, group := range words[1:] {
			var n, context, tokens int
			lo.Must(fmt.Sscanf(group, "%dx%d+%d", &n, &context, &tokens))
			step.Batch = append(step.Batch, slices.Repeat(model.Batch{{Context: context, Tokens: tokens, Decoding: strings.HasSuffix(group, "d")}}, n)...)
		}
		again.steps = append(again.steps, step)
	}
	if mape := r.mape(builtIn(t, calibrate(t, again), r.deployment)); len(again.steps) != 200 || mape > 1.3 { // the noise alone is 0.8%
		t.Errorf("%d steps give %.2f%%", len(again.steps), mape)
	}
}

// The totals are those of the defaults, so only the measured terms can tell.
func TestMeasuredTermsFitEachOperatorToItsOwn(t *testing.T) {
	r := run{deployment: deploy(t, model.Spec{Model: "qwen3-30b-a3b", Device: "h100"})}
	defaults := costOf(t, nil, r.deployment)
	for _, b := range []model.Batch{batch(8, 4000, 1), batch(32, 4000, 1), batch(64, 4000, 1)} {
		k := &model.Kernels{Seconds: defaults.Price(b).Breakdown.ByClass()}
		moved := 0.25 * k.Seconds[model.Attention]
		k.Seconds[model.Attention], k.Seconds[model.Experts] = k.Seconds[model.Attention]+moved, k.Seconds[model.Experts]-moved
		r.steps = append(r.steps, model.Step{Batch: b, Seconds: lo.Sum(k.Seconds[:]), Kernels: k})
	}
	c := calibrate(t, r)
	got, want := costOf(t, c, r.deployment).Price(r.steps[1].Batch).Breakdown, r.steps[1].Kernels.Seconds
	within(t, "attention", got.Attention, want[model.Attention], 0.03)
	within(t, "experts", got.Experts, want[model.Experts], 0.03)
	if p := parameter(c, "host_s"); p.Name != "" {
		t.Errorf("a trace does not show the host, yet: %+v", p)
	}
}

func TestALevelScalesEveryStepInTheFamily(t *testing.T) {
	var fitter model.Fitter
	check(t, fitter.AddLevel(model.Run{}, deploy(t, llama("h100", 1)), 0.8))
	c, err := fitter.Fit()
	check(t, err)
	for _, d := range []model.Deployment{deploy(t, llama("h100", 1)), deploy(t, llama("h200", 2))} {
		within(t, d.String(), builtIn(t, c, d)(batch(8, 100, 1)), 1.25*builtIn(t, nil, d)(batch(8, 100, 1)), exactly)
	}
}

// The steps of vllm bench forward hold no host time, so they say nothing of it.
func TestAFitToGraphReplaysLeavesTheHostAlone(t *testing.T) {
	served := model.Spec{Model: "llama-3.1-8b", Device: "h100", Scheduling: "sync"}
	forward := served
	forward.NoHostTime = true
	r := synthetic(t, forward, 300)
	c := calibrate(t, r)
	for _, p := range c.Fits[0].Parameters {
		if slices.Contains([]string{"host_s", "request_s", "launch_s"}, p.Name) {
			t.Errorf("%s was fitted", p.Name)
		}
	}
	d, b := deploy(t, served), batch(8, 1000, 1)
	within(t, "a served step", builtIn(t, c, d)(b), builtIn(t, nil, slowed(d))(b), 0.02)
	within(t, "what the host adds", builtIn(t, nil, d)(b)-builtIn(t, nil, r.deployment)(b), 2e-3, 0.5)
}

// BenchmarkFit fits 10,000 steps, and sets that beside projecting them once.
func BenchmarkFit(b *testing.B) {
	for _, name := range []string{"llama3-70b", "qwen3-235b-a22b"} {
		b.Run(name, func(b *testing.B) {
			r := synthetic(b, model.Spec{Model: name, Device: "h200", TP: 4}, 10000)
			for b.Loop() {
				calibrate(b, r)
			}
			seconds := builtIn(b, nil, r.deployment)
			reportRatio(b, "x-projecting", func() { r.projected(seconds) })
		})
	}
}
