package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

// A change is one way in which a model may be wrong. With fitted values x, it adds the sum of
// x[j] * columns[j] to a step's time.
type change struct {
	term    string // the model's, or the name of a role that it lacks
	role    role
	columns []func(*point) float64 // in seconds
	shares  [][]float64            // the columns, as shares of each sampled step's actual time
	least   float64                // of each value

	// cost is how much evidence it takes to believe the change; rescaling a term takes 1.
	cost float64

	growsWith string   // as in JSON
	places    []string // if not nil, the term has a factor for each column, which holds there: "at 8 tokens"
	part      *part    // if not nil, this is added
}

func (c *change) rescales() bool { return c.part == nil }

func (c *change) isPlain(term string) bool { return c.term == term && c.part == nil && c.places == nil }

// An axis is a quantity along which a term's error may vary.
type axis struct {
	name  string // as in JSON
	place string // the format of a place on it
	of    func(*point) float64
}

var (
	tpAxis     = axis{"tp", "at TP %s", (*point).tp}
	tokensAxis = axis{"tokens", "at %s tokens", func(p *point) float64 { return float64(p.totals.Tokens()) }}
	axes       = []axis{
		tokensAxis,
		{"context", "at %s tokens of context", func(p *point) float64 { return float64(p.totals.Context() + 1) }},
		{"requests", "at %s requests", func(p *point) float64 { return float64(p.totals.Requests()) }},
		tpAxis,
	}
)

// A part is work that takes time on real hardware, and that a model may lack.
type part struct {
	role      role
	growsWith string // as in JSON; empty if it is fixed
	words     string // follows "time that"
	amount    func(*point) float64
}

// ridgeTokens is about the batch at which a GPU's matrix products become bound by compute.
const ridgeTokens = 200

var parts = []part{
	{roleKVRead, "context", "grows with the decodes' context", func(p *point) float64 { return float64(p.totals.DecodeContext) / p.tp() }},
	{rolePrefillAttention, "prefill_context", "grows with the prefills' tokens times their context", func(p *point) float64 { return p.pairs / p.tp() }},
	{roleCommunication, "tp", "grows with the tokens and with TP", func(p *point) float64 { return float64(p.totals.Tokens()) * (1 - 1/p.tp()) }},
	{roleLinear, "tokens", "grows with the tokens", func(p *point) float64 { return float64(p.totals.Tokens()) / p.tp() }},
	{roleLinear, "tokens", "grows with the tokens of a large batch", func(p *point) float64 { return float64(max(0, p.totals.Tokens()-ridgeTokens)) / p.tp() }},
	{roleHost, "", "is the same in every step", func(*point) float64 { return 1 }},
	{roleHost, "requests", "grows with the requests", func(p *point) float64 { return float64(p.totals.Requests()) }},
	{roleCommunication, "tp", "grows with TP alone", func(p *point) float64 { return math.Log2(p.tp()) }},
}

// What it takes to believe each kind of change. Of two that fit alike, the plainer one wins.
const (
	costOfRescaling   = 1.0
	costOfMissingTerm = 0.95 // nearly every step has each kind of work
	costOfAllTerms    = 1.2
	costOfMissingPart = 1.25 // of a term that the model has
	costOfDeployments = 1.5  // a factor for each
	costOfShape       = 1.9
)

// leastScale keeps a rescaled term positive: a factor is at most 100.
const leastScale = -0.99

// changes returns all the ways in which the model may be wrong.
func (e *evidence) changes() []*change {
	all := []*change{e.rescaling(totalTerm, lo.Ternary(e.terms == nil, costOfRescaling, costOfAllTerms)), e.reshaping(totalTerm, &tpAxis), e.byDeployment(totalTerm)}
	for _, term := range e.terms {
		all = append(all, e.rescaling(term, costOfRescaling), e.byDeployment(term))
		for i := range axes {
			all = append(all, e.reshaping(term, &axes[i]))
		}
	}
	for i := range parts {
		all = append(all, e.adding(&parts[i]))
	}
	all = lo.Compact(all)
	for _, c := range all {
		for _, seconds := range c.columns {
			c.shares = append(c.shares, e.column(func(p *point) float64 { return seconds(p) / p.Seconds }))
		}
	}
	return lo.Filter(all, func(c *change, _ int) bool { return lo.Sum(slices.Concat(c.shares...)) != 0 })
}

func (e *evidence) rescaling(term string, cost float64) *change {
	column := func(p *point) float64 { return p.seconds(term) }
	return &change{term: term, role: e.roles[term], columns: []func(*point) float64{column}, least: leastScale, cost: cost}
}

// reshaping returns the change whose factor varies along an axis. It is nil if the steps hardly do.
func (e *evidence) reshaping(term string, a *axis) *change {
	knots := e.knots(func(p *point) float64 { return lo.Ternary(p.seconds(term) != 0, a.of(p), 0) })
	if len(knots) == 1 {
		return nil
	}
	c := &change{term: term, role: e.roles[term], least: leastScale, cost: costOfShape, growsWith: a.name}
	for k, knot := range knots {
		c.places = append(c.places, fmt.Sprintf(a.place, human.Count(int(knot))))
		c.columns = append(c.columns, func(p *point) float64 { return p.seconds(term) * knots.weight(k, a.of(p)) })
	}
	return c
}

// byDeployment returns the change with a factor for each deployment that has the term, or nil unless several do.
func (e *evidence) byDeployment(term string) *change {
	c := &change{term: term, role: e.roles[term], least: leastScale, cost: costOfDeployments, growsWith: "deployment"}
	for _, runs := range e.deployments() {
		column := func(p *point) float64 { return lo.Ternary(slices.Contains(runs, p.run), p.seconds(term), 0) }
		if e.mean(column) != 0 {
			c.columns = append(c.columns, column)
			c.places = append(c.places, "in "+runs[0].Log.Name+lo.Ternary(len(runs) > 1, " and its like", ""))
		}
	}
	return lo.Ternary(len(c.columns) > 1, c, nil)
}

// adding returns the change that adds a part, at a rate of its own for each deployment.
// A model that gives only a total may also have too much of it.
func (e *evidence) adding(part *part) *change {
	own := e.termFor(part.role)
	c := &change{term: cmp.Or(own, string(part.role)), role: part.role, part: part, growsWith: part.growsWith, cost: lo.Ternary(e.size(own) == 0, costOfMissingTerm, costOfMissingPart)}
	if e.terms == nil {
		c.term, c.least = totalTerm, math.Inf(-1)
		c.cost = lo.Ternary(part.role == roleCommunication, costOfMissingPart, costOfMissingTerm) // at one TP size, blame the batch
	}
	for _, runs := range e.deployments() {
		amount := func(p *point) float64 { return lo.Ternary(slices.Contains(runs, p.run), part.amount(p), 0) }
		// The unit is about a step's time, so that all values are of a size.
		usual := e.mean(func(p *point) float64 { return amount(p) / p.Seconds })
		if usual > 0 {
			c.columns = append(c.columns, func(p *point) float64 { return amount(p) / usual })
		}
	}
	return c
}

// knots are places on an axis, evenly spaced on a log scale. A value at each makes a curve of straight lines.
type knots []float64

// knots returns the low end, the middle and the high end of the steps' places, or fewer if they are close.
func (e *evidence) knots(place func(*point) float64) knots {
	low, high := e.quantile(0.05, place), e.quantile(0.95, place)
	switch {
	case high <= 0 || high < 2*low:
		return knots{low}
	case high < 16*low:
		return knots{low, high}
	}
	return knots{low, math.Round(math.Sqrt(low * high)), high}
}

// weight returns the part that knot k has in the curve at a place.
func (all knots) weight(k int, place float64) float64 {
	last := len(all) - 1
	if last == 0 {
		return 1
	}
	along := min(max(math.Log(place/all[0])/math.Log(all[last]/all[0]), 0), 1)
	return max(0, 1-math.Abs(along*float64(last)-float64(k)))
}

// A correction is some changes with their values.
type correction struct {
	changes []*change
	values  []float64 // for the changes' columns, in order
}

// added yields each change, and the seconds that it adds to a step.
func (c correction) added(p *point) func(yield func(*change, float64) bool) {
	return func(yield func(*change, float64) bool) {
		values := c.values
		for _, change := range c.changes {
			seconds := 0.0
			for j, column := range change.columns {
				seconds += values[j] * column(p)
			}
			values = values[len(change.columns):]
			if !yield(change, seconds*c.reach(change, p)) {
				return
			}
		}
	}
}

// reach is the share of a change's columns that counts in a step. Rescaling the total leaves
// alone the terms that have a factor of their own.
func (c correction) reach(of *change, p *point) float64 {
	share := 1.0
	for _, other := range c.changes {
		if of.term == totalTerm && of.rescales() && other.term != totalTerm && other.rescales() {
			share -= p.seconds(other.term) / p.Estimate.Seconds
		}
	}
	return share
}

// project returns the corrected time of a step.
func (c correction) project(p *point) float64 {
	seconds := p.Estimate.Seconds
	for _, added := range c.added(p) {
		seconds += added
	}
	return seconds
}

// term returns a term's corrected time in a step.
func (c correction) term(term string, p *point) float64 {
	seconds := p.seconds(term)
	hasFactor := slices.ContainsFunc(c.changes, func(other *change) bool { return other.term == term && other.rescales() })
	for change, added := range c.added(p) {
		switch {
		case change.term == term:
			seconds += added
		case change.term == totalTerm && !hasFactor && added != 0:
			seconds += added * p.seconds(term) / (p.Estimate.Seconds * c.reach(change, p))
		}
	}
	return seconds
}

func (c correction) valuesOf(of *change) []float64 {
	before := c.changes[:slices.Index(c.changes, of)]
	return c.values[width(before):][:len(of.columns)]
}

// width returns how many values some changes have.
func width(changes []*change) int {
	return lo.SumBy(changes, func(c *change) int { return len(c.columns) })
}

// only returns the correction with zeros for the changes that keep refuses.
func (c correction) only(keep func(*change) bool) correction {
	kept := correction{c.changes, slices.Clone(c.values)}
	for _, change := range c.changes {
		if !keep(change) {
			clear(kept.valuesOf(change))
		}
	}
	return kept
}

func (c correction) cost() float64 {
	return lo.SumBy(c.changes, func(change *change) float64 { return change.cost })
}
