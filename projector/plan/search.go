package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"stepcheck/model"

	"github.com/samber/lo"
)

// Screening is limited by the requests that it simulates on one target, with prefill replicas and without.
const (
	thoroughWork = 100_000 // beyond this, a family must pass a single trial to be searched
	mostWork     = 600_000
)

// screen returns the best layout of each family that may be among the plans, the best first.
func (p *planner) screen(ctx context.Context, layouts []layout) (found []candidate, _ error) {
	type kind struct {
		offer         *offer
		disaggregated bool
	}
	work := map[kind]int{}
	for _, l := range layouts {
		k, least, before := kind{l.offer, l.prefill != nil}, p.toBeListed(found, l), p.work
		own, has := rival(found, l)
		switch {
		case p.mostScore(l) < least:
			continue
		case has && work[k] > mostWork:
			if p.mostScore(l) > p.scoreOf(own) {
				p.notef("On %s there are too many large layouts to simulate, so those with the lowest bounds are left out. "+
					"Settings in --on narrow the search.", l.offer.name())
			}
			continue
		}
		var err error
		promising := true
		if has && work[k] > thoroughWork {
			l.budget = own.budget
			promising, err = p.carries(ctx, l, rough, 0.9*p.rateFor(l, p.scoreOf(own)))
		}
		var c candidate
		if promising && err == nil {
			c, err = p.searchRoughly(ctx, l, least)
		}
		if err != nil {
			return nil, err
		}
		work[k] += p.work - before
		found = p.rank(append(found, c))
	}
	return found, nil
}

// screenPipelines returns those of the layouts with optional stages that beat the best on their
// target. They take ten times as long to simulate as others, and seldom do, so a few trials decide.
func (p *planner) screenPipelines(ctx context.Context, layouts []layout, found []candidate) (passed []candidate, err error) {
	for _, l := range layouts {
		var c candidate
		colocated, has := rival(found, l)
		if has {
			best, _ := lo.Find(found, func(c candidate) bool { return c.offer == l.offer })
			c, err = p.beating(ctx, l, colocated.budget, p.scoreOf(best)/tie)
		} else {
			c, err = p.searchRoughly(ctx, l, 0)
		}
		if err != nil {
			return nil, err
		}
		passed = p.rank(append(passed, c))
	}
	return passed, nil
}

// beating returns a layout as a candidate if it reaches a score with that token budget, or half of it for each stage.
func (p *planner) beating(ctx context.Context, l layout, budget int, score float64) (candidate, error) {
	rate := p.rateFor(l, score)
	for _, l.budget = range lo.Intersect(p.budgets(l.offer), []int{budget, budget / 2}) {
		carries, err := p.carries(ctx, l, rough, 0.98*rate)
		if carries {
			carries, err = p.carries(ctx, l, fine, rate)
		}
		if err != nil || carries {
			return candidate{layout: l, rate: rate}, err
		}
	}
	return candidate{}, nil
}

func (p *planner) searchRoughly(ctx context.Context, l layout, least float64) (candidate, error) {
	c, err := p.measure(ctx, l, rough, 0.8*l.bound())
	if err == nil {
		c, err = p.tune(ctx, c, rough)
	}
	if err != nil {
		return c, err
	}
	return p.grow(ctx, c, rough, least)
}

// reachingRate drops the layouts that would need too many GPUs for the wanted rate. It is an error if all would.
func (p *planner) reachingRate(layouts []layout) ([]layout, error) {
	left := lo.Reject(layouts, func(l layout, _ int) bool { return l.gpus() > mostGPUs/2 && p.mostRate(l) < p.Rate })
	if len(left) == 0 && len(layouts) > 0 {
		return nil, fmt.Errorf("--rate %g would take more than the limit of %d GPUs", p.Rate, mostGPUs)
	}
	return left, nil
}

// firstLayouts returns each family's layout with the highest bound, the most promising first.
func (p *planner) firstLayouts() (all []layout) {
	for _, o := range p.offers {
		for _, f := range o.families() {
			l, exists := bestSplit(f.splits(cmp.Or(p.GPUs, p.fewestGPUs(f))), p.budgets(o)[0])
			if exists && l.bound() > 0 {
				all = append(all, l)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b layout) int {
		return cmp.Or(cmp.Compare(p.mostScore(b), p.mostScore(a)), a.complexity()-b.complexity())
	})
	return all
}

// fewestGPUs is what the bounds ask for the wanted rate.
func (p *planner) fewestGPUs(f family) int {
	need := func(fixed int, r *replica, b bound) int {
		return cmp.Or(fixed, int(min(math.Ceil(p.Rate/1.05/b.rate), mostGPUs))) * r.gpus()
	}
	gpus := need(f.offer.given.Replicas, f.serving, f.servingBound())
	if f.prefill != nil {
		gpus += need(f.offer.given.PrefillReplicas.Value, f.prefill, f.prefill.prefillOnly)
	}
	return min(gpus, mostGPUs)
}

// budgets returns the token budgets to try, vLLM's default first.
func (p *planner) budgets(o *offer) []int {
	switch {
	case o.given.TokenBudget > 0:
		return []int{o.given.TokenBudget}
	case len(p.Budgets) > 0:
		return p.Budgets
	}
	usual := model.Spec{Device: o.given.Device}.WithDefaults().TokenBudget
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
