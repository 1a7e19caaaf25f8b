package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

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
