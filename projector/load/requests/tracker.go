// Package requests rebuilds a run's requests from its steps: their lengths, when they arrived,
// when each token came, and where their time went.
//
// Times are seconds from the run's first step. They are wall time if the log says when its
// steps started, and otherwise the engine's step time, which leaves idle time out.
package requests

import (
	"cmp"
	"iter"
	"math"

	"stepcheck/model"
)

// A Request is what the steps show of one request.
type Request struct {
	ID                            string
	Engine                        int
	Source                        model.Position // of its first step
	FirstIteration, LastIteration int
	Steps                         int

	Prompt int           // tokens, with the cached ones; if CutAtStart, with the output before the log too
	Cached int           // its context before its first step
	Prefix model.Sharing // zero if the log does not say
	Output int           // tokens; a last speculative step counts as one, since no later step shows more

	PrefillTokens, DecodeTokens int // scheduled, with recomputed and rejected ones
	Preemptions                 int
	RecomputedTokens            int

	CutAtStart bool // it began before the log did, so it has no TTFT or E2EL
	CutAtEnd   bool // it was running or preempted when the log ended, so it has no E2EL or TPOT

	// It arrived after ArrivedAfter and by Arrival. The two differ unless ArrivalFrom is Recorded.
	Arrival, ArrivedAfter float64
	ArrivalFrom           Evidence
	ahead                 [2]float64 // in place of those two, if the engine plans a step while the one before it runs

	Before Load // of the engine, just before its first step
	Alone  bool // no earlier request was in that step

	Times
	StepTime         Times // the same on the engine's step time
	ITLs             int
	LongestIteration int     // the step that ended its longest ITL
	Tokens           []Token // if the Tracker keeps them

	// Parts of the time from Start to End. The rest is decoding.
	PrefillS        float64 // its share of the steps that computed its prompt
	OthersPrefillS  float64 // other requests' prompts, computed while it waited for a token
	PreemptedS      float64 // from each preemption until it had caught up
	PreemptedEarlyS float64 // of that, before its first token
	RecomputeS      float64 // and of that, its share of the steps that computed its tokens again

	ActualS    float64 // of the whole steps that it ran in
	ProjectedS float64 // likewise; NaN if one was not projected
}

// A Load is how full an engine was: the most in its last two steps, since a scheduler may plan one ahead.
// It is zero if the engine was idle.
type Load struct {
	Tokens, Requests, KVTokens int
	KVUsage                    float64 // 0 if the log does not say
}

// Times are the moments of a request's service.
type Times struct {
	Start      float64 // of its first step
	FirstToken float64
	End        float64 // its last token
	LongestITL float64
}

// A Token is the output of one step for one request.
type Token struct {
	At    float64
	Count int
}

// Evidence says how an arrival is known.
type Evidence string

// The kinds of evidence, worst first.
const (
	FirstStep Evidence = "first_step" // the log shows no wait, so this may be far too late
	Queue     Evidence = "queue"      // the first step whose queue held it, if requests are served in order
	Recorded  Evidence = "recorded"
)

// TTFT returns the time from arrival to the first token.
func (r *Request) TTFT() model.Optional[float64] {
	return model.Optional[float64]{Value: r.FirstToken - r.Arrival, Known: !r.CutAtStart && (r.Output > 1 || !r.CutAtEnd)}
}

// E2EL returns the time from arrival to the last token.
func (r *Request) E2EL() model.Optional[float64] {
	return model.Optional[float64]{Value: r.End - r.Arrival, Known: !r.CutAtStart && !r.CutAtEnd}
}

// TPOT returns the time per output token after the first.
func (r *Request) TPOT() model.Optional[float64] {
	return model.Optional[float64]{Value: (r.End - r.FirstToken) / float64(max(r.Output-1, 1)), Known: r.E2EL().Known && r.Output > 1}
}

// Queued returns the time from arrival to the first step.
func (r *Request) Queued() model.Optional[float64] {
	return model.Optional[float64]{Value: r.Start - r.Arrival, Known: !r.CutAtStart && r.ArrivalFrom != FirstStep}
}

// DecodeS returns the time from Start to End that no other part accounts for.
func (r *Request) DecodeS() float64 {
	return max(r.End-r.Start-r.PrefillS-r.OthersPrefillS-r.PreemptedS, 0)
}

// A Step is what a Tracker makes of one step.
type Step struct {
	Totals     model.Totals
	Start, End float64
	PrefillS   float64 // the part of its time that prefill added to a recent decode step's
	ITLs       []ITL   // that ended with it

	// Of the earlier speculative decodes whose outcome this step's contexts show:
	Drafts, DraftTokens, AcceptedTokens int
}

// An ITL is an inter-token latency that Count requests had.
type ITL struct {
	Seconds float64
	Count   int
	Cause   Cause
}

// A Cause is what took most of an ITL.
type Cause int

// The causes index arrays of length NumCauses.
const (
	Decode Cause = iota
	Prefill
	Preemption

	NumCauses = 3
)

const (
	absentSteps    = 2048  // a request has ended once its engine has run this many steps without it,
	mostLive       = 65536 // or after one step, while more requests than this are held
	preemptedSteps = 65536 // one that the log says was preempted is awaited for this long
	sweepEvery     = 512   // steps
)

// A Tracker follows requests from step to step, in memory that does not grow with the log.
// Give it every step in order, and then call Close. Of a log without ids it gives only ITLs.
type Tracker struct {
	// Done, if not nil, receives each request some time after its last step, and so in no
	// strict order. It must not keep the pointer, nor Tokens.
	Done func(*Request) error

	KeepTokens bool // fill Request.Tokens

	origin  model.Optional[float64]
	engines map[int]*engine
	current *engine
	live    []*state // in order of first appearance
	spare   []*state
	steps   int
	sweepAt int // how many live requests bring on an early sweep
	step    Step
}

// Origin returns the log's time that all others count from. It is missing if they are step time.
func (t *Tracker) Origin() model.Optional[float64] { return t.origin }

// Add takes the next step and its projected time, which is 0 if it has none. The result is
// valid until the next call. The only errors are those of Done.
func (t *Tracker) Add(step *model.Step, projected float64) (*Step, error) {
	if t.steps == 0 {
		t.origin, t.engines = step.Start, map[int]*engine{}
	}
	t.steps++
	e := t.engine(step.Engine)
	t.step = Step{Totals: step.Batch.Totals(), ITLs: t.step.ITLs[:0]}
	e.begin(step, cmp.Or(projected, math.NaN()), t.origin, &t.step)
	if len(step.IDs) == 0 {
		e.inferITLs()
	} else {
		t.follow(e)
	}
	switch {
	case len(t.live) > max(t.sweepAt, mostLive):
		return &t.step, t.sweep(1)
	case t.steps%sweepEvery == 0:
		return &t.step, t.sweep(absentSteps)
	}
	return &t.step, nil
}

func (t *Tracker) engine(number int) *engine {
	if t.current == nil || t.current.number != number {
		if t.engines[number] == nil {
			t.engines[number] = &engine{number: number, byID: map[string]*state{}}
		}
		t.current = t.engines[number]
	}
	return t.current
}

// follow counts the step in hand for each of its requests.
func (t *Tracker) follow(e *engine) {
	cursor := 0
	e.admitted = e.admitted[:0]
	for i, id := range e.step.IDs {
		share := e.step.Batch[i]
		r := e.find(id, &cursor)
		switch {
		case r != nil && r.decodesOn(share):
			r.addSteady(share)
			e.next = append(e.next, r)
			continue
		case r == nil:
			r = t.start(e, id, share)
			e.admitted = append(e.admitted, r)
		case r.restarts(share):
			r = t.restart(r, share)
		case r.preempted: // and the prefix cache gave all its tokens back
			e.waiting.remove(r.ran.wall)
			r.resume()
		}
		if share.Decoding && r.before != nil {
			r = r.resolve(share.Context)
		}
		r.add(share)
		e.next = append(e.next, r)
	}
	e.last, e.next = e.next, e.last[:0]
	e.flushITLs()
	e.describeAdmitted()
	if e.step.Queue.Known {
		e.inferArrivals()
	}
	if e.step.Start.Known {
		e.recordArrivals(e.step.Start.Value)
	}
	for _, id := range e.step.Preempted {
		r := e.byID[id]
		if r != nil {
			r.preempted = true
		}
	}
}

func (t *Tracker) start(e *engine, id string, share model.Request) *state {
	r := t.reuse()
	r.init(e, id, share)
	r.keepTokens = t.KeepTokens
	e.byID[id] = r
	t.live = append(t.live, r)
	return r
}

func (t *Tracker) reuse() *state {
	n := len(t.spare)
	if n == 0 {
		return new(state)
	}
	r := t.spare[n-1]
	t.spare = t.spare[:n-1]
	return r
}

// restart handles a context that shrank. After decoding, that is a preemption or a new request
// under an old id, and only the length of the prefill tells which; until then it is kept apart.
func (t *Tracker) restart(r *state, share model.Request) *state {
	r.engine.waiting.remove(r.ran.wall)
	if !r.decoded {
		r.resume()
		return r
	}
	r.preempted = false
	next := t.start(r.engine, r.ID, share)
	next.before, r.after = r, next
	return next
}

// sweep passes on the requests that have been absent for that many steps.
func (t *Tracker) sweep(absent int) error {
	live := t.live[:0]
	for _, r := range t.live {
		if !r.merged && !r.gone(absent) {
			live = append(live, r)
			continue
		}
		if r.after != nil {
			r.after.resolve(r.after.computed)
		}
		if !r.merged && t.Done != nil {
			err := t.Done(r.finish())
			if err != nil {
				return err
			}
		}
		if r.engine.byID[r.ID] == r {
			delete(r.engine.byID, r.ID)
		}
		t.spare = append(t.spare, r)
	}
	t.live, t.sweepAt = live, 2*len(live)
	return nil
}

// Held yields the requests that Done has not yet received, as they would be if the log ended now.
func (t *Tracker) Held() iter.Seq[*Request] {
	return func(yield func(*Request) bool) {
		for _, r := range t.live {
			if r.merged || r.before != nil {
				continue
			}
			copied := *r
			copied.Tokens, copied.keepTokens = nil, false
			if !yield(copied.finish()) {
				return
			}
		}
	}
}

// Waiting returns how many requests were in the queues at the last steps.
func (t *Tracker) Waiting() (n int) {
	for _, e := range t.engines {
		n += len(e.waiting)
	}
	return n
}

// Close ends the log, and passes on every request that is still held.
func (t *Tracker) Close() error { return t.sweep(math.MinInt) }
