// Package plan finds the best deployment for an SLO and a budget.
//
// Each shape of replica that can serve the requests gets an upper bound on its rate, from a few
// projections. Layouts then race on quick trials, the highest bound first, and each starts from what
// the ones before it have shown. Those that could be listed are measured finely, and those that could
// be first in full. All figures come from package scenario.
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
	"stepcheck/projector/scenario"
)

// A Question has either GPUs or Rate.
type Question struct {
	// Source gives what no target states. Plans keep all of a source that is only described, but not
	// the layout, the route and the limits of one that wrote a log. Answer takes its layout away.
	Source *scenario.Source
	Log    string // the name of that log, if there is one
	Replay string // if not empty, the Job gets the log's requests, as a trace of this name

	On         []scenario.Target // a setting that one states is not searched
	Budgets    []int             // the token budgets to try, if not the usual ones
	GPUs       int               // find the most traffic for so many
	Rate       float64           // find the cheapest that carries this
	WholeNodes bool              // GPUs are bought by the host
	Job        scenario.Job      // with an SLO, and no rate
	Front      bool              // also serve other loads, for the Pareto front

	Notes    human.Notes         // that the answer starts with
	Progress func(simulated int) // is told the number of layouts so far, now and then; it may be nil
}

// A planner stops at its first error, which ends its context. From then on no layout opens and no trial passes.
type planner struct {
	Question
	ctx  context.Context
	stop context.CancelCauseFunc

	trialJob scenario.Job // Job, as trials take it
	priced   bool         // every target has a price
	offers   []*offer

	servers  map[layout]*scenario.Server
	searches map[searchKey]*search
	order    []*search // as they were begun
	tried    map[layout]bool
	short    candidate // of the layouts that cannot grow to the wanted rate, the one that comes closest
}

const (
	listed   = 5    // plans, besides those that have no rival
	mostGPUs = 4096 // in a plan
)

// Answer searches the layouts. It is no error if none meets the SLO.
func (q Question) Answer(ctx context.Context) (a *Answer, err error) {
	p := &planner{Question: q, servers: map[layout]*scenario.Server{}, searches: map[searchKey]*search{}, tried: map[layout]bool{}}
	p.ctx, p.stop = context.WithCancelCause(ctx)
	defer p.stop(nil)
	err = p.prepare()
	if err == nil {
		a = p.answer(p.settle(p.screen(p.firstLayouts())))
	}
	err = cmp.Or(err, context.Cause(p.ctx))
	for _, o := range p.offers {
		for _, r := range o.replicas {
			err = errors.Join(err, r.server.Close())
		}
	}
	return a, err
}

func (p *planner) check(err error) {
	if err != nil {
		p.stop(err)
	}
}

func (p *planner) prepare() (err error) {
	if p.GPUs > mostGPUs {
		return fmt.Errorf("--gpus must be at most %d", mostGPUs)
	}
	source, given := p.Source.Spec, p.Source.Spec
	p.Source.ForgetLayout()
	if p.Log != "" { // every plan keeps all but its shape and its limits
		given = p.Source.Spec.Only(model.DeploymentGroup, model.SchedulerGroup)
		given.TP, given.DP, given.PP, given.ExpertParallel = 0, 0, 0, model.Optional[bool]{}
		given.TokenBudget, given.MaxRequests = 0, 0
	}
	if p.Replay != "" && len(p.Source.Traffic.Requests) > 0 { // without any, the source withholds every answer
		p.Job.Workload = p.Job.Workload.WithRequests(p.Replay, p.Source.Traffic.Requests)
	}
	p.trialJob, err = scenario.Prepare(p.ctx, p.Job)
	if err != nil {
		return err
	}
	if !p.Job.Workload.Traced() { // a plan is for the long run, whatever the length of the run that confirms it
		p.trialJob.Effort = scenario.Full
	}
	p.priced = lo.EveryBy(p.On, func(t scenario.Target) bool { return t.Price > 0 })
	for _, t := range p.On {
		o := &offer{Target: t, given: t.Over(given), source: source, profile: p.trialJob.Profile}
		p.offers = append(p.offers, o)
		err := p.openReplicas(o)
		if err != nil {
			return fmt.Errorf("on %q: %w", cmp.Or(t.Text, o.name()), err)
		}
	}
	return nil
}

// openReplicas finds the shapes that can serve the requests. Where there is no budget of
// GPUs, a replica has at most 16, or four times the fewest that will do.
func (p *planner) openReplicas(o *offer) error {
	d, err := p.survey(o)
	if err != nil || o.withheld != nil {
		return err
	}
	most := cmp.Or(o.gpus, largestReplica)
	for _, s := range o.shapes(d != nil && d.Model.HasExperts()) {
		if s.gpus() <= most && p.addReplica(o, s) && p.GPUs == 0 && o.serves(s) {
			most = min(most, max(largestTP, 4*s.gpus()))
		}
	}
	if len(o.replicas) == 0 {
		return nil
	}
	own, first := o.given.Stated(), p.offers[0].given.Stated()
	key, untold := lo.Find(model.SettingNames(model.DeploymentGroup), func(key string) bool { return own[key] != first[key] && !o.replicas[0].server.Model.Uses(key) })
	if untold {
		return fmt.Errorf("the model would never learn how this differs from the others, since its template has no {%s}", model.Placeholder(key))
	}
	return nil
}

// survey opens the target as it is given, so that a mistake in it is an error, and settles what is the same
// for all its shapes. The deployment is nil if only an external model knows it.
func (p *planner) survey(o *offer) (d *model.Deployment, _ error) {
	if o.profile.Cached > leastShared*o.profile.Prompt && !o.given.WithDefaults().EnablePrefixCaching.Or(true) {
		o.given.EnablePrefixCaching = cmp.Or(o.given.EnablePrefixCaching, model.Some(true)) // where a release only defaults to off
	}
	plain := &replica{shape: shape{cmp.Or(o.given.TP, 1), 1, 1, o.given.ExpertParallel.Value}}
	server, err := p.openAsIs(layout{family: family{o, plain, nil}, replicas: 1, budget: o.given.TokenBudget})
	switch noRoom, isNoRoom := errors.AsType[*scenario.NoRoomError](err); {
	case isNoRoom:
		d = &noRoom.Deployment
	case err != nil:
		return nil, err
	case server.Evidence == scenario.Withheld:
		o.withheld = server.Because
		return nil, nil
	default:
		d, o.guessesHits = server.Deployment, server.GuessesHits
	}
	o.budgets = lo.Uniq(slices.Sorted(slices.Values(p.Budgets)))
	if o.given.TokenBudget > 0 {
		o.budgets = []int{o.given.TokenBudget}
	} else if len(o.budgets) == 0 {
		o.budgets = lo.Uniq(lo.Times(7, func(i int) int { return max(256<<i, o.given.MaxRequests) })) // as vLLM demands
	}
	return d, cmp.Or(p.sizeLots(o, d), p.fitTraffic(o, d))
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
func (p *planner) fitTraffic(o *offer, d *model.Deployment) (err error) {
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
	if job.Workload.PrefixTokens > 0 && !o.profile.Conversations && caching {
		o.prefixes = max(job.Workload.Prefixes, 1)
	}
	if tooLong || !caching || o.prefixes > 1 {
		spread := o.profile.WorkSpread
		job.Workload.Prefixes = min(job.Workload.Prefixes, 1) // in the long run, a cache that loses nothing has them all
		o.profile, err = job.Describe(p.ctx, limit, caching)
		if o.prefixes > 1 {
			o.profile.WorkSpread = spread
		}
	}
	return err
}

func (p *planner) addReplica(o *offer, s shape) (added bool) {
	if o.lot%s.gpus() != 0 && s.gpus()%o.lot != 0 {
		o.refusal = cmp.Or(o.refusal, fmt.Errorf("replicas of %d GPUs do not fill whole nodes of %d", s.gpus(), o.lot))
		return false
	}
	r := &replica{shape: s}
	// A smaller token budget leaves more room for the cache, but vLLM refuses some small ones.
	budgets := lo.Intersect([]int{8192, 2048, o.budgets[len(o.budgets)-1], o.budgets[0]}, o.budgets)
	for i := 0; i < len(budgets) && r.server == nil; i++ {
		r.server, _ = p.openChecked(layout{family: family{o, r, nil}, replicas: 1, budget: budgets[i]})
	}
	if r.server == nil {
		return false
	}
	g := o.given
	varied := map[string]bool{"tp": s.tp != cmp.Or(g.TP, 1), "dp": s.dp != cmp.Or(g.DP, 1), "pp": s.pp != cmp.Or(g.PP, 1), "expert_parallel": s.expertParallel != g.ExpertParallel.Value}
	key, untold := lo.Find([]string{"tp", "dp", "pp", "expert_parallel"}, func(key string) bool { return varied[key] && !r.server.Model.Uses(key) })
	if untold {
		p.Notes.AddIf(true, "The search leaves out %s, since the model's template has no {%[1]s}.", key)
		return false
	}
	if r.server.Model.Cost == nil {
		r.server.Projector = scenario.NewTable(r.server.Projector)
	}
	r.bounds, o.replicas = p.bounds(o, r.server), append(o.replicas, r)
	return true
}

// A tooSmallError is a KV cache that cannot hold the longest request.
type tooSmallError struct{ longest, room int }

func (e *tooSmallError) Error() string {
	return fmt.Sprintf("the longest request has %s tokens, and a KV cache holds %s at most", human.Count(e.longest), human.Count(e.room))
}

func lacksRoom(err error) bool { return scenario.IsNoRoom(err) || errors.As(err, new(*tooSmallError)) }

func (p *planner) openAsIs(l layout) (*scenario.Server, error) {
	t, err := scenario.ParseTarget(l.target())
	if err != nil {
		return nil, err
	}
	p.Source.Longest = l.offer.profile.Longest
	return p.Source.Open(t, func(model.Warning) error { return nil })
}

// openChecked refuses a layout that vLLM would not start, or that would refuse a request. Its offer keeps the reason.
func (p *planner) openChecked(l layout) (*scenario.Server, error) {
	server, err := p.openAsIs(l)
	for s := server; s != nil && err == nil; s = s.Prefill {
		if s.Deployment != nil {
			err = s.Deployment.Refusal(s.Prefill != nil)
		}
		if err == nil && s.Limits.SafeLength() < l.offer.profile.Longest {
			err = &tooSmallError{l.offer.profile.Longest, s.Limits.SafeLength()}
		}
	}
	if err == nil {
		return server, nil
	}
	_, refused := errors.AsType[*model.RefusedError](err)
	if l.offer.refusal == nil || lacksRoom(err) || refused && server != nil { // that it fits says more than that a smaller one did not
		l.offer.refusal = err
	}
	return nil, err
}

// open returns a layout's server, or nil if that cannot serve the requests. It need not be closed, since
// its replica's table answers for an external model.
func (p *planner) open(l layout) *scenario.Server {
	server, opened := p.servers[l]
	if opened || p.ctx.Err() != nil {
		return server
	}
	server, err := p.openChecked(l)
	if !lacksRoom(err) && !errors.As(err, new(*model.RefusedError)) {
		p.check(err)
	}
	if server != nil && server.Model.Cost == nil {
		server.Projector, server.Interpolate = l.serving.server.Projector, true
		if l.prefill != nil {
			server.Prefill.Projector = l.prefill.server.Projector
		}
	}
	p.servers[l] = server
	return server
}
