package plan

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// tune climbs from a candidate to the best route, token budget and split between prefill and decode.
func (p *planner) tune(ctx context.Context, c candidate) (_ candidate, err error) {
	tried := map[layout]bool{c.layout: true}
	for err == nil {
		next, has := lo.Find(c.neighbours(), func(l layout) bool { return !tried[l] })
		if !has {
			break
		}
		tried[next] = true
		c, err = p.better(ctx, c, next)
	}
	return c, err
}

// neighbours returns the layouts that differ from a candidate's in one choice.
func (c candidate) neighbours() (all []layout) {
	splits := c.splits(cmp.Or(c.offer.gpus, c.paid()))
	at := slices.IndexFunc(splits, func(l layout) bool { return l.prefillReplicas == c.prefillReplicas })
	stride := 1 + len(splits)/32
	for _, i := range []int{at + stride, at - stride} {
		if at >= 0 && i >= 0 && i < len(splits) {
			all = append(all, splits[i])
		}
	}
	// The rate may peak twice: where small steps keep TPOT down, and where large ones save time on prompts.
	// For prefill replicas, the largest budgets are often all alike.
	budgets := c.offer.budgets
	at = slices.Index(budgets, c.budget)
	for i, budget := range budgets {
		otherPeak := c.prefill == nil && c.effort == quick && c.budget == c.first().budget && i%3 == 1
		far := c.rate == 0 || otherPeak || c.prefill != nil && i == at-2
		if (i == at-1 || i == at+1 || far) && c.budgetMatters(budget) {
			all = append(all, c.with(budget, c.route))
		}
	}
	for _, route := range c.offer.routes() {
		if c.routed() && !c.slow && (route != model.RoundRobin || !c.offer.shares() || c.replicas <= mostRouted) {
			all = append(all, c.with(c.budget, route))
		}
	}
	return all
}

// budgetMatters is false for a layout that spends little time on prompts and is limited by its KV cache, unless
// another budget would let it run more requests.
func (c candidate) budgetMatters(other int) bool {
	r := c.serving
	moreSeats := other > c.budget && float64(c.budget) < 1.5*r.whole.running/float64(r.dp)
	return moreSeats || c.rate == 0 || c.rate > 0.15*c.budgetBound() || !c.found.CacheFull
}

// grow adds replicas until a candidate carries a share of the wanted rate. It
// returns one with no rate if that cannot be done with more than the given score.
func (p *planner) grow(ctx context.Context, c candidate, share, least float64) (_ candidate, err error) {
	wanted := p.Rate * share
	for err == nil && c.rate > 0 && c.rate < wanted {
		// A replica carries more in a larger cluster, which evens out the arrivals, so go only part of the way.
		larger, exists := c.larger(int(min(float64(c.gpus())*math.Pow(wanted/c.rate, 0.8), mostGPUs)))
		if !exists && c.rate > p.short.rate {
			p.short = c
		}
		if !exists || p.score(larger, p.Rate) < least {
			return candidate{}, nil
		}
		before := c
		c, err = p.measure(ctx, larger, c.effort, c.hope*larger.likely()/c.likely())
		if err == nil && c.rate < wanted && c.effort == quick && (c.prefill != nil || !before.routed()) {
			c, err = p.tune(ctx, c)
		}
	}
	return c, err
}

// resize gives a candidate the fewest replicas that carry the wanted rate.
func (p *planner) resize(ctx context.Context, c candidate) (candidate, error) {
	wanted := p.Rate * c.effort.enough
	if p.GPUs > 0 || c.rate < wanted {
		return p.grow(ctx, c, c.effort.enough, 0)
	}
	for {
		gpus := min(c.paid()-c.offer.lot, c.offer.paidFor(int(math.Ceil(float64(c.gpus())*math.Sqrt(p.Rate/c.rate)))))
		smaller, exists := bestSplit(c.splits(gpus))
		if !exists {
			return c, nil
		}
		guess := c.rate * smaller.likely() / c.likely()
		if guess < 0.96*wanted {
			return c, nil
		}
		measured, err := p.measure(ctx, smaller, c.effort, guess*c.hope/c.rate)
		if err != nil || measured.rate < wanted {
			return c, err
		}
		c = measured
	}
}
