package stream

import (
	"bytes"
)

const noBreakSpace = "\u00a0"

// split queues the messages of a line. A progress bar ends without a newline, and so may
// another process's message, so a record can start anywhere.
func (s *Scanner) split(e envelope, line []byte) {
	line = bytes.TrimRight(line, "\r")
	if Has(line, noBreakSpace) { // as pasted from a web page
		line = bytes.ReplaceAll(line, []byte(noBreakSpace), []byte(" "))
	}
	first := len(s.queue)
	for len(line) > 0 && s.pushed <= maxRecords {
		piece := e
		message, numberAt := s.cutPrefix(&piece, line)
		if !e.Stamp.Known() && len(s.queue) == first {
			e.Stamp = piece.Stamp // a time in front of the line holds for all of it
		}
		if s.loggedJSON(piece, message) {
			return
		}
		end := messageEnd(message)
		full, rest := line[:len(line)-len(message)+end], message[end:]
		if len(rest) > 0 {
			// In a line put together from pieces, a glued record may mean a lost piece.
			piece.Cut = e.Joined
		} else if (numberAt > 0 || len(message) == len(line)) && len(s.queue) == first && s.startsLine(line) && piece.Origin != nil {
			s.prefix, s.last = append(s.prefix[:0], line[:numberAt]...), piece.Record
		}
		piece.Repeated = Has(message[:end], "x across cluster]")
		s.push(&piece, full, message[:end])
		line = bytes.TrimLeft(rest, "\r\n")
	}
}

// startsLine reports whether no wrapper was taken off the line, so that its prefix can be remembered.
func (s *Scanner) startsLine(line []byte) bool {
	return len(s.raw) > 0 && &line[0] == &s.raw[0] && s.naming.words == 0
}

func (s *Scanner) push(e *envelope, full, message []byte) {
	s.pushed++
	if e.Origin != nil && len(Space(message)) > 0 && s.pushed <= maxRecords {
		e.Full, e.Text = full, message
		s.queue = append(s.queue, e.Record)
	}
}

// cutPrefix reads what precedes a message: a time, process tags, and vLLM's
// "INFO 08-25 10:31:19 [core.py:359] ". numberAt is the offset of that last number, or 0.
func (s *Scanner) cutPrefix(e *envelope, line []byte) (message []byte, numberAt int) {
	message = s.cutTime(e, line)
	if len(message) < len(line) {
		message, _ = Cut(message, " ")
	}
	message, _ = cutLevel(s.cutTags(e, message))
	rest := s.cutTime(e, message)
	if len(rest) == len(message) {
		return message, 0
	}
	message = Space(rest)
	site, _, ok := bytes.Cut(message[:min(len(message), maxName)], []byte("] "))
	colon := bytes.LastIndexByte(site, ':')
	if !ok || colon < 0 || site[0] != '[' {
		return message, 0
	}
	if s.site != string(site[1:colon]) {
		s.site = string(site[1:colon])
	}
	e.Site = s.site
	return message[len(site)+len("] "):], len(line) - len(message) + colon + 1
}

// cutTime reads a timestamp, which may be in brackets, and keeps it unless a finer one is known.
func (s *Scanner) cutTime(e *envelope, b []byte) []byte {
	inner, bracket := Cut(b, "[")
	stamp, rest, ok := cutStamp(inner)
	if !ok {
		return b
	}
	if stamp.Fine || !e.Stamp.Fine {
		e.Stamp = s.calendar.place(stamp)
	}
	if bracket {
		rest, _ = Cut(rest, "]")
	}
	return rest
}

// cutLevel cuts a logger's level, if a timestamp follows it.
func cutLevel(b []byte) ([]byte, bool) {
	for _, level := range [...]string{"INFO ", "DEBUG ", "WARNING ", "ERROR ", "CRITICAL "} {
		rest, ok := Cut(b, level)
		if ok && (fits(rest, "00-00?00:00:00") || fits(rest, "0000-00-00?00:00:00")) {
			return rest, true
		}
	}
	return b, false
}

// messageEnd finds where the next record starts.
func messageEnd(message []byte) int {
	for i, c := range message {
		starts := false
		switch c {
		case '\r', '\n':
			return i
		case '(':
			_, _, starts = cutTag(message[i:])
		case 'I', 'D', 'W', 'E', 'C':
			_, starts = cutLevel(message[i:])
		}
		if starts && i > 0 {
			return i
		}
	}
	return len(message)
}

// loggedJSON queues the message of a JSON logger's record, and reports whether b is one.
func (s *Scanner) loggedJSON(e envelope, b []byte) bool {
	if !fits(b, "{") {
		return false
	}
	var message []byte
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
		default:
			e.nameServer(key, j.String())
		}
	}
	if message == nil || s.JSON && !Has(message, "{") {
		return false
	}
	if j.Ended() { // a message that is cut or glued is not used
		e.Cut, s.scratch = false, nil // it may hold the line's earlier records
		s.split(e, s.stripColour(message))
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
