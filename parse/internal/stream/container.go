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
func (s *Scanner) unwrap(line []byte) {
	e := &envelope{Record: Record{Line: s.lines.number, Cut: s.lines.cut}}
	// A file that was truncated under its writer has a hole of zeros, and files that were
	// concatenated have byte-order marks inside.
	line, _ = Cut(bytes.TrimLeft(line, "\x00"), "\xef\xbb\xbf")
	line = bytes.TrimSuffix(line, []byte("\r"))
	switch {
	case fits(line, `{"log"`) && s.loggedJSON(*e, line, true):
		return
	case (s.inList || string(line) == "[") && s.listItem(*e, line):
		return
	case s.JSON && fits(line, "{"):
		e.Origin = s.untagged
		s.push(e, line, line)
		return
	}
	line = e.label(s.stripColour(line))
	if s.naming.words > 0 {
		e.container += nameOf(s.naming.nameWords(line), s.naming.words)
	}
	// CRI writes "TIME stdout F text", with P in place of F for a text that goes on.
	stamp, rest, ok := cutStamp(line)
	if ok && (fits(rest, " std??? F") || fits(rest, " std??? P")) {
		text, _ := Cut(rest[len(" stdout F"):], " ")
		e.Stamp = stamp
		s.join(*e, text, rest[1:len(" stdout")], rest[len(" stdout ")] == 'P')
	} else {
		s.split(*e, line)
	}
}

// loggedJSON queues the message of a JSON logger's or a collector's record, and reports whether b is one.
// In those of Docker's json-file driver, a message without a newline goes on in the next.
func (s *Scanner) loggedJSON(e envelope, b []byte, docker bool) bool {
	var message, stream []byte
	j := NewJSON(b)
	for key := range j.Object() {
		switch k := string(key); {
		case k == "kubernetes" && j.Peek() == '{':
			for key := range j.Object() {
				e.nameServer(key, j.Text())
			}
		case j.Peek() != '"':
			j.Skip()
		case k == "message", k == "msg", k == "MESSAGE", k == "log", k == "textPayload":
			message = j.String()
		case k == "asctime", k == "timestamp", k == "@timestamp", k == "time":
			s.cutTime(&e, j.String())
		case k == "stream" && docker:
			stream = j.String()
		default:
			e.nameServer(key, j.String())
		}
	}
	if !docker && (message == nil || s.JSON && !Has(message, "{")) {
		return false
	}
	if j.Peek() == 0 && j.err == nil { // the message of one that is cut or glued is not used
		text, ended := bytes.CutSuffix(message, []byte("\n"))
		e.Cut, s.scratch = false, nil // it may hold the line's earlier records
		s.join(e, text, stream, !ended && stream != nil)
	}
	return true
}

// nameServer takes a field of a collector's record, if it says where the message is from.
func (e *envelope) nameServer(key, value []byte) {
	switch string(key) {
	case "host", "hostname", "_HOSTNAME", "pod", "pod_name", "container", "container_name", "CONTAINER_NAME":
		if len(e.container)+len(value) < maxName {
			e.container += " " + string(value)
		}
	}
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
func (s *Scanner) join(e envelope, text, stream []byte, more bool) {
	if !more && (len(s.partial) == 0 || stream == nil) {
		s.split(e, s.stripColour(text))
		return
	}
	key := e.container + " " + string(stream)
	p := s.partial[key]
	if p == nil {
		p = &partial{envelope: e}
		s.partial[key] = p
	}
	p.Joined, p.Cut, p.text = p.text != nil, e.Cut, append(p.text, text...)
	s.held += len(text)
	if !more {
		s.release(key)
	} else if s.held > MaxLine || len(s.partial) > maxOrigins {
		clear(s.partial)
		s.lines.stop(ErrLongLine)
	}
}

func (s *Scanner) release(key string) {
	p := s.partial[key]
	delete(s.partial, key)
	s.held -= len(p.text)
	s.split(p.envelope, s.stripColour(p.text))
}

// flushPartial queues the first line that the log left unfinished, and reports whether there was one.
func (s *Scanner) flushPartial() bool {
	if len(s.partial) == 0 {
		return false
	}
	key := slices.Min(slices.Collect(maps.Keys(s.partial)))
	s.partial[key].Cut = true
	s.release(key)
	return true
}

// stripColour drops a terminal's control sequences. The result may lie in s.scratch, and
// so may the argument: the text only ever moves to the left.
func (s *Scanner) stripColour(line []byte) []byte {
	out, from := s.scratch[:0], 0
	for i, next := 0, bytes.IndexByte(line, '['); next >= 0; next = bytes.IndexByte(line[i:], '[') {
		i += next
		before, escaped := bytes.CutSuffix(line[from:i], []byte("\x1b"))
		n := sequenceLength(line[i:], escaped)
		if n > 0 {
			out, from = append(out, before...), i+n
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
	if n < len(b) && (escaped && b[n] >= '@' && b[n] <= '~' || b[n] == 'm' && (b[n-1] == '0' || n > 2) && !fits(b[n:], "ms]")) {
		return n + 1
	}
	return 0
}

// listItem takes a line of an indented JSON list, whose objects become one record each.
// It reports false for a line that is no part of the list.
func (s *Scanner) listItem(e envelope, line []byte) bool {
	text, indent := Space(line), len(line)-len(Space(line))
	inside := len(s.partial) > 0 && (len(text) == 0 || indent > s.indent)
	if !inside && !fits(text, "}") {
		s.flushPartial()                      // an object that is cut short
		s.last.Origin, s.indent = nil, indent // keeps the list's lines off the fast path
	}
	switch bracket := slices.Contains([]string{"[", "][", "]", ""}, string(text)); {
	case len(s.partial) > 0, string(text) == "{":
		s.join(e, text, []byte("list"), inside || string(text) == "{")
	case bracket:
		s.inList = string(text) != "]"
	default:
		s.inList = text[0] == '{'
		return false
	}
	return true
}
