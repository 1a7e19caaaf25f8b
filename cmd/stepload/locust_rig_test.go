package main

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"stepcheck/testdata/need"
)

// A locustRig is a real Locust master, its workers and a server, all on loopback.
type locustRig struct {
	testing.TB
	python, dir string
	server, web string // URLs
	port        string // the master's, for workers
}

func newLocustRig(t testing.TB, server string) *locustRig {
	t.Helper()
	r := &locustRig{TB: t, python: need.Python(t, "locust"), dir: t.TempDir(), server: server}
	r.web, r.port = "http://127.0.0.1:"+reservePort(t), reservePort(t)
	if err := os.WriteFile(filepath.Join(r.dir, "locustfile.py"), outputOf(t, "stepload", "locustfile"), 0o600); err != nil {
		t.Fatal(err)
	}
	return r
}

func listenOnLoopback(t testing.TB) (listener net.Listener, port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return listener, port
}

// reservePort returns a port for a program that is slow to bind it. It is below those that the
// system and a sweep hand out, and no other test of this process gets it.
func reservePort(t testing.TB) string {
	for range 100 {
		port := strconv.Itoa(10_000 + (97*os.Getpid()+int(portsReserved.Add(1)))%10_000)
		if listener, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil && listener.Close() == nil {
			return port
		}
	}
	t.Fatal("no port is free")
	return ""
}

var portsReserved atomic.Int32

// A rigProcess runs in the rig's folder until the test ends.
type rigProcess struct {
	*exec.Cmd
	log   string
	ended chan struct{}
}

func (r *locustRig) start(env []string, program string, args ...string) *rigProcess {
	log, err := os.CreateTemp(r.dir, "*.log")
	if err != nil {
		r.Fatal(err)
	}
	defer log.Close()
	p := &rigProcess{exec.CommandContext(r.Context(), program, args...), log.Name(), make(chan struct{})}
	p.Dir, p.Env, p.Stdout, p.Stderr = r.dir, append(os.Environ(), env...), log, log
	if err := p.Start(); err != nil {
		r.Fatal(err)
	}
	go func() { _ = p.Wait(); close(p.ended) }()
	r.Cleanup(func() {
		if <-p.ended; r.Failed() {
			r.Logf("%v:\n%s", p.Args, p.output())
		}
	})
	return p
}

func (p *rigProcess) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

func (r *locustRig) awaitExit(p *rigProcess, status int) {
	r.Helper()
	select {
	case <-p.ended:
	case <-time.After(time.Minute):
		r.Fatalf("%v does not end", p.Args)
	}
	if got := p.ProcessState.ExitCode(); got != status {
		r.Fatalf("%v ended with status %d, want %d", p.Args, got, status)
	}
}

func (r *locustRig) master(env []string, args ...string) *rigProcess {
	web, _ := url.Parse(r.web)
	return r.start(env, r.python, append([]string{"-m", "locust", "--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", r.port,
		"--web-host", "127.0.0.1", "--web-port", web.Port(), "--host", r.server, "--stop-timeout", "30"}, args...)...)
}

func (r *locustRig) worker(port string, args ...string) *rigProcess {
	return r.start(nil, "stepload", append([]string{"worker", "--master", "127.0.0.1:" + port}, args...)...)
}

// relay passes connections on to the master. Its function breaks those made so far.
func (r *locustRig) relay() (port string, cut func()) {
	listener, port := listenOnLoopback(r)
	var open sync.Map
	go func() {
		for {
			worker, err := listener.Accept()
			if err != nil {
				return
			}
			master, err := net.Dial("tcp", "127.0.0.1:"+r.port)
			if err != nil {
				worker.Close()
				continue
			}
			open.Store(worker, nil)
			go func() { _, _ = io.Copy(master, worker); master.Close() }()
			go func() { _, _ = io.Copy(worker, master); worker.Close() }()
		}
	}()
	r.Cleanup(func() { listener.Close() })
	return port, func() {
		for worker := range open.Range {
			worker.(net.Conn).Close()
		}
	}
}

// fetch posts the form if there is one. It returns nil if the server is not there.
func (r *locustRig) fetch(url, form string) []byte {
	request, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, url, strings.NewReader(form))
	if form != "" {
		request.Method = http.MethodPost
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return body
}

func (r *locustRig) swarm(form string) { r.fetch(r.web+"/swarm", "spawn_rate=100&"+form) }

func (r *locustRig) stop() { r.fetch(r.web+"/stop", "now=1") }

// shown returns the numbers of Locust's statistics and of the custom metrics.
func (r *locustRig) shown() map[string]float64 {
	numbers := map[string]float64{}
	for _, route := range []string{"/stats/requests", "/stats/custom_metrics"} {
		if body := r.fetch(r.web+route, ""); body != nil {
			maps.Copy(numbers, numbersIn(r, body))
		}
	}
	return numbers
}

// await waits until the master shows a value from low to high.
func (r *locustRig) await(key string, low, high float64) {
	r.Helper()
	r.until(func() string {
		if value, known := r.shown()[key]; !known || value < low || value > high {
			return fmt.Sprintf("%s is %g, want %g to %g", key, value, low, high)
		}
		return ""
	})
}

// until waits for a check to have no complaint.
func (r *locustRig) until(complaint func() string) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(200 * time.Millisecond) {
		if text := complaint(); text == "" {
			return
		} else if time.Now().After(deadline) {
			r.Fatal(text)
		}
	}
}

// rigTotals are requests, prompt tokens and output tokens.
type rigTotals [3]float64

// served returns the server's own count, since an earlier one.
func (r *locustRig) served(since rigTotals) (totals rigTotals) {
	page := r.fetch(r.server+"/metrics", "")
	for i, name := range []string{"request_success", "prompt_tokens", "generation_tokens"} {
		value, _ := strconv.ParseFloat(string(regexp.MustCompile(name + `_total\{.* (\d+)`).FindSubmatch(page)[1]), 64)
		totals[i] = value - since[i]
	}
	return totals
}
