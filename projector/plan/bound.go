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
	doublings, prompts := math.Log2(e.engines()), e.promptTimes()
	b.likelyPrefill = min(b.prefillRate, e.queuedRate(prompts, figures.Attainment, e.engines())) / (1 + doublings*(0.03+0.15*e.WorkSpread))
	b.likelyWhole = min(b.whole.rate, e.queuedRate(prompts, figures.Attainment, 1)) / (1 + 0.4*doublings*(1+e.WorkSpread)*b.whole.rate/b.prefillRate)
	return b
}

// promptTimes returns the seconds that prompts take alone, at evenly spaced quantiles of their length.
func (e estimator) promptTimes() []float64 {
	const samples = 24
	return lo.Times(samples, func(i int) float64 {
		prompt, _ := e.Quantile((float64(i) + 0.5) / samples)
		return e.seconds(scenario.Prefills(max(prompt, 1), prompt, int(e.Cached))) / e.stages()
	})
}

// queuedRate is the rate at which prompts that wait for each other keep the limit on TTFT, by the
// usual approximations for Poisson arrivals at a pool of engines: Sakasegawa's chance of a wait, whose tail is exponential.
func (e estimator) queuedRate(times []float64, attainment, pool float64) float64 {
	const steps = 100
	samples := float64(len(times))
	var mean, square float64
	for _, own := range times {
		mean, square = mean+own/samples, square+own*own/samples
	}
	load := sort.Search(steps, func(percent int) bool {
		load, missed := float64(percent)/steps, 0.0
		for _, own := range times {
			slack := e.slo.TTFT.Seconds() - own
			if slack < 0 {
				missed++
			} else {
				missed += math.Pow(load, math.Sqrt(2*pool+2)-1) * math.Exp(-2*slack*pool*(1-load)*mean/square)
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
// spread over all the steps or gathered in fewer, whichever is faster.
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
	gathered := func(size int) float64 { return alone + tokens/float64(size)*(step(size)-alone) }
	if tokens > largeStep {
		return gathered(largeStep) / gain
	}
	filling := 1<<bits.Len(uint(requests+int(tokens))) - requests // what fills the kernels' tiles
	return min(gathered(largeStep), gathered(filling), step(int(tokens))) / gain
}
