// Package table reads the tables that people save: CSV in any common dialect, JSON objects in a list or
// one after another, and YAML, compressed or not. [Columns] say what a table's columns mean.
// What is ambiguous is an error that names the cause.
package table

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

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
