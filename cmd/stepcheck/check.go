package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/benchmarks"
	"stepcheck/projector/perfmodel"
	"stepcheck/report/check"
)

type checkCmd struct {
	Args   suite.Args   `embed:""`
	Limits check.Limits `embed:""`

	Baseline     string `group:"Baseline" placeholder:"FILE" help:"Fail on what is worse than in this file."`
	SaveBaseline string `group:"Baseline" placeholder:"FILE" help:"Record the scores, unless the check fails."`

	JUnit    string `name:"junit" group:"Output" placeholder:"FILE" help:"Write JUnit XML."`
	Markdown string `group:"Output" placeholder:"FILE" help:"Write Markdown for a pull request."`
	JSON     bool   `name:"json" group:"Output" help:"Print JSON in place of the table."`
	NoFiles  bool   `group:"Output" help:"Write no folder, which only --results does."`

	Flags   suite.Flags   `embed:""`
	Results resultFlags   `embed:""`
	Scoring resultScoring `embed:""`
}

func (checkCmd) Help() string {
	return `Errors cancel, so each phase is judged as well as the whole run. The exit status is 1 if a run fails, and 2 if one could not be scored.

Examples:

	stepcheck check server.log -m llama-3.1-8b -d h100-sxm --max-mape 15 --max-bias 10
	stepcheck check --suite suite.yaml --save-baseline baseline.json
	stepcheck check --suite suite.yaml --baseline baseline.json --junit check.xml
	stepcheck check --results benchmarks.csv --figures tpot,speedup --max-mape 10
	stepcheck check --results vllm-*.json -d h200 -g 2`
}

func (c *checkCmd) Run(ctx context.Context, env *cli.Env) error {
	if !reflect.ValueOf(c.Results).IsZero() || !reflect.ValueOf(c.Scoring).IsZero() {
		return c.checkResults(ctx, env)
	}
	runs, err := c.Args.Runs(c.Flags)
	if err != nil {
		return err
	}
	baseline, err := c.prepare(env, c.Args.Inputs(runs))
	if err != nil {
		return err
	}
	scored := make([]check.Run, len(runs))
	for i, run := range runs {
		scored[i] = check.Run{Limits: suite.Overlay(c.Limits, run.Limits), Informational: run.Informational}
		if run.Sample > 0 {
			run.Shares.Least = scored[i].Limits.SampleLeast(run.Name, baseline)
		}
		scored[i].Score, scored[i].Err = scoreRun(ctx, env, run)
		scored[i].Score.Name = run.Name
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	checked := check.Judge(scored, baseline)
	return errors.Join(env.Print(checked.Document(), c.JSON), c.conclude(env, checked))
}

// prepare tries the outputs before the work, and returns the baseline, if one is named. It takes
// --save-baseline as the request to replace a baseline, whoever wrote it: it mostly comes from git.
func (c *checkCmd) prepare(env *cli.Env, inputs []string) (*check.Baseline, error) {
	if c.Limits.Tolerance != nil && c.Baseline == "" && c.SaveBaseline == "" {
		return nil, errors.New("--tolerance is for --baseline, which is not given")
	}
	if !document.SameFile(c.Baseline, c.SaveBaseline) {
		inputs = append(inputs, c.Baseline)
	}
	info, err := os.Stat(c.SaveBaseline)
	if err == nil && info.Mode().IsRegular() {
		_, err = document.ReadFile("baseline", c.SaveBaseline, check.ReadBaseline)
		if err == nil {
			_ = outdir.Adopt(env.Command, c.SaveBaseline) // Try says what is wrong
		}
	}
	err = cmp.Or(c.Limits.Check(), outdir.Try(env.Command, inputs,
		outdir.File{Flag: "--junit", Path: c.JUnit}, outdir.File{Flag: "--markdown", Path: c.Markdown}, outdir.File{Flag: "--save-baseline", Path: c.SaveBaseline}))
	if err != nil || c.Baseline == "" {
		return nil, err
	}
	baseline, err := document.ReadFile("baseline", c.Baseline, check.ReadBaseline)
	if errors.Is(err, os.ErrNotExist) {
		err = fmt.Errorf("%w; --save-baseline makes one", err)
	}
	return baseline, err
}

func scoreRun(ctx context.Context, env *cli.Env, run suite.Run) (check.Score, error) {
	replay, err := run.Open(ctx, env)
	if err != nil {
		return check.Score{}, err
	}
	scorer := check.NewScorer()
	err = replay.Run(ctx, scorer.Add)
	err = errors.Join(err, replay.Close())
	if err != nil {
		return check.Score{}, err
	}
	score := scorer.Score(replay.Log.Run())
	score.Projector, score.Deployment = replay.Projector.Name, replay.Projector.Subject
	score.Unselected, score.SampleLeast = replay.Log.Unselected(), run.Shares.Least
	score.InSample = replay.Projector.FittedOn(score.Groups[0].Count, score.Groups[0].ActualS)
	return score, nil
}

// conclude writes the files that were asked for, and the baseline if nothing failed. It turns the
// outcome into an exit status.
func (c *checkCmd) conclude(env *cli.Env, checked *check.Report) error {
	file := func(path string, write func(io.Writer) error) error {
		if path == "" {
			return nil
		}
		return outdir.WriteFile(env.Command, path, write)
	}
	err := cmp.Or(file(c.JUnit, checked.WriteJUnit), file(c.Markdown, checked.Document().WriteMarkdown), checkFailure(checked))
	if c.SaveBaseline == "" {
		return err
	}
	if err != nil {
		env.Warnf("%s was not saved, since the check did not pass", c.SaveBaseline)
		return err
	}
	err = file(c.SaveBaseline, checked.Baseline().Write)
	if err == nil {
		fmt.Fprintf(env.Stderr, "Saved the baseline as %s\n", cli.SafeLines(c.SaveBaseline))
	}
	return err
}

// checkFailure names the runs that decided the outcome and, if it is an error, the first cause.
func checkFailure(checked *check.Report) error {
	i := slices.IndexFunc(checked.Runs, func(run check.Verdict) bool { return run.Outcome == check.Errored })
	failed := lo.FilterMap(checked.Runs, func(run check.Verdict, _ int) (string, bool) { return run.Name, run.Outcome == check.Failed })
	if i >= 0 {
		return fmt.Errorf("cannot check %s: %s", checked.Runs[i].Name, checked.Runs[i].Failures[0])
	} else if len(failed) > 0 {
		return cli.Failedf("the check failed on %s", strings.Join(failed, ", "))
	}
	return nil
}

// resultFlags name benchmark results, and say what their files do not.
type resultFlags struct {
	Results   benchmarks.Files `group:"Benchmark results" placeholder:"FILE" help:"Results of serving benchmarks: a CSV, or the JSON of vllm bench serve or stepload. Takes several files; - is standard input."`
	Load      benchmarks.Load  `embed:""`
	Scheduler model.Spec       `settings:"Scheduler"`
}

// read returns no results, and no error, if no flag asks for them.
func (f resultFlags) read(ctx context.Context, env *cli.Env, deployment model.Spec, numberFormat string, warnings *cli.Warnings) ([]benchmarks.Result, error) {
	if len(f.Results) == 0 && !reflect.ValueOf(f).IsZero() {
		return nil, errors.New("the flags of a benchmark's load and scheduler are for --results; a log has its own batches")
	}
	settings := f.Scheduler.Over(deployment)
	return benchmarks.Read(ctx, f.Results, benchmarks.Given{Settings: settings, Load: f.Load, NumberFormat: numberFormat, Stdin: env.Stdin}, warnings.Add)
}

// resultScoring are the flags that only check has for results.
type resultScoring struct {
	Figures []string `group:"Benchmark results" placeholder:"NAME" help:"The figures that can fail the check: tpot, ttft, throughput, speedup (default: all)."`
	By      []string `group:"Benchmark results" placeholder:"COLUMN" help:"Also print the errors by these columns, such as model,concurrency."`
	Out     string   `group:"Benchmark results" short:"o" placeholder:"DIR" help:"The folder for the CSV, plots and page (default: stepcheck-check)."`
}

func (c *checkCmd) checkResults(ctx context.Context, env *cli.Env) error {
	warnings := env.Warnings(c.Flags.Input.Strict)
	defer warnings.Flush()
	err := errors.Join(c.refuseLogFlags(), c.Flags.PerfModel.Check())
	if err != nil {
		return err
	}
	results, err := c.Results.read(ctx, env, c.Flags.Deploy, c.Flags.Input.Numbers, warnings)
	if err != nil {
		return err
	}
	baseline, err := c.prepare(env, append(slices.Clone(c.Results.Results), c.Flags.PerfModel.Calibration))
	if err != nil {
		return err
	}
	output := outputFlags{Out: cmp.Or(c.Scoring.Out, "stepcheck-check"), NoFiles: c.NoFiles, JSON: c.JSON}
	checked, err := publish(ctx, env, output, func(ctx context.Context, _ *cli.Env) (*check.ResultsReport, error) {
		return c.scoreResults(ctx, results, baseline, warnings)
	}, (*check.ResultsReport).Document)
	if err != nil {
		return err
	}
	return c.conclude(env, checked.Report)
}

func (c *checkCmd) refuseLogFlags() error {
	forLogs := c.Flags.Input
	forLogs.Strict, forLogs.Numbers = false, ""
	switch {
	case len(c.Results.Results) == 0:
		return errors.New("--out, --figures, --by and the flags of a load or a scheduler are for --results; a log has its own batches")
	case len(c.Args.Logs) > 0 || c.Args.Suite != "" || c.Args.Join:
		return errors.New("check takes logs or --results, not both: run it once for each")
	case c.Flags.Sample != 0 || !reflect.DeepEqual(forLogs, input.Flags{}):
		return errors.New("--sample and the flags that read or select a log's steps do not apply to --results")
	}
	return nil
}

func (c *checkCmd) scoreResults(ctx context.Context, results []benchmarks.Result, baseline *check.Baseline, warnings *cli.Warnings) (*check.ResultsReport, error) {
	played, err := benchmarks.PlayAll(ctx, results, c.Flags.PerfModel, warnings.Add)
	if err != nil {
		return nil, err
	}
	failed := lo.FilterMap(played, func(r benchmarks.Played, _ int) (model.Warning, bool) {
		return model.Warning{Position: r.Source, Kind: "projection failed", Message: fmt.Sprint(r.Err)}, r.Err != nil
	})
	if len(failed) == len(played) {
		return nil, fmt.Errorf("%s: %w", played[0].Source, played[0].Err)
	}
	checked, err := check.JudgeResults(played, check.ResultOptions{Limits: c.Limits, Baseline: baseline, Judged: c.Scoring.Figures, By: c.Scoring.By})
	if err != nil {
		return nil, err
	}
	checked.Notes = append(checked.Notes, benchmarks.Assumptions(results)...)
	return checked, perfmodel.Warn(warnings.Add).All(failed)
}
