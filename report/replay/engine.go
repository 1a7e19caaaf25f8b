package replay

import (
	"fmt"
	"slices"
	"sort"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
)

// kvFullShare is the share of the KV cache from which it counts as full: the rest is too little for a prompt.
const kvFullShare = 0.97

// An engine is one stream of steps. All but Sizes, Speed and Waits count unscored steps too.
type engine struct {
	Number    int
	Name      string // of its replica, if the log has one
	Sizes     sizeClasses
	Timeline  timeline
	Overloads overloads
	Latency   latencies
	Speed     speed
	WaitS     float64   // for another engine that it runs in lockstep with
	Waits     top[step] // by that time

	Seconds                     stats.Sum
	PrefillTokens, DecodeTokens int
	Decodes                     int          // requests, summed over the steps
	Requests                    stats.Sketch // a step
	Queue                       stats.Sketch // a step, where known
	InFlight                    stats.Sketch // running and waiting, by time
	Preemptions                 int          // that the log states

	Drafts, DraftTokens, AcceptedTokens int // of the speculative decodes whose outcome is known

	Traffic *model.Traffic // nil unless the log has windows

	earlier, last step // the two latest steps
}

// String returns "Engine 3 (pod-b)".
func (e *engine) String() string {
	if e.Name == "" {
		return fmt.Sprint("Engine ", e.Number)
	}
	return fmt.Sprintf("Engine %d (%s)", e.Number, e.Name)
}

func (e *engine) add(s *entry, maxRequests int) {
	totals := &s.Service.Totals
	e.addLoad(s, maxRequests)
	e.PrefillTokens += totals.PrefillTokens
	e.DecodeTokens += totals.DecodeTokens
	e.Decodes += totals.Decodes
	e.Drafts += s.Service.Drafts
	e.DraftTokens += s.Service.DraftTokens
	e.AcceptedTokens += s.Service.AcceptedTokens
	if s.Projected > 0 {
		e.Sizes[s.Phase][stats.Octave(s.Size())].add(&s.step)
		e.Speed.add(s)
	}
	if s.Projected > 0 && s.Wait > 0 {
		seconds := s.Actual * s.Wait / s.Projected
		e.WaitS += seconds
		e.Waits.add(&s.step, seconds)
	}
	e.earlier, e.last = e.last, s.step
}

// addLoad counts what steps and windows both tell.
func (e *engine) addLoad(s *entry, maxRequests int) {
	e.Seconds.Add(s.Actual)
	e.Preemptions += s.Preemptions
	e.Requests.Add(float64(s.Requests), 1)
	if s.Queue.Known {
		e.Queue.Add(float64(s.Queue.Value), 1)
		e.InFlight.Add(float64(s.Queue.Value+s.Requests), s.Actual)
	}
	w := e.Timeline.period(s.At)
	w.addLoad(s, maxRequests)
	w.addService(s)
	e.Overloads.add(s, maxRequests)
}

// addLoad counts the work, and the signs that the engine had more than it could take.
func (w *period) addLoad(s *entry, maxRequests int) {
	if w.Steps == 0 {
		w.At, w.Start, w.First = s.At, s.Start, s.moment()
	}
	w.Steps++
	w.Seconds += s.Actual
	w.Requests += s.Requests
	w.Last, w.End = s.moment(), s.Service.End
	if s.Window == nil {
		w.Peak.merge(peak{Tokens: s.Tokens, Steps: 1, Seconds: s.Actual, prefillTokens: s.Service.Totals.PrefillTokens})
	}
	if s.Queue.Known {
		w.QueueSteps++
		w.Queue += s.Queue.Value
	}
	atLimit := maxRequests > 0 && s.Requests >= maxRequests
	if atLimit {
		w.AtLimit += s.Actual
	}
	if atLimit || s.Queue.Or(0) > 0 {
		w.Queued += s.Actual
	}
}

// addService counts the rest.
func (w *period) addService(s *entry) {
	if s.Logged.Known {
		w.Wall.Merge(wallSpan{Known: true, From: s.Logged.Value, To: s.Logged.Value + s.Actual})
	}
	if s.KVUsage.Known {
		w.KVSteps++
		w.KVUsage += s.KVUsage.Value
	}
	if s.KVUsage.Or(0) >= kvFullShare {
		w.KVFull += s.Actual
	}
	if s.Window != nil {
		w.addWindow(s)
		return
	}
	for _, itl := range s.Service.ITLs {
		w.ITLs += float64(itl.Count)
		w.ITLSeconds += itl.Seconds * float64(itl.Count)
		if itl.Seconds > w.LongestITL {
			w.LongestITL, w.LongestAt = itl.Seconds, s.Iteration
		}
	}
	if s.Projected > 0 {
		w.Scored.add(&s.step)
	}
}

const (
	stepPeriods   = 512
	windowPeriods = 2048       // since slowdowns are found in them: a quarter of an hour in two weeks
	firstWidth    = 1.0 / 1024 // seconds
)

// A timeline cuts an engine's step time into periods of equal width, which merge in pairs
// as the run grows. Idle time does not widen them, since most logs do not tell it.
type timeline struct {
	Periods []period // in order; none is empty
	Most    int      // of them
	width   float64
	end     float64 // of the last period
}

// A period sums the steps that start in a stretch of time.
type period struct {
	At             float64 // the engine's step time before it
	Start, End     float64 // on the run's clock
	First, Last    Moment
	Wall           wallSpan
	Steps          int
	Seconds        float64
	Requests       int     // summed over the steps
	QueueSteps     int     // steps whose queue is known
	Queue          int     // summed over those
	Queued         float64 // seconds with requests waiting, or with as many running as may
	AtLimit        float64 // seconds with as many running as may
	KVFull         float64 // seconds with the KV cache nearly full
	ITLs           float64
	ITLSeconds     float64 // their sum
	LongestITL     float64
	LongestAt      int     // the step that ended it
	KVSteps        int     // steps whose KV usage is known
	KVUsage        float64 // summed over those
	Prompt, Cached float64 // tokens, of windows that tell the prefix hits
	Prefilled      float64 // tokens, of windows
	Peak           peak
	Scored         cell
}

// period returns the period for the next step, which comes after that much step time.
func (t *timeline) period(at float64) *period {
	if at < t.end {
		return &t.Periods[len(t.Periods)-1]
	}
	t.Periods = append(t.Periods, period{At: at})
	t.width = max(t.width, firstWidth)
	for at >= t.width*float64(t.Most) {
		t.width *= 2
		t.Periods = regroup(t.Periods, t.width)
	}
	t.end = float64(int(at/t.width)+1) * t.width
	return &t.Periods[len(t.Periods)-1]
}

// regroup merges, in place, the periods that start in the same multiple of width.
func regroup(periods []period, width float64) []period {
	merged := periods[:1]
	for _, w := range periods[1:] {
		last := &merged[len(merged)-1]
		if int(last.At/width) == int(w.At/width) {
			last.Merge(&w)
		} else {
			merged = append(merged, w)
		}
	}
	return merged
}

// Coarse returns the timeline in at most n periods.
func (t *timeline) Coarse(n int) []period {
	width := t.width
	for t.end > width*float64(n) {
		width += t.width
	}
	return regroup(slices.Clone(t.Periods), width)
}

// Whole returns the timeline as one period.
func (t *timeline) Whole() period { return merged(t.Periods) }

// wholeOf sums the engines' timelines.
func wholeOf(engines []*engine) period {
	return merged(lo.Map(engines, func(e *engine, _ int) period { return e.Timeline.Whole() }))
}

// merged returns consecutive periods as one.
func merged(periods []period) (whole period) {
	for _, w := range periods {
		whole.Merge(&w)
	}
	return whole
}

// Merge adds a later period.
func (w *period) Merge(later *period) {
	if w.Steps == 0 {
		w.At, w.Start, w.First = later.At, later.Start, later.First
	}
	w.Last, w.End = later.Last, later.End
	w.Wall.Merge(later.Wall)
	w.Steps += later.Steps
	w.Seconds += later.Seconds
	w.Requests += later.Requests
	w.QueueSteps += later.QueueSteps
	w.Queue += later.Queue
	w.Queued += later.Queued
	w.AtLimit += later.AtLimit
	w.KVFull += later.KVFull
	w.ITLs += later.ITLs
	w.ITLSeconds += later.ITLSeconds
	if later.LongestITL > w.LongestITL {
		w.LongestITL, w.LongestAt = later.LongestITL, later.LongestAt
	}
	w.KVSteps += later.KVSteps
	w.KVUsage += later.KVUsage
	w.Prompt += later.Prompt
	w.Cached += later.Cached
	w.Prefilled += later.Prefilled
	w.Peak.merge(later.Peak)
	w.Scored.Merge(later.Scored)
}

// Clock returns the time on the run's clock at which the engine had run for that long.
func (t *timeline) Clock(at float64) float64 {
	w := t.Periods[max(sort.Search(len(t.Periods), func(i int) bool { return t.Periods[i].At > at })-1, 0)]
	return w.Start + (w.End-w.Start)*min((at-w.At)/w.Seconds, 1)
}

// MeanRequests returns the mean batch size.
func (w period) MeanRequests() float64 { return float64(w.Requests) / float64(w.Steps) }

// MeanQueue returns the mean number of waiting requests, or NaN if it is unknown.
func (w period) MeanQueue() float64 { return float64(w.Queue) / float64(w.QueueSteps) }

// Full returns the period's steps that hold exactly the budget.
func (w period) Full(budget int) peak {
	if w.Peak.Tokens != budget {
		return peak{}
	}
	return w.Peak
}

// A peak is the steps that hold the most tokens. Keeping it for every period lets the
// token budget be found after the fact.
type peak struct {
	Tokens  int // in each
	Steps   int
	Seconds float64

	prefillTokens int  // in the first
	varied        bool // others have another split into prefill and decode
}

func (p *peak) merge(other peak) {
	switch {
	case other.Tokens > p.Tokens:
		*p = other
	case other.Tokens == p.Tokens:
		p.Steps += other.Steps
		p.Seconds += other.Seconds
		p.varied = p.varied || other.varied || other.prefillTokens != p.prefillTokens
	}
}

// An extent is the least and the greatest of some values.
type extent[T int | float64] struct {
	Known    bool
	From, To T
}

func (e *extent[T]) add(v T) { e.Merge(extent[T]{true, v, v}) }

// Merge widens e to hold other.
func (e *extent[T]) Merge(other extent[T]) {
	switch {
	case !e.Known:
		*e = other
	case other.Known:
		e.From, e.To = min(e.From, other.From), max(e.To, other.To)
	}
}

// Range is for an extent of counts.
func (e extent[T]) Range() stats.Range { return stats.Range{Low: int(e.From), High: int(e.To)} }

// A wallSpan is a stretch of time on the log's clock.
type wallSpan = extent[float64]
