package plan

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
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
	WholeNodes bool              `json:"whole_nodes,omitempty"`

	scenario.Grade // of the first plan; withheld if the question cannot be answered

	Plans   []*Plan  `json:"-"`                 // the best first
	Nearest *Plan    `json:"-"`                 // nil unless there is a failure, and some layout can serve the requests
	Failure string   `json:"failure,omitempty"` // why there is no plan
	Front   []Point  `json:"pareto_front,omitempty"`
	Notes   []string `json:"notes"`

	Job     scenario.Job `json:"-"` // as it was asked, with the search's defaults
	Traffic string       `json:"-"` // the workload in a few words
	Points  []Point      `json:"-"`
}

const byCost = "cost_per_million_tokens"

// Priced reports whether the plans are ranked by their cost.
func (a *Answer) Priced() bool { return a.RankedBy == byCost }

// A Plan is a layout and what it would give. Its figures are at the wanted rate, or else at its own.
type Plan struct {
	Target string      `json:"target"`
	On     string      `json:"on"`
	Layout string      `json:"layout"`
	Budget int         `json:"max_num_batched_tokens"`
	Route  model.Route `json:"route,omitempty"` // if there are several replicas
	GPUs   int         `json:"gpus"`            // that are bought
	Hosts  int         `json:"hosts,omitempty"`

	Rate      float64     `json:"rate"` // the highest that meets the SLO in the long run
	RateRange *[2]float64 `json:"rate_range,omitempty"`
	Limit     string      `json:"limit"`
	TooClose  bool        `json:"too_close_to_call"` // with the first plan
	scenario.Grade

	TrialRequests int `json:"trial_requests,omitempty"` // that the runs which found the rate stand for

	Load       float64 `json:"at_rate"`
	Attainment float64 `json:"attainment_pct"`
	scenario.Latencies
	Score      float64                 `json:"-"` // what ranks it: its rate for each GPU that is paid for, or for the cost of those
	Goodput    float64                 `json:"goodput_per_gpu"`
	OutputRate float64                 `json:"output_throughput"`
	UserRate   float64                 `json:"tokens_per_second_per_user,omitempty"`
	HourlyCost model.Optional[float64] `json:"cost_per_hour"`
	OutputCost model.Optional[float64] `json:"cost_per_million_output_tokens"`
	TotalCost  model.Optional[float64] `json:"cost_per_million_tokens"`

	// A real run of so many requests at this rate meets the SLO in at least 95 cases of 100, if the plan is right.
	ConfirmRate     float64 `json:"confirm_rate"`
	ConfirmRequests int     `json:"confirm_requests,omitempty"` // 0 if the workload has a duration, or times of its own

	Longest int              `json:"-"` // of the requests, in tokens
	Server  *scenario.Server `json:"-"`
}

func (p *planner) answer(best []candidate) *Answer {
	a := &Answer{
		Model: p.Source.Spec.Model, Projector: p.Source.Projector, Log: p.Log, Simulated: p.Source.Simulated,
		Objectives: p.Job.Figures.Objective, Attainment: p.trialJob.Figures.Attainment, GPUs: p.GPUs, Rate: p.Rate, WholeNodes: p.WholeNodes,
		RateUnit: p.unit(), RankedBy: "goodput_per_gpu", Job: p.trialJob, Traffic: p.offers[0].profile.String(),
	}
	if p.priced {
		a.RankedBy = byCost
	}
	if len(best) == 0 {
		best = p.fallBack(a)
	}
	slices.SortStableFunc(lo.Slice(best, 1, len(best)), func(a, b candidate) int { return cmp.Compare(p.scoreOf(b), p.scoreOf(a)) }) // doubts decide only the first place
	for i, c := range best {
		plan := p.describe(c)
		a.Plans = append(a.Plans, plan)
		plan.TooClose = i > 0 && p.tooClose(a.Plans[0], plan, p.scoreOf(c)/p.scoreOf(best[0]))
	}
	first := cmp.Or(lo.FirstOrEmpty(a.Plans), a.Nearest)
	if first != nil {
		a.Grade, a.Projector = first.Grade, cmp.Or(a.Projector, first.Server.Model.Name)
	}
	if p.Front {
		p.varyLoads()
	}
	p.noteTargets(best)
	a.Layouts, a.Points, a.Notes = len(p.tried), p.points(), lo.Uniq(p.Notes)
	for _, points := range lo.PartitionBy(a.Points, func(p Point) string { return p.On }) {
		a.Front = append(a.Front, front(points)...)
	}
	return a
}

func (p *planner) unit() string {
	if p.trialJob.Profile.Conversations {
		return "conv/s"
	}
	return "req/s"
}

func (p *planner) describe(c candidate) *Plan {
	s, server := p.search(c.layout, c.effort), p.servers[c.layout]
	plan := &Plan{
		Target: c.target(), On: c.offer.name(), Layout: c.String(), Budget: c.budget, GPUs: c.paid(), Hosts: c.hosts(),
		Rate: c.rate, RateRange: c.ends, Limit: c.found.Limit, Grade: server.Grade, Load: min(c.rate, cmp.Or(p.Rate, c.rate)),
		TrialRequests: int(float64(c.found.Requests) * s.scale), Longest: c.offer.profile.Longest, Server: server, Score: p.scoreOf(c),
	}
	if c.routed() {
		plan.Route = c.route
	}
	trial := c.found.Trial
	if plan.Load < c.rate {
		lighter := p.try(s, plan.Load)
		if lighter.Met { // one that is hardly lighter may miss by chance
			trial = lighter
		}
	}
	plan.addFigures(trial, c.offer.profile)
	p.addConfirmation(plan, s, trial)
	return plan
}

// hosts counts the machines, each of which has as many whole replicas as fit. It is 0 if the device is not known.
func (l layout) hosts() int {
	d := l.serving.server.Deployment
	if d == nil {
		return 0
	}
	share := func(r *replica) float64 {
		fit := float64(d.Device.PerHost()) / float64(r.gpus())
		if fit < 1 {
			return math.Ceil(1 / fit)
		}
		return 1 / math.Floor(fit)
	}
	return int(math.Ceil(float64(l.replicas)*share(l.serving) + float64(l.prefillReplicas)*share(l.prompter())))
}

// addFigures takes the tokens of a request from the workload and not from the trial, so that chance does not set the plans' costs apart.
func (p *Plan) addFigures(trial scenario.Trial, traffic load.Profile) {
	p.Attainment, p.Latencies, p.UserRate = trial.Attainment, trial.Latencies, trial.UserRate
	requests := p.Load * traffic.Turns
	p.Goodput, p.OutputRate = p.Load/float64(p.GPUs), requests*traffic.Output
	if p.Server.Price > 0 {
		bought := float64(p.GPUs) / float64(p.Server.Devices())
		p.HourlyCost = model.Some(float64(p.Server.Price) * float64(p.GPUs))
		p.OutputCost, p.TotalCost = p.Server.CostPerMillion(p.OutputRate/bought), p.Server.CostPerMillion(requests*traffic.Tokens()/bought)
	}
}

// addConfirmation chooses a run that a right plan passes. At the plan's own rate the SLO is only just met, and
// chance would fail many a run, so the rate gives way until the attainment has room for that.
func (p *planner) addConfirmation(plan *Plan, s *search, trial scenario.Trial) {
	const (
		usualRun     = 30 * 60 // seconds
		fewest, most = 1000, 50_000
		perPrefix    = 300 // requests, so that those that miss while the caches fill hardly count
		sure         = 2.3 // standard errors; misses have a long tail
	)
	w, turns := p.Job.Workload, p.trialJob.Profile.Turns
	plan.ConfirmRate, plan.ConfirmRequests = plan.Load, w.Requests
	if w.Traced() || !trial.Met {
		return
	}
	requests := cmp.Or(float64(w.Requests), plan.Load*turns*w.Duration.Seconds())
	if requests == 0 {
		requests = 1000 * math.Ceil(max(min(usualRun*plan.Load*turns, most), fewest, 3*trial.InFlight*turns*s.scale, perPrefix*float64(w.Prefixes))/1000)
		plan.ConfirmRequests = int(requests)
	}
	// The part's share of the run is taken to vary as if all the parts had the same luck.
	safe := func(t scenario.Trial) bool {
		return t.Met && t.Attainment-sure*t.Error*math.Sqrt(1+float64(t.Requests)*s.scale/requests) >= p.trialJob.Figures.Attainment
	}
	// A trial with no misses does not show how close the server is to its throughput, which a run's own rate may pass by chance.
	step := sure * s.Chance() * math.Sqrt(s.scale/requests+1/float64(trial.Requests))
	for rate := min(plan.Load, plan.Rate/(1+step)); rate > plan.Load/4; rate /= 1 + step {
		plan.ConfirmRate = scenario.RoundDown(rate)
		if !safe(trial) && rate < plan.Load {
			trial = p.try(s, rate)
		}
		if safe(trial) {
			break
		}
		step = max(1.5*step, 0.03)
	}
}

// tie is the share of a score within which another is as good: the search tells no finer.
const tie = 0.985

// tooClose reports whether the model's error on the ratio of two plans' speeds could put the other ahead.
func (p *planner) tooClose(first, other *Plan, scoreRatio float64) bool {
	smallest := other.Route == "" || p.WholeNodes && other.Hosts == 1
	if p.Rate > 0 && first.RateRange != nil && first.RateRange[0] >= p.Rate && smallest {
		return scoreRatio >= tie // the first surely carries the rate, and the other can cost no less
	}
	margin := max(1/tie, scenario.TooClose(first.Server, other.Server))
	spare := (other.Rate / other.Load) / (first.Rate / first.Load) // capacity beyond a wanted rate
	return scoreRatio >= tie || scoreRatio*spare*margin >= 1
}

// noteTargets says what the ranking does not show.
func (p *planner) noteTargets(best []candidate) {
	for _, o := range p.offers {
		lacking := len(best) > 0 && !lo.ContainsBy(best, func(c candidate) bool { return c.offer == o })
		p.Notes.AddIf(lacking && len(o.replicas) == 0, "There is no plan on %s: %s.", o.name(), p.whyNone(o))
		p.Notes.AddIf(lacking && len(o.replicas) > 0, "On %s no layout meets the SLO as asked.", o.name())
		p.Notes.AddIf(o.Price > 0 && !p.priced, "Not every target has a price, so the plans are ranked by goodput for each GPU.")
	}
	p.Notes.AddIf(lo.ContainsBy(best, func(c candidate) bool { return c.gpus() < c.offer.gpus }),
		"A plan that leaves some of the %d GPUs idle is ranked as if it paid for them all.", p.GPUs)
}

// A Point is one simulated run, of any layout at any load.
type Point struct {
	On        string         `json:"on"`
	Layout    string         `json:"layout"`
	Budget    int            `json:"max_num_batched_tokens"`
	UserRate  float64        `json:"tokens_per_second_per_user"`
	GPURate   float64        `json:"output_throughput_per_gpu"`
	Price     scenario.Price `json:"-"`
	KeepsTTFT bool           `json:"-"`
}

// points returns the trials that ran to their end at a load that can be kept up.
func (p *planner) points() (all []Point) {
	limit := metrics.Milliseconds(p.Job.Figures.Objective.TTFT)
	for _, s := range p.order {
		for _, t := range s.Trials() {
			if t.UserRate > 0 && t.Whole && !t.Overloaded {
				all = append(all, Point{
					On: s.layout.offer.name(), Layout: s.layout.String(), Budget: s.layout.budget, UserRate: t.UserRate, Price: s.layout.offer.Price,
					GPURate: t.OutputRate / float64(s.gpus), KeepsTTFT: limit == 0 || t.TTFT.Value <= limit,
				})
			}
		}
	}
	return all
}

// varyLoads serves the plain shapes of replica from light loads to heavy ones, whatever their TPOT. The
// search itself only visits loads near the SLO.
func (p *planner) varyLoads() {
	const mostInFlight = 1000 // requests; more would take a long run
	brief := scenario.Effort{Requests: 150, Turnover: 1}
	for _, l := range p.singleLayouts() {
		if l.serving.dp > 1 || l.serving.pp > 1 && !p.tried[l] || p.Job.Workload.Traced() || p.spent() > 1 {
			continue
		}
		job, most := p.trialJob, l.serving.unlimited
		job.Profile, job.Figures.Objective.TPOT, job.Figures.Objective.E2EL = l.offer.profile, 0, 0
		s := &search{Search: scenario.NewSearch(*p.open(l), job, brief), layout: l, gpus: l.gpus(), scale: 1}
		p.order = append(p.order, s)
		for _, share := range []float64{0.05, 0.25, 0.5, 0.75} {
			rate := share * most.rate
			if (share*share*most.running+rate*job.Profile.Think.Seconds())*job.Profile.Turns > mostInFlight {
				break
			}
			p.try(s, rate*float64(l.replicas))
		}
	}
}

// front returns the points that keep the limit on TTFT and that no other matches on both
// counts, from the fastest for a user to the slowest.
func front(points []Point) (front []Point) {
	const gain = 1.03 // less is chance
	points = lo.Filter(points, func(p Point, _ int) bool { return p.KeepsTTFT })
	slices.SortStableFunc(points, func(a, b Point) int {
		return cmp.Or(cmp.Compare(b.UserRate, a.UserRate), cmp.Compare(b.GPURate, a.GPURate))
	})
	for _, p := range points {
		if p.GPURate > gain*lo.LastOrEmpty(front).GPURate {
			front = append(front, p)
		}
	}
	return front
}
