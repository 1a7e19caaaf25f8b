package stats

import (
	"math"

	"gonum.org/v1/gonum/stat/distuv"
)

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
