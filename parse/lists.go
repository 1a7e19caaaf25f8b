package parse

import (
	"bytes"
	"fmt"
	"iter"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// lists puts together a batch that comes as parallel lists, one item a request.
type lists struct {
	context, tokens counts
	decoding        []bool
	ids             idCache
	inclusive       bool // the context includes the step's tokens
}

// counts is a list that knows whether it was there. It stops growing just past the limit.
type counts struct {
	values []int
	known  bool
}

func (c *counts) add(n int) {
	if len(c.values) <= maxRequests {
		c.values = append(c.values, n)
	}
}

// read takes a list, or one number as a list of one.
func (c *counts) read(j *stream.JSON) {
	c.values, c.known = c.values[:0], true
	if j.Peek() != '[' {
		c.add(j.Count())
		return
	}
	c.values = j.Counts(c.values, maxRequests+1)
}

// begin starts the step at the line.
func (s *lists) begin(step *queued, line int) {
	step.IDs = s.ids.remember(step.IDs)
	step.begin(line)
	s.context, s.tokens = counts{values: s.context.values[:0]}, counts{values: s.tokens.values[:0]}
	s.decoding = s.decoding[:0]
}

func (s *lists) readIDs(j *stream.JSON, step *queued) {
	step.IDs = step.IDs[:0]
	if j.Peek() != '[' {
		s.addID(step, j.Text())
		return
	}
	for range j.List() {
		n := 0
		if !s.ids.escaped && len(step.IDs) <= maxRequests {
			n = j.Strings(s.ids.previous[s.ids.at:])
		}
		if n > 0 {
			step.IDs = append(step.IDs, s.ids.previous[s.ids.at:s.ids.at+n]...)
			s.ids.at += n
		} else {
			s.addID(step, j.Text())
		}
	}
}

func (s *lists) addID(step *queued, id []byte) {
	if len(step.IDs) <= maxRequests {
		step.IDs = append(step.IDs, s.ids.intern(id))
	}
}

func (s *lists) readDecoding(j *stream.JSON) {
	s.decoding = s.decoding[:0]
	for i := range j.List() {
		decoding := j.Bool()
		if i <= maxRequests {
			s.decoding = append(s.decoding, decoding)
		}
	}
}

// emit checks that the lists agree, and emits the step. Its number is -1 if it has none.
func (s *lists) emit(l *log, step *queued, number int, timed bool) {
	line, fault := step.Source.Line, s.fault(step)
	l.checkIDs(line, &s.ids)
	if s.tooLong() {
		l.fail(line, errManyRequests)
		return
	}
	if fault == "" {
		s.fill(step)
	}
	isNew := true
	if number >= 0 || len(step.Batch) > 0 {
		isNew, _ = l.admit(markOf(step, number))
	}
	switch {
	case !isNew:
	case fault != "":
		l.skip(line, damagedStep, "%s", fault)
	case !timed && len(step.Batch) > 0:
		l.skip(line, noTime, "it has no time")
	default:
		l.emit(step)
	}
}

func (s *lists) tooLong() bool { return max(len(s.tokens.values), len(s.context.values)) > maxRequests }

// fault says how the lists disagree, or returns "".
func (s *lists) fault(step *queued) string {
	switch n := len(s.tokens.values); {
	case !s.tokens.known:
		return "it has no tokens"
	case !s.context.known:
		return "it has no context"
	case len(s.context.values) != n:
		return fmt.Sprintf("it has %d contexts for %d token counts", len(s.context.values), n)
	case len(step.IDs) != n && len(step.IDs) > 0:
		return fmt.Sprintf("it has %d ids for %d requests", len(step.IDs), n)
	case len(s.decoding) != n && len(s.decoding) > 0:
		return fmt.Sprintf("it has %d decoding marks for %d requests", len(s.decoding), n)
	}
	return ""
}

func (s *lists) fill(step *queued) {
	step.stated = len(s.decoding) > 0
	for i, tokens := range s.tokens.values {
		context := s.context.values[i]
		if s.inclusive {
			context -= tokens
		}
		r := model.NewRequest(context, tokens)
		if len(s.decoding) > 0 {
			r.Decoding = s.decoding[i]
		}
		step.Batch = append(step.Batch, r)
	}
}

// listItems yields the items of a list in any of the usual spellings: "1 2", "[1, 2]", "1;2", "('a', 'b')".
func listItems(list []byte) iter.Seq[[]byte] {
	return bytes.FieldsFuncSeq(list, func(r rune) bool { return strings.ContainsRune(" \t\n,;|[]()'\"", r) })
}

// addAll takes a list as text.
func (c *counts) addAll(list []byte) bool {
	c.known = true
	for item := range listItems(list) {
		x, rest, ok := stream.Float(item)
		n, whole := stream.Whole(x)
		// A leading zero is the tail of a number with a separator of thousands, as in "2,048".
		if !ok || !whole || len(rest) > 0 || len(item) == 3 && item[0] == '0' && item[1] != '.' {
			return false
		}
		c.add(n)
	}
	return true
}

func (s *lists) addDecoding(list []byte) bool {
	for item := range listItems(list) {
		decoding, err := strconv.ParseBool(string(item))
		if err != nil {
			return false
		}
		if len(s.decoding) <= maxRequests {
			s.decoding = append(s.decoding, decoding)
		}
	}
	return true
}
