package calibrate

import (
	"fmt"
	"math"
	"math/bits"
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
	Correction Correction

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
	kept := r.kept.Add(stratumOf(w))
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
		seconds[kindOf(&pt.Work)][stratumOf(&pt.Work).Size] += pt.steps * pt.time(p)
	}
	for _, pt := range points {
		kind, few := kindOf(&pt.Work), 20.0
		if pt.terms != nil { // kernels' times hardly vary
			few = 0
		}
		weight := pt.steps * pt.time(p) / math.Sqrt(seconds[kind][stratumOf(&pt.Work).Size]) / lo.SumBy(seconds[kind][:], math.Sqrt)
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

// Steps are binned by kind and size: the fitter samples each bin apart, and the correction has a factor for each.
const (
	numKinds = 2 // decode, and with prefill
	numSizes = 256
)

func kindOf(w *cost.Work) int { return int(min(w.Prefills, 1)) }

var kindNames = [numKinds]string{"decode", "with_prefill"}

// binOf returns the sizes that go with a step's, and their number. The round sizes at which CUDA graphs and GEMM tiles end run other
// kernels than their neighbours, so each is a bin of its own. They are 1, 2, 4, 8, 16, 24, 32, and then four in each doubling.
func binOf(w *cost.Work) (low, high, number int) {
	tokens := int(min(w.Tokens, math.MaxInt32))
	octave := 1 << (bits.Len(uint(tokens)) - 1)
	stride := max(octave/4, min(octave, 8))
	round := tokens / stride * stride
	if round == tokens {
		return round, round, 2 * sample.SizeClass(round, 2)
	}
	return round + 1, round + stride - 1, 2*sample.SizeClass(round, 2) + 1
}

func stratumOf(w *cost.Work) sample.Stratum {
	_, _, size := binOf(w)
	return sample.Stratum{Kind: kindOf(w), Size: size}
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
type Correction []SizeFactor

// A SizeFactor is that of the steps of one kind and size.
type SizeFactor struct {
	Kind      string  `json:"kind"` // "decode" or "with_prefill"
	MinTokens int     `json:"min_tokens"`
	MaxTokens int     `json:"max_tokens"`
	Factor    float64 `json:"factor"`
}

// Factor is 1 for a size that the fit did not see.
func (c Correction) Factor(w *cost.Work) float64 {
	for i := range c {
		if tokens := int(w.Tokens); tokens <= c[i].MaxTokens && tokens >= c[i].MinTokens && c[i].Kind == kindNames[kindOf(w)] {
			return c[i].Factor
		}
	}
	return 1
}

// Check refuses a factor that no fit gives.
func (f SizeFactor) Check() error {
	if !slices.Contains(kindNames[:], f.Kind) || f.MinTokens < 1 || f.MaxTokens < f.MinTokens || !(f.Factor >= 0.1 && f.Factor <= 10) {
		return fmt.Errorf("the correction %+v needs a kind, a range of tokens and a factor from 0.1 to 10", f)
	}
	return nil
}

// newCorrection takes each bin's median miss, shrunk where the bin has few steps.
func newCorrection(points []point, miss func(*point) float64) (c Correction) {
	const few = 4
	for _, own := range lo.PartitionBy(points, func(pt point) sample.Stratum { return stratumOf(&pt.Work) }) {
		n, usual := float64(len(own)), median(lo.Map(own, func(pt point, _ int) float64 { return math.Log(miss(&pt)) }))
		low, high, _ := binOf(&own[0].Work)
		if n >= few {
			factor := min(max(math.Exp(usual*n/(n+few)), 1.0/outlierRatio), outlierRatio)
			c = append(c, SizeFactor{kindNames[kindOf(&own[0].Work)], low, high, human.Round(factor, 5)})
		}
	}
	return c
}

// median sorts the values, of which there is at least one.
func median(values []float64) float64 {
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}
