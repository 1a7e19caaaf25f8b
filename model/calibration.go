package model

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/internal/calibrate"
)

const (
	calibrationSchema = "stepcheck.calibration/3"
	currentForm       = 3
)

// A Calibration is the built-in model's parameters, fitted to measured steps by a [Fitter].
type Calibration struct {
	Fits []DeviceFit `json:"fits"`
}

// A DeviceFit is the parameters that the runs on one device, under one scheduling, share.
type DeviceFit struct {
	// Form is the version of the model that the parameters were fitted to. Zero is the first.
	Form int `json:"form,omitempty"`

	Device     Device      `json:"device"`
	Scheduling string      `json:"scheduling"`
	Parameters []Parameter `json:"parameters"` // those that the steps depend on; the rest keep their defaults
	Runs       []FittedRun `json:"runs"`

	Kernels []KernelError `json:"kernels,omitempty"` // in a fit to their timings, which has no runs
}

type (
	// A Parameter is one fitted number of a calibration.
	Parameter = calibrate.Parameter
	// A Range is the extent of one kind of step in a fit.
	Range = calibrate.Range
	// A SizeFactor corrects the steps of one size.
	SizeFactor = calibrate.SizeFactor
	// A HeldOutError is the error on what a fit did not see.
	HeldOutError = calibrate.HeldOutError
	// A KernelError is the error on one kind of kernel timings.
	KernelError = calibrate.KernelError
)

// A FittedRun records one run that a fit saw.
type FittedRun struct {
	Name       string   `json:"name"`
	Clock      string   `json:"clock,omitempty"`
	Detail     Detail   `json:"detail,omitempty"`
	Simulated  bool     `json:"simulated,omitempty"`
	Deployment string   `json:"deployment"`
	Identity   Identity `json:"identity"`
	Spec       *Spec    `json:"spec,omitempty"`

	Benchmarks  int     `json:"benchmarks,omitempty"` // that stand in for steps
	Steps       int     `json:"steps"`
	Seconds     float64 `json:"seconds"`
	Outliers    int     `json:"outliers"` // steps over twice or under half their projection, as the sample estimates
	Decode      Range   `json:"decode"`
	WithPrefill Range   `json:"with_prefill"`

	HeldOut    []HeldOutError `json:"held_out,omitempty"` // "all" first; empty if the run is too short
	Correction []SizeFactor   `json:"correction,omitempty"`

	// Sample is some of its steps, so that a release with other formulas can fit them anew.
	Sample []string `json:"sample,omitempty"`
}

type calibrationFile struct {
	Schema string `json:"schema"`
	*Calibration
}

// Write writes the calibration as JSON.
func (c *Calibration) Write(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(calibrationFile{calibrationSchema, c})
}

// ReadCalibration reads what [Calibration.Write] wrote, in this release or an earlier one.
func ReadCalibration(r io.Reader) (*Calibration, error) {
	data, err := io.ReadAll(io.LimitReader(document.Text(r), maxConfigBytes))
	if err != nil {
		return nil, err
	}
	var head struct{ Schema string }
	err = json.Unmarshal(data, &head)
	if err != nil {
		return nil, fmt.Errorf("not a calibration, which is a JSON object: %w", err)
	}
	err = document.CheckSchema(head.Schema, calibrationSchema)
	if err != nil {
		return nil, err
	}
	file := calibrationFile{Calibration: &Calibration{}}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&file)
	if err != nil {
		return nil, fmt.Errorf("a damaged calibration: %w", err)
	}
	err = file.validate()
	if err != nil {
		return nil, err
	}
	return file.Calibration, nil
}

func (c *Calibration) validate() error {
	if len(c.Fits) == 0 {
		return errors.New("the calibration holds no fit")
	}
	for _, fit := range c.Fits {
		if len(fit.Runs)+len(fit.Kernels) == 0 {
			return fmt.Errorf("the fit for %s names no run", fit.Device.ID)
		}
		if fit.Form < 0 || fit.Form > currentForm {
			return fmt.Errorf("the fit for %s has the form %d; expected %d", fit.Device.ID, fit.Form, currentForm)
		}
		errs := []error{fit.Device.validate()}
		for _, p := range fit.Parameters {
			errs = append(errs, p.Check())
		}
		for _, run := range fit.Runs {
			_, err := calibrate.ReadCorrection(run.Correction)
			errs = append(errs, err)
		}
		err := errors.Join(errs...)
		if err != nil {
			return err
		}
	}
	return nil
}

// Simulated reports whether any fitted run came from an emulator.
func (c *Calibration) Simulated() bool {
	return slices.ContainsFunc(c.Fits, func(fit DeviceFit) bool {
		return slices.ContainsFunc(fit.Runs, func(run FittedRun) bool { return run.Simulated })
	})
}

// Held-out MAPEs, in percent.
const (
	poorFit = 15 // above it, a fit is not to be relied on
	// Above this the deployment is more likely wrong than the defaults are. The fit would hide that.
	poorDefaults = 30
)

const checkDeployment = "check the device, tp, precision, scheduling and clock"

// Caveats returns the reasons not to rely on a calibration.
func (c *Calibration) Caveats() []string {
	var caveats []string
	for _, fit := range c.Fits {
		for _, p := range fit.Parameters {
			if p.AtBound {
				caveats = append(caveats, fmt.Sprintf("%s on %s stopped at its bound; %s", p.Name, fit.Device.ID, checkDeployment))
			}
		}
		for _, run := range fit.Runs {
			verb := "replay"
			if run.Benchmarks > 0 {
				run.Name, verb = run.Name+" on "+run.Deployment, "check --results"
			}
			switch {
			case run.Simulated:
				caveats = append(caveats, run.Name+" is simulated, so the fit says nothing about real hardware")
			case run.Steps+run.Benchmarks == 0: // a level
			case len(run.HeldOut) == 0:
				caveats = append(caveats, run.Name+" is too short to measure the fit's error on")
			case run.HeldOut[0].AfterPct > poorFit:
				caveats = append(caveats, fmt.Sprintf("the fit still misses %s by %.0f%%; 'stepcheck %s' may say why",
					run.Name, run.HeldOut[0].AfterPct, verb))
			case run.HeldOut[0].BeforePct > poorDefaults:
				caveats = append(caveats, fmt.Sprintf("the defaults miss %s by %.0f%%, which a fit can hide but not explain; %s",
					run.Name, run.HeldOut[0].BeforePct, checkDeployment))
			}
		}
	}
	return lo.Uniq(caveats)
}
