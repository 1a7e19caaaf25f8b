package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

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
	for j := range knobs {
		k := &knobs[j]
		k.Informed = informs(t.Slopes[j])
		if k.Informed {
			k.AtBound = k.Value == k.At(0) || k.Value == k.At(1)
			k.Noise = stats.Round(robust.Jackknife(lo.Map(without, func(knobs []external.Knob, _ int) float64 { return knobs[j].Value })), 2)
			k.TiedTo = lo.Map(tiedKnobs(t.Slopes, j), func(other, _ int) string { return knobs[other].Name })
		}
	}
	return knobs
}

// score fits the odd blocks of the steps and asks the model about the part's even ones, and the
// reverse. It returns each run's record, and the held-out MAPE of all.
func (f *knobFit) score(runs []*Run, steps, part []knobStep, t *tangent) ([]external.FittedRun, float64) {
	missed, weights := make([]float64, len(runs)), make([]float64, len(runs))
	for fold := range 2 {
		x := t.Subset(func(i int) bool { return steps[i/t.width].block%2 != fold }).Solve(20)
		unseen := lo.Filter(part, func(s knobStep, _ int) bool { return s.block%2 == fold })
		for i, e := range f.project(unseen, t.at(x)) {
			s := unseen[i]
			step, _ := s.of.projected(s.Step, e) // the fit has met any error
			missed[s.run] += s.Weight * math.Abs(step.Estimate.Seconds/s.Seconds-1)
			weights[s.run] += s.Weight
		}
	}
	records := lo.Map(runs, func(run *Run, i int) external.FittedRun {
		spec := run.Log.Spec
		return external.FittedRun{
			Name: run.Log.Name, Model: spec.Model, Device: spec.Device, TP: cmp.Or(spec.TP, 1), Simulated: run.Log.Simulated,
			Steps: run.seen, Seconds: stats.Round(run.seconds, 9), Sampled: len(run.steps), HeldOutMAPEPct: stats.Round(100*missed[i]/max(weights[i], 1), 3),
		}
	})
	return records, stats.Round(100*floats.Sum(missed)/floats.Sum(weights), 3)
}

// tiedKnobs returns the knobs that together can undo nearly all that knob j does to the steps.
func tiedKnobs(slopes [][]float64, j int) []int {
	const left, part = 0.1, 0.2 // of the knob's effect
	others := lo.Filter(lo.Range(len(slopes)), func(k, _ int) bool { return k != j && informs(slopes[k]) })
	if len(others) == 0 {
		return nil
	}
	// The last rows damp the solution, for others that are themselves tied.
	steps := len(slopes[j])
	columns := mat.NewDense(steps+len(others), len(others), nil)
	for i, k := range others {
		columns.SetCol(i, unit(slopes[k], len(others)))
		columns.Set(steps+i, i, 1e-3)
	}
	own := mat.NewVecDense(steps+len(others), unit(slopes[j], len(others)))
	var mix, rest mat.VecDense
	if mix.SolveVec(columns, own) != nil {
		return nil
	}
	rest.MulVec(columns, &mix)
	rest.SubVec(own, &rest)
	return lo.Filter(others, func(_, i int) bool { return rest.Norm(2) < left && math.Abs(mix.AtVec(i)) > part })
}

// unit returns a slope at length 1, with zeros after it.
func unit(slope []float64, zeros int) []float64 {
	scaled := append(slices.Clone(slope), make([]float64, zeros)...)
	floats.Scale(1/floats.Norm(slope, 2), scaled)
	return scaled
}

// caveats returns the signs that a knob makes up for a wrong term, and what else limits the fit.
func caveats(c *external.Knobs, fitted []*Run) []string {
	var signs []string
	for _, k := range c.Knobs {
		if k.AtBound {
			signs = append(signs, k.Name+" stopped at its bound")
		}
	}
	if c.HeldOutMAPEPct > poorFit {
		signs = append(signs, "the fit still misses by "+human.Percent(c.HeldOutMAPEPct))
	}
	d, err := New(fitted)
	if err == nil && len(d.Suspects) > 0 {
		signs = append(signs, "after the fit, "+d.Suspects[0].Message)
	}
	caveats := []string{}
	if signs != nil {
		caveats = append(caveats, "a knob may be hiding a wrong term: "+strings.Join(signs, "; ")+". Run 'stepcheck diagnose' with values that you believe")
	}
	for _, run := range c.Runs {
		if run.Simulated {
			caveats = append(caveats, run.Name+" is simulated, so the fit says nothing about real hardware")
		}
	}
	return caveats
}

// KnobsDocument returns the fitted values and the held-out errors for people.
func KnobsDocument(c *external.Knobs) *report.Document {
	type run = external.FittedRun
	values := external.Settings(c.Knobs)
	return &report.Document{
		Data: c, Verdict: fmt.Sprintf("The held-out MAPE is %s, after %s of the model.", human.Percent(c.HeldOutMAPEPct), human.Plural(c.Calls, "call")),
		Sections: []report.Section{{Table: report.NewTable(c.Knobs,
			report.Text("", "knob", func(k external.Knob) string { return k.Name }),
			report.Text("", "fitted", func(k external.Knob) string { return values[k.Name] }).Caveat(knobCaveat),
			report.Text("", "noise", func(k external.Knob) string {
				if !k.Informed || k.AtBound {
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
				report.Number("", "held-out MAPE", human.Percent, func(r run) float64 { return r.HeldOutMAPEPct })),
		}},
	}
}

func knobCaveat(k external.Knob) string {
	var remarks []string
	if !k.Informed {
		remarks = append(remarks, "uninformed: these steps do not depend on it")
	}
	if k.AtBound {
		remarks = append(remarks, "at its bound")
	}
	if len(k.TiedTo) > 0 {
		remarks = append(remarks, "tied to "+strings.Join(k.TiedTo, ", "))
	}
	return strings.Join(remarks, "; ")
}
