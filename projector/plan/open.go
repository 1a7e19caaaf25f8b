package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// openReplicas finds the shapes that can serve the requests. Where there is no budget of
// GPUs, a replica has at most 16, or four times the fewest that will do.
func (p *planner) openReplicas(ctx context.Context, o *offer) error {
	d, err := p.survey(ctx, o)
	if err != nil || o.withheld != nil {
		return err
	}
	most := cmp.Or(o.gpus, largestReplica)
	for _, s := range o.shapes(d != nil && model.Deployment{Model: d.Model, DP: 2}.Lockstep()) {
		if s.gpus() > most {
			break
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

// survey opens the target as it is given, so that a mistake in it is an error, and settles what is the same
// for all its shapes. The deployment is nil if only an external model knows it.
func (p *planner) survey(ctx context.Context, o *offer) (d *model.Deployment, err error) {
	plain := &replica{shape: shape{cmp.Or(o.given.TP, 1), 1, 1, o.given.ExpertParallel.Value}}
	t, err := layout{family: family{o, plain, nil}, replicas: 1, budget: o.given.TokenBudget}.target()
	if err != nil {
		return nil, err
	}
	server, err := p.Source.Open(t, ignore)
	noRoom, isNoRoom := errors.AsType[*scenario.NoRoomError](err)
	switch {
	case isNoRoom:
		d = &noRoom.Deployment
	case err != nil:
		return nil, err
	default:
		d = server.Deployment
		if server.Evidence == scenario.Withheld {
			o.withheld = server.Because
		}
		err = server.Close()
		if err != nil {
			return nil, err
		}
	}
	o.budgets = p.budgets(o)
	return d, cmp.Or(p.sizeLots(o, d), p.fitTraffic(ctx, o, d))
}

// budgets returns the token budgets to try, the smallest first.
func (p *planner) budgets(o *offer) []int {
	switch {
	case o.given.TokenBudget > 0:
		return []int{o.given.TokenBudget}
	case len(p.Budgets) > 0:
		return lo.Uniq(slices.Sorted(slices.Values(p.Budgets)))
	}
	all := []int{256, 512, 1024, 2048, 4096, 8192, 16384}
	return lo.Uniq(lo.Map(all, func(tokens, _ int) int { return max(tokens, o.given.MaxRequests) })) // as vLLM demands
}

func (p *planner) sizeLots(o *offer, d *model.Deployment) error {
	o.lot = 1
	if p.WholeNodes {
		if d == nil {
			return errors.New("--whole-nodes needs a model and a device that are known, to tell how many GPUs a node has")
		}
		o.lot = d.Device.PerHost()
	}
	o.gpus = p.GPUs / o.lot * o.lot
	if o.gpus == 0 && p.GPUs > 0 {
		return fmt.Errorf("--whole-nodes buys %d GPUs at a time, which is more than --gpus %d", o.lot, p.GPUs)
	}
	return nil
}

// fitTraffic describes the requests as the target's servers get them. They are cut to its limit only if the user asks.
func (p *planner) fitTraffic(ctx context.Context, o *offer, d *model.Deployment) (err error) {
	job, limit := p.trialJob, o.given.MaxModelLen
	if limit == 0 && d != nil {
		limit = d.Model.MaxLength()
	}
	tooLong := limit > 0 && o.profile.Longest > limit
	if tooLong && o.MaxModelLen == 0 && job.Workload.MaxModelLen == 0 && job.Workload.Overlong == "" {
		o.withheld = []string{fmt.Sprintf("the longest request has %s tokens, and the model takes %s; to plan for less than the whole workload, "+
			"give --overlong clip or --overlong skip", human.Count(o.profile.Longest), human.Count(limit))}
		return nil
	}
	caching := o.given.WithDefaults().EnablePrefixCaching.Or(true)
	if tooLong || !caching {
		job.Setup.MaxLength = limit
		o.profile, err = load.Describe(ctx, job.Workload, job.Setup, caching)
	}
	if job.Workload.PrefixTokens > 0 && !o.profile.Conversations && caching {
		o.prefixes = max(job.Workload.Prefixes, 1)
	}
	return err
}

func (p *planner) addReplica(ctx context.Context, o *offer, s shape) (added bool, err error) {
	if o.lot%s.gpus() != 0 && s.gpus()%o.lot != 0 {
		o.refusal = cmp.Or(o.refusal, fmt.Errorf("replicas of %d GPUs do not fill whole nodes of %d", s.gpus(), o.lot))
		return false, nil
	}
	r := &replica{shape: s}
	// A smaller token budget leaves more room for the cache, but vLLM refuses some small ones.
	for _, budget := range lo.Intersect([]int{8192, 2048, o.budgets[len(o.budgets)-1], o.budgets[0]}, o.budgets) {
		var refusal error
		r.server, refusal = p.openChecked(layout{family: family{o, r, nil}, replicas: 1, budget: budget})
		if refusal == nil {
			break
		}
		if o.refusal == nil || lacksRoom(refusal) {
			o.refusal = refusal
		}
	}
	if r.server == nil {
		return false, nil
	}
	untold := o.untold(s, r.server.Model)
	if untold != "" {
		p.notef("The search leaves out %s, since the model's template has no {%[1]s}.", untold)
		return false, r.server.Close()
	}
	o.replicas = append(o.replicas, r)
	key := p.untoldDifference(o, r.server.Model)
	if key != "" {
		return false, fmt.Errorf("the model would never learn how this differs from the others, since its template has no {%s}", key)
	}
	if r.server.Model.Cost == nil {
		r.table = scenario.NewTable(r.server.Projector)
		r.server.Projector = r.table
	}
	r.bounds, err = o.bounds(ctx, r.server, p.trialJob.Figures)
	return true, err
}

func ignore(model.Warning) error { return nil }

// A tooSmallError is a KV cache that cannot hold the longest request.
type tooSmallError struct{ longest, room int }

func (e *tooSmallError) Error() string {
	return fmt.Sprintf("the longest request has %s tokens, and a KV cache holds %s at most", human.Count(e.longest), human.Count(e.room))
}

func lacksRoom(err error) bool { return scenario.IsNoRoom(err) || errors.As(err, new(*tooSmallError)) }

// openChecked refuses a layout that vLLM would not start, or that would refuse a request.
func (p *planner) openChecked(l layout) (*scenario.Server, error) {
	t, err := l.target()
	if err != nil {
		return nil, err
	}
	p.Source.Longest = l.offer.profile.Longest
	server, err := p.Source.Open(t, ignore)
	if err != nil {
		return nil, err
	}
	for s := server; s != nil && err == nil; s = s.Prefill {
		if s.Deployment != nil {
			err = s.Deployment.Refusal(s.Prefill != nil)
		}
		if err == nil && s.Limits.SafeLength() < l.offer.profile.Longest {
			err = &tooSmallError{l.offer.profile.Longest, s.Limits.SafeLength()}
		}
	}
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	return server, nil
}

// open returns a layout's server, or nil if that cannot serve the requests. It need not be closed, since
// its replica's table answers for an external model.
func (p *planner) open(l layout) (*scenario.Server, error) {
	server, opened := p.servers[l]
	if opened {
		return server, nil
	}
	server, err := p.openChecked(l)
	switch {
	case lacksRoom(err) || errors.As(err, new(*model.RefusedError)):
		l.offer.refusal, err = cmp.Or(l.offer.refusal, err), nil
	case err == nil && l.serving.table != nil:
		server.Projector, server.Interpolate = l.serving.table, true
		if l.prefill != nil {
			server.Prefill.Projector = l.prefill.table
		}
	}
	p.servers[l] = server
	return server, err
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
