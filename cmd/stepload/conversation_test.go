package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/samber/lo"
)

// column returns one key of each object in a list of the JSON.
func (i invocation) column(t *testing.T, list, key string) string {
	t.Helper()
	var all map[string]json.RawMessage
	var objects []map[string]any
	if json.Unmarshal([]byte(i.stdout), &all) != nil || json.Unmarshal(all[list], &objects) != nil {
		t.Fatalf("no list %s in %s%s", list, i.stdout, i.stderr)
	}
	var values []string
	for _, object := range objects {
		values = append(values, fmt.Sprint(object[key]))
	}
	return strings.Join(values, " ")
}

func (i invocation) expectColumn(t *testing.T, list, key, want string) {
	t.Helper()
	if got := i.column(t, list, key); got != want {
		t.Errorf("%s of %s: got %s, want %s\n%s", key, list, got, want, i.stderr)
	}
}

func runLine(t *testing.T, line string) invocation {
	return invoke(t.Context(), strings.Fields("run --json --no-files "+line)...)
}

func TestATurnCarriesTheRealReply(t *testing.T) {
	var mu sync.Mutex
	var bodies []string
	server := httptest.NewServer(&openAIServer{Intercept: func(w http.ResponseWriter, r *openAIRequest) bool {
		mu.Lock()
		defer mu.Unlock()
		bodies = append(bodies, string(r.JSON))
		piece := lo.Ternary(len(r.Messages) == 0, `"text":"reply \"%d\""`, `"delta":{"reasoning":"hmm","content":"reply \"%d\""}`)
		fmt.Fprintf(w, `data: {"choices":[{`+piece+`,"finish_reason":"stop"}]}`+"\n\n", len(bodies))
		return true
	}})
	defer server.Close()
	runLine(t, "--turns 3 -n 3 --prompt-tokens 1 --backend openai-chat --url "+server.URL).expect(t, 0, map[string]any{"conversations": 1})
	runLine(t, "--turns 2 -n 2 --prompt-tokens 1 --url "+server.URL).expect(t, 0, map[string]any{"completed": 2})

	var asked [5]struct {
		Prompt   string
		Messages []struct{ Role, Content string }
	}
	for i, body := range bodies {
		if err := json.Unmarshal([]byte(body), &asked[i]); err != nil {
			t.Fatal(err)
		}
	}
	first, second, third := asked[0].Messages[0].Content, asked[1].Messages[2].Content, asked[2].Messages[4].Content
	want := fmt.Sprintf(`[{user %s} {assistant reply "1"} {user %s} {assistant reply "2"} {user %s}]`, first, second, third)
	if got := fmt.Sprint(asked[2].Messages); got != want || !strings.HasPrefix(asked[4].Prompt, asked[3].Prompt+`reply "4" `) {
		t.Errorf("got %s and %q", got, asked[4].Prompt)
	}
}

func TestAFailedTurnEndsItsConversation(t *testing.T) {
	// Of two conversations of three turns, the second turn of the first fails, and the second turn of the second.
	result := runAgainst(t.Context(), failingEvery(2, func(*openAIRequest) string { return "no" }), t.TempDir(), "--turns", "3", "-n", "6", "-c", "1")
	result.expect(t, 0, map[string]any{"completed": 2, "failed": 2, "conversations": 2, "abandoned_turns": 2})
	result.expectColumn(t, "by_turn", "failed", "0 2")
	if !strings.Contains(result.stderr, "2 later turns did not get sent") {
		t.Error(result.stderr)
	}
}

// A turn adds 40 tokens and gets 24, so the prompts have 40, 104 and 168. All of the turn before is
// cached but for its last token, in whole blocks of 16: 63 gives 48, and 127 gives 112.
func TestTheClientTheServerAndTheSimulatorAgreeOnCachedTokens(t *testing.T) {
	const hardware, load = "-m llama-3.1-8b -d h100-sxm", " --turns 3 -n 6 --prompt-tokens 40 --output-tokens 24"
	url, out := emulator(t, strings.Fields(hardware)...), t.TempDir()
	measured := invoke(t.Context(), append(strings.Fields("run --json --server-metrics --url "+url+load), "--out", out)...)
	simulated := invoke(t.Context(), strings.Fields("simulate --json --no-files "+hardware+load)...)
	for _, result := range []invocation{measured, simulated} {
		result.expectColumn(t, "by_turn", "mean_input_tokens", "40 104 168")
		result.expectColumn(t, "by_turn", "mean_cached_tokens", "0 48 112")
	}
	want := map[string]any{"server_input_tokens": 624, "server_cached_tokens": 320, "server_output_tokens": 144, "server_preemptions": 0}
	measured.expect(t, 0, want)
	invoke(t.Context(), "report", "--json", out).expect(t, 0, want)
	page, _ := os.ReadFile(filepath.Join(out, "report.html"))
	samples, _ := os.ReadFile(filepath.Join(out, "server-metrics.csv"))
	if strings.Contains(measured.stderr, "someone else") || !strings.Contains(string(page), "By turn") || strings.Count(string(samples), "\n") < 3 {
		t.Errorf("got %s%s", measured.stderr, samples)
	}
}

func TestTheEmulatorCountsEachAcceptedToken(t *testing.T) {
	url := emulator(t, strings.Fields("-m llama-3.1-8b -d h100-sxm --speculative 3,acceptance=1")...)
	result := runLine(t, "--server-metrics -n 2 --prompt-tokens 8 --output-tokens 21 --url "+url)
	result.expect(t, 0, map[string]any{"server_input_tokens": 16, "server_output_tokens": 42, "server_acceptance_pct": 100})
}

func TestAnotherUserOfTheServerIsNoticed(t *testing.T) {
	standIn := &openAIServer{}
	mux := http.NewServeMux()
	mux.Handle("/", standIn)
	mux.HandleFunc("/metrics", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "sglang:generation_tokens_total %d\n", 1000+2*standIn.Tokens.Load())
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	result := runLine(t, "--server-metrics -n 3 --output-tokens 4 --url "+server.URL)
	result.expect(t, 0, map[string]any{"server_output_tokens": 24, "total_output_tokens": 12, "server_input_tokens": nil})
	if !strings.Contains(result.stderr, "someone else may be using the server") {
		t.Error(result.stderr)
	}
}
