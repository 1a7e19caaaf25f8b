package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/scenario"
)

// An offer is one of the targets to plan on, and the replicas that can be made of it.
type offer struct {
	scenario.Target
	given   model.Spec // what is not searched
	source  model.Spec // what a target keeps where it is silent
	budgets []int      // ascending
	lot     int        // GPUs are bought so many at a time
	gpus    int        // that may be used; 0 for any number

	profile  load.Profile // of the requests
	prefixes int          // that each draws one of, if that is all that they share

	replicas []*replica
	refusal  error    // why a shape that was tried is none of them
	withheld []string // why nothing can be said of it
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

// paidFor rounds a number of GPUs up to what can be bought.
func (o *offer) paidFor(gpus int) int { return (gpus + o.lot - 1) / o.lot * o.lot }

// shares reports whether requests find in the prefix cache what particular earlier ones left there. A replica that
// gets every nth request then finds less than it would with a workload of its own.
func (o *offer) shares() bool { return o.profile.Cached > 0.02*o.profile.Prompt && o.prefixes == 0 }

// routes returns those that could be best for the requests, the likeliest first.
func (o *offer) routes() []model.Route {
	switch traffic := o.profile; {
	case o.given.Route != "":
		return []model.Route{o.given.Route}
	case o.shares() && traffic.Conversations:
		return []model.Route{model.Sticky, model.Prefix}
	case o.shares():
		return []model.Route{model.Prefix, model.RoundRobin}
	case o.prefixes > 16:
		return []model.Route{model.Prefix, model.RoundRobin, model.LeastLoaded}
	case o.prefixes > 1:
		return []model.Route{model.RoundRobin, model.Prefix, model.LeastLoaded}
	case max(traffic.WorkSpread, traffic.OutputSpread) < 0.05 && !traffic.Conversations:
		return []model.Route{model.RoundRobin} // equal requests load the replicas equally
	case traffic.OutputSpread > 0.7:
		return []model.Route{model.LeastLoaded, model.RoundRobin}
	}
	return []model.Route{model.RoundRobin, model.LeastLoaded}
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
	largestDP := 1
	if experts {
		largestDP = largestReplica
	}
	for _, tp := range lo.Union(choices(g.TP, largestTP), choices(g.PrefillTP, largestTP)) {
		for _, dp := range lo.Union(choices(g.DP, largestDP), choices(g.PrefillDP, 1)) {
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
	if o.given.PrefillReplicas == model.Some(0) || decode.pp > 1 && o.given.PP == 0 {
		return nil
	}
	all := lo.Filter(o.replicas, func(r *replica, _ int) bool {
		alike := r.expertParallel == decode.expertParallel || r.gpus() == 1 // the setting is one for both
		return alike && r.pp == 1 && allows(o.given.PrefillTP, r.tp) && allows(o.given.PrefillDP, r.dp)
	})
	efficiency := func(r *replica) float64 { return r.likelyPrefill / float64(r.gpus()) }
	slices.SortStableFunc(all, func(a, b *replica) int { return cmp.Compare(efficiency(b), efficiency(a)) })
	return all[:min(len(all), most)]
}
