package replay

import (
	"cmp"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
)

// A step is what is remembered of one step.
type step struct {
	Source                    model.Position
	Iteration, Engine         int
	Phase                     model.Phase
	Requests, Tokens, Context int
	At                        float64 // the engine's step time before it
	Start                     float64 // on the run's clock, as package requests has it
	Actual                    float64
	Projected                 float64 // 0 if it was not scored
	Limit                     float64 // the time at the hardware's peak; 0 if unknown
	FLOPs, Bytes              float64 // 0 if unknown
}

// An entry is all that a tally needs of a step or a window.
type entry struct {
	step
	Service requests.Step
	Window  *model.Window // if it is one, Projected is of its Decoding
	Replica string        // of a window
	Pause   float64       // the seconds before it in which requests waited, and no step ran

	Queue       model.Optional[int]
	KVUsage     model.Optional[float64]
	Preemptions int
	Logged      model.Optional[float64] // its start on the log's own clock

	Breakdown    model.Breakdown
	Own          *model.Estimate // if it has terms of its own, in place of a breakdown
	Extrapolated bool
	Wait         float64 // the projected seconds in which it waits for another engine
	Unsampled    bool

	// The cost at the hardware's peak is worked out only for the steps that need it.
	ideal *model.Cost // nil if the deployment is unknown
	batch model.Batch // nil once it has been
}

// Set fills e, which is then valid for as long as r is.
func (e *entry) Set(r *projector.Result, service *requests.Step) {
	s, totals := &r.Step, &service.Totals
	e.step = step{} // and then field by field, since a literal would be built and copied
	e.Source, e.Iteration, e.Engine, e.Start, e.Actual, e.batch = s.Source, s.Iteration, s.Engine, service.Start, s.Seconds, s.Batch
	e.Phase, e.Requests, e.Tokens, e.Context = totals.Phase(), totals.Requests(), totals.Tokens(), totals.Context()
	e.Service = *service
	e.Queue, e.Logged, e.Unsampled, e.Own = s.Queue, s.Start, r.Unsampled, nil
	e.KVUsage, e.Preemptions = s.KVUsage, len(s.Preempted)
	estimate := &r.Estimate
	if r.Scored() {
		e.Projected, e.Breakdown, e.Extrapolated = estimate.Seconds, estimate.Breakdown, estimate.Extrapolated
		e.Wait = estimate.Wait
		e.Own = ownTerms(estimate)
		e.FLOPs, e.Bytes = estimate.FLOPs, estimate.Bytes
		if e.FLOPs == 0 || e.Bytes == 0 {
			e.priceAtPeak()
		}
	}
}

// priceAtPeak sets the step's Limit, and the FLOPs and bytes that its projector left out.
func (e *entry) priceAtPeak() {
	if e.ideal != nil && e.batch != nil && e.Projected > 0 {
		limit := e.ideal.Price(e.batch)
		e.Limit, e.FLOPs, e.Bytes = limit.Seconds, cmp.Or(e.FLOPs, limit.FLOPs), cmp.Or(e.Bytes, limit.Bytes)
	}
	e.batch = nil
}

func (s *step) moment() Moment { return Moment{s.Source, s.Iteration, s.Start} }

// Ratio returns actual / projected, which is high for a slow step.
func (s *step) Ratio() float64 { return s.Actual / s.Projected }

// Error returns (projected - actual) / actual.
func (s *step) Error() float64 { return (s.Projected - s.Actual) / s.Actual }

// Size returns what stats.Size does.
func (s *step) Size() int {
	if s.Phase == model.Decode {
		return s.Requests
	}
	return s.Tokens
}

// A stepKind is a phase, with mixed and prefill steps together: the latter are too rare under
// load to be judged among themselves.
type stepKind int

// The kinds index arrays of length numKinds.
const (
	decodeOnly stepKind = iota
	withPrefill

	numKinds = 2
)

// Kind returns the step's kind.
func (s *step) Kind() stepKind { return stepKind(min(s.Phase, 1)) }

func (k stepKind) String() string { return [numKinds]string{"decode steps", "steps with prefill"}[k] }

// ownTerms returns a copy of an estimate that has terms and no breakdown, or nil.
func ownTerms(e *model.Estimate) *model.Estimate {
	if e.Breakdown.Total() == 0 {
		for range e.Terms() {
			return new(*e)
		}
	}
	return nil
}

// topSize is the most that a top holds.
const topSize = 128

// A top keeps the steps or requests with the highest scores, highest first; of equal ones, the earliest.
type top[T any] []ranked[T]

type ranked[T any] struct {
	It    *T
	Score float64
}

// add offers one that has a positive score.
func (t *top[T]) add(it *T, score float64) {
	if len(*t) < topSize || score > (*t)[topSize-1].Score {
		t.insert(it, score)
	}
}

func (t *top[T]) insert(it *T, score float64) {
	if score <= 0 {
		return
	}
	if len(*t) < topSize {
		*t = append(*t, ranked[T]{It: new(T)})
	}
	all, i := *t, len(*t)-1
	kept := all[i].It
	*kept = *it
	for ; i > 0 && all[i-1].Score < score; i-- {
		all[i] = all[i-1]
	}
	all[i] = ranked[T]{kept, score}
}

// First returns at most n.
func (t top[T]) First(n int) top[T] { return t[:min(n, len(t))] }
