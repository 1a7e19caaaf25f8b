package backend

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

const (
	completionsRoute = "/completions"
	chatRoute        = "/chat/completions"

	openAICan = Stream | Unary | IgnoreEOS | Temperature | TopP | TopK | SamplingSeed | ExtraBody
)

func openAICompletions() Kind {
	return Kind{Name: "openai", Can: openAICan | TokenIDs, KeyVariable: "OPENAI_API_KEY", Describe: describeOpenAI, Open: openOpenAI}
}

func openAIChat() Kind {
	return Kind{Name: "openai-chat", Can: openAICan | Chat, KeyVariable: "OPENAI_API_KEY", Describe: describeOpenAIChat, Open: openOpenAI}
}

func isChatURL(url string) bool {
	path, _, _ := strings.Cut(url, "?")
	return strings.HasSuffix(strings.TrimRight(path, "/"), chatRoute)
}

// openAIRoute returns the URL of a route of the API. The base URL may be the server's
// root, the API's (".../v1") or a whole endpoint.
func openAIRoute(c *Config, route string) string { return c.urlAt(openAIPath(c) + route) }

func openAIPath(c *Config) string {
	for _, route := range []string{chatRoute, completionsRoute} {
		path, ok := strings.CutSuffix(c.Base.Path, route)
		if ok {
			return path
		}
	}
	return strings.TrimSuffix(c.Base.Path, "/v1") + "/v1"
}

// RootRoute returns the URL of a route that an OpenAI-compatible server has outside
// the API, such as "/tokenize" or "/health".
func (c *Config) RootRoute(route string) string {
	return c.urlAt(strings.TrimSuffix(openAIPath(c), "/v1") + route)
}

// openOpenAI opens the completions or chat API, as vLLM, SGLang and llama.cpp serve it.
func openOpenAI(c *Config) (Backend, error) {
	chat := c.Kind.Can.Has(Chat)
	if !chat && isChatURL(c.Base.Path) {
		return nil, errors.New("--url is a chat endpoint; use --backend openai-chat")
	}
	for _, name := range []string{"prompt", "messages", "stream", "n", "echo", "max_tokens", "max_completion_tokens"} {
		// Either limit may be removed, for a server that refuses it.
		value, given := c.ExtraBody[name]
		if value != nil || given && !strings.HasPrefix(name, "max_") {
			return nil, fmt.Errorf("--extra-body cannot set %q, on which the measurement depends", name)
		}
	}
	route := completionsRoute
	if chat {
		route = chatRoute
	}
	return &endpoint{c, openAIRoute(c, route), c.streamedAs(sse), c.openAIFields, listenToOpenAI}, nil
}

func (c *Config) openAIFields(call Call) Fields {
	// Without a temperature, each model would use its own.
	f := c.withModel(Fields{"max_tokens": call.OutputTokens, "stream": c.Streaming, "temperature": 0})
	if c.Kind.Can.Has(Chat) {
		f["messages"], f["max_completion_tokens"] = call.Chat(), call.OutputTokens
	} else if call.TokenIDs != nil {
		f["prompt"] = call.TokenIDs
	} else {
		f["prompt"] = call.Text
	}
	if c.Streaming {
		f["stream_options"] = Fields{"include_usage": true, "continuous_usage_stats": true}
	}
	if c.FullReply {
		f["ignore_eos"] = true
	}
	if call.CacheSalt != "" {
		f["cache_salt"] = call.CacheSalt
	}
	return c.sampling(f)
}

// withModel adds the model's name, if it is known. A server with one model often needs none.
func (c *Config) withModel(f Fields) Fields {
	if c.Model != "" {
		f["model"] = c.Model
	}
	return f
}

// Chat returns the prompt as messages.
func (c Call) Chat() []json.RawMessage {
	if len(c.Messages) > 0 {
		return c.Messages
	}
	return []json.RawMessage{Message("user", c.Text)}
}

// Message returns a message of a chat.
func Message(role, text string) json.RawMessage {
	message, _ := json.Marshal(struct { // strings always can be
		Role    string `json:"role"`
		Content string `json:"content"`
	}{role, text})
	return message
}

// An openAIStream turns messages into a reply.
type openAIStream struct {
	reply  *Reply
	parser openAIParser
	began  bool // output has come
	// running is set if the first output came with a count, as with continuous usage
	// statistics. Without it, a count on a later event is the total, not that event's.
	running bool
	counted int
	done    bool
}

func listenToOpenAI(_ Call, reply *Reply) listener {
	s := &openAIStream{reply: reply}
	if reply.streamed {
		return listener{message: s.event, end: s.end}
	}
	return listener{message: s.whole}
}

func (s *openAIStream) event(data []byte) error {
	if string(data) == "[DONE]" {
		s.done = true
		return errDone
	}
	m := &s.parser.openAIMessage
	err := s.parser.parse(data)
	if err != nil {
		return err
	}
	s.note(m)
	if !m.choice || m.role && !m.hasOutput() {
		return nil
	}
	if !s.began {
		s.running = m.output.Value > 0
	}
	if s.running && m.output == model.Some(s.counted) && m.hasOutput() && m.finish == "" && len(s.reply.events) == 1 {
		s.running, s.reply.events[0].Tokens = false, 0 // the count stands still, so it is not a running one
	}
	tokens := 0
	if s.running && m.output.Known {
		// The count decides, since a token may have no text, and text may be held back.
		tokens = m.output.Value - s.counted
		if tokens <= 0 {
			return nil
		}
		s.counted += tokens
	} else if !m.hasOutput() {
		return nil
	}
	s.began = true
	return s.reply.Output(s.text(m), tokens)
}

// end judges a stream that has ended without an error.
func (s *openAIStream) end() error {
	switch {
	case s.reply.Finish != "":
	case !s.done:
		return Failf(record.Cut, "the stream ended with no finish reason and no [DONE]")
	case !s.began:
		return Failf(record.Malformed, "the stream held no output and no finish reason")
	}
	if s.began && s.reply.OutputTokens.Value == 0 {
		s.reply.OutputTokens.Known = false // a placeholder, not a count
	}
	return nil
}

func (s *openAIStream) whole(data []byte) error {
	m := &s.parser.openAIMessage
	err := s.parser.parse(data)
	if err != nil {
		return err
	}
	if !m.choice {
		return malformed(string(data))
	}
	s.note(m)
	return s.reply.Output(s.text(m), 0)
}

func (s *openAIStream) note(m *openAIMessage) {
	if m.prompt.Value > 0 {
		s.reply.PromptTokens = m.prompt
	}
	if m.output.Known {
		s.reply.OutputTokens = m.output
	}
	if m.cached.Known {
		s.reply.CachedTokens = m.cached
	}
	if m.finish != "" {
		s.reply.Finish = m.finish
	}
}

// text decodes the message's output, but only if the reply keeps it.
func (s *openAIStream) text(m *openAIMessage) string {
	if !s.reply.keepText {
		return ""
	}
	unquote := func(text []byte) string { return gjson.Parse(`"` + string(text) + `"`).Str }
	if len(m.reasoning) == 0 {
		return unquote(m.content)
	}
	reasoning := unquote(m.reasoning)
	s.reply.answerFrom = len(s.reply.text) + len(reasoning)
	return reasoning + unquote(m.content)
}

// An openAIMessage is what matters in an event of a stream, or in a whole reply.
type openAIMessage struct {
	choice, role, toolCall bool
	content, reasoning     []byte // JSON strings, without their quotes
	finish                 string

	prompt, output, cached model.Optional[int]
}

func (m *openAIMessage) hasOutput() bool {
	return len(m.content) > 0 || len(m.reasoning) > 0 || m.toolCall
}

// An openAIParser reads the messages of one reply. Nearly every event is the one before it
// with another text and other counts, so it first compares an event with the last one, and
// reads only the values that change. Parsing every event instead would cost more than half
// of the tokens per CPU-second (BenchmarkTokensPerCPUSecond).
type openAIParser struct {
	openAIMessage // the latest, valid as long as its data is

	pattern []byte // empty if there is none
	slots   []slot // in the pattern's order
	failed  bool   // the message reports an error
	wrong   bool   // a member has the wrong type
}

// A slot is the place of a value that changes from event to event.
type slot struct {
	start, end int
	value      slotValue
}

type slotValue int

const (
	contentText slotValue = iota
	reasoningText
	outputCount
	totalCount
)

func (p *openAIParser) parse(data []byte) error {
	if len(p.pattern) > 0 && p.match(data) {
		return nil
	}
	*p = openAIParser{pattern: p.pattern[:0], slots: p.slots[:0]}
	message, err := parseJSON(data)
	if err != nil {
		return err
	}
	p.walk(data, message)
	switch {
	case p.failed:
		return Failf(record.ServerError, "%s", errorText(string(data)))
	case p.wrong:
		return malformed(string(data))
	case p.finish == "abort" || p.finish == "error":
		return errGaveUp(p.finish)
	case p.finish == "" && len(data) <= smallBuffer:
		p.pattern = append(p.pattern, data...)
	}
	return nil
}

// walk reads the members that matter. No two of the objects that hold them share such a name.
func (p *openAIParser) walk(data []byte, object gjson.Result) {
	p.wrong = p.wrong || object.Type != gjson.Null && !object.IsObject()
	for name, value := range object.ForEach {
		switch name.Str {
		case "choices":
			p.wrong = p.wrong || value.Type != gjson.Null && !value.IsArray()
			for _, choice := range value.Array() {
				p.choice = true
				p.walk(data, choice)
			}
		case "delta", "message", "usage", "prompt_tokens_details":
			p.walk(data, value)
		case "text", "content":
			p.addSlot(data, value, contentText)
		case "reasoning", "reasoning_content":
			p.addSlot(data, value, reasoningText)
		case "completion_tokens":
			p.addSlot(data, value, outputCount)
		case "total_tokens":
			p.addSlot(data, value, totalCount)
		case "error": // of a choice; parseJSON has looked at the message's
			p.failed = p.failed || value.Type != gjson.Null
		case "role":
			p.role = value.Str != ""
		case "tool_calls":
			p.toolCall = len(value.Array()) > 0
		case "finish_reason":
			p.finish = value.Str
		case "prompt_tokens":
			p.prompt = countOf(value)
		case "cached_tokens":
			p.cached = countOf(value)
		}
	}
}

// addSlot reads a value and notes its place. A null stays part of the pattern.
func (p *openAIParser) addSlot(data []byte, member gjson.Result, value slotValue) {
	if member.Type == gjson.Null {
		return
	}
	s := slot{member.Index, member.Index + len(member.Raw), value}
	p.wrong = p.wrong || p.read(data[s.start:], value) != len(member.Raw)
	p.slots = append(p.slots, s)
}

// match reads data as the pattern with other values in its slots, if it is that.
func (p *openAIParser) match(data []byte) bool {
	p.content, p.reasoning = nil, nil
	from := 0
	for _, s := range p.slots {
		rest, same := bytes.CutPrefix(data, p.pattern[from:s.start])
		n := p.read(rest, s.value)
		if !same || n == 0 {
			return false
		}
		data, from = rest[n:], s.end
	}
	return bytes.Equal(data, p.pattern[from:])
}

// read takes a value from the start of data, and returns its length, or 0 if it is not there.
func (p *openAIParser) read(data []byte, value slotValue) int {
	if value == outputCount || value == totalCount {
		count, n := leadingCount(data)
		if value == outputCount {
			p.output = model.Some(count)
		}
		return n
	}
	text, n := leadingString(data)
	if value == contentText {
		p.content = text
	} else if len(text) > 0 { // some versions send the same text under two names
		p.reasoning = text
	}
	return n
}

func leadingCount(data []byte) (count, n int) {
	for ; n < min(len(data), 9) && data[n]-'0' < 10; n++ {
		count = 10*count + int(data[n]-'0')
	}
	return count, n
}

func leadingString(data []byte) (text []byte, n int) {
	for i := 1; i < len(data) && data[0] == '"'; i++ {
		switch data[i] {
		case '"':
			return data[1:i], i + 1
		case '\\':
			i++
		}
	}
	return nil, 0
}
