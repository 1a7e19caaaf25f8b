package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/human"
)

// A change is one way in which a model may be wrong. With a value for each of its columns, it adds
// the sum of value * seconds to a step's time.
type change struct {
	term    string // the model's, or the name of a role that it lacks
	role    role
	columns []*column
	odds    float64 // that a model has this fault, before any log is seen

	members   []string // if not nil, it rescales all these terms, and term is the largest
	growsWith string   // as in JSON
	part      *part    // if not nil, this is added; otherwise 1 + a value multiplies the term
	sound     bool     // it is only the small error that any term has
}

// A column is one unknown of a change.
type column struct {
	seconds func(*point) float64
	place   string // where its factor holds, as in "at 8 tokens"; empty for everywhere

	shares []float64  // of each sampled step's actual time
	means  [2]float64 // its part in the mean step's seconds: that of decode steps, and that of the rest
	usual  float64    // the size of a value; for a fault, a generous one
	index  int        // among all columns
}

// An axis is a quantity along which a term's error may vary.
type axis struct {
	name  string // as in JSON
	place string // the format of a place on it
	of    func(*point) float64
}

var axes = []axis{
	{"tokens", "at %s tokens", (*point).tokens},
	{"context", "at %s tokens of context", func(p *point) float64 { return float64(p.totals.Context() + 1) }},
	{"requests", "at %s requests", func(p *point) float64 { return float64(p.totals.Requests()) }},
	{"tp", "at TP %s", (*point).tp},
}

// A part is work that takes time on real hardware, and that a model may lack.
type part struct {
	role      role
	odds      float64 // that the role's term lacks it; ten times as much that a model lacks both
	growsWith string  // as in JSON; empty if it is fixed
	words     string  // follows "time that"
	amount    func(*point) float64
}

// ridgeTokens is about the batch at which a GPU's matrix products become bound by compute.
const ridgeTokens = 200

const perCall = "every call takes, whatever its size"

var parts = []part{
	{roleKVRead, 0.02, "context", "grows with the decodes' context", func(p *point) float64 { return float64(p.totals.DecodeContext) / p.tp() }},
	{rolePrefillAttention, 0.02, "prefill_context", "grows with the prefills' tokens times their context", func(p *point) float64 { return p.pairs / p.tp() }},
	{roleCommunication, 0.03, "tp", "grows with the tokens and with TP", func(p *point) float64 { return p.tokens() * (1 - 1/p.tp()) }},
	{roleLinear, 0.01, "tokens", "grows with the tokens", func(p *point) float64 { return p.tokens() / p.tp() }},
	{roleLinear, 0.01, "tokens", "grows with the tokens of a large batch", func(p *point) float64 { return max(0, p.tokens()-ridgeTokens) / p.tp() }},
	{roleHost, 0.03, "", "is the same in every step", func(*point) float64 { return 1 }},
	{roleHost, 0.01, "requests", "grows with the requests", func(p *point) float64 { return float64(p.totals.Requests()) }},
	{roleCommunication, 0.03, "", perCall, func(p *point) float64 { return min(1, p.tp()-1) }},
	{roleCommunication, 0.01, "tp", "grows with TP alone", func(p *point) float64 { return math.Log2(p.tp()) }},
	{roleLinear, 0.01, "", perCall, func(*point) float64 { return 1 }},
	{roleKVRead, 0.01, "", perCall, func(p *point) float64 { return float64(min(1, p.totals.DecodeTokens)) }},
}

// The odds of each kind of fault. Of two readings that fit alike, the more usual one wins.
const (
	oddsOfScale       = 0.1
	oddsOfDeployments = 0.02 // a factor for each
	oddsOfShape       = 0.005
)

// A sound term is off by about so much, unless that would move a step by more than usualStepError.
const usualTermError, usualStepError = 0.15, 0.03

// changes returns all the ways in which the model may be wrong, and each term's change if it is sound.
func (e *evidence) changes() (all []*change) {
	for _, term := range e.terms {
		own := func(p *point) float64 { return p.seconds(term) }
		scale := change{term: term, role: e.roles[term], odds: oddsOfScale, columns: []*column{{seconds: own}}}
		sound := change{term: term, role: scale.role, odds: 1, columns: []*column{{seconds: own}}, sound: true}
		all = append(all, &sound, &scale, e.byDeployment(scale))
		for _, a := range axes {
			if !e.onlyTotal() || a.name == "tp" { // along the others, a part says more about a total
				all = append(all, e.along(scale, a))
			}
		}
	}
	for _, members := range append(lo.PartitionBy(e.terms, func(term string) role { return e.roles[term].broad() }), e.terms) {
		all = append(all, e.jointly(members))
	}
	for i := range parts {
		all = append(all, e.adding(&parts[i]))
		if parts[i].growsWith == "requests" { // few models have all that a request costs
			little := e.adding(&parts[i])
			little.sound = true
			all = append(all, little)
		}
	}
	return lo.Filter(lo.Compact(all), func(c *change, _ int) bool {
		c.columns = lo.Filter(c.columns, func(col *column, _ int) bool { return e.measure(col, c.sound) })
		return len(c.columns) > 1 || len(c.columns) == 1 && c.columns[0].place == ""
	})
}

// measure fills in a column's sizes, and reports whether any step has it.
func (e *evidence) measure(col *column, sound bool) bool {
	col.shares, col.means = e.shares(col.seconds), e.means(col.seconds)
	size := floats.Norm(col.shares, 2) / math.Sqrt(float64(len(col.shares)))
	col.usual = max(2, 0.3/size)
	if sound {
		col.usual = min(usualTermError, usualStepError/size)
	}
	return size > 0
}

func (e *evidence) means(seconds func(*point) float64) [2]float64 {
	return [2]float64{e.mean(only(seconds, isDecode)), e.mean(only(seconds, hasPrefill))}
}

func isDecode(p *point) bool   { return p.totals.Phase() == model.Decode }
func hasPrefill(p *point) bool { return !isDecode(p) }

// only returns f for the steps that keep accepts, and 0 for the others.
func only(f func(*point) float64, keep func(*point) bool) func(*point) float64 {
	return func(p *point) float64 {
		if !keep(p) {
			return 0
		}
		return f(p)
	}
}

func among(runs []*Run) func(*point) bool {
	return func(p *point) bool { return slices.Contains(runs, p.run) }
}

// along returns c with a factor at each end of an axis, and in the middle of a long one, joined by
// straight lines on a log scale. It is nil if the steps hardly vary along the axis.
func (e *evidence) along(c change, a axis) *change {
	place := only(a.of, func(p *point) bool { return p.seconds(c.term) != 0 })
	low, high, last := e.quantile(0.05, place), e.quantile(0.95, place), 1.0
	if high <= 0 || high < 2*low {
		return nil
	}
	if high >= 16*low {
		last = 2
	}
	c.columns, c.odds, c.growsWith = nil, oddsOfShape, a.name
	for k := range int(last) + 1 {
		knot := math.Round(low * math.Pow(high/low, float64(k)/last))
		c.columns = append(c.columns, &column{place: fmt.Sprintf(a.place, human.Count(int(knot))), seconds: func(p *point) float64 {
			way := min(max(math.Log(a.of(p)/low)/math.Log(high/low), 0), 1)
			return p.seconds(c.term) * max(0, 1-math.Abs(way*last-float64(k)))
		}})
	}
	return &c
}

// jointly returns the change that rescales several terms alike, as one wrong efficiency does; nil for one term.
func (e *evidence) jointly(members []string) *change {
	members = lo.Filter(members, func(term string, _ int) bool { return e.size(term) > 0 })
	slices.SortStableFunc(members, func(a, b string) int { return cmp.Compare(e.size(b), e.size(a)) })
	if len(members) < 2 {
		return nil
	}
	sum := func(p *point) float64 { return lo.SumBy(members, p.seconds) }
	// It is the less usual, the more the largest term could explain alone.
	odds := oddsOfScale * (1 - e.size(members[0])/e.mean(sum))
	return &change{term: members[0], members: members, odds: odds, columns: []*column{{seconds: sum}}}
}

// byDeployment returns c with a factor for each deployment.
func (e *evidence) byDeployment(c change) *change {
	own := c.columns[0].seconds
	c.columns, c.odds, c.growsWith = nil, oddsOfDeployments, "deployment"
	for _, runs := range e.deployments() {
		place := "in " + runs[0].Log.Name
		if len(runs) > 1 {
			place += " and its like"
		}
		c.columns = append(c.columns, &column{seconds: only(own, among(runs)), place: place})
	}
	return &c
}

// adding returns the change that adds a part, at a rate of its own for each deployment.
// A model that gives only a total may also have too much of it.
func (e *evidence) adding(part *part) *change {
	own := e.termFor(part.role)
	c := &change{term: cmp.Or(own, string(part.role)), role: part.role, part: part, growsWith: part.growsWith, odds: part.odds}
	if e.size(own) == 0 {
		c.odds *= 10
	}
	if e.onlyTotal() {
		c.term = totalTerm
	}
	for _, runs := range e.deployments() {
		// A value of 1 adds about a step's time.
		amount := only(part.amount, among(runs))
		unit := floats.Norm(e.shares(amount), 2) / math.Sqrt(float64(len(e.where(among(runs)).points)))
		if unit > 0 {
			c.columns = append(c.columns, &column{seconds: func(p *point) float64 { return amount(p) / unit }})
		}
	}
	return c
}

// excludes reports whether two changes cannot be in one reading: a term has one factor at most.
func (c *change) excludes(other *change) bool {
	if c.sound && other.members != nil { // terms that share a factor still differ a little
		return false
	}
	return other == c || c.rescales(other.term) && other.part == nil || other.rescales(c.term) && c.part == nil
}

func (c *change) rescales(term string) bool {
	return c.part == nil && (c.term == term || slices.Contains(c.members, term))
}

// plausibility returns the log density of a fault's values, before any log is seen. A factor is
// about as likely to be 2 as a half, and a part that is missing is some tenths of a step.
func (c *change) plausibility(values []float64) (sum float64) {
	const factorSpread, usualPart, partSpread = 1.2, 0.15, 1.2 // the spreads are of logarithms
	for _, v := range values {
		switch {
		case c.part == nil:
			sum += logNormal(1+v, 1, factorSpread)
		case c.term == totalTerm:
			sum += logNormal(math.Abs(v), usualPart, partSpread)
		default:
			sum += logNormal(v, usualPart, partSpread)
		}
	}
	return sum
}

// logNormal and normal return log densities, less the same constant.
func logNormal(x, median, spread float64) float64 {
	if x <= 0 {
		return math.Inf(-1)
	}
	return normal(math.Log(x/median), spread) - math.Log(x)
}

func normal(x, spread float64) float64 { return -x*x/(2*spread*spread) - math.Log(spread) }

// A correction is some changes with their values.
type correction struct {
	changes []*change
	values  []float64 // for the changes' columns, in order
}

// each yields the changes, each with its values.
func (c correction) each(yield func(*change, []float64) bool) {
	values := c.values
	for _, change := range c.changes {
		if !yield(change, values[:len(change.columns)]) {
			return
		}
		values = values[len(change.columns):]
	}
}

// only returns the part of the correction that keep accepts.
func (c correction) only(keep func(*change) bool) (kept correction) {
	for change, values := range c.each {
		if keep(change) {
			kept.changes, kept.values = append(kept.changes, change), append(kept.values, values...)
		}
	}
	return kept
}

// term returns a term's corrected time in a step; the total is a term too.
func (c correction) term(term string, p *point) float64 {
	seconds := p.seconds(term)
	for change, values := range c.each {
		if slices.Contains(change.members, term) {
			seconds += values[0] * p.seconds(term)
		} else if change.term == term || term == totalTerm {
			for j, col := range change.columns {
				seconds += values[j] * col.seconds(p)
			}
		}
	}
	return seconds
}

func (c correction) project(p *point) float64 { return c.term(totalTerm, p) }

// joint returns the share by which the correction raises a term together with others.
func (c correction) joint(term string) float64 {
	for change, values := range c.each {
		if slices.Contains(change.members, term) {
			return values[0]
		}
	}
	return 0
}

// added returns what the changes that keep accepts add to the mean step, as in column.means. Joint ones are left out.
func (c correction) added(keep func(*change) bool) (means [2]float64) {
	for change, values := range c.each {
		for j, col := range change.columns {
			if change.members == nil && keep(change) {
				means[0] += values[j] * col.means[0]
				means[1] += values[j] * col.means[1]
			}
		}
	}
	return means
}
