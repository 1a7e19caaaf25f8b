package model

import (
	"context"
	"errors"
	"slices"

	"stepcheck/model/internal/calibrate"
	"stepcheck/model/internal/cost"
)

// A Cost is the built-in model: it projects batches on one deployment. It is a projector,
// and is safe for concurrent use.
type Cost struct {
	deployment Deployment
	operators  *cost.Operators
	parameters cost.Parameters
	ideal      bool

	calibrated bool
	fitted     *calibrate.Extent    // nil unless calibrated on steps or benchmarks
	correction calibrate.Correction // nil unless calibrated on this deployment
}

// NewCost returns the built-in model with the defaults of the device's family.
func NewCost(d Deployment) (*Cost, error) { return newCost(d, false) }

// NewIdealCost returns a lower bound on a step's time: datasheet peaks, no overhead, and
// the fewest experts that a batch can visit. Efficiency against it means headroom.
func NewIdealCost(d Deployment) (*Cost, error) { return newCost(d, true) }

func newCost(d Deployment, ideal bool) (*Cost, error) {
	err := d.validate()
	if err != nil {
		return nil, err
	}
	plain := d.plain()
	return &Cost{deployment: d, operators: cost.New(plain, ideal), parameters: plain.Defaults(), ideal: ideal}, nil
}

// Project projects a batch. Only a batch with no tokens is an error.
func (c *Cost) Project(_ context.Context, b Batch) (Estimate, error) {
	e := c.Price(b)
	if e.Seconds == 0 {
		return e, errors.New("the batch has no tokens")
	}
	return e, nil
}

// Price is [Cost.Project] without the error: a batch with no tokens takes no time. It does not allocate.
func (c *Cost) Price(b Batch) (e Estimate) {
	var buffer cost.Buffer
	w := cost.Measure(c.operators, b, &buffer)
	if w.Tokens > 0 {
		c.estimate(&w, &e)
	}
	return e
}

func (c *Cost) time(w *cost.Work) cost.Time {
	if c.ideal {
		return c.operators.LeastTime(w)
	}
	return c.operators.Time(w, &c.parameters)
}

// estimate fills e in place: copies of it were a third of a projection's time.
func (c *Cost) estimate(w *cost.Work, e *Estimate) {
	t := c.time(w)
	if c.calibrated { // a fit may ask for more than the datasheet allows
		least := c.operators.LeastTime(w)
		t.Terms.Scale(max(c.correction.Factor(w), least.Total()/t.Total()))
	}
	terms, b := &t.Terms, &e.Breakdown
	b.Experts, b.Elementwise, b.Linear = terms[cost.Experts], terms[cost.Other], terms[cost.GEMM]+terms[cost.Experts]+terms[cost.Other]
	b.Attention, b.Head, b.Communication, b.Overhead = terms[cost.Attention], terms[cost.Head], terms[cost.Communication], terms[cost.Host]
	e.Seconds, e.FLOPs, e.Bytes, e.Bound = b.Total(), t.FLOPs, t.Bytes, boundOf(&t)
	e.Extrapolated = c.fitted != nil && !c.fitted.Holds(w)
}

// FrontEnd is the seconds from a client's sending a prompt to its reaching the engine's queue, which are part
// of TTFT and of no step. The API server is busy with it for the first part, in which other prompts wait.
func (c *Cost) FrontEnd(promptTokens int) (busy, delay float64) {
	if c.ideal {
		return 0, 0
	}
	return c.parameters.FrontEnd(float64(promptTokens))
}

// boundOf counts the kernels' fixed times with the host's.
func boundOf(t *cost.Time) Bound {
	communication := t.Terms[cost.Communication]
	switch max(t.MemoryBound, t.ComputeBound, communication, t.Total()-t.MemoryBound-t.ComputeBound-communication) {
	case t.MemoryBound:
		return BoundMemory
	case t.ComputeBound:
		return BoundCompute
	case communication:
		return BoundCommunication
	}
	return BoundOverhead
}

// Lockstep reports whether the deployment's engines step together, as those of an MoE model do,
// since they share its experts. The engines of a dense model are independent.
func (d Deployment) Lockstep() bool { return d.DP > 1 && d.Model.HasExperts() }

// ProjectWithPeers projects the step of engines in lockstep, which ends when the slowest is done.
// peers has the other engines' batches: an idle engine's is empty, and those that it leaves out are taken
// to be like the ones given. Where engines are independent, it is [Cost.Project].
func (c *Cost) ProjectWithPeers(ctx context.Context, b Batch, peers []Batch) (Estimate, error) {
	alone, err := c.Project(ctx, b)
	if err != nil || len(peers) == 0 || !c.deployment.Lockstep() {
		return alone, err
	}
	e := c.PriceWithPeers(b, peers)
	e.Wait = max(0, e.Seconds-alone.Seconds)
	return e, nil
}

// PriceWithPeers is [Cost.ProjectWithPeers] for engines in lockstep, without the error and the Wait.
func (c *Cost) PriceWithPeers(b Batch, peers []Batch) (e Estimate) {
	var buffer cost.Buffer
	c.priceSlowest(b, peers, &buffer, &e)
	return e
}

// slowest returns the work of the engine that a step waits for. It may point into the buffer.
func (c *Cost) slowest(b Batch, peers []Batch, buffer *cost.Buffer) cost.Work {
	if len(peers) == 0 || !c.deployment.Lockstep() {
		return cost.Measure(c.operators, b, buffer)
	}
	b, pool := c.priceSlowest(b, peers, buffer, new(Estimate))
	w := cost.Measure(c.operators, b, buffer)
	w.Pool = pool
	return w
}

// priceSlowest fills e for the slowest of the batches, and returns that one. It prices none that
// another matches in tokens and in context, for its prompts and in all.
func (c *Cost) priceSlowest(b Batch, peers []Batch, buffer *cost.Buffer, e *Estimate) (slowest Batch, _ cost.Pool) {
	type contender struct {
		Totals
		batch Batch
	}
	covers := func(a, b *contender) bool {
		return a.Tokens() >= b.Tokens() && a.Context() >= b.Context() && a.PrefillTokens >= b.PrefillTokens && a.PrefillContext >= b.PrefillContext
	}
	contenders := append(make([]contender, 0, 8), contender{b.Totals(), b})
	sum := contenders[0].Tokens()
	most := sum
	for _, peer := range peers {
		next := contender{peer.Totals(), peer}
		sum, most = sum+max(1, next.Tokens()), max(most, next.Tokens()) // an idle engine runs a dummy token
		if !slices.ContainsFunc(contenders, func(other contender) bool { return covers(&other, &next) }) {
			contenders = append(slices.DeleteFunc(contenders, func(other contender) bool { return covers(&next, &other) }), next)
		}
	}
	pool := cost.Pool{Mean: float64(sum) / float64(1+len(peers)), Most: float64(most)}
	for _, next := range contenders {
		w := cost.Measure(c.operators, next.batch, buffer)
		w.Pool = pool
		var own Estimate
		c.estimate(&w, &own)
		if slowest == nil || own.Seconds > e.Seconds {
			slowest, *e = next.batch, own
		}
	}
	return slowest, pool
}
