package finding

import (
	"fmt"
	"iter"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/internal/tally"
)

// A Member is one engine of a fleet.
type Member struct {
	Name   string // the subject of a sentence
	Engine int
	first  model.Position
	groups map[tally.GroupKey]*tally.Group
}

// MemberOf returns what SlowMembers needs of e.
func MemberOf(e *tally.Engine) Member {
	return Member{fmt.Sprintf("Engine %d", e.Number), e.Number, e.Timeline.Windows[0].First, e.Speed.Groups}
}

func slowEngines(r Run) (findings []Finding) {
	fleet := lo.Map(r.Engines, func(e *tally.Engine, _ int) Member { return MemberOf(e) })
	for i, f := range SlowMembers(fleet) {
		f.Engine = model.Some(r.Engines[i].Number)
		findings = append(findings, f)
	}
	return findings
}

// SlowMembers yields a finding for each engine that is slower than the rest of its fleet on
// similar steps, with its index. The engines must share a deployment and a projector.
func SlowMembers(fleet []Member) iter.Seq2[int, Finding] {
	const leastSlower, spreads = 0.05, 3
	ratios := map[tally.GroupKey][]float64{}
	for _, m := range fleet {
		for key, g := range m.groups {
			if g.Steps >= leastInGroup {
				ratios[key] = append(ratios[key], g.Ratio())
			}
		}
	}
	for _, values := range ratios {
		slices.Sort(values)
	}
	paces := lo.Map(fleet, func(m Member, _ int) pace { return paceOf(m, ratios) })
	known := lo.FilterMap(paces, func(p pace, _ int) (float64, bool) { return math.Abs(p.slower), p.judged() })
	return func(yield func(int, Finding) bool) {
		for i, p := range paces {
			// In a small fleet, a slow engine moves the median that the others are judged by.
			if !p.judged() || p.slower < leastSlower || len(known) > 4 && p.slower < spreads*quartilesOf(known).median {
				continue
			}
			if !yield(i, p.finding(fleet[i], len(known)-1)) {
				return
			}
		}
	}
}

const leastInGroup = 5

// A pace is how an engine's steps compare with similar ones of other engines.
type pace struct {
	steps             int
	seconds           float64
	slower, low, high float64 // the median and the quartiles of its groups, by their time
}

func (p pace) judged() bool { return p.steps >= 100 }

// paceOf takes every engine's ratios for each group, sorted.
func paceOf(m Member, ratios map[tally.GroupKey][]float64) (p pace) {
	var factors stats.Sketch
	for key, g := range m.groups {
		if g.Steps < leastInGroup || len(ratios[key]) < 2 {
			continue
		}
		ratio := g.Ratio()
		own := slices.Index(ratios[key], ratio)
		others := slices.Delete(slices.Clone(ratios[key]), own, own+1)
		factors.Add(ratio/quartilesOf(others).median, g.Seconds)
		p.steps += g.Steps
		p.seconds += g.Seconds
	}
	p.low, p.slower, p.high = factors.Quantile(0.25)-1, factors.Quantile(0.5)-1, factors.Quantile(0.75)-1
	return p
}

func (p pace) finding(m Member, others int) Finding {
	return Finding{
		Kind: "slow_engine", Seconds: p.seconds * p.slower / (1 + p.slower),
		Message: fmt.Sprintf("%s is %s slower on similar steps than the %s.", m.Name, percent(p.slower),
			lo.Ternary(others > 1, fmt.Sprintf("median of the %d others", others), "other")),
		Evidence: []string{fmt.Sprintf("%s could be compared. For the middle half of their time, they are %s to %s slower.",
			human.Plural(p.steps, "step"), human.Percent(100*p.low), human.Percent(100*p.high))},
		Lines: []model.Position{m.first},
		Advice: "Compare its GPUs' clocks, power limit and temperature, its links and its CPU affinity with the others'. " +
			"Until it is mended, send it less of the load.",
	}
}

// lockstep finds engines that wait for each other's larger batches.
func lockstep(r Run) []Finding {
	seconds := lo.SumBy(r.Engines, func(e *tally.Engine) float64 { return e.Waits.Seconds })
	const leastShare, shownWaits = 0.05, 5 // engines are never loaded exactly alike
	if seconds < leastShare*r.Seconds() {
		return nil
	}
	most := lo.MaxBy(r.Engines, func(a, b *tally.Engine) bool { return a.Waits.Seconds > b.Waits.Seconds })
	least := lo.MinBy(r.Engines, func(a, b *tally.Engine) bool { return a.Waits.Seconds < b.Waits.Seconds })
	f := Finding{
		Kind: "lockstep", Seconds: seconds,
		Message: fmt.Sprintf("The engines step together, and wait for the one with the largest batch for %s of their time. Engine %d waits longest: %s.",
			percent(seconds/r.Seconds()), most.Number, human.Seconds(most.Waits.Seconds)),
		Advice: r.try("A smaller token budget shortens the prefills that the other engines wait for, and even routing makes the batches alike.",
			"max-num-batched-tokens=512,1024"),
	}
	if 2*least.Waits.Seconds < most.Waits.Seconds && len(r.Engines) == 2 {
		f.Engine = model.Some(most.Number)
		f.Message = fmt.Sprintf("Engine %d waits for engine %d for %s of its time: engines that share experts step together, at the pace of the larger batch.",
			most.Number, least.Number, percent(most.Waits.Seconds/most.Seconds.Value()))
	}
	for _, s := range most.Waits.Longest.Scored(shownWaits) {
		f.Lines = append(f.Lines, s.Source)
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s took %s, of which %s was waiting.", describe(s.Step), human.Seconds(s.Actual), human.Seconds(s.Score)))
	}
	return []Finding{f}
}
