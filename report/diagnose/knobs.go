package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/robust"
	"stepcheck/projector"
	"stepcheck/projector/external"
	"stepcheck/report"
)

const (
	blocks = 10 // of each run's time. Neighbouring steps are near copies, so a fit is tested on whole blocks that it did not see

	nudge       = 0.05 // wide enough for a model that rounds its answers
	leastEffect = 2e-4 // of a nudge of an informed knob on a step's time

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

// A knobFit counts the model's calls. After an error it makes no more, and all residuals are 0.
//
// Its unknowns count nudges from where the knobs start. A nudge is a factor, unless the knob may be negative.
type knobFit struct {
	runs  []*Run
	knobs []external.Knob
	model KnobModel
	calls int
	err   error
	width int // residuals of a step: one, or with a trace one for each class of kernel
}

// nudges returns the unknown of a knob at a place in its range.
func nudges(k external.Knob, place float64) float64 {
	if k.Low < 0 {
		return (k.At(place) - k.Value) / (k.High - k.Low) / nudge
	}
	return math.Log(k.At(place)/k.Value) / nudge
}

// at returns the knobs at some unknowns.
func (f *knobFit) at(x []float64) []external.Knob {
	return lo.Map(f.knobs, func(k external.Knob, j int) external.Knob {
		value := k.Value * math.Exp(nudge*x[j])
		if k.Low < 0 {
			value = k.Value + nudge*x[j]*(k.High-k.Low)
		}
		k.Value = k.Within(value)
		return k
	})
}

// FitKnobs returns the values with which the model fits the runs best. The runs hold a sample of
// [SampleSize] steps, whose estimates are not used.
//
// It finds its way on a few of the steps, with Gauss-Newton moves under a robust loss, and makes the last move on all.
func FitKnobs(knobs []external.Knob, runs []*Run, m KnobModel, calls int) (*external.Knobs, error) {
	steps := pointsOf(runs)
	f := &knobFit{runs: runs, knobs: knobs, model: m, width: 1}
	if slices.ContainsFunc(runs, (*Run).tellsTerms) {
		f.width = int(model.NumClasses)
	} else if len(steps) < leastSteps {
		return nil, fmt.Errorf("a fit needs at least %d steps, and has %d", leastSteps, len(steps))
	}
	steps = thinned(steps, SampleSize(len(knobs), calls))
	x := f.approach(thinned(steps, max(len(steps)/20, leastSteps)), int(usableShare*float64(calls))-(len(knobs)+lastPasses)*len(steps))

	last := f.problem(steps, calls)
	last.Linearise(x)
	x = last.Solve(30)
	fitted := f.project(steps, x)
	if robust.Loss(f.residuals(fitted)) <= robust.Loss(last.Residuals) { // if not, the model is not linear that far
		last.At, last.Residuals = x, last.ResidualsAt(x)
	}
	c := &external.Knobs{Schema: external.KnobsSchema, Knobs: f.judge(steps, last.Linear)}
	c.Runs, c.HeldOutMAPEPct = f.score(steps, last.Linear)
	c.Calls, c.Caveats = f.calls, f.caveats(c, fitted)
	return c, f.err
}

// thinned returns at most n of the steps, evenly spaced.
func thinned(steps []*point, n int) []*point {
	n = min(n, len(steps))
	return lo.Times(n, func(i int) *point { return steps[i*len(steps)/n] })
}

// problem is the fit to some steps. Once the calls made so far would pass limit, nothing is better than where it is.
func (f *knobFit) problem(steps []*point, limit int) *robust.Problem {
	each := func(place float64) []float64 {
		return lo.Map(f.knobs, func(k external.Knob, _ int) float64 { return nudges(k, place) })
	}
	p := &robust.Problem{Linear: robust.Linear{At: make([]float64, len(f.knobs)), Least: each(0), Most: each(1)}, Settled: 0.01}
	p.Evaluate = func(x []float64) []float64 {
		if f.calls+len(steps) > limit {
			return slices.Repeat([]float64{mostFactor}, f.width*len(steps))
		}
		return f.residuals(f.project(steps, x))
	}
	p.Differentiate = func(x, residuals []float64) [][]float64 {
		return lo.Map(x, func(at float64, j int) []float64 {
			by := math.Copysign(min(1, (p.Most[j]-p.Least[j])/2), p.Most[j]+p.Least[j]-2*at) // towards the middle
			return series(p.Evaluate(with(x, j, at+by))).plus(-1, residuals).scaled(1 / by)
		})
	}
	return p
}

// approach returns unknowns near the best ones.
func (f *knobFit) approach(steps []*point, limit int) []float64 {
	p := f.problem(steps, limit)
	x, least := p.Minimise()
	// A knob may do nothing here, as when a roofline's other side binds, and yet matter elsewhere.
	for j, slope := range p.Slopes {
		for _, end := range []float64{0.1, 0.9} {
			p.At = with(x, j, nudges(f.knobs[j], end))
			if !informs(slope) && robust.Loss(p.Evaluate(p.At)) < (1-p.Settled)*least {
				x, least = p.Minimise()
			}
		}
	}
	return x
}

func with(x []float64, j int, value float64) []float64 {
	return slices.Replace(slices.Clone(x), j, j+1, value)
}

func informs(slope series) bool { return slope.rms() > leastEffect }

// project returns the steps, which are in order of run, with the model's estimates. For a trace they are of the device's time.
func (f *knobFit) project(steps []*point, x []float64) (projected []*point) {
	for _, ofRun := range lo.PartitionBy(steps, func(s *point) *Run { return s.run }) {
		var answers []model.Estimate
		if f.err == nil {
			answers, f.err = f.model(slices.Index(f.runs, ofRun[0].run), external.Settings(f.at(x)), lo.Map(ofRun, func(s *point, _ int) model.Batch { return s.Batch }))
			f.calls += len(ofRun)
		}
		for i, s := range ofRun {
			result := projector.Result{Step: model.Step{Batch: s.Batch, Kernels: s.Kernels}, Estimate: lo.NthOr(answers, i, model.Estimate{Seconds: s.Seconds})}
			s.run.Terms.Match(&result)
			p := *s
			p.Estimate, p.Matches, p.terms = result.Estimate, result.Matches, maps.Collect(result.Estimate.Terms())
			projected, f.err = append(projected, &p), cmp.Or(f.err, result.Err)
		}
	}
	return projected
}

// residuals are those of the steps' totals, or where a trace tells them those of the terms, each as a share of
// its step. Then no knob makes up for kernels that the model lacks.
func (f *knobFit) residuals(steps []*point) []float64 {
	all := make([]float64, f.width*len(steps))
	for i, s := range steps {
		if !s.run.tellsTerms() || s.unmatched() > strayShare*s.Estimate.Seconds {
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

// judge returns the knobs at t.At, with how well the steps determine each.
func (f *knobFit) judge(steps []*point, t robust.Linear) []external.Knob {
	knobs := f.at(t.At)
	without := lo.Times(blocks, func(block int) []external.Knob {
		return f.at(t.Subset(func(i int) bool { return steps[i/f.width].block != block }).Solve(10))
	})
	// With these ridges, a knob is tied if others can undo about nine tenths of what it does to the steps.
	t.Ridge = lo.Map(t.Slopes, func(slope []float64, _ int) float64 { return math.Pow(max(series(slope).rms()/6, 3.5*leastEffect), 2) })
	for j, known := range t.Explain() {
		k := &knobs[j]
		k.Informed = informs(t.Slopes[j])
		if k.Informed {
			k.AtBound = k.Value == k.At(0) || k.Value == k.At(1)
			k.Noise = human.Round(robust.Jackknife(lo.Map(without, func(knobs []external.Knob, _ int) float64 { return knobs[j].Value })), 2)
			k.TiedTo = lo.Map(known.Tied, func(other, _ int) string { return knobs[other].Name })
		}
	}
	return knobs
}

// score fits the odd blocks of the steps and asks the model about the even ones, and the reverse. It
// returns each run's record, and the held-out MAPE of all. One traced step has none.
func (f *knobFit) score(steps []*point, t robust.Linear) ([]external.FittedRun, *float64) {
	var unseen []*point
	for fold := range 2 {
		own, others := lo.FilterReject(steps, func(s *point, _ int) bool { return s.block%2 == fold })
		if len(others) > 0 {
			x := t.Subset(func(i int) bool { return steps[i/f.width].block%2 != fold }).Solve(20)
			unseen = append(unseen, f.project(own, x)...)
		}
	}
	mape := func(runs ...*Run) *float64 {
		own := lo.Filter(unseen, func(p *point, _ int) bool { return slices.Contains(runs, p.run) })
		if len(own) == 0 {
			return nil
		}
		return new(human.Round(newEvidence(runs, own, nil).mape(nil), 3))
	}
	return lo.Map(f.runs, func(run *Run, _ int) external.FittedRun {
		spec := run.Log.Spec
		return external.FittedRun{
			Name: run.Log.Name, Model: spec.Model, Device: spec.Device, TP: cmp.Or(spec.TP, 1), Simulated: run.Log.Simulated,
			Steps: run.seen, Seconds: human.Round(run.seconds, 9), Sampled: len(run.Steps), HeldOutMAPEPct: mape(run),
		}
	}), mape(f.runs...)
}

// caveats returns the signs that a knob makes up for a wrong term, and what else limits the fit.
func (f *knobFit) caveats(c *external.Knobs, fitted []*point) []string {
	signs := human.Notes(lo.FilterMap(c.Knobs, func(k external.Knob, _ int) (string, bool) { return k.Name + " stopped at its bound", k.AtBound }))
	signs.AddIf(lo.FromPtr(c.HeldOutMAPEPct) > poorFit, "the fit still misses by %s", human.Percent(lo.FromPtr(c.HeldOutMAPEPct)))
	d, err := diagnose(f.runs, fitted)
	if err == nil && len(d.Suspects) > 0 {
		signs = append(signs, "after the fit, "+d.Suspects[0].Message)
	}
	caveats := human.Notes{}
	caveats.AddIf(len(signs) > 0, "a knob may be hiding a wrong term: %s. Run 'stepcheck diagnose' with values that you believe", strings.Join(signs, "; "))
	for _, run := range f.runs {
		caveats.AddIf(run.Log.Simulated, "%s is simulated, so the fit says nothing about real hardware", run.Log.Name)
		caveats.AddIf(run.traced() && run.Log.Detail == model.DetailEstimated, "%s lacks the contexts, so a knob of attention is no better than --contexts", run.Log.Name)
	}
	return caveats
}

// KnobsDocument returns the fitted values and the held-out errors for people.
func KnobsDocument(c *external.Knobs) *report.Document {
	type run = external.FittedRun
	values := external.Settings(c.Knobs)
	heldOut := "No step could be held out"
	if c.HeldOutMAPEPct != nil {
		heldOut = "The held-out MAPE is " + human.Percent(*c.HeldOutMAPEPct)
	}
	return &report.Document{
		Data: c, Verdict: heldOut + ", after " + human.Plural(c.Calls, "call") + " of the model.",
		Sections: []report.Section{{Table: report.NewTable(c.Knobs,
			report.Text("", "knob", func(k external.Knob) string { return k.Name }),
			report.Text("", "fitted", func(k external.Knob) string { return values[k.Name] }).Caveat(knobCaveat),
			report.Text("", "noise", func(k external.Knob) string {
				if !k.Informed || k.AtBound || c.HeldOutMAPEPct == nil {
					return human.Missing
				}
				return fmt.Sprintf("±%g", k.Noise)
			}),
			report.Text("", "range", func(k external.Knob) string { return fmt.Sprintf("%g..%g", k.Low, k.High) }),
		)}, {
			Note: "Held out: of ten blocks of time, the odd ones are projected by a fit to the even ones, and the reverse.",
			Table: report.NewTable(c.Runs,
				report.Text("", "run", func(r run) string { return r.Name }),
				report.Number("", "steps", human.Whole, func(r run) int { return r.Steps }),
				report.Number("", "sampled", human.Whole, func(r run) int { return r.Sampled }),
				report.Number("", "held-out MAPE", human.Percent, func(r run) float64 { return lo.FromPtrOr(r.HeldOutMAPEPct, math.NaN()) })),
		}},
	}
}

func knobCaveat(k external.Knob) string {
	var remarks human.Notes
	remarks.AddIf(!k.Informed, "uninformed: these steps do not depend on it")
	remarks.AddIf(k.AtBound, "at its bound")
	remarks.AddIf(len(k.TiedTo) > 0, "tied to %s", strings.Join(k.TiedTo, ", "))
	return strings.Join(remarks, "; ")
}
