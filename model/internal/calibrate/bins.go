package calibrate

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/internal/cost"
	"stepcheck/model/sample"
)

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

func (e *Extent) include(w *cost.Work) {
	e[kindOf(w)].Include(Range{int(w.Tokens), int(w.Tokens), int(w.Requests), int(w.Context)})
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
		logs, n := lo.Map(own, func(pt point, _ int) float64 { return math.Log(miss(&pt)) }), len(own)
		slices.Sort(logs)
		if n >= few {
			median := (logs[n/2] + logs[(n-1)/2]) / 2
			c[bin[0]][bin[1]] = min(max(math.Exp(median*float64(n)/float64(n+few)), 1.0/outlierRatio), outlierRatio)
		}
	}
	return c
}

// List returns the correction as a file stores it.
func (c *Correction) List() []SizeFactor {
	var list []SizeFactor
	for kind := 0; c != nil && kind < numKinds; kind++ {
		first := 1
		for size, factor := range c[kind] {
			if factor > 0 {
				list = append(list, SizeFactor{kindName(kind), first, sizeEnd(size), Significant(factor)})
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
