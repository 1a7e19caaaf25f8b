package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	prometheus "github.com/prometheus/common/model"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/subscribe"
	"stepcheck/model"
)

type subscribeCmd struct {
	Addresses []string      `arg:"" optional:"" name:"address" help:"The URL of each vLLM, SGLang or trtllm-serve; or the ZMQ socket of each of SGLang's or Dynamo's engines (ipc://PATH or tcp://HOST:PORT); or saved /metrics pages."`
	Out       string        `short:"o" default:"steps.jsonl" placeholder:"FILE" help:"The new log (default: ${default}), or - for standard output."`
	Duration  time.Duration `placeholder:"D" help:"Stop after this long (default: at Ctrl-C)."`
	Every     time.Duration `placeholder:"D" help:"The length of a window (default: 10s; for a history, what gives up to about 2,000)."`
	Format    string        `enum:",sglang-fpm,fpm" default:"" placeholder:"sglang-fpm|fpm" help:"Whether a socket is SGLang's or Dynamo's, whose contexts differ by one token (default: by its first message)."`

	Prometheus string              `group:"History" placeholder:"URL" help:"Take the servers' history from this Prometheus server."`
	Since      prometheus.Duration `group:"History" placeholder:"D" help:"How far back, such as 90m or 14d."`
	Select     string              `group:"History" placeholder:"LABELS" help:"Only the series with these labels, as in job=vllm,namespace=prod. =~ takes a pattern."`

	Deployment model.Spec `settings:"Deployment"`
}

func (*subscribeCmd) Help() string {
	return `Writes a native log of what a server publishes: windows from the /metrics of a stock vLLM or SGLang, or steps from TensorRT-LLM, SGLang or Dynamo. It counts what was lost on the way, and waits for a server that is not there yet. The deployment flags go into the log's header.

Examples:

  stepload subscribe http://localhost:8000 -d h100-sxm --duration 10m
  stepload subscribe --prometheus http://localhost:9090 --since 14d --select job=vllm
  python -m sglang.launch_server --model-path Qwen/Qwen3-8B --enable-forward-pass-metrics --forward-pass-metrics-ipc-name ipc://fpm &
  stepload subscribe ipc://fpm.0 -m qwen3-8b -d h100-sxm
  stepload subscribe tcp://localhost:20380 --out dynamo.jsonl`
}

func (c *subscribeCmd) sources() ([]subscribe.Source, error) {
	const usual, windows = 10 * time.Second, 2000
	since := time.Duration(c.Since)
	if since > 0 {
		c.Every = cmp.Or(c.Every, (since / windows).Round(time.Minute), (since / windows).Round(time.Second), time.Second)
	}
	c.Every = cmp.Or(c.Every, usual)
	switch {
	case c.Duration < 0:
		return nil, errors.New("--duration cannot be negative")
	case c.Every < 100*time.Millisecond || c.Every > 12*time.Hour:
		return nil, errors.New("--every must be from 100ms to 12h")
	case (c.Prometheus == "") == (len(c.Addresses) == 0):
		return nil, errors.New("name either a server's address, or --prometheus URL")
	case c.Prometheus == "" && (since != 0 || c.Select != ""):
		return nil, errors.New("--since and --select are for --prometheus")
	case c.Prometheus == "":
		return subscribe.Sources(c.Addresses, c.Format)
	case since < c.Every:
		return nil, errors.New("--prometheus needs --since, such as 14d, of at least --every")
	}
	source, err := subscribe.History(c.Prometheus, since, c.Select)
	return []subscribe.Source{source}, err
}

func (c *subscribeCmd) Run(ctx context.Context, env *cli.Env) error {
	sources, err := c.sources()
	err = cmp.Or(err, c.Deployment.Check())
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
	log := &subscribe.Log{Out: env.Stdout, Spec: c.Deployment, Every: c.Every, Warn: warnings.Add, Sayf: env.Sayf}
	if c.Out == "-" {
		_, err := log.Record(ctx, sources)
		return err
	}
	info, err := os.Stat(c.Out)
	if err == nil && info.Size() == 0 { // as one leaves it that is killed before its first step
		_ = outdir.Remove(env.Command, c.Out)
	}
	file, err := outdir.Start(env.Command, c.Out)
	if err != nil {
		return err
	}
	log.Out = file
	steps, err := log.Record(ctx, sources)
	err = cmp.Or(err, file.Close())
	if steps == 0 {
		_ = outdir.Remove(env.Command, c.Out) // it holds nothing
	}
	return err
}
