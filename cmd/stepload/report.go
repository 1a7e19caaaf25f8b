package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model/document"
	"stepcheck/projector/load/metrics"
	"stepcheck/report/check"
)

type reportCmd struct {
	Paths []string `arg:"" name:"dir" help:"A run's folder, its requests.jsonl, or a folder of runs."`

	Merge   bool            `group:"Figures" help:"Report the runs as one, with exact percentiles over all their requests."`
	Figures metrics.Options `embed:""`

	MaxSlowdown *check.Percent `group:"Figures" placeholder:"PCT" help:"Exit with status 1 if a figure is distinguishably worse than the first path's, by more than this. Both need repeats."`

	Out         string `group:"Output" short:"o" placeholder:"DIR" help:"Also write report.html, the figures and the plots to this folder."`
	JSON        bool   `group:"Output" help:"Print the figures as JSON."`
	FailOnError bool   `group:"Output" help:"Exit with status 1 if a request failed."`
}

func (*reportCmd) Help() string {
	return `Several runs are shown side by side, each against the first. With repeats, each difference gets a confidence interval. The workers of one distributed test are merged.

Examples:

  stepload report stepload-report --objective ttft=300ms
  stepload report before after --max-slowdown 5
  stepload report --merge client-1 client-2 --out both`
}

func (c *reportCmd) Run(ctx context.Context, env *cli.Env) error {
	runs, err := results.Load(ctx, c.Paths, c.Merge, c.Figures)
	if err != nil {
		return err
	}
	for _, run := range runs {
		err := run.Summary.Options.Check()
		if err != nil { // with the objective that the run has stored
			return err
		}
	}
	if c.Out != "" {
		dir, err := c.claim(env, runs)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	if len(runs) > 1 || c.MaxSlowdown != nil {
		return c.compare(env, runs)
	}
	summary := runs[0].Summary
	err = results.Print(env, summary, c.JSON)
	if err == nil && c.Out != "" {
		err = results.WriteFolder(c.Out, summary)
	}
	return cmp.Or(err, results.Verdict(summary, c.FailOnError))
}

// claim lets the figures in a folder of records be rebuilt from those, and from no others.
// They stay the files of the command that made the records.
func (c *reportCmd) claim(env *cli.Env, runs []results.Run) (*outdir.Dir, error) {
	records := filepath.Join(c.Out, results.RecordsFile)
	if len(runs) == 1 {
		env = &cli.Env{Command: results.Maker(runs[0].Summary.Header), Inputs: env.Inputs}
	}
	_, err := os.Stat(records)
	own := len(c.Paths) == 1 && (document.SameFile(c.Paths[0], c.Out) || document.SameFile(c.Paths[0], records))
	if err == nil && !own {
		return nil, fmt.Errorf("%s holds the records and figures of one run; name another --out", c.Out)
	}
	if len(runs) > 1 {
		return outdir.Claim(env, c.Out, results.ComparisonFiles()...)
	}
	return outdir.Claim(env, c.Out, results.SummaryFiles()...)
}

func (c *reportCmd) compare(env *cli.Env, runs []results.Run) error {
	d := results.Comparison(runs)
	err := results.Show(env, d, c.JSON)
	if err == nil && c.Out != "" {
		err = results.Write(env.Command, c.Out, d, "plots/comparison-*.png")
	}
	if err != nil {
		return err
	}
	var verdicts []error
	if c.MaxSlowdown != nil {
		verdicts = append(verdicts, results.CheckSlowdown(env, runs, float64(*c.MaxSlowdown)))
	}
	for _, run := range runs {
		err := results.Verdict(run.Summary, c.FailOnError)
		if err != nil {
			verdicts = append(verdicts, fmt.Errorf("%s: %w", run.Path, err))
		}
	}
	return errors.Join(verdicts...)
}
