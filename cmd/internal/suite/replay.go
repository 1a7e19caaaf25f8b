package suite

import (
	"context"
	"errors"
	"math"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// A Replay is a run with its log and its projector open. Close it after use.
type Replay struct {
	Log       *input.Log
	Spec      model.Spec // flags over suite over log
	Projector *perfmodel.Projector

	run      Run
	env      *cli.Env
	failures *cli.Warnings
}

// Open opens the run's log and projector.
func (r Run) Open(ctx context.Context, env *cli.Env) (*Replay, error) {
	open := r.Input.For(r.Deploy).Open
	if r.Sample > 0 {
		open = r.Input.For(r.Deploy).OpenTwice
	}
	log, err := open(ctx, env, r.Log...)
	if err != nil {
		return nil, err
	}
	return r.attach(env, log)
}

// Follow is Open for a log that is still being written. The log ends when ctx does, so
// give Run a context that outlasts it.
func (r Run) Follow(ctx context.Context, env *cli.Env) (*Replay, error) {
	if r.Sample > 0 || len(r.Log) != 1 {
		return nil, errors.New("following takes one log, and no --sample, which must see the whole log first")
	}
	log, err := r.Input.For(r.Deploy).Follow(ctx, env, r.Log[0])
	if err != nil {
		return nil, err
	}
	return r.attach(env, log)
}

func (r Run) attach(env *cli.Env, log *input.Log) (replay *Replay, err error) {
	replay = &Replay{Log: log, run: r, env: env, failures: env.Warnings(r.Input.Strict)}
	replay.Spec, err = r.Spec(log)
	if r.ModelOptional && log.Run().Detail == model.DetailWindows && replay.Spec.Device == "" && !r.PerfModel.Chosen() {
		replay.Projector = new(perfmodel.Projector)
	} else if err == nil {
		replay.Projector, err = r.PerfModel.Open(replay.Spec, Warner(log))
	}
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	log.MatchEngines(replay.Projector.Deployment)
	return replay, nil
}

// Spec lays the run's flags over what its log says, and warns of contradictions.
func (r Run) Spec(log *input.Log) (model.Spec, error) {
	spec, warnings := r.Deploy.OverLog(log.Run().Spec)
	return spec, Warner(log).All(warnings)
}

// Warner names the log in warnings that have no place of their own.
func Warner(log *input.Log) perfmodel.Warn {
	name := log.Run().Name
	return func(w model.Warning) error {
		if w.File == "" {
			w.File = name
		}
		return log.Warn(w)
	}
}

// Run is projector.Replay on the run, or on its sample. It also prints the failed
// projections as warnings, folded, with the model's stderr. Deliver must not touch Log.
func (r *Replay) Run(ctx context.Context, deliver func(*projector.Result) error) error {
	options := projector.Options{Parallel: r.Projector.Parallel}
	options.Terms, _ = projector.ParseTermMap(r.run.Terms) // the flags have been checked
	if r.run.Sample > 0 {
		var err error
		options.Sample, err = projector.NewSample(ctx, r.Log, r.run.Sample, r.run.Shares)
		if err != nil {
			return err
		}
		err = r.Log.Rewind()
		if err != nil {
			return err
		}
	}
	defer r.failures.Flush()
	// Failures are held back until a call works: if none does, the replay's error tells the cause.
	var held []model.Warning
	worked, checkTerms := false, r.run.PerfModel.External()
	err := projector.Replay(ctx, r.Log, r.Projector.Projector, options, func(result *projector.Result) error {
		if result.Err != nil {
			held = append(held, model.Warning{Position: result.Step.Source, Kind: "projection failed", Message: result.Err.Error()})
		}
		checkTerms = checkTerms && r.termsAddUp(result, options.Terms)
		worked = worked || result.Scored()
		if worked && held != nil {
			err := perfmodel.Warn(r.failures.Add).All(held)
			if err != nil {
				return err
			}
			held = nil
		}
		return deliver(result)
	})
	if err != nil {
		return err
	}
	return perfmodel.Warn(r.failures.Add).All(held)
}

// termsAddUp warns if a result's terms do not add up, or cannot be set beside a trace's. That never fails a model, even under --strict.
func (r *Replay) termsAddUp(result *projector.Result, classes projector.TermMap) bool {
	if result.Step.Kernels != nil && result.Scored() {
		misfit := classes.Misfit(&result.Estimate)
		if misfit != nil {
			r.env.Warnf("%v", misfit)
		}
		return misfit == nil
	}
	const slack = 0.01 // for rounding
	sum, total := 0.0, result.Estimate.Seconds
	for _, seconds := range result.Estimate.Terms() {
		sum += seconds
	}
	if sum == 0 || math.Abs(sum-total) <= slack*total {
		return true
	}
	r.env.Warnf("%s: the model's terms add up to %s, not to its total of %s; the total is what is scored",
		result.Step.Source, human.Seconds(sum), human.Seconds(total))
	return false
}

// Close ends the projector's processes and closes the log.
func (r *Replay) Close() error { return errors.Join(r.Projector.Close(), r.Log.Close()) }
