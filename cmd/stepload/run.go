package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/report/check"
)

type runCmd struct {
	Options drive.Options `embed:""`
	Monitor watch.Options `embed:""`

	Repeat      int            `group:"Comparing" default:"1" placeholder:"N" help:"Run the workload this many times, which gives confidence intervals."`
	Baseline    []string       `group:"Comparing" sep:"none" placeholder:"URL" help:"A server to compare --url with. The two take turns. Repeat it for replicas."`
	MaxSlowdown *check.Percent `group:"Comparing" placeholder:"PCT" help:"Exit with status 1 if a figure is distinguishably worse than the baseline's, by more than this."`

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
  stepload run --url http://localhost:8000 --concurrency 32 --duration 30s --profile
  stepload run --url http://localhost:8000 --trace azure.csv --speed 2
  stepload run --url http://localhost:8000 --rate 5 --duration 10m --telemetry auto --prometheus 9464`
}

func (c *runCmd) Run(ctx context.Context, env *cli.Env) error {
	switch err := c.Options.Check(); {
	case err != nil:
		return err
	case c.Repeat < 1 || c.Repeat > results.MostRepeats:
		return fmt.Errorf("--repeat must be from 1 to %d", results.MostRepeats)
	case c.MaxSlowdown != nil && (len(c.Baseline) == 0 || c.Repeat < 2):
		return errors.New("--max-slowdown needs --baseline and --repeat, such as 5; for stored runs, give it to 'stepload report'")
	case c.NoFiles:
		c.Out = ""
	}
	run, files := c.once, results.RunFiles()
	if c.Repeat > 1 || len(c.Baseline) > 0 {
		run, files = c.repeat, append(files, results.ComparisonFiles()...)
	}
	if c.Out != "" {
		dir, err := outdir.Claim(env, c.Out, files...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	monitor, err := watch.Start(ctx, c.Monitor, env.Warnf)
	if err != nil {
		return err
	}
	defer monitor.Close()
	return run(ctx, env, drive.Setup{Warn: env.Warnf, Status: env.Status, Monitor: monitor, Out: c.Out})
}

func (c *runCmd) once(ctx context.Context, env *cli.Env, setup drive.Setup) error {
	summary, err := drive.Run(ctx, c.Options, setup)
	if summary != nil {
		err = cmp.Or(results.Print(env, summary, c.JSON), err)
	}
	if err != nil {
		return err
	}
	c.sayWhere(env, summary.Completed > 0)
	return results.Verdict(summary, c.FailOnError)
}

func (c *runCmd) sayWhere(env *cli.Env, succeeded bool) {
	what := "The records"
	if succeeded {
		what += " and report.html"
	}
	if c.Out != "" && !c.JSON {
		env.Sayf("%s are in %s", what, c.Out)
	}
}

// A side is a server, or a set of replicas, and its repeats so far.
type side struct {
	options drive.Options
	folder  string
	runs    []results.Run
}

func (c *runCmd) sides(env *cli.Env) (all []*side, err error) {
	add := func(folder, name string, urls []string) {
		o := c.Options
		o.Server.URLs, o.Label = urls, strings.TrimSpace(o.Label+" "+name)
		_, wrong := backend.Configure(o.Server)
		all, err = append(all, &side{options: o, folder: filepath.Join(folder, name)}), cmp.Or(err, wrong)
	}
	own := c.Options.Server
	if len(c.Baseline) > 0 {
		add(c.Out, "baseline", c.Baseline)
		add(c.Out, "candidate", own.URLs)
		return all, err
	}
	if len(own.URLs) > 1 && own.Route == "" {
		env.Warnf("the --url servers are replicas that share the load; to compare two, give one as --baseline")
	}
	add(cmp.Or(c.Out, "run"), "", own.URLs)
	return all, err
}

// repeat runs the sides in the order ABBA, so that a drift in time favours neither, and compares them.
func (c *runCmd) repeat(ctx context.Context, env *cli.Env, setup drive.Setup) error {
	all, err := c.sides(env)
	if err == nil && c.Out != "" { // earlier runs would be mixed with the repeats, or hide them
		err = results.SetAside(c.Out, slices.Concat([]string{"repeat-*", "baseline/repeat-*", "candidate/repeat-*"}, results.RunFiles(), results.ComparisonFiles())...)
	}
	for turn := 0; err == nil && ctx.Err() == nil && turn < c.Repeat*len(all); turn++ {
		err = c.repeatOnce(ctx, env, setup, all[(turn+1)/2%len(all)])
	}
	runs := lo.FlatMap(all, func(s *side, _ int) []results.Run { return s.runs })
	if err != nil || len(runs) == 0 || ctx.Err() != nil && c.MaxSlowdown != nil {
		return cmp.Or(err, errors.New("the repeats were interrupted"))
	}
	report := reportCmd{Out: c.Out, JSON: c.JSON, FailOnError: c.FailOnError, MaxSlowdown: c.MaxSlowdown}
	defer c.sayWhere(env, true)
	return report.compare(env, runs)
}

// repeatOnce leaves out a run that was interrupted, which would be unlike the others.
func (c *runCmd) repeatOnce(ctx context.Context, env *cli.Env, setup drive.Setup, each *side) error {
	path := filepath.Join(each.folder, results.RepeatName(len(each.runs)+1))
	if c.Out != "" {
		setup.Out = path
	}
	env.Sayf("Running %s of %d", path, c.Repeat)
	summary, err := drive.Run(ctx, each.options, setup)
	switch {
	case ctx.Err() != nil:
		return nil
	case err != nil:
		return err
	case summary.Completed == 0:
		return fmt.Errorf("%s: %w", path, results.Verdict(summary, false))
	}
	each.runs = append(each.runs, results.Run{Path: path, Side: each.folder, Summary: summary})
	return nil
}
