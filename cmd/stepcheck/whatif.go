package main

import (
	"context"
	"errors"
	"math"
	"runtime/debug"
	"slices"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/stepcheck/internal/study"
	"stepcheck/cmd/stepcheck/internal/whatif"
	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/target"
)

type whatifCmd struct {
	Logs  []string      `arg:"" name:"log" help:"A log with request ids, or - for standard input."`
	To    []target.List `required:"" sep:"none" placeholder:"[DEVICE][,KEY=VALUE]" help:"A device or settings to try, as in h200,tp=2. Repeatable."`
	Price float64       `placeholder:"PRICE" help:"The hourly price of one device of the log's own deployment."`
	Join  bool          `help:"Read several logs as the parts of one run."`

	Figures   metrics.Options `embed:""`
	Output    outputFlags     `embed:"" set:"folder=stepcheck-whatif"`
	Settings  model.Spec      `settings:"Deployment Scheduler Cluster"`
	Input     input.Flags     `embed:""`
	PerfModel perfmodel.Flags `embed:""`
}

func (*whatifCmd) Help() string {
	return `Rebuilds the log's requests, calibrates the built-in model on its steps, and serves them again in the simulator: first as they ran, to show how far to trust it, and then on each target.

A target changes what it names and keeps the rest: any deployment or scheduler flag as KEY=VALUE, load=1.5x for more traffic, and price=P for one device an hour. A key may have a list (tp=1,2,4) or a range (load=1x..2x); two such keys give heat maps.

Examples:

  stepcheck whatif steps.jsonl --to max-num-batched-tokens=512,2048,8192
  stepcheck whatif steps.jsonl --to h200,price=3.50 --to tp=2,load=2x --objective ttft=1s,tpot=50ms`
}

func (c *whatifCmd) Run(ctx context.Context, env *cli.Env) error {
	switch {
	case len(c.Logs) > 1 && !c.Join:
		return errors.New("whatif takes one run; --join reads several logs as its parts")
	case !(c.Price >= 0) || math.IsInf(c.Price, 0):
		return errors.New("--price is that of one device for an hour, such as 2.50")
	}
	err := c.Figures.Check()
	if err != nil {
		return err
	}
	if len(c.Figures.Percentiles) > 0 && !slices.Contains(c.Figures.Percentiles, 99) {
		c.Figures.Percentiles = append(c.Figures.Percentiles, 99)
	}
	defer debug.SetGCPercent(debug.SetGCPercent(200)) // a simulated run leaves much garbage
	var answer *whatif.Answer
	err = c.Output.deliver(env, func() (_ result, err error) {
		answer, err = c.answer(ctx, env)
		return answer, err
	})
	if err == nil && c.Figures.Attainment > 0 && !answer.AnyMeets(c.Figures.Attainment) {
		return cli.Failedf("on no target do %g%% of the requests meet the SLO", c.Figures.Attainment)
	}
	return err
}

func (c *whatifCmd) answer(ctx context.Context, env *cli.Env) (*whatif.Answer, error) {
	log, err := c.Input.For(c.Settings).Open(ctx, env, c.Logs...)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	run := log.Run()
	measured := metrics.New(record.Header{Start: time.Unix(0, 0).UTC(), Backend: "log", Model: run.Spec.Model, Simulated: run.Simulated}, c.Figures)
	source, err := study.ReadSource(log, c.Settings, c.PerfModel, measured)
	if err != nil {
		return nil, err
	}
	measured.End(record.End{})
	answer, err := whatif.Question{
		Log: run.Name, Source: source, Measured: measured.Summary(), Targets: c.To, Figures: c.Figures, Price: c.Price, Warn: log.Warn,
	}.Answer(ctx)
	if err != nil {
		return nil, err
	}
	answer.Notes = append(answer.Notes, unselected("", log)...)
	return answer, nil
}
