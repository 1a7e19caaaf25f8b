package check

import (
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

const reportSchema = "stepcheck.check/1"

// A Run is a score, and what it is held to.
type Run struct {
	Score  Score
	Limits Limits

	// Informational marks a run that is reported but cannot fail, such as a throttled
	// one, which would reward a wrong model.
	Informational bool

	Err error // the run could not be scored; Score needs only its name
}

// An Outcome is what became of a run, or of a whole check.
type Outcome string

// The outcomes.
const (
	Passed        Outcome = "passed"
	Failed        Outcome = "failed"
	Errored       Outcome = "error"         // nothing was scored, or projections failed that no limit allows for
	Informational Outcome = "informational" // of a run only
	Unchecked     Outcome = "unchecked"     // there was no limit and no baseline
)

// A Report is the result of a check. Its JSON form is what "stepcheck check --json" prints.
type Report struct {
	Schema  string    `json:"schema"`
	Outcome Outcome   `json:"outcome"`
	Runs    []Verdict `json:"runs"`
	Notes   []string  `json:"notes"` // what a reader should know beside the figures
}

// A Verdict is a run's score and what came of it.
type Verdict struct {
	Score
	Outcome    Outcome   `json:"outcome"`
	Failures   []Finding `json:"failures"`              // of an informational run, what would have failed
	Moved      []Finding `json:"moved"`                 // where predictions changed without failing
	MovedTerms []Finding `json:"moved_terms,omitempty"` // which of the model's terms changed

	limits Limits
}

// A Finding is something that a check found in a group of steps.
type Finding struct {
	// Kind is "error", "limit", "worse", "log_changed", "sample_changed",
	// "not_in_baseline", "moved" or "terms".
	Kind    string `json:"kind"`
	Phase   string `json:"phase"`
	Size    string `json:"size,omitempty"`
	Message string `json:"message"`

	tooFew bool // the group has too few steps to be judged
}

const (
	kindError         = "error"
	kindLimit         = "limit"
	kindWorse         = "worse"
	kindLogChanged    = "log_changed"
	kindSampleChanged = "sample_changed"
	kindNotInBaseline = "not_in_baseline"
	kindMoved         = "moved"
	kindTerms         = "terms"
)

func (g Group) finding(kind, format string, args ...any) Finding {
	return Finding{Kind: kind, Phase: g.Phase, Size: g.Size, Message: fmt.Sprintf(format, args...)}
}

// String returns the message behind the phase and size.
func (f Finding) String() string {
	if f.Kind != kindLimit && f.Kind != kindWorse && f.Kind != kindMoved {
		return f.Message
	}
	return Group{Phase: f.Phase, Size: f.Size}.label() + ": " + f.Message
}

// Judge holds each run against its limits, and against baseline unless that is nil.
func Judge(runs []Run, baseline *Baseline) *Report {
	report := &Report{Schema: reportSchema, Notes: []string{}}
	paired, left := make([]*Score, len(runs)), []*Score(nil)
	if baseline != nil {
		paired, left = baseline.pair(runs)
	}
	for i, run := range runs {
		report.Runs = append(report.Runs, judge(run, baseline != nil, paired[i]))
		report.noteRun(&run.Score, paired[i])
	}
	for _, score := range left {
		report.notef("The baseline also has %s, which was not checked.", score.Name)
	}
	report.noteUnjudged()
	report.Outcome = report.outcome()
	return report
}

func judge(run Run, hasBaseline bool, then *Score) Verdict {
	v := Verdict{Score: run.Score, Failures: []Finding{}, Moved: []Finding{}, limits: run.Limits}
	cause := run.fault()
	if cause != "" {
		v.Outcome, v.Failures = Errored, append(v.Failures, v.whole().finding(kindError, "%s", cause))
		return v
	}
	for _, g := range v.phases() {
		v.Failures = append(v.Failures, run.Limits.exceeded(&v.Score, g)...)
	}
	why, is := incomparable(&v.Score, then)
	if hasBaseline && is {
		v.Failures = append(v.Failures, why)
	} else if hasBaseline {
		worse, moved := run.Limits.changes(&v.Score, then)
		v.Failures, v.Moved = append(v.Failures, worse...), append(v.Moved, moved...)
		v.MovedTerms = movedTerms(&v.Score, then)
	}
	switch {
	case run.Informational:
		v.Outcome = Informational
	case len(v.Failures) > 0:
		v.Outcome = Failed
	case hasBaseline || run.Limits.any():
		v.Outcome = Passed
	default:
		v.Outcome = Unchecked
	}
	return v
}

// fault says why the run cannot be judged, or returns "".
func (r *Run) fault() string {
	switch all := r.Score.whole(); {
	case r.Err != nil:
		return r.Err.Error()
	case all.Steps == 0:
		return "no " + r.Score.unit() + " was scored"
	case all.Failed > 0 && !r.Limits.MinScored.Known:
		return "the projection of " + human.Plural(all.Failed, r.Score.unit()) + " failed, and no min-scored limit allows for that"
	}
	return ""
}

// phases returns the groups of the whole and of each phase.
func (s *Score) phases() []Group {
	if len(s.Groups) == 0 {
		return []Group{s.whole()}
	}
	return slices.DeleteFunc(slices.Clone(s.Groups), func(g Group) bool { return g.Size != "" })
}

func (r *Report) outcome() Outcome {
	if len(r.Runs) == 0 {
		return Errored
	}
	for _, outcome := range []Outcome{Errored, Failed, Passed} {
		if r.count(outcome) > 0 {
			return outcome
		}
	}
	return Unchecked
}

func (r *Report) count(outcome Outcome) int {
	return lo.CountBy(r.Runs, func(v Verdict) bool { return v.Outcome == outcome })
}

// noteRun adds what a reader should know about a score. then may be nil.
func (r *Report) noteRun(now, then *Score) {
	if now.Simulated {
		r.notef("%s is simulated, not measured: it proves nothing about a model's accuracy.", now.Name)
	}
	if now.InSample {
		r.notef("The model was fitted on %s, so its error there understates the error on other runs.", now.Name)
	}
	all := now.whole()
	if now.Unsampled > 0 {
		r.notef("%s is scored on a sample: %s of its %s.", now.Name,
			human.Count(all.Steps+all.Failed), human.Plural(all.Steps+all.Failed+now.Unsampled, "step"))
	}
	if then == nil || now.Projector == "" {
		return
	}
	if now.Projector != then.Projector {
		r.notef("The projector is %s, and was %s in the baseline.", now.Projector, then.Projector)
	}
	if now.Deployment != then.Deployment {
		r.notef("The deployment of %s is %q, and was %q in the baseline.", now.Name, now.Deployment, then.Deployment)
	}
}

// noteUnjudged counts the moves that only the JSON lists.
func (r *Report) noteUnjudged() {
	sizes := 0
	for _, v := range r.Runs {
		sizes += lo.CountBy(v.Moved, func(f Finding) bool { return f.tooFew })
	}
	if sizes > 0 {
		r.notef("Predictions also moved in %s with too few steps to judge; --json lists them.", human.Plural(sizes, "batch size"))
	}
}

func (r *Report) notef(format string, args ...any) {
	note := fmt.Sprintf(format, args...)
	if !slices.Contains(r.Notes, note) {
		r.Notes = append(r.Notes, note)
	}
}

func (r *Report) ofResults() bool { return len(r.Runs) > 0 && r.Runs[0].Detail == detailResults }

// summary returns the outcome in one sentence.
func (r *Report) summary() string {
	runs := human.Plural(len(r.Runs), lo.Ternary(r.ofResults(), "figure", "run"))
	switch r.Outcome {
	case Errored:
		return fmt.Sprintf("Error: %d of %s could not be checked.", r.count(Errored), runs)
	case Failed:
		return fmt.Sprintf("Failed: %d of %s.", r.count(Failed), runs)
	case Passed:
		judged := r.count(Passed)
		if judged < len(r.Runs) {
			return fmt.Sprintf("Passed: %d of %s; the rest were not judged.", judged, runs)
		}
		return "Passed: " + runs + "."
	}
	return "Scored " + runs + ". None had a limit or a baseline, so none could fail."
}
