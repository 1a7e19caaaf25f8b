package diagnose

import (
	"fmt"
	"math"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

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
