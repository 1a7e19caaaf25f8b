package plan

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// firstLayouts returns each family's likeliest layout: by its round, and then the most promising first.
func (p *planner) firstLayouts() (all []layout) {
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
		p.stop(fmt.Errorf("--rate %g would take more than the limit of %d GPUs", p.Rate, mostGPUs))
	}
	promise := func(l layout) float64 { return l.likely() / p.cost(l) }
	slices.SortStableFunc(all, func(a, b layout) int {
		return cmp.Or(a.round()-b.round(), cmp.Compare(promise(b), promise(a)), a.complexity()-b.complexity())
	})
	return all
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
func (p *planner) screen(layouts []layout) (found []candidate) {
	classes := map[class]experience{}
	for _, l := range layouts {
		k, before := class{l.offer, l.round()}, p.work()
		seen := classes[k]
		c, raced := p.enter(l, found, seen, classes[class{l.offer, plainRound}])
		if raced {
			seen.work, seen.raced = seen.work+p.work()-before, seen.raced+1
		}
		if c.rate > 0 {
			seen.reached = max(seen.reached, c.rate/c.likely())
		}
		classes[k], found = seen, p.rank(append(found, c))
	}
	return found
}

// enter races a layout, unless the experience of its class and of the plain layouts on its target says that it would lose.
func (p *planner) enter(l layout, found []candidate, seen, plain experience) (_ candidate, raced bool) {
	round := l.round()
	if round == pipelineRound && seen.reached > 0 { // pipelines win on this target, so they deserve a closer look
		round = plainRound
	}
	weary := seen.weary() || round == pipelineRound && plain.reached > 0
	least := p.toRace(found, l, weary || round == splitRound && plain.exhausted(plainRound))
	hoped, tunable := p.mostRate(l), 0.85 // other budgets, routes and splits may make up the rest
	share := cmp.Or(seen.reached, plain.reached, 0.9)
	if weary {
		hoped, tunable = min(hoped, 1.25*max(share, plain.reached)*l.likely()), 0.95
	}
	if least > 0 && (hoped/p.cost(l) < least || seen.exhausted(round)) {
		return candidate{}, false
	}
	l = p.warmStart(p.firstSize(l, share, least), found)
	if p.score(l, math.Inf(1)) < least {
		return candidate{}, false
	}
	needed := tunable * least * p.cost(l)
	if needed > 0 && !p.carries(l, quick, needed) {
		return candidate{}, true
	}
	c := p.grow(p.tune(p.measure(l, quick, max(share*l.likely(), needed))), quick.enough, least)
	if c.rate > (1+quick.off)*p.Rate { // or it would be ranked at the cost of replicas that it does not need
		c = p.resize(c)
	}
	if c.rate > 0 && l.serving.pp > 1 && p.scoreOf(c) < least {
		return candidate{}, true
	}
	return c, true
}

// toRace returns the score that a layout must beat. A pipeline that was not asked for takes long
// to simulate and seldom wins, so it is listed only if it does.
func (p *planner) toRace(found []candidate, l layout, mustWin bool) float64 {
	rival, has := lo.Find(found, func(c candidate) bool { return c.offer == l.offer })
	switch {
	case has && l.serving.pp > 1 && l.offer.given.PP == 0 && rival.serving.pp == 1:
		server := p.open(l)
		if server != nil && len(server.Because) > len(rival.because) {
			return p.scoreOf(rival) * max(server.Margin.Time, 1)
		}
		return p.scoreOf(rival)
	case mustWin:
		return p.rivalScore(found, l)
	}
	return p.toBeListed(found, l)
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

// settle measures ever better those that would be listed, and returns them.
func (p *planner) settle(found []candidate) []candidate {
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
			return shown
		}
		i := slices.IndexFunc(found, func(other candidate) bool { return other.layout == c.layout })
		found[i] = p.refine(c, found)
		shareRange(found, found[i])
		found = p.rank(found)
	}
}

// shareRange lets one candidate's range stand for those of others like it, until they have their own.
func shareRange(found []candidate, c candidate) {
	for i, other := range found {
		alike := other.offer == c.offer && lo.Every(other.because, c.because) && other.round() == c.round()
		if c.ends != nil && other.ends == nil && alike {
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

func (p *planner) refine(c candidate, ranked []candidate) candidate {
	e, contends := p.deserves(c, ranked), p.contends(c, ranked[0], 1.06)
	c = p.measure(c.layout, e, 0.99*c.hope)
	affordable := !c.slow && (p.spent() < 0.5 || c.layout == ranked[0].layout)
	unsettled := e == fine || p.spent() < 0.4 // fine trials tell close neighbours apart poorly
	if unsettled && contends && affordable && (p.GPUs > 0 || c.rate < 1.25*p.Rate) {
		c = p.tune(c)
	}
	if p.contends(c, ranked[0], 1.2) || c.rate > 1.15*p.Rate {
		return p.addRange(p.resize(c))
	}
	return p.addRange(p.grow(c, 1, 0)) // a replica too many does not matter
}

// tune climbs from a candidate to the best route, token budget and split between prefill and decode.
// One trial settles each rival, unless that wins.
func (p *planner) tune(c candidate) candidate {
	tried := map[layout]bool{c.layout: true}
	for {
		next, has := lo.Find(c.neighbours(), func(l layout) bool { return !tried[l] })
		if !has {
			return c
		}
		tried[next] = true
		rate := cmp.Or(c.hope*c.effort.worthwhile, next.bound()/50)
		if p.carries(next, c.effort, rate) {
			c = lo.MaxBy([]candidate{c, p.measure(next, c.effort, rate)}, func(a, b candidate) bool { return a.hope > b.hope })
		}
	}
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
func (p *planner) grow(c candidate, share, least float64) candidate {
	wanted := p.Rate * share
	for c.rate > 0 && c.rate < wanted {
		// A replica carries more in a larger cluster, which evens out the arrivals, so go only part of the way.
		larger, exists := c.larger(int(min(float64(c.gpus())*math.Pow(wanted/c.rate, 0.8), mostGPUs)))
		if !exists && c.rate > p.short.rate {
			p.short = c
		}
		if !exists || p.score(larger, p.Rate) < least {
			return candidate{}
		}
		before := c
		c = p.measure(larger, c.effort, c.hope*larger.likely()/c.likely())
		if c.rate < wanted && c.effort == quick && (c.prefill != nil || !before.routed()) {
			c = p.tune(c)
		}
	}
	return c
}

// resize gives a candidate the fewest replicas that carry the wanted rate.
func (p *planner) resize(c candidate) candidate {
	wanted := p.Rate * c.effort.enough
	if p.GPUs > 0 || c.rate < wanted {
		return p.grow(c, c.effort.enough, 0)
	}
	for {
		gpus := min(c.paid()-c.offer.lot, c.offer.paidFor(int(math.Ceil(float64(c.gpus())*math.Sqrt(p.Rate/c.rate)))))
		smaller, exists := bestSplit(c.splits(gpus))
		if !exists || c.rate*smaller.likely()/c.likely() < 0.96*wanted {
			return c
		}
		measured := p.measure(smaller, c.effort, c.hope*smaller.likely()/c.likely())
		if measured.rate < wanted {
			return c
		}
		c = measured
	}
}
