package drive

import (
	"encoding/json"
	"fmt"
	"testing"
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
		r, err := parse([]byte(page))
		got := fmt.Sprint(r[kvUsage].Value, r[waiting].Value, r[promptTokens].Value, r[cachedTokens].Value, r[preemptions].Value, r[running].Known, err)
		if want := "0.5 7 2000 64 2 false <nil>"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for _, page := range []string{"go_goroutines 5\n", `[{"iter": 1}]`, "<html>"} {
		if _, err := parse([]byte(page)); err == nil {
			t.Errorf("%q passed", page)
		}
	}
}

// FuzzPage checks that whatever a server shows gives figures that JSON can hold.
func FuzzPage(f *testing.F) {
	f.Add("# TYPE vllm:prompt_tokens_total counter\nvllm:prompt_tokens_total{engine=\"0\"} 1e3\nsglang:token_usage{tp_rank=\"1\"} 0.5\n")
	f.Fuzz(func(t *testing.T, page string) {
		r, _ := parse([]byte(page))
		if _, err := json.Marshal(r); err != nil {
			t.Errorf("%q: %v", page, err)
		}
	})
}
