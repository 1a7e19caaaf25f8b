package whatif

import (
	"context"
	"math"
	"strings"

	"stepcheck/projector/scenario"
	"stepcheck/projector/target"
)

const (
	// leastError is the error in step times that a range allows for at least. docs/whatif.md has the evidence.
	leastError = 0.02
	// A long log takes its ranges from the busiest stretch of so many requests, where a slower step matters most.
	stretchRequests = 1000
	longLog         = 4 * stretchRequests
)

// addRanges serves the requests again with every step faster, and slower, by the error to allow.
// A latency's range also reaches what it would be if it were as far off as the source's.
func (q Question) addRanges(ctx context.Context, o *Outcome, server scenario.Server, t target.Target, so *Answer) error {
	onSource := max(leastError, math.Abs(so.miss("mean_itl_ms").Or(0)))
	carried, caveat := q.Source.TransferError(t, server.Deployment)
	spread := 1 + math.Hypot(onSource, carried)
	o.caveat = caveat
	for key, value := range o.figures {
		miss := so.miss(key)
		if miss.Known && strings.HasSuffix(key, "_ms") {
			o.widen(key, value/(1+miss.Value))
		}
	}
	base := o.figures
	if len(q.Source.Traffic.Requests) > longLog {
		q.Source = q.Source.Busiest(stretchRequests)
		summary, err := q.run(ctx, server, t)
		if err != nil {
			return err
		}
		base = figuresOf(summary)
	}
	for _, factor := range []float64{1 / spread, spread} {
		summary, err := q.run(ctx, server.Scaled(factor), t)
		if err != nil {
			return err
		}
		for key, value := range figuresOf(summary) {
			o.widen(key, moved(key, o.figures[key], base[key], value))
		}
	}
	return nil
}

// moved returns a figure of the whole run, changed as that of a stretch of it changes from base to value.
func moved(key string, whole, base, value float64) float64 {
	switch {
	case key == "attainment_pct":
		return min(max(whole+value-base, 0), 100)
	case base == 0:
		return whole + value
	}
	return whole * value / base
}
