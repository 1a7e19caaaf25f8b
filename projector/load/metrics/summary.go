package metrics

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// A Summary holds a run's figures. Latencies and tokens are those of the measured
// requests that succeeded. A figure that cannot be known is missing.
type Summary struct {
	Header  record.Header // of the first run, with the traffic of all
	Options Options
	Runs    int
	Ending  record.End // summed over the runs; add further Figures here

	// From and To are the first scheduled time and the last end. Duration is the time between
	// them, less any pause between merged runs.
	From, To time.Duration
	Duration time.Duration

	Completed, Failed, Interrupted, Warmups int
	Good                                    int       // completed within the objectives
	Failures                                []Failure // most frequent first

	InputTokens, OutputTokens, CachedTokens model.Optional[int64]

	TTFT, TPOT, ITL, E2EL          Distribution
	TTFTScheduled, E2ELScheduled   Distribution // from the scheduled time
	Wait                           Distribution // from scheduled to sent, of all requests
	Lag                            Distribution // the part of Wait that no cap explains
	PeakConcurrency                model.Optional[int64]
	PeakOutputRate, GapsPerRequest model.Optional[float64]

	ByTurn, ByReplica []Group // empty without conversations, and with one server

	Warnings []model.Warning

	Requests []Request         // in order of schedule
	Stride   int               // Requests has about one in so many; see [MostKept]
	Tokens   map[int64]float64 // output tokens in each second, or in longer periods of a very long run
}

// A Failure counts the requests that failed for one cause.
type Failure struct {
	Cause   record.Cause `json:"cause"`
	Count   int          `json:"count"`
	Example string       `json:"example"`

	first time.Duration // when that one was due
}

// Summary makes the figures of the records so far. It shares their memory, so it is
// valid until the next Add.
func (a *Accumulator) Summary() *Summary {
	a.flushTokens()
	sortBySchedule(a.requests)
	s := a.all.summary(a.opts)
	s.Runs, s.Warmups, s.Requests, s.Stride, s.Tokens = len(a.parts), a.warmups, a.requests, a.stride, a.tokens
	overlap := s.measureSpan(a.parts)
	s.describe(a.parts, overlap)
	a.waits.fill(s)
	s.ITL = a.gaps.distribution()
	if s.Stride == 1 {
		s.PeakConcurrency.Known = true
		for _, n := range s.InFlight() {
			s.PeakConcurrency.Value = max(s.PeakConcurrency.Value, int64(n))
		}
	}
	if s.TTFT.Count() > 0 {
		s.GapsPerRequest = model.Some(float64(s.ITL.Count()) / float64(s.TTFT.Count()))
		s.PeakOutputRate = model.Optional[float64]{Value: lo.Max(lo.Values(a.tokens)), Known: len(a.tokens) > 0 && s.OutputTokens.Known && a.period == 1}
	}
	s.ByTurn, s.ByReplica = s.groups(a.turns), s.groups(a.replicas)
	s.Warnings = append(judge(s, a, overlap), s.Ending.Warnings...)
	return s
}

// Count returns the number of measured requests.
func (s *Summary) Count() int { return s.Completed + s.Failed + s.Interrupted }

// sortBySchedule moves each request once, since they are large.
func sortBySchedule(requests []Request) {
	order := lo.Range(len(requests))
	slices.SortFunc(order, func(i, j int) int {
		x, y := &requests[i], &requests[j]
		if x.Scheduled != y.Scheduled {
			return cmp.Compare(x.Scheduled, y.Scheduled)
		}
		return cmp.Or(cmp.Compare(requests[i].ID, requests[j].ID), i-j)
	})
	for start := range order {
		if order[start] == start {
			continue
		}
		first, i := requests[start], start
		for order[i] != start {
			from := order[i]
			requests[i], order[i] = requests[from], i
			i = from
		}
		requests[i], order[i] = first, i
	}
}

// measureSpan finds the time that the runs cover, and reports whether all of them overlap.
func (s *Summary) measureSpan(parts []*part) (overlap bool) {
	parts = lo.Filter(parts, func(p *part, _ int) bool { return p.requests > 0 })
	slices.SortStableFunc(parts, func(p, q *part) int { return cmp.Compare(p.from, q.from) })
	overlap = true
	for i, p := range parts {
		if i == 0 {
			s.From, s.To = p.from, p.from
		}
		overlap = overlap && p.from <= s.To
		s.Duration += max(0, p.to-max(p.from, s.To))
		s.To = max(s.To, p.to)
	}
	return overlap
}

// describe joins the runs' headers and ends. Rates and caps add up if the runs were side by side.
func (s *Summary) describe(parts []*part, overlap bool) {
	s.Header = parts[0].header
	s.Header.Objectives = s.Options.Objective
	for i, p := range parts {
		t := &s.Header.Traffic
		if i > 0 && overlap {
			t.Rate, t.RampTo = t.Rate+p.header.Traffic.Rate, t.RampTo+p.header.Traffic.RampTo
			t.Concurrency += p.header.Traffic.Concurrency
		}
		s.Header.Simulated = s.Header.Simulated || p.header.Simulated
		if p.end == nil {
			continue
		}
		e := &s.Ending
		e.Clipped, e.Skipped, e.Empty = e.Clipped+p.end.Clipped, e.Skipped+p.end.Skipped, e.Empty+p.end.Empty
		e.Repeated, e.Unsent = e.Repeated+p.end.Repeated, e.Unsent+p.end.Unsent
		e.Abandoned, e.Warnings = e.Abandoned+p.end.Abandoned, append(e.Warnings, p.end.Warnings...)
		e.Interrupted, e.ClientCPU = e.Interrupted || p.end.Interrupted, max(e.ClientCPU, p.end.ClientCPU)
		if len(parts) == 1 { // there is no telling how such figures combine
			e.Figures, e.Server = slices.Clone(p.end.Figures), p.end.Server
		}
	}
}

// InFlight yields each time at which the number of requests in flight changes, and the new
// number, which is an estimate where Requests is a sample.
func (s *Summary) InFlight() iter.Seq2[time.Duration, int] {
	starts, ends := make([]time.Duration, len(s.Requests)), make([]time.Duration, len(s.Requests))
	for i := range s.Requests {
		r := &s.Requests[i]
		starts[i], ends[i] = r.Sent, max(r.End, r.Sent+1)
	}
	slices.Sort(starts)
	slices.Sort(ends)
	return func(yield func(time.Duration, int) bool) {
		for started, ended := 0, 0; ended < len(ends); {
			at := ends[ended]
			if started < len(starts) && starts[started] < at {
				at = starts[started]
				started++
			} else {
				ended++
			}
			if !yield(at, (started-ended)*s.Stride) {
				return
			}
		}
	}
}

// Window returns the wall-clock times between which the measured requests ran.
func (s *Summary) Window() (from, to time.Time) {
	return s.Header.Start.Add(s.From), s.Header.Start.Add(s.To)
}

// RequestRate returns the completed requests a second.
func (s *Summary) RequestRate() model.Optional[float64] {
	return s.perSecond(model.Some(int64(s.Completed)))
}

// OutputRate returns the output tokens a second.
func (s *Summary) OutputRate() model.Optional[float64] { return s.perSecond(s.OutputTokens) }

// TokenRate returns the input and output tokens a second.
func (s *Summary) TokenRate() model.Optional[float64] {
	return s.perSecond(model.Optional[int64]{
		Value: s.InputTokens.Value + s.OutputTokens.Value, Known: s.InputTokens.Known && s.OutputTokens.Known})
}

// Goodput returns the good requests a second, if there are objectives.
func (s *Summary) Goodput() model.Optional[float64] {
	return s.perSecond(model.Optional[int64]{Value: int64(s.Good), Known: !s.Options.Objective.IsZero()})
}

// Attainment returns the percentage of requests that were good, if there are objectives.
// Those that failed, or were due but never sent, count against it.
func (s *Summary) Attainment() model.Optional[float64] {
	all := s.Completed + s.Failed + s.Ending.Unsent
	if all == 0 || s.Options.Objective.IsZero() {
		return model.Optional[float64]{}
	}
	return model.Some(100 * float64(s.Good) / float64(all))
}

// Meets reports whether at least pct percent of the requests were good.
func (s *Summary) Meets(pct float64) bool { return s.Attainment().Or(-1) >= pct }

func (s *Summary) perSecond(n model.Optional[int64]) model.Optional[float64] {
	if !n.Known || s.Duration <= 0 {
		return model.Optional[float64]{}
	}
	return model.Some(float64(n.Value) / s.Duration.Seconds())
}
