package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/report/diagnose"
)

// A diagnosis samples so many steps in all, which takes a minute at 0.1 s a step, but no fewer than
// so many of a run.
const diagnosisSteps, leastRunSteps = 600, 60

type diagnoseCmd struct {
	suite.Args
	Output outputFlags `embed:"" set:"folder=stepcheck-diagnosis"`
	suite.Flags
}

func (*diagnoseCmd) Help() string {
	return `Says which of a model's terms are wrong, by what factor and on which steps, and finds terms that are missing or have the wrong shape. A model names its terms in lines such as 'kv_read time: 0.0031' before 'total time:', or in a worker's breakdown. The logs are one body of evidence, of which 600 steps are sampled; --sample sets the number for each log. A suite's informational runs are left out. A profiler trace measures each term, so one step is enough.

Examples:

  stepcheck diagnose server.log --worker 'python3 model.py -c {context} -t {tokens}'
  stepcheck diagnose rank0.pt.trace.json.gz --worker 'python3 model.py' --term ffn=gemm+experts
  stepcheck diagnose --suite suite.yaml --calibration knobs.json`
}

func (c *diagnoseCmd) Run(ctx context.Context, env *cli.Env) error {
	runs, err := c.Runs(c.Flags)
	if err != nil {
		return err
	}
	runs, err = fittedRuns(env, runs)
	if err != nil {
		return err
	}
	d, err := publish(ctx, env, c.Output, func(ctx context.Context, env *cli.Env) (*diagnose.Diagnosis, error) {
		sampled, err := lo.MapErr(runs, func(run suite.Run, _ int) (*diagnose.Run, error) {
			run.Sample = cmp.Or(run.Sample, max(diagnosisSteps/len(runs), leastRunSteps))
			return sampleRun(ctx, env, run, true)
		})
		if err != nil {
			return nil, err
		}
		return diagnose.New(sampled)
	}, (*diagnose.Diagnosis).Document)
	if err == nil && d.Failed() > 0 {
		return fmt.Errorf("the projection of %s failed, so the diagnosis says nothing of such steps", human.Plural(d.Failed(), "sampled step"))
	}
	return err
}

// fittedRuns returns the runs that a model may be fitted to. An informational one would reward a wrong model.
func fittedRuns(env *cli.Env, runs []suite.Run) (kept []suite.Run, err error) {
	for _, run := range runs {
		if run.Informational {
			env.Warnf("%s is informational, so it is left out of the fit", run.Name)
			continue
		}
		kept, err = append(kept, run), errors.Join(err, input.Exist(run.Log))
	}
	if kept == nil {
		return nil, errors.New("every run is informational")
	}
	return kept, err
}

// sampleRun takes a balanced sample of a run. Unless it is to project them, its steps get a nominal time.
func sampleRun(ctx context.Context, env *cli.Env, run suite.Run, project bool) (_ *diagnose.Run, err error) {
	run.Shares.Balanced = true
	replay, err := run.Open(ctx, env)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, replay.Close()) }()
	if replay.Log.Run().Detail == model.DetailWindows {
		return nil, fmt.Errorf("%s has windows, which tell only a model's level ('stepcheck check' judges it); its terms and knobs need steps or a profiler trace", run.Name)
	}
	if !project {
		replay.Projector.Projector = projector.Constant
	}
	sample := &diagnose.Run{Projector: replay.Projector.Name, Deployment: replay.Projector.Deployment, Terms: run.Terms}
	err = replay.Run(ctx, sample.Add)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", run.Name, err)
	}
	sample.Log = replay.Log.Run()
	sample.Log.Name, sample.Log.Spec = run.Name, replay.Spec
	return sample, nil
}
