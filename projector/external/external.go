// Package external has the projectors for models that are programs of their own.
//
// A [Command] starts one process a batch, a [Worker] keeps its processes, and a [Cache]
// remembers the answers of either. No shell runs, and a process that is ended takes all
// that it started with it.
//
// # Placeholders
//
// An argument may hold {context}, {tokens} and {decoding}, which list the batch's requests
// with spaces between; {requests}, their number; and {NAME} for each setting. {context,}
// lists with commas, and {context...} makes an argument of each request. {{NAME}} is the
// text {NAME}. Other braces, and ${NAME}, stay as they are.
package external

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepcheck/model"
)

// Options say how a model is run. All may be left out.
type Options struct {
	// Settings are what the model is told besides the batch: its device, say. One
	// with an empty value is known by name, but has not been given.
	Settings map[string]string

	// ResultPattern is a Perl-style pattern for a model that does not print "total
	// time: X". Its first group is the time: in the unit that follows it, or that the
	// group is named after (s, ms, us, ns), or else in seconds.
	ResultPattern string

	Timeout time.Duration // of one call, with the start of its process; 0 for none
	Dir     string        // the working directory, if not the caller's
}

// withTimeout returns the context of one call.
func (o Options) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if o.Timeout <= 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, o.Timeout, fmt.Errorf("the model timed out after %v, and was killed", o.Timeout))
}

// pipeGrace bounds the wait for output that a stray descendant holds open.
const pipeGrace = 2 * time.Second

// Process is like [exec.CommandContext], but the program leads a process group of its
// own, and the end of ctx kills the whole group. The terminal's Ctrl-C does not reach
// the group, so let ctx end on it. Args must not be empty.
func Process(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = ownGroup()
	cmd.Cancel = func() error { return Kill(cmd) }
	cmd.WaitDelay = pipeGrace
	return cmd
}

// findProgram fails early on a program that could never start.
func findProgram(name, dir string) error {
	path := name
	if filepath.Base(name) != name && !filepath.IsAbs(name) && dir != "" {
		path = dir + string(filepath.Separator) + name
	}
	_, err := exec.LookPath(path)
	if err != nil {
		return fmt.Errorf("cannot run %q: %w", name, errors.Unwrap(err))
	}
	return nil
}

// startError explains why a model's process did not start.
func startError(err error) error {
	if errors.Is(err, syscall.E2BIG) {
		return errors.New("the batch is too large for a command line; a worker has no such limit")
	}
	return fmt.Errorf("cannot start the model: %w", err)
}

// How much of a model's output an error quotes.
const (
	quotedBytes = 2000
	quotedLines = 12
)

// withOutput adds the end of what the model wrote to the named stream, if anything, to err, if any.
func withOutput(err error, stream, text string) error {
	text = strings.TrimRight(text, " \t\r\n")
	if err == nil || text == "" {
		return err
	}
	end := strings.ToValidUTF8(text[max(0, len(text)-quotedBytes):], "")
	lines := strings.Split(strings.ReplaceAll(end, "\r\n", "\n"), "\n")
	lines = lines[max(0, len(lines)-quotedLines):]
	return fmt.Errorf("%w\n  %s: %s", err, stream, strings.Join(lines, "\n  "+stream+": "))
}

// tail is a writer that keeps the end of what it is given, and fails once that is more than most, if that is not 0.
type tail struct {
	text []byte
	most int
}

func (t *tail) Write(data []byte) (int, error) {
	const kept = 64 << 10
	t.text = append(t.text, data...)
	if t.most > 0 && len(t.text) > t.most {
		return 0, errTooMuchOutput
	} else if t.most == 0 && len(t.text) > 2*kept {
		t.text = slices.Delete(t.text, 0, len(t.text)-kept)
	}
	return len(data), nil
}

// maxOutput bounds what a model may print for one batch.
const maxOutput = 16 << 20

var errTooMuchOutput = fmt.Errorf("the model printed over %d MiB for one batch", maxOutput>>20)

// A Command is a projector that runs a program for each batch, and reads the time from the
// last line of its standard output that says "total time: X". X is in seconds unless
// a unit follows. Lines such as "kv_read time: X" before it are the estimate's terms.
// A program that exits with another status than 0 has failed.
type Command struct {
	*template
	result  resultReader
	options Options
}

// NewCommand returns the projector for a command line with placeholders.
func NewCommand(args []string, options Options) (*Command, error) {
	t, err := newTemplate(args, options.Settings)
	if err != nil {
		return nil, err
	}
	result, err := newResultReader(options.ResultPattern)
	return &Command{t, result, options}, cmp.Or(err, findProgram(t.fill(nil)[0], options.Dir))
}

// Project runs the program once. An error quotes the end of its standard error.
func (c *Command) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	answer, err := c.Run(ctx, batch)
	return answer.Estimate, withOutput(err, "stderr", answer.Stderr)
}

// An Answer is what one run of a [Command] gave.
type Answer struct {
	model.Estimate
	Text   string // Seconds as the program printed it; empty if that was in another unit
	Stderr string // or its end, if it is long; also set when the run fails
}

// Run is Project for callers that want the program's own words.
func (c *Command) Run(ctx context.Context, batch model.Batch) (answer Answer, _ error) {
	ctx, cancel := c.options.withTimeout(ctx)
	defer cancel()
	cmd, stdout, stderr := Process(ctx, c.fill(batch)), &tail{most: maxOutput}, &tail{}
	cmd.Dir, cmd.Stdout, cmd.Stderr = c.options.Dir, stdout, stderr
	err := cmd.Run()
	if cmd.Process == nil {
		return answer, cmp.Or(context.Cause(ctx), startError(err))
	}
	_ = Kill(cmd) // whatever it left running
	switch {
	case len(stdout.text) > maxOutput:
		err = errTooMuchOutput
	case err != nil && ctx.Err() != nil:
		err = context.Cause(ctx)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		err = withOutput(fmt.Errorf("the model failed (%w)", err), "stdout", string(stdout.text))
	default:
		answer, err = c.result.read(string(stdout.text))
	}
	answer.Stderr = string(stderr.text)
	return answer, err
}
