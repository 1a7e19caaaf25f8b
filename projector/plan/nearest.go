package plan

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/scenario"
)

// singleLayouts returns the smallest layout of each family without prefill replicas, or of the others
// where the user asks for them, if it can serve the requests.
func (p *planner) singleLayouts() (all []layout) {
	for _, o := range p.offers {
		for _, f := range o.families() {
			l := f.first()
			if (f.prefill == nil || o.disaggregated()) && l.gpus() <= cmp.Or(o.gpus, mostGPUs) && p.open(l) != nil {
				all = append(all, l)
			}
		}
	}
	return all
}

// fallBack is for a race that found nothing. It gives the answer the plan that comes closest, and what is wrong
// with it. Where quick trials missed the SLO only by chance, it returns that plan instead.
func (p *planner) fallBack(a *Answer) []candidate {
	var c candidate
	if p.short.rate > 0 {
		c = p.measure(p.short.layout, full, p.short.rate)
		a.Failure = fmt.Sprintf("the nearest carries %g of the %g %s, limited by %s", c.rate, p.Rate, p.unit(), c.found.Limit)
	}
	if c.rate == 0 {
		c = p.lightest()
		a.Failure = p.whatFails(c.found.Trial)
	}
	if c.rate == 0 {
		p.explainNoLayout(a)
		return nil
	}
	if c.found.Met && p.short.rate == 0 {
		l, _ := bestSplit(c.splits(cmp.Or(c.offer.gpus, c.paid())))
		measured := p.refine(candidate{layout: l, hope: 10 * c.rate, effort: fine}, []candidate{{layout: l}})
		if measured.rate > 0 {
			a.Failure = ""
			return []candidate{measured}
		}
	}
	a.Nearest = p.describe(c)
	return nil
}

// lightest returns the layout that comes closest to the SLO at a hundredth of its throughput.
func (p *planner) lightest() (best candidate) {
	for _, l := range p.singleLayouts() {
		rate := scenario.RoundDown(l.serving.unlimited.rate * float64(l.replicas) / 100)
		trial := p.try(p.search(l, fine), rate)
		if best.rate == 0 || trial.Excess < tie*best.found.Excess {
			best = candidate{layout: l, rate: rate, effort: fine, found: scenario.Found{Trial: trial}}
		}
	}
	return best
}

func (p *planner) whatFails(t scenario.Trial) string {
	ratio, _ := t.Tightest(p.Job.Figures.Objective)
	ms := map[string]float64{"TTFT": t.TTFT.Value, "TPOT": t.TPOT.Value, "E2EL": t.E2EL.Value}[t.Limit]
	if ms == 0 || ratio <= 1 {
		return fmt.Sprintf("even under a light load, only %.1f%% of the nearest one's requests keep all its limits; %s is the tightest", t.Attainment, t.Limit)
	}
	return fmt.Sprintf("even under a light load, the nearest has a p%g %s of %s, and the limit is %s",
		p.trialJob.Figures.Attainment, t.Limit, human.Millis(ms), human.Millis(ms/ratio))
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
