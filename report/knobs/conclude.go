package knobs

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"stepcheck/model/human"
	"stepcheck/report/diagnose"
	"stepcheck/report/internal/robust"
)

// poorFit is the held-out MAPE, in percent, above which the model's form is likely wrong.
const poorFit = 10

// judge returns the knobs at t.At, with how well the steps determine each.
func (t *tangent) judge(steps []step) []Knob {
	knobs := t.at(t.At)
	without := lo.Times(diagnose.Blocks, func(block int) []Knob {
		return t.at(t.Subset(func(i int) bool { return steps[i].Block != block }).Solve(10))
	})
	for j := range knobs {
		k := &knobs[j]
		k.Informed = informs(t.Slopes[j])
		if k.Informed {
			k.AtBound = k.Value == k.at(0) || k.Value == k.at(1)
			k.Noise = rounded(robust.Jackknife(lo.Map(without, func(knobs []Knob, _ int) float64 { return knobs[j].Value })), 2)
			k.TiedTo = lo.Map(ties(t.Slopes, j), func(other, _ int) string { return knobs[other].Name })
		}
	}
	return knobs
}

// score fits the odd blocks of the steps and asks the model about the part's even ones, and the
// reverse. It returns each run's record, and the held-out MAPE of all.
func (f *fitter) score(runs []*diagnose.Run, steps, part []step, t *tangent) ([]Run, float64) {
	missed, weights := make([]float64, len(runs)), make([]float64, len(runs))
	for fold := range 2 {
		x := t.Subset(func(i int) bool { return steps[i].Block%2 != fold }).Solve(20)
		unseen := lo.Filter(part, func(s step, _ int) bool { return s.Block%2 == fold })
		for i, e := range f.project(unseen, t.at(x)) {
			s := unseen[i]
			missed[s.run] += s.Weight * math.Abs(e.Seconds/s.Seconds-1)
			weights[s.run] += s.Weight
		}
	}
	records := lo.Map(runs, func(run *diagnose.Run, i int) Run {
		spec := run.Log.Spec
		logged, seconds := run.Length()
		return Run{
			Name: run.Log.Name, Model: spec.Model, Device: spec.Device, TP: cmp.Or(spec.TP, 1), Simulated: run.Log.Simulated,
			Steps: logged, Seconds: rounded(seconds, 9), Sampled: len(run.Steps()), HeldOutMAPEPct: rounded(100*missed[i]/max(weights[i], 1), 3),
		}
	})
	return records, rounded(100*floats.Sum(missed)/floats.Sum(weights), 3)
}

// ties returns the knobs that together can undo nearly all that knob j does to the steps.
func ties(slopes [][]float64, j int) []int {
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
func (c *Calibration) caveats(fitted []*diagnose.Run) []string {
	var signs []string
	for _, k := range c.Knobs {
		if k.AtBound {
			signs = append(signs, k.Name+" stopped at its bound")
		}
	}
	if c.HeldOutMAPEPct > poorFit {
		signs = append(signs, "the fit still misses by "+human.Percent(c.HeldOutMAPEPct))
	}
	d, err := diagnose.New(fitted)
	if err == nil && len(d.Suspects) > 0 {
		signs = append(signs, "after the fit, "+d.Suspects[0].Message)
	}
	if err == nil && d.SecondOpinion != "" {
		signs = append(signs, d.SecondOpinion)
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
