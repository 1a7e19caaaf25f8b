package sweep

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model/human"
	"stepcheck/projector/external"
)

// A group is a running server, with all that it has started.
type group struct {
	cmd     *exec.Cmd
	log     string
	grace   time.Duration
	release func()
	life    context.Context // ends when the server's first process does, with its exit status as the cause
}

// startProcess runs a server with env added to the environment, and its output in the file log.
// When it is stopped, it has grace to end by itself. Defer Stop.
func startProcess(args, env []string, log string, grace time.Duration) (*group, error) {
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
	p := &group{cmd: cmd, log: log, grace: grace, release: func() {}, life: life}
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

// Stop returns once the whole process group is gone, and with it its hold on the GPUs.
func (p *group) Stop() {
	const killWait = 30 * time.Second // freeing a large model's memory takes a while
	defer p.release()
	if external.Terminate(p.cmd) == nil && p.goneWithin(p.grace) {
		return
	}
	_ = external.Kill(p.cmd) // there may be nothing left
	p.goneWithin(killWait)
}

func (p *group) goneWithin(limit time.Duration) bool {
	for deadline := time.Now().Add(limit); p.life.Err() == nil || groupLives(p.cmd); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// LastWords returns the last lines of the server's output, which often hold its error.
func (p *group) LastWords() []string {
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

// lockClock locks the clock of the GPUs, or of all if none is named, with smi: nvidia-smi,
// or a command that ends in it. The clock is restored by restore, or when this process dies.
func lockClock(smi []string, gpus []int, mhz int) (restore func() error, err error) {
	if len(gpus) > 0 {
		smi = slices.Concat(smi, []string{"-i", watch.ListGPUs(gpus)})
	}
	lock, reset := slices.Concat(smi, []string{"-lgc", fmt.Sprintf("%d,%d", mhz, mhz)}), slices.Concat(smi, []string{"-rgc"})
	release, err := guard(reset...)
	if err != nil {
		return nil, err
	}
	restore = func() error {
		defer release()
		err := runSMI(reset)
		if err != nil {
			return fmt.Errorf("the GPU clocks may still be locked: %w; run that command yourself", err)
		}
		return nil
	}
	err = runSMI(lock)
	if err != nil {
		_ = restore() // some GPUs may have taken the lock; without the right to, this fails too
		return nil, fmt.Errorf("cannot lock the clock: %w; it takes root, as with \"clock-command: sudo -n nvidia-smi\"", err)
	}
	return restore, nil
}

// runSMI is deaf to Ctrl-C, so that the state of the clocks is always known.
func runSMI(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := external.Process(ctx, args).CombinedOutput()
	said := strings.Join(strings.Fields(string(output)), " ")
	if err == nil && strings.Contains(strings.ToLower(said), "not supported") {
		err = errors.New("refused") // nvidia-smi makes a warning of it, and exits with 0
	}
	if err != nil && said != "" {
		err = fmt.Errorf("%w (%.300s)", err, said)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", human.Quote(args), err)
	}
	return nil
}
