package requests

import "stepcheck/model"

// A state is a request in the making.
type state struct {
	seen     int           // the engine's steps when it last ran
	share    model.Request // its part in that step
	ran      moment        // that step's end
	engine   *engine
	computed int // the most tokens that it is known to have had cached

	decoded    bool
	preempted  bool // the log said so, and it has not run since
	keepTokens bool

	// A prefill that follows a decode under one id is linked to it until resolve.
	before, after *state
	merged        bool // it was a preemption, and is now part of before

	interrupted []interruption // of its prefill, each further on than the last

	Request
}

func (r *state) init(e *engine, id string, share model.Request) {
	wall, busy := e.start.wall, e.start.busy
	*r = state{engine: e, ran: e.start, share: model.Request{Context: share.Context}, Request: Request{
		ID: id, Engine: e.number, Source: e.step.Source, FirstIteration: e.step.Iteration,
		Cached: share.Context, CutAtStart: share.Decoding || e.steps == 1 && share.Context > 0,
		Arrival: wall, ArrivedAfter: e.previousStart.wall, ArrivalFrom: FirstStep,
		Times: Times{wall, wall, wall, 0}, StepTime: Times{busy, busy, busy, 0}, Tokens: r.Tokens[:0],
	}}
}

// decodesOn reports whether share is the usual case: one token, straight after one token.
func (r *state) decodesOn(share model.Request) bool {
	return r.share.Decoding && r.share.Tokens == 1 && r.seen == r.engine.steps-1 && share.Decoding && share.Context == r.computed
}

// addSteady is add for that case, which is most of a replay's work here.
func (r *state) addSteady(share model.Request) {
	e := r.engine
	e.steady++
	r.token(&e.end, e.step.Iteration)
	r.OthersPrefillS += e.out.PrefillS
	r.DecodeTokens += share.Tokens
	r.computed++
	r.ranIn(share)
}

func (r *state) add(share model.Request) {
	if share.Decoding || r.decoded {
		r.decode(share)
	} else {
		r.prefill(share)
	}
	r.ranIn(share)
}

func (r *state) ranIn(share model.Request) {
	e := r.engine
	r.seen, r.share, r.ran = e.steps, share, e.end
	r.LastIteration = e.step.Iteration
	r.Steps++
	r.ActualS += e.step.Seconds
	r.ProjectedS += e.projected
}

// prefill counts a chunk of the prompt. Each may be the last, which yields the first token.
func (r *state) prefill(share model.Request) {
	e := r.engine
	own := e.step.Seconds * float64(share.Tokens) / float64(e.out.Totals.PrefillTokens)
	again := min(r.computed-share.Context, share.Tokens)
	if again > 0 && r.Preemptions > 0 {
		seconds := own * float64(again) / float64(share.Tokens)
		r.RecomputedTokens += again
		r.RecomputeS += seconds
		r.PreemptedS += seconds
		r.PrefillS -= seconds
	}
	r.PrefillS += own
	r.OthersPrefillS += e.step.Seconds - own + e.start.prefill - r.ran.prefill
	r.PrefillTokens += share.Tokens
	r.computed = max(r.computed, share.Context+share.Tokens)
	r.endPrefill(e.end)
}

func (r *state) endPrefill(at moment) {
	r.FirstToken, r.End = at.wall, at.wall
	r.StepTime.FirstToken, r.StepTime.End = at.busy, at.busy
}

func (r *state) decode(share model.Request) {
	e := r.engine
	advance := share.Context - r.share.Context
	if !r.decoded {
		r.beginDecoding(share.Context, r.outputsBefore(share.Context))
	} else if r.share.Tokens > 1 && r.share.Decoding && advance >= 1 && advance <= r.share.Tokens {
		r.accept(advance)
	}
	switch {
	case advance > r.share.Tokens: // steps are missing from the log, and with them the tokens in between
		r.End, r.StepTime.End = e.start.wall, e.start.busy
		e.addITL(e.step.Seconds, e.out.PrefillS, 1)
	case r.seen == e.steps-1 && r.Steps > 0:
		e.steady++
	default:
		e.addITL(e.end.wall-r.End, e.end.prefill-r.ran.prefill, 1)
	}
	r.token(&e.end, e.step.Iteration)
	r.OthersPrefillS += e.end.prefill - r.ran.prefill
	r.computed = share.Context + 1
	if share.Decoding {
		r.DecodeTokens += share.Tokens
	} else {
		r.PrefillTokens += share.Tokens
	}
}

// beginDecoding ends a prefill of that length, which holds the outputs of earlier ones.
func (r *state) beginDecoding(length int, outputs []interruption) {
	r.decoded, r.Prompt, r.PreemptedEarlyS = true, length-len(outputs), r.PreemptedS
	if len(outputs) > 0 {
		r.endPrefill(outputs[0].at)
		r.PreemptedEarlyS = outputs[0].preemptedS
	}
	if r.keepTokens {
		r.Tokens = append(r.Tokens, Token{r.FirstToken, 1})
	}
	if len(outputs) > 0 {
		r.recomputed(outputs[1:], r)
	}
}

// accept counts the outcome of the request's last speculative step, which yielded that many tokens.
func (r *state) accept(tokens int) {
	out := r.engine.out
	out.Drafts++
	out.DraftTokens += r.share.Tokens - 1
	out.AcceptedTokens += tokens - 1
	if r.keepTokens {
		r.Tokens[len(r.Tokens)-1].Count = tokens
	}
}

// token counts an output after the first.
func (r *state) token(at *moment, iteration int) {
	if at.wall-r.End > r.LongestITL {
		r.LongestITL, r.LongestIteration = at.wall-r.End, iteration
	}
	if at.busy-r.StepTime.End > r.StepTime.LongestITL {
		r.StepTime.LongestITL = at.busy - r.StepTime.End
	}
	r.End, r.StepTime.End = at.wall, at.busy
	r.ITLs++
	if r.keepTokens {
		r.Tokens = append(r.Tokens, Token{at.wall, 1})
	}
}

// gone reports whether the request has been absent for that many steps.
func (r *state) gone(absent int) bool {
	if r.after != nil {
		return r.after.gone(absent)
	}
	if r.preempted && absent == absentSteps {
		absent = preemptedSteps
	}
	return r.engine.steps-r.seen >= absent
}

func (r *state) finish() *Request {
	if !r.decoded {
		r.beginDecoding(r.computed, nil)
	}
	r.Output = r.computed - r.Prompt + 1
	r.CutAtEnd = r.seen == r.engine.steps || r.after != nil || r.preempted
	return &r.Request
}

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
