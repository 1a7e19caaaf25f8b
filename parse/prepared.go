package parse

import (
	"bytes"
	"slices"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// Nearly all of a large log is plain steps: whole, undamaged, and written like the one before.
// A format's preparer reads those from a chunk of the log without regard to what came earlier, so
// chunks can be prepared on several cores. The decoder then takes each prepared step in its turn,
// if its state allows, and reads any other line the usual way.

// plainSteps are the steps that a preparer has found in a chunk.
type plainSteps struct {
	steps    []plainStep
	next     int // the first that the decoder has not passed
	requests model.Batch
	ids      []string
}

// A plainStep is such a step.
type plainStep struct {
	before, after int // the chunk's bytes from the step's start on, and from its end on
	requests, ids int // the ends of its parts of those lists
	seconds       float64
}

func (p *plainSteps) reset() {
	p.steps, p.next, p.requests, p.ids = p.steps[:0], 0, p.requests[:0], p.ids[:0]
}

// add ends a step, whose requests and ids have been appended.
func (p *plainSteps) add(before, after []byte, seconds float64) {
	p.steps = append(p.steps, plainStep{len(before), len(after), len(p.requests), len(p.ids), seconds})
}

// at returns the index of the step that the unread text starts with, or -1.
func (p *plainSteps) at(unread []byte) int {
	for p.next < len(p.steps) && p.steps[p.next].before > len(unread) {
		p.next++
	}
	if p.next == len(p.steps) || p.steps[p.next].before != len(unread) {
		return -1
	}
	return p.next
}

// lists returns the requests and the ids of a step.
func (p *plainSteps) lists(i int) (model.Batch, []string) {
	var from plainStep
	if i > 0 {
		from = p.steps[i-1]
	}
	return p.requests[from.requests:p.steps[i].requests], p.ids[from.ids:p.steps[i].ids]
}

// rest returns what follows a step, given the text from its start on.
func (p *plainSteps) rest(i int, unread []byte) []byte { return unread[len(unread)-p.steps[i].after:] }

// plainBlocks prepares the scheduler format's steps whose lines follow each other behind one prefix.
type plainBlocks struct {
	plainSteps
	prefixes [][]byte // of each step, up to the logger's line number
	expected []string // the ids of the last step, which may be of an earlier chunk

	prefix []byte
	// Each kind of line up to its value, with the newline before it.
	header, id, context, tokens, time []byte
}

func (p *plainBlocks) Prepare(text []byte) {
	p.expected = slices.Clone(p.expected)
	p.reset()
	p.prefixes = p.prefixes[:0]
	for len(text) > 0 {
		requests := len(p.requests)
		rest, ok := p.step(text)
		if ok {
			text = rest
			continue
		}
		p.requests, p.ids = p.requests[:requests], p.ids[:requests]
		_, text, _ = bytes.Cut(text, []byte("\n"))
		at := bytes.Index(text, []byte(keyHeader))
		if at < 0 {
			return
		}
		text = text[bytes.LastIndexByte(text[:at], '\n')+1:]
	}
}

// Unfinished searches forwards, which is several times faster, and so only near the end.
func (*plainBlocks) Unfinished(text []byte) (n int) {
	const near = 4 << 10
	tail := text[len(text)-min(near, len(text)/2):]
	for {
		at := bytes.Index(tail, []byte(keyHeader))
		if at < 0 {
			return n
		}
		end := bytes.LastIndexByte(tail[:at], '\n')
		if end >= 0 {
			n = len(tail) - end - 1
		}
		tail = tail[at+len(keyHeader):]
	}
}

// step reads the step that the text starts with.
func (p *plainBlocks) step(text []byte) (rest []byte, ok bool) {
	if len(p.header) == 0 || !bytes.HasPrefix(text, p.header) {
		if !p.learnHeader(text) {
			return nil, false
		}
	}
	n, rest, ok := stream.Count(text[len(p.header):])
	if !ok || n == 0 || n > maxRequests {
		return nil, false
	}
	expected := p.expected
	for n > 0 && ok {
		var known int
		rest, known = p.knownRequests(rest, expected[:min(n, len(expected))])
		n, expected = n-known, expected[known:]
		if n > 0 {
			rest, expected, ok = p.request(rest, expected)
			n--
		}
	}
	if ok {
		rest, ok = p.behind(rest, &p.time, keyTime)
	}
	seconds, rest, timed := stream.Duration(rest)
	rest, ended := stream.Cut(rest, "\n")
	if ok && timed && ended {
		p.add(text, rest, seconds)
		p.prefixes = append(p.prefixes, p.prefix)
		_, p.expected = p.lists(len(p.steps) - 1)
	}
	return rest, ok && timed && ended
}

// knownRequests reads requests for as long as they have the expected ids and the known leads.
// Nearly all of a log's bytes pass through this loop.
func (p *plainBlocks) knownRequests(text []byte, expected []string) (rest []byte, n int) {
	const valuesRoom = 2 * maxName
	idLead, contextLead, tokensLead := p.id, p.context, p.tokens
	if len(idLead) == 0 || len(contextLead) == 0 || len(tokensLead) == 0 {
		return text, 0
	}
	requests := slices.Grow(p.requests, len(expected))[:len(p.requests)+len(expected)]
	added, room := requests[len(p.requests):], len(idLead)+len(contextLead)+len(tokensLead)+valuesRoom
	for ; n < len(added) && len(text) >= room; n++ {
		at := len(idLead) + len(expected[n])
		if !startsWith(text, idLead) || string(text[len(idLead):at]) != expected[n] || !startsWith(text[at:], contextLead) {
			break
		}
		context, at := shortCount(text, at+len(contextLead))
		if context < 0 || !startsWith(text[at:], tokensLead) {
			break
		}
		tokens, at := shortCount(text, at+len(tokensLead))
		if tokens < 0 {
			break
		}
		added[n], text = model.NewRequest(context, tokens), text[at:]
	}
	p.requests, p.ids = requests[:len(p.requests)+n], append(p.ids, expected[:n]...)
	return text, n
}

// startsWith is bytes.HasPrefix for a text that is no shorter than the lead. It compares a lead of the
// usual length as two blocks that overlap, which takes no loop and a third off the time of Prepare.
func startsWith(text, lead []byte) bool {
	n := len(lead)
	if n < 48 || n > 96 {
		return bytes.HasPrefix(text, lead)
	}
	return same(text, lead) && same(text[16:], lead[16:]) && same(text[32:], lead[32:]) &&
		same(text[n-48:], lead[n-48:]) && same(text[n-32:], lead[n-32:]) && same(text[n-16:], lead[n-16:])
}

func same(a, b []byte) bool { return *(*[16]byte)(a) == *(*[16]byte)(b) }

// shortCount reads up to nine digits at the offset, or returns -1.
func shortCount(text []byte, at int) (n, end int) {
	for i, c := range text[at : at+10] {
		if !stream.IsDigit(c) && i > 0 {
			return n, at + i
		} else if !stream.IsDigit(c) {
			break
		}
		n = n*10 + int(c-'0')
	}
	return -1, at
}

// request reads any request's three lines.
func (p *plainBlocks) request(text []byte, expected []string) (rest []byte, _ []string, ok bool) {
	rest, ok = p.behind(text, &p.id, keyID)
	id, expected := readID(rest, expected)
	if !ok || id == "" {
		return nil, nil, false
	}
	rest, hasContext := p.behind(rest[len(id):], &p.context, keyContext)
	context, rest, isContext := stream.Count(rest)
	rest, hasTokens := p.behind(rest, &p.tokens, keyTokens)
	tokens, rest, isTokens := stream.Count(rest)
	p.requests, p.ids = append(p.requests, model.NewRequest(context, tokens)), append(p.ids, id)
	return rest, expected, hasContext && isContext && hasTokens && isTokens
}

// readID returns the id that ends the line, or "" if it could be more than an id.
func readID(text []byte, expected []string) (id string, _ []string) {
	const near = 8
	value, _, _ := bytes.Cut(text[:min(len(text), maxName)], []byte("\n"))
	for i, id := range expected[:min(near, len(expected))] {
		if id == string(value) {
			return id, expected[i+1:]
		}
	}
	if bytes.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' || r == '[' || r == '(' || r == ',' || r == ':' }) {
		return "", nil
	}
	return string(value), expected
}

// behind returns what follows the lead of the line with the key. It learns the lead if that has changed.
func (p *plainBlocks) behind(text []byte, lead *[]byte, key string) (rest []byte, ok bool) {
	n := len(*lead)
	if n > 0 && len(text) >= n && string(text[:n]) == string(*lead) {
		return text[n:], true
	}
	rest, ok = stream.Cut(text, "\n")
	if ok {
		rest, ok = p.cutLead(rest, key)
	}
	if ok {
		*lead = append((*lead)[:0], text[:len(text)-len(rest)]...)
	}
	return rest, ok
}

// cutLead cuts the prefix, the logger's line number and the key.
func (p *plainBlocks) cutLead(line []byte, key string) (rest []byte, ok bool) {
	rest, ok = bytes.CutPrefix(line, p.prefix)
	if ok && len(p.prefix) > 0 {
		_, rest, _ = stream.Count(rest)
		rest, ok = stream.Cut(rest, "] ")
	}
	rest, found := stream.Cut(stream.Space(rest), key)
	return stream.Space(rest), ok && found
}

// learnHeader takes the prefix of a step's first line, and forgets the leads that had the last.
func (p *plainBlocks) learnHeader(text []byte) bool {
	line, _, _ := bytes.Cut(text[:min(len(text), maxName)], []byte("\n"))
	lead, _, found := bytes.Cut(line, []byte(keyHeader))
	p.header, p.id, p.context, p.tokens, p.time = p.header[:0], p.id[:0], p.context[:0], p.tokens[:0], p.time[:0]
	if !found {
		return false
	}
	p.prefix = bytes.Clone(lead[:bytes.LastIndexByte(lead, ':')+1])
	rest, ok := p.cutLead(line, keyHeader)
	if ok {
		p.header = append(p.header, line[:len(line)-len(rest)]...)
	}
	return ok
}

// prepared takes the next step if it is plain, and its process has no step open.
func (s *scheduler) prepared() bool {
	scanner := s.log.scanner
	plain, _ := scanner.Prepared().(*plainBlocks)
	if plain == nil {
		return false
	}
	i := plain.at(scanner.Unread())
	if i < 0 {
		return false
	}
	r := scanner.Behind(plain.prefixes[i])
	if r == nil || !s.timer.Known || s.timer.Value != (timer{site: r.Site}) {
		return false
	}
	p := s.engines.of(r)
	state := &p.state
	batch, ids := plain.lists(i)
	r.Line = scanner.Line() + 1
	if !p.counted || state.stage != between || state.lacksTime || len(batch) > state.held || !s.engines.beginStep(p, r.Line) {
		return false
	}
	scanner.SkipTo(plain.rest(i, scanner.Unread()), 2+3*len(batch))
	state.begin(s.log, r, p.engine)
	state.step.Batch, state.step.IDs = append(state.step.Batch, batch...), append(state.step.IDs, ids...)
	s.timed(state, plain.steps[i].seconds)
	state.stage = between
	return true
}

// plainObjects prepares the native log's lines that are one sound step each.
type plainObjects struct {
	plainSteps
	fields []nativeFields // of each step
	reader nativeStep
}

// nativeFields are a step but for its lists.
type nativeFields struct {
	step   queued
	number int
	engine model.Optional[int]
}

func (p *plainObjects) Prepare(text []byte) {
	const hopeless = 8 // lines in a row that are not plain
	p.reset()
	p.fields = p.fields[:0]
	for misses := 0; misses < hopeless; misses++ {
		line, rest, whole := bytes.Cut(text, []byte("\n"))
		if !whole {
			return
		}
		n, step := &p.reader, &p.reader.step
		if p.isPlain(line) {
			n.lists.fill(step)
			p.requests, p.ids = append(p.requests, step.Batch...), append(p.ids, step.IDs...)
			p.add(text, rest, step.Seconds)
			p.fields = append(p.fields, nativeFields{*step, n.number, n.engine})
			misses = 0
		}
		text = rest
	}
}

func (*plainObjects) Unfinished([]byte) int { return 0 }

func (p *plainObjects) isPlain(line []byte) bool {
	if len(line) == 0 || line[0] != '{' || len(line) > maxPlainLine {
		return false
	}
	n, step := &p.reader, &p.reader.step
	rest, err := n.read(line, 0)
	return err == nil && len(rest) == 0 && n.timed && !n.badUsage && len(n.otherKeys) == 0 && n.lists.fault(step) == "" &&
		len(n.lists.tokens.values) > 0 && n.lists.ids.longest <= maxName
}

// maxPlainLine keeps a plain step within the limits, and its lists small.
const maxPlainLine = 128 << 10

// prepared takes the next step if it is plain.
func (n *native) prepared() bool {
	l := n.log
	plain, _ := l.scanner.Prepared().(*plainObjects)
	if plain == nil {
		return false
	}
	i := plain.at(l.scanner.Unread())
	if i < 0 {
		return false
	}
	l.scanner.SkipTo(plain.rest(i, l.scanner.Unread()), 1)
	fields := &plain.fields[i]
	step := &fields.step
	step.Batch, step.IDs = plain.lists(i)
	step.Source.Line = l.scanner.Line()
	step.Engine = l.engineNumber(step.Source.Line, "", fields.engine.Or(l.startup.engine))
	l.emitNew(step, fields.number)
	return true
}
