package plan

import (
	"cmp"
	"math"
	"math/bits"

	"github.com/samber/lo"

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
	margin  float64     // the factor by which its steps may be slower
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

	prefixes int // that it has of the workload's, if a router deals them out; else 0
}

// part returns what to simulate for a layout, and by what its rate is multiplied. Behind a router that takes
// turns, the replicas are independent. Behind any other, a few of them do no better than many.
func (p *planner) part(l layout, e effort) (_ part, scale float64) {
	const (
		mostTurn    = 32 // arrivals are then as good as even
		fewestGPUs  = 9  // of a part with prefill replicas, whose KV caches must leave a node as they do in the whole
		largestLoss = 0.02
	)
	traffic := l.offer.profile
	inTurn := l.route == model.Sticky && traffic.Conversations || l.route == model.RoundRobin && !l.offer.shares()
	fewStandIn := l.route == model.Prefix || l.route == model.LeastLoaded && !l.offer.shares()
	if p.Job.Workload.Traced() || !inTurn && !fewStandIn {
		return part{layout: l, turn: 1}, 1
	}
	small, enough := l, l.standIns(e)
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
	prefixes := 0
	if l.route == model.Prefix {
		prefixes = int(math.Ceil(float64(p.Job.Workload.Prefixes) / scale))
	}
	return part{small, turn, prefixes}, scale
}

// standIns returns how many replicas stand for all of a layout's, behind a router that looks at them.
func (l layout) standIns(e effort) int {
	const fewPrefixes = 100
	// The more requests each replica has, the less it gains from sharing a router with others.
	enough := min(max(2, int(busy/l.inFlight()*float64(l.replicas))), mostRouted)
	if l.route == model.Prefix && l.offer.prefixes > fewPrefixes { // so that every effort spends a like share on filling the caches
		return max(2, min(enough, l.replicas)*e.Requests/full.Requests)
	}
	return enough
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
func (p *planner) search(l layout, e effort) *search {
	whole := p.open(l)
	if whole == nil {
		return nil
	}
	p.tried[l] = true
	if p.Progress != nil {
		p.Progress(len(p.tried))
	}
	small, scale := p.part(l, e)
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
		w.Prefixes = cmp.Or(small.prefixes, w.Prefixes)
		if small.turn > 1 && w.Arrival != "uniform" {
			w.Arrival, w.Burstiness = "gamma", cmp.Or(w.Burstiness, 1)*float64(small.turn)
		}
		s = &search{Search: scenario.NewSearch(server, job, key.effort), gpus: small.gpus(), slow: small.inFlight()*l.weight() > 2*busy}
		p.searches[key], p.order = s, append(p.order, s)
	}
	s.layout, s.scale = l, scale
	return s
}

// try serves the whole of a search's layout at about a rate, allowing for the luck of its trials.
func (p *planner) try(s *search, rate float64) scenario.Trial {
	trial, err := s.Try(p.ctx, scenario.OnGrid(rate/s.scale/s.Luck(), 0))
	p.check(err)
	return trial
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
func (p *planner) work() float64 {
	return lo.SumBy(p.order, func(s *search) float64 { return float64(s.Sent()) * s.layout.weight() })
}

// allowance is the work that a question may take, which is a few seconds'; with several targets it is more. As it runs out,
// fewer layouts race and fewer are listed. What is listed is always measured as well.
const allowance = 1_000_000

// spent is the share of the allowance that is used up.
func (p *planner) spent() float64 {
	return p.work() / allowance / math.Pow(float64(len(p.offers)), 0.7)
}

// measure finds a layout's highest rate, which is expected near the guess.
func (p *planner) measure(l layout, e effort, guess float64) candidate {
	s := p.search(l, e)
	if s == nil {
		return candidate{layout: l, effort: e}
	}
	slack := 0.0
	if s.slow && e != quick {
		slack = 0.015
	}
	found, err := s.Find(p.ctx, guess/s.scale, e.off+slack, e.within+slack)
	p.check(err)
	server := p.servers[l]
	c := candidate{layout: l, effort: e, found: found, slow: s.slow, hope: found.Estimate * s.scale, because: server.Because, margin: max(server.Margin.Time, 1)}
	c.low = 1 / c.margin
	if found.Met && e == quick {
		c.rate = c.hope
	} else if found.Met {
		c.rate = scenario.RoundDown(found.Rate * s.scale)
	}
	return c
}

// carries reports whether a layout meets the SLO at about a rate, in one trial.
func (p *planner) carries(l layout, e effort, rate float64) bool {
	if rate > min(p.mostRate(l), 1.1*l.budgetBound()) && !p.Job.Workload.Traced() {
		return false
	}
	s := p.search(l, e)
	return s != nil && p.try(s, rate).Met
}

// mostRate is the layout's bound, with an allowance. The bound is of a steady state, which a short trace may beat.
func (p *planner) mostRate(l layout) float64 {
	if p.Job.Workload.Traced() {
		return 1.5 * l.bound()
	}
	return 1.05 * l.bound()
}

func (p *planner) addRange(c candidate) candidate {
	if c.rate == 0 {
		return c
	}
	s := p.search(c.layout, quick)
	shares, err := s.Range(p.ctx, c.hope/s.scale)
	p.check(err)
	if shares != nil {
		c.low, c.ends = shares[0], shares.Of(c.rate)
	}
	return c
}
