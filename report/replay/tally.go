package replay

import (
	"maps"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

// sampleSize is the most steps that a Tally keeps at random.
const sampleSize = 16384

// A tally is a run so far. Read its fields after Close.
type tally struct {
	Scored  int
	Thinned bool      // its steps are a sample, each repeated for those that it stands for
	Engines []*engine // by number

	Sample []step    // every scored step, or up to sampleSize of them at random; in log order
	Worst  top[step] // furthest from their projection, by ratio

	Work  [model.NumPhases]workSums
	Terms [model.NumPhases]stats.Terms // an external model's own

	Peers         [numKinds][stats.Halves]peers // by tokens
	BeforePrefill timerCheck
	Extrapolated  extrapolated
	Requests      requestTally
	Pauses        top[step] // the steps that came after one, by its length
	HeldUpS       float64   // the prefill time for which decodes waited, where it was most of their ITL
	HeldUp        top[step] // the steps that ended those ITLs, by their length

	Unsampled [model.NumPhases]int
	Traffic   *model.Traffic // nil unless the log has windows
	Telemetry gpuHistory

	maxRequests int
	engines     map[int]*engine
	current     *engine
	sampled     sample.Sample[step]
}

// newTally returns an empty tally for a server that runs at most maxRequests at a time (0 if unknown).
func newTally(maxRequests int) *tally {
	t := &tally{maxRequests: maxRequests, engines: map[int]*engine{}}
	t.Requests.Arrivals = map[string]int{}
	t.sampled.Most, t.Requests.sampled.Most = sampleSize, sampledRequests
	return t
}

// Add counts a step, and sets its At.
func (t *tally) Add(s *entry) {
	e := t.engine(s.Engine)
	s.At = e.Seconds.Value()
	if s.Window != nil {
		t.addWindow(e, s)
		return
	}
	if s.Pause > 0 {
		t.Pauses.add(&s.step, s.Pause)
	}
	t.settle(e, s.Phase != model.Decode)
	t.BeforePrefill.add(&e.earlier, &e.last, &s.step)
	e.add(s, t.maxRequests)
	t.addITLs(&e.Latency, s)
	switch {
	case s.Projected > 0:
		t.score(s)
	case s.Unsampled:
		t.Unsampled[s.Phase]++
	}
}

// AddRequest counts a request of an engine that has had a step. A repeat stands for another like it.
func (t *tally) AddRequest(r *requests.Request, repeat bool) {
	t.engine(r.Engine).Latency.addRequest(r)
	t.Requests.add(r)
	if !repeat {
		t.Requests.rank(r)
	}
}

func (t *tally) engine(number int) *engine {
	if t.current == nil || t.current.Number != number {
		if t.engines[number] == nil {
			t.engines[number] = &engine{Number: number, Timeline: timeline{Most: stepPeriods}}
		}
		t.current = t.engines[number]
	}
	return t.current
}

func (t *tally) score(entry *entry) {
	s := &entry.step
	t.Work[s.Phase].add(entry)
	if entry.Own != nil {
		t.Terms[s.Phase].Add(entry.Own)
	}
	t.Worst.add(s, max(s.Ratio(), 1/s.Ratio()))
	if entry.Extrapolated {
		t.Extrapolated.add(s)
	}
	kept := t.sampled.Add(sample.Stratum{})
	if kept != nil {
		entry.priceAtPeak()
		*kept = *s
	}
	t.Scored++
}

// settle files an engine's last step with its peers, once it is known what follows it.
func (t *tally) settle(e *engine, beforePrefill bool) {
	s := &e.last
	if s.Projected > 0 {
		t.Peers[s.Kind()][stats.Half(s.Tokens)].add(s, beforePrefill)
	}
}

// Close ends the run.
func (t *tally) Close() {
	for _, number := range slices.Sorted(maps.Keys(t.engines)) {
		t.Engines = append(t.Engines, t.engines[number])
		t.settle(t.engines[number], false)
		t.engines[number].Speed.close()
		t.engines[number].Overloads.close()
	}
	t.Sample = lo.Map(t.sampled.All(), func(p sample.Pick[step], _ int) step { return p.Step })
}

// Budget returns the most tokens that a step may hold, or 0 if the run does not show it.
// If the deployment does not state one, it is the largest step's tokens, provided that
// steps reached that count in different ways: equal prompts alone would not.
func (t *tally) Budget(stated int) int {
	peak := wholeOf(t.Engines).Peak
	switch {
	case stated >= peak.Tokens:
		return stated
	case peak.Steps >= 3 && peak.varied:
		return peak.Tokens
	}
	return 0
}

// Seconds returns the step time of all engines.
func (t *tally) Seconds() float64 {
	return lo.SumBy(t.Engines, func(e *engine) float64 { return e.Seconds.Value() })
}

// Preemptions returns how many the log states, or its requests show if that is more.
func (t *tally) Preemptions() int {
	return max(lo.SumBy(t.Engines, func(e *engine) int { return e.Preemptions }), t.Requests.Preemptions)
}

// sizeClasses are by phase, and by the octave of a step's size.
type sizeClasses [model.NumPhases][stats.Octaves]sizeClass

func mergedSizes(engines []*engine) *sizeClasses {
	var all sizeClasses
	for _, e := range engines {
		for phase := range all {
			for i := range all[phase] {
				to, from := &all[phase][i], &e.Sizes[phase][i]
				if from.Steps() > 0 {
					to.Sizes.Merge(from.Sizes)
					to.Tokens += from.Tokens
					to.Merge(&from.Accuracy)
				}
			}
		}
	}
	return &all
}

// A sizeClass is the scored steps of one phase and size.
type sizeClass struct {
	stats.Accuracy
	Sizes  extent[int]
	Tokens int
}

func (c *sizeClass) add(s *step) {
	c.Sizes.add(s.Size())
	c.Add(s.Projected, s.Actual)
	c.Tokens += s.Tokens
}

// A cell sums scored steps.
type cell struct {
	Steps             int
	Projected, Actual float64
}

func (c *cell) add(s *step) { c.Merge(cell{1, s.Projected, s.Actual}) }

// Merge adds other.
func (c *cell) Merge(other cell) {
	c.Steps += other.Steps
	c.Projected += other.Projected
	c.Actual += other.Actual
}

// Efficiency returns projected / actual, which is NaN for an empty cell.
func (c cell) Efficiency() float64 { return c.Projected / c.Actual }

// workSums sums what the projector says that steps are made of.
type workSums struct {
	Operators    Operators
	FLOPs, Bytes float64
	Seconds      float64 // the actual time of the steps that FLOPs and Bytes count
}

func (w *workSums) add(s *entry) {
	b := &s.Breakdown
	w.Operators.merge(Operators{b.Linear, b.Attention, b.Head, b.Communication, b.Overhead})
	if s.FLOPs > 0 && s.Bytes > 0 {
		w.FLOPs += s.FLOPs
		w.Bytes += s.Bytes
		w.Seconds += s.Actual
	}
}

// Merge adds other.
func (w *workSums) Merge(other *workSums) {
	w.Operators.merge(other.Operators)
	w.FLOPs += other.FLOPs
	w.Bytes += other.Bytes
	w.Seconds += other.Seconds
}

// peers are the scored steps of one kind with about as many tokens.
type peers struct {
	Ratios stats.Sketch

	// The slowest, by ratio. Those just before a prefill are apart, because a faulty
	// timer can make so many of them slow that they would crowd out the rest.
	Slowest, SlowestBeforePrefill top[step]
}

func (p *peers) add(s *step, beforePrefill bool) {
	p.Ratios.Add(s.Ratio(), 1)
	if beforePrefill {
		p.SlowestBeforePrefill.add(s, s.Ratio())
	} else {
		p.Slowest.add(s, s.Ratio())
	}
}

// timerCheck compares each decode step that comes just before a prefill with the decode
// step before it, which had nearly the same batch. No projection is involved.
type timerCheck struct {
	Ratios stats.Sketch // of their times
	Excess stats.Sketch // seconds, or 0 if it was faster
	Worst  top[step]
}

func (h *timerCheck) add(earlier, last, next *step) {
	twoDecodes := earlier.Phase == model.Decode && last.Phase == model.Decode && last.Requests > 0
	if next.Phase == model.Decode || !twoDecodes || earlier.Requests < last.Requests {
		return
	}
	h.Ratios.Add(last.Actual/earlier.Actual, 1)
	h.Excess.Add(max(last.Actual-earlier.Actual, 0), 1)
	h.Worst.add(last, last.Actual/earlier.Actual)
}

// extrapolated is the steps that lie outside what the projector was fitted on.
type extrapolated struct {
	stats.Accuracy
	Requests, Tokens, Context extent[int]
	Longest                   top[step]
}

func (e *extrapolated) add(s *step) {
	e.Requests.add(s.Requests)
	e.Tokens.add(s.Tokens)
	e.Context.add(s.Context)
	e.Add(s.Projected, s.Actual)
	e.Longest.add(s, s.Actual)
}
