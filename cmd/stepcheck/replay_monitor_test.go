package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report/replay"
	"stepcheck/testdata/need"
)

// part returns a recorder's file of 200 equal steps.
func part(ms float64) string {
	return `{"schema":"stepcheck.steps/1","model":"llama-3.1-8b","device":"h100-sxm"}` + "\n" +
		strings.Repeat(fmt.Sprintf(`{"context":[512],"tokens":[1],"time_ms":%g}`+"\n", ms), 200)
}

func freeAddress(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	mustWork(t, err)
	mustWork(t, listener.Close())
	return listener.Addr().String()
}

// await fetches a page until it has the text.
func await(t *testing.T, address, text string) string {
	t.Helper()
	var page []byte
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address, nil)
		mustWork(t, err)
		reply, err := http.DefaultClient.Do(request)
		if err != nil {
			continue
		}
		page, _ = io.ReadAll(reply.Body)
		mustWork(t, reply.Body.Close())
		if bytes.Contains(page, []byte(text)) {
			return string(page)
		}
	}
	t.Fatalf("no %s in\n%s", text, page)
	return ""
}

func awaitMetrics(t *testing.T, address, line string) string {
	t.Helper()
	return await(t, "http://"+address+"/metrics", line+"\n")
}

func efficiencyOf(t *testing.T, page, log string) float64 {
	t.Helper()
	match := regexp.MustCompile(`stepcheck_efficiency{engine="0",log="` + log + `"} (\S+)`).FindStringSubmatch(page)
	if match == nil {
		t.Fatalf("no efficiency of %s in\n%s", log, page)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	mustWork(t, err)
	return value
}

func TestFollowAFolderForPrometheus(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a process cannot be sent Ctrl-C")
	}
	address, dir := freeAddress(t), t.TempDir()
	write := func(name, text string) { mustWork(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666)) }
	write("a.jsonl", part(10))
	write("recorder.py", "not a log")

	var stdout bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "stepcheck", "replay", ".", "--follow", "--window", "2s", "--prometheus", address, "--json")
	cmd.Dir, cmd.Stdout = dir, &stdout
	mustWork(t, cmd.Start())
	healthy := efficiencyOf(t, awaitMetrics(t, address, `stepcheck_steps_total{engine="0",log="a"} 200`), "a")

	// A second server starts. The first rotates its log twice, deletes the oldest part, and slows down.
	write("b.jsonl", part(10))
	write("a.p000001.jsonl", part(10.5))
	write("a.p000002.jsonl", part(14))
	mustWork(t, os.Remove(filepath.Join(dir, "a.jsonl")))
	awaitMetrics(t, address, `stepcheck_steps_total{engine="0",log="b"} 200`)
	page := awaitMetrics(t, address, `stepcheck_steps_total{engine="0",log="a"} 600`)
	if a, b := efficiencyOf(t, page, "a"), efficiencyOf(t, page, "b"); math.Abs(healthy/a-1.4) > 1e-9 || math.Abs(healthy/b-1) > 1e-9 {
		t.Errorf("efficiency went from %g to %g, and b's is %g", healthy, a, b)
	}
	if !strings.Contains(page, `stepcheck_finding_seconds{engine="0",kind="slow_engine",log="a"}`) {
		t.Errorf("a is not found slow:\n%s", page)
	}

	mustWork(t, cmd.Process.Signal(os.Interrupt))
	mustWork(t, cmd.Wait())
	var overview struct{ Runs []struct{ Steps int } }
	mustWork(t, json.Unmarshal(stdout.Bytes(), &overview))
	if fmt.Sprint(overview.Runs) != "[{143} {200}]" { // 2 s of 14 ms steps, and of 10 ms ones
		t.Errorf("the windows hold %v steps", overview.Runs)
	}
	if _, err := os.Stat(filepath.Join(dir, "stepcheck-report")); err == nil {
		t.Error("a monitor wrote files that were not asked for")
	}
}

func TestALogsGaugesOutlastItsReading(t *testing.T) {
	m := &monitor{logs: map[string]*watchedLog{}}
	builder, err := replay.New(replay.Options{Window: time.Minute})
	mustWork(t, err)
	log := m.Watch("a", builder)
	step := model.Step{Seconds: 0.010, Batch: model.Batch{{Context: 512, Tokens: 1}}, Source: model.Position{Line: 1}}
	mustWork(t, log.Add(&projector.Result{Step: step, Estimate: model.Estimate{Seconds: 0.008}}))
	log.Release()

	registry := prometheus.NewRegistry()
	registry.MustRegister(m)
	server, err := cli.ServeMetrics(freeAddress(t), registry)
	mustWork(t, err)
	defer server.Close()
	page := awaitMetrics(t, server.Addr, `stepcheck_steps_total{engine="0",log="a"} 1`)
	if got := efficiencyOf(t, page, "a"); math.Abs(got-0.8) > 1e-9 {
		t.Errorf("8 ms projected for 10 ms gives an efficiency of %g", got)
	}
}

// start runs a server until the test ends.
func start(t *testing.T, dir, program string, args ...string) {
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir = dir
	mustWork(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // it is killed
}

func TestPrometheusAlertsOnASlowdown(t *testing.T) {
	need.Time(t)
	prometheus := need.Program(t, "prometheus")
	t.Parallel()
	promtool := func(input string, args ...string) {
		cmd := exec.CommandContext(t.Context(), need.Program(t, "promtool"), args...)
		cmd.Stdin = strings.NewReader(input)
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Errorf("promtool %v: %v\n%s", args, err, output)
		}
	}
	rulesFile := filepath.Join(need.Root(t), "docs", "alerts.yml")
	promtool("", "check", "rules", rulesFile)
	promtool("", "test", "rules", filepath.Join("testdata", "alerts_test.yml"))

	// promtool has tested how long the rules wait, so here they fire at once.
	rules, err := os.ReadFile(rulesFile)
	mustWork(t, err)
	metrics, api, dir := freeAddress(t), freeAddress(t), t.TempDir()
	write := func(name, text string) { mustWork(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666)) }
	write("alerts.yml", strings.ReplaceAll(string(rules), "for: 2m", "for: 0s"))
	write("prometheus.yml", `{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [alerts.yml],
		scrape_configs: [{job_name: stepcheck, static_configs: [{targets: ["`+metrics+`"]}]}]}`)
	write("steady.jsonl", part(10))
	write("slowing.jsonl", part(10))
	start(t, dir, "stepcheck", "replay", ".", "--follow", "--window", "2s", "--prometheus", metrics)
	start(t, dir, prometheus, "--config.file", "prometheus.yml", "--storage.tsdb.path", "data", "--web.listen-address", api)
	await(t, "http://"+api+"/api/v1/query?query="+url.QueryEscape(`count_over_time(stepcheck_efficiency{log="slowing"}[1h]) > 2`), `"value"`)

	write("steady.p000001.jsonl", part(10))
	write("slowing.p000001.jsonl", part(14))
	alerts := await(t, "http://"+api+"/api/v1/alerts", "Engine 0 of slowing runs at 71.43% of its usual speed.")
	if !strings.Contains(alerts, `"firing"`) || strings.Contains(alerts, "steady") {
		t.Errorf("the alerts are %s", alerts)
	}
	promtool(awaitMetrics(t, metrics, `stepcheck_steps_total{engine="0",log="steady"} 400`), "check", "metrics")
}
