package plan

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/target"
)

func ignore(model.Warning) error { return nil }

// open returns the layout's server. It need not be closed, since its replica's table answers for an external model.
func (p *planner) open(l layout, warn perfmodel.Warn) (*scenario.OpenServer, error) {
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
func (p *planner) target(o *offer, chosen model.Spec) (target.Target, error) {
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
	if o.Price.Known {
		parts = append(parts, "price="+strconv.FormatFloat(o.Price.Value, 'f', -1, 64))
	}
	return target.Parse(strings.Join(parts, ","))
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
		defaults.MaxRequests = scenario.WithBudgets(s).MaxRequests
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
