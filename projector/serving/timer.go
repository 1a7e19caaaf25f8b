package serving

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sort"
	"time"

	"stepcheck/model"
	"stepcheck/projector"
)

// A timer starts and times the steps of engines that run in lockstep, or of one alone.
type timer struct {
	engines     []*scheduler
	projector   projector.Projector
	interpolate bool

	clock  time.Duration   // the end of the latest step, counting no idle time
	stages []time.Duration // when each stage of the pipeline comes free
	ends   []time.Duration // of as many of the latest steps as there are stages
	line   line

	batches []model.Batch // scratch, one for each engine
}

// A line gives the times of a stretch of steps that differ only in their contexts: the same decodes,
// and perhaps the next chunk of one prompt.
type line struct {
	first, slope float64 // nanoseconds
	at, last     int     // count steps from the first
	requests     int
	extrapolated bool
}

// span is the time of so many steps from the current one. It is a difference of rounded sums, so
// that steps take as long together as one by one.
func (l *line) span(steps int) time.Duration {
	sum := func(steps int) time.Duration {
		n := float64(steps)
		return time.Duration(n*(l.first+l.slope*(n-1)/2) + 0.5)
	}
	return sum(l.at+steps) - sum(l.at)
}

func newTimer(engines []*scheduler, p projector.Projector, interpolate bool) timer {
	stages := max(engines[0].limits.Stages, 1)
	return timer{engines: engines, projector: p, interpolate: interpolate,
		stages: make([]time.Duration, stages), ends: make([]time.Duration, stages), batches: make([]model.Batch, len(engines))}
}

// begin starts the next step of each engine, and reports whether any has work.
func (t *timer) begin(ctx context.Context) (busy bool, err error) {
	requests, repeats, follows, scheduled := 0, longestLine, true, time.Duration(0)
	for _, e := range t.engines {
		e.fill(t.clock)
		step := e.current()
		if len(step.Batch) == 0 {
			continue
		}
		requests += len(step.Batch)
		repeats, follows, scheduled = min(repeats, step.repeats), follows && step.follows, max(scheduled, step.scheduled)
		if step.awaits {
			scheduled = max(scheduled, t.ends[0])
		}
	}
	if requests == 0 {
		return false, nil
	}
	// Nobody finishes before a line's end, so as many requests as before are the same ones.
	if follows && requests == t.line.requests && t.line.at < t.line.last {
		t.line.at++
	} else if err := t.startLine(ctx, requests, repeats); err != nil {
		return false, fmt.Errorf("cannot project step %d: %w", t.engines[0].counts.Steps, err)
	}
	projected := t.line.span(1)
	duration := t.passStages(scheduled, projected)
	for _, e := range t.engines {
		e.current().projected, e.current().Duration = projected, duration
		e.count(1, t.line.extrapolated)
	}
	return true, nil
}

// passStages sends a step through the pipeline, and returns how long after the step before it ends.
func (t *timer) passStages(scheduled, projected time.Duration) time.Duration {
	if len(t.stages) == 1 {
		return projected
	}
	at, before := scheduled, t.clock
	for i, free := range t.stages {
		at = max(at, free) + max(1, projected/time.Duration(len(t.stages)))
		t.stages[i] = at
	}
	t.clock = at
	copy(t.ends, t.ends[1:])
	t.ends[len(t.ends)-1] = at
	return at - before
}

const (
	longestLine  = 256 // steps
	shortestLine = 3
	// A line is taken on trust if its ends differ by less than this share, and else if its middle
	// is within half of that: with one bend, no point is off by twice as much as the middle.
	lineTolerance = 0.002
)

// startLine projects the current step and, if the next ones may repeat it, the last of those.
func (t *timer) startLine(ctx context.Context, requests, repeats int) error {
	first, extrapolated, err := t.project(ctx, 0)
	t.line = line{first: first, requests: requests, extrapolated: extrapolated}
	if err != nil || !t.interpolate || repeats < shortestLine {
		return err
	}
	last, _, err := t.project(ctx, repeats)
	for err == nil && repeats > 1 && math.Abs(last-first) > lineTolerance*first {
		var middle float64
		half := repeats / 2
		middle, _, err = t.project(ctx, half)
		if math.Abs(first+(last-first)*float64(half)/float64(repeats)-middle) <= lineTolerance/2*first {
			break
		}
		repeats, last = half, middle
	}
	t.line.last, t.line.slope = repeats, (last-first)/float64(repeats)
	return err
}

// longestStep keeps a projector that answers in the wrong unit from overflowing the clock.
const longestStep = time.Hour

// project returns the nanoseconds of the slowest engine's step, as it would be so many repeats later.
func (t *timer) project(ctx context.Context, further int) (nanoseconds float64, extrapolated bool, err error) {
	for i, e := range t.engines {
		t.batches[i] = e.current().Batch
		lengthen(t.batches[i], further)
	}
	var e model.Estimate
	cost, builtIn := t.projector.(*model.Cost)
	if builtIn && len(t.batches) == 1 { // passing estimates on through an interface took a tenth of a search
		e = cost.Price(t.batches[0])
	} else {
		e, err = projector.Slowest(ctx, t.projector, t.batches)
	}
	for _, batch := range t.batches {
		lengthen(batch, -further)
	}
	if err == nil && !(e.Seconds >= time.Microsecond.Seconds() && e.Seconds <= longestStep.Seconds()) {
		err = fmt.Errorf("the projector gave it %g s, and a step must take from a microsecond to an hour", e.Seconds)
	}
	return e.Seconds * float64(time.Second), e.Extrapolated, err
}

// lengthen moves a batch on by so many steps like it.
func lengthen(batch model.Batch, steps int) {
	for i := 0; i < len(batch) && steps != 0; i++ {
		batch[i].Context += steps * batch[i].Tokens
	}
}

const never = time.Duration(math.MaxInt64)

// A group is engines that step together in a cluster's time.
type group struct {
	timer
	replica       *replica
	firstEngine   int // in the replica
	number, place int // in the cluster, and in its agenda

	begun   int           // steps, counting a stretch as one
	started time.Duration // the current step
	steps   int           // the current one, and the stretch that follows unless a request arrives; 0 if idle
	due     time.Duration // when it next has something to do
	times   []time.Duration
}

// An agenda is a heap of all a cluster's groups, by when they are due and then by their numbers.
type agenda []*group

func (a agenda) Len() int { return len(a) }

func (a agenda) Less(i, j int) bool {
	return a[i].due < a[j].due || a[i].due == a[j].due && a[i].number < a[j].number
}

func (a agenda) Swap(i, j int) {
	a[i], a[j] = a[j], a[i]
	a[i].place, a[j].place = i, j
}

// Push and Pop are never called, since groups neither come nor go.
func (*agenda) Push(any) {}
func (*agenda) Pop() any { return nil }

// start begins the next step, if there is one. Those that repeat it are begun too.
func (g *group) start(ctx context.Context, now time.Duration) error {
	g.due, g.steps = never, 0
	busy, err := g.begin(ctx)
	if !busy {
		return err
	}
	g.begun++
	g.started, g.steps, g.due = now, 1, now+g.engines[0].current().Duration
	more := g.line.last - g.line.at
	for i := 0; i < len(g.engines) && more > 0; i++ {
		more = g.engines[i].stretch(more)
	}
	if more > 0 {
		g.steps += more
		g.due = g.end(more)
	}
	if g.due <= now {
		return errors.New("the run would take centuries; check the unit of the projector's times")
	}
	return nil
}

// end is that of a step of the stretch, from 0.
func (g *group) end(step int) time.Duration { return g.started + g.line.span(step+1) }

// endedBefore counts the steps of the stretch that end before a time.
func (g *group) endedBefore(t time.Duration) int {
	return sort.Search(g.steps-1, func(step int) bool { return g.end(step) >= t })
}

// interrupt ends any stretch with the first step that ends at that time or later, and wakes
// the group if it is idle.
func (g *group) interrupt(now, earliest time.Duration) {
	switch {
	case g.steps == 0:
		g.due = now
	case g.steps > 1:
		last := g.endedBefore(earliest)
		g.steps, g.due = last+1, g.end(last)
	}
}

// finish completes the steps that were begun, and appends the requests that they finished.
func (g *group) finish(layout *Layout, finished []*Request) []*Request {
	if g.steps == 0 {
		return finished
	}
	skipped := g.steps - 1
	first := max(0, skipped-1) // without a tally, only the last two ends matter
	if layout.Tally != nil {
		first = 0
	}
	g.times = g.times[:0]
	for step := first; step < skipped; step++ {
		g.times = append(g.times, g.end(step))
	}
	g.times = append(g.times, g.due)
	stretch, end := g.times[:skipped-first], g.times[skipped-first:]
	g.line.at += skipped
	for _, e := range g.engines {
		if e.inFlight == 0 {
			continue
		}
		if skipped > 0 {
			e.tallyCohort(layout, stretch)
			e.count(skipped, g.line.extrapolated)
			e.skip(skipped)
		}
		e.tallyCohort(layout, end)
		for _, r := range e.complete() {
			r.output(layout, end)
			if r.gone {
				finished = append(finished, r)
			}
		}
	}
	return finished
}

// tallyCohort reports the members' tokens in steps like the current one that end at those times.
func (s *scheduler) tallyCohort(layout *Layout, ends []time.Duration) {
	n := s.current().tallied
	if n > 0 && layout.Tally != nil {
		layout.Tally(Outputs{Before: s.latest, At: ends, Requests: n, Tokens: 1})
	}
	s.latest = ends[len(ends)-1]
}

// output reports the tokens that the request has just got.
func (r *Request) output(layout *Layout, at []time.Duration) {
	before, tokens := r.latest, r.gain(r.Outputs-1)
	r.latest = at[0]
	if r.Outputs == 1 {
		r.First, before = at[0], -1
	}
	if r.whole != nil { // the client sees nothing of a prefill replica
		return
	}
	if layout.Output != nil {
		layout.Output(r, at[0], tokens)
	}
	if layout.Tally != nil && !r.Untallied {
		layout.Tally(Outputs{Before: before, At: at, Requests: 1, Tokens: tokens})
	}
}
