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

	"stepcheck/model"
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
	return &Baseline{Runs: lo.FilterMap(r.Runs, func(v Verdict, _ int) (Score, bool) { return v.Score, v.Outcome != Errored })}
}

// ReadBaseline reads what [Baseline.Write] wrote.
func ReadBaseline(r io.Reader) (*Baseline, error) {
	var file Baseline
	err := document.Decode(r, baselineSchema, &file)
	err = cmp.Or(err, document.CheckSchema(file.Schema, baselineSchema))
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
	if steps == 0 || (groups != steps || parts != steps) && s.Detail != model.DetailWindows { // which have only the whole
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
	stored := lo.FromPtr(b).Runs
	paired, left = make([]*Score, len(runs)), lo.ToSlicePtr(stored)
	for _, same := range []func(now, then *Score) bool{
		func(now, then *Score) bool { return now.Name == then.Name },
		func(now, then *Score) bool {
			return now.Times == then.Times && (now.Batches == then.Batches || reread(now, then))
		},
		func(_, _ *Score) bool { return len(runs) == 1 && len(stored) == 1 },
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

// otherLog says how the log differs from the baseline's, or returns "".
func otherLog(now, then *Score) string {
	otherBatches := now.Batches != then.Batches && !reread(now, then)
	switch {
	case now.Detail == detailResults && (now.Batches != then.Batches || now.Times != then.Times):
		return fmt.Sprintf("the measurements changed: there are %d, and %d in the baseline", now.asked(), then.asked())
	case otherBatches && now.Unselected != then.Unselected:
		return fmt.Sprintf("the log changed, or the choice of its steps: %s left out, and %s in the baseline", human.Plural(now.Unselected, "step"), human.Count(then.Unselected))
	case otherBatches:
		return fmt.Sprintf("the log changed: it has other batches (%s, and %s in the baseline)", human.Plural(now.asked()+now.Unsampled, "step"), human.Count(then.asked()+then.Unsampled))
	case now.Times != then.Times && now.Clock != then.Clock:
		return fmt.Sprintf("the log's clock changed from %s to %s", then.Clock, now.Clock)
	case now.Times != then.Times:
		return "the log changed: it has the same batches with other measured times"
	}
	return ""
}

func (s *Score) asked() int { return s.whole().Count + s.whole().Failed }

// reread reports whether the log is the baseline's, of which another release made other batches.
// Every step has the time that it had, which no other log would.
func reread(now, then *Score) bool {
	return now.Reading != then.Reading && now.Times == then.Times && now.Batches != then.Batches
}

// holdToBaseline adds what is worse and what has moved, or why the run cannot be compared with the baseline's.
func (v *Verdict) holdToBaseline() {
	now, then := &v.Score, v.then
	fail := func(kind, format string, args ...any) {
		v.Failures = append(v.Failures, now.whole().finding(kind, format, args...))
	}
	switch {
	case then == nil:
		fail(kindNotInBaseline, "the baseline lacks this run; save it again")
	case otherLog(now, then) != "":
		advice := "this says nothing of the model, so save the baseline again if the change is meant"
		if now.Reading != then.Reading {
			advice += ". The baseline is from another release, which may have counted the same log's steps differently"
		}
		fail(kindLogChanged, "%s; %s", otherLog(now, then), advice)
	case now.asked() != then.asked():
		fail(kindSampleChanged, "the sample changed from %s to %s; ask for as many as the baseline has", human.Count(then.asked()), human.Plural(now.asked(), "step"))
	default:
		if reread(now, then) {
			v.Moved = append(v.Moved, now.whole().finding(kindMoved, "this release reads some batches more exactly than the baseline's did, which can move the figures; save it again"))
		}
		for _, g := range slices.Concat(now.Groups, now.Measured) {
			v.compare(g, then.find(g))
		}
		v.MovedTerms = movedTerms(now, then)
	}
}

// compare holds a group against the baseline's. The log is the same, so the model made any change.
func (v *Verdict) compare(g, was Group) {
	worse, enough, shift := v.worse(g, was), v.limits.enough(g, g.Count), ""
	pct := 100 * (g.ProjectedS/was.ProjectedS - 1)
	if g.Count == was.Count && math.Abs(pct) >= leastMove {
		shift = "; projected time " + human.Signed(pct)
	}
	switch {
	case g.isWhole() && v.SampleEfficiency > 0 && v.then.SampleEfficiency == 0: // only the phases compare
	case len(worse) > 0:
		v.Failures = append(v.Failures, g.finding(kindWorse, "the model got worse: %s%s", strings.Join(worse, ", "), shift))
	case v.Detail == detailResults && !enough || g.Part == "" || was.Count == 0 || g.Count == 0:
	case shift != "" || math.Abs(g.MAPEPct-was.MAPEPct) >= leastMove:
		f := g.finding(kindMoved, "MAPE %s%s", from(was.MAPEPct, g.MAPEPct), shift)
		if !enough {
			f.Message, f.tooFew = f.Message+" ("+human.Plural(g.Count, "step")+", too few to judge)", true
		}
		v.Moved = append(v.Moved, f)
	}
}

// worse describes the figures of g that are worse than was's beyond the tolerance.
// A part is judged by its MAPE alone: it is there to say where its group went wrong.
func (v *Verdict) worse(g, was Group) (figures human.Notes) {
	tolerance := float64(lo.FromPtrOr(v.limits.Tolerance, 1)) + 1e-9 // the figures are rounded decimals
	rose := func(figure string, before, after, margin float64) {
		figures.AddIf(math.Abs(after)-math.Abs(before) > tolerance+margin && v.limits.enough(g, min(g.Count, was.Count)), "%s %s", figure, from(before, after))
	}
	rose("MAPE", was.MAPEPct, g.MAPEPct, 0)
	if g.Part == "" {
		rose("bias", was.BiasPct, g.BiasPct, 0)
		rose("p95 error", was.P95APEPct, g.P95APEPct, p95Precision*was.P95APEPct)
		before, after := v.then.scoredPct(was), v.scoredPct(g)
		figures.AddIf(g.Failed > was.Failed && before-after > tolerance && v.limits.enough(g, g.Count+g.Failed), "steps scored %s", from(before, after))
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
