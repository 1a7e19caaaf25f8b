// Package stream turns the bytes of a log into records: what a process wrote, without
// what compression, containers, terminals and loggers have put around it.
package stream

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"unicode/utf8"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"

	"stepcheck/model/document"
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
	Raw    []byte // the line as the file has it, if that ends in this message and holds no other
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

	naming   naming
	calendar calendar
	inList   bool // of JSON objects that may take several lines each
	indent   int  // of their braces
	origins  map[originKey]*Origin
	untagged *Origin
	partial  map[string]*partial // by container and stream
	held     int                 // bytes in those
	site     string              // the last one, to be shared
	scratch  []byte
}

// NewScanner reads the text that Decode returns. It reads the lines as the scanner of the part before did, if that is not nil.
func NewScanner(r io.Reader, before *Scanner) *Scanner {
	s := &Scanner{lines: lines{r: r, size: firstRead}, origins: map[originKey]*Origin{}, partial: map[string]*partial{}}
	s.untagged = s.origin("", nil, nil)
	if before != nil {
		s.JSON, s.naming, s.calendar = before.JSON, before.naming, before.calendar
	}
	return s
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
	s.last.Text, s.last.Full, s.last.Raw, s.last.Line = message, line, line, s.lines.number
	return true
}

// Unread returns some of the text that follows the last record, as it is in the file.
func (s *Scanner) Unread() []byte {
	if s.head < len(s.queue) || len(s.partial) > 0 {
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
	s.raw, s.pushed = line, 0
	if err == nil {
		s.unwrap(line)
	} else if !s.flushPartial() {
		return err
	}
	if s.pushed > maxRecords {
		s.lines.stop(ErrCrowdedLine)
	}
	return nil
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
		r.Full, r.Raw = bytes.Clone(r.Full), nil
		r.Text = r.Full[len(r.Full)-len(r.Text):]
	}
}

// Rest ends the scan. It returns the last line that Peek read and all that follows, unchanged.
// Empty lines stand in for those before it, so that line numbers hold.
func (s *Scanner) Rest() io.Reader {
	held := slices.Concat(bytes.Repeat([]byte("\n"), s.lines.number-1), s.lines.whole(s.raw), s.lines.unread)
	return io.MultiReader(bytes.NewReader(held), s.lines.r)
}

const (
	// MaxLine is the length of the longest line that is read, in bytes.
	MaxLine = 8 << 20

	firstRead = 4 << 10
	readSize  = 128 << 10 // small enough to be scanned while it is still in the CPU's cache
)

// ErrLongLine is the error for a line beyond MaxLine.
var ErrLongLine = fmt.Errorf("the line is longer than the limit of %d MiB", MaxLine>>20)

// lines splits a stream at newlines. Unlike bufio.Scanner it tells whether the last
// line had one, and shows the text that follows.
type lines struct {
	r              io.Reader
	buffer, unread []byte
	size           int  // of the next read
	number         int  // of the last line
	cut            bool // the last line has no newline
	err            error
}

// next returns a line without its newline. It is valid until the next call.
func (l *lines) next() (line []byte, err error) {
	end := bytes.IndexByte(l.unread, '\n')
	for end < 0 && l.err == nil {
		end = l.fill()
	}
	switch {
	case end >= 0:
		line, l.unread = l.unread[:end], l.unread[end+1:]
	case len(l.unread) > 0:
		line, l.unread = l.unread, nil
	default:
		return nil, l.err
	}
	l.number, l.cut = l.number+1, end < 0
	return line, nil
}

// fill reads on behind an unfinished line, and returns where that ends, or -1.
func (l *lines) fill() int {
	// A file that was truncated under its writer has a run of zeros. Inside a line one is left, to mark it as damaged.
	kept := bytes.TrimLeft(l.unread, "\x00")
	kept = kept[:min(len(kept), len(bytes.TrimRight(kept, "\x00"))+1)]
	if len(kept) > MaxLine {
		l.number++
		l.stop(ErrLongLine)
		return -1
	}
	l.buffer = slices.Grow(append(l.buffer[:0], kept...), l.size)
	n, err := l.r.Read(l.buffer[len(kept) : len(kept)+l.size])
	l.unread, l.err, l.size = l.buffer[:len(kept)+n], err, min(max(l.size, 2*n), readSize)
	end := bytes.IndexByte(l.unread[len(kept):], '\n')
	if end < 0 {
		return -1
	}
	return len(kept) + end
}

// whole returns the last line with its newline, if it had one.
func (l *lines) whole(line []byte) []byte {
	if l.cut {
		return line
	}
	return append(slices.Clip(line), '\n')
}

// stop ends the reading with the error.
func (l *lines) stop(err error) { l.unread, l.err = nil, err }

// maxWindow is the most memory that a zstd frame may ask for; it is zstd's own default limit.
const maxWindow = 128 << 20

// Decode returns r as UTF-8 text, unpacked if it starts as gzip or zstd does. After an error, r must give it again.
func Decode(r io.Reader) (*bufio.Reader, error) {
	buffered := bufio.NewReader(r)
	switch magic, _ := buffered.Peek(4); {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		return asText(gzip.NewReader(bufio.NewReaderSize(buffered, readSize)))
	case string(magic) == "\x28\xb5\x2f\xfd", string(magic) == "\x50\x2a\x4d\x18":
		// Without concurrency the decoder starts no goroutine, and needs no Close.
		return asText(zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow)))
	}
	return asText(buffered, nil)
}

func asText(unpacked io.Reader, err error) (*bufio.Reader, error) {
	if err != nil {
		return nil, fmt.Errorf("cannot decompress: %w", err)
	}
	buffered := bufio.NewReader(unpacked)
	switch start, _ := buffered.Peek(4); {
	case len(start) == 0 || start[0] < utf8.RuneSelf: // Text would change nothing, and take a tenth of a replay
		return buffered, nil
	case msgpcode.IsFixedMap(start[0]) && string(start[1:]) == "\xa7ve": // a small map whose first key is "version"
		packed := &io.LimitedReader{R: buffered}
		return bufio.NewReader(&msgpackLines{packed: packed, decoder: msgpack.NewDecoder(packed)}), nil
	}
	return bufio.NewReader(document.Text(buffered)), nil
}

// msgpackLines turns a series of msgpack maps, as SGLang publishes them, into JSON lines.
type msgpackLines struct {
	packed  *io.LimitedReader
	decoder *msgpack.Decoder
	line    bytes.Buffer
	err     error
}

func (m *msgpackLines) Read(p []byte) (int, error) {
	if m.line.Len() == 0 && m.err == nil {
		m.err = m.next()
	}
	n, _ := m.line.Read(p)
	return n, m.err
}

// next has a record whole before it decodes it, since the library believes any length that is stated.
func (m *msgpackLines) next() error {
	m.packed.N = 64 << 10
	_, err := m.decoder.PeekCode()
	if err != nil {
		return err
	}
	var record map[string]any
	raw, err := m.decoder.DecodeRaw()
	if m.packed.N > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return io.ErrUnexpectedEOF
	}
	if cmp.Or(err, msgpack.Unmarshal(raw, &record)) != nil || json.NewEncoder(&m.line).Encode(record) != nil {
		return errors.New("cannot read msgpack: this is no record of forward-pass metrics")
	}
	return nil
}
