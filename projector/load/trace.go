package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"stepcheck/model"
)

// A trace is the rows of a file that a run may need, in order of time.
type trace struct {
	rows        []row
	timed       bool
	blocks      bool // rows name their prefixes
	usable      int  // rows that will not be skipped as too long
	empty       int  // rows left out for having no prompt or no output
	blockTokens int  // that one of a row's blocks stands for
	warnings    []model.Warning

	opts      Options
	scattered bool // a row that the run needs may come anywhere, so the file is read to its end
	turns     int  // that follow a first one
}

type row struct {
	at             float64 // seconds; from the first row, once the trace is loaded
	prompt, output int32
	blocks         []uint64
	prefix         []Part // in place of blocks, which all have one size
	later          []Turn // the further rows of its session
	group          int
}

// A Row is a request of a trace that is already in memory.
type Row struct {
	At             float64 // seconds
	Prompt, Output int
	Prefix         []Part // the leading tokens that other prompts may have too, which may reach into the output
	Group          int    // from 1, if it begins as some other rows do
	Later          []Turn // of its conversation
	Cut            bool   // a log shows only a part of it

	end float64 // of its last turn in that log
}

// fromRows returns the trace of o.Rows, which must be in order of time.
func fromRows(o Options) (*trace, error) {
	t := &trace{opts: o, timed: true, warnings: o.warnings}
	return t.fill(len(o.Rows), func(i int) row {
		r := &o.Rows[i]
		return row{at: r.At - o.Rows[0].At, prompt: int32(r.Prompt), output: int32(r.Output), prefix: r.Prefix, later: r.Later, group: r.Group}
	})
}

// fill takes as many of n rows as the run needs, with their later turns.
func (t *trace) fill(n int, nth func(int) row) (*trace, error) {
	for i := range n {
		r := nth(i)
		if t.add(r) != nil {
			break // the run ends before this row
		}
		t.turns, t.usable = t.turns+len(r.later), t.usable+len(r.later)
	}
	if t.usable == 0 {
		return nil, errNoneFits(t.opts.MaxModelLen)
	}
	return t, nil
}

// errEnough stops the reading of a long trace.
var errEnough = errors.New("enough rows")

func loadTrace(ctx context.Context, o Options) (*trace, error) {
	if o.loaded != nil {
		return o.loaded.part(o)
	}
	if len(o.Rows) > 0 {
		return fromRows(o)
	}
	t := &trace{opts: o}
	return t, t.read(ctx)
}

func (t *trace) warn(message string) {
	t.warnings = append(t.warnings, model.Warning{Kind: "trace", Message: filepath.Base(t.opts.Trace) + ": " + message})
}

// finish puts the rows in order of time, from 0.
func (t *trace) finish() error {
	switch {
	case len(t.rows) == 0:
		return errors.New("the trace holds no request with a prompt and an output")
	case t.usable == 0:
		return errNoneFits(t.opts.MaxModelLen)
	}
	slices.SortStableFunc(t.rows, func(a, b row) int { return cmp.Compare(a.at, b.at) })
	first := t.rows[0].at
	for i := range t.rows {
		t.rows[i].at -= first
	}
	span := t.rows[len(t.rows)-1].at / cmp.Or(t.opts.Speed, 1)
	if span > longestRun.Seconds() && t.opts.arrival(t.timed) == traced {
		return fmt.Errorf("its times span %.3g s, which is over %s; if they are not seconds, give --trace-map unit=ms, us or ns", span, longestRunText)
	}
	return nil
}

// add takes the next row, or returns errEnough if the run will end before it.
func (t *trace) add(r row) error {
	n := len(t.rows)
	if n > 0 {
		t.scattered = t.scattered || r.at < t.rows[n-1].at
		if !t.scattered && t.ended(r.at-t.rows[0].at) {
			return errEnough
		}
	}
	o := t.opts
	if r.prompt == 0 || r.output == 0 && o.OutputTokens.IsZero() {
		t.empty++
		return nil
	}
	t.rows, t.blocks = append(t.rows, r), t.blocks || len(r.blocks)+len(r.prefix) > 0
	output := cmp.Or(o.OutputTokens.low, int(r.output))
	if o.Overlong != "skip" || o.MaxModelLen == 0 || int(r.prompt)+output <= o.MaxModelLen {
		t.usable++
	}
	return t.checkSize()
}

// addTurn adds a later turn to the row that starts its conversation.
func (t *trace) addTurn(first *row, turn Turn) error {
	switch {
	case turn.Tokens == 0 || turn.OutputTokens == 0 && t.opts.OutputTokens.IsZero():
		t.empty++
		return nil
	case len(first.later) >= maxTurns:
		return fmt.Errorf("a session has more than the limit of %d turns", maxTurns)
	}
	first.later = append(first.later, turn)
	t.turns++
	t.usable++
	return t.checkSize()
}

func (t *trace) checkSize() error {
	if len(t.rows)+t.turns > maxRequests {
		return fmt.Errorf("%w; play a part with --requests or --duration", errManyRequests)
	}
	return nil
}

// ended reports whether the run is over by that second of the trace.
func (t *trace) ended(second float64) bool {
	o := t.opts
	return o.Requests > 0 && t.usable >= o.Requests ||
		o.Duration > 0 && o.arrival(t.timed) == traced && second/cmp.Or(o.Speed, 1) >= o.Duration.Seconds()
}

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
	return part.fill(len(t.rows), func(i int) row { return t.rows[i] })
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
