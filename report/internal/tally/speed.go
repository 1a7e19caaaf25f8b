package tally

import (
	"stepcheck/model"
	"stepcheck/model/stats"
)

// lookAhead is how many later steps have a say in what is usual for a step. Without them,
// a log's first steps would set the standard, however unlike the rest they are.
const lookAhead = 2048

// Speed sorts an engine's steps into groups of similar ones, and finds the spells in which
// they are slow for their group.
type Speed struct {
	grouping
	Spells

	pending []pendingStep // a ring of the steps that are not yet judged
	oldest  int
	usual   [Kinds]float64 // the ratio that the last step was judged against
}

// A grouping sorts steps into groups.
type grouping struct {
	Groups map[GroupKey]*Group
	latest [Kinds]*Group
	past   map[GroupKey]*Group // the steps before a window, which have a say in what is usual
}

type pendingStep struct {
	group             *Group
	source            model.Position
	at, start, end    float64
	actual, projected float64
}

// A GroupKey names steps that are similar.
type GroupKey struct{ kind, tokens, context uint8 }

// A Group is an engine's steps of one key.
type Group struct {
	Steps   int
	Seconds float64

	key     GroupKey
	outside int // its steps that were judged outside a spell

	ratios      stats.Sketch // actual / projected
	sum         float64      // of those, with stalls cut down
	low, median float64      // the range in which the usual one lies
	first       float64      // the median of the first few
	refreshAt   int          // the Steps at which to work those out again
}

func newGroup(key GroupKey, past *Group) *Group {
	g := &Group{key: key}
	if past != nil {
		g.ratios.Merge(&past.ratios)
		g.outside = past.Steps
	}
	return g
}

// Ratio returns the mean of actual / projected.
func (g *Group) Ratio() float64 { return g.sum / float64(g.Steps) }

func (g *Group) add(s *Step) {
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
func (g *Group) refresh() {
	const firstSteps, small = 8, 400
	g.low, g.median = g.ratios.Quantile(0.25), g.ratios.Quantile(0.5)
	if g.Steps <= firstSteps {
		g.first = g.median
	} else if g.Steps < small {
		g.low = min(g.low, g.first)
	}
	g.refreshAt = g.Steps + g.Steps/8 + 1
}

func (v *Speed) add(s *Entry) {
	g := v.groupOf(&s.Step)
	g.add(&s.Step)
	step := pendingStep{g, s.Source, s.At, s.Start, s.Service.End, s.Actual, s.Projected}
	if len(v.pending) < lookAhead {
		v.pending = append(v.pending, step)
		return
	}
	v.judge(&v.pending[v.oldest])
	v.pending[v.oldest] = step
	v.oldest = (v.oldest + 1) % lookAhead
}

func (v *Speed) close() {
	for i := range v.pending {
		v.judge(&v.pending[(v.oldest+i)%lookAhead])
	}
	v.pending = nil
	v.endSpell()
}

func (v *grouping) groupOf(s *Step) *Group {
	kind := s.Kind()
	key := GroupKey{uint8(kind), uint8(stats.Padded(s.Tokens)), uint8(stats.Octave(s.Context))}
	if v.latest[kind] != nil && v.latest[kind].key == key {
		return v.latest[kind]
	}
	if v.Groups == nil {
		v.Groups = map[GroupKey]*Group{}
	}
	if v.Groups[key] == nil {
		v.Groups[key] = newGroup(key, v.past[key])
	}
	v.latest[kind] = v.Groups[key]
	return v.latest[kind]
}

func (v *Speed) judge(s *pendingStep) { v.addStep(s, s.projected*v.usualRatio(s.group)) }

// usualRatio returns the ratio that the last step of g's kind was judged against, brought
// into g's range. So a spell may be most of a group, and still show.
func (v *Speed) usualRatio(g *Group) float64 {
	const leastKnown = 32
	usual := &v.usual[g.key.kind]
	if *usual == 0 { // the first step of its kind starts from the other kind's
		*usual = max(v.usual[DecodeOnly], v.usual[WithPrefill])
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
