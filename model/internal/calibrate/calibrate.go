package calibrate

import (
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/internal/cost"
)

// A HeldOutError is the MAPE of the defaults, and of fits that did not see the steps' block of time.
// For benchmarks, Phase is "tpot", "ttft" or "throughput", and Steps counts them.
type HeldOutError struct {
	Phase     string  `json:"phase"` // or "all"
	Steps     int     `json:"steps"`
	BeforePct float64 `json:"before_mape_pct"`
	AfterPct  float64 `json:"after_mape_pct"`
}

const (
	// outlierRatio is how far from its fitted time a step must be to count as a stall or
	// a fault of the timer, which the final fit leaves out.
	outlierRatio = 2
	minFoldSteps = 5 // for a held-out error worth reporting
)

func tooFar(ratio float64) bool { return ratio > outlierRatio || ratio < 1.0/outlierRatio }

// byKernel gives each kernel its own value of a parameter. Only a log of windows moves the level.
func byKernel(s *subject, p cost.Parameter) []knob {
	if p == cost.Level {
		return nil
	}
	return []knob{{group: s.deployment.Kernel(p.Info().Of), parameter: p, width: p.Info().Width}}
}

// A solution is the parameters and corrections that fit some points and benchmarks.
type solution struct {
	*fit
	of          map[*Run]*cost.Parameters
	corrections map[any]Correction
}

// Fit fits one set of parameters to runs that all have steps or benchmarks, and fills in what it found of each. The error is a benchmark's.
func Fit(runs []*Run) ([]Parameter, error) {
	points := lo.FlatMap(runs, func(r *Run, _ int) []point { return r.points() })
	benchmarks := benchmarksOf(runs)
	s := solveRuns(runs, points, benchmarks)
	for round := 0; round < 2 && len(benchmarks) > 0; round++ {
		err := each(benchmarks, func(_ int, b *Benchmark) error { return b.replay(s.of[b.run], round == 0) })
		if err != nil {
			return nil, err
		}
		s = solveRuns(runs, points, benchmarks)
	}
	misses, err := projectHeldOut(runs, points, benchmarks)
	for _, r := range runs {
		outliers := lo.Filter(points, func(pt point, _ int) bool { return pt.run == r && tooFar(s.miss(&pt)) })
		r.Outliers = int(math.Round(lo.SumBy(outliers, func(pt point) float64 { return pt.steps })))
		r.HeldOut, r.Correction = heldOutErrors(misses[r]), s.corrections[r.Identity]
	}
	return s.describe(), err
}

func benchmarksOf(runs []*Run) []*Benchmark {
	return lo.FlatMap(runs, func(r *Run, _ int) []*Benchmark { return r.Benchmarks })
}

func solveRuns(runs []*Run, points []point, benchmarks []*Benchmark) *solution {
	s := fitRuns(runs, points, benchmarks)
	// When most steps are far off, the deployment is wrong, and the error should show it.
	kept := lo.Reject(points, func(pt point, _ int) bool { return tooFar(s.miss(&pt)) })
	if len(kept) < len(points) && 2*len(kept) > len(points) {
		points = kept
		s = fitRuns(runs, points, benchmarks)
	}
	served := lo.Filter(points, func(pt point, _ int) bool { return pt.terms == nil })
	s.corrections = lo.MapValues(lo.GroupBy(served, func(pt point) any { return pt.run.Identity }),
		func(own []point, _ any) Correction { return newCorrection(own, s.miss) })
	return s
}

// fitRuns counts a deployment's benchmarks together as much as a log, unless they are few.
func fitRuns(runs []*Run, points []point, benchmarks []*Benchmark) *solution {
	const few = 2
	subjects := lo.Map(runs, func(r *Run, _ int) *subject {
		s := &subject{deployment: r.Deployment, base: r.Deployment.Defaults()}
		s.observations = observe(lo.Filter(points, func(pt point, _ int) bool { return pt.run == r }), &s.base, [numKinds]float64{0.5, 0.5})
		for _, b := range lo.Intersect(r.Benchmarks, benchmarks) {
			s.observations = append(s.observations, b.observations(1/float64(len(r.Benchmarks)+few))...)
		}
		return s
	})
	s := &solution{fit: solve(subjects, byKernel, 0.005, nil), of: map[*Run]*cost.Parameters{}}
	for i, r := range runs {
		s.of[r] = s.parameters(subjects[i])
	}
	return s
}

// miss is a step's measured time over its fitted one, before the correction.
func (s *solution) miss(pt *point) float64 { return pt.seconds / pt.time(s.of[pt.run]) }

// describe lists the parameters that the measurements depend on, with what is known of each.
func (f *fit) describe() (list []Parameter) {
	f.Linearise(f.At)
	known := f.Explain()
	for p := range cost.NumParameters {
		for j, k := range f.knobs {
			if k.parameter != p || k.own {
				continue
			}
			s := f.subjects[slices.IndexFunc(f.moving, func(knobs [cost.NumParameters][]int) bool { return slices.Contains(knobs[p], j) })]
			var tied []string
			for _, other := range known[j].Tied {
				tied = lo.Union(tied, []string{f.knobs[other].parameter.String()})
			}
			list = append(list, Parameter{
				Name: p.String(), Kernel: k.group, Value: human.Round(f.parameters(s)[p], 5), Default: human.Round(s.base[p], 5), Informed: known[j].Seen,
				AtBound: math.Abs(f.At[j]) > 0.01 && (f.At[j] <= f.Least[j]+1e-6 || f.At[j] >= f.Most[j]-1e-6), TiedTo: tied,
			})
		}
	}
	return list
}

// A heldOut is a time's projections over its measurement: by the defaults, and by a fit that did not see it.
type heldOut struct {
	of                   string // a phase or a figure
	count, before, after float64
}

// projectHeldOut projects each point and plays each benchmark with a fit that saw only the other
// fold. It returns nothing if a fold has too little to fit.
func projectHeldOut(runs []*Run, points []point, benchmarks []*Benchmark) (map[*Run][]heldOut, error) {
	misses, folds := map[*Run][]heldOut{}, foldsOf(benchmarks)
	defaults := lo.SliceToMap(runs, func(r *Run) (*Run, *cost.Parameters) { return r, new(r.Deployment.Defaults()) })
	for fold := range 2 {
		unseen, seen := lo.FilterReject(points, func(pt point, _ int) bool { return pt.fold == fold })
		if len(seen) < minFoldSteps && len(folds[1-fold]) == 0 {
			return nil, nil
		}
		s := solveRuns(runs, seen, folds[1-fold])
		for _, pt := range unseen {
			before, after := pt.time(defaults[pt.run])/pt.seconds, s.corrections[pt.run.Identity].Factor(&pt.Work)/s.miss(&pt)
			misses[pt.run] = append(misses[pt.run], heldOut{"all", pt.steps, before, after}, heldOut{phaseOf(&pt.Work), pt.steps, before, after})
		}
		for _, b := range folds[fold] {
			played, err := b.Play(s.of[b.run])
			if err != nil {
				return nil, err
			}
			for i, seconds := range b.Measured.times() {
				if b.has(i) {
					misses[b.run] = append(misses[b.run], heldOut{[]string{"tpot", "ttft", "throughput"}[i], 1, b.initial.times()[i] / seconds, played.times()[i] / seconds})
				}
			}
		}
	}
	return misses, nil
}

// foldsOf deals out whole deployments in turn or, if there is only one, whole loads: a repeat is a near copy.
func foldsOf(benchmarks []*Benchmark) (folds [2][]*Benchmark) {
	groups := lo.PartitionBy(benchmarks, func(b *Benchmark) *Run { return b.run })
	if len(groups) == 1 {
		groups = lo.PartitionBy(benchmarks, func(b *Benchmark) string { return b.Load })
	}
	for i, group := range groups {
		folds[i%2] = append(folds[i%2], group...)
	}
	return folds
}

func heldOutErrors(misses []heldOut) (errs []HeldOutError) {
	for _, of := range []string{"all", "decode", "mixed", "prefill", "tpot", "ttft", "throughput"} {
		var count, before, after float64
		for _, m := range misses {
			if m.of == of {
				count, before, after = count+m.count, before+m.count*math.Abs(m.before-1), after+m.count*math.Abs(m.after-1)
			}
		}
		if count > 0 {
			errs = append(errs, HeldOutError{of, int(math.Round(count)), human.Round(100*before/count, 5), human.Round(100*after/count, 5)})
		}
	}
	return errs
}

func phaseOf(w *cost.Work) string {
	switch w.Prefills {
	case 0:
		return "decode"
	case w.Requests:
		return "prefill"
	}
	return "mixed"
}
