package prompt

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/parse/table"
)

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
		return lo.Ternary(m.role == "", errors.New("no role"), nil)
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
	e.later = lo.Ternary(f.turns, e.later, nil)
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
