package study

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/requests"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/target"
)

// A Source is the server that wrote a log, with its traffic, ready to be simulated under other settings.
type Source struct {
	Traffic   *requests.Traffic
	Workload  load.Options
	Settings  model.Spec // the flags, over what the log states, over what its steps show
	Projector string     // its name, for a report
	Simulated bool       // the log or the calibration comes from an emulator
	Notes     []string   // what a report should say of the method
	Caveats   []string   // those of the notes that are about the calibration

	spec        model.Spec
	flags       perfmodel.Flags
	deployment  model.Deployment   // of the built-in model
	calibration *model.Calibration // nil for an external or the ideal model
	sample      sample
}

// ReadSource reads a log once. Unless the flags choose a model, it calibrates the built-in one on
// the log. If measured is not nil, it gets the log's whole requests.
func ReadSource(log *input.Log, given model.Spec, flags perfmodel.Flags, measured *metrics.Accumulator) (*Source, error) {
	if log.Scattered() {
		return nil, errors.New("requests cannot be rebuilt from steps that --where picks out from between others; select by step, time or engine")
	}
	s, err := calibrateOn(log, given, flags, func(s *Source, see func(*model.Step)) (err error) {
		s.Traffic, err = requests.Read(observed{log, see}, measured)
		if err != nil {
			return fmt.Errorf("%s: %w", log.Run().Name, err)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	s.inferSettings(given)
	s.Workload = load.Options{}.WithRequests(log.Run().Name, s.Traffic.Requests)
	return s, nil
}

// ReadSteps is ReadSource for a caller that brings its own traffic. The log needs no request ids.
func ReadSteps(log *input.Log, given model.Spec, flags perfmodel.Flags) (*Source, error) {
	return calibrateOn(log, given, flags, func(_ *Source, see func(*model.Step)) error { return log.Each(see) })
}

// calibrateOn returns a source with its model. read must show each of the log's steps to see.
func calibrateOn(log *input.Log, given model.Spec, flags perfmodel.Flags, read func(s *Source, see func(*model.Step)) error) (*Source, error) {
	spec, warnings := given.OverLog(log.Run().Spec)
	err := cmp.Or(given.Check(), perfmodel.Warn(log.Warn).All(warnings))
	if err != nil {
		return nil, err
	}
	s := &Source{spec: spec, flags: flags, Settings: spec, Traffic: new(requests.Traffic)}
	fitter, err := s.openModel(log)
	if err != nil {
		return nil, err
	}
	err = read(s, func(step *model.Step) {
		s.sample.add(step.Batch)
		if fitter != nil {
			fitter.Add(step)
		}
	})
	if err == nil && fitter != nil {
		s.calibration, err = fit(fitter, &s.Caveats)
	}
	s.Notes = slices.Clone(s.Caveats)
	s.Simulated = log.Run().Simulated || s.calibration != nil && s.calibration.Simulated()
	return s, err
}

// openModel returns a fitter if the model is still to be calibrated.
func (s *Source) openModel(log *input.Log) (*model.Fitter, error) {
	p, err := s.flags.Open(s.spec, log.Warn)
	if err != nil {
		return nil, err
	}
	s.Projector, s.calibration = p.Name, p.Calibration
	if p.Deployment != nil {
		s.deployment = *p.Deployment
	}
	if s.flags.Chosen() {
		return nil, p.Close()
	}
	s.Projector = calibratedHere
	log.MatchEngines(p.Deployment)
	fitter := new(model.Fitter)
	return fitter, errors.Join(fitter.Begin(log.Run(), s.deployment), p.Close())
}

const calibratedHere = "built-in, calibrated on this log"

// fit finishes a calibration, and adds to notes the reasons not to rely on it.
func fit(fitter *model.Fitter, notes *[]string) (*model.Calibration, error) {
	c, err := fitter.Fit()
	if err != nil || c.Simulated() { // which a report says at its top
		return c, err
	}
	for _, caveat := range c.Caveats() {
		*notes = append(*notes, "The calibration is unreliable: "+caveat+".")
	}
	return c, nil
}

// observed shows each step of a log to a function as it is read.
type observed struct {
	projector.Source
	see func(*model.Step)
}

func (o observed) Read(step *model.Step) error {
	err := o.Source.Read(step)
	if err == nil {
		o.see(step)
	}
	return err
}

// Open returns the server that a target makes of the source. The zero Target gives the source itself.
func (s *Source) Open(t target.Target, warn perfmodel.Warn) (*scenario.OpenServer, error) {
	settings := s.Settings
	if s.resizesCache(t) {
		settings.BlocksOverride = 0
	}
	server, err := scenario.Open(s.flags, t, s.spec, settings, warn)
	if err != nil {
		return nil, err
	}
	for pool := &server.Server; pool != nil; pool = pool.Prefill {
		times := adjusted{Projector: pool.Projector, factors: same, pauseS: s.Traffic.Scheduler.PauseS()}
		if s.calibration != nil {
			times.Projector, times.factors, err = s.calibrated(*pool.Deployment)
		}
		if err != nil {
			return nil, errors.Join(err, server.Close())
		}
		if t.Scheduling == "async" && s.spec.Scheduling == "sync" {
			times.pauseS = 0 // the scheduler now works during the step before
		}
		pool.Projector = times
	}
	return server, nil
}

// TransferError returns the relative error to allow for carrying the model from the source to a
// target, and what measurements stand behind it.
func (s *Source) TransferError(t target.Target, d *model.Deployment) (float64, string) {
	switch {
	case !s.changesDeployment(t):
		return 0, ""
	case s.flags.External():
		return 0, "The range covers only the error that this model shows on the source, and may be too narrow"
	}
	carried := transferErrorOf(s.deployment, *d)
	return carried.size, carried.basis
}

// resizesCache reports whether the source's number of KV blocks says nothing of the target's.
func (s *Source) resizesCache(t target.Target) bool {
	return s.changesDeployment(t) || t.MemoryShare != 0 || t.BlockSize != 0
}

func (s *Source) changesDeployment(t target.Target) bool {
	changed := t.Over(s.Settings).Only(model.DeploymentGroup)
	return len(t.Extra) > 0 || fmt.Sprint(changed.Stated()) != fmt.Sprint(s.Settings.Only(model.DeploymentGroup).Stated())
}
