package stream

import (
	"bytes"
	"maps"
	"slices"
)

// An envelope is what the layers around a message have said so far.
type envelope struct {
	Record
	container string
}

// A partial is the start of a line that a container runtime split.
type partial struct {
	envelope
	text []byte
}

// unwrap queues the records of one line.
func (s *Scanner) unwrap(line []byte) error {
	e := &envelope{Record: Record{Line: s.lines.number, Cut: s.lines.cut}}
	// A file that was truncated under its writer has a hole of zeros, and files that were
	// concatenated have byte-order marks inside.
	line, _ = Cut(bytes.TrimLeft(line, "\x00"), "\xef\xbb\xbf")
	line = bytes.TrimSuffix(line, []byte("\r"))
	text, stream, more, ok := e.docker(line)
	if ok {
		return s.join(*e, text, stream, more)
	}
	if s.inList || string(line) == "[" {
		done, err := s.listItem(*e, line)
		if done {
			return err
		}
	}
	if s.JSON && len(line) > 0 && line[0] == '{' {
		e.Origin = s.untagged
		s.push(e, line, line)
		return nil
	}
	line = e.label(s.stripColour(line))
	if s.naming.words > 0 {
		e.container += s.naming.name(line)
	}
	text, stream, more, ok = e.cri(line)
	if ok {
		return s.join(*e, text, stream, more)
	}
	s.split(*e, line)
	return nil
}

// docker reads a line of the json-file driver. A text without a newline goes on in the next.
func (e *envelope) docker(line []byte) (text, stream []byte, more, ok bool) {
	if !fits(line, `{"log"`) {
		return nil, nil, false, false
	}
	j := NewJSON(line)
	for key := range j.Object() {
		switch string(key) {
		case "log":
			text = j.String()
		case "stream":
			stream = j.String()
		case "time":
			e.Stamp = ParseStamp(j.Text())
		default:
			j.Skip()
		}
	}
	if !j.Ended() {
		return nil, nil, false, true // the text is escaped and may be cut, so none of it is used
	}
	text, ended := bytes.CutSuffix(text, []byte("\n"))
	e.Cut = false
	return text, stream, !ended && stream != nil, true
}

// cri reads "TIME stdout F text", where P in place of F marks a text that goes on.
func (e *envelope) cri(line []byte) (text, stream []byte, more, ok bool) {
	stamp, rest, ok := cutStamp(line)
	if !ok || !fits(rest, " std??? F") && !fits(rest, " std??? P") {
		return nil, nil, false, false
	}
	e.Stamp = stamp
	text, _ = Cut(rest[len(" stdout F"):], " ")
	return text, rest[1:len(" stdout")], rest[len(" stdout ")] == 'P', true
}

// label cuts the name that kubectl ("[pod/a/b] ") or compose ("name-1  | ") gives a container.
func (e *envelope) label(line []byte) []byte {
	if fits(line, "[pod/") {
		name, rest, ok := bytes.Cut(line[1:], []byte("] "))
		if ok && len(name) <= maxName {
			e.container = string(name)
			return rest
		}
	}
	n := 0
	for n < min(len(line), maxName) && (IsWord(line[n]) || line[n] == '-' || line[n] == '.') {
		n++
	}
	// A logger's "INFO     | " or "2025-08-25 | " is not a container: those are named in lower case.
	rest, ok := Cut(Space(line[n:]), "| ")
	if ok && n > 0 && line[0] >= 'a' && line[0] <= 'z' {
		e.container = string(line[:n])
		return rest
	}
	return line
}

// join adds a piece of a line to those before it, and queues the records once it is whole.
func (s *Scanner) join(e envelope, text, stream []byte, more bool) error {
	if !more && len(s.partial) == 0 {
		s.split(e, s.stripColour(text))
		return nil
	}
	key := e.container + " " + string(stream)
	p := s.partial[key]
	if p == nil {
		p = &partial{envelope: e}
		s.partial[key] = p
	} else {
		p.Joined, p.Cut = true, e.Cut
	}
	p.text = append(p.text, text...)
	if !more {
		delete(s.partial, key)
		s.split(p.envelope, s.stripColour(p.text))
	}
	held := 0
	for _, p := range s.partial {
		held += max(len(p.text), MaxLine/maxOrigins)
	}
	if held > MaxLine {
		clear(s.partial)
		return ErrLongLine
	}
	return nil
}

// flushPartial queues the first line that the log left unfinished, and reports whether there was one.
func (s *Scanner) flushPartial() bool {
	if len(s.partial) == 0 {
		return false
	}
	key := slices.Min(slices.Collect(maps.Keys(s.partial)))
	p := s.partial[key]
	delete(s.partial, key)
	p.Cut = true
	s.split(p.envelope, s.stripColour(p.text))
	return true
}

const escape = 0x1b

// stripColour drops a terminal's control sequences. The result may lie in s.scratch, and
// so may the argument: the text only ever moves to the left.
func (s *Scanner) stripColour(line []byte) []byte {
	out, from := s.scratch[:0], 0
	for i := 0; ; {
		next := bytes.IndexByte(line[i:], '[')
		if next < 0 {
			break
		}
		i += next
		escaped := i > from && line[i-1] == escape
		n := sequenceLength(line[i:], escaped)
		if n > 0 {
			out = append(out, line[from:i]...)
			if escaped {
				out = out[:len(out)-1]
			}
			from = i + n
		}
		i += max(n, 1)
	}
	if from == 0 {
		return line
	}
	s.scratch = append(out, line[from:]...)
	return s.scratch
}

// sequenceLength measures the control sequence that b starts with, from its bracket on.
// Pasted logs lose the escape byte, so a colour such as "[0;36m" counts without it.
func sequenceLength(b []byte, escaped bool) int {
	n := 1
	for n < len(b) && (IsDigit(b[n]) || b[n] == ';' || escaped && b[n] == '?') {
		n++
	}
	switch {
	case n == len(b):
		return 0
	case escaped && b[n] >= '@' && b[n] <= '~':
		return n + 1
	case b[n] == 'm' && n > 1 && (b[n-1] == '0' || n > 2) && !fits(b[n:], "ms]"):
		return n + 1
	}
	return 0
}

// listItem takes a line of an indented JSON list, whose objects become one record each.
// It reports false for a line that is no part of the list.
func (s *Scanner) listItem(e envelope, line []byte) (done bool, err error) {
	text, indent := Space(line), len(line)-len(Space(line))
	if len(s.partial) > 0 && (len(text) == 0 || indent > s.indent || text[0] == '}') {
		return true, s.join(e, text, nil, len(text) == 0 || indent > s.indent)
	}
	s.flushPartial()    // an object that is cut short
	s.last.Origin = nil // keeps the list's lines off the fast path
	switch string(text) {
	case "[", "][", "]", "":
		s.inList = string(text) != "]"
		return true, nil
	case "{":
		s.indent = indent
		return true, s.join(e, text, nil, true)
	}
	s.inList = text[0] == '{'
	return false, nil
}
