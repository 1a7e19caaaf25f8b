package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"stepcheck/testdata/need"
)

// These benchmarks measure the stepload program beside its peers, on Linux with at least
// two cores. The server is a stand-in in the benchmark's own process, pinned to one core;
// each client is a process pinned to another.
//
//	go test ./cmd/stepload -run ^$ -bench . -benchtime 1x -timeout 30m
//
// The peers are the programs that $GUIDELLM, $VLLM and $VLLM_RS name, or else guidellm, vllm
// and vllm-rs on PATH. They need a tokenizer: $BENCH_TOKENIZER, a name or a folder.

const clientCore, serverCore = "0", "1"

func init() {
	bareLoops["timer-loop"] = timerLoop
	bareLoops["read-loop"] = func() { readLoop(os.Args[1], os.Args[2]) }
}

func self(b *testing.B) string {
	path, err := os.Executable()
	if err != nil {
		b.Fatal(err)
	}
	return path
}

// buildStepload returns the path of the program, built as users build it.
func buildStepload(b *testing.B) string {
	path := filepath.Join(b.TempDir(), "stepload")
	if out, err := exec.Command("go", "build", "-o", path, "stepcheck/cmd/stepload").CombinedOutput(); err != nil {
		b.Fatalf("%v\n%s", err, out)
	}
	return path
}

// servePinned pins this process to the server's core until the benchmark ends, and returns the URL.
func servePinned(b *testing.B, s *openAIServer, backlog bool) string {
	pin := func(cores string) {
		if out, err := exec.Command(need.Program(b, "taskset"), "-apc", cores, strconv.Itoa(os.Getpid())).CombinedOutput(); err != nil {
			b.Fatalf("%v\n%s", err, out)
		}
	}
	pin(serverCore)
	procs := runtime.GOMAXPROCS(1)
	server := httptest.NewUnstartedServer(s)
	if backlog {
		server.Listener = backlogListener{server.Listener}
	}
	server.Start()
	b.Cleanup(func() {
		server.Close()
		runtime.GOMAXPROCS(procs)
		pin("0-" + strconv.Itoa(runtime.NumCPU()-1))
	})
	return server.URL
}

// A backlogListener makes a stream's events arrive 64 KiB at a time, as they do for a client
// that has fallen behind. Each is still an HTTP chunk of its own.
type backlogListener struct{ net.Listener }

func (l backlogListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &backlogConn{conn, bufio.NewWriterSize(conn, 64<<10)}, err
}

type backlogConn struct {
	net.Conn
	held *bufio.Writer
}

func (c *backlogConn) Write(data []byte) (int, error) {
	n, err := c.held.Write(data)
	if err == nil && !bytes.HasSuffix(data, []byte("\n\n\r\n")) {
		err = c.held.Flush()
	}
	return n, err
}

// A client is a command on the client's core, in a process group of its own.
type client struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
	exited         chan error
}

func start(b *testing.B, env []string, args ...string) *client {
	c := &client{Cmd: exec.Command("taskset", append([]string{"-c", clientCore}, args...)...), exited: make(chan error, 1)}
	c.Dir, c.Env, c.Stdout, c.Stderr = b.TempDir(), append(os.Environ(), env...), &c.stdout, &c.stderr
	c.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := c.Start(); err != nil {
		b.Fatal(err)
	}
	go func() { c.exited <- c.Wait() }()
	return c
}

// await returns once the condition holds, which it must before the client exits.
func (c *client) await(b *testing.B, condition func() bool) {
	for !condition() {
		select {
		case err := <-c.exited:
			b.Fatalf("%s ended early: %v\n%s%s", c, err, &c.stdout, &c.stderr)
		case <-time.After(2 * time.Millisecond):
		}
	}
}

func (c *client) finish(b *testing.B) {
	if err := <-c.exited; err != nil {
		b.Fatalf("%s: %v\n%s%s", c, err, &c.stdout, &c.stderr)
	}
}

// figure returns a number from the JSON that the finished client has printed.
func (c *client) figure(b *testing.B, key string) float64 {
	var figures map[string]any
	err := json.Unmarshal(c.stdout.Bytes(), &figures)
	value, ok := figures[key].(float64)
	if !ok {
		b.Fatalf("no %s (%v) in %s", key, err, &c.stdout)
	}
	return value
}

// cpu returns the time that the threads of the client's process group have run so far.
func (c *client) cpu() (total time.Duration) {
	processes, _ := os.ReadDir("/proc")
	for _, p := range processes {
		pid, _ := strconv.Atoi(p.Name())
		if group, err := syscall.Getpgid(pid); err != nil || group != c.Process.Pid {
			continue
		}
		threads, _ := filepath.Glob("/proc/" + p.Name() + "/task/*/schedstat")
		for _, path := range threads {
			data, _ := os.ReadFile(path)
			first, _, _ := strings.Cut(string(data), " ")
			nanoseconds, _ := strconv.ParseInt(first, 10, 64)
			total += time.Duration(nanoseconds)
		}
	}
	return total
}
