package backend

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

const completionsRoute, chatRoute = "/completions", "/chat/completions"

func isChatURL(url string) bool {
	path, _, _ := strings.Cut(url, "?")
	return strings.HasSuffix(strings.TrimRight(path, "/"), chatRoute)
}

// apiPath returns the path of the OpenAI API. The base URL may be the server's root, the API's or a whole endpoint.
func (c *Config) apiPath() string {
	path, isEndpoint := strings.CutSuffix(c.Base.Path, completionsRoute)
	if isEndpoint {
		return strings.TrimSuffix(path, "/chat")
	}
	return strings.TrimSuffix(path, "/v1") + "/v1"
}

// openOpenAI opens the completions or chat API, as vLLM, SGLang and llama.cpp serve it.
func openOpenAI(_ context.Context, c *Config) error {
	if !c.Kind.Can.Has(Chat) && isChatURL(c.Base.Path) {
		return errors.New("--url is a chat endpoint; use --backend openai-chat")
	}
	for _, name := range []string{"prompt", "messages", "stream", "n", "echo", "max_tokens", "max_completion_tokens"} {
		value, given := c.ExtraBody[name]
		if value != nil || given && !strings.HasPrefix(name, "max_") { // either limit may be removed, for a server that refuses it
			return reservedField(name)
		}
	}
	c.endpoint = c.urlAt(c.apiPath() + c.Kind.api)
	return nil
}

func openAIFields(c *Config, call *Call) Fields {
	f := c.withModel(plainFields(c, call))
	f["temperature"] = 0 // or each model would use its own
	if c.Kind.Can.Has(Chat) {
		f["messages"], f["max_completion_tokens"] = call.Chat(), call.OutputTokens
		delete(f, "prompt")
	} else if call.TokenIDs != nil {
		f["prompt"] = call.TokenIDs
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
	return c.withSampling(f)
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
	message, _ := json.Marshal(Fields{"role": role, "content": text}) // strings always can be
	return message
}

// An openAIReply turns messages into a record.
type openAIReply struct {
	*Exchange
	parser openAIParser
	// running is set if the first output came with a count, as with continuous usage
	// statistics. Without it, a count on a later event is the total, not that event's.
	running bool
	counted int
}

func (r *openAIReply) read(data []byte) error {
	if r.streamed && string(data) == "[DONE]" {
		return errDone
	}
	err := r.parser.parse(data)
	if err != nil {
		return err
	}
	m := &r.parser.openAIMessage
	if m.prompt.Value > 0 {
		r.PromptTokens = m.prompt
	}
	r.OutputTokens, r.CachedTokens, r.Finish = cmp.Or(m.output, r.OutputTokens), cmp.Or(m.cached, r.CachedTokens), cmp.Or(m.finish, r.Finish)
	switch {
	case !r.streamed && !m.choice:
		return malformed(string(data))
	case !r.streamed:
		return r.Output(r.textOf(m), 0)
	case !m.choice || m.role && !m.hasOutput():
		return nil
	}
	return r.event(m)
}

func (r *openAIReply) event(m *openAIMessage) error {
	if len(r.Events) == 0 {
		r.running = m.output.Value > 0
	}
	if r.running && m.output == model.Some(r.counted) && m.hasOutput() && m.finish == "" && len(r.Events) == 1 {
		r.running, r.Events[0].Tokens = false, 0 // the count stands still, so it is not a running one
	}
	tokens, some := 0, m.hasOutput()
	if r.running && m.output.Known { // the count decides, since a token may have no text, and text may be held back
		tokens = m.output.Value - r.counted
		some = tokens > 0
	}
	if !some {
		return nil
	}
	r.counted += tokens
	return r.Output(r.textOf(m), tokens)
}

// judge is given how the reading ended, and returns how the reply did.
func (r *openAIReply) judge(end error) error {
	switch {
	case !r.streamed || end != nil && !errors.Is(end, errDone):
		return end
	case r.Finish == "" && end == nil:
		return Failf(record.Cut, "the stream ended with no finish reason and no [DONE]")
	case r.Finish == "" && len(r.Events) == 0:
		return Failf(record.Malformed, "the stream held no output and no finish reason")
	case len(r.Events) > 0 && r.OutputTokens.Value == 0:
		r.OutputTokens.Known = false // a placeholder, not a count
	}
	return end
}

// textOf decodes a message's output, but only if the text is kept.
func (r *openAIReply) textOf(m *openAIMessage) string {
	if !r.KeepText {
		return ""
	}
	unquote := func(text []byte) string { return gjson.Parse(`"` + string(text) + `"`).Str }
	reasoning := unquote(m.reasoning)
	if reasoning != "" {
		r.answerFrom = len(r.text) + len(reasoning)
	}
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
		return serverError(string(data))
	case p.wrong:
		return malformed(string(data))
	case p.finish == "abort" || p.finish == "error":
		return gaveUp(p.finish)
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
		count, n := 0, 0
		for ; n < min(len(data), 9) && data[n]-'0' < 10; n++ {
			count = 10*count + int(data[n]-'0')
		}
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

// leadingString returns the JSON string that data starts with, less its quotes, and its length, or 0.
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

// A Server is what a server tells of itself. Zero means that it does not say.
type Server struct {
	Model      string
	MaxLength  int // tokens of prompt and output together
	Vocabulary int
	// PromptOverhead counts the tokens that the server adds to a text, such as a chat template,
	// and TurnOverhead those that it adds to each later turn of a chat.
	PromptOverhead, TurnOverhead int
	Simulated                    bool // it is "stepload serve"
}

// Describe asks a server about itself, and gives the config the model's name if it has none.
func (c *Config) Describe(ctx context.Context) (server Server, err error) {
	if c.Kind.describe != nil {
		server, err = c.Kind.describe(ctx, c)
	}
	c.Model = cmp.Or(c.Model, server.Model)
	return server, err
}

// countChat returns 0 if the server cannot say.
func (c *Config) countChat(ctx context.Context, model string, messages ...json.RawMessage) int {
	chat := Fields{"model": model, "messages": messages}.with(lo.PickByKeys(c.ExtraBody, []string{"chat_template_kwargs"}))
	count, _ := c.countTokens(ctx, chat)
	if count > 0 {
		return count
	}
	rendered, err := c.ask(ctx, "/apply-template", chat) // llama.cpp takes two steps
	if err == nil {
		count, _ = c.countTokens(ctx, llamaQuestion(rendered.Get("prompt").Str))
	}
	return count
}

func llamaQuestion(text string) Fields { return Fields{"content": text, "add_special": true} }
