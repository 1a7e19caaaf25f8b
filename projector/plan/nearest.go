package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/scenario"
)

// singleLayouts returns the smallest layout of each family without prefill replicas, or of the others
// where the user asks for them.
func (p *planner) singleLayouts() (all []layout) {
	for _, o := range p.offers {
		for _, f := range o.families() {
			l := f.first()
			if (f.prefill == nil || o.disaggregated()) && l.gpus() <= cmp.Or(o.gpus, mostGPUs) {
				all = append(all, l)
			}
		}
	}
	return all
}

// fallBack is for a race that found nothing. It gives the answer the plan that comes closest, and what is wrong
// with it. Where quick trials missed the SLO only by chance, it returns that plan instead.
func (p *planner) fallBack(ctx context.Context, a *Answer) (_ []candidate, err error) {
	var c candidate
	if p.short.rate > 0 {
		c, err = p.measure(ctx, p.short.layout, full, p.short.rate)
		a.Failure = fmt.Sprintf("the nearest carries %g of the %g %s, limited by %s", c.rate, p.Rate, p.unit(), c.found.Limit)
	}
	if err == nil && c.rate == 0 {
		c, err = p.lightest(ctx)
		a.Failure = p.whatFails(c.found.Trial)
	}
	switch {
	case err != nil:
		return nil, err
	case c.rate == 0:
		p.explainNoLayout(a)
		return nil, nil
	case c.found.Met && p.short.rate == 0:
		l, _ := bestSplit(c.splits(cmp.Or(c.offer.gpus, c.paid())))
		measured, err := p.refine(ctx, candidate{layout: l, hope: 10 * c.rate, effort: fine}, []candidate{{layout: l}})
		if err != nil || measured.rate > 0 {
			a.Failure = ""
			return []candidate{measured}, err
		}
	}
	a.Nearest, err = p.describe(ctx, c)
	return nil, err
}

// lightest returns the layout that comes closest to the SLO at a hundredth of its throughput.
func (p *planner) lightest(ctx context.Context) (best candidate, _ error) {
	for _, l := range p.singleLayouts() {
		s, err := p.search(l, fine)
		if err != nil {
			return best, err
		}
		if s == nil {
			continue
		}
		rate := scenario.RoundDown(l.serving.unlimited.rate * float64(l.replicas) / 100)
		trial, err := s.Try(ctx, rate/s.scale)
		if err != nil {
			return best, err
		}
		if best.rate == 0 || trial.Excess < tie*best.found.Excess {
			best = candidate{layout: l, rate: rate, effort: fine, found: scenario.Found{Trial: trial}}
		}
	}
	return best, nil
}

func (p *planner) whatFails(t scenario.Trial) string {
	slo := p.Job.Figures.Objective
	limit := map[string]float64{"TTFT": slo.TTFT.Seconds(), "TPOT": slo.TPOT.Seconds(), "E2EL": slo.E2EL.Seconds()}[t.Limit]
	seconds := map[string]float64{"TTFT": t.TTFT.Value, "TPOT": t.TPOT.Value, "E2EL": t.E2EL.Value}[t.Limit] / 1e3
	if seconds <= limit {
		return fmt.Sprintf("even under a light load, only %.1f%% of the nearest one's requests keep all its limits; %s is the tightest", t.Attainment, t.Limit)
	}
	return fmt.Sprintf("even under a light load, the nearest has a p%g %s of %s, and the limit is %s",
		p.trialJob.Figures.Attainment, t.Limit, human.Seconds(seconds), human.Seconds(limit))
}

// explainNoLayout withholds the answer if every target would refuse requests, or cannot be answered for.
func (p *planner) explainNoLayout(a *Answer) {
	a.Grade = scenario.Grade{Evidence: scenario.Withheld, Because: lo.Uniq(lo.Map(p.offers, func(o *offer, _ int) string { return p.whyNone(o) }))}
	a.Failure = strings.Join(a.Because, "; ")
	if !lo.EveryBy(p.offers, func(o *offer) bool { return o.withheld != nil || errors.As(o.refusal, new(*tooSmallError)) }) {
		a.Grade = scenario.Grade{Evidence: scenario.Supported, Because: []string{}}
	}
}

func (p *planner) whyNone(o *offer) string {
	most := human.Plural(cmp.Or(o.gpus, largestReplica), "GPU")
	switch {
	case o.withheld != nil:
		return strings.Join(o.withheld, "; ")
	case o.refusal == nil:
		return "the layout that is asked for takes more than " + most
	case scenario.IsNoRoom(o.refusal):
		return fmt.Sprintf("on %s the weights leave no room for a KV cache in any layout within %s; allow more GPUs, or use fewer weight bits", o.name(), most)
	case lacksRoom(o.refusal):
		return fmt.Sprintf("on %s within %s, %v; allow more GPUs, use fewer bits, or cut the requests with --max-model-len", o.name(), most, o.refusal)
	}
	return o.refusal.Error()
}
