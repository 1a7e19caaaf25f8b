package calibrate

import (
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/internal/cost"
	"stepcheck/model/sample"
)

// binSamples is the most steps that are kept of one kind and size in a run.
const binSamples = 200

// A step is a measured step, reduced to what a fit needs.
type step struct {
	cost.Work
	seconds float64
	start   float64 // the run's measured time before the step
}

// A Run is what a fit keeps of the steps, or of the benchmarks, that were measured on one deployment.
type Run struct {
	Operators *cost.Operators
	Identity  any // comparable; runs with equal ones share a correction

	Benchmarks []*Benchmark

	Steps   int
	Seconds float64
	Extent  Extent
	kept    sample.Sample[step]
}

// Add adds the run's next step, and does not keep w.
func (r *Run) Add(w *cost.Work, seconds float64) {
	r.kept.Most = binSamples
	kept := r.kept.Add(sample.Stratum{Kind: kindOf(w), Size: sizeOf(int(w.Tokens))})
	if kept != nil {
		*kept = step{Work: *w, seconds: seconds, start: r.Seconds}
		kept.Attention = slices.Clone(w.Attention)
	}
	r.Steps++
	r.Seconds += seconds
	r.Extent.include(w)
}

func (r *Run) time(w *cost.Work, p *cost.Parameters) float64 {
	t := r.Operators.Time(w, p)
	return t.Total()
}

// A point is a sample with its place in a fit.
type point struct {
	*step
	run     *Run
	steps   float64 // that it stands for
	fold    int     // alternate tenths of the run's time
	heldOut float64 // its time by a fit to the other fold
}

func (r *Run) points() []point {
	const blocks = 10
	return lo.Map(r.kept.All(), func(p sample.Pick[step], _ int) point {
		return point{step: &p.Step, run: r, steps: p.Weight, fold: int(blocks*p.Step.start/r.Seconds) % 2}
	})
}

func (pt *point) time(p *cost.Parameters) float64 { return pt.run.time(&pt.Work, p) }
