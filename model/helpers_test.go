package model_test

import (
	"errors"
	"flag"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
)

// The property tests draw the same cases in every run, unless -rapid.seed says otherwise.
func init() { lo.Must0(flag.Set("rapid.seed", "1")) }

// shared opens a file of the public data beside the module.
func shared(t testing.TB, name string) *os.File {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for -short")
	}
	f, err := os.Open(filepath.Join("..", "..", "shared", "data", name))
	if errors.Is(err, os.ErrNotExist) {
		t.Skipf("needs ../shared/data/%s", name)
	}
	check(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func deploy(t testing.TB, spec model.Spec) model.Deployment {
	t.Helper()
	architecture, err := model.LookupModel(spec.Model)
	if len(spec.Config) > 0 {
		architecture, err = model.ReadConfig("test", strings.NewReader(string(spec.Config)), nil)
	}
	check(t, err)
	device, err := model.LookupDevice(spec.Device)
	check(t, err)
	d, _, err := model.NewDeployment(architecture, device, spec)
	check(t, err)
	return d
}

// A run is a measured log with its deployment.
type run struct {
	name       string
	deployment model.Deployment
	steps      []model.Step
}

var loaded sync.Map // runs by name

func measured(t testing.TB, name string) run {
	t.Helper()
	if r, ok := loaded.Load(name); ok {
		return r.(run)
	}
	folder, size, _ := strings.Cut(name, "/")
	spec := map[string]model.Spec{
		"a6000":      {Model: "llama-3.1-8b", Device: "rtx-a6000", TP: 2, Scheduling: "sync"},
		"h100":       {Model: "qwen2.5-32b", Device: "h100-sxm", WeightBits: "fp8", KVBits: "fp8", Scheduling: "sync"},
		"b300-dense": {Model: "qwen3-32b", Device: "b300", ServerVersion: "0.20.1"},
		"b300-moe":   {Model: "qwen3.6-35b-a3b", Device: "b300", ServerVersion: "0.20.1"},
	}[folder]
	file := name + ".log.gz"
	if spec.Device == "b300" {
		file, spec.TP, spec.ExpertParallel = name+".csv", int(size[2]-'0'), model.Some(strings.Contains(size, "ep"))
	}
	reader, err := parse.NewReader(shared(t, "steps/"+file), parse.Options{Name: file})
	check(t, err)
	r := run{name: name, deployment: deploy(t, spec)}
	for {
		var step model.Step
		err := reader.Read(&step)
		if errors.Is(err, io.EOF) {
			loaded.Store(name, r)
			return r
		}
		check(t, err)
		r.steps = append(r.steps, step)
	}
}

func (r run) where(keep func(model.Step) bool) run {
	all := r.steps
	r.steps = nil
	for _, step := range all {
		if keep(step) {
			r.steps = append(r.steps, step)
		}
	}
	return r
}

func decoding(s model.Step) bool    { return s.Batch.Totals().Phase() == model.Decode }
func prefilling(s model.Step) bool  { return !decoding(s) }
func realTraffic(s model.Step) bool { return s.Segment == "real" }

func calibrate(t testing.TB, runs ...run) *model.Calibration {
	t.Helper()
	var fitter model.Fitter
	for _, r := range runs {
		check(t, fitter.Begin(model.Run{Name: r.name}, r.deployment))
		for i := range r.steps {
			fitter.Add(&r.steps[i])
		}
	}
	c, err := fitter.Fit()
	check(t, err)
	return c
}

// costOf returns the calibrated model, or the default one if c is nil.
func costOf(t testing.TB, c *model.Calibration, d model.Deployment) *model.Cost {
	t.Helper()
	cost, err := model.NewCost(d)
	if c != nil {
		cost, _, err = c.Cost(d)
	}
	check(t, err)
	return cost
}

// within fails unless got is within a share of want.
func within(t testing.TB, what string, got, want, share float64) {
	t.Helper()
	t.Logf("%s: %.5g", what, got)
	if !(math.Abs(got-want) <= share*math.Abs(want)) {
		t.Errorf("%s is %.6g, want %.6g within %g%%", what, got, want, 100*share)
	}
}

// batch is n like requests.
func batch(n, context, tokens int) model.Batch {
	return slices.Repeat(model.Batch{model.NewRequest(context, tokens)}, n)
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

// llamaWith is Llama-3.1-8B's shape with more keys, which beat its own.
func llamaWith(keys string) []byte {
	return []byte(`{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
		"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256, ` + keys + "}")
}

// synthetic is a run on a machine that has 0.9 of the datasheet's bandwidth and 0.8 of its
// arithmetic, with 1% of noise. A tenth of its steps have prefill.
func synthetic(t testing.TB, spec model.Spec, steps int) run {
	r := run{name: "synthetic", deployment: deploy(t, spec)}
	seconds, random := builtIn(t, nil, slowed(r.deployment)), rand.New(rand.NewPCG(1, 2))
	for i := range steps {
		b := batch(1+random.IntN(48), 100+random.IntN(4000), 1)
		if i%10 == 9 {
			b = append(b, model.NewRequest(random.IntN(4000), 2+random.IntN(4000)))
		}
		r.steps = append(r.steps, model.Step{Iteration: i, Batch: b, Seconds: seconds(b) * (1 + 0.01*random.NormFloat64())})
	}
	return r
}

func slowed(d model.Deployment) model.Deployment {
	d.Device.BandwidthGBs *= 0.9
	d.Device.BF16TFLOPS *= 0.8
	return d
}

// reportRatio reports the time of the benchmark's loop over that of its peer.
func reportRatio(b *testing.B, unit string, peer func()) {
	start := time.Now()
	for range b.N {
		peer()
	}
	b.ReportMetric(float64(b.Elapsed())/float64(time.Since(start)), unit)
}
