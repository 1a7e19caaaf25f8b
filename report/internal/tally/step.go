package tally

import (
	"cmp"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
)

// A Step is what is remembered of one step.
type Step struct {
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

// An Entry is all that a Tally needs of a step. It does not refer to the step's batch.
type Entry struct {
	Step
	Service requests.Step

	Queue       model.Optional[int]
	KVUsage     model.Optional[float64]
	Preemptions int
	Logged      model.Optional[float64] // its start on the log's own clock

	Breakdown    model.Breakdown
	Own          *model.Estimate // if it has terms of its own, in place of a breakdown
	Extrapolated bool
	Wait         float64 // the projected seconds in which it waits for another engine
	Unsampled    bool
}

// Set fills e. limit is the step's cost at the hardware's peak, or zero if unknown.
func (e *Entry) Set(r *projector.Result, service *requests.Step, limit *model.Estimate) {
	s, totals := &r.Step, &service.Totals
	e.Step = Step{} // and then field by field, since a literal would be built and copied
	e.Source, e.Iteration, e.Engine, e.Start, e.Actual, e.Limit = s.Source, s.Iteration, s.Engine, service.Start, s.Seconds, limit.Seconds
	e.Phase, e.Requests, e.Tokens, e.Context = totals.Phase(), totals.Requests(), totals.Tokens(), totals.Context()
	e.Service = *service
	e.Queue, e.Logged, e.Unsampled, e.Own = s.Queue, s.Start, r.Unsampled, nil
	e.KVUsage, e.Preemptions = s.KVUsage, len(s.Preempted)
	estimate := &r.Estimate
	if r.Scored() {
		e.Projected, e.Breakdown, e.Extrapolated = estimate.Seconds, estimate.Breakdown, estimate.Extrapolated
		e.Wait = estimate.Wait
		e.Own = ownTerms(estimate)
		e.FLOPs, e.Bytes = cmp.Or(estimate.FLOPs, limit.FLOPs), cmp.Or(estimate.Bytes, limit.Bytes)
	}
}

// Ratio returns actual / projected, which is high for a slow step.
func (s *Step) Ratio() float64 { return s.Actual / s.Projected }

// Error returns (projected - actual) / actual.
func (s *Step) Error() float64 { return (s.Projected - s.Actual) / s.Actual }

// Size returns what size.Of does.
func (s *Step) Size() int {
	if s.Phase == model.Decode {
		return s.Requests
	}
	return s.Tokens
}

// A Kind is a phase, with mixed and prefill steps together: the latter are too rare under
// load to be judged among themselves.
type Kind int

// The kinds index arrays of length Kinds.
const (
	DecodeOnly Kind = iota
	WithPrefill

	Kinds = 2
)

// KindOf returns a phase's kind.
func KindOf(phase model.Phase) Kind { return Kind(min(phase, 1)) }

// Kind returns the step's kind.
func (s *Step) Kind() Kind { return KindOf(s.Phase) }

func (k Kind) String() string { return [Kinds]string{"decode steps", "steps with prefill"}[k] }

// TopSize is the most steps that a Top holds.
const TopSize = 128

// A Top keeps the steps with the highest scores; of equal ones, the earliest.
type Top struct {
	entries []entry // highest first
	floor   float64 // the score to beat
}

type entry struct {
	score float64
	step  *Step
}

// add offers a step with a positive score.
func (t *Top) add(s *Step, score float64) {
	if score > t.floor {
		t.insert(s, score)
	}
}

func (t *Top) insert(s *Step, score float64) {
	if len(t.entries) < TopSize {
		t.entries = append(t.entries, entry{step: new(Step)})
	}
	i := len(t.entries) - 1
	kept := t.entries[i].step
	*kept = *s
	for ; i > 0 && t.entries[i-1].score < score; i-- {
		t.entries[i] = t.entries[i-1]
	}
	t.entries[i] = entry{score, kept}
	if len(t.entries) == TopSize {
		t.floor = t.entries[TopSize-1].score
	}
}

// Steps returns at most n steps, highest first.
func (t *Top) Steps(n int) []Step {
	return lo.Map(lo.Slice(t.entries, 0, n), func(e entry, _ int) Step { return *e.step })
}

// A Scored is a step with the score that ranked it.
type Scored struct {
	Step
	Score float64
}

// Scored is Steps, with their scores.
func (t *Top) Scored(n int) []Scored {
	return lo.Map(lo.Slice(t.entries, 0, n), func(e entry, _ int) Scored { return Scored{*e.step, e.score} })
}

// ownTerms returns a copy of an estimate that has terms and no breakdown, or nil.
func ownTerms(e *model.Estimate) *model.Estimate {
	if e.Breakdown.Total() == 0 {
		for range e.Terms() {
			return new(*e)
		}
	}
	return nil
}
