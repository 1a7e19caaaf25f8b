package main

import (
	"bytes"
	"encoding/json"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"stepcheck/testdata/need"
)

// startLlama starts llama.cpp's server with two slots of 256 tokens, and returns its URL.
func startLlama(t *testing.T) string {
	t.Helper()
	program, weights := need.Program(t, "llama-server"), need.Tool(t, "smollm2.gguf")
	port := reservePort(t)
	var log bytes.Buffer
	server := exec.CommandContext(t.Context(), program, "--model", weights, "--alias", "smol", "--host", "127.0.0.1", "--port", port,
		"--ctx-size", "512", "--parallel", "2", "--threads", "1", "--no-warmup",
		"--grammar", "root ::= [a-z ]+") // or it fails a reply that happens to end within a character
	server.Stdout, server.Stderr = &log, &log
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	exited := make(chan struct{})
	go func() { _ = server.Wait(); close(exited) }()
	t.Cleanup(func() { <-exited })
	for url := "http://127.0.0.1:" + port; ; {
		select {
		case <-exited:
			t.Fatalf("llama-server has exited:\n%s", &log)
		case <-time.After(50 * time.Millisecond):
		}
		if response, err := http.Get(url + "/health"); err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK {
			return url
		}
	}
}

// Every count here is the server's own.
func TestAgainstLlamaServer(t *testing.T) {
	url := startLlama(t)
	ask := func(flags string) invocation {
		return invoke(t.Context(), append([]string{"run", "--url", url, "--json", "--no-files"}, strings.Fields(flags)...)...)
	}
	for _, flags := range []string{"--stream", "--no-stream", "--backend openai-chat", "--backend openai-chat --no-stream"} {
		t.Run(flags, func(t *testing.T) {
			ran := ask(flags + " -n 3 -c 2 --prompt-tokens 40 --output-tokens 6")
			ran.expect(t, 0, map[string]any{"model_id": "smol", "completed": 3, "total_input_tokens": 120, "total_output_tokens": 18})
			var times struct {
				First float64 `json:"mean_ttft_ms"`
				Whole float64 `json:"mean_e2el_ms"`
			}
			if err := json.Unmarshal([]byte(ran.stdout), &times); err != nil || times.First >= times.Whole || (times.First == 0) != strings.Contains(flags, "no-stream") {
				t.Errorf("got %+v, %v", times, err)
			}
		})
	}
	t.Run("back to back", func(t *testing.T) {
		ask("-n 40 -c 2 --prompt-tokens 1 --output-tokens 1").expect(t, 0, map[string]any{"completed": 40})
	})
	t.Run("prefix cache", func(t *testing.T) {
		const one = " -n 1 --prompt-tokens 20 --output-tokens 1"
		ask("--same-prompts"+one).expect(t, 0, map[string]any{"total_cached_tokens": 0})
		ask("--same-prompts"+one).expect(t, 0, map[string]any{"total_cached_tokens": 19}) // the last token is always computed
		ask("--seed 0"+one).expect(t, 0, map[string]any{"total_cached_tokens": 0})
		ask("-n 2 -c 1 --prompt-tokens 20 --prefix-tokens 12 --output-tokens 1").expect(t, 0, map[string]any{"total_cached_tokens": 12})
	})
	t.Run("too long", func(t *testing.T) {
		const long = " -n 1 --prompt-tokens 300 --output-tokens 4"
		ask(long).expect(t, 0, map[string]any{"clipped": 1, "total_input_tokens": 251, "total_output_tokens": 4})
		refused := ask("--max-model-len 1000 --fail-on-error" + long)
		if refused.expect(t, 1, map[string]any{"failed": 1}); !strings.Contains(refused.stderr, "context size") {
			t.Errorf("the server's reason is missing: %s", refused.stderr)
		}
	})
}
