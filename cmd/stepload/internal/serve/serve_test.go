package serve_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"stepcheck/cmd/stepload/internal/serve"
	"stepcheck/model"
	"stepcheck/projector/serving"
)

type millisecond struct{}

func (millisecond) Project(context.Context, model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: 0.001}, nil
}

// start serves the model "m", one request at a time, and returns its URL and the end of Serve.
func start(t *testing.T, log func(*model.Step) error) (string, <-chan error) {
	t.Helper()
	limits := serving.Limits{TokenBudget: 64, MaxRequests: 1, MaxLength: 2_000_000, BlockSize: 2, Blocks: 500_000, PrefixCaching: true, Async: true}
	engine, err := serving.NewEngine(limits, millisecond{})
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error, 1)
	go func() { ended <- serve.New(engine, nil, "m", log).Serve(t.Context(), listener) }()
	return "http://" + listener.Addr().String(), ended
}

func call(t *testing.T, url, body string) (int, string) {
	t.Helper()
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	if body == "" {
		request.Method = http.MethodGet
	}
	request.Header.Set("X-Request-Id", "a b")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func TestAnswers(t *testing.T) {
	url, _ := start(t, nil)
	for _, c := range []struct {
		route, body string
		status      int
		want        string
	}{
		{"/health", "", 200, `^$`},
		{"/v1/models", "", 200, `"id":"m","max_model_len":2000000,.*"simulated":true`},
		{"/tokenize", `{"prompt":"one two  three"}`, 200, `"count":3`},
		{"/v1/completions", `{"prompt":[1,2,3,4,5]}`, 200, `"id":"cmpl-a b".*"length".*"prompt_tokens":5,"completion_tokens":16.*"cached_tokens":0`},
		{"/v1/completions", `{"prompt":[[1,2,3,4,9]],"max_tokens":2}`, 200, `"text":" this is".*"cached_tokens":4`},
		{"/v1/completions", `{"prompt":[1,2,3,4,5],"max_tokens":1,"cache_salt":"s"}`, 200, `"cached_tokens":0`},
		{"/v1/completions", `{"prompt":["a [b]"],"max_tokens":1,"stream":true}`, 200, `^data: [^\n]*" this","finish_reason":"length"}]}\n\ndata: \[DONE\]\n\n$`},
		{"/v1/chat/completions", `{"messages":[{"content":"a b"},{"content":[{"type":"text","text":"c"}]}]}`, 200, `"stop".*"prompt_tokens":3,"completion_tokens":128`},
		{"/v1/chat/completions", `{"messages":[{"content":"a"}],"max_tokens":9,"max_completion_tokens":1,"stream":true,"stream_options":{"include_usage":true,"continuous_usage_stats":true}}`,
			200, `"role":"assistant".*"completion_tokens":0.*\n\n.*" this".*"completion_tokens":1.*\n\n.*"choices":\[\],"usage".*\n\ndata: \[DONE\]`},

		{"/v1/completions", `{"model":"other","prompt":"a"}`, 404, `"code":404.*does not exist`},
		{"/v1/completions", `{"prompt":`, 400, `cannot read the request`},
		{"/v1/completions", `{}`, 400, `prompt must be`},
		{"/v1/completions", `{"prompt":[-1]}`, 400, `prompt must be`},
		{"/v1/completions", `{"prompt":""}`, 400, `has 0 tokens`},
		{"/v1/completions", `{"prompt":["a","b"]}`, 400, `one prompt a request`},
		{"/v1/completions", `{"prompt":"a","n":2}`, 400, `n must be 1`},
		{"/v1/completions", `{"prompt":"a","max_tokens":0}`, 400, `at least 1`},
		{"/v1/completions", `{"prompt":"a","max_tokens":9223372036854775807}`, 400, `maximum context length`},
		{"/v1/completions", `{"prompt":"a","max_tokens":1000001}`, 400, `can never fit`},
		{"/v1/completions", `{"prompt":"a","stream_options":{}}`, 400, `needs stream`},
		{"/v1/chat/completions", `{"messages":[{"content":[{"type":"image_url"}]}]}`, 400, `only text`},

		// The six that were served: 5+5+5+2+3+1 in, 16+2+1+1+128+1 out.
		{"/metrics", "", 200, `(?s)generation_tokens_total\S* 149\n.*inter_token_latency_seconds_count\S* 143\n.*prompt_tokens_total\S* 21\n.*success_total\S* 6\n`},
	} {
		if status, text := call(t, url+c.route, c.body); status != c.status || !regexp.MustCompile(c.want).MatchString(text) {
			t.Errorf("%s %s:\n got %d %s\nwant %d %s", c.route, c.body, status, text, c.status, c.want)
		}
	}
}

func TestAClientThatLeavesGivesUpItsSeat(t *testing.T) {
	url, _ := start(t, nil)
	response, err := http.Post(url+"/v1/completions", "", strings.NewReader(`{"prompt":"a","max_tokens":900000,"stream":true}`))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := bufio.NewReader(response.Body).ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	if status, text := call(t, url+"/v1/completions", `{"prompt":"a"}`); status != http.StatusOK {
		t.Errorf("got %d %s", status, text)
	}
}

func TestALogThatFailsStopsTheServer(t *testing.T) {
	url, ended := start(t, func(step *model.Step) error {
		return fmt.Errorf("%w: %s", io.ErrShortWrite, step.IDs[0])
	})
	if status, _ := call(t, url+"/v1/completions", `{"prompt":"a"}`); status == http.StatusOK {
		t.Error("a request was answered although its step was not logged")
	}
	if err := <-ended; !errors.Is(err, io.ErrShortWrite) || !strings.HasSuffix(err.Error(), " cmpl-a_b-0-00000001") {
		t.Errorf("got %v", err)
	}
}
