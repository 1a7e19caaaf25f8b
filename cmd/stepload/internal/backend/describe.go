package backend

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model/document"
	"stepcheck/projector/load/record"
)

func describeOpenAI(ctx context.Context, c *Config) (Server, error) {
	list, err := c.ask(ctx, c.urlAt(c.apiPath()+"/models"), nil)
	models := list.Get("data").Array()
	if len(models) == 0 {
		return Server{}, cmp.Or(err, Failf(record.Malformed, "the server lists no model"))
	}
	names := lo.Map(models, func(m gjson.Result, _ int) string { return m.Get("id").Str })
	server := Server{Simulated: models[0].Get("simulated").Bool()}
	at := slices.Index(names, cmp.Or(c.Model, names[0]))
	if at < 0 {
		return server, c.explain(document.Unknown("model", c.Model, names))
	}
	count := func(path string) int { return countOf(models[at].Get(path)).Value }
	// llama.cpp stops one token before its context is full, and SGLang two.
	server.Model, server.Vocabulary, server.MaxLength = names[at], count("meta.n_vocab"), max(count("max_model_len"), count("meta.n_ctx")-1)
	if models[at].Get("owned_by").Str == "sglang" {
		server.MaxLength = max(server.MaxLength-2, 0)
	}
	return server, nil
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
	first := c.countChat(ctx, server.Model, user)
	if first > 0 {
		server.PromptOverhead = first - 1
		server.TurnOverhead = max(c.countChat(ctx, server.Model, user, assistant, user)-first-2, 0)
	}
	return server, nil
}

// countTokens asks a server's /tokenize, in any of the shapes that servers answer in.
func (c *Config) countTokens(ctx context.Context, question Fields) (int, error) {
	address := "/tokenize"
	if c.Kind.api == "" {
		address = c.generateRoute(address)
	}
	answer, err := c.ask(ctx, address, question)
	tokens := max(answer.Get("tokens.#").Int(), answer.Get("#").Int())
	if tokens == 0 {
		return 0, fmt.Errorf("the server's /tokenize: %w", cmp.Or(err, error(c.explain(malformed(answer.Raw)))))
	}
	return int(tokens), nil
}

// A ServerCounter counts tokens with a server's /tokenize. It is safe for concurrent use.
type ServerCounter struct {
	config   *Config
	question func(text string) Fields
	added    int
}

// Counter finds out how the server's /tokenize is spoken: as by vLLM and SGLang, by
// llama.cpp, or by TGI. Each is asked in the way that adds a prompt's special tokens.
func (c *Config) Counter(ctx context.Context) (*ServerCounter, error) {
	var questions []func(string) Fields
	if c.Kind.Name == "tgi" {
		questions = append(questions, func(text string) Fields { return Fields{"inputs": text} })
	} else if c.Kind.api != "" {
		questions = append(questions, func(text string) Fields { return c.withModel(Fields{"prompt": text, "add_special_tokens": true}) }, llamaQuestion)
	}
	failure := fmt.Errorf("a %s server has no /tokenize", c.Kind.Name)
	for _, question := range questions {
		const oneToken = "a"
		tokens, err := c.countTokens(ctx, question(oneToken))
		if err == nil {
			return &ServerCounter{c, question, tokens - 1}, nil
		}
		failure = err
	}
	return nil, failure
}

// Added returns how many special tokens the server adds to a prompt.
func (s *ServerCounter) Added() int { return s.added }

// Count returns the number of tokens in text itself.
func (s *ServerCounter) Count(ctx context.Context, text string) (int, error) {
	if text == "" {
		return 0, nil
	}
	tokens, err := s.config.countTokens(ctx, s.question(text))
	return max(tokens-s.added, 0), err
}
