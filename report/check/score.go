// Package check decides whether a model is accurate enough, and whether it has got worse.
//
// A [Scorer] turns a run's results into a [Score]. [Judge] holds scores against their
// [Limits] and a [Baseline], and its [Report] is a report.Document or JUnit XML.
//
// Errors of opposite sign cancel, so each phase is judged as well as the whole, and
// against a baseline each size of batch too.
package check

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// A Score is a model's accuracy on one run, as a baseline stores it.
type Score struct {
	Name       string `json:"name" yaml:"name"`
	Projector  string `json:"projector,omitempty" yaml:"projector"`   // for people; any text
	Deployment string `json:"deployment,omitempty" yaml:"deployment"` // likewise

	Clock     string       `json:"clock,omitempty" yaml:"clock"`
	Detail    model.Detail `json:"detail,omitempty" yaml:"detail"`
	Simulated bool         `json:"simulated,omitempty" yaml:"simulated"`

	// InSample marks a run that the model was fitted on, whose errors are therefore optimistic.
	InSample bool `json:"in_sample,omitempty" yaml:"in_sample"`

	// Digests of the steps, sampled or not. They do not depend on the log's format or on the model.
	Batches string `json:"batches" yaml:"batches"`
	Times   string `json:"times" yaml:"times"`
	// Reading numbers the rules by which the log became steps. It is 0 for the first release's.
	Reading int `json:"reading,omitempty" yaml:"reading"`

	Idle       int `json:"idle" yaml:"idle"`
	Skipped    int `json:"skipped" yaml:"skipped"`
	Unselected int `json:"unselected" yaml:"unselected"` // left out by the caller, as a warm-up is
	Unsampled  int `json:"unsampled" yaml:"unsampled"`

	// SampleEfficiency is the run's efficiency as a sample estimates it, with each phase at its
	// weight in the run. It is 0 without sampling, and in baselines that did not weight the phases.
	SampleEfficiency float64 `json:"sample_efficiency,omitempty" yaml:"sample_efficiency"`

	// EfficiencyRange is the 95% interval, for a log of windows.
	EfficiencyRange []float64 `json:"efficiency_range,omitempty" yaml:"efficiency_range"`

	// SampleLeast is how many of a sample's steps each phase got before the rest were shared out; 0 means 1.
	SampleLeast int `json:"sample_least,omitempty" yaml:"sample_least"`

	// Terms has the projected seconds of each term, if every scored step has terms.
	Terms map[string]float64 `json:"terms,omitempty" yaml:"terms"`

	// Groups has the whole run first, and then each group followed by its parts.
	Groups []Group `json:"groups,omitempty" yaml:"groups"`

	// Measured has a group for each of a profiler trace's terms that the model has, unless it is very small.
	Measured []Group `json:"measured_terms,omitempty" yaml:"measured_terms"`

	noContexts bool // so attention is not among them
	guessed    bool // so it is judged only roughly
	unclassed  bool // so many kernels are unknown that there are none
}

// A Group is the accuracy on the whole of a run, on a named group of it, or on a part of that group:
// a phase and a size of batch for a log, and a device and a model for benchmark results. Its keys are a
// log's in both cases. With nothing scored, the times and errors are zero and mean nothing.
type Group struct {
	Name   string `json:"phase" yaml:"phase"`         // "all" for the whole
	Part   string `json:"size,omitempty" yaml:"size"` // as in "8-15 requests"; empty for the whole group
	Count  int    `json:"steps" yaml:"steps"`         // scored
	Failed int    `json:"failed,omitempty" yaml:"failed"`

	// Unsampled counts the steps of a phase that sampling passed over.
	Unsampled int `json:"unsampled,omitempty" yaml:"unsampled"`

	ProjectedS float64 `json:"projected_s" yaml:"projected_s"`
	ActualS    float64 `json:"actual_s" yaml:"actual_s"`
	MAPEPct    float64 `json:"mape_pct" yaml:"mape_pct"`
	BiasPct    float64 `json:"bias_pct" yaml:"bias_pct"`
	P95APEPct  float64 `json:"p95_ape_pct" yaml:"p95_ape_pct"`

	isTerm bool // it is judged however few its steps
}

const whole = "all"

func (g Group) isWhole() bool { return g.Name == whole }

// label returns "all", "mixed" or "mixed, 512-1,023 tokens".
func (g Group) label() string {
	if g.Part == "" {
		return g.Name
	}
	return g.Name + ", " + g.Part
}

// words are what people call a score, its groups, what they count, and the ratio of their sums.
type words struct{ run, group, unit, ratio string }

func (s *Score) words() words {
	switch {
	case s.Detail == detailResults:
		return words{"figure", "device", "result", "ratio of sums"}
	case s.Detail == model.DetailWindows:
		return words{"run", "phase", "window", "efficiency"}
	case s.Measured != nil:
		return words{"run", "phase or term", "step", "efficiency"}
	}
	return words{"run", "phase", "step", "efficiency"}
}

// whole returns the group of everything, which is empty if the run has none.
func (s *Score) whole() Group { return s.find(Group{Name: whole}) }

// find returns the group with the name and part of like, which is empty if the run has none.
func (s *Score) find(like Group) Group {
	empty := Group{Name: like.Name, Part: like.Part}
	return lo.FindOrElse(slices.Concat(s.Groups, s.Measured), empty, func(g Group) bool { return g.Name == like.Name && g.Part == like.Part })
}

// mainGroups returns the whole, each group and each measured term.
func (s *Score) mainGroups() []Group {
	if len(s.Groups) == 0 {
		return []Group{s.whole()}
	}
	return slices.DeleteFunc(slices.Concat(s.Groups, s.Measured), func(g Group) bool { return g.Part != "" })
}

// scoredPct is the share of a group's steps that were scored, of those that sampling did
// not pass over. A skipped step has no phase, so it counts against the whole alone.
func (s *Score) scoredPct(g Group) float64 {
	if g.Count == 0 {
		return 0
	}
	asked, usable, logged := float64(g.Count+g.Failed), 1.0, 1.0
	if g.isWhole() {
		usable = asked + float64(s.Unsampled)
		logged = usable + float64(s.Skipped)
	}
	return 100 * float64(g.Count) * usable / (asked * logged)
}

// A Scorer accumulates one run's results, in memory that does not grow with the run.
type Scorer struct {
	sizes               [model.NumPhases][stats.Octaves]tally
	unsampled           [model.NumPhases]int
	terms               stats.Terms
	termless            bool // some scored step has no terms
	measured            map[string]*tally
	noContexts, guessed bool
	batches, times      hash.Hash
	scratch             []byte

	// Windows tell only the model's level.
	level stats.Ratio
	busy  float64
	exact bool // a histogram times the tokens
}

type tally struct {
	stats.Accuracy
	failed int
}

// NewScorer returns a Scorer that has seen no step.
func NewScorer() *Scorer {
	return &Scorer{measured: map[string]*tally{}, batches: sha256.New(), times: sha256.New()}
}

// Add counts the run's next result. It fits [projector.Replay] as its deliver function, and never fails.
func (s *Scorer) Add(r *projector.Result) error {
	s.digest(&r.Step)
	excused := 0.0
	for _, m := range r.Matches {
		excused += m.Excused
		if m.Actual > 0 {
			s.measured[m.Name()] = cmp.Or(s.measured[m.Name()], &tally{})
			s.measured[m.Name()].Add(m.Projected+m.Excused, m.Actual)
		}
	}
	if k := r.Step.Kernels; k != nil {
		s.noContexts, s.guessed = s.noContexts || k.NoContexts, s.guessed || k.Guessed
	}
	totals := r.Step.Batch.Totals()
	switch t := &s.sizes[totals.Phase()][stats.Octave(stats.Size(totals))]; {
	case r.Unsampled:
		s.unsampled[totals.Phase()]++
	case r.Err != nil:
		t.failed++
	case r.Step.Window != nil:
		s.level.Add(r.Decoding())
		s.busy, s.exact = s.busy+r.Step.Window.Busy, r.Step.Window.ITL.Count > 0
	default:
		t.Add(r.Estimate.Seconds+excused, r.Step.Seconds)
		s.termless = !s.terms.Add(&r.Estimate) || s.termless
	}
	return nil
}

// reading must rise with each release that makes other batches of an unchanged log.
const reading = 1

// digest hashes a step. Stored baselines depend on these bytes, so they must never change.
func (s *Scorer) digest(step *model.Step) {
	data := binary.AppendUvarint(s.scratch[:0], uint64(len(step.Batch)))
	for _, r := range step.Batch {
		tokens := 2 * uint64(r.Tokens)
		if r.Decoding {
			tokens++
		}
		data = binary.AppendUvarint(binary.AppendUvarint(data, uint64(r.Context)), tokens)
	}
	s.batches.Write(data)
	// Whole nanoseconds, so that a change of unit in a converted log does not count.
	s.scratch = binary.BigEndian.AppendUint64(data[:0], math.Float64bits(math.Round(step.Seconds*1e9)))
	s.times.Write(s.scratch)
}

// Score returns the score so far, named after the run.
func (s *Scorer) Score(run model.Run) Score {
	groups, all := s.groups()
	score := Score{
		Name: run.Name, Clock: run.Clock, Detail: run.Detail, Simulated: run.Simulated, Reading: reading,
		Batches: hex.EncodeToString(s.batches.Sum(nil)[:8]), Times: hex.EncodeToString(s.times.Sum(nil)[:8]),
		Idle: run.Idle, Skipped: run.Skipped, Unsampled: lo.Sum(s.unsampled[:]), Groups: groups,
		noContexts: s.noContexts, guessed: s.guessed, unclassed: projector.UnknownShare(run.Kernels) > projector.MuchUnknown,
	}
	const leastShare = 0.02 // of the time: a smaller term is not timed well, and does not matter
	for name, t := range sorted(s.measured) {
		g := t.group(name, "")
		g.isTerm = true
		if !score.unclassed && max(g.ActualS, g.ProjectedS) >= leastShare*all.ActualS {
			score.Measured = append(score.Measured, g)
		}
	}
	if run.Detail == model.DetailWindows {
		s.scoreLevel(&score)
	}
	if score.Unsampled > 0 && all.Steps > 0 {
		score.SampleEfficiency = round(all.Efficiency, 'g', 7)
	}
	if s.terms != nil && !s.termless {
		score.Terms = lo.MapValues(s.terms, func(seconds float64, _ string) float64 { return round(seconds, 'g', 7) })
	}
	return score
}

// groups returns the whole, and each phase followed by its sizes. Baselines know a size by its name, so that must never change.
func (s *Scorer) groups() (groups []Group, all stats.Figures) {
	var phases [model.NumPhases]stats.Accuracy
	failed := 0
	for phase := range model.Phase(model.NumPhases) {
		var sizes []Group
		for class := range s.sizes[phase] {
			t := &s.sizes[phase][class]
			if t.Steps()+t.failed > 0 {
				phases[phase].Merge(&t.Accuracy)
				sizes = append(sizes, t.group(phase.String(), stats.OctaveRange(class).Of(stats.SizeUnit(phase))))
			}
		}
		if sizes != nil {
			g := newGroup(phase.String(), "", phases[phase].Figures(), lo.SumBy(sizes, func(g Group) int { return g.Failed }))
			g.Unsampled, failed = s.unsampled[phase], failed+g.Failed
			groups = append(append(groups, g), sizes...)
		}
	}
	all = stats.Overall(&phases, s.unsampled)
	return append([]Group{newGroup(whole, "", all, failed)}, groups...), all
}

// scoreLevel gives every figure of error that of the level. Nothing is scored if the windows are too few to tell it.
func (s *Scorer) scoreLevel(score *Score) {
	var f stats.Figures
	level := s.level.Level()
	if level.Low > 0 || s.exact && level.Efficiency > 0 {
		pct := 100 * (level.Efficiency - 1)
		f = stats.Figures{Steps: s.level.Count(), ProjectedS: level.Efficiency * s.busy, ActualS: s.busy, BiasPct: pct, MAPEPct: math.Abs(pct), P95APEPct: math.Abs(pct)}
	}
	if level.Low > 0 {
		score.EfficiencyRange = []float64{human.Round(level.Low, 4), human.Round(level.High, 4)}
	}
	score.Groups = []Group{newGroup(whole, "", f, score.whole().Failed)}
}

func (t *tally) group(name, part string) Group { return newGroup(name, part, t.Figures(), t.failed) }

// newGroup rounds the figures, so that a baseline does not change with a float's last bits.
func newGroup(name, part string, f stats.Figures, failed int) Group {
	return Group{
		Name: name, Part: part, Count: f.Steps, Failed: failed,
		ProjectedS: round(f.ProjectedS, 'g', 7), ActualS: round(f.ActualS, 'g', 7),
		MAPEPct: round(f.MAPEPct, 'f', 3), BiasPct: round(f.BiasPct, 'f', 3), P95APEPct: round(f.P95APEPct, 'f', 3),
	}
}

// round also keeps a figure that overflowed finite, so that it fails limits and fits in JSON.
func round(v float64, format byte, digits int) float64 {
	const huge = 1e300
	if !(math.Abs(v) < huge) {
		return huge
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, format, digits, 64), 64)
	return rounded + 0 // no negative zero
}
