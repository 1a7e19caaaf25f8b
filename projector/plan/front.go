package plan

import (
	"cmp"
	"context"
	"slices"

	"github.com/samber/lo"

	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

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
func (p *planner) varyLoads(ctx context.Context) error {
	const mostInFlight = 1000 // requests; more would take a long run
	brief := scenario.Effort{Requests: 150, Turnover: 1}
	for _, l := range p.singleLayouts() {
		server, err := p.open(l)
		if err != nil {
			return err
		}
		if server == nil || l.serving.dp > 1 || l.serving.pp > 1 && !p.tried[l] || p.Job.Workload.Traced() || p.spent() > 1 {
			continue
		}
		job, most := p.trialJob, l.serving.unlimited
		job.Profile, job.Figures.Objective.TPOT, job.Figures.Objective.E2EL = l.offer.profile, 0, 0
		s := &search{Search: scenario.NewSearch(*server, job, brief), layout: l, gpus: l.gpus()}
		p.order = append(p.order, s)
		for _, share := range []float64{0.05, 0.25, 0.5, 0.75} {
			rate := share * most.rate
			if (share*share*most.running+rate*job.Profile.Think.Seconds())*job.Profile.Turns > mostInFlight {
				break
			}
			_, err := s.Try(ctx, rate*float64(l.replicas))
			if err != nil {
				return err
			}
		}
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
