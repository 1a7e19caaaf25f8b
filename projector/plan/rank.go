package plan

import (
	"cmp"
	"slices"

	"github.com/samber/lo"
)

// score is the traffic for the money, or for each GPU. A budget of GPUs is paid for whether a
// layout uses it all or not, and capacity beyond a wanted rate earns nothing.
func (p *planner) score(l layout, rate float64) float64 {
	price := lo.Ternary(p.priced, l.offer.Price.Value, 1)
	if p.GPUs > 0 {
		return rate / (float64(p.GPUs) * price)
	}
	return min(rate, p.Rate) / (float64(l.gpus()) * price)
}

// rateFor returns the rate at which a layout, or one with as much for each GPU, has a score.
func (p *planner) rateFor(l layout, score float64) float64 {
	return score * float64(cmp.Or(p.GPUs, l.gpus())) * lo.Ternary(p.priced, l.offer.Price.Value, 1)
}

func (p *planner) scoreOf(c candidate) float64 { return p.score(c.layout, c.rate) }
func (p *planner) mostScore(l layout) float64  { return p.score(l, p.mostRate(l)) }

// rival returns the best candidate that would keep a layout from being listed as the best on its
// target, or as the best there without prefill replicas.
func rival(ranked []candidate, l layout) (candidate, bool) {
	return lo.Find(ranked, func(c candidate) bool { return c.offer == l.offer && (c.prefill == nil || l.prefill != nil) })
}

// toBeListed is the score that a further layout needs.
func (p *planner) toBeListed(ranked []candidate, l layout) float64 {
	own, has := rival(ranked, l)
	if !has || len(ranked) < listed {
		return 0
	}
	return min(p.scoreOf(own), p.scoreOf(ranked[listed-1]))
}

// tie is the share of a score within which another is as good: the search tells no finer.
const tie = 0.985

// rank drops the candidates with no rate, and sorts by score. Of those that tie, the one with measurements
// behind it comes first, then the simpler one, and then the one with the higher rate.
func (p *planner) rank(all []candidate) []candidate {
	all = slices.DeleteFunc(all, func(c candidate) bool { return c.rate == 0 })
	for i := range all {
		rest := all[i:]
		top := lo.Max(lo.Map(rest, func(c candidate, _ int) float64 { return p.scoreOf(c) }))
		order := func(c candidate) []float64 {
			behind := lo.Ternary(p.scoreOf(c) < tie*top, 1.0, 0)
			return []float64{behind, lo.Ternary(c.measured, 0.0, 1), float64(c.complexity()), -p.scoreOf(c), -c.rate}
		}
		_, first := lo.MinIndexBy(rest, func(a, b candidate) bool { return slices.Compare(order(a), order(b)) < 0 })
		rest[0], rest[first] = rest[first], rest[0]
	}
	return all
}
