// Package rows writes the CSV files that grow with the log: a row for each step, and a row
// for each request. Rows are built by hand, since encoding/csv and shortest-form floats
// would take longer than reading the log; text fields still go through encoding/csv.
package rows

import (
	"bytes"
	"encoding/csv"
	"io"
	"strings"

	"stepcheck/model/human"
)

const flushAt = 128 << 10

// A file is a CSV in the making. Each field is followed by a comma, which end turns into a newline.
type file struct {
	w   io.Writer
	buf []byte
}

func newFile(w io.Writer, header string) file {
	return file{w: w, buf: append(make([]byte, 0, flushAt+flushAt/8), header+"\n"...)}
}

func (f *file) raw(field string) { f.buf = append(append(f.buf, field...), ',') }

func (f *file) count(n int) { f.buf = append(appendCount(f.buf, n), ',') }

func (f *file) number(v float64) { f.buf = append(appendNumber(f.buf, v), ',') }

// numberIf writes v, or leaves the field empty.
func (f *file) numberIf(known bool, v float64) {
	if known {
		f.number(v)
	} else {
		f.buf = append(f.buf, ',')
	}
}

func (f *file) end() error {
	f.buf[len(f.buf)-1] = '\n'
	if len(f.buf) < flushAt {
		return nil
	}
	return f.Flush()
}

// Flush writes the rows that are still held.
func (f *file) Flush() error {
	_, err := f.w.Write(f.buf)
	f.buf = f.buf[:0]
	return err
}

// text returns users' text as a field.
func text(s string) string {
	s = human.CSVText(s)
	if !strings.ContainsAny(s, ",\"\r\n") {
		return s
	}
	var quoted bytes.Buffer
	_ = csv.NewWriter(&quoted).WriteAll([][]string{{s}}) // a Buffer cannot fail
	return strings.TrimSuffix(quoted.String(), "\n")
}

// A label is text that seldom changes from row to row.
type label struct{ from, field string }

func (l *label) of(s string) string {
	if s != l.from {
		l.from, l.field = s, text(s)
	}
	return l.field
}
