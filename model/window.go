package model

import (
	"cmp"
	"math"
	"slices"
)

// A Window is what a server reports about a stretch of time, in place of its steps. Its [Step] has
// the stretch's length, start and engine, and the queue and the KV usage at its end.
//
// A reader makes a new one for each window, so it may be kept.
type Window struct {
	Running float64 `json:"running"` // requests, at its end

	// The rest are what happened within it.
	PromptTokens   float64           `json:"prompt_tokens"` // computed, and so without the cached ones
	OutputTokens   float64           `json:"output_tokens"`
	CachedTokens   Optional[float64] `json:"cached_tokens,omitzero"` // that the prefix cache gave
	Requests       Optional[float64] `json:"requests,omitzero"`
	Steps          Optional[float64] `json:"steps,omitzero"`
	Preemptions    float64           `json:"preemptions,omitempty"`
	Drafts         float64           `json:"drafts,omitempty"`
	DraftTokens    float64           `json:"draft_tokens,omitempty"`
	AcceptedTokens float64           `json:"accepted_tokens,omitempty"`

	ITL      Histogram `json:"itl_s,omitzero"`
	TTFT     Histogram `json:"ttft_s,omitzero"`
	TPOT     Histogram `json:"tpot_s,omitzero"`
	E2EL     Histogram `json:"e2el_s,omitzero"`
	Queueing Histogram `json:"queueing_s,omitzero"`
	Prompts  Histogram `json:"prompt_lengths,omitzero"` // with the cached tokens
	Outputs  Histogram `json:"output_lengths,omitzero"`

	// A reader estimates these, and the step's Batch: the requests that a token shared its step with.
	Context     float64  `json:"context,omitempty"` // tokens that a running request has cached; 0 if nothing shows it
	Decoding    float64  `json:"-"`                 // seconds that requests waited for tokens after their first, summed
	FirstTokens float64  `json:"-"`                 // of OutputTokens, which end no ITL
	Busy        float64  `json:"-"`                 // seconds in which the engine had work
	Mix         []Repeat `json:"-"`                 // steps that would do the window's work
}

// A Repeat is so many steps of one batch.
type Repeat struct {
	Batch Batch
	Steps float64
}

// Decodes returns how often a request came out of a step with tokens, which is the number of ITLs.
func (w *Window) Decodes() float64 {
	return cmp.Or(w.ITL.Count, max(w.OutputTokens-w.AcceptedTokens-w.FirstTokens, 0))
}

// A Histogram counts values. Those that no bucket holds are above all of them.
type Histogram struct {
	Count   float64  `json:"count"`
	Sum     float64  `json:"sum"`
	Buckets []Bucket `json:"buckets,omitempty"` // ascending
}

// A Bucket counts the values up to a bound, and above From and the bound of the bucket before it.
type Bucket struct {
	From  float64 `json:"from,omitempty"`
	UpTo  float64 `json:"le"`
	Count float64 `json:"count"`
}

// Mean returns NaN if there is no value.
func (h *Histogram) Mean() float64 { return h.Sum / h.Count }

// Quantile returns the bounds between which it lies. The upper one may be infinite.
func (h *Histogram) Quantile(q float64) (low, high float64) {
	seen := 0.0
	for _, b := range h.Buckets {
		seen += b.Count
		if seen >= q*h.Count && b.Count > 0 {
			return max(low, b.From), b.UpTo
		}
		low = b.UpTo
	}
	return low, math.Inf(1)
}

// mostBuckets bounds a sum of histograms whose bounds keep changing.
const mostBuckets = 1024

func (h *Histogram) add(other *Histogram) {
	h.Count += other.Count
	h.Sum += other.Sum
	for _, b := range other.Buckets {
		i, found := slices.BinarySearchFunc(h.Buckets, b.UpTo, func(old Bucket, bound float64) int { return cmp.Compare(old.UpTo, bound) })
		switch {
		case !found && len(h.Buckets) < mostBuckets:
			h.Buckets = slices.Insert(h.Buckets, i, b)
		case i < len(h.Buckets):
			h.Buckets[i].Count += b.Count
			h.Buckets[i].From = min(h.Buckets[i].From, b.From)
		}
	}
}

// Traffic sums windows, of one engine or of several. Its figures are NaN where they do not show them.
type Traffic struct {
	Window  // the sums; Running, Context and Mix are not among them
	Windows int
	Seconds float64 // of all engines

	covered, end    float64 // the time in which some engine had a window or paused, and the end of the latest
	drained         bool    // that one left no request running
	byEngine        []engineTraffic
	wobble          float64 // the squares of the changes in Decoding from window to window
	queueWobble     float64 // and in queued
	running, queued float64 // requests times seconds
	context         ratio   // weighted by the running requests
	prompt          ratio   // tokens for each request, in the windows that count requests
	output          ratio
	hits            ratio
}

type engineTraffic struct {
	seconds          float64 // in all
	decoding, queued float64 // in its latest window
	firstQueue       int
	queue, open      int     // at the end of that window: requests that waited, and those with the running ones
	draining         float64 // the seconds for which a queue, and then its requests, have only fallen
	drainedFrom      int     // the open ones before that
}

type ratio struct{ above, below float64 }

func (r *ratio) add(above, below float64) { r.above, r.below = r.above+above, r.below+below }

func (r ratio) value() float64 {
	if r.below == 0 {
		return math.NaN()
	}
	return r.above / r.below
}

// Add adds a step that is a window.
func (t *Traffic) Add(step *Step) {
	w := step.Window
	t.addTime(step)
	t.running += w.Running * step.Seconds
	t.PromptTokens += w.PromptTokens
	t.OutputTokens += w.OutputTokens
	t.Preemptions += w.Preemptions
	t.Drafts += w.Drafts
	t.DraftTokens += w.DraftTokens
	t.AcceptedTokens += w.AcceptedTokens
	t.Decoding += w.Decoding
	t.FirstTokens += w.FirstTokens
	t.Busy += w.Busy
	addKnown(&t.CachedTokens, w.CachedTokens)
	addKnown(&t.Requests, w.Requests)
	addKnown(&t.Steps, w.Steps)
	t.ITL.add(&w.ITL)
	t.TTFT.add(&w.TTFT)
	t.TPOT.add(&w.TPOT)
	t.E2EL.add(&w.E2EL)
	t.Queueing.add(&w.Queueing)
	t.Prompts.add(&w.Prompts)
	t.Outputs.add(&w.Outputs)
	prompt := w.PromptTokens + w.CachedTokens.Value
	if w.Requests.Known {
		t.prompt.add(prompt, w.Requests.Value)
		t.output.add(w.OutputTokens, w.Requests.Value)
	}
	if w.CachedTokens.Known {
		t.hits.add(w.CachedTokens.Value, prompt)
	}
	if w.Context > 0 {
		t.context.add(w.Context*w.Decoding, w.Decoding)
	}
}

func addKnown(sum *Optional[float64], v Optional[float64]) {
	sum.Value, sum.Known = sum.Value+v.Value, sum.Known || v.Known
}

func (t *Traffic) addTime(step *Step) {
	for len(t.byEngine) <= step.Engine {
		t.byEngine = append(t.byEngine, engineTraffic{})
	}
	e := &t.byEngine[step.Engine]
	next := engineTraffic{
		seconds: e.seconds + step.Seconds, decoding: step.Window.Decoding, queued: float64(step.Queue.Value) * step.Seconds,
		firstQueue: e.firstQueue, queue: step.Queue.Value, open: step.Queue.Value + int(step.Window.Running),
	}
	if e.seconds == 0 {
		next.firstQueue = next.queue
	} else if next.open < e.open && (e.queue > 0 || e.draining > 0) {
		next.draining, next.drainedFrom = e.draining+step.Seconds, max(e.drainedFrom, e.open)
	}
	t.wobble += (next.decoding - e.decoding) * (next.decoding - e.decoding)
	t.queueWobble += (next.queued - e.queued) * (next.queued - e.queued)
	t.queued += next.queued
	*e = next
	t.Windows++
	t.Seconds += step.Seconds
	end := step.Start.Value + step.Seconds
	if step.Start.Known && end > t.end {
		if t.drained && step.Start.Value-t.end <= LongestPause {
			t.covered += max(step.Start.Value-t.end, 0)
		}
		t.covered, t.end, t.drained = t.covered+min(step.Seconds, end-t.end), end, step.Window.Running == 0
	}
}

// LongestPause is the most seconds between two windows that count as a wait for the next request.
const LongestPause = 600

// Duration returns the seconds in which some engine had a window, and the pauses, in which a server reports none.
func (t *Traffic) Duration() float64 {
	longest := t.covered
	for _, e := range t.byEngine {
		longest = max(longest, e.seconds)
	}
	return longest
}

// MeanITL returns seconds. Without a histogram it is the decoding requests over their tokens a second, by Little's law.
func (t *Traffic) MeanITL() float64 {
	if t.ITL.Count > 0 {
		return t.ITL.Mean()
	}
	if t.Decoding == 0 { // no report caught a request running
		return math.NaN()
	}
	return ratio{t.Decoding, t.Decodes()}.value()
}

// ITLNoise returns the standard error of MeanITL, as a share of it. A report tells the running requests at one
// moment, and how much they differ from one report to the next shows how much that misses.
func (t *Traffic) ITLNoise() float64 {
	if t.ITL.Count > 0 {
		return 0
	}
	const ofMethod = 0.015 // such as the time in prompts, which is estimated
	return math.Hypot(math.Sqrt(t.wobble/2)/t.Decoding, ofMethod)
}

// MeanRunning returns the requests that one engine runs.
func (t *Traffic) MeanRunning() float64 { return cmp.Or(t.ITL.Sum, t.running) / t.Seconds }

// MeanQueue returns the requests that wait at one engine, and the standard error, as for [Traffic.ITLNoise].
func (t *Traffic) MeanQueue() (mean, noise float64) {
	return t.queued / t.Seconds, math.Sqrt(t.queueWobble/2) / t.Seconds
}

// Stay returns the seconds that a request spends where an engine has so many on average, by Little's law.
func (t *Traffic) Stay(requests float64) float64 {
	return requests * t.Seconds * t.OutputLength() / t.OutputTokens
}

// MeanE2EL returns seconds, from the histogram or else from the requests that run and wait.
func (t *Traffic) MeanE2EL() float64 {
	if t.E2EL.Count > 0 {
		return t.E2EL.Mean()
	}
	return t.Stay(t.MeanRunning() + t.queued/t.Seconds)
}

// HitRate returns the share of the prompts' tokens that the prefix cache gave.
func (t *Traffic) HitRate() float64 { return t.hits.value() }

// Rate returns the requests that arrive in a second, at all engines together. Behind a queue that is not the rate of
// serving them: those that still wait count, and the time in which a last queue ran empty does not.
func (t *Traffic) Rate() float64 {
	arrived, draining := t.OutputTokens/t.OutputLength(), math.Inf(1)
	for _, e := range t.byEngine {
		if t.output.below == 0 || t.Outputs.Count > 0 { // else access lines count them as they come
			arrived += float64(e.queue - e.firstQueue)
		}
		if 10*e.open > e.drainedFrom {
			draining = 0
		} else if e.seconds > 0 {
			draining = min(draining, e.draining)
		}
	}
	return arrived / (t.Duration() - draining)
}

// PromptLength returns the mean, with the cached tokens.
func (t *Traffic) PromptLength() float64 {
	if t.Prompts.Count > 0 {
		return t.Prompts.Mean()
	}
	if t.prompt.below > 0 {
		return t.prompt.value()
	}
	return t.OutputLength() * (t.PromptTokens + t.CachedTokens.Value) / t.OutputTokens
}

// OutputLength returns the mean. Where nothing counts the requests, it follows from their contexts:
// a running request has its prompt and half of its output cached, and what it shares is held only once.
func (t *Traffic) OutputLength() float64 {
	if t.Outputs.Count > 0 {
		return t.Outputs.Mean()
	}
	if t.output.below > 0 {
		return t.output.value()
	}
	return t.context.value() / (t.PromptTokens/t.OutputTokens + 0.5)
}

// CountsRequests reports whether the rate and the lengths are counted, and not estimated from the KV usage.
func (t *Traffic) CountsRequests() bool { return t.Outputs.Count > 0 || t.output.below > 0 }
