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
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// A family is the layouts that differ only in their numbers of replicas and their token budget.
type family struct {
	offer            *offer
	serving, prefill *replica // prefill is nil if the others compute their own prompts
}

// A layout is a deployment that the search may choose.
type layout struct {
	family
	replicas, prefillReplicas int
	budget                    int // 0 for vLLM's default
}

func (l layout) gpus() int {
	if l.prefill == nil {
		return l.replicas * l.serving.gpus()
	}
	return l.replicas*l.serving.gpus() + l.prefillReplicas*l.prefill.gpus()
}

// optionalStages reports whether the family has a pipeline that it could do without.
func (f family) optionalStages() bool { return !f.offer.needsStages(f.serving.shape) }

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
	return min(rate, float64(l.prefillReplicas)*l.prefill.prefillOnly.rate)
}

// budgetBound is the bound that the token budget sets. It may be a little low for a budget that is
// no good size for the kernels.
func (l layout) budgetBound() float64 {
	if l.prefill == nil {
		return float64(l.replicas) * l.serving.promptRate[l.budget]
	}
	return float64(l.prefillReplicas) * l.prefill.promptRate[l.budget]
}

// inFlight is how many requests, or conversations, the layout holds at its bound.
func (l layout) inFlight() float64 {
	each := l.servingBound()
	if each.rate == 0 {
		return 0
	}
	return each.inFlight * l.bound() / each.rate
}

// complexity orders layouts by how much there is to set up, and to go wrong.
func (l layout) complexity() (n int) {
	for weight, has := range map[int]bool{8: l.prefill != nil, 4: l.serving.pp > 1, 2: l.serving.dp > 1, 1: l.serving.expertParallel} {
		if has {
			n += weight
		}
	}
	return n
}

// splits returns the layouts within so many GPUs that have no room for another replica, by
// their prefill replicas.
func (f family) splits(gpus int) []layout {
	// A large cluster with prefill replicas is made of equal parts, so that a trial need not be of all of it.
	const largestPart = 32 // replicas
	parts := 1
	if f.prefill != nil && f.offer.given.Replicas+f.offer.given.PrefillReplicas.Value == 0 {
		size := max(largestPart*min(f.serving.gpus(), f.prefill.gpus()), 2*(f.serving.gpus()+f.prefill.gpus()))
		parts = max(1, (gpus+size-1)/size)
	}
	return lo.Map(f.splitsOfPart(gpus/parts), func(l layout, _ int) layout {
		return layout{family: f, replicas: parts * l.replicas, prefillReplicas: parts * l.prefillReplicas}
	})
}

func (f family) splitsOfPart(gpus int) (all []layout) {
	fill := func(fixed, gpus int, r *replica) int { return min(cmp.Or(fixed, gpus), gpus/r.gpus()) }
	given := f.offer.given
	if f.prefill == nil {
		all = append(all, layout{family: f, replicas: fill(given.Replicas, gpus, f.serving)})
	}
	for n := 1; f.prefill != nil && n*f.prefill.gpus() < gpus; n++ {
		replicas := fill(given.Replicas, gpus-n*f.prefill.gpus(), f.serving)
		if n == fill(given.PrefillReplicas.Value, gpus-replicas*f.serving.gpus(), f.prefill) {
			all = append(all, layout{family: f, replicas: replicas, prefillReplicas: n})
		}
	}
	return slices.DeleteFunc(all, func(l layout) bool {
		return l.replicas < max(given.Replicas, 1) || l.prefillReplicas < given.PrefillReplicas.Value
	})
}

// bestSplit returns the layout with the highest bound, with that token budget.
func bestSplit(splits []layout, budget int) (best layout, exists bool) {
	best = lo.MaxBy(splits, func(a, b layout) bool { return a.bound() > b.bound() })
	best.budget = budget
	return best, len(splits) > 0
}

// larger returns the layout that adds replicas to l, on about so many GPUs.
func (l layout) larger(gpus int) (layout, bool) {
	least := min(max(gpus, l.gpus()+1), mostGPUs)
	for gpus = least; gpus <= min(2*least+2*largestReplica, mostGPUs); gpus++ {
		splits := lo.Filter(l.splits(gpus), func(s layout, _ int) bool {
			return s.gpus() > l.gpus() && (s.replicas >= l.replicas && s.prefillReplicas >= l.prefillReplicas || s.bound() > l.bound())
		})
		if len(splits) > 0 {
			return bestSplit(splits, l.budget)
		}
	}
	return l, false
}

// settings returns what the search has chosen. A zero field is at vLLM's default.
func (l layout) settings() (chosen model.Spec) {
	unlessOne := func(n int) int { return lo.Ternary(n > 1, n, 0) }
	s := l.serving.shape
	chosen.TP, chosen.DP, chosen.PP = s.tp, unlessOne(s.dp), unlessOne(s.pp)
	chosen.Replicas, chosen.TokenBudget = unlessOne(l.replicas), l.budget
	if s.expertParallel {
		chosen.ExpertParallel = model.Some(true)
	}
	if l.prefill != nil {
		chosen.PrefillReplicas, chosen.PrefillTP, chosen.PrefillDP = model.Some(l.prefillReplicas), l.prefill.tp, unlessOne(l.prefill.dp)
	}
	return chosen
}

// String returns "2 x TP4", or "4 x TP1 prefill + 1 x TP4 decode".
func (l layout) String() string {
	serving := fmt.Sprintf("%d x %s", l.replicas, l.serving.shape)
	if l.prefill == nil {
		return serving
	}
	return fmt.Sprintf("%d x %s prefill + %s decode", l.prefillReplicas, l.prefill.shape, serving)
}

func ignore(model.Warning) error { return nil }

// open returns the layout's server. It need not be closed, since its replica's table answers for an external model.
func (p *planner) open(l layout, warn perfmodel.Warn) (*scenario.Server, error) {
	t, err := p.target(l.offer, l.settings())
	if err != nil {
		return nil, err
	}
	server, err := p.Open(t, warn)
	if err != nil || l.serving.table == nil {
		return server, err
	}
	server.Projector, server.Interpolate = l.serving.table, true
	if l.prefill != nil {
		server.Prefill.Projector = l.prefill.table
	}
	return server, nil
}

// target names a layout as --to takes it. It states all that the layout needs but the model.
func (p *planner) target(o *offer, chosen model.Spec) (scenario.Target, error) {
	given := o.given.Only(model.DeploymentGroup, model.SchedulerGroup)
	given.Model = o.Model
	if chosen.Replicas+chosen.PrefillReplicas.Value > 1 {
		given.Route = cmp.Or(o.given.Route, lo.Ternary(p.traffic.conversations, model.Sticky, ""))
	}
	stated := p.overSource(chosen.Over(given)).Stated()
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
	for _, key := range slices.Sorted(maps.Keys(o.Extra)) {
		parts = append(parts, key+"="+o.Extra[key])
	}
	if o.Price > 0 {
		parts = append(parts, "price="+strconv.FormatFloat(float64(o.Price), 'f', -1, 64))
	}
	return scenario.ParseTarget(strings.Join(parts, ","))
}

// overSource states vLLM's defaults where a target would otherwise keep the layout of the log's server.
func (p *planner) overSource(s model.Spec) model.Spec {
	var defaults model.Spec
	source := p.Source
	defaults.DP = lo.Ternary(source.DP > 1, 1, 0)
	defaults.PP = lo.Ternary(source.PP > 1, 1, 0)
	defaults.Replicas = lo.Ternary(source.Replicas > 1, 1, 0)
	if source.ExpertParallel.Value {
		defaults.ExpertParallel = model.Some(false)
	}
	if source.MaxRequests > 0 {
		defaults.MaxRequests = s.WithDefaults().MaxRequests
	}
	return s.Over(defaults)
}

// Kept returns the settings of a log's server that every plan keeps.
func Kept(source model.Spec) model.Spec {
	kept := source.Only(model.DeploymentGroup, model.SchedulerGroup)
	kept.TP, kept.DP, kept.PP, kept.ExpertParallel = 0, 0, 0, model.Optional[bool]{}
	kept.TokenBudget, kept.MaxRequests, kept.BlocksOverride = 0, 0, 0
	kept.Route = source.Route
	return kept
}
