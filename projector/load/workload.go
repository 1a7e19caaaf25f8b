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
	opts    Options
	setup   Setup
	arrival string
	trace   trace // without rows, if there is none
	pacer   *pacer
	oneLap  bool // the workload ends with the trace, not at a count
	warmup  bool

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
	w := &Workload{opts: o, setup: setup}
	w.trace, err = loadTrace(ctx, o)
	if err != nil {
		return nil, err
	}
	w.arrival = o.arrival(w.trace.timed && !setup.Endless)
	w.oneLap, w.changes.Empty = w.arrival == traced, w.trace.empty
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
	case !w.trace.timed && (w.arrival == traced || o.Speed > 0):
		return fmt.Errorf("%s has no times; pace it with --rate or --concurrency", o.Trace)
	case o.Speed > 0 && w.arrival != traced:
		return fmt.Errorf("--speed is for a trace's own times, not for %s arrivals", w.arrival)
	case w.trace.prefixed && o.PrefixTokens > 0:
		return fmt.Errorf("%s names its own prefixes, so leave out --prefix-tokens", o.Trace)
	case !o.Think.IsZero() && !w.Conversations():
		return errors.New("--think is the pause between turns, so it needs --turns, or a trace with session_id")
	case o.Requests > 0 || w.setup.Endless:
	case o.Duration > 0 && w.arrival == burst && o.Concurrency == 0:
		return errors.New("--duration needs --rate or --concurrency; without them, all requests are sent at once")
	case o.Duration > 0:
	case o.Trace != "":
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
	if w.opts.Trace != "" && w.setup.Worker != 0 && !w.oneLap {
		w.drawn = stream(traceStream).IntN(len(w.trace.rows))
	}
}

// Warmup returns the workload to send first: a burst like w's first turns, whose random prompts share nothing
// with w's. If none was asked for, it is the trace's primers, or else nil.
func (w *Workload) Warmup() *Workload {
	warm := &Workload{opts: w.opts, setup: w.setup, trace: w.trace, arrival: burst, warmup: true}
	primers := w.trace.primers
	switch {
	case w.opts.Warmup > 0:
		warm.opts.Requests, warm.opts.Duration, warm.opts.Rate = w.opts.Warmup, 0, 0
		warm.seed(mix(uint64(w.opts.Seed), warmupStream<<32+uint64(w.setup.Worker)), mix(w.prefixSalt, warmupStream))
	case len(primers) > 0: // one at a time, so that each finds the last one's prefix
		warm.opts, warm.trace.rows = Options{Trace: w.opts.Trace, Requests: len(primers), Concurrency: 1, MaxModelLen: w.opts.MaxModelLen}, primers
		warm.seed(warmupStream, w.prefixSalt)
	default:
		return nil
	}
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
func (w *Workload) Warnings() []model.Warning { return slices.Clone(w.trace.warnings) }

// Traffic describes the workload for a run's header.
func (w *Workload) Traffic() record.Traffic {
	o := w.opts
	t := record.Traffic{
		Arrival: w.arrival, Rate: o.Rate, Burstiness: o.Burstiness, RampTo: o.RampTo, Speed: o.Speed,
		Concurrency: o.Concurrency, Requests: o.Requests, Seconds: o.Duration.Seconds(),
		PromptTokens: o.PromptTokens.String(), OutputTokens: o.OutputTokens.String(), MaxLength: o.MaxModelLen,
		Shared: o.SamePrompts || o.PrefixTokens > 0 || w.setup.Source != nil || w.Conversations() || w.trace.prefixed, Seed: o.Seed,
		Turns: o.Turns.String(), Think: o.Think.String(), PrefixTokens: o.PrefixTokens, Prefixes: o.Prefixes,
	}
	if w.trace.turns > 0 {
		t.Turns = traced
	}
	if o.RampTo > 0 {
		t.Ramp = cmp.Or(o.Ramp, "linear")
	}
	if o.Trace != "" {
		t.Trace = filepath.Base(o.Trace)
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
	for range max(maxSkips, len(w.trace.rows)) {
		r, err := w.draw()
		if err != nil || w.fit(&r) {
			return r, err
		}
		w.changes.Skipped++
	}
	return Request{}, errNoneFits(w.opts.MaxModelLen)
}

func errNoneFits(limit int) error {
	return fmt.Errorf("no request fits the limit of %d tokens for prompt and output together", limit)
}

func (w *Workload) draw() (r Request, err error) {
	r.seed = mix(w.promptSalt, uint64(w.drawn))
	switch {
	case w.setup.Source != nil:
		err = w.fromSource(&r)
	case w.opts.Trace != "":
		err = w.fromTrace(&r)
	default:
		r.PromptTokens = w.promptLength().draw(w.prompts)
	}
	w.drawn++
	r.OutputTokens = w.settleOutput(r.OutputTokens)
	if w.opts.PrefixTokens > 0 {
		group := w.groups.IntN(max(w.opts.Prefixes, 1))
		r.group, r.prefix = group+1, []Part{{Seed: mix(^w.prefixSalt, uint64(group)), Tokens: min(w.opts.PrefixTokens, r.PromptTokens)}}
	}
	return r, err
}

func (w *Workload) fromSource(r *Request) error {
	p, err := w.setup.Source.Next()
	r.Text, r.Messages, r.OutputTokens, r.later = p.Text, p.Messages, p.OutputTokens, p.Later
	if p.Tokens > 0 {
		r.PromptTokens = p.Tokens + w.setup.TextOverhead
	}
	if p.Repeated {
		w.changes.Repeated++
	}
	return err
}

// fromTrace fills r from the trace's next row. A trace that starts again has new prefixes on each lap.
func (w *Workload) fromTrace(r *Request) error {
	rows := w.trace.rows
	lap, row := w.drawn/len(rows), &rows[w.drawn%len(rows)]
	if w.arrival == traced {
		r.At = seconds((row.At - rows[0].At) / cmp.Or(w.opts.Speed, 1))
	}
	if w.oneLap && lap > 0 || w.late(r.At) {
		return io.EOF
	}
	r.Cut, r.salt = row.Cut, mix(^w.prefixSalt, uint64(lap))
	r.PromptTokens, r.OutputTokens, r.later, r.group, r.prefix = row.Prompt, row.Output, row.Later, row.Group, salted(row.Prefix, r.salt)
	return nil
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
		r.prefix = firstTokens(r.prefix, r.PromptTokens)
	}
	r.OutputTokens = min(r.OutputTokens, limit-r.PromptTokens)
	w.changes.Clipped++
	return true
}

// Conversations reports whether the requests are turns of conversations.
func (w *Workload) Conversations() bool {
	return !w.warmup && (!w.opts.Turns.IsZero() || w.trace.turns > 0)
}

// CheckRoute refuses a route over several replicas that could do nothing with these requests.
func (w *Workload) CheckRoute(route model.Route) error {
	grouped := func(r Row) bool { return r.Group > 0 }
	if route == model.Sticky && !w.Conversations() && w.opts.PrefixTokens == 0 && !slices.ContainsFunc(w.trace.rows, grouped) {
		return errors.New("the route sticky keeps a conversation, or one of --prefixes, on its replica, and these requests have neither; " +
			"the route prefix goes by what the prompts share")
	}
	return nil
}

// drawTurns makes r the first turn of a conversation, and settles all the others. They
// are drawn now, so that they do not depend on the order in which replies end.
func (w *Workload) drawTurns(r *Request) {
	given := r.later // by a trace or a file
	r.later = nil
	if !w.Conversations() {
		return
	}
	w.conversations++
	r.Conversation, r.Turn = w.conversations, 1
	length, count := r.PromptTokens+r.OutputTokens, w.laterTurns(len(given))
	for i := range count {
		var turn Turn
		if i < len(given) {
			turn = given[i]
		}
		w.settleTurn(&turn)
		prompt := length + turn.Tokens
		if turn.logged != nil { // a live client sends the real history, and so needs what is added to that
			prompt, turn.Tokens = turn.logged.Prompt, max(turn.logged.Prompt-length, 1)
		}
		length = prompt + turn.OutputTokens
		limit := w.opts.MaxModelLen
		if limit > 0 && length > limit {
			w.changes.Skipped += count - i
			return
		}
		r.later = append(r.later, turn)
	}
}

// laterTurns returns how many turns follow the first, where the source has that many.
func (w *Workload) laterTurns(given int) int {
	count := given
	if w.opts.Trace == "" {
		count = min(w.opts.Turns.draw(w.turns), maxTurns) - 1
	}
	if w.setup.Source != nil {
		count = min(count, given)
	}
	if w.opts.Requests > 0 {
		count = min(count, w.opts.Requests-w.yielded-1)
	}
	return count
}

func (w *Workload) settleTurn(t *Turn) {
	switch {
	case t.Text == "" && t.Tokens == 0:
		t.Tokens = w.promptLength().draw(w.prompts)
	case t.Text != "" && t.Tokens > 0:
		t.Tokens += w.setup.TurnOverhead
	}
	t.OutputTokens = w.settleOutput(t.OutputTokens)
	t.Delay = model.Some(t.Delay.Or(w.opts.Think.draw(w.pauses)))
}
