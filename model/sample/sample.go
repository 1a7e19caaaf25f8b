// Package sample keeps a bounded choice of a run's steps, in one pass. The same run always gives
// the same sample.
package sample

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
)

// A Stratum is the steps of one kind, such as a phase, and of one class of size. Both are small
// numbers from 0. A plain sample has only the zero Stratum.
type Stratum struct{ Kind, Size int }

// A Sample keeps a uniform choice of each stratum's steps, reduced to a T.
type Sample[T any] struct {
	// Most is how many steps of one stratum are kept. Of a larger one, half to all that many are.
	Most int

	bins  [][]bin[T] // by kind and size
	steps int
}

// A Pick is a step that was kept.
type Pick[T any] struct {
	Step    T
	Index   int     // among all the steps that were added
	Stratum Stratum // that it was added to
	Weight  float64 // how many steps it stands for
}

type bin[T any] struct {
	steps    int
	halvings uint // a step is kept if its rank has this many leading zero bits
	kept     []entry[T]
}

type entry[T any] struct {
	step  T
	index int
}

// drops goes by a fixed random rank, the SplitMix64 finaliser of the index. Keeping every nth
// step instead would lock on to a periodic workload.
func (b *bin[T]) drops(index int) bool {
	n := uint64(index) + 0x9e3779b97f4a7c15
	n = (n ^ n>>30) * 0xbf58476d1ce4e5b9
	n = (n ^ n>>27) * 0x94d049bb133111eb
	return (n^n>>31)>>(63-b.halvings)>>1 != 0
}

// Add counts the run's next step. It returns the place for the step, to be filled before the next
// call, or nil if the step is passed over.
func (s *Sample[T]) Add(at Stratum) *T {
	for len(s.bins) <= at.Kind {
		s.bins = append(s.bins, nil)
	}
	for len(s.bins[at.Kind]) <= at.Size {
		s.bins[at.Kind] = append(s.bins[at.Kind], bin[T]{})
	}
	b, index := &s.bins[at.Kind][at.Size], s.steps
	s.steps++
	b.steps++
	if b.drops(index) {
		return nil
	}
	b.kept = append(b.kept, entry[T]{index: index})
	for len(b.kept) > s.Most {
		b.halvings++
		b.kept = slices.DeleteFunc(b.kept, func(e entry[T]) bool { return b.drops(e.index) })
	}
	if b.drops(index) {
		return nil
	}
	return &b.kept[len(b.kept)-1].step
}

// Steps returns how many were added.
func (s *Sample[T]) Steps() int { return s.steps }

// All returns the steps that are kept: by stratum, and in each in the run's order.
func (s *Sample[T]) All() (picks []Pick[T]) {
	for kind, sizes := range s.bins {
		for size, b := range sizes {
			picks = b.pick(picks, Stratum{kind, size}, len(b.kept))
		}
	}
	return picks
}

// pick cuts the bin into n equal parts, and appends the middle step of each.
func (b *bin[T]) pick(picks []Pick[T], at Stratum, n int) []Pick[T] {
	for k := range n {
		e := b.kept[(2*k+1)*len(b.kept)/(2*n)]
		picks = append(picks, Pick[T]{e.step, e.index, at, float64(b.steps) / float64(n)})
	}
	return picks
}

// Shares say how [Sample.Thin] shares steps among the kinds.
type Shares struct {
	Least int // steps that each kind gets first, as far as they go; 1 if 0

	// Balanced shares the rest by the square root of a kind's steps, and not in proportion: a fit
	// needs enough of each.
	Balanced bool
}

// Thin returns n of the kept steps, or all if there are no more, in the run's order. Each size has its
// share of its kind's, evenly spaced over the run. A size may get none, so a pick's weight is its kind's.
func (s *Sample[T]) Thin(n int, shares Shares) (picks []Pick[T]) {
	kinds, sizes := make([]claim, len(s.bins)), make([][]claim, len(s.bins))
	for kind := range s.bins {
		for _, b := range s.bins[kind] {
			sizes[kind] = append(sizes[kind], claim{steps: b.steps, kept: len(b.kept)})
			kinds[kind].steps += b.steps
			kinds[kind].kept += len(b.kept)
		}
	}
	for range max(shares.Least, 1) {
		for i := range kinds {
			if n > 0 && kinds[i].gets < kinds[i].kept {
				kinds[i].gets++
				n--
			}
		}
	}
	power := 1.0
	if shares.Balanced {
		power = 0.5
	}
	apportion(n, kinds, power)
	for kind, c := range kinds {
		apportion(c.gets, sizes[kind], 1)
		first := len(picks)
		for size, b := range s.bins[kind] {
			picks = b.pick(picks, Stratum{kind, size}, sizes[kind][size].gets)
		}
		for i := first; i < len(picks); i++ {
			picks[i].Weight = float64(c.steps) / float64(c.gets)
		}
	}
	slices.SortFunc(picks, func(a, b Pick[T]) int { return cmp.Compare(a.Index, b.Index) })
	return picks
}

// A claim is a group's steps, how many of them are kept, and how many of those it gets.
type claim struct{ steps, kept, gets int }

// apportion gives out n more in proportion to a power of the groups' steps, by Sainte-Laguë's
// method, which favours neither large nor small groups.
func apportion(n int, groups []claim, power float64) {
	for range n {
		best, most := -1, 0.0
		for i, g := range groups {
			quotient := math.Pow(float64(g.steps), power) / float64(2*g.gets+1)
			if g.gets < g.kept && quotient > most {
				best, most = i, quotient
			}
		}
		if best < 0 {
			return
		}
		groups[best].gets++
	}
}

// SizeClass bins a count of requests or tokens, which is not negative, so that steps of a similar
// size can be grouped. Each doubling is cut into 2^precision classes, which are numbered from 0:
//
//	precision 0:  0, 1, 2-3, 4-7, 8-15, ...
//	precision 1:  0, 1, 2, 3, 4-5, 6-7, 8-11, 12-15, ...
func SizeClass(n, precision int) int {
	shift := max(0, bits.Len(uint(n))-1-precision)
	return shift<<precision + n>>shift
}

// SizeBounds returns the least and the greatest count in a class.
func SizeBounds(class, precision int) (low, high int) {
	shift := max(0, class>>precision-1)
	low = (class - shift<<precision) << shift
	return low, low + 1<<shift - 1
}
