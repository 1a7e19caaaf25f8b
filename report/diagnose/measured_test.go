package diagnose_test

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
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
	steps := run.Steps
	missed := lo.SumBy(steps, func(s diagnose.Step) float64 { return run.Weight(s) * math.Abs(s.Estimate.Seconds/s.Seconds-1) })
	return 100 * missed / lo.SumBy(steps, run.Weight)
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

// BenchmarkSurvey plants faults in models, on each steady run of a dense model, and counts what is
// found. "fixed" has the designs and faults above. "drawn" has random ones, from -seed.
func BenchmarkSurvey(b *testing.B) {
	survey := func(b *testing.B, cases func(site) ([]design, func() []fault)) {
		var t tally
		for _, s := range []site{a6000, h100, b300(1), b300(2), b300(4)} {
			runs := lo.Map(s.logs, func(log string, _ int) *diagnose.Run { return s.sample(b, log) })
			models, planted := cases(s)
			for _, d := range models {
				first := d.tune(s.machine, runs[0])
				for _, run := range runs {
					// A model is tuned on its site's first run, unless it would then be poor on this one.
					r := roofline{design: d, machine: s.machine, knobs: first}
					if mape(r.on(run)) > 4 {
						r.knobs = d.tune(s.machine, run)
					}
					for _, f := range planted() {
						r.planted = f.planted
						t.add(run.Log.Name, r, f, diagnosed(b, r.on(run)))
					}
				}
			}
		}
		for _, what := range slices.Sorted(maps.Keys(t)) {
			fmt.Printf("%s: %d of %d\n", what, t[what][0], t[what][1])
		}
	}
	b.Run("fixed", func(b *testing.B) {
		survey(b, func(s site) ([]design, func() []fault) { return designs, s.faults })
	})
	b.Run("drawn", func(b *testing.B) {
		random := rand.New(rand.NewPCG(*seed, 0))
		survey(b, func(s site) ([]design, func() []fault) {
			return lo.Times(5, func(int) design { return drawnDesign(random) }), func() []fault { return s.drawnFaults(random) }
		})
	})
}

var seed = flag.Uint64("seed", 1, "of the survey's drawn models and faults")

// drawnFaults returns no fault, three of one term and two of two, by factors of 1.6 to 6 either way.
func (s site) drawnFaults(random *rand.Rand) []fault {
	terms := []int{gemm, kvRead, prefill, host, allReduce}[:min(3+s.spec.TP, 5)]
	return lo.Map([]int{0, 1, 1, 1, 2, 2}, func(n, _ int) fault {
		f := fault{fmt.Sprint(n, " planted"), map[int]float64{}}
		for _, i := range random.Perm(len(terms))[:n] {
			f.planted[terms[i]] = math.Pow(1.6*math.Pow(6/1.6, random.Float64()), float64(1-2*random.IntN(2)))
		}
		return f
	})
}

// A tally has, for each question, how often the answer was yes and how often it was asked.
type tally map[string][2]int

func (t *tally) add(log string, r roofline, f fault, d *diagnose.Diagnosis) {
	count := func(what string, yes, usual bool) {
		n := (*t)[what]
		*t = lo.Assign(*t, tally{what: {n[0] + lo.Count([]bool{yes}, true), n[1] + 1}})
		if yes != usual && testing.Verbose() {
			fmt.Printf("%s %v: %s, %s, %.2v: %q, MAPE %.1f to %.1f\n", what, yes, log, r.name, f.planted, messages(d), d.MAPEPct, d.CorrectedMAPEPct)
		}
	}
	named, wronged := r.named(d.Suspects), false
	count("named exactly, "+f.name, named, named || len(f.planted) == 0)
	for _, s := range d.Suspects {
		factor, planted := f.planted[r.index(s.Term)]
		wronged = wronged || !planted && len(s.TiedWith) == 0
		count("a suspect is tied", len(s.TiedWith) > 0, len(s.TiedWith) > 0)
		if factor > 0 {
			count("a suspect's range holds", s.FactorLow <= factor && factor <= s.FactorHigh, true)
			near := math.Abs(math.Log(s.Factor/factor)) < math.Log(1.2)
			count("its factor is within 20%", near, near)
			count("its ends are within 1.5x", s.FactorHigh < 1.5*s.FactorLow, s.FactorHigh < 1.5*s.FactorLow)
		}
	}
	count("a sound term is accused alone", wronged, false)
	for _, term := range d.Terms {
		if factor := f.planted[r.index(term.Term)]; factor > 0 {
			count("a planted term's range holds", term.FactorLow <= factor && factor <= term.FactorHigh, true)
			if math.Abs(term.SharePct*(1-1/factor)) > 10 {
				count("a fault of 10% of the time is a suspect or tied", slices.ContainsFunc(d.Suspects, func(s diagnose.Suspect) bool {
					return s.Term == term.Term || slices.Contains(s.TiedWith, term.Term)
				}), true)
			}
		}
	}
}
