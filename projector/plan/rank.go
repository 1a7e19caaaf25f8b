package plan

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"
)

// cost is what a layout's GPUs cost in an hour, or else their number. A budget of GPUs is paid
// for whether a layout uses it all or not.
func (p *planner) cost(l layout) float64 {
	gpus := float64(cmp.Or(l.offer.gpus, l.paid()))
	if p.priced {
		return gpus * float64(l.offer.Price)
	}
	return gpus
}

// score is the traffic for the cost. Capacity beyond a wanted rate earns nothing.
func (p *planner) score(l layout, rate float64) float64 {
	return min(rate, cmp.Or(p.Rate, rate)) / p.cost(l)
}

func (p *planner) scoreOf(c candidate) float64 { return p.score(c.layout, c.rate) }

// outranks reports whether a comes before b. One with more doubts must win even at the low end of its range.
// If the other is rough too, and on the same target, they share most of that error: it must win by its margin, and with both at their low ends.
// Of two that are as good, the simpler wins, and then the one with the higher rate halfway to its low end.
func (p *planner) outranks(a, b candidate) bool {
	scoreA, scoreB := p.scoreOf(a), p.scoreOf(b)
	switch {
	case len(a.because) > len(b.because) && len(b.because) > 0 && a.offer == b.offer:
		return p.score(a.layout, a.rate/a.margin) > scoreB && p.score(a.layout, a.rate*a.low) >= p.score(b.layout, b.rate*b.low)
	case len(a.because) > len(b.because):
		return p.score(a.layout, a.rate*a.low) > scoreB
	case len(a.because) < len(b.because):
		return !p.outranks(b, a)
	}
	return cmp.Or(cmp.Compare(scoreA, scoreB), b.complexity()-a.complexity(), cmp.Compare(a.rate*math.Sqrt(a.low), b.rate*math.Sqrt(b.low))) > 0
}

// rank drops the candidates with no rate, and sorts the others. Since outranks is not transitive, they come up for each place
// in the order of their doubts, and one takes it by outranking all who have held it.
func (p *planner) rank(all []candidate) (ranked []candidate) {
	all = slices.DeleteFunc(all, func(c candidate) bool { return c.rate == 0 })
	slices.SortStableFunc(all, func(a, b candidate) int {
		return cmp.Or(len(a.because)-len(b.because), cmp.Compare(p.scoreOf(b), p.scoreOf(a)))
	})
	for len(all) > 0 {
		var holders []int
		for i, c := range all {
			if lo.EveryBy(holders, func(h int) bool { return p.outranks(c, all[h]) }) {
				holders = append(holders, i)
			}
		}
		last := holders[len(holders)-1]
		ranked = append(ranked, all[last])
		all = slices.Delete(all, last, last+1)
	}
	return ranked
}

// rivalScore is the highest score among those that would keep a layout from being listed as the best on its
// target, or as the best there without prefill replicas.
func (p *planner) rivalScore(found []candidate, l layout) (score float64) {
	for _, c := range found {
		if c.offer == l.offer && (c.prefill == nil || l.prefill != nil) {
			score = max(score, p.scoreOf(c))
		}
	}
	return score
}

// worthListing is the share of the best score that a plan needs, unless it has no rival.
const worthListing = 0.75

// toBeListed is the score that a further layout needs.
func (p *planner) toBeListed(ranked []candidate, l layout) float64 {
	if len(ranked) == 0 {
		return 0
	}
	least := worthListing * p.scoreOf(ranked[0])
	if len(ranked) >= listed {
		least = max(least, slices.Min(lo.Map(ranked[:listed], func(c candidate, _ int) float64 { return p.scoreOf(c) })))
	}
	return min(p.rivalScore(ranked, l), least)
}

// list returns the first few, and those that beat every rival before them.
func (p *planner) list(ranked []candidate) []candidate {
	return lo.Filter(ranked, func(c candidate, i int) bool {
		score := p.scoreOf(c)
		return i < listed && score >= worthListing*p.scoreOf(ranked[0]) || score > p.rivalScore(ranked[:i], c.layout)
	})
}
