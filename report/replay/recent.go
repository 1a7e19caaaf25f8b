package replay

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

// recent keeps each engine's latest steps and requests, so that a Tally can be made of them at any time.
type recent struct {
	Seconds float64 // of step time that are kept
	engines map[int]*recentEngine
}

type recentEngine struct {
	seconds  stats.Sum // of all its steps
	steps    []entry   // oldest first
	requests []requests.Request
	past     grouping // of the scored steps that were let go
}

// Add keeps a step, and lets go of what is then too old.
func (r *recent) Add(s *entry) {
	e := r.engines[s.Engine]
	if e == nil {
		e = &recentEngine{}
		r.engines[s.Engine] = e
	}
	s.priceAtPeak()
	kept := *s
	kept.At, kept.Service.ITLs = e.seconds.Value(), slices.Clone(s.Service.ITLs)
	e.seconds.Add(s.Actual)
	e.steps = append(e.steps, kept)
	for len(e.steps) > 1 && e.steps[0].At+e.steps[0].Actual/2 < e.seconds.Value()-r.Seconds {
		e.dropOldest()
	}
	for len(e.requests) > 0 && !e.holds(&e.requests[0]) {
		e.requests = e.requests[1:]
	}
}

func (e *recentEngine) dropOldest() {
	s := &e.steps[0].step
	if s.Projected > 0 {
		e.past.groupOf(s).add(s)
	}
	e.steps = e.steps[1:]
}

func (e *recentEngine) holds(r *requests.Request) bool { return r.StepTime.End > e.steps[0].At }

// AddRequest keeps a request whose last token came in one of the steps that are kept.
func (r *recent) AddRequest(request *requests.Request) {
	e := r.engines[request.Engine]
	if e.holds(request) {
		e.requests = append(e.requests, *request)
	}
}

// tally returns the open tally of what is kept, with the requests that are not yet done.
func (r *recent) Tally(maxRequests int, held iter.Seq[*requests.Request]) *tally {
	var steps []*entry
	for _, e := range r.engines {
		for i := range e.steps {
			steps = append(steps, &e.steps[i])
		}
	}
	slices.SortFunc(steps, func(a, b *entry) int { return cmp.Compare(a.Iteration, b.Iteration) })
	t := newTally(maxRequests)
	for number, e := range r.engines {
		t.engine(number).Speed.past = e.past.Groups
	}
	for _, s := range steps {
		entry := *s
		t.Add(&entry)
	}
	for _, number := range slices.Sorted(maps.Keys(r.engines)) {
		e := r.engines[number]
		for i := range e.requests {
			if e.holds(&e.requests[i]) {
				t.AddRequest(&e.requests[i])
			}
		}
	}
	for request := range held {
		if r.engines[request.Engine].holds(request) {
			t.AddRequest(request)
		}
	}
	return t
}
