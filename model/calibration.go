package model

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/model/internal/calibrate"
	"stepcheck/model/internal/cost"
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
	var head struct{ Schema string }
	data, err := document.ReadAll(r)
	err = cmp.Or(err, json.Unmarshal(data, &head))
	if err != nil {
		return nil, fmt.Errorf("not a calibration, which is a JSON object: %w", err)
	}
	file := calibrationFile{Calibration: &Calibration{}}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&file)
	if err != nil {
		err = fmt.Errorf("a damaged calibration: %w", err)
	}
	return file.Calibration, cmp.Or(document.CheckSchema(head.Schema, calibrationSchema), err, file.validate())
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
			errs = append(errs, lo.Map(run.Correction, func(f SizeFactor, _ int) error { return f.Check() })...)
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
	var caveats human.Notes
	for _, fit := range c.Fits {
		advice := checkDeployment
		if len(fit.Kernels) > 0 {
			advice = "check the device's figures and family, and that the tables' times are in milliseconds"
		}
		miss := lo.MeanBy(fit.Kernels, func(k KernelError) float64 { return k.BeforePct })
		caveats.AddIf(miss > poorDefaults && fit.Device.Source() != "", // a new device may well be so far from its family
			"the defaults of %s miss its timings by %.0f%%; check that they were made on that device", fit.Device.ID, miss)
		for _, p := range fit.Parameters {
			caveats.AddIf(p.AtBound, "%s on %s stopped at its bound; %s", p.Name, fit.Device.ID, advice)
		}
		caveats = append(caveats, lo.Map(fit.Runs, func(run FittedRun, _ int) string { return run.caveat() })...)
	}
	return lo.Uniq(lo.Compact(caveats))
}

func (r FittedRun) caveat() string {
	verb := "replay"
	if r.Benchmarks > 0 {
		r.Name, verb = r.Name+" on "+r.Deployment, "check --results"
	}
	switch {
	case r.Simulated:
		return r.Name + " is simulated, so the fit says nothing about real hardware"
	case r.Steps+r.Benchmarks == 0: // a level
	case len(r.HeldOut) == 0:
		return r.Name + " is too short to measure the fit's error on"
	case r.HeldOut[0].AfterPct > poorFit:
		return fmt.Sprintf("the fit still misses %s by %.0f%%; 'stepcheck %s' may say why", r.Name, r.HeldOut[0].AfterPct, verb)
	case r.HeldOut[0].BeforePct > poorDefaults:
		return fmt.Sprintf("the defaults miss %s by %.0f%%, which a fit can hide but not explain; %s", r.Name, r.HeldOut[0].BeforePct, checkDeployment)
	}
	return ""
}

// An Identity tells deployments on one device apart. It knows a model by its size, so a
// catalogue name and the same model's config.json are one.
type Identity struct {
	Parameters     int64  `json:"parameters"`
	TP             int    `json:"tp"`
	ExpertEngines  int    `json:"expert_engines,omitempty"` // that share the experts, if more than one
	ExpertParallel bool   `json:"expert_parallel,omitempty"`
	WeightBits     string `json:"weight_bits"`
	KVBits         int    `json:"kv_bits"`
	Eager          bool   `json:"eager,omitempty"`
	NoHostTime     bool   `json:"no_host_time,omitempty"`
	Stages         int    `json:"pipeline_stages,omitempty"` // if more than one
	Drafted        int    `json:"speculative_tokens,omitempty"`
}

func (d Deployment) identity() Identity {
	total, _ := d.Model.Parameters()
	id := Identity{Parameters: total, TP: d.TP, WeightBits: d.WeightBits, KVBits: d.KVBits, Eager: d.Eager, NoHostTime: d.NoHostTime}
	id.ExpertParallel = d.ExpertParallel && d.Model.shape.Experts.Layers > 0
	if d.Lockstep() {
		id.ExpertEngines = d.DP
	}
	if d.PP > 1 {
		id.Stages = d.PP
	}
	id.Drafted = d.Speculation.Tokens
	return id
}

// Distance says how far a deployment is from those that a calibration was fitted on.
type Distance int

// The distances, nearest first.
const (
	SameDeployment Distance = iota // everything applies
	SameFamily                     // another model, size, precision or device of the family: the parameters apply
	OtherFamily                    // nothing applies
)

// A Transfer says what a calibration carried to a deployment.
type Transfer struct {
	Distance Distance
	Note     string // for the user; empty if there is nothing to say
}

// Cost returns the calibrated model for d, which may be any deployment. It uses the nearest
// fit, and of that only the parameters that hold on d.
func (c *Calibration) Cost(d Deployment) (*Cost, Transfer, error) {
	err := errors.Join(d.validate(), c.validate())
	if err != nil {
		return nil, Transfer{}, err
	}
	fit := c.nearest(d, nil)
	calibrated, left := fit.cost(d, func(o cost.Owner) bool { return fit.carries(o, d) })
	switch runs := fit.runsOf(d); {
	case len(runs) > 0:
		calibrated.correction = runs[0].Correction
		if fit.Form < currentForm {
			stored := lo.SliceToMap(fit.Parameters, func(p Parameter) (string, float64) { return p.Name, p.Value })
			calibrated.operators, calibrated.parameters = cost.Legacy(*d.plain(), fit.Form == 0, stored)
		}
		return calibrated, Transfer{}, nil
	case len(fit.Kernels) > 0 && fit.sameDevice(d):
		return calibrated, Transfer{}, nil
	case !fit.sameFamily(d):
		return calibrated, Transfer{OtherFamily, fit.note(d, "another device family", "none of it applies, and the defaults do")}, nil
	case len(left) > 0:
		effect := "its parameters apply, but not " + strings.Join(left, ", ") + " or its correction by step size"
		return calibrated, Transfer{SameFamily, fit.note(d, "another deployment", effect)}, nil
	}
	return calibrated, Transfer{SameFamily, fit.note(d, "another deployment", "its parameters apply, but not its correction by step size")}, nil
}

// Pair returns the two sides of a speed-up. What holds on only one of the deployments is
// left off both, or the error that the fit removes from one side would pass for a speed-up.
// The correction by step size is always left off, so the distance is never SameDeployment.
// For one source, targets that get equal Transfers get equal from.
func (c *Calibration) Pair(source, target Deployment) (from, to *Cost, transfer Transfer, err error) {
	err = errors.Join(source.validate(), target.validate(), c.validate())
	if err != nil {
		return nil, nil, Transfer{}, err
	}
	ofSource := c.nearest(source, nil)
	ofTarget := c.nearest(target, ofSource)
	onBoth := func(o cost.Owner) bool {
		return ofSource.carries(o, source) && ofTarget.carries(o, target)
	}
	from, leftOfSource := ofSource.cost(source, onBoth)
	to, leftOfTarget := ofTarget.cost(target, onBoth)
	if !onBoth(cost.OfDevice) {
		return from, to, Transfer{OtherFamily, "the calibration does not carry to another device family"}, nil
	}
	left := lo.Union(leftOfSource, leftOfTarget)
	if len(left) > 0 {
		transfer.Note = "the calibration's " + strings.Join(left, ", ") + " cannot be carried"
	}
	transfer.Distance = SameFamily
	return from, to, transfer, nil
}

// cost returns the model for a valid deployment with the parameters of the owners that
// apply, and names the fitted parameters that it left at their defaults.
func (f *DeviceFit) cost(d Deployment, applies func(cost.Owner) bool) (c *Cost, left []string) {
	c, _ = NewCost(d)
	c.parameters, left = calibrate.Carrier{
		Fitted: f.Parameters, Applies: applies, Relative: f.Form < currentForm,
		NewPrecision: !slices.ContainsFunc(f.Runs, func(run FittedRun) bool { return run.Identity.WeightBits == d.WeightBits }),
	}.To(d.plain())
	c.calibrated = true
	if !applies(cost.OfDevice) || !slices.ContainsFunc(f.Runs, func(run FittedRun) bool { return run.Steps+run.Benchmarks > 0 }) {
		return c, left
	}
	runs := f.runsOf(d)
	if len(runs) == 0 {
		runs = f.Runs
	}
	c.fitted = new(calibrate.Extent)
	for _, run := range runs {
		c.fitted[0].Include(run.Decode)
		c.fitted[1].Include(run.WithPrefill)
	}
	return c, left
}

// runsOf returns the fit's runs that were measured on d.
func (f *DeviceFit) runsOf(d Deployment) []FittedRun {
	if !f.sameDevice(d) || f.Scheduling != d.Scheduling {
		return nil
	}
	id := d.identity()
	return lo.Filter(f.Runs, func(run FittedRun, _ int) bool { return run.Identity == id })
}

func (f *DeviceFit) sameDevice(d Deployment) bool {
	fitted := f.Device
	fitted.Family = f.familyFor(d)
	fitted.NodeSize, fitted.NetworkGBs = d.Device.NodeSize, d.Device.NetworkGBs // no parameter depends on them
	return fitted.timesAlike(d.Device)
}

// timesAlike compares what enters a projection.
func (d Device) timesAlike(other Device) bool {
	d.ID, d.Name, d.MemoryGB, d.Watts = other.ID, other.Name, other.MemoryGB, other.Watts
	return d == other
}

// familyFor is the fitted device's family, as it is for d. Earlier releases had fewer families.
func (f *DeviceFit) familyFor(d Deployment) string {
	if f.Form < currentForm && f.Device.ID == d.Device.ID {
		return d.Device.Family
	}
	return f.Device.Family
}

// sameFamily takes a device that was timed for a family of its own: the one that it names is only where its fit began.
func (f *DeviceFit) sameFamily(d Deployment) bool {
	if len(f.Kernels) > 0 {
		return f.Device.ID == d.Device.ID || f.sameDevice(d)
	}
	return cmp.Or(f.familyFor(d), cost.GenericFamily) == cmp.Or(d.Device.Family, cost.GenericFamily)
}

// nearest returns the fit for d. The device's name outranks its figures, so that an edited
// device keeps the fit of the one that it was copied from. A device with no fit of its own
// takes that of the other side of its speed-up, if any, or two fits' difference would pass for a gain.
func (c *Calibration) nearest(d Deployment, otherSide *DeviceFit) *DeviceFit {
	nearness := func(f *DeviceFit) (rank int) {
		for _, near := range []bool{
			len(f.runsOf(d)) > 0, f.sameFamily(d), f.Device.ID == d.Device.ID, f.Scheduling == d.Scheduling,
			f == otherSide, f.Device.Link == d.Device.Link,
		} {
			rank *= 2
			if near {
				rank++
			}
		}
		return rank
	}
	return lo.MaxBy(lo.ToSlicePtr(c.Fits), func(a, b *DeviceFit) bool { return nearness(a) > nearness(b) })
}

// carries reports whether an owner's parameters hold on d. None leaves its family, not even
// the host's: one log cannot tell the host's time from the device's fixed costs, so a fitted
// host time holds some of the device's, and means nothing without the rest of its fit.
func (f *DeviceFit) carries(o cost.Owner, d Deployment) bool {
	if !f.sameFamily(d) {
		return false
	}
	switch o {
	case cost.OfHost, cost.OfScheduling:
		return f.Scheduling == d.Scheduling
	case cost.OfRouting:
		size := d.identity().Parameters
		return slices.ContainsFunc(f.Runs, func(run FittedRun) bool { return run.Identity.Parameters == size })
	case cost.OfLink:
		return f.Device.Link == d.Device.Link || !d.usesLink()
	}
	return true
}

func (f *DeviceFit) note(d Deployment, what, effect string) string {
	sources := lo.Uniq(lo.Map(f.Runs, func(run FittedRun, _ int) string { return run.Deployment }))
	if len(f.Kernels) > 0 {
		sources = []string{"kernels on " + f.Device.ID}
	}
	return fmt.Sprintf("the calibration was fitted on %s (%s): on %s %s", what, strings.Join(sources, "; "), d, effect)
}
