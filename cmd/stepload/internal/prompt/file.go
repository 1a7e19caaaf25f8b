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
	"github.com/tidwall/gjson"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// A reader yields the entries of a file. Finding an entry is much cheaper than reading
// it, and a sample reads few.
type reader interface {
	// Next moves to the next entry, or returns io.EOF.
	Next() error
	// Line is where the current one starts.
	Line() int
	// entry reads the current one. It may have no turn, or no text.
	entry() (entry, error)
}

// newReader tells the file's format.
func (s *sampler) newReader(file *table.File) (_ reader, shareGPT bool, err error) {
	fields := &fieldReader{turns: !s.Workload.Turns.IsZero()}
	options := table.Options{Header: columns[:1].Names(), NumberFormat: s.Workload.NumberFormat, Warn: func(warning string) { s.Warn("%s: %s", s.Prompts, warning) }}
	switch {
	case s.Separator == "" && (file.Extension == ".csv" || file.Extension == ".tsv"):
		fields.Reader, err = table.NewCSV(file, options)
		return fields, false, err
	case s.Separator == "" && (file.NamedJSON() || looksLikeJSON(file.Head)):
		shareGPT, fields.Reader = conversationKey.Match(file.Head), table.NewJSON(file, options)
		return fields, shareGPT, nil
	}
	t := &textReader{scanner: bufio.NewScanner(file), separator: []byte(s.Separator)}
	t.scanner.Buffer(make([]byte, 64<<10), table.MaxRow)
	t.scanner.Split(t.split)
	return t, false, nil
}

var (
	jsonStart       = regexp.MustCompile(`^\s*((\[\s*)?\{\s*"[^"]*"\s*:|\[\s*"([^"\\]|\\.)*"\s*[,\]])`)
	conversationKey = regexp.MustCompile(`[^\\]"conversations?"\s*:\s*\[`)
)

// looksLikeJSON tells JSON from text in a file whose name does not. A line of text may be in
// quotes, so strings count only if every line is one.
func looksLikeJSON(head []byte) bool {
	whole := head[:cmp.Or(bytes.LastIndexByte(head, '\n')+1, len(head))] // the last line may go on
	lines := lo.Compact(lo.Map(strings.Split(lineEnds.Replace(string(whole)), "\n"), func(line string, _ int) string { return strings.TrimSpace(line) }))
	return jsonStart.Match(head) || len(lines) > 0 && lo.EveryBy(lines, func(line string) bool { return line[0] == '"' && json.Valid([]byte(line)) })
}

// A textReader reads one prompt from each line, or from between separators.
type textReader struct {
	scanner   *bufio.Scanner
	separator []byte
	searched  int // how much of the next entry is known to hold no separator

	start, passed int // line ends before the current entry, and before the next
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
	return entry{turns: []exchange{{text: text}}}, document.CheckText(t.scanner.Bytes())
}

// An entry is one prompt of a file.
type entry struct {
	turns        []exchange
	messages     []json.RawMessage // the first turn, if it is to be sent as chat messages
	key          float64           // by which it is sampled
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
		e.turns = []exchange{{strings.Join(lo.Compact([]string{text.Text(), row.Cell("input", "context").Text()}), "\n\n"), row.Cell("output", "response").Text()}}
	default:
		e.turns = []exchange{{text: text.Text()}}
	}
	for key, name := range columns.Unused(row) {
		if name != table.Bare {
			row.Warnf("%.40q is not used; an output's length is the first of %s", key, strings.Join(columns[1:].Names(), ", "))
		} else if table.Fold(text.Key()) != "instruction" || table.Fold(key) != "input" {
			row.Warnf("%.40q is not sent; the prompt is %q", key, text.Key())
		}
	}
	if output.Has() {
		e.outputTokens = output.Int(1, 1<<24) // far above any model's limit
	}
	return e, cmp.Or(row.Err(), document.CheckText([]byte(strings.ReplaceAll(lo.FirstOrEmpty(e.turns).text, "\x00", "")))) // JSON may spell out a NUL
}

// A message is one of a conversation, in OpenAI's words, in ShareGPT's, or as a user's bare text.
type message struct {
	raw        json.RawMessage
	role, text string
	bare       bool
	otherParts bool // it has images or the like
}

func (m *message) UnmarshalJSON(data []byte) error {
	v := gjson.ParseBytes(data)
	m.raw, m.bare, m.role = slices.Clone(data), v.Type == gjson.String, table.Fold(cmp.Or(v.Get("role").Str, v.Get("from").Str))
	texts := []string{v.Str, v.Get("value").Str}
	for _, part := range v.Get("content").Array() { // a string is a list of itself
		text := cmp.Or(part.Str, part.Get("text").Str)
		texts, m.otherParts = append(texts, text), m.otherParts || text == "" && part.Type != gjson.String && part.Get("type").Str != "text"
	}
	m.text = strings.Join(lo.Compact(texts), "\n") // as vLLM joins them
	if !m.bare && (m.role == "" || v.Get("content").IsObject()) {
		return errors.New("it is no message")
	}
	return nil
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
		e.turns = lo.Map(all, func(m message, _ int) exchange { return exchange{text: m.text} })
	case strings.HasPrefix(key, "conversation"):
		e.turns = fromShareGPT(all)
	default:
		e = fromChat(all, f.turns)
	}
	if !f.turns {
		e.turns = e.turns[:min(len(e.turns), 1)]
	}
	return e
}

// fromShareGPT takes the messages in pairs, whoever they are from, as vllm bench does. A
// conversation that has no reply is left out.
func fromShareGPT(all []message) (pairs []exchange) {
	all = slices.DeleteFunc(all, func(m message) bool { return m.role == "system" })
	if len(all) == 1 && all[0].role != "user" {
		return nil
	}
	for pair := range slices.Chunk(all, 2) {
		pairs = append(pairs, exchange{pair[0].text, lo.NthOrEmpty(pair, 1).text})
	}
	return pairs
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
	e.turns = []exchange{{text: strings.Join(lo.Compact(texts), "\n\n")}}
	for _, m := range all[end:] {
		if isReply(m) {
			e.turns[len(e.turns)-1].reply += m.text
		} else if m.role == "user" {
			e.turns = append(e.turns, exchange{text: m.text})
		}
	}
	return e
}
