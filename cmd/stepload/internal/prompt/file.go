package prompt

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strings"
	"unicode"

	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
)

// A reader yields the entries of a file. Finding an entry is much cheaper than reading
// it, and a sample reads few.
type reader interface {
	// Next moves to the next entry, or returns io.EOF.
	Next() error
	// Line is where the current one starts.
	Line() int
	// entry reads the current one. Its text is empty if it holds no prompt.
	entry() (entry, error)
}

// A format is a kind of prompt file.
type format int

const (
	textFile  format = iota
	fieldFile        // a table, or JSON
	shareGPTFile
)

// newReader tells the file's format.
func (o Options) newReader(file *table.File, w load.Options, warn func(string)) (_ reader, _ format, err error) {
	fields, options := &fieldReader{turns: !w.Turns.IsZero()}, table.Options{Header: columns[:1].Names(), NumberFormat: w.NumberFormat, Warn: warn}
	switch {
	case o.Separator != "":
		return newTextReader(file, o.Separator), textFile, nil
	case file.Extension == ".csv" || file.Extension == ".tsv":
		fields.Reader, err = table.NewCSV(file, options)
		return fields, fieldFile, err
	case !file.NamedJSON() && !looksLikeJSON(file.Head):
		return newTextReader(file, ""), textFile, nil
	}
	fields.Reader = table.NewJSON(file, options)
	if conversationKey.Match(file.Head) {
		return fields, shareGPTFile, nil
	}
	return fields, fieldFile, nil
}

var (
	jsonStart       = regexp.MustCompile(`^\s*((\[\s*)?\{\s*"[^"]*"\s*:|\[\s*"([^"\\]|\\.)*"\s*[,\]])`)
	conversationKey = regexp.MustCompile(`[^\\]"conversations?"\s*:\s*\[`)
)

// looksLikeJSON tells JSON from text in a file whose name does not. A line of text may be in
// quotes, so strings count only if every line is one.
func looksLikeJSON(head []byte) bool {
	if jsonStart.Match(head) {
		return true
	}
	end := bytes.LastIndexByte(head, '\n')
	if end > 0 {
		head = head[:end] // the last line may go on
	}
	quoted := false
	for _, line := range bytes.FieldsFunc(head, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line = bytes.TrimSpace(line)
		if len(line) == 0 {
			continue
		}
		quoted = line[0] == '"' && json.Valid(line)
		if !quoted {
			return false
		}
	}
	return quoted
}

// A textReader reads one prompt from each line, or from between separators.
type textReader struct {
	scanner   *bufio.Scanner
	separator []byte
	searched  int // how much of the next entry is known to hold no separator

	start, passed int // line ends before the current entry, and before the next
}

func newTextReader(r io.Reader, separator string) *textReader {
	t := &textReader{scanner: bufio.NewScanner(r), separator: []byte(separator)}
	t.scanner.Buffer(make([]byte, 64<<10), table.MaxRow)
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
			return table.LongRowError(table.MaxRow)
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
