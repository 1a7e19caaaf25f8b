// Package tally gathers, in one pass and in bounded memory, all that a replay's summary,
// findings and plots are made from. Adding a step allocates nothing once the run is under way.
package tally

import (
	"maps"
	"math/rand/v2"
	"slices"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

// sampleSize is the most steps that a Tally keeps at random.
const sampleSize = 16384

// A Tally is a run so far. Read its fields after Close.
type Tally struct {
	Scored  int
	Engines []*Engine // by number

	Sample []Step // every scored step, or sampleSize of them at random; in log order
	Worst  Top    // furthest from their projection, by ratio

	Sizes  [model.NumPhases][stats.Octaves]Class               // by stats.Size
	Grid   [model.NumPhases][stats.Octaves][stats.Octaves]Cell // by stats.Size, then context
	Errors [model.NumPhases]Histogram
	Work   [model.NumPhases]Work
	Terms  [model.NumPhases]stats.Terms // an external model's own

	Peers         [Kinds][stats.Halves]Peers // by tokens
	BeforePrefill BeforePrefill
	Extrapolated  Extrapolated
	Requests      Requests

	Unsampled [model.NumPhases]int

	maxRequests int
	engines     map[int]*Engine
	current     *Engine
	random      rand.PCG
	slot        uint64 // of Sample, for the next scored step
}

// New returns an empty tally for a server that runs at most maxRequests at a time (0 if
// unknown), and for at most that many steps.
func New(maxRequests, steps int) *Tally {
	return &Tally{maxRequests: maxRequests, engines: map[int]*Engine{}, Sample: make([]Step, 0, min(steps, sampleSize))}
}

// Add counts a step, and sets its At.
func (t *Tally) Add(s *Entry) {
	e := t.engine(s.Engine)
	s.At = e.Seconds.Value()
	t.settle(e, s.Phase != model.Decode)
	t.BeforePrefill.add(&e.earlier, &e.last, &s.Step)
	e.add(s, t.maxRequests)
	switch {
	case s.Projected > 0:
		t.score(s)
		if len(t.engines) > 1 {
			e.Phases[s.Phase].Add(s.Projected, s.Actual)
		}
	case s.Unsampled:
		t.Unsampled[s.Phase]++
	}
}

// WillSample reports whether the next scored step goes into Sample. No other needs its Limit.
func (t *Tally) WillSample() bool { return t.slot < sampleSize }

// AddRequest counts a request of an engine that has had a step.
func (t *Tally) AddRequest(r *requests.Request) {
	t.engine(r.Engine).Latency.addRequest(r)
	t.Requests.add(r)
}

func (t *Tally) engine(number int) *Engine {
	if t.current == nil || t.current.Number != number {
		if t.engines[number] == nil {
			t.fillOnlyEngine()
			t.engines[number] = &Engine{Number: number}
		}
		t.current = t.engines[number]
	}
	return t.current
}

// fillOnlyEngine gives an engine that has been alone its Phases, which Sizes have held until now.
func (t *Tally) fillOnlyEngine() {
	if len(t.engines) != 1 {
		return
	}
	for phase := range t.Sizes {
		for class := range t.Sizes[phase] {
			t.current.Phases[phase].Merge(&t.Sizes[phase][class].Accuracy)
		}
	}
}

func (t *Tally) score(entry *Entry) {
	s := &entry.Step
	class := stats.Octave(s.Size())
	t.Sizes[s.Phase][class].add(s)
	t.Grid[s.Phase][class][stats.Octave(s.Context)].add(s)
	t.Errors[s.Phase].add(s.Error())
	t.Work[s.Phase].add(entry)
	if entry.Own != nil {
		t.Terms[s.Phase].Add(entry.Own)
	}
	t.Worst.add(s, max(s.Ratio(), 1/s.Ratio()))
	if entry.Extrapolated {
		t.Extrapolated.add(s)
	}
	if len(t.Sample) < sampleSize {
		t.Sample = append(t.Sample, *s)
	} else if t.WillSample() {
		t.Sample[t.slot] = *s
	}
	t.Scored++
	if t.Scored >= sampleSize {
		t.slot = t.random.Uint64() % uint64(t.Scored+1)
	}
}

// settle files an engine's last step with its peers, once it is known what follows it.
func (t *Tally) settle(e *Engine, beforePrefill bool) {
	s := &e.last
	if s.Projected > 0 {
		t.Peers[s.Kind()][stats.Half(s.Tokens)].add(s, beforePrefill)
	}
}

// Close ends the run.
func (t *Tally) Close() {
	t.fillOnlyEngine()
	for _, number := range slices.Sorted(maps.Keys(t.engines)) {
		t.Engines = append(t.Engines, t.engines[number])
		t.settle(t.engines[number], false)
		t.engines[number].Speed.close()
	}
	slices.SortFunc(t.Sample, func(a, b Step) int { return a.Iteration - b.Iteration })
}

// Accuracy returns that of all the scored steps. It may be called before Close.
func (t *Tally) Accuracy() *stats.Accuracy {
	var all stats.Accuracy
	for phase := range t.Sizes {
		for class := range t.Sizes[phase] {
			all.Merge(&t.Sizes[phase][class].Accuracy)
		}
	}
	return &all
}

// Budget returns the most tokens that a step may hold, or 0 if the run does not show it.
// If the deployment does not state one, it is the largest step's tokens, provided that
// steps reached that count in different ways: equal prompts alone would not.
func (t *Tally) Budget(stated int) int {
	var peak Peak
	for _, e := range t.Engines {
		peak.merge(e.Timeline.Whole().Peak)
	}
	switch {
	case stated >= peak.Tokens:
		return stated
	case peak.Steps >= 3 && peak.varied:
		return peak.Tokens
	}
	return 0
}

// Seconds returns the step time of all engines.
func (t *Tally) Seconds() (seconds float64) {
	for _, e := range t.Engines {
		seconds += e.Seconds.Value()
	}
	return seconds
}

// Preemptions returns how many the log states, or its requests show if that is more.
func (t *Tally) Preemptions() (stated int) {
	for _, e := range t.Engines {
		stated += e.Preemptions
	}
	return max(stated, t.Requests.Preemptions)
}
