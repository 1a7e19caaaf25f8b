package stream

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
)

// maxDepth is the deepest nesting of JSON that is read.
const maxDepth = 64

// ErrTooDeep is the error for nesting beyond maxDepth.
var ErrTooDeep = fmt.Errorf("JSON is nested deeper than the limit of %d levels", maxDepth)

// JSON is a cursor on one JSON text. After the first fault every method returns a zero
// value, so a caller reads what it expects and then checks End once.
type JSON struct {
	rest  []byte
	depth int
	err   error
}

// NewJSON returns a cursor at the start of data.
func NewJSON(data []byte) JSON { return JSON{rest: data} }

// End returns the first fault, or an error if text is left over.
func (j *JSON) End() error {
	j.Peek()
	if len(j.rest) > 0 {
		j.expected("the end of the line")
	}
	return j.err
}

// Rest returns the text that has not been read, and the first fault.
func (j *JSON) Rest() ([]byte, error) { return j.rest, j.err }

func (j *JSON) expected(what string) {
	switch {
	case j.err != nil:
	case len(j.rest) == 0:
		j.err = errors.New("the JSON is cut short")
	default:
		j.err = fmt.Errorf("expected %s at %q", what, string(j.rest[:min(len(j.rest), 20)]))
	}
	j.rest = nil
}

// Peek returns the first byte of the next token, or 0 at the end.
func (j *JSON) Peek() byte {
	for i, c := range j.rest {
		if c > ' ' {
			if i > 0 {
				j.rest = j.rest[i:]
			}
			return c
		}
	}
	j.rest = nil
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
		j.err, j.rest = ErrTooDeep, nil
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
			key := j.String()
			if !j.take(':') {
				j.expected("a colon")
			}
			if j.err != nil || !yield(key) {
				return
			}
		}
	}
}

// List yields the indices of a list. The loop's body must read or skip each value.
func (j *JSON) List() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, more := 0, j.open('[', ']', "a list"); more && yield(i); more = j.more(']') {
			i++
		}
	}
}

// Null reads a null, if that is what comes next.
func (j *JSON) Null() bool { return j.Peek() == 'n' && j.word("null") }

// Bool reads true or false, or 1 or 0.
func (j *JSON) Bool() bool {
	if j.word("true") || j.take('1') {
		return true
	}
	if !j.word("false") && !j.take('0') {
		j.expected("true or false")
	}
	return false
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
	for more := j.open('[', ']', "a list"); more; more = j.more(']') {
		to = j.plainCounts(to, most)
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
// None of those may have needed an escape.
func (j *JSON) Strings(expected []string) (n int) {
	rest := Space(j.rest)
	for _, s := range expected {
		end := len(s) + 1
		if len(rest) <= end+1 || rest[0] != '"' || rest[end] != '"' || string(rest[1:end]) != s {
			break
		}
		n++
		j.rest = rest[end+1:]
		if rest[end+1] != ',' {
			break
		}
		rest = rest[end+2:]
		if len(rest) > 0 && rest[0] == ' ' {
			rest = rest[1:]
		}
	}
	return n
}

// String reads a string. Unless it has escapes, the result is a part of the input.
func (j *JSON) String() []byte {
	if j.Peek() != '"' {
		j.expected("a string")
		return nil
	}
	body := j.rest[1:]
	end := bytes.IndexByte(body, '"')
	if end >= 0 && bytes.IndexByte(body[:end], '\\') < 0 {
		j.rest = body[end+1:]
		return body[:end]
	}
	return j.escapedString()
}

func (j *JSON) escapedString() []byte {
	end := 1
	for ; end < len(j.rest) && j.rest[end] != '"'; end++ {
		if j.rest[end] == '\\' {
			end++
		}
	}
	var s string
	if end >= len(j.rest) {
		j.rest = nil
	}
	if j.rest == nil || json.Unmarshal(j.rest[:end+1], &s) != nil {
		j.expected("a string")
		return nil
	}
	j.rest = j.rest[end+1:]
	return []byte(s)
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
