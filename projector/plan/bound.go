package plan

import (
	"cmp"
	"context"
	"slices"
	"sort"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
)

// A bound is what a replica would carry if every request were the mean one, they came evenly,
// and their prompts were batched in the best way. Real traffic gets less.
type bound struct {
	rate     float64 // requests, or conversations, a second; 0 if even one alone misses the SLO
	inFlight float64 // at that rate, with the conversations that are between turns
	tight    bool    // it is short of KV cache
}

// bounds has a replica's bound in each role, and with no SLO.
type bounds struct {
	whole, prefillOnly, decodeOnly, unlimited bound

	promptRate map[int]float64 // by token budget: the rate whose prompts alone would fill every step
}

// An estimator works out the bounds of one replica.
type estimator struct {
	traffic
	server  scenario.Server
	slo     record.Objectives
	seconds func(model.Batch) float64
}

// largeStep is a number of prompt tokens that keeps any device busy.
const largeStep = 16384

func (t traffic) bounds(ctx context.Context, server scenario.Server, slo record.Objectives, budgets []int) (b bounds, err error) {
	e := estimator{t, server, slo, func(batch model.Batch) float64 {
		estimate, failed := server.Projector.Project(ctx, batch)
		err = cmp.Or(err, failed)
		return estimate.Seconds
	}}
	b.whole, b.decodeOnly = e.serving(t.prompt), e.serving(0)
	b.unlimited = estimator{traffic: t, server: server, seconds: e.seconds}.serving(t.prompt)
	stages := float64(max(server.Limits.Stages, 1))
	promptS := e.seconds(prefills(t.usualPrompt, t.usualPrompt, 0)) / stages
	if over(promptS, slo.TTFT) || over(promptS, slo.E2EL) {
		b.whole.rate = 0
		return b, err
	}
	b.promptRate = map[int]float64{}
	for _, tokens := range budgets {
		stepS := e.seconds(prefills(tokens, int(t.prompt), int(t.cached))) / stages
		b.promptRate[tokens] = e.engines() * float64(tokens) / stepS / t.prompt / t.turns
	}
	b.prefillOnly.rate = lo.Max(lo.Values(b.promptRate))
	return b, err
}

func over(seconds float64, limit time.Duration) bool { return limit > 0 && seconds > limit.Seconds() }

func (e estimator) engines() float64 { return float64(cmp.Or(e.server.Spec.DP, 1)) }

// prefills returns so many tokens of prompts of one length, or of the middle of a longer one.
func prefills(tokens, prompt, cached int) (batch model.Batch) {
	prompt = max(prompt, 1)
	for ; tokens > 0; tokens -= prompt {
		part := min(tokens, prompt)
		batch = append(batch, model.Request{Context: cached + (prompt-part)/2, Tokens: part})
	}
	return batch
}

// serving finds the best batch that keeps the SLO, where each request brings so many tokens to prefill.
func (e estimator) serving(prompt float64) bound {
	if e.misses(0.9 * e.tpot(1, 0)) { // short contexts are a little faster than the mean
		return bound{}
	}
	l := e.server.Limits
	stages := max(l.Stages, 1)
	room := int(float64(l.Blocks) / (max(e.context-e.cached, 1)/float64(l.BlockSize) + float64(l.StateBlocks)))
	most := max(1, min(l.MaxRequests, room)/stages)
	largest := sort.Search(most, func(n int) bool { return e.misses(e.tpot(n+1, prompt)) })
	largest = min(largest+1, most) // a mean batch lies between two whole ones
	b := bound{tight: 2*largest*stages > room}
	// A smaller batch may be more efficient, if its steps fit in a CUDA graph.
	for batch := largest; batch > largest/8; batch -= 1 + batch/16 {
		running := float64(batch*stages) * e.engines()
		rate := running / (e.output * e.tpot(batch, prompt)) / e.turns
		if rate > b.rate {
			b.rate, b.inFlight = rate, running+rate*e.thinkS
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
	decodes := slices.Repeat(model.Batch{{Context: int(e.context), Tokens: 1 + l.Drafts, Decoding: true}}, requests)
	step := func(tokens int) float64 {
		return e.seconds(slices.Concat(decodes, prefills(tokens, int(prompt), int(e.cached))))
	}
	tokens, alone := float64(requests)*gain*prompt/e.output, step(0)
	if tokens < 1 {
		return alone / gain
	}
	gathered := alone + tokens/largeStep*(step(largeStep)-alone)
	if tokens > largeStep {
		return gathered / gain
	}
	return min(gathered, step(int(tokens))) / gain
}
