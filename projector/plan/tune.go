package plan

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/scenario"
)

// budgets returns the token budgets to try, vLLM's default first.
func (p *planner) budgets(o *offer) []int {
	switch {
	case o.given.TokenBudget > 0:
		return []int{o.given.TokenBudget}
	case len(p.Budgets) > 0:
		return p.Budgets
	}
	usual := scenario.WithBudgets(model.Spec{Device: o.given.Device}).TokenBudget
	all := lo.Union([]int{usual}, []int{16384, 8192, 4096, 2048, 1024, 512, 256})
	return lo.Filter(all, func(tokens, i int) bool { return i == 0 || tokens >= o.given.MaxRequests }) // as vLLM demands
}

// tune tries other token budgets, and then moves GPUs between prefill and decode.
func (p *planner) tune(ctx context.Context, c candidate, e effort) (_ candidate, err error) {
	left := lo.Without(p.budgets(c.offer), c.budget)
	for err == nil {
		i := slices.IndexFunc(left, func(budget int) bool { return p.worthTrying(c, budget, e) })
		if i < 0 {
			return p.rebalance(ctx, c, e)
		}
		other := c.layout
		other.budget = left[i]
		left = slices.Delete(left, i, i+1)
		c, err = p.better(ctx, c, other, e)
	}
	return c, err
}

// worthTrying reports whether to try a budget in place of a candidate's. A rough search takes long
// strides, and looks closer once one has helped. A finer one tries all the smaller budgets again: they
// keep TPOT down as the batch builds up, which a short run hardly shows.
func (p *planner) worthTrying(c candidate, budget int, e effort) bool {
	adjacent := max(budget, c.budget) <= 2*min(budget, c.budget)
	switch {
	case len(p.Budgets) > 0:
		return true
	case e == rough:
		return c.rate == 0 || budget == 512 || budget == 2048 || adjacent && c.budget != p.budgets(c.offer)[0]
	}
	return adjacent || c.prefill == nil && budget < c.budget
}

// borrowBudget tries the token budget of a better candidate with the same prefill replicas.
func (p *planner) borrowBudget(ctx context.Context, c candidate, found []candidate) (candidate, error) {
	alike, has := lo.Find(found, func(other candidate) bool { return other.prefill != nil && other.prefill == c.prefill })
	if !has || alike.budget == c.budget {
		return c, nil
	}
	other := c.layout
	other.budget = alike.budget
	return p.better(ctx, c, other, fine)
}

// rebalance moves GPUs to prefill, or to decode, for as long as that helps.
func (p *planner) rebalance(ctx context.Context, c candidate, e effort) (_ candidate, err error) {
	splits := c.splits(cmp.Or(p.GPUs, c.gpus()))
	start := slices.IndexFunc(splits, func(l layout) bool { return l.prefillReplicas == c.prefillReplicas })
	if start < 0 {
		return c, nil
	}
	stride := 1 + len(splits)/32
	for _, step := range []int{stride, -stride} {
		for i := start + step; i >= 0 && i < len(splits) && err == nil; i += step {
			splits[i].budget = c.budget
			c, err = p.better(ctx, c, splits[i], e)
			if c.layout != splits[i] {
				break
			}
		}
	}
	return c, err
}

// grow adds replicas until a candidate carries the wanted rate. It
// returns one with no rate if that cannot be done with at least the given score.
func (p *planner) grow(ctx context.Context, c candidate, e effort, least float64) (_ candidate, err error) {
	wanted := p.Rate * e.enough
	for err == nil && c.rate > 0 && c.rate < wanted {
		// A replica carries more in a larger cluster, which evens out the arrivals, so go only part of the way.
		larger, exists := c.larger(int(min(float64(c.gpus())*math.Pow(wanted/c.rate, 0.7), mostGPUs)))
		if !exists && c.rate > p.short.rate {
			p.short = c
		}
		if !exists || p.score(larger, p.Rate) < least {
			return candidate{}, nil
		}
		c, err = p.measure(ctx, larger, e, c.rate*larger.bound()/c.bound())
		if err == nil && c.rate < wanted {
			c, err = p.rebalance(ctx, c, e)
		}
	}
	return c, err
}

// resize gives a candidate the fewest replicas that carry the wanted rate.
func (p *planner) resize(ctx context.Context, c candidate, e effort) (candidate, error) {
	wanted := p.Rate * e.enough
	if p.GPUs > 0 || c.rate < wanted {
		return p.grow(ctx, c, e, 0)
	}
	for {
		gpus := min(c.gpus()-1, int(math.Ceil(float64(c.gpus())*math.Sqrt(p.Rate/c.rate))))
		smaller, exists := bestSplit(c.splits(gpus), c.budget)
		if !exists {
			return c, nil
		}
		guess := c.rate * smaller.bound() / c.bound()
		if guess < 0.96*wanted {
			return c, nil
		}
		measured, err := p.measure(ctx, smaller, e, guess)
		if err != nil || measured.rate < wanted {
			return c, err
		}
		c = measured
	}
}
