package load

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"gonum.org/v1/gonum/floats"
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
func Describe(ctx context.Context, o Options, setup Setup, caching bool) (p Profile, _ error) {
	o.Arrival, o.Burstiness, o.Duration, o.Rate, o.Speed = burst, 0, 0, 0, 0
	if o.Trace == "" && setup.Source == nil {
		o.Requests = allRequests
	}
	w, err := New(ctx, o, setup)
	if err != nil {
		return p, err
	}
	var conversations, requests, prompts, outputs float64 // of all
	var work, replies []float64                           // of each of the first requests, and conversations
	cache := serving.Prompts{BlockSize: 16}
	r, err := w.Next()
	for ; err == nil; r, err = w.Next() {
		first := len(work) < firstRequests || len(replies) < firstRequests/10
		if first {
			replies = append(replies, 0)
		}
		conversations++
		for more := true; more; r, more = r.Follow(r.OutputTokens) {
			prompt, output, cached := float64(r.PromptTokens), float64(r.OutputTokens), 0.0
			requests, prompts, outputs, p.Longest = requests+1, prompts+prompt, outputs+output, max(p.Longest, r.PromptTokens+r.OutputTokens)
			if !first {
				continue
			} else if caching {
				cached = max(0, min(float64(cache.Add(&serving.Request{Prompt: r.PromptTokens, Shared: r.Shared()}).Tokens), prompt-1))
			}
			p.prompts, p.outputs, work = append(p.prompts, prompt-cached), append(p.outputs, output), append(work, prompt-cached+output)
			p.Think, p.Cached, p.Context = p.Think+r.Think, p.Cached+cached, p.Context+output*(prompt+output/2)
			replies[len(replies)-1] += output
		}
	}
	if !errors.Is(err, io.EOF) {
		return p, err
	}
	prompt, cachedShare := prompts/requests, p.Cached/max(p.Cached+floats.Sum(p.prompts), 1)
	p.Turns, p.Think, p.Context = requests/conversations, p.Think/time.Duration(len(replies)), p.Context/floats.Sum(p.outputs)
	p.Cached, p.Prompt, p.Output = cachedShare*prompt, (1-cachedShare)*prompt, outputs/requests
	p.Conversations, p.WorkSpread, p.OutputSpread = p.Turns > 1, variation(work), variation(replies)
	slices.Sort(p.prompts)
	slices.Sort(p.outputs)
	return p, nil
}

func variation(values []float64) float64 {
	mean, deviation := stat.PopMeanStdDev(values, nil)
	return deviation / mean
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
