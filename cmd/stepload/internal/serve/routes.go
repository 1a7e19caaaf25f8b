package serve

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// largestBody has room for a prompt of several million token ids.
const largestBody = 64 << 20

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.meter.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /v1/models", s.models)
	mux.Handle("POST /v1/completions", s.post(s.complete))
	mux.Handle("POST /v1/chat/completions", s.post(s.chat))
	mux.Handle("POST /tokenize", s.post(s.tokenize))
	return mux
}

// A refusal is an error with an HTTP status other than 400.
type refusal struct {
	error
	status int
	kind   string
}

// post reads the body for a handler, which returns an error only before it has answered.
func (s *Server) post(handle func(http.ResponseWriter, *http.Request, *body) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		b, err := s.readBody(w, r)
		if err == nil {
			err = handle(w, r, b)
		}
		if err == nil {
			return
		}
		refused := refusal{err, http.StatusBadRequest, "BadRequestError"}
		errors.As(err, &refused)
		writeJSON(w, refused.status, map[string]any{"error": map[string]any{
			"message": err.Error(), "type": refused.kind, "param": nil, "code": refused.status}})
	}
}

func (s *Server) readBody(w http.ResponseWriter, r *http.Request) (*body, error) {
	// Only a body that is read to its end lets net/http notice a client that leaves.
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, largestBody))
	b := &body{}
	if err == nil {
		err = json.Unmarshal(data, b)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the request: %w", err)
	}
	if b.Model != "" && b.Model != s.name {
		return nil, refusal{fmt.Errorf("the model %q does not exist; this server has %q", b.Model, s.name), http.StatusNotFound, "NotFoundError"}
	}
	return b, nil
}

func writeJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // it fails only if the client has gone
}

func (s *Server) models(w http.ResponseWriter, _ *http.Request) {
	writeJSON(w, http.StatusOK, map[string]any{"object": "list", "data": []any{map[string]any{
		"id": s.name, "object": "model", "created": s.started.Unix(), "owned_by": "stepload", "root": s.name,
		"parent": nil, "max_model_len": s.maxLength(), "simulated": true}}})
}

func (s *Server) tokenize(w http.ResponseWriter, _ *http.Request, b *body) error {
	read := b.promptTokens
	if b.Messages != nil {
		read = b.messageTokens
	}
	tokens, err := read()
	if err == nil {
		writeJSON(w, http.StatusOK, map[string]any{"count": len(tokens), "tokens": tokens, "max_model_len": s.maxLength()})
	}
	return err
}

// maxLength falls back on what the KV cache holds, where the model's limit is not known.
func (s *Server) maxLength() int { return cmp.Or(s.limits.MaxLength, s.limits.Longest()) }

// A body holds the fields of a request that change its timing or the form of its
// reply. As in vLLM, other fields are ignored.
type body struct {
	Model               string          `json:"model"`
	Prompt              json.RawMessage `json:"prompt"`
	Messages            []message       `json:"messages"`
	MaxTokens           *int            `json:"max_tokens"`
	MaxCompletionTokens *int            `json:"max_completion_tokens"`
	N                   *int            `json:"n"`
	Stream              bool            `json:"stream"`
	StreamOptions       *streamOptions  `json:"stream_options"`
	CacheSalt           string          `json:"cache_salt"`
	RequestID           string          `json:"request_id"`
}

type streamOptions struct {
	IncludeUsage    bool `json:"include_usage"`
	ContinuousUsage bool `json:"continuous_usage_stats"`
}

type message struct {
	Content json.RawMessage `json:"content"`
}

// promptTokens reads a prompt that is text or token ids, bare or alone in a list.
func (b *body) promptTokens() ([]int32, error) {
	prompt := []byte(b.Prompt)
	rest, isList := bytes.CutPrefix(prompt, []byte("["))
	if isList && bytes.ContainsAny(rest, `["`) {
		var prompts []json.RawMessage
		if json.Unmarshal(prompt, &prompts) != nil || len(prompts) != 1 {
			return nil, errors.New("the emulator takes one prompt a request")
		}
		prompt = prompts[0]
	}
	var text string
	var ids []int32
	switch {
	case bytes.HasPrefix(prompt, []byte(`"`)) && json.Unmarshal(prompt, &text) == nil:
		return appendWords([]int32{}, text), nil
	case json.Unmarshal(prompt, &ids) == nil && ids != nil && !slices.ContainsFunc(ids, func(id int32) bool { return id < 0 }):
		return ids, nil
	}
	return nil, errors.New("prompt must be a string or a list of token ids")
}

// messageTokens reads a chat's text. There is no template, so roles add no tokens.
func (b *body) messageTokens() ([]int32, error) {
	tokens := []int32{}
	for _, m := range b.Messages {
		var text string
		if m.Content == nil || json.Unmarshal(m.Content, &text) == nil {
			tokens = appendWords(tokens, text)
			continue
		}
		var parts []struct{ Type, Text string }
		if json.Unmarshal(m.Content, &parts) != nil {
			return nil, errors.New("a message's content must be a string or a list of parts")
		}
		for _, part := range parts {
			if part.Type != "text" {
				return nil, errors.New("the emulator takes only text in a message")
			}
			tokens = appendWords(tokens, part.Text)
		}
	}
	return tokens, nil
}

// appendWords stands in for a tokenizer: each word is one token.
func appendWords(tokens []int32, text string) []int32 {
	for word := range strings.FieldsSeq(text) {
		tokens = append(tokens, int32(crc32.ChecksumIEEE([]byte(word))>>1))
	}
	return tokens
}
