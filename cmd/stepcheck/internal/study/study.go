// Package study sets up a projection: a projector for the source and for each target,
// such that both sides of every speed-up are projected alike.
package study

import (
	"errors"
	"fmt"

	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

// A Study is ready to run. Close it after use.
type Study struct {
	project.Study
	Projector string   // its name, for the report
	Simulated bool     // its calibration comes from an emulator
	Notes     []string // what the report should say of the method

	targets []target.Target
	open    []*perfmodel.Projector
}

// Open sets up the study of log, which ran on the deployment spec. To calibrate the
// built-in model it may read the log, and then rewinds it.
func Open(log *input.Log, spec model.Spec, flags perfmodel.Flags, targets []target.Target) (*Study, error) {
	s := &Study{targets: targets}
	var err error
	if flags.External() {
		err = s.external(spec, flags, targets, log.Warn)
	} else {
		err = s.builtin(log, spec, flags, targets)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.Source.Label = "source"
	for i, t := range targets {
		s.Targets[i].Label, s.Targets[i].Price = t.Text, t.Price
	}
	return s, nil
}

// Close ends an external model's processes.
func (s *Study) Close() (err error) {
	for _, p := range s.open {
		err = errors.Join(err, p.Close())
	}
	return err
}

func inTarget(t target.Target, err error) error { return fmt.Errorf("target %q: %w", t.Text, err) }

// SetPrice prices the source's device, and with it each target that has that very
// device and no price of its own.
func (s *Study) SetPrice(perHour float64) {
	s.Source.Price = model.Some(perHour)
	for i, t := range s.targets {
		if !t.Price.Known && len(t.Extra) == 0 && s.Targets[i].Spec.Device == s.Source.Spec.Device {
			s.Targets[i].Price = s.Source.Price
		}
	}
}
