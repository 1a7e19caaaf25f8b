// Package document reads the small files that people write and save by hand. It
// decodes their text, refuses unknown keys with a suggestion, and checks
// schema versions. Every stepcheck package shares it, so all files behave alike.
package document

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/hbollon/go-edlib"
	"github.com/samber/lo"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text returns r without its byte-order mark, and as UTF-8 if the mark is that of UTF-16.
// Other input is passed on unchanged.
func Text(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// ReadAll returns the [Text] of a small file, and refuses a large one: that is a wrong file, such as a checkpoint.
func ReadAll(r io.Reader) ([]byte, error) {
	const most = 16 << 20
	data, err := io.ReadAll(io.LimitReader(Text(r), most+1))
	if len(data) > most {
		return nil, fmt.Errorf("the file is over the limit of %d MiB; is it the right one?", most>>20)
	}
	return data, err
}

// CheckText returns an error if data, which came from [Text], has a NUL or is not UTF-8.
func CheckText(data []byte) error {
	if bytes.IndexByte(data, 0) >= 0 || !utf8.Valid(data) {
		return errors.New("the file is not text in UTF-8, or in UTF-16 with a byte-order mark; unpack or export it, and save it as UTF-8")
	}
	return nil
}

// SameFile also tells of files that do not exist yet.
func SameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	if errA != nil || errB != nil {
		return a != "" && filepath.Clean(a) == filepath.Clean(b)
	}
	return os.SameFile(infoA, infoB)
}

// CheckSchema reports whether a file marked got can be read by a program that
// writes want. Both look like "stepcheck.steps/1". Older versions pass.
func CheckSchema(got, want string) error {
	gotName, gotVersion := splitSchema(got)
	wantName, wantVersion := splitSchema(want)
	switch {
	case got == "":
		return fmt.Errorf("the file names no schema; expected %q", want)
	case gotName != wantName || gotVersion < 1:
		return fmt.Errorf("the file's schema is %q; expected %q", got, want)
	case gotVersion > wantVersion:
		return fmt.Errorf("the file's schema is %q, from a newer release; this one reads up to %q, so upgrade to open it", got, want)
	}
	return nil
}

func splitSchema(schema string) (name string, version int) {
	name, number, _ := strings.Cut(schema, "/")
	version, _ = strconv.Atoi(number) // 0 marks a missing or bad version
	return name, version
}

// Unknown returns the error for a name that is not among known. It suggests the
// nearest one or, failing that, lists them if they are few.
func Unknown(what, name string, known []string) error {
	const maxListed = 16
	near := nearest(name, known)
	if near != "" {
		return fmt.Errorf("unknown %s %q; did you mean %q?", what, name, near)
	}
	if len(known) > 0 && len(known) <= maxListed {
		return fmt.Errorf("unknown %s %q; choose from %s", what, name, strings.Join(known, ", "))
	}
	return fmt.Errorf("unknown %s %q", what, name)
}

// nearest returns the known name that name most likely misspells or abbreviates, or "".
func nearest(name string, known []string) string {
	name = strings.ToLower(name)
	if name == "" || len(name) > 256 {
		return ""
	}
	// "h10" is short for an H100, though nearer to "h20".
	longer := slices.DeleteFunc(slices.Clone(known), func(k string) bool { return !strings.HasPrefix(strings.ToLower(k), name) })
	if len(name) > 2 && len(longer) > 0 {
		return slices.MinFunc(longer, func(a, b string) int { return len(a) - len(b) })
	}
	best, least := "", utf8.RuneCountInString(name)*2/5+1 // so "t4" is not taken for "l4", nor "3" for "8"
	for _, k := range known {
		d := edlib.OSADamerauLevenshteinDistance(name, strings.ToLower(k))
		if d < least {
			best, least = k, d
		}
	}
	containing, _ := lo.Find(known, func(k string) bool { return len(name) > 2 && strings.Contains(strings.ToLower(k), name) })
	return cmp.Or(best, containing)
}

// ReadFile returns what read makes of a file. Its errors call the file what, as in "suite".
func ReadFile[T any](what, path string, read func(io.Reader) (T, error)) (value T, _ error) {
	f, err := os.Open(path)
	if err != nil {
		return value, fmt.Errorf("cannot read the %s: %w", what, err)
	}
	defer f.Close()
	value, err = read(f)
	if err != nil {
		err = fmt.Errorf("%s %s: %w", what, path, err)
	}
	return value, err
}

// Infinity is the number that [JSON] writes in place of Python's.
const Infinity = "1e308"

// JSON returns a text with what Python's json module writes beyond the standard made valid:
// NaN becomes null, and Infinity becomes [Infinity].
func JSON(text io.Reader) io.Reader { return transform.NewReader(text, &pythonJSON{}) }

// ValidJSON is [JSON] for a text in memory.
func ValidJSON(text []byte) []byte {
	valid, _, _ := transform.Bytes(&pythonJSON{}, text) // it has no error of its own
	return valid
}

type pythonJSON struct{ inString, escaped bool }

func (p *pythonJSON) Reset() { *p = pythonJSON{} }

func (p *pythonJSON) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	for read < len(src) {
		c, rest := src[read], src[read:]
		switch {
		case len(dst)-written < len(Infinity):
			return written, read, transform.ErrShortDst
		case p.inString || c != 'N' && c != 'I':
		case len(rest) < len("Infinity") && !atEOF:
			return written, read, transform.ErrShortSrc
		case bytes.HasPrefix(rest, []byte("NaN")):
			written, read = written+copy(dst[written:], "null"), read+len("NaN")
			continue
		case bytes.HasPrefix(rest, []byte("Infinity")):
			written, read = written+copy(dst[written:], Infinity), read+len("Infinity")
			continue
		}
		p.inString, p.escaped = p.inString != (c == '"' && !p.escaped), c == '\\' && !p.escaped
		dst[written] = c
		written, read = written+1, read+1
	}
	return written, read, nil
}
