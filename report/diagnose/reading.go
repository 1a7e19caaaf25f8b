package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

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
	changes  []*change
	products *mat.SymDense
	floors   []floor
}

// readings returns those that explain the steps best, the best first, and the best in which each term is
// rescaled. Terms move together, so a fit of all at once gives nonsense; faults are added one at a time.
func (e *evidence) readings(floors []floor) []*reading {
	j := &judge{changes: e.changes(), floors: floors}
	columns := columnsOf(j.changes)
	for i, col := range columns {
		col.index = i
	}
	j.products = e.products(columns)
	byBelief := func(a, b *reading) int { return cmp.Compare(b.belief, a.belief) }
	beam := []*reading{j.weigh(nil, searchDraws)}
	all := beam
	for range maxFaults {
		longer := j.extend(beam)
		slices.SortStableFunc(longer, byBelief)
		all, beam = append(all, longer...), lo.Slice(longer, 0, beamWidth)
		if len(beam) == 0 || beam[0].belief < slices.MinFunc(all, byBelief).belief-hopeless {
			break
		}
	}
	slices.SortStableFunc(all, byBelief)
	kept := lo.Union(lo.Slice(all, 0, finalists), lo.Filter(all, func(r *reading, _ int) bool { return r.faults == nil }))
	for _, term := range e.terms {
		kept = lo.Union(kept, lo.Slice(lo.Filter(all, func(r *reading, _ int) bool { return r.rescales(term) }), 0, 2))
	}
	kept = lo.Map(kept, func(r *reading, _ int) *reading { return j.weigh(r.faults, finalDraws) })
	slices.SortStableFunc(kept, byBelief)
	return slices.DeleteFunc(kept, func(r *reading) bool { return r.draws == nil })
}

func columnsOf(changes []*change) []*column {
	return lo.FlatMap(changes, func(c *change, _ int) []*column { return c.columns })
}

// extend returns the readings that have one fault more than one of the beam's.
func (j *judge) extend(beam []*reading) (longer []*reading) {
	tried := map[[maxFaults]*change]bool{}
	for _, r := range beam {
		for _, c := range j.changes {
			if c.sound || slices.ContainsFunc(r.faults, c.excludes) {
				continue
			}
			faults := append(slices.Clone(r.faults), c)
			slices.SortFunc(faults, func(a, b *change) int { return a.columns[0].index - b.columns[0].index })
			var key [maxFaults]*change
			copy(key[:], faults)
			if !tried[key] {
				tried[key], longer = true, append(longer, j.weigh(faults, searchDraws))
			}
		}
	}
	return longer
}

// weigh draws values from the normal distribution that the steps and the columns' usual sizes give,
// and weighs each draw by how plausible it really is.
func (j *judge) weigh(faults []*change, draws int) *reading {
	changes := slices.Concat(faults, lo.Filter(j.changes, func(c *change, _ int) bool { return c.sound && !slices.ContainsFunc(faults, c.excludes) }))
	columns, errors := columnsOf(changes), j.products.SymmetricDim()-1
	n, belief := len(columns), -math.Log(float64(draws))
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
	belief += (mat.Dot(pull, &centre) - j.products.At(errors, errors) - factor.LogDet()) / 2
	random, noise := rand.New(rand.NewPCG(1, 1)), make([]float64, n)
	for range draws {
		d := draw{correction{changes, make([]float64, n)}, belief}
		for a := n - 1; a >= 0; a-- {
			noise[a] = random.NormFloat64()
			d.values[a] = centre.AtVec(a) + floats.Dot(spread.RawTriangular().Data[a*n+a:][:n-a], noise[a:])
		}
		d.belief += j.plausibility(d.correction)
		if !math.IsInf(d.belief, -1) {
			r.draws, r.belief = append(r.draws, d), floats.LogSumExp([]float64{r.belief, d.belief})
		}
	}
	return r
}

// plausibility returns the logarithm of what a correction's real odds are to those of the normal distribution.
func (j *judge) plausibility(c correction) (sum float64) {
	for change, values := range c.each {
		if change.sound {
			continue
		}
		sum += math.Log(change.odds) + change.plausibility(values)
		for k, col := range change.columns {
			sum -= normal(values[k], col.usual)
		}
	}
	for _, f := range j.floors {
		sum += f.plausibility(c)
	}
	return sum
}

// rescales reports whether the reading gives a term a factor of its own.
func (r *reading) rescales(term string) bool {
	return slices.ContainsFunc(r.faults, func(c *change) bool { return c.rescales(term) && c.members == nil })
}

// mean returns the faults with their expected values.
func (r *reading) mean() correction {
	mean := correction{r.draws[0].changes, make([]float64, len(r.draws[0].values))}
	for _, d := range r.draws {
		floats.AddScaled(mean.values, math.Exp(d.belief-r.belief), d.values)
	}
	return mean.only(func(c *change) bool { return !c.sound })
}

// A floor is the least time in which the hardware could do a role's work, as in column.means.
type floor struct {
	role    role
	least   [2]float64
	modeled map[string][2]float64 // by term
}

// floors returns none unless the built-in model knows every run's deployment, and the steps took longer
// than its roofline: if not, the deployment is not the one that ran.
func (e *evidence) floors() (floors []floor) {
	ideal := map[*Run]*model.Cost{}
	for _, run := range e.runs {
		if run.Deployment != nil {
			ideal[run], _ = model.NewIdealCost(*run.Deployment)
		}
		if ideal[run] == nil {
			return nil
		}
	}
	if e.onlyTotal() || e.quantile(0.9, func(p *point) float64 { return ideal[p.run].Price(p.Batch).Seconds / p.Seconds }) > 1 {
		return nil
	}
	for _, r := range []role{roleLinear, roleAttention} {
		f := floor{role: r, least: e.means(func(p *point) float64 {
			b := ideal[p.run].Price(p.Batch).Breakdown
			return map[role]float64{roleLinear: b.Linear + b.Head, roleAttention: b.Attention}[r]
		})}
		f.modeled = lo.FilterSliceToMap(e.terms, func(term string) (string, [2]float64, bool) {
			return term, e.means(func(p *point) float64 { return p.seconds(term) }), f.covers(e.roles[term])
		})
		floors = append(floors, f)
	}
	return floors
}

func (f floor) covers(r role) bool { return r.broad() == f.role || r == roleUnknown }

// plausibility rules out a factor that takes the role's time under the floor, and doubts a correction that leaves it there.
func (f floor) plausibility(c correction) float64 {
	const doubt = 0.02
	added := c.added(func(c *change) bool { return f.covers(c.role) && !c.sound })
	rescaled := c.added(func(c *change) bool { return f.covers(c.role) && !c.sound && c.part == nil })
	under := false
	for i, least := range f.least {
		var modeled, joint float64
		for term, means := range f.modeled {
			modeled, joint = modeled+means[i], joint+c.joint(term)*means[i]
		}
		if modeled+joint+rescaled[i] < least && joint+rescaled[i] < 0 {
			return math.Inf(-1)
		}
		under = under || modeled+joint+added[i] < least
	}
	if under {
		return math.Log(doubt)
	}
	return 0
}

// underFloors says which roles a correction leaves under their floor: another term then makes up for it.
func underFloors(floors []floor, c correction) (notes []string) {
	for _, f := range floors {
		if f.plausibility(c) < 0 {
			notes = append(notes, fmt.Sprintf("The model's %s time is less than the hardware's peak allows. Another term may be making up for it, which would not hold on another deployment.", f.role))
		}
	}
	return notes
}
