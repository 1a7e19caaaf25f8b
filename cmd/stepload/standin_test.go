package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// There is a stand-in for the server of each backend. Each follows
// its server's source: it refuses what that refuses, and has its ways of replying and failing.
//
// All have one model. A token is a word, a prompt gains a start token, and the output is
// as long as it may be.

// A fault is the way in which a stand-in fails every request.
type fault int

// The faults.
const (
	works   fault = iota
	refuses       // it reports an error before any output
	breaks        // generation fails after two tokens
	hangsUp       // the connection drops in the middle of the reply
	stops         // the stream ends in good order after two tokens, as behind a proxy
	babbles       // the reply is in no known format
)

const goodTokens = 2

const (
	// troubleText is the message of every error that a fault causes.
	troubleText = "the engine is in trouble"
	// prefillTime is how long the first token takes, at least.
	prefillTime = 20 * time.Millisecond
)

var words = strings.Fields(`one two three four five six seven eight nine ten red green blue black white
	north south east west spring summer autumn winter`)

// A understood is what a stand-in understood of a request.
type understood struct {
	Body         map[string]any
	Prompt       string
	PromptTokens int
	MaxTokens    int
}

// A standIn is a running stand-in.
type standIn struct {
	URL   string
	fault fault

	mu       sync.Mutex
	requests []understood
}

// startStandIn starts the stand-in of that name, until the test ends. The names are those of the
// backends, and some more for other releases of a server.
func startStandIn(t testing.TB, name string, fault fault) *standIn {
	t.Helper()
	s := &standIn{fault: fault}
	if name == "jetstream" {
		s.startJetStream(t)
		return s
	}
	routes := map[string]func(*http.ServeMux){
		"openai": s.openAI, "openai-chat": s.openAI, "vllm": s.vllm(false), "vllm-2023": s.vllm(true), "tgi": s.tgi,
		"triton": s.triton(ensemble), "triton-2023": s.triton(earlyEnsemble), "triton-llmapi": s.triton(llmAPI),
		"sax": s.sax, "jetstream-http": s.jetStreamHTTP,
		"naive-hf": s.naiveHF, "raygen": s.rayGen, "fastertransformer": s.fasterTransformer,
	}
	mux := http.NewServeMux()
	routes[name](mux)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	s.URL = server.URL
	return s
}

// Requests returns the requests for output so far.
func (s *standIn) Requests() []understood {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *standIn) note(r understood) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, r)
}

func countTokens(prompt string) int { return 1 + len(strings.Fields(prompt)) }

// generate yields the index and text of each token, as far as the fault lets it.
func (s *standIn) generate(tokens int) func(yield func(int, string) bool) {
	if s.fault != works {
		tokens = goodTokens
	}
	return func(yield func(int, string) bool) {
		time.Sleep(prefillTime)
		for i := 0; i < tokens && yield(i, " "+words[i%len(words)]); i++ {
		}
	}
}

// An object is a JSON object.
type object = map[string]any

// An exchange is one HTTP request and its reply.
type exchange struct {
	*standIn
	understood
	w http.ResponseWriter
	r *http.Request
}

// handle adds a route that takes a JSON object.
func (s *standIn) handle(mux *http.ServeMux, path string, serve func(x *exchange)) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		x := &exchange{standIn: s, w: w, r: r}
		switch {
		case json.NewDecoder(r.Body).Decode(&x.Body) != nil:
			x.reply(http.StatusUnprocessableEntity, object{"detail": "not JSON"})
		case s.fault == babbles && !strings.HasSuffix(path, "/tokenize"):
			x.write("{\"hello\": \"world\"}\n")
		default:
			serve(x)
		}
	})
}

// field returns a member of the body, or nil. A dot leads into an object.
func (x *exchange) field(path string) any {
	var value any = x.Body
	for name := range strings.SplitSeq(path, ".") {
		parent, _ := value.(object)
		value = parent[name]
	}
	return value
}

func (x *exchange) number(path string, fallback float64) float64 {
	n, ok := x.field(path).(float64)
	if ok {
		return n
	}
	return fallback
}

// accept notes the request, and reports whether it has a prompt.
func (x *exchange) accept(promptPath, maxPath string, defaultMax float64) bool {
	x.Prompt, _ = x.field(promptPath).(string)
	x.PromptTokens, x.MaxTokens = countTokens(x.Prompt), int(x.number(maxPath, defaultMax))
	x.note(x.understood)
	return x.Prompt != ""
}

func (x *exchange) output(tokens int) string {
	var text strings.Builder
	for _, token := range x.generate(tokens) {
		text.WriteString(token)
	}
	return text.String()
}

func encode(value any) string {
	text, _ := json.Marshal(value) // the values are all of JSON's own types
	return string(text)
}

func (x *exchange) write(text string) {
	fmt.Fprint(x.w, text)
	_ = http.NewResponseController(x.w).Flush() // the client may have gone
}

func (x *exchange) event(value any) { x.write("data: " + encode(value) + "\n\n") }

// reply sends a whole body, or half of it to hang up.
func (x *exchange) reply(status int, value any) {
	text := encode(value)
	x.w.WriteHeader(status)
	if x.fault == hangsUp {
		x.write(text[:len(text)/2])
		x.hangUp()
	}
	x.write(text)
}

func (*exchange) hangUp() { panic(http.ErrAbortHandler) }

// crash is an exception that FastAPI does not handle.
func (x *exchange) crash() { http.Error(x.w, "Internal Server Error", http.StatusInternalServerError) }

// failed reports whether a request that is not streamed ends in an error.
func (x *exchange) failed() bool { return x.fault == refuses || x.fault == breaks }

// endStream ends a stream as the fault says. An exception in a FastAPI stream, for which
// there is no errorEvent, drops the connection.
func (x *exchange) endStream(errorEvent any) {
	if x.fault == hangsUp || x.failed() && errorEvent == nil {
		x.hangUp()
	}
	if x.failed() {
		x.event(errorEvent)
	}
}

// standInTokenizer writes the model's tokenizer.json, and returns its path.
func standInTokenizer(t testing.TB) string {
	t.Helper()
	vocab := object{"<s>": 0, "▁": 1, "<unk>": 2}
	for _, word := range words {
		vocab["▁"+word] = len(vocab)
		vocab[word] = len(vocab)
	}
	file := object{
		"pre_tokenizer":  object{"type": "Metaspace", "replacement": "▁"},
		"post_processor": object{"type": "TemplateProcessing", "single": []object{{"ids": []int{0}}, {"seq": "A"}}},
		"model":          object{"type": "BPE", "vocab": vocab, "merges": []string{}, "ignore_merges": true, "unk_token": "<unk>"},
	}
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	err := os.WriteFile(path, []byte(encode(file)), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	return path
}
