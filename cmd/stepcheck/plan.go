package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/load/requests"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report/plans"
)

type planCmd struct {
	Logs       []string              `arg:"" name:"log" optional:"" help:"A step log, or - for standard input. It calibrates the model, and gives the requests unless flags do."`
	On         []scenario.TargetList `group:"Question" sep:"none" placeholder:"DEVICE[,price=P][,KEY=VALUE]" help:"Hardware to plan on, with the price of one device for an hour. A setting that it states is not searched. Repeatable (default: --device, or the log's)."`
	GPUs       int                   `group:"Question" name:"gpus" placeholder:"N" help:"Find the most traffic for this many GPUs, or with prices the cheapest tokens. Or give --rate, to find the cheapest plan that carries it."`
	WholeNodes bool                  `group:"Question" help:"Buy GPUs by the node: 8 at a time for most devices, and 4 in a GB200 or GB300 rack."`
	Objective  record.Objectives     `group:"Question" required:"" placeholder:"LIMITS" help:"The SLO: limits on TTFT, TPOT and E2EL, such as ttft=1s,tpot=25ms."`
	Attainment float64               `group:"Question" placeholder:"PCT" help:"The share of requests that must meet the SLO (default: 90)."`

	Output   outputFlags  `embed:"" set:"folder=stepcheck-plan"`
	Workload load.Options `embed:""`
	Spec     model.Spec   `settings:"Deployment Scheduler Cluster -max-num-batched-tokens -max-model-len"`
	Budgets  []int        `group:"Scheduler" name:"max-num-batched-tokens" placeholder:"N" help:"The token budgets to try (default: 256 to 16384)."`

	Format    string          `group:"Input" placeholder:"NAME" help:"The log's format (default: detected; see 'stepcheck list formats')."`
	Clock     string          `group:"Input" placeholder:"NAME" help:"Which of the log's timers is the actual time (default: the best that it has)."`
	Map       string          `group:"Input" placeholder:"KEY=FIELD,..." help:"Read your own CSV or JSON lines, as replay does."`
	Pattern   string          `group:"Input" placeholder:"REGEXP" help:"Read your own text, as replay does."`
	Join      bool            `group:"Input" help:"Read several logs as the parts of one run."`
	Where     string          `group:"Input" placeholder:"KEY=VALUE,..." help:"Use only some of the log's steps: step=100..500, time=30s..2m, engine=1."`
	PerfModel perfmodel.Flags `embed:""`
}

func (*planCmd) Help() string {
	return `Searches TP, DP, EP, PP, replicas, the split between prefill and decode, the token budget and the route, by simulating the workload on each. It prints the best plans, the winner's 'vllm serve' command, and the 'stepload run' command that would confirm it. The exit status is 1 if nothing meets the SLO.

With a log, the deployment flags describe the log's server. Without one, a setting that they state is not searched. --requests and --duration size only the confirming run.

Examples:

  stepcheck plan -m Qwen/Qwen3-32B --on h200 --gpus 8 --prompt-tokens 4000 --output-tokens 500 --objective ttft=1s,tpot=25ms
  stepcheck plan steps.jsonl --on h100-sxm,price=2.50 --on b200,price=5,weight-bits=16,fp8 --rate 40 --objective ttft=2s,tpot=50ms`
}

// BeforeReset keeps the workload's flags that plan refuses out of the help.
func (*planCmd) BeforeReset(parsed *kong.Context) error { //nolint:unparam // the form of kong's hooks
	for _, flag := range parsed.Flags() {
		switch flag.Name {
		case "concurrency", "ramp-to", "ramp", "speed":
			flag.Hidden = true
		case "rate":
			flag.Help = "Find the cheapest plan that carries this many requests a second."
		}
	}
	return nil
}

func (c *planCmd) Run(ctx context.Context, env *cli.Env) error {
	err := c.check()
	if err != nil {
		return err
	}
	env.WarnOfSplitBudget(c.Budgets)
	defer debug.SetGCPercent(debug.SetGCPercent(400)) // a trial leaves much garbage, and little is live
	answer, err := publish(ctx, env, c.Output, c.search, plans.Document)
	switch {
	case err != nil || len(answer.Plans) > 0:
		return err
	case answer.Evidence == scenario.Withheld:
		return fmt.Errorf("the answer is withheld: %s", answer.Failure)
	}
	return cli.Failedf("no plan meets the SLO: %s", answer.Failure)
}

func (c *planCmd) check() error {
	rate := c.Workload.Rate
	switch {
	case (c.GPUs == 0) == (rate == 0):
		return errors.New("give either --gpus N, for the most traffic on so many, or --rate R, for the cheapest plan that carries it")
	case c.GPUs < 0 || !(rate >= 0) || math.IsInf(rate, 0):
		return errors.New("--gpus and --rate must be above 0")
	case slices.ContainsFunc(c.Budgets, func(tokens int) bool { return tokens < 1 }):
		return errors.New("--max-num-batched-tokens must be above 0")
	case c.Workload.RampTo > 0 || c.Workload.Speed > 0 || c.Workload.Concurrency > 0 || c.Workload.Arrival == "burst":
		return errors.New("plan finds the rate of open arrivals, so leave out --concurrency, --ramp-to, --speed and --arrival burst")
	case slices.ContainsFunc(scenario.AllTargets(c.On), func(t scenario.Target) bool { return t.Load > 0 }):
		return errors.New("plan finds the load, so leave load= out of --on")
	}
	return cmp.Or(checkOneRun("plan", c.Logs, c.Join), c.figures().Check(), c.settings().Check())
}

func (c *planCmd) figures() metrics.Options {
	return metrics.Options{Objective: c.Objective, Attainment: c.Attainment}
}

func (c *planCmd) settings() model.Spec {
	return model.Spec{MaxModelLen: c.Workload.MaxModelLen}.Over(c.Spec)
}

func (c *planCmd) search(ctx context.Context, env *cli.Env) (*plan.Answer, error) {
	defer env.Status("")
	q := plan.Question{
		On: lo.CoalesceSliceOrEmpty(scenario.AllTargets(c.On), []scenario.Target{{}}), Budgets: c.Budgets,
		GPUs: c.GPUs, Rate: c.Workload.Rate, WholeNodes: c.WholeNodes, Front: !c.Output.NoFiles,
		Job:      scenario.Job{Workload: c.Workload, Figures: c.figures()},
		Progress: func(layouts int) { env.Status("searching: " + human.Plural(layouts, "layout") + " simulated so far") },
	}
	q.Job.Workload.Rate = 0
	c.PerfModel = scenario.FlagsFor(c.PerfModel, q.On)
	q.Source = scenario.NewSource(c.settings(), c.PerfModel)
	q.Source.Text = c.Workload.Trace != ""
	if len(c.Logs) > 0 {
		err := c.readLog(ctx, env, &q)
		if err != nil {
			return nil, err
		}
	}
	return q.Answer(ctx)
}

// readLog gives the question the log's source, and its requests unless flags describe others.
func (c *planCmd) readLog(ctx context.Context, env *cli.Env, q *plan.Question) error {
	flags := input.Flags{Format: c.Format, Clock: c.Clock, Map: c.Map, Pattern: c.Pattern, Where: c.Where, Numbers: c.Workload.NumberFormat}
	log, err := flags.For(c.Spec).Open(ctx, env, c.Logs...)
	if err != nil {
		return err
	}
	defer log.Close()
	q.Source, err = scenario.OpenSource(log, c.settings(), c.PerfModel)
	if err != nil {
		return err
	}
	w := c.Workload
	if w.Trace != "" || w.PrefixTokens > 0 || !w.PromptTokens.IsZero() || !w.Turns.IsZero() {
		err = q.Source.ReadSteps(ctx)
	} else {
		err = c.readRequests(ctx, q)
	}
	q.Log, q.Notes = log.Run().Name, append(q.Notes, unselected("", log)...)
	q.Notes.AddIf(q.Source.Spec.Eager.Value, "The log's server ran without CUDA graphs, and so do the plans, unless --on says eager=false.")
	q.Notes.AddIf(q.Source.Spec.Scheduling == "sync", "The log's server ran without async scheduling, and so do the plans, unless --on says scheduling=async.")
	q.Notes.AddIf(!c.PerfModel.Chosen(), "'stepload simulate' does not calibrate on the log, so it will find another rate for the same target.")
	return err
}

func (c *planCmd) readRequests(ctx context.Context, q *plan.Question) error {
	source, replicas := q.Source, q.Source.Spec.Replicas
	source.Spec.Replicas = 0 // or each request is repeated for those that the log lacks, and long ones come in bunches
	err := source.ReadRequests(ctx, metrics.Options{})
	source.Spec.Replicas = max(source.Spec.Replicas, replicas)
	if errors.Is(err, requests.ErrNoIDs) {
		return fmt.Errorf("%w\nWith --trace or --prompt-tokens, the log only calibrates the model", err)
	} else if err != nil {
		return err
	}
	q.Notes.AddIf(true, "The log gives the lengths and cached prefixes of %s, which are repeated. "+
		"Their times are drawn anew; --arrival trace speeds up the log's own.", human.Plural(len(source.Traffic.Requests), "request"))
	w := q.Job.Workload
	if w.Traced() {
		q.Job, q.Notes = source.Job(q.Job.Figures), source.Notes
		q.Job.Workload = w
	}
	q.Replay = c.Logs[0]
	if c.Logs[0] == "-" || len(c.Logs) > 1 {
		q.Replay = "LOG"
	}
	return nil
}
