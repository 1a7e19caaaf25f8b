package compare

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/robust"
	"stepcheck/model/stats"
)

const (
	// Neighbouring steps are near copies, so the interval leaves out whole blocks of time.
	blocks = 10
	// A cell needs this many of A's steps, unless B has fewer still.
	minPeers = 3
	// The fit is trusted for features up to this factor beyond the largest that A has.
	reach = 1.1
)

// A tally sums the steps of B that could be compared.
type tally struct {
	steps   float64
	seconds float64 // what they took
	onA     float64 // what comparable steps took in A
}

func (t *tally) add(other tally) {
	t.steps += other.steps
	t.seconds += other.seconds
	t.onA += other.onA
}

// logRatio is NaN if nothing was compared.
func (t tally) logRatio() float64 { return math.Log(t.seconds / t.onA) }

// A matching has a tally for each phase and size.
type matching [model.NumPhases][stats.Halves]tally

// match tallies the steps of b that have peers in a.
func match(a, b []point) *matching {
	known := newReference(a)
	wanted := map[cell]int{}
	for i := range b {
		wanted[b[i].cell]++
	}
	var m matching
	for i := range b {
		p := &b[i]
		onA, ok := known.time(p, min(minPeers, wanted[p.cell]))
		if ok && !p.apart {
			m[p.phase][p.class].add(tally{p.weight, p.weight * p.seconds, p.weight * onA})
		}
	}
	return &m
}

// A reference tells how long a step would have taken in one run.
type reference struct {
	fit             *fit
	cells           map[cell]peers
	decode, prefill line // the largest features that the fit is trusted for
}

// peers is what a run has in one cell.
type peers struct {
	steps           int
	seconds, fitted float64
}

func newReference(points []point) *reference {
	r := &reference{fit: newFit(points), cells: map[cell]peers{}}
	for i := range points {
		p := &points[i]
		for _, in := range []cell{p.cell, p.cell.wider()} {
			c := r.cells[in]
			r.cells[in] = peers{c.steps + 1, c.seconds + p.weight*p.seconds, c.fitted + p.weight*r.fit.time(p)}
		}
		limit := r.limit(p)
		for j, x := range p.features {
			limit[j] = max(limit[j], reach*x)
		}
	}
	return r
}

func atMost(x, limit float64) bool { return x <= limit }

func (r *reference) limit(p *point) *line {
	if p.cell.prefill {
		return &r.prefill
	}
	return &r.decode
}

// time is what the fit says of p, corrected by how far p's peers are from the fit. It is
// not known if p has too few peers, or needs the fit beyond the range that it has seen.
func (r *reference) time(p *point, leastPeers int) (seconds float64, known bool) {
	c, bridged := r.cells[p.cell], p.cell.prefill
	if c.steps < leastPeers {
		c, bridged = r.cells[p.cell.wider()], true
	}
	if c.steps < leastPeers || bridged && !floats.EqualFunc(p.features[:], r.limit(p)[:], atMost) {
		return 0, false
	}
	return r.fit.time(p) * c.seconds / c.fitted, true
}

// A jackknife is the matching of all steps, and again without each block of each run.
type jackknife struct {
	whole   *matching
	without [2][blocks]*matching
}

func newJackknife(a, b []point) *jackknife {
	j := &jackknife{whole: match(a, b)}
	for block := range blocks {
		inBlock := func(p point) bool { return p.block == block }
		j.without[0][block] = match(slices.DeleteFunc(slices.Clone(a), inBlock), b)
		j.without[1][block] = match(a, slices.DeleteFunc(slices.Clone(b), inBlock))
	}
	return j
}

// A selection picks the phases and sizes that a figure is about.
type selection func(phase model.Phase, class int) bool

func (m *matching) sum(in selection) (t tally) {
	for phase := range m {
		for class := range m[phase] {
			if in(model.Phase(phase), class) {
				t.add(m[phase][class])
			}
		}
	}
	return t
}

// margin is half the 95% interval of the log ratio. It is NaN where the whole
// evidence lies in one block, and so tells nothing of its own spread.
func (j *jackknife) margin(in selection) float64 {
	of := func(side [blocks]*matching) float64 {
		return robust.Jackknife(lo.Map(side[:], func(m *matching, _ int) float64 { return m.sum(in).logRatio() }))
	}
	return math.Hypot(of(j.without[0]), of(j.without[1]))
}
