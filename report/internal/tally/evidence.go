package tally

import (
	"stepcheck/model"
	"stepcheck/model/stats"
)

// Peers are the scored steps of one kind with about as many tokens.
type Peers struct {
	Ratios stats.Sketch

	// The slowest, by ratio. Those just before a prefill are apart, because a faulty
	// timer can make so many of them slow that they would crowd out the rest.
	Slowest, SlowestBeforePrefill Top
}

func (p *Peers) add(s *Step, beforePrefill bool) {
	p.Ratios.Add(s.Ratio(), 1)
	if beforePrefill {
		p.SlowestBeforePrefill.add(s, s.Ratio())
	} else {
		p.Slowest.add(s, s.Ratio())
	}
}

// BeforePrefill compares each decode step that comes just before a prefill with the decode
// step before it, which had nearly the same batch. No projection is involved.
type BeforePrefill struct {
	Ratios stats.Sketch // of their times
	Excess stats.Sketch // seconds, or 0 if it was faster
	Worst  Top
}

func (h *BeforePrefill) add(earlier, last, next *Step) {
	twoDecodes := earlier.Phase == model.Decode && last.Phase == model.Decode && last.Requests > 0
	if next.Phase == model.Decode || !twoDecodes || earlier.Requests < last.Requests {
		return
	}
	h.Ratios.Add(last.Actual/earlier.Actual, 1)
	h.Excess.Add(max(last.Actual-earlier.Actual, 0), 1)
	h.Worst.add(last, last.Actual/earlier.Actual)
}

// Extrapolated is the steps that lie outside what the projector was fitted on.
type Extrapolated struct {
	stats.Accuracy
	Requests, Tokens, Context stats.Range
	Longest                   Top
}

func (e *Extrapolated) add(s *Step) {
	first := e.Steps() == 0
	e.Requests = widened(e.Requests, s.Requests, first)
	e.Tokens = widened(e.Tokens, s.Tokens, first)
	e.Context = widened(e.Context, s.Context, first)
	e.Add(s.Projected, s.Actual)
	e.Longest.add(s, s.Actual)
}

// Waits is the steps in which an engine waits for another that it runs in lockstep with.
type Waits struct {
	Seconds float64
	Longest Top
}

func (w *Waits) add(s *Entry) {
	if s.Wait <= 0 {
		return
	}
	seconds := s.Actual * s.Wait / s.Projected
	w.Seconds += seconds
	w.Longest.add(&s.Step, seconds)
}
