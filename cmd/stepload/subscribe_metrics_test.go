package main

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/testdata/need"
)

// trafficOf subscribes, and sums the windows that it wrote.
func trafficOf(ctx context.Context, t *testing.T, args ...string) (traffic model.Traffic, run model.Run, stderr string) {
	t.Helper()
	result := invoke(ctx, append([]string{"subscribe", "--out", "-"}, args...)...)
	reader, err := parse.NewReader(strings.NewReader(result.stdout), parse.Options{})
	if err != nil {
		return traffic, run, result.stderr
	}
	for step := new(model.Step); reader.Read(step) == nil; {
		traffic.Add(step)
	}
	return traffic, reader.Run(), result.stderr
}

// The clients' figures are those of the data's README.
func TestSavedPagesGiveTheClientsTPOT(t *testing.T) {
	for run, want := range map[string]float64{"c16": 7.61e-3, "c64": 17.65e-3} {
		pages := need.Shared(t, "data/stock-logs") + "/rtx4090-" + run
		traffic, _, stderr := trafficOf(t.Context(), t, pages+"-after.prom.gz", pages+"-before.prom.gz")
		if got := traffic.TPOT.Mean(); !(math.Abs(got/want-1) < 0.02) {
			t.Errorf("%s: TPOT is %g, want %g\n%s", run, got, want, stderr)
		}
	}
}

func TestSubscribeNamesTheOptionThatFillsAnEmptyList(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "[]") }))
	defer server.Close()
	if _, _, stderr := trafficOf(t.Context(), t, server.URL, "--duration", "50ms"); !strings.Contains(stderr, "enable_iter_perf_stats") {
		t.Errorf("got %s", stderr)
	}
}

// pastOf returns 400 pages of two replicas, a minute apart, with 600 tokens a minute. The first
// starts again at page 100, and the second is not scraped from page 200 to 229.
func pastOf(start time.Time) string {
	var text strings.Builder
	for _, name := range []string{"vllm:num_requests_running", "vllm:generation_tokens_total"} {
		for replica := range 2 {
			for minute := range 400 {
				value := 600 * minute
				switch {
				case replica == 1 && minute >= 200 && minute < 230:
					continue
				case strings.HasSuffix(name, "running"):
					value = 1
				case replica == 0 && minute >= 100:
					value -= 600 * 100
				}
				fmt.Fprintf(&text, "%s{job=\"past\",instance=\"pod%d\",model_name=\"old\"} %d %d\n", name, replica, value, start.Unix()+60*int64(minute))
			}
		}
	}
	return text.String() + "# EOF\n"
}

// startPrometheus returns the URL of a server that has the past, scrapes the target, and answers only small queries.
func startPrometheus(t *testing.T, target string) string {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"past.txt":       pastOf(time.Now().Add(-12 * time.Hour)),
		"prometheus.yml": `{global: {scrape_interval: 200ms}, scrape_configs: [{job_name: live, static_configs: [{targets: ["` + strings.TrimPrefix(target, "http://") + `"]}]}]}`,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	outputOf(t, need.Program(t, "promtool"), "tsdb", "create-blocks-from", "openmetrics", filepath.Join(dir, "past.txt"), filepath.Join(dir, "data"))
	address := "127.0.0.1:" + reservePort(t)
	server := exec.CommandContext(t.Context(), need.Program(t, "prometheus"), "--config.file", "prometheus.yml", "--storage.tsdb.path", "data",
		"--web.listen-address", address, "--query.max-samples", "900")
	server.Dir = dir
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Wait() }) // it is killed
	return "http://" + address
}

func TestAServersHistoryIsReadBackFromPrometheus(t *testing.T) {
	need.Time(t)
	t.Parallel()
	url := emulator(t, "-m", "llama-3.1-8b", "-d", "h100-sxm")
	prometheus := startPrometheus(t, url)
	// A busy machine misses scrapes, and the history then lacks their requests. So the load goes on until enough are there.
	for end := time.Now().Add(2 * time.Minute); ; {
		invoke(t.Context(), "run", "--url", url, "-n", "4", "--output-tokens", "100", "--no-files")
		traffic, run, stderr := trafficOf(t.Context(), t, "--prometheus", prometheus, "--since", "5m", "--select", "job=live")
		got, want := 1e3*traffic.MeanITL(), serversITL(t, backend.Options{URL: url})
		if traffic.OutputTokens >= 1200 && traffic.ITL.Count <= traffic.OutputTokens && math.Abs(got/want-1) <= 0.1 && run.Simulated {
			break
		} else if time.Now().After(end) {
			t.Fatalf("%g tokens and %g ITLs of %g ms, want 1,200 of %g ms; the log says %+v\n%s", traffic.OutputTokens, traffic.ITL.Count, got, want, run, stderr)
		}
	}

	// Of each replica's 399 minutes, the restart costs one and the gap 31.
	traffic, run, stderr := trafficOf(t.Context(), t, "--prometheus", prometheus, "--since", "1d", "--every", "1m", "--select", `{job="past"}`)
	const minutes = 2*399 - 1 - 31
	if traffic.Windows != minutes || traffic.OutputTokens != 600*minutes || traffic.Seconds != 60*minutes || run.Skipped != 2 || !strings.Contains(stderr, "gap (1), restart (1)") {
		t.Errorf("%d windows, %g tokens, %g s, %d lost; want %d windows\n%s", traffic.Windows, traffic.OutputTokens, traffic.Seconds, run.Skipped, minutes, stderr)
	}
}

// Every second page has 50 more tokens, and the idle windows between are left out. So may one be that a busy machine delays.
func TestSubscribeToMetricsOfTwoReplicas(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var urls []string
	var polls [2]atomic.Int32
	for i := range polls {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, "sglang:generation_tokens_total{model_name=\"qwen3-8b\"} %d\nsglang:num_running_reqs 2\n", 50*(min(polls[i].Add(1), 10)/2))
			if min(polls[0].Load(), polls[1].Load()) >= 10 {
				interrupt()
			}
		}))
		defer server.Close()
		urls = append(urls, server.URL)
	}
	traffic, run, stderr := trafficOf(ctx, t, append(urls, "--every", "100ms", "-d", "h200")...)
	if traffic.OutputTokens != 50*float64(traffic.Windows) || traffic.Windows > 2*5 || traffic.Windows < 2*5 && !strings.Contains(stderr, "gap") || run.Spec.Model != "qwen3-8b" || run.Spec.Device != "h200" || run.Spec.Server != "sglang" {
		t.Errorf("%g tokens in %d windows; the log says %+v\n%s", traffic.OutputTokens, traffic.Windows, run, stderr)
	}
}
