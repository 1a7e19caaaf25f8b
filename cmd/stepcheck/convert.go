package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/model"
	"stepcheck/parse"
)

type convertCmd struct {
	Logs []string `arg:"" name:"log" help:"The log, or - for standard input. Several are joined into one."`
	As   string   `enum:"jsonl,text" default:"jsonl" placeholder:"FORM" help:"The format to write: jsonl, the native step log (default), or text, the scheduler's."`
	Out  string   `short:"o" placeholder:"FILE" help:"Write to this file, whole or not at all (default: standard output)."`

	Input  input.Flags `embed:""`
	Deploy model.Spec  `settings:"Deployment"`
}

func (*convertCmd) Help() string {
	return `The result holds the usable steps, and what the log says of its deployment, clock and detail.
The deployment's flags are written over that.

Examples:

    stepcheck convert server.log.gz > steps.jsonl
    stepcheck convert steps.csv --map context=ctx,tokens=new,time_ms=latency --as text`
}

func (c *convertCmd) Run(ctx context.Context, env *cli.Env) (err error) {
	if err := outdir.Try(env.Command, c.Logs, outdir.File{Flag: "--out", Path: c.Out}); err != nil {
		return err
	}
	log, err := c.Input.For(c.Deploy).Open(ctx, env, c.Logs...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	write := func(w io.Writer) error { return c.convert(log, w) }
	if c.Out == "" {
		err = write(env.Stdout)
	} else {
		err = outdir.WriteFile(env.Command, c.Out, write)
	}
	run := log.Run()
	if err == nil && run.Skipped > 0 {
		fmt.Fprintf(env.Stderr, "left out: %d skipped and %d idle\n", run.Skipped, run.Idle)
	}
	return err
}

func (c *convertCmd) convert(log *input.Log, w io.Writer) error {
	var step model.Step
	err := log.Read(&step)
	if err != nil { // before the header, so that a log without steps writes nothing
		return err
	}
	run := log.Run()
	run.Spec, _ = c.Deploy.OverLog(run.Spec)
	out, err := parse.NewWriter(w, run, c.As)
	for err == nil {
		err = cmp.Or(out.Write(&step), log.Read(&step))
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if log.Run().Simulated && !run.Simulated {
		return errors.New("a simulated log follows a measured one, and the result would lose its mark; convert them apart")
	}
	return out.Flush()
}
