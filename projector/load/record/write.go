package record

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strconv"
)

// A Writer appends to a records file. Each line goes out in one Write, so that a
// killed run loses at most the line in progress. It is not safe for concurrent use.
type Writer struct {
	out  io.Writer
	line []byte // kept for its memory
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
func (w *Writer) End(end End) error { return json.NewEncoder(w.out).Encode(map[string]End{"end": end}) }

// Write appends a record.
func (w *Writer) Write(r *Record) error {
	head, err := json.Marshal(&recordLine{
		ID: r.ID, Warmup: r.Warmup, Scheduled: new(r.Scheduled.Microseconds()), Held: r.Held.Microseconds(),
		Sent: new(r.Sent.Microseconds()), End: new(r.End.Microseconds()), Record: *r,
	})
	if err != nil {
		return err
	}
	w.line = append(w.line[:0], bytes.TrimSuffix(head, []byte("}"))...)
	if len(r.Events) > 0 {
		w.addList("event_us", r.Events, func(e Event) int64 { return e.At.Microseconds() })
	}
	if slices.ContainsFunc(r.Events, func(e Event) bool { return e.Tokens > 0 }) {
		w.addList("event_tokens", r.Events, func(e Event) int64 { return int64(e.Tokens) })
	}
	w.line = append(w.line, "}\n"...)
	_, err = w.out.Write(w.line)
	return err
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
