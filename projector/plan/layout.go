package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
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

	profile     load.Profile // of the requests
	prefixes    int          // that each draws one of, if that is all that they share
	guessesHits bool         // nothing shows which of them share a prefix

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
	server *scenario.Server // with a table in place of an external model
}

const (
	largestTP      = 16
	largestPP      = 8
	largestReplica = 64 // GPUs

	leastShared = 0.02 // cached tokens for each computed one, to count
)

// paidFor rounds a number of GPUs up to what can be bought.
func (o *offer) paidFor(gpus int) int { return (gpus + o.lot - 1) / o.lot * o.lot }

// shares reports whether requests find in the prefix cache what particular earlier ones left there. A replica that
// gets every nth request then finds less than it would with a workload of its own.
func (o *offer) shares() bool {
	return o.profile.Cached > leastShared*o.profile.Prompt && o.prefixes == 0
}

// routes returns those that could be best for the requests, the likeliest first.
func (o *offer) routes() []model.Route {
	switch traffic := o.profile; {
	case o.given.Route != "":
		return []model.Route{o.given.Route}
	case o.guessesHits: // no other would keep them
		return []model.Route{model.Prefix}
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

// families returns each replica alone, and with the few most efficient prefill replicas that go with it.
func (o *offer) families() (all []family) {
	const mostPrefills = 4
	efficiency := func(r *replica) float64 { return r.likelyPrefill / float64(r.gpus()) }
	prefills := slices.SortedStableFunc(slices.Values(o.replicas), func(a, b *replica) int { return cmp.Compare(efficiency(b), efficiency(a)) })
	for _, r := range lo.Filter(o.replicas, func(r *replica, _ int) bool { return o.serves(r.shape) }) {
		if !o.disaggregated() {
			all = append(all, family{o, r, nil})
		}
		if o.given.PrefillReplicas == model.Some(0) || r.pp > 1 && o.given.PP == 0 {
			continue
		}
		all = append(all, lo.Take(lo.FilterMap(prefills, func(prefill *replica, _ int) (family, bool) {
			alike := prefill.expertParallel == r.expertParallel || prefill.gpus() == 1 // the setting is one for both
			return family{o, r, prefill}, alike && prefill.pp == 1 && allows(o.given.PrefillTP, prefill.tp) && allows(o.given.PrefillDP, prefill.dp)
		}), mostPrefills)...)
	}
	return all
}

// A family is the layouts that differ only in their numbers of replicas, their token budget and their route.
type family struct {
	offer            *offer
	serving, prefill *replica // prefill is nil if the others compute their own prompts
}

// A layout is a deployment that the search may choose.
type layout struct {
	family
	replicas, prefillReplicas int
	budget                    int
	route                     model.Route
}

// first returns the family's smallest layout, with the choices that the search starts from.
func (f family) first() layout {
	l := layout{family: f, replicas: cmp.Or(f.offer.given.Replicas, 1), budget: f.serving.wholeBudget, route: f.offer.routes()[0]}
	if f.prefill != nil {
		l.prefillReplicas, l.budget = cmp.Or(f.offer.given.PrefillReplicas.Value, 1), f.prefill.prefillBudget
		for _, budget := range f.offer.budgets { // the two pools share it, and it bounds the decodes too
			if l.budget < budget && float64(l.budget) < f.serving.decodeOnly.running/float64(f.serving.dp) {
				l.budget = budget
			}
		}
	}
	return l
}

func (l layout) with(budget int, route model.Route) layout {
	l.budget, l.route = budget, route
	return l
}

func (l layout) gpus() int {
	return l.replicas*l.serving.gpus() + l.prefillReplicas*l.prompter().gpus()
}

// prompter is the replica that computes the prompts.
func (f family) prompter() *replica { return cmp.Or(f.prefill, f.serving) }

// paid is the number of GPUs that have to be bought for it.
func (l layout) paid() int { return l.offer.paidFor(l.gpus()) }

// routed reports whether a router has anything to choose.
func (l layout) routed() bool { return max(l.replicas, l.prefillReplicas) > 1 }

// servingBound is that of each replica that decodes.
func (f family) servingBound() bound {
	if f.prefill == nil {
		return f.serving.whole
	}
	return f.serving.decodeOnly
}

// bound is a rate that the layout cannot keep up.
func (l layout) bound() float64 {
	rate := float64(l.replicas) * l.servingBound().rate
	if l.prefill == nil {
		return rate
	}
	return min(rate, float64(l.prefillReplicas)*l.prefill.prefillRate)
}

// likely is a guess at the layout's rate.
func (l layout) likely() float64 {
	if l.prefill == nil {
		return float64(l.replicas) * l.serving.likelyWhole
	}
	return min(float64(l.replicas)*l.serving.decodeOnly.rate, float64(l.prefillReplicas)*l.prefill.likelyPrefill)
}

// inFlight is how many requests a trial of the layout is likely to hold. An open conversation counts with all its turns.
func (l layout) inFlight() float64 {
	each, traffic := l.servingBound(), l.offer.profile
	if each.rate == 0 {
		return 1
	}
	rate := 0.85 * l.likely()
	pausing := min(rate*traffic.Think.Seconds(), float64(scenario.MostOpen*(l.replicas*l.serving.dp+l.prefillReplicas)))
	return (rate*each.running/each.rate + pausing) * traffic.Turns
}

// budgetBound is the bound that the token budget sets. It may be a little low for a budget that is
// no good size for the kernels.
func (l layout) budgetBound() float64 {
	return float64(cmp.Or(l.prefillReplicas, l.replicas)) * l.prompter().promptRate[l.budget]
}

// complexity orders layouts by how much there is to set up, and to go wrong.
func (l layout) complexity() (n int) {
	for _, has := range [...]bool{l.prefill != nil, l.serving.pp > 1, l.serving.dp > 1, l.serving.expertParallel} {
		n *= 2
		if has {
			n++
		}
	}
	return n
}

// splits returns the layouts like l within so many GPUs that have no room for another replica, by
// their prefill replicas.
func (l layout) splits(gpus int) (all []layout) {
	fill := func(fixed, gpus int, r *replica) int { return min(cmp.Or(fixed, gpus), gpus/r.gpus()) }
	given := l.offer.given
	if l.prefill == nil {
		l.replicas = fill(given.Replicas, gpus, l.serving)
		all = append(all, l)
	}
	for n := 1; l.prefill != nil && n*l.prefill.gpus() < gpus; n++ {
		l.prefillReplicas, l.replicas = n, fill(given.Replicas, gpus-n*l.prefill.gpus(), l.serving)
		if n == fill(given.PrefillReplicas.Value, gpus-l.replicas*l.serving.gpus(), l.prefill) {
			all = append(all, l)
		}
	}
	return slices.DeleteFunc(all, func(l layout) bool {
		return l.replicas < max(given.Replicas, 1) || l.prefillReplicas < given.PrefillReplicas.Value
	})
}

// bestSplit returns the layout that is likely to carry most.
func bestSplit(splits []layout) (best layout, exists bool) {
	return lo.MaxBy(splits, func(a, b layout) bool { return a.likely() > b.likely() }), len(splits) > 0
}

// larger returns the layout that adds replicas to l, on about so many GPUs.
func (l layout) larger(gpus int) (layout, bool) {
	least := l.offer.paidFor(min(max(gpus, l.gpus()+1), mostGPUs))
	for gpus = least; gpus <= min(2*least+2*largestReplica, mostGPUs); gpus += l.offer.lot {
		splits := lo.Filter(l.splits(gpus), func(s layout, _ int) bool {
			return s.gpus() > l.gpus() && (s.replicas >= l.replicas && s.prefillReplicas >= l.prefillReplicas || s.likely() > l.likely())
		})
		if len(splits) > 0 {
			return bestSplit(splits)
		}
	}
	return l, false
}

// settings returns all that a layout needs but the model. It states one of vLLM's defaults only
// where the source has another value.
func (l layout) settings() model.Spec {
	o, shape := l.offer, l.serving.shape
	count := func(n, inSource int) int {
		if n > 1 || inSource > 1 {
			return n
		}
		return 0
	}
	s := o.given.Only(model.DeploymentGroup, model.SchedulerGroup)
	s.Model, s.TokenBudget = o.Model, l.budget
	s.TP, s.DP, s.PP, s.Replicas = shape.tp, count(shape.dp, o.source.DP), count(shape.pp, o.source.PP), count(l.replicas, o.source.Replicas)
	if shape.expertParallel || o.source.ExpertParallel.Value {
		s.ExpertParallel = model.Some(shape.expertParallel)
	}
	if o.source.MaxRequests > 0 {
		s.MaxRequests = s.WithDefaults().MaxRequests
	}
	if l.prefill != nil {
		s.PrefillReplicas, s.PrefillTP, s.PrefillDP = model.Some(l.prefillReplicas), l.prefill.tp, count(l.prefill.dp, 0)
	}
	if l.routed() && (l.route != model.RoundRobin || o.source.Route != "") {
		s.Route = l.route
	}
	return s
}

// target names the layout as --to takes it.
func (l layout) target() string {
	stated := l.settings().Stated()
	var parts []string
	for _, key := range lo.Union([]string{"device"}, model.SettingNames()) {
		setting, _ := model.LookupSetting(key)
		switch value := stated[key]; {
		case value == "":
		case key == "device" && !strings.Contains(value, "="):
			parts = append(parts, value)
		case value == "true" && setting.Kind == model.Switch:
			parts = append(parts, key)
		default:
			parts = append(parts, key+"="+value)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(l.offer.Extra)) {
		parts = append(parts, key+"="+l.offer.Extra[key])
	}
	if l.offer.Price > 0 {
		parts = append(parts, "price="+strconv.FormatFloat(float64(l.offer.Price), 'f', -1, 64))
	}
	return strings.Join(parts, ",")
}

// String returns "2 x TP4", or "4 x TP1 prefill + 1 x TP4 decode".
func (l layout) String() string {
	serving := fmt.Sprintf("%d x %s", l.replicas, l.serving.shape)
	if l.prefill == nil {
		return serving
	}
	return fmt.Sprintf("%d x %s prefill + %s decode", l.prefillReplicas, l.prefill.shape, serving)
}
