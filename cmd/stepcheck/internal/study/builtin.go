package study

import (
	"errors"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

func (s *Study) builtin(log *input.Log, spec model.Spec, flags perfmodel.Flags, targets []target.Target) error {
	var warnings []model.Warning
	p, err := flags.Open(spec, func(w model.Warning) error {
		warnings = append(warnings, w)
		return log.Warn(w)
	})
	if err != nil {
		return err
	}
	deployments := make([]model.Deployment, len(targets))
	for i, t := range targets {
		deployments[i], err = resolve(t, spec, warnings, log.Warn)
		if err != nil {
			return err
		}
	}
	log.MatchEngines(p.Deployment)
	source := *p.Deployment
	m := builtin{source: source, calibration: p.Calibration, sources: map[model.Transfer]*project.Target{}}
	s.Projector, s.Simulated = p.Name, p.Calibration != nil && p.Calibration.Simulated()
	if !flags.Chosen() {
		m.calibration, err = s.calibrate(log, source)
		if err != nil {
			return err
		}
	}
	var usual model.Transfer
	s.Source, usual, err = m.target(source)
	if err != nil {
		return err
	}
	s.Source.Source, m.sources[usual] = nil, nil // the study's own source serves targets that are treated as it is
	reasons := make([]string, len(targets))
	for i, d := range deployments {
		side, transfer, err := m.target(d)
		if err != nil {
			return inTarget(targets[i], err)
		}
		s.Targets = append(s.Targets, side)
		if transfer != usual {
			reasons[i] = transfer.Note
		}
	}
	s.noteTargets(reasons)
	return nil
}

// resolve returns a target's deployment. Of its warnings it passes on those that the
// source did not have, but not whether it fits, which the report tells.
func resolve(t target.Target, source model.Spec, known []model.Warning, warn perfmodel.Warn) (model.Deployment, error) {
	if !t.OnlyDeployment() {
		return model.Deployment{}, inTarget(t, errors.New("project holds the batches fixed, so this would change nothing; 'stepcheck whatif' serves the requests again"))
	}
	d, warnings, err := t.Resolve(source)
	if err != nil {
		return d, inTarget(t, err)
	}
	return d, warn.All(lo.Reject(lo.Without(warnings, known...), func(w model.Warning, _ int) bool { return w.Kind == "does not fit" }))
}

// calibrate fits the built-in model to the log, and rewinds it.
func (s *Study) calibrate(log *input.Log, d model.Deployment) (*model.Calibration, error) {
	s.Projector = calibratedHere
	var fitter model.Fitter
	err := fitter.Begin(log.Run(), d)
	if err != nil {
		return nil, err
	}
	err = log.Each(fitter.Add)
	if err != nil {
		return nil, err
	}
	err = log.Rewind()
	if err != nil {
		return nil, err
	}
	return fit(&fitter, &s.Notes)
}
