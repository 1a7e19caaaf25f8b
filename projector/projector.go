// Package projector gives each step of a run a projected time.
//
// A [Projector] gives one batch a time. Replay feeds it a run's steps and hands back
// the results in log order.
package projector

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
)

// A Projector gives a batch a time. It must be safe for concurrent use, and must not
// keep the batch after it returns.
type Projector interface {
	Project(ctx context.Context, batch model.Batch) (model.Estimate, error)
}

// Constant is a projector that gives every batch a second.
const Constant = constant(1)

type constant float64

func (c constant) Project(context.Context, model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: float64(c)}, nil
}

// A Source yields a run's steps. Read fills step, reusing its slices, and returns
// io.EOF after the last one.
type Source interface {
	Read(step *model.Step) error
}

// Each passes every remaining step of source to visit, which must not keep it. The end of ctx ends it too.
func Each(ctx context.Context, source Source, visit func(*model.Step)) error {
	var step model.Step
	for ctx.Err() == nil {
		err := source.Read(&step)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		visit(&step)
	}
	return ctx.Err()
}

// A Result pairs a step with its estimate. Like the step, it is valid only until
// the function that receives it returns. The step's Peers may be kept.
type Result struct {
	Step     model.Step
	Estimate model.Estimate
	Err      error // the projection failed, and the step is left out of both sums

	// Matches set the estimate's terms beside the measured ones, if the step is from a profiler's trace. They may
	// be kept. The estimate's Seconds are then the device's alone, as the step's are.
	Matches []Match

	// Unsampled marks a step that sampling passed over. It has no estimate and
	// is not scored, but its measurement still counts for the serving figures.
	Unsampled bool
}

// Scored reports whether the result has an estimate.
func (r *Result) Scored() bool { return r.Err == nil && !r.Unsampled }

// A peerProjector knows how the engines of a deployment wait for each other, as model.Cost does.
type peerProjector interface {
	ProjectWithPeers(ctx context.Context, batch model.Batch, peers []model.Batch) (model.Estimate, error)
}

// Ask asks p about a batch as [Replay] does: a time that is not finite and positive is an error.
// Peers are the batches of engines that take the step together: see [model.Cost.ProjectWithPeers].
// A projector without that method is asked about the batch alone.
func Ask(ctx context.Context, p Projector, batch model.Batch, peers ...model.Batch) (estimate model.Estimate, err error) {
	cost, builtIn := p.(*model.Cost)
	if builtIn && len(peers) == 0 { // asked directly, which spares three copies of the estimate
		estimate = cost.Price(batch)
	} else if together, ok := p.(peerProjector); ok && len(peers) > 0 {
		estimate, err = together.ProjectWithPeers(ctx, batch, peers)
	} else {
		estimate, err = p.Project(ctx, batch)
	}
	if err == nil && !(estimate.Seconds > 0 && estimate.Seconds <= math.MaxFloat64) {
		err = fmt.Errorf("the model answered %v s; a time must be finite and positive", estimate.Seconds)
	}
	if err != nil {
		return model.Estimate{}, err
	}
	return estimate, nil
}

// Slowest projects a step that engines take in lockstep. Some of their batches may be empty, and it may
// reorder them. A projector that does not know how engines wait for each other is asked about each.
func Slowest(ctx context.Context, p Projector, batches []model.Batch) (slowest model.Estimate, _ error) {
	together, ok := p.(peerProjector)
	if ok && len(batches) > 1 {
		busy := slices.IndexFunc(batches, func(b model.Batch) bool { return len(b) > 0 })
		batches[0], batches[busy] = batches[busy], batches[0]
		cost, builtIn := p.(*model.Cost)
		if builtIn { // which spares pricing the first batch alone
			return cost.PriceWithPeers(batches[0], batches[1:]), nil
		}
		return together.ProjectWithPeers(ctx, batches[0], batches[1:])
	}
	for _, batch := range batches {
		if len(batch) == 0 {
			continue
		}
		e, err := Ask(ctx, p, batch)
		if err != nil {
			return e, err
		}
		slowest.Seconds, slowest.Extrapolated = max(slowest.Seconds, e.Seconds), slowest.Extrapolated || e.Extrapolated
	}
	return slowest, nil
}

// A Sample is a choice of steps from one run, by their numbers, for a projector too slow to project them all.
//
// Each phase and size of batch has its share of the sample, so the sample's figures
// estimate the run's, and its steps are evenly spaced over the run. A rare phase gets more than
// its share, so weight the phases by their steps in the run.
type Sample map[int]bool

// Stratum returns a batch's phase and power of two of tokens.
func Stratum(batch model.Batch) sample.Stratum {
	totals := batch.Totals()
	return sample.Stratum{Kind: int(totals.Phase()), Size: bits.Len(uint(totals.Tokens()))}
}

// NewSample reads source to its end and chooses n of its steps, or all if it has no
// more. Give the sample to [Replay] with a second reading of the same steps.
func NewSample(ctx context.Context, source Source, n int, shares sample.Shares) (Sample, error) {
	if n < 1 {
		return nil, fmt.Errorf("a sample needs at least one step, not %d", n)
	}
	steps := sample.Sample[struct{}]{Most: max(4*n, 1<<18)} // of which only the numbers are kept
	err := Each(ctx, source, func(step *model.Step) { steps.Add(Stratum(step.Batch)) })
	return lo.SliceToMap(steps.Thin(n, shares), func(p sample.Pick[struct{}]) (int, bool) { return p.Index, true }), err
}

// askMix projects the steps that stand for a window. The estimate is that of all of them together.
func askMix(ctx context.Context, p Projector, mix []model.Repeat) (sum model.Estimate, _ error) {
	for _, r := range mix {
		e, err := Ask(ctx, p, r.Batch)
		if err != nil {
			return model.Estimate{}, err
		}
		sum.Seconds += r.Steps * e.Seconds
		sum.Extrapolated = sum.Extrapolated || e.Extrapolated
	}
	return sum, nil
}

// Decoding returns the seconds that a window's requests waited for their tokens, summed. Windows
// are judged by these, since they tell them without bias, and the engine's busy time they do not.
func (r *Result) Decoding() (projected, actual float64) {
	return r.Estimate.Seconds * float64(len(r.Step.Batch)), r.Step.Window.Decoding
}

// Level returns a projector's efficiency on a log of windows, which is all that such a log can tell of it.
func Level(ctx context.Context, source Source, p Projector) (stats.Level, error) {
	var l stats.Ratio
	err := Replay(ctx, source, p, Options{}, func(r *Result) error {
		if r.Step.Window != nil && r.Scored() {
			l.Add(r.Decoding())
		}
		return r.Err
	})
	level := l.Level()
	if err == nil && math.IsNaN(level.Efficiency) {
		err = errors.New("no window caught a request running, so the log does not show how long steps take")
	}
	return level, err
}
