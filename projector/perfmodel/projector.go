package perfmodel

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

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

// openBuiltIn gives the deployment's warnings, and then the calibration's.
func (f Flags) openBuiltIn(d model.Deployment, warnings []model.Warning, warn Warn) (p *Projector, err error) {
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
		p.Calibration, err = readCalibration(f.Calibration)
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
	if d.Device.ID == "cpu" && d.Device.Source() != "" && (p.Calibration == nil || transfer.Distance == model.OtherFamily) {
		warnings = append(warnings, model.Warning{
			Kind:    "nominal device",
			Message: "the device cpu stands for any CPU, so the level of the projections means nothing until you calibrate or give a device file",
		})
	}
	if transfer.Note != "" {
		warnings = append(warnings, model.Warning{Kind: "calibration carried over", Message: transfer.Note})
	}
	if p.Calibration != nil && p.Calibration.Simulated() {
		warnings = append(warnings, model.Warning{
			Kind: "simulated calibration", Message: f.Calibration + " was fitted on a simulated run, so it says nothing of real hardware",
		})
	}
	p.Projector = p.Cost
	return p, warn.All(warnings)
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

func readCalibration(path string) (*model.Calibration, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the calibration: %w", err)
	}
	defer f.Close()
	calibration, err := model.ReadCalibration(f)
	if err != nil {
		return nil, fmt.Errorf("calibration %s: %w", path, err)
	}
	return calibration, nil
}

// Uses reports whether a setting, such as "device" or "tp", reaches the model. It does
// not if an external model's template has no placeholder for it.
func (p *Projector) Uses(key string) bool {
	return p.program == nil || p.program.Uses(key) || p.program.Uses(model.Placeholder(key))
}

// Close ends a worker's processes, and warns if the cache could not be written.
func (p *Projector) Close() error {
	worker, ok := p.program.(*external.Worker)
	if ok {
		err := worker.Close()
		if err != nil {
			return err
		}
	}
	if p.cache != nil && p.cache.Err() != nil {
		return p.warn(model.Warning{Kind: "cache not written", Message: p.cache.Err().Error()})
	}
	return nil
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
