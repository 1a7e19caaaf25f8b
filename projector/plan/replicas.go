package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// openReplicas finds the shapes that fit in memory and can be built. Where there is no budget of
// GPUs, a replica has at most 16, or four times the fewest that hold the model.
func (p *planner) openReplicas(ctx context.Context, o *offer) error {
	experts, err := p.hasExperts(o)
	if err != nil {
		return err
	}
	most := cmp.Or(p.GPUs, largestReplica)
	for _, s := range o.shapes(experts) {
		if s.gpus() > most || !o.needsStages(s) && (s.pp > 2 || s.dp > 1) {
			continue
		}
		added, err := p.addReplica(ctx, o, s)
		if err != nil {
			return err
		}
		if added && p.GPUs == 0 && o.serves(s) {
			most = min(most, max(largestTP, 4*s.gpus()))
		}
	}
	return nil
}

func (p *planner) addReplica(ctx context.Context, o *offer, s shape) (added bool, _ error) {
	r := &replica{shape: s}
	server, refusal := p.open(layout{family: family{offer: o, serving: r}, replicas: 1, budget: p.budgets(o)[0]}, ignore)
	if refusal != nil {
		if o.refusal == nil || isNoRoom(refusal) {
			o.refusal = refusal
		}
		return false, nil
	}
	untold := o.untold(s, server.Model)
	if untold != "" {
		p.notef("The search leaves out %s, since the model's template has no {%[1]s}.", untold)
		return false, server.Close()
	}
	o.replicas, r.server, p.projector = append(o.replicas, r), server, server.Model.Name
	key := p.untoldDifference(o, server.Model)
	if key != "" {
		return false, fmt.Errorf("the model would never learn how this differs from the others, since its template has no {%s}", key)
	}
	if server.Model.Cost == nil {
		r.table = newTable(server.Projector)
		server.Projector = r.table
	}
	var err error
	r.bounds, err = p.traffic.bounds(ctx, server.Server, p.Job.Figures.Objective, p.budgets(o))
	return true, err
}

// untold returns a setting that a shape varies, and that would not reach an external model.
func (o *offer) untold(s shape, m *perfmodel.Projector) string {
	switch g := o.given; {
	case s.tp != cmp.Or(g.TP, 1) && !m.Uses("tp"):
		return "tp"
	case s.dp != cmp.Or(g.DP, 1) && !m.Uses("dp"):
		return "dp"
	case s.pp != cmp.Or(g.PP, 1) && !m.Uses("pp"):
		return "pp"
	case s.expertParallel != g.ExpertParallel.Value && !m.Uses("expert_parallel"):
		return "expert_parallel"
	}
	return ""
}

// untoldDifference returns a setting in which an offer differs from the first, and that would not reach an external model.
func (p *planner) untoldDifference(o *offer, m *perfmodel.Projector) string {
	own, first := o.given.Stated(), p.offers[0].given.Stated()
	key, _ := lo.Find(model.SettingNames(model.DeploymentGroup), func(key string) bool { return own[key] != first[key] && !m.Uses(key) })
	return model.Placeholder(key)
}

// hasExperts opens the target as it is given, so that a mistake in it is an error.
func (p *planner) hasExperts(o *offer) (bool, error) {
	plain := model.Spec{}
	plain.TP = cmp.Or(o.given.TP, 1)
	t, err := p.target(o, plain)
	if err != nil {
		return false, err
	}
	sharesExperts := func(d *model.Deployment) bool { return d != nil && model.Deployment{Model: d.Model, DP: 2}.Lockstep() }
	server, err := p.Open(t, ignore)
	noRoom, ok := errors.AsType[*scenario.NoRoomError](err)
	if ok {
		return sharesExperts(&noRoom.Deployment), nil
	} else if err != nil {
		return false, err
	}
	return sharesExperts(server.Deployment), server.Close()
}

func isNoRoom(err error) bool { return errors.As(err, new(*scenario.NoRoomError)) }
