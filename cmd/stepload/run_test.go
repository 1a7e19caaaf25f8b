package main

import (
	"bytes"
	"context"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"image/png"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"stepcheck/cmd/internal/cli"
)

// An invocation is a command that has ended.
type invocation struct {
	status         int
	stdout, stderr string
}

func invoke(ctx context.Context, args ...string) invocation {
	var stdout, stderr bytes.Buffer
	status := program().Run(ctx, &cli.Env{Args: append([]string{"stepload"}, args...), Stdout: &stdout, Stderr: &stderr})
	return invocation{status, stdout.String(), stderr.String()}
}

// expect checks the exit status and keys of the JSON; a nil value must be absent or null.
func (i invocation) expect(t *testing.T, status int, want map[string]any) {
	t.Helper()
	var got map[string]any
	if err := json.Unmarshal([]byte(i.stdout), &got); err != nil || i.status != status {
		t.Fatalf("exit status %d, want %d; %v\n%s%s", i.status, status, err, i.stdout, i.stderr)
	}
	for key, value := range want {
		if fmt.Sprint(got[key]) != fmt.Sprint(value) {
			t.Errorf("%s = %v, want %v\n%s", key, got[key], value, i.stderr)
		}
	}
}

// runAgainst runs a small workload against the stand-in.
func runAgainst(ctx context.Context, standIn *openAIServer, out string, more ...string) invocation {
	server := httptest.NewServer(standIn)
	defer server.Close()
	return invoke(ctx, append([]string{"run", "--url", server.URL, "--prompt-tokens", "8", "--output-tokens", "4", "--json", "--out", out}, more...)...)
}

// failingEvery answers every nth request with status 500 and the message.
func failingEvery(n int64, message func(*openAIRequest) string) *openAIServer {
	var seen atomic.Int64
	return &openAIServer{Intercept: func(w http.ResponseWriter, r *openAIRequest) bool {
		fails := seen.Add(1)%n == 0
		if fails {
			http.Error(w, message(r), http.StatusInternalServerError)
		}
		return fails
	}}
}

func folderContents(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var data []byte
			data, err = os.ReadFile(filepath.Join(dir, name))
			files[name] = string(data)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func TestReportRebuildsWhatRunWrote(t *testing.T) {
	out, again := t.TempDir(), t.TempDir()
	ran := runAgainst(t.Context(), &openAIServer{Gap: time.Millisecond}, out,
		"--requests", "20", "--rate", "500", "--concurrency", "2", "--warmup", "3", "--objective", "e2el=1m", "--metadata", "gpu=none", "--label", "=1+1")
	ran.expect(t, 0, map[string]any{"completed": 20, "failed": 0, "num_prompts": 20, "warmup_requests": 3, "total_input_tokens": 160, "total_output_tokens": 80,
		"model_id": openAIModel, "request_rate": 500, "max_concurrency": 2, "attainment_pct": 100, "gpu": "none", "simulated": false})
	if rebuilt := invoke(t.Context(), "report", out, "--json", "--out", again); rebuilt.stdout != ran.stdout {
		t.Errorf("run printed\n%s\nand report\n%s%s", ran.stdout, rebuilt.stdout, rebuilt.stderr)
	}
	files, rebuilt := folderContents(t, out), folderContents(t, again)
	for _, name := range []string{"summary.json", "summary.csv", "requests.csv", "plots/ttft.png", "plots/tpot.png", "plots/e2el.png", "plots/requests.png", "plots/throughput.png"} {
		if files[name] == "" || files[name] != rebuilt[name] {
			t.Errorf("%s is missing, or differs when rebuilt", name)
		}
	}
	if _, err := png.Decode(strings.NewReader(files["plots/requests.png"])); err != nil {
		t.Error(err)
	}
	if rows, err := csv.NewReader(strings.NewReader(files["requests.csv"])).ReadAll(); err != nil || len(rows) != 21 || !strings.Contains(files["summary.csv"], ",'=1+1,") {
		t.Errorf("%d rows, %v\n%s", len(rows), err, files["summary.csv"])
	}
}

func TestRunExitStatus(t *testing.T) {
	broken := func(*openAIRequest) string { return "broken" }
	for flags, status := range map[string]int{"": 0, "--fail-on-error": 1, "--objective e2el=1m --attainment 75": 0, "--objective e2el=1m --attainment 76": 1} {
		runAgainst(t.Context(), failingEvery(4, broken), "", append(strings.Fields(flags), "-n", "8", "--no-files")...).
			expect(t, status, map[string]any{"completed": 6, "failures": "[map[cause:http_500 count:2 example:HTTP 500: broken]]"})
	}
}

func TestAFailedRunLeavesTheEarlierResults(t *testing.T) {
	out := t.TempDir()
	runAgainst(t.Context(), &openAIServer{}, out, "-n", "2").expect(t, 0, nil)
	runAgainst(t.Context(), &openAIServer{}, out, "-n", "3", "--no-stream").expect(t, 0, map[string]any{"mean_ttft_ms": nil})
	before := folderContents(t, out)
	if before["plots/ttft.png"] != "" {
		t.Error("a plot of the first run is still there")
	}
	runAgainst(t.Context(), failingEvery(1, func(*openAIRequest) string { return "" }), out, "-n", "4").expect(t, 2, map[string]any{"failed": 4})
	after := folderContents(t, out)
	for name, text := range before {
		if after[name] != text && !strings.HasPrefix(name, ".") { // the manifest lists the new records
			t.Errorf("%s has changed", name)
		}
	}
	report := invoke(t.Context(), "report", out, "--json")
	if report.expect(t, 0, map[string]any{"completed": 3}); len(after) != len(before)+1 || !strings.Contains(report.stderr, "holds another run") {
		t.Errorf("the failed run's records should be kept and pointed out: %s", report.stderr)
	}
}

func TestAnInterruptedRunKeepsEverything(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	out := t.TempDir()
	var seen atomic.Int64
	standIn := &openAIServer{Intercept: func(_ http.ResponseWriter, r *openAIRequest) bool {
		if seen.Add(1) <= 5 {
			return false
		}
		// The header and five records are on disk while the run is still going.
		for data := []byte(nil); bytes.Count(data, []byte("\n")) < 6; time.Sleep(time.Millisecond) {
			data, _ = os.ReadFile(filepath.Join(out, "requests.jsonl"))
		}
		interrupt()
		<-r.Context().Done()
		return true
	}}
	want := map[string]any{"completed": 5, "failed": 0, "interrupted_requests": 1, "interrupted": true}
	runAgainst(ctx, standIn, out, "--concurrency", "1", "--duration", "1h", "--fail-on-error").expect(t, 0, want)
	invoke(t.Context(), "report", out, "--json").expect(t, 0, want)
}

func TestSecretsAreInNoFileOrMessage(t *testing.T) {
	t.Setenv("MY_KEY", "sk-hush1")
	out := t.TempDir()
	server := httptest.NewServer(failingEvery(2, func(r *openAIRequest) string {
		return "bad key " + r.Header.Get("Authorization") + " " + r.Header.Get("X-Api-Key") + " " + r.URL.RawQuery
	}))
	defer server.Close()
	ran := invoke(t.Context(), "run", "--url", server.URL+"?api_key=hush2", "-n", "2", "--api-key-env", "MY_KEY", "-H", "X-Api-Key: hush3", "--out", out, "--fail-on-error")
	files := folderContents(t, out)
	files["output"] = ran.stdout + ran.stderr
	for name, text := range files {
		if strings.Contains(text, "hush") && !strings.HasSuffix(name, ".png") {
			t.Errorf("%s has a secret:\n%s", name, text)
		}
	}
	if !strings.Contains(ran.stderr, "bad key Bearer [hidden] [hidden] api_key=[hidden]") {
		t.Errorf("got %s", ran.stderr)
	}
}

func TestTheProfilerTracesAStretchInsideTheRun(t *testing.T) {
	var mu sync.Mutex
	var calls []string
	mux := http.NewServeMux()
	var awaited string // the twentieth request is answered only after this call
	mux.Handle("/v1/", &openAIServer{Intercept: func(http.ResponseWriter, *openAIRequest) bool {
		for ; ; time.Sleep(time.Millisecond) {
			mu.Lock()
			held := len(calls) >= 20 && !slices.Contains(calls, awaited)
			mu.Unlock()
			if !held {
				return false
			}
		}
	}})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			mu.Lock()
			calls = append(calls, r.URL.Path)
			mu.Unlock()
		}
		mux.ServeHTTP(w, r)
	}))
	defer server.Close()
	run := func(more ...string) invocation {
		calls = nil
		return invoke(t.Context(), append([]string{"run", "--url", server.URL, "--concurrency", "1", "-n", "30", "--no-files", "--json", "--profile"}, more...)...)
	}
	if got := run(); got.status != 2 || !strings.Contains(got.stderr, "--profiler-config") || len(calls) > 0 {
		t.Errorf("a server without a profiler was sent %v: %+v", calls, got)
	}
	mux.HandleFunc("POST /start_profile", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /stop_profile", func(http.ResponseWriter, *http.Request) {})
	for length, last := range map[string]string{"1ms": "/v1/completions", "1h": "/stop_profile"} {
		mu.Lock()
		awaited = map[string]string{"1ms": "/stop_profile", "1h": "/start_profile"}[length]
		mu.Unlock()
		got := run("--profile-for", length)
		start, stop := slices.Index(calls, "/start_profile"), slices.Index(calls, "/stop_profile")
		if got.status != 0 || start < 9 || stop < start || len(calls) != 32 || calls[31] != last || !strings.Contains(got.stdout, `"profiled"`) {
			t.Errorf("for %s: got %v\n%s", length, calls, got.stderr)
		}
	}
}

// No request is sent after a third of the time, since the first is answered only when the profiler has started.
func TestTheProfilerStartsByTheClock(t *testing.T) {
	started, mux := make(chan struct{}), http.NewServeMux()
	mux.HandleFunc("POST /start_profile", func(http.ResponseWriter, *http.Request) { close(started) })
	mux.HandleFunc("POST /stop_profile", func(http.ResponseWriter, *http.Request) {})
	mux.Handle("/v1/", &openAIServer{Intercept: func(_ http.ResponseWriter, r *openAIRequest) bool {
		select {
		case <-started:
		case <-r.Context().Done():
		}
		return false
	}})
	server := httptest.NewServer(mux)
	defer server.Close()
	result := runLine(t, "--profile -c 1 --duration 90ms --timeout 1m --url "+server.URL)
	if kinds := result.column(t, "warnings", "kind"); result.status != 0 || !strings.Contains(kinds, "profiled") {
		t.Errorf("got %s\n%s", kinds, result.stderr)
	}
}
