package plan

import (
	"cmp"
	"context"
	"math"
	"math/bits"

	"stepcheck/model"
	"stepcheck/projector/scenario"
)

// An effort is how well a layout is measured.
type effort struct {
	scenario.Effort
	level       int
	off, within float64 // the share by which a guess at the highest rate is off as a rule, and by which the result may be
	worthwhile  float64 // the factor on the rate for which a layout replaces a like one
	enough      float64 // the share of a wanted rate that is too close to it to add a replica
}

var (
	quick = effort{scenario.Quick, 0, 0.1, 0.08, 1.04, 0.93}
	fine  = effort{scenario.Fine, 1, 0.025, 0.025, 1.005, 0.94}
	full  = effort{scenario.Full, 2, 0.012, 0, 1.01, 1}
)

// A candidate is a layout with its highest rate so far, which is 0 if none meets the SLO.
type candidate struct {
	layout
	rate   float64
	hope   float64 // the rate at which it just meets the SLO, with nothing held back for the trials' errors
	effort effort
	found  scenario.Found // for a part of it
	slow   bool           // as its search is

	because []string    // the doubts about its figures
	low     float64     // the share of its rate at the low end of its range; a guess until there is one
	ends    *[2]float64 // of its range
}

// mostRouted is the most replicas that a trial has behind a router that looks at their loads.
const mostRouted = 16

// busy is the number of requests in flight above which a trial is long for having to settle, and not for its statistics.
const busy = 1000

// A part is a small layout that stands for one which is so many times as large.
type part struct {
	layout
	// turn says that the part gets only every so many of the arrivals, which evens them out: the sum of n gamma gaps is a gamma gap.
	turn int
}

// part returns what to simulate for a layout, and by what its rate is multiplied. Behind a router that takes
// turns, the replicas are independent. Behind any other, a few of them do no better than many.
func (p *planner) part(l layout) (_ part, scale float64) {
	const (
		mostTurn    = 32 // arrivals are then as good as even
		fewestGPUs  = 9  // of a part with prefill replicas, whose KV caches must leave a node as they do in the whole
		largestLoss = 0.02
	)
	traffic := l.offer.profile
	inTurn := l.route == model.Sticky && traffic.Conversations || l.route == model.RoundRobin && !l.offer.shares()
	fewStandIn := l.route == model.Prefix || l.route == model.LeastLoaded && !l.offer.shares()
	if p.Job.Workload.Traced() || !inTurn && !fewStandIn {
		return part{l, 1}, 1
	}
	small := l
	// The more requests each replica has, the less it gains from sharing a router with others.
	enough := min(max(2, int(busy/l.inFlight()*float64(l.replicas))), mostRouted)
	switch {
	case l.prefill == nil && inTurn:
		small.replicas = 1
	case l.prefill == nil:
		small.replicas = min(l.replicas, enough)
	default:
		fewer := min(l.replicas, l.prefillReplicas)
		for n := 1; n <= fewer; n++ {
			small.replicas, small.prefillReplicas = l.replicas*n/fewer, l.prefillReplicas*n/fewer
			lost := 1 - float64((small.replicas+small.prefillReplicas)*fewer)/float64((l.replicas+l.prefillReplicas)*n)
			if lost <= largestLoss && small.gpus() >= fewestGPUs && (inTurn || small.replicas+small.prefillReplicas >= enough) {
				break
			}
		}
	}
	scale = float64(l.replicas) / float64(small.replicas)
	if l.prefill != nil {
		scale = min(scale, float64(l.prefillReplicas)/float64(small.prefillReplicas))
	}
	turn := min(int(scale), mostTurn)
	switch {
	case !inTurn:
		turn = 1
	case turn > mostTurn/2: // so that layouts of nearly one size share their trials
		turn = 1 << (bits.Len(uint(turn)) - 1)
	}
	return part{small, turn}, scale
}

type searchKey struct {
	part
	effort scenario.Effort
}

// A search is of a part. Its rates times scale are those of the layout that it was last asked for.
type search struct {
	*scenario.Search
	layout layout
	gpus   int  // of the part
	slow   bool // its trials are so long that fewer must do
	scale  float64
}

// search returns nil for a layout that cannot serve the requests, as when its token budget leaves no room for them.
func (p *planner) search(l layout, e effort) (*search, error) {
	whole, err := p.open(l)
	if whole == nil {
		return nil, err
	}
	p.tried[l] = true
	if p.Progress != nil {
		p.Progress(len(p.tried))
	}
	small, scale := p.part(l)
	key := searchKey{small, e.Effort}
	switch {
	case p.Job.Workload.Traced(): // every trial is the whole trace
		key.effort = scenario.Effort{}
	case e == quick && small.inFlight() > busy/2: // it would take nearly as long, and not settle
		key.effort = fine.Effort
	}
	s := p.searches[key]
	if s == nil {
		server, job := *whole, p.trialJob
		server.Replicas, job.Profile = small.replicas, l.offer.profile
		if l.prefill != nil {
			server.Prefill = new(*whole.Prefill)
			server.Prefill.Replicas = small.prefillReplicas
		}
		w := &job.Workload
		if small.turn > 1 && w.Arrival != "uniform" {
			w.Arrival, w.Burstiness = "gamma", cmp.Or(w.Burstiness, 1)*float64(small.turn)
		}
		s = &search{Search: scenario.NewSearch(server, job, key.effort), gpus: small.gpus(), slow: small.inFlight()*l.weight() > 2*busy}
		p.searches[key], p.order = s, append(p.order, s)
	}
	s.layout, s.scale = l, scale
	return s, nil
}

// weight is about how much longer a request takes to simulate on the layout than a short one on a plain engine. Stages
// and drafts make the simulator schedule every token by itself.
func (l layout) weight() float64 {
	traffic, perToken := l.offer.profile, 1.0/1500
	if l.serving.pp > 1 || l.serving.server.Limits.Drafts > 0 {
		perToken = 1.0 / 200
	}
	return 1 + perToken*traffic.Output + (traffic.Cached+traffic.Prompt)/10_000
}

// work is the weight of the requests simulated so far.
func (p *planner) work() (sum float64) {
	for _, s := range p.order {
		sum += float64(s.Sent()) * s.layout.weight()
	}
	return sum
}

// allowance is the work that a question may take, which is a few seconds'; with several targets it is more. As it runs out,
// fewer layouts race and fewer are listed. What is listed is always measured as well.
const allowance = 1_000_000

// spent is the share of the allowance that is used up.
func (p *planner) spent() float64 {
	return p.work() / allowance / math.Pow(float64(len(p.offers)), 0.7)
}

// measure finds a layout's highest rate, which is expected near the guess.
func (p *planner) measure(ctx context.Context, l layout, e effort, guess float64) (candidate, error) {
	c := candidate{layout: l, effort: e}
	s, err := p.search(l, e)
	if s == nil {
		return c, err
	}
	if s.slow && e != quick {
		e.off, e.within = e.off+0.015, e.within+0.015
	}
	c.found, err = s.Find(ctx, guess/s.scale, e.off, e.within)
	server := p.servers[l]
	c.slow, c.hope = s.slow, c.found.Estimate*s.scale
	c.because, c.low = server.Because, 1/max(server.Margin.Time, 1)
	switch {
	case !c.found.Met:
	case e == quick:
		c.rate = c.hope
	default:
		c.rate = scenario.RoundDown(c.found.Rate * s.scale)
	}
	return c, err
}

// carries reports whether a layout meets the SLO at about a rate, in one trial.
func (p *planner) carries(ctx context.Context, l layout, e effort, rate float64) (bool, error) {
	if rate > min(p.mostRate(l), 1.1*l.budgetBound()) && !p.Job.Workload.Traced() {
		return false, nil
	}
	s, err := p.search(l, e)
	if s == nil {
		return false, err
	}
	trial, err := s.Try(ctx, scenario.OnGrid(rate/s.scale/s.Luck(), 0))
	return trial.Met, err
}

// better returns the better of a candidate and another layout. One trial settles it, unless the other wins.
func (p *planner) better(ctx context.Context, c candidate, other layout) (candidate, error) {
	e := c.effort
	rate := cmp.Or(c.hope*e.worthwhile, other.bound()/50)
	carries, err := p.carries(ctx, other, e, rate)
	if err != nil || !carries {
		return c, err
	}
	measured, err := p.measure(ctx, other, e, rate)
	if measured.hope <= c.hope {
		return c, err
	}
	return measured, err
}

// mostRate is the layout's bound, with an allowance. The bound is of a steady state, which a short trace may beat.
func (p *planner) mostRate(l layout) float64 {
	if p.Job.Workload.Traced() {
		return 1.5 * l.bound()
	}
	return 1.05 * l.bound()
}

func (p *planner) addRange(ctx context.Context, c candidate) (candidate, error) {
	s, err := p.search(c.layout, quick)
	if s == nil || c.rate == 0 {
		return c, err
	}
	shares, err := s.Range(ctx, c.hope/s.scale)
	if shares != nil {
		c.low, c.ends = shares[0], shares.Of(c.rate)
	}
	return c, err
}
