package diagnose

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
)

const (
	traceNoise  = 0.03 // the share by which a class's time under a profiler may differ
	wrongFactor = 1.15 // a term that is off by more is a suspect,
	wrongShare  = 0.02 // if that is so much of the time of decode steps, or of the rest
	strayShare  = 0.05 // of the time, that may be in terms of no class
	alone       = 0.9  // with that share of its classes' projection, a term is measured by itself
)

// ofTraces reads each term's factor off the steps of profiler traces.
func ofTraces(runs []*Run, points []*point) (*Diagnosis, error) {
	e := newEvidence(runs, points, nil)
	for _, p := range e.points {
		terms := lo.FlatMap(p.Matches, func(m projector.Match, _ int) []model.Term { return m.Terms })
		p.terms = lo.SliceToMap(terms, func(t model.Term) (string, float64) { return t.Name, t.Seconds })
		e.terms = lo.Union(e.terms, namesOf(terms))
	}
	if len(e.points) == 0 || e.mean(e.each(func(p *point) float64 { return p.unmatched() })) > strayShare*e.size(totalTerm) {
		return nil, errors.New("the model's time does not fall into the trace's classes of kernel; have it name its terms, and map them with --term MINE=CLASS")
	}
	var read []measurement
	var all, wrong correction
	for left := lo.Filter(e.terms, func(term string, _ int) bool { return e.size(term) > 0 }); len(left) > 0; {
		m := e.measureNext(left, all)
		read, left, all = append(read, m), lo.Without(left, m.terms...), append(all, m.correction...)
	}
	faults := append(lo.Filter(read, func(m measurement, _ int) bool { return m.wrong }), e.unclaimed()...)
	unknown := lo.Max(lo.Map(runs, func(r *Run, _ int) float64 { return projector.UnknownShare(r.Log.Kernels) }))
	for _, m := range faults {
		excess := -e.mean(e.added(m.correction)) / e.size(totalTerm)
		if unknown > wrongShare && excess > 0 && excess < 2*unknown {
			return nil, fmt.Errorf("the kernels of %s may be among the %s of the time that no pattern knows; 'stepcheck replay' lists them, and --kernel-classes classes them",
				m.terms[0], human.Percent(100*unknown))
		}
		wrong = append(wrong, m.correction...)
	}
	d := e.diagnosis(wrong)
	d.Suspects = lo.Map(faults, func(m measurement, _ int) Suspect { return e.measuredSuspect(m, wrong) })
	for i, t := range d.Terms {
		m, _ := lo.Find(read, func(m measurement) bool { return slices.Contains(m.terms, t.Term) })
		d.Terms[i].FactorLow, d.Terms[i].FactorHigh = m.low, m.high
	}
	const remedy = " Give a recorder's log of the run with --contexts."
	blind := lo.CountBy(e.points, func(p *point) bool { return p.Kernels.NoContexts })
	d.Notes.AddIf(blind > 0, "Attention is not judged in %s whose marks lack contexts."+remedy, human.Plural(blind, "step"))
	d.Notes.AddIf(slices.ContainsFunc(e.points, func(p *point) bool { return p.Kernels.Guessed }),
		"One figure stands for all contexts, so attention is judged only to a factor of 2, and never as too low in a prefill."+remedy)
	d.Notes = append(d.Notes, "Host time is not judged: a profiler lengthens it.")
	return d, nil
}

func namesOf(terms []model.Term) []string {
	return lo.Map(terms, func(t model.Term, _ int) string { return t.Name })
}

// unmatched returns the part of a traced step's estimate that stands for no class, and is not the host's.
func (s Step) unmatched() float64 {
	seconds := s.Estimate.Seconds - lo.SumBy(s.Matches, func(m projector.Match) float64 { return m.Projected })
	if s.Kernels.NoContexts {
		seconds -= s.Kernels.Seconds[model.Attention]
	}
	return seconds
}

func (s Step) matchOf(term string) projector.Match {
	m, _ := lo.Find(s.Matches, func(m projector.Match) bool { return slices.Contains(namesOf(m.Terms), term) })
	return m
}

// A measurement is what the traces say of a term, or of several that they show only together.
type measurement struct {
	terms []string // the largest first
	correction
	low, high float64 // the factors of single steps
	wrong     bool
}

// measureNext measures one of the terms that are left: the first that some steps show alone, as decode steps
// show KV reads without a prefill's attention. If none is, the first goes with the others of its classes.
func (e *evidence) measureNext(left []string, known correction) measurement {
	peers := func(term string) []string {
		return lo.Uniq(lo.FlatMap(e.points, func(p *point, _ int) []string { return namesOf(p.matchOf(term).Terms) }))
	}
	terms, least := e.largestFirst(lo.Intersect(left, peers(left[0]))), 0.0
	shown := func(term string, least float64) series {
		shares := e.seconds(term).over(e.seconds(lo.Intersect(left, peers(term))...))
		return lo.Map(shares, func(share float64, _ int) float64 { return oneIf(share > least) })
	}
	term, found := lo.Find(left, func(term string) bool { return shown(term, alone).rms() > 0 })
	if found {
		terms, least = []string{term}, alone
	}
	others := lo.Reduce(lo.Without(peers(terms[0]), terms...), func(sum series, term string, _ int) series {
		return sum.plus(1, e.corrected(term, known))
	}, make(series, len(e.points)))
	return e.measurement(terms, shown(terms[0], least), others)
}

// measurement takes the terms' factor from the steps of a mask, in which others of their classes take some
// seconds. Decode steps and the rest each get their own if they differ.
func (e *evidence) measurement(terms []string, mask, others series) measurement {
	projected := e.seconds(terms...).times(mask)
	ofMatch := func(f func(projector.Match) float64) series {
		return e.each(func(p *point) float64 { return f(p.matchOf(terms[0])) }).times(mask)
	}
	measured, excused := ofMatch(func(m projector.Match) float64 { return m.Actual }), ofMatch(func(m projector.Match) float64 { return m.Excused })
	actual := func(noise float64) series {
		return lo.Map(measured.scaled(1+noise).plus(-1, others), func(seconds float64, i int) float64 { return max(seconds, projected[i]/mostFactor) })
	}
	m := measurement{terms: terms, low: projected.over(actual(traceNoise)).quantile(0.05), high: projected.over(actual(-traceNoise)).quantile(0.95)}
	if excused.rms() > 0 {
		m.low, m.high = m.low/projector.GuessFactor, max(m.high*projector.GuessFactor, projected.plus(1, excused).over(actual(0)).quantile(0.95))
	}
	ratio := func(in series) float64 { return e.within(in).mean(actual(0)) / e.within(in).mean(projected) }
	for _, in := range e.phases {
		is, should := e.within(in).mean(projected.plus(1, excused)), e.within(in).mean(actual(0))
		m.wrong = m.wrong || max(is/should, should/is) > wrongFactor && math.Abs(is-should) > wrongShare*e.within(in).mean(e.actual.times(mask))
	}
	c, places := change{}, []place{{"", e.everywhere()}}
	if math.Abs(math.Log(ratio(e.phases[0])/ratio(e.phases[1]))) > 2*math.Log(wrongFactor) {
		c.growsWith, places = "tokens", []place{{"in decode steps", e.phases[0]}, {"in the others", e.phases[1]}}
	}
	for _, term := range terms {
		c.terms = []string{term}
		for _, col := range c.in(e.seconds(term), places...).columns {
			m.correction = append(m.correction, value{col, ratio(col.weights) - 1})
		}
	}
	return m
}

// unclaimed returns the classes that take time, and to which the model gives none.
func (e *evidence) unclaimed() (missing []measurement) {
	for class := range model.NumClasses {
		free := e.where(func(p *point) bool {
			claimed := slices.ContainsFunc(p.Matches, func(m projector.Match) bool { return m.Projected > 0 && slices.Contains(m.Classes, class) })
			return !claimed && (class != model.Attention || !p.Kernels.NoContexts)
		})
		seconds := e.each(func(p *point) float64 { return p.Kernels.Seconds[class] })
		if e.mean(seconds.times(free)) > wrongShare*e.mean(e.actual) {
			c := change{terms: []string{class.String()}, lacks: "those kernels take"}.in(seconds, place{"", free})
			missing = append(missing, measurement{terms: c.terms, correction: correction{{c.columns[0], 1}}})
		}
	}
	return missing
}

func (e *evidence) measuredSuspect(m measurement, all correction) Suspect {
	s, first := e.suspect(m.correction, all), m.of(m.correction[0].change)
	if len(first) == 1 && first[0].lacks == "" {
		s.Kind = kindScale
	}
	s.TiedWith, s.FactorLow, s.FactorHigh = m.terms[1:], m.low, m.high
	s.Message = e.describe(first) + s.between(m.low, m.high, "")
	p, _ := lo.Find(e.points, func(p *point) bool { return p.terms[s.Term] > 0 })
	switch {
	case s.Kind == kindMissing:
		s.Advice = "If one of the model's terms includes a missing class, say so, as in --term gemm=gemm+other."
	case len(s.TiedWith) > 0:
		s.Message = "the sum of " + human.List(m.terms, "and") + strings.TrimPrefix(s.Message, s.Term)
		s.Advice = "The traced steps show " + human.List(m.terms, "and") + " only together, as " + p.matchOf(s.Term).Name() + "."
	case p != nil && p.Kernels.Wait == 0 && s.Factor < 1 && slices.Contains(p.matchOf(s.Term).Classes, model.Communication):
		s.Advice = "One rank's collectives include its wait for the others. Give every rank's trace to tell that apart."
	}
	s.brief, _, _ = strings.Cut(strings.Split(s.Message, ":")[0], " (")
	return s
}
