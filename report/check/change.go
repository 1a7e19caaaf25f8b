package check

import (
	"fmt"
	"math"
	"strings"

	"stepcheck/model/human"
)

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
	asked, askedThen := all.Steps+all.Failed, was.Steps+was.Failed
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
	for _, g := range now.Groups {
		was := then.find(g)
		figures := l.worse(now, then, g, was)
		switch {
		case g.isWhole() && now.SampleEfficiency > 0 && then.SampleEfficiency == 0: // only the phases compare
		case len(figures) > 0:
			worse = append(worse, g.finding(kindWorse, "the model got worse: %s%s", strings.Join(figures, ", "), shift("; ", g, was)))
		case now.Detail == detailResults && !l.enough(g, g.Steps):
		case g.Size == "" || was.Steps == 0 || g.Steps == 0:
		case shift("", g, was) != "" || math.Abs(g.MAPEPct-was.MAPEPct) >= leastMove:
			f := g.finding(kindMoved, "MAPE %s%s%s", from(was.MAPEPct, g.MAPEPct), shift("; ", g, was), l.unjudged(g))
			f.tooFew = !l.enough(g, g.Steps)
			moved = append(moved, f)
		}
	}
	return worse, moved
}

// worse describes the figures of g that are worse than was's beyond the tolerance.
// A size is judged by its MAPE alone: it is there to say where a phase went wrong.
func (l Limits) worse(now, then *Score, g, was Group) (figures []string) {
	tolerance := l.Tolerance.Or(defaultTolerance) + 1e-9 // the figures are rounded decimals
	rose := func(figure string, before, after, margin float64) {
		if math.Abs(after)-math.Abs(before) > tolerance+margin && l.enough(g, min(g.Steps, was.Steps)) {
			figures = append(figures, figure+" "+from(before, after))
		}
	}
	rose("MAPE", was.MAPEPct, g.MAPEPct, 0)
	if g.Size != "" {
		return figures
	}
	rose("bias", was.BiasPct, g.BiasPct, 0)
	rose("p95 error", was.P95APEPct, g.P95APEPct, p95Precision*was.P95APEPct)
	before, after := then.scoredPct(was), now.scoredPct(g)
	if g.Failed > was.Failed && before-after > tolerance && l.enough(g, g.Steps+g.Failed) {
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
	if g.Steps != was.Steps || !(math.Abs(pct) >= leastMove) {
		return ""
	}
	return lead + "projected time " + human.Signed(pct)
}

func (l Limits) unjudged(g Group) string {
	if l.enough(g, g.Steps) {
		return ""
	}
	return " (" + human.Plural(g.Steps, "step") + ", too few to judge)"
}
