package backend

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/projector/load/record"
)

// A listedModel is an entry of /v1/models.
type listedModel struct {
	ID          string `json:"id"`
	MaxModelLen int    `json:"max_model_len"` // vLLM, SGLang
	Owner       string `json:"owned_by"`
	Simulated   bool   `json:"simulated"`
	Meta        struct {
		Context    int `json:"n_ctx"`
		Vocabulary int `json:"n_vocab"`
	} `json:"meta"` // llama.cpp
}

// limit returns the most tokens that a request can reach. SGLang stops two before its
// context is full, and llama.cpp one.
func (m listedModel) limit() int {
	if m.Owner == "sglang" {
		return max(m.MaxModelLen-2, 0)
	}
	return max(m.MaxModelLen, m.Meta.Context-1, 0)
}

func describeOpenAI(ctx context.Context, c *Config) (Server, error) {
	var list struct{ Data []listedModel }
	err := c.Ask(ctx, openAIRoute(c, "/models"), nil, &list)
	if err != nil {
		return Server{}, err
	}
	if len(list.Data) == 0 {
		return Server{}, Failf(record.Malformed, "the server lists no model")
	}
	var names []string
	for _, m := range list.Data {
		names = append(names, m.ID)
	}
	at := slices.Index(names, cmp.Or(c.Model, names[0]))
	if at < 0 {
		return Server{Simulated: list.Data[0].Simulated}, Failf(record.ServerError, "%v", document.Unknown("model", c.Model, names))
	}
	m := list.Data[at]
	return Server{Model: m.ID, MaxLength: m.limit(), Vocabulary: m.Meta.Vocabulary, Simulated: m.Simulated}, nil
}

// describeOpenAIChat also finds the length of the chat template, so that a prompt has
// the length asked for as the server counts it. Nothing is generated for that.
func describeOpenAIChat(ctx context.Context, c *Config) (Server, error) {
	server, err := describeOpenAI(ctx, c)
	if err != nil {
		return server, err
	}
	const oneToken = "the"
	user, assistant := Message("user", oneToken), Message("assistant", oneToken)
	first := countChat(ctx, c, server.Model, user)
	if first > 0 {
		server.PromptOverhead = first - 1
		server.TurnOverhead = max(countChat(ctx, c, server.Model, user, assistant, user)-first-2, 0)
	}
	return server, nil
}

// countChat returns 0 if the server cannot say.
func countChat(ctx context.Context, c *Config, model string, messages ...json.RawMessage) int {
	chat := Fields{"model": model, "messages": messages}
	maps.Copy(chat, lo.PickByKeys(c.ExtraBody, []string{"chat_template_kwargs"}))
	count, _ := c.countTokens(ctx, c.RootRoute("/tokenize"), chat)
	var rendered struct{ Prompt string } // llama.cpp takes two steps
	if count == 0 && c.Ask(ctx, c.RootRoute("/apply-template"), chat, &rendered) == nil {
		count, _ = c.countTokens(ctx, c.RootRoute("/tokenize"), Fields{"content": rendered.Prompt, "add_special": true})
	}
	return count
}

// countTokens asks a server's /tokenize, in any of the shapes that servers answer in.
func (c *Config) countTokens(ctx context.Context, url string, question Fields) (int, error) {
	asking, cancel := context.WithTimeout(ctx, min(c.Timeout, tokenizeLimit))
	defer cancel()
	var answer json.RawMessage
	err := c.Ask(asking, url, question, &answer)
	tokens := max(gjson.GetBytes(answer, "tokens.#").Int(), gjson.GetBytes(answer, "#").Int())
	switch {
	case ctx.Err() != nil:
		return 0, ctx.Err()
	case asking.Err() != nil:
		return 0, errors.New("the server's /tokenize gives no answer in time")
	case tokens > 0:
		return int(tokens), nil
	}
	_, why := c.Explain(cmp.Or(err, malformed(string(answer))))
	return 0, fmt.Errorf("the server's /tokenize: %s", why)
}

// tokenizeLimit is how long a server may take to count one text.
const tokenizeLimit = 30 * time.Second

// A ServerCounter counts tokens with a server's /tokenize. It is safe for concurrent use.
type ServerCounter struct {
	config   *Config
	url      string
	question func(text string) Fields
	added    int
}

// Counter finds out how the server's /tokenize is spoken: as by vLLM and SGLang, by
// llama.cpp, or by TGI. Each is asked in the way that adds a prompt's special tokens.
func (c *Config) Counter(ctx context.Context) (*ServerCounter, error) {
	s := &ServerCounter{config: c}
	var questions []func(string) Fields
	switch c.Kind.Name {
	case "tgi":
		s.url = c.generateRoute("/tokenize")
		questions = append(questions, func(text string) Fields { return Fields{"inputs": text} })
	case "openai", "openai-chat":
		s.url = c.RootRoute("/tokenize")
		questions = append(questions,
			func(text string) Fields { return c.withModel(Fields{"prompt": text, "add_special_tokens": true}) },
			func(text string) Fields { return Fields{"content": text, "add_special": true} })
	}
	err := fmt.Errorf("a %s server has no /tokenize", c.Kind.Name)
	for _, s.question = range questions {
		var tokens int
		const oneToken = "a"
		tokens, err = c.countTokens(ctx, s.url, s.question(oneToken))
		if err == nil {
			s.added = tokens - 1
			return s, nil
		}
	}
	return nil, err
}

// Added returns how many special tokens the server adds to a prompt.
func (s *ServerCounter) Added() int { return s.added }

// Count returns the number of tokens in text itself.
func (s *ServerCounter) Count(ctx context.Context, text string) (int, error) {
	if text == "" {
		return 0, nil
	}
	tokens, err := s.config.countTokens(ctx, s.url, s.question(text))
	return max(tokens-s.added, 0), err
}
