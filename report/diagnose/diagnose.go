// Package diagnose says which of a model's terms are wrong, by what factor and on which steps.
//
// It tries small corrections: a term rescaled, a term whose factor varies with the batch, and
// work that the model lacks. A correction counts only if it clearly helps on stretches of the
// logs that its fit did not see, so a sound model has no suspects.
package diagnose

import (
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

// leastSteps gives each block a few steps.
const leastSteps = 3 * Blocks

// A Diagnosis is what "stepcheck diagnose --json" prints. Its MAPEs are estimates for the whole logs.
type Diagnosis struct {
	Schema    string       `json:"schema"`
	Projector string       `json:"projector"`
	Simulated bool         `json:"simulated"`
	Runs      []RunFigures `json:"runs"`

	MAPEPct          float64 `json:"mape_pct"`
	CorrectedMAPEPct float64 `json:"corrected_mape_pct"` // with all suspects corrected, on held-out blocks

	Suspects []Suspect `json:"suspects"` // worst first
	Terms    []Term    `json:"terms"`
	Notes    []string  `json:"notes"`

	// SecondOpinion says where the calibrated built-in model splits the time in a very different
	// way from the corrected model: a sign of faults that cancel in these logs.
	SecondOpinion string `json:"second_opinion,omitempty"`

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

	// ResolutionPct is about the least error that would have made the term a suspect. It is
	// missing for a suspect, and for a term that these logs do not check.
	ResolutionPct model.Optional[float64] `json:"resolution_pct,omitzero"`
}

// New diagnoses the runs' projector. The runs are one body of evidence.
func New(runs []*Run) (*Diagnosis, error) {
	e := newEvidence(runs)
	if len(e.points) < leastSteps {
		return nil, fmt.Errorf("a diagnosis needs at least %d scored steps, and there are %d", leastSteps, len(e.points))
	}
	changes := e.changes()
	r := newReference(e)
	chosen, rival := e.choose(changes, r)
	chosen = e.settle(chosen, changes, r)
	found := e.try(e.refine(chosen))
	projectors := lo.Uniq(lo.Map(runs, func(r *Run, _ int) string { return r.Projector }))
	d := &Diagnosis{
		Schema: "stepcheck.diagnosis/1", Projector: list(projectors),
		Runs:      lo.Map(runs, func(r *Run, _ int) RunFigures { return e.figures(r, found) }),
		Simulated: slices.ContainsFunc(runs, func(r *Run) bool { return r.Log.Simulated }),
		MAPEPct:   e.mape(correction{}), CorrectedMAPEPct: e.heldOutMAPE(found),
		Suspects: e.suspects(found, chosen, changes, r), Terms: e.shares(found.correction),
		SecondOpinion: r.opinion(e, found.correction), evidence: e, correction: found.correction,
	}
	for i, t := range d.Terms {
		if !d.suspects(t.Term) {
			d.Terms[i].ResolutionPct = e.resolution(t.Term, chosen)
		}
	}
	d.Notes = d.notes()
	if rival != nil {
		d.Notes = append(d.Notes, e.describeRival(chosen, rival))
	}
	return d, nil
}

func (d *Diagnosis) suspects(term string) bool {
	return slices.ContainsFunc(d.Suspects, func(s Suspect) bool { return s.Term == term })
}

func (e *evidence) figures(r *Run, t *trial) RunFigures {
	f := RunFigures{Name: r.Log.Name, Detail: r.Log.Detail, Steps: r.seen, Sampled: len(r.steps), Failed: r.failed, Skipped: r.Log.Skipped}
	own := &evidence{points: lo.Filter(e.points, func(p point, _ int) bool { return p.run == r })}
	if len(own.points) > 0 {
		f.MAPEPct, f.CorrectedMAPEPct = model.Some(own.mape(correction{})), model.Some(own.heldOutMAPE(t))
	}
	return f
}

func (e *evidence) shares(c correction) []Term {
	before := e.mean(correction{}.project)
	after := e.mean(c.project)
	names := slices.Clone(e.terms)
	for _, change := range c.changes {
		if change.term != totalTerm && !slices.Contains(names, change.term) {
			names = append(names, change.term)
		}
	}
	return lo.Map(names, func(term string, _ int) Term {
		return Term{
			Term: term, SharePct: 100 * e.size(term) / before,
			CorrectedSharePct: 100 * e.mean(func(p *point) float64 { return c.term(term, p) }) / after,
		}
	})
}

// unexplained is the MAPE, in percent, above which what the suspects leave deserves a word.
const unexplained = 8

// notes returns what limits the diagnosis.
func (d *Diagnosis) notes() []string {
	e, notes := d.evidence, []string{}
	add := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	failed := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Failed })
	skipped := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Skipped })
	add(failed > 0, "Left out: %s whose projection failed.", human.Plural(failed, "step"))
	add(skipped > 0, "Left out: %s that the logs do not tell in full.", human.Plural(skipped, "skipped step"))
	add(e.termless > 0, "Left out: %s for which the model gave no terms.", human.Plural(e.termless, "step"))
	add(e.terms == nil, `The model gives only a total. To learn which term is wrong, print lines such as "kv_read time: 0.0031" before it, or reply with a "breakdown".`)
	add(e.ignored != nil, "Ignored, as longer than the total: %s.", list(e.ignored))
	add(e.overlaps, "The terms add up to more than the total, so each is given its share of it, and the factors are rough.")
	add(slices.Contains(e.terms, otherTerm), "%q is what the terms leave of the total.", otherTerm)
	add(slices.ContainsFunc(d.Runs, func(r RunFigures) bool { return r.Detail != model.DetailRequests }),
		"A log does not have each request's context, which blurs attention.")
	next := lo.Ternary(len(e.deployments()) > 1, "Diagnose each deployment alone.", "'stepcheck replay' shows whether a run stalls or drifts.")
	add(d.CorrectedMAPEPct > unexplained, "A MAPE of %s is left that no term explains. %s", human.Percent(d.CorrectedMAPEPct), next)
	add(d.SecondOpinion != "", "Note that %s. Another term may be making up for it, which would not hold on another deployment.", d.SecondOpinion)
	checked := lo.FilterMap(d.Terms, func(t Term, _ int) (string, bool) { return t.Term, t.ResolutionPct.Known })
	return append(notes, e.blindSpots(checked, d.correction)...)
}
