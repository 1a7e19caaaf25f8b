package prompt

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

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
