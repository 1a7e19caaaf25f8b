package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/sweep"
	"stepcheck/model/document"
	"stepcheck/model/human"
)

type sweepCmd struct {
	Plan   string `arg:"" help:"A YAML file of servers, workloads and loads. Its commands and paths start from its own folder."`
	Out    string `short:"o" default:"stepload-sweep" placeholder:"DIR" help:"Where the results go (default: ${default}). The points that are finished there are not run again."`
	DryRun bool   `help:"Check the plan and print what would be run."`
	JSON   bool   `help:"Print the results as JSON."`
}

func (*sweepCmd) Help() string {
	return `Starts each server, adds the step recorder if it is vLLM, runs each workload at each load, and stops it again.
After Ctrl-C or a failure, the same command runs what is missing. docs/sweep.md has every key.

This plan.yaml needs no GPU:

  cooldown: 0s
  servers:
    - name: h100
      command: stepload serve -m llama-3.1-8b -d h100-sxm --port {port} --step-log {steps}
  workloads:
    - {name: chat, prompt-tokens: 1024, output-tokens: 64, duration: 5s, rates: [5, 20]}

Example:

  stepload sweep plan.yaml
  stepcheck replay --suite stepload-sweep/suite.yaml`
}

func (c *sweepCmd) Run(ctx context.Context, env *cli.Env) error {
	p, err := document.ReadFile("plan", c.Plan, sweep.ReadPlan)
	if err != nil {
		return err
	}
	if !c.DryRun {
		dir, err := outdir.Claim(env, c.Out, sweep.Files()...)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	out, outErr := filepath.Abs(c.Out)
	home, err := os.Getwd()
	defer func() { _ = os.Chdir(home) }() // before the claim ends
	err = cmp.Or(outErr, err, os.Chdir(filepath.Dir(c.Plan)))
	if err != nil {
		return err
	}
	s := &sweep.Sweep{Plan: p, Out: out}
	if c.DryRun {
		all, err := s.Survey(ctx)
		if err != nil {
			return err
		}
		return results.Show(env, all.Preview(p), c.JSON)
	}
	all, err := s.Run(ctx, env)
	if all == nil {
		return err
	}
	err = errors.Join(err, results.Show(env, all.Document(), c.JSON))
	if err != nil {
		return err
	}
	if all.Count(sweep.Finished) > 0 {
		env.Sayf("\nreport.html, the table and each point's files are in %s", c.Out)
	}
	if all.HasSteps() {
		env.Sayf("To score a model on its steps: %s", human.Quote([]string{"stepcheck", "replay", "--suite", filepath.Join(c.Out, sweep.SuiteFile)}))
	}
	return all.Verdict()
}
