package calibrate

import (
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model/internal/cost"
	"stepcheck/model/robust"
)

// A solution is the parameters and corrections that fit some points.
type solution struct {
	defaults, parameters cost.Parameters
	corrections          map[any]*Correction

	problem *robust.Problem
	free    []cost.Parameter // those that some time depends on
	x       []float64        // their logarithms
}

// knee is the residual beyond which a measurement's pull stops growing.
const knee = 0.02

// ridge makes a move of one width from the prior cost as much as a mean residual of noise. That does
// not shrink with the measurements: what is left is the model's error, not chance.
func ridge(noise, width float64) float64 { return noise * noise / (knee * width * width) }

func solve(points []point, benchmarks []*Benchmark, defaults cost.Parameters) *solution {
	s := &solution{defaults: defaults}
	s.fitParameters(points, benchmarks)
	// When most steps are far off, the deployment is wrong, and the error should show it.
	kept := lo.Reject(points, func(pt point, _ int) bool { return s.isOutlier(&pt) })
	if len(kept) < len(points) && 2*len(kept) > len(points) {
		points = kept
		s.fitParameters(points, benchmarks)
	}
	s.fitCorrections(points)
	return s
}

func (s *solution) isOutlier(pt *point) bool { return tooFar(pt.seconds / pt.time(&s.parameters)) }

// fitParameters works on the parameters' logarithms, so that each stays positive.
// A deployment's benchmarks count together as much as a log, unless they are few.
func (s *solution) fitParameters(points []point, benchmarks []*Benchmark) {
	const few = 2
	all := observe(points, &s.defaults)
	for _, b := range benchmarks {
		all = append(all, b.observations(1/float64(len(b.run.Benchmarks)+few))...)
	}
	total := max(1.0/numKinds, lo.Sum(weightsOf(all))) // a few steps do not outweigh the defaults
	s.free = dependsOn(all, s.defaults)
	s.problem = &robust.Problem{Evaluate: func(x []float64) []float64 { return appendResiduals(nil, all, new(s.at(x))) }}
	q := s.problem
	q.Knee, q.Weights = knee, lo.Map(all, func(o observation, _ int) float64 { return o.weight / total })
	for _, p := range s.free {
		info := p.Info()
		q.Prior, q.Ridge = append(q.Prior, math.Log(s.defaults[p])), append(q.Ridge, ridge(0.005, info.Width))
		q.Least, q.Most = append(q.Least, math.Log(info.Least)), append(q.Most, math.Log(info.Most))
	}
	q.At = q.Prior
	s.x, _ = q.Minimise()
	s.parameters = s.at(s.x)
}

func (s *solution) at(x []float64) cost.Parameters {
	p := s.defaults
	for j, free := range s.free {
		p[free] = math.Exp(x[j])
	}
	return p
}

// fitCorrections takes each bin's median miss, shrunk where the bin has few steps.
func (s *solution) fitCorrections(points []point) {
	const few = 4
	misses := map[any]*[numKinds][numSizes][]float64{}
	for i := range points {
		pt := &points[i]
		id := pt.run.Identity
		if misses[id] == nil {
			misses[id] = new([numKinds][numSizes][]float64)
		}
		bin := &misses[id][kindOf(&pt.Work)][sizeOf(int(pt.Tokens))]
		*bin = append(*bin, math.Log(pt.seconds/pt.time(&s.parameters)))
	}
	s.corrections = map[any]*Correction{}
	for id, bins := range misses {
		c := new(Correction)
		for kind := range bins {
			for size, logs := range bins[kind] {
				n := len(logs)
				if n >= few {
					slices.Sort(logs)
					median := (logs[n/2] + logs[(n-1)/2]) / 2
					c[kind][size] = min(max(math.Exp(median*float64(n)/float64(n+few)), 1.0/outlierRatio), outlierRatio)
				}
			}
		}
		s.corrections[id] = c
	}
}

// time projects a point with the parameters and its correction.
func (s *solution) time(pt *point) float64 {
	return pt.time(&s.parameters) * s.corrections[pt.run.Identity].Factor(&pt.Work)
}

// describe lists the parameters that the steps depend on, with what is known of each.
func (s *solution) describe() []Parameter {
	var list []Parameter
	s.problem.Linearise(s.x)
	for j, known := range s.problem.Explain() {
		p := s.free[j]
		entry := Parameter{
			Name: p.Info().Name, Value: Significant(s.parameters[p]), Default: Significant(s.defaults[p]),
			Informed: known.Seen, AtBound: s.x[j] <= s.problem.Least[j]+1e-6 || s.x[j] >= s.problem.Most[j]-1e-6,
		}
		for _, k := range known.Tied {
			entry.TiedTo = append(entry.TiedTo, s.free[k].Info().Name)
		}
		list = append(list, entry)
	}
	return list
}

// Significant rounds to five digits, so that a file reads and diffs well.
func Significant(x float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 5, 64), 64)
	return rounded
}
