package project

import (
	"context"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// A column is one projector's answers for the block, and its sums so far.
type column struct {
	Target
	answers []answer

	phases [model.NumPhases]tally
	tally  // of the run, once it is totalled
}

// A tally sums a projector's answers.
type tally struct {
	seconds stats.Sum
	missed  float64 // the sum of its errors' sizes, which means something only on the source
	parts   model.Breakdown
	bound   [len(bounds)]float64 // seconds in steps that each resource bounds

	probed  float64    // the weighted time of the probes,
	doubled [3]float64 // and their time with each resource doubled
}

func (t *tally) add(other *tally, weight float64) {
	t.seconds.Add(weight * other.seconds.Value())
	t.missed += weight * other.missed
	t.addParts(other.parts, weight)
	floats.AddScaled(t.bound[:], weight, other.bound[:])
	t.probed += weight * other.probed
	floats.AddScaled(t.doubled[:], weight, other.doubled[:])
}

func (t *tally) addParts(parts model.Breakdown, weight float64) {
	t.parts.Linear += weight * parts.Linear
	t.parts.Attention += weight * parts.Attention
	t.parts.Head += weight * parts.Head
	t.parts.Communication += weight * parts.Communication
	t.parts.Overhead += weight * parts.Overhead
}

type answer struct {
	model.Estimate
	err error
}

var bounds = [...]model.Bound{model.BoundCompute, model.BoundMemory, model.BoundCommunication, model.BoundOverhead}

func (t *tally) record(actual float64, e *model.Estimate) {
	t.missed += math.Abs(e.Seconds - actual)
	t.seconds.Add(e.Seconds)
	t.addParts(e.Breakdown, 1)
	at := slices.Index(bounds[:], e.Bound)
	if at >= 0 {
		t.bound[at] += e.Seconds
	}
}

// probe projects the block's probes with each resource doubled.
func (c *column) probe(ctx context.Context, block []entry) error {
	for i, e := range block {
		if e.probe == 0 || c.Doubled == nil || c.answers[i].err != nil {
			continue
		}
		t := &c.phases[e.phase]
		t.probed += e.probe * c.answers[i].Seconds
		for resource, p := range [...]projector.Projector{c.Doubled.FLOPs, c.Doubled.Bandwidth, c.Doubled.Link} {
			estimate, err := projector.Ask(ctx, p, e.batch, e.peers...)
			if err != nil {
				return err
			}
			t.doubled[resource] += e.probe * estimate.Seconds
		}
	}
	return nil
}

// probes picks the steps on which sensitivities are measured, since projecting every step
// three more times would buy nothing. A step's chance is in proportion to its time, and
// falls as the run goes on, so a run a thousand times longer has a few times more probes.
type probes struct{ seconds, draw float64 }

// exactProbes is about the number of steps up to which every one is a probe.
const exactProbes = 1000

// weight returns the number of steps that the next one stands for, or 0.
func (p *probes) weight(seconds float64) float64 {
	p.seconds += seconds
	chance := min(1, exactProbes*seconds/p.seconds)
	// Steps of the golden ratio spread evenly, and keep time with no pattern in the log.
	_, p.draw = math.Modf(p.draw + math.Phi)
	if p.draw >= chance {
		return 0
	}
	return 1 / chance
}

// peak keeps the batch that holds the most cache. All targets run the same model, so
// the largest on the source stands for the largest on each.
type peak struct {
	deployment *model.Deployment // may be nil
	batch      model.Batch
	size       int64
}

func (p *peak) add(batch model.Batch, t model.Totals) {
	size := int64(t.Context() + t.Tokens())
	if p.deployment != nil {
		size = p.deployment.KVBytes(batch)
	}
	if size > p.size {
		p.batch, p.size = append(p.batch[:0], batch...), size
	}
}
