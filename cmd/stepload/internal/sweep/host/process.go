// Package host looks after what a sweep does to its machine: the servers that it starts
// and the clocks that it locks. Both are undone even if the sweep is killed.
package host

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"stepcheck/projector/external"
)

// A Process is a running server, with all that it has started.
type Process struct {
	cmd     *exec.Cmd
	log     string
	grace   time.Duration
	release func()
	life    context.Context
}

// Start runs a server with env added to the environment, and its output in the file log.
// When it is stopped, it has grace to end by itself. Defer Stop.
func Start(args, env []string, log string, grace time.Duration) (*Process, error) {
	output, err := os.Create(log)
	if err != nil {
		return nil, err
	}
	defer output.Close() // the server has its own copy
	cmd := external.Process(context.Background(), args)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), output, output
	err = cmd.Start()
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancelCause(context.Background())
	p := &Process{cmd: cmd, log: log, grace: grace, release: func() {}, life: life}
	go func() {
		_ = cmd.Wait() // the state says it all
		end(fmt.Errorf("it ended (%s)", cmd.ProcessState))
	}()
	release, err := guardGroup(cmd, grace)
	if err != nil {
		p.Stop()
		return nil, err
	}
	p.release = release
	return p, nil
}

// Life ends when the server's first process does, with its exit status as the cause.
func (p *Process) Life() context.Context { return p.life }

// Stop returns once the whole process group is gone, and with it its hold on the GPUs.
func (p *Process) Stop() {
	const killWait = 30 * time.Second // freeing a large model's memory takes a while
	defer p.release()
	if external.Terminate(p.cmd) == nil && p.goneWithin(p.grace) {
		return
	}
	_ = external.Kill(p.cmd) // there may be nothing left
	p.goneWithin(killWait)
}

func (p *Process) goneWithin(limit time.Duration) bool {
	for deadline := time.Now().Add(limit); p.life.Err() == nil || groupLives(p.cmd); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// LastWords returns the last lines of the server's output, which often hold its error.
func (p *Process) LastWords() []string {
	f, err := os.Open(p.log)
	if err != nil {
		return nil
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil
	}
	tail := make([]byte, min(info.Size(), 4096))
	n, _ := f.ReadAt(tail, info.Size()-int64(len(tail))) // what it got will do
	lines := strings.FieldsFunc(string(tail[:n]), func(r rune) bool { return r == '\r' || r == '\n' })
	return lines[max(len(lines)-3, 0):]
}
