package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/scenario"
)

// singleLayouts returns the smallest layout of each family without prefill replicas, or of the others
// where the user asks for them.
func (p *planner) singleLayouts() (all []layout) {
	for _, o := range p.offers {
		for _, f := range o.families() {
			l := layout{family: f, replicas: cmp.Or(o.given.Replicas, 1), budget: p.budgets(o)[0]}
			if f.prefill != nil {
				l.prefillReplicas = cmp.Or(o.given.PrefillReplicas.Value, 1)
			}
			if (f.prefill == nil || o.disaggregated()) && l.gpus() <= cmp.Or(p.GPUs, mostGPUs) {
				all = append(all, l)
			}
		}
	}
	return all
}

// nearest returns the plan that comes closest where none will do, and what is wrong with it.
// There is none if no layout can serve the requests at all.
func (p *planner) nearest(ctx context.Context) (_ *Plan, failure string, err error) {
	if p.short.rate > 0 {
		c, err := p.measure(ctx, p.short.layout, full, p.short.rate)
		if err != nil {
			return nil, "", err
		}
		if c.rate > 0 {
			plan, err := p.describe(ctx, c)
			return plan, fmt.Sprintf("the nearest carries %g of the %g %s, limited by %s", c.rate, p.Rate, p.unit(), c.capacity.Limit), err
		}
	}
	failure = p.whyNoLayout()
	best := candidate{capacity: scenario.Capacity{Best: scenario.Trial{Excess: math.Inf(1)}}}
	for _, l := range p.singleLayouts() {
		c, err := p.serveLightly(ctx, l)
		switch {
		case err != nil:
			return nil, "", err
		case c.capacity.Note != "":
			failure = "on " + l.String() + ", " + c.capacity.Note
		case c.capacity.Best.Excess < tie*best.capacity.Best.Excess:
			best = c
		}
	}
	if best.offer == nil {
		return nil, failure, nil
	}
	plan, err := p.describe(ctx, best)
	return plan, p.whatFails(best.capacity.Best), err
}

// serveLightly returns a candidate with the trial at the lowest rate that a search would try.
func (p *planner) serveLightly(ctx context.Context, l layout) (c candidate, err error) {
	t, err := p.part(l, rough)
	if err != nil {
		return c, err
	}
	c.layout = l
	throughput, refusal, err := scenario.Throughput(ctx, t.Server, t.job)
	c.capacity.Note = refusal
	if err != nil || refusal != "" {
		return c, err
	}
	c.rate = scenario.RoundDown(throughput * float64(t.count) / 100)
	c.capacity.Best, err = t.try(ctx, c.rate)
	c.capacity.Limit = c.capacity.Best.Limit
	p.record(l, t)
	return c, err
}

func (p *planner) whatFails(t scenario.Trial) string {
	if t.Excess <= 1 {
		return fmt.Sprintf("even under a light load, only %.1f%% of the nearest one's requests keep all its limits; %s is the tightest", t.Attainment, t.Limit)
	}
	ms := map[string]float64{"TTFT": t.TTFT.Value, "TPOT": t.TPOT.Value, "E2EL": t.E2EL.Value}[t.Limit]
	return fmt.Sprintf("even under a light load, the nearest has a p%g %s of %s, and the limit is %s",
		p.Job.Figures.Attainment, t.Limit, human.Seconds(ms/1e3), human.Seconds(ms/t.Excess/1e3))
}

func (p *planner) whyNoLayout() string {
	o, refused := lo.Find(p.offers, func(o *offer) bool { return o.refusal != nil && len(o.families()) == 0 })
	most := human.Plural(cmp.Or(p.GPUs, largestReplica), "GPU")
	switch {
	case !refused:
		return "the layout that is asked for takes more than " + most
	case isNoRoom(o.refusal):
		return fmt.Sprintf("on %s the weights leave no room for a KV cache in any layout within %s; allow more GPUs, or use fewer weight bits", o.name(), most)
	}
	return o.refusal.Error()
}
