package project

import (
	"context"
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// Steps wait in a block until every target projects them at once. The first block is
// short, so that a model that cannot project some target is found out quickly.
const (
	firstBlock    = 5
	blockSteps    = 512
	blockRequests = 1 << 16
)

// byPhase holds a sum for each phase.
type byPhase [model.NumPhases]stats.Sum

func (b *byPhase) total() (sum float64) {
	for _, s := range b {
		sum += s.Value()
	}
	return sum
}

// sums holds the totals of a study's steps.
type sums struct {
	Study
	columns []*column
	source  *column
	pairs   [][2]*column // for each target: the source as the target is treated, and the target

	block    []entry
	requests model.Batch // backs the block's batches
	flushed  bool

	// Of every step that was read, projected or not.
	steps, actual  byPhase
	tokens, output int
	peak           peak

	failed            int
	extrapolated      int     // on any column
	scored, projected byPhase // the steps that every column projected, and their actual time
	unsampled         byPhase // the actual time of the steps that sampling passed over
	covered           float64 // the actual time that the totalled sums stand for
	probes            probes
}

// An entry is a step that waits for the targets.
type entry struct {
	batch  model.Batch
	peers  []model.Batch
	phase  model.Phase
	actual float64
	at     model.Position
	probe  float64 // its weight in the sample for sensitivities; 0 if it is not in it
}

func newSums(study Study) *sums {
	s := &sums{Study: study, peak: peak{deployment: study.Source.Deployment}}
	s.source = s.column(study.Source)
	sources := map[*Target]*column{nil: s.source}
	for _, t := range study.Targets {
		if sources[t.Source] == nil {
			sources[t.Source] = s.column(*t.Source)
		}
		s.pairs = append(s.pairs, [2]*column{sources[t.Source], s.column(t)})
	}
	return s
}

func (s *sums) column(t Target) *column {
	c := &column{Target: t, answers: make([]answer, blockSteps)}
	s.columns = append(s.columns, c)
	return c
}

func (s *sums) add(ctx context.Context, r *projector.Result) error {
	step, totals := &r.Step, r.Step.Batch.Totals()
	s.steps[totals.Phase()].Add(1)
	s.actual[totals.Phase()].Add(step.Seconds)
	s.tokens, s.output = s.tokens+totals.Tokens(), s.output+totals.DecodeTokens
	s.peak.add(step.Batch, totals)
	if r.Err != nil {
		return s.fail(step.Source, r.Err)
	}
	if r.Unsampled {
		s.unsampled[totals.Phase()].Add(step.Seconds)
		return nil
	}
	first := len(s.requests)
	s.requests = append(s.requests, step.Batch...)
	s.source.answers[len(s.block)] = answer{Estimate: r.Estimate}
	s.block = append(s.block, entry{s.requests[first:], step.Peers, totals.Phase(), step.Seconds, step.Source, s.probes.weight(r.Estimate.Seconds)})
	if len(s.block) == blockSteps || len(s.requests) >= blockRequests || !s.flushed && len(s.block) == firstBlock {
		return s.flush(ctx)
	}
	return nil
}

func (s *sums) fail(at model.Position, err error) error {
	s.failed++
	if s.Failed == nil {
		return fmt.Errorf("%s: %w", at, err)
	}
	return s.Failed(at, err)
}

// flush projects the block on every target, and records the steps that all could project.
func (s *sums) flush(ctx context.Context) error {
	err := s.project(ctx)
	if err != nil {
		return err
	}
	for i, e := range s.block {
		err := s.firstError(i)
		if err == nil {
			s.record(i, e)
		} else if !s.flushed && i == len(s.block)-1 && s.scored.total() == 0 {
			return fmt.Errorf("%s: %w", e.at, err)
		} else if err := s.fail(e.at, err); err != nil {
			return err
		}
	}
	s.block, s.requests, s.flushed = s.block[:0], s.requests[:0], true
	return nil
}

// project splits the calls so that there are enough for every job, and yet each target has
// as few at a time as can be: a worker starts a process for each.
func (s *sums) project(ctx context.Context) error {
	jobs := s.Options.Parallel
	if jobs == 0 {
		jobs = runtime.GOMAXPROCS(0)
	}
	var group errgroup.Group
	group.SetLimit(jobs)
	others := s.columns[1:]
	lanes := (jobs + len(others) - 1) / len(others)
	for _, c := range others {
		for lane := range lanes {
			group.Go(func() error {
				for i := lane * len(s.block) / lanes; i < (lane+1)*len(s.block)/lanes && ctx.Err() == nil; i++ {
					c.answers[i].Estimate, c.answers[i].err = projector.Ask(ctx, c.Projector, s.block[i].batch, s.block[i].peers...)
				}
				return ctx.Err()
			})
		}
	}
	err := group.Wait()
	if err != nil {
		return err
	}
	for _, c := range s.columns {
		err := c.probe(ctx, s.block)
		if err != nil {
			return fmt.Errorf("%s: %w", c.Label, err)
		}
	}
	return nil
}

func (s *sums) firstError(i int) error {
	for _, c := range s.columns {
		err := c.answers[i].err
		if err != nil {
			return fmt.Errorf("%s: %w", c.Label, err)
		}
	}
	return nil
}

func (s *sums) record(i int, e entry) {
	s.scored[e.phase].Add(1)
	s.projected[e.phase].Add(e.actual)
	for _, c := range s.columns {
		c.phases[e.phase].record(e.actual, &c.answers[i].Estimate)
	}
	if slices.ContainsFunc(s.columns, func(c *column) bool { return c.answers[i].Extrapolated }) {
		s.extrapolated++
	}
}

// total adds up each column's phases. A sampled phase is scaled to its measured time in the
// whole run: the sample has a step of even the rarest, which may outweigh a hundred decodes.
func (s *sums) total() {
	for phase, projected := range s.projected {
		if projected.Value() == 0 {
			continue
		}
		weight := 1 + s.unsampled[phase].Value()/projected.Value()
		s.covered += weight * projected.Value()
		for _, c := range s.columns {
			c.add(&c.phases[phase], weight)
		}
	}
}
