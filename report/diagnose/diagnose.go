// Package diagnose says which of a model's terms are wrong, by what factor and on which steps.
//
// A profiler trace measures each term, so its factors are read off. Other logs have only each step's
// total. For them it weighs readings: sets of faults, such as a term rescaled, a factor that varies with
// the batch, or work that the model lacks. It reports the likeliest, with ranges over all that fit.
package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

// leastSteps are needed to infer anything from totals.
const leastSteps = 30

// wrongUnit is a factor by which no model is off.
const wrongUnit = 50

// A Diagnosis is what "stepcheck diagnose --json" prints. Its MAPEs are estimates for the whole logs.
type Diagnosis struct {
	Schema    string       `json:"schema"`
	Projector string       `json:"projector"`
	Simulated bool         `json:"simulated"`
	Runs      []RunFigures `json:"runs"`

	MAPEPct          float64 `json:"mape_pct"`
	CorrectedMAPEPct float64 `json:"corrected_mape_pct"` // with all suspects corrected

	Suspects []Suspect `json:"suspects"` // worst first
	Terms    []Term    `json:"terms"`
	Notes    []string  `json:"notes"`

	evidence   *evidence
	correction correction
}

// RunFigures count a run's steps.
type RunFigures struct {
	Name    string       `json:"name"`
	Detail  model.Detail `json:"detail"`
	Steps   int          `json:"steps"`
	Sampled int          `json:"sampled"` // and scored
	Failed  int          `json:"failed"`
	Skipped int          `json:"skipped"`

	MAPEPct          model.Optional[float64] `json:"mape_pct,omitzero"` // missing if no step was scored
	CorrectedMAPEPct model.Optional[float64] `json:"corrected_mape_pct,omitzero"`
}

// A Term is one of the model's terms, as a share of the logs' projected time.
type Term struct {
	Term              string  `json:"term"`
	SharePct          float64 `json:"share_pct"`
	CorrectedSharePct float64 `json:"corrected_share_pct"`

	// The factor by which the term may be off, for all that the logs show. Both are 0 if no step has the term.
	FactorLow  float64 `json:"factor_low"`
	FactorHigh float64 `json:"factor_high"`
}

// New diagnoses the runs' projector. The runs are one body of evidence: either all profiler traces, or none.
func New(runs []*Run) (d *Diagnosis, err error) {
	traces := lo.CountBy(runs, func(r *Run) bool { return r.Log.Kernels != nil })
	switch {
	case traces > 0 && traces < len(runs):
		return nil, errors.New("diagnose profiler traces and other logs apart; a recorder's log of a traced run goes in --contexts")
	case traces > 0:
		d, err = ofTraces(runs)
	default:
		d, err = ofTotals(runs)
	}
	if err == nil {
		slices.SortStableFunc(d.Suspects, func(a, b Suspect) int { return cmp.Compare(b.harm, a.harm) })
	}
	return d, err
}

// ofTotals infers the faults from the steps' totals.
func ofTotals(runs []*Run) (*Diagnosis, error) {
	e := newEvidence(runs)
	if len(e.points) < leastSteps {
		return nil, fmt.Errorf("a diagnosis needs at least %d scored steps, and there are %d", leastSteps, len(e.points))
	}
	ratio := e.quantile(0.5, func(p *point) float64 { return p.Estimate.Seconds / p.Seconds })
	if ratio > wrongUnit || ratio < 1.0/wrongUnit {
		return nil, fmt.Errorf("the model's time for a step is %s; check its unit, which is seconds unless one follows", offBy(ratio))
	}
	floors := e.floors()
	readings := e.readings(floors)
	chosen := e.choose(readings)
	d := e.diagnosis(chosen.mean())
	d.Notes = slices.Insert(d.Notes, 0, underFloors(floors, d.correction)...)
	for _, subject := range lo.UniqMap(chosen.faults, func(c *change, _ int) any { return c.subject() }) {
		d.Suspects = append(d.Suspects, e.inferredSuspect(subject, chosen, readings))
	}
	for i, t := range d.Terms {
		low, high := e.span(t.Term, readings)
		// A fault that the logs cannot show is within the range too.
		rescaled := lo.Filter(readings, func(r *reading, _ int) bool { return r.rescales(t.Term) })
		if len(rescaled) > 0 && !chosen.rescales(t.Term) {
			least, most := e.span(t.Term, rescaled)
			low, high = min(low, least), max(high, most)
		}
		d.Terms[i].FactorLow, d.Terms[i].FactorHigh = low, high
	}
	return d, nil
}

// diagnosis returns the figures of the model as it is and with a correction.
func (e *evidence) diagnosis(c correction) *Diagnosis {
	d := &Diagnosis{
		Schema: "stepcheck.diagnosis/1", Projector: list(lo.UniqMap(e.runs, func(r *Run, _ int) string { return r.Projector }), "and"),
		Simulated: slices.ContainsFunc(e.runs, func(r *Run) bool { return r.Log.Simulated }),
		MAPEPct:   e.mape(correction{}), CorrectedMAPEPct: e.mape(c), Suspects: []Suspect{}, Terms: []Term{}, evidence: e, correction: c,
	}
	for _, r := range e.runs {
		f := RunFigures{Name: r.Log.Name, Detail: r.Log.Detail, Steps: r.seen, Sampled: len(r.steps), Failed: r.failed, Skipped: r.Log.Skipped}
		own := e.where(among([]*Run{r}))
		if len(own.points) > 0 {
			f.MAPEPct, f.CorrectedMAPEPct = model.Some(own.mape(correction{})), model.Some(own.mape(c))
		}
		d.Runs = append(d.Runs, f)
	}
	for _, term := range lo.Without(lo.Union(e.terms, lo.Map(c.changes, func(c *change, _ int) string { return c.term })), totalTerm) {
		d.Terms = append(d.Terms, Term{
			Term: term, SharePct: 100 * e.size(term) / e.size(totalTerm),
			CorrectedSharePct: 100 * e.mean(func(p *point) float64 { return c.term(term, p) }) / e.mean(c.project),
		})
	}
	d.Notes = d.notes()
	return d
}

// Failed returns how many sampled steps could not be projected.
func (d *Diagnosis) Failed() int { return lo.SumBy(d.Runs, func(r RunFigures) int { return r.Failed }) }

func (d *Diagnosis) suspects(term string) bool {
	return slices.ContainsFunc(d.Suspects, func(s Suspect) bool { return s.Term == term || slices.Contains(s.joint, term) })
}

// poorFit is the MAPE, in percent, above which what the suspects leave deserves a word.
const poorFit = 8

// notes returns what limits the diagnosis.
func (d *Diagnosis) notes() []string {
	e, notes := d.evidence, []string{}
	add := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	skipped := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Skipped })
	add(d.Failed() > 0, "Left out: %s whose projection failed.", human.Plural(d.Failed(), "step"))
	add(skipped > 0, "Left out: %s that the logs do not tell in full.", human.Plural(skipped, "skipped step"))
	if e.runs[0].Log.Kernels != nil {
		return append(notes, e.traceNotes()...)
	}
	add(e.termless > 0, "Left out: %s for which the model gave no terms.", human.Plural(e.termless, "step"))
	add(e.onlyTotal(), `The model gives only a total. To learn which term is wrong, print lines such as "kv_read time: 0.0031" before it, or reply with a "breakdown".`)
	add(e.ignored != nil, "Ignored, as longer than the total: %s.", list(e.ignored, "and"))
	add(e.overlaps, "The terms add up to more than the total, so each is given its share of it, and the factors are rough.")
	add(slices.Contains(e.terms, otherTerm), "%q is what the terms leave of the total.", otherTerm)
	add(slices.ContainsFunc(d.Runs, func(r RunFigures) bool { return r.Detail != model.DetailRequests }),
		"A log does not have each request's context, which blurs attention.")
	next := "'stepcheck replay' shows whether a run stalls or drifts."
	if len(e.deployments()) > 1 {
		next = "Diagnose each deployment alone."
	}
	add(d.CorrectedMAPEPct > poorFit, "A MAPE of %s is left that no term explains. %s", human.Percent(d.CorrectedMAPEPct), next)
	return notes
}
