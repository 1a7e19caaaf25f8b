package metrics

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sort"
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

	Warnings model.Warnings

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

// A Group is the requests of one turn, or of one replica.
type Group struct {
	Number   int // from 1
	*Summary     // with their counts, tokens and TTFT, TPOT and E2EL, over the whole run's duration
}

func newSummary(o Options) *Summary {
	return &Summary{Options: o, Stride: 1, InputTokens: model.Some[int64](0), OutputTokens: model.Some[int64](0)}
}

func (s *Summary) add(r *Request, exact bool) {
	if r.Cause != "" {
		s.addFailure(r)
		return
	}
	s.Completed++
	if r.Good {
		s.Good++
	}
	// A total is missing unless every request has its count. But vLLM leaves out cached tokens where there are none.
	s.InputTokens = model.Optional[int64]{Value: s.InputTokens.Value + int64(r.PromptTokens.Value), Known: s.InputTokens.Known && r.PromptTokens.Known}
	s.OutputTokens = model.Optional[int64]{Value: s.OutputTokens.Value + int64(r.OutputTokens.Value), Known: s.OutputTokens.Known && r.OutputTokens.Known}
	s.CachedTokens = model.Optional[int64]{Value: s.CachedTokens.Value + int64(r.CachedTokens.Value), Known: s.CachedTokens.Known || r.CachedTokens.Known}
	s.E2EL.add(r.End-r.Sent, exact)
	if r.TTFT.Known {
		s.TTFT.add(r.TTFT.Value, exact)
	}
	if r.TPOT.Known {
		s.TPOT.add(r.TPOT.Value, exact)
	}
}

func (s *Summary) addFailure(r *Request) {
	if !r.Failed() {
		s.Interrupted++
		return
	}
	at := slices.IndexFunc(s.Failures, func(f Failure) bool { return f.Cause == r.Cause })
	if at < 0 {
		at, s.Failures = len(s.Failures), append(s.Failures, Failure{Cause: r.Cause, first: math.MaxInt64})
	}
	f := &s.Failures[at]
	if r.Scheduled < f.first {
		f.Example, f.first = r.Error, r.Scheduled
	}
	s.Failed, f.Count = s.Failed+1, f.Count+1
}

// addWaits adds the times that count from the schedule.
func (s *Summary) addWaits(r *Request, exact bool) {
	s.Wait.add(r.Wait(), exact)
	s.Lag.add(r.Lag(), exact)
	if r.TTFT.Known {
		s.TTFTScheduled.add(r.Wait()+r.TTFT.Value, exact)
	}
	if r.Cause == "" {
		s.E2ELScheduled.add(r.End-r.Scheduled, exact)
	}
}

// sealed returns a copy whose figures can be read.
func (s *Summary) sealed() *Summary {
	c := *s
	for _, l := range c.allLatencies() {
		l.seal()
	}
	slices.SortStableFunc(c.Failures, func(x, y Failure) int { return cmp.Or(y.Count-x.Count, cmp.Compare(x.first, y.first)) })
	return &c
}

// Summary makes the figures of the records so far. It shares their memory, so it is valid until the next Add.
func (a *Accumulator) Summary() *Summary {
	a.flushTokens()
	s := a.all.sealed()
	sort.Slice(s.Requests, func(i, j int) bool { // which copies less than slices.SortFunc, and requests are large
		x, y := &s.Requests[i], &s.Requests[j]
		return x.Scheduled < y.Scheduled || x.Scheduled == y.Scheduled && x.ID < y.ID
	})
	overlap := s.measureSpan(a.parts)
	s.describe(a.parts, overlap)
	if s.Stride == 1 {
		s.PeakConcurrency = model.Some(mostInFlight(s.Requests))
	}
	if s.TTFT.Count() > 0 {
		s.GapsPerRequest = model.Some(float64(s.ITL.Count()) / float64(s.TTFT.Count()))
		s.PeakOutputRate = model.Optional[float64]{Value: lo.Max(lo.Values(s.Tokens)), Known: len(s.Tokens) > 0 && s.OutputTokens.Known && a.period == 1}
	}
	s.ByTurn, s.ByReplica = s.groups(a.turns), s.groups(a.replicas)
	s.judgeRuns(a.parts, overlap)
	s.judgeClient(a.oddities)
	s.judgeWorkload(a.oddities)
	s.Warnings = append(s.Warnings, s.Ending.Warnings...)
	return s
}

func (s *Summary) groups(byNumber map[int]*Summary) (groups []Group) {
	for _, n := range slices.Sorted(maps.Keys(byNumber)) {
		g := byNumber[n].sealed()
		g.Duration, g.CachedTokens.Known = s.Duration, s.CachedTokens.Known
		groups = append(groups, Group{n, g})
	}
	return groups
}

// Count returns the number of measured requests.
func (s *Summary) Count() int { return s.Completed + s.Failed + s.Interrupted }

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
	s.Header, s.Runs = parts[0].header, len(parts)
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

func mostInFlight(requests []Request) int64 {
	starts, ends := make([]time.Duration, len(requests)), make([]time.Duration, len(requests))
	for i := range requests {
		starts[i], ends[i] = requests[i].Sent, max(requests[i].End, requests[i].Sent+1)
	}
	slices.Sort(starts)
	slices.Sort(ends)
	most, ended := 0, 0
	for started, at := range starts {
		for ends[ended] <= at {
			ended++
		}
		most = max(most, started+1-ended)
	}
	return int64(most)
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
