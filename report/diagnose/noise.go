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
		p := e.points[i]
		return shape{p.run, min(p.totals.PrefillTokens, 1), stats.Half(p.totals.Tokens()), stats.Half(p.totals.Context() / 512)}
	}) {
		first := e.points[steps[0]]
		c := cell{run: first.run, steps: steps}
		for _, a := range axes {
			c.octaves = append(c.octaves, lo.MeanBy(steps, func(i int) float64 { return math.Log2(a.of(e.points[i])) }))
		}
		miss, squares := c.mean(left), lo.MeanBy(steps, func(i int) float64 { return left[i] * left[i] })
		c.variance = cellError*cellError + miss*miss + (squares+stepError*stepError)/float64(len(steps))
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
func (e *evidence) unexplained(columns []*column) series {
	columns = lo.Filter(columns, func(col *column, _ int) bool { return col.name == "" })
	fit := robust.Problem{Settled: 0.01, Linear: robust.Linear{
		At: make([]float64, len(columns)), Ridge: lo.Map(columns, func(col *column, _ int) float64 { return 0.002 / (col.usual * col.usual) }),
		Least: slices.Repeat([]float64{math.Inf(-1)}, len(columns)), Most: slices.Repeat([]float64{math.Inf(1)}, len(columns)),
	}}
	projected := func(x []float64) series {
		return e.corrected(totalTerm, lo.Map(columns, func(col *column, j int) value { return value{col, x[j]} }))
	}
	fit.Evaluate = func(x []float64) []float64 {
		return lo.Map(projected(x).over(e.actual), func(ratio float64, _ int) float64 { return math.Log(max(ratio, 1e-9)) })
	}
	fit.Differentiate = func(x, _ []float64) [][]float64 {
		total := projected(x)
		return lo.Map(columns, func(col *column, _ int) []float64 { return col.seconds.over(total) })
	}
	x, _ := fit.Minimise()
	return fit.Evaluate(x)
}

// products returns the inner product of each two of the columns and, after them, the model's errors,
// weighed so that the cells' noise counts as independent and of size 1.
func (e *evidence) products(columns []*column) *mat.SymDense {
	shares := append(lo.Map(columns, func(col *column, _ int) series { return col.seconds.over(e.actual) }), e.errors(nil).scaled(0.01))
	cells := e.cells(e.unexplained(columns))
	products := mat.NewSymDense(len(shares), nil)
	if len(cells) == 0 {
		return products
	}
	covariance, values := mat.NewSymDense(len(cells), nil), mat.NewDense(len(cells), len(shares), nil)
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
		values.SetRow(i, lo.Map(shares, func(s series, _ int) float64 { return a.mean(s) }))
	}
	var factor mat.Cholesky
	var white mat.Dense
	if factor.Factorize(covariance) && white.Solve(factor.RawU().(*mat.TriDense).TTri(), values) == nil {
		products.SymOuterK(1, white.T())
	}
	return products
}
