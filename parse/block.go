package parse

import (
	"bytes"
	"fmt"
	"strings"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// The keys of the lines that list a batch, in the scheduler and xpu formats alike.
const (
	keyHeader  = "total_requests_num:"
	keyID      = "request id:"
	keyContext = "context_len:"
	keyTokens  = "num_scheduled_token:"
)

// The writer's words for what the lines do not otherwise hold.
const (
	noID         = "-"
	markDecoding = " decoding"
	markPrefill  = " prefill"
)

// A stage is what a block expects next.
type stage int

const (
	wantID stage = iota + 1
	wantContext
	wantTokens
	wantHeader
	listed    // a time: the batch is whole
	discarded // nothing: the step is idle, or has been skipped

	between stage = 0 // another step
)

var dueKeys = [...]string{wantID: keyID, wantContext: keyContext, wantTokens: keyTokens, wantHeader: keyHeader, discarded: ""}

// A block puts together one process's batch from its lines: a header with a count, then an id,
// a context and a number of tokens for each request. Any line out of turn skips the step.
type block struct {
	log   *log
	step  queued
	stage stage
	want  int    // requests
	site  string // the source file that logs it
	id    stepID // of an xpu step

	previous  roster
	held      int                 // the most requests that it has had
	streak    int                 // steps in a row whose requests all followed on
	inside    int                 // the line of a request that came before the first header
	lacksTime bool                // the step before never got its time
	waiting   []lateStep          // whole steps that are held back
	leads     [discarded + 1]lead // of the last plain line at each stage
}

// begin starts a step at r.
func (b *block) begin(l *log, r *stream.Record, engine int) {
	if b.inside > 0 {
		l.skip(b.inside, damagedStep, "its first lines are missing")
	}
	b.log, b.stage, b.site, b.inside, b.id = l, wantHeader, r.Site, 0, stepID{number: -1}
	b.previous.take(&b.step.Step)
	b.step.begin(r.Line)
	b.step.Engine, b.step.Source.File = engine, l.options.Name // the step may end in another part
	b.step.startedAt(r.Stamp)
}

// header reads the number of requests.
func (b *block) header(r *stream.Record, f *field) {
	n, _, ok := b.count(r, f)
	if ok && b.log.within(r.Line, n, maxRequests, "requests in a step") {
		b.log.hold(r.Line, max(n-b.held, 0))
		b.want, b.held = n, max(n, b.held)
		b.nextRequest()
	}
}

func (b *block) nextRequest() {
	b.stage = wantID
	if len(b.step.Batch) == b.want {
		b.stage = listed
	}
}

// request takes one of a request's three lines.
func (b *block) request(r *stream.Record, f *field) {
	if f.key != dueKeys[b.stage] {
		b.outOfTurn(r, f.key)
		return
	}
	if b.stage == wantID {
		b.readID(r, f.value)
		return
	}
	switch n, rest, ok := b.count(r, f); {
	case !ok:
	case b.stage == wantContext:
		b.step.Batch, b.stage = append(b.step.Batch, model.Request{Context: n}), wantTokens
	default:
		last := &b.step.Batch[len(b.step.Batch)-1]
		*last = model.NewRequest(last.Context, n)
		if string(rest) == markDecoding || string(rest) == markPrefill {
			last.Decoding, b.step.stated = string(rest) == markDecoding, true
		}
		b.nextRequest()
	}
}

func (b *block) readID(r *stream.Record, value []byte) {
	id, _, _ := bytes.Cut(value, []byte(keyContext))
	id = bytes.TrimRight(id, " \t,")
	if len(id) == 0 {
		b.drop(damagedStep, "the request id at line %d is empty", r.Line)
	} else if b.log.within(r.Line, len(id), maxName, "bytes in a request's id") {
		b.step.IDs, b.stage = append(b.step.IDs, b.previous.intern(id)), wantContext
	}
}

func (b *block) outOfTurn(r *stream.Record, key string) {
	switch b.stage {
	case between:
		b.step.begin(r.Line)
		b.drop(damagedStep, "its first lines are missing")
	case listed:
		b.drop(damagedStep, "its header says %d requests, but line %d lists more", b.want, r.Line)
	default:
		b.drop(damagedStep, "line %d has %q where %s", r.Line, key, b.missing())
	}
}

// missing says which line comes next.
func (b *block) missing() string {
	if b.stage == wantHeader {
		return fmt.Sprintf("%q is due", keyHeader)
	}
	request := len(b.step.IDs)
	if b.stage == wantID {
		request++
	}
	return fmt.Sprintf("%q of request %d of %d is due", dueKeys[b.stage], request, b.want)
}

// count reads a field's value, and skips the step if it is not a whole count.
func (b *block) count(r *stream.Record, f *field) (n int, rest []byte, ok bool) {
	n, rest, ok = stream.Count(f.value)
	switch {
	case !ok || !endsNumber(rest):
		b.drop(damagedStep, "%q at line %d has %.40q, which is not a count", f.key, r.Line, f.value)
	case r.Cut && len(rest) == 0, r.Joined && len(stream.Space(rest)) > 0 && rest[0] != '\r':
		b.drop(unfinishedStep, "line %d may be cut short", r.Line)
	default:
		return n, rest, true
	}
	return 0, nil, false
}

// endsNumber reports whether the digits before rest are the whole number, unlike those of "2,048" or "1e3".
func endsNumber(rest []byte) bool {
	if len(rest) == 0 || rest[0] == '\r' || bytes.HasPrefix(rest, []byte("total_")) {
		return true
	}
	return strings.IndexByte(" \t,;", rest[0]) >= 0 && (len(rest) == 1 || !stream.IsDigit(rest[1]))
}

// takeTime ends the step at the line with its time, and reports whether it is usable.
func (b *block) takeTime(r *stream.Record, f *field) (usable bool) {
	seconds, timed := stream.Duration(f.value)
	switch {
	case b.stage != listed:
		b.outOfTurn(r, f.key)
	case b.want == 0:
		b.log.run.Idle++
	case !timed:
		b.drop(noTime, "line %d has %.40q, which is not a time with its unit", r.Line, f.value)
	case r.Stamp.Known() && r.Stamp.Seconds < b.step.logged.Value-1:
		b.drop(damagedStep, "its time, at line %d, was logged before it began", r.Line)
	default:
		b.step.Seconds = seconds
		usable = b.usable()
	}
	b.stage = between
	return usable
}

// close ends whatever step is open, whose time would have had the key.
func (b *block) close(why, timer string) {
	b.lacksTime = b.stage == listed && b.want > 0
	switch {
	case b.lacksTime:
		b.drop(noTime, "%s before its %s", why, strings.TrimSuffix(timer, ":"))
	case b.stage == listed, b.stage == wantHeader && b.id.tokens == 0:
		b.log.run.Idle++
	case b.stage != between:
		b.drop(unfinishedStep, "%s where %s", why, b.missing())
	}
}

// drop skips the step, once, and passes over the rest of its lines.
func (b *block) drop(kind, format string, args ...any) {
	if b.stage != discarded {
		b.stage, b.streak = discarded, 0
		b.log.skip(b.step.Source.Line, kind, format, args...)
	}
}

// continuity reveals losses that leave a block well formed. A request's context grows by no more than its
// tokens from one step to the next, so a larger jump means lost lines. It counts the requests that both steps have.
type continuity struct {
	steady, ahead, others int
	spliced               bool // the first followed on, and the later ones are ahead
}

func (b *block) continuity() (c continuity) {
	inOrder := b.previous.searches == 0 // each id was the expected one
	b.previous.next = 0
	for i, id := range b.step.IDs {
		at := i
		if !inOrder {
			at = b.previous.find(id)
		}
		if at < 0 || at >= len(b.previous.batch) {
			continue
		}
		switch r, was := b.step.Batch[i], b.previous.batch[at]; {
		case r.Context == was.Context+was.Tokens:
			c.steady, c.spliced = c.steady+1, false
		case was.Decoding && r.Tokens > 1 && c.ahead == 0: // a new request under a reused id
		case r.Context > was.Context+was.Tokens:
			c.ahead, c.spliced = c.ahead+1, c.steady > 0
		default:
			c.others++
		}
	}
	return c
}

// usable checks a whole step against those before it.
func (b *block) usable() bool {
	// So many steps in a row must follow on exactly before a jump is taken for a loss. Logs that
	// sample their steps, or reuse ids, never get that far.
	const trustedAfter = 8
	if b.step.IDs[0] == noID {
		b.step.IDs = b.step.IDs[:0]
	}
	c, l, m := b.continuity(), b.log, markOf(&b.step, b.id.number)
	m.sparse, m.goesOn = true, c.steady > 0
	if !l.isNew(m) {
		b.stage = discarded
		return false
	}
	trusted := b.streak >= trustedAfter
	if c.ahead+c.others > 0 {
		b.streak = 0
	} else if c.steady > 0 {
		b.streak++
	}
	switch {
	case !trusted || c.ahead == 0:
	case c.spliced:
		b.drop(damagedStep, "its first requests follow on from the step before and its last do not, so lines are missing inside it, "+
			"or a new request has an old one's id")
		return false
	case c.steady > 0: // a later request follows on, so nothing is lost, and the id was reused
	case !l.startup.header.Known: // a converted log leaves out the steps that were skipped or not selected
		l.warn(b.step.Source.Line, "gap in the log",
			"the contexts show that steps are missing before this one; if the gap starts inside the step before, that step has another's time")
	}
	return true
}
