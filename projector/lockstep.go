package projector

import (
	"cmp"
	"math"
	"slices"

	"stepcheck/model"
)

// lookAhead is how many steps of each engine a step waits for its peers' to be read.
const lookAhead = 32

// Lockstep returns the steps of source in their order, with their Peers filled in, for so many
// engines that step together. Steps are matched by their Number, or else by their Start, or else by their
// order in the log. An engine that the log does not show at that point is left out of Peers.
// Once the log has shown too many engines, which must be of several replicas, none is matched.
func Lockstep(source Source, engines int) Source {
	return &lockstep{source: source, engines: engines, last: map[int]*model.Step{}}
}

type lockstep struct {
	source  Source
	engines int

	queue []*waiting
	last  map[int]*model.Step // that was read, by engine
	order []int               // the engines, as they appeared
	steps int                 // read
	err   error               // that ended the source
}

type waiting struct {
	model.Step
	matched bool
}

func (l *lockstep) Read(step *model.Step) error {
	for l.err == nil && !l.ready() {
		l.readAhead()
	}
	if len(l.queue) == 0 {
		return l.err
	}
	if !l.queue[0].matched && len(l.order) <= l.engines {
		l.match()
	}
	*step = l.queue[0].Clone()
	l.queue = slices.Delete(l.queue, 0, 1)
	return nil
}

func (l *lockstep) readAhead() {
	next := new(waiting)
	l.err = l.source.Read(&next.Step)
	if l.err != nil {
		return
	}
	next.Step = next.Clone() // a source may hand out slices of its own
	l.queue = append(l.queue, next)
	l.steps++
	if len(l.order) > l.engines {
		return
	}
	if l.last[next.Engine] == nil {
		l.order = append(l.order, next.Engine)
	}
	l.last[next.Engine] = &next.Step
}

// ready reports whether reading on could tell no more about the first waiting step.
func (l *lockstep) ready() bool {
	limit := lookAhead * l.engines
	switch {
	case len(l.queue) == 0:
		return false
	case l.queue[0].matched || len(l.queue) >= limit || len(l.order) > l.engines:
		return true
	case len(l.order) < l.engines && l.steps < limit: // the others may be yet to start
		return false
	}
	return !slices.ContainsFunc(l.order, func(engine int) bool {
		_, found := l.peer(engine)
		return !found
	})
}

// peer looks for an engine's share of the first waiting step. found with no step means that the engine was idle.
func (l *lockstep) peer(engine int) (step *waiting, found bool) {
	first, passed := l.queue[0], false
	for i, other := range l.queue {
		passed = passed || i > 0 && other.Engine == first.Engine
		if other.Engine != engine || other.matched {
			continue
		}
		switch order, known := compareSteps(&other.Step, &first.Step); {
		case order > 0 || !known && passed:
			return nil, true
		case order == 0:
			return other, true
		}
	}
	return nil, false
}

// match gives the first waiting step and those of its peers each other's batches.
func (l *lockstep) match() {
	var group []*waiting
	idle := 0
	for _, engine := range l.order {
		step, found := l.peer(engine)
		if step != nil {
			group = append(group, step)
		} else if order, _ := compareSteps(l.last[engine], &l.queue[0].Step); found || order < 0 {
			idle++
		}
	}
	for _, step := range group {
		step.matched, step.Peers = true, make([]model.Batch, idle)
		for _, other := range group {
			if other != step {
				step.Peers = append(step.Peers, other.Batch)
			}
		}
	}
}

// compareSteps orders two engines' steps in time. It is 0 for one step, and where the log does not tell.
func compareSteps(a, b *model.Step) (order int, known bool) {
	switch {
	case a.Number.Known && b.Number.Known:
		return cmp.Compare(a.Number.Value, b.Number.Value), true
	case !a.Start.Known || !b.Start.Known:
		return 0, false
	}
	apart := a.Start.Value + a.Seconds/2 - b.Start.Value - b.Seconds/2
	if math.Abs(apart) <= max(a.Seconds, b.Seconds)/2 {
		return 0, true
	}
	return cmp.Compare(apart, 0), true
}
