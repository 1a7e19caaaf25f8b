package serving

import "time"

// A Request is a prompt to continue. Set its exported fields before it is added, and
// leave them alone afterwards.
type Request struct {
	ID     string
	Prompt int // tokens
	Output int // tokens to generate

	// Shared is the leading tokens of the prompt and the output, as far as another prompt may have them too.
	Shared []Part

	Session   int  // what the route Sticky keeps on one replica; 0 for none
	Untallied bool // Layout.Tally leaves out its tokens
	Owner     any  // the caller's, to find its own state again

	computed  int   // tokens whose KV is stored, or will be by a step already scheduled
	planned   int   // output tokens that the scheduled steps give
	generated int   // output tokens that the completed steps gave
	outputs   int   // completed steps that gave any
	gains     []int // under speculation, the tokens that each scheduled step gives
	decoding  bool  // in its latest step
	admitted  bool  // at least once
	prefilled bool  // by another replica
	gone      bool  // finished or aborted
	kv        holding
	path      path // of Shared, under prefix caching

	sampledIn       int           // counts its scheduler's steps, up to the latest that gives it tokens
	joined          int           // the cohort's tick
	first, latest   time.Duration // of its outputs
	cached          int
	arrived         time.Duration // at its engine
	replica, engine int
	whole           *Request // the one whose prompt this computes on a prefill replica
}

// Generated is the number of output tokens so far.
func (r *Request) Generated() int { return r.generated }

// Finished reports whether the request has all its tokens.
func (r *Request) Finished() bool { return r.generated == r.Output }

// Cached is the number of prompt tokens that were found in the prefix cache.
func (r *Request) Cached() int { return r.cached }

// Replica is the one of a cluster's Pool that served the request, from 0.
func (r *Request) Replica() int { return r.replica }

// Outputs returns the number of steps that have given the request tokens, and when a cluster
// ended the first of them, which gave one.
func (r *Request) Outputs() (steps int, first time.Duration) { return r.outputs, r.first }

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
		return max(r.Prompt, r.computed-(r.planned-r.generated))
	}
	return r.computed
}
