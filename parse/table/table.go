// Package table reads the tables that people save: CSV in any common dialect, JSON objects in a list or
// one after another, and YAML, compressed or not. [Columns] say what a table's columns mean.
// What is ambiguous is an error that names the cause.
package table

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

const headSize = 256 << 10

// A File is the text of a file, unpacked and in UTF-8.
type File struct {
	io.Reader
	Head      []byte // the start of the text, to tell its form from; valid until the first read
	Extension string // of the name, in lower case and without that of its compression

	close func()
}

// Open opens a file, whose reads return ctx's error once it has ended.
func Open(ctx context.Context, path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = file.Close() })
	release := func() {
		stop()
		_ = file.Close() // it was only read
	}
	f, err := NewFile(interruptible{file, ctx.Err}, path)
	if err != nil {
		release()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	f.close = release
	return f, nil
}

// NewFile is Open for a file that the caller has opened, and will close.
func NewFile(r io.Reader, name string) (*File, error) {
	decoded, err := stream.Decode(r)
	if err != nil {
		return nil, err
	}
	text := bufio.NewReaderSize(decoded, headSize)
	head, err := text.Peek(headSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	name = strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(name), ".gz"), ".zst")
	return &File{Reader: text, Head: head, Extension: filepath.Ext(name), close: func() {}}, nil
}

// Close releases the file.
func (f *File) Close() { f.close() }

// interruptible gives the cause of a file's closing in place of its effect.
type interruptible struct {
	io.Reader
	cause func() error
}

func (r interruptible) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	return n, cmp.Or(r.cause(), err)
}

// NamedJSON reports whether the file's name says that it is JSON.
func (f *File) NamedJSON() bool {
	return slices.Contains([]string{".json", ".jsonl", ".ndjson"}, f.Extension)
}

var jsonStart = regexp.MustCompile(`^\s*[{[]`)

// Rows reads the file as YAML if its name says so, as JSON if its name or its start does, and else as CSV.
func (f *File) Rows(o Options) (*Reader, error) {
	switch {
	case f.Extension == ".yaml" || f.Extension == ".yml":
		return newYAML(f, o)
	case f.NamedJSON() || jsonStart.Match(f.Head):
		return NewJSON(f, o), nil
	}
	return NewCSV(f, o)
}

// MaxRow is the usual limit on one row, in bytes. That is about four million tokens.
const MaxRow = 16 << 20

// A LongRowError is the limit, in bytes, that a row is over.
type LongRowError int

func (limit LongRowError) Error() string {
	return fmt.Sprintf("one entry is longer than the limit of %d MiB", limit>>20)
}

// A RowError is a fault of one row. Reading can go on with the next, unlike after any other error.
type RowError struct{ error }

// Unwrap returns the fault.
func (e RowError) Unwrap() error { return e.error }

// Options say how to read a table. Only CSV needs any.
type Options struct {
	Header       []string     // the header is the first line that has one of these names
	NumberFormat string       // 1234.5 as the table writes it, such as "1.234,5"
	MaxRow       int          // bytes of a JSON object; 0 is [MaxRow]
	Warn         func(string) // gets each warning once
}

// A Reader yields rows. Passing over one is much cheaper than reading it.
type Reader struct {
	options Options
	source  interface {
		next() error
		line() int
		row() Row
	}
	numbers *numbers // nil for JSON, whose numbers have one form
	current Row
	headers map[string]*header // by their keys
	warned  []string
}

// Next moves to the next row, or returns io.EOF. No error of a Reader or a Row names the line.
func (r *Reader) Next() error { return r.source.next() }

// Line returns the line on which the row starts.
func (r *Reader) Line() int { return r.source.line() }

// Row returns the row, which is valid until Next. Before the first, that of a CSV has the header and no values.
func (r *Reader) Row() *Row {
	r.current = r.source.row()
	return &r.current
}

// Each visits the remaining rows, until the first error. A row of totals is passed over, with a warning.
func (r *Reader) Each(visit func(*Row) error) error {
	for err := r.NextData(); !errors.Is(err, io.EOF); err = r.NextData() {
		if err == nil {
			err = visit(r.Row())
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", r.Line(), err)
		}
	}
	return nil
}

// NextData is Next, but passes over a row of totals, with a warning.
func (r *Reader) NextData() error {
	err := r.Next()
	for ; errors.Is(err, errSummary); err = r.Next() {
		r.warnf("left out line %d: %v", r.Line(), err)
	}
	return err
}

func (r *Reader) warnf(format string, args ...any) {
	const most = 16
	warning := fmt.Sprintf(format, args...)
	if r.options.Warn != nil && len(r.warned) < most && !slices.Contains(r.warned, warning) {
		r.warned = append(r.warned, warning)
		r.options.Warn(warning)
	}
}

// A Row is a line of a CSV, or an object. It keeps the first fault of its cells, which then read as zero.
type Row struct {
	*header
	OpenEnd bool // the file ends in its last cell, without a newline or a closing mark

	reader *Reader
	values []string // cells, or JSON
	err    error
}

// NewRow returns a row for texts that come from no table. Its numbers have a decimal point and no other mark.
func NewRow(keys []string) *Row {
	r := &Reader{numbers: &numbers{decimal: '.'}}
	return &Row{header: r.headerOf(keys), reader: r}
}

// Of returns the row with other texts, one for each key.
func (r *Row) Of(texts []string) *Row {
	r.values, r.err = texts, nil
	return r
}

// Err returns the row's first fault.
func (r *Row) Err() error { return r.err }

// IsJSON reports whether the row is an object, of JSON or YAML.
func (r *Row) IsJSON() bool { return r.reader.numbers == nil }

// Warnf gives a warning, unless it has been given.
func (r *Row) Warnf(format string, args ...any) { r.reader.warnf(format, args...) }

// Cell returns the cell under the first of the names that the row has, or else an empty one.
// Letter case, spaces and punctuation do not count.
func (r *Row) Cell(names ...string) Cell {
	at, err := find(r.folded, names)
	r.err = cmp.Or(r.err, err)
	return Cell{r, at}
}

// Cells returns all of the row's cells.
func (r *Row) Cells() []Cell {
	return lo.Times(len(r.Keys), func(i int) Cell { return Cell{r, i} })
}

// With returns the row with another's fields after its own. Where both have a key, the other's counts.
func (r *Row) With(other *Row) *Row {
	var keys, values []string
	for i, key := range r.Keys {
		if !slices.Contains(other.folded, r.folded[i]) {
			keys, values = append(keys, key), append(values, r.values[i])
		}
	}
	return &Row{header: r.reader.headerOf(append(keys, other.Keys...)), reader: r.reader, values: append(values, other.values...), err: r.err}
}

// Unwrap returns the row with the fields of each named object beside its own.
func (r *Row) Unwrap(names ...string) *Row {
	for _, name := range names {
		c := Cell{r, slices.Index(r.Keys, name)}
		if c.IsObject() {
			r = r.With(c.Object())
		}
	}
	return r
}

// A Cell is one value of a row. The zero Cell is empty.
type Cell struct {
	row *Row
	at  int // or -1
}

// Row returns the cell's row.
func (c Cell) Row() *Row { return c.row }

// Key returns the name of the cell's column as it is written, or "" if the row has no such column.
func (c Cell) Key() string {
	if c.row == nil || c.at < 0 {
		return ""
	}
	return c.row.Keys[c.at]
}

func (c Cell) raw() string {
	if c.row == nil || c.at < 0 || c.at >= len(c.row.values) {
		return ""
	}
	return strings.TrimSpace(c.row.values[c.at])
}

func (c Cell) startsWith(mark string) bool { return strings.HasPrefix(c.raw(), mark) && c.row.IsJSON() }

// Has reports whether the cell is there, and is neither empty nor null.
func (c Cell) Has() bool { return c.raw() != "" && !c.startsWith("null") && !c.startsWith(`""`) }

// IsList reports whether the cell is a list of JSON or YAML.
func (c Cell) IsList() bool { return c.startsWith("[") }

// IsObject reports whether the cell is an object of JSON or YAML.
func (c Cell) IsObject() bool { return c.startsWith("{") }

// IsInfinite reports whether the cell is infinity, in any of its spellings.
func (c Cell) IsInfinite() bool {
	return slices.Contains([]string{"inf", ".inf", "infinity", document.Infinity}, strings.ToLower(c.Text()))
}

// Text returns a string's contents, and any other value as it is written.
func (c Cell) Text() string {
	raw := c.raw()
	if raw != "" && c.row.IsJSON() && (raw[0] == '"' || raw == "null") {
		return gjson.Parse(raw).Str
	}
	return raw
}

// Fail notes a fault of the cell, unless err is nil.
func (c Cell) Fail(err error) {
	if err != nil && c.row.err == nil {
		c.row.err = RowError{fmt.Errorf("%s: %w", c.Key(), err)}
	}
}

// Choice returns the cell's text in lower case, which must be one of the choices.
func (c Cell) Choice(choices ...string) string {
	text := strings.ToLower(c.Text())
	if !slices.Contains(choices, text) {
		c.Fail(document.Unknown("value", text, choices))
	}
	return text
}

// Float returns the cell's finite number. It may be followed by one of the units.
func (c Cell) Float(units ...string) float64 {
	text := c.Text()
	for _, unit := range units {
		text = strings.TrimSpace(strings.TrimSuffix(strings.ToLower(text), strings.ToLower(unit)))
	}
	return c.number(text, false)
}

// Count returns the cell's whole number, which must not be negative.
func (c Cell) Count() int { return c.Int(0, 1<<53) }

// Int returns the cell's whole number, which must be within the bounds.
func (c Cell) Int(least, most int) int {
	n, err := strconv.Atoi(c.Text())
	x := float64(n)
	if err != nil {
		x = c.number(c.Text(), true)
	}
	switch {
	case x != math.Trunc(x):
		c.Fail(fmt.Errorf("%.40q is not a whole number", c.Text()))
	case x < float64(least) || x > float64(most):
		c.Fail(fmt.Errorf("%g is not a whole number from %d to %d", x, least, most))
	default:
		return int(x)
	}
	return 0
}

// Decode reads the cell's JSON, or the JSON in its text, into v. Its fault says that the cell must be of that kind.
func (c Cell) Decode(v any, kind string) {
	if json.Unmarshal([]byte(c.Text()), v) != nil {
		c.Fail(errors.New("it must be " + kind))
	}
}

// Object returns the fields of a cell that is an object.
func (c Cell) Object() *Row { return new(c.row.reader.split(c.raw())) }

// Items yields the items of a list as they are written. The cell may be text that holds one.
func (c Cell) Items(yield func(string) bool) {
	list := gjson.Parse(c.Text())
	if !list.IsArray() || !c.IsList() && !gjson.Valid(list.Raw) {
		c.Fail(errors.New("it must be a list such as [0, 1]"))
		return
	}
	list.ForEach(func(_, item gjson.Result) bool { return yield(item.Raw) })
}

// Objects returns the items of a cell that is a list of objects, and else none.
func (c Cell) Objects() (rows []*Row) {
	if !c.IsList() {
		return nil
	}
	for item := range c.Items {
		if item[0] != '{' {
			return nil
		}
		rows = append(rows, new(c.row.reader.split(item)))
	}
	return rows
}
