// Package serving turns requests into steps, as inference servers do. Its scheduler follows
// vLLM's, and each step takes the time that a projector gives it. No model is loaded.
//
// A [Cluster] runs any number of engines in virtual time. An [Engine] is one that has no
// clock, for a caller that runs it in real time.
package serving

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sort"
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

	admitted, preempted []*Request // the first for the first time
	kvUsage             float64

	members, tallied int // of the cohort, which get a token too
	tick             int // the cohort's, after this step
}

// Fill makes s the step as a log has it, reusing its slices. Its batch is the step's own.
func (step *Step) Fill(s *model.Step, start time.Time, prompts *Prompts) {
	start = start.Add(step.Duration - step.projected)
	s.Batch, s.Seconds, s.IDs = step.Batch, step.projected.Seconds(), appendIDs(s.IDs[:0], step.Requests)
	s.KVUsage, s.Preempted = model.Some(step.kvUsage), appendIDs(s.Preempted[:0], step.preempted)
	s.Queue, s.Start = model.Some(step.queue), model.Some(float64(start.UnixMicro())/1e6)
	s.Prefixes = s.Prefixes[:0]
	for _, r := range step.admitted {
		s.Prefixes = append(s.Prefixes, prompts.Add(r))
	}
}

func appendIDs(ids []string, requests []*Request) []string {
	for _, r := range requests {
		ids = append(ids, r.ID)
	}
	return ids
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
	*scheduler
	timer timer
}

// NewEngine returns an idle engine.
func NewEngine(limits Limits, p projector.Projector) (*Engine, error) {
	err := limits.validate()
	if err != nil {
		return nil, err
	}
	s := newScheduler(limits, 0, new(Counts))
	return &Engine{s, newTimer([]*scheduler{s}, p, false)}, nil
}

// Limits returns the engine's settings.
func (e *Engine) Limits() Limits { return e.limits }

// Counts returns the sums so far.
func (e *Engine) Counts() Counts { return *e.counts }

// Load returns the number of requests that are running, and waiting.
func (e *Engine) Load() (running, waiting int) { return len(e.running), e.waiting.Len() }

// KVUsage returns the share of the KV cache that requests hold.
func (e *Engine) KVUsage() float64 { return e.cache.usage() }

// Add queues a request, or refuses one that could never be served.
func (e *Engine) Add(r *Request) error {
	err := e.limits.check(r)
	if err == nil {
		e.add(r)
	}
	return err
}

// Abort drops a request. A step that already holds it is not shortened.
func (e *Engine) Abort(r *Request) {
	e.retire(r)
	i := e.waiting.Index(func(other *Request) bool { return other == r })
	if i >= 0 {
		e.waiting.Remove(i)
	}
}

// Begin starts a step and projects it, or returns nil if there is nothing to do.
// Call End when its time has passed.
func (e *Engine) Begin(ctx context.Context) (*Step, error) {
	busy, err := e.timer.begin(ctx)
	if !busy {
		return nil, err
	}
	return e.current(), nil
}

// End completes the step, and returns the requests that got tokens from it.
// The slice is valid until the next call of Begin.
func (e *Engine) End() []*Request { return e.complete() }

// A Request is a prompt to continue. Set its first fields before it is added, and leave all alone afterwards.
type Request struct {
	ID     string
	Prompt int // tokens
	Output int // tokens to generate

	// Shared is the leading tokens of the prompt and the output, as far as another prompt may have them too.
	Shared []Part

	Session   int  // what the route Sticky keeps on one replica; 0 for none
	Untallied bool // Layout.Tally leaves out its tokens
	Owner     any  // the caller's, to find its own state again

	// What has become of it.
	Generated int           // output tokens that the completed steps gave
	Outputs   int           // completed steps that gave any; the first gave one
	First     time.Duration // when a cluster ended that step
	Cached    int           // prompt tokens that were found in the prefix cache
	Replica   int           // of a cluster's Pool, from 0

	computed  int   // tokens whose KV is stored, or will be by a step already scheduled
	planned   int   // output tokens that the scheduled steps give
	gains     []int // under speculation, the tokens that each scheduled step gives
	decoding  bool  // in its latest step
	admitted  bool  // at least once
	prefilled bool  // by another replica
	gone      bool  // finished or aborted
	kv        holding
	path      path // of Shared, under prefix caching

	sampledIn int           // counts its scheduler's steps, up to the latest that gives it tokens
	joined    int           // the cohort's tick
	latest    time.Duration // of its outputs
	arrived   time.Duration // at its engine
	engine    int
	whole     *Request // the one whose prompt this computes on a prefill replica
}

// Finished reports whether the request has all its tokens.
func (r *Request) Finished() bool { return r.Generated == r.Output }

// gain is the number of tokens in the request's nth output.
func (r *Request) gain(n int) int {
	if r.gains == nil {
		return 1
	}
	return r.gains[n]
}

// length is the number of tokens that must be computed before the next is sampled.
func (r *Request) length() int { return r.Prompt + r.planned }

// settled is the number of computed tokens that can be hashed. A decode in flight was
// scheduled before its token was known, so it does not count.
func (r *Request) settled() int {
	if r.decoding {
		return max(r.Prompt, r.computed-(r.planned-r.Generated))
	}
	return r.computed
}

// Limits are an engine's settings. The first ones are vLLM's.
type Limits struct {
	TokenBudget   int  // max_num_batched_tokens
	MaxRequests   int  // max_num_seqs
	MaxLength     int  // max_model_len, of prompt and output together; 0 for no limit
	BlockSize     int  // tokens in a KV block
	Blocks        int  // KV capacity, in blocks of the layers that keep every token
	PrefixCaching bool // blocks outlive their request until their room is needed
	Async         bool // a step is scheduled while the one before it runs
	Stages        int  // pipeline_parallel_size; 0 means 1

	// PipelineChunks caps a step's prompt tokens so that a backlog fills every stage, as vLLM does from 0.35.
	PipelineChunks bool

	// WholeBlocks ends an unfinished chunk where a block does, so that a recurrent layer's state can be cached.
	WholeBlocks bool

	Drafts     int     // speculative tokens that a decode verifies
	Acceptance float64 // accepted over drafted tokens, from 0 to 1

	// A request takes further blocks for the state of recurrent layers, and for layers with a
	// sliding window: WindowRatio for each of its other blocks, up to WindowBlocks.
	StateBlocks, WindowRatio, WindowBlocks int

	LongestStart int // the greatest MaxLength with which a real server surely starts, if that is known

	// Haste, if above 1, lets the prefix cache keep only so small a part of the free blocks, and so forget that much sooner.
	Haste float64
}

func (l Limits) validate() error {
	if min(l.TokenBudget, l.MaxRequests, l.BlockSize, l.Blocks) < 1 ||
		min(l.MaxLength, l.Stages, l.Drafts, l.StateBlocks, l.WindowRatio, l.WindowBlocks) < 0 ||
		!(l.Acceptance >= 0 && l.Acceptance <= 1) {
		return fmt.Errorf("no engine can run with the limits %+v", l)
	}
	return nil
}

// chunk is how many of a prefill's outstanding tokens go into what is left of a step's budget. It may be none.
func (l *Limits) chunk(outstanding, budget int) int {
	if l.WholeBlocks && outstanding > budget && l.BlockSize <= l.TokenBudget {
		return budget - budget%l.BlockSize
	}
	return min(outstanding, budget)
}

// Longest is the most tokens, of prompt and output together, that a request may have. The last is never computed.
func (l Limits) Longest() int { return min(l.room()+1, cmp.Or(l.MaxLength, math.MaxInt)) }

// SafeLength is Longest on a real server, whose KV cache may be a tenth smaller than ours.
func (l Limits) SafeLength() int {
	return min(int(0.9*float64(l.room()+1)), l.Longest(), cmp.Or(l.LongestStart, math.MaxInt))
}

// room is the tokens that the KV cache holds for a request that is alone.
func (l Limits) room() int {
	return l.BlockSize * sort.Search(l.Blocks, func(blocks int) bool { return l.need(blocks+1) > l.Blocks })
}

// check says why a request could never be served, or returns nil.
func (l *Limits) check(r *Request) error {
	prompt, output := r.Prompt, r.Output
	switch {
	case prompt < 1:
		return fmt.Errorf("the prompt has %d tokens, and needs at least 1", prompt)
	case output < 1:
		return fmt.Errorf("max_tokens is %d, and must be at least 1", output)
	case l.MaxLength > 0 && output > l.MaxLength-prompt:
		return fmt.Errorf("%d prompt and %d output tokens exceed the maximum context length of %d", prompt, output, l.MaxLength)
	case output > math.MaxInt32-prompt || l.need(l.blocksFor(prompt+output-1)) > l.Blocks:
		return fmt.Errorf("%d prompt and %d output tokens can never fit in a KV cache of %d tokens", prompt, output, l.room())
	}
	return nil
}

func (l *Limits) blocksFor(tokens int) int { return (tokens + l.BlockSize - 1) / l.BlockSize }

// need is what a request takes of the capacity when its tokens fill so many blocks.
func (l *Limits) need(blocks int) int {
	return blocks + l.StateBlocks + min(blocks*l.WindowRatio, l.WindowBlocks)
}

// steadyUntil returns the blocks up to which a request that has so many needs the same for each further one.
func (l *Limits) steadyUntil(blocks int) int {
	if l.WindowRatio == 0 || blocks*l.WindowRatio >= l.WindowBlocks {
		return math.MaxInt
	}
	return max(l.WindowBlocks/l.WindowRatio, blocks+1)
}
