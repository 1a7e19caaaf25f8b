package main

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// chatTemplate is how many tokens a chat adds to a message, besides the start token.
const chatTemplate = 3

// openAI follows vLLM's entrypoints/openai.
func (s *standIn) openAI(mux *http.ServeMux) {
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"object":"list","data":[{"id":"counter","max_model_len":16384}]}`)
	})
	s.handle(mux, "/tokenize", func(x *exchange) {
		x.readOpenAIPrompt()
		x.write(encode(object{"count": x.PromptTokens, "tokens": make([]int, x.PromptTokens)}))
	})
	s.handle(mux, "/v1/completions", (*exchange).complete)
	s.handle(mux, "/v1/chat/completions", (*exchange).complete)
}

func (x *exchange) readOpenAIPrompt() (chat bool) {
	x.Prompt, _ = x.field("prompt").(string)
	x.PromptTokens = countTokens(x.Prompt)
	ids, ok := x.field("prompt").([]any)
	if ok {
		x.PromptTokens = len(ids)
	}
	messages, chat := x.field("messages").([]any)
	if chat {
		message, _ := messages[0].(object)
		x.Prompt, _ = message["content"].(string)
		x.PromptTokens = countTokens(x.Prompt) + chatTemplate
	}
	return chat
}

func (x *exchange) complete() {
	chat := x.readOpenAIPrompt()
	x.MaxTokens = int(x.number("max_tokens", 16))
	x.note(x.understood)
	trouble := object{"error": object{"message": troubleText, "type": "InternalServerError", "code": 500}}
	message := func(member, text string, tokens int) object {
		choice := object{"index": 0, "text": text, "finish_reason": nil}
		if chat {
			choice = object{"index": 0, member: object{"content": text}}
		}
		if tokens == x.MaxTokens {
			choice["finish_reason"] = "length"
		}
		return object{"choices": []object{choice}, "usage": object{"prompt_tokens": x.PromptTokens, "completion_tokens": tokens}}
	}
	switch stream := x.field("stream") == true; {
	case x.fault == refuses, x.fault == breaks && !stream:
		x.reply(http.StatusInternalServerError, trouble)
		return
	case !stream:
		x.reply(http.StatusOK, message("message", x.output(x.MaxTokens), x.MaxTokens))
		return
	case chat:
		opening := message("delta", "", 0)
		opening["choices"] = []object{{"index": 0, "delta": object{"role": "assistant", "content": ""}}}
		x.event(opening)
	}
	for i, token := range x.generate(x.MaxTokens) {
		x.event(message("delta", token, i+1))
	}
	if x.fault == works {
		totals := message("delta", "", x.MaxTokens)
		totals["choices"] = []object{}
		x.event(totals)
	}
	x.endStream(trouble)
	if x.fault != stops {
		x.write("data: [DONE]\n\n")
	}
}

// vllm follows vLLM's entrypoints/api_server.py. An early one ends its messages with NUL,
// and knows best-of and beam search.
func (s *standIn) vllm(early bool) func(*http.ServeMux) {
	known, separator := strings.Fields(`prompt stream n max_tokens min_tokens temperature top_p top_k seed stop
		ignore_eos skip_special_tokens spaces_between_special_tokens`), "\n"
	if early {
		known, separator = append(known, "best_of", "use_beam_search"), "\x00"
	}
	return func(mux *http.ServeMux) {
		s.handle(mux, "/generate", func(x *exchange) {
			valid, stream := x.accept("prompt", "max_tokens", 16), x.field("stream") == true
			for name := range x.Body {
				valid = valid && slices.Contains(known, name)
			}
			switch {
			case !valid, x.fault == refuses, x.fault == breaks && !stream:
				x.crash()
			case !stream:
				x.reply(http.StatusOK, object{"text": []string{x.Prompt + x.output(x.MaxTokens)}})
			default:
				text := x.Prompt
				x.write(encode(object{"text": []string{text}}) + separator) // from a chunk of the prefill
				for _, token := range x.generate(x.MaxTokens) {
					text += token
					x.write(encode(object{"text": []string{text}}) + separator)
				}
				x.endStream(nil)
			}
		})
	}
}
