package plan

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"sort"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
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
func (p *planner) search(l layout, e effort) *search {
	whole := p.open(l)
	if whole == nil {
		return nil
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
	c := candidate{layout: l, effort: e, found: found, slow: s.slow, hope: found.Estimate * s.scale, because: server.Because, low: 1 / max(server.Margin.Time, 1)}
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

// A bound is what a replica would carry if every request were the mean one, they came evenly,
// their prompts were batched in the best way, and the prefix cache lost nothing. Real traffic gets less.
type bound struct {
	rate    float64 // requests, or conversations, a second; 0 if even one alone misses the SLO
	running float64 // requests, at that rate
}

// bounds has a replica's bound in each role, and with no SLO.
type bounds struct {
	whole, decodeOnly, unlimited bound

	promptRate  map[int]float64 // by token budget: the rate whose prompts alone would fill every step
	prefillRate float64         // the highest of those

	// What it is likely to carry, if it does all the work and if it only computes prompts. These order the race, and rule nothing out.
	likelyWhole, likelyPrefill float64

	// The token budgets to start from, for a replica that does all the work and for one that only computes prompts.
	wholeBudget, prefillBudget int
}

// An estimator works out the bounds of one replica.
type estimator struct {
	load.Profile
	usualPrompt, usualOutput int // more requests are at least this long than may miss the SLO

	server  *scenario.Server
	slo     record.Objectives
	seconds func(model.Batch) float64
}

// largeStep is a number of prompt tokens that keeps any device busy.
const largeStep = 16384

func (p *planner) bounds(o *offer, server *scenario.Server) (b bounds) {
	figures := p.trialJob.Figures
	e := estimator{Profile: o.profile, server: server, seconds: func(batch model.Batch) float64 {
		estimate, err := server.Projector.Project(p.ctx, batch)
		p.check(err)
		return estimate.Seconds
	}}
	e.usualPrompt, e.usualOutput = e.Quantile(0.8 * figures.Attainment / 100)
	b.unlimited = e.serving(e.Prompt)
	e.slo = figures.Objective
	b.whole, b.decodeOnly = e.serving(e.Prompt), e.serving(0)
	b.wholeBudget, b.prefillBudget = e.wholeBudget(o.budgets, b.whole), o.budgets[0]
	promptS := e.seconds(scenario.Prefills(e.usualPrompt, e.usualPrompt, 0)) / e.stages()
	if over(promptS, e.slo.TTFT) || over(promptS, e.slo.E2EL) {
		b.whole.rate = 0
		return b
	}
	long, _ := e.Quantile(0.9)
	b.promptRate = map[int]float64{}
	for _, tokens := range o.budgets {
		stepS := e.seconds(scenario.Prefills(tokens, int(e.Prompt), int(e.Cached))) / e.stages()
		b.promptRate[tokens] = e.engines() * float64(tokens) / stepS / e.Prompt / e.Turns
		if b.promptRate[tokens] > 1.03*b.promptRate[b.prefillBudget] || tokens <= long { // a larger step must earn the wait for its end
			b.prefillBudget = tokens
		}
		b.prefillRate = max(b.prefillRate, b.promptRate[tokens])
	}
	// Engines in lockstep wait for whichever has the longest prompt, and so do all their decodes.
	doublings, queued := math.Log2(e.engines()), e.queuedRate(figures.Attainment)
	b.likelyPrefill = min(b.prefillRate, queued) / (1 + doublings*(0.03+0.15*e.WorkSpread))
	b.likelyWhole = min(b.whole.rate, queued) / (1 + 0.4*doublings*(1+e.WorkSpread)*b.whole.rate/b.prefillRate)
	return b
}

// queuedRate is the rate at which prompts that wait for each other keep the limit on TTFT, by the
// usual approximation for a queue with Poisson arrivals: the wait's tail is exponential.
func (e estimator) queuedRate(attainment float64) float64 {
	const samples, steps = 24, 100
	times := make([]float64, samples)
	var mean, square float64
	for i := range times {
		prompt, _ := e.Quantile((float64(i) + 0.5) / samples)
		times[i] = e.seconds(scenario.Prefills(max(prompt, 1), prompt, int(e.Cached))) / e.stages()
		mean, square = mean+times[i]/samples, square+times[i]*times[i]/samples
	}
	load := sort.Search(steps, func(percent int) bool {
		load, missed := float64(percent)/steps, 0.0
		for _, own := range times {
			slack := e.slo.TTFT.Seconds() - own
			if slack < 0 {
				missed++
			} else {
				missed += load * math.Exp(-2*slack*(1-load)*mean/square)
			}
		}
		return e.slo.TTFT > 0 && 100*missed/samples > 100-attainment
	})
	return float64(max(load, 2)) / steps / mean * e.engines() / e.Turns
}

// wholeBudget is the largest token budget whose full steps would about keep the limit on TPOT, so that no run of
// prompts can break it. If the prompts would then be too slow, it is the smallest that has room for them.
func (e estimator) wholeBudget(budgets []int, b bound) int {
	decodes := e.decodes(int(0.75 * b.running / e.engines() / e.stages()))
	for i, tokens := range budgets {
		stepS := e.seconds(slices.Concat(decodes, scenario.Prefills(tokens-len(decodes), int(e.Prompt), int(e.Cached))))
		room := float64(tokens-len(decodes)) * e.stages() / stepS // prompt tokens a second
		fast := room*e.engines() > 0.8*b.rate*e.Turns*e.Prompt && room > 0 && !over(2*float64(e.usualPrompt)/room, e.slo.TTFT)
		if fast && (over(1.7*stepS, e.slo.TPOT) || tokens >= largeStep/2) || i == len(budgets)-1 {
			return tokens
		}
	}
	return 0
}

func over(seconds float64, limit time.Duration) bool { return limit > 0 && seconds > limit.Seconds() }

func (e estimator) engines() float64 { return float64(cmp.Or(e.server.Spec.DP, 1)) }
func (e estimator) stages() float64  { return float64(max(e.server.Limits.Stages, 1)) }

func (e estimator) decodes(requests int) model.Batch {
	return slices.Repeat(model.Batch{{Context: int(e.Context), Tokens: 1 + e.server.Limits.Drafts, Decoding: true}}, requests)
}

// serving finds the best batch that keeps the SLO, where each request brings so many tokens to prefill.
func (e estimator) serving(prompt float64) (b bound) {
	if e.misses(0.9 * e.tpot(1, 0)) { // short contexts are a little faster than the mean
		return b
	}
	l := e.server.Limits
	room := int(float64(l.Blocks) / (max(e.Context-e.Cached, 1)/float64(l.BlockSize) + float64(l.StateBlocks)))
	most := max(1, min(l.MaxRequests, room)/int(e.stages()))
	largest := sort.Search(most, func(n int) bool { return e.misses(e.tpot(n+1, prompt)) })
	largest = min(largest+1, most) // a mean batch lies between two whole ones
	// A smaller batch may be more efficient, if its steps fit in a CUDA graph.
	for batch := largest; batch > largest/8; batch -= 1 + batch/16 {
		running := float64(batch) * e.stages() * e.engines()
		rate := running / (e.Output * e.tpot(batch, prompt)) / e.Turns
		if rate > b.rate {
			b = bound{rate, running}
		}
	}
	return b
}

func (e estimator) misses(tpot float64) bool {
	return e.usualOutput > 1 && over(tpot, e.slo.TPOT) || over(tpot*float64(e.usualOutput-1), e.slo.E2EL)
}

// tpot is that of a batch of so many decodes, with the prompts that keep it full. Those are
// spread over all the steps or gathered in a few large ones, whichever is faster.
func (e estimator) tpot(requests int, prompt float64) float64 {
	l := e.server.Limits
	gain := 1 + float64(l.Drafts)*l.Acceptance
	batch := e.decodes(requests)
	step := func(tokens int) float64 {
		batch = append(batch[:requests], scenario.Prefills(tokens, int(prompt), int(e.Cached))...)
		return e.seconds(batch)
	}
	tokens, alone := float64(requests)*gain*prompt/e.Output, step(0)
	if tokens < 1 {
		return alone / gain
	}
	gathered := alone + tokens/largeStep*(step(largeStep)-alone)
	if tokens > largeStep {
		return gathered / gain
	}
	return min(gathered, step(int(tokens))) / gain
}
