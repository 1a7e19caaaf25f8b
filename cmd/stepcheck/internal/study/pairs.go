package study

import (
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

// builtin projects deployments with the built-in model, against one source.
type builtin struct {
	source      model.Deployment
	calibration *model.Calibration                 // nil for the ideal model
	sources     map[model.Transfer]*project.Target // the source under each share of the calibration
}

// target projects d, and the source with only as much of the calibration as carries to d.
func (m builtin) target(d model.Deployment) (project.Target, model.Transfer, error) {
	from, to, transfer, err := m.pair(d)
	if err != nil {
		return project.Target{}, transfer, err
	}
	_, known := m.sources[transfer]
	if !known {
		m.sources[transfer] = &project.Target{Label: "source", Projector: from}
	}
	t := project.Target{Spec: d.Spec(), Deployment: &d, Projector: to, Source: m.sources[transfer], Doubt: transferErrorOf(m.source, d).size}
	t.Doubled, err = m.doubled(d)
	return t, transfer, err
}

func (m builtin) doubled(d model.Deployment) (_ *project.Doubled, err error) {
	twice := func(resource string) (cost *model.Cost) {
		edited := d
		if err == nil {
			edited.Device, err = target.Target{Extra: map[string]string{resource: "2x"}}.Edit(d.Device)
		}
		if err == nil {
			_, cost, _, err = m.pair(edited)
		}
		return cost
	}
	doubled := &project.Doubled{FLOPs: twice("flops"), Bandwidth: twice("bandwidth"), Link: twice("link")}
	return doubled, err
}

func (m builtin) pair(d model.Deployment) (from, to *model.Cost, transfer model.Transfer, err error) {
	if m.calibration != nil {
		return m.calibration.Pair(m.source, d)
	}
	transfer.Distance = lo.Ternary(d.Device.Family == m.source.Device.Family, model.SameFamily, model.OtherFamily)
	from, err = model.NewIdealCost(m.source)
	if err == nil {
		to, err = model.NewIdealCost(d)
	}
	return from, to, transfer, err
}
