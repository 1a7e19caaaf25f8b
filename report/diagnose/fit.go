package diagnose

import (
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model/robust"
)

// A fit is a correction with how well it does.
type fit struct {
	correction
	all     []float64 // the correction's values, and then those of the tolerances
	loss    float64   // with what the tolerances add
	penalty penalty
}

// A problem is the fitting of some changes, and of the tolerances after them. Every sampled
// step weighs the same, so a rare phase counts for more than it does in the logs.
type problem struct {
	robust.Problem
	changes []*change
	start   []float64   // each step's projected time over its actual one
	columns [][]float64 // as shares of each step's actual time
}

func (e *evidence) problem(changes []*change, penalty penalty) *problem {
	p := &problem{changes: changes, start: e.start}
	p.Settled, p.Differentiate = 2e-3, p.slopes
	p.Evaluate = func(x []float64) []float64 { return logarithms(p.ratios(x)) }
	add := func(column []float64, least, ridge float64) {
		p.columns, p.At = append(p.columns, column), append(p.At, 0)
		p.Least, p.Most, p.Ridge = append(p.Least, least), append(p.Most, math.Inf(1)), append(p.Ridge, ridge)
	}
	for _, c := range changes {
		for _, column := range c.shares {
			if c.term == totalTerm && c.rescales() {
				reach := e.column(func(p *point) float64 { return correction{changes: changes}.reach(c, p) })
				column = floats.MulTo(reach, reach, column)
			}
			add(column, c.least, 0)
		}
	}
	for _, t := range e.tolerances {
		add(t.shares, leastScale, t.ridge(penalty))
	}
	return p
}

// ratios returns each step's corrected time over its actual one.
func (p *problem) ratios(x []float64) []float64 {
	ratios := slices.Clone(p.start)
	for j, column := range p.columns {
		floats.AddScaled(ratios, x[j], column)
	}
	for i := range ratios {
		ratios[i] = max(ratios[i], 1e-9)
	}
	return ratios
}

func (p *problem) slopes(x, _ []float64) [][]float64 {
	ratios := p.ratios(x)
	return lo.Map(p.columns, func(column []float64, _ int) []float64 {
		return floats.DivTo(make([]float64, len(ratios)), column, ratios)
	})
}

// correction returns the changes with their values in x.
func (p *problem) correction(x []float64) correction {
	return correction{p.changes, x[:width(p.changes)]}
}

// fit returns the best values for some changes.
func (e *evidence) fit(changes []*change) *fit { return e.fitWith(changes, strict) }

func (e *evidence) fitWith(changes []*change, penalty penalty) *fit {
	p := e.problem(changes, penalty)
	x, loss := p.Minimise()
	return &fit{p.correction(x), x, loss, penalty}
}

// refine returns the lenient fit of f's changes, unless it leans on the tolerances so much that
// its correction alone is clearly worse than f's.
func (e *evidence) refine(f *fit) *fit {
	const clearly = 1 // point of MAPE
	refined := e.fitWith(f.changes, lenient)
	return lo.Ternary(e.mape(refined.correction) > e.mape(f.correction)+clearly, f, refined)
}

// logarithms replaces values by their logarithms.
func logarithms(values []float64) []float64 {
	for i, v := range values {
		values[i] = math.Log(v)
	}
	return values
}

// A trial is a fit that was repeated without each block in turn.
type trial struct {
	*fit
	without [Blocks]correction
	losses  [Blocks]float64 // of each block, under the fit that did not see it
	heldOut float64         // their mean
}

func (e *evidence) try(f *fit) *trial {
	t, p := &trial{fit: f}, e.problem(f.changes, f.penalty)
	p.Linearise(f.all)
	for block := range Blocks {
		x := p.Subset(func(i int) bool { return e.points[i].Block != block }).Solve(4)
		var unseen []float64
		for i, ratio := range p.ratios(x) {
			if e.points[i].Block == block {
				unseen = append(unseen, math.Log(ratio))
			}
		}
		t.without[block], t.losses[block] = p.correction(x), robust.Loss(unseen)+p.Penalty(x)
		t.heldOut += t.losses[block] * float64(len(unseen)) / float64(len(e.points))
	}
	return t
}

// heldOutMAPE returns the MAPE, in percent, with each step corrected by a fit that did not see its block.
func (e *evidence) heldOutMAPE(t *trial) float64 {
	return 100 * e.mean(func(p *point) float64 { return math.Abs(t.without[p.Block].project(p)/p.Seconds - 1) })
}

// beats reports whether t does better than other on the held-out blocks, and not only on a few of them.
func (t *trial) beats(other *trial) bool {
	gains := slices.Clone(other.losses[:])
	floats.Sub(gains, t.losses[:])
	helped := floats.Count(func(gain float64) bool { return gain > 0 }, gains)
	hurt := floats.Count(func(gain float64) bool { return gain < -0.002 }, gains)
	return score(t.heldOut, t.cost()) < score(other.heldOut, other.cost()) && helped >= 2*hurt
}

// A tolerance is a way in which even a sound model is a little off: in a term, or on the steps of
// a size or a deployment. Every fit may use it, at a penalty, so that such errors neither make a
// suspect nor bend a suspect's factor.
type tolerance struct {
	shares []float64 // of each step's actual time
	usual  float64   // the size of its value
}

const (
	usualStepError = 0.03 // of the steps of a size, or that one term causes
	usualTermError = 0.15 // of a term that is too small to cause that much
)

// A penalty is what an error of the usual size adds to the loss.
type penalty float64

// The search is strict, or the tolerances would together hide a fault. The changes that it has
// chosen are then fitted leniently.
const (
	strict  penalty = 0.003
	lenient penalty = 0.0005
)

func (t tolerance) ridge(p penalty) float64 { return 2 * float64(p) / (t.usual * t.usual) }

func (e *evidence) newTolerances() (all []tolerance) {
	for _, term := range e.terms {
		shares := e.column(func(p *point) float64 { return p.terms[term] / p.Seconds })
		size := floats.Norm(shares, 2) / math.Sqrt(float64(len(shares)))
		all = append(all, tolerance{shares, min(usualTermError, usualStepError/size)})
	}
	sizes := e.knots(tokensAxis.of)
	for k := range sizes {
		shares := e.column(func(p *point) float64 { return sizes.weight(k, tokensAxis.of(p)) })
		all = append(all, tolerance{shares, usualStepError})
	}
	deployments := e.deployments()
	for _, runs := range lo.Ternary(len(deployments) > 1, deployments, nil) {
		shares := e.column(func(p *point) float64 { return lo.Ternary(slices.Contains(runs, p.run), 1.0, 0) })
		all = append(all, tolerance{shares, usualStepError})
	}
	return all
}
