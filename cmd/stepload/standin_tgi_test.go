package main

import (
	"fmt"
	"net/http"
	"strconv"
)

// tgi follows Text Generation Inference's router/src/{server,validation}.rs.
func (s *standIn) tgi(mux *http.ServeMux) {
	mux.HandleFunc("GET /info", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"model_id":"counter","max_input_tokens":4095,"max_total_tokens":4096}`)
	})
	s.handle(mux, "/tokenize", func(x *exchange) {
		text, _ := x.field("inputs").(string)
		x.write(encode(make([]struct{ ID int }, countTokens(text))))
	})
	s.handle(mux, "/generate", (*exchange).generateTGI)
	s.handle(mux, "/generate_stream", (*exchange).streamTGI)
}

// validateTGI returns nil, or the error that the request is refused with.
func (x *exchange) validateTGI(stream bool) object {
	var message string
	switch bestOf := x.number("parameters.best_of", 1); {
	case !x.accept("inputs", "parameters.max_new_tokens", 100):
		message = "`inputs` cannot be empty"
	case x.number("parameters.temperature", 1) <= 0, x.number("parameters.top_p", 0.5) >= 1, x.number("parameters.top_k", 1) <= 0:
		message = "a sampling parameter is out of range"
	case bestOf > 1 && (stream || x.field("parameters.do_sample") != true || x.field("parameters.seed") != nil):
		message = "`best_of` needs sampling, no seed and no stream"
	case x.fault == refuses:
		message = troubleText
	default:
		return nil
	}
	return object{"error": message, "error_type": "validation"}
}

func (x *exchange) tgiDetails() object {
	if x.field("parameters.details") != true {
		return nil
	}
	return object{"finish_reason": "length", "generated_tokens": x.MaxTokens, "seed": nil}
}

func (x *exchange) generateTGI() {
	refusal := x.validateTGI(false)
	if refusal != nil {
		x.reply(http.StatusUnprocessableEntity, refusal)
	} else if x.failed() {
		x.reply(http.StatusFailedDependency, object{"error": troubleText, "error_type": "generation"})
	} else {
		x.w.Header().Set("X-Prompt-Tokens", strconv.Itoa(x.PromptTokens))
		x.reply(http.StatusOK, object{"generated_text": x.output(x.MaxTokens), "details": x.tgiDetails()})
	}
}

func (x *exchange) streamTGI() {
	x.write(":\n\n")
	refusal := x.validateTGI(true)
	if refusal != nil {
		x.event(refusal)
		return
	}
	text := ""
	for i, token := range x.generate(x.MaxTokens) {
		event := object{"index": i + 1, "token": object{"id": i, "text": token, "special": false}, "generated_text": nil, "details": nil}
		text += token
		if i == x.MaxTokens-1 {
			details := x.tgiDetails()
			if details != nil {
				details["input_length"] = x.PromptTokens
			}
			event["generated_text"], event["details"] = text, details
		}
		x.event(event)
	}
	x.endStream(object{"error": troubleText, "error_type": "generation"})
}
