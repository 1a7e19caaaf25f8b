package requests

import (
	"cmp"
	"slices"
)

// mostWaiting bounds the arrivals that are held for one engine, whatever its log claims.
const mostWaiting = 1 << 20

// A queue holds the arrivals of the requests that have not yet run, oldest first.
type queue []arrival

// An arrival lies between the starts of two steps.
type arrival struct {
	after, by float64
	early     bool // it was already waiting when a log began in the middle of a run
}

// remove drops the entry that a request made by going back to the queue at that time.
func (q *queue) remove(at float64) {
	i, _ := slices.BinarySearchFunc(*q, at, func(a arrival, at float64) int { return cmp.Compare(a.by, at) })
	if i < len(*q) {
		*q = slices.Delete(*q, i, i+1)
	}
}

// recordArrivals gives the step's new requests the arrivals that the log states. logged is
// the step's start on the log's clock.
func (e *engine) recordArrivals(logged float64) {
	for _, a := range e.step.Arrivals {
		r := e.byID[a.ID]
		if r != nil && r.Steps == 1 {
			r.Arrival = r.Start - max(logged-a.At, 0)
			r.ArrivedAfter, r.ArrivalFrom, r.CutAtStart = r.Arrival, Recorded, false
		}
	}
}

// inferArrivals gives the step's new requests their arrivals from the queue. That is counted
// after scheduling, so it grew by the arrivals less the requests that were admitted.
func (e *engine) inferArrivals() {
	latest := arrival{after: e.previousStart.wall, by: e.start.wall}
	latest.early = e.steps == 1 && slices.ContainsFunc(e.admitted, func(r *state) bool { return r.CutAtStart })
	if e.idled() {
		latest.after = latest.by
	}
	for len(e.waiting) < min(e.step.Queue.Value, mostWaiting)+len(e.admitted) {
		e.waiting = append(e.waiting, latest)
	}
	for i, r := range e.admitted {
		r.ArrivedAfter, r.Arrival, r.ArrivalFrom = e.waiting[i].after, e.waiting[i].by, Queue
		r.CutAtStart = r.CutAtStart || e.waiting[i].early
	}
	e.waiting = e.waiting[len(e.admitted):]
	e.waiting = e.waiting[:min(len(e.waiting), max(e.step.Queue.Value, 0))] // the others were cancelled
}

// idled reports whether the engine had nothing to run before this step, which then began on an arrival.
func (e *engine) idled() bool {
	return len(e.admitted) == len(e.step.IDs) && e.start.wall-e.previous.wall > e.previous.wall-e.previousStart.wall
}
