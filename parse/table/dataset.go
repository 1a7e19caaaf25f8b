package table

// This file reads the entries of traces, prompt files and benchmark results, which are JSON
// values or the rows of a table, gzipped or not.

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model/document"
)

const (
	// MaxEntry bounds one entry, in bytes. That is about four million tokens.
	MaxEntry = 16 << 20

	headSize = 256 << 10
)

// A LongEntryError is the limit, in bytes, that an entry is over.
type LongEntryError int

func (limit LongEntryError) Error() string {
	return fmt.Sprintf("one entry is longer than the limit of %d MiB", limit>>20)
}

// A File is the text of a dataset.
type File struct {
	io.Reader
	// Head is the start of the text, to tell its form from. It is valid until the first read.
	Head []byte

	// Extension is that of the name, in lower case and without ".gz".
	Extension string

	file *os.File
	stop func() bool
}

// Open opens a file, whose reads return ctx's error once it has ended.
func Open(ctx context.Context, path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	f := &File{file: file, stop: context.AfterFunc(ctx, func() { _ = file.Close() })}
	f.Extension = filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
	err = f.decode(interruptible{file, ctx.Err})
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// interruptible gives the cause of a file's closing in place of its effect.
type interruptible struct {
	io.Reader
	cause func() error
}

func (r interruptible) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	return n, cmp.Or(r.cause(), err)
}

func (f *File) decode(source io.Reader) (err error) {
	raw := bufio.NewReaderSize(source, headSize)
	var plain io.Reader = raw
	magic, _ := raw.Peek(2)
	if bytes.Equal(magic, []byte("\x1f\x8b")) {
		plain, err = gzip.NewReader(raw)
		if err != nil {
			return err
		}
	}
	text := bufio.NewReaderSize(document.Text(plain), headSize)
	f.Reader = text
	f.Head, err = text.Peek(headSize)
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// NamedJSON reports whether the file's name says that it is JSON.
func (f *File) NamedJSON() bool {
	return slices.Contains([]string{".json", ".jsonl", ".ndjson"}, f.Extension)
}

// IsJSON reports whether a file that is either JSON or a table is JSON. It goes by Head.
func (f *File) IsJSON() bool {
	return f.NamedJSON() || jsonStart.Match(f.Head)
}

var jsonStart = regexp.MustCompile(`^\s*[{[]`)

// Close releases the file.
func (f *File) Close() {
	f.stop()
	_ = f.file.Close() // it was only read
}

// A Entries yields entries. Passing over one is much cheaper than reading it.
type Entries interface {
	// Next moves to the next entry, or returns io.EOF. No error of a Entries or an Entry names the line.
	Next() error
	// Entry returns the current one, which is valid until Next.
	Entry() (Entry, error)
	// Line is where the current one starts.
	Line() int
}

// Table reads the file as a table whose header has one of the names. A row of totals is passed
// over, with a warning.
func (f *File) Table(names []string, numberFormat string, warn func(format string, args ...any)) (Entries, error) {
	rows, err := NewReader(f, names...)
	if err != nil {
		return nil, err
	}
	return &tableReader{rows, rows.Header(), warn}, rows.SetNumberFormat(numberFormat)
}

type tableReader struct {
	*Reader
	header []string
	warn   func(format string, args ...any)
}

func (t *tableReader) Next() error {
	err := t.Reader.Next()
	if errors.Is(err, ErrSummary) {
		t.warn("left out %v", err)
	}
	for errors.Is(err, ErrSummary) {
		err = t.Reader.Next()
	}
	last := len(t.header) - 1
	if err == nil && t.LooksCut(last) {
		t.warn("line %d ends the file without a newline, in a short number; is its %s cut?", t.Line(), t.header[last])
	}
	return withoutLine(err)
}

func (t *tableReader) Entry() (Entry, error) { return Entry{Keys: t.header, row: t.Reader}, nil }

func withoutLine(err error) error {
	row, ok := errors.AsType[*RowError](err)
	if ok {
		return row.Err
	}
	return err
}
