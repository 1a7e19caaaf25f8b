package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
)

// A role is the part of a step that a term stands for. A term that the model lacks gets its role's name.
type role string

const (
	roleUnknown          role = ""
	roleCommunication    role = "all_reduce"
	rolePrefillAttention role = "prefill_attention"
	roleKVRead           role = "kv_read"
	roleAttention        role = "attention" // both of those
	roleHost             role = "host"
	roleLinear           role = "gemm"
)

var (
	prefillName = regexp.MustCompile(`(?i)(prefill|prompt|context|ctx).*att|att.*(prefill|prompt|flop|compute)`)
	decodeName  = regexp.MustCompile(`(?i)kv|cache|(decode|gen).*att|att.*(decode|mem)`)
)

// roleOf goes by a term's name, and failing that by what the term grows with.
func (e *evidence) roleOf(term string) role {
	classes, unnamed := projector.TermMap{}.Classes(term)
	switch {
	case term == totalTerm:
		return roleUnknown
	case unnamed != nil:
	case len(classes) == 0:
		return roleHost
	case classes[0] == model.Communication:
		return roleCommunication
	case classes[0] != model.Attention:
		return roleLinear
	case prefillName.MatchString(term):
		return rolePrefillAttention
	case decodeName.MatchString(term):
		return roleKVRead
	default:
		return roleAttention
	}
	own := e.seconds(term)
	if 3*e.mean(own) > e.size(totalTerm) && own.quantile(0.05) > own.quantile(0.5)/2 {
		return roleLinear // reading the weights is a large part of even the smallest step
	}
	like, _ := lo.Find(parts, func(p part) bool { return own.over(e.actual).likeness(e.each(p.amount).over(e.actual)) > alike })
	return like.role
}

// broad returns the role among those that the built-in model's breakdown tells apart.
func (r role) broad() role {
	if r == roleKVRead || r == rolePrefillAttention {
		return roleAttention
	}
	return r
}

// A part is work that takes time on real hardware, and that a model may lack.
type part struct {
	role             role
	odds             float64 // that the role's term lacks it; ten times as much that a model lacks both
	growsWith, words string  // as in a change
	amount           func(*point) float64
}

// ridgeTokens is about the batch at which a GPU's matrix products become bound by compute.
const ridgeTokens = 200

const perCall = "every call takes, whatever its size"

var parts = []part{
	{roleKVRead, 0.02, "context", "grows with the decodes' context", func(p *point) float64 { return float64(p.totals.DecodeContext) / p.tp() }},
	{rolePrefillAttention, 0.02, "prefill_context", "grows with the prefills' tokens times their context", func(p *point) float64 { return p.pairs() / p.tp() }},
	{roleCommunication, 0.03, "tp", "grows with the tokens and with TP", func(p *point) float64 { return p.tokens() * (1 - 1/p.tp()) }},
	{roleLinear, 0.01, "tokens", "grows with the tokens", func(p *point) float64 { return p.tokens() / p.tp() }},
	{roleLinear, 0.01, "tokens", "grows with the tokens of a large batch", func(p *point) float64 { return max(0, p.tokens()-ridgeTokens) / p.tp() }},
	{roleHost, 0.03, "", "is the same in every step", func(*point) float64 { return 1 }},
	{roleHost, 0.01, "requests", "grows with the requests", (*point).requests},
	{roleCommunication, 0.03, "", perCall, func(p *point) float64 { return min(1, p.tp()-1) }},
	{roleCommunication, 0.01, "tp", "grows with TP alone", func(p *point) float64 { return math.Log2(p.tp()) }},
	{roleLinear, 0.01, "", perCall, func(*point) float64 { return 1 }},
	{roleKVRead, 0.01, "", perCall, func(p *point) float64 { return float64(min(1, p.totals.DecodeTokens)) }},
}

// An axis is a quantity of a batch, along which a term's error may vary.
type axis struct {
	name, unit string // the name is as in JSON
	of         func(*point) float64
}

var axes = []axis{
	{"tokens", "tokens", (*point).tokens},
	{"context", "tokens of context", func(p *point) float64 { return float64(p.totals.Context() + 1) }},
	{"requests", "requests", (*point).requests},
}

// The odds of each kind of fault. Of two readings that fit alike, the more usual one wins.
const (
	oddsOfScale       = 0.1
	oddsOfDeployments = 0.02 // a factor for each
	oddsOfShape       = 0.002
)

// changes returns all the ways in which the model may be wrong, and each term's change if it is sound.
func (e *evidence) changes(roles map[string]role) (all []*change) {
	whole, deployments := place{"", e.everywhere()}, e.deployments()
	for _, term := range e.terms {
		own, terms := e.seconds(term), []string{term}
		varied := func(odds float64, growsWith string, places []place) {
			c := change{terms: terms, role: roles[term], odds: odds, growsWith: growsWith}.in(own, places...)
			if len(c.columns) > 1 {
				all = append(all, c)
			}
		}
		all = append(all, change{terms: terms, sound: true}.in(own, whole), change{terms: terms, role: roles[term], odds: oddsOfScale}.in(own, whole))
		varied(oddsOfDeployments, "deployment", deployments)
		varied(oddsOfShape, "tp", e.places(func(p *point) string { return fmt.Sprint("at TP ", p.tp()) }))
		for _, a := range axes {
			if term != totalTerm { // of which a part says more
				varied(oddsOfShape, a.name, e.halves(a, own))
			}
		}
	}
	// One wrong efficiency rescales several terms. That is the less usual, the more the largest could explain alone.
	present := e.largestFirst(lo.Filter(e.terms, func(term string, _ int) bool { return e.size(term) > 0 }))
	for _, terms := range append(lo.PartitionBy(present, func(term string) role { return roles[term].broad() }), present) {
		sum := e.seconds(terms...)
		if len(terms) > 1 {
			all = append(all, change{terms: terms, odds: oddsOfScale * (1 - e.size(terms[0])/e.mean(sum))}.in(sum, whole))
		}
	}
	for _, p := range parts {
		term := func(r role) string {
			return lo.FindOrElse(e.largestFirst(e.terms), "", func(term string) bool { return roles[term] == r })
		}
		c := change{terms: []string{cmp.Or(term(p.role), term(p.role.broad()), string(p.role))}, role: p.role, odds: p.odds, growsWith: p.growsWith, lacks: p.words}
		if !slices.Contains(present, c.terms[0]) && (term(roleUnknown) == "" || e.terms[0] == totalTerm) { // or that term may be it
			c.odds *= 10
		}
		if e.terms[0] == totalTerm {
			c.terms = e.terms
		}
		all = append(all, e.adding(c, p, deployments))
		if p.growsWith == "requests" { // few models have all that a request costs
			c.sound = true
			all = append(all, e.adding(c, p, deployments))
		}
	}
	return slices.DeleteFunc(all, func(c *change) bool { return c.columns == nil })
}

// places groups the steps by a name.
func (e *evidence) places(name func(*point) string) []place {
	names := lo.Map(e.points, func(p *point, _ int) string { return name(p) })
	return lo.Map(lo.Uniq(names), func(one string, _ int) place {
		return place{one, lo.Map(names, func(other string, _ int) float64 { return oneIf(other == one) })}
	})
}

// deployments groups the steps by model, device and precision.
func (e *evidence) deployments() []place {
	key := func(r *Run) [4]string {
		return [4]string{r.Log.Spec.Model, r.Log.Spec.Device, r.Log.Spec.WeightBits, r.Log.Spec.KVBits}
	}
	alike := lo.GroupBy(e.runs, key)
	return e.places(func(p *point) string {
		runs := alike[key(p.run)]
		if len(runs) > 1 {
			return "in " + runs[0].Log.Name + " and its like"
		}
		return "in " + runs[0].Log.Name
	})
}

// halves cuts the steps in the middle of the range, on a log scale, in which they have some seconds.
func (e *evidence) halves(a axis, seconds series) []place {
	at := e.each(a.of).times(seconds.over(seconds)) // NaN where they have none
	middle := math.Round(math.Sqrt(at.quantile(0.05) * at.quantile(0.95)))
	below := e.where(func(p *point) bool { return a.of(p) <= middle })
	return []place{{"up to " + human.Whole(middle) + " " + a.unit, below}, {"above", e.everywhere().plus(-1, below)}}
}

// adding returns c with a part at a rate of its own for each deployment. A value of 1 adds about a step's time.
func (e *evidence) adding(c change, p part, deployments []place) *change {
	amount := e.each(p.amount)
	return c.in(amount, lo.Map(deployments, func(d place, _ int) place {
		return place{"", d.weights.scaled(d.weights.rms() / cmp.Or(amount.times(d.weights).over(e.actual).rms(), 1))}
	})...)
}

// excludes reports whether two changes cannot be in one reading: a term has one factor at most.
func (c *change) excludes(other *change) bool {
	if c.sound && len(other.terms) > 1 { // terms that share a factor still differ a little
		return false
	}
	return other == c || c.lacks == "" && other.lacks == "" && lo.Some(c.terms, other.terms)
}

// rescales reports whether the change gives a term a factor of its own.
func (c *change) rescales(term string) bool {
	return c.lacks == "" && slices.Equal(c.terms, []string{term})
}

// plausibility returns the log density of a fault's value, before any log is seen. A factor is about as
// likely to be 2 as a half, and a part that is missing is some tenths of a step. A total may also have too much of one.
func (c *change) plausibility(x float64) float64 {
	const usualPart, spread = 0.15, 1.2 // the spread is of logarithms
	median := usualPart
	if c.lacks == "" {
		x, median = 1+x, 1
	} else if c.terms[0] == totalTerm {
		x = math.Abs(x)
	}
	if x <= 0 {
		return math.Inf(-1)
	}
	return normal(math.Log(x/median), spread) - math.Log(x)
}

// normal returns a log density, less a constant.
func normal(x, spread float64) float64 { return -x*x/(2*spread*spread) - math.Log(spread) }
