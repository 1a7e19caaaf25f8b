package replay

import (
	"iter"
	"maps"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

// mostRecent bounds an engine's steps that are kept, and its requests. Of more, a sample is.
const mostRecent = 16384

// recent keeps each engine's latest steps and requests, so that a tally can be made of them at any time.
type recent struct {
	Seconds float64 // of step time that are kept
	engines map[int]*recentEngine
}

type recentEngine struct {
	seconds  stats.Sum // of all its steps
	steps    thinned[entry]
	requests thinned[requests.Request]
	past     grouping // of the scored steps that were let go
}

// A thinned list keeps one item for each spacing of their sizes, and so every item that is as large as that.
// The spacing grows until the list is short enough.
type thinned[T any] struct {
	kept          []weighted[T] // oldest first
	spacing, owed float64
}

type weighted[T any] struct {
	it          *T
	size, count float64 // its own size, and how many it stands for
}

// admit reports whether the next item is kept, and gives it the count of those that are not.
func (t *thinned[T]) admit(w *weighted[T]) bool {
	if w.size*w.count >= t.spacing {
		return true
	}
	t.owed += w.size * w.count
	if t.owed < t.spacing {
		return false
	}
	t.owed, w.count = t.owed-t.spacing, t.spacing/w.size
	return true
}

// add returns the place for an item, or nil if it is not kept.
func (t *thinned[T]) add(size float64) *T {
	if len(t.kept) >= mostRecent {
		t.spacing, t.owed = 2*lo.MeanBy(t.kept, func(w weighted[T]) float64 { return w.size * w.count }), 0
		t.kept = lo.FilterMap(t.kept, func(w weighted[T], _ int) (weighted[T], bool) {
			keep := t.admit(&w)
			return w, keep
		})
	}
	w := weighted[T]{size: size, count: 1}
	if !t.admit(&w) {
		return nil
	}
	w.it = new(T)
	t.kept = append(t.kept, w)
	return w.it
}

// all yields each item as often as it counts, and whether it is a repeat.
func (t *thinned[T]) all(yield func(*T, bool) bool) {
	owed := 0.5
	for _, w := range t.kept {
		repeat := false
		for owed += w.count; owed >= 1; owed, repeat = owed-1, true {
			if !yield(w.it, repeat) {
				return
			}
		}
	}
}

// Add keeps a step, and lets go of what is then too old.
func (r *recent) Add(s *entry) {
	e := r.engines[s.Engine]
	if e == nil {
		e = &recentEngine{}
		r.engines[s.Engine] = e
	}
	kept := e.steps.add(s.Actual + s.Pause)
	if kept != nil {
		s.priceAtPeak()
		*kept = *s
		kept.At, kept.Service.ITLs = e.seconds.Value(), slices.Clone(s.Service.ITLs)
	}
	e.seconds.Add(s.Actual)
	for len(e.steps.kept) > 1 && e.oldest().At+e.oldest().Actual/2 < e.seconds.Value()-r.Seconds {
		if e.oldest().Projected > 0 && s.Window == nil {
			e.past.groupOf(&e.oldest().step).add(&e.oldest().step)
		}
		e.steps.kept[0].it, e.steps.kept = nil, e.steps.kept[1:]
	}
	for len(e.requests.kept) > 0 && !e.holds(e.requests.kept[0].it) {
		e.requests.kept[0].it, e.requests.kept = nil, e.requests.kept[1:]
	}
}

func (e *recentEngine) oldest() *entry { return e.steps.kept[0].it }

func (e *recentEngine) holds(r *requests.Request) bool { return r.StepTime.End > e.oldest().At }

// AddRequest keeps a request whose last token came in one of the steps that are kept.
func (r *recent) AddRequest(request *requests.Request) {
	e := r.engines[request.Engine]
	if !e.holds(request) {
		return
	}
	kept := e.requests.add(1)
	if kept != nil {
		*kept = *request
	}
}

// Tally returns the open tally of what is kept, with the requests that are not yet done.
func (r *recent) Tally(maxRequests int, held iter.Seq[*requests.Request]) *tally {
	t := newTally(maxRequests)
	for _, number := range slices.Sorted(maps.Keys(r.engines)) {
		e := r.engines[number]
		t.engine(number).Speed.past = e.past.Groups
		t.Thinned = t.Thinned || e.steps.spacing > 0
		var s entry
		for kept := range e.steps.all {
			s = *kept
			t.Add(&s)
		}
		for request, repeat := range e.requests.all {
			if e.holds(request) {
				t.AddRequest(request, repeat)
			}
		}
	}
	for request := range held {
		if r.engines[request.Engine].holds(request) {
			t.AddRequest(request, false)
		}
	}
	return t
}
