package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
)

// An Overview sets several runs side by side. Make one with [NewOverview].
type Overview struct {
	Schema string     `json:"schema"`
	Runs   []*Summary `json:"runs"`
}

// NewOverview returns the overview of runs, in that order. Runs of one deployment are taken for
// a fleet: one that is slower than the others gains a "slow_engine" finding.
func NewOverview(runs []*Summary) *Overview {
	for _, fleet := range lo.GroupBy(runs, fleetOf) {
		if len(fleet) > 1 {
			findSlowRuns(fleet)
		}
	}
	return &Overview{Schema: "stepcheck.overview/1", Runs: runs}
}

// fleetOf returns what runs share if their similar steps should take the same time. The scheduler's
// limits only decide which steps there are, and two starts of one server may get caches of different sizes.
func fleetOf(r *Summary) string {
	d := r.Deployment.WithoutSizes()
	d.TokenBudget, d.MaxRequests, d.MaxModelLen, d.MemoryShare = 0, 0, 0, 0
	d.EnablePrefixCaching = model.Optional[bool]{}
	return fmt.Sprint(d, r.Described, r.Projector, r.Clock, r.Detail)
}

func findSlowRuns(runs []*Summary) {
	var fleet []member
	var owners []*Summary
	for _, r := range runs {
		for _, m := range r.fleet {
			fleet, owners = append(fleet, m), append(owners, r)
		}
	}
	for i, found := range slowMembers(fleet) {
		if found == nil {
			continue
		}
		s, f := owners[i], found[0]
		s.Findings = slices.DeleteFunc(s.Findings, func(old Finding) bool {
			return old.Engine == f.Engine && (old.Kind == f.Kind || old.Kind == "shape") // the model is not what is off
		})
		s.Findings = append(s.Findings, f)
		slices.SortStableFunc(s.Findings, mostSeconds)
	}
}

// A member is one engine of a fleet.
type member struct {
	engine model.Optional[int] // missing if it is its run's only one
	name   string              // the subject of a sentence
	first  Moment
	unit   string                 // "step" or "window"
	least  int                    // steps that must be comparable
	groups map[groupKey]groupSums // those with enough steps to judge
}

func (t *tally) members() (fleet []member) {
	const leastInGroup = 5
	for _, e := range t.Engines {
		m := member{name: "This run", unit: "step", least: 100, first: e.Timeline.Periods[0].First, groups: map[groupKey]groupSums{}}
		if len(t.Engines) > 1 {
			m.engine, m.name = model.Some(e.Number), e.String()
		}
		for key, g := range e.Speed.Groups {
			if g.Steps >= leastInGroup {
				m.groups[key] = g.groupSums
			}
		}
		if e.Traffic != nil {
			m.setWindows(e)
		}
		fleet = append(fleet, m)
	}
	return fleet
}

// setWindows groups an engine's windows by their throughput.
func (m *member) setWindows(e *engine) {
	const leastWindows, leastSamples = 60, 9000 // for the noise to fall to 1%
	whole := e.Timeline.Whole()
	m.unit, m.least = "window", max(leastWindows, leastSamples*whole.Steps/(int(e.samples(whole))+1))
	for class, p := range loadClass(byThroughput).sums(e.Timeline.Periods) {
		if p.Scored.Projected > 0 && p.Scored.Actual > 0 {
			m.groups[groupKey{tokens: uint8(class)}] = groupSums{p.Steps, p.Seconds, float64(p.Steps) / p.Scored.Efficiency()}
		}
	}
}

// slowMembers returns, for each engine, a finding if it is slower than the rest of its fleet on
// similar steps. The engines must share a deployment and a projector.
func slowMembers(fleet []member) [][]Finding {
	const leastSlower, spreads = 0.05, 3
	ratios := map[groupKey][]float64{}
	for _, m := range fleet {
		for key, g := range m.groups {
			ratios[key] = append(ratios[key], g.Ratio())
		}
	}
	paces := lo.Map(fleet, func(m member, _ int) pace { return paceOf(m, ratios) })
	known := lo.FilterMap(paces, func(p pace, _ int) (float64, bool) { return math.Abs(p.slower), p.judged })
	return lo.Map(paces, func(p pace, i int) []Finding {
		// In a small fleet, a slow engine moves the median that the others are judged by.
		if !p.judged || p.slower < leastSlower || len(known) > 4 && p.slower < spreads*quartilesOf(known).median {
			return nil
		}
		return []Finding{p.finding(fleet[i], len(known)-1)}
	})
}

// A pace is how an engine's steps compare with similar ones of other engines.
type pace struct {
	steps             int
	judged            bool
	seconds           float64
	slower, low, high float64 // the median and the quartiles of its groups, by their time
}

// paceOf takes every engine's ratios for each group.
func paceOf(m member, ratios map[groupKey][]float64) (p pace) {
	var factors stats.Sketch
	for key, g := range m.groups {
		if len(ratios[key]) < 2 {
			continue
		}
		ratio := g.Ratio()
		own := slices.Index(ratios[key], ratio)
		others := slices.Delete(slices.Clone(ratios[key]), own, own+1)
		factors.Add(ratio/quartilesOf(others).median, g.Seconds)
		p.steps += g.Steps
		p.seconds += g.Seconds
	}
	p.judged = p.steps >= m.least
	p.low, p.slower, p.high = factors.Quantile(0.25)-1, factors.Quantile(0.5)-1, factors.Quantile(0.75)-1
	return p
}

func (p pace) finding(m member, others int) Finding {
	rest := "other"
	if others > 1 {
		rest = fmt.Sprintf("median of the %d others", others)
	}
	return Finding{
		Kind: "slow_engine", Unit: m.unit, Engine: m.engine, Seconds: p.seconds * p.slower / (1 + p.slower),
		Message: fmt.Sprintf("%s is %s slower on similar steps than the %s.", m.name, percent(p.slower), rest),
		Evidence: []string{fmt.Sprintf("%s could be compared. For the middle half of their time, they are %s to %s slower.",
			human.Plural(p.steps, m.unit), human.Percent(100*p.low), human.Percent(100*p.high))},
		At: []Moment{m.first}, Lines: []model.Position{m.first.Position},
		Advice: "Compare its GPUs' clocks, power limit and temperature, its links and its CPU affinity with the others'. " +
			"Until it is mended, send it less of the load.",
	}
}

// lockstep finds engines that wait for each other's larger batches.
func lockstep(r inquiry) []Finding {
	seconds := lo.SumBy(r.Engines, func(e *engine) float64 { return e.WaitS })
	const leastShare, shownWaits = 0.05, 5 // engines are never loaded exactly alike
	if seconds < leastShare*r.Seconds() {
		return nil
	}
	most := lo.MaxBy(r.Engines, func(a, b *engine) bool { return a.WaitS > b.WaitS })
	least := lo.MinBy(r.Engines, func(a, b *engine) bool { return a.WaitS < b.WaitS })
	f := Finding{
		Kind: "lockstep", Seconds: seconds,
		Message: fmt.Sprintf("The engines step together, and wait for the one with the largest batch for %s of their time. Engine %d waits longest: %s.",
			percent(seconds/r.Seconds()), most.Number, human.Seconds(most.WaitS)),
		Advice: r.try("A smaller token budget shortens the prefills that the other engines wait for, and even routing makes the batches alike.",
			"max-num-batched-tokens=512,1024"),
	}
	if 2*least.WaitS < most.WaitS && len(r.Engines) == 2 {
		f.Engine = model.Some(most.Number)
		f.Message = fmt.Sprintf("Engine %d waits for engine %d for %s of its time: engines that share experts step together, at the pace of the larger batch.",
			most.Number, least.Number, percent(most.WaitS/most.Seconds.Value()))
	}
	for _, s := range most.Waits.First(shownWaits) {
		f.show(s.It.moment(), "%s took %s, of which %s was waiting.", describeStep(s.It), human.Seconds(s.It.Actual), human.Seconds(s.Score))
	}
	return []Finding{f}
}
