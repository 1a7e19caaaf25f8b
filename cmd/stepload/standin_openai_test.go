package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// openAIModel is the name of the model that an openAIServer lists.
const openAIModel = "stand-in"

// An openAIServer stands in for an OpenAI-compatible server. Its messages have the shape of
// vLLM's, and its delays are known. Set its fields before it serves.
type openAIServer struct {
	FirstToken, Gap time.Duration
	// Stepped sends the tokens of all requests together, once a Gap, as an engine does.
	Stepped   bool
	MaxLength int

	// Intercept may answer a request for output in the server's place, and then returns true.
	Intercept func(w http.ResponseWriter, r *openAIRequest) bool
	// Done sees each request that the server has answered.
	Done func(r *openAIRequest)

	Open, Tokens atomic.Int64 // requests in progress, and tokens sent
}

// An openAIRequest is a request for output.
type openAIRequest struct {
	*http.Request `json:"-"`
	JSON          []byte      `json:"-"` // the body
	Received      time.Time   `json:"-"`
	Written       []time.Time `json:"-"` // when each token went out; kept only if Done is set

	Prompt        json.RawMessage
	Messages      []struct{ Content string }
	MaxTokens     int `json:"max_tokens"`
	MaxCompletion int `json:"max_completion_tokens"`
	Stream        bool
	StreamOptions struct {
		Usage   bool `json:"include_usage"`
		Running bool `json:"continuous_usage_stats"`
	} `json:"stream_options"`
}

// PromptTokens counts a list's ids, or a text's words.
func (r *openAIRequest) PromptTokens() int {
	var text string
	if len(r.Messages) > 0 {
		text = r.Messages[0].Content
	} else if json.Unmarshal(r.Prompt, &text) != nil {
		return strings.Count(string(r.Prompt), ",") + 1
	}
	return len(strings.Fields(text))
}

func (s *openAIServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/health":
	case "/v1/models":
		fmt.Fprintf(w, `{"object":"list","data":[{"id":%q,"object":"model","max_model_len":%d}]}`, openAIModel, cmp.Or(s.MaxLength, 1<<20))
	case "/v1/completions", "/v1/chat/completions":
		s.generate(w, r)
	default:
		http.NotFound(w, r)
	}
}

func (s *openAIServer) generate(w http.ResponseWriter, httpRequest *http.Request) {
	r := &openAIRequest{Request: httpRequest, Received: time.Now()}
	s.Open.Add(1)
	defer s.Open.Add(-1)
	r.JSON, _ = io.ReadAll(r.Body) // a short body fails below
	err := json.Unmarshal(r.JSON, r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	r.MaxTokens = cmp.Or(r.MaxCompletion, r.MaxTokens)
	if s.Intercept != nil && s.Intercept(w, r) {
		return
	}
	if r.Stream {
		s.stream(w, r)
	} else {
		s.whole(w, r)
	}
	if s.Done != nil {
		s.Done(r)
	}
}

func (s *openAIServer) whole(w http.ResponseWriter, r *openAIRequest) {
	time.Sleep(s.FirstToken + time.Duration(r.MaxTokens-1)*s.Gap)
	choice := `"text":"%s"`
	if len(r.Messages) > 0 {
		choice = `"message":{"role":"assistant","content":"%s"}`
	}
	s.Tokens.Add(int64(r.MaxTokens))
	fmt.Fprintf(w, `{"choices":[{"index":0,`+choice+`,"finish_reason":"length"}]%s}`,
		strings.Repeat(" word", r.MaxTokens), appendUsage(nil, r.PromptTokens(), r.MaxTokens))
}

func (s *openAIServer) stream(w http.ResponseWriter, r *openAIRequest) {
	const head = `data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1798193216,"model":"` + openAIModel + `","choices":[`
	w.Header().Set("Content-Type", "text/event-stream")
	out, prompt, choice := http.NewResponseController(w), r.PromptTokens(), `{"index":0,"text":" word"`
	if len(r.Messages) > 0 {
		fmt.Fprint(w, head, `{"index":0,"delta":{"role":"assistant","content":""},"finish_reason":null}]}`, "\n\n")
		choice = `{"index":0,"delta":{"content":" word"}`
	}
	_ = out.Flush() // a client that has gone is noticed below
	var event []byte
	due := r.Received.Add(s.FirstToken)
	if s.Stepped {
		due = due.Truncate(s.Gap).Add(s.Gap)
	}
	for n := 1; n <= r.MaxTokens; n, due = n+1, due.Add(s.Gap) {
		finish := "null"
		if n == r.MaxTokens {
			finish = `"length"`
		}
		event = append(append(append(event[:0], head...), choice...), `,"logprobs":null,"finish_reason":`...)
		event = append(append(event, finish...), `,"stop_reason":null}]`...)
		if r.StreamOptions.Running {
			event = appendUsage(event, prompt, n)
		}
		event = append(event, "}\n\n"...)
		time.Sleep(time.Until(due))
		if s.Done != nil {
			r.Written = append(r.Written, time.Now())
		}
		_, err := w.Write(event)
		if err != nil || out.Flush() != nil {
			return
		}
		s.Tokens.Add(1)
	}
	if r.StreamOptions.Usage {
		fmt.Fprintf(w, "%s]%s}\n\n", head, appendUsage(nil, prompt, r.MaxTokens))
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
}

func appendUsage(b []byte, prompt, output int) []byte {
	b = strconv.AppendInt(append(b, `,"usage":{"prompt_tokens":`...), int64(prompt), 10)
	b = strconv.AppendInt(append(b, `,"total_tokens":`...), int64(prompt+output), 10)
	return append(strconv.AppendInt(append(b, `,"completion_tokens":`...), int64(output), 10), '}')
}

// closedAddress returns a HOST:PORT on loopback that refuses connections. It is the near end of
// a connection that stays open until the test ends, so no other test's server can take the port.
func closedAddress(t testing.TB) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}
