package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// with starts a stand-in, and returns the options for it with some keys of a plan added.
func with(t *testing.T, name, keys string) (drive.Options, *standIn) {
	t.Helper()
	server := startStandIn(t, name, works)
	o := options(strings.TrimSuffix(strings.TrimSuffix(name, "-2023"), "-llmapi"), server.URL)
	keys = strings.NewReplacer("$URL", server.URL, "$TOKENIZER", standInTokenizer(t)).Replace(keys)
	if err := document.Decode(strings.NewReader("{"+keys+"}"), "", &o); err != nil {
		t.Fatal(err)
	}
	if o.Text.Prompts != "" {
		o.Workload.PromptTokens = load.Length{}
	}
	return o, server
}

func file(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestBodies(t *testing.T) {
	const sampling = "temperature: 0.5, top-p: 0.9, top-k: 40"
	for _, c := range []struct{ server, keys, want string }{
		{"vllm", "ignore-eos: false", `{"max_tokens":7,"prompt":"P","stream":true}`},
		{"vllm", "url: '$URL/generate', sampling-seed: 3, " + sampling, `{"ignore_eos":true,"max_tokens":7,"prompt":"P","seed":3,` +
			`"skip_special_tokens":false,"spaces_between_special_tokens":false,"stream":true,"temperature":0.5,"top_k":40,"top_p":0.9}`},
		{"vllm-2023", "ignore-eos: false, best-of: 4, beam-search: true", `{"best_of":4,"max_tokens":7,"prompt":"P","stream":false,"temperature":0,"use_beam_search":true}`},
		{"tgi", "best-of: 1", `{"inputs":"P","parameters":{"details":true,"max_new_tokens":7}}`},
		{"tgi", "temperature: 0, top-p: 0.5", `{"inputs":"P","parameters":{"details":true,"do_sample":false,"max_new_tokens":7}}`},
		{"tgi", "best-of: 2, top-p: 1, top-k: -1", `{"inputs":"P","parameters":{"best_of":2,"details":true,"do_sample":true,"max_new_tokens":7}}`},
		{"triton-2023", "url: '$URL/v2/models/ensemble', best-of: 3, beam-search: true, sampling-seed: 3",
			`{"bad_words":"","beam_width":3,"max_tokens":7,"min_length":7,"random_seed":3,"stop_words":"","text_input":"P"}`},
		{"triton", "temperature: 0", `{"exclude_input_in_output":true,"max_tokens":7,"min_tokens":7,"return_num_input_tokens":true,` +
			`"return_num_output_tokens":true,"stream":true,"text_input":"P","top_k":1}`},
		{"triton-llmapi", "temperature: 0.5", `{"return_finish_reason":true,"sampling_param_exclude_input_from_output":true,` +
			`"sampling_param_max_tokens":7,"sampling_param_temperature":0.5,"streaming":true,"text_input":"P"}`},
		{"sax", sampling, `{"extra_inputs":{"per_example_max_decode_steps":7,"per_example_top_k":40,"per_example_top_p":0.9,"temperature":0.5},` +
			`"model":"/sax/test/counter","query":"P"}`},
		{"naive-hf", "", `{"inputs":"P","parameters":{"allow_variable_generation_length":false,"batch_size":4,"max_length":19,` +
			`"prompt_len":12,"reponse_len":7},"total_benchmark_requests":1}`}, //nolint:misspell // so it is on the wire
	} {
		o, server := with(t, c.server, c.keys)
		if rec := send(t, o); rec.Cause != "" {
			t.Fatalf("%s with %s: %s", c.server, c.keys, rec.Error)
		}
		seen := server.Requests()[0]
		body, _ := json.Marshal(seen.Body)
		if got := strings.Replace(string(body), seen.Prompt, "P", 1); got != c.want {
			t.Errorf("%s with %s:\n got %s\nwant %s", c.server, c.keys, got, c.want)
		}
	}
}

func TestWhatCannotBeHonouredStopsTheRunBeforeItStarts(t *testing.T) {
	t.Setenv("NAIVE_HF_BS", "")
	prompts := file(t, "prompts.txt", "one two\n")
	wordPiece := file(t, "tokenizer.json", `{"model":{"type":"WordPiece","vocab":{"a":0}}}`)
	for _, c := range []struct{ server, keys, want string }{
		{"vllm", "beam-search: true", "--best-of"},
		{"vllm", "best-of: 2, temperature: 0", "temperature 0"},
		{"vllm", "extra-body: {max_tokens: 1}", `"max_tokens"`},
		{"vllm", "tokenizer: server", "no /tokenize"},
		{"vllm", "tokenizer: '" + wordPiece + "'", `"WordPiece" is not supported, and the server cannot count`},
		{"tgi", "ignore-eos: true", "--ignore-eos"},
		{"tgi", "best-of: 2, beam-search: true", "--beam-search"},
		{"tgi", "best-of: 2, sampling-seed: 1", "--sampling-seed"},
		{"tgi", "extra-body: {parameters: {return_full_text: true}}", "return_full_text"},
		{"triton", "model: other", `model "other"`},
		{"triton", "model: other, url: '$URL/v2/models/ensemble/generate'", "--url names"},
		{"triton", "best-of: 2", "no input best_of"},
		{"triton-2023", "stream: true", "decoupled"},
		{"triton-llmapi", "ignore-eos: true", "--ignore-eos"},
		{"sax", "stream: true", "--stream"},
		{"sax", "model: ''", "--model"},
		{"jetstream", "temperature: 1", "--temperature"},
		{"jetstream", "stream: false", "--no-stream"},
		{"jetstream", "url: '$URL/generate'", "jetstream-http"},
		{"jetstream-http", "best-of: 2", "--best-of"},
		{"naive-hf", "concurrency: 2", "--concurrency"},
		{"naive-hf", "warmup: 1", "--warmup"},
		{"naive-hf", "extra-body: {parameters: {batch_size: null}}", "NAIVE_HF_BS"},
		{"raygen", "ignore-eos: false", "--no-ignore-eos"},
		{"fastertransformer", "prompts: '" + prompts + "'", "--tokenizer"},
	} {
		o, server := with(t, c.server, c.keys)
		_, err := drive.Run(t.Context(), o, drive.Setup{})
		if err == nil || !strings.Contains(err.Error(), c.want) || len(server.Requests()) > 0 {
			t.Errorf("%s with %s: got %v after %d requests; want an error with %q", c.server, c.keys, err, len(server.Requests()), c.want)
		}
	}
}

func TestTheServerCountsWhereNoTokenizerCan(t *testing.T) {
	wordPiece := file(t, "tokenizer.json", `{"model":{"type":"WordPiece","vocab":{"a":0}}}`)
	chats := file(t, "chats.json", `[{"conversations":[{"from":"human","value":"a b c"},{"from":"gpt","value":"d e f g h"}]}]`)
	for _, c := range []struct {
		server, keys, warning string
		prompt, output        int
	}{
		{"tgi", "tokenizer: server", "", promptTokens, outputTokens},
		{"openai", "tokenizer: '" + wordPiece + "'", "/tokenize instead", promptTokens, outputTokens},
		{"openai", "prompts: '" + chats + "'", "", 1 + 3, 5},
		{"openai-chat", "prompts: '" + chats + "'", "", 1 + 3 + 3, 5},
	} {
		o, server := with(t, c.server, c.keys)
		if o.Text.Prompts != "" {
			o.Workload.OutputTokens = load.Length{}
		}
		warned := ""
		s, err := drive.Run(t.Context(), o, drive.Setup{Warn: func(format string, _ ...any) { warned += format }})
		if err != nil {
			t.Fatal(err)
		}
		seen := server.Requests()[0]
		if seen.PromptTokens != c.prompt || s.Requests[0].AskedPrompt != c.prompt || seen.MaxTokens != c.output || !strings.Contains(warned, c.warning) {
			t.Errorf("%s with %s: asked for %d, the server saw %+v, warned %q", c.server, c.keys, s.Requests[0].AskedPrompt, seen, warned)
		}
	}
}

func TestAnEchoIsNotOutput(t *testing.T) {
	prompts := file(t, "prompts.jsonl", `"  \"Tricky\" <b>é\\ 😀\n\ttext </s> "`)
	for _, name := range []string{"vllm", "triton-2023"} {
		o, _ := with(t, name, "tokenizer: '$TOKENIZER', prompts: '"+prompts+"'")
		if rec := send(t, o); rec.OutputTokens != model.Some(outputTokens) {
			t.Errorf("%s: %v output tokens %s", name, rec.OutputTokens, rec.Error)
		}
	}
}

func TestOtherBeamsAreNotOutput(t *testing.T) {
	for keys, want := range map[string]model.Optional[int]{"": {}, "tokenizer: '$TOKENIZER'": model.Some(outputTokens)} {
		o, _ := with(t, "triton", "best-of: 3, beam-search: true, "+keys)
		if rec := send(t, o); rec.Cause != "" || rec.OutputTokens != want {
			t.Errorf("with %q: %v output tokens, want %v %s", keys, rec.OutputTokens, want, rec.Error)
		}
	}
}

func TestABatchsOverrunIsNotOutput(t *testing.T) {
	o, _ := with(t, "naive-hf", "tokenizer: '$TOKENIZER', requests: 6, output-tokens: 1-20")
	s, err := drive.Run(t.Context(), o, drive.Setup{})
	if err != nil || s.Completed != 6 {
		t.Fatal(err, s)
	}
	for _, r := range s.Requests {
		if r.OutputTokens != model.Some(r.AskedOutput) {
			t.Errorf("asked for %d tokens, counted %v", r.AskedOutput, r.OutputTokens)
		}
	}
}

// The server counts no reply until the last request is in, so a client that waited for a
// count before its next send would have none.
func TestCountingDelaysNoSend(t *testing.T) {
	const requests = 5
	var arrived atomic.Int32
	all := make(chan struct{})
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/completions", func(w http.ResponseWriter, _ *http.Request) {
		if arrived.Add(1) == requests {
			close(all)
		}
		fmt.Fprint(w, `{"choices": [{"text": "REPLY of three"}]}`)
	})
	mux.HandleFunc("/tokenize", func(w http.ResponseWriter, r *http.Request) {
		var question struct{ Prompt string }
		_ = json.NewDecoder(r.Body).Decode(&question)
		if strings.HasPrefix(question.Prompt, "REPLY") {
			select {
			case <-all:
			case <-r.Context().Done():
			}
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"tokens": strings.Fields(question.Prompt)})
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	o := options("openai", server.URL)
	o.Server.Model, o.Server.Stream, o.Text.Tokenizer = "any", new(false), "server"
	o.Workload.Requests, o.Workload.Concurrency = requests, 1
	if s, err := drive.Run(t.Context(), o, drive.Setup{}); err != nil || s.OutputTokens != model.Some[int64](3*requests) {
		t.Fatal(err, s)
	}
}

func TestJetStreamRefused(t *testing.T) {
	if rec := send(t, options("jetstream", closedAddress(t))); rec.Cause != record.Refused {
		t.Errorf("got %s: %s", rec.Cause, rec.Error)
	}
}
