package load

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat"

	"stepcheck/model/human"
	"stepcheck/projector/serving"
)

// A Profile describes a workload's requests, whatever their rate.
type Profile struct {
	Conversations bool
	Turns         float64       // mean of a conversation; 1 without any
	Think         time.Duration // mean of a conversation's pauses together

	// Means of a request, in tokens. Cached is the part of the prompt that a prefix cache
	// which loses nothing would have, and Prompt the rest.
	Cached, Prompt, Output float64
	Context                float64 // mean of a decode
	Longest                int     // prompt and output together

	// Coefficients of variation: of the tokens that a request computes, and of a conversation's output.
	WorkSpread, OutputSpread float64

	prompts, outputs []float64 // ascending
}

// The means and the longest come from as many requests as a long run has, and the rest from the first ones.
const (
	firstRequests = 2000
	allRequests   = 50_000
)

// Describe draws a workload's requests. Without caching, no prompt is taken to be cached.
func Describe(ctx context.Context, o Options, setup Setup, caching bool) (Profile, error) {
	o.Arrival, o.Burstiness, o.Duration, o.Rate, o.Speed = burst, 0, 0, 0, 0
	if o.Trace == "" && setup.Source == nil {
		o.Requests = allRequests
	}
	w, err := New(ctx, o, setup)
	if err != nil {
		return Profile{}, err
	}
	var p Profile
	var sums profileSums
	if caching {
		sums.cache = serving.History{}
	}
	for {
		r, err := w.Next()
		if errors.Is(err, io.EOF) {
			p.finish(sums)
			return p, nil
		} else if err != nil {
			return p, err
		}
		length, output := r.PromptTokens+r.OutputTokens, r.OutputTokens
		sums.tokens += length
		for _, turn := range r.later {
			length, output = length+turn.Tokens+turn.OutputTokens, output+turn.OutputTokens
			if turn.logged != nil {
				length = turn.logged.prompt + turn.OutputTokens
			}
			p.Longest = max(p.Longest, length)
			sums.tokens += length
		}
		sums.conversations, sums.requests, sums.output = sums.conversations+1, sums.requests+1+len(r.later), sums.output+output
		p.Longest = max(p.Longest, length)
		if len(p.prompts) < firstRequests || len(sums.outputs) < firstRequests/10 {
			p.add(r, &sums)
		}
	}
}

type profileSums struct {
	conversations, requests, tokens, output int // of all that are drawn

	cache   serving.History
	outputs []float64 // of each conversation
	work    []float64 // of each request
}

// add sums a request and its later turns.
func (p *Profile) add(r Request, sums *profileSums) {
	const blockSize = 16
	before := p.Output
	for more := true; more; r, more = r.Follow(r.OutputTokens) {
		cached := 0
		if sums.cache != nil {
			cached = max(0, min(sums.cache.Add(r.Shared(), blockSize), r.PromptTokens-1))
		}
		prompt, output := float64(r.PromptTokens-cached), float64(r.OutputTokens)
		p.prompts, p.outputs, sums.work = append(p.prompts, prompt), append(p.outputs, output), append(sums.work, prompt+output)
		p.Think += r.Think
		p.Cached += float64(cached)
		p.Prompt += prompt
		p.Output += output
		p.Context += output * (float64(r.PromptTokens) + output/2)
	}
	sums.outputs = append(sums.outputs, p.Output-before)
}

func (p *Profile) finish(sums profileSums) {
	spread := func(values []float64) float64 {
		mean, deviation := stat.PopMeanStdDev(values, nil)
		return deviation / mean
	}
	requests := float64(sums.requests)
	p.Turns, p.Think = requests/float64(sums.conversations), p.Think/time.Duration(len(sums.outputs))
	p.Conversations, p.Context = p.Turns > 1, p.Context/p.Output
	prompt, cachedShare := float64(sums.tokens-sums.output)/requests, p.Cached/max(p.Cached+p.Prompt, 1)
	p.Cached, p.Prompt, p.Output = cachedShare*prompt, (1-cachedShare)*prompt, float64(sums.output)/requests
	p.WorkSpread, p.OutputSpread = spread(sums.work), spread(sums.outputs)
	slices.Sort(p.prompts)
	slices.Sort(p.outputs)
}

// Quantile returns the tokens to compute, and to generate, that a share of the requests stay within.
func (p Profile) Quantile(share float64) (prompt, output int) {
	return int(stat.Quantile(share, stat.Empirical, p.prompts, nil)), int(stat.Quantile(share, stat.Empirical, p.outputs, nil))
}

// Tokens is the mean of a request's prompt and output together.
func (p Profile) Tokens() float64 { return p.Cached + p.Prompt + p.Output }

func (p Profile) String() string {
	text := fmt.Sprintf("a mean request has %s tokens in and %s out", human.Number(p.Cached+p.Prompt), human.Number(p.Output))
	if p.Cached >= 1 {
		text += fmt.Sprintf(", and could find %s in the prefix cache", human.Number(p.Cached))
	}
	if p.Conversations {
		text += fmt.Sprintf("; a conversation has %.3g turns", p.Turns)
	}
	return text
}
