package main

import (
	"context"
	"errors"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/report/describe"
)

type predictCmd struct {
	Context  string `short:"c" required:"" placeholder:"LIST" help:"Each request's tokens cached before the step, as in \"512 0\". 32x1024 stands for 32 requests of 1024."`
	Tokens   string `short:"t" required:"" placeholder:"LIST" help:"Each request's tokens scheduled in the step, as in \"1 64\"."`
	Decoding string `placeholder:"LIST" help:"1 for each request that decodes, else 0 (default: those on a context with one token, and any drafted ones)."`
	JSON     bool   `name:"json" help:"Print JSON."`

	Deploy    model.Spec      `settings:"Deployment"`
	PerfModel perfmodel.Flags `embed:""`
}

func (predictCmd) Help() string {
	return `The text ends with "total time: SECONDS", so predict can itself be a --command.

Examples:

	stepcheck predict -m llama-3.1-8b -d h100-sxm --context "512 0" --tokens "1 64"
	stepcheck predict -m llama3-70b -d h200 -g 4 -c 64x2048 -t 64x1 --json
	stepcheck predict -m deepseek-v3 -d h200 -g 8 --speculative 3 -c 32x4096 -t 32x4`
}

func (c *predictCmd) Run(ctx context.Context, env *cli.Env) error {
	spec, warnings := c.Deploy.OverLog(model.Spec{})
	batch, err := describe.ParseBatch(c.Context, c.Tokens, c.Decoding, spec.SpeculativeTokens.Value)
	if err != nil {
		return err
	}
	p, err := c.PerfModel.Open(spec, func(w model.Warning) error {
		warnings = append(warnings, w)
		return nil
	})
	if err != nil {
		return err
	}
	estimate, err := projector.Ask(ctx, p, batch)
	err = errors.Join(err, p.Close())
	if err != nil {
		return err
	}
	if p.Cost != nil && p.Deployment.Fits(nil) && !p.Deployment.Fits(batch) {
		warnings = append(warnings, model.Warning{Message: "the batch's KV cache does not fit beside the weights, so no server would run this step"})
	}
	for _, w := range warnings {
		env.Warnf("%s", w)
	}
	return env.Print(describe.Predict(p, batch, estimate, warnings), c.JSON)
}
