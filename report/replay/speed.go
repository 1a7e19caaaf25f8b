package replay

import (
	"cmp"
	"math"
	"slices"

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
