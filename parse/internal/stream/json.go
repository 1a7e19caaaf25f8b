package stream

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"iter"

	"github.com/go-json-experiment/json/jsontext"
)

// maxDepth is the deepest nesting of JSON that is read.
const maxDepth = 64

// ErrTooDeep is the error for nesting beyond maxDepth.
var ErrTooDeep = fmt.Errorf("JSON is nested deeper than the limit of %d levels", maxDepth)

var errCutShort = errors.New("the JSON is cut short")

// JSON is a cursor on one JSON text. After the first fault every method returns a zero
// value, so a caller reads what it expects and then checks Err once.
type JSON struct {
	Key []byte // the last one that Object has yielded

	rest  []byte
	depth int
	err   error
}

// NewJSON returns a cursor at the start of data.
func NewJSON(data []byte) JSON { return JSON{rest: data} }

// Err returns the first fault.
func (j *JSON) Err() error { return j.err }

// Rest returns the text that has not been read. After a fault there is none.
func (j *JSON) Rest() []byte { return j.rest }

// Fail notes a fault, unless there is one.
func (j *JSON) Fail(err error) { j.err, j.rest = cmp.Or(j.err, err), nil }

func (j *JSON) expected(what string) {
	if len(j.rest) > 0 {
		j.Fail(fmt.Errorf("expected %s at %.20q", what, string(j.rest[:min(len(j.rest), 80)])))
	}
	j.Fail(errCutShort)
}

// Peek returns the first byte of the next token, or 0 at the end.
func (j *JSON) Peek() byte {
	for ; len(j.rest) > 0; j.rest = j.rest[1:] {
		if j.rest[0] > ' ' {
			return j.rest[0]
		}
	}
	return 0
}

func (j *JSON) take(c byte) bool {
	if j.Peek() != c {
		return false
	}
	j.rest = j.rest[1:]
	return true
}

func (j *JSON) word(w string) (ok bool) {
	j.Peek()
	j.rest, ok = Cut(j.rest, w)
	return ok
}

// open enters an object or a list, and reports whether it holds anything.
func (j *JSON) open(opener, closer byte, what string) bool {
	switch {
	case !j.take(opener):
		j.expected(what)
	case j.depth == maxDepth:
		j.Fail(ErrTooDeep)
	case !j.take(closer):
		j.depth++
		return true
	}
	return false
}

// more moves to the next item, or out of the object or list.
func (j *JSON) more(closer byte) bool {
	if j.take(',') {
		return true
	}
	j.depth--
	if !j.take(closer) {
		j.expected("a comma")
	}
	return false
}

// Object yields the keys of an object. The loop's body must read or skip each value.
func (j *JSON) Object() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for more := j.open('{', '}', "an object"); more; more = j.more('}') {
			j.Key = j.String()
			if !j.take(':') {
				j.expected("a colon")
			}
			if j.err != nil || !yield(j.Key) {
				return
			}
		}
	}
}

// List yields the indices of a list. Any other value is a list of one. The loop's body must read or skip each value.
func (j *JSON) List() iter.Seq[int] {
	return func(yield func(int) bool) {
		if j.Peek() != '[' {
			yield(0)
			return
		}
		for i, more := 0, j.open('[', ']', "a list"); more && yield(i); more = j.more(']') {
			i++
		}
	}
}

// Null reads a null, if that is what comes next.
func (j *JSON) Null() bool { return j.Peek() == 'n' && j.word("null") }

// Bool reads true or false, or 1 or 0.
func (j *JSON) Bool() bool {
	is := j.word("true") || j.take('1')
	if !is && !j.word("false") && !j.take('0') {
		j.expected("true or false")
	}
	return is
}

// Float reads a number, or NaN or Infinity as Python writes them.
func (j *JSON) Float() float64 {
	j.Peek()
	x, rest, ok := Float(j.rest)
	if !ok {
		j.expected("a number")
		return 0
	}
	j.rest = rest
	return x
}

// Count reads a whole number that is not negative.
func (j *JSON) Count() int {
	j.Peek()
	n, rest, ok := Count(j.rest)
	if len(rest) > 0 && (rest[0] == '.' || rest[0]|0x20 == 'e') {
		var x float64
		x, rest, ok = Float(j.rest)
		if ok {
			n, ok = Whole(x)
		}
	}
	if !ok {
		j.expected("a count")
		return 0
	}
	j.rest = rest
	return n
}

// Counts appends the counts of a list, but no more than most.
func (j *JSON) Counts(to []int, most int) []int {
	inList := j.Peek() == '['
	for range j.List() {
		if inList {
			to = j.plainCounts(to, most)
		}
		n := j.Count()
		if len(to) < most {
			to = append(to, n)
		}
	}
	return to
}

// plainCounts reads short counts that a comma follows, which is nearly all of a step log.
func (j *JSON) plainCounts(to []int, most int) []int {
	const mostDigits = 9
	rest, start, n := j.rest, 0, 0
	for i, c := range rest {
		if IsDigit(c) && i-start < mostDigits {
			n = n*10 + int(c-'0')
		} else if c == ',' && i > start && len(to) < most {
			to, start, n = append(to, n), i+1, 0
		} else if c == ' ' && i == start {
			start++
		} else {
			break
		}
	}
	j.rest = rest[start:]
	return to
}

// Strings reads list items for as long as they are the expected strings, and returns how many it has read.
// None of those may need an escape.
func (j *JSON) Strings(expected []string) (n int) {
	for rest, more := j.rest, true; more && n < len(expected); n++ {
		rest = Space(rest)
		end := len(expected[n]) + 1
		if len(rest) <= end || rest[0] != '"' || rest[end] != '"' || string(rest[1:end]) != expected[n] {
			break
		}
		j.rest = rest[end+1:]
		rest, more = Cut(j.rest, ",")
	}
	return n
}

// String reads a string. Unless it has escapes, the result is a part of the input.
func (j *JSON) String() []byte {
	if j.Peek() != '"' {
		j.expected("a string")
		return nil
	}
	text := j.rest
	end := 1 + bytes.IndexByte(text[1:], '"')
	if end > 0 && bytes.IndexByte(text[:end], '\\') < 0 {
		j.rest = text[end+1:]
		return text[1:end]
	}
	for end = 1; end < len(text) && text[end] != '"'; end++ {
		if text[end] == '\\' {
			end++
		}
	}
	if end >= len(text) {
		j.Fail(errCutShort)
		return nil
	}
	j.rest = text[end+1:]
	unquoted, _ := jsontext.AppendUnquote(make([]byte, 0, end), text[:end+1]) // what is not valid is replaced, or ends the string
	return unquoted
}

// Text reads a string's contents, or any other value as it is written.
func (j *JSON) Text() []byte {
	if j.Peek() == '"' {
		return j.String()
	}
	return j.Skip()
}

// Skip passes over any value, and returns it as it is written.
func (j *JSON) Skip() []byte {
	first := j.Peek()
	from := j.rest
	switch {
	case first == '{':
		for range j.Object() {
			j.Skip()
		}
	case first == '[':
		for range j.List() {
			j.Skip()
		}
	case first == '"':
		j.String()
	case !j.Null() && !j.word("true") && !j.word("false"):
		j.Float()
	}
	return from[:len(from)-len(j.rest)]
}
