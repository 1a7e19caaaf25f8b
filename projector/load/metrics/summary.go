package metrics

import (
	"cmp"
	"iter"
	"maps"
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
	PeakConcurrency                int
	PeakOutputRate, GapsPerRequest model.Optional[float64]

	ByTurn, ByReplica []Group // empty without conversations, and with one server

	Warnings []model.Warning

	Requests []Request         // in order of schedule
	Tokens   map[int64]float64 // output tokens in each second
}

// A Failure counts the requests that failed for one cause.
type Failure struct {
	Cause   record.Cause `json:"cause"`
	Count   int          `json:"count"`
	Example string       `json:"example"`
}

// Summary makes the figures of the records so far. It shares their memory, so it is
// valid until the next Add.
func (a *Accumulator) Summary() *Summary {
	a.flushTokens()
	sortBySchedule(a.requests)
	s := &Summary{Options: a.opts, Runs: len(a.parts), Warmups: a.warmups, Requests: a.requests, Tokens: a.tokens}
	overlap := s.measureSpan(len(a.parts))
	s.describe(a.parts, overlap)
	s.count()
	s.sumTokens()
	s.measureLatency()
	s.ITL = a.gaps.distribution()
	s.PeakConcurrency = peakOf(s.InFlight())
	if len(a.tokens) > 0 && s.OutputTokens.Known && s.TTFT.Count() > 0 {
		s.PeakOutputRate = model.Some(slices.Max(slices.Collect(maps.Values(a.tokens))))
	}
	n := s.TTFT.Count()
	if n > 0 {
		s.GapsPerRequest = model.Some(float64(s.ITL.Count()) / float64(n))
	}
	s.ByTurn = s.groups(func(r *Request) int { return r.Turn })
	s.ByReplica = s.groups(func(r *Request) int { return r.Replica })
	s.Warnings = append(judge(s, a.parts, overlap), s.Ending.Warnings...)
	return s
}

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
func (s *Summary) measureSpan(parts int) (overlap bool) {
	type span struct{ from, to time.Duration }
	var spans []span // in order of start, as the requests are
	index := make([]int, parts)
	for i := range s.Requests {
		r := &s.Requests[i]
		if index[r.part] == 0 {
			spans = append(spans, span{r.Scheduled, r.End})
			index[r.part] = len(spans)
		}
		at := &spans[index[r.part]-1]
		at.to = max(at.to, r.End)
	}
	if len(spans) == 0 {
		return true
	}
	s.From, s.To, overlap = spans[0].from, spans[0].from, true
	for _, next := range spans {
		overlap = overlap && next.from <= s.To
		s.Duration += max(0, next.to-max(next.from, s.To))
		s.To = max(s.To, next.to)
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

func (s *Summary) count() {
	for i := range s.Requests {
		switch r := &s.Requests[i]; r.Cause {
		case "":
			s.Completed++
			if r.Good {
				s.Good++
			}
		case record.Interrupted:
			s.Interrupted++
		default:
			s.Failed++
			at := slices.IndexFunc(s.Failures, func(f Failure) bool { return f.Cause == r.Cause })
			if at < 0 {
				at, s.Failures = len(s.Failures), append(s.Failures, Failure{Cause: r.Cause, Example: r.Error})
			}
			s.Failures[at].Count++
		}
	}
	slices.SortStableFunc(s.Failures, func(x, y Failure) int { return y.Count - x.Count })
}

// succeeded yields the requests that succeeded.
func (s *Summary) succeeded(yield func(*Request) bool) {
	for i := range s.Requests {
		if s.Requests[i].Cause == "" && !yield(&s.Requests[i]) {
			return
		}
	}
}

// sumTokens leaves a total missing unless every request has its count.
func (s *Summary) sumTokens() {
	add := func(total *model.Optional[int64], n model.Optional[int]) {
		total.Value, total.Known = total.Value+int64(n.Value), total.Known && n.Known
	}
	s.InputTokens.Known, s.OutputTokens.Known = true, true
	for r := range s.succeeded {
		add(&s.InputTokens, r.PromptTokens)
		add(&s.OutputTokens, r.OutputTokens)
		if r.CachedTokens.Known { // vLLM leaves it out where it is zero
			s.CachedTokens = model.Some(s.CachedTokens.Value + int64(r.CachedTokens.Value))
		}
	}
}

func (s *Summary) measureLatency() {
	of := func(value func(r *Request) (time.Duration, bool)) Distribution {
		times := make([]time.Duration, 0, len(s.Requests))
		for i := range s.Requests {
			t, ok := value(&s.Requests[i])
			if ok {
				times = append(times, t)
			}
		}
		return distributionOf(times)
	}
	s.TTFT = of(func(r *Request) (time.Duration, bool) { return r.TTFT.Value, r.TTFT.Known })
	s.TPOT = of(func(r *Request) (time.Duration, bool) { return r.TPOT.Value, r.TPOT.Known })
	s.E2EL = of(func(r *Request) (time.Duration, bool) { return r.End - r.Sent, r.Cause == "" })
	s.Wait = of(func(r *Request) (time.Duration, bool) { return r.Wait(), true })
	if s.Wait.Percentile(0) == 0 && s.Wait.Percentile(100) == 0 { // as in a simulation without a cap
		s.TTFTScheduled, s.E2ELScheduled, s.Lag = s.TTFT, s.E2EL, s.Wait
		return
	}
	s.TTFTScheduled = of(func(r *Request) (time.Duration, bool) { return r.Wait() + r.TTFT.Value, r.TTFT.Known })
	s.E2ELScheduled = of(func(r *Request) (time.Duration, bool) { return r.End - r.Scheduled, r.Cause == "" })
	s.Lag = of(func(r *Request) (time.Duration, bool) { return r.Lag(), true })
}

// InFlight yields each time at which the number of requests in flight changes, and the new number.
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
			if !yield(at, started-ended) {
				return
			}
		}
	}
}

func peakOf(levels iter.Seq2[time.Duration, int]) (peak int) {
	for _, n := range levels {
		peak = max(peak, n)
	}
	return peak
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
