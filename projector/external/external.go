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

// findProgram fails early on a program that could never start.
func findProgram(name, dir string) error {
	path := name
	if filepath.Base(name) != name && !filepath.IsAbs(name) && dir != "" {
		path = dir + string(filepath.Separator) + name
	}
	_, err := exec.LookPath(path)
	var failed *exec.Error
	if errors.As(err, &failed) {
		return fmt.Errorf("cannot run %q: %w", name, failed.Err)
	}
	return err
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

// withOutput adds the end of what the model wrote to the named stream, if anything, to err.
func withOutput(err error, stream, text string) error {
	text = strings.TrimRight(text, " \t\r\n")
	if text == "" {
		return err
	}
	end := strings.ToValidUTF8(text[max(0, len(text)-quotedBytes):], "")
	lines := strings.Split(strings.ReplaceAll(end, "\r\n", "\n"), "\n")
	lines = lines[max(0, len(lines)-quotedLines):]
	return fmt.Errorf("%w\n  %s: %s", err, stream, strings.Join(lines, "\n  "+stream+": "))
}

// tail is a writer that keeps the last tailBytes or more of what it is given.
type tail []byte

const tailBytes = 64 << 10

func (t *tail) Write(data []byte) (int, error) {
	*t = append(*t, data...)
	if len(*t) > 2*tailBytes {
		*t = append((*t)[:0], (*t)[len(*t)-tailBytes:]...)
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
	template *template
	result   resultReader
	options  Options
}

// NewCommand returns the projector for a command line with placeholders.
func NewCommand(args []string, options Options) (*Command, error) {
	t, err := parseTemplate(args, options.Settings)
	if err != nil {
		return nil, err
	}
	result, err := newResultReader(options.ResultPattern)
	if err != nil {
		return nil, err
	}
	err = findProgram(t.fill(nil)[0], options.Dir)
	if err != nil {
		return nil, err
	}
	return &Command{template: t, result: result, options: options}, nil
}

// Uses reports whether the model is told the named setting.
func (c *Command) Uses(setting string) bool { return slices.Contains(c.template.settings, setting) }

// Project runs the program once. An error quotes the end of its standard error.
func (c *Command) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	found, stderr, err := c.run(ctx, batch)
	if err != nil {
		return model.Estimate{}, withOutput(err, "stderr", stderr)
	}
	return found.estimate(), nil
}

// An Answer is what one run of a [Command] gave.
type Answer struct {
	Seconds float64
	Text    string // Seconds as the program printed it; empty if that was in another unit
	Stderr  string // or its end, if it is long; also set when the run fails
}

// Run is Project for callers that want the program's own words.
func (c *Command) Run(ctx context.Context, batch model.Batch) (Answer, error) {
	found, stderr, err := c.run(ctx, batch)
	return Answer{Seconds: found.seconds, Text: found.text, Stderr: stderr}, err
}

// run also returns the end of the program's standard error.
func (c *Command) run(ctx context.Context, batch model.Batch) (reading, string, error) {
	ctx, cancel := c.options.withTimeout(ctx)
	defer cancel()
	var stdout bounded
	var stderr tail
	cmd := Process(ctx, c.template.fill(batch))
	cmd.Dir, cmd.Stdout, cmd.Stderr = c.options.Dir, &stdout, &stderr
	err := cmd.Start()
	if err != nil {
		return reading{}, "", startError(err)
	}
	err = cmd.Wait()
	_ = Kill(cmd) // whatever it left running
	var found reading
	switch {
	case len(stdout) > maxOutput:
		err = errTooMuchOutput
	case err != nil && ctx.Err() != nil:
		err = context.Cause(ctx)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		err = withOutput(fmt.Errorf("the model failed (%w)", err), "stdout", string(stdout))
	default:
		found, err = c.result.read(string(stdout))
	}
	return found, string(stderr), err
}

// bounded is a writer that fails once it holds more than maxOutput.
type bounded []byte

func (b *bounded) Write(data []byte) (int, error) {
	*b = append(*b, data...)
	if len(*b) > maxOutput {
		return 0, errTooMuchOutput
	}
	return len(data), nil
}
