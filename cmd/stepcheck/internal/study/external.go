package study

import (
	"fmt"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

func (s *Study) external(spec model.Spec, flags perfmodel.Flags, targets []target.Target, warn perfmodel.Warn) error {
	source, err := flags.Open(spec, warn)
	if err != nil {
		return fmt.Errorf("the source: %w", err)
	}
	s.open = append(s.open, source)
	s.Projector, s.Options.Parallel = source.Name, source.Parallel
	s.Source = project.Target{Spec: spec, Projector: source, Deployment: source.Deployment}
	s.Notes = []string{"The range covers only the error that this model shows on the source. Its error on a target is unknown, and may be larger."}
	for _, t := range targets {
		p, err := flags.OpenTarget(t, spec, warn)
		if err != nil {
			return inTarget(t, err)
		}
		s.open = append(s.open, p)
		changed := perfmodel.Changes(t, spec)
		i := slices.IndexFunc(changed, func(setting string) bool { return !p.Uses(setting) })
		if i >= 0 {
			return inTarget(t, fmt.Errorf("the model would never learn of the change, since its template has no {%s}", model.Placeholder(target.Normal(changed[i]))))
		}
		side := project.Target{Spec: t.Over(spec), Projector: p}
		if len(t.Extra) == 0 { // a key of the model's own could change the memory
			side.Deployment = p.Deployment
		}
		if len(changed) == 0 && len(t.Extra) == 0 {
			side.Projector = source // its cache gives the same answers, even if the model does not
		}
		s.Targets = append(s.Targets, side)
	}
	return nil
}
