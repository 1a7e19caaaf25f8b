package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector/benchmarks"
	"stepcheck/report"
	"stepcheck/report/check"
)

// resultFlags name benchmark results, and say what their files do not.
type resultFlags struct {
	Results   benchmarks.Files `group:"Benchmark results" placeholder:"FILE" help:"Results of serving benchmarks: a CSV, or the JSON of vllm bench serve or stepload. Takes several files."`
	Load      benchmarks.Load  `embed:""`
	Scheduler model.Spec       `settings:"Scheduler"`
}

// read returns no results, and no error, if no flag asks for them.
func (f resultFlags) read(ctx context.Context, deployment model.Spec, numberFormat string, warnings *cli.Warnings) ([]benchmarks.Result, error) {
	if len(f.Results) == 0 && !reflect.ValueOf(f).IsZero() {
		return nil, errors.New("the flags of a benchmark's load and scheduler are for --results; a log has its own batches")
	}
	settings := f.Scheduler.Over(deployment)
	return benchmarks.Read(ctx, f.Results, benchmarks.Given{Settings: settings, Load: f.Load, NumberFormat: numberFormat}, warnings.Add)
}

// resultScoring are the flags that only check has for results.
type resultScoring struct {
	Figures []string `group:"Benchmark results" placeholder:"NAME" help:"The figures that can fail the check: tpot, ttft, throughput, speedup (default: all)."`
	By      []string `group:"Benchmark results" placeholder:"COLUMN" help:"Also print the errors by these columns, such as model,concurrency."`
	Out     string   `group:"Benchmark results" short:"o" placeholder:"DIR" help:"The folder for the CSV, plots and page (default: stepcheck-check)."`
	NoFiles bool     `group:"Benchmark results" help:"Write no folder of results."`
}

func (c *checkCmd) checkResults(ctx context.Context, env *cli.Env) error {
	warnings := env.Warnings(c.Flags.Input.Strict)
	defer warnings.Flush()
	err := errors.Join(c.refuseLogFlags(), c.Limits.Check(), c.Flags.PerfModel.Check())
	if err != nil {
		return err
	}
	results, err := c.Results.read(ctx, c.Flags.Deploy, c.Flags.Input.Numbers, warnings)
	if err != nil {
		return err
	}
	err = c.tryOutputs(env, append(slices.Clone(c.Results.Results), c.Flags.PerfModel.Calibration))
	if err != nil {
		return err
	}
	baseline, err := c.readBaseline()
	if err != nil {
		return err
	}
	options := check.ResultOptions{Limits: checkLimits(c.Limits), Baseline: baseline, Judged: c.Scoring.Figures, By: c.Scoring.By}
	output := outputFlags{Out: cmp.Or(c.Scoring.Out, "stepcheck-check"), NoFiles: c.Scoring.NoFiles, JSON: c.JSON}
	var checked *check.ResultsReport
	err = output.publish(env, func() (*report.Document, error) {
		checked, err = c.scoreResults(ctx, results, options, warnings)
		if err != nil {
			return nil, err
		}
		return checked.Document(), nil
	})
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

func (c *checkCmd) scoreResults(ctx context.Context, results []benchmarks.Result, o check.ResultOptions, warnings *cli.Warnings) (*check.ResultsReport, error) {
	played, err := benchmarks.PlayAll(ctx, results, c.Flags.PerfModel, warnings.Add)
	if err != nil {
		return nil, err
	}
	failed := lo.Filter(played, func(r benchmarks.Played, _ int) bool { return r.Err != nil })
	if len(failed) == len(played) {
		return nil, fmt.Errorf("%s: %w", failed[0].Source, failed[0].Err)
	}
	for _, r := range failed {
		err := warnings.Add(model.Warning{Position: r.Source, Kind: "projection failed", Message: r.Err.Error()})
		if err != nil {
			return nil, err
		}
	}
	checked, err := check.JudgeResults(played, o)
	if err != nil {
		return nil, err
	}
	checked.Notes = append(checked.Notes, benchmarks.Assumptions(results)...)
	return checked, nil
}
