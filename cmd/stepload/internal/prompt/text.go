package prompt

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"strings"
	"unicode"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// A textReader reads one prompt from each line, or from between separators.
type textReader struct {
	scanner   *bufio.Scanner
	separator []byte
	searched  int // how much of the next entry is known to hold no separator

	start, passed int // line ends before the current entry, and before the next
}

func newTextReader(r io.Reader, separator string) *textReader {
	t := &textReader{scanner: bufio.NewScanner(r), separator: []byte(separator)}
	t.scanner.Buffer(make([]byte, 64<<10), table.MaxEntry)
	t.scanner.Split(t.split)
	return t
}

func (t *textReader) split(data []byte, atEOF bool) (used int, entry []byte, err error) {
	end, width := bytes.Index(data[t.searched:], t.separator), len(t.separator)
	if width == 0 {
		end, width = bytes.IndexAny(data[t.searched:], "\r\n"), 1
	}
	switch {
	case end >= 0:
		end += t.searched
	case atEOF && len(data) > 0:
		end, width = len(data), 0
	default:
		t.searched = max(0, len(data)-width)
		return 0, nil, nil
	}
	t.searched = 0
	t.passed += bytes.Count(data[:end+width], []byte("\n"))
	return end + width, data[:end], nil
}

func (t *textReader) Next() error {
	for {
		t.start = t.passed
		more := t.scanner.Scan()
		switch {
		case errors.Is(t.scanner.Err(), bufio.ErrTooLong):
			return table.LongEntryError(table.MaxEntry)
		case !more, t.scanner.Err() != nil:
			return cmp.Or(t.scanner.Err(), io.EOF)
		case len(t.scanner.Bytes()) > 0:
			return nil
		}
	}
}

func (t *textReader) Line() int { return t.start + 1 }

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func (t *textReader) entry() (entry, error) {
	text := strings.TrimPrefix(t.scanner.Text(), "\ufeff") // where files were joined
	text = strings.TrimRightFunc(text, unicode.IsSpace)
	if len(t.separator) > 0 {
		text = lineEnds.Replace(strings.TrimSpace(text))
	}
	return entry{exchange: exchange{text: text}}, document.CheckText(t.scanner.Bytes())
}
