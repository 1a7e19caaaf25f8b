package prompt

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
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

// The names that a prompt's parts go by, in JSON objects and CSV headers.
var (
	textKeys   = strings.Fields(table.Bare + " text text_input inputs question conversations conversation messages turns instruction")
	outputKeys = strings.Fields("output_tokens max_tokens output_len output_length max_completion_tokens max_new_tokens max_output_tokens")
	// Beside an instruction, as in Alpaca and Dolly.
	inputKeys = []string{"input", "context"}
	replyKeys = []string{"output", "response"}
	// Objects whose keys count as the entry's own, as in OpenAI's batches and TGI's requests.
	wrapperKeys = []string{"body", "parameters", "sampling_params"}

	likeText   = regexp.MustCompile(`^(system(prompt|message)?|tools|history|images?)$`)
	likeOutput = regexp.MustCompile(`^(max|num|n|expected)?(out(put)?|completion|new|gen(erated)?|decode|response)(len(gth)?|tok(en)?s?)|^max(len|tok)|^(osl|n(um)?predict)$`)
)

// A fieldReader reads the prompts of a table or of JSON.
type fieldReader struct {
	table.Entries
	turns bool // conversations are to be played turn by turn
	warn  func(format string, args ...any)

	keys                       []string // of the last entry
	text, output, input, reply int      // where it has those
}

func (f *fieldReader) entry() (e entry, err error) {
	fields, err := f.Entry()
	fields = fields.Unwrap(wrapperKeys...)
	if err == nil && (f.keys == nil || !slices.Equal(fields.Keys, f.keys)) {
		err = f.findKeys(fields)
	}
	switch {
	case err != nil:
	case fields.IsList(f.text) || isConversation(fields.Keys[f.text]):
		e, err = f.conversation(fields)
	case fields.IsObject(f.text):
		err = fmt.Errorf("%q must be a string", fields.Keys[f.text])
	default:
		e.exchange = exchange{fields.Text(f.text), fields.Text(f.reply)}
		input := fields.Text(f.input)
		if input != "" {
			e.text += "\n\n" + input
		}
		err = document.CheckText([]byte(strings.ReplaceAll(e.text, "\x00", ""))) // JSON may spell out a NUL
	}
	if err == nil && fields.Has(f.output) {
		e.outputTokens, err = fields.Count(f.output, 1, maxOutput)
	}
	return e, err
}

func isConversation(key string) bool {
	return slices.Contains([]string{"conversations", "conversation", "messages", "turns"}, table.Fold(key))
}

func (f *fieldReader) findKeys(fields table.Entry) (err error) {
	find := func(names []string) int {
		i, twice := fields.Find(names...)
		err = cmp.Or(err, twice)
		return i
	}
	f.keys, f.text, f.output, f.input, f.reply = fields.Keys, find(textKeys), find(outputKeys), -1, -1
	if f.text < 0 {
		return cmp.Or(err, fmt.Errorf(`no prompt among the keys %.300q; name it "prompt"`, fields.Keys))
	}
	if table.Fold(fields.Keys[f.text]) == "instruction" {
		f.input, f.reply = find(inputKeys), find(replyKeys)
	}
	for _, i := range fields.Like(textKeys, likeText) {
		if i != f.text && i != f.input {
			f.warn("%.40q is not sent; the prompt is %q", fields.Keys[i], fields.Keys[f.text])
		}
	}
	for _, i := range fields.Like(outputKeys, likeOutput) {
		if i != f.output && i != f.reply {
			f.warn("%.40q is not used; an output's length is the first of %s", fields.Keys[i], strings.Join(outputKeys, ", "))
		}
	}
	return err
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

func (f *fieldReader) conversation(fields table.Entry) (entry, error) {
	var all []message
	if !fields.Has(f.text) {
		return entry{}, nil
	}
	err := fields.Decode(f.text, &all, "a list of texts, or of messages with a role and a content")
	if err != nil || len(all) == 0 {
		return entry{}, err
	}
	if slices.ContainsFunc(all, func(m message) bool { return m.otherParts }) {
		f.warn("parts that are not text, such as images, reach only a chat backend, and are not counted in a prompt's length")
	}
	var e entry
	switch key := table.Fold(fields.Keys[f.text]); {
	case lo.SomeBy(all, func(m message) bool { return m.bare != all[0].bare }):
		return e, fmt.Errorf("%q mixes texts and messages", fields.Keys[f.text])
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
	return e, nil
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
