package report

import (
	"math"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/requests"
)

// ClientTimes are what a client measured of a request that succeeded.
type ClientTimes struct {
	TTFT         model.Optional[time.Duration] // missing if the reply was not streamed
	E2EL         time.Duration
	OutputTokens model.Optional[int]
}

// joinClient makes a request's wait all of the client's time that its steps do not account for.
// Only durations are compared, so the two clocks need not agree.
func (b *Builder) joinClient(r *requests.Request) {
	if b.options.Client == nil {
		return
	}
	times, found := b.options.Client(r.ID)
	if !found {
		return
	}
	b.joined++
	r.CutAtEnd = r.CutAtEnd && r.Output < times.OutputTokens.Or(math.MaxInt)
	switch {
	case times.TTFT.Known:
		r.Arrival = min(r.FirstToken-times.TTFT.Value.Seconds(), r.Start)
	case !r.CutAtEnd:
		r.Arrival = min(r.End-times.E2EL.Seconds(), r.Start)
	default:
		return
	}
	r.ArrivalFrom = fromClient
}

const fromClient requests.Evidence = "client"
