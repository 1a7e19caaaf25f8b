package compare

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/robust"
	"stepcheck/model/stats"
)

const (
	fitRounds = 6
	// Errors beyond this share count less and less, so that stalls do not bend the fit.
	ordinaryError = 0.05
	// A step that takes longer than this many times its own run's fit has stalled,
	// unless over this share of its size do.
	stallFactor, stallShare = 3, 0.02
)

// A line gives a step's time from its features. No coefficient is negative.
type line [numFeatures]float64

// A fit is one line for decode steps and one for steps with prefill.
type fit struct{ decode, prefill line }

func newFit(points []point) *fit { return &fit{fitLine(points, false), fitLine(points, true)} }

func (f *fit) time(p *point) float64 {
	if p.cell.prefill {
		return f.prefill.time(p)
	}
	return f.decode.time(p)
}

func (l *line) time(p *point) float64 { return floats.Dot(l[:], p.features[:]) }

// cutStalls moves the excess of each stalled step from its seconds to its stall. Stalls
// are rare: where many steps of a size are slow, that is the speed of that size.
func cutStalls(points []point) {
	f := newFit(points)
	slow := func(p *point) bool { return p.seconds > stallFactor*f.time(p) }
	var steps, slowSteps [model.NumPhases][stats.Halves]float64
	for i := range points {
		p := &points[i]
		steps[p.phase][p.class] += p.weight
		if slow(p) {
			slowSteps[p.phase][p.class] += p.weight
		}
	}
	for i := range points {
		p := &points[i]
		if slow(p) && slowSteps[p.phase][p.class] <= max(1, stallShare*steps[p.phase][p.class]) {
			p.stall, p.seconds = p.seconds-f.time(p), f.time(p)
		}
	}
}

// fitLine fits the relative errors. The solver's values are in units of a step's mean time
// for a feature at its mean.
func fitLine(all []point, prefill bool) (l line) {
	var sums line
	var seconds float64
	problem := robust.Linear{
		At: make([]float64, numFeatures), Slopes: make([][]float64, numFeatures), Knee: ordinaryError,
		Least: make([]float64, numFeatures), Most: slices.Repeat([]float64{math.Inf(1)}, numFeatures),
	}
	for i := range all {
		p := &all[i]
		if p.cell.prefill != prefill {
			continue
		}
		problem.Residuals, problem.Weights = append(problem.Residuals, -1), append(problem.Weights, p.weight)
		for j, x := range p.features {
			problem.Slopes[j] = append(problem.Slopes[j], x/p.seconds)
		}
		floats.Add(sums[:], p.features[:])
		seconds += p.seconds
	}
	for j, slope := range problem.Slopes {
		l[j] = seconds / max(sums[j], 1)
		floats.Scale(l[j], slope)
	}
	floats.Mul(l[:], problem.Solve(fitRounds))
	l[constant] = max(l[constant], 1e-9) // so that every step gets a positive time
	return l
}
