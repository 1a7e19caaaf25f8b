package main

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// A tritonModel is one of TensorRT-LLM's models, after its config.pbtxt and model.py.
type tritonModel struct {
	required, optional         string
	maxTokens, stream, exclude string // the inputs' names
	decoupled                  bool
	recites                    bool // each event has all the text so far
}

var (
	earlyEnsemble = tritonModel{
		required: "text_input max_tokens bad_words stop_words", optional: "top_k top_p temperature min_length random_seed beam_width stream",
		maxTokens: "max_tokens", stream: "stream",
	}
	ensemble = tritonModel{
		required: "text_input max_tokens",
		optional: `bad_words stop_words exclude_input_in_output top_k top_p temperature min_tokens seed beam_width stream
			return_num_input_tokens return_num_output_tokens`,
		maxTokens: "max_tokens", stream: "stream", exclude: "exclude_input_in_output", decoupled: true,
	}
	llmAPI = tritonModel{
		required: "text_input",
		optional: `streaming sampling_param_best_of sampling_param_temperature sampling_param_top_k sampling_param_top_p
			sampling_param_max_tokens sampling_param_seed sampling_param_exclude_input_from_output return_finish_reason`,
		maxTokens: "sampling_param_max_tokens", stream: "streaming", exclude: "sampling_param_exclude_input_from_output",
		decoupled: true, recites: true,
	}
)

// triton follows Triton's generate extension, with one model named "ensemble".
func (s *standIn) triton(m tritonModel) func(*http.ServeMux) {
	var inputs []object
	for name := range strings.FieldsSeq(m.required + " " + m.optional) {
		inputs = append(inputs, object{"name": name, "optional": slices.Contains(strings.Fields(m.optional), name)})
	}
	return func(mux *http.ServeMux) {
		mux.HandleFunc("GET /v2/models/ensemble/config", func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, encode(object{"input": inputs, "model_transaction_policy": object{"decoupled": m.decoupled}, "parameters": object{}}))
		})
		s.handle(mux, "/v2/models/ensemble/generate", func(x *exchange) { m.serve(x, false) })
		s.handle(mux, "/v2/models/ensemble/generate_stream", func(x *exchange) { m.serve(x, true) })
	}
}

func (m tritonModel) serve(x *exchange, streamRoute bool) {
	x.accept("text_input", m.maxTokens, 32)
	stream := x.field(m.stream) == true
	switch {
	case slices.ContainsFunc(strings.Fields(m.required), func(name string) bool { return x.field(name) == nil }):
		x.reply(http.StatusBadRequest, object{"error": "an input is missing"})
	case stream && (!m.decoupled || !streamRoute):
		x.reply(http.StatusBadRequest, object{"error": "streaming needs decoupled mode and generate_stream"})
	case x.fault == refuses, x.fault == breaks && !stream:
		x.reply(http.StatusBadRequest, object{"error": troubleText})
	case !stream && x.field(m.exclude) != true:
		x.reply(http.StatusOK, m.message(x, "<s> "+x.Prompt+x.output(x.MaxTokens), x.PromptTokens+x.MaxTokens, true))
	case !stream:
		x.reply(http.StatusOK, m.message(x, x.output(x.MaxTokens), x.MaxTokens, true))
	default:
		text := ""
		for i, token := range x.generate(x.MaxTokens) {
			text += token
			if m.recites {
				token = text
			}
			x.event(m.message(x, token, 1, i == x.MaxTokens-1))
		}
		x.endStream(object{"error": troubleText})
	}
}

func (m tritonModel) message(x *exchange, text string, tokens int, last bool) object {
	tokens *= int(x.number("beam_width", 1)) // the size of the whole tensor of ids
	message := object{"model_name": "ensemble", "model_version": "1", "text_output": text}
	for output, value := range (object{
		"num_input_tokens": x.PromptTokens, "num_output_tokens": tokens, "finish_reason": map[bool]string{true: "length", false: "None"}[last],
	}) {
		input := "return_" + output
		if x.field(input) == true && strings.Contains(m.optional, input) {
			message[output] = value
		}
	}
	return message
}
