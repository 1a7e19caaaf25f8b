package external

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"

	"stepcheck/model"
)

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
