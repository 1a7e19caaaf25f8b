package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/robust"
	"stepcheck/model/stats"
	"stepcheck/projector/external"
	"stepcheck/report"
)

// judge returns the knobs at t.At, with how well the steps determine each.
func (t *tangent) judge(steps []knobStep) []external.Knob {
	knobs := t.at(t.At)
	without := lo.Times(blocks, func(block int) []external.Knob {
		return t.at(t.Subset(func(i int) bool { return steps[i/t.width].block != block }).Solve(10))
	})
	// With these ridges, a knob is tied if others can undo about nine tenths of what it does to the steps.
	ties := t.Linear
	ties.Ridge = lo.Map(t.Slopes, func(slope []float64, _ int) float64 { return math.Pow(max(series(slope).rms()/6, 3.5*leastEffect), 2) })
	for j, known := range ties.Explain() {
		k := &knobs[j]
		k.Informed = informs(t.Slopes[j])
		if k.Informed {
			k.AtBound = k.Value == k.At(0) || k.Value == k.At(1)
			k.Noise = stats.Round(robust.Jackknife(lo.Map(without, func(knobs []external.Knob, _ int) float64 { return knobs[j].Value })), 2)
			k.TiedTo = lo.Map(known.Tied, func(other, _ int) string { return knobs[other].Name })
		}
	}
	return knobs
}

// score fits the odd blocks of the steps and asks the model about the even ones, and the reverse. It
// returns each run's record, and the held-out MAPE of all. One traced step has none.
func (f *knobFit) score(steps []knobStep, t *tangent) ([]external.FittedRun, *float64) {
	var unseen []knobStep
	for fold := range 2 {
		own, others := lo.FilterReject(steps, func(s knobStep, _ int) bool { return s.block%2 == fold })
		if len(others) > 0 {
			x := t.Subset(func(i int) bool { return steps[i/t.width].block%2 != fold }).Solve(20)
			unseen = append(unseen, f.project(own, t.at(x))...)
		}
	}
	runs := f.runsOf(unseen)
	mape := func(runs ...*Run) *float64 {
		e := newEvidence(runs, pointsOf(runs), nil)
		if len(e.points) == 0 {
			return nil
		}
		return new(stats.Round(e.mape(nil), 3))
	}
	return lo.Map(runs, func(run *Run, i int) external.FittedRun {
		spec := run.Log.Spec
		return external.FittedRun{
			Name: run.Log.Name, Model: spec.Model, Device: spec.Device, TP: cmp.Or(spec.TP, 1), Simulated: run.Log.Simulated,
			Steps: run.seen, Seconds: stats.Round(run.seconds, 9), Sampled: len(f.runs[i].Steps), HeldOutMAPEPct: mape(run),
		}
	}), mape(runs...)
}

// caveats returns the signs that a knob makes up for a wrong term, and what else limits the fit.
func caveats(c *external.Knobs, fitted []*Run) []string {
	var signs []string
	for _, k := range c.Knobs {
		if k.AtBound {
			signs = append(signs, k.Name+" stopped at its bound")
		}
	}
	if lo.FromPtr(c.HeldOutMAPEPct) > poorFit {
		signs = append(signs, "the fit still misses by "+human.Percent(*c.HeldOutMAPEPct))
	}
	d, err := New(fitted)
	if err == nil && len(d.Suspects) > 0 {
		signs = append(signs, "after the fit, "+d.Suspects[0].Message)
	}
	caveats := notes{}
	caveats.add(signs != nil, "a knob may be hiding a wrong term: %s. Run 'stepcheck diagnose' with values that you believe", strings.Join(signs, "; "))
	for _, run := range fitted {
		caveats.add(run.Log.Simulated, "%s is simulated, so the fit says nothing about real hardware", run.Log.Name)
		caveats.add(run.traced() && run.Log.Detail == model.DetailEstimated, "%s lacks the contexts, so a knob of attention is no better than --contexts", run.Log.Name)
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
	var remarks notes
	remarks.add(!k.Informed, "uninformed: these steps do not depend on it")
	remarks.add(k.AtBound, "at its bound")
	remarks.add(len(k.TiedTo) > 0, "tied to %s", strings.Join(k.TiedTo, ", "))
	return strings.Join(remarks, "; ")
}
