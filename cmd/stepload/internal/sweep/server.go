package sweep

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/projector/external"
)

// A server is one of the plan's, while it runs.
type server struct {
	*Server
	url      string
	replicas []*backend.Config
	health   string
	checker  *backend.Config // of a health URL on another server, which gets none of the load's credentials
	logs     stepLogs

	// life ends when the server's first process does, with its exit status as the cause.
	life    context.Context
	cmd     *exec.Cmd // nil for a server that was running
	output  string    // the path of what it prints
	release func()    // of its guard
}

// startServer starts s if it has a command, and waits for it to be healthy.
func startServer(ctx context.Context, s *Server, out string) (_ *server, err error) {
	srv := &server{Server: s, logs: stepLogs{pattern: s.StepLog}, life: context.Background(), release: func() {}}
	if s.Started() {
		err = srv.launch(ctx, filepath.Join(out, "servers", s.Name))
	} else {
		err = srv.aim(strings.NewReplacer())
	}
	if err == nil {
		err = srv.await(ctx, s.StartTimeout)
	}
	if err != nil {
		srv.stop()
		return nil, err
	}
	return srv, nil
}

func (srv *server) aim(fill *strings.Replacer) (err error) {
	client := srv.Client
	client.URL = fill.Replace(client.URL)
	srv.url, srv.health = client.URL, fill.Replace(srv.Health)
	srv.replicas, err = backend.Configure(client)
	if err == nil && strings.Contains(srv.health, "://") {
		srv.checker, err = backend.Keyless(backend.Options{URL: srv.health, CACert: client.CACert, Insecure: client.Insecure})
	}
	return err
}

// launch gives each start a numbered folder, so that no output is lost.
func (srv *server) launch(ctx context.Context, parent string) error {
	var dir string
	err := os.MkdirAll(parent, 0o777)
	for n := 1; n == 1 && err == nil || errors.Is(err, fs.ErrExist); n++ {
		dir = filepath.Join(parent, "start-"+strconv.Itoa(n))
		err = os.Mkdir(dir, 0o777)
	}
	port, portErr := freePort(ctx)
	fill := strings.NewReplacer(portMark, port, stepsMark, filepath.Join(dir, "steps-all.jsonl"))
	err = cmp.Or(err, portErr, srv.aim(fill))
	if err != nil {
		return err
	}
	address, err := dial(ctx, srv.replicas[0])
	if err == nil { // or the sweep would measure that one
		return fmt.Errorf("another server already listens on %s; stop it, or use %s in the command", address, portMark)
	}
	if srv.StepLog == "" {
		srv.logs = stepLogs{dir: dir, pattern: recorder.Logs}
	}
	env, err := srv.environment(dir, fill)
	if err != nil {
		return err
	}
	srv.output = filepath.Join(dir, "server.log")
	return srv.start(lo.Map(srv.Command, func(arg string, _ int) string { return fill.Replace(arg) }), env)
}

// freePort looks below the range from which systems give ports to connections, since the server may take minutes to bind it.
func freePort(ctx context.Context) (port string, err error) {
	for range 100 {
		var listener net.Listener
		port = strconv.Itoa(20_000 + rand.IntN(10_000))
		listener, err = new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:"+port)
		if err == nil {
			return port, listener.Close()
		}
	}
	return "", err
}

// environment returns what is added to the server's; of two settings the later wins.
func (s *Server) environment(dir string, fill *strings.Replacer) (env []string, err error) {
	if len(s.GPUs) > 0 { // in this order CUDA counts GPUs as nvidia-smi does
		env = append(env, "CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES="+watch.ListGPUs(s.GPUs))
	}
	for name, value := range s.Env {
		env = append(env, name+"="+fill.Replace(value))
	}
	if !*s.Recorder {
		return env, nil
	}
	path := strings.Join(lo.Compact([]string{dir, lo.ValueOr(s.Env, "PYTHONPATH", os.Getenv("PYTHONPATH"))}), string(os.PathListSeparator))
	_, err = recorder.Write(dir, false)
	return append(env, "PYTHONPATH="+path, recorder.FolderVariable+"="+dir, recorder.KeepAll), err
}

func (srv *server) start(args, env []string) error {
	output, err := os.Create(srv.output)
	if err != nil {
		return err
	}
	defer output.Close() // the server has its own copy
	cmd := external.Process(context.Background(), args)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), output, output
	err = cmd.Start()
	if err != nil {
		return err
	}
	life, end := context.WithCancelCause(context.Background())
	go func() {
		_ = cmd.Wait() // the state says it all
		end(fmt.Errorf("it ended (%s)", cmd.ProcessState))
	}()
	srv.cmd, srv.life = cmd, life
	release, err := guardGroup(cmd, srv.StopTimeout)
	if err == nil {
		srv.release = release
	}
	return err
}

// stop returns once the whole process group is gone, and with it its hold on the GPUs.
func (srv *server) stop() {
	defer srv.release()
	if srv.cmd == nil || external.Terminate(srv.cmd) == nil && srv.goneWithin(srv.StopTimeout) {
		return
	}
	_ = external.Kill(srv.cmd)       // there may be nothing left
	srv.goneWithin(30 * time.Second) // freeing a large model's memory takes a while
}

func (srv *server) goneWithin(limit time.Duration) bool {
	for deadline := time.Now().Add(limit); srv.life.Err() == nil || groupLives(srv.cmd); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// whileAlive returns a context that also ends when the server's process does.
func (srv *server) whileAlive(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(srv.life, func() { cancel(context.Cause(srv.life)) })
	return ctx, func() { stop(); cancel(nil) }
}

// await returns once each replica is healthy. Its error quotes the last lines of the server's output, which often say why not.
func (srv *server) await(ctx context.Context, limit time.Duration) (err error) {
	ctx, cancel := srv.whileAlive(ctx)
	defer cancel()
	for i := 0; err == nil && i < len(srv.replicas); i++ {
		err = srv.awaitReplica(ctx, srv.replicas[i], limit)
	}
	if err == nil || srv.cmd == nil {
		return err
	}
	f, _ := os.Open(srv.output) // without it, there is nothing to quote
	defer f.Close()
	_, _ = f.Seek(-4096, io.SeekEnd) // a shorter file is read from its start
	tail, _ := io.ReadAll(f)
	lines := strings.FieldsFunc(srv.replicas[0].Redact(string(tail)), func(r rune) bool { return r == '\r' || r == '\n' })
	if len(lines) == 0 {
		return err
	}
	quoted := lo.Map(lines[max(len(lines)-3, 0):], func(line string, _ int) string { return fmt.Sprintf("\n    %.200s", line) })
	return fmt.Errorf("%w; %s ends with:%s", err, srv.output, strings.Join(quoted, ""))
}

// awaitReplica asks with the headers and certificates of the load. If ctx ends first, the error is its cause.
func (srv *server) awaitReplica(ctx context.Context, c *backend.Config, limit time.Duration) (err error) {
	if srv.checker != nil && !strings.HasPrefix(srv.health+"/", c.Base.Scheme+"://"+c.Base.Host+"/") {
		c = srv.checker
	}
	defer c.Close()
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	last := errors.New("no answer")
	for gap := time.Duration(0); backend.Pause(waiting, gap); gap = min(max(gap*11/10, 100*time.Millisecond), time.Second) {
		if srv.health == portOnly {
			_, err = dial(waiting, c)
		} else {
			_, err = c.Fetch(waiting, http.MethodGet, srv.health, nil, 10*time.Second)
		}
		switch backend.CauseOf(err) {
		case "":
			return nil
		case "http_401":
			return fmt.Errorf("its health check gives %w", err)
		case "http_404", "http_405": // waiting cannot help
			return fmt.Errorf("its health check gives %w; set health in the plan to the right path, or to %q", err, portOnly)
		}
		if waiting.Err() == nil {
			last = err
		}
	}
	return cmp.Or(context.Cause(ctx), fmt.Errorf("it was not healthy within %s (%w)", limit, last))
}

func dial(ctx context.Context, c *backend.Config) (address string, _ error) {
	address = net.JoinHostPort(c.Base.Hostname(), cmp.Or(c.Base.Port(), c.Base.Scheme))
	conn, err := (&net.Dialer{Timeout: 10 * time.Second}).DialContext(ctx, "tcp", address)
	if err != nil {
		return address, err
	}
	return address, conn.Close()
}

// stepLogs are the files that a server appends its steps to. A point's steps are found from
// where the files ended before and after it, which needs no clock and suits any format.
type stepLogs struct {
	dir     string // taken literally
	pattern string
}

// A mark holds where each file's last whole line ends.
type mark map[string]int64

func (l stepLogs) mark() mark {
	paths, _ := filepath.Glob(l.pattern) // the plan has checked it
	if l.dir != "" {
		paths, _ = fs.Glob(os.DirFS(l.dir), l.pattern)
	}
	m := mark{}
	for _, path := range paths {
		end, err := lastLineEnd(filepath.Join(l.dir, path))
		if err == nil { // a file may go as it is rotated
			m[filepath.Join(l.dir, path)] = end
		}
	}
	return m
}

// settledMark waits for the files to stop growing, since a step can be logged after its
// tokens were sent. It gives up on a server that has other work.
func (l stepLogs) settledMark() mark {
	before, m := mark{}, l.mark()
	for try := 0; try < 10 && !maps.Equal(m, before); try++ {
		time.Sleep(200 * time.Millisecond)
		before, m = m, l.mark()
	}
	return m
}

func lastLineEnd(path string) (int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	end, err := f.Seek(0, io.SeekEnd)
	for block := make([]byte, 16<<10); err == nil && end > 0; {
		start := max(end-int64(len(block)), 0)
		_, err = f.ReadAt(block[:end-start], start)
		at := bytes.LastIndexByte(block[:end-start], '\n')
		if at >= 0 {
			return start + int64(at) + 1, err
		}
		end = start
	}
	return 0, err
}

// writeSlice copies what was logged between two marks into dir, one engine after the other, each
// under its header. It returns the new file's name, or "" if nothing was logged.
func writeSlice(dir string, before, after mark) (name string, err error) {
	var parts []io.Reader
	for _, path := range slices.Sorted(maps.Keys(after)) {
		if after[path] < before[path] {
			return "", errors.New(path + " has shrunk, so it was rotated or written anew")
		}
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		header, err := bufio.NewReader(io.LimitReader(f, 16<<20)).ReadBytes('\n')
		if err != nil || !bytes.Contains(header, []byte(`"stepcheck.steps/`)) { // as the native and the text format have
			header = nil
		}
		from := max(before[path], int64(len(header)))
		if after[path] <= from {
			continue
		}
		if parts == nil && bytes.HasPrefix(header, []byte("{")) {
			name = "steps.jsonl"
		}
		parts = append(parts, bytes.NewReader(header), io.NewSectionReader(f, from, after[path]-from))
	}
	if parts == nil {
		return "", nil
	}
	name = cmp.Or(name, "steps.log")
	return name, outdir.WriteFile(command, filepath.Join(dir, name), func(w io.Writer) error {
		_, err := io.Copy(w, io.MultiReader(parts...))
		return err
	})
}
