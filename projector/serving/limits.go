package serving

import (
	"cmp"
	"fmt"
	"math"
	"sort"
)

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
}

func (l Limits) validate() error {
	if min(l.TokenBudget, l.MaxRequests, l.BlockSize, l.Blocks) < 1 ||
		min(l.MaxLength, l.Stages, l.Drafts, l.StateBlocks, l.WindowRatio, l.WindowBlocks) < 0 ||
		!(l.Acceptance >= 0 && l.Acceptance <= 1) {
		return fmt.Errorf("no engine can run with the limits %+v", l)
	}
	return nil
}

// stepsInFlight is how many steps may be scheduled and not yet complete.
func (l Limits) stepsInFlight() int {
	if l.Async {
		return max(l.Stages, 1) + 1
	}
	return max(l.Stages, 1)
}

// chunk is how many of a prefill's outstanding tokens go into what is left of a step's budget. It may be none.
func (l *Limits) chunk(outstanding, budget int) int {
	if l.WholeBlocks && outstanding > budget && l.BlockSize <= l.TokenBudget {
		return budget - budget%l.BlockSize
	}
	return min(outstanding, budget)
}

// Longest is the most tokens, of prompt and output together, that a request may have.
func (l Limits) Longest() int {
	fit := l.room() + 1 // the last token is never computed
	if l.MaxLength == 0 {
		return fit
	}
	return min(fit, l.MaxLength)
}

// SafeLength is Longest on a real server, whose KV cache may be a little smaller than ours.
func (l Limits) SafeLength() int {
	const share = 0.9
	safe := int(share * float64(l.room()+1))
	return min(safe, cmp.Or(l.MaxLength, safe))
}

// room is the tokens that the KV cache holds for a request that is alone.
func (l Limits) room() int {
	g := newGeometry(l)
	return l.BlockSize * sort.Search(g.capacity, func(blocks int) bool { return g.need(blocks+1) > g.capacity })
}

// check says why a request of these lengths could never be served, or returns nil.
func (g geometry) check(l Limits, prompt, output int) error {
	switch {
	case prompt < 1:
		return fmt.Errorf("the prompt has %d tokens, and needs at least 1", prompt)
	case output < 1:
		return fmt.Errorf("max_tokens is %d, and must be at least 1", output)
	case l.MaxLength > 0 && output > l.MaxLength-prompt:
		return fmt.Errorf("%d prompt and %d output tokens exceed the maximum context length of %d", prompt, output, l.MaxLength)
	case output > math.MaxInt32-prompt || g.need(g.blocksFor(prompt+output-1)) > g.capacity:
		return fmt.Errorf("%d prompt and %d output tokens can never fit in a KV cache of %d tokens", prompt, output, l.room())
	}
	return nil
}

// A geometry has the KV cache's sizes.
type geometry struct {
	size, capacity       int // tokens in a block, and blocks in all
	state, ratio, window int // as in Limits
}

func newGeometry(l Limits) geometry {
	return geometry{l.BlockSize, l.Blocks, l.StateBlocks, l.WindowRatio, l.WindowBlocks}
}

func (g geometry) blocksFor(tokens int) int { return (tokens + g.size - 1) / g.size }

// need is what a request takes of the capacity when its tokens fill so many blocks.
func (g geometry) need(blocks int) int { return blocks + g.state + min(blocks*g.ratio, g.window) }

// steadyUntil returns the blocks up to which a request that has so many needs the same for each further one.
func (g geometry) steadyUntil(blocks int) int {
	if g.ratio == 0 || blocks*g.ratio >= g.window {
		return math.MaxInt
	}
	return max(g.window/g.ratio, blocks+1)
}
