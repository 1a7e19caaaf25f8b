package main

import (
	"cmp"
	"slices"
	"strings"
	"testing"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

const promptTokens, outputTokens = 12, 7

// A contract is what one backend must make of one server, streamed or not.
type contract struct {
	server, backend string // the backend has the server's name, unless it is given
	whole           bool   // --no-stream is given
	streams         bool

	countsPrompt, countsOutput bool // without a tokenizer
	shortBy                    int  // tokens that the stand-in leaves out
	finish                     string

	// The causes for the faults. Stops is empty where a stream has no last message to miss.
	refuses, breaks, stops record.Cause
	silent                 bool // the server does not say what went wrong
}

var contracts = []contract{
	{server: "openai", streams: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "http_500", breaks: "server_error", stops: "cut"},
	{server: "openai", whole: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "http_500", breaks: "http_500"},
	{server: "openai-chat", streams: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "http_500", breaks: "server_error", stops: "cut"},
	{server: "openai-chat", whole: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "http_500", breaks: "http_500"},
	{server: "vllm", streams: true, refuses: "http_500", breaks: "cut", silent: true},
	{server: "vllm", whole: true, refuses: "http_500", breaks: "http_500", silent: true},
	{server: "vllm-2023", backend: "vllm", streams: true, refuses: "http_500", breaks: "cut", silent: true},
	{server: "tgi", streams: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "server_error", breaks: "server_error", stops: "cut"},
	{server: "tgi", whole: true, countsPrompt: true, countsOutput: true, finish: "length", refuses: "http_422", breaks: "http_424"},
	{server: "triton", streams: true, countsPrompt: true, countsOutput: true, refuses: "http_400", breaks: "server_error"},
	{server: "triton", whole: true, countsPrompt: true, countsOutput: true, refuses: "http_400", breaks: "http_400"},
	{server: "triton-2023", backend: "tensorrt_llm_triton", refuses: "http_400", breaks: "http_400"},
	{server: "triton-llmapi", backend: "triton", streams: true, finish: "length", refuses: "http_400", breaks: "server_error", stops: "cut"},
	{server: "triton-llmapi", backend: "triton", whole: true, finish: "length", refuses: "http_400", breaks: "http_400"},
	{server: "sax", refuses: "http_500", breaks: "http_500"},
	{server: "jetstream", streams: true, countsPrompt: true, countsOutput: true, refuses: "grpc_resource_exhausted", breaks: "server_error"},
	{server: "jetstream-http", streams: true, refuses: "cut", breaks: "cut", silent: true},
	{server: "jetstream-http", whole: true, refuses: "http_500", breaks: "http_500"},
	{server: "naive-hf", refuses: "http_500", breaks: "http_500", silent: true},
	{server: "raygen", shortBy: 1, refuses: "http_500", breaks: "http_500", silent: true},
	{server: "fastertransformer", countsOutput: true, refuses: "http_500", breaks: "server_error", silent: true},
}

func options(kind, url string) drive.Options {
	o := drive.Options{
		Server:   backend.Options{URL: url, Backend: kind, Timeout: time.Minute},
		Workload: load.Options{Requests: 1, PromptTokens: load.Fixed(promptTokens), OutputTokens: load.Fixed(outputTokens)},
	}
	switch kind {
	case "sax":
		o.Server.Model = "/sax/test/counter"
	case "naive-hf":
		o.Server.ExtraBody = backend.Fields{"parameters": backend.Fields{"batch_size": 4}}
	}
	return o
}

func send(t *testing.T, o drive.Options) *record.Record {
	t.Helper()
	client, err := drive.Open(t.Context(), o, drive.Setup{Warn: t.Errorf})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	rec, err := client.NewUser().Do(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return rec
}

func (c contract) send(t *testing.T, fault fault, tokenizer string) (*record.Record, []understood) {
	t.Helper()
	server := startStandIn(t, c.server, fault)
	o := options(cmp.Or(c.backend, c.server), server.URL)
	o.Text.Tokenizer = tokenizer
	if c.whole {
		o.Server.Stream = new(false)
	}
	return send(t, o), server.Requests()
}

func TestEveryBackendHasAContract(t *testing.T) {
	for _, kind := range backend.Kinds() {
		for _, stream := range []bool{true, false} {
			can := kind.Can.Has(map[bool]backend.Capability{true: backend.Stream, false: backend.Unary}[stream])
			if has := slices.ContainsFunc(contracts, func(c contract) bool { return c.server == kind.Name && c.streams == stream }); has != can {
				t.Errorf("%s, streamed %t: it can: %t; it has a contract: %t", kind.Name, stream, can, has)
			}
		}
	}
}

func TestContract(t *testing.T) {
	tokenizer := standInTokenizer(t)
	for _, c := range contracts {
		t.Run(c.server+map[bool]string{true: " whole"}[c.whole], func(t *testing.T) {
			t.Parallel()
			t.Run("the server's counts", func(t *testing.T) { c.succeeds(t, "") })
			t.Run("a tokenizer's counts", func(t *testing.T) { c.succeeds(t, tokenizer) })
			t.Run("an error before", func(t *testing.T) { c.fails(t, refuses, !c.silent, c.refuses) })
			t.Run("an error during", func(t *testing.T) { c.fails(t, breaks, !c.silent, c.breaks) })
			t.Run("a dropped connection", func(t *testing.T) { c.fails(t, hangsUp, false, record.Cut) })
			t.Run("another format", func(t *testing.T) { c.fails(t, babbles, false, record.Malformed) })
			if c.stops != "" {
				t.Run("no last message", func(t *testing.T) { c.fails(t, stops, false, c.stops) })
			}
		})
	}
}

// count is n if it can be known, and else missing, never zero.
func count(n int, known bool) model.Optional[int] {
	if known {
		return model.Some(n)
	}
	return model.Optional[int]{}
}

func (c contract) succeeds(t *testing.T, tokenizer string) {
	rec, seen := c.send(t, works, tokenizer)
	if rec.Cause != "" || len(seen) != 1 {
		t.Fatalf("%s: %s; the server saw %d requests", rec.Cause, rec.Error, len(seen))
	}
	exact := tokenizer != ""
	if seen[0].MaxTokens != outputTokens || exact && seen[0].PromptTokens != promptTokens {
		t.Errorf("the server saw %+v", seen[0])
	}
	if want := count(seen[0].PromptTokens, c.countsPrompt || exact); rec.PromptTokens != want {
		t.Errorf("prompt tokens: got %v, want %v", rec.PromptTokens, want)
	}
	if want := count(outputTokens-c.shortBy, c.countsOutput || exact); rec.OutputTokens != want {
		t.Errorf("output tokens: got %v, want %v", rec.OutputTokens, want)
	}
	if rec.Finish != c.finish {
		t.Errorf("finish reason: got %q, want %q", rec.Finish, c.finish)
	}
	first, timed := rec.TTFT().Value, rec.TTFT().Known
	if timed != c.streams || c.streams && (len(rec.Events) != outputTokens || first < prefillTime) || rec.End-rec.Sent < prefillTime {
		t.Errorf("sent at %v, events %v, end at %v", rec.Sent, rec.Events, rec.End)
	}
}

func (c contract) fails(t *testing.T, fault fault, explained bool, want record.Cause) {
	rec, _ := c.send(t, fault, "")
	if rec.Cause != want || rec.Error == "" || explained && !strings.Contains(rec.Error, troubleText) {
		t.Errorf("got %q: %s; want %q", rec.Cause, rec.Error, want)
	}
}
