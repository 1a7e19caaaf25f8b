// Package stream turns the bytes of a log into records: what a process wrote, without
// what compression, containers, terminals and loggers have put around it.
package stream

import (
	"bytes"
	"fmt"
	"io"
	"iter"
	"slices"
)

const (
	// The most that Ahead holds.
	aheadBytes   = 4 << 20
	aheadRecords = 32 << 10

	maxRecords = 1 << 16 // of one line; each update of a progress bar is one
)

// ErrCrowdedLine is the error for a line beyond that.
var ErrCrowdedLine = fmt.Errorf("the line holds more than the limit of %d messages", maxRecords)

// A Record is one message. A line may hold several, and a container may spread one over several lines.
type Record struct {
	Text   []byte // the message
	Full   []byte // the message behind its process tag and logger prefix
	Line   int
	Origin *Origin // never nil
	Site   string  // the source file that logged it, if the prefix says
	Stamp  Stamp

	Plain    bool // Full is a whole line as the file has it
	Cut      bool // its end may be missing
	Joined   bool // put together from pieces, of which one may be missing
	Repeated bool // Ray printed it late, in place of several like it
}

// A Scanner reads records.
type Scanner struct {
	// JSON says that a line which starts with a brace is itself the record, and not a logger's envelope.
	JSON bool

	lines lines
	raw   []byte // the last line that was unwrapped

	queue       []Record
	pushed      int // records of the last line
	head, owned int // queue[head:] is unread; queue[:owned] has its own copy of the text

	// Nearly every line starts as the one before did, so the last prefix is kept with what it meant.
	prefix []byte
	last   Record

	naming   naming
	calendar calendar
	inList   bool // of JSON objects that may take several lines each
	indent   int  // of their braces
	origins  map[originKey]*Origin
	untagged *Origin
	partial  map[string]*partial // by container and stream
	site     string              // the last one, to be shared
	scratch  []byte
}

// NewScanner reads the text that Decode returns.
func NewScanner(r io.Reader) *Scanner {
	s := &Scanner{lines: lines{r: r, size: firstRead}, origins: map[originKey]*Origin{}, partial: map[string]*partial{}}
	s.untagged = s.origin("", nil, nil)
	return s
}

// ContinueFrom makes the scanner read its lines as the scanner of the part before did.
func (s *Scanner) ContinueFrom(before *Scanner) {
	s.JSON, s.naming, s.calendar = before.JSON, before.naming, before.calendar
}

// Line returns the number of the last line that was read.
func (s *Scanner) Line() int { return s.lines.number }

// Next returns the next record, which is valid until the next call of any method.
func (s *Scanner) Next() (*Record, error) {
	for s.head == len(s.queue) {
		line, err := s.lines.next()
		if err == nil && s.asBefore(line) {
			return &s.last, nil
		}
		s.queue, s.head, s.owned = s.queue[:0], 0, 0
		err = s.enqueue(line, err)
		if err != nil {
			return nil, err
		}
	}
	s.head++
	return &s.queue[s.head-1], nil
}

// asBefore is the fast path: it fills s.last if the line is one plain message behind the last prefix.
func (s *Scanner) asBefore(line []byte) bool {
	if len(line) > 0 && line[len(line)-1] == '\r' {
		line = line[:len(line)-1]
	}
	if s.last.Origin == nil || s.lines.cut || len(line) == 0 || !bytes.HasPrefix(line, s.prefix) {
		return false
	}
	// The prefix is kept up to the logger's line number, which differs from field to field.
	_, message, _ := Count(line[len(s.prefix):])
	message, ok := Cut(message, "] ")
	if len(s.prefix) == 0 { // of all prefixes, only a container's name and its bar start in lower case
		message, ok = line, line[0] == ' ' || line[0]-'a' < 26 && bytes.IndexByte(line, '|') < 0
	}
	// Colours, progress bars and the prefix of a glued record all have a bracket.
	if !ok || len(message) == 0 || bytes.IndexByte(message, '[') >= 0 || bytes.IndexByte(message, '(') >= 0 {
		return false
	}
	s.last.Text, s.last.Full, s.last.Line, s.last.Plain = message, line, s.lines.number, true
	return true
}

// Unread returns some of the text that follows the last record, as it is in the file.
func (s *Scanner) Unread() []byte {
	if s.head < len(s.queue) {
		return nil
	}
	return s.lines.unread
}

// Skip passes over so many bytes of Unread, which are so many whole lines.
func (s *Scanner) Skip(size, lines int) {
	s.lines.unread = s.lines.unread[size:]
	s.lines.number += lines
}

// enqueue takes what lines.next returned.
func (s *Scanner) enqueue(line []byte, err error) error {
	if err != nil {
		if s.flushPartial() {
			return nil
		}
		return err
	}
	s.raw, s.pushed = line, 0
	err = s.unwrap(line)
	if s.pushed > maxRecords {
		err = ErrCrowdedLine
	}
	if err != nil {
		s.lines.unread, s.lines.err = nil, err
	}
	return err
}

// Peek returns the next record without moving past it.
func (s *Scanner) Peek() (*Record, error) {
	for s.head == len(s.queue) {
		s.queue, s.head, s.owned = s.queue[:0], 0, 0
		err := s.enqueue(s.lines.next())
		if err != nil {
			return nil, err
		}
	}
	return &s.queue[s.head], nil
}

// Ahead yields the coming records, up to a bound, and keeps them for Next. A read error
// ends the sequence, and Next reports it in its turn.
func (s *Scanner) Ahead() iter.Seq[*Record] {
	return func(yield func(*Record) bool) {
		for i, size := s.head, 0; size < aheadBytes && i-s.head < aheadRecords; i++ {
			for i == len(s.queue) {
				s.own()
				if s.enqueue(s.lines.next()) != nil {
					return
				}
			}
			size += len(s.queue[i].Full)
			if !yield(&s.queue[i]) {
				return
			}
		}
	}
}

// own copies the queued text out of the buffers that the next line overwrites.
func (s *Scanner) own() {
	for ; s.owned < len(s.queue); s.owned++ {
		r := &s.queue[s.owned]
		r.Full = bytes.Clone(r.Full)
		r.Text = r.Full[len(r.Full)-len(r.Text):]
	}
}

// Rest ends the scan. It returns the last line that Peek read and all that follows, unchanged.
// Empty lines stand in for those before it, so that line numbers hold.
func (s *Scanner) Rest() io.Reader {
	held := slices.Concat(bytes.Repeat([]byte("\n"), s.lines.number-1), s.lines.whole(s.raw), s.lines.unread)
	return io.MultiReader(bytes.NewReader(held), s.lines.r)
}
