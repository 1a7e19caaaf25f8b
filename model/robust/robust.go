// Package robust fits a few bounded values to many measurements, of which some are outliers.
// It knows nothing of what they mean. A residual is the logarithm of a ratio.
//
// A [Problem] is solved by Gauss-Newton moves, each the solution of a [Linear] one.
package robust

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"
	"gonum.org/v1/gonum/stat"
)

// usualKnee suits the noise of a server's steps.
const usualKnee = 0.035

// Loss is the mean loss of residuals. It is close to their mean size less the knee, so a stall
// pulls on a fit no harder than any other miss.
func Loss(residuals []float64) float64 { return (&Linear{}).Loss(residuals) }

// A Linear problem has the residuals Residuals + the sum of (x[j] - At[j]) * Slopes[j].
type Linear struct {
	At          []float64
	Residuals   []float64
	Slopes      [][]float64
	Least, Most []float64

	Weights []float64 // of the measurements, 1 in all; nil for equal ones
	Knee    float64   // the residual at which the loss turns from a square into an absolute value; 0 for 3.5%

	// If Ridge is not nil, x[j] adds Ridge[j] * (x[j] - Prior[j])^2 / 2 to the loss. A nil Prior is 0.
	Ridge, Prior []float64
}

func (p *Linear) knee() float64 { return cmp.Or(p.Knee, usualKnee) }

func (p *Linear) weight(i, of int) float64 {
	if p.Weights == nil {
		return 1 / float64(of)
	}
	return p.Weights[i]
}

func (p *Linear) fromPrior(x []float64, j int) float64 {
	if p.Prior == nil {
		return x[j]
	}
	return x[j] - p.Prior[j]
}

// Loss is that of some residuals, under the problem's weights and knee.
func (p *Linear) Loss(residuals []float64) (sum float64) {
	knee := p.knee()
	for i, r := range residuals {
		sum += p.weight(i, len(residuals)) * (math.Sqrt(r*r+knee*knee) - knee)
	}
	return sum
}

// Solve returns the x within the bounds that has the least loss, after so many rounds of reweighting.
func (p *Linear) Solve(rounds int) []float64 {
	x := p.At
	for range rounds {
		curvature, gradient := p.normalEquations(p.ResidualsAt(x))
		x = p.boundedStep(curvature, gradient)
	}
	return x
}

// ResidualsAt returns the residuals at x.
func (p *Linear) ResidualsAt(x []float64) []float64 {
	residuals := slices.Clone(p.Residuals)
	for j, slope := range p.Slopes {
		floats.AddScaled(residuals, x[j]-p.At[j], slope)
	}
	return residuals
}

// Subset returns the problem of the measurements that keep accepts, all with the same weight.
func (p *Linear) Subset(keep func(i int) bool) *Linear {
	kept := func(values []float64, _ int) []float64 {
		return lo.Filter(values, func(_ float64, i int) bool { return keep(i) })
	}
	subset := *p
	subset.Residuals, subset.Weights, subset.Slopes = kept(p.Residuals, 0), nil, lo.Map(p.Slopes, kept)
	return &subset
}

// normalEquations are those of the least squares that touch the loss at the given residuals.
func (p *Linear) normalEquations(touching []float64) (*mat.SymDense, []float64) {
	weights, weighted, knee := make([]float64, len(touching)), make([]float64, len(touching)), p.knee()
	for i, r := range touching {
		weights[i] = p.weight(i, len(touching)) / math.Sqrt(r*r+knee*knee)
	}
	curvature, gradient := mat.NewSymDense(len(p.At), nil), make([]float64, len(p.At))
	spans := make([][2]int, len(p.Slopes)) // outside which a slope is 0: most values touch few measurements
	for j, slope := range p.Slopes {
		spans[j] = span(slope)
		floats.MulTo(weighted, weights, slope)
		gradient[j] = floats.Dot(weighted, p.Residuals)
		for k := range j + 1 {
			from := max(spans[j][0], spans[k][0])
			to := max(from, min(spans[j][1], spans[k][1]))
			curvature.SetSym(k, j, floats.Dot(weighted[from:to], p.Slopes[k][from:to]))
		}
		// A little damping leaves in place a value that the measurements cannot tell from another.
		curvature.SetSym(j, j, curvature.At(j, j)*(1+1e-7)+1e-9)
	}
	for j, ridge := range p.Ridge {
		curvature.SetSym(j, j, curvature.At(j, j)+ridge)
		gradient[j] += ridge * p.fromPrior(p.At, j)
	}
	return curvature, gradient
}

func span(slope []float64) [2]int {
	from, to := 0, len(slope)
	for from < to && slope[from] == 0 {
		from++
	}
	for from < to && slope[to-1] == 0 {
		to--
	}
	return [2]int{from, to}
}

// boundedStep solves the equations, holds the value that reaches a bound first there, and
// solves them again for the rest.
func (p *Linear) boundedStep(curvature *mat.SymDense, gradient []float64) []float64 {
	const stiff = 1e12
	x := slices.Clone(p.At)
	for range len(x) + 1 {
		var factor mat.Cholesky
		var step mat.VecDense
		if !factor.Factorize(curvature) {
			break
		}
		_ = factor.SolveVecTo(&step, mat.NewVecDense(len(x), gradient)) // it warns of stiffness, and still solves
		first, soonest := -1, math.Inf(1)
		for j := range x {
			free := p.At[j] - step.AtVec(j)
			x[j] = min(max(free, p.Least[j]), p.Most[j])
			if way := (x[j] - p.At[j]) / (free - p.At[j]); math.Abs(free-x[j]) > 1e-6 && way < soonest {
				first, soonest = j, way
			}
		}
		if first < 0 {
			break
		}
		curvature.SetSym(first, first, curvature.At(first, first)+stiff)
		gradient[first] += stiff * (p.At[first] - x[first])
	}
	return x
}

// A Problem has residuals that are any function of the values.
type Problem struct {
	Linear // At is where to start; Residuals and Slopes are filled in

	Evaluate func(x []float64) (residuals []float64)
	// Differentiate returns the slopes at x. If it is nil, they are differences in each value.
	Differentiate func(x, residuals []float64) [][]float64

	Settled float64 // the share of the loss that a move must gain for another to follow; 0 for 0.02%
}

// Linearise makes p.Linear the problem near x.
func (p *Problem) Linearise(x []float64) {
	const nudge = 1e-5
	p.At, p.Residuals = x, p.Evaluate(x)
	if p.Differentiate != nil {
		p.Slopes = p.Differentiate(x, p.Residuals)
		return
	}
	p.Slopes = make([][]float64, len(x))
	for j := range x {
		moved := slices.Clone(x)
		moved[j] += nudge
		p.Slopes[j] = p.Evaluate(moved)
		floats.Sub(p.Slopes[j], p.Residuals)
		floats.Scale(1/nudge, p.Slopes[j])
	}
}

// Minimise returns the values with the least loss that moves from At reach, and that loss with the ridge's.
// A move that gains nothing is halved.
func (p *Problem) Minimise() (x []float64, least float64) {
	const moves, reweightings, halvings = 25, 2, 6
	loss := func(x []float64) float64 {
		return p.Loss(p.Evaluate(x)) + lo.Sum(lo.Map(p.Ridge, func(ridge float64, j int) float64 { return ridge * p.fromPrior(x, j) * p.fromPrior(x, j) / 2 }))
	}
	x, least = p.At, loss(p.At)
	before := math.Inf(1)
	for move := 0; move < moves && len(x) > 0 && before-least > cmp.Or(p.Settled, 2e-4)*least; move++ {
		p.Linearise(x)
		before = least
		for next, tries := p.Solve(reweightings), 0; tries <= halvings; tries++ {
			l := loss(next)
			if l < least {
				x, least = next, l
				break
			}
			floats.Scale(0.5, floats.AddTo(next, next, x))
		}
	}
	return x, least
}

// Knowledge is what the measurements say about one value.
type Knowledge struct {
	Seen bool  // they outweigh its prior
	Tied []int // values whose moves could hide its own
}

// Explain says what the measurements determine near At. Every value needs a ridge.
func (p *Linear) Explain() []Knowledge {
	curvature, _ := p.normalEquations(p.Residuals)
	var factor mat.Cholesky
	var covariance mat.SymDense
	inverted := factor.Factorize(curvature) && factor.InverseTo(&covariance) == nil
	known := make([]Knowledge, len(p.At))
	for j := range known {
		known[j].Seen = curvature.At(j, j) > 2*p.Ridge[j]
	}
	for j := range known {
		for k := range known {
			if !inverted || k == j || !known[j].Seen || !known[k].Seen {
				continue
			}
			// They trade off, and by enough to matter: j keeps over a third of its prior's width.
			correlation := covariance.At(j, k) / math.Sqrt(covariance.At(j, j)*covariance.At(k, k))
			if math.Abs(correlation) > 0.35 && covariance.At(j, j)*p.Ridge[j] > 1.0/9 {
				known[j].Tied = append(known[j].Tied, k)
			}
		}
	}
	return known
}

// Jackknife returns the half width of a 95% range for a figure, from its values when each of
// about ten blocks of the measurements is left out in turn.
func Jackknife(values []float64) float64 {
	const student = 2.26 // for nine degrees of freedom
	return student * math.Sqrt(stat.PopVariance(values, nil)*float64(len(values)-1))
}
