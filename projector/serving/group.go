package serving

import (
	"context"
	"errors"
	"math"
	"sort"
	"time"
)

const never = time.Duration(math.MaxInt64)

// A group is engines that step together in a cluster's time.
type group struct {
	timer
	replica       int // in the cluster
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
	times := g.endTimes(layout.Tally != nil)
	stretch, end := times[:len(times)-1], times[len(times)-1:]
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

// endTimes returns the ends of all the steps that were begun, or else only of the last two.
func (g *group) endTimes(all bool) []time.Duration {
	first := max(0, g.steps-2)
	if all {
		first = 0
	}
	g.times = g.times[:0]
	for step := first; step < g.steps-1; step++ {
		g.times = append(g.times, g.end(step))
	}
	g.times = append(g.times, g.due)
	return g.times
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
	before, tokens := r.latest, r.gain(r.outputs-1)
	r.latest = at[0]
	if r.outputs == 1 {
		r.first, before = at[0], -1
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
