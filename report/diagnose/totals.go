package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
)

const (
	leastSteps    = 30   // to infer anything from totals
	wrongUnit     = 50   // a factor by which no model is off
	roundingShare = 0.01 // of a total, by which its terms may miss it
	poorFit       = 8    // the MAPE, in percent, above which what the suspects leave deserves a word

	leastGain   = 0.1   // in points of MAPE, for which a fault is worth naming
	alike       = 0.98  // the likeness of series that are nearly in proportion
	accusing    = 0.1   // the odds against one more fault
	tieShare    = 0.05  // of the belief: with that much in readings that clear a suspect, it is tied
	nearly      = 0.15  // of the best rival's belief, with which another is named too
	rangeTail   = 0.015 // of the belief, beyond each end of a range
	betweenRuns = 1.05  // by which a term's time differs from one run of a deployment to the next
)

// ofTotals infers the faults from the steps' totals.
func ofTotals(runs []*Run, points []*point) (*Diagnosis, error) {
	var notes human.Notes
	e := reconciled(runs, points, &notes)
	if len(e.points) < leastSteps {
		return nil, fmt.Errorf("a diagnosis needs at least %d scored steps, and there are %d", leastSteps, len(e.points))
	}
	ratio := e.seconds(totalTerm).over(e.actual).quantile(0.5)
	if ratio > wrongUnit || ratio < 1.0/wrongUnit {
		return nil, fmt.Errorf("the model's time for a step is %s; check its unit, which is seconds unless one follows", offBy(ratio))
	}
	j := newJudge(e)
	j.readings = j.search()
	j.chosen = j.choose()
	all := j.fitted(j.chosen)
	faults := lo.Filter(j.chosen.faults, func(c *change, _ int) bool { return e.mape(lo.Without(all, all.of(c)...)) > e.mape(all)+leastGain })
	j.best = lo.FlatMap(faults, func(c *change, _ int) []value { return all.of(c) })
	d := e.diagnosis(j.best)
	d.Suspects = lo.Map(faults, func(c *change, _ int) Suspect { return j.suspect(c) })
	for i, fault := range faults {
		j.addRange(&d.Suspects[i], d.Suspects, fault)
	}
	for i, t := range d.Terms {
		d.Terms[i].FactorLow, d.Terms[i].FactorHigh = j.rangeOf(t.Term)
	}
	for _, f := range j.floors {
		d.Notes.AddIf(f.plausibility(d.correction) < 0,
			"The model's %s time is less than the hardware's peak allows. Another term may be making up for it, which would not hold on another deployment.", f.role)
	}
	d.Notes = lo.Union(d.Notes, notes)
	d.Notes.AddIf(slices.ContainsFunc(runs, func(r *Run) bool { return r.Log.Detail != model.DetailRequests }), "A log does not have each request's context, which blurs attention.")
	next := "'stepcheck replay' shows whether a run stalls or drifts."
	if len(e.deployments()) > 1 {
		next = "Diagnose each deployment alone."
	}
	d.Notes.AddIf(d.CorrectedMAPEPct > poorFit, "A MAPE of %s is left that no term explains. %s", human.Percent(d.CorrectedMAPEPct), next)
	return d, nil
}

// reconciled returns the steps with terms that add up to their totals, or with none if most have none.
func reconciled(runs []*Run, all []*point, notes *human.Notes) *evidence {
	// A term that cannot be part of the total, such as a model's own start-up time, is dropped.
	oversize := lo.CountValues(lo.FlatMap(all, func(p *point, _ int) []string {
		return lo.Keys(lo.PickBy(p.terms, func(_ string, seconds float64) bool { return seconds > (1+roundingShare)*p.Estimate.Seconds }))
	}))
	ignored := slices.Sorted(maps.Keys(lo.PickBy(oversize, func(_ string, steps int) bool { return 2*steps > len(all) })))
	notes.AddIf(ignored != nil, "Ignored, as longer than the total: %s.", human.List(ignored, "and"))
	points := lo.Filter(all, func(p *point, _ int) bool { return len(lo.OmitByKeys(p.terms, ignored)) > 0 })
	if 2*len(points) <= len(all) {
		notes.AddIf(true, `The model gives only a total. To learn which term is wrong, print lines such as "kv_read time: 0.0031" before it, or reply with a "breakdown".`)
		return newEvidence(runs, all, []string{totalTerm})
	}
	var sums stats.Terms
	var exceed, leave bool
	for _, p := range points {
		p.terms = lo.OmitByKeys(p.terms, ignored)
		share := floats.Sum(slices.Sorted(maps.Values(p.terms))) / p.Estimate.Seconds
		exceed = exceed || share > 1+roundingShare
		if share < 1-roundingShare {
			p.terms[otherTerm] += (1 - share) * p.Estimate.Seconds
			share, leave = 1, true
		}
		p.terms = lo.MapValues(p.terms, func(seconds float64, _ string) float64 { return seconds / share })
		sums.Merge(p.terms)
	}
	notes.AddIf(len(points) < len(all), "Left out: %s for which the model gave no terms.", human.Plural(len(all)-len(points), "step"))
	notes.AddIf(exceed, "The terms add up to more than the total, so each is given its share of it, and the factors are rough.")
	notes.AddIf(leave, "%q is what the terms leave of the total.", otherTerm)
	return newEvidence(runs, points, slices.Sorted(maps.Keys(sums)))
}

func beliefIn(readings []*reading) float64 {
	return floats.LogSumExp(append(lo.Map(readings, func(r *reading, _ int) float64 { return r.belief }), math.Inf(-1)))
}

// choose returns the best reading with the right number of faults: each must make the logs likelier, or
// the model clearly better. Readings that tie share their belief, so those of one size count together.
func (j *judge) choose() *reading {
	const usualMAPE, worth = 2, 4 // halving what is left of a large MAPE is worth 2^4 in odds
	support := func(alike []*reading) float64 {
		return beliefIn(alike) + math.Log(accusing)*float64(len(alike[0].faults)) - worth*math.Log(usualMAPE+j.mape(alike[0].mean()))
	}
	bySize := lo.PartitionBy(j.readings, func(r *reading) int { return len(r.faults) })
	return lo.MaxBy(bySize, func(a, b []*reading) bool { return support(a) > support(b) })[0]
}

// rangeOf returns the factors by which a term may be off. A fault that the logs cannot show is within them too.
func (j *judge) rangeOf(term string) (low, high float64) {
	best := factor(j.size(term), j.mean(j.corrected(term, j.best)))
	ends := append(j.span(term, j.readings, j.columns), best)
	rescaled := rescaling(term, j.readings)
	if len(rescaled) > 0 && !slices.Contains(rescaled, j.chosen) {
		ends = append(ends, j.span(term, rescaled, j.columns)...)
	}
	return slices.Min(ends) / betweenRuns, slices.Max(ends) * betweenRuns
}

// span returns the ends of a term's factor over some readings, of which the best is first, as far as it comes from some columns.
func (j *judge) span(term string, readings []*reading, columns []*column) []float64 {
	size, added := j.size(term), make(gauge, len(j.columns))
	for _, col := range columns {
		added[col.index] = j.mean(j.addsTo(term, col))
	}
	var factors, weights []float64
	for _, r := range readings {
		for _, d := range r.draws {
			factors, weights = append(factors, factor(size, size+added.read(d.correction))), append(weights, math.Exp(d.belief-readings[0].belief))
		}
	}
	stat.SortWeighted(factors, weights)
	return []float64{stat.Quantile(rangeTail, stat.Empirical, factors, weights), stat.Quantile(1-rangeTail, stat.Empirical, factors, weights)}
}

// suspect describes one of the chosen reading's faults.
func (j *judge) suspect(fault *change) Suspect {
	own := j.best.of(fault)
	s := j.evidence.suspect(own, j.best)
	s.FactorLow, s.FactorHigh = j.rangeOf(s.Term)
	likeness := func(other correction) float64 {
		return j.added(own).over(j.actual).likeness(j.added(other).over(j.actual))
	}
	// A rival has a fault of another term in its place. For a total, any other fault is a rival.
	rivals := map[*change][]*reading{}
	for _, r := range j.readings {
		same, others := lo.FilterReject(lo.Without(r.faults, j.chosen.faults...), func(c *change, _ int) bool {
			return s.Term != totalTerm && slices.Contains(fault.terms, c.terms[0])
		})
		if len(same) == 0 && len(others) > 0 && !slices.Contains(r.faults, fault) {
			nearest := lo.MaxBy(others, func(a, b *change) bool { return likeness(r.mean().of(a)) > likeness(r.mean().of(b)) })
			rivals[nearest] = append(rivals[nearest], r)
		}
	}
	instead := lo.Filter(j.changes, func(c *change, _ int) bool { return rivals[c] != nil })
	slices.SortStableFunc(instead, func(a, b *change) int { return cmp.Compare(beliefIn(rivals[b]), beliefIn(rivals[a])) })
	if beliefIn(lo.FlatMap(instead, func(c *change, _ int) []*reading { return rivals[c] })) >= beliefIn(j.readings)+math.Log(tieShare) {
		j.tie(&s, own, lo.FilterMap(instead, func(c *change, _ int) (correction, bool) {
			return rivals[c][0].mean().of(c), beliefIn(rivals[c]) > beliefIn(rivals[instead[0]])+math.Log(nearly)
		}))
	}
	return s
}

// addRange ends the message of a suspect that is not tied. If another suspect names its term too, the range is of this fault alone.
func (j *judge) addRange(s *Suspect, all []Suspect, fault *change) {
	low, high, proviso := s.FactorLow, s.FactorHigh, ""
	if lo.CountBy(all, func(other Suspect) bool { return other.Term == s.Term || slices.Contains(other.TiedWith, s.Term) }) > 1 {
		with := lo.Filter(j.readings, func(r *reading, _ int) bool { return slices.Contains(r.faults, fault) })
		ends := append(j.span(s.Term, with, fault.columns), s.Factor)
		low, high, proviso = slices.Min(ends)/betweenRuns, slices.Max(ends)*betweenRuns, ", its other faults aside"
	}
	if s.brief == "" {
		s.Message += s.between(low, high, proviso)
		s.brief = s.Message
	}
}

// tie makes one suspect of s and of the faults that could stand in its place, the likeliest first.
func (j *judge) tie(s *Suspect, own correction, instead []correction) {
	all := slices.Concat(own, slices.Concat(instead...))
	names := lo.Uniq(lo.Map(all, func(v value, _ int) string { return v.terms[0] }))
	s.TiedWith = lo.Union(names[1:], s.TiedWith)
	s.Advice = "Steps' totals cannot tell these faults apart. Diagnose a profiler trace (stepload run --profile), which measures each term" + j.decidingRun(all) + "."
	added := j.added(own)
	if added.likeness(j.everywhere()) < alike || len(names) == 1 {
		s.brief = s.Message
		if len(names) > 1 {
			s.brief += " (or the fault is in " + human.List(lo.Slice(names, 1, 4), "or") + ")"
		}
		s.Message = "either " + s.Message + ", or " + j.describe(instead[0])
		return
	}
	// The commonest tie is certain of the time, and only not of whose it is.
	seconds, way := j.mean(added), "short"
	if seconds < 0 {
		way = "long"
	}
	s.Message = fmt.Sprintf("every step is %s too %s, in %s", human.Seconds(math.Abs(seconds)), way, s.names())
	s.brief, s.aside = s.Message, "If one term has all of it, "+human.List(lo.Map(names, func(term string, _ int) string {
		return term + " is " + offBy(factor(j.size(term), j.size(term)+seconds))
	}), "or")+"."
}

// showing has, for each role, the run that shows it apart from the others, and whether a step is of such a run.
var showing = []struct {
	role role
	run  string
	is   func(*point) bool
}{
	{roleCommunication, "at TP 1", func(p *point) bool { return p.tp() == 1 }},
	{roleLinear, "of many prompts", func(p *point) bool { return p.tokens() > 2*ridgeTokens }},
	{rolePrefillAttention, "of prompts of 16,000 tokens", func(p *point) bool { return p.totals.PrefillContext > 8000 }},
	{roleKVRead, "of 32 requests at a time with 8,000 tokens of context", func(p *point) bool { return p.totals.DecodeContext > 128_000 }},
	{roleHost, "of one short request at a time", func(p *point) bool { return p.totals.Tokens() == 1 && p.totals.Context() < 1000 }},
}

// decidingRun names a run that the logs lack, and that shows one of some tied faults, if there is one.
func (j *judge) decidingRun(tied correction) string {
	for _, s := range showing {
		if slices.ContainsFunc(tied, func(v value) bool { return v.role == s.role || v.role == s.role.broad() }) && !slices.ContainsFunc(j.points, s.is) {
			return "; or add a run " + s.run
		}
	}
	return ""
}
