package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/robust"
)

// A Suspect is a term that the measurements do not support.
type Suspect struct {
	// Term is the model's name for it; "total" for the whole; or, for one that the model
	// lacks, "all_reduce", "host", "kv_read", "prefill_attention" or "gemm".
	Term string `json:"term"`
	Kind string `json:"kind"` // "scale", "shape" or "missing"

	// Factor is the model's time for the term over what the measurements support, and 0 if it is
	// missing. Its range covers the noise between blocks, and the error that is left.
	Factor     float64 `json:"factor"`
	FactorLow  float64 `json:"factor_low"`
	FactorHigh float64 `json:"factor_high"`

	// GrowsWith is what the error varies with, unless the term is only off by a factor:
	// "context", "prefill_context", "tokens", "requests", "tp" or "deployment".
	GrowsWith string `json:"grows_with,omitempty"`

	ErrorPct         map[string]float64 `json:"error_pct"`          // that it causes in a step, by phase
	CorrectedMAPEPct float64            `json:"corrected_mape_pct"` // with this suspect alone corrected
	Message          string             `json:"message"`

	// TiedWith names the terms whose correction would fit as well, and Advice the run that would decide.
	TiedWith []string `json:"tied_with,omitempty"`
	Advice   string   `json:"advice,omitempty"`

	harm float64 // the loss if all the others were corrected
}

const (
	kindScale   = "scale"
	kindShape   = "shape"
	kindMissing = "missing"
)

// suspects has one for each term that is changed. The changes of a total stay apart.
// chosen is the strict fit of t's changes.
func (e *evidence) suspects(t *trial, chosen *fit, changes []*change, r reference) []Suspect {
	suspects := []Suspect{}
	for _, own := range lo.PartitionBy(t.changes, func(c *change) any { return lo.Ternary[any](c.term == totalTerm, c, c.term) }) {
		s := e.suspect(t, chosen, own)
		ties := e.ties(chosen, own[0], changes)
		if ties != nil && len(own) == 1 {
			s.TiedWith, s.Advice = e.describeTies(chosen, own[0], ties, r)
		}
		suspects = append(suspects, s)
	}
	slices.SortStableFunc(suspects, func(a, b Suspect) int { return cmp.Compare(b.harm, a.harm) })
	return suspects
}

func (e *evidence) suspect(t *trial, chosen *fit, own []*change) Suspect {
	isOwn := func(c *change) bool { return slices.Contains(own, c) }
	alone, others := t.only(isOwn), t.only(func(c *change) bool { return !isOwn(c) })
	s := Suspect{Term: own[0].term, Kind: kindShape, ErrorPct: map[string]float64{}, CorrectedMAPEPct: e.mape(alone)}
	s.harm = e.mape(others)
	switch {
	case len(own) == 1 && own[0].isPlain(s.Term):
		s.Kind = kindScale
	case e.size(s.Term) == 0:
		s.Kind = kindMissing
	}
	s.Factor = e.factor(s.Term, alone)
	if s.Factor > 0 {
		shift := func(c correction, _ int) float64 { return math.Log(e.factor(s.Term, c.only(isOwn)) / s.Factor) }
		logErrors := []float64{robust.Jackknife(lo.Map(t.without[:], shift)), shift(chosen.correction, 0), e.leak(s.Term, t.correction)}
		spread := math.Exp(min(floats.Norm(logErrors, 2), 10))
		s.FactorLow, s.FactorHigh = s.Factor/spread, s.Factor*spread
	}
	for _, c := range own {
		s.GrowsWith = cmp.Or(c.growsWith, s.GrowsWith)
	}
	for phase := range model.Phase(model.NumPhases) {
		in := func(p *point) float64 { return lo.Ternary(p.totals.Phase() == phase, 1.0, 0) }
		share := e.mean(in)
		if share > 0 {
			s.ErrorPct[phase.String()] = 100 * e.mean(func(p *point) float64 { return in(p) * (others.project(p) - t.project(p)) / p.Seconds }) / share
		}
	}
	s.Message = e.describe(&s, own, alone)
	return s
}

// leak is the share by which a term's factor may be off because the rest of the model is not exact:
// what the term would have to make up for, if a third of the remaining error went its way.
func (e *evidence) leak(term string, c correction) float64 {
	share := func(p *point) float64 { return c.term(term, p) / c.project(p) }
	miss := e.mean(func(p *point) float64 { return share(p) * min(math.Abs(c.project(p)/p.Seconds-1), 0.1) })
	return miss / 3 / max(e.mean(func(p *point) float64 { return share(p) * share(p) }), math.SmallestNonzeroFloat64)
}

// factor returns a term's time over its time under a correction of that term alone.
func (e *evidence) factor(term string, c correction) float64 {
	for _, change := range c.changes {
		if change.isPlain(term) && term == totalTerm && c.valuesOf(change)[0] != 0 {
			return 1 / (1 + c.valuesOf(change)[0]) // of the terms that it reaches
		}
	}
	was := e.size(term)
	return was / max(e.mean(func(p *point) float64 { return c.term(term, p) }), (1+leastScale)*was, math.SmallestNonzeroFloat64)
}

// describe says in a clause what is wrong.
func (e *evidence) describe(s *Suspect, own []*change, c correction) string {
	name := s.Term
	if s.Term == totalTerm {
		name = lo.Ternary(e.terms == nil || s.Kind != kindScale, "the total", lo.Ternary(len(c.changes) > 1, "every other term", "every term"))
	}
	clauses := lo.Map(own, func(change *change, _ int) string { return e.describeChange(change, c) })
	switch {
	case s.Kind == kindScale:
		return fmt.Sprintf("%s is %s%s", name, offBy(s.Factor), between(s))
	case s.Kind == kindMissing:
		return fmt.Sprintf("%s is missing: the model %s", name, list(clauses))
	case s.Term == totalTerm || len(own) == 1 && s.GrowsWith == "deployment":
		return name + " " + clauses[0]
	}
	return fmt.Sprintf("%s has the wrong shape: it %s", name, list(clauses))
}

func (e *evidence) describeChange(one *change, c correction) string {
	values := c.valuesOf(one)
	if one.part != nil {
		alone := c.only(func(other *change) bool { return other == one })
		seconds := e.mean(alone.project) - e.mean(correction{}.project)
		return fmt.Sprintf("%s time that %s (%s in the mean step)", lo.Ternary(seconds > 0, "lacks", "has too much"), one.part.words, human.Seconds(math.Abs(seconds)))
	}
	if one.places == nil {
		return "is " + offBy(1/(1+values[0]))
	}
	places := lo.Map(one.places, func(place string, k int) string { return offBy(1/(1+values[k])) + " " + place })
	return "is " + list(places)
}

// offBy returns "4.0x too high" or "2.0x too low".
func offBy(factor float64) string {
	switch {
	case math.Abs(math.Log(factor)) < 0.05:
		return "right"
	case factor > 0.99/(1+leastScale):
		return "at least 100x too high"
	case factor > 1:
		return times(factor) + "x too high"
	}
	return times(1/factor) + "x too low"
}

func times(factor float64) string {
	return fmt.Sprintf("%.*f", lo.Ternary(factor < 1.5, 2, lo.Ternary(factor < 20, 1, 0)), factor)
}

// between returns the factor's range, in the direction that offBy puts it.
func between(s *Suspect) string {
	low, high := s.FactorLow, s.FactorHigh
	if s.Factor < 1 {
		low, high = 1/high, 1/low
	}
	if times(low) == times(high) || high > 1/(1+leastScale) {
		return ""
	}
	return fmt.Sprintf(" (%s to %s)", times(low), times(high))
}

// list returns "a, b and c".
func list(items []string) string {
	last := len(items) - 1
	if last < 1 {
		return strings.Join(items, "")
	}
	return strings.Join(items[:last], ", ") + " and " + items[last]
}
