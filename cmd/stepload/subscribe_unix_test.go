//go:build unix

package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/testdata/need"
)

// publish starts a publisher on pyzmq and msgspec, and returns the addresses that it has bound.
func publish(t *testing.T, server string, addresses ...string) (bound []string) {
	python := exec.CommandContext(t.Context(), need.Python(t, "zmq", "msgspec"), append([]string{"testdata/fpm_publisher.py", server}, addresses...)...)
	_, inErr := python.StdinPipe()
	out, outErr := python.StdoutPipe()
	if err := cmp.Or(inErr, outErr, python.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = python.Wait() })
	for lines := bufio.NewScanner(out); len(bound) < len(addresses) && lines.Scan(); {
		bound = append(bound, lines.Text())
	}
	return bound
}

// subscribeFor interrupts the command once the growing file has that many steps, and reads them back.
func subscribeFor(t *testing.T, steps int, args ...string) (got []string, run model.Run, stderr string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "steps.jsonl")
	ctx, interrupt := context.WithTimeout(t.Context(), time.Minute)
	go func() {
		defer interrupt()
		for data := []byte{}; ctx.Err() == nil && strings.Count(string(data), "\n") <= steps; data, _ = os.ReadFile(path) {
			time.Sleep(10 * time.Millisecond)
		}
	}()
	result := invoke(ctx, append([]string{"subscribe", "--out", path}, args...)...)
	data, _ := os.ReadFile(path)
	reader, err := parse.NewReader(strings.NewReader(string(data)), parse.Options{})
	if err != nil || result.status != 0 || errors.Is(ctx.Err(), context.DeadlineExceeded) {
		t.Fatalf("%v, %v, status %d\n%s", err, ctx.Err(), result.status, result.stderr)
	}
	for step := new(model.Step); reader.Read(step) == nil; {
		sums := step.Batch.Totals()
		got = append(got, fmt.Sprintf("engine %d: %d new, %d decodes on %d, %.1f ms", step.Engine, sums.PrefillTokens, sums.Decodes, sums.DecodeContext, 1e3*step.Seconds))
	}
	slices.Sort(got)
	return got, reader.Run(), result.stderr
}

// SGLang's sum of 1,002 holds this step's two tokens, and Dynamo's does not.
func TestSubscribeToPyZMQ(t *testing.T) {
	dir, err := os.MkdirTemp("", "fpm") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	got, run, stderr := subscribeFor(t, 6, append(publish(t, "sglang", "ipc://"+dir+"/fpm.0", "ipc://"+dir+"/fpm.1"), "-m", "qwen3-8b")...)
	want := []string{
		"engine 0: 0 new, 2 decodes on 1000, 5.2 ms", "engine 0: 0 new, 2 decodes on 1006, 5.3 ms", "engine 0: 1000 new, 0 decodes on 0, 24.5 ms",
		"engine 1: 0 new, 2 decodes on 1000, 5.2 ms", "engine 1: 0 new, 2 decodes on 1006, 5.3 ms", "engine 1: 1000 new, 0 decodes on 0, 24.5 ms",
	}
	if !slices.Equal(got, want) || !strings.Contains(stderr, "Wrote 6 steps. Dropped on the way: 4.") {
		t.Errorf("got %q\n%s", got, stderr)
	}
	if run.Format != "jsonl" || run.Detail != model.DetailTotals || run.Clock != "device" || run.Skipped != 4 || run.Spec.Model != "qwen3-8b" {
		t.Errorf("the log says %+v", run)
	}

	got, run, _ = subscribeFor(t, 3, publish(t, "dynamo", "tcp://127.0.0.1:*")...)
	if got[0] != "engine 0: 0 new, 2 decodes on 1002, 5.2 ms" || run.Clock != "wall" || run.Skipped != 2 {
		t.Errorf("got %q, %+v", got, run)
	}
}

func TestSubscribePollsTensorRTLLM(t *testing.T) {
	stats := func(iter int) string {
		return fmt.Sprintf(`{"iter": %d, "gpuForwardTimeMS": 5.0,
			"inflightBatchingStats": {"numCtxKvTokens": 0, "numGenRequests": 2, "numGenKvTokens": %d}}`, iter, 1000+2*iter)
	}
	pages := []string{"", "[" + stats(10) + "," + stats(11) + "]", "[" + stats(15) + "]", "[]"}
	var polls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page := pages[min(int(polls.Add(1)), len(pages))-1]
		if page == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, page)
	}))
	defer server.Close()
	got, run, stderr := subscribeFor(t, 3, server.URL)
	if got[2] != "engine 0: 0 new, 2 decodes on 1028, 5.0 ms" || run.Skipped != 3 || !strings.Contains(stderr, "Waiting for") || !strings.Contains(stderr, "on the way: 3.") {
		t.Errorf("got %q, %+v\n%s", got, run, stderr)
	}
}
