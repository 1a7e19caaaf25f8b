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

// Front returns the points that keep the limit on TTFT and that no other matches on both
// counts, from the fastest for a user to the slowest.
func Front(points []Point) (front []Point) {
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
