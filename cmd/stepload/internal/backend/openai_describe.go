package backend

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"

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
	err := c.HTTP.Ask(ctx, openAIRoute(c, "/models"), nil, &list)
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

func countChat(ctx context.Context, c *Config, model string, messages ...json.RawMessage) int {
	chat := Fields{"model": model, "messages": messages}
	maps.Copy(chat, lo.PickByKeys(c.ExtraBody, []string{"chat_template_kwargs"}))
	count := countTokens(ctx, c, chat)
	var rendered struct{ Prompt string } // llama.cpp takes two steps
	if count == 0 && c.HTTP.Ask(ctx, c.RootRoute("/apply-template"), chat, &rendered) == nil {
		return countTokens(ctx, c, Fields{"content": rendered.Prompt, "add_special": true})
	}
	return count
}

// countTokens returns 0 if the server cannot say.
func countTokens(ctx context.Context, c *Config, question Fields) int {
	var answer struct{ Tokens []any }
	if c.HTTP.Ask(ctx, c.RootRoute("/tokenize"), question, &answer) != nil {
		return 0
	}
	return len(answer.Tokens)
}
