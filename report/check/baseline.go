package check

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/human"
)

const baselineSchema = "stepcheck.baseline/1"

// A Baseline is the scores that later ones are held against.
type Baseline struct {
	Schema string  `json:"schema" yaml:"schema"`
	Runs   []Score `json:"runs" yaml:"runs"`
}

// Baseline returns the report's scores, for a later check to be held against.
func (r *Report) Baseline() *Baseline {
	b := &Baseline{}
	for _, v := range r.Runs {
		if v.Outcome != Errored {
			b.Runs = append(b.Runs, v.Score)
		}
	}
	return b
}

// ReadBaseline reads what [Baseline.Write] wrote.
func ReadBaseline(r io.Reader) (*Baseline, error) {
	var file Baseline
	err := document.Decode(r, baselineSchema, &file)
	if err != nil {
		return nil, err
	}
	err = document.CheckSchema(file.Schema, baselineSchema)
	if err != nil {
		return nil, err
	}
	if len(file.Runs) == 0 {
		return nil, errors.New("the baseline has no runs")
	}
	for i := range file.Runs {
		err := file.Runs[i].checkWhole()
		if err != nil {
			return nil, fmt.Errorf("run %q: %w; save the baseline again", file.Runs[i].Name, err)
		}
	}
	return &file, nil
}

// checkWhole finds what a bad edit or merge has lost, which would otherwise go unchecked.
func (s *Score) checkWhole() error {
	var groups, parts int
	for _, g := range s.Groups {
		switch {
		case g.Count > 0 && !(g.ProjectedS > 0 && g.ActualS > 0 && math.Abs(g.ProjectedS+g.MAPEPct+g.BiasPct+g.P95APEPct) < math.Inf(1)):
			return fmt.Errorf("the figures of %q are missing or not finite", g.label())
		case g.Part != "":
			parts += g.Count
		case !g.isWhole():
			groups += g.Count
		}
	}
	steps := s.whole().Count
	if steps == 0 || groups != steps || parts != steps {
		return errors.New("the steps of its groups do not add up")
	}
	return nil
}

// Write writes the baseline as JSON that diffs well: the runs in order of name, a line
// for each group, and nothing that depends on the date.
func (b *Baseline) Write(w io.Writer) error {
	byName := func(a, b Score) int { return strings.Compare(a.Name, b.Name) }
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(Baseline{baselineSchema, slices.SortedStableFunc(slices.Values(b.Runs), byName)})
	if err != nil {
		return err
	}
	folded := strings.NewReplacer(",\n          ", ", ", "\n          ", "", "\n        }", "}").Replace(text.String())
	// JSON allows these characters in a string, but the YAML reader does not.
	unprintable := regexp.MustCompile(`[\x{7f}-\x{9f}\x{feff}\x{fffe}\x{ffff}]`)
	_, err = io.WriteString(w, unprintable.ReplaceAllStringFunc(folded, func(c string) string { return fmt.Sprintf(`\u%04x`, []rune(c)[0]) }))
	return err
}

// pair returns, for each run, the baseline's score of it or nil, and the scores left over.
// Runs are paired by name; failing that by their steps, as when a log has moved; and
// failing that by being the only one on either side.
func (b *Baseline) pair(runs []Run) (paired []*Score, left []*Score) {
	paired = make([]*Score, len(runs))
	for i := range b.Runs {
		left = append(left, &b.Runs[i])
	}
	for _, same := range []func(now, then *Score) bool{
		func(now, then *Score) bool { return now.Name == then.Name },
		func(now, then *Score) bool {
			return now.Times == then.Times && (now.Batches == then.Batches || reread(now, then))
		},
		func(_, _ *Score) bool { return len(runs) == 1 && len(b.Runs) == 1 },
	} {
		for i := range runs {
			at := slices.IndexFunc(left, func(then *Score) bool { return same(&runs[i].Score, then) })
			if paired[i] == nil && at >= 0 {
				paired[i] = left[at]
				left = slices.Delete(left, at, at+1)
			}
		}
	}
	return paired, left
}

const (
	// leastMove is the least change that is listed: in percent of the projected time, or
	// in points of MAPE, which shows changes that cancel in the sum.
	leastMove = 0.1
	// p95Precision is the share by which two sketches of nearly the same errors can differ.
	p95Precision = 0.008
)

// incomparable explains why a score cannot be held against then, or returns false if it can.
func incomparable(now, then *Score) (Finding, bool) {
	all := now.whole()
	if then == nil {
		return all.finding(kindNotInBaseline, "the baseline lacks this run; save it again"), true
	}
	advice := "; this says nothing of the model, so save the baseline again if the change is meant"
	if now.Reading != then.Reading {
		advice += ". The baseline is from another release, which may have counted the same log's steps differently"
	}
	changed := func(format string, args ...any) (Finding, bool) {
		return all.finding(kindLogChanged, "%s%s", fmt.Sprintf(format, args...), advice), true
	}
	otherBatches := now.Batches != then.Batches && !reread(now, then)
	was := then.whole()
	asked, askedThen := all.Count+all.Failed, was.Count+was.Failed
	switch {
	case now.Detail == detailResults && (now.Batches != then.Batches || now.Times != then.Times):
		return changed("the measurements changed: there are %d, and %d in the baseline", asked, askedThen)
	case otherBatches && now.Unselected != then.Unselected:
		return changed("the log changed, or the choice of its steps: %s left out, and %s in the baseline",
			human.Plural(now.Unselected, "step"), human.Count(then.Unselected))
	case otherBatches:
		return changed("the log changed: it has other batches (%s, and %s in the baseline)",
			human.Plural(asked+now.Unsampled, "step"), human.Count(askedThen+then.Unsampled))
	case now.Times != then.Times && now.Clock != then.Clock:
		return changed("the log's clock changed from %s to %s", then.Clock, now.Clock)
	case now.Times != then.Times:
		return changed("the log changed: it has the same batches with other measured times")
	case asked != askedThen:
		return all.finding(kindSampleChanged, "the sample changed from %s to %s; ask for as many as the baseline has",
			human.Count(askedThen), human.Plural(asked, "step")), true
	}
	return Finding{}, false
}

// reread reports whether the log is the baseline's, of which another release made other batches.
// Every step has the time that it had, which no other log would.
func reread(now, then *Score) bool {
	return now.Reading != then.Reading && now.Times == then.Times && now.Batches != then.Batches
}

// changes holds each group against the baseline's. The log is the same, so the model made them.
func (l Limits) changes(now, then *Score) (worse, moved []Finding) {
	if reread(now, then) {
		moved = append(moved, now.whole().finding(kindMoved, "this release reads some batches more exactly than the baseline's did, which can move the figures; save it again"))
	}
	for _, g := range slices.Concat(now.Groups, now.Measured) {
		was := then.find(g)
		figures := l.worse(now, then, g, was)
		switch {
		case g.isWhole() && now.SampleEfficiency > 0 && then.SampleEfficiency == 0: // only the phases compare
		case len(figures) > 0:
			worse = append(worse, g.finding(kindWorse, "the model got worse: %s%s", strings.Join(figures, ", "), shift("; ", g, was)))
		case now.Detail == detailResults && !l.enough(g, g.Count):
		case g.Part == "" || was.Count == 0 || g.Count == 0:
		case shift("", g, was) != "" || math.Abs(g.MAPEPct-was.MAPEPct) >= leastMove:
			f := g.finding(kindMoved, "MAPE %s%s%s", from(was.MAPEPct, g.MAPEPct), shift("; ", g, was), l.unjudged(g))
			f.tooFew = !l.enough(g, g.Count)
			moved = append(moved, f)
		}
	}
	return worse, moved
}

// worse describes the figures of g that are worse than was's beyond the tolerance.
// A part is judged by its MAPE alone: it is there to say where its group went wrong.
func (l Limits) worse(now, then *Score, g, was Group) (figures []string) {
	tolerance := l.Tolerance.Or(defaultTolerance) + 1e-9 // the figures are rounded decimals
	rose := func(figure string, before, after, margin float64) {
		if math.Abs(after)-math.Abs(before) > tolerance+margin && l.enough(g, min(g.Count, was.Count)) {
			figures = append(figures, figure+" "+from(before, after))
		}
	}
	rose("MAPE", was.MAPEPct, g.MAPEPct, 0)
	if g.Part != "" {
		return figures
	}
	rose("bias", was.BiasPct, g.BiasPct, 0)
	rose("p95 error", was.P95APEPct, g.P95APEPct, p95Precision*was.P95APEPct)
	before, after := then.scoredPct(was), now.scoredPct(g)
	if g.Failed > was.Failed && before-after > tolerance && l.enough(g, g.Count+g.Failed) {
		figures = append(figures, "steps scored "+from(before, after))
	}
	return figures
}

// from returns "5.1% -> 7.0%", with more decimals if those would look alike.
func from(before, after float64) string {
	if before != after && human.Percent(before) == human.Percent(after) {
		return fmt.Sprintf("%.3f%% -> %.3f%%", before, after)
	}
	return human.Percent(before) + " -> " + human.Percent(after)
}

// shift says, after lead, how far a group's projected time moved, or returns "".
func shift(lead string, g, was Group) string {
	pct := 100 * (g.ProjectedS/was.ProjectedS - 1)
	if g.Count != was.Count || !(math.Abs(pct) >= leastMove) {
		return ""
	}
	return lead + "projected time " + human.Signed(pct)
}

func (l Limits) unjudged(g Group) string {
	if l.enough(g, g.Count) {
		return ""
	}
	return " (" + human.Plural(g.Count, "step") + ", too few to judge)"
}

// movedTerms returns a finding that names the terms whose sums differ from the baseline's,
// the largest change first, or none. Both scores are of the same steps.
func movedTerms(now, then *Score) []Finding {
	if now.Terms == nil || then.Terms == nil || now.whole().Count != then.whole().Count {
		return nil
	}
	change := func(name string) float64 { return math.Abs(now.Terms[name] - then.Terms[name]) }
	names := lo.UniqKeys(now.Terms, then.Terms)
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(cmp.Compare(change(b), change(a)), cmp.Compare(a, b)) })
	var moves []string
	for _, name := range names {
		switch is, was := now.Terms[name], then.Terms[name]; {
		case 100*change(name) <= leastMove*math.Abs(was):
		case was == 0:
			moves = append(moves, name+" is new")
		case is == 0:
			moves = append(moves, name+" is gone")
		default:
			moves = append(moves, name+" "+human.Signed(100*(is/was-1)))
		}
	}
	if moves == nil {
		return nil
	}
	return []Finding{now.whole().finding(kindTerms, "%s", strings.Join(moves, ", "))}
}
