package scenario

import (
	"fmt"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
)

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
	between := last[n/2].Scheduled - first[n/2].Scheduled
	return late > growthRatio*early && late-early > growthPerSecond*between.Seconds()
}

// medianLatency is in seconds, and counts the wait behind a concurrency cap.
func medianLatency(requests []metrics.Request) float64 {
	latencies := lo.Map(requests, func(r metrics.Request, _ int) time.Duration { return r.End - r.Scheduled })
	slices.Sort(latencies)
	return latencies[len(latencies)/2].Seconds()
}
