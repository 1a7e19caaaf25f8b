package diagnose_test

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/report/diagnose"
)

// A site is a deployment with its measured runs. Models are tuned on the first.
type site struct {
	name    string
	spec    model.Spec
	machine machine
	logs    []string
}

func b300(tp int) site {
	return site{
		fmt.Sprint("b300-tp", tp), model.Spec{Model: "qwen3-32b", Device: "b300", TP: tp, Scheduling: "async"},
		newMachine(64, 5120, 64, 25600, 151936, 2, float64(tp), 2250e12, 7750e9, 900e9), []string{fmt.Sprintf("b300-dense/tp%d.csv", tp)},
	}
}

var (
	a6000 = site{
		"a6000", model.Spec{Model: "llama-3.1-8b", Device: "rtx-a6000", TP: 2, Scheduling: "sync"},
		newMachine(32, 4096, 32, 14336, 128256, 2, 2, 155e12, 768e9, 31.5e9),
		[]string{"a6000/chunk-1024-2.log.gz", "a6000/chunk-2048-1.log.gz", "a6000/chunk-512-1.log.gz", "a6000/chunk-256-2.log.gz"},
	}
	h100 = site{
		"h100", model.Spec{Model: "qwen2.5-32b", Device: "h100-sxm", WeightBits: "fp8", KVBits: "fp8", Scheduling: "sync"},
		newMachine(64, 5120, 40, 27648, 152064, 1, 1, 989e12, 3350e9, 450e9),
		[]string{"h100/chunk-1024.log.gz", "h100/chunk-512.log.gz", "h100/chunk-8196.log.gz"},
	}
)

// sample returns the steps of a measured log that the command would take.
func (s site) sample(t testing.TB, log string) *diagnose.Run {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for -short")
	}
	open := func() *parse.Reader {
		f, err := os.Open(filepath.Join("..", "..", "..", "shared", "data", "steps", log))
		if errors.Is(err, os.ErrNotExist) {
			t.Skipf("needs ../shared/data/steps/%s", log)
		}
		t.Cleanup(func() { _ = f.Close() })
		return lo.Must(parse.NewReader(f, parse.Options{Name: log}))
	}
	deployment, _ := lo.Must2(model.NewDeployment(lo.Must(model.LookupModel(s.spec.Model)), lo.Must(model.LookupDevice(s.spec.Device)), s.spec))
	run, reader := &diagnose.Run{Deployment: &deployment}, open()
	options := projector.Options{Sample: lo.Must(projector.NewSample(t.Context(), open(), 600, sample.Shares{Balanced: true}))}
	lo.Must0(projector.Replay(t.Context(), reader, lo.Must(model.NewIdealCost(deployment)), options, run.Add))
	run.Log = reader.Run()
	run.Log.Spec = s.spec
	return run
}

// A fault is a factor for some of a model's terms.
type fault struct {
	name    string
	planted map[int]float64
}

var faults = []fault{
	{"none", nil},
	{"kv x4", map[int]float64{kvRead: 4}},
	{"gemm x0.5", map[int]float64{gemm: 0.5}},
	{"prefill x5", map[int]float64{prefill: 5}},
	{"all-reduce x0.25", map[int]float64{allReduce: 0.25}},
	{"kv x4 and gemm x0.5", map[int]float64{kvRead: 4, gemm: 0.5}},
	{"no all-reduce", map[int]float64{allReduce: 0}},
	{"no host", map[int]float64{host: 0}},
}

// faults returns those that make a difference at the site.
func (s site) faults() []fault {
	return lo.Filter(faults, func(f fault, _ int) bool { return s.spec.TP > 1 || !lo.HasKey(f.planted, allReduce) })
}

func mape(run *diagnose.Run) float64 {
	steps := run.Steps()
	missed := lo.SumBy(steps, func(s diagnose.Step) float64 { return s.Weight * math.Abs(s.Estimate.Seconds/s.Seconds-1) })
	return 100 * missed / lo.SumBy(steps, func(s diagnose.Step) float64 { return s.Weight })
}

// Each model is tuned on one run, and diagnosed on another.
func TestPlantedFaultsAreNamedOnMeasuredRuns(t *testing.T) {
	for _, s := range []site{a6000, h100} {
		first, other := s.sample(t, s.logs[0]), s.sample(t, s.logs[1])
		for _, d := range designs[:2] {
			r := roofline{design: d, machine: s.machine, knobs: d.tune(s.machine, first)}
			if got := mape(r.on(other)); got > 3 {
				t.Fatalf("%s, %s: the sound model's MAPE is %.1f%%", s.name, d.name, got)
			}
			for _, f := range s.faults() {
				r.planted = f.planted
				if found := diagnosed(t, r.on(other)); !r.named(found.Suspects) {
					t.Errorf("%s, %s, %s: got %q", s.name, d.name, f.name, messages(found))
				}
			}
		}
	}
}

// BenchmarkSurvey plants each fault in each design, on each steady run of a dense model. It prints
// the misses, and reports how often the faults were named. A model is tuned on its site's first
// run, or on the run itself if it would otherwise miss by over 3.2%.
func BenchmarkSurvey(b *testing.B) {
	named, tried := map[string]float64{}, map[string]float64{}
	count := func(what string, right bool) {
		named[what] += lo.Ternary(right, 1.0, 0)
		tried[what]++
	}
	for _, s := range []site{a6000, h100, b300(1), b300(2), b300(4)} {
		runs := lo.Map(s.logs, func(log string, _ int) *diagnose.Run { return s.sample(b, log) })
		for _, d := range designs {
			first := d.tune(s.machine, runs[0])
			for _, run := range runs {
				r := roofline{design: d, machine: s.machine, knobs: first}
				if mape(r.on(run)) > 3.2 {
					r.knobs = d.tune(s.machine, run)
				}
				for _, f := range s.faults() {
					r.planted = f.planted
					found := diagnosed(b, r.on(run))
					count(f.name, r.named(found.Suspects))
					for _, suspect := range found.Suspects {
						planted := f.planted[slices.Index(d.names[:], suspect.Term)]
						if planted > 0 {
							count("in range", suspect.FactorLow <= planted && planted <= suspect.FactorHigh)
						}
					}
					if !r.named(found.Suspects) {
						fmt.Printf("%s, %s, %s: %q\n", run.Log.Name, d.name, f.name, messages(found))
					}
				}
			}
		}
	}
	for _, what := range slices.Sorted(maps.Keys(tried)) {
		fmt.Printf("%s: %g of %g\n", what, named[what], tried[what])
	}
}
