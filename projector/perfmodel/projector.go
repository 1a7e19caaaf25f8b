// Package perfmodel turns flags into a projector: the built-in model, or an external one.
package perfmodel

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

// A Projector is an open projector, with what a report says about it.
type Projector struct {
	projector.Projector

	// Name is "built-in", "ideal", "calibrated (FILE)", "command (TEMPLATE)" or "worker (COMMAND)".
	Name     string
	Subject  string // what is projected, in one line: the deployment, or the settings that an external model is told
	Parallel int    // for projector.Options

	// Deployment is nil for an external model whose model or device the catalogues lack.
	Deployment  *model.Deployment
	Cost        *model.Cost        // the built-in model; nil for an external one
	Calibration *model.Calibration // nil unless the flags name one

	program program // nil for the built-in model
	cache   *external.Cache
	knobs   *external.Knobs // of an external model, if the flags name one
	warn    Warn
}

// Warn receives a warning, and may turn it into an error, as cli.Warnings.Add does.
type Warn func(model.Warning) error

// All passes on each warning until one becomes an error.
func (warn Warn) All(warnings []model.Warning) error {
	for _, w := range warnings {
		err := warn(w)
		if err != nil {
			return err
		}
	}
	return nil
}

// Open returns the projector for a deployment. Flags may open any number of projectors,
// for different deployments; no process starts before the first call. Close it after use.
func (f Flags) Open(spec model.Spec, warn Warn) (*Projector, error) {
	return f.OpenWith(spec, Edits{}, warn)
}

// Edits are what a target changes besides settings.
type Edits struct {
	Extra  map[string]string // factors on the device's datasheet, and an external model's own keys
	Family string            // in place of the device's own, unless it is empty
}

// OpenWith is Open for a target.
func (f Flags) OpenWith(spec model.Spec, edits Edits, warn Warn) (*Projector, error) {
	err := f.Check()
	if err != nil {
		return nil, err
	}
	if f.External() {
		return f.openExternal(spec, edits.Extra, warn)
	}
	architecture, device, err := spec.Lookup()
	if err == nil {
		device.Family = cmp.Or(edits.Family, device.Family)
		device, err = Edit(device, edits.Extra)
	}
	if err != nil {
		return nil, err
	}
	deployment, warnings, err := model.NewDeployment(architecture, device, spec)
	if err != nil {
		return nil, err
	}
	return f.openBuiltIn(deployment, warnings, warn)
}

const simulatedFit = "%s was fitted on a simulated run, so it says nothing of real hardware"

// openBuiltIn gives the deployment's warnings, and then the calibration's.
func (f Flags) openBuiltIn(d model.Deployment, warnings model.Warnings, warn Warn) (p *Projector, err error) {
	p = &Projector{Subject: d.String(), Deployment: &d}
	var transfer model.Transfer
	switch {
	case f.Ideal:
		p.Name = "ideal"
		p.Cost, err = model.NewIdealCost(d)
	case f.holdsKnobs():
		err = fmt.Errorf("%s holds the knobs of an external model; name that model with --command or --worker", f.Calibration)
	case f.Calibration != "":
		p.Name = "calibrated (" + f.Calibration + ")"
		p.Calibration, err = document.ReadFile("calibration", f.Calibration, model.ReadCalibration)
		if err == nil {
			p.Cost, transfer, err = p.Calibration.Cost(d)
		}
	default:
		p.Name = "built-in"
		p.Cost, err = model.NewCost(d)
	}
	if err != nil {
		return nil, err
	}
	warnings.AddIf(d.Device.ID == "cpu" && d.Device.Source() != "" && (p.Calibration == nil || transfer.Distance == model.OtherFamily), "nominal device",
		"the device cpu stands for any CPU, so the level of the projections means nothing until you calibrate or give a device file")
	warnings.AddIf(transfer.Note != "", "calibration carried over", "%s", transfer.Note)
	warnings.AddIf(p.Calibration != nil && p.Calibration.Simulated(), "simulated calibration", simulatedFit, f.Calibration)
	p.Projector = p.Cost
	return p, warn.All(warnings)
}

// WithoutForeignKernels takes from the flags a calibration that was fitted to the kernels of another device than spec's, and returns it.
func (f Flags) WithoutForeignKernels(spec model.Spec) (Flags, *model.Calibration) {
	c, err := document.ReadFile("calibration", f.Calibration, model.ReadCalibration)
	device, _ := model.FindDevice(spec.Device)
	if err != nil || f.External() || len(c.Fits) != 1 || len(c.Fits[0].Kernels) == 0 || c.Fits[0].Device.ID == device.ID {
		return f, nil
	}
	f.Calibration = ""
	return f, c
}

// FittedOn reports whether the calibration saw a run of so many steps and measured seconds.
func (p *Projector) FittedOn(steps int, seconds float64) bool {
	same := func(n int, s float64) bool { return n == steps && math.Abs(s-seconds) <= 1e-6*max(1, seconds) }
	if p.knobs != nil {
		return slices.ContainsFunc(p.knobs.Runs, func(run external.FittedRun) bool { return same(run.Steps, run.Seconds) })
	}
	return p.Calibration != nil && slices.ContainsFunc(p.Calibration.Fits, func(fit model.DeviceFit) bool {
		return slices.ContainsFunc(fit.Runs, func(run model.FittedRun) bool { return same(run.Steps, run.Seconds) })
	})
}

// Uses reports whether a setting, such as "device" or "tp", reaches the model. It does
// not if an external model's template has no placeholder for it.
func (p *Projector) Uses(key string) bool {
	return p.program == nil || p.program.Uses(key) || p.program.Uses(model.Placeholder(key))
}

// Close ends a worker's processes, and warns if the cache could not be written.
func (p *Projector) Close() (err error) {
	worker, ok := p.program.(*external.Worker)
	if ok {
		err = worker.Close()
	}
	if err == nil && p.cache != nil && p.cache.Err() != nil {
		return p.warn(model.Warning{Kind: "cache not written", Message: p.cache.Err().Error()})
	}
	return err
}

// datasheet returns the figures of a device that each key scales.
func datasheet(d *model.Device) map[string][]*float64 {
	return map[string][]*float64{
		"flops":     {&d.BF16TFLOPS, &d.FP8TFLOPS, &d.INT8TOPS, &d.FP4TFLOPS},
		"bandwidth": {&d.BandwidthGBs},
		"link":      {&d.LinkGBs},
		"memory":    {&d.MemoryGB},
	}
}

// Edit returns the device as factors such as bandwidth=2x scale it. It refuses any other key.
func Edit(device model.Device, factors map[string]string) (model.Device, error) {
	figures := datasheet(&device)
	for _, key := range slices.Sorted(maps.Keys(factors)) {
		scaled := figures[strings.ToLower(key)]
		if scaled == nil {
			return device, document.Unknown("key", key, slices.Concat(slices.Sorted(maps.Keys(figures)), model.SettingNames(), []string{"load", "price"}))
		}
		by, err := Factor(factors[key])
		if err != nil {
			return device, fmt.Errorf("%s: %w", key, err)
		}
		for _, figure := range scaled {
			*figure *= by
		}
	}
	return device, nil
}

// IsEdit reports whether a device is another with at most other figures in its datasheet, as factors or a file with a base make it.
func IsEdit(d, of model.Device) bool {
	if d.ID != of.ID && d.Source() != "" { // the catalogue's are devices of their own
		return false
	}
	for _, figure := range lo.Flatten(slices.Concat(lo.Values(datasheet(&d)), lo.Values(datasheet(&of)))) {
		*figure = 0
	}
	d.ID, d.Name = of.ID, of.Name
	return d == of
}

// Scales reports whether a target's key and value are a factor on the device's datasheet, as bandwidth=2x is.
func Scales(key, value string) bool {
	_, err := Factor(value)
	return err == nil && datasheet(new(model.Device))[strings.ToLower(key)] != nil
}

// Factor reads a value such as 2x. It insists on the "x", so that bandwidth=4800 is not taken for 4,800 times.
func Factor(value string) (float64, error) {
	number, marked := strings.CutSuffix(strings.ToLower(value), "x")
	f, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(f >= 1e-3 && f <= 1e3) {
		return 0, errors.New("expected a factor from 0.001x to 1000x, such as 2x; give absolute figures in a device file")
	}
	return f, nil
}

// Flags choose a projector, on the command line or in a suite. A zero field is not stated.
type Flags struct {
	Calibration string `group:"Projector (default: the built-in model)" placeholder:"FILE" yaml:"calibration,omitempty" help:"What 'stepcheck calibrate' fitted: the built-in model, or the knobs of --command or --worker."`
	Ideal       bool   `group:"Projector (default: the built-in model)" yaml:"ideal,omitempty" help:"Use the roofline: datasheet peak with no overhead, so that efficiency means headroom."`
	Command     string `group:"Projector (default: the built-in model)" placeholder:"TEMPLATE" yaml:"command,omitempty" help:"Run your own model for each step, and read its 'total time: X'. Placeholders: {context}, {tokens}, {model}, {device}, {tp}, {weight_bits} and more. No shell runs."`
	Worker      string `group:"Projector (default: the built-in model)" placeholder:"COMMAND" yaml:"worker,omitempty" help:"Keep your own model running, which is far faster than --command: a Python script's --command template, unchanged, or a program that answers JSON lines."`

	Set           map[string]string `group:"External model" mapsep:"none" placeholder:"KEY=VALUE" yaml:"set,omitempty" help:"A setting for the model: the placeholder {KEY}, and part of a worker's requests. Repeatable."`
	ResultPattern string            `group:"External model" placeholder:"REGEX" yaml:"result-pattern,omitempty" help:"Find the time in other output than 'total time: X'. The pattern's first group is the time."`
	Timeout       time.Duration     `group:"External model" placeholder:"D" yaml:"timeout,omitempty" help:"Kill a call that takes longer (default: 1m)."`
	Jobs          int               `short:"j" group:"External model" placeholder:"N" yaml:"jobs,omitempty" help:"How many calls run at once (default: the cores, up to 16)."`
	Cache         string            `group:"External model" placeholder:"DIR" yaml:"cache,omitempty" help:"Keep answers for later runs. Needs --model-version."`
	ModelVersion  string            `group:"External model" placeholder:"TEXT" yaml:"model-version,omitempty" help:"Text that changes whenever the model does, such as its commit."`

	dir string // where Command or Worker runs, if a file gave it
}

// External reports whether the flags name a model that is a program of its own.
func (f Flags) External() bool { return f.Command != "" || f.Worker != "" }

// Chosen reports whether the flags name any projector but the default one.
func (f Flags) Chosen() bool { return f.External() || f.Ideal || f.Calibration != "" }

// Replaces reports whether f chooses another projector than base. The calibration of an
// external model does not.
func (f Flags) Replaces(base Flags) bool {
	fillsKnobs := f.Calibration != "" && base.External() && f.holdsKnobs()
	return f.External() || f.Ideal || f.Calibration != "" && !fillsKnobs
}

// Over returns f, with what it leaves out taken from base: flags.Over(suite).
// A projector that f chooses replaces base's.
func (f Flags) Over(base Flags) Flags {
	switch {
	case !f.Chosen():
		f.Calibration, f.Ideal, f.Command, f.Worker, f.dir = base.Calibration, base.Ideal, base.Command, base.Worker, base.dir
	case f.Replaces(base) && !f.External():
		return f
	case !f.External():
		f.Command, f.Worker, f.dir = base.Command, base.Worker, base.dir
	case f.Calibration == "" && base.holdsKnobs():
		f.Calibration = base.Calibration
	}
	f.ResultPattern = cmp.Or(f.ResultPattern, base.ResultPattern)
	f.Timeout, f.Jobs = cmp.Or(f.Timeout, base.Timeout), cmp.Or(f.Jobs, base.Jobs)
	f.Cache, f.ModelVersion = cmp.Or(f.Cache, base.Cache), cmp.Or(f.ModelVersion, base.ModelVersion)
	if len(base.Set) > 0 {
		f.Set = lo.Assign(base.Set, f.Set)
	}
	return f
}

// RelativeTo returns f as read from a file in dir: its paths start there, and its model runs there.
func (f Flags) RelativeTo(dir string) Flags {
	for _, path := range []*string{&f.Calibration, &f.Cache} {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(dir, *path)
		}
	}
	f.dir = dir
	return f
}

// Check refuses flags that contradict each other, or that would be ignored.
func (f Flags) Check() error {
	const maxJobs = 1024
	given := func(flags map[string]bool) []string {
		return slices.Sorted(maps.Keys(lo.PickByValues(flags, []bool{true})))
	}
	chosen := given(map[string]bool{"--calibration": f.Calibration != "" && !f.External(), "--ideal": f.Ideal, "--command": f.Command != "", "--worker": f.Worker != ""})
	forExternal := given(map[string]bool{"--set": len(f.Set) > 0, "--result-pattern": f.ResultPattern != "", "--cache": f.Cache != ""})
	switch {
	case len(chosen) > 1:
		return fmt.Errorf("%s each choose the projector; give one", strings.Join(chosen, " and "))
	case len(forExternal) > 0 && !f.External():
		return fmt.Errorf("%s is for an external model; name one with --command or --worker", forExternal[0])
	case f.Cache != "" && strings.TrimSpace(f.ModelVersion) == "":
		return errors.New("--cache needs --model-version, which must change whenever the model does: a stale answer would pass a changed model")
	case f.Timeout < 0:
		return errors.New("--timeout must be positive")
	case f.Jobs < 0 || f.Jobs > maxJobs:
		return fmt.Errorf("--jobs must be from 1 to %d", maxJobs)
	}
	return nil
}
