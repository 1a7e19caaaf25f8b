package scenario

import (
	"context"
	"math"
	"math/bits"
	"slices"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// A Table stands in for an external model, which could not answer a search's millions of steps.
// It asks the model about the points of a grid as they are needed, and interpolates between them.
// It is not safe for concurrent use.
type Table struct {
	model   projector.Projector
	seconds map[point]float64
}

// A point describes a batch by its prefill tokens, the keys that each of those sees, its decodes, their
// mean context, and the tokens of each.
type point [5]int

// NewTable returns an empty table of a model's answers.
func NewTable(p projector.Projector) *Table { return &Table{p, map[point]float64{}} }

// Project interpolates.
func (t *Table) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	sum, pairs := batch.Totals(), 0
	for _, r := range batch {
		if !r.Decoding {
			pairs += r.Tokens * (r.Context + r.Tokens/2)
		}
	}
	per := func(total, n int) float64 { return float64(total) / float64(max(n, 1)) }
	seconds, err := t.interpolate(ctx, point{}, []float64{
		float64(sum.PrefillTokens), per(pairs, sum.PrefillTokens), float64(sum.Decodes), per(sum.DecodeContext, sum.Decodes), per(sum.DecodeTokens, sum.Decodes),
	})
	return model.Estimate{Seconds: seconds}, err
}

// interpolate fills in the last coordinates of p, which are to have the values of rest.
func (t *Table) interpolate(ctx context.Context, p point, rest []float64) (float64, error) {
	if len(rest) == 0 {
		return t.at(ctx, p)
	}
	// The grid is 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
	axis, whole := len(p)-len(rest), int(rest[0])
	gap := 1 << max(0, bits.Len(uint(whole))-2)
	p[axis] = whole / gap * gap
	weight := (rest[0] - float64(p[axis])) / float64(gap)
	below, err := t.interpolate(ctx, p, rest[1:])
	if err != nil || weight == 0 {
		return below, err
	}
	p[axis] += gap
	above, err := t.interpolate(ctx, p, rest[1:])
	return below + weight*(above-below), err
}

func (t *Table) at(ctx context.Context, p point) (float64, error) {
	seconds, known := t.seconds[p]
	if known {
		return seconds, nil
	}
	tokens, keys := p[0], p[1]
	batch := slices.Repeat(model.Batch{{Context: p[3], Tokens: p[4], Decoding: true}}, p[2])
	batch = append(batch, prompts(tokens, 2*keys)...)
	estimate, err := projector.Ask(ctx, t.model, batch)
	if err != nil && ctx.Err() == nil { // a worker that died has been replaced, and no point can be left out
		estimate, err = projector.Ask(ctx, t.model, batch)
	}
	if err == nil {
		t.seconds[p] = estimate.Seconds
	}
	return estimate.Seconds, err
}

// prompts returns so many tokens of prompts of one length; a part of one is its middle.
func prompts(tokens, length int) (batch model.Batch) {
	length = max(length, 1)
	for ; tokens > 0; tokens -= length {
		part := min(tokens, length)
		batch = append(batch, model.Request{Context: (length - part) / 2, Tokens: part})
	}
	return batch
}

// tryTable lets tables stand in for an external model, if the log is long enough to gain by that and its steps show little loss.
func (s *Source) tryTable(ctx context.Context, p *perfmodel.Projector) error {
	const leastSteps = 2000
	if p.Cost != nil || s.sample.Steps() < leastSteps {
		return nil
	}
	table := NewTable(p.Projector)
	var asked, missed float64
	for _, pick := range s.sample.Thin(sampleSteps, sample.Shares{}) {
		direct, err := projector.Ask(ctx, p.Projector, pick.Step.Batch)
		if err != nil {
			return err
		}
		between, err := table.Project(ctx, pick.Step.Batch)
		if err != nil {
			return nil //nolint:nilerr // a model may know only real batches
		}
		asked, missed = asked+pick.Weight*direct.Seconds, missed+pick.Weight*math.Abs(between.Seconds-direct.Seconds)
	}
	if missed <= leastError*asked {
		s.tabulated, s.offBy = true, math.Hypot(s.offBy, missed/asked)
		s.notef("The external model is asked about a grid of batches. Interpolating between them is off by %s on the log's steps, which the ranges allow for.",
			human.Percent(100*missed/asked))
	}
	return nil
}

// tabulate has tables stand in for a server's external model, if the source has found that they may.
func (s *Source) tabulate(server *Server) {
	for pool := server; pool != nil && s.tabulated; pool = pool.Prefill {
		times, _ := pool.Projector.(scaled)
		times.Projector = NewTable(times.Projector)
		pool.Projector, pool.Interpolate = times, true
	}
}
