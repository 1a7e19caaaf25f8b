package stream

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"

	"stepcheck/model/document"
)

// maxWindow is the most memory that a zstd frame may ask for; it is zstd's own default limit.
const maxWindow = 128 << 20

// Decode returns r as UTF-8 text, unpacked if it starts as gzip or zstd does.
func Decode(r io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(r)
	switch magic, err := buffered.Peek(4); {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		return asText(gzip.NewReader(bufio.NewReaderSize(buffered, readSize)))
	case string(magic) == "\x28\xb5\x2f\xfd", string(magic) == "\x50\x2a\x4d\x18":
		// Without concurrency the decoder starts no goroutine, and needs no Close.
		return asText(zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow)))
	}
	return asText(buffered, nil)
}

func asText(unpacked io.Reader, err error) (io.Reader, error) {
	if err != nil {
		return nil, fmt.Errorf("cannot decompress: %w", err)
	}
	// Text copies all that it reads twice, 4 KiB at a time, which takes a tenth of a replay. Without
	// a byte-order mark it changes nothing.
	buffered := bufio.NewReader(unpacked)
	first, err := buffered.Peek(1)
	switch {
	case err != nil:
		return failing{err}, nil
	case first[0] < utf8.RuneSelf:
		return buffered, nil
	case isMsgpack(buffered):
		return &msgpackLines{decoder: msgpack.NewDecoder(buffered)}, nil
	}
	return document.Text(buffered), nil
}

// failing is input that has ended, or failed, before its first byte.
type failing struct{ err error }

func (f failing) Read([]byte) (int, error) { return 0, f.err }

// msgpackLines turns a series of msgpack maps, as SGLang publishes them, into JSON lines.
type msgpackLines struct {
	decoder *msgpack.Decoder
	line    bytes.Buffer
}

// isMsgpack looks for a small map whose first key is "version".
func isMsgpack(r *bufio.Reader) bool {
	start, _ := r.Peek(4)
	return len(start) == 4 && msgpcode.IsFixedMap(start[0]) && string(start[1:]) == "\xa7ve"
}

func (m *msgpackLines) Read(p []byte) (int, error) {
	if m.line.Len() == 0 {
		_, err := m.decoder.PeekCode()
		if err != nil {
			return 0, err
		}
		value, err := m.value(0)
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err == nil {
			err = json.NewEncoder(&m.line).Encode(value)
		}
		if err != nil {
			return 0, fmt.Errorf("cannot read msgpack: %w", err)
		}
	}
	return m.line.Read(p)
}

// value reads maps and scalars. The library's own reader of any value has no bound on depth or size.
func (m *msgpackLines) value(depth int) (any, error) {
	const maxDepth = 2
	code, err := m.decoder.PeekCode()
	switch {
	case err != nil:
		return nil, err
	case msgpcode.IsFixedNum(code), msgpcode.IsFixedString(code), code == msgpcode.Str8, code >= msgpcode.Nil && code <= msgpcode.True,
		code >= msgpcode.Float && code <= msgpcode.Int64:
		return m.decoder.DecodeInterface()
	case !msgpcode.IsFixedMap(code) && code != msgpcode.Map16 || depth == maxDepth:
		return nil, errors.New("this is no record of forward-pass metrics")
	}
	object := map[string]any{}
	n, err := m.decoder.DecodeMapLen()
	for i := 0; i < min(n, maxName) && err == nil; i++ {
		var key any
		key, err = m.value(maxDepth)
		if err == nil {
			object[fmt.Sprint(key)], err = m.value(depth + 1)
		}
	}
	return object, err
}
