package compare

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"stepcheck/model"
	"stepcheck/model/stats"
)

// keptPerClass is the least steps that a run keeps of a phase and size that has so many.
const keptPerClass = 4096

// steps are a run's, reduced to what their speed is compared by.
type steps struct {
	classes    [model.NumPhases][stats.Halves]class
	totals     struct{ requests, context, prefillTokens, decodeTokens int }
	mostTokens int
	seconds    stats.Sum
	random     rand.PCG // its zero seed makes the sample the same every time
}

// A class is the steps of one phase and size. Its sums are exact; kept is a priority
// sample, which favours long steps, so that it estimates sums of time without bias
// and holds every large stall.
type class struct {
	steps   int
	seconds stats.Sum
	kept    []point
	cutoff  float64 // the highest priority that was dropped
}

// A point is a step, reduced to what its time depends on.
type point struct {
	shape
	seconds  float64
	at       float64 // the run's time before the step
	priority float64
	weight   float64 // the steps that it stands for
	stall    float64 // time cut from seconds as a stall
	block    int
	apart    bool
}

// add takes the run's next step. One that is apart is never compared.
func (r *steps) add(step *model.Step, apart bool) {
	t := step.Batch.Totals()
	p := point{shape: shapeOf(step.Batch, t), seconds: step.Seconds, apart: apart, at: r.seconds.Value()}
	p.priority = step.Seconds * (1 << 53) / float64(r.random.Uint64()>>11+1)
	r.classes[p.phase][p.class].add(p)
	r.seconds.Add(step.Seconds)
	r.mostTokens = max(r.mostTokens, t.Tokens())
	r.totals.requests += t.Requests()
	r.totals.context += t.Context()
	r.totals.prefillTokens += t.PrefillTokens
	r.totals.decodeTokens += t.DecodeTokens
}

func (c *class) add(p point) {
	c.steps++
	c.seconds.Add(p.seconds)
	if p.priority > c.cutoff {
		c.kept = append(c.kept, p)
	}
	if len(c.kept) > keptPerClass*3/2 {
		slices.SortFunc(c.kept, func(a, b point) int { return cmp.Compare(b.priority, a.priority) })
		c.kept, c.cutoff = c.kept[:keptPerClass], c.kept[keptPerClass].priority
	}
}

// points returns the kept steps with their weights and blocks of time.
func (r *steps) points() []point {
	var points []point
	for phase := range r.classes {
		for _, c := range r.classes[phase] {
			first, sum := len(points), 0.0
			for _, p := range c.kept {
				p.weight = max(1, c.cutoff/p.seconds)
				p.block = min(blocks-1, int(blocks*p.at/r.seconds.Value()))
				points, sum = append(points, p), sum+p.weight
			}
			for i := range points[first:] {
				points[first+i].weight *= float64(c.steps) / sum // the count is known exactly
			}
		}
	}
	return points
}
