package load

import (
	"context"
	"fmt"
)

// Preload reads the trace now, for any number of workloads of up to so many requests; 0 reads it all.
func (o *Options) Preload(ctx context.Context, requests int) (err error) {
	*o, err = o.withStepLog(ctx)
	if err != nil || o.Trace == "" || o.loaded != nil {
		return err
	}
	whole := *o
	whole.Requests, whole.Duration = requests, 0
	if o.Overlong == "skip" { // how many rows that takes depends on the server
		whole.Requests = 0
	}
	o.loaded, err = loadTrace(ctx, whole)
	return err
}

// part returns what a workload with those options needs of a trace that was preloaded.
func (t *trace) part(o Options) (*trace, error) {
	part := &trace{opts: o, timed: t.timed, empty: t.empty, blockTokens: t.blockTokens, warnings: t.warnings}
	for _, r := range t.rows {
		if part.add(r) != nil {
			break // the run ends before this row
		}
		part.turns += len(r.later)
		part.usable += len(r.later)
	}
	if part.usable == 0 {
		return nil, errNoneFits(o.MaxModelLen)
	}
	return part, nil
}

// Traced reports whether the options ask for a trace's own times.
func (o Options) Traced() bool { return o.Arrival == traced }

// SetRate sets the mean rate of arrivals. A trace with its own times, which must be preloaded, is sped up to it.
func (o *Options) SetRate(rate float64) error {
	if !o.Traced() || o.loaded == nil {
		o.Rate = rate
		return nil
	}
	rows := o.loaded.rows
	span := rows[len(rows)-1].at
	if !o.loaded.timed || span == 0 {
		return fmt.Errorf("%s has no times to speed up; leave out --arrival trace", o.Trace)
	}
	o.Speed = rate * span / float64(len(rows)-1)
	return nil
}
