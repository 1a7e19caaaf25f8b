package record

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/samber/lo"

	"stepcheck/model/document"
)

// A Writer appends to a records file. Each line goes out in one Write, so that a killed run loses at most the
// line in progress. After a failure nothing more is written, since that line may be torn. It is safe for concurrent use.
type Writer struct {
	mu   sync.Mutex
	out  io.Writer
	line []byte // kept for its memory
	err  error
}

type headerLine struct {
	Schema string `json:"schema"`
	Header
}

// NewWriter writes the header.
func NewWriter(out io.Writer, h Header) (*Writer, error) {
	w := &Writer{out: out}
	return w, w.put(json.Marshal(headerLine{Schema, h}))
}

// End writes the last line, after all others.
func (w *Writer) End(end End) error { return w.put(json.Marshal(map[string]End{"end": end})) }

// Write appends a record, whose times it truncates.
func (w *Writer) Write(r *Record) error {
	r.Truncate()
	head, err := jsonv2.Marshal(r, jsontext.AllowInvalidUTF8(true))
	w.mu.Lock()
	defer w.mu.Unlock()
	w.line = append(w.line[:0], bytes.TrimSuffix(head, []byte("}"))...)
	if len(r.Events) > 0 {
		w.addList("event_us", r.Events, func(e Event) int64 { return e.At.Microseconds() })
	}
	if slices.ContainsFunc(r.Events, func(e Event) bool { return e.Tokens > 0 }) {
		w.addList("event_tokens", r.Events, func(e Event) int64 { return int64(e.Tokens) })
	}
	return w.put(append(w.line, '}'), err)
}

func (w *Writer) put(line []byte, err error) error {
	if w.err == nil && err == nil {
		_, err = w.out.Write(append(line, '\n'))
	}
	if w.err == nil && err != nil {
		w.err = fmt.Errorf("cannot write the records: %w", err)
	}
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
	unstated  = math.MinInt64
)

// A Reader reads a records file.
type Reader struct {
	Header Header
	// End is set once Read has returned io.EOF, if the run came to its end.
	End *End
	// Torn is set then if the last line was cut short, as by a kill, and left out.
	Torn bool

	lines *bufio.Reader
	room  io.LimitedReader // under lines, so that one cannot go on for ever
	line  int
	open  bool // the last line had no newline
}

// NewReader reads the header.
func NewReader(text io.Reader) (*Reader, error) {
	r := &Reader{room: io.LimitedReader{R: document.Text(text)}}
	r.lines = bufio.NewReaderSize(&r.room, 64<<10)
	data, readErr := r.next()
	var h headerLine
	err := json.Unmarshal(data, &h)
	switch {
	case errors.Is(readErr, io.EOF):
		return nil, errors.New("the file is empty")
	case h.Schema == "":
		return nil, cmp.Or(readErr, fmt.Errorf("not a file of request records: its first line should name the schema %q", Schema))
	case err != nil:
		err = fmt.Errorf("line %d: %w", r.line, err)
	}
	r.Header = h.Header
	return r, cmp.Or(document.CheckSchema(h.Schema, Schema), err)
}

// next returns the next line that is not blank.
func (r *Reader) next() (data []byte, err error) {
	for len(data) == 0 && err == nil {
		r.line, r.room.N = r.line+1, maxLine
		data, err = r.lines.ReadBytes('\n')
		r.open, data = errors.Is(err, io.EOF), bytes.Trim(data, " \t\r\n\x00")
	}
	switch {
	case r.room.N == 0:
		return nil, fmt.Errorf("line %d is over the limit of %d MiB", r.line, maxLine>>20)
	case len(data) > 0 && r.open:
		return data, nil
	}
	return data, err
}

// Read returns the next record, or io.EOF.
func (r *Reader) Read() (*Record, error) {
	for {
		data, err := r.next()
		if err != nil {
			return nil, err
		}
		l := recordLine{Record: Record{Scheduled: unstated, Sent: unstated, End: unstated}}
		switch err := jsonv2.Unmarshal(data, &l, jsontext.AllowInvalidUTF8(true)); {
		case err != nil && r.open:
			r.Torn = true
		case err != nil:
			return nil, fmt.Errorf("line %d: not a request record: %w", r.line, err)
		case l.Schema != "":
			return nil, fmt.Errorf("line %d: a second run begins; keep each run in a file of its own", r.line)
		case l.RunEnd != nil:
			r.End = l.RunEnd
		default:
			err := l.complete()
			if err != nil {
				return nil, fmt.Errorf("line %d: %w", r.line, err)
			}
			return &l.Record, nil
		}
	}
}

// A recordLine is any line after the header.
type recordLine struct {
	Schema string `json:"schema"`
	RunEnd *End   `json:"end"`
	Record
	EventTimes  []int64 `json:"event_us"`
	EventTokens []int   `json:"event_tokens"`
}

// complete checks the record, and gives it its events.
func (l *recordLine) complete() error {
	r := &l.Record
	times := slices.Concat([]int64{0, r.Scheduled.Microseconds(), (r.Scheduled + r.Held).Microseconds(), r.Sent.Microseconds()}, l.EventTimes, []int64{r.End.Microseconds(), maxMicros})
	wrong, miscounted := lo.Find(append([]int{r.PromptTokens.Value, r.OutputTokens.Value, r.CachedTokens.Value}, l.EventTokens...), func(n int) bool { return n < 0 || n > maxTokens })
	switch {
	case r.ID == "" || min(r.Scheduled, r.Sent, r.End) == unstated:
		return errors.New("a request record needs id, scheduled_us, sent_us and end_us")
	case len(l.EventTokens) > 0 && len(l.EventTokens) != len(l.EventTimes):
		return fmt.Errorf("%d event_tokens for %d event_us", len(l.EventTokens), len(l.EventTimes))
	case min(r.Conversation, r.Turn, r.Replica) < 0:
		return errors.New("a conversation, a turn and a replica count from 1")
	case !slices.IsSorted(times):
		return errors.New("the times are out of order or out of range")
	case miscounted:
		return fmt.Errorf("%d is not a count of tokens", wrong)
	}
	for i, t := range l.EventTimes {
		r.Events = append(r.Events, Event{At: time.Duration(t) * time.Microsecond, Tokens: lo.NthOrEmpty(l.EventTokens, i)})
	}
	r.Truncate()
	return nil
}
