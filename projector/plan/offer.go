package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// An offer is one of the targets to plan on, and the replicas that can be made of it.
type offer struct {
	scenario.Target
	given     model.Spec // what is not searched
	colocated bool       // the user wants no prefill replicas

	replicas []*replica
	refusal  error // why a shape that was tried is none of them
}

// A shape is the parallelism of one replica.
type shape struct {
	tp, dp, pp     int
	expertParallel bool
}

func (s shape) gpus() int { return s.tp * s.dp * s.pp }

func (s shape) String() string {
	text := fmt.Sprintf("TP%d", s.tp)
	if s.dp > 1 {
		text += fmt.Sprintf(" DP%d", s.dp)
	}
	if s.pp > 1 {
		text += fmt.Sprintf(" PP%d", s.pp)
	}
	if s.expertParallel {
		text += " EP"
	}
	return text
}

// A replica is a shape that fits in memory.
type replica struct {
	shape
	bounds
	server *scenario.Server
	table  projector.Projector // stands in for an external model
}

const (
	largestTP      = 16
	largestPP      = 8
	largestReplica = 64 // GPUs
)

func newOffer(t scenario.Target, given model.Spec) *offer {
	return &offer{Target: t, given: t.Over(given)}
}

// name is the device, and what the target says of it and of the precision.
func (o *offer) name() string {
	parts := []string{cmp.Or(o.given.Device, "device")}
	stated := lo.Assign(o.Stated(), o.Extra)
	layoutKeys := []string{"device", "tp", "dp", "pp", "expert-parallel", "replicas", "prefill-replicas", "prefill-tp", "prefill-dp", "max-num-batched-tokens"}
	for _, key := range lo.Without(slices.Sorted(maps.Keys(stated)), layoutKeys...) {
		parts = append(parts, key+"="+stated[key])
	}
	return strings.Join(parts, ",")
}

// choices returns the value that the user has fixed, or else the powers of two up to most.
func choices(fixed, most int) (all []int) {
	if fixed > 0 {
		return []int{fixed}
	}
	for n := 1; n <= most; n *= 2 {
		all = append(all, n)
	}
	return all
}

// shapes returns what the user's settings leave open, the fewest GPUs first. Without experts, DP
// is only another word for replicas.
func (o *offer) shapes(experts bool) (all []shape) {
	g := o.given
	for _, tp := range lo.Union(choices(g.TP, largestTP), choices(g.PrefillTP, largestTP)) {
		for _, dp := range lo.Union(choices(g.DP, lo.Ternary(experts, largestReplica, 1)), choices(g.PrefillDP, 1)) {
			for _, pp := range lo.Union(choices(g.PP, largestPP), []int{1}) {
				all = append(all, shape{tp, dp, pp, g.ExpertParallel.Value})
				if !g.ExpertParallel.Known && experts && tp*dp > 1 {
					all = append(all, shape{tp, dp, pp, true})
				}
			}
		}
	}
	slices.SortStableFunc(all, func(a, b shape) int { return cmp.Or(a.gpus()-b.gpus(), a.pp-b.pp) })
	return all
}

// needsStages reports whether a shape's pipeline, if it has one, is asked for, or does what replicas
// with half the stages cannot: hold the model and enough KV cache, or finish a prompt in time.
func (o *offer) needsStages(s shape) bool {
	if s.pp == 1 || o.given.PP > 0 {
		return true
	}
	s.pp /= 2
	half, fits := lo.Find(o.replicas, func(r *replica) bool { return r.shape == s })
	if !fits {
		return o.needsStages(s)
	}
	return half.decodeOnly.tight || half.whole.rate == 0 && half.decodeOnly.rate > 0
}

func allows(fixed, n int) bool { return fixed == 0 || fixed == n }

// serves reports whether the user's settings allow a shape to decode.
func (o *offer) serves(s shape) bool {
	return allows(o.given.TP, s.tp) && allows(o.given.DP, s.dp) && allows(o.given.PP, s.pp)
}

// disaggregated reports whether the user asks for prefill replicas.
func (o *offer) disaggregated() bool {
	return o.given.PrefillReplicas.Value+o.given.PrefillTP+o.given.PrefillDP > 0
}

// families returns each replica alone, and with prefill replicas.
func (o *offer) families() (all []family) {
	for _, r := range o.replicas {
		if !o.serves(r.shape) {
			continue
		}
		if !o.disaggregated() {
			all = append(all, family{o, r, nil})
		}
		for _, prefill := range o.prefillReplicas(r) {
			all = append(all, family{o, r, prefill})
		}
	}
	return all
}

// prefillReplicas returns the few most efficient ones to go with a replica that decodes.
func (o *offer) prefillReplicas(decode *replica) []*replica {
	const most = 4
	if o.given.PrefillReplicas == model.Some(0) || !o.needsStages(decode.shape) {
		return nil
	}
	all := lo.Filter(o.replicas, func(r *replica, _ int) bool {
		alike := r.expertParallel == decode.expertParallel || r.gpus() == 1 // the setting is one for both
		return alike && r.pp == 1 && allows(o.given.PrefillTP, r.tp) && allows(o.given.PrefillDP, r.dp)
	})
	efficiency := func(r *replica) float64 { return r.prefillOnly.rate / float64(r.gpus()) }
	slices.SortStableFunc(all, func(a, b *replica) int { return cmp.Compare(efficiency(b), efficiency(a)) })
	return all[:min(len(all), most)]
}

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
		r.table = scenario.NewTable(server.Projector)
		server.Projector = r.table
	}
	var err error
	r.bounds, err = p.traffic.bounds(ctx, *server, p.Job.Figures.Objective, p.budgets(o))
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
