// Package calibrate fits the parameters of package cost: to a user's measurements, for a
// calibration, and to public ones, for the defaults. Both are fits of factors that subjects share.
package calibrate

import (
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model/internal/cost"
	"stepcheck/model/robust"
)

// An observation is a measured time that a fit explains: a kernel's, a step's, or a figure of a benchmark.
type observation struct {
	weight, seconds float64
	time            func(*cost.Parameters) float64
}

// A subject is observations that have the same parameters.
type subject struct {
	deployment   *cost.Deployment
	source       string
	kernel       string          // that was timed, if one was
	base         cost.Parameters // that the factors multiply
	physical     bool            // its parameters may not pass the datasheet
	observations []observation
}

// A knob is a factor on one parameter, which a group of subjects shares.
type knob struct {
	group     string
	parameter cost.Parameter
	width     float64 // of its prior, as a logarithm
	own       bool    // it takes up what is peculiar to some measurements, and is not kept
}

// sharing lists the knobs on one of a subject's parameters.
type sharing func(*subject, cost.Parameter) []knob

// A fit finds the knobs' logarithms, so that each parameter stays positive.
type fit struct {
	robust.Problem
	share    sharing
	subjects []*subject
	knobs    []knob
	moving   [][cost.NumParameters][]int // for each subject, the knobs on each parameter that it depends on
}

// solve makes a move of one width from the prior cost as much as a mean residual of noise. That does not
// shrink with the measurements: what is left is the model's error, not chance. It starts from an earlier fit, if any.
func solve(subjects []*subject, share sharing, noise float64, start *fit) *fit {
	f := &fit{share: share, subjects: subjects, moving: make([][cost.NumParameters][]int, len(subjects))}
	f.Knee, f.Settled, f.Evaluate, f.Differentiate = 0.02, 3e-4, f.residuals, f.slopes
	for i, s := range subjects {
		for p := range cost.NumParameters {
			if s.dependsOn(p) {
				f.moving[i][p] = f.addKnobs(s, p)
			}
		}
		f.Weights = append(f.Weights, lo.Map(s.observations, func(o observation, _ int) float64 { return o.weight })...)
	}
	floats.Scale(1/max(0.5, floats.Sum(f.Weights)), f.Weights) // a few steps do not outweigh the defaults
	for _, k := range f.knobs {
		f.Ridge, f.At = append(f.Ridge, noise*noise/(f.Knee*k.width*k.width)), append(f.At, start.value(k))
	}
	f.At, _ = f.Minimise()
	return f
}

// addKnobs bounds a knob that is alone on its parameter. Several are only held, by [cost.Parameters.Hold].
func (f *fit) addKnobs(s *subject, p cost.Parameter) []int {
	knobs := f.share(s, p)
	return lo.Map(knobs, func(k knob, _ int) int {
		if !slices.Contains(f.knobs, k) {
			least, most := math.Inf(-1), math.Inf(1)
			if len(knobs) == 1 {
				least, most = math.Log(p.Info().Least/s.base[p]), math.Log(p.Info().Most/s.base[p])
			}
			f.knobs, f.Least, f.Most = append(f.knobs, k), append(f.Least, least), append(f.Most, most)
		}
		return slices.Index(f.knobs, k)
	})
}

// dependsOn reports whether some time depends on a parameter, somewhere within its bounds.
func (s *subject) dependsOn(p cost.Parameter) bool {
	low, high := s.base, s.base
	low[p], high[p] = p.Info().Least, p.Info().Most
	return slices.ContainsFunc(s.observations, func(o observation) bool { return o.time(&low) != o.time(&high) })
}

// value is 0 for a knob that the fit, which may be nil, did not move.
func (f *fit) value(k knob) float64 {
	if f == nil || !slices.Contains(f.knobs, k) {
		return 0
	}
	return f.At[slices.Index(f.knobs, k)]
}

// parameters returns the fitted ones of any subject.
func (f *fit) parameters(s *subject) *cost.Parameters {
	values := s.base
	for p := range cost.NumParameters {
		values[p] *= math.Exp(lo.SumBy(f.share(s, p), f.value))
	}
	return s.held(values)
}

func (s *subject) held(values cost.Parameters) *cost.Parameters {
	values.Hold(s.physical)
	return &values
}

// at is a subject's parameters at x, before they are held.
func (f *fit) at(x []float64, subject int) cost.Parameters {
	values := f.subjects[subject].base
	for p, knobs := range f.moving[subject] {
		values[p] *= math.Exp(lo.SumBy(knobs, func(j int) float64 { return x[j] }))
	}
	return values
}

// residuals are logarithms, so that every observation counts by its relative error.
func (f *fit) residuals(x []float64) (all []float64) {
	for i, s := range f.subjects {
		p := s.held(f.at(x, i))
		for _, o := range s.observations {
			all = append(all, math.Log(o.time(p)/o.seconds))
		}
	}
	return all
}

// slopes takes one difference for each parameter of a subject, since all the knobs on it move the subject alike.
func (f *fit) slopes(x, residuals []float64) [][]float64 {
	slopes := lo.Times(len(x), func(int) []float64 { return make([]float64, len(residuals)) })
	first := 0
	for i, s := range f.subjects {
		at := f.at(x, i)
		for p, knobs := range f.moving[i] {
			if len(knobs) == 0 {
				continue
			}
			nudge, nudged := 1e-5, at
			if at[p] > s.base[p] { // so that it does not leave by a bound
				nudge = -nudge
			}
			nudged[p] *= math.Exp(nudge)
			moved := s.held(nudged)
			for n, o := range s.observations {
				slope := (math.Log(o.time(moved)/o.seconds) - residuals[first+n]) / nudge
				for _, j := range knobs {
					slopes[j][first+n] = slope
				}
			}
		}
		first += len(s.observations)
	}
	return slopes
}

// factors keeps three decimals, and drops the knobs that hardly moved, and those that a source has of its own.
func (f *fit) factors() cost.Factors {
	factors := cost.Factors{}
	for j, k := range f.knobs {
		factor := math.Round(1000*math.Exp(f.At[j])) / 1000
		if math.Abs(factor-1) >= 0.002 && !k.own {
			factors[k.group] = lo.Assign(factors[k.group], map[string]float64{k.parameter.String(): factor})
		}
	}
	return factors
}
