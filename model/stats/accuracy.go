package stats

import (
	"math"
	"strconv"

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
func (a *Accuracy) Merge(other *Accuracy) {
	a.steps += other.steps
	a.projected.Add(other.projected.Value())
	a.actual.Add(other.actual.Value())
	a.signed.Add(other.signed.Value())
	a.absolute.Add(other.absolute.Value())
	a.sizes.Merge(&other.sizes)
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
	var all Accuracy
	var sizes Sketch
	var steps, projected, actual, signed, absolute float64
	for i := range phases {
		a := &phases[i]
		if a.steps == 0 {
			continue
		}
		all.Merge(a)
		weight := 1 + float64(unsampled[i])/float64(a.steps)
		steps += weight * float64(a.steps)
		projected += weight * a.projected.Value()
		actual += weight * a.actual.Value()
		signed += weight * a.signed.Value()
		absolute += weight * a.absolute.Value()
		sizes.mergeTimes(&a.sizes, weight)
	}
	f := all.Figures()
	if steps > float64(f.Steps) {
		f.Efficiency, f.MAPEPct, f.BiasPct, f.P95APEPct = projected/actual, 100*absolute/steps, 100*signed/steps, 100*sizes.Quantile(0.95)
	}
	return f
}

// Round returns v with so many significant digits.
func Round(v float64, digits int) float64 {
	short, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', digits, 64), 64)
	return short
}
