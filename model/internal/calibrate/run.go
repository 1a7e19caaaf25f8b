package calibrate

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/internal/cost"
	"stepcheck/model/sample"
)

// A Run is what a fit keeps of the steps, or of the benchmarks, that were measured on one deployment.
type Run struct {
	Deployment *cost.Deployment
	Operators  *cost.Operators
	Identity   any    // comparable; runs with equal ones share a correction
	Source     string // the group that measured it

	Benchmarks []*Benchmark
	Steps      int
	Seconds    float64
	Extent     Extent

	// [Fit] fills these in.
	Outliers   int
	HeldOut    []HeldOutError // "all" first; empty if the runs are too short
	Correction *Correction

	size cost.Size
	kept sample.Sample[step]
}

// A step is reduced to what a fit needs.
type step struct {
	cost.Work
	operators *cost.Operators
	seconds   float64
	start     float64   // the run's measured time before the step
	terms     []float64 // by class of kernel, if a profiler measured them; 0 for one that cannot be judged
}

func newStep(o *cost.Operators, w *cost.Work, seconds float64) step {
	s := step{Work: *w, operators: o, seconds: seconds}
	s.Attention = slices.Clone(w.Attention)
	return s
}

// time leaves out what a profiler's step does: the host, and a class that was not measured.
func (s *step) time(p *cost.Parameters) float64 {
	t := s.operators.Time(&s.Work, p)
	if s.terms == nil {
		return t.Total()
	}
	return lo.Sum(lo.Filter(t.Terms[:cost.Host], func(_ float64, class int) bool { return s.terms[class] > 0 }))
}

// Add adds the run's next step, and does not keep w. Terms may be nil.
func (r *Run) Add(w *cost.Work, seconds float64, terms []float64) {
	r.kept.Most = 200
	kept := r.kept.Add(sample.Stratum{Kind: kindOf(w), Size: sizeOf(int(w.Tokens))})
	if kept != nil {
		*kept = newStep(r.Operators, w, seconds)
		kept.start, kept.terms = r.Seconds, terms
	}
	r.Steps++
	r.Seconds += seconds
	r.include(w)
}

func (r *Run) include(w *cost.Work) {
	r.Extent[kindOf(w)].Include(Range{int(w.Tokens), int(w.Tokens), int(w.Requests), int(w.Context)})
	r.size = cost.Size{Tokens: max(r.size.Tokens, int(w.Longest)), Requests: max(r.size.Requests, int(w.Requests))}
}

// A point is a sampled step with its place in a fit.
type point struct {
	*step
	run   *Run
	steps float64 // that it stands for
	fold  int     // alternate tenths of the run's time
}

func (r *Run) points() []point {
	const blocks = 10
	return lo.Map(r.kept.All(), func(p sample.Pick[step], _ int) point {
		return point{step: &p.Step, run: r, steps: p.Weight, fold: int(blocks*p.Step.start/r.Seconds) % 2}
	})
}

// observe weighs a run's points, so that decode steps and steps with prefill have their shares, unless a
// kind has only a few. Within a kind, a size counts by the square root of its time: the common sizes make
// the total, but the rare ones pin the slopes. That time is projected, or a stall would add to its own weight.
func observe(points []point, p *cost.Parameters, shares [numKinds]float64) (all []observation) {
	var steps [numKinds]float64
	var seconds [numKinds][numSizes]float64
	for _, pt := range points {
		steps[kindOf(&pt.Work)] += pt.steps
		seconds[kindOf(&pt.Work)][sizeOf(int(pt.Tokens))] += pt.steps * pt.time(p)
	}
	for _, pt := range points {
		kind, few := kindOf(&pt.Work), 20.0
		if pt.terms != nil { // kernels' times hardly vary
			few = 0
		}
		weight := pt.steps * pt.time(p) / math.Sqrt(seconds[kind][sizeOf(int(pt.Tokens))]) / lo.SumBy(seconds[kind][:], math.Sqrt)
		all = append(all, pt.observations(weight*shares[kind]*steps[kind]/(steps[kind]+few), p)...)
	}
	return all
}

// observations are the step's time, or else each measured term that the model has too.
func (s *step) observations(weight float64, p *cost.Parameters) (all []observation) {
	if s.terms == nil {
		return []observation{{weight, s.seconds, s.time}}
	}
	for class, seconds := range s.terms {
		term := func(p *cost.Parameters) float64 { return s.operators.Time(&s.Work, p).Terms[class] }
		if seconds > 0 && term(p) > 0 {
			all = append(all, observation{weight * math.Sqrt(seconds/s.seconds), seconds, term})
		}
	}
	return all
}

// Steps are binned by kind and size: the fitter samples each bin apart, and the
// correction has one factor for each.
const (
	numKinds = 2   // decode, and with prefill
	numSizes = 110 // to 131,072 tokens; the last holds all larger steps too
)

func kindOf(w *cost.Work) int { return int(min(w.Prefills, 1)) }

func kindName(kind int) string { return [numKinds]string{"decode", "with_prefill"}[kind] }

// sizeOf bins a step's tokens. The round sizes at which CUDA graphs and GEMM tiles end run
// other kernels than their neighbours, so each has a bin of its own, between those for the
// sizes below and above it. They are 1, 2, 4, 8, 16, 24, 32, and then four in each doubling.
func sizeOf(tokens int) int {
	var round int // the first at or above tokens
	switch last := tokens - 1; {
	case tokens <= 16:
		round = sample.SizeClass(last, 0)
	case tokens <= 32:
		round = 3 + last/8
	default:
		round = sample.SizeClass(last, 2) - 9
	}
	size := 2*round + 1
	if size >= numSizes || tokens == sizeEnd(size) {
		return min(size, numSizes-1)
	}
	return 2 * round
}

// sizeEnd is the most tokens in a bin.
func sizeEnd(size int) int {
	round, below := size/2, 1-size%2
	switch {
	case round <= 4:
		return 1<<round - below
	case round <= 6:
		return 8*(round-2) - below
	}
	return (5+(round+1)%4)<<((round+5)/4) - below
}

// An Extent is the steps that a fit saw: those that only decode, and those with prefill.
type Extent [numKinds]Range

// A Range is the extent of one kind of step in a fit. It is zero if there was none.
type Range struct {
	MinTokens   int `json:"min_tokens"`
	MaxTokens   int `json:"max_tokens"`
	MaxRequests int `json:"max_requests"`
	MaxContext  int `json:"max_context"` // summed over a batch
}

// Include widens the range to hold another.
func (r *Range) Include(other Range) {
	if r.MaxTokens == 0 {
		*r = other
	} else if other.MaxTokens > 0 {
		*r = Range{
			min(r.MinTokens, other.MinTokens), max(r.MaxTokens, other.MaxTokens),
			max(r.MaxRequests, other.MaxRequests), max(r.MaxContext, other.MaxContext),
		}
	}
}

// Holds allows a margin, since a physical model does not fail at the edge of its data.
func (e *Extent) Holds(w *cost.Work) bool {
	const above, below, shortContext = 1.25, 2, 1024
	r := &e[kindOf(w)]
	return w.Tokens*below >= float64(r.MinTokens) && w.Tokens <= above*float64(r.MaxTokens) &&
		w.Requests <= above*float64(r.MaxRequests)+1 && w.Context <= above*float64(r.MaxContext)+shortContext
}

// A Correction multiplies the projected time of a step by what steps of its kind and size missed
// by. It absorbs the quirks of one deployment's kernels, so it holds for no other.
type Correction [numKinds][numSizes]float64

// Factor is 1 for a nil Correction, and for a size that the fit did not see.
func (c *Correction) Factor(w *cost.Work) float64 {
	if c == nil {
		return 1
	}
	return cmp.Or(c[kindOf(w)][sizeOf(int(w.Tokens))], 1)
}

// A SizeFactor multiplies the projected time of steps of one kind and size, on the fitted deployment alone.
type SizeFactor struct {
	Kind      string  `json:"kind"` // "decode" or "with_prefill"
	MinTokens int     `json:"min_tokens"`
	MaxTokens int     `json:"max_tokens"`
	Factor    float64 `json:"factor"`
}

// newCorrection takes each bin's median miss, shrunk where the bin has few steps.
func newCorrection(points []point, miss func(*point) float64) *Correction {
	const few = 4
	c := new(Correction)
	for bin, own := range lo.GroupBy(points, func(pt point) [2]int { return [2]int{kindOf(&pt.Work), sizeOf(int(pt.Tokens))} }) {
		n, usual := float64(len(own)), median(lo.Map(own, func(pt point, _ int) float64 { return math.Log(miss(&pt)) }))
		if n >= few {
			c[bin[0]][bin[1]] = min(max(math.Exp(usual*n/(n+few)), 1.0/outlierRatio), outlierRatio)
		}
	}
	return c
}

// median sorts the values, of which there is at least one.
func median(values []float64) float64 {
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}

// List returns the correction as a file stores it.
func (c *Correction) List() []SizeFactor {
	var list []SizeFactor
	for kind := 0; c != nil && kind < numKinds; kind++ {
		first := 1
		for size, factor := range c[kind] {
			if factor > 0 {
				list = append(list, SizeFactor{kindName(kind), first, sizeEnd(size), human.Round(factor, 5)})
			}
			first = sizeEnd(size) + 1
		}
	}
	return list
}

// ReadCorrection reads what [Correction.List] returned.
func ReadCorrection(list []SizeFactor) (*Correction, error) {
	c := new(Correction)
	for _, f := range list {
		kind := slices.Index([]string{kindName(0), kindName(1)}, f.Kind)
		if kind < 0 || f.MinTokens < 1 || f.MaxTokens < f.MinTokens || !(f.Factor >= 0.1 && f.Factor <= 10) {
			return nil, fmt.Errorf("the correction %+v needs a kind, a range of tokens and a factor from 0.1 to 10", f)
		}
		for size := sizeOf(f.MinTokens); size <= sizeOf(f.MaxTokens); size++ {
			c[kind][size] = f.Factor
		}
	}
	return c, nil
}
