package table

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"

	"stepcheck/model/document"
)

// An Entry is a table's row or a JSON object. Its fields are known by their index in Keys, and
// -1 is a field that is not there. A JSON string is an entry with the one key [Bare].
type Entry struct {
	Keys []string

	row    *Reader
	values []json.RawMessage // if there is no row
	object []byte            // that they are from
}

// Bare is the key of an entry that is only a text.
const Bare = "prompt"

// Find returns the first of the names that is a key, or -1. Letter case, spaces and punctuation
// do not count. It is an error if two keys have that name.
func (e Entry) Find(names ...string) (int, error) {
	keys := make([]string, len(e.Keys))
	for i, key := range e.Keys {
		keys[i] = Fold(key)
	}
	for _, name := range names {
		i := slices.Index(keys, Fold(name))
		if i >= 0 {
			if slices.Contains(keys[i+1:], keys[i]) {
				return -1, fmt.Errorf("two fields are named %q", name)
			}
			return i, nil
		}
	}
	return -1, nil
}

// Fold keeps a name's letters and digits, in lower case.
func Fold(name string) string {
	return strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= '0' && r <= '9' || r > 127 {
			return r
		}
		return -1
	}, strings.ToLower(name))
}

// Like returns the keys that misspell one of the names, or whose folded form the pattern matches,
// if there is one.
func (e Entry) Like(names []string, pattern *regexp.Regexp) (fields []int) {
	for i, key := range e.Keys {
		key = Fold(key)
		misspells := func(name string) bool {
			return len(key) <= 2*len(name) && edlib.OSADamerauLevenshteinDistance(key, Fold(name)) <= len(name)/6
		}
		if pattern != nil && pattern.MatchString(key) || slices.ContainsFunc(names, misspells) {
			fields = append(fields, i)
		}
	}
	return fields
}

// Has reports whether the field is there, and neither null nor an empty cell.
func (e Entry) Has(i int) bool {
	if e.row != nil {
		return e.row.Text(i) != ""
	}
	return i >= 0 && string(e.values[i]) != "null"
}

// IsText reports whether the field is a JSON string.
func (e Entry) IsText(i int) bool { return e.row == nil && i >= 0 && e.values[i][0] == '"' }

// IsList reports whether the field is a JSON list.
func (e Entry) IsList(i int) bool { return e.row == nil && i >= 0 && e.values[i][0] == '[' }

// IsObject reports whether the field is a JSON object.
func (e Entry) IsObject(i int) bool { return e.row == nil && i >= 0 && e.values[i][0] == '{' }

// Text returns a cell or a string, and any other value as it is written. It is empty unless [Entry.Has].
func (e Entry) Text(i int) (text string) {
	switch {
	case e.row != nil:
		return e.row.Text(i)
	case e.Has(i) && json.Unmarshal(e.values[i], &text) != nil:
		return string(e.values[i])
	}
	return text
}

// Float returns a field's number.
func (e Entry) Float(i int) (float64, error) {
	if e.row != nil {
		x, err := e.row.Float(i)
		return x, withoutLine(err)
	}
	x, ok := document.ParseNumber(e.Text(i), '.', "")
	if !ok {
		return 0, fmt.Errorf("%s: %.40s is not a number", e.Keys[i], e.values[i])
	}
	return x, nil
}

// Count returns a field's whole number, which must be within the bounds.
func (e Entry) Count(i, least, most int) (int, error) {
	read := e.Float
	if e.row != nil {
		read = func(i int) (float64, error) {
			n, err := e.row.Int(i)
			return float64(n), withoutLine(err)
		}
	}
	x, err := read(i)
	if err == nil && (x < float64(least) || x > float64(most) || x != math.Trunc(x)) {
		return 0, fmt.Errorf("%s: %g is not a whole number from %d to %d", e.Keys[i], x, least, most)
	}
	return int(x), err
}

// Decode reads a field, or a cell that holds JSON, into v. The error says that it must be of that kind.
func (e Entry) Decode(i int, v any, kind string) error {
	var data []byte
	if e.row != nil {
		data = []byte(e.row.Text(i))
	} else {
		data = e.values[i]
	}
	if json.Unmarshal(data, v) != nil {
		return fmt.Errorf("%q must be %s", e.Keys[i], kind)
	}
	return nil
}

// DecodeAll reads a JSON object into the struct that v points to.
func (e Entry) DecodeAll(v any) error {
	err := json.Unmarshal(e.object, v)
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if ok {
		return fmt.Errorf("%q cannot be a %s", mismatch.Field, mismatch.Value)
	}
	return err
}

// Filter returns some of a JSON object's fields.
func (e Entry) Filter(keep func(i int) bool) (kept Entry) {
	for i, value := range e.values {
		if keep(i) {
			kept.Keys, kept.values = append(kept.Keys, e.Keys[i]), append(kept.values, value)
		}
	}
	return kept
}

// Objects returns the items of a field that is a list of JSON objects, and else none.
func (e Entry) Objects(i int) (objects []Entry) {
	var items []json.RawMessage
	if !e.IsList(i) || json.Unmarshal(e.values[i], &items) != nil {
		return nil
	}
	for _, item := range items {
		if item[0] != '{' {
			return nil
		}
		objects = append(objects, splitObject(item))
	}
	return objects
}

// With returns a JSON object's fields, followed by another's.
func (e Entry) With(other Entry) Entry {
	return Entry{Keys: slices.Concat(e.Keys, other.Keys), values: slices.Concat(e.values, other.values)}
}

// Unwrap returns the entry with the fields of each named object beside its own.
func (e Entry) Unwrap(names ...string) Entry {
	for i, value := range e.values {
		if e.IsObject(i) && slices.Contains(names, e.Keys[i]) {
			e = e.With(splitObject(value))
		}
	}
	return e
}
