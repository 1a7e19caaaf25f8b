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
	"stepcheck/projector/scenario"
)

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
	if l.prefill == nil {
		return l.replicas * l.serving.gpus()
	}
	return l.replicas*l.serving.gpus() + l.prefillReplicas*l.prefill.gpus()
}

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

// inFlight is how many requests the layout is likely to hold. An open conversation counts with all its turns.
func (l layout) inFlight() float64 {
	each, traffic := l.servingBound(), l.offer.profile
	if each.rate == 0 {
		return 1
	}
	return 0.85 * l.likely() * (each.running/each.rate + traffic.Think.Seconds()) * traffic.Turns
}

// budgetBound is the bound that the token budget sets. It may be a little low for a budget that is
// no good size for the kernels.
func (l layout) budgetBound() float64 {
	if l.prefill == nil {
		return float64(l.replicas) * l.serving.promptRate[l.budget]
	}
	return float64(l.prefillReplicas) * l.prefill.promptRate[l.budget]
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
func (l layout) target() (scenario.Target, error) {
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
	return scenario.ParseTarget(strings.Join(parts, ","))
}

// String returns "2 x TP4", or "4 x TP1 prefill + 1 x TP4 decode".
func (l layout) String() string {
	serving := fmt.Sprintf("%d x %s", l.replicas, l.serving.shape)
	if l.prefill == nil {
		return serving
	}
	return fmt.Sprintf("%d x %s prefill + %s decode", l.prefillReplicas, l.prefill.shape, serving)
}
