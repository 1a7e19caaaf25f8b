package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/projector/external"
	"stepcheck/projector/perfmodel"
	"stepcheck/report"
	"stepcheck/report/diagnose"
)

const (
	defaultCalls, mostCalls = 20_000, 1_000_000
	mostKnobs               = 20
)

// knobFlags make calibrate fit an external model.
type knobFlags struct {
	Fit           []string          `group:"Your own model" placeholder:"KNOB=LOW..HIGH" help:"Fit the placeholder {KNOB}, or a worker's setting, within a range. Repeatable."`
	Command       string            `group:"Your own model" placeholder:"TEMPLATE" help:"Your own model, run for each step, as in replay."`
	Worker        string            `group:"Your own model" placeholder:"COMMAND" help:"Your own model, kept running, which is far faster than --command."`
	Calls         int               `group:"Your own model" placeholder:"N" help:"Ask the model about at most N batches (default: 20,000)."`
	Set           map[string]string `group:"Your own model" mapsep:"none" placeholder:"KEY=VALUE" help:"A setting that is not fitted. Repeatable."`
	ResultPattern string            `group:"Your own model" placeholder:"REGEX" help:"Find the time in other output than 'total time: X'."`
	Timeout       time.Duration     `group:"Your own model" placeholder:"D" help:"Kill a call that takes longer (default: 1m)."`
	Jobs          int               `short:"j" group:"Your own model" placeholder:"N" help:"How many calls run at once (default: the cores, up to 16)."`
}

func (f knobFlags) given() bool { return !reflect.ValueOf(f).IsZero() }

func (f knobFlags) knobs() ([]external.Knob, error) {
	all, err := lo.MapErr(f.Fit, func(text string, _ int) (external.Knob, error) { return external.ParseKnob(text) })
	names := lo.Map(all, func(k external.Knob, _ int) string { return k.Name })
	switch twice := lo.FindDuplicates(append(lo.Keys(f.Set), names...)); {
	case err != nil:
		return nil, fmt.Errorf("--fit %w", err)
	case len(all) == 0:
		return nil, errors.New("name your model's knobs with --fit KNOB=LOW..HIGH, and write {KNOB} for each in its template")
	case len(twice) > 0:
		return nil, fmt.Errorf("%s is given twice; give it once, with --fit or with --set", twice[0])
	case len(all) > mostKnobs:
		return nil, fmt.Errorf("--fit takes at most %d knobs", mostKnobs)
	case f.Calls < 0 || f.Calls > mostCalls:
		return nil, fmt.Errorf("--calls must be from 1 to %d", mostCalls)
	}
	return all, nil
}

// fitKnobs is calibrate for an external model.
func (c *calibrateCmd) fitKnobs(ctx context.Context, env *cli.Env) error {
	f := c.Knobs
	wanted, err := f.knobs()
	if err != nil {
		return err
	}
	runs, err := c.knobRuns(env, wanted)
	if err != nil {
		return err
	}
	calls := cmp.Or(f.Calls, defaultCalls)
	least := diagnose.LeastCalls(len(wanted), len(runs))
	if calls < least {
		return fmt.Errorf("--calls %d is too few for these knobs and runs; give at least %d", calls, least)
	}
	samples, err := lo.MapErr(runs, func(run suite.Run, _ int) (*diagnose.Run, error) {
		run.Sample = diagnose.SampleSize(len(wanted), calls) / len(runs)
		return sampleRun(ctx, env, run, false)
	})
	if err != nil {
		return err
	}
	if cli.IsTerminal(env.Stderr) {
		fmt.Fprintf(env.Stderr, "Fitting, with up to %s.\n", human.Plural(calls, "call"))
	}
	calibration, err := diagnose.FitKnobs(wanted, samples, func(i int, settings map[string]string, batches []model.Batch) ([]model.Estimate, error) {
		return projectWith(ctx, runs[i].PerfModel, samples[i].Log.Spec, settings, batches)
	}, calls)
	if err != nil {
		return err
	}
	if runs[0].PerfModel.Worker != "" {
		return c.deliverKnobs(env, calibration, "--worker", runs[0].PerfModel.Worker)
	}
	return c.deliverKnobs(env, calibration, "--command", runs[0].PerfModel.Command)
}

// knobRuns returns the runs to fit, with each knob in the middle of its range.
func (c *calibrateCmd) knobRuns(env *cli.Env, wanted []external.Knob) ([]suite.Run, error) {
	f := c.Knobs
	own := perfmodel.Flags{
		Command: f.Command, Worker: f.Worker, Set: lo.Assign(f.Set, external.Settings(wanted)), ResultPattern: f.ResultPattern, Timeout: f.Timeout, Jobs: f.Jobs,
	}
	if !own.External() && c.Suite == "" {
		return nil, errors.New("--fit is for your own model; name it with --worker or --command")
	}
	runs, err := c.Runs(suite.Flags{Deploy: c.Deploy, Input: c.Input, PerfModel: own})
	if err != nil {
		return nil, err
	}
	err = outdir.Try(env.Command, c.Inputs(runs), outdir.File{Flag: "--out", Path: c.Out})
	if err != nil {
		return nil, err
	}
	return fittedRuns(env, runs)
}

// projectWith starts the model with some settings, and asks it about each batch.
func projectWith(ctx context.Context, flags perfmodel.Flags, spec model.Spec, settings map[string]string, batches []model.Batch) ([]model.Estimate, error) {
	flags.Set = lo.Assign(flags.Set, settings)
	p, err := flags.Open(spec, func(model.Warning) error { return nil }) // it has warned once already
	if err != nil {
		return nil, err
	}
	estimates := make([]model.Estimate, len(batches))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(p.Parallel)
	for i, batch := range batches {
		group.Go(func() (err error) {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			estimates[i], err = projector.Ask(ctx, p, batch)
			return err
		})
	}
	err = errors.Join(group.Wait(), p.Close())
	if err != nil {
		return nil, fmt.Errorf("with %s: %w", strings.Join(setFlags(settings), " "), err)
	}
	return estimates, nil
}

// setFlags returns "--set", "KEY=VALUE" for each setting.
func setFlags(settings map[string]string) (args []string) {
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		args = append(args, "--set", key+"="+settings[key])
	}
	return args
}

// deliverKnobs saves the calibration, and prints it with its values ready to paste.
func (c *calibrateCmd) deliverKnobs(env *cli.Env, calibration *external.Knobs, modelFlag, template string) error {
	calibration.Template = template
	d := diagnose.KnobsDocument(calibration)
	err := c.save(env, calibration.Caveats, d.WriteJSON)
	if err != nil || c.JSON {
		return err
	}
	unplaced := external.Settings(calibration.Knobs)
	for name, value := range unplaced {
		if strings.Contains(template, "{"+name+"}") {
			template = strings.ReplaceAll(template, "{"+name+"}", value)
			delete(unplaced, name)
		}
	}
	d.Next = []report.Action{{
		Text:    "Add " + human.Quote([]string{"--calibration", c.Out}) + " to any command that names the model, or paste the values:",
		Command: human.Quote(append([]string{modelFlag, template}, setFlags(unplaced)...)),
	}}
	return d.WriteText(env.Stdout)
}
