package calibrate

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/internal/cost"
)

// How far the fits move the defaults. They were chosen by the left-out errors, which depend little on them.
const (
	kernelNoise, runNoise = 0.0012, 0.0018 // see [solve]
	hostShare             = 0.2            // of a host parameter's width, for a source's own factor
	levelWidth            = 0.005          // of a source's factor on all its times
	far                   = 0.2            // the miss at which an observation counts half
	rounds                = 2              // of playing the benchmarks anew
)

// byGroup shares each parameter among its groups. The widths are shares of the parameter's own, in the order of [cost.Groups].
func byGroup(widths [4]float64, own sharing) sharing {
	return func(s *subject, p cost.Parameter) []knob {
		knobs := own(s, p)
		for scope, groups := range s.deployment.Groups(p) {
			for i := 0; i < len(groups) && p != cost.Level; i++ {
				knobs = append(knobs, knob{groups[i], p, widths[scope] * p.Info().Width, false})
			}
		}
		return knobs
	}
}

// Priors fits the factors that kernel timings give. Some devices' kernels were launched by
// the host and some by a graph, so each device's fixed time is largely its own, as is its host's wiring.
func (k *Kernels) Priors() (cost.Factors, error) {
	subjects, err := k.subjects(true, func(d *cost.Deployment) cost.Parameters { return d.Parameters() })
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(subjects, byFamily)
	share := byGroup([4]float64{0.7, 1, 0.3, 0.5}, func(s *subject, p cost.Parameter) []knob {
		if p != cost.KernelTime && !s.deployment.Wired(p) {
			return nil
		}
		return []knob{{s.deployment.Device.ID, p, 1, true}}
	})
	return solve(subjects, withRouting(share), kernelNoise, nil).factors(), nil
}

// byFamily puts together the subjects that share most knobs, which the solver is faster for.
func byFamily(a, b *subject) int {
	return cmp.Compare(a.deployment.Family.Name, b.deployment.Family.Name)
}

// ofSource gives each data source factors for its hosts, and a small one on all its times, so that they do not bend the devices' physics.
func ofSource(s *subject, p cost.Parameter) []knob {
	switch of := p.Info().Of; {
	case p == cost.Level:
		return []knob{{s.source, p, levelWidth, true}}
	case of == cost.OfHost || of == cost.OfScheduling:
		return []knob{{s.source, p, hostShare * p.Info().Width, true}}
	}
	return nil
}

// A Score is a benchmark as the defaults project it, and as a fit does that saw nothing of its data source.
type Score struct {
	Label                     any
	Measured, Fitted, LeftOut Figures
	Grade                     cost.Grade // by the other sources
	Margin                    float64    // the factor on TPOT for that grade

	benchmark *Benchmark
}

// FitDefaults fits the factors of runs on top of those of kernels, and measures their errors. The
// benchmarks must have been played under the kernels' factors alone.
func FitDefaults(kernels cost.Factors, runs []*Run) (*cost.Defaults, []Score, error) {
	subjects := subjectsOf(runs, kernels)
	all := slices.SortedStableFunc(slices.Values(lo.Map(runs, func(r *Run, _ int) *subject { return subjects[r] })), byFamily)
	share := byGroup([4]float64{0.2, 1.2, 0.5, 1.1}, ofSource)
	benchmarks := benchmarksOf(runs)
	f := solve(all, share, runNoise, nil)
	for range rounds {
		err := each(benchmarks, func(_ int, b *Benchmark) error { return b.replay(f.parameters(subjects[b.run]), true) })
		if err != nil {
			return nil, nil, err
		}
		f = solveTwice(all, share, f)
	}
	defaults := &cost.Defaults{Schema: "stepcheck.defaults/2", Kernels: kernels, Runs: f.factors(), Measured: coverageOf(runs)}

	factors, coverage := map[string]cost.Factors{}, map[string]cost.Coverage{}
	for _, source := range lo.Uniq(lo.Map(benchmarks, func(b *Benchmark, _ int) string { return b.run.Source })) {
		factors[source] = solveTwice(lo.Reject(all, func(s *subject, _ int) bool { return s.source == source }), share, nil).factors()
		coverage[source] = coverageOf(lo.Reject(runs, func(r *Run, _ int) bool { return r.Source == source }))
	}
	scores := make([]Score, len(benchmarks))
	err := each(benchmarks, func(i int, b *Benchmark) error {
		d := b.run.Deployment
		fitted, fittedErr := b.Play(new(d.Parameters(kernels, defaults.Runs)))
		leftOut, leftOutErr := b.Play(new(d.Parameters(kernels, factors[b.run.Source])))
		scores[i] = Score{Label: b.Label, Measured: b.Measured, Fitted: fitted, LeftOut: leftOut, benchmark: b}
		scores[i].Grade, _ = Cover(coverage[b.run.Source], d, b.size)
		return cmp.Or(fittedErr, leftOutErr)
	})
	defaults.Margins = marginsOf(scores)
	for i, s := range scores {
		scores[i].Margin = defaults.Margins[s.Grade].TPOT
	}
	return defaults, scores, err
}

// solveTwice discounts what a first fit misses by far, such as a card that is not the one stated.
func solveTwice(subjects []*subject, share sharing, start *fit) *fit {
	first := solve(subjects, share, runNoise, start)
	return solve(lo.Map(subjects, func(whole *subject, _ int) *subject {
		s, p := *whole, first.parameters(whole)
		s.observations = lo.Map(s.observations, func(o observation, _ int) observation {
			miss := math.Log(o.time(p)/o.seconds) / far
			return observation{o.weight / (1 + miss*miss), o.seconds, o.time}
		})
		return &s
	}), share, runNoise, first)
}

// subjectsOf counts each data source alike, unless it has only a few benchmarks. In a log, decodes count four times as
// much as steps with prefill, and what the priors miss by far is left out: a stall, or a faulty timer.
func subjectsOf(runs []*Run, kernels cost.Factors) map[*Run]*subject {
	const few, mostPoints = 4, 150
	subjects := map[*Run]*subject{}
	for _, own := range lo.GroupBy(runs, func(r *Run) string { return r.Source }) {
		benchmarks := lo.SumBy(own, func(r *Run) int { return len(r.Benchmarks) })
		for _, r := range own {
			s := &subject{deployment: r.Deployment, source: r.Source, base: r.Deployment.Parameters(kernels), physical: true}
			points := r.points()
			points = lo.Filter(points, func(pt point, i int) bool {
				return i%(1+len(points)/mostPoints) == 0 && !tooFar(pt.seconds/pt.time(&s.base))
			})
			share := 1 / float64(len(own))
			s.observations = observe(points, &s.base, [numKinds]float64{0.8 * share, 0.2 * share})
			for _, b := range r.Benchmarks {
				s.observations = append(s.observations, b.observations(1/float64(benchmarks+few))...)
			}
			subjects[r] = s
		}
	}
	return subjects
}
