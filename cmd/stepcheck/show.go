package main

import (
	"context"
	"errors"
	"fmt"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/report/describe"
)

type showCmd struct {
	Log          string `arg:"" optional:"" help:"A log that names its deployment; its start-up lines are enough. The sizes that it states beat estimates."`
	JSON         bool   `name:"json" xor:"output" help:"Print JSON."`
	ForwardCases bool   `xor:"output" help:"Print the 'vllm bench forward' command whose cases calibrate this deployment."`

	Deploy model.Spec `settings:"Deployment Scheduler"`
}

func (showCmd) Help() string {
	return `Prints the model's layers, the device's datasheet, the weights per GPU, the KV bytes a token, and how many requests of several lengths the KV cache holds.

Examples:

	stepcheck show -m llama3-70b -d h100-sxm -g 4 -w fp8
	stepcheck show -m deepseek-v3.2 -d h200 --dp 16 --expert-parallel --speculative 2
	stepcheck show -m Qwen/Qwen3-30B-A3B -d "NVIDIA A100-SXM4-80GB" --json
	stepcheck show -m Qwen/Qwen3-32B -d h200 -g 2 --forward-cases`
}

func (c *showCmd) Run(ctx context.Context, env *cli.Env) error {
	logged, err := c.logged(ctx, env)
	if err != nil {
		return err
	}
	spec, warnings := c.Deploy.OverLog(logged)
	if c.ForwardCases {
		return printForward(env, spec, warnings)
	}
	d, more, err := model.Resolve(spec)
	if err != nil {
		return err
	}
	warnings = append(warnings, more...)
	for _, w := range warnings {
		env.Warnf("%s", w)
	}
	return env.Print(describe.Show(d, spec.BlockSize, warnings), c.JSON)
}

// logged returns what the log, if there is one, says of its server.
func (c *showCmd) logged(ctx context.Context, env *cli.Env) (model.Spec, error) {
	if c.Log == "" {
		return model.Spec{}, nil
	}
	log, err := input.Flags{Given: c.Deploy}.Open(ctx, env, c.Log)
	if err == nil {
		defer log.Close()
		return log.Run().Spec, nil
	}
	start, ok := errors.AsType[*parse.StartOnlyError](err)
	if ok {
		return start.Spec, nil
	}
	_, unknown := model.LookupModel(c.Log)
	if unknown == nil {
		err = fmt.Errorf("%w; name a model with --model", err)
	}
	return model.Spec{}, err
}

func printForward(env *cli.Env, spec model.Spec, warnings []model.Warning) error {
	warn := perfmodel.Warn(env.Warnings(false).Add)
	err := warn.All(warnings)
	if err != nil {
		return err
	}
	if spec.SpeculativeTokens.Value > 0 {
		spec.Acceptance = 1 // which a simulator needs, and one step does not
	}
	server, err := scenario.Open(perfmodel.Flags{}, spec, warn)
	if err != nil {
		return err
	}
	defer server.Close()
	_, err = fmt.Fprintln(env.Stdout, describe.Forward(server))
	return err
}
