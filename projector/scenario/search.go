package scenario

// The search for the highest rate that meets an objective, and whether a run
// shows that its rate can be kept up.

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
)

// Bounds confine a search. Rates are in requests a second.
type Bounds struct {
	Lowest, Start, Highest float64
	Tolerance              float64 // the search ends when Missed is within this share of Met
}

// A Bracket holds the answer between two rates that were tried.
type Bracket struct {
	Met    float64 // the highest that met the objective; 0 if even Lowest did not
	Missed float64 // the lowest that did not; 0 if even Highest did
}

// Highest doubles or halves the rate until the answer changes, and then bisects. It takes
// it that a rate which misses the objective is not followed by one that meets it.
//
// The rates depend only on the bounds and on the answers so far, so a caller can resume a
// search by answering from what it has stored. After an error, the bracket is the one
// reached by then.
func Highest(bounds Bounds, meets func(rate float64) (bool, error)) (Bracket, error) {
	if !(0 < bounds.Lowest && bounds.Lowest <= bounds.Highest && bounds.Highest < math.Inf(1) && bounds.Tolerance > 0) {
		return Bracket{}, fmt.Errorf("cannot search from %g to %g requests a second with a tolerance of %g: "+
			"all three must be positive, and the lowest rate must come first", bounds.Lowest, bounds.Highest, bounds.Tolerance)
	}
	var b Bracket
	for rate := bounds.clamp(bounds.Start); rate > b.Met && (b.Missed == 0 || rate < b.Missed); rate = bounds.next(b) {
		met, err := meets(rate)
		if err != nil {
			return b, err
		}
		if met {
			b.Met = rate
		} else {
			b.Missed = rate
		}
	}
	return b, nil
}

// next returns a rate inside the bracket, or one of its ends if the search is over.
func (bounds Bounds) next(b Bracket) float64 {
	switch {
	case b.Missed == 0:
		return bounds.clamp(b.Met * 2)
	case b.Met == 0:
		return bounds.clamp(b.Missed / 2)
	case b.Missed <= b.Met*(1+bounds.Tolerance):
		return b.Met
	}
	return bounds.clamp(math.Sqrt(b.Met * b.Missed))
}

// clamp also rounds to three digits, since people read these rates and type them again.
func (bounds Bounds) clamp(rate float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(rate, 'g', 3, 64), 64)
	return min(max(rounded, bounds.Lowest), bounds.Highest)
}

// RoundDown cuts a positive rate to the three digits that a search's rates have.
func RoundDown(rate float64) float64 {
	text := strconv.FormatFloat(rate, 'e', 12, 64) // D.DDDDDDDDDDDDeXX
	cut, _ := strconv.ParseFloat(text[:4]+text[14:], 64)
	return cut
}

const (
	leastQuarter = 5 // requests; the median of fewer says little
	// A server that is offered k times its throughput adds k-1 seconds to the latency each
	// second. The ratio keeps chance differences among long requests from passing for that.
	growthPerSecond = 0.1
	growthRatio     = 1.5
)

// Unsteady warns of a run that is too short for its figures to be those of its rate, kept up.
func Unsteady(s *metrics.Summary) []model.Warning {
	const leastLatencies = 5
	latency := s.E2EL.Mean() / 1e3
	if s.Duration.Seconds() < leastLatencies*latency {
		return []model.Warning{{Kind: "unsteady", Message: fmt.Sprintf(
			"a request takes %.3g s of a run of %.3g s, which is too short to settle; raise --requests or --duration", latency, s.Duration.Seconds())}}
	}
	return nil
}

// Overloaded reports whether the latency grew through a run as it does behind a queue that
// has no end. The requests are in order of schedule.
func Overloaded(requests []metrics.Request) bool {
	n := len(requests) / 4
	if n < leastQuarter {
		return false
	}
	first, last := requests[:n], requests[len(requests)-n:]
	early, late := medianLatency(first), medianLatency(last)
	return grew(early, late, (last[n/2].Scheduled - first[n/2].Scheduled).Seconds())
}

// grew compares two latencies that are so many seconds apart.
func grew(early, late, between float64) bool {
	return late > growthRatio*early && late-early > growthPerSecond*between
}

// medianLatency is in seconds, and counts the wait behind a concurrency cap.
func medianLatency(requests []metrics.Request) float64 {
	latencies := lo.Map(requests, func(r metrics.Request, _ int) time.Duration { return r.End - r.Scheduled })
	slices.Sort(latencies)
	return latencies[len(latencies)/2].Seconds()
}
