package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

// A Suspect is a term that the measurements do not support.
type Suspect struct {
	// Term is the model's name for it; "total" for the whole; or, for one that the model
	// lacks, "all_reduce", "host", "kv_read", "prefill_attention" or "gemm".
	Term string `json:"term"`
	Kind string `json:"kind"` // "scale", "shape" or "missing"

	// Factor is the model's time for the term over what the measurements support, and 0 if it is
	// missing. Its range covers every reading that fits about as well.
	Factor     float64 `json:"factor"`
	FactorLow  float64 `json:"factor_low"`
	FactorHigh float64 `json:"factor_high"`

	// GrowsWith is what the error varies with, unless the term is only off by a factor:
	// "context", "prefill_context", "tokens", "requests", "tp" or "deployment".
	GrowsWith string `json:"grows_with,omitempty"`

	ErrorPct         map[string]float64 `json:"error_pct"`          // that it causes in a step, by phase
	CorrectedMAPEPct float64            `json:"corrected_mape_pct"` // with this suspect alone corrected
	Message          string             `json:"message"`

	// TiedWith names the terms that could be at fault in its place, or with it, and Advice what would decide.
	TiedWith []string `json:"tied_with,omitempty"`
	Advice   string   `json:"advice,omitempty"`

	brief, aside string   // what a verdict on several says of it, and a sentence beyond Message
	joint        []string // the terms that it shares its factor with
	harm         float64  // the MAPE if all the others were corrected
}

const (
	kindScale   = "scale"
	kindShape   = "shape"
	kindMissing = "missing"
)

// suspect describes one fault of a correction, but for its range and its ties.
func (e *evidence) suspect(own, all correction) Suspect {
	term, joint := own[0].terms[0], own[0].terms[1:]
	s := Suspect{
		Term: term, Kind: kindShape, Factor: factor(e.size(term), e.mean(e.corrected(term, own))), Message: e.describe(own),
		GrowsWith: cmp.Or(lo.Map(own, func(v value, _ int) string { return v.growsWith })...), ErrorPct: map[string]float64{},
		CorrectedMAPEPct: e.mape(own), TiedWith: joint, joint: joint, harm: e.mape(lo.Without(all, own...)),
	}
	if len(own) == 1 && own[0].lacks == "" {
		s.Kind = kindScale
	} else if s.Factor == 0 {
		s.Kind = kindMissing
	}
	errors := e.added(own).over(e.actual).scaled(-100)
	for phase := range model.Phase(model.NumPhases) {
		pct := e.within(e.where(func(p *point) bool { return p.totals.Phase() == phase })).mean(errors)
		if !math.IsNaN(pct) {
			s.ErrorPct[phase.String()] = pct
		}
	}
	return s
}

// names returns "host or all_reduce".
func (s *Suspect) names() string {
	const most = 4
	names := append([]string{s.Term}, lo.Without(s.TiedWith, s.joint...)...)
	if len(s.joint) > 0 {
		names[0] += " with " + human.Plural(len(s.joint), "other term")
	}
	if len(names) > most {
		names = append(names[:most-1], "others")
	}
	return human.List(names, "or")
}

// describe says in a clause what the correction of one change finds wrong with it.
func (e *evidence) describe(c correction) string {
	terms := c[0].terms
	subject := terms[0]
	switch {
	case len(terms) > 3:
		subject = fmt.Sprintf("each of %s and %d other terms", subject, len(terms)-1)
	case len(terms) > 1:
		subject = "each of " + human.List(terms, "and")
	case subject == totalTerm:
		subject = "the total"
	case e.size(subject) == 0:
		subject += " is missing: the model"
	}
	if c[0].lacks == "" {
		return subject + " is " + human.List(lo.Map(c, func(v value, _ int) string { return strings.TrimSpace(offBy(1/(1+v.x)) + " " + v.name) }), "and")
	}
	added, verb := e.mean(e.added(c)), "lacks"
	if added < 0 {
		verb = "has too much"
	}
	return fmt.Sprintf("%s %s time that %s (%s in the mean step)", subject, verb, c[0].lacks, human.Seconds(math.Abs(added)))
}

// effect says which steps the suspect makes wrong, and by how much.
func (s *Suspect) effect() string {
	var errors []string
	for _, phase := range slices.Sorted(maps.Keys(s.ErrorPct)) {
		if math.Abs(s.ErrorPct[phase]) >= 0.5 {
			errors = append(errors, human.Signed(s.ErrorPct[phase])+" in "+phase+" steps")
		}
	}
	if errors == nil {
		return "Its errors cancel within each phase."
	}
	return "It causes an error of " + human.List(errors, "and") + "."
}

const mostFactor = 100

// factor returns a term's time over its corrected time, and 0 if it has none.
func factor(seconds, corrected float64) float64 {
	return seconds / max(corrected, seconds/mostFactor, math.SmallestNonzeroFloat64)
}

// offBy returns "4.0x too high" or "2.0x too low".
func offBy(factor float64) string {
	switch {
	case factor == 0:
		return "missing"
	case math.Abs(math.Log(factor)) < 0.05:
		return "right"
	case math.Round(factor) >= mostFactor:
		return "at least 100x too high"
	case factor > 1:
		return times(factor) + "x too high"
	}
	return times(1/factor) + "x too low"
}

func times(factor float64) string {
	if factor < 1.5 {
		return fmt.Sprintf("%.2f", factor)
	}
	return fmt.Sprintf("%.1f", factor)
}

// between returns the range of a plain factor, in the direction that offBy puts it.
func (s *Suspect) between(low, high float64, proviso string) string {
	if s.Factor < 1 {
		low, high = 1/high, 1/low
	}
	if s.Kind != kindScale || times(low) == times(high) || math.Round(s.Factor) >= mostFactor {
		return ""
	}
	return fmt.Sprintf(" (%s to %s%s)", times(low), times(high), proviso)
}
