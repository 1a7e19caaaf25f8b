package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/projector/scenario"
	"stepcheck/report/check"
	"stepcheck/report/compare"
)

type compareCmd struct {
	LogA           string         `arg:"" name:"log-a" help:"The run to compare against, or - for standard input."`
	LogB           string         `arg:"" name:"log-b" help:"The run that may have changed."`
	MaxSlowdown    *check.Percent `placeholder:"PCT" help:"Exit with status 1 if B is slower than this on comparable steps: overall, in a phase, or clearly in a size."`
	MaxLatencyRise *check.Percent `placeholder:"PCT" help:"Exit with status 1 if the mean or the p99 of TTFT or ITL rose by more than this."`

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
	return `Says how TTFT and ITL changed, and why: the settings and release that differ, the load, and the speed of comparable steps. It needs no model, but with a known deployment it also says how much each change explains.

Examples:

  stepcheck compare last-week.log today.log
  stepcheck compare before.jsonl after.jsonl --max-latency-rise 10 --max-slowdown 3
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
	comparison, err := publish(ctx, env, c.Output, c.compare, (*compare.Comparison).Document)
	if err == nil && c.MaxLatencyRise != nil {
		err = gateLatency(comparison.Latency, float64(*c.MaxLatencyRise))
	}
	if err == nil && c.MaxSlowdown != nil {
		err = gate(env, comparison, float64(*c.MaxSlowdown))
	}
	return err
}

func gateLatency(l compare.Latency, limitPct float64) error {
	over, err := l.Over(limitPct)
	if err != nil {
		return fmt.Errorf("--max-latency-rise cannot be judged: %w", err)
	} else if len(over) > 0 {
		return cli.Failedf("latency rose by over %g%%:\n  %s", limitPct, strings.Join(over, "\n  "))
	}
	return nil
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
	if compared < 50 && len(c.Phases) > 0 {
		env.Warnf("--max-slowdown holds, but on only %.2g%% of B's time; give both runs the same workload", compared)
	}
	pct := 100 * c.StallsS / c.A.ActualS
	if pct > limitPct {
		env.Warnf("--max-slowdown holds, but it does not count stalls, which add %.1f%% to A's time in B", pct)
	}
	return nil
}

func (c *compareCmd) compare(ctx context.Context, env *cli.Env) (*compare.Comparison, error) {
	logA, err := c.Input.For(c.Deploy).OpenTwice(ctx, env, c.LogA)
	if err != nil {
		return nil, err
	}
	defer logA.Close()
	inputB, deployB := c.B.over(c.Input, c.Deploy)
	logB, err := inputB.For(deployB).Open(ctx, env, c.LogB)
	if err != nil {
		return nil, err
	}
	defer logB.Close()
	a, err := readSide(ctx, logA, c.Deploy, deployB.Over(logB.Run().Spec), nil)
	if err != nil {
		return nil, err
	}
	b, err := readSide(ctx, logB, deployB, c.Deploy.Over(logA.Run().Spec), a)
	if err != nil {
		return nil, err
	}
	comparison := compare.Compare(a, b)
	comparison.Notes = slices.Concat(comparison.Notes, unselected(" of A", logA), unselected(" of B", logB))
	err = comparison.Explain(ctx, a, logA)
	if err != nil && ctx.Err() == nil {
		comparison.Notes, err = append(comparison.Notes, fmt.Sprintf("How much each change explains is not known: %v", err)), nil
	}
	return comparison, err
}

// readSide takes the other side's device for a log that names none, as a default log does.
func readSide(ctx context.Context, log *input.Log, given, other model.Spec, a *compare.Run) (*compare.Run, error) {
	spec, warnings := given.OverLog(log.Run().Spec)
	spec.Device = cmp.Or(spec.Device, other.Device)
	_, _, unknown := model.Resolve(spec)
	if unknown != nil && len(given.Stated()) > 0 {
		warnings = append(warnings, model.Warning{Kind: "deployment unknown", Message: fmt.Sprintf("comparing without a deployment: %v", unknown)})
	}
	err := suite.Warner(log).All(warnings)
	if err != nil {
		return nil, err
	}
	return compare.Read(ctx, log, spec, a)
}

func (f sideFlags) over(in input.Flags, base model.Spec) (input.Flags, model.Spec) {
	in.Where, in.Clock, in.Map = cmp.Or(f.Where, in.Where), cmp.Or(f.Clock, in.Clock), cmp.Or(f.Map, in.Map)
	return in, model.Spec{
		Model: f.Model, Device: f.Device, TP: f.TP, WeightBits: f.WeightBits, KVBits: f.KVBits,
		ExpertParallel: ifGiven(f.ExpertParallel), Scheduling: f.Scheduling, Eager: ifGiven(f.Eager),
	}.Over(f.With.Over(base))
}

func ifGiven(flag *bool) model.Optional[bool] {
	return model.Optional[bool]{Value: lo.FromPtr(flag), Known: flag != nil}
}
