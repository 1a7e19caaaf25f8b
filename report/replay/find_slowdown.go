package replay

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/stats"
)

// spells are each engine's slowdowns, those that lost most first.
type spells map[int][]spell

func findSpells(r inquiry) spells {
	found := spells{}
	for _, e := range r.Engines {
		all := lo.Filter(e.Speed.Found, r.lasts)
		if e.Traffic != nil {
			all = windowSpells(e)
		}
		slices.SortFunc(all, mostLost)
		found[e.Number] = all
	}
	return found
}

// lasts reports whether a spell of steps is long and clear enough to report.
func (r inquiry) lasts(s spell, _ int) bool {
	const leastSlow, leastLost = 0.75, 0.25
	leastExcess := 0.15
	if r.unlogged() > 0 { // an engine's batch is padded to that of the largest that it steps with
		leastExcess = 0.22
	}
	long := s.Steps >= 100 || s.Steps >= 30 && s.Usual >= 5
	return long && float64(s.SlowSteps) >= leastSlow*float64(s.Steps) && s.Excess() >= leastExcess && s.Lost() >= leastLost
}

// factorAt returns how many times their usual time steps took around s, which is 1 outside a spell.
func (all spells) factorAt(s *step) float64 {
	for _, spell := range all[s.Engine] {
		if s.At >= spell.From && s.At < spell.To {
			return spell.Factor()
		}
	}
	return 1
}

// slowdown reports an engine's spells of slow steps.
func slowdown(r inquiry, e *engine, found []spell) []Finding {
	if len(found) == 0 {
		return nil
	}
	worst := found[0]
	when := fmt.Sprintf("for %s, from %s into the run", Elapsed(worst.End-worst.Start), Elapsed(worst.Start))
	advice := "The batches do not explain it. Check what else used the GPUs or the host then, and whether the GPUs " +
		"throttled: record their telemetry and pass it with --telemetry."
	if e.Seconds.Value()-worst.To < (worst.To-worst.From)/20 {
		when = fmt.Sprintf("for the last %s", Elapsed(worst.End-worst.Start))
		if r.options.Compare != "" && r.summary.Unselected == 0 {
			advice += fmt.Sprintf(" To see what else changed:\n%s --where time=..%.0fs --b-where time=%.0[2]fs..", r.options.Compare, worst.Start)
		}
	}
	f := Finding{
		Kind: "slowdown", Seconds: lo.SumBy(found, spell.Lost),
		Message: fmt.Sprintf("Steps were %s slower than usual for their size %s.", percent(worst.Factor()-1), when),
		At:      []Moment{worst.First, worst.Last},
		Advice:  advice,
	}
	if len(found) > 1 {
		f.Message += fmt.Sprintf(" It is the worst of %d such spells.", len(found))
	}
	for _, s := range lo.Slice(found, 0, shownSteps) {
		f.Evidence = append(f.Evidence, fmt.Sprintf("From %s to %s, the steps took %s where similar ones take %s.",
			Elapsed(s.Start), Elapsed(s.End), Elapsed(s.Usual+s.Lost()), Elapsed(s.Usual)))
	}
	r.Telemetry.cite(&f, e.wall(0, worst.From), e.wall(worst.From, worst.To))
	return []Finding{f}
}

// One window is too noisy to follow as a step is. So a spell of windows is the run of an engine's
// periods that stands out most from the others with a like load.

// A loadClass sorts periods by something that a slowdown leaves as it is.
type loadClass func(period) int

// byThroughput suits clients that send at a rate, and byRunning those that keep so many in flight.
func byThroughput(p period) int { return stats.Half(int(p.ITLs / p.Seconds)) }
func byRunning(p period) int    { return stats.Padded(max(int(math.Round(p.MeanRequests())), 1)) }

func (class loadClass) sums(periods []period) map[int]period {
	return lo.MapValues(lo.GroupBy(periods, class), func(alike []period, _ int) period { return merged(alike) })
}

// samples returns how many readings a period's speed rests on. Its noise is one over their square root.
func (e *engine) samples(p period) float64 {
	if e.Traffic.ITL.Count > 0 {
		return p.ITLs
	}
	return float64(p.Requests)
}

const leastWindowFactor = 1.12

func windowSpells(e *engine) (found []spell) {
	rest := lo.Filter(e.Timeline.Periods, func(p period, _ int) bool { return p.Scored.Steps > 0 })
	class := loadClass(byThroughput)
	if concurrencyOf([]*engine{e}).Known {
		class = byRunning
	}
	for len(found) < spellsKept {
		from, to := slowestRun(rest, class)
		others := slices.Concat(rest[:from], rest[to:])
		factor, sure := e.slowerBy(class.sums(rest[from:to]), class.sums(others))
		if !sure {
			break
		}
		p := merged(rest[from:to])
		rest, found = others, append(found, spell{
			First: p.First, Last: p.Last, From: p.At, To: p.At + p.Seconds, Start: p.Start, End: p.End,
			Steps: p.Steps, Usual: p.Seconds / factor, logs: float64(p.Steps) * math.Log(factor),
		})
	}
	return found
}

// slowestRun returns the periods in a row whose excess over their classes is least likely to be noise.
func slowestRun(periods []period, class loadClass) (from, to int) {
	classes, upTo := class.sums(periods), make([]cell, len(periods)+1)
	for i, p := range periods {
		upTo[i+1] = upTo[i]
		upTo[i+1].Merge(cell{1, p.Scored.Projected / classes[class(p)].Scored.Efficiency(), p.Scored.Actual})
	}
	all, best := upTo[len(periods)], 0.0
	for i := range upTo {
		for j := i + 1; j < len(upTo); j++ {
			usual, actual := upTo[j].Projected-upTo[i].Projected, upTo[j].Actual-upTo[i].Actual
			restUsual, restActual := all.Projected-usual, all.Actual-actual
			excess := actual - usual
			if actual*restUsual > (1+allowance/2)*usual*restActual && excess*excess > best*usual*restUsual {
				from, to, best = i, j, excess*excess/(usual*restUsual)
			}
		}
	}
	return from, to
}

// slowerBy returns how many times as long some periods took as their peers, class by class. It is
// sure if most have peers, and noise would not give it in weeks.
func (e *engine) slowerBy(slow, others map[int]period) (factor float64, sure bool) {
	const leastWindows, leastPeers, deviations = 3, 6, 5.5
	var judged cell
	var all, variance float64
	for _, class := range slices.Sorted(maps.Keys(slow)) {
		p, peers := slow[class], others[class]
		all += p.Scored.Actual
		if peers.Steps >= leastPeers && e.samples(peers) > 0 && likePrompts(p, peers) {
			usual := p.Scored.Projected / peers.Scored.Efficiency()
			judged.Merge(cell{p.Steps, usual, p.Scored.Actual})
			variance += usual * usual * (1/max(e.samples(p), 1) + 1/e.samples(peers))
		}
	}
	factor = 1 / judged.Efficiency()
	return factor, judged.Steps >= leastWindows && 2*judged.Actual >= all &&
		factor > leastWindowFactor && math.Log(factor) > deviations*math.Sqrt(variance)/judged.Projected
}

// likePrompts reports whether two periods computed about as many prompt tokens for each output token.
// Where they differ, so may the model's error.
func likePrompts(a, b period) bool {
	return math.Abs(math.Log((1+a.Prefilled/a.ITLs)/(1+b.Prefilled/b.ITLs))) < math.Ln2
}
