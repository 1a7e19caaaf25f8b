// Package serving turns requests into steps, as inference servers do. Its scheduler follows
// vLLM's, and each step takes the time that a projector gives it. No model is loaded.
//
// A [Cluster] runs any number of engines in virtual time. An [Engine] is one that has no
// clock, for a caller that runs it in real time.
package serving

import (
	"context"
	"time"

	"stepcheck/model"
	"stepcheck/projector"
)

// A Step is what an engine is working on. It is valid until the next call of Begin.
type Step struct {
	Batch    model.Batch
	Requests []*Request // one for each entry of Batch

	// Duration is the time until the step ends. In a pipeline, which has been at work on it
	// beside the step before, that is less than its projected time.
	Duration time.Duration

	queue     int           // requests left waiting
	sampled   []*Request    // those that get a token from this step
	repeats   int           // how many of the next steps may be this one again, further on in each request
	follows   bool          // nobody was admitted or preempted
	awaits    bool          // in a pipeline, it needs the tokens of a step that was in flight when it was scheduled
	scheduled time.Duration // on the timer's clock
	projected time.Duration
	facts     stepFacts

	members, tallied int // of the cohort, which get a token too
	tick             int // the cohort's, after this step
}

// Counts sums what an engine has done.
type Counts struct {
	Steps          int
	Extrapolated   int // steps outside what the projector was fitted on
	Preemptions    int
	PromptTokens   int     // of the requests admitted
	CachedTokens   int     // the part of PromptTokens found in the prefix cache
	DraftTokens    int     // speculative tokens that were verified
	AcceptedTokens int     // the part of DraftTokens that was accepted
	PeakKVUsage    float64 // from 0 to 1
}

// An Engine turns requests into timed steps. It is not safe for concurrent use.
type Engine struct {
	scheduler *scheduler
	timer     timer
}

// NewEngine returns an idle engine.
func NewEngine(limits Limits, p projector.Projector) (*Engine, error) {
	err := limits.validate()
	if err != nil {
		return nil, err
	}
	s := newScheduler(limits, 0, nil)
	return &Engine{s, newTimer([]*scheduler{s}, p, false)}, nil
}

// Limits returns the engine's settings.
func (e *Engine) Limits() Limits { return e.scheduler.limits }

// Counts returns the sums so far.
func (e *Engine) Counts() Counts { return e.scheduler.sums() }

// Load returns the number of requests that are running, and waiting.
func (e *Engine) Load() (running, waiting int) {
	return len(e.scheduler.running), e.scheduler.waiting.Len()
}

// KVUsage returns the share of the KV cache that requests hold.
func (e *Engine) KVUsage() float64 { return e.scheduler.cache.usage() }

// Add queues a request, or refuses one that could never be served.
func (e *Engine) Add(r *Request) error {
	err := e.scheduler.check(r)
	if err != nil {
		return err
	}
	e.scheduler.add(r)
	return nil
}

// Abort drops a request. A step that already holds it is not shortened.
func (e *Engine) Abort(r *Request) { e.scheduler.abort(r) }

// Begin starts a step and projects it, or returns nil if there is nothing to do.
// Call End when its time has passed.
func (e *Engine) Begin(ctx context.Context) (*Step, error) {
	busy, err := e.timer.begin(ctx)
	if !busy {
		return nil, err
	}
	return e.scheduler.current(), nil
}

// End completes the step, and returns the requests that got tokens from it.
// The slice is valid until the next call of Begin.
func (e *Engine) End() []*Request { return e.scheduler.complete() }
