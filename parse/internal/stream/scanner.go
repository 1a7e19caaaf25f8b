// Package stream turns the bytes of a log into records: what a process wrote, without
// what compression, containers, terminals and loggers have put around it.
package stream

import (
	"bytes"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
)

// The most that Ahead holds.
const (
	aheadBytes   = 4 << 20
	aheadRecords = 32 << 10
)

// maxRecords bounds the records of one line. Each update of a progress bar is one.
const maxRecords = 1 << 16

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

	naming  naming
	inList  bool // of JSON objects that take several lines each
	origins map[originKey]*Origin
	partial map[string]*partial // by container and stream
	site    string              // the last one, to be shared
	scratch []byte
}

// NewScanner reads the text that Decode returns.
func NewScanner(r io.Reader) *Scanner {
	return &Scanner{lines: lines{r: r}, origins: map[originKey]*Origin{}, partial: map[string]*partial{}}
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
	n := len(line)
	if n > 1 && line[n-1] == '\r' {
		line = line[:n-1]
	}
	start := s.messageStart(line)
	if start < 0 || start == len(line) || s.lines.cut {
		return false
	}
	// Colours, progress bars and the prefix of a glued record all have a bracket.
	message := line[start:]
	if bytes.IndexByte(message, '[') >= 0 || bytes.IndexByte(message, '(') >= 0 {
		return false
	}
	s.last.Text, s.last.Full, s.last.Line = message, line, s.lines.number
	return true
}

// messageStart returns the length of the line's prefix if it is the last one, or else -1.
func (s *Scanner) messageStart(line []byte) int {
	i := len(s.prefix)
	if i == 0 { // no prefix starts with a space
		if s.last.Origin != nil && len(line) > 0 && line[0] == ' ' {
			return 0
		}
		return -1
	}
	if !bytes.HasPrefix(line, s.prefix) {
		return -1
	}
	// The prefix is kept up to the logger's line number, which differs from field to field.
	for i < len(line) && IsDigit(line[i]) {
		i++
	}
	if i+1 >= len(line) || line[i] != ']' || line[i+1] != ' ' {
		return -1
	}
	return i + len("] ")
}

// Unread returns some of the text that follows the last record, as it is in the file.
func (s *Scanner) Unread() []byte {
	if s.head < len(s.queue) {
		return nil
	}
	return s.lines.unread
}

// SkipTo passes over whole lines at the start of Unread, up to rest.
func (s *Scanner) SkipTo(rest []byte, lines int) {
	s.lines.unread = rest
	s.lines.number += lines
}

// Prepare has the coming chunks of the log prepared, on several cores where there are enough.
func (s *Scanner) Prepare(newPreparer func() Preparer) { s.lines.newPreparer = newPreparer }

// Prepared returns the preparer of the chunk that has the next line, or nil if there is none or
// the line is not to be read as it stands. Unread is then the rest of that chunk.
func (s *Scanner) Prepared() Preparer {
	if s.head < len(s.queue) || len(s.partial) > 0 || s.inList || s.naming.words > 0 || len(s.lines.unread) == 0 && !s.lines.nextChunk() {
		return nil
	}
	return s.lines.current.preparer
}

// Behind returns what the next line's prefix says of its message, if it differs from the last prefix
// in no more than its digits, or else nil. The prefix ends before the logger's line number.
func (s *Scanner) Behind(prefix []byte) *Record {
	switch {
	case s.last.Origin == nil:
		return nil
	case bytes.Equal(prefix, s.prefix):
		return &s.last
	case !slices.EqualFunc(prefix, s.prefix, func(a, b byte) bool { return a == b || IsDigit(a) && IsDigit(b) }):
		return nil
	}
	var e envelope
	line, _, _ := bytes.Cut(s.lines.unread, []byte("\n"))
	_, numberAt := s.cutPrefix(&e, line)
	if numberAt != len(prefix) || e.Origin == nil {
		return nil
	}
	s.prefix, s.last = append(s.prefix[:0], prefix...), e.Record
	return &s.last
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
		s.lines.stop(err)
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
	first := string(s.raw)
	if !s.lines.cut {
		first += "\n"
	}
	return io.MultiReader(strings.NewReader(strings.Repeat("\n", s.lines.number-1)+first), &s.lines)
}
