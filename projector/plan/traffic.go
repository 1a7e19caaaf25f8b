package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/scenario"
	"stepcheck/projector/serving"
)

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
