package metrics

import (
	"iter"
	"slices"
	"time"

	"stepcheck/model"
)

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
