// Package plan finds the best deployment for an SLO and a budget.
//
// Each shape of replica that fits in memory gets an upper bound on its rate, from a few
// projections. Layouts are then simulated roughly, the most promising first, while their bounds
// say that they could be listed. Those are simulated finely, and the few that could be the best
// in full, by the search of "stepload simulate".
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// A Question has either GPUs or Rate.
type Question struct {
	On      []scenario.Target // a setting that one states is not searched
	Given   model.Spec        // the same, for all of them
	Source  model.Spec        // of a log's server, which Open keeps where a target is silent
	Budgets []int             // the token budgets to try, if not the usual ones
	GPUs    int               // find the most traffic for so many
	Rate    float64           // find the cheapest that carries this
	Job     scenario.Job      // with an SLO, and no rate
	Front   bool              // also serve other loads, for the Pareto front

	Open     func(scenario.Target, perfmodel.Warn) (*scenario.Server, error)
	Progress func(simulated int)
}

type planner struct {
	Question
	traffic       traffic
	defaultLength bool // the user has not said how long a trial is
	priced        bool // every target has a price
	offers        []*offer
	projector     string // its name

	work        int // requests simulated so far
	tried       map[layout]*scenario.Server
	throughputs map[layout]float64 // as far as they were measured
	points      []Point
	short       candidate      // of the layouts that cannot grow to the wanted rate, the one that comes closest
	lengths     scenario.Trial // the first plan's, which gives the tokens of a request for all, so that chance does not set their costs apart
	notes       []string
}

const (
	listed   = 5    // plans, besides those that have no rival
	mostGPUs = 4096 // in a plan
)

// Answer searches the layouts. It is no error if none meets the SLO.
func (q Question) Answer(ctx context.Context) (_ *Answer, err error) {
	p := &planner{Question: q, tried: map[layout]*scenario.Server{}, throughputs: map[layout]float64{}}
	defer func() { err = errors.Join(err, p.close()) }()
	if err := p.prepare(ctx); err != nil {
		return nil, err
	}
	found, err := p.search(ctx)
	if err != nil {
		return nil, err
	}
	return p.answer(ctx, found)
}

// search returns the candidates to list, the best first.
func (p *planner) search(ctx context.Context) ([]candidate, error) {
	layouts, err := p.reachingRate(p.firstLayouts())
	if err != nil {
		return nil, err
	}
	pipelines, others := lo.FilterReject(layouts, func(l layout, _ int) bool { return l.optionalStages() })
	var found []candidate
	screened, err := p.screen(ctx, others)
	if err == nil {
		found, err = p.refine(ctx, screened, nil)
	}
	if err == nil {
		screened, err = p.screenPipelines(ctx, pipelines, found)
	}
	if err == nil {
		found, err = p.refine(ctx, screened, found)
	}
	if err != nil {
		return nil, err
	}
	return p.confirm(ctx, found)
}

func (p *planner) prepare(ctx context.Context) (err error) {
	if p.GPUs > mostGPUs {
		return fmt.Errorf("--gpus must be at most %d", mostGPUs)
	}
	w := p.Job.Workload
	p.defaultLength = w.Requests == 0 && w.Duration == 0 && !w.Traced()
	p.priced = lo.EveryBy(p.On, func(t scenario.Target) bool { return t.Price > 0 })
	p.Job, err = scenario.Prepare(ctx, p.Job)
	if err != nil {
		return err
	}
	p.traffic, err = describeTraffic(ctx, p.Job, p.Given.EnablePrefixCaching.Or(true))
	if err != nil {
		return err
	}
	for _, t := range p.On {
		o := newOffer(t, p.Given)
		p.offers = append(p.offers, o)
		err := p.openReplicas(ctx, o)
		if err != nil {
			return fmt.Errorf("on %q: %w", t.Text, err)
		}
	}
	return nil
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

// refine measures finely the screened candidates that may be listed, tunes those that may be the
// best, and adds them to the ones found.
func (p *planner) refine(ctx context.Context, screened, found []candidate) (_ []candidate, err error) {
	const contending = 0.95 // of the best score
	for _, c := range screened {
		if p.scoreOf(c) <= p.toBeListed(found, c.layout) {
			continue
		}
		c, err = p.measure(ctx, c.layout, fine, c.rate)
		if err == nil {
			c, err = p.borrowBudget(ctx, c, found)
		}
		contends := len(found) == 0 || p.scoreOf(c) >= contending*p.scoreOf(found[0])
		if err == nil && contends && (p.GPUs > 0 || c.rate < 1.03*p.Rate) {
			c, err = p.tune(ctx, c, fine)
		}
		if err == nil {
			c, err = p.resize(ctx, c, fine)
		}
		if err != nil {
			return nil, err
		}
		found = p.rank(append(found, c))
	}
	return found, nil
}

// confirm measures in full the candidates that may be the best, and those that only just carry
// a wanted rate. It returns the ones to list.
func (p *planner) confirm(ctx context.Context, found []candidate) ([]candidate, error) {
	const contending = 0.975
	for {
		shown := lo.Filter(found, func(c candidate, i int) bool {
			_, beaten := rival(found[:i], c.layout)
			return i < listed || !beaten
		})
		c, unsure := lo.Find(shown, func(c candidate) bool {
			return c.effort != full && (p.scoreOf(c) >= contending*p.scoreOf(found[0]) || c.rate < 1.03*p.Rate)
		})
		if !unsure {
			return shown, nil
		}
		i := slices.IndexFunc(found, func(other candidate) bool { return other.layout == c.layout })
		c, err := p.measure(ctx, c.layout, full, c.rate)
		if err == nil {
			found[i], err = p.resize(ctx, c, full)
		}
		if err != nil {
			return nil, err
		}
		found = p.rank(found)
	}
}

// score is the traffic for the money, or for each GPU. A budget of GPUs is paid for whether a
// layout uses it all or not, and capacity beyond a wanted rate earns nothing.
func (p *planner) score(l layout, rate float64) float64 {
	price := lo.Ternary(p.priced, float64(l.offer.Price), 1)
	if p.GPUs > 0 {
		return rate / (float64(p.GPUs) * price)
	}
	return min(rate, p.Rate) / (float64(l.gpus()) * price)
}

// rateFor returns the rate at which a layout, or one with as much for each GPU, has a score.
func (p *planner) rateFor(l layout, score float64) float64 {
	return score * float64(cmp.Or(p.GPUs, l.gpus())) * lo.Ternary(p.priced, float64(l.offer.Price), 1)
}

func (p *planner) scoreOf(c candidate) float64 { return p.score(c.layout, c.rate) }
func (p *planner) mostScore(l layout) float64  { return p.score(l, p.mostRate(l)) }

// rival returns the best candidate that would keep a layout from being listed as the best on its
// target, or as the best there without prefill replicas.
func rival(ranked []candidate, l layout) (candidate, bool) {
	return lo.Find(ranked, func(c candidate) bool { return c.offer == l.offer && (c.prefill == nil || l.prefill != nil) })
}

// toBeListed is the score that a further layout needs.
func (p *planner) toBeListed(ranked []candidate, l layout) float64 {
	own, has := rival(ranked, l)
	if !has || len(ranked) < listed {
		return 0
	}
	return min(p.scoreOf(own), p.scoreOf(ranked[listed-1]))
}

// tie is the share of a score within which another is as good: the search tells no finer.
const tie = 0.985

// rank drops the candidates with no rate, and sorts by score. Of those that tie, the one with measurements
// behind it comes first, then the simpler one, and then the one with the higher rate.
func (p *planner) rank(all []candidate) []candidate {
	all = slices.DeleteFunc(all, func(c candidate) bool { return c.rate == 0 })
	for i := range all {
		rest := all[i:]
		top := lo.Max(lo.Map(rest, func(c candidate, _ int) float64 { return p.scoreOf(c) }))
		order := func(c candidate) []float64 {
			behind := lo.Ternary(p.scoreOf(c) < tie*top, 1.0, 0)
			return []float64{behind, lo.Ternary(c.measured, 0.0, 1), float64(c.complexity()), -p.scoreOf(c), -c.rate}
		}
		_, first := lo.MinIndexBy(rest, func(a, b candidate) bool { return slices.Compare(order(a), order(b)) < 0 })
		rest[0], rest[first] = rest[first], rest[0]
	}
	return all
}
