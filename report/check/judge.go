package check

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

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

// Limits are what a run must meet, as a whole and in each group. They are flags, and the keys of a suite. A nil one is not stated.
type Limits struct {
	MaxMAPE   *Percent `name:"max-mape" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-mape,omitempty" help:"Fail above this MAPE, the mean absolute percentage error of a step."`
	MaxBias   *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-bias,omitempty" help:"Fail above this bias, the mean signed error, in either direction."`
	MaxP95    *Percent `name:"max-p95" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-p95,omitempty" help:"Fail if the 95th percentile of the absolute error is above this."`
	MinScored *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"min-scored,omitempty" help:"Fail if a smaller share of the steps is scored. Without it, a failed projection is an error."`
	MinSteps  *int     `group:"Limits, on the whole and on each phase" placeholder:"N" yaml:"min-steps,omitempty" help:"A phase or batch size with fewer steps is not judged (default: 20)."`
	Tolerance *Percent `group:"Baseline" placeholder:"POINTS" yaml:"tolerance,omitempty" help:"The percentage points by which a figure may get worse (default: 1)."`
}

// Check refuses limits that make no sense.
func (l Limits) Check() error {
	switch {
	case l.MinScored != nil && *l.MinScored > 100:
		return errors.New("min-scored cannot be over 100")
	case l.MinSteps != nil && *l.MinSteps < 0:
		return errors.New("min-steps cannot be negative")
	}
	return nil
}

// A Percent is a limit that may be written as 7.5 or as 7.5%.
type Percent float64

// UnmarshalText refuses what no figure could be held to: NaN would pass everything.
func (p *Percent) UnmarshalText(text []byte) error {
	value, err := strconv.ParseFloat(strings.TrimSpace(strings.TrimSuffix(strings.TrimSpace(string(text)), "%")), 64)
	if err != nil || !(value >= 0) || math.IsInf(value, 0) {
		return fmt.Errorf("expected a percentage such as 7.5, found %q", text)
	}
	*p = Percent(value)
	return nil
}

// UnmarshalYAML is UnmarshalText with the line in its error.
func (p *Percent) UnmarshalYAML(node *yaml.Node) error {
	err := p.UnmarshalText([]byte(node.Value))
	if err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return nil
}

func (l Limits) minSteps() int { return lo.FromPtrOr(l.MinSteps, 20) }

// enough reports whether a figure made from so many of a group's steps is judged. A sample judges
// every phase that the whole log would.
func (l Limits) enough(g Group, steps int) bool {
	return steps > 0 && (g.isWhole() || g.isTerm || steps+g.Unsampled >= l.minSteps())
}

// exceeded returns a finding for each limit that the whole or a group does not meet.
func (l Limits) exceeded(s *Score, g Group) (found []Finding) {
	over := func(figure string, value float64, limit *Percent) {
		if limit != nil && !(Percent(math.Abs(value)) <= *limit) && l.enough(g, g.Count) {
			found = append(found, g.finding(kindLimit, "%s %s is over the limit of %v%%", figure, beside(value, *limit), *limit))
		}
	}
	over("MAPE", g.MAPEPct, l.MaxMAPE)
	over("bias", g.BiasPct, l.MaxBias)
	over("p95 error", g.P95APEPct, l.MaxP95)
	share := s.scoredPct(g)
	if l.MinScored != nil && Percent(share) < *l.MinScored && l.enough(g, g.Count+g.Failed) {
		found = append(found, g.finding(kindLimit, "%s of %ss were scored, under the limit of %v%%", beside(share, *l.MinScored), s.words().unit, *l.MinScored))
	}
	return found
}

// beside writes a percentage with the decimals that it takes to tell it from a limit.
func beside(pct float64, limit Percent) string {
	if math.Abs(pct) >= 1e6 {
		return fmt.Sprintf("%.3g%%", pct)
	}
	decimals := math.Ceil(-math.Log10(math.Abs(math.Abs(pct) - float64(limit))))
	return fmt.Sprintf("%.*f%%", int(min(max(decimals, 1), 6)), pct)
}

// SampleLeast returns how many steps a sample of the named run should have of each phase: enough to
// judge it, unless the baseline, which may be nil, was sampled otherwise.
func (l Limits) SampleLeast(name string, baseline *Baseline) int {
	sampled := lo.Filter(lo.FromPtr(baseline).Runs, func(s Score, _ int) bool { return s.Unsampled > 0 })
	if len(sampled) == 0 {
		return l.minSteps()
	}
	return lo.FindOrElse(sampled, sampled[0], func(s Score) bool { return s.Name == name }).SampleLeast
}
