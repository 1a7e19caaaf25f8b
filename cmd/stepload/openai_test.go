package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// smallJob returns the options for one request of 8 and 4 tokens to the stand-in.
func smallJob(t testing.TB, standIn http.Handler) drive.Options {
	server := httptest.NewServer(standIn)
	t.Cleanup(server.Close)
	return drive.Options{
		Server:   backend.Options{URL: server.URL},
		Workload: load.Options{Requests: 1, PromptTokens: load.Fixed(8), OutputTokens: load.Fixed(4)},
	}
}

func perform(t testing.TB, o drive.Options) (*metrics.Summary, []*record.Record) {
	t.Helper()
	client, err := drive.Open(t.Context(), o, drive.Setup{})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	var all []*record.Record
	figures := metrics.New(client.Header, o.Figures)
	for range o.Workload.Requests {
		r, err := client.NewUser().Do(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, r)
		r.Truncate()
		figures.Add(r)
	}
	figures.End(client.End())
	return figures.Summary(), all
}

func answering(answer func(w http.ResponseWriter, r *openAIRequest)) *openAIServer {
	return &openAIServer{Intercept: func(w http.ResponseWriter, r *openAIRequest) bool {
		answer(w, r)
		return true
	}}
}

func eventStream(messages ...string) string {
	return "data: " + strings.Join(messages, "\n\ndata: ") + "\n\n"
}

func TestWhatCountsAsAToken(t *testing.T) {
	delta := func(fields string) string { return `{"choices":[{"delta":{` + fields + `},"finish_reason":null}]}` }
	counted := func(text string, n int) string {
		return fmt.Sprintf(`{"choices":[{"text":%q}],"usage":{"prompt_tokens":8,"completion_tokens":%d}}`, text, n)
	}
	const usage, done = `{"choices":[],"usage":{"prompt_tokens":8,"completion_tokens":4}}`, "[DONE]"
	for _, c := range []struct {
		name, body string
		events     []int // each one's count, or 0
		output     int   // -1 if unknown
	}{
		{"role only", eventStream(delta(`"role":"assistant","content":""`), delta(`"content":"a"`), delta(`"content":null`), usage, done), []int{0}, 4},
		{"role with text", eventStream(delta(`"role":"assistant","content":"a"`), usage, done), []int{0}, 4},
		{"reasoning", eventStream(delta(`"reasoning":"a","reasoning_content":"a"`), delta(`"reasoning_content":"b"`), usage, done), []int{0, 0}, 4},
		{"tool call", eventStream(delta(`"tool_calls":[]`), delta(`"tool_calls":[{"index":0}]`), usage, done), []int{0}, 4},
		{"several in an event", eventStream(counted("abc", 3), counted("d", 4), usage, done), []int{3, 1}, 4},
		{"a token without text", eventStream(counted("", 1), counted("b", 2), counted("", 4), counted("held back", 4), done), []int{1, 1, 2}, 4},
		{"total on the last event", eventStream(`{"choices":[{"text":"a"}]}`, counted("", 4), done), []int{0}, 4},
		{"a count that stands still", eventStream(counted("a", 1), counted("b", 1), counted("c", 1), usage, done), []int{0, 0, 0}, 4},
		{"no count", eventStream(delta(`"content":"a"`), delta(`"content":"b"`), done), []int{0, 0}, -1},
		{"placeholder count", eventStream(counted("a", 0), done), []int{0}, -1},
		{"finish without DONE", eventStream(`{"choices":[{"text":"a","finish_reason":"stop"}],"error":null}`, usage), []int{0}, 4},
		{"no last blank line", eventStream(counted("a", 4)) + "data: [DONE]", []int{4}, 4},
		{"data over two lines", eventStream("{\"choices\":\ndata: [{\"text\":\"a\"}]}", usage, done), []int{0}, 4},
	} {
		_, all := perform(t, smallJob(t, answering(func(w http.ResponseWriter, _ *openAIRequest) { fmt.Fprint(w, c.body) })))
		var events []int
		for _, e := range all[0].Events {
			events = append(events, e.Tokens)
		}
		if r := all[0]; r.Cause != "" || !slices.Equal(events, c.events) || r.OutputTokens.Or(-1) != c.output {
			t.Errorf("%s: got %+v", c.name, r)
		}
	}
}

func TestTheRequestOnTheWire(t *testing.T) {
	t.Setenv("OPENAI_API_KEY", "sk-secret")
	seen := make(chan *openAIRequest, 1)
	o := smallJob(t, &openAIServer{Done: func(r *openAIRequest) { seen <- r }})
	o.Server.URL += "/v1/"
	o.Server.Header, o.Server.TopK, o.Server.Temperature = []string{"X-Team: a=b", "Host: inner"}, new(5), new(0.7)
	if err := o.Server.ExtraBody.UnmarshalText([]byte(`{"priority": 3, "ignore_eos": null, "stream_options": {"continuous_usage_stats": null}}`)); err != nil {
		t.Fatal(err)
	}
	_, all := perform(t, o)
	r := <-seen
	var got, want map[string]any
	_ = json.Unmarshal(r.JSON, &got)
	_ = json.Unmarshal([]byte(`{"model": "stand-in", "max_tokens": 4, "stream": true, "stream_options": {"include_usage": true},
		"temperature": 0.7, "top_k": 5, "priority": 3}`), &want)
	ids, _ := got["prompt"].([]any)
	if delete(got, "prompt"); len(ids) != 8 || !reflect.DeepEqual(got, want) {
		t.Errorf("got the body %s", r.JSON)
	}
	if h := r.Header; h.Get("X-Request-Id") != all[0].ID || len(all[0].ID) != 24 || h.Get("X-Team") != "a=b" || h.Get("Authorization") != "Bearer sk-secret" || r.Host != "inner" {
		t.Errorf("got the headers %v for the host %s", h, r.Host)
	}
}

func TestBothAPIsStreamedOrNot(t *testing.T) {
	for _, route := range []string{"", "/v1/chat/completions"} {
		for _, stream := range []bool{true, false} {
			o := smallJob(t, &openAIServer{MaxLength: 10})
			o.Server.URL, o.Server.Stream = o.Server.URL+route, &stream
			s, all := perform(t, o)
			if r := all[0]; r.PromptTokens.Value != 6 || r.OutputTokens.Value != 4 || (len(r.Events) == 4) != stream || r.Finish != "length" ||
				s.Ending.Clipped != 1 || (s.Header.Backend == "openai") != (route == "") {
				t.Errorf("%s, stream %v: got %+v", s.Header.Backend, stream, r)
			}
		}
	}
}

func TestWhatTheServerListsIsUsedIfItListsAnything(t *testing.T) {
	for list, want := range map[string]string{
		"": "<nil> 8",
		`{"data":[{"id":"m","owned_by":"vllm","max_model_len":11}]}`:   "m 7",
		`{"data":[{"id":"m","owned_by":"sglang","max_model_len":11}]}`: "m 5",
		`{"data":[{"id":"m","meta":{"n_ctx":11}}]}`:                    "m 6",
	} {
		seen, routes := make(chan *openAIRequest, 1), http.NewServeMux()
		routes.Handle("POST /", &openAIServer{Done: func(r *openAIRequest) { seen <- r }})
		if list != "" {
			routes.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, list) })
		}
		if s, _ := perform(t, smallJob(t, routes)); s.Completed != 1 {
			t.Fatalf("%s: got %+v", list, s.Failures)
		}
		r, body := <-seen, map[string]any{}
		_ = json.Unmarshal(r.JSON, &body)
		if fmt.Sprintf("%v %d", body["model"], r.PromptTokens()) != want {
			t.Errorf("%s: sent %s, want the model and prompt length %s", list, r.JSON, want)
		}
	}
}

// The truth is when the stand-in read the request and wrote each token.
func BenchmarkTimingError(b *testing.B) {
	const requests = 21
	var firsts, gaps []time.Duration
	seen := make(chan *openAIRequest, requests)
	o := smallJob(b, &openAIServer{FirstToken: 15 * time.Millisecond, Gap: 5 * time.Millisecond, Done: func(r *openAIRequest) { seen <- r }})
	o.Server.Backend, o.Workload.Requests, o.Workload.Concurrency = "openai-chat", requests, 1
	for b.Loop() {
		_, all := perform(b, o)
		truths := map[string]*openAIRequest{}
		for range all {
			r := <-seen
			truths[r.Header.Get("X-Request-Id")] = r
		}
		for _, r := range all {
			truth := truths[r.ID]
			first := r.TTFT().Value
			firsts = append(firsts, (first - truth.Written[0].Sub(truth.Received)).Abs())
			for i := 1; i < len(r.Events); i++ {
				gaps = append(gaps, (r.Events[i].At - r.Events[i-1].At - truth.Written[i].Sub(truth.Written[i-1])).Abs())
			}
		}
	}
	for name, all := range map[string][]time.Duration{"ttft": firsts, "gap": gaps} {
		slices.Sort(all)
		median := metrics.Milliseconds(all[len(all)/2])
		if b.ReportMetric(median, name+"-error-ms"); median >= 1 {
			b.Errorf("the median error of %s is %g ms", name, median)
		}
	}
}
