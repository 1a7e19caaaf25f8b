package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/simulation"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/target"
)

type simulateCmd struct {
	To     []target.Target `group:"Targets" sep:"none" placeholder:"DEVICE[,KEY=VALUE]" help:"Hardware to try, as in 'stepcheck project': h200,tp=2,weight-bits=fp8,price=3.50. Repeatable."`
	Price  float64         `group:"Targets" placeholder:"P" help:"The hourly price of one --device; without --device, of any target that has no price. Gives the cost per million tokens."`
	Search *bool           `group:"Targets" negatable:"" help:"Find the highest rate that meets --objective (default: with --to or several budgets, and no rate)."`

	Spec      model.Spec      `settings:"Deployment Scheduler Cluster -max-num-batched-tokens -max-model-len"`
	PerfModel perfmodel.Flags `embed:""`
	Budgets   []int           `name:"max-num-batched-tokens" group:"Scheduler" placeholder:"N" help:"The token budget: most tokens in a step. Several are tried in turn (default: vLLM's for the device)."`

	Workload load.Options      `embed:""`
	Text     prompt.Options    `embed:""`
	Figures  metrics.Options   `embed:""`
	Label    string            `group:"Figures" placeholder:"TEXT" help:"A name for the run in tables and plots."`
	Metadata map[string]string `group:"Figures" placeholder:"KEY=VALUE" help:"A pair to add to the JSON. May be repeated."`

	Out           string `group:"Output" short:"o" default:"stepload-simulation" placeholder:"DIR" help:"Where to write the records, figures, plots and step log (default: ${default})."`
	NoFiles       bool   `group:"Output" help:"Write no files."`
	StepLogFormat string `group:"Output" enum:"jsonl,text,none" default:"jsonl" placeholder:"jsonl|text|none" help:"Write the native step log (default), the scheduler's text, or none."`
	JSON          bool   `group:"Output" help:"Print the figures as JSON, with the keys of vllm bench serve."`
	FailOnError   bool   `group:"Output" help:"Exit with status 1 if a request is refused."`
}

func (*simulateCmd) Help() string {
	return `Plays a workload of 'stepload run' through vLLM's scheduling, with each step taking as long as the performance model says. The same flags always give the same figures.

Examples:

  stepload simulate -m llama-3.1-8b -d h100-sxm --rate 20 --requests 1000
  stepload simulate -m qwen3-32b --to h100-sxm,tp=2,price=2.50 --to h200,price=3.50 \
      --max-num-batched-tokens 2048,8192 --prompt-tokens 2000 --objective ttft=1s,tpot=50ms`
}

func (c *simulateCmd) Run(ctx context.Context, env *cli.Env) error {
	if c.NoFiles {
		c.Out = ""
	}
	env.WarnOfSplitBudget(c.Budgets)
	variants := c.variants()
	job, err := c.job(ctx, env, c.searches(len(variants)))
	switch {
	case err != nil:
		return err
	case c.searches(len(variants)):
		return c.search(ctx, env, job, variants)
	case len(variants) > 1:
		return c.compare(ctx, env, job, variants)
	}
	return c.with(env, job, variants[0], func(m scenario.Server, job scenario.Job) error {
		summary, err := simulation.Run(ctx, env, m, job, c.Out, c.StepLogFormat)
		if err == nil {
			err = results.Print(env, summary, c.JSON)
		}
		if err != nil {
			return err
		}
		c.sayWhere(env, summary.Completed > 0)
		return results.Verdict(summary, c.FailOnError)
	})
}

func (c *simulateCmd) job(ctx context.Context, env *cli.Env, searches bool) (scenario.Job, error) {
	job := scenario.Job{Workload: c.Workload, Figures: c.Figures, Label: c.Label, Metadata: c.Metadata, Ranges: true}
	if !(c.Price >= 0 && c.Price < math.Inf(1)) {
		return job, errors.New("--price is that of one device for an hour, such as 2.50")
	}
	err := c.Figures.Check()
	if err == nil && searches {
		job, err = scenario.Prepare(ctx, job)
	}
	if err == nil {
		job.Texts, err = simulation.ReadTexts(ctx, c.Text, job.Workload, env.Warnf)
	}
	return job, err
}

// variants returns each target with each token budget.
func (c *simulateCmd) variants() (all []target.Target) {
	targets, budgets := make([]target.Target, max(len(c.To), 1)), make([]int, max(len(c.Budgets), 1))
	copy(targets, c.To)
	copy(budgets, c.Budgets)
	for _, t := range targets {
		for _, budget := range budgets {
			v := t
			v.Spec = t.Over(model.Spec{TokenBudget: budget, MaxModelLen: c.Workload.MaxModelLen})
			all = append(all, v)
		}
	}
	return all
}

func (c *simulateCmd) searches(variants int) bool {
	if c.Search != nil {
		return *c.Search
	}
	w := c.Workload
	paced := w.Rate > 0 || w.Speed > 0 || w.Arrival == "trace" || w.Arrival == "burst"
	return (variants > 1 || len(c.To) > 0) && !c.Figures.Objective.IsZero() && !paced
}

// with opens a variant's server for one use, with its price, and gives the job its name.
func (c *simulateCmd) with(env *cli.Env, job scenario.Job, v target.Target, use func(scenario.Server, scenario.Job) error) error {
	m, err := scenario.Open(c.PerfModel, v, model.Spec{}, c.Spec, env.Warnings(false).Add)
	if err != nil {
		return err
	}
	priced := c.Spec.Device
	if priced == "" || model.NameOneDevice(priced, m.Spec.Device) {
		m.Price = v.Price.Or(c.Price)
	}
	if v.Load > 0 {
		err = job.Workload.Scale(v.Load)
	}
	if err == nil && len(c.To) > 1 {
		first := c.To[0].Over(c.Spec)
		err = m.WarnIfUntold(first, c.To[0].Text+" and "+v.Text, env.Warnings(false).Add)
	}
	job.Label = cmp.Or(strings.TrimSpace(job.Label+" "+v.Text), m.Title())
	if err == nil {
		err = use(m.Server, job)
	}
	return cmp.Or(err, m.Close())
}

func (c *simulateCmd) search(ctx context.Context, env *cli.Env, job scenario.Job, variants []target.Target) (err error) {
	var dir *outdir.Dir
	if c.Out != "" {
		dir, err = outdir.Claim(env, c.Out, simulation.CapacityFiles()...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	all := simulation.NewCapacities(job)
	for _, v := range variants {
		found, err := c.searchOne(ctx, env, job, v)
		if err != nil {
			return err
		}
		all.Targets = append(all.Targets, found)
	}
	if c.JSON {
		err = env.PrintJSON(all)
	} else {
		_, err = fmt.Fprint(env.Stdout, all)
	}
	all.Warn(env.Warnf)
	if err == nil && dir != nil {
		err = all.Write(dir)
	}
	c.sayWhere(env, err == nil)
	if err == nil && !slices.ContainsFunc(all.Targets, func(t scenario.Capacity) bool { return t.Rate.Known }) {
		return cli.Failedf("no target meets the objective at any rate")
	}
	return err
}

func (c *simulateCmd) searchOne(ctx context.Context, env *cli.Env, job scenario.Job, v target.Target) (found scenario.Capacity, err error) {
	defer env.Status("")
	err = c.with(env, job, v, func(m scenario.Server, job scenario.Job) (err error) {
		env.Status("searching " + job.Label)
		found, err = scenario.FindCapacity(ctx, m, job, scenario.Hint{})
		if err == nil && found.Rate.Known {
			found.RateRange, err = scenario.RateRange(ctx, m, job, found.Rate.Value, 1)
		}
		return err
	})
	var full *scenario.NoRoomError
	if errors.As(err, &full) {
		d := full.Deployment
		return scenario.Capacity{Target: cmp.Or(v.Text, d.Device.ID), Device: d.Device.ID, TP: d.TP, TokenBudget: d.TokenBudget,
			Fits: model.Some(false), Note: "the weights leave no room for a KV cache", Trials: []scenario.Trial{}}, nil
	}
	return found, err
}

var notInFolderName = regexp.MustCompile(`[^\w.]+`)

// compare runs the same load on each variant, in a folder of its own.
func (c *simulateCmd) compare(ctx context.Context, env *cli.Env, job scenario.Job, variants []target.Target) error {
	if c.Out != "" {
		dir, err := outdir.Claim(env, c.Out, results.ComparisonFiles()...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	var runs []results.Run
	var verdict error
	for i, v := range variants {
		err := c.with(env, job, v, func(m scenario.Server, job scenario.Job) error {
			if len(c.Budgets) > 1 {
				job.Label += fmt.Sprintf(", budget %d", v.TokenBudget)
			}
			folder := filepath.Join(c.Out, fmt.Sprintf("%d-%.80s", i+1, notInFolderName.ReplaceAllString(job.Label, "-")))
			summary, err := simulation.Run(ctx, env, m, job, lo.Ternary(c.Out == "", "", folder), c.StepLogFormat)
			if err != nil {
				return err
			}
			runs = append(runs, results.Run{Path: folder, Summary: summary})
			err = results.Verdict(summary, c.FailOnError)
			if err != nil && verdict == nil {
				verdict = fmt.Errorf("%s: %w", job.Label, err)
			}
			return nil
		})
		if errors.As(err, new(*scenario.NoRoomError)) && (len(runs) > 0 || i < len(variants)-1) {
			env.Warnf("left out %v", err)
		} else if err != nil {
			return err
		}
	}
	err := results.PrintComparison(env, runs, c.JSON)
	if err == nil && c.Out != "" {
		err = results.WriteComparison(c.Out, runs)
	}
	c.sayWhere(env, err == nil)
	return cmp.Or(err, verdict)
}

func (c *simulateCmd) sayWhere(env *cli.Env, written bool) {
	if written && c.Out != "" && !c.JSON {
		fmt.Fprintf(env.Stderr, "The files are in %s\n", cli.SafeLines(c.Out))
	}
}
