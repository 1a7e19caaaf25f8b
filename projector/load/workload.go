// Package load decides which requests a run sends, and when. It keeps no clock
// and builds no prompt, so a simulator can play it in virtual time.
//
// Times, prompt lengths and output lengths each have a random stream of their own,
// so changing one leaves the others as they were. What the prompts hold depends on
// a salt as well, which is fresh for each run.
package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// Setup is what a workload needs besides the user's options. All of it is optional.
type Setup struct {
	MaxLength     int    // the model's own limit, used without --max-model-len
	Source        Source // real prompts
	TextOverhead  int    // tokens that the server adds to a text of the Source
	TurnOverhead  int    // and to each later turn of one
	DefaultOutput int    // the output's length where nothing else gives one, in place of 128
	// Salt makes the prompts differ from those of other runs. Workers that are to share
	// prefixes share it. Under --same-prompts it is ignored.
	Salt uint64
	// Worker sets apart the times, lengths and prompts of the workers of one test.
	Worker int
	// Endless drops the default count and a trace's times, for a caller that paces and
	// stops the requests itself.
	Endless bool
}

// A Workload yields requests in order of time. It is not safe for concurrent use.
type Workload struct {
	opts     Options
	setup    Setup
	arrival  string
	trace    *trace
	pacer    *pacer
	oneLap   bool // the workload ends with the trace, not at a count
	warmup   bool
	sessions bool // the trace has conversations

	prompts, outputs, groups, turns, pauses *rand.Rand
	prefixSalt, promptSalt                  uint64

	yielded       int // with the turns that follow those yielded
	drawn         int // first turns, yielded or skipped
	conversations int
	changes       record.Changes
}

// The random streams.
const (
	timeStream = iota
	promptStream
	outputStream
	groupStream
	traceStream
	warmupStream
	turnStream
	pauseStream
)

// New checks the options and reads the trace, if there is one.
func New(ctx context.Context, o Options, setup Setup) (*Workload, error) {
	err := o.Check()
	if err != nil {
		return nil, err
	}
	if setup.Source != nil && (o.Trace != "" || o.PrefixTokens > 0) {
		return nil, errors.New("--trace and --prefix-tokens describe random prompts, so they cannot be used with prompts from a file")
	}
	if math.IsInf(o.Rate, 1) {
		o.Rate = 0
	}
	o.MaxModelLen = cmp.Or(o.MaxModelLen, setup.MaxLength)
	if o.SamePrompts {
		setup.Salt = 0
	}
	o, err = o.withStepLog(ctx)
	if err != nil {
		return nil, err
	}
	w := &Workload{opts: o, setup: setup}
	if o.Trace != "" {
		w.trace, err = loadTrace(ctx, o)
		if err != nil {
			return nil, err
		}
		w.changes.Empty = w.trace.empty
		w.sessions = w.trace.turns > 0
	}
	w.arrival = o.arrival(w.trace != nil && w.trace.timed && !setup.Endless)
	w.oneLap = w.arrival == traced
	err = w.settleStop()
	if err != nil {
		return nil, err
	}
	w.seed(mix(uint64(o.Seed), uint64(setup.Worker)), mix(setup.Salt, uint64(o.Seed)))
	return w, nil
}

// settleStop makes sure that the workload ends, and that it can be timed as asked.
func (w *Workload) settleStop() error {
	o := &w.opts
	switch {
	case w.trace != nil && !w.trace.timed && (w.arrival == traced || o.Speed > 0):
		return fmt.Errorf("%s has no times; pace it with --rate or --concurrency", o.Trace)
	case o.Speed > 0 && w.arrival != traced:
		return fmt.Errorf("--speed is for a trace's own times, not for %s arrivals", w.arrival)
	case w.trace != nil && w.trace.blocks && o.PrefixTokens > 0:
		return fmt.Errorf("%s names its own prefixes, so leave out --prefix-tokens", o.Trace)
	case !o.Think.IsZero() && !w.Conversations():
		return errors.New("--think is the pause between turns, so it needs --turns, or a trace with session_id")
	case o.Requests > 0 || w.setup.Endless:
	case o.Duration > 0 && w.arrival == burst && o.Concurrency == 0:
		return errors.New("--duration needs --rate or --concurrency; without them, all requests are sent at once")
	case o.Duration > 0:
	case w.trace != nil:
		o.Requests, w.oneLap = w.trace.usable, true
	default:
		o.Requests = defaultRequests
	}
	return nil
}

func (w *Workload) seed(seed, salt uint64) {
	stream := func(n uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, mix(seed, n))) }
	w.prompts, w.outputs, w.groups = stream(promptStream), stream(outputStream), stream(groupStream)
	w.turns, w.pauses = stream(turnStream), stream(pauseStream)
	w.prefixSalt, w.promptSalt = salt, mix(salt, seed)
	if w.opts.Rate > 0 {
		w.pacer = newPacer(w.opts, w.arrival, stream(timeStream))
	}
	if w.trace != nil && w.setup.Worker != 0 && !w.oneLap {
		w.drawn = stream(traceStream).IntN(len(w.trace.rows))
	}
}

// Warmup returns the workload to send first: a burst like w's first turns, whose
// random prompts share nothing with w's. It is nil if none was asked for.
func (w *Workload) Warmup() *Workload {
	if len(w.opts.Primers) > 0 && w.opts.Warmup == 0 {
		return w.primers()
	}
	if w.opts.Warmup == 0 {
		return nil
	}
	warm := &Workload{opts: w.opts, setup: w.setup, trace: w.trace, arrival: burst, warmup: true}
	warm.opts.Requests, warm.opts.Duration, warm.opts.Rate = w.opts.Warmup, 0, 0
	warm.seed(mix(uint64(w.opts.Seed), warmupStream<<32+uint64(w.setup.Worker)), mix(w.prefixSalt, warmupStream))
	return warm
}

// primers returns a workload that shares w's prefixes. It sends one request at a time, so that each finds the last one's.
func (w *Workload) primers() *Workload {
	o := Options{Rows: w.opts.Primers, Requests: len(w.opts.Primers), Concurrency: 1, MaxModelLen: w.opts.MaxModelLen}
	warm := &Workload{opts: o, setup: w.setup, arrival: burst}
	warm.trace, _ = fromRows(o) // rows that are too long are clipped, so some fit
	warm.seed(warmupStream, w.prefixSalt)
	return warm
}

// Concurrency returns the most requests, or conversations, that may be in flight, or 0 for any number.
func (w *Workload) Concurrency() int { return w.opts.Concurrency }

// Closed reports whether a request is due only once there is a free place for it.
func (w *Workload) Closed() bool { return w.arrival == burst && w.opts.Concurrency > 0 }

// Duration returns the time after which nothing more is sent, or 0. Next yields no
// request that is due later, but in a closed loop only the caller can tell.
func (w *Workload) Duration() time.Duration { return w.opts.Duration }

// Requests returns the most requests, later turns included, or 0 if the count is open.
func (w *Workload) Requests() int {
	if w.arrival == traced && w.opts.Requests > 0 {
		return min(w.opts.Requests, w.trace.usable)
	}
	return w.opts.Requests
}

// Changes counts how the requests so far depart from their source.
func (w *Workload) Changes() record.Changes { return w.changes }

// Warnings returns what a user should know of how the trace was read.
func (w *Workload) Warnings() []model.Warning {
	if w.trace == nil {
		return nil
	}
	return slices.Clone(w.trace.warnings)
}

// Traffic describes the workload for a run's header.
func (w *Workload) Traffic() record.Traffic {
	o := w.opts
	t := record.Traffic{
		Arrival: w.arrival, Rate: o.Rate, Burstiness: o.Burstiness, RampTo: o.RampTo, Speed: o.Speed,
		Concurrency: o.Concurrency, Requests: o.Requests, Seconds: o.Duration.Seconds(),
		PromptTokens: o.PromptTokens.String(), OutputTokens: o.OutputTokens.String(), MaxLength: o.MaxModelLen,
		Shared: o.SamePrompts || o.PrefixTokens > 0 || w.setup.Source != nil || w.Conversations(), Seed: o.Seed,
		Turns: o.Turns.String(), Think: o.Think.String(), PrefixTokens: o.PrefixTokens, Prefixes: o.Prefixes,
	}
	if w.sessions {
		t.Turns = traced
	}
	if o.RampTo > 0 {
		t.Ramp = cmp.Or(o.Ramp, "linear")
	}
	if w.trace != nil {
		t.Trace, t.Shared = filepath.Base(o.Trace), t.Shared || w.trace.blocks
	} else if w.setup.Source == nil {
		t.PromptTokens, t.OutputTokens = w.promptLength().String(), w.outputLength().String()
	}
	return t
}

// Next returns the next request, or io.EOF after the last. Of a conversation it returns the
// first turn, and [Request.Follow] the others.
func (w *Workload) Next() (Request, error) {
	if w.opts.Requests > 0 && w.yielded >= w.opts.Requests {
		if w.oneLap && w.yielded == w.trace.usable { // the rows that are left are all too long
			w.changes.Skipped, w.drawn = w.changes.Skipped+len(w.trace.rows)-w.drawn, len(w.trace.rows)
		}
		return Request{}, io.EOF
	}
	if w.yielded > maxRequests && !w.setup.Endless {
		return Request{}, errManyRequests
	}
	var at time.Duration
	if w.pacer != nil {
		at = w.pacer.next()
		if w.late(at) {
			return Request{}, io.EOF
		}
	}
	r, err := w.drawFitting()
	if err != nil {
		return Request{}, err
	}
	r.Index, r.At = w.yielded, max(r.At, at)
	w.drawTurns(&r)
	w.yielded += 1 + len(r.later)
	return r, nil
}

func (w *Workload) late(at time.Duration) bool { return w.opts.Duration > 0 && at >= w.opts.Duration }

// maxSkips is how many requests in a row may be too long before the workload gives up.
const maxSkips = 100_000

// drawFitting draws until it has a request that the model can take.
func (w *Workload) drawFitting() (Request, error) {
	for skips := 0; skips < maxSkips || w.trace != nil && skips < len(w.trace.rows); skips++ {
		r, err := w.draw()
		if err != nil {
			return r, err
		}
		if w.fit(&r) {
			return r, nil
		}
		w.changes.Skipped++
	}
	return Request{}, errNoneFits(w.opts.MaxModelLen)
}

func errNoneFits(limit int) error {
	return fmt.Errorf("no request fits the limit of %d tokens for prompt and output together", limit)
}

func (w *Workload) draw() (Request, error) {
	n := w.drawn
	w.drawn++
	r := Request{seed: mix(w.promptSalt, uint64(n))}
	if w.setup.Source != nil {
		return w.drawText(r.seed)
	}
	if w.trace == nil {
		r.PromptTokens = w.promptLength().draw(w.prompts)
	} else if !w.fromTrace(&r, n) {
		return r, io.EOF
	}
	r.OutputTokens = w.settleOutput(r.OutputTokens)
	if w.opts.PrefixTokens > 0 {
		group := w.groups.IntN(max(w.opts.Prefixes, 1))
		r.group = group + 1
		r.prefix = []Part{{Seed: mix(^w.prefixSalt, uint64(group)), Tokens: w.opts.PrefixTokens}}
	}
	return r, nil
}

func (w *Workload) drawText(seed uint64) (Request, error) {
	p, err := w.setup.Source.Next()
	r := Request{Text: p.Text, Messages: p.Messages, PromptTokens: p.Tokens, OutputTokens: p.OutputTokens, seed: seed, later: p.Later}
	if p.Tokens > 0 {
		r.PromptTokens += w.setup.TextOverhead
	}
	if p.Repeated {
		w.changes.Repeated++
	}
	r.OutputTokens = w.settleOutput(r.OutputTokens)
	return r, err
}

// fromTrace fills r from the trace's nth row, and reports false past the workload's end.
// A trace that starts again has new prefixes on each lap.
func (w *Workload) fromTrace(r *Request, n int) bool {
	lap, row := n/len(w.trace.rows), &w.trace.rows[n%len(w.trace.rows)]
	if w.arrival == traced {
		r.At = seconds(row.at / cmp.Or(w.opts.Speed, 1))
	}
	if w.oneLap && lap > 0 || w.late(r.At) {
		return false
	}
	r.PromptTokens, r.OutputTokens, r.later, r.group = int(row.prompt), int(row.output), row.later, row.group
	salt := mix(^w.prefixSalt, uint64(lap))
	r.prefix = make([]Part, 0, len(row.blocks)+len(row.prefix))
	for _, id := range row.blocks {
		r.prefix = append(r.prefix, Part{Seed: mix(salt, id), Tokens: w.trace.blockTokens})
	}
	if len(w.opts.Rows) > 0 {
		r.prefix, r.rowSalt = salted(row.prefix, salt), model.Some(salt)
	}
	return true
}

// settleOutput returns the output's length, where the source gives that one or 0.
func (w *Workload) settleOutput(given int) int {
	if given == 0 || !w.opts.OutputTokens.IsZero() {
		return w.outputLength().draw(w.outputs)
	}
	return given
}

func (w *Workload) promptLength() Length {
	return cmp.Or(w.opts.PromptTokens, Fixed(defaultPromptTokens))
}

func (w *Workload) outputLength() Length {
	return cmp.Or(w.opts.OutputTokens, Fixed(cmp.Or(w.setup.DefaultOutput, defaultOutputTokens)))
}

// fit clips r to the model's limit, and reports false if it must be skipped instead.
// The prompt gives way first, until it has half the room. A text cannot be clipped.
func (w *Workload) fit(r *Request) bool {
	limit := w.opts.MaxModelLen
	switch {
	case limit == 0 || r.PromptTokens+r.OutputTokens <= limit:
		return true
	case w.opts.Overlong == "skip", r.Text != "" && r.PromptTokens >= limit:
		return false
	case r.Text == "":
		r.PromptTokens = min(r.PromptTokens, max(limit-r.OutputTokens, limit/2))
	}
	r.OutputTokens = min(r.OutputTokens, limit-r.PromptTokens)
	w.changes.Clipped++
	return true
}

func salted(parts []Part, salt uint64) []Part {
	return lo.Map(parts, func(p Part, _ int) Part { return Part{Seed: mix(salt, p.Seed), Tokens: p.Tokens} })
}
