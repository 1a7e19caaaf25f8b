package model

import (
	"context"
	"slices"

	"stepcheck/model/internal/cost"
)

// Lockstep reports whether the deployment's engines step together, as those of an MoE model do,
// since they share its experts. The engines of a dense model are independent.
func (d Deployment) Lockstep() bool { return d.DP > 1 && d.Model.shape.Experts.Layers > 0 }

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
