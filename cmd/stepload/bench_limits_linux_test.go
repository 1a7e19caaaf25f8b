package main

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// BenchmarkOpenStreams gives the client's peak memory, files and plots included, with
// 10,000 streams of the default lengths. The server sends no token until all are open.
func BenchmarkOpenStreams(b *testing.B) {
	const streams = 10_000
	stepload := buildStepload(b)
	var allOpen sync.WaitGroup
	url := servePinned(b, &openAIServer{Gap: 200 * time.Millisecond, Intercept: func(w http.ResponseWriter, _ *openAIRequest) bool {
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		allOpen.Done()
		allOpen.Wait()
		return false
	}}, false)
	for b.Loop() {
		allOpen.Add(streams)
		c := start(b, nil, stepload, "run", "--url", url, "--requests", strconv.Itoa(streams), "--json", "--fail-on-error")
		c.finish(b)
		b.ReportMetric(c.figure(b, "max_concurrent_requests"), "streams")
		b.ReportMetric(float64(c.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "peak-MiB")
	}
}

const lagRate, lagRequests = 1000, 10_000

// BenchmarkSendLag gives the 99th percentile of the time from schedule to sending, at 1,000
// requests a second with 16 tokens each, beside that of a loop that only sleeps.
func BenchmarkSendLag(b *testing.B) {
	stepload := buildStepload(b)
	url := servePinned(b, &openAIServer{FirstToken: 20 * time.Millisecond, Gap: 10 * time.Millisecond}, false)
	for b.Loop() {
		bare := start(b, nil, self(b), "timer-loop")
		bare.finish(b)
		c := start(b, nil, stepload, "run", "--url", url, "--rate", strconv.Itoa(lagRate), "--arrival", "uniform",
			"--requests", strconv.Itoa(lagRequests), "--output-tokens", "16", "--json", "--fail-on-error")
		c.finish(b)
		ours, floor := c.figure(b, "p99_send_lag_ms"), bare.figure(b, "p99_ms")
		b.ReportMetric(ours, "p99-lag-ms")
		b.ReportMetric(floor, "timer-p99-lag-ms")
		b.ReportMetric(ours-floor, "ms-over-timer")
	}
}

func timerLoop() {
	lags, start := make([]time.Duration, lagRequests), time.Now()
	for i := range lags {
		due := start.Add(time.Duration(i) * time.Second / lagRate)
		time.Sleep(time.Until(due))
		lags[i] = time.Since(due)
	}
	slices.Sort(lags)
	fmt.Printf(`{"p99_ms": %f}`, lags[len(lags)*99/100].Seconds()*1000)
}

// BenchmarkOpenConversations is BenchmarkOpenStreams for conversations: all 10,000 are in
// their second turn at once.
func BenchmarkOpenConversations(b *testing.B) {
	const conversations = 10_000
	stepload := buildStepload(b)
	var allOpen sync.WaitGroup
	var text atomic.Int64
	url := servePinned(b, &openAIServer{Intercept: func(w http.ResponseWriter, r *openAIRequest) bool {
		if len(r.Messages) > 1 {
			text.Add(int64(len(r.JSON)))
			_ = http.NewResponseController(w).Flush()
			allOpen.Done()
			allOpen.Wait()
		}
		return false
	}}, true)
	for b.Loop() {
		allOpen.Add(conversations)
		c := start(b, nil, stepload, "run", "--url", url, "--backend", "openai-chat", "--turns", "2",
			"--requests", strconv.Itoa(2*conversations), "--json", "--fail-on-error")
		c.finish(b)
		b.ReportMetric(float64(text.Swap(0))/(1<<20), "text-MiB")
		b.ReportMetric(float64(c.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "peak-MiB")
	}
}
