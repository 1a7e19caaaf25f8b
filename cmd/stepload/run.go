package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
)

type runCmd struct {
	Options drive.Options `embed:""`
	Monitor watch.Options `embed:""`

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
  stepload run --url http://localhost:8000 --concurrency 32 --duration 30s --profile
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
		files := results.RunFiles()
		if c.Repeats.given() {
			files = append(files, results.ComparisonFiles()...)
		}
		dir, err := outdir.Claim(env, c.Out, files...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	monitor, err := watch.Start(ctx, c.Monitor, func(message string) { env.Warnf("%s", message) })
	if err != nil {
		return err
	}
	defer monitor.Close()
	if c.Repeats.given() {
		return c.repeat(ctx, env, monitor)
	}
	summary, err := drive.Run(ctx, c.Options, drive.Setup{Warn: env.Warnf, Status: env.Status, Monitor: monitor, Out: c.Out})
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

func (c *runCmd) sayWhere(env *cli.Env, succeeded bool) {
	what := "The records"
	if succeeded {
		what += " and report.html"
	}
	if c.Out != "" && !c.JSON {
		fmt.Fprintf(env.Stderr, "%s are in %s\n", what, cli.SafeLines(c.Out))
	}
}

type repeatFlags struct {
	Repeat      int            `group:"Comparing" default:"1" placeholder:"N" help:"Run the workload this many times, which gives confidence intervals."`
	Baseline    []string       `group:"Comparing" sep:"none" placeholder:"URL" help:"A server to compare --url with. The two take turns. Repeat it for replicas."`
	MaxSlowdown *suite.Percent `group:"Comparing" placeholder:"PCT" help:"Exit with status 1 if a figure is distinguishably worse than the baseline's, by more than this."`
}

func (f repeatFlags) given() bool { return f.Repeat > 1 || len(f.Baseline) > 0 }

func (f repeatFlags) check() error {
	switch {
	case f.Repeat < 1 || f.Repeat > results.MostRepeats:
		return fmt.Errorf("--repeat must be from 1 to %d", results.MostRepeats)
	case f.MaxSlowdown != nil && (len(f.Baseline) == 0 || f.Repeat < 2):
		return errors.New("--max-slowdown needs --baseline and --repeat, such as 5; for stored runs, give it to 'stepload report'")
	}
	return nil
}

// A side is a server, or a set of replicas, and its repeats so far.
type side struct {
	options drive.Options
	folder  string
	runs    []results.Run
}

func (c *runCmd) sides() []*side {
	if len(c.Repeats.Baseline) == 0 {
		return []*side{{options: c.Options, folder: cmp.Or(c.Out, "run")}}
	}
	named := func(name string, urls []string) *side {
		o := c.Options
		o.Server.URLs, o.Label = urls, strings.TrimSpace(o.Label+" "+name)
		return &side{options: o, folder: filepath.Join(c.Out, name)}
	}
	return []*side{named("baseline", c.Repeats.Baseline), named("candidate", c.Options.Server.URLs)}
}

// repeat runs the sides in the order ABBA, so that a drift in time favours neither, and compares them.
func (c *runCmd) repeat(ctx context.Context, env *cli.Env, monitor *watch.Monitor) error {
	all := c.sides()
	for _, each := range all {
		_, err := backend.Configure(each.options.Server)
		if err != nil {
			return err
		}
	}
	err := setEarlierAside(c.Out)
	if err != nil {
		return err
	}
	s := c.Options.Server
	if len(all) == 1 && len(s.URLs) > 1 && s.Route == "" {
		env.Warnf("the --url servers are replicas that share the load; to compare two, give one as --baseline")
	}
	order := slices.Clone(all)
	for n := 1; n <= c.Repeats.Repeat; n++ {
		for _, each := range order {
			err := c.repeatOnce(ctx, env, monitor, each, n)
			if err != nil {
				return err
			}
		}
		slices.Reverse(order)
	}
	var runs []results.Run
	for _, each := range all {
		runs = append(runs, each.runs...)
	}
	if len(runs) == 0 || ctx.Err() != nil && c.Repeats.MaxSlowdown != nil {
		return errors.New("the repeats were interrupted")
	}
	report := reportCmd{Out: c.Out, JSON: c.JSON, FailOnError: c.FailOnError, MaxSlowdown: c.Repeats.MaxSlowdown}
	defer c.sayWhere(env, true)
	return report.compare(env, runs)
}

// repeatOnce leaves out a run that was interrupted, which would be unlike the others.
func (c *runCmd) repeatOnce(ctx context.Context, env *cli.Env, monitor *watch.Monitor, each *side, n int) error {
	if ctx.Err() != nil {
		return nil
	}
	path, out := filepath.Join(each.folder, results.RepeatName(n)), ""
	if c.Out != "" {
		out = path
	}
	fmt.Fprintln(env.Stderr, cli.SafeLines(fmt.Sprintf("Running %s of %d", path, c.Repeats.Repeat)))
	summary, err := drive.Run(ctx, each.options, drive.Setup{Warn: env.Warnf, Status: env.Status, Monitor: monitor, Out: out})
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

// setEarlierAside moves the runs that would be mixed with the repeats, or hide them.
func setEarlierAside(out string) error {
	if out == "" {
		return nil
	}
	return results.SetAside(out, slices.Concat([]string{"repeat-*", "baseline/repeat-*", "candidate/repeat-*"}, results.RunFiles(), results.ComparisonFiles())...)
}
