package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepcheck/internal/study"
	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

type projectCmd struct {
	Log   string        `arg:"" help:"A log, or - for standard input."`
	To    []target.List `required:"" sep:"none" placeholder:"DEVICE[,KEY=VALUE]" help:"A device or settings to try, as in h200,tp=2. Repeatable."`
	Price *float64      `placeholder:"PRICE" help:"The hourly price of one device of the log's own deployment."`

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
	if c.Price != nil && (!(*c.Price > 0) || math.IsInf(*c.Price, 0)) {
		return errors.New("--price is that of one device for an hour, such as 2.50")
	}
	var projection *project.Projection
	err := c.Output.deliver(env, func() (_ result, err error) {
		projection, err = c.project(ctx, env)
		return projection, err
	})
	if err == nil && projection.Failed > 0 {
		err = fmt.Errorf("%d of the steps could not be projected; they are left out of the speed-ups", projection.Failed)
	}
	return err
}

func (c *projectCmd) project(ctx context.Context, env *cli.Env) (*project.Projection, error) {
	runs, err := suite.FromLogs([]string{c.Log}, false, c.Flags)
	if err != nil {
		return nil, err
	}
	log, err := c.Input.For(runs[0].Deploy).OpenTwice(ctx, env, c.Log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	spec, err := runs[0].Spec(log)
	if err != nil {
		return nil, err
	}
	s, err := study.Open(log, spec, c.PerfModel, target.All(c.To))
	if err != nil {
		return nil, err
	}
	projection, err := c.run(ctx, env, s, log)
	return projection, cmp.Or(err, s.Close())
}

func (c *projectCmd) run(ctx context.Context, env *cli.Env, s *study.Study, log *input.Log) (p *project.Projection, err error) {
	if c.Price != nil {
		s.SetPrice(*c.Price)
	}
	if c.Sample > 0 {
		s.Options.Sample, err = projector.NewSample(ctx, log, c.Sample, sample.Shares{})
		if err != nil {
			return nil, err
		}
		if err := log.Rewind(); err != nil {
			return nil, err
		}
	}
	failures := env.Warnings(c.Input.Strict)
	defer failures.Flush()
	s.Failed = func(at model.Position, err error) error {
		return failures.Add(model.Warning{Position: at, Kind: "projection failed", Message: err.Error()})
	}
	p, err = s.Run(ctx, log)
	if err != nil {
		return nil, err
	}
	for _, g := range target.Grids(c.To) {
		p.Grids = append(p.Grids, project.Grid{First: g.First, RowKey: g.Rows.Key, Rows: g.Rows.Values, ColumnKey: g.Columns.Key, Columns: g.Columns.Values})
	}
	p.Projector, p.Simulated = s.Projector, p.Simulated || s.Simulated
	p.Notes = append(append(p.Notes, s.Notes...), unselected("", log)...)
	return p, nil
}
