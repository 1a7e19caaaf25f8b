package parse

import (
	"cmp"
	"math"
	"slices"

	"stepcheck/model"
)

const impossibleWindow = "impossible window"

// A windowState is what the log's earlier windows tell of the next.
type windowState struct {
	running                  [maxEngines]float64 // at the end of each engine's last window
	prompt, output, requests float64             // sums that fade, for the lengths of late
}

// emitWindow is emit for a step that has a Window and no batch. It adds what a reader estimates.
func (l *log) emitWindow(step *queued) {
	w, line, s := step.Window, step.Source.Line, &l.windows
	switch {
	case !l.within(line, step.Engine, maxEngines-1, "as an engine's number"):
		return
	case !(step.Seconds > 0 && step.Seconds <= maxSeconds):
		l.skip(line, impossibleWindow, "it lasts %g ms; a window lasts more than 0 and at most a day", step.Seconds*1e3)
		return
	case !plausibleWindow(w):
		l.skip(line, impossibleWindow, "its counts are negative or far too large")
		return
	}
	before := s.running[step.Engine]
	s.running[step.Engine] = w.Running
	if w.PromptTokens+w.OutputTokens == 0 && step.Queue.Value == 0 {
		l.run.Idle++
		return
	}
	if w.Requests.Known {
		const fade = 0.98
		s.prompt = fade*s.prompt + w.PromptTokens + w.CachedTokens.Value
		s.output = fade*s.output + w.OutputTokens
		s.requests = fade*s.requests + w.Requests.Value
	}
	size := occupy(w, before, step.Seconds)
	if w.Context == 0 && w.Running > 0 && step.KVUsage.Value > 0 {
		w.Context = math.Round(min(l.contextAt(step.KVUsage.Value, w.Running), maxTokens))
	}
	l.mix(step, size)
	l.emit(step)
}

func histogramsOf(w *model.Window) [7]*model.Histogram {
	return [...]*model.Histogram{&w.ITL, &w.TTFT, &w.TPOT, &w.E2EL, &w.Queueing, &w.Prompts, &w.Outputs}
}

// eachCount visits the counts of a window that add up over engines, but for its buckets.
func eachCount(w *model.Window, visit func(*float64)) {
	for _, count := range [...]*float64{
		&w.Running, &w.PromptTokens, &w.OutputTokens, &w.CachedTokens.Value, &w.Requests.Value, &w.Steps.Value, &w.Preemptions, &w.Drafts, &w.DraftTokens, &w.AcceptedTokens,
	} {
		visit(count)
	}
	for _, h := range histogramsOf(w) {
		visit(&h.Count)
		visit(&h.Sum)
	}
}

func plausibleWindow(w *model.Window) bool {
	plausible := w.Running <= maxRequests && w.Context >= 0 && w.Context <= maxTokens
	eachCount(w, func(count *float64) { plausible = plausible && *count >= 0 && *count < 1e15 })
	return plausible
}

// oneOf returns one engine's part of a window that is of so many together.
func oneOf(step model.Step, engines int) model.Step {
	step.Window, step.Queue.Value = new(*step.Window), step.Queue.Value/engines
	eachCount(step.Window, func(count *float64) { *count /= float64(engines) })
	for _, h := range histogramsOf(step.Window) {
		h.Buckets = slices.Clone(h.Buckets)
		for i := range h.Buckets {
			h.Buckets[i].Count /= float64(engines)
		}
	}
	return step
}

// occupy sets the time that requests and the engine spent, from the requests that ran at the window's
// two ends, or from its histogram. It returns the size of the batch that a token came from.
func occupy(w *model.Window, before, seconds float64) int {
	size := (before*before + w.Running*w.Running) / max(before+w.Running, 1) // a larger batch gives more of the tokens
	w.Busy = seconds * (min(before, 1) + min(w.Running, 1)) / 2
	switch {
	case w.ITL.Count > 0 && w.Steps.Value > 0:
		w.Decoding, size = w.ITL.Sum, w.ITL.Count/w.Steps.Value
		w.Busy = min(w.Steps.Value*w.ITL.Mean(), seconds)
	case w.ITL.Count > 0:
		w.Decoding, size = w.ITL.Sum, max(size, w.ITL.Sum/seconds)
		w.Busy = min(w.Decoding/max(size, 1), seconds)
	case w.OutputTokens > 0: // else those that run are still in their prompts
		w.Decoding = w.Running * seconds
	}
	return int(min(max(math.Round(size), 1), maxRequests/2))
}

// contextAt returns the tokens that each of so many requests holds at a usage of the KV cache, or 0.
func (l *log) contextAt(usage, requests float64) float64 {
	p := l.pool
	if p.tokens == 0 && p.blocks == 0 && l.run.Spec.NumGPUBlocks > 0 && l.deployment.TP > 0 {
		p = pool{KVCache: l.deployment.KVCache(l.run.Spec.BlockSize), blocks: float64(l.run.Spec.NumGPUBlocks)}
	}
	n := int(math.Ceil(requests))
	return max(p.least(usage+usageResolution, n, 0)/float64(n), 0)
}

// mix gives a window its batch, and the steps that would do its work: some decode only, and the
// others also take a prompt, or a chunk of one.
func (l *log) mix(step *queued, size int) {
	w := step.Window
	prompt, output := l.lengths(step)
	context := prompt + output/2
	if w.Context > 0 && (w.CachedTokens.Value == 0 || w.Context > context) { // else a shared prefix is held once, and read by each
		context = w.Context
	}
	computed := prompt * w.PromptTokens / max(w.PromptTokens+w.CachedTokens.Value, 1)
	budget := max(cmp.Or(l.deployment.TokenBudget, l.run.Spec.TokenBudget, 2048)-size*(1+l.drafts), 1)
	chunks := max(math.Ceil(computed/float64(budget)), 1)
	chunk := max(computed/chunks, 1)

	batch := slices.Repeat(model.Batch{{Context: int(min(context, maxTokens)), Tokens: 1 + l.drafts, Decoding: true}}, size+1)
	batch[size] = model.Request{Context: int(min(max(prompt-(computed+chunk)/2, 0), maxTokens)), Tokens: int(chunk)}
	step.Batch = append(step.Batch[:0], batch[:size]...)
	if w.ITL.Count == 0 {
		l.takeOutPrompts(w, float64(size), chunks, output)
	}
	mixed := w.PromptTokens / float64(int(chunk)) * (1 - 1/float64(size)) // a request's own prompt is no part of its ITLs
	plain := max(w.Decodes()/float64(size)-mixed, leastSteps)
	w.Mix = []model.Repeat{{Batch: batch[:size], Steps: plain}, {Batch: batch, Steps: mixed}}
	if mixed == 0 {
		w.Mix = w.Mix[:1]
	}
}

// takeOutPrompts corrects for the running request that is still in its prompt, which matters where prompts are
// long and requests few. The share of the time that goes to prompts follows from the tokens, near enough: on any
// GPU, a few hundred tokens of a prompt take as long as a decode step.
func (l *log) takeOutPrompts(w *model.Window, size, chunks, output float64) {
	const tokensPerStep, most = 256, 0.6
	prefill, steps := w.PromptTokens/tokensPerStep, w.Decodes()/size
	unseen := 1 / size // chunks: vLLM reports after a step, and has by then scheduled the next, unless it was idle
	if cmp.Or(l.deployment.Scheduling, l.run.Spec.Scheduling) == "sync" {
		unseen = 1
	}
	w.Decoding *= 1 - min(prefill/max(prefill+steps, 1)*(1-unseen/chunks)/size, most)
	if output >= 2 && l.windows.requests >= 1 {
		w.FirstTokens = min(w.OutputTokens/output, w.Decodes()/2)
	}
}

// leastSteps keeps a window's projection positive.
const leastSteps = 1e-6

// lengths returns those of a prompt, with its cached tokens, and of an output.
func (l *log) lengths(step *queued) (prompt, output float64) {
	const usualPrompt, usualOutput = 1024, 256
	w, s := step.Window, &l.windows
	switch {
	case w.Prompts.Count > 0 && w.Outputs.Count > 0:
		return w.Prompts.Mean(), w.Outputs.Mean()
	case s.requests >= 1:
		return s.prompt / s.requests, s.output / s.requests
	case w.Context > 0 && w.PromptTokens > 0:
		output = w.Context / (w.PromptTokens/max(w.OutputTokens, 1) + 0.5)
		return (w.Context - output/2) * (1 + w.CachedTokens.Value/w.PromptTokens), output
	case w.Context > 0:
		return w.Context, 0
	}
	return usualPrompt, usualOutput
}
