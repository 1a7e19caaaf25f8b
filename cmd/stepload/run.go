package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/monitor"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load/metrics"
)

type runCmd struct {
	Options drive.Options   `embed:""`
	Monitor monitor.Options `embed:""`

	Repeats repeatFlags `embed:""`

	Out         string `group:"Output" short:"o" default:"stepload-report" placeholder:"DIR" help:"Where to write the records, report.html and the figures (default: ${default})."`
	NoFiles     bool   `group:"Output" help:"Write no files."`
	JSON        bool   `group:"Output" help:"Print the figures as JSON, with the keys of vllm bench serve."`
	FailOnError bool   `group:"Output" help:"Exit with status 1 if a request fails."`
}

func (*runCmd) Help() string {
	return `Each request's record is appended to DIR/requests.jsonl as it ends. Ctrl-C stops the run and reports what it has measured.

Examples:

  stepload run --url http://localhost:8000 --rate 5 --duration 2m --prompt-tokens 1024 --output-tokens 256
  stepload run --url http://localhost:8000 --concurrency 32 --requests 500 --objective ttft=500ms,tpot=50ms
  stepload run --url http://a:8000 --url http://b:8000 --route sticky --turns 4 --think exp:5s --rate 2 --server-metrics
  stepload run --url http://new:8000 --baseline http://old:8000 --repeat 5 --rate 5 --duration 1m --max-slowdown 5
  stepload run --url http://localhost:8000 --trace azure.csv --speed 2
  stepload run --url http://localhost:8000 --rate 5 --duration 10m --telemetry auto --prometheus 9464`
}

func (c *runCmd) Run(ctx context.Context, env *cli.Env) error {
	err := cmp.Or(c.Options.Check(), c.Repeats.check())
	if err != nil {
		return err
	}
	if c.NoFiles {
		c.Out = ""
	}
	if c.Out != "" {
		dir, err := outdir.Claim(env, c.Out, append(results.RunFiles(), lo.Ternary(c.Repeats.given(), results.ComparisonFiles(), nil)...)...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	watch, err := monitor.Start(ctx, c.Monitor, func(message string) { env.Warnf("%s", message) })
	if err != nil {
		return err
	}
	defer watch.Close()
	if c.Repeats.given() {
		return c.repeat(ctx, env, watch)
	}
	summary, err := runOnce(ctx, env, watch, c.Options, c.Out)
	if summary == nil {
		return err
	}
	err = cmp.Or(results.Print(env, summary, c.JSON), err)
	if err != nil {
		return err
	}
	c.sayWhere(env, summary.Completed > 0)
	return results.Verdict(summary, c.FailOnError)
}

func runOnce(ctx context.Context, env *cli.Env, watch *monitor.Monitor, o drive.Options, out string) (*metrics.Summary, error) {
	show, clearProgress := drive.ShowProgress(env)
	defer clearProgress()
	return watch.Run(ctx, o, drive.Setup{Warn: env.Warnf, Progress: show, Out: out}, nil)
}

func (c *runCmd) sayWhere(env *cli.Env, succeeded bool) {
	if c.Out != "" && !c.JSON {
		fmt.Fprintf(env.Stderr, "%s are in %s\n", lo.Ternary(succeeded, "The records and report.html", "The records"), cli.SafeLines(c.Out))
	}
}
