package serving

import (
	"context"
	"fmt"
	"math"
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
	seconds, extrapolated, err := t.slowest(ctx)
	for _, batch := range t.batches {
		lengthen(batch, -further)
	}
	return seconds * float64(time.Second), extrapolated, err
}

// slowest returns only the two fields that it needs: copying whole estimates took a tenth of a search.
func (t *timer) slowest(ctx context.Context) (seconds float64, extrapolated bool, _ error) {
	cost, builtIn := t.projector.(*model.Cost)
	if builtIn && len(t.batches) == 1 {
		e := cost.Price(t.batches[0])
		return e.Seconds, e.Extrapolated, checkTime(e.Seconds, nil)
	}
	e, err := projector.Slowest(ctx, t.projector, t.batches)
	return e.Seconds, e.Extrapolated, checkTime(e.Seconds, err)
}

func checkTime(seconds float64, err error) error {
	if err == nil && !(seconds >= time.Microsecond.Seconds() && seconds <= longestStep.Seconds()) {
		err = fmt.Errorf("the projector gave it %g s, and a step must take from a microsecond to an hour", seconds)
	}
	return err
}

// lengthen moves a batch on by so many steps like it.
func lengthen(batch model.Batch, steps int) {
	if steps == 0 {
		return
	}
	for i := range batch {
		batch[i].Context += steps * batch[i].Tokens
	}
}
