package compare

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"stepcheck/model"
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

// fitLine minimises the Huber loss of relative errors, by reweighted least squares.
func fitLine(points []point, prefill bool) (l line) {
	for round := range fitRounds {
		var eq equations
		for i := range points {
			p := &points[i]
			if p.cell.prefill != prefill {
				continue
			}
			weight := p.weight / (p.seconds * p.seconds)
			if round > 0 {
				weight *= min(1, ordinaryError/math.Abs(l.time(p)/p.seconds-1))
			}
			eq.add(p, weight)
		}
		l = eq.solve()
	}
	return l
}

// equations are the normal equations of a least-squares fit.
type equations struct {
	xx [numFeatures]line
	xy line
}

func (eq *equations) add(p *point, weight float64) {
	for i, x := range p.features {
		floats.AddScaled(eq.xx[i][:], weight*x, p.features[:])
		eq.xy[i] += weight * x * p.seconds
	}
}

// solve drops the feature with the most negative coefficient until none is left. The
// constant is held above zero, so that every step gets a positive time.
func (eq *equations) solve() (l line) {
	var used []int
	for i := range numFeatures {
		if eq.xx[i][i] > 0 {
			used = append(used, i)
		}
	}
	for len(used) > 0 {
		x := eq.solveScaled(used)
		worst := floats.MinIdx(x)
		if x[worst] < 0 {
			used = slices.Delete(used, worst, worst+1)
			continue
		}
		for at, i := range used {
			l[i] = x[at] / math.Sqrt(eq.xx[i][i])
		}
		break
	}
	l[constant] = max(l[constant], 1e-9)
	return l
}

// solveScaled solves for features scaled to unit length. A small ridge shares the time
// among features that move together, as requests and tokens do without speculation.
func (eq *equations) solveScaled(used []int) []float64 {
	const ridge = 1e-6
	n := len(used)
	a, b, x := mat.NewDense(n, n, nil), mat.NewVecDense(n, nil), mat.NewVecDense(n, nil)
	for row, i := range used {
		for column, j := range used {
			a.Set(row, column, eq.xx[i][j]/math.Sqrt(eq.xx[i][i])/math.Sqrt(eq.xx[j][j]))
		}
		a.Set(row, row, 1+ridge)
		b.SetVec(row, eq.xy[i]/math.Sqrt(eq.xx[i][i]))
	}
	_ = x.SolveVec(a, b) // the ridge keeps the matrix well conditioned
	return x.RawVector().Data
}
