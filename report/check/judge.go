package check

import (
	"cmp"
	"fmt"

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
	Schema  string      `json:"schema"`
	Outcome Outcome     `json:"outcome"`
	Runs    []Verdict   `json:"runs"`
	Notes   human.Notes `json:"notes"` // what a reader should know beside the figures
}

// A Verdict is a run's score and what came of it.
type Verdict struct {
	Score
	Outcome    Outcome   `json:"outcome"`
	Failures   []Finding `json:"failures"`              // of an informational run, what would have failed
	Moved      []Finding `json:"moved"`                 // where predictions changed without failing
	MovedTerms []Finding `json:"moved_terms,omitempty"` // which of the model's terms changed

	limits Limits
	then   *Score // the baseline's; nil if there is none
}

// A Finding is something that a check found in a group.
type Finding struct {
	// Kind is "error", "limit", "worse", "log_changed", "sample_changed",
	// "not_in_baseline", "moved" or "terms".
	Kind    string `json:"kind"`
	Name    string `json:"phase"` // as in Group
	Part    string `json:"size,omitempty"`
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
	return Finding{Kind: kind, Name: g.Name, Part: g.Part, Message: fmt.Sprintf(format, args...)}
}

// String returns the message behind its group.
func (f Finding) String() string {
	if f.Kind != kindLimit && f.Kind != kindWorse && f.Kind != kindMoved {
		return f.Message
	}
	return Group{Name: f.Name, Part: f.Part}.label() + ": " + f.Message
}

// Judge holds each run against its limits, and against baseline unless that is nil.
func Judge(runs []Run, baseline *Baseline) *Report {
	r := &Report{Schema: reportSchema}
	paired, left := baseline.pair(runs)
	for i, run := range runs {
		r.Runs = append(r.Runs, judge(run, baseline != nil, paired[i]))
	}
	r.Outcome = lo.FindOrElse([]Outcome{Errored, Failed, Passed}, Unchecked, func(o Outcome) bool { return r.count(o) > 0 || len(runs) == 0 })
	r.Notes = r.notes(left)
	return r
}

func judge(run Run, hasBaseline bool, then *Score) Verdict {
	v := Verdict{Score: run.Score, Failures: []Finding{}, Moved: []Finding{}, limits: run.Limits, then: then}
	cause := run.fault()
	if cause != "" {
		v.Outcome, v.Failures = Errored, append(v.Failures, v.whole().finding(kindError, "%s", cause))
		return v
	}
	for _, g := range v.mainGroups() {
		v.Failures = append(v.Failures, run.Limits.exceeded(&v.Score, g)...)
	}
	if hasBaseline {
		v.holdToBaseline()
	}
	switch {
	case run.Informational:
		v.Outcome = Informational
	case len(v.Failures) > 0:
		v.Outcome = Failed
	case hasBaseline || cmp.Or(run.Limits.MaxMAPE, run.Limits.MaxBias, run.Limits.MaxP95, run.Limits.MinScored) != nil:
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
	case all.Count == 0:
		return "no " + r.Score.words().unit + " was scored"
	case all.Failed > 0 && r.Limits.MinScored == nil:
		return "the projection of " + human.Plural(all.Failed, r.Score.words().unit) + " failed, and no min-scored limit allows for that"
	}
	return ""
}

func (r *Report) count(outcome Outcome) int {
	return lo.CountBy(r.Runs, func(v Verdict) bool { return v.Outcome == outcome })
}

// notes returns what a reader should know about the scores, given the baseline's that have no run.
func (r *Report) notes(left []*Score) []string {
	notes, unjudged := human.Notes{}, 0
	for _, v := range r.Runs {
		notes = append(notes, v.caveats(v.Name)...)
		unjudged += lo.CountBy(v.Moved, func(f Finding) bool { return f.tooFew })
		if v.then != nil && v.Projector != "" {
			notes.AddIf(v.Projector != v.then.Projector, "The projector is %s, and was %s in the baseline.", v.Projector, v.then.Projector)
			notes.AddIf(v.Deployment != v.then.Deployment, "The deployment of %s is %q, and was %q in the baseline.", v.Name, v.Deployment, v.then.Deployment)
		}
	}
	for _, score := range left {
		notes = append(notes, "The baseline also has "+score.Name+", which was not checked.")
	}
	notes.AddIf(unjudged > 0, "Predictions also moved in %s with too few steps to judge; --json lists them.", human.Plural(unjudged, "batch size"))
	return lo.Uniq(notes)
}

// caveats are what limits the score's own figures. They call it by the given name.
func (s *Score) caveats(name string) (notes human.Notes) {
	notes.AddIf(s.Simulated, "%s is simulated, not measured: it proves nothing about a model's accuracy.", name)
	notes.AddIf(s.EfficiencyRange != nil, "%s has windows, so its only error is that of the model's level. The efficiency lies between %s and %s.",
		name, human.Ratio(lo.FirstOrEmpty(s.EfficiencyRange)), human.Ratio(lo.LastOrEmpty(s.EfficiencyRange)))
	notes.AddIf(s.noContexts, "%s is a trace without contexts, so attention is not judged; see --contexts.", name)
	notes.AddIf(s.guessed, "%s is a trace with one figure for all contexts, so attention has only the error that no context within a factor of 2 explains.", name)
	notes.AddIf(s.unclassed, "%s has too many unknown kernels for its terms to be judged; see --kernel-classes.", name)
	notes.AddIf(s.InSample, "%s was in the model's fit, so its error understates that on other runs.", name)
	return notes
}
