package main

import (
	"net/http"
	"strings"
	"sync"
)

// These follow launch_scripts/ of anyscale/llm-continuous-batching-benchmarks.

const responseLen = "parameters.reponse_len" // so it is on the wire

// naiveHF answers once all requests are there, and extends each to the longest.
func (s *standIn) naiveHF(mux *http.ServeMux) {
	var mu sync.Mutex
	arrived, longest, all := 0, 0, make(chan struct{})
	s.handle(mux, "/generate", func(x *exchange) {
		if !x.accept("inputs", responseLen, 0) || x.number("parameters.batch_size", 0) < 1 || x.failed() {
			x.crash()
			return
		}
		mu.Lock()
		longest = max(longest, int(x.number("parameters.max_length", 0)))
		arrived++
		if arrived == int(x.number("total_benchmark_requests", 0)) {
			close(all)
		}
		mu.Unlock()
		select {
		case <-all:
			x.reply(http.StatusOK, object{"generated_text": x.Prompt + x.output(longest-x.PromptTokens)})
		case <-x.r.Context().Done():
		}
	})
}

// rayGen reports the length asked for, though here it gives one token less.
func (s *standIn) rayGen(mux *http.ServeMux) {
	s.handle(mux, "/generate", func(x *exchange) {
		if !x.accept("inputs", responseLen, 0) || x.field("parameters.prompt_len") == nil || x.failed() {
			x.crash()
			return
		}
		x.reply(http.StatusOK, object{"ray_gen_len": x.MaxTokens, "generated_text": x.output(x.MaxTokens - 1)})
	})
}

// fasterTransformer answers as from a batch with a longer prompt in it.
func (s *standIn) fasterTransformer(mux *http.ServeMux) {
	const padding = 3
	s.handle(mux, "/generate", func(x *exchange) {
		switch {
		case !x.accept("inputs", responseLen, 0) || x.fault == refuses:
			x.crash()
		case x.fault == breaks:
			x.reply(http.StatusOK, object{"generated_text": "", "num_output_tokens": 0, "error": troubleText})
		default:
			text := "</s>" + x.Prompt + strings.Repeat("<pad>", padding) + x.output(x.MaxTokens)
			x.reply(http.StatusOK, object{"generated_text": text, "num_output_tokens": x.PromptTokens + padding + x.MaxTokens, "error": nil})
		}
	})
}
