package load

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// Limits, far above real use, so that a job which could never finish is refused at once.
const (
	// maxRequests is more than a week of a public cloud's trace. The figures of as many take gigabytes.
	maxRequests = 30_000_000
	// maxOutputTokens would take the largest cluster days, and its simulation weeks.
	maxOutputTokens = 100e9
	// slowRequest is what a request of a closed loop is taken to last, to count them in advance.
	slowRequest = 10 * time.Second

	longestRun     = 5 * 365 * 24 * time.Hour
	longestRunText = "the limit of 5 years"
)

var errManyRequests = fmt.Errorf("the run has more than the limit of %d million requests", maxRequests/1_000_000)

// checkSize refuses a run of too many requests, or one that lasts too long.
func (o Options) checkSize() error {
	requests, lasts := float64(o.Requests), o.Duration.Seconds()
	if lasts > 0 && (o.Rate > 0 || o.Concurrency > 0 && o.Trace == "") {
		perSecond := cmp.Or(max(o.Rate, o.RampTo), float64(o.Concurrency)/slowRequest.Seconds())
		requests = min(cmp.Or(requests, math.Inf(1)), perSecond*lasts*max(o.Turns.average(), 1))
	}
	if lasts == 0 && o.Rate > 0 {
		lasts = cmp.Or(requests, defaultRequests) / max(o.Rate, o.RampTo)
	}
	lasts = max(lasts, o.Think.average().Seconds()*(o.Turns.average()-1))
	switch {
	case max(requests, float64(o.Warmup)) > maxRequests:
		return fmt.Errorf("%w; lower --requests, --warmup, --duration or --rate", errManyRequests)
	case requests*o.OutputTokens.average() > maxOutputTokens:
		return fmt.Errorf("the run has more than the limit of %g billion output tokens; lower --requests or --output-tokens", maxOutputTokens/1e9)
	case lasts > longestRun.Seconds():
		return fmt.Errorf("the run would last longer than %s; see --duration, --rate and --think", longestRunText)
	}
	return nil
}
