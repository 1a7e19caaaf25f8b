package main

import (
	"testing"

	"stepcheck/testdata/need"
)

// llama.cpp has a tokenizer of its own, and the totals are its counts.
func TestRandomTextHasItsExactLengthOnLlamaServer(t *testing.T) {
	file := need.Tool(t, "tokenizers/SmolLM2-135M-Instruct.json")
	url := startLlama(t)
	for _, c := range [][2]string{{"openai", file}, {"openai-chat", file}, {"openai", "server"}} {
		invoke(t.Context(), "run", "--url", url, "--backend", c[0], "--tokenizer", c[1], "--json", "--no-files",
			"-n", "2", "--prompt-tokens", "50", "--output-tokens", "1").expect(t, 0, map[string]any{"completed": 2, "total_input_tokens": 100})
	}
}
