package diagnose

import (
	"cmp"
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
	guessFactor = 2    // by which a step's contexts may differ from one figure for them all
	strayShare  = 0.05 // of the time, that may be in terms of no class
	alone       = 0.9  // with that share of its classes' projection, a term is measured by itself
)

// ofTraces reads each term's factor off the steps of profiler traces.
func ofTraces(runs []*Run) (*Diagnosis, error) {
	e := &evidence{runs: runs}
	for _, run := range runs {
		for _, step := range run.Steps() {
			p := newPoint(run, step)
			clear(p.terms)
			for _, m := range step.Matches {
				for _, t := range m.Terms {
					p.terms[t.Name], e.terms = t.Seconds, lo.Union(e.terms, []string{t.Name})
				}
			}
			e.points = append(e.points, p)
		}
	}
	if len(e.points) == 0 || e.mean(unmatched) > strayShare*e.size(totalTerm) {
		return nil, errors.New("the model's time does not fall into the trace's classes of kernel; have it name its terms, and map them with --term MINE=CLASS")
	}
	var read []measurement
	var all, wrong correction
	for left := e.terms; len(left) > 0; {
		m := e.measureNext(left, all)
		read, left, all = append(read, m), lo.Without(left, m.terms...), all.plus(m.correction)
	}
	read = append(read, e.unclaimed()...)
	unknown := lo.Max(lo.Map(runs, func(r *Run, _ int) float64 { return projector.UnknownShare(r.Log.Kernels) }))
	faults := lo.Filter(read, func(m measurement, _ int) bool { return m.wrong })
	for _, m := range faults {
		if m.factor > 1 && unknown > wrongShare && 2*unknown*e.size(totalTerm) > e.size(totalTerm)-e.mean(m.project) {
			return nil, fmt.Errorf("the kernels of %s may be among the %s of the time that no pattern knows; 'stepcheck replay' lists them, and --kernel-classes classes them",
				m.terms[0], human.Percent(100*unknown))
		}
		wrong = wrong.plus(m.correction)
	}
	d := e.diagnosis(wrong)
	for _, m := range faults {
		d.Suspects = append(d.Suspects, e.measuredSuspect(m, wrong))
	}
	for i, t := range d.Terms {
		m, _ := lo.Find(read, func(m measurement) bool { return slices.Contains(m.terms, t.Term) })
		d.Terms[i].FactorLow, d.Terms[i].FactorHigh = m.low, m.high
	}
	return d, nil
}

// unmatched returns the part of a step's estimate that stands for no class, and is not the host's.
func unmatched(p *point) float64 {
	seconds := p.Estimate.Seconds - lo.SumBy(p.Matches, func(m projector.Match) float64 { return m.Projected })
	if p.Kernels.NoContexts {
		seconds -= p.Kernels.Seconds[model.Attention]
	}
	return seconds
}

func (c correction) plus(more correction) correction {
	return correction{slices.Concat(c.changes, more.changes), slices.Concat(c.values, more.values)}
}

// A measurement is what the traces say of a term, or of several that they show only together.
type measurement struct {
	terms []string // the largest first
	correction
	factor, low, high float64 // the ends are those of single steps
	wrong             bool
}

func matchOf(p *point, term string) projector.Match {
	m, _ := lo.Find(p.Matches, func(m projector.Match) bool {
		return slices.ContainsFunc(m.Terms, func(t model.Term) bool { return t.Name == term })
	})
	return m
}

// measureNext measures one of the terms that are left: the first that some steps show alone, as decode steps
// show KV reads without a prefill's attention. If none is, the first goes with the others of its classes.
func (e *evidence) measureNext(left []string, known correction) measurement {
	unmeasured := func(p *point, term string) []string {
		return lo.FilterMap(matchOf(p, term).Terms, func(t model.Term, _ int) (string, bool) { return t.Name, slices.Contains(left, t.Name) })
	}
	for _, term := range left {
		clean := e.where(func(p *point) bool {
			return p.terms[term] > 0 && p.terms[term] >= alone*lo.SumBy(unmeasured(p, term), p.seconds)
		})
		if len(clean.points) > 0 {
			return e.measurement([]string{term}, clean, known)
		}
	}
	some := e.where(func(p *point) bool { return p.terms[left[0]] > 0 })
	if len(some.points) == 0 {
		return measurement{terms: left[:1]}
	}
	terms := lo.Uniq(lo.FlatMap(some.points, func(p point, _ int) []string { return unmeasured(&p, left[0]) }))
	slices.SortStableFunc(terms, func(a, b string) int { return cmp.Compare(e.size(b), e.size(a)) })
	return e.measurement(terms, some, known)
}

// measurement takes the terms' factor from some steps. Decode steps and the rest each get their own if they differ.
func (e *evidence) measurement(terms []string, steps *evidence, known correction) measurement {
	projected := func(p *point) float64 { return lo.SumBy(terms, p.seconds) }
	actual := func(p *point, noise float64) float64 {
		m := matchOf(p, terms[0])
		others := lo.SumBy(m.Terms, func(t model.Term) float64 { return known.term(t.Name, p) }) - projected(p)
		return max((1+noise)*m.Actual-others, projected(p)/mostFactor)
	}
	end := func(q, noise float64) float64 {
		return steps.quantile(q, func(p *point) float64 { return projected(p) / actual(p, noise) })
	}
	m := measurement{terms: terms, low: end(0.05, traceNoise), high: end(0.95, -traceNoise)}
	is, should := steps.means(projected), steps.means(func(p *point) float64 { return actual(p, 0) })
	whole := steps.means(func(p *point) float64 { return p.Seconds })
	for _, term := range terms {
		own := func(p *point) float64 { return p.terms[term] }
		c, values := &change{term: term, columns: []*column{{seconds: own}}}, []float64{(should[0]+should[1])/(is[0]+is[1]) - 1}
		if math.Abs(math.Log(is[0]/should[0]*should[1]/is[1])) > 2*math.Log(wrongFactor) {
			c.growsWith, values = "tokens", []float64{should[0]/is[0] - 1, should[1]/is[1] - 1}
			c.columns = []*column{{seconds: only(own, isDecode), place: "in decode steps"}, {seconds: only(own, hasPrefill), place: "in the others"}}
		}
		m.correction = m.plus(correction{[]*change{c}, values})
	}
	m.factor = (is[0] + is[1]) / (should[0] + should[1])
	least, most := [2]float64{1 / wrongFactor, 1 / wrongFactor}, wrongFactor
	if slices.ContainsFunc(steps.points, func(p point) bool { return guessed(&p, matchOf(&p, terms[0])) }) {
		least, most = [2]float64{1.0 / guessFactor, 0}, guessFactor // a prompt's chunk may have had any context
		m.low, m.high = m.low/guessFactor, m.high*guessFactor
	}
	for i := range is {
		m.wrong = m.wrong || (is[i] < least[i]*should[i] || is[i] > most*should[i]) && math.Abs(is[i]-should[i]) > wrongShare*whole[i]
	}
	return m
}

// guessed reports whether a match's projection rests on one figure for all the contexts.
func guessed(p *point, m projector.Match) bool {
	return p.run.Log.Detail == model.DetailEstimated && slices.Contains(m.Classes, model.Attention)
}

// unclaimed returns the classes that take time, and to which the model gives none.
func (e *evidence) unclaimed() (missing []measurement) {
	for class := range model.NumClasses {
		seconds := only(func(p *point) float64 { return p.Kernels.Seconds[class] }, func(p *point) bool {
			claimed := slices.ContainsFunc(p.Matches, func(m projector.Match) bool { return m.Projected > 0 && slices.Contains(m.Classes, class) })
			return !claimed && (class != model.Attention || !p.Kernels.NoContexts)
		})
		if e.mean(seconds) > wrongShare*e.mean(func(p *point) float64 { return p.Seconds }) {
			c := &change{term: class.String(), part: &part{words: "those kernels take"}, columns: []*column{{seconds: seconds, means: e.means(seconds)}}}
			missing = append(missing, measurement{terms: []string{c.term}, correction: correction{[]*change{c}, []float64{1}}, wrong: true})
		}
	}
	return missing
}

func (e *evidence) measuredSuspect(m measurement, all correction) Suspect {
	s := e.suspect(m.correction, all)
	s.TiedWith, s.Factor, s.FactorLow, s.FactorHigh = m.terms[1:], m.factor, m.low, m.high
	s.Message = e.describe(m.only(func(c *change) bool { return c.term == s.Term })) + between(s)
	first, _ := lo.Find(e.points, func(p point) bool { return p.terms[s.Term] > 0 })
	switch {
	case s.Kind == kindMissing:
		s.Advice = "If one of the model's terms includes a missing class, say so, as in --term gemm=gemm+other."
	case len(s.TiedWith) > 0:
		s.Message = "the sum of " + list(m.terms, "and") + strings.TrimPrefix(s.Message, s.Term)
		s.Advice = "The traced steps show " + list(m.terms, "and") + " only together, as " + matchOf(&first, s.Term).Name() + "."
	case first.Kernels.Wait == 0 && s.Factor < 1 && slices.Contains(matchOf(&first, s.Term).Classes, model.Communication):
		s.Advice = "One rank's collectives include its wait for the others. Give every rank's trace to tell that apart."
	}
	return s
}

// traceNotes say what the traces leave unjudged.
func (e *evidence) traceNotes() (notes []string) {
	blind := e.where(func(p *point) bool { return p.Kernels.NoContexts })
	if len(blind.points) > 0 {
		notes = append(notes, "Attention is not judged in "+human.Plural(len(blind.points), "step")+" whose marks lack contexts. Give a recorder's log of the run with --contexts.")
	} else if slices.ContainsFunc(e.runs, func(r *Run) bool { return r.Log.Detail == model.DetailEstimated }) {
		notes = append(notes, "One figure stands for all contexts, so attention is judged only to a factor of 2, and never as too low in a prefill. Give a recorder's log of the run with --contexts.")
	}
	return append(notes, "Host time is not judged: a profiler lengthens it.")
}
