package table

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"

	"stepcheck/model/document"
)

// Bare is the one key of a row that is only a JSON string.
const Bare = "prompt"

// NewJSON reads strings or objects, one after another or in one list, however they are spread over lines.
func NewJSON(text io.Reader, o Options) *Reader {
	j := &jsonRows{text: document.JSON(text), limit: cmp.Or(o.MaxRow, MaxRow)}
	j.decoder = jsontext.NewDecoder(j, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	j.reader = &Reader{options: o, source: j}
	return j.reader
}

type jsonRows struct {
	reader      *Reader
	text        io.Reader
	decoder     *jsontext.Decoder
	value       jsontext.Value
	newlines    int // in all that the decoder has read
	size, limit int // of what was read for the current row
}

// Read feeds the decoder.
func (j *jsonRows) Read(p []byte) (int, error) {
	if j.size > j.limit {
		return 0, LongRowError(j.limit)
	}
	n, err := j.text.Read(p)
	j.size += n
	j.newlines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}

func (j *jsonRows) next() (err error) {
	j.size, j.value = 0, nil
	for j.value == nil && err == nil {
		kind := j.decoder.PeekKind()
		if kind == ']' || kind == '[' && j.decoder.StackDepth() == 0 {
			_, err = j.decoder.ReadToken()
		} else {
			j.value, err = j.decoder.ReadValue()
		}
	}
	syntax, invalid := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case errors.Is(err, LongRowError(j.limit)):
		return LongRowError(j.limit)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the JSON is not closed; is the file cut short?")
	case invalid:
		return fmt.Errorf("not valid JSON: %w", syntax.Err)
	}
	return err
}

func (j *jsonRows) line() int {
	rest := j.decoder.UnreadBuffer()
	if j.value == nil {
		rest = bytes.TrimLeft(rest, ", \t\r\n")
	}
	return 1 + j.newlines - bytes.Count(rest, []byte("\n")) - bytes.Count(j.value, []byte("\n"))
}

func (j *jsonRows) row() Row {
	row := j.reader.split(string(j.value))
	row.err = cmp.Or(row.err, document.CheckText(j.value))
	return row
}

// split returns the row of a JSON value that is known to be valid.
func (r *Reader) split(text string) Row {
	row, keys := Row{reader: r}, make([]string, 0, 8)
	switch value := gjson.Parse(text); {
	case value.Type == gjson.String:
		keys, row.values = append(keys, Bare), []string{text}
	case value.IsObject():
		row.values = make([]string, 0, cap(keys))
		for key, field := range value.ForEach {
			keys, row.values = append(keys, key.Str), append(row.values, field.Raw)
		}
	default:
		row.err = fmt.Errorf("expected a JSON string or object, but found %.20s", text)
	}
	row.header = r.headerOf(keys)
	return row
}

// newYAML reads a list of mappings, or one, as JSON objects that each stand on the line where they start.
func newYAML(text io.Reader, o Options) (*Reader, error) {
	var root yaml.Node
	err := document.Decode(text, "", &root)
	items, objects, line := []*yaml.Node{&root}, []byte{}, 1
	if root.Kind == yaml.SequenceNode {
		items = root.Content
	}
	for i := 0; i < len(items) && err == nil; i++ {
		var object []byte
		object, err = asJSON(items[i])
		objects = append(append(objects, strings.Repeat("\n", max(items[i].Line-line, 0))...), object...)
		line = max(line, items[i].Line)
	}
	return NewJSON(bytes.NewReader(objects), o), err
}

// asJSON keeps a scalar's text, which the YAML library would read as octal, or as a date.
func asJSON(item *yaml.Node) ([]byte, error) {
	var nodes map[string]yaml.Node
	var fields map[string]any
	err := cmp.Or(item.Decode(&nodes), item.Decode(&fields))
	for key, node := range nodes {
		if err == nil && node.Kind == yaml.ScalarNode && node.Tag != "!!null" {
			fields[key] = node.Value
		}
	}
	object, unfit := json.Marshal(fields)
	if err != nil || unfit != nil {
		return nil, fmt.Errorf("line %d: expected keys and values, each key once", item.Line)
	}
	return object, nil
}
