package stats

import (
	"math"

	"gonum.org/v1/gonum/stat/distuv"

	"stepcheck/model"
)

// A Sum adds without the rounding errors of a long run of additions piling up.
type Sum struct{ sum, lost float64 }

// Add adds v.
func (s *Sum) Add(v float64) {
	next := s.sum + v
	kept := next - s.sum
	s.lost += (s.sum - (next - kept)) + (v - kept)
	s.sum = next
}

// Value returns the sum.
func (s Sum) Value() float64 { return s.sum + s.lost }

// Accuracy accumulates how well projected times match actual ones.
// Do not copy one that is in use; Merge it into an empty one.
type Accuracy struct {
	steps             int
	projected, actual Sum
	signed, absolute  Sum // errors
	sizes             Sketch
}

// Add counts one step. Both times are positive seconds.
func (a *Accuracy) Add(projected, actual float64) {
	e := (projected - actual) / actual
	a.steps++
	a.projected.Add(projected)
	a.actual.Add(actual)
	a.signed.Add(e)
	a.absolute.Add(math.Abs(e))
	a.sizes.Add(math.Abs(e), 1)
}

// Merge adds all that other has counted.
func (a *Accuracy) Merge(other *Accuracy) { a.mergeTimes(other, 1) }

func (a *Accuracy) mergeTimes(other *Accuracy, times float64) {
	a.steps += int(math.Round(times * float64(other.steps)))
	a.projected.Add(times * other.projected.Value())
	a.actual.Add(times * other.actual.Value())
	a.signed.Add(times * other.signed.Value())
	a.absolute.Add(times * other.absolute.Value())
	a.sizes.mergeTimes(&other.sizes, times)
}

// Steps returns the number of steps counted.
func (a *Accuracy) Steps() int { return a.steps }

// Figures are an Accuracy's results, under the keys that every JSON output gives them.
// With no steps they are all zero and mean nothing: leave them out.
type Figures struct {
	Steps      int     `json:"steps"`
	ProjectedS float64 `json:"projected_s"`
	ActualS    float64 `json:"actual_s"`
	Efficiency float64 `json:"efficiency"`  // ProjectedS / ActualS
	MAPEPct    float64 `json:"mape_pct"`    // the mean size of a step's error
	BiasPct    float64 `json:"bias_pct"`    // the mean of a step's error
	P95APEPct  float64 `json:"p95_ape_pct"` // the size of error that 95% of steps do not exceed
}

// Figures returns the results so far.
func (a *Accuracy) Figures() Figures {
	if a.steps == 0 {
		return Figures{}
	}
	return Figures{
		Steps:      a.steps,
		ProjectedS: a.projected.Value(),
		ActualS:    a.actual.Value(),
		Efficiency: a.projected.Value() / a.actual.Value(),
		MAPEPct:    100 * a.absolute.Value() / float64(a.steps),
		BiasPct:    100 * a.signed.Value() / float64(a.steps),
		P95APEPct:  100 * a.sizes.Quantile(0.95),
	}
}

// Overall returns the figures of all the phases of a run, of which sampling passed over
// unsampled steps. A sample holds more than their share of a rare phase's steps, so in the ratios
// each phase gets back the weight that it has in the run. The sums stay those of the sample.
func Overall(phases *[model.NumPhases]Accuracy, unsampled [model.NumPhases]int) Figures {
	var sampled, whole Accuracy
	for i := range phases {
		sampled.Merge(&phases[i])
		whole.mergeTimes(&phases[i], 1+float64(unsampled[i])/float64(max(1, phases[i].steps)))
	}
	f := whole.Figures()
	f.Steps, f.ProjectedS, f.ActualS = sampled.steps, sampled.projected.Value(), sampled.actual.Value()
	return f
}

// A Level is a model's efficiency on windows, projected / actual, with its 95% interval. One window
// is too noisy to judge: most logs tell only how many requests ran at its last moment. What the
// windows do not show is NaN.
type Level struct{ Efficiency, Low, High float64 }

const ratioBlocks = 16

// A Ratio divides two sums over a series, such as windows. Neighbours are not independent, so its
// interval comes from blocks of them.
type Ratio struct {
	blocks        [ratioBlocks]struct{ above, below float64 }
	count, merges int
}

// Add adds the series' next terms.
func (r *Ratio) Add(above, below float64) {
	if r.count>>r.merges == ratioBlocks {
		for i := range ratioBlocks / 2 {
			a, b := r.blocks[2*i], r.blocks[2*i+1]
			r.blocks[i].above, r.blocks[i].below = a.above+b.above, a.below+b.below
		}
		clear(r.blocks[ratioBlocks/2:])
		r.merges++
	}
	block := &r.blocks[r.count>>r.merges]
	block.above += above
	block.below += below
	r.count++
}

// Count returns how many terms were added.
func (r *Ratio) Count() int { return r.count }

// Level returns the ratio, and the ends of its 95% interval. They are NaN if a sum is zero, and
// the ends also if the terms are too few.
func (r *Ratio) Level() Level {
	const leastBlocks = 4
	var above, below, squares float64
	blocks := r.blocks[:(r.count-1)>>r.merges+1]
	for _, b := range blocks {
		above, below = above+b.above, below+b.below
	}
	if above == 0 || below == 0 {
		return Level{math.NaN(), math.NaN(), math.NaN()}
	}
	value := above / below
	if len(blocks) < leastBlocks {
		return Level{value, math.NaN(), math.NaN()}
	}
	for _, b := range blocks {
		away := b.above/above - b.below/below
		squares += away * away
	}
	n := float64(len(blocks))
	factor := math.Exp(distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975) * math.Sqrt(squares*n/(n-1)))
	return Level{value, value / factor, value * factor}
}

// MaxTerms bounds the names that are kept, for a model that makes up new ones as it goes.
const MaxTerms = 64

// Terms sums the seconds of each term of some estimates.
type Terms map[string]float64

// Add adds an estimate's terms, and reports whether it has any.
func (t *Terms) Add(e *model.Estimate) (found bool) {
	for name, seconds := range e.Terms() {
		t.add(name, seconds)
		found = true
	}
	return found
}

// Merge adds other.
func (t *Terms) Merge(other Terms) {
	for name, seconds := range other {
		t.add(name, seconds)
	}
}

func (t *Terms) add(name string, seconds float64) {
	if *t == nil {
		*t = Terms{}
	}
	_, known := (*t)[name]
	if known || len(*t) < MaxTerms {
		(*t)[name] += seconds
	}
}
