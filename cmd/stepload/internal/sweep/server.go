package sweep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/projector/load/record"
)

// recheckLimit is how long a server may take to answer its health check after a load.
const recheckLimit = 15 * time.Second

// A server is a server of the plan that has become healthy.
type server struct {
	url     string
	probes  []probe // of each replica
	logs    stepLogs
	process *group // nil for a server that was running
	output  string // the process's, as a path to show
}

// startServer starts s if it has a command, and waits for it to be healthy.
func startServer(ctx context.Context, s *Server, out folder) (*server, error) {
	srv := &server{logs: stepLogs{pattern: s.StepLog}}
	var err error
	if s.Started() {
		err = srv.launch(ctx, s, out)
	} else {
		err = srv.aim(s, strings.NewReplacer())
	}
	if err != nil {
		return nil, err
	}
	ctx, cancel := srv.whileAlive(ctx)
	defer cancel()
	err = srv.await(ctx, s.StartTimeout)
	if err != nil {
		err = srv.explain(err)
		srv.stop()
		return nil, err
	}
	return srv, nil
}

func (srv *server) await(ctx context.Context, limit time.Duration) error {
	for _, p := range srv.probes {
		err := p.await(ctx, limit)
		if err != nil {
			return err
		}
	}
	return nil
}

func (srv *server) aim(s *Server, fill *strings.Replacer) (err error) {
	client := s.Client
	client.URL = fill.Replace(client.URL)
	srv.url = client.URL
	srv.probes, err = newProbes(client, fill.Replace(s.Health))
	return err
}

func (srv *server) launch(ctx context.Context, s *Server, out folder) error {
	dir, err := nextStart(out.join("servers", s.Name))
	if err != nil {
		return err
	}
	port, err := freePort(ctx)
	if err != nil {
		return err
	}
	fill := strings.NewReplacer(portMark, port, stepsMark, filepath.Join(dir.path, "steps-all.jsonl"))
	err = srv.aim(s, fill)
	if err != nil {
		return err
	}
	if srv.probes[0].dial(ctx) == nil { // or the sweep would measure that one
		return fmt.Errorf("another server already listens on %s; stop it, or use %s in the command", srv.probes[0].address(), portMark)
	}
	if s.StepLog == "" {
		srv.logs = stepLogs{dir: dir.path, pattern: recorder.Logs}
	}
	env, err := environment(s, dir.path, fill)
	if err != nil {
		return err
	}
	args, output := lo.Map(s.Command, func(arg string, _ int) string { return fill.Replace(arg) }), dir.join("server.log")
	srv.output = output.shown
	srv.process, err = startProcess(args, env, output.path, s.StopTimeout)
	return err
}

// nextStart makes a numbered folder for a start of a server, so that no output is lost.
func nextStart(parent folder) (folder, error) {
	err := os.MkdirAll(parent.path, 0o777)
	if err != nil {
		return folder{}, err
	}
	for n := 1; ; n++ {
		dir := parent.join("start-" + strconv.Itoa(n))
		err := os.Mkdir(dir.path, 0o777)
		if !errors.Is(err, fs.ErrExist) {
			return dir, err
		}
	}
}

func freePort(ctx context.Context) (string, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer listener.Close()
	_, port, err := net.SplitHostPort(listener.Addr().String())
	return port, err
}

// environment returns what is added to the server's; of two settings the later wins.
func environment(s *Server, dir string, fill *strings.Replacer) (env []string, err error) {
	if len(s.GPUs) > 0 { // in this order CUDA counts GPUs as nvidia-smi does
		env = append(env, "CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES="+watch.ListGPUs(s.GPUs))
	}
	for name, value := range s.Env {
		env = append(env, name+"="+fill.Replace(value))
	}
	if !*s.Recorder {
		return env, nil
	}
	path := dir
	rest := lo.ValueOr(s.Env, "PYTHONPATH", os.Getenv("PYTHONPATH"))
	if rest != "" {
		path += string(os.PathListSeparator) + rest
	}
	_, err = recorder.Write(dir)
	return append(env, "PYTHONPATH="+path, recorder.FolderVariable+"="+dir, recorder.KeepAll), err
}

// whileAlive returns a context that also ends when the server's process does.
func (srv *server) whileAlive(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	if srv.process == nil {
		return ctx, func() { cancel(nil) }
	}
	life := srv.process.life
	stop := context.AfterFunc(life, func() { cancel(context.Cause(life)) })
	return ctx, func() { stop(); cancel(nil) }
}

// recheck returns why the server is no longer well, or nil.
func (srv *server) recheck(ctx context.Context) error {
	ctx, cancel := srv.whileAlive(ctx)
	defer cancel()
	err := srv.await(ctx, recheckLimit)
	if err != nil {
		return srv.explain(err)
	}
	return nil
}

// explain adds where to look for the cause of err.
func (srv *server) explain(err error) error {
	if srv.process == nil {
		return err
	}
	var quoted strings.Builder
	for _, line := range srv.process.LastWords() {
		fmt.Fprintf(&quoted, "\n    %.200s", srv.probes[0].config.Redact(line))
	}
	if quoted.Len() == 0 {
		return err
	}
	return fmt.Errorf("%w; %s ends with:%s", err, srv.output, &quoted)
}

func (srv *server) stop() {
	if srv.process != nil {
		srv.process.Stop()
	}
}

const (
	probeEvery   = 100 * time.Millisecond // at first
	probeAtLeast = time.Second
	probeTimeout = 10 * time.Second
)

// A probe asks a server whether it is well, with the headers and certificates of its load.
type probe struct {
	config, checker *backend.Config // of the server, and of its health check
	health          string
}

// newProbes returns one for each replica. A health URL on another server gets none of the load's credentials.
func newProbes(client backend.Options, health string) (probes []probe, err error) {
	configs, err := backend.Configure(client)
	for _, config := range configs {
		p := probe{config, config, health}
		if strings.Contains(health, "://") && !strings.HasPrefix(health+"/", config.Base.Scheme+"://"+config.Base.Host+"/") {
			p.checker, err = backend.Keyless(backend.Options{URL: health, CACert: client.CACert, Insecure: client.Insecure})
		}
		probes = append(probes, p)
	}
	return probes, err
}

func (p probe) address() string {
	base := p.config.Base
	return net.JoinHostPort(base.Hostname(), cmp.Or(base.Port(), base.Scheme))
}

func (p probe) dial(ctx context.Context) error {
	conn, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "tcp", p.address())
	if err != nil {
		return err
	}
	return conn.Close()
}

func (p probe) ask(ctx context.Context) error {
	if p.health == portOnly {
		return p.dial(ctx)
	}
	url := p.health
	if strings.HasPrefix(url, "/") {
		url = p.config.RootRoute(url)
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, err := p.checker.Fetch(ctx, url, nil)
	return err
}

// await returns once the server is healthy. If ctx ends first, the error is its cause.
func (p probe) await(ctx context.Context, limit time.Duration) error {
	defer p.checker.Close()
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	last := "no answer"
	for gap := probeEvery; ; gap = min(gap*11/10, probeAtLeast) {
		err := p.ask(waiting)
		if err == nil {
			return nil
		}
		cause, message := p.checker.Explain(err)
		if cause == record.HTTPStatus(http.StatusUnauthorized) {
			return fmt.Errorf("its health check gives %s", message)
		}
		if cause == record.HTTPStatus(http.StatusNotFound) || cause == record.HTTPStatus(http.StatusMethodNotAllowed) { // waiting cannot help
			return fmt.Errorf("its health check gives %s; set health in the plan to the right path, or to %q", message, portOnly)
		}
		if waiting.Err() == nil {
			last = message
		}
		if !backend.Pause(waiting, gap) {
			return cmp.Or(context.Cause(ctx), fmt.Errorf("it was not healthy within %s (%s)", limit, last))
		}
	}
}
