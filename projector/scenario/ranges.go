package scenario

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"stepcheck/model/human"
)

// RateRange returns the range of a highest rate, or nil if the server has no margin. It searches again
// with every step slower, and faster, by that margin, and with the rest of TTFT's taken from its limit.
// The lower end is 0 if the SLO is then never met.
//
// Only the ratios of those searches count, so their runs are short, and the server may be one of so many equal parts.
func RateRange(ctx context.Context, server Server, job Job, rate float64, parts int) (_ *[2]float64, err error) {
	margin := server.Margin
	if margin.Time == 0 {
		return nil, nil
	}
	job.NoITL, job.Workload.Requests = true, min(job.Workload.Requests, trialRequests/2)
	find := func(steps, ttft, guess float64) float64 {
		job := job
		job.Figures.Objective.TTFT = time.Duration(float64(job.Figures.Objective.TTFT) * steps / ttft)
		found, failed := FindCapacity(ctx, server.Scaled(steps), job, Hint{Rate: guess, OffPct: 6, WithinPct: 3})
		err = cmp.Or(err, failed)
		return found.Rate.Value
	}
	ttft := max(margin.TTFT, margin.Time)
	base := cmp.Or(find(1, 1, rate/float64(parts)), rate/float64(parts))
	low, high := find(margin.Time, ttft, base/ttft), find(1/margin.Time, 1/ttft, base*margin.Time)
	return &[2]float64{RoundDown(rate * min(low/base, 1)), RoundDown(rate * max(high/base, 1))}, err
}

// FormatRange returns "5.77 to 9.15".
func FormatRange(rates *[2]float64) string {
	if rates == nil {
		return human.Missing
	}
	return fmt.Sprintf("%g to %g", rates[0], rates[1])
}
