package parse

import (
	"bytes"
	"cmp"
	"slices"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// A field is a key of a line, with all that precedes it, and all that follows but for blanks.
type field struct {
	lead  []byte
	key   string
	value []byte
}

// next moves to the line's next field with one of the keys, which end in a colon, and reports whether there is one.
// A line may have an unknown prefix, and several fields.
func (f *field) next(line []byte, keys []string) bool {
	const shortest = len(keyID)
	for end := len(line) - len(f.value); len(f.value) >= shortest; {
		colon := bytes.IndexByte(line[end:], ':')
		if colon < 0 {
			break
		}
		end += colon + 1
		for _, key := range keys {
			at := end - len(key)
			if at >= 0 && line[at] == key[0] && string(line[at:end]) == key && (at == 0 || line[at-1] != '_') {
				f.lead, f.key, f.value = line[:at], key, stream.Space(line[end:])
				return true
			}
		}
	}
	return false
}

// firstField returns one with an empty key if the line has none.
func firstField(line []byte, keys ...string) *field {
	f := &field{value: line}
	f.next(line, keys)
	return f
}

// blocks reads a format of blocks, one for each process.
type blocks struct {
	*engines[block]
	keys      []string
	current   field
	lastLines map[stream.Origin][]byte // by process; nil unless the lines are doubled

	// What the format adds. survey looks at a part's first steps, and field takes one that is not
	// a request's, and reports whether it was the format's.
	survey func()
	field  func(*process[block], *stream.Record, *field) bool
	close  func(b *block, why string)
}

func (s *blocks) open() decoder {
	s.checkDoubling()
	s.survey()
	return decoder{record: s.record, resume: s.resume, finish: s.finish}
}

const logEnds = "the log ends"

func (s *blocks) finish() {
	for _, p := range s.all {
		s.close(&p.state, logEnds)
	}
	s.checkRanks()
}

func (s *blocks) record(r *stream.Record) {
	if s.lastLines != nil && s.isCopy(r) {
		return
	}
	p, f, known := s.of(r), &s.current, false
	for f.value = r.Text; f.next(r.Text, s.keys); {
		if lead := &p.state.leads[p.state.stage]; r.Raw != nil && len(stream.Space(f.lead)) == 0 {
			lead.text, lead.key, lead.record = append(lead.text[:0], r.Raw[:len(r.Raw)-len(f.value)]...), f.key, *r
		}
		known = s.take(p, r, f) || known
	}
	if !known {
		s.other(r)
	}
	for s.lastLines == nil && s.tail < keptSlots && s.err == nil && s.readKnown(p) {
	}
}

func (s *blocks) take(p *process[block], r *stream.Record, f *field) bool {
	switch {
	case f.key != keyID && f.key != keyContext && f.key != keyTokens:
		return s.field(p, r, f)
	case p.counted:
		p.state.request(r, f)
	case p.steps == 0 && f.key == keyTokens: // the log starts inside a step, which counts if its process turns out to
		p.state.inside = cmp.Or(p.state.inside, r.Line)
	}
	return true
}

// A lead is a line up to its value, with what that meant. Nearly all lines start as the last of their kind did,
// and are read straight from the file by that.
type lead struct {
	text   []byte
	key    string
	record stream.Record
}

// cut returns what follows the lead in a text, or nil.
func (l *lead) cut(text []byte) []byte {
	if len(l.text) == 0 || !bytes.HasPrefix(text, l.text) {
		return nil
	}
	return text[len(l.text):]
}

// readKnown reads the requests that are expected, and then a line that has the expected lead and only a count or a time.
func (s *blocks) readKnown(p *process[block]) bool {
	b := &p.state
	if b.stage == wantID {
		b.readExpected(s.scanner)
	}
	unread, lead := s.scanner.Unread(), &b.leads[b.stage]
	text, n := lead.cut(unread), 0
	for n < len(text) && (stream.IsDigit(text[n]) || n > 0 && (text[n] == '.' || text[n] == ' ' || text[n] == 'm' || text[n] == 's')) {
		n++
	}
	if n == len(text) || text[n] != '\n' {
		return false
	}
	s.scanner.Skip(len(lead.text)+n+1, 1)
	lead.record.Line, s.current = s.scanner.Line(), field{key: lead.key, value: text[:n]}
	s.take(p, &lead.record, &s.current)
	return true
}

// readExpected is the loop that most of a log's bytes pass through.
func (b *block) readExpected(scanner *stream.Scanner) {
	if b.leads[wantID].key != keyID || b.leads[wantContext].key != keyContext || b.leads[wantTokens].key != keyTokens {
		return
	}
	unread, expected := scanner.Unread(), b.previous.expected()
	text, batch, n := unread, b.step.Batch, 0
	for ; n < len(expected) && len(batch) < b.want; n++ {
		id, end := b.leads[wantID].cut(text), len(expected[n])
		if len(id) <= end || id[end] != '\n' || string(id[:end]) != expected[n] {
			break
		}
		context, rest := countLine(b.leads[wantContext].cut(id[end+1:]))
		tokens, rest := countLine(b.leads[wantTokens].cut(rest))
		if rest == nil {
			break
		}
		batch, text = append(batch, model.NewRequest(context, tokens)), rest
	}
	b.step.Batch, b.step.IDs, b.previous.next = batch, append(b.step.IDs, expected[:n]...), b.previous.next+n
	scanner.Skip(len(unread)-len(text), 3*n)
	b.nextRequest()
}

// countLine reads a count that ends its line, and returns the lines after it, or nil.
func countLine(text []byte) (n int, rest []byte) {
	for i, c := range text[:min(len(text), 10)] {
		if c == '\n' && i > 0 {
			return n, text[i+1:]
		} else if !stream.IsDigit(c) {
			break
		}
		n = n*10 + int(c-'0')
	}
	return 0, nil
}

// begin starts a step of p at r, and reports whether its steps count.
func (s *blocks) begin(p *process[block], r *stream.Record) bool {
	if s.beginStep(p, r.Line) {
		s.close(&p.state, "the next step starts")
		p.state.begin(s.log, r, p.engine)
	}
	return p.counted
}

// resume starts on the log's next part, in which a step may go on. But where the parts overlap, the lines that come
// next are an earlier step's, and must not finish it. The first request behind a header tells.
func (s *blocks) resume() {
	s.open()
	var writer *stream.Origin
	var id string
	for r := range s.scanner.Ahead() {
		switch f := firstField(r.Text, keyHeader, keyID, keyContext); {
		case writer == nil && f.key == keyHeader:
			writer = r.Origin
		case r.Origin != writer:
		case f.key == keyID:
			id = string(bytes.TrimRight(f.value, " \t,"))
		case f.key == keyContext:
			context, _, _ := stream.Count(f.value)
			if p := s.of(r); p.counted && id != noID && p.state.hasPassed(id, context) {
				s.abandon()
			}
			return
		}
	}
}

// hasPassed reports whether the request has had that context, or a longer one, already.
func (b *block) hasPassed(id string, context int) bool {
	was, _, known := b.log.engine(b.step.Engine).requests.last(id)
	for _, step := range append(slices.Clip(b.waiting), lateStep{queued: b.step}) {
		i := slices.Index(step.IDs, id)
		if i >= 0 && i < len(step.Batch) {
			was, known = step.Batch[i], true
		}
	}
	return known && context <= was.Context
}

func (s *blocks) abandon() {
	for _, p := range s.all {
		if p.state.stage != between && (p.state.stage != listed || p.state.want > 0) {
			p.state.drop(unfinishedStep, "the part before ends inside it, and this one starts earlier; it is read again if it comes whole")
		}
	}
}

// checkDoubling has the copies dropped, if the first steps have each line more than
// once, as two log handlers write them. Otherwise a copy is a line out of turn.
func (s *blocks) checkDoubling() {
	const enough = 8 // lines of requests, of one process
	var lines []string
	var writer *stream.Origin
	for r := range s.scanner.Ahead() {
		f := firstField(r.Text, keyID, keyContext, keyTokens)
		if f.key != "" && cmp.Or(writer, r.Origin) == r.Origin {
			lines, writer = append(lines, f.key+string(f.value)), r.Origin
		}
		if len(lines) == enough {
			break
		}
	}
	s.lastLines = nil
	if len(lines) > 1 && 2*len(slices.Compact(lines)) <= len(lines) {
		s.warnOnce(0, repeatedStep, "every line is in the log more than once; each is read once")
		s.lastLines = map[stream.Origin][]byte{}
	}
}

// isCopy reports whether r repeats its process's last line.
func (s *blocks) isCopy(r *stream.Record) bool {
	last := s.lastLines[*r.Origin]
	same := bytes.Equal(last, r.Text)
	if len(s.lastLines) < maxProcesses && len(r.Text) <= 2*maxName {
		s.lastLines[*r.Origin] = append(last[:0], r.Text...)
	}
	return same
}
