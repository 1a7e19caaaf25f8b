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
	maxRequests = 1 << 16     // in a step
	maxTokens   = 100_000_000 // of a request, cached or scheduled
	maxEngines  = 1024
	maxName     = 1024    // bytes of a request's id or a segment's label
	maxHeld     = 1 << 19 // requests in steps that are unfinished or wait for their time
)

var errManyRequests = fmt.Errorf("a step has more than the limit of %d requests", maxRequests)

const (
	maxSeconds = 24 * 60 * 60 // the longest that a step can plausibly take
	maxStart   = 1e11         // seconds; as Unix time, the year 5138
)

// A log is what all formats share: the input, the queue of finished steps, and the counts.
// Its first error is kept and ends the reading, so formats need not pass errors along.
type log struct {
	options Options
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
	numbers    engineNumbers
	named      map[engineKey]int        // the number of each rank of each server
	lastLines  map[stream.Origin][]byte // by process; nil unless the lines are doubled

	queue          []queued
	head, tail     int // queue[head:tail] is unread; the rest is kept for its slices
	queuedRequests int

	held      int // requests that the format keeps
	firstSkip model.Warning
	warned    map[string]bool
	err       error
}

// An engineState is what the checks of all formats keep for an engine.
type engineState struct {
	history  history
	numbers  numbers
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
	*q = queued{Step: model.Step{Batch: q.Batch[:0], IDs: q.IDs[:0], Source: model.Position{Line: line}}}
}

// startedAt notes a timestamp. Only a fine one becomes Step.Start: gaps between
// whole seconds would look like stalls.
func (q *queued) startedAt(stamp stream.Stamp) {
	q.logged = known(stamp)
	if stamp.Fine {
		q.Start = q.logged
	}
}

// endedAt is startedAt for a record that is logged after its step, once Seconds is set.
func (q *queued) endedAt(stamp stream.Stamp) {
	if stamp.Fine {
		stamp.Seconds -= q.Seconds
	}
	q.startedAt(stamp)
}

func (q *queued) clone() queued { return queued{q.Clone(), q.logged, q.stated} }

// copyStep reuses the batch and the ids. The rarer lists are made anew for each step, and handed over.
func copyStep(to, from *model.Step) {
	batch, ids := append(to.Batch[:0], from.Batch...), append(to.IDs[:0], from.IDs...)
	*to = *from
	to.Batch, to.IDs = batch, ids
}

// emit checks a step and queues a copy of it. Every step of every format passes through here.
func (l *log) emit(step *queued) {
	line := step.Source.Line
	switch {
	case l.err != nil:
		return
	case len(step.Batch) == 0:
		l.run.Idle++
		return
	case (step.Window != nil) != (l.run.Detail == model.DetailWindows):
		l.fail(line, errors.New(`a log has either steps or windows, and one of windows has "detail": "windows" in its header`))
		return
	case !l.within(line, step.Engine, maxEngines-1, "as an engine's number"),
		!l.within(line, len(step.Segment), maxName, "bytes in a segment's label"),
		!l.checkBatch(line, step.Batch):
		return
	case !(step.Seconds > 0 && step.Seconds <= maxSeconds):
		l.skip(line, impossibleTime, "its time is %g ms; a step takes more than 0 and at most a day", step.Seconds*1e3)
		return
	}
	l.queuedRequests += len(step.Batch)
	if !l.within(line, l.queuedRequests, maxHeld, "requests in the steps of one line") {
		return
	}
	if l.tail == len(l.queue) {
		l.queue = append(l.queue, queued{})
	}
	slot := &l.queue[l.tail]
	l.tail++
	copyStep(&slot.Step, &step.Step)
	slot.Source.File = cmp.Or(step.Source.File, l.options.Name)
	slot.logged = step.logged
	if slot.Start.Known {
		slot.logged = slot.Start
	}
	at := slot.logged.Value
	if !(math.Abs(at) < maxStart) {
		l.warnOnce(line, "impossible start", "a start time of %g is over the limit of %g s, so it is not used; is it in milliseconds?", at, maxStart)
		slot.Start, slot.logged = model.Optional[float64]{}, model.Optional[float64]{}
	}
	if slot.Window == nil {
		l.checkSpan(slot)
		l.followRequests(slot, step.stated)
	}
}

// emitNew emits a step unless it is a repeat. Its number is -1 if it has none.
func (l *log) emitNew(step *queued, number int) {
	isNew, _ := l.admit(markOf(step, number))
	if isNew {
		l.emit(step)
	}
}

// followRequests says which of the step's requests decode, and warns of what their course shows.
func (l *log) followRequests(step *queued, stated bool) {
	requests, stages := &l.engine(step.Engine).requests, max(l.run.Spec.PP, l.deployment.PP)
	if requests.classify(&step.Step, l.drafts, stages, stated) {
		l.warnOnce(step.Source.Line, "speculation", "requests decode with several tokens, but the log does not state speculation, "+
			"so their steps before this one were read as prefill; name it with --speculative")
	}
	if requests.takesTurns() && stages <= 1 {
		l.warnOnce(step.Source.Line, "several servers", "separate sets of requests take turns, so the log mixes servers that it does not name, "+
			"or is a pipeline's; all count as one engine. Put each server's name before its lines, or give --pp")
	}
}

// clearQueue makes room once every step in the queue has been read.
func (l *log) clearQueue() {
	const kept = 8
	clear(l.queue[min(kept, len(l.queue)):])
	l.queue, l.head, l.tail, l.queuedRequests = l.queue[:min(kept, len(l.queue))], 0, 0, 0
}

func (l *log) checkBatch(line int, batch model.Batch) bool {
	for _, r := range batch {
		if r.Tokens < 1 || r.Context < 0 {
			l.skip(line, damagedStep, "a request has %d tokens on a context of %d", r.Tokens, r.Context)
			return false
		}
		n := max(r.Tokens, r.Context)
		if n > maxTokens {
			return l.within(line, n, maxTokens, "tokens in one request")
		}
	}
	return l.within(line, len(batch), maxRequests, "requests in a step")
}

// A decoder turns one format into calls of the log's emit and skip.
type decoder struct {
	record   func(*stream.Record) // of a text format; or else
	row      func() error         // reads a table's next row, and returns the input's error
	prepared func() bool          // if set, takes the next step if it has been prepared
	resume   func()               // if set, prepares for a part that goes on with the log
	finish   func()               // if set, accounts for what is unfinished at the end of the input
}

// decode reads on until a step is queued or reading has failed. It returns the input's error.
func (l *log) decode(d decoder) error {
	if d.row != nil {
		return d.row()
	}
	for l.tail == 0 && l.err == nil {
		if d.prepared != nil && l.lastLines == nil && d.prepared() {
			continue
		}
		r, err := l.scanner.Next()
		if err != nil {
			return err
		}
		if r.Repeated {
			l.warnOnce(r.Line, "lines dropped by Ray",
				"Ray dropped lines that looked alike, so steps may be missing or mixed up; run the server with RAY_DEDUP_LOGS=0")
			continue
		}
		if l.lastLines == nil || !l.isCopy(r) {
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
	if n == math.MaxInt {
		l.fail(line, fmt.Errorf("more than %d %s is over the limit of %d", n, what, limit))
	} else if n > limit {
		l.fail(line, fmt.Errorf("%d %s is over the limit of %d", n, what, limit))
	}
	return n <= limit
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
	l.loseTrack()
	l.run.Skipped += n
	l.run.SkippedFor[kind] += n
	l.warn(line, kind, "%s", message)
}

// loseTrack notes that steps of some engine are missing here.
func (l *log) loseTrack() {
	for _, e := range l.perEngine {
		e.requests.lose()
	}
}

// skipJSON skips a step whose JSON could not be read.
func (l *log) skipJSON(line int, err error) {
	if errors.Is(err, stream.ErrTooDeep) {
		l.fail(line, err)
	}
	l.skip(line, damagedStep, "%v", err)
	l.lose()
}

func (l *log) warn(line int, kind, format string, args ...any) {
	if l.err == nil && l.options.Warn != nil {
		position := model.Position{File: l.options.Name, Line: line}
		l.err = l.options.Warn(model.Warning{Position: position, Kind: kind, Message: fmt.Sprintf(format, args...)})
	}
}

// warnOnce is for what concerns the whole log.
func (l *log) warnOnce(line int, kind, format string, args ...any) {
	l.warnOnceOf(kind, line, kind, format, args...)
}

// warnOnceOf gives one warning for each subject.
func (l *log) warnOnceOf(subject string, line int, kind, format string, args ...any) {
	if !l.warned[subject] {
		l.warned[subject] = true
		l.warn(line, kind, format, args...)
	}
}

func (l *log) fail(line int, err error) {
	if l.err == nil {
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
	case errors.Is(err, stream.ErrLongLine):
		l.fail(l.scanner.Line()+1, err)
	case errors.Is(err, stream.ErrCrowdedLine):
		l.fail(l.scanner.Line(), err)
	default:
		l.fail(0, err)
	}
	return l.err == nil
}

// quote shows a piece of the log in a message.
func quote(b []byte) string {
	const most = 40
	if len(b) > most {
		return fmt.Sprintf("%q...", b[:most])
	}
	return fmt.Sprintf("%q", b)
}
