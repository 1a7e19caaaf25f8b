package parse_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

func TestBothServersNames(t *testing.T) {
	const vllm = `# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{engine="0",model_name="a \"b\", c"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="a \"b\", c"} 0.75
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting{engine="1"} 4.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 4.0
# TYPE vllm:prompt_tokens_total counter
vllm:prompt_tokens_total{engine="0"} 1.5e+03
vllm:prompt_tokens_total{engine="1"} 500.0
vllm:prefix_cache_hits_total{engine="0"} 96.0
vllm:prompt_tokens_cached_total{engine="0"} 64.0
vllm:num_preemptions_total{engine="0"} 2.0
`
	const sglang = `sglang:token_usage{tp_rank="0",pp_rank="0"} 0.5
sglang:num_queue_reqs{tp_rank="0",pp_rank="0",priority=""} 7
sglang:num_queue_reqs{tp_rank="0",pp_rank="0",priority="1"} 5
sglang:num_queue_reqs{tp_rank="1",pp_rank="0",priority=""} 7
sglang:prompt_tokens_total{model_name="m"} 2000
sglang:cached_tokens_total{cache_source="device"} 48
sglang:cached_tokens_total{cache_source="host"} 16
sglang:num_retracted_requests_total{tp_rank="0"} 2
`
	for _, page := range []string{vllm, sglang} {
		p, err := parse.ReadPage([]byte(page))
		if err != nil {
			t.Fatal(err)
		}
		r := p.Counts()
		got := fmt.Sprint(r[parse.KVUsage].Value, r[parse.Waiting].Value, r[parse.PromptTokens].Value, r[parse.CachedTokens].Value, r[parse.Preemptions].Value, r[parse.Running].Known, err)
		if want := "0.5 7 2000 64 2 false <nil>"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for _, page := range []string{"go_goroutines 5\n", `[{"iter": 1}]`, "<html>"} {
		if _, err := parse.ReadPage([]byte(page)); err == nil {
			t.Errorf("%q passed", page)
		}
	}
}

// FuzzPage checks that whatever a server shows gives figures that JSON can hold.
func FuzzPage(f *testing.F) {
	f.Add("# TYPE vllm:prompt_tokens_total counter\nvllm:prompt_tokens_total{engine=\"0\"} 1e3\nsglang:token_usage{tp_rank=\"1\"} 0.5\n")
	f.Add(vllmPage(100, 1, "") + vllmPage(300, 1, ""))
	f.Add(vllmPage(100, 1, " 1000") + vllmPage(300, 2, " 9000"))
	f.Fuzz(func(t *testing.T, page string) {
		var shown []any
		if p, err := parse.ReadPage([]byte(page)); err == nil {
			shown = append(shown, p.Counts())
		}
		reader, err := parse.NewReader(strings.NewReader(page), parse.Options{Format: "metrics"})
		for step := new(model.Step); err == nil && reader.Read(step) == nil; {
			shown = append(shown, step.Window, step.Seconds)
		}
		if _, err := json.Marshal(shown); err != nil {
			t.Errorf("%q: %v", page, err)
		}
	})
}

// vllmPage is that of a server which has run so many steps of 20 ms, each with four decodes.
func vllmPage(steps, start int, stamp string) string {
	return strings.ReplaceAll(fmt.Sprintf(`vllm:num_requests_running{engine="0",model_name="qwen3-8b"} 4
vllm:generation_tokens_total{engine="0"} %[1]d
vllm:generation_tokens_created{engine="0"} %[4]d
vllm:iteration_tokens_total_count{engine="0"} %[2]d
vllm:inter_token_latency_seconds_bucket{engine="0",le="0.01"} 0
vllm:inter_token_latency_seconds_bucket{engine="0",le="0.025"} %[1]d
vllm:inter_token_latency_seconds_bucket{engine="0",le="+Inf"} %[1]d
vllm:inter_token_latency_seconds_count{engine="0"} %[1]d
vllm:inter_token_latency_seconds_sum{engine="0"} %[3]g
`, 4*steps, steps, 0.08*float64(steps), start), "\n", stamp+"\n")
}

func TestSavedPages(t *testing.T) {
	for name, c := range map[string]struct{ pages, want string }{
		"in order":     {vllmPage(100, 1, "") + vllmPage(300, 1, ""), "4.0 s, 800 tokens, 4 a step, [{0.01 0.025 800}]; 0 lost"},
		"out of order": {vllmPage(300, 1, "") + vllmPage(100, 1, ""), "4.0 s, 800 tokens, 4 a step, [{0.01 0.025 800}]; 0 lost"},
		"alone":        {vllmPage(100, 1, ""), "2.0 s, 400 tokens, 4 a step, [{0.01 0.025 400}]; 0 lost"},
		"timed":        {vllmPage(100, 1, " 1000") + vllmPage(300, 1, " 11000"), "10.0 s, 800 tokens, 4 a step, [{0.01 0.025 800}]; 0 lost"},
		"restarted":    {vllmPage(100, 1, "") + vllmPage(300, 2, "") + vllmPage(350, 2, ""), "1.0 s, 200 tokens, 4 a step, [{0.01 0.025 200}]; 1 lost"},
	} {
		reader, err := parse.NewReader(strings.NewReader(c.pages), parse.Options{})
		if err != nil {
			t.Fatal(err)
		}
		got := ""
		for step := new(model.Step); reader.Read(step) == nil; {
			got += fmt.Sprintf("%.1f s, %g tokens, %d a step, %v; ", step.Seconds, step.Window.OutputTokens, len(step.Batch), step.Window.ITL.Buckets)
		}
		if got += fmt.Sprint(reader.Run().Skipped, " lost"); got != c.want || reader.Run().Spec.Model != "qwen3-8b" {
			t.Errorf("%s: got %s of %q, want %s", name, got, reader.Run().Spec.Model, c.want)
		}
	}
}

func TestSGLangsRanksShareTheirCounters(t *testing.T) {
	const page = "sglang:num_running_reqs{dp_rank=\"0\"} 10 %[1]d\nsglang:num_running_reqs{dp_rank=\"1\"} 10 %[1]d\nsglang:generation_tokens_total %[1]d %[1]d\n"
	steps := mustRead(t, fmt.Sprintf(page, 1000)+fmt.Sprintf(page, 11000), parse.Options{}).steps
	if len(steps) != 2 || steps[1].Engine != 1 || len(steps[1].Batch) != 10 || steps[1].Window.OutputTokens != 5000 {
		t.Errorf("got %+v", steps)
	}
}
