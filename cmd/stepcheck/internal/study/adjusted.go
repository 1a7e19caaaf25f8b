package study

import (
	"context"
	"slices"

	"stepcheck/model"
	"stepcheck/projector"
)

// factors has one for the steps of each phase.
type factors [model.NumPhases]float64

var same = factors{1, 1, 1}

// adjusted is a projector whose times are scaled, and include the pause before the next step.
type adjusted struct {
	projector.Projector
	factors factors
	pauseS  float64
}

func (a adjusted) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	return a.ProjectWithPeers(ctx, batch, nil)
}

func (a adjusted) ProjectWithPeers(ctx context.Context, batch model.Batch, peers []model.Batch) (model.Estimate, error) {
	e, err := projector.Ask(ctx, a.Projector, batch, peers...)
	factor := a.factors[0]
	if a.factors != same {
		factor = a.factors[batch.Totals().Phase()]
	}
	return model.Estimate{Seconds: e.Seconds*factor + a.pauseS, Extrapolated: e.Extrapolated}, err
}

// calibrated returns the model for a deployment, and the factors on its times. As in a projection
// of fixed batches, a target is the source divided by a speed-up whose two sides are modelled alike:
// what the calibration found and cannot carry over stays as a factor, and does not pass for a gain.
func (s *Source) calibrated(d model.Deployment) (*model.Cost, factors, error) {
	cost, transfer, err := s.calibration.Cost(d)
	if err != nil || transfer.Distance == model.SameDeployment {
		return cost, same, err
	}
	source, _, err := s.calibration.Cost(s.deployment)
	if err != nil {
		return nil, same, err
	}
	from, to, _, err := s.calibration.Pair(s.deployment, d)
	if err != nil {
		return nil, same, err
	}
	return to, s.sample.ratios(source, from), nil
}

// sampleBatches is the least that a sample of a long run holds; it holds fewer than twice as many.
const sampleBatches = 256

// A sample is batches from all over a run.
type sample struct {
	batches      []model.Batch
	seen, halved int
}

func (s *sample) add(batch model.Batch) {
	s.seen++
	if s.seen%(1<<s.halved) != 0 {
		return
	}
	s.batches = append(s.batches, slices.Clone(batch))
	if len(s.batches) < 2*sampleBatches {
		return
	}
	for i := range sampleBatches {
		s.batches[i] = s.batches[2*i+1]
	}
	s.batches = s.batches[:sampleBatches]
	s.halved++
}

// ratios returns a's time over b's, for decode steps and for those with prefill.
func (s *sample) ratios(a, b *model.Cost) factors {
	var sumA, sumB [2]float64
	for _, batch := range s.batches {
		kind := min(batch.Totals().Prefills, 1)
		sumA[kind] += a.Price(batch).Seconds
		sumB[kind] += b.Price(batch).Seconds
	}
	var ratios factors
	for phase := range model.Phase(model.NumPhases) {
		kind := 1
		if phase == model.Decode && sumB[0] > 0 || sumB[1] == 0 {
			kind = 0
		}
		ratios[phase] = sumA[kind] / sumB[kind]
	}
	return ratios
}
