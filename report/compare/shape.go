package compare

import (
	"math"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
)

// The features of a step, in which its time is close to linear on any deployment.
const (
	constant = iota
	tokens
	pairs // of a query and a key, in prefill attention
	cached
	requests

	numFeatures
)

// tile is the rows that a matrix kernel works on at a time: fewer cost as much.
const tile = 64

type shape struct {
	phase    model.Phase
	class    int // of size, for the report
	tokens   int32
	cell     cell
	features [numFeatures]float64
}

// Steps in one cell are alike. Decode steps must agree in requests, tokens and context.
// Steps with prefill would rarely agree in all that, so they need only agree in phase and
// tokens, and the fit bridges the rest.
type cell struct {
	prefill, mixed            bool
	requests, tokens, context int32 // bins
	exactTokens               int32 // of a count that has a cell to itself
	class                     int32 // so that each row of the report has cells of its own
}

// wider returns the cell in which the fit also bridges context, phase and the report's size.
func (c cell) wider() cell {
	c.context, c.class, c.mixed = -1, 0, false
	return c
}

func shapeOf(batch model.Batch, t model.Totals) shape {
	s := shape{phase: t.Phase(), class: stats.Half(stats.Size(t)), tokens: int32(min(t.Tokens(), math.MaxInt32))}
	s.features = [numFeatures]float64{
		constant: 1, tokens: float64(t.Tokens()), cached: float64(t.DecodeContext), requests: float64(t.Requests()),
	}
	if s.phase == model.Decode {
		s.cell = cell{class: int32(s.class), requests: bin(t.Requests(), 3), tokens: bin(t.Tokens(), 3), context: bin(t.Context(), 2)}
		return s
	}
	tiles := (t.Tokens() + tile - 1) / tile
	s.cell = cell{class: int32(s.class), prefill: true, mixed: s.phase == model.Mixed, tokens: bin(tiles, 2)}
	s.features[tokens] = float64(tiles * tile)
	for _, r := range batch {
		if !r.Decoding {
			s.features[pairs] += float64(r.Tokens) * (float64(r.Context) + float64(r.Tokens)/2)
		}
	}
	return s
}

// bin returns a class that ends on a round number, as the sizes do that engines pad a batch to.
func bin(n, precision int) int32 { return int32(sample.SizeClass(max(n-1, 0), precision)) }

// separateSpikes gives a cell of its own to each token count at which either run piles up
// steps with prefill, as it does at its token budget. Kernels differ by several percent from
// one count to the next. That averages out over a cell's counts, but not at a single one.
func separateSpikes(runs ...[]point) {
	const leastSteps, leastShare = 20, 0.25
	spikes := map[int32]bool{}
	for _, points := range runs {
		atCount, inCell := map[int32]int{}, map[cell]int{}
		for _, p := range points {
			if p.cell.prefill {
				atCount[p.tokens]++
				inCell[p.cell.wider()]++
			}
		}
		for _, p := range points {
			n := atCount[p.tokens]
			if p.cell.prefill && n >= leastSteps && float64(n) >= leastShare*float64(inCell[p.cell.wider()]) {
				spikes[p.tokens] = true
			}
		}
	}
	for _, points := range runs {
		for i := range points {
			p := &points[i]
			if p.cell.prefill && spikes[p.tokens] {
				p.cell.exactTokens = p.tokens
			}
		}
	}
}
