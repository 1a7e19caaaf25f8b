package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"
)

// firstLayouts returns each family's likeliest layout: by its round, and then the most promising first.
func (p *planner) firstLayouts() (all []layout, _ error) {
	tooLarge := false
	for _, o := range p.offers {
		for _, f := range o.families() {
			l, exists := bestSplit(f.first().splits(cmp.Or(o.gpus, p.fewestGPUs(f))))
			switch {
			case !exists || l.bound() == 0:
			case l.gpus() > mostGPUs/2 && p.mostRate(l) < p.Rate:
				tooLarge = true
			default:
				all = append(all, l)
			}
		}
	}
	if len(all) == 0 && tooLarge {
		return nil, fmt.Errorf("--rate %g would take more than the limit of %d GPUs", p.Rate, mostGPUs)
	}
	promise := func(l layout) float64 { return l.likely() / p.cost(l) }
	slices.SortStableFunc(all, func(a, b layout) int {
		return cmp.Or(a.round()-b.round(), cmp.Compare(promise(b), promise(a)), a.complexity()-b.complexity())
	})
	return all, nil
}

// The rounds of the race.
const (
	plainRound = iota
	splitRound // of layouts with prefill replicas
	pipelineRound
)

func (f family) round() int {
	switch {
	case f.serving.pp > 1:
		return pipelineRound
	case f.prefill != nil:
		return splitRound
	}
	return plainRound
}

// fewestGPUs is what the bounds ask for the wanted rate.
func (p *planner) fewestGPUs(f family) int {
	need := func(fixed int, r *replica, rate float64) int {
		return cmp.Or(fixed, int(min(math.Ceil(p.Rate/1.05/rate), mostGPUs))) * r.gpus()
	}
	gpus := need(f.offer.given.Replicas, f.serving, f.servingBound().rate)
	if f.prefill != nil {
		gpus += need(f.offer.given.PrefillReplicas.Value, f.prefill, f.prefill.prefillRate)
	}
	return f.offer.paidFor(min(gpus, mostGPUs))
}

// A class is the layouts on one target that race in one round.
type class struct {
	offer *offer
	round int
}

// An experience is what the race has shown of a class.
type experience struct {
	work    float64
	raced   int     // families
	reached float64 // the most that a layout carries, over what was likely
}

// weary reports whether a further family must be able to be its target's best. Until then, it races for a place in the list.
func (e experience) weary() bool { return e.raced >= 3 && e.work > 0.04*allowance }

// exhausted reports whether no further family races in a round.
func (e experience) exhausted(round int) bool {
	share := map[int]float64{plainRound: 0.2, splitRound: 0.15, pipelineRound: 0.05}[round]
	return e.raced >= 2 && e.work > share*allowance
}

// screen returns the best layout of each family that may be among the plans, the best first.
func (p *planner) screen(ctx context.Context, layouts []layout) (found []candidate, _ error) {
	classes := map[class]experience{}
	for _, l := range layouts {
		k, before := class{l.offer, l.round()}, p.work()
		seen := classes[k]
		c, raced, err := p.enter(ctx, l, found, seen, classes[class{l.offer, plainRound}])
		if err != nil {
			return nil, err
		}
		if raced {
			seen.work, seen.raced = seen.work+p.work()-before, seen.raced+1
		}
		if c.rate > 0 {
			seen.reached = max(seen.reached, c.rate/c.likely())
		}
		classes[k], found = seen, p.rank(append(found, c))
	}
	return found, nil
}

// enter races a layout, unless the experience of its class and of the plain layouts on its target says that it would lose.
func (p *planner) enter(ctx context.Context, l layout, found []candidate, seen, plain experience) (_ candidate, raced bool, _ error) {
	round := l.round()
	if round == pipelineRound && seen.reached > 0 { // pipelines win on this target, so they deserve a closer look
		round = plainRound
	}
	weary := seen.weary() || round == pipelineRound && plain.reached > 0
	least, err := p.toRace(found, l, weary || round == splitRound && plain.exhausted(plainRound))
	hoped, tunable := p.mostRate(l), 0.85 // other budgets, routes and splits may make up the rest
	share := cmp.Or(seen.reached, plain.reached, 0.9)
	if weary {
		hoped, tunable = min(hoped, 1.25*max(share, plain.reached)*l.likely()), 0.95
	}
	if err != nil || least > 0 && (hoped/p.cost(l) < least || seen.exhausted(round)) {
		return candidate{}, false, err
	}
	l = p.warmStart(p.firstSize(l, share, least), found)
	if p.score(l, math.Inf(1)) < least {
		return candidate{}, false, nil
	}
	c, err := p.race(ctx, l, share*l.likely(), tunable*least*p.cost(l), least)
	return c, true, err
}

// toRace returns the score that a layout must beat. A pipeline that was not asked for takes long
// to simulate and seldom wins, so it is listed only if it does.
func (p *planner) toRace(found []candidate, l layout, mustWin bool) (float64, error) {
	rival, has := lo.Find(found, func(c candidate) bool { return c.offer == l.offer })
	switch {
	case has && l.serving.pp > 1 && l.offer.given.PP == 0 && rival.serving.pp == 1:
		server, err := p.open(l)
		if server != nil && len(server.Because) > len(rival.because) {
			return p.scoreOf(rival) * max(server.Margin.Time, 1), nil
		}
		return p.scoreOf(rival), err
	case mustWin:
		return p.rivalScore(found, l), nil
	}
	return p.toBeListed(found, l), nil
}

// firstSize grows a layout to carry the wanted rate at a share of its likely rate, but not past what could get a score.
func (p *planner) firstSize(l layout, share, least float64) layout {
	gpus := float64(l.gpus()) * p.Rate / (share * l.likely())
	if least > 0 {
		gpus = min(gpus, 1.001*p.Rate/least*float64(l.paid())/p.cost(l))
	}
	sized, exists := bestSplit(l.splits(int(min(gpus, mostGPUs)) / l.offer.lot * l.offer.lot))
	if !exists || sized.gpus() < l.gpus() {
		return l
	}
	return sized
}

// warmStart gives a layout the choices of the best like it: the route, and the token budget of
// the same prefill replicas, or else one that is as far from where the search would start.
func (p *planner) warmStart(l layout, found []candidate) layout {
	budgets, first := l.offer.budgets, l.budget
	for _, c := range slices.Backward(found) {
		if c.offer != l.offer || (c.prefill == nil) != (l.prefill == nil) {
			continue
		}
		if c.routed() {
			l.route = c.route
		}
		moved := slices.Index(budgets, c.budget) - slices.Index(budgets, c.first().budget)
		switch {
		case l.prefill == nil:
			l.budget = budgets[min(max(slices.Index(budgets, first)+min(max(moved, -1), 1), 0), len(budgets)-1)]
		case c.prefill == l.prefill:
			l.budget = c.budget
		}
	}
	return l
}

// race measures a layout, unless it fails one trial at a rate that it needs. It returns no rate if it cannot get a score.
func (p *planner) race(ctx context.Context, l layout, guess, needed, least float64) (candidate, error) {
	if needed > 0 {
		carries, err := p.carries(ctx, l, quick, needed)
		if err != nil || !carries {
			return candidate{}, err
		}
	}
	c, err := p.measure(ctx, l, quick, max(guess, needed))
	if err == nil {
		c, err = p.tune(ctx, c)
	}
	if err == nil {
		c, err = p.grow(ctx, c, quick.enough, least)
	}
	if c.rate > 0 && l.serving.pp > 1 && p.scoreOf(c) < least {
		return candidate{}, err
	}
	return c, err
}

// settle measures ever better those that would be listed, and returns them.
func (p *planner) settle(ctx context.Context, found []candidate) ([]candidate, error) {
	for {
		shown := p.list(found)
		if p.spent() > 0.6 {
			shown = lo.Filter(shown, func(c candidate, i int) bool {
				before := shown[:i]
				needed := !slices.ContainsFunc(before, func(other candidate) bool { return other.offer == c.offer }) ||
					c.offer == shown[0].offer && p.scoreOf(c) > p.rivalScore(before, c.layout)
				return c.effort != quick || i < 2 || needed
			})
		}
		c, unsure := lo.Find(shown, func(c candidate) bool { return c.effort == quick })
		if !unsure {
			c, unsure = lo.Find(shown, func(c candidate) bool { return p.deserves(c, found).level > c.effort.level })
		}
		if !unsure {
			return shown, nil
		}
		i := slices.IndexFunc(found, func(other candidate) bool { return other.layout == c.layout })
		var err error
		found[i], err = p.refine(ctx, c, found)
		if err != nil {
			return nil, err
		}
		shareRange(found, found[i])
		found = p.rank(found)
	}
}

// shareRange lets one candidate's range stand for those of others like it, until they have their own.
func shareRange(found []candidate, c candidate) {
	for i, other := range found {
		if c.ends != nil && other.ends == nil && other.offer == c.offer && lo.Every(other.because, c.because) && other.round() == c.round() {
			found[i].low = min(other.low, c.low)
		}
	}
}

// deserves returns the next effort for a candidate. After a fine look, these are measured in full: the
// first, one that just misses a wanted rate, and the few closest that could be first.
func (p *planner) deserves(c candidate, ranked []candidate) effort {
	const mostInFull = 2
	first, inFull := ranked[0], lo.CountBy(ranked, func(c candidate) bool { return c.effort == full })
	rival := p.GPUs > 0 && !c.slow && p.spent() < 0.7 && inFull < mostInFull && p.contends(c, first, 1.03)
	if c.effort != quick && (c.layout == first.layout || c.rate < p.Rate || rival) {
		return full
	}
	return fine
}

// contends reports whether a candidate would come first with its rate times a factor, or more if much was held back.
func (p *planner) contends(c, first candidate, factor float64) bool {
	if c.layout == first.layout {
		return true
	}
	c.rate = max(c.rate*factor, min(c.hope, c.rate*factor*factor))
	return p.outranks(c, first) || p.Rate > 0 && p.scoreOf(c)*factor > p.scoreOf(first)
}

func (p *planner) refine(ctx context.Context, c candidate, ranked []candidate) (candidate, error) {
	e, contends := p.deserves(c, ranked), p.contends(c, ranked[0], 1.06)
	c, err := p.measure(ctx, c.layout, e, 0.99*c.hope)
	affordable := !c.slow && (p.spent() < 0.5 || c.layout == ranked[0].layout)
	unsettled := e == fine || p.spent() < 0.4 // fine trials tell close neighbours apart poorly
	if err == nil && unsettled && contends && affordable && (p.GPUs > 0 || c.rate < 1.25*p.Rate) {
		c, err = p.tune(ctx, c)
	}
	switch {
	case err != nil:
	case p.contends(c, ranked[0], 1.2) || c.rate > 1.15*p.Rate:
		c, err = p.resize(ctx, c)
	default: // a replica too many does not matter
		c, err = p.grow(ctx, c, 1, 0)
	}
	if err != nil {
		return c, err
	}
	return p.addRange(ctx, c)
}
