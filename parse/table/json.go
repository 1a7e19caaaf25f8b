package table

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"stepcheck/model/document"
)

// JSON reads the file as strings or objects, one after another or in one list, however they are
// spread over lines. None may have more than maxBytes.
func (f *File) JSON(maxBytes int) Entries {
	j := &jsonReader{source: f, maxBytes: maxBytes}
	j.decoder = jsontext.NewDecoder(j, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	return j
}

type jsonReader struct {
	source   io.Reader
	maxBytes int
	decoder  *jsontext.Decoder
	value    jsontext.Value
	newlines int // in all that the decoder has read
	size     int // read for the current entry
}

// Read feeds the decoder.
func (j *jsonReader) Read(p []byte) (int, error) {
	if j.size > j.maxBytes {
		return 0, LongEntryError(j.maxBytes)
	}
	n, err := j.source.Read(p)
	j.size += n
	j.newlines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}

func (j *jsonReader) Next() (err error) {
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
	case errors.Is(err, LongEntryError(j.maxBytes)):
		return LongEntryError(j.maxBytes)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the JSON is not closed; is the file cut short?")
	case invalid:
		return fmt.Errorf("not valid JSON: %w", syntax.Err)
	}
	return err
}

func (j *jsonReader) Line() int {
	rest := j.decoder.UnreadBuffer()
	if j.value == nil {
		rest = bytes.TrimLeft(rest, ", \t\r\n")
	}
	return 1 + j.newlines - bytes.Count(rest, []byte("\n")) - bytes.Count(j.value, []byte("\n"))
}

func (j *jsonReader) Entry() (Entry, error) {
	switch j.value.Kind() {
	case '"':
		return Entry{Keys: []string{Bare}, values: []json.RawMessage{json.RawMessage(j.value)}}, document.CheckText(j.value)
	case '{':
		return splitObject(j.value), document.CheckText(j.value)
	}
	return Entry{}, fmt.Errorf("expected a JSON string or object, but found %.20s", j.value)
}

// splitObject takes an object that is known to be valid.
func splitObject(object []byte) Entry {
	e := Entry{object: object}
	for key, value := range gjson.ParseBytes(object).ForEach {
		e.Keys, e.values = append(e.Keys, key.Str), append(e.values, json.RawMessage(value.Raw))
	}
	return e
}
