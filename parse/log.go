package parse

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// Limits, far above real use. Past one, reading ends with an error.
const (
	maxRequests  = 1 << 16     // in a step
	maxTokens    = 100_000_000 // of a request, cached or scheduled
	maxEngines   = 1024
	maxName      = 1024            // bytes of a request's id or a segment's label
	maxHeld      = 1 << 19         // requests in steps that are unfinished or wait for their time
	maxProcesses = 16 * maxEngines // that log steps, restarts and ranks included

	maxSeconds = 24 * 60 * 60 // the longest that a step can plausibly take
	maxStart   = 1e11         // seconds; as Unix time, the year 5138
	keptSlots  = 8            // of the queue, for their slices
)

// A log is what all formats share: the input, the queue of finished steps, and the counts.
// Its first error is kept and ends the reading, so formats need not pass errors along.
type log struct {
	options Options
	formats []format // to choose from
	scanner *stream.Scanner
	trace   io.Reader // the input, if it is a profiler's trace
	run     model.Run
	startup startup

	deployment model.Deployment // as far as it is known
	drafts     int              // of a decode, if the log or the user says
	pool       pool
	windows    windowState

	remembered int // steps, in all engines' histories
	damaged    int // steps since the last gap that were skipped before their number was read
	perEngine  []*engineState

	queue          []queued
	head, tail     int // queue[head:tail] is unread; the rest is kept for its slices
	queuedRequests int

	held      int // requests that the format keeps
	firstSkip model.Warning
	warned    map[string]bool // by kind
	otherKeys map[string]bool // that are not ours, and have been looked at
	err       error
}

// An engineState is what the checks of all formats keep for an engine.
type engineState struct {
	name     *engineKey // in this part of the log
	history  history
	numbers  numbers
	follows  bool // the number of the last new step follows on
	span     span
	requests tracker
}

func (l *log) engine(number int) *engineState {
	for len(l.perEngine) <= number {
		l.perEngine = append(l.perEngine, &engineState{})
	}
	return l.perEngine[number]
}

// A queued step knows when it was logged, even if too coarsely for Step.Start.
type queued struct {
	model.Step
	logged model.Optional[float64]
	stated bool // the log says which requests decode
}

// begin empties the step, to be filled from the line on.
func (q *queued) begin(line int) {
	batch, ids := q.Batch[:0], q.IDs[:0]
	*q = queued{}
	q.Batch, q.IDs, q.Source.Line = batch, ids, line
}

// startedAt notes a timestamp. Only a fine one becomes Step.Start: gaps between
// whole seconds would look like stalls.
func (q *queued) startedAt(stamp stream.Stamp) {
	q.logged = stampOf(stamp)
	if stamp.Fine {
		q.Start = q.logged
	}
}

func stampOf(stamp stream.Stamp) model.Optional[float64] {
	return model.Optional[float64]{Value: stamp.Seconds, Known: stamp.Known()}
}

// endedAt is startedAt for a record that is logged after its step, once Seconds is set.
func (q *queued) endedAt(stamp stream.Stamp) {
	if stamp.Fine {
		stamp.Seconds -= q.Seconds
	}
	q.startedAt(stamp)
}

func (q *queued) clone() queued { return queued{q.Clone(), q.logged, q.stated} }

// emit checks a step and queues a copy of it. Every step of every format passes through here.
func (l *log) emit(step *queued) {
	if !l.isSound(step) {
		return
	}
	if l.tail == len(l.queue) {
		l.queue = append(l.queue, queued{})
	}
	slot := &l.queue[l.tail]
	l.tail, l.queuedRequests = l.tail+1, l.queuedRequests+len(step.Batch)
	// The batch and the ids are reused. The rarer lists are made anew for each step, and handed over.
	batch, ids := append(slot.Batch[:0], step.Batch...), append(slot.IDs[:0], step.IDs...)
	*slot = *step
	slot.Batch, slot.IDs, slot.Source.File = batch, ids, cmp.Or(step.Source.File, l.options.Name)
	if slot.Start.Known {
		slot.logged = slot.Start
	}
	if !(math.Abs(slot.logged.Value) < maxStart) {
		l.warnOnce(step.Source.Line, "impossible start", "a start time of %g is over the limit of %g s, so it is not used; is it in milliseconds?", slot.logged.Value, maxStart)
		slot.Start, slot.logged = model.Optional[float64]{}, model.Optional[float64]{}
	}
	l.checkSpan(slot)
	if slot.Window == nil {
		l.followRequests(slot)
	}
}

func (l *log) isSound(step *queued) bool {
	line := step.Source.Line
	switch {
	case l.err != nil:
	case len(step.Batch) == 0:
		l.run.Idle++
	case (step.Window != nil) != (l.run.Detail == model.DetailWindows):
		l.fail(line, errors.New(`a log has either steps or windows, and one of windows has "detail": "windows" in its header`))
	case (step.Kernels != nil) != (l.run.Kernels != nil):
		l.fail(line, errors.New(`a converted trace has "kernels" in its header and in every step, and another log in neither`))
	case !l.within(line, len(step.Segment), maxName, "bytes in a segment's label"),
		!l.within(line, len(step.Batch), maxRequests, "requests in a step"),
		!l.within(line, l.queuedRequests+len(step.Batch), maxHeld, "requests in the steps of one line"),
		!l.checkBatch(line, step.Batch):
	case !(step.Seconds > 0 && step.Seconds <= maxSeconds):
		l.skip(line, impossibleTime, "its time is %g ms; a step takes more than 0 and at most a day", step.Seconds*1e3)
	default:
		return true
	}
	return false
}

func (l *log) checkBatch(line int, batch model.Batch) bool {
	for _, r := range batch {
		if r.Tokens < 1 || r.Context < 0 {
			l.skip(line, damagedStep, "a request has %d tokens on a context of %d", r.Tokens, r.Context)
			return false
		}
		l.within(line, max(r.Tokens, r.Context), maxTokens, "tokens in one request")
	}
	return l.err == nil
}

// hold counts requests that a format keeps in memory.
func (l *log) hold(line, requests int) {
	l.held += requests
	l.within(line, l.held, maxHeld, "requests in unfinished steps")
}

// A decoder turns one format into calls of the log's emit and skip.
type decoder struct {
	record func(*stream.Record) // of a text format; or else
	row    func() error         // reads a table's next row, and returns the input's error
	resume hook                 // prepares for a part that goes on with the log
	finish hook                 // accounts for what is unfinished at the end of the input
}

// A hook may be nil.
type hook func()

func (h hook) run() {
	if h != nil {
		h()
	}
}

// decode reads on until a step is queued or reading has failed. It returns the input's error.
func (l *log) decode(d decoder) error {
	if d.row != nil {
		return d.row()
	}
	for l.tail == 0 && l.err == nil {
		r, err := l.scanner.Next()
		if err != nil {
			return err
		}
		if r.Repeated {
			l.warnOnce(r.Line, "lines dropped by Ray",
				"Ray dropped lines that looked alike, so steps may be missing or mixed up; run the server with RAY_DEDUP_LOGS=0")
		} else {
			d.record(r)
		}
	}
	return nil
}

// The reasons to skip a step. They are the kinds of its warning, and the keys of Run.SkippedFor.
const (
	damagedStep    = "damaged step"
	unfinishedStep = "unfinished step"
	noTime         = "step without a time"
	impossibleTime = "impossible time"
	missingStep    = "missing step"
)

// within reports whether n is within a limit, and ends the reading if not.
func (l *log) within(line, n, limit int, what string) bool {
	if n > limit {
		l.overLimit(line, n, limit, what)
	}
	return n <= limit
}

func (l *log) overLimit(line, n, limit int, what string) {
	l.fail(line, fmt.Errorf("%d %s is over the limit of %d", n, what, limit))
}

// skip counts the step that starts at the line as skipped, and warns.
func (l *log) skip(line int, kind, format string, args ...any) {
	l.skipMany(1, line, kind, "step skipped: "+fmt.Sprintf(format, args...))
}

func (l *log) skipMany(n, line int, kind, message string) {
	if l.err != nil {
		return
	}
	if l.run.SkippedFor == nil {
		l.run.SkippedFor = map[string]int{}
		l.firstSkip = model.Warning{Position: model.Position{Line: line}, Message: message}
	}
	for _, e := range l.perEngine {
		e.requests.steps = 0 // any request may have started in the steps that are missing
	}
	l.run.Skipped += n
	l.run.SkippedFor[kind] += n
	l.warn(line, kind, "%s", message)
}

// skipDamaged skips a step before its number was read, so that the gap which it leaves is not counted again.
func (l *log) skipDamaged(line int, cause error) {
	l.skip(line, damagedStep, "%v", cause)
	l.damaged++
}

func (l *log) warn(line int, kind, format string, args ...any) {
	l.report(model.Warning{Position: model.Position{File: l.options.Name, Line: line}, Kind: kind, Message: fmt.Sprintf(format, args...)})
}

func (l *log) report(w model.Warning) {
	if l.err == nil && l.options.Warn != nil {
		l.err = l.options.Warn(w)
	}
}

// warnOnce is for what concerns the whole log.
func (l *log) warnOnce(line int, kind, format string, args ...any) {
	if !l.warned[kind] {
		l.warned[kind] = true
		l.warn(line, kind, format, args...)
	}
}

// fail ends the reading, unless err is nil.
func (l *log) fail(line int, err error) {
	if l.err == nil && err != nil {
		l.err = l.errorAt(line, err)
	}
}

func (l *log) errorAt(line int, err error) error {
	at := (model.Position{File: l.options.Name, Line: line}).String()
	if at != "" {
		return fmt.Errorf("%s: %w", at, err)
	}
	return err
}

// endsInput reports whether err is the end of the input. Any other error ends the reading.
func (l *log) endsInput(err error) bool {
	switch {
	case errors.Is(err, io.EOF):
	case errors.Is(err, io.ErrUnexpectedEOF):
		l.warnOnce(0, "cut file", "the packed or compressed data is cut short; reading ends where it does")
	case errors.Is(err, stream.ErrLongLine), errors.Is(err, stream.ErrCrowdedLine):
		l.fail(l.scanner.Line(), err)
	default:
		l.fail(0, err)
	}
	return l.err == nil
}
