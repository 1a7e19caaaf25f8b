package serving_test

import (
	"compress/gzip"
	"encoding/json"
	"os"
	"strconv"
	"testing"

	"stepcheck/projector/serving"
)

// A recording is what vLLM's own scheduler did; testdata/vllm_schedules.py makes them.
type recording struct {
	Limits   serving.Limits
	Requests []struct{ At, Prompt, Output, Group, Shared int }
	Steps    []string
}

func TestSameStepsAsVLLM(t *testing.T) {
	file, err := os.Open("testdata/vllm_schedules.jsonl.gz")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	var sum serving.Counts
	for decoder := json.NewDecoder(unzipped); decoder.More(); {
		var r recording
		if err := decoder.Decode(&r); err != nil {
			t.Fatal(err)
		}
		counts := r.compare(t)
		sum.Steps += counts.Steps
		sum.Preemptions += counts.Preemptions
		sum.CachedTokens += counts.CachedTokens
	}
	t.Logf("%d steps, %d preemptions, %d cached tokens", sum.Steps, sum.Preemptions, sum.CachedTokens)
	if sum.Preemptions == 0 || sum.CachedTokens == 0 {
		t.Error("the recordings must hold preemptions and cache hits")
	}
}

func (r *recording) compare(t *testing.T) serving.Counts {
	t.Helper()
	engine, err := serving.NewEngine(r.Limits, fixed{seconds: 0.01})
	if err != nil {
		t.Fatal(err)
	}
	next := 0
	for n, want := range r.Steps {
		for ; next < len(r.Requests) && r.Requests[next].At <= n; next++ {
			q := r.Requests[next]
			shared := []serving.Part{{Seed: uint64(q.Group), Tokens: q.Shared}}
			if err := engine.Add(&serving.Request{ID: strconv.Itoa(next), Prompt: q.Prompt, Output: q.Output, Shared: shared}); err != nil {
				t.Fatal(err)
			}
		}
		if got := advance(t, engine); got != want {
			t.Errorf("%+v, step %d:\nafter %s\n  got %s\n want %s", r.Limits, n, r.Steps[max(n-1, 0)], got, want)
			break
		}
	}
	return engine.Counts()
}
