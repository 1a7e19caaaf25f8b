package main

import (
	"cmp"
	"context"
	"fmt"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/suite"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/targets"
)

type projectCmd struct {
	Logs []string `arg:"" name:"log" help:"A log, or - for standard input."`
	targetFlags

	Output outputFlags `embed:"" set:"folder=stepcheck-projection"`
	suite.Flags
}

func (*projectCmd) Help() string {
	return `The batches are held fixed. The built-in model is first calibrated on the log itself.

A target changes what it names, and keeps the rest of the source: any deployment flag as KEY=VALUE, such as tp=4 or weight-bits=fp8, and price=P for one device an hour. For the built-in model, flops, bandwidth, link and memory scale the device, as in bandwidth=2x. An external model gets any other KEY=VALUE as a setting. A key may have a list (tp=1,2,4) or a range (bandwidth=1x..4x); two such keys give a heat map.

Examples:

  stepcheck project server.log -m qwen3-32b -d h100-sxm -g 2 --to h200 --to b200,tp=1,price=5.50
  stepcheck project server.log -m qwen3-32b -d h100-sxm -g 2 --to bandwidth=1x..4x,flops=1x,2x,4x
  stepcheck project server.log -d h100 --worker 'python3 chip.py' --to next-chip,sram_mb=256`
}

func (c *projectCmd) Run(ctx context.Context, env *cli.Env) error {
	projection, err := publish(ctx, env, c.Output, c.project, func(p *scenario.Projection) *report.Document { return targets.Projection(p, c.To) })
	if err == nil && len(scenario.Answered(projection.Targets)) == 0 {
		return scenario.ErrWithheld
	}
	if err == nil && projection.Failed > 0 {
		err = fmt.Errorf("%d of the steps could not be projected; they are left out of the speed-ups", projection.Failed)
	}
	return err
}

func (c *projectCmd) project(ctx context.Context, env *cli.Env) (*scenario.Projection, error) {
	runs, err := suite.FromLogs(c.Logs, true, c.Flags)
	err = cmp.Or(checkOneRun("project", c.Logs, c.Join), err)
	if err != nil {
		return nil, err
	}
	log, err := c.Input.For(runs[0].Deploy).OpenTwice(ctx, env, c.Logs...)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	source, err := scenario.OpenSource(log, runs[0].Deploy, scenario.FlagsFor(c.PerfModel, scenario.AllTargets(c.To)))
	if err != nil {
		return nil, err
	}
	source.Price = c.Price
	p, err := source.Project(ctx, scenario.AllTargets(c.To), c.Sample)
	if err != nil {
		return nil, err
	}
	p.Notes = append(p.Notes, unselected("", log)...)
	return p, nil
}
