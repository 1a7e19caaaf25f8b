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
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

// blocks is the number of stretches into which each run is cut. Neighbouring steps are near
// copies, so a fit is tested on whole blocks that it did not see.
const blocks = 10

// How the calls are spent. The rest is for those with which a worker checks a Python script.
const (
	sampleShare = 0.5  // on one pass over the sample
	probeShare  = 0.25 // on passes over a part of it
	usableShare = 0.93 // on those and the approach together

	// The part is projected once for each knob, and so often besides: where the last stage starts,
	// where it ends, and for the held-out error.
	partPasses = 3

	mostSteps, mostPartSteps = 50_000, 2_000
)

// A KnobModel projects batches of one of the runs, with the knobs at the given settings.
type KnobModel func(run int, settings map[string]string, batches []model.Batch) ([]model.Estimate, error)

// SampleSize returns how many steps in all a fit can use within so many calls.
func SampleSize(calls int) int { return min(int(sampleShare*float64(calls)), mostSteps) }

// LeastCalls returns the calls that a fit of so many knobs to so many runs needs.
func LeastCalls(knobs, runs int) int {
	return int(float64(2*leastSteps*runs*(knobs+partPasses)) / probeShare)
}

// A knobStep is a sampled step of a run.
type knobStep struct {
	Step
	of         *Run
	run, index int // among the runs, and among the run's steps
	block      int // of the run's time
}

// A knobFit counts the model's calls. After an error it makes no more, and all residuals are 0.
type knobFit struct {
	model KnobModel
	calls int
	err   error
	width int // residuals of a step: one, or with a trace one for each class of kernel
}

// FitKnobs returns the values with which the model fits the runs best. The runs hold a sample of
// [SampleSize] steps, whose estimates are not used.
//
// It finds its way on about a hundred steps, with Gauss-Newton moves under a robust loss. The last
// move averages out the noise of the whole sample, for which only a part's slopes are measured.
func FitKnobs(knobs []external.Knob, runs []*Run, m KnobModel, calls int) (*external.Knobs, error) {
	var steps []knobStep
	for i, run := range runs {
		steps = append(steps, lo.Map(run.Steps(), func(s Step, j int) knobStep { return knobStep{s, run, i, j, j * blocks / len(run.steps)} })...)
	}
	if len(steps) < leastSteps {
		return nil, fmt.Errorf("a fit needs at least %d steps, and has %d", leastSteps, len(steps))
	}
	passes := len(knobs) + partPasses
	size := min(int(probeShare*float64(calls))/passes, mostPartSteps)
	part := thinned(steps, size)
	f := &knobFit{model: m, width: 1}
	if slices.ContainsFunc(runs, (*Run).tellsTerms) {
		f.width = int(model.NumClasses)
	}
	knobs = f.approach(thinned(part, max(size/8, leastSteps)), knobs, int(usableShare*float64(calls))-len(steps)-passes*len(part))

	t, estimates := f.linearise(part, knobs)
	before := robust.Loss(t.Residuals)
	t.extend(part, steps, f.residuals(steps, f.project(steps, knobs)))
	const worse = 1.05 // than the part's own noise explains: the model is not linear that far
	x := t.Solve(30)
	there := f.project(part, t.at(x))
	if robust.Loss(f.residuals(part, there)) <= worse*before {
		t.At, t.Residuals, estimates = x, t.ResidualsAt(x), there
	}
	c := &external.Knobs{Schema: external.KnobsSchema, Knobs: t.judge(steps)}
	c.Runs, c.HeldOutMAPEPct = f.score(runs, steps, part, t)
	c.Calls, c.Caveats = f.calls, caveats(c, withEstimates(runs, part, estimates))
	return c, f.err
}

// withEstimates returns the runs with only some of their steps, and an estimate for each.
func withEstimates(runs []*Run, steps []knobStep, estimates []model.Estimate) []*Run {
	byRun := lo.Map(runs, func(r *Run, _ int) []model.Estimate { return make([]model.Estimate, len(r.Steps())) })
	for i, s := range steps {
		byRun[s.run][s.index] = estimates[i]
	}
	return lo.Map(runs, func(r *Run, i int) *Run { return r.WithEstimates(byRun[i]) })
}

// thinned returns n of the steps, of each run and phase in proportion.
func thinned(steps []knobStep, n int) []knobStep {
	all := sample.Sample[knobStep]{Most: len(steps)}
	for _, s := range steps {
		*all.Add(sample.Stratum{Kind: s.run*int(model.NumPhases) + int(s.Batch.Totals().Phase())}) = s
	}
	return lo.Map(all.Thin(n, sample.Shares{}), func(p sample.Pick[knobStep], _ int) knobStep { return p.Step })
}

// approach returns values near the best ones. It stops before the calls made so far pass limit.
func (f *knobFit) approach(steps []knobStep, knobs []external.Knob, limit int) []external.Knob {
	const halvings, settled = 2, 0.01
	loss := func(knobs []external.Knob) float64 { return robust.Loss(f.residuals(steps, f.project(steps, knobs))) }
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

// project asks the model about steps, which are in order of run.
func (f *knobFit) project(steps []knobStep, knobs []external.Knob) (estimates []model.Estimate) {
	for _, ofRun := range lo.PartitionBy(steps, func(s knobStep) int { return s.run }) {
		var answers []model.Estimate
		if f.err == nil {
			answers, f.err = f.model(ofRun[0].run, external.Settings(knobs), lo.Map(ofRun, func(s knobStep, _ int) model.Batch { return s.Batch }))
			f.calls += len(ofRun)
		}
		if f.err != nil {
			answers = lo.Map(ofRun, func(s knobStep, _ int) model.Estimate { return model.Estimate{Seconds: s.Seconds} })
		}
		estimates = append(estimates, answers...)
	}
	return estimates
}

// residuals are those of the steps' totals, or where a trace tells them those of the terms, each as a share of
// its step. Then no knob makes up for kernels that the model lacks.
func (f *knobFit) residuals(steps []knobStep, estimates []model.Estimate) []float64 {
	all := make([]float64, f.width*len(steps))
	for i, s := range steps {
		step, err := s.of.projected(s.Step, estimates[i])
		f.err = cmp.Or(f.err, err)
		if !s.of.tellsTerms() || unmatched(&point{Step: step}) > strayShare*step.Estimate.Seconds {
			all[i*f.width] = math.Log(step.Estimate.Seconds / s.Seconds)
			continue
		}
		for _, m := range step.Matches {
			all[i*f.width+int(m.Classes[0])] = math.Log1p(max((m.Projected-m.Actual)/s.Seconds, 1.0/mostFactor-1))
		}
	}
	return all
}

func (r *Run) tellsTerms() bool {
	return r.Log.Kernels != nil && projector.UnknownShare(r.Log.Kernels) <= projector.MuchUnknown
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

// linearise returns the tangent at some knobs, and the estimates there.
func (f *knobFit) linearise(steps []knobStep, knobs []external.Knob) (*tangent, []model.Estimate) {
	estimates := f.project(steps, knobs)
	t := &tangent{knobs: knobs, width: f.width, Linear: robust.Linear{At: make([]float64, len(knobs)), Residuals: f.residuals(steps, estimates)}}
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
		slope := f.residuals(steps, f.project(steps, with(knobs, j, nudged)))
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
	return t, estimates
}

// extend makes the tangent of a part of the steps that of all, given their residuals. Each step
// borrows the slopes of the most similar one of its run. That slows the last move a little, but
// does not change where it leads.
func (t *tangent) extend(part, all []knobStep, residuals []float64) {
	places := lo.Map(part, func(s knobStep, _ int) [4]float64 { return s.place() })
	nearest := lo.Map(all, func(s knobStep, _ int) (best int) {
		place, least := s.place(), math.Inf(1)
		for i := range part {
			distance := 0.0
			for k, at := range place {
				distance += math.Abs(at - places[i][k])
			}
			if part[i].run == s.run && distance < least {
				best, least = i, distance
			}
		}
		return best
	})
	t.Residuals = residuals
	for j, slope := range t.Slopes {
		t.Slopes[j] = lo.FlatMap(nearest, func(i, _ int) []float64 { return slope[i*t.width:][:t.width] })
	}
}

// place has a batch's sizes on a log scale.
func (s knobStep) place() (place [4]float64) {
	t := s.Batch.Totals()
	for k, n := range [...]int{t.DecodeTokens, t.DecodeContext, t.PrefillTokens, t.PrefillTokens + t.PrefillContext} {
		place[k] = math.Log1p(float64(n))
	}
	return place
}

func informs(slope []float64) bool {
	return floats.Norm(slope, 2) > leastEffect*math.Sqrt(float64(len(slope)))
}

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
