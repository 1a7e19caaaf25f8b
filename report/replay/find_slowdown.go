package replay

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/stats"
)

// lookAhead is how many later steps have a say in what is usual for a step. Without them,
// a log's first steps would set the standard, however unlike the rest they are.
const lookAhead = 2048

// speed sorts an engine's steps into groups of similar ones, and finds the spells in which
// they are slow for their group.
type speed struct {
	grouping
	spellFinder

	pending []pendingStep // a ring of the steps that are not yet judged
	oldest  int
	usual   [numKinds]float64 // the ratio that the last step was judged against
}

// A grouping sorts steps into groups.
type grouping struct {
	Groups map[groupKey]*speedGroup
	latest [numKinds]*speedGroup
	past   map[groupKey]*speedGroup // the steps before a window, which have a say in what is usual
}

type pendingStep struct {
	group             *speedGroup
	moment            Moment
	at, end           float64
	actual, projected float64
}

// A groupKey names steps that are similar.
type groupKey struct{ kind, tokens, context uint8 }

// A speedGroup is an engine's steps of one key.
type speedGroup struct {
	groupSums
	key     groupKey
	outside int // its steps that were judged outside a spell

	ratios      stats.Sketch // actual / projected
	low, median float64      // the range in which the usual one lies
	first       float64      // the median of the first few
	refreshAt   int          // the Steps at which to work those out again
}

type groupSums struct {
	Steps   int
	Seconds float64
	sum     float64 // of actual / projected, with stalls cut down
}

func newGroup(key groupKey, past *speedGroup) *speedGroup {
	g := &speedGroup{key: key}
	if past != nil {
		g.ratios.Merge(&past.ratios)
		g.outside = past.Steps
	}
	return g
}

// Ratio returns the mean of actual / projected.
func (g groupSums) Ratio() float64 { return g.sum / float64(g.Steps) }

func (g *speedGroup) add(s *step) {
	g.Steps++
	g.Seconds += s.Actual
	g.ratios.Add(s.Ratio(), 1)
	if g.Steps >= g.refreshAt {
		g.refresh()
	}
	g.sum += min(s.Ratio(), 2*g.median)
}

// refresh takes the lower quartile as low. A spell may be nearly all of a small group, so
// there the first steps count too.
func (g *speedGroup) refresh() {
	const firstSteps, small = 8, 400
	g.low, g.median = g.ratios.Quantile(0.25), g.ratios.Quantile(0.5)
	if g.Steps <= firstSteps {
		g.first = g.median
	} else if g.Steps < small {
		g.low = min(g.low, g.first)
	}
	g.refreshAt = g.Steps + g.Steps/8 + 1
}

func (v *speed) add(s *entry) {
	g := v.groupOf(&s.step)
	g.add(&s.step)
	step := pendingStep{g, s.moment(), s.At, s.Service.End, s.Actual, s.Projected}
	if len(v.pending) < lookAhead {
		v.pending = append(v.pending, step)
		return
	}
	v.judge(&v.pending[v.oldest])
	v.pending[v.oldest] = step
	v.oldest = (v.oldest + 1) % lookAhead
}

func (v *speed) close() {
	for i := range v.pending {
		v.judge(&v.pending[(v.oldest+i)%lookAhead])
	}
	v.pending = nil
	v.endSpell()
}

func (v *grouping) groupOf(s *step) *speedGroup {
	kind := s.Kind()
	key := groupKey{uint8(kind), uint8(stats.Padded(s.Tokens)), uint8(stats.Octave(s.Context))}
	if v.latest[kind] != nil && v.latest[kind].key == key {
		return v.latest[kind]
	}
	if v.Groups == nil {
		v.Groups = map[groupKey]*speedGroup{}
	}
	if v.Groups[key] == nil {
		v.Groups[key] = newGroup(key, v.past[key])
	}
	v.latest[kind] = v.Groups[key]
	return v.latest[kind]
}

func (v *speed) judge(s *pendingStep) { v.addStep(s, s.projected*v.usualRatio(s.group)) }

// usualRatio returns the ratio that the last step of g's kind was judged against, brought
// into g's range. So a spell may be most of a group, and still show.
func (v *speed) usualRatio(g *speedGroup) float64 {
	const leastKnown = 32
	usual := &v.usual[g.key.kind]
	if *usual == 0 { // the first step of its kind starts from the other kind's
		*usual = max(v.usual[decodeOnly], v.usual[withPrefill])
	}
	switch {
	case !v.plainlySlow():
		g.outside++
	case g.outside < leastKnown:
		return min(*usual, g.median) // a slowdown makes batches grow into groups that have only slow steps
	}
	*usual = min(max(*usual, g.low), g.median)
	return *usual
}

const (
	allowance   = 0.1 // a step is slow if it takes this much longer than usual,
	mostPerStep = 0.3 // and counts as no further off than this, so that a stall is not a spell
	established = 3   // the evidence that makes a spell
	recovered   = 2   // the fall in evidence that ends it
	spellsKept  = 16
)

// A spell is a stretch of slow steps.
type spell struct {
	First, Last      Moment
	From, To         float64 // step time
	Start, End       float64 // on the run's clock
	Steps, SlowSteps int
	Usual            float64 // seconds that similar steps take

	evidence float64 // the sum of the steps' excess over the allowance
	logs     float64 // the sum of their log(actual / usual)
}

// Excess returns by what share its steps were slower, each counted as 30% at most.
func (s spell) Excess() float64 { return s.evidence/float64(s.Steps) + allowance }

// Factor returns the geometric mean of actual / usual, which a stall hardly moves.
func (s spell) Factor() float64 { return math.Exp(s.logs / float64(s.Steps)) }

// Lost returns the seconds that the spell cost.
func (s spell) Lost() float64 { return s.Usual * (s.Factor() - 1) }

func mostLost(a, b spell) int { return cmp.Compare(b.Lost(), a.Lost()) }

// spellFinder sums the evidence for a slowdown step by step (a CUSUM), so that a short one shows
// in a log of any length.
type spellFinder struct {
	Found []spell // those that lost most, in no order

	open spell // from when the evidence left zero
	best spell // up to its peak
}

// addStep takes a step, and the seconds that are usual for it.
func (p *spellFinder) addStep(s *pendingStep, usual float64) {
	excess := min(max(s.actual/usual-1, -mostPerStep), mostPerStep) - allowance
	open := &p.open
	if open.Steps == 0 {
		if excess <= 0 {
			return
		}
		open.First, open.From, open.Start = s.moment, s.at, s.moment.AtS
	}
	open.Last, open.To, open.End = s.moment, s.at+s.actual, s.end
	open.Steps++
	open.Usual += usual
	open.evidence += excess
	open.logs += math.Log(s.actual / usual)
	if excess > 0 {
		open.SlowSteps++
	}
	switch {
	case open.evidence > p.best.evidence:
		p.best = *open
	case open.evidence <= max(p.best.evidence-recovered, 0):
		p.endSpell()
	}
}

// plainlySlow reports whether the last few steps or more were a quarter slower than usual.
func (p *spellFinder) plainlySlow() bool { return p.open.evidence >= 0.5 && p.open.Excess() >= 0.25 }

func (p *spellFinder) endSpell() {
	if p.best.evidence >= established {
		p.Found = append(p.Found, p.best)
	}
	if len(p.Found) > spellsKept {
		slices.SortFunc(p.Found, mostLost)
		p.Found = p.Found[:spellsKept]
	}
	p.open, p.best = spell{}, spell{}
}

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
		factor, clear := e.slowerBy(class.sums(rest[from:to]), class.sums(others))
		if !clear {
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
// clear if most have peers, and noise would not give it in weeks.
func (e *engine) slowerBy(slow, others map[int]period) (factor float64, clear bool) {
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
