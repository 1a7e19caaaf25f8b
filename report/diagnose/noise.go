package diagnose

import (
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"stepcheck/model/robust"
	"stepcheck/model/stats"
)

// Even a sound model is a few percent off, and in the same way on steps that are alike. So a thousand
// steps are not a thousand witnesses. They are grouped into cells, whose errors go together the more,
// the nearer their batches are.
const (
	stall       = 0.5   // a step that the freest fit misses by more is left out
	cellError   = 0.012 // a cell's own, however many steps it has
	stepError   = 0.05  // a step's own, at the least; so a rare cell counts for little
	smoothError = 0.025 // that which near cells share
	nearOctaves = 2.0   // of tokens, context and requests together
	runShare    = 0.5   // of the shared error's variance, which is a run's own

	// A step with a short prefill runs outside a full CUDA graph, and waits for the host. Few models know that.
	eagerError, eagerTokens = 0.25, 600
)

// A cell is a run's steps of about one shape.
type cell struct {
	run      *Run
	steps    []int
	octaves  []float64 // along the axes
	variance float64   // of its own error
	shared   float64   // the size of the error that it has in common with near cells
}

// cells groups the steps, given what the freest fit leaves of each.
func (e *evidence) cells(left []float64) (cells []cell) {
	type shape struct {
		run                       *Run
		prefills, tokens, context int
	}
	usable := lo.Filter(lo.Range(len(e.points)), func(i, _ int) bool { return math.Abs(left[i]) < stall })
	for _, steps := range lo.PartitionBy(usable, func(i int) shape {
		p := &e.points[i]
		return shape{p.run, min(p.totals.PrefillTokens, 1), stats.Half(p.totals.Tokens()), stats.Half(p.totals.Context() / 512)}
	}) {
		c := cell{run: e.points[steps[0]].run, steps: steps}
		for _, a := range axes[:3] {
			c.octaves = append(c.octaves, lo.MeanBy(steps, func(i int) float64 { return math.Log2(a.of(&e.points[i])) }))
		}
		miss, squares := c.mean(left), lo.MeanBy(steps, func(i int) float64 { return left[i] * left[i] })
		c.variance = cellError*cellError + miss*miss + (squares+stepError*stepError)/float64(len(steps))
		first := &e.points[steps[0]]
		eager := eagerError * math.Exp(-first.tokens()/eagerTokens) * float64(min(first.totals.PrefillTokens, 1))
		c.shared = max(smoothError+eager, math.Abs(miss))
		cells = append(cells, c)
	}
	return cells
}

func (c cell) mean(ofSteps []float64) float64 {
	return lo.MeanBy(c.steps, func(i int) float64 { return ofSteps[i] })
}

// unexplained returns the logarithm of each step's ratio under a robust fit of every factor and part at
// once. Its values are nonsense, but what it leaves is what no plain reading can explain.
func unexplained(errors []float64, columns []*column) []float64 {
	columns = lo.Filter(columns, func(col *column, _ int) bool { return col.place == "" })
	each := func(f func(*column) float64) []float64 {
		return lo.Map(columns, func(col *column, _ int) float64 { return f(col) })
	}
	fit := robust.Problem{Settled: 0.01, Linear: robust.Linear{
		At: make([]float64, len(columns)), Ridge: each(func(col *column) float64 { return 0.002 / (col.usual * col.usual) }),
		Least: slices.Repeat([]float64{math.Inf(-1)}, len(columns)), Most: slices.Repeat([]float64{math.Inf(1)}, len(columns)),
	}}
	fit.Evaluate = func(x []float64) []float64 {
		left := slices.Clone(errors)
		for j, col := range columns {
			floats.AddScaled(left, x[j], col.shares)
		}
		return lo.Map(left, func(e float64, _ int) float64 { return math.Log(max(1+e, 1e-9)) })
	}
	fit.Differentiate = func(_, left []float64) [][]float64 {
		ratios := lo.Map(left, func(r float64, _ int) float64 { return math.Exp(r) })
		return lo.Map(columns, func(col *column, _ int) []float64 {
			return floats.DivTo(make([]float64, len(ratios)), col.shares, ratios)
		})
	}
	x, _ := fit.Minimise()
	return fit.Evaluate(x)
}

// products returns the inner product of each two of the columns and, after them, the model's errors,
// weighed so that the cells' noise counts as independent and of size 1.
func (e *evidence) products(columns []*column) *mat.SymDense {
	errors := e.shares(func(p *point) float64 { return p.Estimate.Seconds - p.Seconds })
	cells := e.cells(unexplained(errors, columns))
	products := mat.NewSymDense(len(columns)+1, nil)
	if len(cells) == 0 {
		return products
	}
	covariance, values := mat.NewSymDense(len(cells), nil), mat.NewDense(len(cells), len(columns)+1, nil)
	for i, a := range cells {
		for j, b := range cells[:i] {
			apart := floats.Distance(a.octaves, b.octaves, 2) / nearOctaves
			together := a.shared * b.shared * math.Exp(-apart*apart/2)
			if a.run != b.run {
				together *= 1 - runShare
			}
			covariance.SetSym(j, i, together)
		}
		covariance.SetSym(i, i, a.shared*a.shared+a.variance)
		values.SetRow(i, append(lo.Map(columns, func(col *column, _ int) float64 { return a.mean(col.shares) }), a.mean(errors)))
	}
	var factor mat.Cholesky
	var white mat.Dense
	if factor.Factorize(covariance) && white.Solve(factor.RawU().(*mat.TriDense).TTri(), values) == nil {
		products.SymOuterK(1, white.T())
	}
	return products
}
