package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
	"stepcheck/report/targets"
)

type simulateCmd struct {
	To     []scenario.TargetList `group:"Targets" sep:"none" placeholder:"DEVICE[,KEY=VALUE]" help:"Hardware to try, as in 'stepcheck project': h200,tp=2,weight-bits=fp8,price=3.50. Repeatable."`
	Price  scenario.Price        `group:"Targets" placeholder:"P" help:"The hourly price of one --device; without --device, of any target that has no price. Gives the cost per million tokens."`
	Search *bool                 `group:"Targets" negatable:"" help:"Find the highest rate that meets --objective (default: with --to or several budgets, and no rate)."`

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

	source *scenario.Source
}

func (*simulateCmd) Help() string {
	return `Plays a workload of 'stepload run' through vLLM's scheduling, with each step taking as long as the performance model says. The same flags always give the same figures.

Examples:

  stepload simulate -m llama-3.1-8b -d h100-sxm --rate 20 --requests 1000
  stepload simulate -m qwen3-32b --to h100-sxm,tp=2,price=2.50 --to h200,price=3.50 \
      --max-num-batched-tokens 2048,8192 --prompt-tokens 2000 --objective ttft=1s,tpot=50ms`
}

func (c *simulateCmd) Run(ctx context.Context, env *cli.Env) error {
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
	noRoom := func(full *scenario.NoRoomError, v scenario.Target) error {
		if c.JSON {
			return errors.Join(full, env.Print(&report.Document{Data: full.Answer(v)}, true))
		}
		return full
	}
	verdicts, err := each(c, env, job, variants, nil, noRoom, func(s *scenario.Server, job scenario.Job, _ int) (verdict, _ error) {
		_, summary, err := c.serve(ctx, env, s, job, c.Out)
		if err != nil {
			return nil, err
		}
		defer c.sayWhere(env, summary.Completed > 0)
		return results.Verdict(summary, c.FailOnError), results.Print(env, summary, c.JSON)
	})
	return cmp.Or(err, errors.Join(verdicts...))
}

func (c *simulateCmd) job(ctx context.Context, env *cli.Env, searches bool) (scenario.Job, error) {
	job := scenario.Job{Workload: c.Workload, Figures: c.Figures, Label: c.Label, Metadata: c.Metadata}
	err := c.Figures.Check()
	if err == nil && searches {
		job, err = scenario.Prepare(ctx, job)
	}
	if err == nil {
		job.Texts, err = readTexts(ctx, c.Text, job.Workload, env.Warnf)
	}
	if err != nil {
		return job, err
	}
	c.source = scenario.NewSource(c.Spec, scenario.FlagsFor(c.PerfModel, scenario.AllTargets(c.To)))
	c.source.Price, c.source.Status = c.Price, env.Status
	return c.source.Expect(ctx, job)
}

// variants returns each target with each token budget.
func (c *simulateCmd) variants() (all []scenario.Target) {
	for _, t := range lo.CoalesceSliceOrEmpty(scenario.AllTargets(c.To), []scenario.Target{{}}) {
		for _, budget := range lo.CoalesceSliceOrEmpty(c.Budgets, []int{0}) {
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

// each answers for every variant, whose job has its name and load. It tries the folder for those files before the work starts.
func each[A any](c *simulateCmd, env *cli.Env, job scenario.Job, variants []scenario.Target, files []string,
	noRoom func(*scenario.NoRoomError, scenario.Target) A, answer func(s *scenario.Server, job scenario.Job, variant int) (A, error),
) ([]A, error) {
	if !c.NoFiles && files != nil {
		dir, err := outdir.Claim(env, c.Out, files...)
		if err != nil {
			return nil, err
		}
		dir.Discard()
	}
	answers, warn := make([]A, len(variants)), env.Warnings(false).Add
	for i, v := range variants {
		s, err := c.source.Open(v, warn)
		full, ok := errors.AsType[*scenario.NoRoomError](err)
		if ok {
			answers[i] = noRoom(full, v)
			continue
		} else if err != nil {
			return nil, err
		}
		own, err := v.Apply(job)
		own.Label = cmp.Or(own.Label, s.Title())
		if err == nil && i > 0 {
			err = s.WarnIfUntold(variants[0].Over(c.Spec), variants[0].Text+" and "+v.Text, warn)
		}
		if err == nil {
			answers[i], err = answer(s, own, i)
		}
		err = cmp.Or(err, s.Close())
		if err != nil {
			return nil, err
		}
	}
	return answers, nil
}

func (c *simulateCmd) search(ctx context.Context, env *cli.Env, job scenario.Job, variants []scenario.Target) error {
	files := []string{report.PageFile, "capacity.json", "capacity.csv", report.PlotFile("capacity"), report.PlotFile("capacity-cost")}
	found, err := each(c, env, job, variants, files, (*scenario.NoRoomError).Capacity, func(s *scenario.Server, job scenario.Job, _ int) (scenario.Capacity, error) {
		defer env.Status("")
		return s.Capacity(ctx, job)
	})
	if err != nil {
		return err
	}
	all := targets.NewCapacities(job, found)
	err = c.publish(env, capacityDocument(all), files...)
	_, met := all.Fastest()
	switch {
	case err != nil || met:
		return err
	case len(scenario.Answered(found)) == 0:
		return scenario.ErrWithheld
	}
	return cli.Failedf("no target meets the objective at any rate")
}

func (c *simulateCmd) publish(env *cli.Env, d *report.Document, files ...string) error {
	err := results.Show(env, d, c.JSON)
	if err == nil && !c.NoFiles {
		err = results.Write(env.Command, c.Out, d, files...)
	}
	c.sayWhere(env, err == nil)
	return err
}

// capacityDocument adds the search's trials and the fastest target's run, as a live sweep shows them.
func capacityDocument(all *targets.Capacities) *report.Document {
	searches := lo.FilterMap(all.Targets, func(c scenario.Capacity, _ int) (results.Search, bool) {
		trials := lo.Map(c.Trials, func(t scenario.Trial, _ int) chart.Point { return chart.Point{X: t.Rate, Y: t.Attainment} })
		return results.Search{Name: all.Name(c), Trials: trials, Winner: c.Rate.Value}, len(trials) > 0
	})
	if len(searches) == 0 {
		return all.Document()
	}
	d := all.Document(results.SearchPlot("capacity", searches, all.Objectives, all.Attainment, all.Unit()))
	fastest, met := all.Fastest()
	if met {
		run := results.Document(fastest.Summary)
		run.Title, run.Simulated = fmt.Sprintf("The run of %s at %g %s a second", all.Name(fastest), fastest.Rate.Value, all.Unit()), false // the page has said so
		d.Parts = []*report.Document{run}
	}
	return d
}

var notInFolderName = regexp.MustCompile(`[^\w.]+`)

// compare runs the same load on each variant, in a folder of its own.
func (c *simulateCmd) compare(ctx context.Context, env *cli.Env, job scenario.Job, variants []scenario.Target) error {
	var runs []results.Run
	answers, err := each(c, env, job, variants, results.ComparisonFiles(), (*scenario.NoRoomError).Answer, func(s *scenario.Server, job scenario.Job, i int) (*scenario.Answer, error) {
		if len(c.Budgets) > 1 {
			job.Label += fmt.Sprintf(", budget %d", variants[i].TokenBudget)
		}
		folder := filepath.Join(c.Out, fmt.Sprintf("%d-%.80s", i+1, notInFolderName.ReplaceAllString(job.Label, "-")))
		answer, summary, err := c.serve(ctx, env, s, job, folder)
		runs = append(runs, results.Run{Path: folder, Summary: summary})
		return answer, err
	})
	if err != nil {
		return err
	} else if len(runs) == 0 {
		d := &report.Document{Data: map[string]string{"schema": "stepload.comparison/1"}}
		return cmp.Or(targets.Served(d, answers), results.Show(env, d, c.JSON),
			errors.New("no target leaves room for a KV cache; use more devices (tp) or fewer bits (weight-bits)"))
	}
	d := results.Comparison(runs)
	err = cmp.Or(targets.Served(d, answers), c.publish(env, d, "plots/comparison-*.png"))
	for _, run := range runs {
		verdict := results.Verdict(run.Summary, c.FailOnError)
		if err == nil && verdict != nil {
			err = fmt.Errorf("%s: %w", run.Summary.Header.Label, verdict)
		}
	}
	return err
}

func (c *simulateCmd) sayWhere(env *cli.Env, written bool) {
	if written && !c.NoFiles && !c.JSON {
		fmt.Fprintf(env.Stderr, "The files are in %s\n", cli.SafeLines(c.Out))
	}
}

// serve simulates a job. Unless --no-files is given, it writes to out the files that a real run has, and the step logs.
func (c *simulateCmd) serve(ctx context.Context, env *cli.Env, s *scenario.Server, job scenario.Job, out string) (*scenario.Answer, *metrics.Summary, error) {
	defer env.Status("")
	if c.NoFiles {
		return s.Serve(ctx, job)
	}
	dir, err := outdir.Claim(env, out, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return nil, nil, err
	}
	defer dir.Discard()
	logs, err := openStepLogs(dir, s, c.StepLogFormat)
	if err != nil {
		return nil, nil, err
	}
	if logs != nil {
		job.Steps = func(replica int, step *model.Step) error { return logs[replica].Write(step) }
	}
	var recorder *results.Recorder
	job.Record = func(h record.Header) (_ scenario.Recorder, err error) {
		recorder, err = results.NewRecorder(out, h, job.Figures)
		return recorder, err
	}
	answer, summary, err := s.Serve(ctx, job)
	if recorder != nil {
		recorder.Close()
	}
	for _, log := range logs {
		err = cmp.Or(err, log.Flush())
	}
	if err != nil || summary.Completed == 0 {
		return answer, summary, err
	}
	return answer, summary, dir.Commit("steps.jsonl", "steps.log", otherLogs+"*.jsonl", otherLogs+"*.log")
}

// otherLogs is the folder of the step logs of all replicas but the first.
const otherLogs = "simulated-replicas/"

// openStepLogs starts a log for each replica, prefill replicas last, or none for the format "none".
func openStepLogs(dir *outdir.Dir, s *scenario.Server, format string) (logs []*parse.Writer, _ error) {
	extension := map[string]string{"jsonl": ".jsonl", "text": ".log"}[format]
	for pool, kind := s, ""; pool != nil && extension != ""; pool, kind = pool.Prefill, "prefill-" {
		for i := range pool.Replicas {
			name := "steps"
			if logs != nil {
				name = fmt.Sprint(otherLogs, kind, i+1)
			}
			file, err := dir.File(name + extension)
			if err != nil {
				return nil, err
			}
			log, err := pool.NewLog(file, format)
			if err != nil {
				return nil, err
			}
			logs = append(logs, log)
		}
	}
	return logs, nil
}

// readTexts returns nil if the options name no file.
func readTexts(ctx context.Context, o prompt.Options, w load.Options, warn func(string, ...any)) (*scenario.Texts, error) {
	err := o.Check(w)
	if err != nil || o.Prompts == "" {
		return nil, err
	}
	if o.Tokenizer == "" || o.Tokenizer == prompt.FromServer {
		return nil, errors.New("with no server to count them, --prompts needs --tokenizer NAME or PATH")
	}
	vocabulary, err := prompt.LoadTokenizer(ctx, o.Tokenizer)
	if err != nil {
		return nil, err
	}
	prompts, err := o.Read(ctx, prompt.Setup{Workload: w, Counter: vocabulary, Added: vocabulary.Added(), Warn: warn})
	if err != nil {
		return nil, err
	}
	t := &scenario.Texts{Source: func() load.Source { return prompt.Cycle(prompts) }, Tokens: map[string][]int32{}}
	for _, p := range prompts {
		t.Tokens[p.Text], err = vocabulary.EncodePrompt(p.Text)
		if err != nil {
			return nil, err
		}
	}
	return t, nil
}
