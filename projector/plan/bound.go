package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/projector/serving"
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

// A traffic describes a workload's requests, with a prefix cache that loses nothing.
type traffic struct {
	conversations bool
	turns, thinkS float64 // means of a conversation

	cached, prompt, output float64 // mean tokens; the prompt's are those to compute
	context                float64 // mean of a decode

	// More requests are at least this long than may miss the SLO.
	usualPrompt, usualOutput int
}

func (t traffic) String() string {
	text := fmt.Sprintf("a mean request has %s tokens in and %s out", human.Number(t.cached+t.prompt), human.Number(t.output))
	if t.cached >= 1 {
		text += fmt.Sprintf(", and could find %s in the prefix cache", human.Number(t.cached))
	}
	if t.conversations {
		text += fmt.Sprintf("; a conversation has %.3g turns", t.turns)
	}
	return text
}

const sampleRequests = 2000

func describeTraffic(ctx context.Context, job scenario.Job, caching bool) (traffic, error) {
	requests, err := sample(ctx, job)
	if err != nil {
		return traffic{}, err
	}
	var t traffic
	var prompts, outputs []int
	var firstTurns float64
	const blockSize = 16
	cache := serving.History{}
	for _, r := range requests {
		cached := 0
		if caching {
			cached = min(cache.Add(r.Shared(), blockSize), r.PromptTokens-1)
		}
		if r.Turn <= 1 {
			firstTurns++
		}
		prompts, outputs = append(prompts, r.PromptTokens-cached), append(outputs, r.OutputTokens)
		t.thinkS += r.Think.Seconds()
		t.cached += float64(cached)
		t.prompt += float64(r.PromptTokens - cached)
		t.output += float64(r.OutputTokens)
		t.context += float64(r.OutputTokens) * (float64(r.PromptTokens) + float64(r.OutputTokens)/2)
	}
	n := float64(len(requests))
	usual := int(n * job.Figures.Attainment / 100 * 0.8)
	slices.Sort(prompts)
	slices.Sort(outputs)
	t.usualPrompt, t.usualOutput = prompts[usual], outputs[usual]
	t.conversations, t.turns, t.thinkS = n > firstTurns, n/firstTurns, t.thinkS/firstTurns
	t.context /= t.output
	t.cached, t.prompt, t.output = t.cached/n, t.prompt/n, t.output/n
	return t, nil
}

// sample returns a workload's first requests, each followed by its later turns.
func sample(ctx context.Context, job scenario.Job) (requests []load.Request, _ error) {
	o := job.Workload
	o.Arrival, o.Burstiness, o.Duration, o.Requests = "burst", 0, 0, min(cmp.Or(o.Requests, sampleRequests), sampleRequests)
	w, err := load.New(ctx, o, job.Setup)
	if err != nil {
		return nil, err
	}
	for {
		r, err := w.Next()
		if errors.Is(err, io.EOF) {
			return requests, nil
		} else if err != nil {
			return nil, err
		}
		for more := true; more; r, more = r.Follow(r.OutputTokens) {
			requests = append(requests, r)
		}
	}
}
