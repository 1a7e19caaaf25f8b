package backend

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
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
