package diagnose

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model"
)

// Terms that are not the model's own.
const (
	totalTerm = "total" // the only term of a model that names none
	otherTerm = "other" // what the model's terms leave of its total
)

// A point is a step of one of the runs.
type point struct {
	Step
	run    *Run
	totals model.Totals
	terms  map[string]float64
	block  int // of the run's time
}

func pointsOf(runs []*Run) (points []*point) {
	for _, run := range runs {
		for i, s := range run.Steps {
			points = append(points, &point{s, run, s.Batch.Totals(), maps.Collect(s.Estimate.Terms()), i * blocks / max(len(run.Steps), blocks)})
		}
	}
	return points
}

func (p *point) tp() float64       { return float64(cmp.Or(p.run.Log.Spec.TP, 1)) }
func (p *point) tokens() float64   { return float64(p.totals.Tokens()) }
func (p *point) requests() float64 { return float64(p.totals.Requests()) }

// pairs counts those of a prefill's query and a key that it attends to.
func (p *point) pairs() (pairs float64) {
	for _, r := range p.Batch {
		if !r.Decoding {
			pairs += float64(r.Tokens) * (float64(r.Context) + float64(r.Tokens+1)/2)
		}
	}
	return pairs
}

// A series has a number for each point. A mask is one of 1 for some points, and 0 for the others.
type series []float64

func (s series) plus(factor float64, other series) series {
	return floats.AddScaledTo(make(series, len(s)), s, factor, other)
}

func (s series) times(other series) series { return floats.MulTo(make(series, len(s)), s, other) }
func (s series) over(other series) series  { return floats.DivTo(make(series, len(s)), s, other) }
func (s series) scaled(by float64) series  { return floats.ScaleTo(make(series, len(s)), by, s) }
func (s series) rms() float64              { return floats.Norm(s, 2) / math.Sqrt(float64(len(s))) }

// quantile is that of the positive numbers, and 0 if there is none.
func (s series) quantile(q float64) float64 {
	values := slices.Sorted(slices.Values(lo.Filter(s, func(v float64, _ int) bool { return v > 0 })))
	return lo.NthOr(values, int(q*float64(len(values)-1)+0.5), 0)
}

// likeness is 1 for two series that are in proportion, and 0 for two that have nothing in common.
func (s series) likeness(other series) float64 {
	return math.Abs(floats.Dot(s, other)) / (floats.Norm(s, 2) * floats.Norm(other, 2))
}

// evidence is the steps of all the runs.
type evidence struct {
	runs   []*Run
	points []*point
	terms  []string // the model's, which add up to totalTerm

	weights, actual series
	phases          [2]series // masks: of the decode steps, and of the rest
}

func newEvidence(runs []*Run, points []*point, terms []string) *evidence {
	e := &evidence{runs: runs, points: points, terms: terms}
	e.weights = e.each(func(p *point) float64 { return p.run.Weight(p.Step) })
	e.actual = e.each(func(p *point) float64 { return p.Seconds })
	e.phases[0] = e.where(func(p *point) bool { return p.totals.Phase() == model.Decode })
	e.phases[1] = e.everywhere().plus(-1, e.phases[0])
	return e
}

func (e *evidence) each(f func(*point) float64) series {
	return lo.Map(e.points, func(p *point, _ int) float64 { return f(p) })
}

func (e *evidence) where(keep func(*point) bool) series {
	return e.each(func(p *point) float64 { return oneIf(keep(p)) })
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

func (e *evidence) everywhere() series { return slices.Repeat(series{1}, len(e.points)) }

// seconds returns the model's time for some terms together.
func (e *evidence) seconds(terms ...string) series {
	if slices.Contains(terms, totalTerm) {
		return e.each(func(p *point) float64 { return p.Estimate.Seconds })
	}
	return e.each(func(p *point) float64 { return lo.SumBy(terms, func(term string) float64 { return p.terms[term] }) })
}

// mean returns the mean over the logs' steps, as the sample estimates it.
func (e *evidence) mean(s series) float64 { return stat.Mean(s, e.weights) }

// size returns a term's seconds in the mean step.
func (e *evidence) size(term string) float64 { return e.mean(e.seconds(term)) }

func (e *evidence) largestFirst(terms []string) []string {
	return slices.SortedStableFunc(slices.Values(terms), func(a, b string) int { return cmp.Compare(e.size(b), e.size(a)) })
}

// errors returns each step's error, in percent, under a correction.
func (e *evidence) errors(c correction) series {
	return e.corrected(totalTerm, c).plus(-1, e.actual).over(e.actual).scaled(100)
}

func (e *evidence) mape(c correction) float64 {
	return e.mean(lo.Map(e.errors(c), func(pct float64, _ int) float64 { return math.Abs(pct) }))
}

// within returns the evidence with no weight on the steps outside a mask. Its means are NaN if there are none inside.
func (e *evidence) within(mask series) *evidence {
	part := *e
	part.weights = e.weights.times(mask)
	return &part
}

// A change is one way in which a model may be wrong.
type change struct {
	terms     []string // that it rescales alike, the largest first; or the one that it adds to, which the model may lack
	lacks     string   // if it adds time, what time that is, in words that follow "time that"
	growsWith string   // as in JSON
	columns   []*column

	role  role
	odds  float64 // that a model has this fault, before any log is seen
	sound bool    // it is only the small error that any term has
}

// A column is one unknown of a change, which adds its value times the column's seconds to each step.
type column struct {
	*change
	seconds series
	place

	usual float64 // the size of a value; for a fault, a generous one
	index int     // among all columns
}

// A place is some of the steps, with a weight on each.
type place struct {
	name    string // as in "at TP 8"; empty for everywhere
	weights series
}

// in returns the change with a column for each place that has any of the seconds.
func (c change) in(seconds series, places ...place) *change {
	for _, p := range places {
		there := seconds.times(p.weights)
		if there.rms() > 0 {
			c.columns = append(c.columns, &column{change: &c, seconds: there, place: p})
		}
	}
	return &c
}

// addsTo returns what a value of 1 adds to a term in each step; the total is a term too.
func (e *evidence) addsTo(term string, col *column) series {
	switch {
	case term == totalTerm || slices.Equal(col.terms, []string{term}):
		return col.seconds
	case slices.Contains(col.terms, term):
		return e.seconds(term)
	}
	return make(series, len(e.points))
}

// A correction is the columns of some changes, with their values.
type correction []value

type value struct {
	*column
	x float64
}

func (c correction) of(one *change) correction {
	return lo.Filter(c, func(v value, _ int) bool { return v.change == one })
}

// corrected returns a term's time in each step under a correction.
func (e *evidence) corrected(term string, c correction) series {
	seconds := e.seconds(term)
	for _, v := range c {
		floats.AddScaled(seconds, v.x, e.addsTo(term, v.column))
	}
	return seconds
}

// added returns what a correction adds to each step.
func (e *evidence) added(c correction) series {
	return e.corrected(totalTerm, c).plus(-1, e.seconds(totalTerm))
}
