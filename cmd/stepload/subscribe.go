package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/subscribe"
	"stepcheck/model"
	"stepcheck/model/human"
)

type subscribeCmd struct {
	Addresses []string      `arg:"" name:"address" help:"The ZMQ socket of each of SGLang's or Dynamo's engines (ipc://PATH or tcp://HOST:PORT), or the URL of trtllm-serve."`
	Out       string        `short:"o" default:"steps.jsonl" placeholder:"FILE" help:"The new step log (default: ${default}), or - for standard output."`
	Duration  time.Duration `placeholder:"D" help:"Stop after this long (default: at Ctrl-C)."`
	Format    string        `enum:",sglang-fpm,fpm" default:"" placeholder:"sglang-fpm|fpm" help:"Whether a socket is SGLang's or Dynamo's, whose contexts differ by one token (default: by its first message)."`

	Deployment model.Spec `settings:"Deployment"`
}

func (*subscribeCmd) Help() string {
	return `Writes the steps that a server publishes as a native step log, and counts those that were dropped on the way. It waits for a server that is not there yet. The deployment flags go into the log's header.

Examples:

  python -m sglang.launch_server --model-path Qwen/Qwen3-8B --enable-forward-pass-metrics --forward-pass-metrics-ipc-name ipc://fpm &
  stepload subscribe ipc://fpm.0 -m qwen3-8b -d h100-sxm
  stepload subscribe tcp://localhost:20380 --duration 10m --out dynamo.jsonl
  stepload subscribe http://localhost:8000 --out trtllm.jsonl`
}

func (c *subscribeCmd) Run(ctx context.Context, env *cli.Env) error {
	settings := c.Deployment
	sources, err := subscribe.Sources(c.Addresses, c.Format)
	if c.Duration < 0 {
		err = errors.New("--duration cannot be negative")
	}
	err = cmp.Or(err, settings.Check())
	if err != nil {
		return err
	}
	if c.Duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Duration)
		defer cancel()
	}
	warnings := env.Warnings(false)
	defer warnings.Flush()
	log := &subscribe.Log{Out: env.Stdout, Spec: settings, Warn: warnings.Add, Say: func(text string) {
		fmt.Fprintln(env.Stderr, cli.SafeLines(text))
	}}
	if c.Out == "-" {
		return logSteps(ctx, log, sources)
	}
	file, err := createNew(c.Out)
	if err != nil {
		return err
	}
	log.Out = file
	err = cmp.Or(logSteps(ctx, log, sources), file.Close())
	if log.Steps == 0 {
		_ = os.Remove(c.Out) // it holds nothing
	}
	return err
}

func logSteps(ctx context.Context, log *subscribe.Log, sources []subscribe.Source) error {
	err := log.Record(ctx, sources)
	if log.Steps == 0 {
		return cmp.Or(err, errors.New("no step came; the server publishes steps only while it has requests"))
	}
	text := fmt.Sprintf("Wrote %s. Dropped on the way: %s.", human.Plural(log.Steps, "step"), human.Count(log.Dropped))
	if len(log.Unusable) > 0 {
		text += " Left out: " + human.Causes(log.Unusable) + "."
	}
	log.Say(text)
	return err
}

// createNew never replaces a file, since that would be a measurement.
func createNew(path string) (*os.File, error) {
	_ = os.MkdirAll(filepath.Dir(path), 0o777) // OpenFile says what is wrong
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%s exists; name another --out, or delete it", path)
	}
	return file, err
}
