package calibrate

import (
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/internal/cost"
	"stepcheck/model/sample"
)

// A Run is what a fit keeps of the steps, or of the benchmarks, that were measured on one deployment.
type Run struct {
	Deployment *cost.Deployment
	Operators  *cost.Operators
	Identity   any    // comparable; runs with equal ones share a correction
	Source     string // the group that measured it

	Benchmarks []*Benchmark

	Steps   int
	Seconds float64
	Extent  Extent
	size    cost.Size
	kept    sample.Sample[step]
}

// A step is reduced to what a fit needs.
type step struct {
	cost.Work
	operators *cost.Operators
	seconds   float64
	start     float64   // the run's measured time before the step
	terms     []float64 // by class of kernel, if a profiler measured them; 0 for one that cannot be judged
}

func newStep(o *cost.Operators, w *cost.Work, seconds float64) step {
	s := step{Work: *w, operators: o, seconds: seconds}
	s.Attention = slices.Clone(w.Attention)
	return s
}

// time leaves out what a profiler's step does: the host, and a class that was not measured.
func (s *step) time(p *cost.Parameters) float64 {
	t := s.operators.Time(&s.Work, p)
	if s.terms == nil {
		return t.Total()
	}
	return lo.Sum(lo.Filter(t.Terms[:cost.Host], func(_ float64, class int) bool { return s.terms[class] > 0 }))
}

// Add adds the run's next step, and does not keep w. Terms may be nil.
func (r *Run) Add(w *cost.Work, seconds float64, terms []float64) {
	r.kept.Most = 200
	kept := r.kept.Add(sample.Stratum{Kind: kindOf(w), Size: sizeOf(int(w.Tokens))})
	if kept != nil {
		*kept = newStep(r.Operators, w, seconds)
		kept.start, kept.terms = r.Seconds, terms
	}
	r.Steps++
	r.Seconds += seconds
	r.include(w)
}

func (r *Run) include(w *cost.Work) {
	r.Extent.include(w)
	r.size = cost.Size{Tokens: max(r.size.Tokens, int(w.Longest)), Requests: max(r.size.Requests, int(w.Requests))}
}

// A point is a sampled step with its place in a fit.
type point struct {
	*step
	run   *Run
	steps float64 // that it stands for
	fold  int     // alternate tenths of the run's time
}

func (r *Run) points() []point {
	const blocks = 10
	return lo.Map(r.kept.All(), func(p sample.Pick[step], _ int) point {
		return point{step: &p.Step, run: r, steps: p.Weight, fold: int(blocks*p.Step.start/r.Seconds) % 2}
	})
}

// observe weighs a run's points, so that decode steps and steps with prefill have their shares, unless a
// kind has only a few. Within a kind, a size counts by the square root of its time: the common sizes make
// the total, but the rare ones pin the slopes. That time is projected, or a stall would add to its own weight.
func observe(points []point, p *cost.Parameters, shares [numKinds]float64) (all []observation) {
	var steps [numKinds]float64
	var seconds [numKinds][numSizes]float64
	for _, pt := range points {
		steps[kindOf(&pt.Work)] += pt.steps
		seconds[kindOf(&pt.Work)][sizeOf(int(pt.Tokens))] += pt.steps * pt.time(p)
	}
	for _, pt := range points {
		kind, few := kindOf(&pt.Work), 20.0
		if pt.terms != nil { // kernels' times hardly vary
			few = 0
		}
		weight := pt.steps * pt.time(p) / math.Sqrt(seconds[kind][sizeOf(int(pt.Tokens))]) / lo.SumBy(seconds[kind][:], math.Sqrt)
		all = append(all, pt.observations(weight*shares[kind]*steps[kind]/(steps[kind]+few), p)...)
	}
	return all
}

// observations are the step's time, or else each measured term that the model has too.
func (s *step) observations(weight float64, p *cost.Parameters) (all []observation) {
	if s.terms == nil {
		return []observation{{weight, s.seconds, s.time}}
	}
	for class, seconds := range s.terms {
		term := func(p *cost.Parameters) float64 { return s.operators.Time(&s.Work, p).Terms[class] }
		if seconds > 0 && term(p) > 0 {
			all = append(all, observation{weight * math.Sqrt(seconds/s.seconds), seconds, term})
		}
	}
	return all
}
