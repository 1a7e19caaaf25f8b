package diagnose

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// Blocks is the number of stretches into which each run is cut. Neighbouring steps are near
// copies, so a fit is tested on whole blocks that it did not see.
const Blocks = 10

// A Run is a sample of one log's steps, with a model's estimate of each. It keeps every scored
// step, so give it the results of a replay with a balanced sample.
type Run struct {
	Log        model.Run         // with the deployment as it was named
	Projector  string            // its name
	Deployment *model.Deployment // nil if the built-in model does not know it

	steps           []Step
	logged, sampled [model.NumPhases]int
	seen, failed    int
	seconds         float64
	probes          map[string]point // by workload
}

// A Step is a sampled step.
type Step struct {
	Batch    model.Batch
	Seconds  float64
	Estimate model.Estimate
	Weight   float64 // how many of the log's steps it stands for
	Block    int     // from 0 to Blocks - 1, in order of time
}

// Add takes the run's next result. It fits [projector.Replay] as its deliver function.
func (r *Run) Add(result *projector.Result) error {
	step := &result.Step
	phase := step.Batch.Totals().Phase()
	r.logged[phase]++
	r.seen++
	r.seconds += step.Seconds
	switch {
	case result.Err != nil:
		r.failed++
	case result.Scored():
		r.sampled[phase]++
		r.steps = append(r.steps, Step{Batch: slices.Clone(step.Batch), Seconds: step.Seconds, Estimate: result.Estimate})
	}
	return nil
}

// Steps returns the scored steps so far, in log order.
func (r *Run) Steps() []Step {
	steps := slices.Clone(r.steps)
	for i := range steps {
		phase := steps[i].Batch.Totals().Phase()
		steps[i].Weight = float64(r.logged[phase]) / float64(r.sampled[phase])
		steps[i].Block = i * Blocks / len(steps)
	}
	return steps
}

// WithEstimates returns a copy of the run with another estimate for each of its Steps. A step
// whose estimate has no time leaves the sample.
func (r *Run) WithEstimates(estimates []model.Estimate) *Run {
	other := *r
	other.steps, other.probes = nil, nil
	for i, step := range r.steps {
		step.Estimate = estimates[i]
		if step.Estimate.Seconds > 0 {
			other.steps = append(other.steps, step)
		} else {
			other.sampled[step.Batch.Totals().Phase()]--
		}
	}
	return &other
}

// Terms that are not the model's own.
const (
	totalTerm = "total"
	otherTerm = "other" // what the model's terms leave of its total
)

// A point is a step, reduced to what corrections are made of.
type point struct {
	Step
	run    *Run
	totals model.Totals
	pairs  float64            // of a prefill's query and a key that it attends to
	terms  map[string]float64 // they add up to the estimate
}

func (p *point) tp() float64 { return float64(cmp.Or(p.run.Log.Spec.TP, 1)) }

// evidence is the steps of all the runs.
type evidence struct {
	runs   []*Run
	points []point
	terms  []string // sorted; none if the model gives only a total
	roles  map[string]role

	start      []float64 // each step's projected time over its actual one
	tolerances []tolerance

	ignored  []string // terms that are longer than the total, and so no part of it
	overlaps bool     // the terms add up to more than the total
	termless int      // steps that are left out because they alone have no terms
}

func newEvidence(runs []*Run) *evidence {
	e := &evidence{runs: runs}
	for _, run := range runs {
		for _, step := range run.Steps() {
			e.points = append(e.points, newPoint(run, step))
		}
	}
	e.ignoreOversize()
	e.findTerms()
	e.start = e.column(func(p *point) float64 { return p.Estimate.Seconds / p.Seconds })
	e.tolerances = e.newTolerances()
	return e
}

// findTerms names the model's terms, if most steps have any, and leaves out the other steps.
func (e *evidence) findTerms() {
	withTerms := lo.Filter(e.points, func(p point, _ int) bool { return len(p.terms) > 0 })
	if 2*len(withTerms) < len(e.points) {
		return
	}
	e.points, e.termless = withTerms, len(e.points)-len(withTerms)
	var sums stats.Terms
	for i := range e.points {
		e.overlaps = e.points[i].reconcile() || e.overlaps
		sums.Merge(e.points[i].terms)
	}
	e.terms = slices.Sorted(maps.Keys(sums))
	e.roles = lo.SliceToMap(e.terms, func(term string) (string, role) { return term, e.roleOf(term) })
}

func newPoint(run *Run, step Step) point {
	p := point{Step: step, run: run, totals: step.Batch.Totals(), terms: maps.Collect(step.Estimate.Terms())}
	for _, r := range step.Batch {
		if !r.Decoding {
			p.pairs += float64(r.Tokens) * (float64(r.Context) + float64(r.Tokens+1)/2)
		}
	}
	return p
}

// roundingShare is the share of a total by which its terms may miss it.
const roundingShare = 0.01

// ignoreOversize drops the terms that cannot be part of the total, such as a model's own start-up time.
func (e *evidence) ignoreOversize() {
	over := map[string]int{}
	for _, p := range e.points {
		for name, seconds := range p.terms {
			if seconds > (1+roundingShare)*p.Estimate.Seconds {
				over[name]++
			}
		}
	}
	e.ignored = slices.Sorted(maps.Keys(lo.PickBy(over, func(_ string, steps int) bool { return 2*steps > len(e.points) })))
	for _, p := range e.points {
		maps.DeleteFunc(p.terms, func(name string, _ float64) bool { return slices.Contains(e.ignored, name) })
	}
}

// reconcile makes the terms add up to the total, and reports whether they exceeded it.
func (p *point) reconcile() (exceeded bool) {
	sum, total := 0.0, p.Estimate.Seconds
	for _, name := range slices.Sorted(maps.Keys(p.terms)) {
		sum += p.terms[name]
	}
	if sum < (1-roundingShare)*total {
		p.terms[otherTerm] += total - sum
		return false
	}
	for name := range p.terms {
		p.terms[name] *= total / sum
	}
	return sum > (1+roundingShare)*total
}

// seconds returns a term's time in a step; the total is a term too.
func (p *point) seconds(term string) float64 {
	if term == totalTerm {
		return p.Estimate.Seconds
	}
	return p.terms[term]
}

// column returns f of each sampled step.
func (e *evidence) column(f func(p *point) float64) []float64 {
	return lo.Times(len(e.points), func(i int) float64 { return f(&e.points[i]) })
}

// mean returns the mean of f over the logs' steps, as the sample estimates it.
func (e *evidence) mean(f func(p *point) float64) float64 {
	var sum, weight float64
	for i := range e.points {
		sum += e.points[i].Weight * f(&e.points[i])
		weight += e.points[i].Weight
	}
	return sum / weight
}

// size returns a term's seconds in the mean step.
func (e *evidence) size(term string) float64 {
	return e.mean(func(p *point) float64 { return p.seconds(term) })
}

// deployments groups the runs by model, device and precision.
func (e *evidence) deployments() [][]*Run {
	return lo.PartitionBy(e.runs, func(r *Run) [4]string {
		spec := r.Log.Spec
		return [4]string{spec.Model, spec.Device, spec.WeightBits, spec.KVBits}
	})
}

// mape returns the MAPE, in percent, of the model with a correction.
func (e *evidence) mape(c correction) float64 {
	return 100 * e.mean(func(p *point) float64 { return math.Abs(c.project(p)/p.Seconds - 1) })
}

// quantile returns a quantile of f over the sampled steps for which it is positive; 0 if none is.
func (e *evidence) quantile(q float64, f func(p *point) float64) float64 {
	var values []float64
	for i := range e.points {
		v := f(&e.points[i])
		if v > 0 {
			values = append(values, v)
		}
	}
	if values == nil {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)-1)+0.5)]
}
