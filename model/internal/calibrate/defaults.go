package calibrate

import (
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model/internal/cost"
	"stepcheck/model/robust"
)

// A Source is a run in the fit of the defaults, with what it may be left out by.
type Source struct {
	*Run
	Family cost.Family
	Sync   bool
	Device string
	Model  int64 // its size
	Layout any   // comparable: the parallelism and the weights' format
}

// A knob is a factor on one parameter in one group.
type knob struct {
	group     string
	parameter cost.Parameter
	width     float64
}

// knobsOf says who shares each parameter. The host and the routing do not depend on the device. The other
// parameters have a factor for each family, and a narrower one that carries to families without measurements.
func knobsOf(families []string) []knob {
	var knobs []knob
	for p := range cost.NumParameters {
		info := p.Info()
		if p == cost.KVEfficiency {
			// Kernel timings tell it within a few percent. Left free, it takes up the cost of
			// 8-bit caches, which most benchmarks have, and makes 16-bit ones too slow.
			info.Width = 0.04
		}
		switch {
		case p == cost.RequestTime:
			knobs = append(knobs, knob{cost.SchedulingGroup(true), p, info.Width}, knob{cost.SchedulingGroup(false), p, info.Width})
		case info.Owner == cost.OfHost || info.Owner == cost.OfModel:
			knobs = append(knobs, knob{cost.AllFamilies, p, info.Width})
		default:
			knobs = append(knobs, knob{cost.AllFamilies, p, info.Width / 3})
			knobs = append(knobs, lo.Map(families, func(family string, _ int) knob { return knob{family, p, info.Width} })...)
		}
	}
	return knobs
}

// A defaultsFit fits the factors to any subset of the sources.
type defaultsFit struct {
	sources []observed
	knobs   []knob
}

// observed is a source with what the fit reads of it.
type observed struct {
	Source
	observations []observation
	dependsOn    []cost.Parameter
}

// FitDefaults fits the factors on the priors, and measures their errors. The benchmarks must have been played under the priors.
func FitDefaults(sources []Source) (cost.Defaults, error) {
	f := &defaultsFit{knobs: knobsOf(lo.Uniq(lo.Map(sources, func(s Source, _ int) string { return s.Family.Name })))}
	for _, s := range sources {
		logs := lo.CountBy(sources, func(other Source) bool {
			return other.Steps > 0 && other.Device == s.Device && other.Identity == s.Identity
		})
		all := s.observations(logs)
		f.sources = append(f.sources, observed{s, all, dependsOn(all, s.Family.Priors(s.Sync))})
	}
	all := func(Source) bool { return true }
	x := f.solve(all, nil)
	for _, s := range sources {
		err := replay(s.Benchmarks, f.factors(x).Apply(s.Family, s.Sync))
		if err != nil {
			return cost.Defaults{}, err
		}
	}
	x = f.solve(all, x)
	return cost.Defaults{
		Factors:       rounded(f.factors(x)),
		Fitted:        errorsOf(sources, func(Source) cost.Factors { return f.factors(x) }),
		ModelLeftOut:  f.leaveOut(sources, func(s Source) any { return s.Model }),
		DeviceLeftOut: f.leaveOut(sources, func(s Source) any { return s.Device }),
		FamilyLeftOut: f.leaveOut(sources, func(s Source) any { return s.Family.Name }),
	}, nil
}

// observations counts a deployment's decodes as 36 benchmarks, and its steps with prefill as 9, however many logs
// it has. It leaves out what the priors miss by far: a stall, a faulty timer, or a server set up otherwise than stated.
func (s Source) observations(logs int) []observation {
	const mostPoints = 400
	priors, points := s.Family.Priors(s.Sync), s.points()
	every := 1 + len(points)/mostPoints
	points = lo.Filter(points, func(_ point, i int) bool { return i%every == 0 })
	all := observe(points, &priors)
	for i := range all {
		all[i].weight *= numKinds * [numKinds]float64{36, 9}[kindOf(&points[i].Work)] / float64(logs)
	}
	for _, b := range s.Benchmarks {
		all = append(all, b.observations(1)...)
	}
	return slices.DeleteFunc(all, func(o observation) bool { return o.isOutlier(&priors) })
}

// leaveOut projects each source by a fit that saw no source with its key. Each fit starts anew, so nothing leaks.
func (f *defaultsFit) leaveOut(sources []Source, key func(Source) any) cost.Errors {
	fits := map[any]cost.Factors{}
	return errorsOf(sources, func(left Source) cost.Factors {
		if fits[key(left)] == nil {
			fits[key(left)] = f.factors(f.solve(func(s Source) bool { return key(s) != key(left) }, nil))
		}
		return fits[key(left)]
	})
}

func (f *defaultsFit) solve(uses func(Source) bool, start []float64) []float64 {
	used := lo.Filter(f.sources, func(s observed, _ int) bool { return uses(s.Source) })
	weights := lo.FlatMap(used, func(s observed, _ int) []float64 { return weightsOf(s.observations) })
	floats.Scale(1/floats.Sum(weights), weights)
	problem := robust.Problem{Linear: robust.Linear{
		Knee: knee, Weights: weights, At: make([]float64, len(f.knobs)),
		Ridge: lo.Map(f.knobs, func(k knob, _ int) float64 { return ridge(0.0025, k.width) }),
		Least: slices.Repeat([]float64{math.Inf(-1)}, len(f.knobs)), Most: slices.Repeat([]float64{math.Inf(1)}, len(f.knobs)),
	}}
	copy(problem.At, start)
	problem.Evaluate = func(x []float64) (out []float64) {
		factors := f.factors(x)
		for _, s := range used {
			out = appendResiduals(out, s.observations, new(factors.Apply(s.Family, s.Sync)))
		}
		return out
	}
	problem.Differentiate = func(x, residuals []float64) [][]float64 {
		slopes := lo.Times(len(x), func(int) []float64 { return make([]float64, len(residuals)) })
		factors, first := f.factors(x), 0
		for _, s := range used {
			f.fillSlopes(s, factors.Apply(s.Family, s.Sync), residuals, slopes, first)
			first += len(s.observations)
		}
		return slopes
	}
	x, _ := problem.Minimise()
	return x
}

// fillSlopes fills the part of the slopes that begins at a source's first residual. All knobs on a parameter
// move the source alike, so it takes one difference for each parameter, where there are five times as many knobs.
func (f *defaultsFit) fillSlopes(s observed, at cost.Parameters, residuals []float64, slopes [][]float64, first int) {
	const nudge = 1e-5
	last, groups := first+len(s.observations), cost.Groups(s.Family, s.Sync)
	for _, p := range s.dependsOn {
		moved := at
		moved[p] = p.Info().Clamp(at[p] * math.Exp(nudge))
		change := appendResiduals(nil, s.observations, &moved)
		floats.Sub(change, residuals[first:last])
		for j, k := range f.knobs {
			if k.parameter == p && slices.Contains(groups, k.group) {
				floats.ScaleTo(slopes[j][first:last], 1/nudge, change)
			}
		}
	}
}

func (f *defaultsFit) factors(x []float64) cost.Factors {
	factors := cost.Factors{}
	for j, k := range f.knobs {
		if factors[k.group] == nil {
			factors[k.group] = map[string]float64{}
		}
		factors[k.group][k.parameter.Info().Name] = math.Exp(x[j])
	}
	return factors
}

// rounded keeps three decimals, and drops the factors that no measurement moved.
func rounded(factors cost.Factors) cost.Factors {
	for _, group := range factors {
		for name, factor := range group {
			group[name] = math.Round(1000*factor) / 1000
			if group[name] == 1 {
				delete(group, name)
			}
		}
	}
	return factors
}
