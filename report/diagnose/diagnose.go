// Package diagnose says which of a model's terms are wrong, by what factor and on which steps.
//
// A profiler trace measures each term, so its factors are read off. Other logs have only each step's
// total. For them it weighs readings: sets of faults, such as a term rescaled, a factor that varies with
// the batch, or work that the model lacks. It reports the likeliest, with ranges over all that fit.
package diagnose

import (
	"cmp"
	"errors"
	"slices"

	"stepcheck/projector"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

// A Diagnosis is what "stepcheck diagnose --json" prints. Its MAPEs are estimates for the whole logs.
type Diagnosis struct {
	Schema    string       `json:"schema"`
	Projector string       `json:"projector"`
	Simulated bool         `json:"simulated"`
	Runs      []RunFigures `json:"runs"`

	MAPEPct          float64 `json:"mape_pct"`
	CorrectedMAPEPct float64 `json:"corrected_mape_pct"` // with all suspects corrected

	Suspects []Suspect   `json:"suspects"` // worst first
	Terms    []Term      `json:"terms"`
	Notes    human.Notes `json:"notes"`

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
func New(runs []*Run) (*Diagnosis, error) { return diagnose(runs, pointsOf(runs)) }

func diagnose(runs []*Run, points []*point) (d *Diagnosis, err error) {
	switch lo.CountBy(runs, (*Run).traced) {
	case 0:
		d, err = ofTotals(runs, points)
	case len(runs):
		d, err = ofTraces(runs, points)
	default:
		err = errors.New("diagnose profiler traces and other logs apart; a recorder's log of a traced run goes in --contexts")
	}
	if err == nil {
		slices.SortStableFunc(d.Suspects, func(a, b Suspect) int { return cmp.Compare(b.harm, a.harm) })
	}
	return d, err
}

// diagnosis returns the figures of the model as it is and with a correction.
func (e *evidence) diagnosis(c correction) *Diagnosis {
	d := &Diagnosis{
		Schema: "stepcheck.diagnosis/1", Projector: human.List(lo.Uniq(lo.Map(e.runs, func(r *Run, _ int) string { return r.Projector })), "and"),
		MAPEPct: e.mape(nil), CorrectedMAPEPct: e.mape(c), Suspects: []Suspect{}, Terms: []Term{}, Notes: human.Notes{},
		evidence: e, correction: c,
	}
	for _, r := range e.runs {
		f := RunFigures{Name: r.Log.Name, Detail: r.Log.Detail, Steps: r.seen, Sampled: len(r.Steps), Failed: r.failed, Skipped: r.Log.Skipped}
		own := e.where(func(p *point) bool { return p.run == r })
		if own.rms() > 0 {
			f.MAPEPct, f.CorrectedMAPEPct = model.Some(e.within(own).mape(nil)), model.Some(e.within(own).mape(c))
		}
		d.Runs, d.Simulated = append(d.Runs, f), d.Simulated || r.Log.Simulated
	}
	for _, term := range lo.Without(lo.Union(e.terms, lo.Map(c, func(v value, _ int) string { return v.terms[0] })), totalTerm) {
		share := func(c correction) float64 {
			return 100 * e.mean(e.corrected(term, c)) / e.mean(e.corrected(totalTerm, c))
		}
		d.Terms = append(d.Terms, Term{Term: term, SharePct: share(nil), CorrectedSharePct: share(c)})
	}
	skipped := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Skipped })
	d.Notes.AddIf(d.Failed() > 0, "Left out: %s whose projection failed.", human.Plural(d.Failed(), "step"))
	d.Notes.AddIf(skipped > 0, "Left out: %s that the logs do not tell in full.", human.Plural(skipped, "skipped step"))
	return d
}

// Failed returns how many sampled steps could not be projected.
func (d *Diagnosis) Failed() int { return lo.SumBy(d.Runs, func(r RunFigures) int { return r.Failed }) }

// A Run is a sample of one log's steps, with a model's estimate of each. It keeps every scored
// step, so give it the results of a replay with a balanced sample.
type Run struct {
	Log        model.Run         // with the deployment as it was named
	Projector  string            // its name
	Deployment *model.Deployment // nil if the built-in model does not know it
	Terms      projector.TermMap // for a fit of knobs to a profiler's trace
	Steps      []Step            // in log order

	logged, sampled [model.NumPhases]int
	seen, failed    int
	seconds         float64
}

// A Step is a sampled step.
type Step struct {
	Batch    model.Batch
	Seconds  float64
	Kernels  *model.Kernels
	Matches  []projector.Match
	Estimate model.Estimate
}

// Add takes the run's next result. It fits [projector.Replay] as its deliver function.
func (r *Run) Add(result *projector.Result) error {
	step := &result.Step
	phase := step.Batch.Totals().Phase()
	r.logged[phase]++
	r.seen++
	r.seconds += step.Seconds
	switch {
	case result.Err != nil:
		r.failed++
	case result.Scored():
		r.sampled[phase]++
		r.Steps = append(r.Steps, Step{slices.Clone(step.Batch), step.Seconds, step.Kernels, result.Matches, result.Estimate})
	}
	return nil
}

// Weight returns how many of the log's steps a sampled one stands for.
func (r *Run) Weight(s Step) float64 {
	phase := s.Batch.Totals().Phase()
	return float64(r.logged[phase]) / float64(r.sampled[phase])
}

func (r *Run) traced() bool { return r.Log.Kernels != nil }
