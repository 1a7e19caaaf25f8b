package diagnose

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"stepcheck/model/robust"
	"stepcheck/model/stats"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"stepcheck/model"
)

const (
	maxFaults = 4
	beamWidth = 16 // two wrong terms can hide each other, so the best single fault may be neither
	finalists = 40
	hopeless  = 4 // a belief so far under the best one ends the search

	searchDraws, finalDraws = 24, 400

	// A sound term is off by about so much, unless that would move a step by more than usualStepError.
	usualTermError, usualStepError = 0.15, 0.03
)

// A reading is a set of faults, with the values that they may have if the other terms are sound.
type reading struct {
	faults []*change
	draws  []draw
	belief float64 // the logarithm of the draws' sum
}

// A draw is one set of values, with the logarithm of its weight.
type draw struct {
	correction
	belief float64
}

// A judge weighs readings: by how usual their faults are, and how well they explain the steps.
type judge struct {
	*evidence
	roles    map[string]role
	changes  []*change
	columns  []*column
	products *mat.SymDense
	floors   []floor

	readings []*reading // the best first
	chosen   *reading
	best     correction // those of its faults that matter
}

func newJudge(e *evidence) *judge {
	j := &judge{evidence: e, roles: lo.SliceToMap(e.terms, func(term string) (string, role) { return term, e.roleOf(term) })}
	j.changes = e.changes(j.roles)
	j.columns = columnsOf(j.changes)
	for i, col := range j.columns {
		share := col.seconds.over(e.actual).rms()
		col.index, col.usual = i, max(2, 0.3/share)
		if col.sound {
			col.usual = min(usualTermError, usualStepError/share)
		}
	}
	j.products, j.floors = e.products(j.columns), j.findFloors()
	return j
}

func columnsOf(changes []*change) []*column {
	return lo.FlatMap(changes, func(c *change, _ int) []*column { return c.columns })
}

// search returns the readings that explain the steps best, the best first, and the best in which each term is
// rescaled. Terms move together, so a fit of all at once gives nonsense; faults are added one at a time.
func (j *judge) search() []*reading {
	byBelief := func(a, b *reading) int { return cmp.Compare(b.belief, a.belief) }
	sound := j.weigh(nil, searchDraws)
	all, beam := []*reading{sound}, []*reading{sound}
	for range maxFaults {
		longer := slices.SortedStableFunc(slices.Values(j.extend(beam)), byBelief)
		all, beam = slices.SortedStableFunc(slices.Values(append(all, longer...)), byBelief), lo.Slice(longer, 0, beamWidth)
		if len(beam) == 0 || beam[0].belief < all[0].belief-hopeless {
			break
		}
	}
	kept := lo.Union(lo.Slice(all, 0, finalists), []*reading{sound})
	for _, term := range j.terms {
		kept = lo.Union(kept, lo.Slice(rescaling(term, all), 0, 2))
	}
	kept = lo.Map(kept, func(r *reading, _ int) *reading { return j.weigh(r.faults, finalDraws) })
	slices.SortStableFunc(kept, byBelief)
	return slices.DeleteFunc(kept, func(r *reading) bool { return r.draws == nil })
}

// rescaling returns the readings that give a term a factor of its own.
func rescaling(term string, readings []*reading) []*reading {
	return lo.Filter(readings, func(r *reading, _ int) bool {
		return slices.ContainsFunc(r.faults, func(c *change) bool { return c.rescales(term) })
	})
}

// extend returns the readings that have one fault more than one of the beam's.
func (j *judge) extend(beam []*reading) (longer []*reading) {
	tried := map[[maxFaults]*change]bool{}
	for _, r := range beam {
		for _, c := range j.changes {
			faults := append(slices.Clone(r.faults), c)
			slices.SortFunc(faults, func(a, b *change) int { return a.columns[0].index - b.columns[0].index })
			var key [maxFaults]*change
			copy(key[:], faults)
			if !c.sound && !slices.ContainsFunc(r.faults, c.excludes) && !tried[key] {
				tried[key], longer = true, append(longer, j.weigh(faults, searchDraws))
			}
		}
	}
	return longer
}

// weigh draws values from the normal distribution that the steps and the columns' usual sizes give,
// and weighs each draw by how plausible it really is.
func (j *judge) weigh(faults []*change, draws int) *reading {
	sound := lo.Filter(j.changes, func(c *change, _ int) bool { return c.sound && !slices.ContainsFunc(faults, c.excludes) })
	columns, errors := columnsOf(slices.Concat(faults, sound)), len(j.columns)
	n, belief := len(columns), lo.SumBy(faults, func(c *change) float64 { return math.Log(c.odds) })-math.Log(float64(draws))
	precision, pull := mat.NewSymDense(n, nil), mat.NewVecDense(n, nil)
	for a, col := range columns {
		for b, other := range columns[:a] {
			precision.SetSym(b, a, j.products.At(other.index, col.index))
		}
		precision.SetSym(a, a, j.products.At(col.index, col.index)+1/(col.usual*col.usual))
		pull.SetVec(a, -j.products.At(col.index, errors))
		belief -= math.Log(col.usual)
	}
	r := &reading{faults: faults, belief: math.Inf(-1)}
	var factor mat.Cholesky
	var centre mat.VecDense
	var spread mat.TriDense
	if !factor.Factorize(precision) || factor.SolveVecTo(&centre, pull) != nil || spread.InverseTri(factor.RawU()) != nil {
		return r
	}
	belief += (mat.Dot(pull, &centre) - factor.LogDet()) / 2
	random, noise := rand.New(rand.NewPCG(1, 1)), make([]float64, n)
	for range draws {
		d := draw{make(correction, n), belief}
		for a, col := range slices.Backward(columns) {
			noise[a] = random.NormFloat64()
			x := centre.AtVec(a) + floats.Dot(spread.RawTriangular().Data[a*n+a:][:n-a], noise[a:])
			d.correction[a] = value{col, x}
			if !col.sound {
				d.belief += col.plausibility(x) - normal(x, col.usual)
			}
		}
		d.belief += lo.SumBy(j.floors, func(f floor) float64 { return f.plausibility(d.correction) })
		if !math.IsInf(d.belief, -1) {
			r.draws, r.belief = append(r.draws, d), floats.LogSumExp([]float64{r.belief, d.belief})
		}
	}
	return r
}

// mean returns the faults with their expected values.
func (r *reading) mean() correction {
	return lo.Map(columnsOf(r.faults), func(col *column, k int) value {
		return value{col, lo.SumBy(r.draws, func(d draw) float64 { return math.Exp(d.belief-r.belief) * d.correction[k].x })}
	})
}

// fitted returns the faults with the values, among those drawn, that do best on the steps. The rest of the model
// stays as it is, but for a small bias, which would otherwise bend them.
func (j *judge) fitted(r *reading) correction {
	const unusual = 3 // a bias of 3% must lower the MAPE by over 0.1 points
	c := r.mean()
	fit := robust.Linear{
		Residuals: j.errors(c).scaled(0.01), Weights: j.weights.scaled(1 / floats.Sum(j.weights)),
		At: []float64{0}, Slopes: [][]float64{j.everywhere()}, Least: []float64{-usualStepError}, Most: []float64{usualStepError}, Ridge: []float64{unusual},
	}
	for k, v := range c {
		drawn := lo.Map(r.draws, func(d draw, _ int) float64 { return d.correction[k].x })
		fit.At, fit.Slopes = append(fit.At, v.x), append(fit.Slopes, v.seconds.over(j.actual))
		fit.Least, fit.Most = append(fit.Least, slices.Min(drawn)), append(fit.Most, slices.Max(drawn))
	}
	return lo.Map(fit.Solve(10)[1:], func(x float64, k int) value { return value{c[k].column, x} })
}

// A gauge has what a value of 1 of each column adds to some seconds of the mean step.
type gauge []float64

func (g gauge) read(c correction) float64 {
	return lo.SumBy(c, func(v value) float64 { return v.x * g[v.index] })
}

// A floor is the least time in which the hardware could do a role's work, in decode steps or in the rest.
type floor struct {
	role  role
	slack float64 // by which the model is above it
	gauge
}

// findFloors returns none unless the built-in model knows every run's deployment, and the steps took longer
// than its roofline: if not, the deployment is not the one that ran.
func (j *judge) findFloors() (floors []floor) {
	costs := map[*Run]*model.Cost{}
	for _, run := range j.runs {
		if run.Deployment == nil || j.terms[0] == totalTerm {
			return nil
		}
		costs[run], _ = model.NewIdealCost(*run.Deployment) // it has been validated
	}
	ideal := func(p *point) model.Breakdown { return costs[p.run].Price(p.Batch).Breakdown }
	if j.each(func(p *point) float64 { return ideal(p).Total() / p.Seconds }).quantile(0.9) > 1 {
		return nil
	}
	least := map[role]series{
		roleLinear:    j.each(func(p *point) float64 { return ideal(p).Linear + ideal(p).Head }),
		roleAttention: j.each(func(p *point) float64 { return ideal(p).Attention }),
	}
	for _, r := range []role{roleLinear, roleAttention} {
		terms := lo.Filter(j.terms, func(term string, _ int) bool { return j.roles[term].broad() == r || j.roles[term] == roleUnknown })
		for _, phase := range j.phases {
			in := func(s series) float64 { return j.mean(s.times(phase)) }
			slack := in(j.seconds(terms...).plus(roundingShare-1, least[r]))
			floors = append(floors, floor{r, slack, lo.Map(j.columns, func(col *column, _ int) float64 {
				switch {
				case col.sound || col.lacks != "" && slack > 0: // no part makes room for a factor past the peak
					return 0
				case col.role.broad() == r: // perhaps of a term that the model lacks
					return in(col.seconds)
				}
				return lo.SumBy(lo.Intersect(terms, col.terms), func(term string) float64 { return in(j.addsTo(term, col)) })
			})})
		}
	}
	return floors
}

// plausibility rules out a correction that takes the role's time under the floor, and doubts one that leaves it there.
func (f floor) plausibility(c correction) float64 {
	const doubt = 0.1
	switch added := f.read(c); {
	case f.slack+added >= 0:
		return 0
	case added < 0:
		return math.Inf(-1)
	}
	return math.Log(doubt)
}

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
