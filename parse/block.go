package parse

import (
	"bytes"
	"fmt"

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
	between stage = iota // a header
	wantID
	wantContext
	wantTokens
	listed    // a time: the batch is whole
	discarded // nothing: the step is idle, or has been skipped
)

// A block puts together a batch from its lines: a header with a count, then an id, a
// context and a number of tokens for each request. Any line out of turn skips the step.
type block struct {
	log   *log
	step  queued
	stage stage
	want  int // requests
	ids   idCache
	site  string // the source file that logs it
	held  int    // the most requests that it has had

	previous model.Batch // of the step before
	streak   int         // steps in a row whose requests all followed on
	checked  bool        // the format has seen the batch whole
	inside   int         // the line of a request that came before the first header
}

// requestLine takes the line if it is one of a request's three. It returns any text that follows the value.
func (b *block) requestLine(r *stream.Record, line []byte) (rest []byte, ok bool) {
	value, ok := stream.Cut(line, keyContext)
	if ok {
		return b.context(r, value), true
	}
	value, ok = stream.Cut(line, keyTokens)
	if ok {
		return b.tokens(r, value), true
	}
	value, ok = stream.Cut(line, keyID)
	if ok {
		return b.id(r, value), true
	}
	return nil, false
}

// begin starts a step at r.
func (b *block) begin(l *log, r *stream.Record, engine int) {
	if b.inside > 0 {
		l.skip(b.inside, damagedStep, "its first lines are missing")
	}
	b.log, b.stage, b.site, b.checked, b.inside = l, between, r.Site, false, 0
	b.step.Batch, b.previous = b.previous, b.step.Batch
	b.step.IDs = b.ids.remember(b.step.IDs)
	b.step.begin(r.Line)
	b.step.Engine, b.step.Source.File = engine, l.options.Name // the step may end in another part
	b.step.startedAt(r.Stamp)
}

// startsInside notes that the log starts inside a step. It is counted once its process is known to count.
func (b *block) startsInside(line int) {
	if b.inside == 0 {
		b.inside = line
	}
}

// header reads the number of requests.
func (b *block) header(r *stream.Record, value []byte) (rest []byte) {
	b.want, b.stage = 0, wantID
	n, rest, ok := b.count(r, keyHeader, value)
	if !ok || !b.log.within(r.Line, n, maxRequests, "requests in a step") {
		return nil
	}
	b.want = n
	if n == 0 {
		b.stage = listed
	}
	return rest
}

func (b *block) id(r *stream.Record, value []byte) (rest []byte) {
	if !b.expects(wantID, r, keyID) {
		return nil
	}
	value = stream.Space(value)
	id, ok := b.ids.next(value)
	if !ok {
		i := bytes.Index(value, []byte(keyContext))
		if i >= 0 {
			value, rest = value[:i], value[i:]
		}
		value = bytes.TrimRight(value, " \t,")
		if len(value) == 0 {
			b.drop(damagedStep, "the request id at line %d is empty", r.Line)
			return nil
		}
		id = b.ids.intern(value)
		b.log.checkIDs(r.Line, &b.ids)
	}
	if len(b.step.IDs) == b.held {
		b.held++
		b.log.hold(r.Line, 1)
	}
	b.step.IDs = append(b.step.IDs, id)
	b.stage = wantContext
	return rest
}

func (b *block) context(r *stream.Record, value []byte) (rest []byte) {
	if !b.expects(wantContext, r, keyContext) {
		return nil
	}
	n, rest, ok := b.count(r, keyContext, value)
	if ok {
		b.step.Batch = append(b.step.Batch, model.Request{Context: n})
		b.stage = wantTokens
	}
	return rest
}

func (b *block) tokens(r *stream.Record, value []byte) (rest []byte) {
	if !b.expects(wantTokens, r, keyTokens) {
		return nil
	}
	n, rest, ok := b.count(r, keyTokens, value)
	if !ok {
		return nil
	}
	last := &b.step.Batch[len(b.step.Batch)-1]
	*last = model.NewRequest(last.Context, n)
	s := string(rest)
	if s == markDecoding || s == markPrefill {
		last.Decoding, b.step.stated = s == markDecoding, true
	}
	b.stage = wantID
	if len(b.step.Batch) == b.want {
		b.stage = listed
	}
	return rest
}

// expects reports whether the block is at the stage, and skips the step if not.
func (b *block) expects(s stage, r *stream.Record, key string) bool {
	if b.stage != s {
		b.outOfTurn(r, key)
		return false
	}
	return true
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

// missing says which line of the batch comes next.
func (b *block) missing() string {
	key, request := keyID, len(b.step.IDs)
	switch b.stage {
	case wantContext:
		key = keyContext
	case wantTokens:
		key = keyTokens
	default:
		request++
	}
	return fmt.Sprintf("%q of request %d of %d is due", key, request, b.want)
}

// listing reports whether the block is in the middle of its requests.
func (b *block) listing() bool { return b.stage >= wantID && b.stage < listed }

// count reads a field's value, and skips the step if it is not a whole count.
func (b *block) count(r *stream.Record, key string, value []byte) (n int, rest []byte, ok bool) {
	n, rest, ok = stream.Count(stream.Space(value))
	if ok && len(rest) == 0 && !r.Cut {
		return n, nil, true
	}
	switch {
	case !ok || !endsNumber(rest):
		b.drop(damagedStep, "%q at line %d has %s, which is not a count", key, r.Line, quote(stream.Space(value)))
	case len(rest) == 0, r.Joined && len(stream.Space(rest)) > 0 && rest[0] != '\r':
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
	return bytes.IndexByte([]byte(" \t,;"), rest[0]) >= 0 && (len(rest) == 1 || !stream.IsDigit(rest[1]))
}

// drop skips the step, once, and passes over the rest of its lines.
func (b *block) drop(kind, format string, args ...any) {
	if b.stage != discarded {
		b.stage, b.streak = discarded, 0
		b.log.skip(b.step.Source.Line, kind, format, args...)
	}
}

// batch returns the step, for emitting.
func (b *block) batch() *queued {
	if len(b.step.IDs) > 0 && b.step.IDs[0] == noID {
		b.step.IDs = b.step.IDs[:0]
	}
	return &b.step
}

// findKey returns the line from the first of the keys on, with what precedes it. It is for
// lines behind a prefix that is not known.
func findKey(line []byte, keys ...string) (lead, from []byte, ok bool) {
	for colon := 0; ; colon++ {
		i := bytes.IndexByte(line[colon:], ':')
		if i < 0 {
			return nil, nil, false
		}
		colon += i
		for _, key := range keys {
			at := colon + 1 - len(key)
			if at >= 0 && string(line[at:colon+1]) == key && (at == 0 || !stream.IsWord(line[at-1])) {
				return line[:at], line[at:], true
			}
		}
	}
}

// trustedAfter is how many steps in a row must follow on exactly before a jump is taken for a
// loss. Logs that sample their steps, or reuse ids, never get that far.
const trustedAfter = 8

// continuity reveals losses that leave a block well formed. A request's context grows by no more than its
// tokens from one step to the next, so a larger jump means lost lines. It counts the requests that both steps have.
type continuity struct {
	steady, ahead, others int
	spliced               bool // the first followed on, and the later ones are ahead
}

func (b *block) continuity() (c continuity) {
	b.ids.at = 0
	for i, r := range b.step.Batch {
		at := b.ids.indexOf(b.step.IDs[i])
		if at < 0 || at >= len(b.previous) {
			continue
		}
		switch was := b.previous[at]; {
		case r.Context == was.Context+was.Tokens:
			c.steady++
			c.spliced = false
		case was.Decoding && r.Tokens > 1 && c.ahead == 0: // a new request under a reused id
		case r.Context > was.Context+was.Tokens:
			c.ahead++
			c.spliced = c.steady > 0
		default:
			c.others++
		}
	}
	return c
}

// usable checks a whole step against those before it. The number is -1 if it has none.
func (b *block) usable(number int) bool {
	c, l := b.continuity(), b.log
	m := markOf(&b.step, number)
	m.sparse, m.goesOn = true, c.steady > 0
	isNew, _ := l.admit(m)
	if !isNew {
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

// dropDoubledLines has the scanner drop the copies, if the first steps have each line more than
// once, as two log handlers write them. Otherwise a copy is a line out of turn.
func (l *log) dropDoubledLines() {
	const enough = 4 // lines with a context
	last, lines := map[*stream.Origin]string{}, 0
	copied := true
	for r := range l.scanner.Ahead() {
		_, line, ok := findKey(r.Text, keyID, keyContext, keyTokens)
		if !ok {
			continue
		}
		same := last[r.Origin] == string(line)
		if !same && !copied || lines == enough {
			break
		}
		if same && !copied {
			lines++
		}
		last[r.Origin], copied = string(line), same
	}
	if lines >= enough-1 {
		l.warnOnce(0, repeatedStep, "every line is in the log more than once; each is read once")
		l.lastLines = map[stream.Origin][]byte{}
	}
}

// isCopy reports whether r repeats its process's last line, in a log whose lines are doubled.
func (l *log) isCopy(r *stream.Record) bool {
	last := l.lastLines[*r.Origin]
	if len(l.lastLines) < maxProcesses && len(r.Text) <= 2*maxName && !bytes.Equal(last, r.Text) {
		l.lastLines[*r.Origin] = append(last[:0], r.Text...)
		return false
	}
	return bytes.Equal(last, r.Text)
}
