package serve

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/projector/serving"
)

// largestBody has room for a prompt of several million token ids.
const largestBody = 64 << 20

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.meter.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /v1/models", s.models)
	mux.Handle("POST /v1/completions", s.post(s.complete))
	mux.Handle("POST /v1/chat/completions", s.post(s.complete))
	mux.Handle("POST /tokenize", s.post(s.tokenize))
	return mux
}

// post reads the body and its prompt for a handler, which returns an error only before it has answered.
func (s *Server) post(handle func(w http.ResponseWriter, r *http.Request, b *body, tokens []int32) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		b, status, kind := &body{}, http.StatusBadRequest, "BadRequestError"
		tokens, err := b.read(w, r)
		if b.Model != "" && b.Model != s.name {
			status, kind, err = http.StatusNotFound, "NotFoundError", fmt.Errorf("the model %q does not exist; this server has %q", b.Model, s.name)
		}
		if err == nil {
			err = handle(w, r, b, tokens)
		}
		if err != nil {
			writeJSON(w, status, map[string]any{"error": map[string]any{"message": err.Error(), "type": kind, "param": nil, "code": status}})
		}
	}
}

// read returns the prompt's tokens.
func (b *body) read(w http.ResponseWriter, r *http.Request) ([]int32, error) {
	// Only a body that is read to its end lets net/http notice a client that leaves.
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, largestBody))
	err = cmp.Or(err, json.Unmarshal(data, b))
	if err != nil {
		return nil, fmt.Errorf("cannot read the request: %w", err)
	}
	b.chat = r.URL.Path == "/v1/chat/completions" || r.URL.Path == "/tokenize" && b.Messages != nil
	if b.chat {
		return b.messageTokens()
	}
	return b.promptTokens()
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

func (s *Server) tokenize(w http.ResponseWriter, _ *http.Request, _ *body, tokens []int32) error {
	writeJSON(w, http.StatusOK, map[string]any{"count": len(tokens), "tokens": tokens, "max_model_len": s.maxLength()})
	return nil
}

// maxLength falls back on what the KV cache holds, where the model's limit is not known.
func (s *Server) maxLength() int { return cmp.Or(s.limits.MaxLength, s.limits.Longest()) }

// A body holds the fields of a request that change its timing or the form of its
// reply. As in vLLM, other fields are ignored.
type body struct {
	Model               string          `json:"model"`
	Prompt              json.RawMessage `json:"prompt"`
	Messages            json.RawMessage `json:"messages"`
	MaxTokens           *int            `json:"max_tokens"`
	MaxCompletionTokens *int            `json:"max_completion_tokens"`
	N                   *int            `json:"n"`
	Stream              bool            `json:"stream"`
	StreamOptions       *streamOptions  `json:"stream_options"`
	CacheSalt           string          `json:"cache_salt"`
	RequestID           string          `json:"request_id"`

	chat bool
}

type streamOptions struct {
	IncludeUsage    bool `json:"include_usage"`
	ContinuousUsage bool `json:"continuous_usage_stats"`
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
	for _, content := range gjson.GetBytes(b.Messages, "#.content").Array() {
		for _, part := range content.Array() { // a string is a list of itself
			if part.Type != gjson.String && part.Get("type").Str != "text" {
				return nil, errors.New("the emulator takes only text in a message")
			}
			tokens = appendWords(tokens, cmp.Or(part.Str, part.Get("text").Str))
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

// The lengths of replies for which the client sets no limit. The first is OpenAI's;
// the second stands in for a model's decision to stop.
const (
	defaultCompletionTokens = 16
	defaultChatTokens       = 128
)

// A reply is the answer to one request, as it is being written.
type reply struct {
	*body
	*job
	head   chunk
	finish string // the reason that the last token will carry
}

type chunk struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
}

type choice struct {
	Index        int      `json:"index"`
	Text         *string  `json:"text,omitempty"`
	Delta        *content `json:"delta,omitempty"`
	Message      *content `json:"message,omitempty"`
	FinishReason *string  `json:"finish_reason"`
}

type content struct {
	Role    string `json:"role,omitempty"`
	Content string `json:"content"`
}

type usage struct {
	Prompt     int `json:"prompt_tokens"`
	Completion int `json:"completion_tokens"`
	Total      int `json:"total_tokens"`
	Details    struct {
		Cached int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

func (s *Server) complete(w http.ResponseWriter, r *http.Request, b *body, tokens []int32) error {
	id := cmp.Or(r.Header.Get("X-Request-Id"), b.RequestID, strings.ToLower(rand.Text()[:16]))
	p := reply{body: b, head: chunk{ID: "cmpl-" + id, Object: "text_completion"}, finish: "length"}
	request := serving.Request{ID: p.head.ID + "-0", Output: *cmp.Or(b.MaxTokens, new(defaultCompletionTokens))}
	if b.chat {
		p.head.ID, p.head.Object = "chatcmpl-"+id, "chat.completion"
		if b.Stream {
			p.head.Object += ".chunk"
		}
		limit := cmp.Or(b.MaxCompletionTokens, b.MaxTokens)
		if limit == nil {
			limit, p.finish = new(max(1, min(defaultChatTokens, s.limits.Longest()-len(tokens)))), "stop"
		}
		request = serving.Request{ID: p.head.ID, Output: *limit}
	}
	return s.answer(r.Context(), w, tokens, request, p)
}

// notInID matches what could break a line of the text log.
var notInID = regexp.MustCompile(`[^\w.-]`)

func (s *Server) answer(ctx context.Context, w http.ResponseWriter, tokens []int32, request serving.Request, p reply) error {
	switch {
	case p.N != nil && *p.N != 1:
		return errors.New("the emulator generates one sequence a request, so n must be 1")
	case p.StreamOptions != nil && !p.Stream:
		return errors.New("stream_options needs stream to be true")
	}
	// vLLM's suffix, which keeps apart two requests that a client gave one id.
	request.ID = fmt.Sprintf("%.200s-%08x", notInID.ReplaceAllString(request.ID, "_"), s.serial.Add(1))
	request.Prompt = len(tokens)
	if request.Output <= s.limits.Longest() { // else it is refused. The reply is cached too, for the next turn of a conversation
		request.Shared = serving.TokenParts(s.limits.BlockSize, p.CacheSalt, appendWords(tokens, words(0, request.Output)))
	}
	p.Prompt, p.Messages = nil, nil // which may be large
	var err error
	p.job, err = s.submit(ctx, request, p.Stream)
	if err != nil {
		return err
	}
	defer s.leave(p.job)
	p.head.Created, p.head.Model = time.Now().Unix(), s.name
	if p.Stream {
		p.stream(ctx, w)
	} else if wait(ctx, p.progress) == nil {
		c := p.event(0, request.Output)
		c.Usage, c.Choices[0].Message, c.Choices[0].Delta = p.usage(request.Output), c.Choices[0].Delta, nil
		writeJSON(w, http.StatusOK, c)
	}
	return nil
}

// stream sends the tokens as server-sent events. It need not check its writes: the
// context ends when the client goes.
func (p *reply) stream(ctx context.Context, w http.ResponseWriter) {
	w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	control, encoder := http.NewResponseController(w), json.NewEncoder(w)
	send := func(c chunk) {
		fmt.Fprint(w, "data: ")
		_ = encoder.Encode(c)
		fmt.Fprint(w, "\n")
	}
	for sent := 0; sent < p.request.Output; {
		if control.Flush() != nil || wait(ctx, p.progress) != nil {
			return
		}
		if sent == 0 && p.chat {
			send(p.event(0, 0))
		}
		generated := int(p.generated.Load())
		if generated > sent {
			send(p.event(sent, generated))
			sent = generated
		}
	}
	if lo.FromPtr(p.StreamOptions).IncludeUsage {
		last := p.head
		last.Choices, last.Usage = []choice{}, p.usage(p.request.Output)
		send(last)
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
}

// event carries the tokens in [from, to). A chat starts with one that has only the role.
func (p *reply) event(from, to int) chunk {
	c, text := p.head, words(from, to)
	c.Choices = []choice{{Text: &text}}
	if p.chat {
		c.Choices[0] = choice{Delta: &content{Content: text}}
		if to == 0 || !p.streamed {
			c.Choices[0].Delta.Role = "assistant"
		}
	}
	if to == p.request.Output {
		c.Choices[0].FinishReason = &p.finish
	}
	if lo.FromPtr(p.StreamOptions).IncludeUsage && p.StreamOptions.ContinuousUsage {
		c.Usage = p.usage(to)
	}
	return c
}

func (p *reply) usage(generated int) *usage {
	r := &p.request
	u := &usage{Prompt: r.Prompt, Completion: generated, Total: r.Prompt + generated}
	u.Details.Cached = r.Cached // fixed before the first token
	return u
}

// words returns the text of the tokens in [from, to). Each word is one token in the
// common vocabularies, so a client that counts with a tokenizer agrees.
func words(from, to int) string {
	cycle := [...]string{" this", " is", " not", " a", " real", " model"}
	var text strings.Builder
	for i := from; i < to; i++ {
		text.WriteString(cycle[i%len(cycle)])
	}
	return text.String()
}
