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

	"golang.org/x/sync/errgroup"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// Steps wait in a block until every column projects them at once. The first block is
// short, so that a model that cannot project some target is found out quickly.
const (
	firstBlock    = 5
	blockSteps    = 512
	blockRequests = 1 << 16
)

type sums struct {
	columns []*column // the source's first
	targets []*column
	warn    perfmodel.Warn

	block    []entry
	requests model.Batch // backs the block's batches
	probes   probes

	phases         [model.NumPhases]phaseSums
	tokens, output int
	peak           peak

	scored, failed, unsampled, extrapolated int
	covered                                 float64 // the actual time that the columns' totals stand for
}

// phaseSums has the count and the actual time of all a phase's steps, and the time of those that every
// column projected and that sampling passed over.
type phaseSums struct {
	count                     int
	actual, scored, unsampled float64
}

// An entry is a step that waits for the columns.
type entry struct {
	batch  model.Batch
	peers  []model.Batch
	phase  model.Phase
	actual float64
	at     model.Position
	probe  float64 // its weight in the sample for sensitivities; 0 if it is not in it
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
	tally        // of the run, once it is read
}

var bounds = [...]model.Bound{model.BoundCompute, model.BoundMemory, model.BoundCommunication, model.BoundOverhead}

// A tally sums a projector's answers.
type tally struct {
	seconds float64
	missed  float64 // the sum of its errors' sizes, which means something only on the source
	parts   model.Breakdown
	bound   [len(bounds)]float64 // seconds in steps that each resource bounds

	probed float64                 // the weighted time of the probes,
	halved [len(resources)]float64 // and their time with each resource doubled
}

func (t *tally) add(other *tally, weight float64) {
	t.seconds += weight * other.seconds
	t.missed += weight * other.missed
	t.addParts(&other.parts, weight)
	floats.AddScaled(t.bound[:], weight, other.bound[:])
	t.probed += weight * other.probed
	floats.AddScaled(t.halved[:], weight, other.halved[:])
}

func (t *tally) addParts(parts *model.Breakdown, weight float64) {
	t.parts.Linear += weight * parts.Linear
	t.parts.Attention += weight * parts.Attention
	t.parts.Head += weight * parts.Head
	t.parts.Communication += weight * parts.Communication
	t.parts.Overhead += weight * parts.Overhead
}

func (c *column) record(ctx context.Context, e *entry, answer *model.Estimate) error {
	t := &c.phases[e.phase]
	t.seconds += answer.Seconds
	t.missed += math.Abs(answer.Seconds - e.actual)
	t.addParts(&answer.Breakdown, 1)
	at := slices.Index(bounds[:], answer.Bound)
	if at >= 0 {
		t.bound[at] += answer.Seconds
	}
	if answer.Extrapolated {
		c.extrapolated++
	}
	if e.probe == 0 || c.doubled == nil {
		return nil
	}
	t.probed += e.probe * answer.Seconds
	for resource, p := range c.doubled {
		estimate, err := projector.Ask(ctx, p, e.batch, e.peers...)
		if err != nil {
			return fmt.Errorf("%s: %w", c.label, err)
		}
		t.halved[resource] += e.probe * estimate.Seconds
	}
	return nil
}

func (c *column) mainBound() model.Optional[model.Bound] {
	most := floats.MaxIdx(c.bound[:])
	return model.Optional[model.Bound]{Value: bounds[most], Known: c.bound[most] > 0}
}

func (c *column) sensitivity() map[string]float64 {
	if c.probed == 0 {
		return nil
	}
	speedups := map[string]float64{}
	for i, resource := range resources {
		speedups[resource] = c.probed / c.halved[i]
	}
	return speedups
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
			c.add(&c.phases[phase], 1+steps.unsampled/steps.scored)
		}
	}
	return nil
}

func (s *sums) take(r *projector.Result) error {
	step, totals := &r.Step, r.Step.Batch.Totals()
	phase := &s.phases[totals.Phase()]
	phase.count++
	phase.actual += step.Seconds
	s.tokens, s.output = s.tokens+totals.Tokens(), s.output+totals.DecodeTokens
	s.peak.add(step.Batch, totals)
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
		s.block = append(s.block, entry{s.requests[first:], step.Peers, totals.Phase(), step.Seconds, step.Source, s.probes.weight(r.Estimate.Seconds)})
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
			err = s.record(ctx, i)
			continue
		}
		err = fmt.Errorf("%s: %w", s.columns[at].label, s.columns[at].errs[i])
		if s.scored == 0 && i == len(s.block)-1 {
			return fmt.Errorf("%s: %w", e.at, err)
		}
		err = s.fail(e.at, err)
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
					c.answers[i], c.errs[i] = projector.Ask(ctx, c.projector, s.block[i].batch, s.block[i].peers...)
				}
				return ctx.Err()
			})
		}
	}
	return group.Wait()
}

func (s *sums) record(ctx context.Context, i int) error {
	e := &s.block[i]
	s.scored++
	s.phases[e.phase].scored += e.actual
	extrapolated := false
	for _, c := range s.columns {
		extrapolated = extrapolated || c.answers[i].Extrapolated
		err := c.record(ctx, e, &c.answers[i])
		if err != nil {
			return err
		}
	}
	if extrapolated {
		s.extrapolated++
	}
	return nil
}

// probes picks the steps on which sensitivities are measured, since projecting every step
// three more times would buy nothing. A step's chance is in proportion to its time, and
// falls as the run goes on, so a run a thousand times longer has a few times more probes.
type probes struct{ seconds, draw float64 }

// weight returns the number of steps that the next one stands for, or 0.
func (p *probes) weight(seconds float64) float64 {
	const exact = 1000 // about the number of steps up to which every one is a probe
	p.seconds += seconds
	chance := min(1, exact*seconds/p.seconds)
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
