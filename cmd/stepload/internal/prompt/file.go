package prompt

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/samber/lo"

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

// maxOutput is far above any model's limit.
const maxOutput = 1 << 24

// An entry is one prompt of a file.
type entry struct {
	exchange
	messages     []json.RawMessage // the prompt, if it is to be sent as chat messages
	later        []exchange        // the user's further turns
	outputTokens int
}

// An exchange is what a user says, and the reply if the file has one.
type exchange struct{ text, reply string }

// columns has the names that a prompt's parts go by, in JSON objects and CSV headers.
var columns = table.Columns[entry]{
	{Name: table.Bare, Also: "text text_input inputs question conversations conversation messages turns instruction",
		Like: `^(system(prompt|message)?|tools|history|images?)$`, Rivals: true},
	{Name: "output_tokens", Also: "max_tokens output_len output_length max_completion_tokens max_new_tokens max_output_tokens",
		Like:   `^(max|num|n|expected)?(out(put)?|completion|new|gen(erated)?|decode|response)(len(gth)?|tok(en)?s?)|^max(len|tok)|^(osl|n(um)?predict)$`,
		Rivals: true},
}

// A fieldReader reads the prompts of a table or of JSON.
type fieldReader struct {
	*table.Reader
	turns bool // conversations are to be played turn by turn
}

func (f *fieldReader) Next() error { return f.NextData() }

func (f *fieldReader) entry() (e entry, err error) {
	row := f.Row().Unwrap("body", "parameters", "sampling_params") // as in OpenAI's batches and TGI's requests
	err = columns.Check(row)
	text, output := columns.Cell(row, table.Bare), columns.Cell(row, "output_tokens")
	switch key := table.Fold(text.Key()); {
	case err != nil:
		return e, err
	case key == "":
		return e, fmt.Errorf(`no prompt among the keys %.300q; name it "prompt"`, row.Keys)
	case text.IsList() || slices.Contains([]string{"conversations", "conversation", "messages", "turns"}, key):
		e = f.conversation(text)
	case text.IsObject():
		text.Fail(errors.New("it must be a string"))
	case key == "instruction": // as in Alpaca and Dolly
		e.text, e.reply = strings.Join(lo.Compact([]string{text.Text(), row.Cell("input", "context").Text()}), "\n\n"), row.Cell("output", "response").Text()
	default:
		e.text = text.Text()
	}
	for key, name := range columns.Unused(row) {
		if name != table.Bare {
			row.Warnf("%.40q is not used; an output's length is the first of %s", key, strings.Join(columns[1:].Names(), ", "))
		} else if table.Fold(text.Key()) != "instruction" || table.Fold(key) != "input" {
			row.Warnf("%.40q is not sent; the prompt is %q", key, text.Key())
		}
	}
	if output.Has() {
		e.outputTokens = output.Int(1, maxOutput)
	}
	return e, cmp.Or(row.Err(), document.CheckText([]byte(strings.ReplaceAll(e.text, "\x00", "")))) // JSON may spell out a NUL
}

// A message is one of a conversation, in OpenAI's words, in ShareGPT's, or as a user's bare text.
type message struct {
	raw        json.RawMessage
	role, text string
	bare       bool
	otherParts bool // it has images or the like
}

func (m *message) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		m.role, m.bare = "user", true
		return json.Unmarshal(data, &m.text)
	}
	var fields struct {
		Role, From, Value string
		Content           json.RawMessage
	}
	err := json.Unmarshal(data, &fields)
	if err != nil {
		return err
	}
	m.raw, m.role, m.text = slices.Clone(data), table.Fold(cmp.Or(fields.Role, fields.From)), fields.Value
	if len(fields.Content) == 0 || json.Unmarshal(fields.Content, &m.text) == nil {
		if m.role == "" {
			return errors.New("no role")
		}
		return nil
	}
	var parts []struct{ Type, Text string }
	err = json.Unmarshal(fields.Content, &parts)
	var texts []string
	for _, part := range parts {
		m.otherParts = m.otherParts || part.Text == "" && part.Type != "text"
		texts = append(texts, part.Text)
	}
	m.text = strings.Join(lo.Compact(texts), "\n") // as vLLM joins them
	return err
}

func (f *fieldReader) conversation(list table.Cell) (e entry) {
	var all []message
	if list.Has() {
		list.Decode(&all, "a list of texts, or of messages with a role and a content")
	}
	if slices.ContainsFunc(all, func(m message) bool { return m.otherParts }) {
		list.Row().Warnf("parts that are not text, such as images, reach only a chat backend, and are not counted in a prompt's length")
	}
	switch key := table.Fold(list.Key()); {
	case len(all) == 0:
	case lo.SomeBy(all, func(m message) bool { return m.bare != all[0].bare }):
		list.Fail(errors.New("it mixes texts and messages"))
	case all[0].bare:
		e.text = all[0].text
		e.later = lo.Map(all[1:], func(m message, _ int) exchange { return exchange{text: m.text} })
	case strings.HasPrefix(key, "conversation"):
		e = fromShareGPT(all)
	default:
		e = fromChat(all, f.turns)
	}
	if !f.turns {
		e.later = nil
	}
	return e
}

// fromShareGPT takes the messages in pairs, whoever they are from, as vllm bench does. A
// conversation that has no reply is left out.
func fromShareGPT(all []message) entry {
	all = slices.DeleteFunc(all, func(m message) bool { return m.role == "system" })
	if len(all) == 0 || len(all) == 1 && all[0].role != "user" {
		return entry{}
	}
	var pairs []exchange
	for pair := range slices.Chunk(all, 2) {
		pairs = append(pairs, exchange{pair[0].text, lo.NthOrEmpty(pair, 1).text})
	}
	return entry{exchange: pairs[0], later: pairs[1:]}
}

// fromChat takes all messages before the assistant's closing reply as the prompt. Turn by turn,
// the prompt ends at the assistant's first reply.
func fromChat(all []message, turns bool) (e entry) {
	isReply := func(m message) bool { return m.role == "assistant" }
	end := len(all)
	for end > 0 && isReply(all[end-1]) {
		end--
	}
	user := slices.IndexFunc(all, func(m message) bool { return m.role == "user" })
	if turns && user >= 0 {
		end = user + 1
	}
	var texts []string
	for _, m := range all[:end] {
		e.messages, texts = append(e.messages, m.raw), append(texts, m.text)
	}
	pairs := []exchange{{text: strings.Join(lo.Compact(texts), "\n\n")}}
	for _, m := range all[end:] {
		if isReply(m) {
			pairs[len(pairs)-1].reply += m.text
		} else if m.role == "user" {
			pairs = append(pairs, exchange{text: m.text})
		}
	}
	e.exchange, e.later = pairs[0], pairs[1:]
	return e
}
