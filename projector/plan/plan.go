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

	"github.com/samber/lo"

	"stepcheck/model"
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

	Progress func(simulated int) // is told the number of layouts so far, now and then; it may be nil
}

type planner struct {
	Question
	trialJob scenario.Job // Job, as trials take it
	priced   bool         // every target has a price
	offers   []*offer

	servers  map[layout]*scenario.Server
	searches map[searchKey]*search
	order    []*search // as they were begun
	tried    map[layout]bool
	short    candidate // of the layouts that cannot grow to the wanted rate, the one that comes closest
	notes    []string
}

const (
	listed   = 5    // plans, besides those that have no rival
	mostGPUs = 4096 // in a plan
)

// Answer searches the layouts. It is no error if none meets the SLO.
func (q Question) Answer(ctx context.Context) (_ *Answer, err error) {
	p := &planner{Question: q, servers: map[layout]*scenario.Server{}, searches: map[searchKey]*search{}, tried: map[layout]bool{}}
	defer func() { err = errors.Join(err, p.close()) }()
	err = p.prepare(ctx)
	if err != nil {
		return nil, err
	}
	layouts, err := p.firstLayouts()
	if err != nil {
		return nil, err
	}
	found, err := p.screen(ctx, layouts)
	if err != nil {
		return nil, err
	}
	found, err = p.settle(ctx, found)
	if err != nil {
		return nil, err
	}
	return p.answer(ctx, found)
}

func (p *planner) prepare(ctx context.Context) (err error) {
	if p.GPUs > mostGPUs {
		return fmt.Errorf("--gpus must be at most %d", mostGPUs)
	}
	source, given := p.Source.Spec, p.Source.Spec
	if p.Log != "" {
		given = kept(source)
	}
	p.Source.ForgetLayout()
	if p.Replay != "" && len(p.Source.Traffic.Requests) > 0 { // without any, the source withholds every answer
		p.Job.Workload = p.Job.Workload.WithRequests(p.Replay, p.Source.Traffic.Requests)
	}
	p.trialJob, err = scenario.Prepare(ctx, p.Job)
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
		err := p.openReplicas(ctx, o)
		if err != nil {
			return fmt.Errorf("on %q: %w", cmp.Or(t.Text, o.name()), err)
		}
	}
	return nil
}

// kept returns the settings of a log's server that every plan keeps.
func kept(source model.Spec) model.Spec {
	s := source.Only(model.DeploymentGroup, model.SchedulerGroup)
	s.TP, s.DP, s.PP, s.ExpertParallel = 0, 0, 0, model.Optional[bool]{}
	s.TokenBudget, s.MaxRequests, s.BlocksOverride = 0, 0, 0
	return s
}

func (p *planner) close() (err error) {
	for _, o := range p.offers {
		for _, r := range o.replicas {
			err = errors.Join(err, r.server.Close())
		}
	}
	return err
}

func (p *planner) notef(format string, args ...any) {
	p.notes = lo.Union(p.notes, []string{fmt.Sprintf(format, args...)})
}
