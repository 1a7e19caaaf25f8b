package finding

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/internal/tally"
)

// spells are each engine's slowdowns, those that lost most first.
type spells map[int][]tally.Spell

func findSpells(r Run) spells {
	const leastSlow, leastLost = 0.75, 0.25
	// An engine's batch is padded to that of the largest that it steps with, which the log may lack.
	leastExcess := lo.Ternary(r.unlogged() > 0, 0.22, 0.15)
	found := spells{}
	for _, e := range r.Engines {
		long := lo.Filter(e.Speed.Found, func(s tally.Spell, _ int) bool {
			lasts := s.Steps >= 100 || s.Steps >= 30 && s.Usual >= 5
			return lasts && float64(s.SlowSteps) >= leastSlow*float64(s.Steps) && s.Excess() >= leastExcess && s.Lost() >= leastLost
		})
		slices.SortFunc(long, func(a, b tally.Spell) int { return cmp.Compare(b.Lost(), a.Lost()) })
		found[e.Number] = long
	}
	return found
}

// factorAt returns how many times their usual time steps took around s, which is 1 outside a spell.
func (all spells) factorAt(s *tally.Step) float64 {
	for _, spell := range all[s.Engine] {
		if s.At >= spell.From && s.At < spell.To {
			return spell.Factor()
		}
	}
	return 1
}

// slowdown reports an engine's spells of slow steps.
func slowdown(r Run, e *tally.Engine, found []tally.Spell) []Finding {
	if len(found) == 0 {
		return nil
	}
	worst := found[0]
	when := fmt.Sprintf("for %s, from %s into the run", human.Seconds(worst.End-worst.Start), human.Seconds(worst.Start))
	if e.Seconds.Value()-worst.To < (worst.To-worst.From)/20 {
		when = fmt.Sprintf("for the last %s", human.Seconds(worst.End-worst.Start))
	}
	f := Finding{
		Kind: "slowdown", Seconds: lo.SumBy(found, tally.Spell.Lost),
		Message: fmt.Sprintf("Steps were %s slower than usual for their size %s.", percent(worst.Factor()-1), when),
		Lines:   []model.Position{worst.First, worst.Last},
		Advice: "The batches do not explain it. Check what else used the GPUs or the host then, and whether the GPUs " +
			"throttled: record their telemetry and pass it with --telemetry.",
	}
	if len(found) > 1 {
		f.Message += fmt.Sprintf(" It is the worst of %d such spells.", len(found))
	}
	for _, s := range lo.Slice(found, 0, shownSteps) {
		f.Evidence = append(f.Evidence, fmt.Sprintf("From %s to %s, %s took %s where similar steps take %s.",
			human.Seconds(s.Start), human.Seconds(s.End), human.Plural(s.Steps, "step"), human.Seconds(s.Usual+s.Lost()), human.Seconds(s.Usual)))
	}
	if r.Telemetry != nil {
		cite(&f, readings(r.Telemetry, e, 0, worst.From), readings(r.Telemetry, e, worst.From, worst.To))
	}
	return []Finding{f}
}
