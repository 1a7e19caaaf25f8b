package record

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"stepcheck/model/document"
)

// A Writer appends to a records file. Each line goes out in one Write, so that a
// killed run loses at most the line in progress. It is not safe for concurrent use.
type Writer struct {
	out  io.Writer
	line []byte // kept for its memory
	err  error  // the first, after which a torn line must stay the last
}

type headerLine struct {
	Schema string `json:"schema"`
	Header
}

// NewWriter writes the header.
func NewWriter(w io.Writer, h Header) (*Writer, error) {
	return &Writer{out: w}, json.NewEncoder(w).Encode(headerLine{Schema, h})
}

// End writes the last line.
func (w *Writer) End(end End) error {
	if w.err != nil {
		return w.err
	}
	return json.NewEncoder(w.out).Encode(map[string]End{"end": end})
}

// Write appends a record.
func (w *Writer) Write(r *Record) error {
	head, err := json.Marshal(&recordLine{
		ID: r.ID, Warmup: r.Warmup, Scheduled: new(r.Scheduled.Microseconds()), Held: r.Held.Microseconds(),
		Sent: new(r.Sent.Microseconds()), End: new(r.End.Microseconds()), Record: *r,
	})
	if err != nil || w.err != nil {
		return cmp.Or(w.err, err)
	}
	w.line = append(w.line[:0], bytes.TrimSuffix(head, []byte("}"))...)
	if len(r.Events) > 0 {
		w.addList("event_us", r.Events, func(e Event) int64 { return e.At.Microseconds() })
	}
	if slices.ContainsFunc(r.Events, func(e Event) bool { return e.Tokens > 0 }) {
		w.addList("event_tokens", r.Events, func(e Event) int64 { return int64(e.Tokens) })
	}
	w.line = append(w.line, "}\n"...)
	_, w.err = w.out.Write(w.line)
	return w.err
}

// addList is on the path of every token, where encoding/json's reflection is slow.
func (w *Writer) addList(key string, events []Event, value func(Event) int64) {
	line := append(w.line, `,"`+key+`":[`...)
	for _, e := range events {
		line = append(strconv.AppendInt(line, value(e), 10), ',')
	}
	line[len(line)-1] = ']'
	w.line = line
}

const (
	maxLine   = 64 << 20 // bytes; a reply of a million tokens takes a fifth of it
	maxMicros = 1 << 50  // 35 years
	maxTokens = 1 << 30
)

// A Reader reads a records file.
type Reader struct {
	Header Header
	// End is set once Read has returned io.EOF, if the run came to its end.
	End *End
	// Torn is set then if the last line was cut short, as by a kill, and left out.
	Torn bool

	lines *bufio.Reader
	line  int
	room  io.LimitedReader // under lines, so that one cannot go on for ever
	open  bool             // the last line had no newline
}

// NewReader reads the header.
func NewReader(r io.Reader) (*Reader, error) {
	reader := &Reader{room: io.LimitedReader{R: document.Text(r)}}
	reader.lines = bufio.NewReaderSize(&reader.room, 64<<10)
	data, err := reader.next()
	if errors.Is(err, io.EOF) {
		return nil, errors.New("the file is empty")
	} else if err != nil {
		return nil, err
	}
	var h headerLine
	err = json.Unmarshal(data, &h)
	if h.Schema == "" {
		return nil, fmt.Errorf("not a file of request records: its first line should name the schema %q", Schema)
	}
	if err := document.CheckSchema(h.Schema, Schema); err != nil {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf("line %d: %w", reader.line, err)
	}
	reader.Header = h.Header
	return reader, nil
}

// next returns the next line that is not blank.
func (r *Reader) next() ([]byte, error) {
	for {
		r.line, r.room.N = r.line+1, maxLine
		data, err := r.lines.ReadBytes('\n')
		r.open, data = errors.Is(err, io.EOF), bytes.Trim(data, " \t\r\n\x00")
		switch {
		case r.room.N == 0:
			return nil, fmt.Errorf("line %d is over the limit of %d MiB", r.line, maxLine>>20)
		case len(data) > 0 && r.open:
			return data, nil
		case len(data) > 0 || err != nil:
			return data, err
		}
	}
}

// Read returns the next record, or io.EOF.
func (r *Reader) Read() (*Record, error) {
	for {
		data, err := r.next()
		if err != nil {
			return nil, err
		}
		var l recordLine
		switch err := json.Unmarshal(data, &l); {
		case err != nil && r.open:
			r.Torn = true
		case err != nil:
			return nil, fmt.Errorf("line %d: not a request record: %w", r.line, err)
		case l.Schema != "":
			return nil, fmt.Errorf("line %d: a second run begins; keep each run in a file of its own", r.line)
		case l.RunEnd != nil:
			r.End = l.RunEnd
		default:
			err := l.check()
			if err != nil {
				return nil, fmt.Errorf("line %d: %w", r.line, err)
			}
			return l.record(), nil
		}
	}
}

// A recordLine is any line after the header. It has a record's times in microseconds.
type recordLine struct {
	Schema string `json:"schema,omitempty"`
	RunEnd *End   `json:"end,omitempty"`

	ID        string `json:"id"`
	Warmup    bool   `json:"warmup,omitempty"`
	Scheduled *int64 `json:"scheduled_us"`
	Held      int64  `json:"held_us,omitempty"`
	Sent      *int64 `json:"sent_us"`
	End       *int64 `json:"end_us"`
	Record
	EventTimes  []int64 `json:"event_us,omitempty"`
	EventTokens []int   `json:"event_tokens,omitempty"`
}

func (l *recordLine) check() error {
	if l.ID == "" || l.Scheduled == nil || l.Sent == nil || l.End == nil {
		return errors.New("a request record needs id, scheduled_us, sent_us and end_us")
	}
	if len(l.EventTokens) > 0 && len(l.EventTokens) != len(l.EventTimes) {
		return fmt.Errorf("%d event_tokens for %d event_us", len(l.EventTokens), len(l.EventTimes))
	}
	if min(l.Conversation, l.Turn, l.Replica) < 0 {
		return errors.New("a conversation, a turn and a replica count from 1")
	}
	last := int64(0)
	for _, times := range [][]int64{{*l.Scheduled, *l.Scheduled + l.Held, *l.Sent}, l.EventTimes, {*l.End, maxMicros}} {
		for _, t := range times {
			if t < last {
				return errors.New("the times are out of order or out of range")
			}
			last = t
		}
	}
	for _, n := range append([]int{l.PromptTokens.Value, l.OutputTokens.Value, l.CachedTokens.Value}, l.EventTokens...) {
		if n < 0 || n > maxTokens {
			return fmt.Errorf("%d is not a count of tokens", n)
		}
	}
	return nil
}

func (l *recordLine) record() *Record {
	micros := func(n int64) time.Duration { return time.Duration(n) * time.Microsecond }
	r := &l.Record
	r.ID, r.Warmup = l.ID, l.Warmup
	r.Scheduled, r.Held, r.Sent, r.End = micros(*l.Scheduled), micros(l.Held), micros(*l.Sent), micros(*l.End)
	for _, t := range l.EventTimes {
		r.Events = append(r.Events, Event{At: micros(t)})
	}
	for i, n := range l.EventTokens {
		r.Events[i].Tokens = n
	}
	return r
}
