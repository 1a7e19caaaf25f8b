package main

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/samber/lo"
)

// row returns a line of Locust's own statistics.
func (r *locustRig) row(name string) map[string]float64 {
	var page struct{ Stats []json.RawMessage }
	_ = json.Unmarshal(r.fetch(r.web+"/stats/requests", ""), &page)
	for _, row := range page.Stats {
		if strings.Contains(string(row), strconv.Quote(name)) {
			return numbersIn(r, row)
		}
	}
	return nil
}

// latest returns the path of the latest test's file or folder.
func (r *locustRig) latest(pattern string) string {
	r.Helper()
	paths, _ := filepath.Glob(filepath.Join(r.dir, pattern))
	if len(paths) == 0 {
		r.Fatalf("there is no %s", pattern)
	}
	return slices.Max(paths)
}

// checkFiles compares the latest test's CSV and its merged records with the server's count.
func (r *locustRig) checkFiles(want rigTotals, workers float64) (merged map[string]float64) {
	r.Helper()
	text, _ := os.ReadFile(r.latest("metrics-*.csv"))
	rows, err := csv.NewReader(strings.NewReader(string(text))).ReadAll()
	if err != nil || strings.Join(rows[0], ",") != "success,total_request_time,time_to_first_token,input_tokens,output_tokens" {
		r.Fatalf("%v in %.200s", err, text)
	}
	var sums [5]float64
	for _, row := range rows[1:] {
		for i := range sums {
			value, _ := strconv.ParseFloat(row[i], 64)
			sums[i] += value
		}
	}
	merged = steploadNumbers(r, "report", r.latest("stepload-workers/*"))
	inCSV, inRecords := rigTotals{sums[0], sums[3], sums[4]}, rigTotals{merged["completed"], merged["total_input_tokens"], merged["total_output_tokens"]}
	if want[0] == 0 || inCSV != want || inRecords != want || merged["runs"] != workers {
		r.Fatalf("the server counted %v, the CSV has %v, and the records of %g workers have %v", want, inCSV, merged["runs"], inRecords)
	}
	if seconds := sums[1] / sums[0]; math.Abs(seconds*1e3-merged["mean_e2el_ms"]) > 0.01 {
		r.Errorf("a request takes %g s in the CSV, and %g ms in the records", seconds, merged["mean_e2el_ms"])
	}
	return merged
}

// checkTotals also compares what the master shows.
func (r *locustRig) checkTotals(want rigTotals, charted string) {
	r.Helper()
	merged, shown := r.checkFiles(want, 2), r.shown()
	r.Logf("requests, prompt tokens, output tokens: %v", want)
	if got := (rigTotals{shown["success-count"], shown["total-tokens-sent"], shown["total-tokens-received"]}); got != want {
		r.Errorf("the server counted %v, and the master %v", want, got)
	}
	for key, value := range map[string]float64{
		"average-tokens-sent": want[1] / want[0], "average-tokens-received": want[2] / want[0],
		"average-test-time": merged["mean_e2el_ms"] / 1e3, "average-time-to-first-token": merged["mean_ttft_ms"] / 1e3,
	} {
		if math.Abs(shown[key]-value) > 1e-5 {
			r.Errorf("%s is %g, want %g", key, shown[key], value)
		}
	}
	for name, figure := range map[string]string{"Aggregated": charted, "latency": "mean_e2el_ms", "time to first token": "mean_ttft_ms"} {
		r.until(func() string { // Locust caches the page
			if row := r.row(name); row["num_requests"] != want[0] || math.Abs(row["avg_response_time"]-merged[figure]) > 0.01 {
				return fmt.Sprintf("the row %q is %v, want %g requests of %g ms", name, row, want[0], merged[figure])
			}
			return ""
		})
	}
}

// awaitRecords waits until so many workers have a finished request in the last of so many tests.
func (r *locustRig) awaitRecords(tests, workers int) {
	r.Helper()
	r.until(func() string {
		if folders, _ := filepath.Glob(filepath.Join(r.dir, "stepload-workers/*")); len(folders) < tests {
			return fmt.Sprintf("test %d has not begun", tests)
		}
		files, _ := filepath.Glob(filepath.Join(r.latest("stepload-workers/*"), "*", "requests.jsonl"))
		files = slices.DeleteFunc(files, func(file string) bool {
			text, _ := os.ReadFile(file)
			return !strings.Contains(string(text), `"finish":"length"`)
		})
		if len(files) < workers {
			return fmt.Sprintf("only %v have a request", files)
		}
		return ""
	})
}

// These mostly wait for Locust's timers, so they run all at once, whatever -parallel allows.
func TestLocust(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	for name, scenario := range map[string]func(*locustRig){
		"totals": locustCountsAsTheServerDoes, "lost worker": locustLosesAWorker,
		"lost master": locustLosesItsMaster, "faults": locustShowsWhatGoesWrong,
	} {
		running.Go(func() {
			t.Run(name, func(t *testing.T) { scenario(newLocustRig(t, emulator(t, "-m", "llama-3.2-1b", "-d", "l40s"))) })
		})
	}
	running.Wait()
}

func locustCountsAsTheServerDoes(r *locustRig) {
	r.worker(r.port, "--prompt-tokens", "10-50")
	r.worker(r.port, "--prompt-tokens", "10-50")
	r.master([]string{"MAX_OUTPUT_LEN=20"})
	r.await("worker_count", 2, 2)

	r.Log("the number of users goes up and down")
	for _, users := range []float64{2, 6, 3} {
		r.swarm(fmt.Sprint("user_count=", users))
		r.await("user_count", users, users)
	}
	r.awaitRecords(1, 2)
	r.stop()
	first := r.served(rigTotals{})
	r.checkTotals(first, "mean_e2el_ms")
	if first[2] != 20*first[0] {
		r.Errorf("MAX_OUTPUT_LEN was not heeded: %v", first)
	}
	if hits := string(r.fetch(r.server+"/metrics", "")); !strings.Contains(hits, `prefix_cache_hits_total{model_name="llama-3.2-1b",simulated="true"} 0`) {
		r.Errorf("some prompt was sent twice:\n%s", hits)
	}

	r.Log("a second test begins from zero, with the options of the web UI")
	r.swarm("user_count=2&max_output_len=30&chart=first-token")
	r.awaitRecords(2, 2)
	r.await("average-tokens-received", 30, 30)
	r.await("user_count", 2, 2)
	r.stop()
	r.checkTotals(r.served(first), "mean_ttft_ms")
}

func locustLosesAWorker(r *locustRig) {
	relay, cut := r.relay()
	doomed, survivor := r.worker(r.port), r.worker(relay)
	r.master([]string{"MAX_OUTPUT_LEN=20"})
	r.await("worker_count", 2, 2)

	r.Log("a worker that loses its connection carries on")
	r.swarm("user_count=2")
	r.awaitRecords(1, 2)
	cut()
	r.until(func() string {
		if strings.Count(survivor.output(), "joined the master") < 2 {
			return "it has not rejoined"
		}
		return ""
	})
	r.await("worker_count", 2, 2)

	r.Log("a killed worker's records still merge")
	_ = doomed.Process.Kill()
	r.await("worker_count", 1, 1)
	r.stop()
	checkKilledWorker(r)
}

func locustLosesItsMaster(r *locustRig) {
	worker, master := r.worker(r.port, "--turns", "3", "--think", "10ms"), r.master(nil, "--stop-timeout", "0")
	r.await("worker_count", 1, 1)

	r.Log("the report tells of a request that a stop has cut")
	r.swarm("user_count=1&max_output_len=100000")
	r.until(func() string {
		if r.served(rigTotals{})[2] == 0 {
			return "no request has begun"
		}
		return ""
	})
	r.await("user_count", 1, 1)
	r.stop()
	r.until(func() string {
		report, _ := exec.CommandContext(r.Context(), "stepload", "report", r.latest("stepload-workers/*")).CombinedOutput()
		if !strings.Contains(string(report), "leave out 1 request still in flight") {
			return string(report)
		}
		return ""
	})

	r.Log("the worker joins a new master, and ends when that does")
	_ = master.Process.Kill()
	<-master.ended
	r.until(func() string {
		if page := string(r.fetch(r.server+"/metrics", "")); !regexp.MustCompile(`requests_running\S* 0`).MatchString(page) {
			return "the server is still at the request that was cut:\n" + page
		}
		return ""
	})
	before := r.served(rigTotals{})
	master = r.master(nil, "--headless", "--users", "2", "--max_output_len", "100")
	r.until(func() string {
		files, _ := filepath.Glob(filepath.Join(r.latest("stepload-workers/*"), "*", "requests.jsonl"))
		if text, _ := os.ReadFile(lo.FirstOrEmpty(files)); !strings.Contains(string(text), `"turn":2`) || !strings.Contains(master.output(), "All users spawned") {
			return "the ramp is not over, or no conversation has got to its second turn"
		}
		return ""
	})
	_ = master.Process.Signal(syscall.SIGTERM)
	r.awaitExit(master, 0)
	r.awaitExit(worker, 0)
	if merged := r.checkFiles(r.served(before), 1); merged["total_cached_tokens"] == 0 {
		r.Errorf("no turn found its history in the prefix cache: %v", merged)
	}
}

func checkKilledWorker(r *locustRig) {
	test := r.latest("stepload-workers/*")
	files, _ := filepath.Glob(filepath.Join(test, "*", "requests.jsonl"))
	ids, ended := map[string]bool{}, 0
	for _, file := range files {
		text, _ := os.ReadFile(file)
		before := len(ids)
		for line := range strings.Lines(string(text)) {
			var record struct{ ID, Cause string }
			if json.Unmarshal([]byte(line), &record) == nil && record.ID != "" && record.Cause == "" {
				ids[record.ID] = true
			}
		}
		ended += strings.Count(string(text), `{"end":`)
		if len(ids) == before {
			r.Errorf("%s has no request of its own", file)
		}
	}
	merged := steploadNumbers(r, "report", test)
	if ended != len(files)-1 || merged["completed"] != float64(len(ids)) || merged["runs"] != float64(len(files)) {
		r.Errorf("%d of %d files have an end, and hold %d requests; the report has %v", ended, len(files), len(ids), merged)
	}
}

func locustShowsWhatGoesWrong(r *locustRig) {
	r.worker(r.port, "--model", "another")
	r.master([]string{"BACKEND=opnai"})
	r.await("worker_count", 1, 1)
	shows := func(route, text string) {
		r.Helper()
		r.until(func() string {
			if page := string(r.fetch(r.web+route, "")); !strings.Contains(strings.ReplaceAll(page, `": `, `":`), text) {
				return fmt.Sprintf("%s lacks %s: %s", route, text, page)
			}
			return ""
		})
	}
	r.swarm("user_count=1")
	shows("/exceptions", `did you mean \"openai\"`)

	r.swarm("user_count=1&backend=openai-chat")
	shows("/stats/requests", `"http_404: `)
	r.stop()
	failed := steploadFailures(r)
	r.await("failure-count", failed, failed)
	shows("/stats/requests", fmt.Sprintf(`"occurrences":%g`, failed))
	shows("/stats/custom_metrics", `"average-test-time":null`)
}

// steploadFailures counts the failures in the one worker's records.
func steploadFailures(r *locustRig) float64 {
	text, _ := os.ReadFile(r.latest("stepload-workers/*/*/requests.jsonl"))
	return float64(strings.Count(string(text), `"cause":"http_404"`))
}
