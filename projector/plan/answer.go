package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
)

// An Answer has plans, or else a failure.
type Answer struct {
	Model      string            `json:"model"`
	Projector  string            `json:"projector"`
	Log        string            `json:"log,omitempty"`
	Simulated  bool              `json:"simulated"` // the log or the calibration was
	Objectives record.Objectives `json:"objectives"`
	Attainment float64           `json:"attainment_pct"`
	GPUs       int               `json:"gpus,omitempty"` // as asked
	Rate       float64           `json:"rate,omitempty"`
	RateUnit   string            `json:"rate_unit"`
	RankedBy   string            `json:"ranked_by"`
	Layouts    int               `json:"layouts_simulated"`

	Plans   []*Plan  `json:"-"`                 // the best first
	Nearest *Plan    `json:"-"`                 // nil unless there is a failure, and some layout can serve the requests
	Failure string   `json:"failure,omitempty"` // why there is no plan
	Front   []Point  `json:"pareto_front,omitempty"`
	Notes   []string `json:"notes"`

	Job     scenario.Job `json:"-"` // with the search's defaults
	Traffic string       `json:"-"` // the workload in a few words
	Points  []Point      `json:"-"`
}

const byCost = "cost_per_million_tokens"

// Priced reports whether the plans are ranked by their cost.
func (a *Answer) Priced() bool { return a.RankedBy == byCost }

// A Plan is a layout and what it would give. Its figures are at the wanted rate, or else at its own.
type Plan struct {
	Target string `json:"target"`
	On     string `json:"on"`
	Layout string `json:"layout"`
	Budget int    `json:"max_num_batched_tokens"`
	GPUs   int    `json:"gpus"`

	Rate      float64         `json:"rate"` // the highest that meets the SLO
	RateRange *[2]float64     `json:"rate_range,omitempty"`
	Limit     string          `json:"limit"`
	TooClose  bool            `json:"too_close_to_call"` // with the first plan
	Warnings  []model.Warning `json:"warnings,omitempty"`

	TrialRequests int `json:"trial_requests,omitempty"` // of the runs that found the rate

	Load       float64 `json:"at_rate"`
	Attainment float64 `json:"attainment_pct"`
	scenario.Latencies
	Goodput    float64                 `json:"goodput_per_gpu"`
	OutputRate float64                 `json:"output_throughput"`
	UserRate   float64                 `json:"tokens_per_second_per_user,omitempty"`
	HourlyCost model.Optional[float64] `json:"cost_per_hour"`
	OutputCost model.Optional[float64] `json:"cost_per_million_output_tokens"`
	TotalCost  model.Optional[float64] `json:"cost_per_million_tokens"`

	Requests int              `json:"-"` // enough for a real run to settle
	Settings model.Spec       `json:"-"` // the target's, with the model
	Server   *scenario.Server `json:"-"`
}

func (p *planner) unit() string {
	if p.traffic.conversations {
		return "conv/s"
	}
	return "req/s"
}

func (p *planner) answer(ctx context.Context, best []candidate) (_ *Answer, err error) {
	a := &Answer{
		Model: p.Given.Model, Projector: p.projector, Objectives: p.Job.Figures.Objective, Attainment: p.Job.Figures.Attainment,
		GPUs: p.GPUs, Rate: p.Rate, RateUnit: p.unit(), RankedBy: "goodput_per_gpu", Job: p.Job, Traffic: p.traffic.String(),
	}
	if p.priced {
		a.RankedBy = byCost
	}
	for _, c := range best {
		plan, err := p.describe(ctx, c)
		if err != nil {
			return nil, err
		}
		a.Plans = append(a.Plans, plan)
	}
	for i := 1; i < len(best); i++ {
		a.Plans[i].TooClose = p.tooClose(a.Plans[0], a.Plans[i], p.scoreOf(best[i])/p.scoreOf(best[0]))
	}
	if len(best) == 0 {
		a.Nearest, a.Failure, err = p.nearest(ctx)
	}
	if err == nil && p.Front {
		err = p.varyLoads(ctx, best)
	}
	p.noteTargets(best)
	a.Layouts, a.Points, a.Notes = len(p.tried), p.points, p.notes
	for _, points := range lo.PartitionBy(p.points, func(p Point) string { return p.On }) {
		a.Front = append(a.Front, front(points)...)
	}
	return a, err
}

func (p *planner) describe(ctx context.Context, c candidate) (*Plan, error) {
	t, err := p.target(c.offer, c.settings())
	if err != nil {
		return nil, err
	}
	var warnings []model.Warning
	server, err := p.open(c.layout, func(w model.Warning) error {
		if w.Kind != "not measured" { // the server's margin warnings say so
			warnings = append(warnings, w)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	plan := &Plan{
		Target: t.Text, On: c.offer.name(), Layout: c.String(), Budget: c.budget, GPUs: c.gpus(),
		TrialRequests: c.requests, Rate: c.rate, Limit: c.capacity.Limit, Warnings: append(lo.Map(server.Because, func(reason string, _ int) model.Warning { return model.Warning{Kind: "unmeasured", Message: reason} }), warnings...), Settings: t.Spec, Server: server,
	}
	plan.Settings.Model = c.offer.given.Model
	err = p.addFigures(ctx, plan, c)
	if err != nil || !c.capacity.Rate.Known {
		return plan, err
	}
	plan.Warnings = append(plan.Warnings, c.capacity.Warnings...)
	return plan, p.addRange(ctx, plan, c)
}

func (p *planner) addFigures(ctx context.Context, plan *Plan, c candidate) error {
	trial := c.capacity.Best
	plan.Load = min(c.rate, cmp.Or(p.Rate, c.rate))
	if plan.Load < c.rate {
		t, err := p.part(c.layout, c.effort)
		if err == nil {
			trial, err = t.try(ctx, plan.Load)
		}
		if err != nil {
			return err
		}
	}
	plan.Attainment, plan.Latencies, plan.UserRate = trial.Attainment, trial.Latencies, trial.UserRate
	plan.Requests = p.Job.Workload.Requests
	if p.defaultLength {
		inFlight := plan.Load * p.traffic.turns * (p.traffic.turns*trial.E2EL.Value/1e3 + p.traffic.thinkS)
		plan.Requests = 1000 * int(math.Ceil(10*inFlight/1000))
	}
	p.lengths = cmp.Or(p.lengths, trial)
	arrivals := plan.Load / p.lengths.ArrivalRate
	plan.Goodput, plan.OutputRate = plan.Load/float64(plan.GPUs), arrivals*p.lengths.OutputRate
	plan.HourlyCost = model.Optional[float64]{Value: float64(plan.Server.Price) * float64(plan.GPUs), Known: plan.Server.Price > 0}
	plan.OutputCost = plan.Server.CostPerMillion(plan.OutputRate)
	plan.TotalCost = plan.Server.CostPerMillion(arrivals * p.lengths.TokenRate)
	return nil
}

// addRange works on short runs.
func (p *planner) addRange(ctx context.Context, plan *Plan, c candidate) error {
	t, err := p.part(c.layout, rough)
	if err != nil {
		return err
	}
	plan.RateRange, err = scenario.RateRange(ctx, t.Server, t.job, c.rate, t.count)
	return err
}

// tooClose reports whether the model's error on the ratio of two plans' speeds could put the other ahead.
func (p *planner) tooClose(first, other *Plan, scoreRatio float64) bool {
	if p.Rate > 0 && first.surelyCarries(p.Rate) && other.smallest() {
		return scoreRatio >= tie // no error would change the GPUs of either
	}
	margin := max(1/tie, scenario.TooClose(first.Server, other.Server))
	spare := (other.Rate / other.Load) / (first.Rate / first.Load) // capacity beyond a wanted rate
	return scoreRatio >= tie || scoreRatio*spare*margin >= 1
}

// surelyCarries reports whether the plan carries a rate even at the low end of its range.
func (p *Plan) surelyCarries(rate float64) bool { return p.RateRange != nil && p.RateRange[0] >= rate }

// smallest reports whether the plan has no replica that a faster server could do without.
func (p *Plan) smallest() bool {
	return p.Server.Replicas <= 1 && (p.Server.Prefill == nil || p.Server.Prefill.Replicas <= 1)
}

// noteTargets says what the ranking does not show.
func (p *planner) noteTargets(best []candidate) {
	for _, o := range p.offers {
		switch {
		case len(best) == 0 || lo.ContainsBy(best, func(c candidate) bool { return c.offer == o }):
		case len(o.replicas) == 0 && isNoRoom(o.refusal):
			p.notef("On %s no layout leaves room for a KV cache.", o.Text)
		default:
			p.notef("On %s no layout meets the SLO%s.", o.Text, lo.Ternary(p.Rate > 0, " at that rate", ""))
		}
		if o.Price > 0 && !p.priced {
			p.notef("Not every target has a price, so the plans are ranked by goodput for each GPU.")
		}
	}
	if lo.ContainsBy(best, func(c candidate) bool { return c.gpus() < p.GPUs }) {
		p.notef("A plan that leaves some of the %d GPUs idle is ranked as if it paid for them all.", p.GPUs)
	}
}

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
