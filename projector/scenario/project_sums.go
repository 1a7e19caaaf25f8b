package scenario

// The sums of a log's steps under several projectors, in memory that does not grow with the log.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// Steps wait in a block until every column projects them at once. The first block is
// short, so that a model that cannot project some target is found out quickly.
const (
	firstBlock    = 5
	blockSteps    = 512
	blockRequests = 1 << 16
	probeSteps    = 128 // of each phase and size
)

type sums struct {
	columns []*column // the source's first
	targets []*column
	warn    perfmodel.Warn

	block    []model.Step
	requests model.Batch               // backs the block's batches
	probes   sample.Sample[model.Step] // for sensitivities, since projecting every step three more times would buy nothing

	phases         [model.NumPhases]phaseSums
	tokens, output int

	// The batch that holds the most cache. All targets run the same model, so the largest on the source stands for the largest on each.
	peak       model.Batch
	peakSize   int64
	deployment *model.Deployment // the source's; may be nil

	scored, failed, unsampled, extrapolated int
	covered                                 float64 // the actual time that the columns' totals stand for
}

// phaseSums has the count and the actual time of all a phase's steps, and the time of those that every
// column projected and that sampling passed over.
type phaseSums struct {
	count                     int
	actual, scored, unsampled float64
}

// A column is one projector's answers for the block, and its sums so far.
type column struct {
	side
	label      string
	projector  projector.Projector
	doubled    []projector.Projector // with each of the resources; nil for a model that cannot be asked
	deployment *model.Deployment     // nil if it is not known whether the run fits
	before     *column               // the source, projected as this is

	answers      [blockSteps]model.Estimate
	errs         [blockSteps]error
	extrapolated int
	phases       [model.NumPhases]tally

	total       tally // of the run, once it is read
	sensitivity map[string]float64
}

var bounds = [...]model.Bound{model.BoundCompute, model.BoundMemory, model.BoundCommunication, model.BoundOverhead}

// A tally sums a projector's answers, in seconds.
type tally [bounded + len(bounds)]float64

const (
	spent   = iota
	missed               // the sizes of its errors, which mean something only on the source
	linear               // and after it the other parts of a step: attention, communication and the host
	bounded = linear + 4 // from here, the steps that each resource bounds
)

func (c *column) record(phase model.Phase, actual float64, e *model.Estimate) {
	b := &e.Breakdown
	step := tally{e.Seconds, math.Abs(e.Seconds - actual), b.Linear + b.Head, b.Attention, b.Communication, b.Overhead}
	at := slices.Index(bounds[:], e.Bound)
	if at >= 0 {
		step[bounded+at] = e.Seconds
	}
	floats.Add(c.phases[phase][:], step[:])
	if e.Extrapolated {
		c.extrapolated++
	}
}

func (c *column) mainBound() model.Optional[model.Bound] {
	most := floats.MaxIdx(c.total[bounded:])
	return model.Optional[model.Bound]{Value: bounds[most], Known: c.total[bounded+most] > 0}
}

// probe finds the speed-up from doubling each resource.
func (c *column) probe(ctx context.Context, picks []sample.Pick[model.Step]) {
	total := func(p projector.Projector) float64 {
		return lo.SumBy(picks, func(pick sample.Pick[model.Step]) float64 {
			e, _ := projector.Ask(ctx, p, pick.Step.Batch, pick.Step.Peers...) // the built-in model has answered it before
			return pick.Weight * e.Seconds
		})
	}
	if c.doubled != nil {
		own := total(c.projector)
		c.sensitivity = lo.SliceToMap(lo.Range(len(resources)), func(i int) (string, float64) { return resources[i], own / total(c.doubled[i]) })
	}
}

func (s *sums) source() *column { return s.columns[0] }

func (s *sums) add(c *column) *column {
	s.columns = append(s.columns, c)
	return c
}

func (s *sums) close() (err error) {
	for _, c := range s.columns {
		if c.Model != nil {
			err = errors.Join(err, c.Model.Close())
		}
	}
	return err
}

// read projects the steps, and totals each column. A sampled phase is scaled to its measured time in
// the whole run: the sample has a step of even the rarest, which may outweigh a hundred decodes.
func (s *sums) read(ctx context.Context, steps projector.Source, options projector.Options) error {
	jobs := cmp.Or(options.Parallel, runtime.GOMAXPROCS(0))
	s.probes.Most = probeSteps
	err := projector.Replay(ctx, steps, s.source().projector, options, func(r *projector.Result) error {
		err := s.take(r)
		if err == nil && (len(s.block) == blockSteps || len(s.requests) >= blockRequests || s.scored == 0 && len(s.block) == firstBlock) {
			return s.flush(ctx, jobs)
		}
		return err
	})
	if err == nil {
		err = s.flush(ctx, jobs)
	}
	if err != nil {
		return err
	}
	if s.scored == 0 {
		return errors.New("no step could be projected on every target")
	}
	for phase, steps := range s.phases {
		if steps.scored == 0 {
			continue
		}
		s.covered += steps.scored + steps.unsampled
		for _, c := range s.columns {
			floats.AddScaled(c.total[:], 1+steps.unsampled/steps.scored, c.phases[phase][:])
		}
	}
	probes := s.probes.All()
	for _, c := range s.columns {
		c.probe(ctx, probes)
	}
	return nil
}

func (s *sums) take(r *projector.Result) error {
	step, totals := &r.Step, r.Step.Batch.Totals()
	phase := &s.phases[totals.Phase()]
	phase.count++
	phase.actual += step.Seconds
	s.tokens, s.output = s.tokens+totals.Tokens(), s.output+totals.DecodeTokens
	size := int64(totals.Context() + totals.Tokens())
	if s.deployment != nil {
		size = s.deployment.KVBytes(step.Batch)
	}
	if size > s.peakSize {
		s.peak, s.peakSize = append(s.peak[:0], step.Batch...), size
	}
	probe := s.probes.Add(projector.Stratum(step.Batch))
	if probe != nil {
		*probe = step.Clone()
	}
	switch {
	case r.Err != nil:
		return s.fail(step.Source, r.Err)
	case r.Unsampled:
		s.unsampled++
		phase.unsampled += step.Seconds
	default:
		first := len(s.requests)
		s.requests = append(s.requests, step.Batch...)
		s.source().answers[len(s.block)] = r.Estimate
		s.block = append(s.block, model.Step{Batch: s.requests[first:], Peers: step.Peers, Seconds: step.Seconds, Source: step.Source})
	}
	return nil
}

func (s *sums) fail(at model.Position, err error) error {
	s.failed++
	return s.warn(model.Warning{Position: at, Kind: "projection failed", Message: err.Error()})
}

// flush projects the block in every column, and records the steps that all could project.
func (s *sums) flush(ctx context.Context, jobs int) error {
	err := s.project(ctx, jobs)
	for i := 0; err == nil && i < len(s.block); i++ {
		e := &s.block[i]
		at := slices.IndexFunc(s.columns, func(c *column) bool { return c.errs[i] != nil })
		if at < 0 {
			s.record(i)
			continue
		}
		err = fmt.Errorf("%s: %w", s.columns[at].label, s.columns[at].errs[i])
		if s.scored == 0 && i == len(s.block)-1 {
			return fmt.Errorf("%s: %w", e.Source, err)
		}
		err = s.fail(e.Source, err)
	}
	s.block, s.requests = s.block[:0], s.requests[:0]
	return err
}

// project splits the calls so that there are enough for every job, and yet each target has
// as few at a time as can be: a worker starts a process for each.
func (s *sums) project(ctx context.Context, jobs int) error {
	var group errgroup.Group
	group.SetLimit(jobs)
	others := s.columns[1:]
	for _, c := range others {
		lanes := (jobs + len(others) - 1) / len(others)
		for lane := range lanes {
			group.Go(func() error {
				for i := lane * len(s.block) / lanes; i < (lane+1)*len(s.block)/lanes && ctx.Err() == nil; i++ {
					c.answers[i], c.errs[i] = projector.Ask(ctx, c.projector, s.block[i].Batch, s.block[i].Peers...)
				}
				return ctx.Err()
			})
		}
	}
	return group.Wait()
}

func (s *sums) record(i int) {
	actual, phase := s.block[i].Seconds, s.block[i].Batch.Totals().Phase()
	s.scored++
	s.phases[phase].scored += actual
	for _, c := range s.columns {
		c.record(phase, actual, &c.answers[i])
	}
	if slices.ContainsFunc(s.columns, func(c *column) bool { return c.answers[i].Extrapolated }) {
		s.extrapolated++
	}
}
