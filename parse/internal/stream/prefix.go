package stream

import (
	"bytes"
	"cmp"
	"math"
	"time"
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
		piece, bare := e, len(s.raw) > 0 && &line[0] == &s.raw[0] && s.naming.words == 0 // no wrapper was taken off the line
		message, numberAt := s.cutPrefix(&piece, line)
		if !e.Stamp.Known() && len(s.queue) == first {
			e.Stamp = piece.Stamp // a time in front of the line holds for all of it
		}
		if fits(message, "{") && s.loggedJSON(piece, message, false) {
			return
		}
		end := messageEnd(message)
		full, rest := line[:len(line)-len(message)+end], message[end:]
		if len(rest) > 0 {
			// In a line put together from pieces, a glued record may mean a lost piece.
			piece.Cut = e.Joined
		} else if bare && piece.Origin != nil && (numberAt > 0 || len(message) == len(line)) {
			s.prefix, s.last = append(s.prefix[:0], line[:numberAt]...), piece.Record
		}
		if s.pushed == 0 && len(rest) == 0 && !e.Joined && bytes.HasSuffix(s.raw, message) {
			piece.Raw = s.raw
		}
		piece.Repeated = Has(message[:end], "x across cluster]")
		s.push(&piece, full, message[:end])
		line = bytes.TrimLeft(rest, "\r\n")
	}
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

// A Stamp is when a record was logged. The zero Stamp is unknown.
type Stamp struct {
	Seconds float64 // since 1970; a time without a zone is taken as UTC, and one without a year as in FirstYear
	Fine    bool    // it has fractions of a second

	yearless, leapDay bool
}

// FirstYear is that of a log whose timestamps have none, as vLLM's do not.
const FirstYear = 2001

// A calendar keeps such timestamps going on, into a new year and past a 29 February.
type calendar struct{ last, shift, leap float64 }

func (c *calendar) place(s Stamp) Stamp {
	const day, year, march = 24 * 60 * 60, 365 * 24 * 60 * 60, 983404800 // of FirstYear, which has no leap day
	if !s.yearless {
		return s
	}
	// Only a jump of ten months is one into a new year, or back for a late line.
	if years := math.Round(0.6 * (cmp.Or(c.last, s.Seconds) - s.Seconds) / year); years != 0 {
		c.shift, c.leap = c.shift+years*year+c.leap, 0
	}
	c.last = s.Seconds
	if s.leapDay {
		c.leap = day
	} else if s.Seconds >= march {
		s.Seconds += c.leap
	}
	return Stamp{Seconds: s.Seconds + c.shift, Fine: s.Fine}
}

// Known reports whether the record had a timestamp.
func (s Stamp) Known() bool { return s.Seconds != 0 }

// ParseStamp reads the timestamp that a text starts with, if there is one.
func ParseStamp(b []byte) Stamp {
	stamp, _, _ := cutStamp(b)
	return stamp
}

// cutStamp reads "[YYYY-]MM-DD(T| )HH:MM:SS[(.|,)FRACTION][Z|±HH:MM]".
func cutStamp(b []byte) (stamp Stamp, rest []byte, ok bool) {
	year, rest := FirstYear, b
	if fits(rest, "0000-") {
		year, rest = 100*twoDigits(rest)+twoDigits(rest[2:]), rest[5:]
	}
	if !fits(rest, "00-00?00:00:00") {
		return Stamp{}, b, false
	}
	at := time.Date(year, time.Month(twoDigits(rest)), twoDigits(rest[3:]),
		twoDigits(rest[6:]), twoDigits(rest[9:]), twoDigits(rest[12:]), 0, time.UTC)
	stamp.yearless, stamp.leapDay = len(rest) == len(b), string(rest[:5]) == "02-29"
	fraction, rest := 0.0, rest[14:]
	if fits(rest, ".0") || fits(rest, ",0") {
		n, after, _ := Count(rest[1:])
		fraction, stamp.Fine, rest = min(float64(n)/math.Pow10(len(rest)-1-len(after)), 1), true, after
	}
	stamp.Seconds = float64(at.Unix()) + fraction
	switch {
	case fits(rest, "Z"):
		rest = rest[1:]
	case fits(rest, "+00:00"), fits(rest, "-00:00"):
		offset := float64(3600*twoDigits(rest[1:]) + 60*twoDigits(rest[4:]))
		if rest[0] == '+' {
			offset = -offset
		}
		stamp.Seconds, rest = stamp.Seconds+offset, rest[6:]
	}
	return stamp, rest, true
}

// fits reports whether b starts with shape, in which 0 stands for any digit and ? for any byte.
func fits(b []byte, shape string) bool {
	if len(b) < len(shape) {
		return false
	}
	for i := range len(shape) {
		if b[i] != shape[i] && shape[i] != '?' && (shape[i] != '0' || !IsDigit(b[i])) {
			return false
		}
	}
	return true
}

func twoDigits(b []byte) int { return int(b[0]-'0')*10 + int(b[1]-'0') }
