package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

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

	joint []string // the terms that it shares its factor with
	harm  float64  // the MAPE if all the others were corrected
}

func (s *Suspect) names() string {
	const most = 4
	names := append([]string{s.Term}, lo.Without(s.TiedWith, s.joint...)...)
	if s.joint != nil {
		names[0] += " with " + human.Plural(len(s.joint)-1, "other term")
	}
	if len(names) > most {
		names = append(names[:most-1], "others")
	}
	return list(names, "or")
}

const (
	kindScale   = "scale"
	kindShape   = "shape"
	kindMissing = "missing"
)

const (
	accusing    = 0.1  // the odds against one more fault
	tieShare    = 0.05 // of the belief: with that much in readings that clear a suspect, it is tied
	nearly      = 0.25 // of the best rival's belief, with which another is named too
	rangeTail   = 0.02 // of the belief, beyond each end of a range
	betweenRuns = 1.05 // by which a term's time differs from one run of a deployment to the next
	mostFactor  = 100
)

// subject is what a change accuses: its term, or for a total the change itself.
func (c *change) subject() any {
	if c.term == totalTerm {
		return c
	}
	return c.term
}

func beliefIn(readings []*reading) float64 {
	return floats.LogSumExp(append(lo.Map(readings, func(r *reading, _ int) float64 { return r.belief }), math.Inf(-1)))
}

// choose returns the best reading with the right number of faults: each must make the logs likelier, or
// the model clearly better. Readings that tie share their belief, so those of one size count together.
func (e *evidence) choose(readings []*reading) *reading {
	const usualMAPE, worth = 2, 4 // halving what is left of a large MAPE is worth 2^4 in odds
	support := func(alike []*reading) float64 {
		return beliefIn(alike) + math.Log(accusing)*float64(len(alike[0].faults)) - worth*math.Log(usualMAPE+e.mape(alike[0].mean()))
	}
	bySize := lo.PartitionBy(readings, func(r *reading) int { return len(r.faults) })
	return lo.MaxBy(bySize, func(a, b []*reading) bool { return support(a) > support(b) })[0]
}

// factor returns a term's time over its corrected time.
func factor(term string, size float64, c correction) float64 {
	added := c.added(func(c *change) bool { return c.term == term })
	return size / max(size*(1+c.joint(term))+added[0]+added[1], size/mostFactor, math.SmallestNonzeroFloat64)
}

// span returns the range of a term's factor over some readings, of which the best is first.
func (e *evidence) span(term string, readings []*reading) (low, high float64) {
	size := e.size(term)
	var factors, weights []float64
	for _, r := range readings {
		for _, d := range r.draws {
			factors, weights = append(factors, factor(term, size, d.correction)), append(weights, math.Exp(d.belief-readings[0].belief))
		}
	}
	if factors == nil {
		return 0, 0
	}
	stat.SortWeighted(factors, weights)
	return stat.Quantile(rangeTail, stat.Empirical, factors, weights) / betweenRuns, stat.Quantile(1-rangeTail, stat.Empirical, factors, weights) * betweenRuns
}

// suspect describes one part of a correction, but for its range and its ties.
func (e *evidence) suspect(alone, all correction) Suspect {
	others := all.only(func(c *change) bool { return !slices.Contains(alone.changes, c) })
	first := alone.changes[0]
	s := Suspect{joint: first.members, Term: first.term, Kind: kindShape, Message: e.describe(alone), CorrectedMAPEPct: e.mape(alone), harm: e.mape(others)}
	switch {
	case lo.EveryBy(alone.changes, func(c *change) bool { return c.part == nil && len(c.columns) == 1 }):
		s.Kind = kindScale
	case e.size(s.Term) == 0:
		s.Kind = kindMissing
	}
	for _, c := range alone.changes {
		s.GrowsWith = cmp.Or(c.growsWith, s.GrowsWith)
	}
	s.ErrorPct = e.errorsByPhase(func(p *point) float64 { return others.project(p) - all.project(p) })
	return s
}

// inferredSuspect describes what the chosen reading says of one subject.
func (e *evidence) inferredSuspect(subject any, chosen *reading, readings []*reading) Suspect {
	all := chosen.mean()
	alone := all.only(func(c *change) bool { return c.subject() == subject })
	s := e.suspect(alone, all)
	if s.Kind != kindMissing {
		s.Factor = factor(s.Term, e.size(s.Term), alone)
		s.FactorLow, s.FactorHigh = e.span(s.Term, readings)
	}
	s.Message += between(s)
	e.addTies(&s, subject, chosen, readings)
	s.TiedWith = lo.Without(lo.Union(s.TiedWith, alone.changes[0].members), s.Term)
	return s
}

// errorsByPhase returns the mean of some seconds as a percentage of a step's time.
func (e *evidence) errorsByPhase(seconds func(*point) float64) map[string]float64 {
	errors := map[string]float64{}
	for phase := range model.Phase(model.NumPhases) {
		in := e.where(func(p *point) bool { return p.totals.Phase() == phase })
		if len(in.points) > 0 {
			errors[phase.String()] = 100 * in.mean(func(p *point) float64 { return seconds(p) / p.Seconds })
		}
	}
	return errors
}

// addTies makes one suspect of s and of what the readings that lack one of its faults accuse instead.
func (e *evidence) addTies(s *Suspect, subject any, chosen *reading, readings []*reading) {
	isNew := func(c *change) bool {
		return !slices.Contains(chosen.faults, c) && c.subject() != subject && !slices.Contains(s.joint, c.term)
	}
	rivals := lo.Filter(readings, func(r *reading, _ int) bool {
		clears := slices.ContainsFunc(chosen.faults, func(c *change) bool { return c.subject() == subject && !slices.Contains(r.faults, c) })
		return clears && slices.ContainsFunc(r.faults, isNew)
	})
	if beliefIn(rivals) < beliefIn(readings)+math.Log(tieShare) {
		return
	}
	for _, r := range rivals {
		if r.belief > rivals[0].belief+math.Log(nearly) {
			s.TiedWith = append(s.TiedWith, lo.FilterMap(r.faults, func(c *change, _ int) (string, bool) { return c.term, isNew(c) })...)
		}
	}
	s.TiedWith = lo.Without(lo.Uniq(s.TiedWith), s.Term)
	instead := rivals[0].mean().only(isNew)
	faults := lo.Map(lo.PartitionBy(instead.changes, (*change).subject), func(own []*change, _ int) string {
		return e.describe(instead.only(func(c *change) bool { return slices.Contains(own, c) }))
	})
	s.Message = "either " + s.Message + ", or " + list(faults, "and")
	if len(s.TiedWith) > 0 {
		s.Message = s.names() + " is wrong: " + s.Message
	}
	s.Advice = "Steps' totals cannot tell these faults apart. Diagnose a profiler trace (stepload run --profile), which measures each term" + e.decidingRun(chosen.mean(), rivals[0].mean()) + "."
}

// decidingRun names the run on which two corrections differ most, if there is one.
func (e *evidence) decidingRun(a, b correction) (clause string) {
	most := 0.1 // the difference that a run shows above its noise
	for _, run := range e.runs {
		for _, probe := range run.probes {
			gap := math.Abs(math.Log(a.project(&probe.point) / b.project(&probe.point)))
			if gap > most {
				clause, most = "; or add a run of "+probe.workload, gap
			}
		}
	}
	oneDevice := slices.ContainsFunc(e.points, func(p point) bool { return p.tp() == 1 })
	if !oneDevice && slices.ContainsFunc(slices.Concat(a.changes, b.changes), func(c *change) bool { return c.role == roleCommunication }) {
		return cmp.Or(clause, "; or add a run at TP 1")
	}
	return clause
}

// describe says in a clause what a correction of one term finds wrong with it.
func (e *evidence) describe(c correction) string {
	var clauses []string
	for one, values := range c.each {
		if one.part == nil {
			places := lo.Map(one.columns, func(col *column, k int) string { return strings.TrimSpace(offBy(1/(1+values[k])) + " " + col.place) })
			clauses = append(clauses, "is "+list(places, "and"))
			continue
		}
		added, verb := c.added(func(other *change) bool { return other == one }), "lacks"
		if added[0]+added[1] < 0 {
			verb = "has too much"
		}
		clauses = append(clauses, fmt.Sprintf("%s time that %s (%s in the mean step)", verb, one.part.words, human.Seconds(math.Abs(added[0]+added[1]))))
	}
	subject := c.changes[0].term
	switch {
	case len(c.changes[0].members) > 3:
		subject = fmt.Sprintf("each of %s and %d other terms", subject, len(c.changes[0].members)-1)
	case c.changes[0].members != nil:
		subject = "each of " + list(c.changes[0].members, "and")
	case subject == totalTerm:
		subject = "the total"
	case e.size(subject) == 0:
		subject += " is missing: the model"
	}
	return subject + " " + list(clauses, "and")
}

// offBy returns "4.0x too high" or "2.0x too low".
func offBy(factor float64) string {
	switch {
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
	decimals := 0
	switch {
	case factor < 1.5:
		decimals = 2
	case factor < 20:
		decimals = 1
	}
	return fmt.Sprintf("%.*f", decimals, factor)
}

// between returns the range of a plain factor, in the direction that offBy puts it.
func between(s Suspect) string {
	low, high := s.FactorLow, s.FactorHigh
	if s.Factor < 1 {
		low, high = 1/high, 1/low
	}
	if s.Kind != kindScale || times(low) == times(high) || math.Round(s.Factor) >= mostFactor {
		return ""
	}
	return fmt.Sprintf(" (%s to %s)", times(low), times(high))
}

// list returns "a, b and c".
func list(items []string, and string) string {
	last := len(items) - 1
	if last < 1 {
		return strings.Join(items, "")
	}
	return strings.Join(items[:last], ", ") + " " + and + " " + items[last]
}
