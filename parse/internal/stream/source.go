package stream

import (
	"bufio"
	"bytes"
	"cmp"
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

// Decode returns r as UTF-8 text, unpacked if it starts as gzip or zstd does. After an error, r must give it again.
func Decode(r io.Reader) (*bufio.Reader, error) {
	buffered := bufio.NewReader(r)
	switch magic, _ := buffered.Peek(4); {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		return asText(gzip.NewReader(bufio.NewReaderSize(buffered, readSize)))
	case string(magic) == "\x28\xb5\x2f\xfd", string(magic) == "\x50\x2a\x4d\x18":
		// Without concurrency the decoder starts no goroutine, and needs no Close.
		return asText(zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow)))
	}
	return asText(buffered, nil)
}

func asText(unpacked io.Reader, err error) (*bufio.Reader, error) {
	if err != nil {
		return nil, fmt.Errorf("cannot decompress: %w", err)
	}
	buffered := bufio.NewReader(unpacked)
	switch start, _ := buffered.Peek(4); {
	case len(start) == 0 || start[0] < utf8.RuneSelf: // Text would change nothing, and take a tenth of a replay
		return buffered, nil
	case msgpcode.IsFixedMap(start[0]) && string(start[1:]) == "\xa7ve": // a small map whose first key is "version"
		packed := &io.LimitedReader{R: buffered}
		return bufio.NewReader(&msgpackLines{packed: packed, decoder: msgpack.NewDecoder(packed)}), nil
	}
	return bufio.NewReader(document.Text(buffered)), nil
}

// msgpackLines turns a series of msgpack maps, as SGLang publishes them, into JSON lines.
type msgpackLines struct {
	packed  *io.LimitedReader
	decoder *msgpack.Decoder
	line    bytes.Buffer
	err     error
}

func (m *msgpackLines) Read(p []byte) (int, error) {
	if m.line.Len() == 0 && m.err == nil {
		m.err = m.next()
	}
	n, _ := m.line.Read(p)
	return n, m.err
}

// next has a record whole before it decodes it, since the library believes any length that is stated.
func (m *msgpackLines) next() error {
	m.packed.N = 64 << 10
	_, err := m.decoder.PeekCode()
	if err != nil {
		return err
	}
	var record map[string]any
	raw, err := m.decoder.DecodeRaw()
	if m.packed.N > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return io.ErrUnexpectedEOF
	}
	if cmp.Or(err, msgpack.Unmarshal(raw, &record)) != nil || json.NewEncoder(&m.line).Encode(record) != nil {
		return errors.New("cannot read msgpack: this is no record of forward-pass metrics")
	}
	return nil
}
