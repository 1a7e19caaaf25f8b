package main

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/report/targets"
)

// targetFlags ask about other deployments than that of one run's log.
type targetFlags struct {
	To    []scenario.TargetList `required:"" sep:"none" placeholder:"[DEVICE][,KEY=VALUE]" help:"A device or settings to try, as in h200,tp=2. Repeatable."`
	Price scenario.Price        `placeholder:"PRICE" help:"The hourly price of one device of the log's own deployment."`
	Join  bool                  `help:"Read several logs as the parts of one run."`
}

func checkOneRun(verb string, logs []string, join bool) error {
	if len(logs) > 1 && !join {
		return fmt.Errorf("%s takes one run; --join reads several logs as its parts", verb)
	}
	return nil
}

type whatifCmd struct {
	Logs []string `arg:"" name:"log" help:"A log with request ids, a default vLLM log, or - for standard input."`
	targetFlags

	Figures   metrics.Options `embed:""`
	Output    outputFlags     `embed:"" set:"folder=stepcheck-whatif"`
	Settings  model.Spec      `settings:"Deployment Scheduler Cluster"`
	Input     input.Flags     `embed:""`
	PerfModel perfmodel.Flags `embed:""`
}

func (*whatifCmd) Help() string {
	return `Rebuilds the log's requests, calibrates the built-in model on its steps, and serves them again in the simulator: first as they ran, to show how far to trust it, and then on each target. From a default vLLM log it draws requests like those served. Each answer is supported, rough or withheld; the exit status is 2 if all are withheld.

A target changes what it names and keeps the rest: any deployment or scheduler flag as KEY=VALUE, load=1.5x for more traffic, and price=P for one device an hour. A key may have a list (tp=1,2,4) or a range (load=1x..2x); two such keys give heat maps.

Examples:

  stepcheck whatif steps.jsonl --to max-num-batched-tokens=512,2048,8192
  stepcheck whatif steps.jsonl --to h200,price=3.50 --to tp=2,load=2x --objective ttft=1s,tpot=50ms`
}

func (c *whatifCmd) Run(ctx context.Context, env *cli.Env) error {
	err := cmp.Or(checkOneRun("whatif", c.Logs, c.Join), c.Figures.Check())
	if err != nil {
		return err
	}
	if len(c.Figures.Percentiles) > 0 {
		c.Figures.Percentiles = lo.Union(c.Figures.Percentiles, []float64{99})
	}
	defer debug.SetGCPercent(debug.SetGCPercent(200)) // a simulated run leaves much garbage
	w, err := publish(ctx, env, c.Output, c.answer, (*targets.WhatIf).Document)
	switch {
	case err != nil:
	case len(scenario.Answered(w.Targets)) == 0:
		return scenario.ErrWithheld
	case c.Figures.Attainment > 0 && !slices.ContainsFunc(w.Targets, func(a *scenario.Answer) bool { return a.Figure("attainment_pct") >= c.Figures.Attainment }):
		return cli.Failedf("on no target do %g%% of the requests meet the SLO", c.Figures.Attainment)
	}
	return err
}

func (c *whatifCmd) answer(ctx context.Context, env *cli.Env) (*targets.WhatIf, error) {
	log, err := c.Input.For(c.Settings).Open(ctx, env, c.Logs...)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	defer env.Status("")
	source, err := scenario.OpenSource(log, c.Settings, scenario.FlagsFor(c.PerfModel, scenario.AllTargets(c.To)))
	if err == nil {
		source.Price, source.Status = c.Price, env.Status
		err = source.ReadRequests(ctx, c.Figures)
	}
	if err != nil {
		return nil, err
	}
	answers, err := source.ServeAll(ctx, scenario.AllTargets(c.To), source.Job(c.Figures))
	if err != nil {
		return nil, err
	}
	source.Notes = append(source.Notes, unselected("", log)...)
	return targets.NewWhatIf(log.Run().Name, source, c.To, answers, c.Figures.Objective), nil
}
