package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse/table"
	"stepcheck/projector"
	"stepcheck/projector/benchmarks"
	"stepcheck/report"
)

type calibrateCmd struct {
	suite.Args `embed:""`

	Out  string `short:"o" required:"" placeholder:"FILE" help:"Where to write the calibration."`
	JSON bool   `name:"json" help:"Print the calibration's JSON instead of the tables."`

	SkipTTFT []string         `name:"skip-ttft" group:"Benchmark results" sep:"none" placeholder:"FILE" help:"Fit only the TPOT of this file of --results, as when it is not known how its requests began. Repeatable."`
	Kernels  benchmarks.Files `placeholder:"FILE" help:"Fit the device of -d to tables of the times of single kernels. Takes several files. Without -d, each one's folder names its device."`

	Defaults   bool              `group:"The model's own defaults" help:"Refit the built-in model's own defaults, and write their file (see docs/accuracy.md)."`
	SameSource map[string]string `group:"The model's own defaults" placeholder:"SOURCE=OTHER" help:"A data source that is part of another, and is left out with it."`
	Report     string            `group:"The model's own defaults" placeholder:"DIR" help:"A folder for each result's errors, and their plot."`

	Deploy  model.Spec  `settings:"Deployment"`
	Results resultFlags `embed:""`
	Knobs   knobFlags   `embed:""`
	Input   input.Flags `embed:""`
}

func (calibrateCmd) Help() string {
	return `Fits a few bounded, physical parameters for each device, and reports the error on what the fit did not see. It takes logs, benchmark results, or both. With --fit it fits the knobs of your own model instead. Runs at several TP sizes pin down what one run cannot. A suite's informational runs are left out.

Examples:

	stepcheck calibrate server.log -m llama-3.1-8b -d h100-sxm --out h100.json
	stepcheck calibrate --results benchmarks.csv --out fleet.json
	stepcheck calibrate --kernels gemm.csv moe.csv *attention.csv -d acme.yaml --out acme.json
	stepcheck replay other.log -m llama-3.1-8b -d h100-sxm --calibration h100.json
	stepcheck calibrate server.log --worker 'python3 model.py -c {context} -t {tokens} -v "{memory} {compute}"' \
		--fit memory=0.3..1 --fit compute=0.2..1 --out knobs.json`
}

func (c *calibrateCmd) Run(ctx context.Context, env *cli.Env) error {
	if c.Knobs.given() && (c.Defaults || len(c.Results.Results)+len(c.Kernels) > 0) {
		return errors.New("your own model is fitted to logs only; --results, --kernels and --defaults are for the built-in one")
	}
	if c.Knobs.given() {
		return c.fitKnobs(ctx, env)
	}
	var fitter model.Fitter
	err := c.feed(ctx, env, &fitter)
	if err != nil {
		return err
	}
	if c.Defaults {
		return c.fitDefaults(ctx, env, &fitter)
	}
	calibration, err := fitter.Fit()
	if err != nil {
		return err
	}
	err = c.save(env, calibration.Caveats(), calibration.Write)
	if err != nil || c.JSON {
		return err
	}
	return calibrationDocument(calibration, c.Out).WriteText(env.Stdout)
}

// save warns of a calibration's caveats and writes it: to its file and, under --json, to standard output.
func (c *calibrateCmd) save(env *cli.Env, caveats []string, write func(io.Writer) error) error {
	for _, caveat := range caveats {
		err := env.Warnings(c.Input.Strict).Add(model.Warning{Message: caveat})
		if err != nil {
			return err
		}
	}
	err := outdir.WriteFile(env.Command, c.Out, write)
	if err != nil || !c.JSON {
		return err
	}
	return write(env.Stdout)
}

// feed gives the fitter the logs and the results, once it is known that the output can be written.
func (c *calibrateCmd) feed(ctx context.Context, env *cli.Env, fitter *model.Fitter) error {
	warnings := env.Warnings(c.Input.Strict)
	defer warnings.Flush()
	results, err := c.results(ctx, env, warnings)
	if err != nil {
		return err
	}
	var runs []suite.Run
	if len(results)+len(c.Kernels) == 0 || len(c.Logs) > 0 || c.Suite != "" {
		runs, err = c.Runs(suite.Flags{Deploy: c.Deploy, Input: c.Input})
	}
	if err != nil {
		return err
	}
	err = outdir.Try(env.Command, slices.Concat(c.Inputs(runs), c.Results.Results, c.Kernels), outdir.File{Flag: "--out", Path: c.Out})
	if err == nil && len(c.Kernels) > 0 && len(runs)+len(results) > 0 && !c.Defaults {
		err = errors.New("--kernels is for a device that has no runs yet; leave it out, since logs and results tell more")
	}
	if err == nil {
		err = c.feedKernels(ctx, fitter, warnings)
	}
	if err == nil && c.Defaults {
		err = fitter.BeginDefaults()
	}
	if err != nil {
		return err
	}
	for _, run := range runs {
		fitter.Source = cmp.Or(c.SameSource[filepath.Dir(run.Name)], filepath.Dir(run.Name))
		if run.Informational {
			env.Warnf("%s is informational, so it is left out of the fit", run.Name)
		} else if err := feedFitter(ctx, env, fitter, run); err != nil {
			return err
		}
	}
	return benchmarks.Feed(ctx, fitter, results, c.SameSource, warnings.Add)
}

func (c *calibrateCmd) feedKernels(ctx context.Context, fitter *model.Fitter, warnings *cli.Warnings) error {
	for _, path := range c.Kernels {
		device, err := model.FindDevice(cmp.Or(c.Deploy.Device, filepath.Base(filepath.Dir(path))))
		if err != nil {
			return fmt.Errorf("%s: name the device that was timed with -d: %w", path, err)
		}
		err = benchmarks.FeedKernels(ctx, fitter, device, path, table.Options{NumberFormat: c.Input.Numbers})
		if errors.Is(err, benchmarks.ErrOtherKernels) {
			err = warnings.Add(model.Warning{Kind: "table not used", Message: err.Error() + ", so it is not used"})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// results reads the benchmark results, without the figures that --skip-ttft leaves out.
func (c *calibrateCmd) results(ctx context.Context, env *cli.Env, warnings *cli.Warnings) ([]benchmarks.Result, error) {
	unknown := lo.Without(c.SkipTTFT, c.Results.Results...)
	if len(unknown) > 0 {
		return nil, fmt.Errorf("--skip-ttft names %s, which is not one of --results", unknown[0])
	}
	results, err := c.Results.read(ctx, env, c.Deploy, c.Input.Numbers, warnings)
	for i, r := range results {
		if slices.Contains(lo.ReplaceAll(c.SkipTTFT, "-", benchmarks.StdinName), r.Source.File) {
			results[i].Measured = benchmarks.Figures{TPOT: r.Measured.TPOT}
		}
	}
	return results, err
}

func feedFitter(ctx context.Context, env *cli.Env, fitter *model.Fitter, run suite.Run) error {
	log, err := run.Input.For(run.Deploy).Open(ctx, env, run.Log...)
	if err != nil {
		return err
	}
	defer log.Close()
	d, err := resolveRun(run, log)
	if err != nil {
		return fmt.Errorf("%s: %w", run.Name, err)
	}
	log.MatchEngines(&d)
	named := log.Run()
	named.Name = run.Name
	if named.Detail == model.DetailWindows {
		return feedLevel(ctx, fitter, named, d, log)
	}
	if projector.UnknownShare(named.Kernels) > projector.MuchUnknown {
		return fmt.Errorf("%s has too many unknown kernels to fit each operator to its own; 'stepcheck replay' lists them, and --kernel-classes classes them", run.Name)
	}
	err = fitter.Begin(named, d)
	if err == nil {
		err = projector.Each(ctx, log, fitter.Add)
	}
	skipped := log.Run().Skipped
	if err == nil && skipped > 0 {
		env.Warnf("%s: skipped steps, which are not in the fit: %d", run.Name, skipped)
	}
	return err
}

func feedLevel(ctx context.Context, fitter *model.Fitter, run model.Run, d model.Deployment, log *input.Log) error {
	defaults, err := model.NewCost(d)
	if err != nil {
		return err
	}
	level, err := projector.Level(ctx, log, defaults)
	const widest = 1.3 // about the range of the defaults
	if err == nil && !(level.High <= widest*level.Low) {
		err = suite.Warner(log)(model.Warning{Message: run.Name + " has too few busy windows to tell the level better than the defaults do; give a longer log"})
	}
	if err != nil {
		return fmt.Errorf("%s: %w", run.Name, err)
	}
	return fitter.AddLevel(run, d, level.Efficiency)
}

func resolveRun(run suite.Run, log *input.Log) (model.Deployment, error) {
	spec, err := run.Spec(log)
	if err != nil {
		return model.Deployment{}, err
	}
	d, warnings, err := model.Resolve(spec)
	return d, cmp.Or(err, suite.Warner(log).All(warnings))
}

// calibrationDocument says what a calibration found, which was written to a file.
func calibrationDocument(c *model.Calibration, file string) *report.Document {
	d := &report.Document{
		Title: "Calibration", Simulated: c.Simulated(), Verdict: calibrationVerdict(c),
		Next: []report.Action{{Text: "Add it to any command", Command: human.Quote([]string{"--calibration", file})}},
	}
	for _, fit := range c.Fits {
		d.Sections = append(d.Sections, parameterSection(fit), heldOutSection(fit), extentSection(fit), kernelSection(fit))
	}
	return d
}

func calibrationVerdict(c *model.Calibration) string {
	var before, after, runs float64
	for _, fit := range c.Fits {
		for _, run := range fit.Runs {
			if len(run.HeldOut) > 0 {
				before, after, runs = before+run.HeldOut[0].BeforePct, after+run.HeldOut[0].AfterPct, runs+1
			}
		}
		for _, k := range fit.Kernels {
			before, after, runs = before+k.BeforePct, after+k.AfterPct, runs+1
		}
	}
	first := lo.FirstOrEmpty(c.Fits[0].Parameters)
	if runs == 0 && first.Name == "level" {
		return fmt.Sprintf("Windows tell only the model's level: its times are multiplied by %s.", human.Ratio(first.Value))
	}
	if runs == 0 {
		return "Fitted, but there is too little to measure the error on."
	}
	return fmt.Sprintf("On what the fit did not see, the error goes from %s to %s.", human.Percent(before/runs), human.Percent(after/runs))
}

func parameterSection(fit model.DeviceFit) report.Section {
	unit := func(p model.Parameter) report.Unit {
		if strings.HasSuffix(p.Name, "_s") {
			return human.Seconds
		}
		return human.Ratio
	}
	return report.Section{Title: fit.Device.ID + ", " + fit.Scheduling + " scheduling", Table: report.NewTable(fit.Parameters,
		report.Text("", "parameter", func(p model.Parameter) string { return p.Name }),
		report.Text("", "of", func(p model.Parameter) string { return p.Kernel }),
		report.Mixed("", "fitted", unit, func(p model.Parameter) float64 { return p.Value }).Caveat(parameterNote),
		report.Mixed("", "default", unit, func(p model.Parameter) float64 { return p.Default }),
	)}
}

func parameterNote(p model.Parameter) string {
	var notes human.Notes
	notes.AddIf(p.AtBound, "at its bound")
	notes.AddIf(!p.Informed, "hardly measured")
	notes.AddIf(len(p.TiedTo) > 0, "tied to %s", strings.Join(p.TiedTo, ", "))
	return strings.Join(notes, "; ")
}

// A heldOutRow is a fit's error on one phase of a log, or one figure of a deployment's results. Only a run's first names it.
type heldOutRow struct {
	model.HeldOutError
	name, caveat string
}

func heldOutSection(fit model.DeviceFit) report.Section {
	var rows []heldOutRow
	var methods []string
	for _, run := range fit.Runs {
		row, method := heldOutRow{name: run.Name}, "Of a log's ten blocks of time, the odd ones are projected by a fit to the even ones, and the reverse."
		if run.Benchmarks > 0 {
			row.name, method = run.Deployment, "Every second deployment of the results, or load if there is one deployment, is played with a fit to the rest."
		}
		if run.Outliers > 0 {
			row.caveat = "About " + human.Plural(run.Outliers, "step") + " took over twice or under half the projected time."
		}
		for _, row.HeldOutError = range run.HeldOut {
			rows, row = append(rows, row), heldOutRow{}
		}
		methods = append(methods, method)
	}
	return report.Section{Title: "Held-out MAPE", Note: strings.Join(lo.Uniq(methods), " "), Table: report.NewTable(rows,
		report.Text("", "run", func(r heldOutRow) string { return r.name }).Caveat(func(r heldOutRow) string { return r.caveat }),
		report.Text("", "of", func(r heldOutRow) string { return r.Phase }),
		report.Number("", "count", human.Whole, func(r heldOutRow) int { return r.Steps }),
		report.Number("", "before", human.Percent, func(r heldOutRow) float64 { return r.BeforePct }),
		report.Number("", "after", human.Percent, func(r heldOutRow) float64 { return r.AfterPct }),
	)}
}

func kernelSection(fit model.DeviceFit) report.Section {
	return report.Section{Title: "Held-out median error", Note: "Every second timing is projected by a fit to the rest.", Table: report.NewTable(fit.Kernels,
		report.Text("", "kernel", func(k model.KernelError) string { return k.Kernel }),
		report.Number("", "before", human.Percent, func(k model.KernelError) float64 { return k.BeforePct }),
		report.Number("", "after", human.Percent, func(k model.KernelError) float64 { return k.AfterPct }),
	)}
}

func extentSection(fit model.DeviceFit) report.Section {
	s := report.Section{Title: "Steps fitted"}
	for _, run := range fit.Runs {
		if run.Steps > 0 {
			s.Items = append(s.Items, report.Item{Label: run.Name, Aside: human.Plural(run.Steps, "step"), Details: []string{
				fmt.Sprintf("%s; detail %s", run.Deployment, run.Detail), "decode: " + extent(run.Decode), "with prefill: " + extent(run.WithPrefill),
			}})
		}
	}
	return s
}

func extent(r model.Range) string {
	if r.MaxTokens == 0 {
		return "none, so such steps will be extrapolated"
	}
	return fmt.Sprintf("%s to %s tokens, up to %s requests and %s of context",
		human.Count(r.MinTokens), human.Count(r.MaxTokens), human.Count(r.MaxRequests), human.Count(r.MaxContext))
}
