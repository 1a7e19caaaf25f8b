// Package requests rebuilds a run's requests from its steps: their lengths, when they arrived,
// when each token came, and where their time went.
//
// Times are seconds from the run's first step. They are wall time if the log says when its
// steps started, and otherwise the engine's step time, which leaves idle time out.
package requests

import "stepcheck/model"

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
