package requests

import "stepcheck/model"

// An interruption is how far a prefill had come when it was preempted.
type interruption struct {
	computed   int
	at         moment
	iteration  int
	preemptedS float64 // before it
}

// restarts reports whether the request has lost cached tokens. After a preemption the prefix
// cache may give nearly all of them back, so a prefill after an absence counts too.
func (r *state) restarts(share model.Request) bool {
	if share.Context < r.share.Context {
		return true
	}
	if share.Decoding || r.seen >= r.engine.steps-1 {
		return false
	}
	if r.decoded {
		return share.Context <= r.computed
	}
	return share.Context < r.share.Context+r.share.Tokens
}

// resume counts a preemption that needs no second part: one before the first decode, or one that lost nothing.
func (r *state) resume() {
	n := len(r.interrupted)
	if !r.decoded && (n == 0 || r.interrupted[n-1].computed < r.computed) {
		r.interrupted = append(r.interrupted, interruption{r.computed, r.ran, r.LastIteration, r.PreemptedS})
	}
	r.preempted = false
	r.Preemptions++
	r.PreemptedS += r.engine.start.wall - r.ran.wall
	r.ran = r.engine.start
}

// outputsBefore returns the interrupted prefills that were complete, given the last one's length.
// Each yielded a token, which made the next prefill one longer.
func (r *state) outputsBefore(length int) []interruption {
	i := len(r.interrupted)
	for i > 0 && r.interrupted[i-1].computed == length-1 {
		i--
		length--
	}
	return r.interrupted[i:]
}

// recomputed counts the tokens that came from prefills after preemptions: the outputs, and then last's.
func (r *state) recomputed(outputs []interruption, last *state) {
	add := func(at moment, iteration int) {
		r.engine.out.ITLs = append(r.engine.out.ITLs, ITL{at.wall - r.End, 1, Preemption})
		r.token(&at, iteration)
	}
	for _, output := range outputs {
		add(output.at, output.iteration)
	}
	add(last.ran, last.LastIteration)
}

// resolve decides what a prefill of that length was, and returns the request that goes on.
// A preempted request computes all that it had, and its last output; any other length is a new request.
func (r *state) resolve(length int) *state {
	first, outputs := r.before, r.outputsBefore(length)
	first.after, r.before = nil, nil
	if length < first.computed || length-len(outputs) > first.computed+first.share.Tokens+1 || r.Steps == 0 {
		return r
	}
	first.merge(r, outputs)
	r.merged = true
	r.engine.byID[r.ID] = first
	return first
}

// merge adds the prefills that brought a preempted request back.
func (r *state) merge(again *state, outputs []interruption) {
	r.PreemptedS += again.ran.wall - r.End
	r.recomputed(outputs, again)
	r.Preemptions += 1 + again.Preemptions
	r.RecomputeS += again.PrefillS + again.RecomputeS
	r.RecomputedTokens += again.PrefillTokens - 1 - len(outputs)
	r.PrefillTokens += again.PrefillTokens
	r.Steps += again.Steps
	r.ActualS += again.ActualS
	r.ProjectedS += again.ProjectedS
	r.LastIteration = again.LastIteration
	r.seen, r.share, r.ran, r.computed = again.seen, again.share, again.ran, again.computed
}
