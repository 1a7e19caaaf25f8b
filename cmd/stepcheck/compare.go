package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/compare"
)

type compareCmd struct {
	LogA        string         `arg:"" name:"log-a" help:"The run to compare against, or - for standard input."`
	LogB        string         `arg:"" name:"log-b" help:"The run that may have changed."`
	MaxSlowdown *suite.Percent `placeholder:"PCT" help:"Exit with status 1 if B is slower than this on comparable steps: overall, in a phase, or clearly in a size."`

	Output outputFlags `embed:"" set:"folder=stepcheck-comparison"`
	Deploy model.Spec  `settings:"Deployment"`
	B      sideFlags   `embed:"" prefix:"b-" group:"Where B differs from A"`
	Input  input.Flags `embed:""`
}

// sideFlags are the flags that B may have for itself.
type sideFlags struct {
	With scenario.Target `placeholder:"KEY=VALUE,..." help:"Any of B's deployment flags, as in tp=2,dp=4."`

	Model          string `placeholder:"NAME|PATH" help:"B's --model."`
	Device         string `placeholder:"NAME|PATH" help:"B's --device."`
	TP             int    `name:"tp" placeholder:"N" help:"B's --tp."`
	WeightBits     string `placeholder:"BITS" help:"B's --weight-bits."`
	KVBits         string `name:"kv-bits" placeholder:"BITS" help:"B's --kv-bits."`
	ExpertParallel *bool  `negatable:"" help:"B's --expert-parallel."`
	Scheduling     string `placeholder:"sync|async" help:"B's --scheduling."`
	Eager          *bool  `negatable:"" help:"B's --eager."`

	Where string `placeholder:"KEY=VALUE,..." help:"B's --where; with it, two stretches of one log can be compared."`
	Clock string `placeholder:"NAME" help:"B's --clock."`
	Map   string `placeholder:"KEY=FIELD,..." help:"B's --map."`
}

func (*compareCmd) Help() string {
	return `Splits the difference in time into a different workload and a different speed on comparable steps. It needs no model: deployments only label the runs and, where they differ, add what the built-in model expects.

Examples:

  stepcheck compare before.log after.log --max-slowdown 3
  stepcheck compare tp2.log tp4.log -m qwen3-32b -d b300 -g 2 --b-tp 4
  stepcheck compare server.log server.log --where time=..1m --b-where time=4m..`
}

func (c *compareCmd) Run(ctx context.Context, env *cli.Env) error {
	if c.LogA == "-" && c.LogB == "-" {
		return errors.New("only one of the logs can be standard input")
	}
	with := c.B.With
	if !with.KeepsBatches(model.Spec{}) || len(with.Extra) > 0 || with.Price > 0 {
		return fmt.Errorf("--b-with %s: only the flags of the group Deployment describe a logged run", with.Text)
	}
	var comparison *compare.Comparison
	err := c.Output.publish(env, func() (_ *report.Document, err error) {
		comparison, err = c.compare(ctx, env)
		if err != nil {
			return nil, err
		}
		return comparison.Document(), nil
	})
	if err != nil || c.MaxSlowdown == nil {
		return err
	}
	return gate(env, comparison, float64(*c.MaxSlowdown))
}

// gate holds a comparison to a limit, and warns of what a pass does not cover.
func gate(env *cli.Env, c *compare.Comparison, limitPct float64) error {
	if !c.SlowdownPct.Known {
		return errors.New("--max-slowdown cannot be judged, since the runs have no comparable steps; give both the same workload")
	}
	over := c.Over(limitPct)
	if len(over) > 0 {
		return cli.Failedf("B is over %g%% slower than A in\n  %s", limitPct, strings.Join(over, "\n  "))
	}
	compared := 100 * c.ComparedS / c.B.ActualS
	if compared < 50 {
		env.Warnf("--max-slowdown holds, but on only %.2g%% of B's time; give both runs the same workload", compared)
	}
	pct := 100 * c.StallsS / c.A.ActualS
	if pct > limitPct {
		env.Warnf("--max-slowdown holds, but it does not count stalls, which add %.1f%% to A's time in B", pct)
	}
	return nil
}

func (c *compareCmd) compare(ctx context.Context, env *cli.Env) (*compare.Comparison, error) {
	a, err := openSide(ctx, env, c.LogA, c.Input, c.Deploy)
	if err != nil {
		return nil, err
	}
	defer a.log.Close()
	inputB, deployB := c.B.over(c.Input, c.Deploy)
	b, err := openSide(ctx, env, c.LogB, inputB, deployB)
	if err != nil {
		return nil, err
	}
	defer b.log.Close()

	differ := a.cost != nil && b.cost != nil && a.Deployment != b.Deployment
	var onA, onB float64
	err = a.log.Each(a.Add)
	if err != nil {
		return nil, err
	}
	err = b.log.Each(func(step *model.Step) {
		b.Add(step)
		if differ {
			onA, onB = onA+a.cost.Price(step.Batch).Seconds, onB+b.cost.Price(step.Batch).Seconds
		}
	})
	if err != nil {
		return nil, err
	}
	a.Log, b.Log = a.log.Run(), b.log.Run()
	comparison, err := compare.Compare(&a.Run, &b.Run)
	if err != nil {
		return nil, err
	}
	if differ {
		comparison.ExpectedPct = model.Some(100 * (onB/onA - 1))
	}
	comparison.Notes = append(append(comparison.Notes, unselected(" of A", a.log)...), unselected(" of B", b.log)...)
	return comparison, nil
}

func (f sideFlags) over(in input.Flags, base model.Spec) (input.Flags, model.Spec) {
	in.Where, in.Clock, in.Map = cmp.Or(f.Where, in.Where), cmp.Or(f.Clock, in.Clock), cmp.Or(f.Map, in.Map)
	return in, model.Spec{
		Model: f.Model, Device: f.Device, TP: f.TP, WeightBits: f.WeightBits, KVBits: f.KVBits,
		ExpertParallel: stated(f.ExpertParallel), Scheduling: f.Scheduling, Eager: stated(f.Eager),
	}.Over(f.With.Over(base))
}

func stated(on *bool) model.Optional[bool] {
	return model.Optional[bool]{Value: on != nil && *on, Known: on != nil}
}

// A side is one run of a comparison, with its log open.
type side struct {
	compare.Run
	log  *input.Log
	cost *model.Cost // nil if the deployment is not known
}

func openSide(ctx context.Context, env *cli.Env, path string, in input.Flags, flags model.Spec) (*side, error) {
	log, err := in.For(flags).Open(ctx, env, path)
	if err != nil {
		return nil, err
	}
	spec, warnings := flags.OverLog(log.Run().Spec)
	s := &side{log: log}
	d, _, unknown := model.Resolve(spec)
	switch {
	case unknown == nil:
		s.Deployment = d.String()
		s.cost, err = model.NewCost(d)
	case len(flags.Stated()) > 0:
		warnings = append(warnings, model.Warning{Kind: "deployment unknown", Message: fmt.Sprintf("comparing without a deployment: %v", unknown)})
	}
	err = cmp.Or(err, suite.Warner(log).All(warnings))
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	return s, nil
}
