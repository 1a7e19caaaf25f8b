package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/robust"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

// blocks is the number of stretches into which each run is cut. Neighbouring steps are near
// copies, so a fit is tested on whole blocks that it did not see.
const blocks = 10

const (
	// The last stage projects its steps once for each knob, and so often besides: where it starts, where it
	// ends, and for the held-out error.
	lastPasses = 3

	// Of the calls. The rest is for those with which a worker checks a Python script.
	lastShare   = 0.7  // on the last stage
	usableShare = 0.93 // on that and the approach together

	mostSteps = 20_000
)

// A KnobModel projects batches of one of the runs, with the knobs at the given settings.
type KnobModel func(run int, settings map[string]string, batches []model.Batch) ([]model.Estimate, error)

// SampleSize returns how many steps in all a fit of so many knobs can use within so many calls.
func SampleSize(knobs, calls int) int {
	return min(int(lastShare*float64(calls))/(knobs+lastPasses), mostSteps)
}

// LeastCalls returns the calls that a fit of so many knobs to so many runs needs.
func LeastCalls(knobs, runs int) int { return 8 * leastSteps * runs * (knobs + lastPasses) }

// A knobStep is a sampled step of a run.
type knobStep struct {
	Step
	run   int
	block int // of the run's time
}

// A knobFit counts the model's calls. After an error it makes no more, and all residuals are 0.
type knobFit struct {
	runs  []*Run
	model KnobModel
	calls int
	err   error
	width int // residuals of a step: one, or with a trace one for each class of kernel
}

// FitKnobs returns the values with which the model fits the runs best. The runs hold a sample of
// [SampleSize] steps, whose estimates are not used.
//
// It finds its way on a few of the steps, with Gauss-Newton moves under a robust loss, and makes the last move on all.
func FitKnobs(knobs []external.Knob, runs []*Run, m KnobModel, calls int) (*external.Knobs, error) {
	var steps []knobStep
	for i, run := range runs {
		steps = append(steps, lo.Map(run.Steps, func(s Step, j int) knobStep { return knobStep{s, i, j * blocks / max(len(run.Steps), blocks)} })...)
	}
	f := &knobFit{runs: runs, model: m, width: 1}
	if slices.ContainsFunc(runs, (*Run).tellsTerms) {
		f.width = int(model.NumClasses)
	} else if len(steps) < leastSteps {
		return nil, fmt.Errorf("a fit needs at least %d steps, and has %d", leastSteps, len(steps))
	}
	steps = thinned(steps, SampleSize(len(knobs), calls))
	knobs = f.approach(thinned(steps, max(len(steps)/20, leastSteps)), knobs, int(usableShare*float64(calls))-(len(knobs)+lastPasses)*len(steps))

	t, fitted := f.linearise(steps, knobs)
	x := t.Solve(30)
	there := f.project(steps, t.at(x))
	if robust.Loss(f.residuals(there)) <= robust.Loss(t.Residuals) { // if not, the model is not linear that far
		t.At, t.Residuals, fitted = x, t.ResidualsAt(x), there
	}
	c := &external.Knobs{Schema: external.KnobsSchema, Knobs: t.judge(steps)}
	c.Runs, c.HeldOutMAPEPct = f.score(steps, t)
	c.Calls, c.Caveats = f.calls, caveats(c, f.runsOf(fitted))
	return c, f.err
}

// runsOf returns the runs with only the given steps.
func (f *knobFit) runsOf(steps []knobStep) []*Run {
	return lo.Map(f.runs, func(r *Run, i int) *Run {
		run := *r
		run.Steps = lo.FilterMap(steps, func(s knobStep, _ int) (Step, bool) { return s.Step, s.run == i })
		return &run
	})
}

// thinned returns at most n of the steps, evenly spaced.
func thinned(steps []knobStep, n int) []knobStep {
	n = min(n, len(steps))
	return lo.Times(n, func(i int) knobStep { return steps[i*len(steps)/n] })
}

// approach returns values near the best ones. It stops before the calls made so far pass limit.
func (f *knobFit) approach(steps []knobStep, knobs []external.Knob, limit int) []external.Knob {
	const halvings, settled = 2, 0.01
	loss := func(knobs []external.Knob) float64 { return robust.Loss(f.residuals(f.project(steps, knobs))) }
	affords := func(passes int) bool { return f.err == nil && f.calls+passes*len(steps) <= limit }
	triedEnds := make([]bool, len(knobs))
	for affords(len(knobs) + halvings + 2) {
		t, _ := f.linearise(steps, knobs)
		before := robust.Loss(t.Residuals)
		x, least := robust.Descend(t.At, t.Solve(20), before, halvings, func(x []float64) float64 { return loss(t.at(x)) })
		knobs = t.at(x)
		// A knob may do nothing here, as when a roofline's other side binds, and yet matter elsewhere.
		for j, slope := range t.Slopes {
			if informs(slope) || triedEnds[j] || !affords(2) {
				continue
			}
			triedEnds[j] = true
			for _, end := range []float64{0.1, 0.9} {
				other := with(knobs, j, knobs[j].At(end))
				l := loss(other)
				if l < (1-settled)*least {
					knobs, least = other, l
				}
			}
		}
		if least >= (1-settled)*before {
			break
		}
	}
	return knobs
}

// project returns the steps, which are in order of run, with the model's estimates. For a trace they are of the device's time.
func (f *knobFit) project(steps []knobStep, knobs []external.Knob) (projected []knobStep) {
	for _, ofRun := range lo.PartitionBy(steps, func(s knobStep) int { return s.run }) {
		var answers []model.Estimate
		if f.err == nil {
			answers, f.err = f.model(ofRun[0].run, external.Settings(knobs), lo.Map(ofRun, func(s knobStep, _ int) model.Batch { return s.Batch }))
			f.calls += len(ofRun)
		}
		for i, s := range ofRun {
			result := projector.Result{Step: model.Step{Batch: s.Batch, Kernels: s.Kernels}, Estimate: lo.NthOr(answers, i, model.Estimate{Seconds: s.Seconds})}
			f.runs[s.run].Terms.Match(&result)
			s.Estimate, s.Matches, f.err = result.Estimate, result.Matches, cmp.Or(f.err, result.Err)
			projected = append(projected, s)
		}
	}
	return projected
}

// residuals are those of the steps' totals, or where a trace tells them those of the terms, each as a share of
// its step. Then no knob makes up for kernels that the model lacks.
func (f *knobFit) residuals(steps []knobStep) []float64 {
	all := make([]float64, f.width*len(steps))
	for i, s := range steps {
		if !f.runs[s.run].tellsTerms() || s.unmatched() > strayShare*s.Estimate.Seconds {
			all[i*f.width] = math.Log(s.Estimate.Seconds / s.Seconds)
			continue
		}
		for _, m := range s.Matches {
			all[i*f.width+int(m.Classes[0])] = math.Log1p(max((m.Projected-m.Actual)/s.Seconds, 1.0/mostFactor-1))
		}
	}
	return all
}

func (r *Run) tellsTerms() bool {
	return r.traced() && projector.UnknownShare(r.Log.Kernels) <= projector.MuchUnknown
}

const (
	nudge   = 0.05 // of a value, for a slope; wide enough for a model that rounds its answers
	maxMove = 3    // the factor by which a positive value may change in one round

	// leastEffect is what a nudge of an informed knob does to a step's time.
	leastEffect = 2e-4
)

// A tangent is the model's answers as linear in each knob, near some values. Its unknowns count
// nudges. Time is linear in a cost but in the inverse of an efficiency, so a knob that shortens
// steps is taken by its inverse: knobs that trade off then do so along a straight line.
type tangent struct {
	robust.Linear
	knobs  []external.Knob // with the values at which the unknowns are 0
	nudged []float64       // and at which they are 1
	powers []float64       // 1 or -1
	width  int             // as the fit's
}

// linearise returns the tangent at some knobs, and the steps as projected there.
func (f *knobFit) linearise(steps []knobStep, knobs []external.Knob) (*tangent, []knobStep) {
	there := f.project(steps, knobs)
	t := &tangent{knobs: knobs, width: f.width, Linear: robust.Linear{At: make([]float64, len(knobs)), Residuals: f.residuals(there)}}
	for j, k := range knobs {
		by, least, most := nudge*k.Value, k.Value/maxMove, k.Value*maxMove
		if k.Low < 0 {
			by, least, most = nudge*(k.High-k.Low), k.Low, k.High
		}
		by = min(by, (k.High-k.Low)/2)
		if k.Value+by > k.High {
			by = -by
		}
		nudged := k.Within(k.Value + by)
		slope := f.residuals(f.project(steps, with(knobs, j, nudged)))
		floats.Sub(slope, t.Residuals)
		power := 1.0
		if k.Low >= 0 && floats.Sum(slope)*(nudged-k.Value) < 0 {
			power = -1
		}
		t.Slopes, t.nudged, t.powers = append(t.Slopes, slope), append(t.nudged, nudged), append(t.powers, power)

		var from, to float64 // a knob that has no effect stays where it is
		if informs(slope) {
			from, to = t.nudges(j, k.Within(least)), t.nudges(j, k.Within(most))
		}
		t.Least, t.Most = append(t.Least, min(from, to)), append(t.Most, max(from, to))
	}
	return t, there
}

func informs(slope series) bool { return slope.rms() > leastEffect }

// nudges returns the unknown of knob j at a value.
func (t *tangent) nudges(j int, value float64) float64 {
	start := math.Pow(t.knobs[j].Value, t.powers[j])
	return (math.Pow(value, t.powers[j]) - start) / (math.Pow(t.nudged[j], t.powers[j]) - start)
}

// at returns the knobs at some unknowns.
func (t *tangent) at(x []float64) []external.Knob {
	return lo.Map(t.knobs, func(k external.Knob, j int) external.Knob {
		start := math.Pow(k.Value, t.powers[j])
		k.Value = k.Within(math.Pow(start+x[j]*(math.Pow(t.nudged[j], t.powers[j])-start), t.powers[j]))
		return k
	})
}

// with returns a copy of the knobs in which one has another value.
func with(knobs []external.Knob, j int, value float64) []external.Knob {
	knobs = slices.Clone(knobs)
	knobs[j].Value = value
	return knobs
}
