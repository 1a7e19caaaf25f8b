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
	calibrationSchema = "stepcheck.calibration/2"
	currentForm       = 2
)

// A Calibration is the built-in model's parameters, fitted to measured steps by a [Fitter].
type Calibration struct {
	Fits []DeviceFit `json:"fits"`
}

// A DeviceFit is the parameters that the runs on one device, under one scheduling, share.
type DeviceFit struct {
	// Form is the version of the model that the parameters were fitted to, and so are used with. Zero is the first.
	Form int `json:"form,omitempty"`

	Device     Device      `json:"device"`
	Scheduling string      `json:"scheduling"`
	Parameters []Parameter `json:"parameters"` // those that the steps depend on; the rest keep their defaults
	Runs       []FittedRun `json:"runs"`
}

// A Parameter is one fitted value. A name that ends in "_s" is a time in seconds.
type Parameter struct {
	Name     string   `json:"name"`
	Value    float64  `json:"value"`
	Default  float64  `json:"default"`
	Informed bool     `json:"informed"`           // the steps say more about it than its default does
	TiedTo   []string `json:"tied_to,omitempty"`  // parameters that the steps could not tell it from
	AtBound  bool     `json:"at_bound,omitempty"` // the steps ask for a value that is not physical
}

// A FittedRun records one run that a fit saw.
type FittedRun struct {
	Name       string   `json:"name"`
	Clock      string   `json:"clock,omitempty"`
	Detail     Detail   `json:"detail,omitempty"`
	Simulated  bool     `json:"simulated,omitempty"`
	Deployment string   `json:"deployment"`
	Identity   Identity `json:"identity"`

	Benchmarks  int     `json:"benchmarks,omitempty"` // that stand in for steps
	Steps       int     `json:"steps"`
	Seconds     float64 `json:"seconds"`
	Outliers    int     `json:"outliers"` // steps over twice or under half their projection, as the sample estimates
	Decode      Range   `json:"decode"`
	WithPrefill Range   `json:"with_prefill"`

	HeldOut    []HeldOutError `json:"held_out,omitempty"` // "all" first; empty if the run is too short
	Correction []SizeFactor   `json:"correction,omitempty"`
}

// A Range is the extent of one kind of step in a fit. It is zero if there was none.
type Range struct {
	MinTokens   int `json:"min_tokens"`
	MaxTokens   int `json:"max_tokens"`
	MaxRequests int `json:"max_requests"`
	MaxContext  int `json:"max_context"` // summed over a batch
}

// A SizeFactor multiplies the projected time of steps of one kind and size, on the fitted deployment alone.
type SizeFactor struct {
	Kind      string  `json:"kind"` // "decode" or "with_prefill"
	MinTokens int     `json:"min_tokens"`
	MaxTokens int     `json:"max_tokens"`
	Factor    float64 `json:"factor"`
}

// A HeldOutError is the MAPE of the defaults, and of fits that did not see the steps' block of time.
// For benchmarks, Phase is "tpot", "ttft" or "throughput", and Steps counts them.
type HeldOutError struct {
	Phase     string  `json:"phase"` // or "all"
	Steps     int     `json:"steps"`
	BeforePct float64 `json:"before_mape_pct"`
	AfterPct  float64 `json:"after_mape_pct"`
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
		if len(fit.Runs) == 0 {
			return fmt.Errorf("the fit for %s names no run", fit.Device.ID)
		}
		if fit.Form != 0 && fit.Form != currentForm {
			return fmt.Errorf("the fit for %s has the form %d; expected %d", fit.Device.ID, fit.Form, currentForm)
		}
		errs := []error{fit.Device.validate()}
		for _, p := range fit.Parameters {
			_, err := calibrate.Parameter(p).Lookup()
			errs = append(errs, err)
		}
		for _, run := range fit.Runs {
			_, err := run.correction()
			errs = append(errs, err)
		}
		err := errors.Join(errs...)
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *FittedRun) correction() (*calibrate.Correction, error) {
	return calibrate.NewCorrection(lo.Map(r.Correction, func(f SizeFactor, _ int) calibrate.SizeFactor { return calibrate.SizeFactor(f) }))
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
