// Package suite says what the runs of a command are, from its arguments or from a suite
// file, and replays each with the projector that it names.
package suite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/report/check"
)

// Flags say how to read and project a run, on the command line or in a suite.
type Flags struct {
	Deploy    model.Spec        `settings:"Deployment" yaml:",inline"`
	Input     input.Flags       `embed:"" yaml:",inline"`
	PerfModel perfmodel.Flags   `embed:"" yaml:",inline"`
	Sample    int               `group:"External model" placeholder:"N" yaml:"sample,omitempty" help:"Score only N steps, spread over phases, sizes and time."`
	Terms     projector.TermMap `name:"term" group:"Profiler traces" mapsep:"none" placeholder:"MINE=CLASS[+CLASS]" yaml:"term,omitempty" help:"Which measured terms one of your model's is: gemm, experts, attention, head, communication or other; or host. Repeatable."`
}

// over returns f, with what it leaves out taken from base.
func (f Flags) over(base Flags) Flags {
	if len(base.Terms) > 0 {
		f.Terms = lo.Assign(base.Terms, f.Terms)
	}
	return Flags{
		Deploy: f.Deploy.Over(base.Deploy), Input: Overlay(f.Input, base.Input),
		PerfModel: f.PerfModel.Over(base.PerfModel), Sample: cmp.Or(f.Sample, base.Sample), Terms: f.Terms,
	}
}

// Overlay returns the struct top, with its zero fields taken from base.
func Overlay[T any](top, base T) T {
	for field, value := range reflect.ValueOf(&top).Elem().Fields() {
		if value.IsZero() {
			value.Set(reflect.ValueOf(base).FieldByIndex(field.Index))
		}
	}
	return top
}

// A Run is one log of one deployment.
type Run struct {
	Name   string `yaml:"name,omitempty"` // unique among a command's runs; by default the log as it was written
	Log    Paths  `yaml:"log"`
	Flags  `yaml:",inline"`
	Limits check.Limits `yaml:",inline"`

	// Informational marks a run that check reports but that cannot fail it.
	Informational bool `yaml:"informational,omitempty"`

	// ModelOptional opens a log of windows that names no device with an empty Projector. Its results are all Unsampled.
	ModelOptional bool `yaml:"-"`

	// Shares say how the sample is shared among the phases.
	Shares sample.Shares `yaml:"-"`
}

// Args name a command's runs: LOG... or --suite FILE.
type Args struct {
	Logs  []string `arg:"" optional:"" name:"log" help:"A log, or - for standard input. Each is a run."`
	Suite string   `placeholder:"FILE" help:"Take the runs from a YAML file whose keys are flag names. A flag beats the file."`
	Join  bool     `help:"Read the logs as the parts of one run."`
}

// Runs returns the runs, with flags laid over what a suite says of each.
func (a Args) Runs(flags Flags) ([]Run, error) {
	switch {
	case a.Suite != "" && (len(a.Logs) > 0 || a.Join):
		return nil, errors.New("give logs or --suite, not both; in a suite, a run's log may be a list of parts")
	case a.Suite != "":
		return Load(a.Suite, flags)
	case len(a.Logs) == 0:
		return nil, errors.New("name a log, or a suite with --suite")
	case len(a.Logs) == 1 && slices.Contains([]string{".yaml", ".yml"}, filepath.Ext(a.Logs[0])):
		return nil, fmt.Errorf("%s is not a log; give a suite as --suite %[1]s", a.Logs[0])
	}
	return FromLogs(a.Logs, a.Join, flags)
}

// Inputs returns all that may be a file that the runs read.
func (a Args) Inputs(runs []Run) []string {
	inputs := []string{a.Suite}
	for _, run := range runs {
		inputs = append(append(inputs, run.Log...), run.Deploy.Model, run.Deploy.Device, run.PerfModel.Calibration)
	}
	return inputs
}

// FromLogs returns a run for each log, or one for all if join is set or they are the traces of its ranks.
func FromLogs(logs []string, join bool, flags Flags) ([]Run, error) {
	runs := lo.Map(logs, func(log string, _ int) Run { return Run{Log: Paths{log}, Flags: flags} })
	if len(logs) > 1 && (join || parse.AreRanks(logs)) {
		runs = []Run{{Log: logs, Flags: flags}}
	}
	return runs, errors.Join(flags.validate(), name(runs))
}

func (f Flags) validate() error {
	if f.Sample < 0 {
		return errors.New("--sample must be at least 1")
	}
	for term := range f.Terms {
		_, err := f.Terms.Classes(term)
		if err != nil {
			return fmt.Errorf("--term %s: %w", term, err)
		}
	}
	return f.PerfModel.Check()
}

// name gives each run that has no name its log's, with a number if that is taken.
func name(runs []Run) error {
	taken := map[string]bool{}
	for _, run := range runs {
		if run.Name != "" && taken[run.Name] {
			return fmt.Errorf("two runs have the name %q", run.Name)
		}
		taken[run.Name] = true
	}
	for i, run := range runs {
		log := filepath.ToSlash(filepath.Clean(run.Log[0]))
		if log == stdin {
			log = "stdin"
		}
		name := log
		for n := 2; taken[name]; n++ {
			name = fmt.Sprintf("%s #%d", log, n)
		}
		runs[i].Name = cmp.Or(run.Name, name)
		taken[runs[i].Name] = true
	}
	return nil
}

const stdin = "-"

// A Replay is a run with its log and its projector open. Close it after use.
type Replay struct {
	Log       *input.Log
	Spec      model.Spec // flags over suite over log
	Projector *perfmodel.Projector

	run Run
	env *cli.Env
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
	replay = &Replay{Log: log, run: r, env: env}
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
func (r *Replay) Run(ctx context.Context, deliver func(*projector.Result) error) (err error) {
	options := projector.Options{Parallel: r.Projector.Parallel, Terms: r.run.Terms}
	if r.run.Sample > 0 {
		options.Sample, err = projector.NewSample(ctx, r.Log, r.run.Sample, r.run.Shares)
		err = cmp.Or(err, r.Log.Rewind())
	}
	if err != nil {
		return err
	}
	failures := r.env.Warnings(r.run.Input.Strict)
	defer failures.Flush()
	// Failures are held back until a call works: if none does, the replay's error tells the cause.
	var held []model.Warning
	worked, checkTerms := false, r.run.PerfModel.External()
	var given []string // a model need not give every term for every step
	err = projector.Replay(ctx, r.Log, r.Projector.Projector, options, func(result *projector.Result) (err error) {
		if result.Err != nil {
			held = append(held, model.Warning{Position: result.Step.Source, Kind: "projection failed", Message: result.Err.Error()})
		} else if !result.Unsampled {
			worked, checkTerms = true, checkTerms && r.termsAddUp(result)
			if result.Step.Kernels != nil {
				given = lo.Union(given, projector.TermNames(&result.Estimate))
			}
		}
		if worked && held != nil {
			err, held = perfmodel.Warn(failures.Add).All(held), nil
		}
		if err != nil {
			return err
		}
		return deliver(result)
	})
	switch unused := lo.Without(slices.Sorted(maps.Keys(r.run.Terms)), given...); {
	case err != nil:
		return err
	case len(unused) > 0 && len(given) > 0:
		return fmt.Errorf("--term: %w", document.Unknown("term", unused[0], given))
	case len(unused) > 0 && r.Log.Run().Kernels == nil: // no error, since a suite's terms go to all its runs
		r.env.Warnf("--term is not used for %s: only a profiler trace of a GPU measures terms", r.Log.Run().Name)
	}
	return perfmodel.Warn(failures.Add).All(held)
}

// termsAddUp warns if a result's terms do not add up, or cannot be set beside a trace's. That never fails a model, even under --strict.
func (r *Replay) termsAddUp(result *projector.Result) bool {
	const slack = 0.01 // for rounding
	var misfit error
	sum, total := lo.Sum(lo.Values(maps.Collect(result.Estimate.Terms()))), result.Estimate.Seconds
	if result.Step.Kernels != nil {
		_, misfit = lo.MapErr(projector.TermNames(&result.Estimate), func(term string, _ int) ([]model.Class, error) { return r.run.Terms.Classes(term) })
	} else if sum != 0 && math.Abs(sum-total) > slack*total {
		misfit = fmt.Errorf("%s: the model's terms add up to %s, not to its total of %s; the total is what is scored", result.Step.Source, human.Seconds(sum), human.Seconds(total))
	}
	if misfit != nil {
		r.env.Warnf("%v", misfit)
	}
	return misfit == nil
}

// Close ends the projector's processes and closes the log.
func (r *Replay) Close() error { return errors.Join(r.Projector.Close(), r.Log.Close()) }
