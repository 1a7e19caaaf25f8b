package serve

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"stepcheck/projector/serving"
)

// The lengths of replies for which the client sets no limit. The first is OpenAI's;
// the second stands in for a model's decision to stop.
const (
	defaultCompletionTokens = 16
	defaultChatTokens       = 128
)

// A reply is the answer to one request, as it is being written.
type reply struct {
	chat    bool
	head    chunk
	finish  string // the reason that the last token will carry
	options streamOptions
	job     *job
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

func (s *Server) complete(w http.ResponseWriter, r *http.Request, b *body) error {
	tokens, err := b.promptTokens()
	if err != nil {
		return err
	}
	id := "cmpl-" + requestID(r, b)
	request := serving.Request{ID: id + "-0", Output: *cmp.Or(b.MaxTokens, new(defaultCompletionTokens))}
	return s.answer(r.Context(), w, b, tokens, request, reply{head: chunk{ID: id, Object: "text_completion"}, finish: "length"})
}

func (s *Server) chat(w http.ResponseWriter, r *http.Request, b *body) error {
	tokens, err := b.messageTokens()
	if err != nil {
		return err
	}
	p := reply{chat: true, head: chunk{ID: "chatcmpl-" + requestID(r, b), Object: "chat.completion"}, finish: "length"}
	if b.Stream {
		p.head.Object += ".chunk"
	}
	limit := cmp.Or(b.MaxCompletionTokens, b.MaxTokens)
	if limit == nil {
		limit, p.finish = new(max(1, min(defaultChatTokens, s.limits.Longest()-len(tokens)))), "stop"
	}
	return s.answer(r.Context(), w, b, tokens, serving.Request{ID: p.head.ID, Output: *limit}, p)
}

func requestID(r *http.Request, b *body) string {
	id := cmp.Or(r.Header.Get("X-Request-Id"), b.RequestID)
	if id != "" {
		return id
	}
	return strings.ToLower(rand.Text()[:16])
}

// notInID matches what could break a line of the text log.
var notInID = regexp.MustCompile(`[^\w.-]`)

func (s *Server) answer(ctx context.Context, w http.ResponseWriter, b *body, tokens []int32, request serving.Request, p reply) error {
	switch {
	case b.N != nil && *b.N != 1:
		return errors.New("the emulator generates one sequence a request, so n must be 1")
	case b.StreamOptions != nil && !b.Stream:
		return errors.New("stream_options needs stream to be true")
	case b.StreamOptions != nil:
		p.options = *b.StreamOptions
	}
	// vLLM's suffix, which keeps apart two requests that a client gave one id.
	request.ID = fmt.Sprintf("%.200s-%08x", notInID.ReplaceAllString(request.ID, "_"), s.serial.Add(1))
	request.Prompt = len(tokens)
	if request.Output <= s.limits.Longest() { // else it is refused. The reply is cached too, for the next turn of a conversation
		request.Shared = serving.TokenParts(s.limits.BlockSize, b.CacheSalt, appendWords(tokens, words(0, request.Output)))
	}
	var err error
	p.job, err = s.submit(request, b.Stream)
	if err != nil {
		return err
	}
	defer s.leave(p.job)
	p.head.Created, p.head.Model = time.Now().Unix(), s.name
	if b.Stream {
		p.stream(ctx, w)
	} else if wait(ctx, p.job.progress) == nil {
		writeJSON(w, http.StatusOK, p.whole())
	}
	return nil
}

func (p *reply) whole() chunk {
	c, text := p.head, words(0, p.job.request.Output)
	c.Usage = p.usage(p.job.request.Output)
	c.Choices = []choice{{Text: &text, FinishReason: &p.finish}}
	if p.chat {
		c.Choices[0].Text, c.Choices[0].Message = nil, &content{Role: "assistant", Content: text}
	}
	return c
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
	for sent := 0; sent < p.job.request.Output; {
		if control.Flush() != nil || wait(ctx, p.job.progress) != nil {
			return
		}
		if sent == 0 && p.chat {
			send(p.event(0, 0))
		}
		generated := int(p.job.generated.Load())
		if generated > sent {
			send(p.event(sent, generated))
			sent = generated
		}
	}
	if p.options.IncludeUsage {
		last := p.head
		last.Choices, last.Usage = []choice{}, p.usage(p.job.request.Output)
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
		if to == 0 {
			c.Choices[0].Delta.Role = "assistant"
		}
	}
	if to == p.job.request.Output {
		c.Choices[0].FinishReason = &p.finish
	}
	if p.options.IncludeUsage && p.options.ContinuousUsage {
		c.Usage = p.usage(to)
	}
	return c
}

func (p *reply) usage(generated int) *usage {
	r := &p.job.request
	u := &usage{Prompt: r.Prompt, Completion: generated, Total: r.Prompt + generated}
	u.Details.Cached = r.Cached() // fixed before the first token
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
