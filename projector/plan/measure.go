package plan

import (
	"cmp"
	"context"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

// An effort is how well a layout is measured.
type effort struct {
	requests   int     // the fewest in a trial; 0 for the job's own number
	turnover   float64 // a trial has at least so many times the requests that are in flight at once
	withinPct  int     // of the highest rate
	offPct     int     // by how much a guess at that rate is off, as a rule
	worthwhile float64 // the factor on the rate for which a layout replaces a like one
	enough     float64 // the share of a wanted rate that is too close to it to add a replica
}

var (
	rough = effort{requests: 600, turnover: 2.5, withinPct: 4, offPct: 8, worthwhile: 1.04, enough: 0.92}
	fine  = effort{requests: 2500, turnover: 5, withinPct: 1, offPct: 2, worthwhile: 1.01, enough: 0.97}
	full  = effort{turnover: 8, withinPct: 1, worthwhile: 1.01, enough: 1} // as "stepload simulate --search" does
)

// A candidate is a layout with its highest rate so far, which is 0 if none meets the SLO.
type candidate struct {
	layout
	rate     float64
	capacity scenario.Capacity // of one part of it
	measured bool              // measurements are behind its step times
	requests int               // in a trial of the whole
	effort   effort
}

// A part is a server and a job that stand for a layout which is so many times as large.
type part struct {
	scenario.Server
	job   scenario.Job
	count int
}

// longTrial is the number of requests above which even a full trial is of a part of the layout.
const longTrial = 20_000

func (p *planner) part(l layout, e effort) (part, error) {
	server := p.tried[l]
	if server == nil {
		opened, err := p.open(l, ignore)
		if err != nil {
			return part{}, err
		}
		server, p.tried[l] = opened, opened
		p.Progress(len(p.tried))
	}
	whole := part{*server, p.Job, 1}
	whole.job.NoITL = true
	w := &whole.job.Workload
	steady := p.steadyRequests(l, e)
	if p.defaultLength {
		w.Requests = max(w.Requests, steady)
	}
	short := w.Requests > 0 && w.Requests <= cmp.Or(2*e.requests, longTrial)
	if short || w.Traced() || e == full && !p.defaultLength {
		return whole, nil
	}
	one := whole.split(p.parts(l, e, w.Requests))
	w = &one.job.Workload
	if e != full {
		enough := max(e.requests, steady/one.count)
		w.Requests, w.Duration = min(enough, cmp.Or(w.Requests, enough)), 0
	}
	w.Requests = min(w.Requests, scenario.LongestTrial)
	return one, nil
}

// steadyRequests is how many requests a trial of the whole layout needs to settle.
func (p *planner) steadyRequests(l layout, e effort) int {
	return int(e.turnover * l.inFlight() * p.traffic.turns)
}

// parts returns into how many equal and independent parts to cut a layout.
func (p *planner) parts(l layout, e effort, requests int) int {
	route := l.offer.given.Route
	inTurn := route == "" || route == model.RoundRobin && !p.traffic.conversations || route == model.Sticky && p.traffic.conversations
	if !inTurn || p.Job.Workload.Concurrency > 0 {
		return 1
	}
	for n := l.replicas; n > 1; n-- {
		if l.replicas%n == 0 && l.prefillReplicas%n == 0 && (e != full || requests/n >= longTrial/2) {
			return n
		}
	}
	return 1
}

// split returns one of n parts. Behind a round-robin router it gets every nth request, and
// the sum of n gamma gaps is a gamma gap.
func (t part) split(n int) part {
	if n == 1 {
		return t
	}
	one, w := t, t.job.Workload
	one.count, one.Replicas = n, t.Replicas/n
	if t.Prefill != nil {
		one.Prefill = new(*t.Prefill)
		one.Prefill.Replicas /= n
	}
	w.Requests = (w.Requests + n - 1) / n
	if w.Arrival != "uniform" {
		w.Arrival, w.Burstiness = "gamma", cmp.Or(w.Burstiness, 1)*float64(n)
	}
	one.job.Workload = w
	return one
}

// try serves the part's share of a rate.
func (t part) try(ctx context.Context, rate float64) (scenario.Trial, error) {
	trial, _, err := scenario.Try(ctx, t.Server, t.job, rate/float64(t.count))
	return trial, err
}

// measure finds a layout's highest rate, which is expected near the guess.
func (p *planner) measure(ctx context.Context, l layout, e effort, guess float64) (candidate, error) {
	t, err := p.part(l, e)
	if err != nil {
		return candidate{layout: l}, unlessNoRoom(err)
	}
	hint := scenario.Hint{Rate: guess / float64(t.count), OffPct: e.offPct, WithinPct: e.withinPct}
	if p.defaultLength {
		hint.Requests = min(max(p.Job.Workload.Requests, p.steadyRequests(l, full))/t.count, scenario.LongestTrial)
	}
	hint.Throughput = 0.95 * p.throughputs[l] / float64(t.count)
	if hint.Throughput < 1.03*hint.Rate { // the search would come up against it
		hint.Throughput = 0
	}
	found, err := scenario.FindCapacity(ctx, t.Server, t.job, hint)
	p.record(l, t, found.Trials...)
	p.throughputs[l] = max(p.throughputs[l], found.Throughput*float64(t.count))
	c := candidate{layout: l, capacity: found, effort: e, requests: t.count * t.job.Workload.Requests, measured: t.Margin.Unmeasured == "" && (t.Prefill == nil || t.Margin.Time == 0)}
	if found.Rate.Known {
		c.rate = scenario.RoundDown(found.Rate.Value * float64(t.count))
	}
	return c, err
}

// unlessNoRoom lets pass a layout whose token budget leaves no room for a KV cache.
func unlessNoRoom(err error) error {
	if isNoRoom(err) {
		return nil
	}
	return err
}

// carries reports whether a layout meets the SLO at a rate, in one trial.
func (p *planner) carries(ctx context.Context, l layout, e effort, rate float64) (bool, error) {
	if rate > min(p.mostRate(l), 1.1*l.budgetBound()) {
		return false, nil
	}
	t, err := p.part(l, e)
	if err != nil {
		return false, unlessNoRoom(err)
	}
	trial, err := t.try(ctx, rate)
	p.record(l, t)
	return trial.Met, err
}

// better returns the better of a candidate and another layout. One trial settles it, unless the other wins.
func (p *planner) better(ctx context.Context, c candidate, other layout, e effort) (candidate, error) {
	rate := cmp.Or(c.rate*e.worthwhile, other.bound()/50)
	carries, err := p.carries(ctx, other, e, rate)
	if err != nil || !carries {
		return c, err
	}
	measured, err := p.measure(ctx, other, e, rate*e.worthwhile)
	if measured.rate <= c.rate {
		return c, err
	}
	return measured, err
}

// mostRate is the layout's bound, with an allowance: the bound is of a steady state, which a short run may beat.
func (p *planner) mostRate(l layout) float64 {
	allowance := 1.05
	requests := p.Job.Workload.Requests
	if !p.defaultLength && requests > 0 {
		allowance += 2 * l.inFlight() / float64(requests)
	}
	return allowance * l.bound()
}

// A Point is one simulated run, of any layout at any load.
type Point struct {
	On        string  `json:"on"`
	Layout    string  `json:"layout"`
	Budget    int     `json:"max_num_batched_tokens"`
	UserRate  float64 `json:"tokens_per_second_per_user"`
	GPURate   float64 `json:"output_throughput_per_gpu"`
	KeepsTTFT bool    `json:"-"`
}

// record counts the work of simulating a part of a layout, and keeps its trials as points.
func (p *planner) record(l layout, t part, trials ...scenario.Trial) {
	p.work += (1 + len(trials)) * t.job.Workload.Requests
	limit := metrics.Milliseconds(p.Job.Figures.Objective.TTFT)
	for _, trial := range trials {
		if trial.UserRate > 0 && !trial.Overloaded {
			p.points = append(p.points, Point{
				On: l.offer.name(), Layout: l.String(), Budget: l.budget, UserRate: trial.UserRate,
				GPURate: trial.OutputRate / float64(t.Devices()), KeepsTTFT: limit == 0 || trial.TTFT.Value <= limit,
			})
		}
	}
}

// varyLoads serves each shape of replica without DP, and each plan, from light loads to heavy ones. The
// search itself only visits loads near the SLO.
func (p *planner) varyLoads(ctx context.Context, plans []candidate) error {
	layouts := lo.FilterMap(plans, func(c candidate, _ int) (layout, bool) { return c.layout, c.prefill != nil || c.serving.dp > 1 })
	singles := lo.Filter(p.singleLayouts(), func(l layout, _ int) bool { return l.serving.dp == 1 && !l.optionalStages() })
	for _, l := range slices.Concat(layouts, singles) {
		err := p.varyLoad(ctx, l)
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) varyLoad(ctx context.Context, l layout) error {
	const fewest, most = 200, 4000 // requests in a run
	t, err := p.part(l, rough)
	if err != nil || t.job.Workload.Traced() {
		return unlessNoRoom(err)
	}
	steady := 3 * l.serving.unlimited.inFlight * p.traffic.turns * float64(t.Replicas)
	t.job.Workload.Duration, t.job.Workload.Requests = 0, min(max(fewest, int(steady)), most)
	throughput, refusal, err := scenario.Throughput(ctx, t.Server, t.job)
	if err != nil || refusal != "" {
		return err
	}
	for _, share := range []float64{0.03, 0.15, 0.35, 0.55, 0.75, 0.9} {
		t.job.Workload.Requests = max(fewest, int(share*share*steady))
		if t.job.Workload.Requests > most {
			break // a shorter run would not settle
		}
		trial, _, err := scenario.Try(ctx, t.Server, t.job, share*throughput/p.traffic.turns)
		if err != nil {
			return err
		}
		p.record(l, t, trial)
	}
	return nil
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
