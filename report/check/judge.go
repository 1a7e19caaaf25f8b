package check

import (
	"fmt"
	"math"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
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
	paired, left := make([]*Score, len(runs)), []*Score(nil)
	if baseline != nil {
		paired, left = baseline.pair(runs)
	}
	for i, run := range runs {
		r.Runs = append(r.Runs, judge(run, baseline != nil, paired[i]))
	}
	r.Outcome, r.Notes = r.outcome(), r.notes(left)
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
	case all.Count == 0:
		return "no " + r.Score.words().unit + " was scored"
	case all.Failed > 0 && !r.Limits.MinScored.Known:
		return "the projection of " + human.Plural(all.Failed, r.Score.words().unit) + " failed, and no min-scored limit allows for that"
	}
	return ""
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

// notes returns what a reader should know about the scores, given the baseline's that have no run.
func (r *Report) notes(left []*Score) []string {
	notes, unjudged := []string{}, 0
	for _, v := range r.Runs {
		notes = append(notes, v.caveats(v.Name)...)
		unjudged += lo.CountBy(v.Moved, func(f Finding) bool { return f.tooFew })
		if v.then == nil || v.Projector == "" {
			continue
		}
		if v.Projector != v.then.Projector {
			notes = append(notes, fmt.Sprintf("The projector is %s, and was %s in the baseline.", v.Projector, v.then.Projector))
		}
		if v.Deployment != v.then.Deployment {
			notes = append(notes, fmt.Sprintf("The deployment of %s is %q, and was %q in the baseline.", v.Name, v.Deployment, v.then.Deployment))
		}
	}
	for _, score := range left {
		notes = append(notes, "The baseline also has "+score.Name+", which was not checked.")
	}
	if unjudged > 0 {
		notes = append(notes, "Predictions also moved in "+human.Plural(unjudged, "batch size")+" with too few steps to judge; --json lists them.")
	}
	return lo.Uniq(notes)
}

// caveats are what limits the score's own figures. They call it by the given name.
func (s *Score) caveats(name string) (caveats []string) {
	if s.Simulated {
		caveats = append(caveats, name+" is simulated, not measured: it proves nothing about a model's accuracy.")
	}
	if len(s.EfficiencyRange) == 2 {
		caveats = append(caveats, fmt.Sprintf("%s has windows, so its only error is that of the model's level. The efficiency lies between %s and %s.",
			name, human.Ratio(s.EfficiencyRange[0]), human.Ratio(s.EfficiencyRange[1])))
	}
	if s.noContexts {
		caveats = append(caveats, name+" is a trace without contexts, so attention is not judged; see --contexts.")
	}
	if s.unclassed {
		caveats = append(caveats, name+" has too many unknown kernels for its terms to be judged; see --kernel-classes.")
	}
	if s.InSample {
		caveats = append(caveats, name+" was in the model's fit, so its error understates that on other runs.")
	}
	return caveats
}

// Defaults for what [Limits] leave out.
const (
	defaultMinSteps  = 20
	defaultTolerance = 1.0
)

// Limits are what a run must meet, as a whole and in each group. All are in percent,
// and one that is missing is not checked.
type Limits struct {
	MaxMAPE model.Optional[float64]
	MaxBias model.Optional[float64] // in either direction
	MaxP95  model.Optional[float64]

	// MinScored is the least share of steps that are neither skipped nor failed. Without
	// it, a failed projection is an error.
	MinScored model.Optional[float64]

	// MinSteps is the fewest steps with which a group or a part of one is judged; 20 if missing.
	// The whole run is always judged.
	MinSteps model.Optional[int]

	// Tolerance is the percentage points by which a figure may be worse than in the
	// baseline; 1 if missing.
	Tolerance model.Optional[float64]
}

func (l Limits) any() bool {
	return l.MaxMAPE.Known || l.MaxBias.Known || l.MaxP95.Known || l.MinScored.Known
}

// enough reports whether a figure made from so many of a group's steps is judged. A sample judges
// every phase that the whole log would.
func (l Limits) enough(g Group, steps int) bool {
	return steps > 0 && (g.isWhole() || g.isTerm || steps+g.Unsampled >= l.MinSteps.Or(defaultMinSteps))
}

// exceeded returns a finding for each limit that the whole or a group does not meet.
func (l Limits) exceeded(s *Score, g Group) (found []Finding) {
	over := func(figure string, value float64, limit model.Optional[float64]) {
		if limit.Known && !(math.Abs(value) <= limit.Value) && l.enough(g, g.Count) {
			found = append(found, g.finding(kindLimit, "%s %s is over the limit of %v%%", figure, beside(value, limit.Value), limit.Value))
		}
	}
	over("MAPE", g.MAPEPct, l.MaxMAPE)
	over("bias", g.BiasPct, l.MaxBias)
	over("p95 error", g.P95APEPct, l.MaxP95)
	share := s.scoredPct(g)
	if l.MinScored.Known && share < l.MinScored.Value && l.enough(g, g.Count+g.Failed) {
		found = append(found, g.finding(kindLimit, "%s of %ss were scored, under the limit of %v%%", beside(share, l.MinScored.Value), s.words().unit, l.MinScored.Value))
	}
	return found
}

// beside writes a percentage with the decimals that it takes to tell it from a limit.
func beside(pct, limit float64) string {
	decimals := 1
	for decimals < 6 && math.Abs(math.Abs(pct)-limit) < math.Pow10(-decimals) {
		decimals++
	}
	if math.Abs(pct) >= 1e6 {
		return fmt.Sprintf("%.3g%%", pct)
	}
	return strconv.FormatFloat(pct, 'f', decimals, 64) + "%"
}

// SampleLeast returns how many steps a sample of the named run should have of each phase: enough to
// judge it, unless the baseline, which may be nil, was sampled otherwise.
func (l Limits) SampleLeast(name string, baseline *Baseline) int {
	sampled := lo.Filter(lo.FromPtr(baseline).Runs, func(s Score, _ int) bool { return s.Unsampled > 0 })
	if len(sampled) == 0 {
		return l.MinSteps.Or(defaultMinSteps)
	}
	return lo.FindOrElse(sampled, sampled[0], func(s Score) bool { return s.Name == name }).SampleLeast
}
