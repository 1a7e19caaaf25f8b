package parse

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"stepcheck/parse/internal/stream"
)

// maxProcesses bounds the processes that log steps, restarts and ranks included.
const maxProcesses = 16 * maxEngines

// A process is one writer of steps, with the state S that its format keeps for it.
// Lines of two processes never meet, however they interleave.
type process[S any] struct {
	origin   stream.Origin
	order    int  // of first appearance
	engine   int  // valid if counted
	counted  bool // as of its last step: it is not just another rank of its engine
	steps    int
	from, to int // the lines of its first and last step
	state    S
}

// An engineKey is an engine as the process tags name it.
type engineKey struct {
	container string
	dp        int
}

// An engine knows which of its processes speaks for it.
type engine struct {
	number int
	leader *stream.Origin // of its ranks, the one that counts
	starts int            // of engines in the log, when the leader took over
}

// engines sorts the processes of a log into engines, and picks one rank of each.
type engines[S any] struct {
	log       *log
	processes map[stream.Origin]*process[S]
	byKey     map[engineKey]*engine
	numbers   engineNumbers

	lastOrigin *stream.Origin
	last       *process[S]
}

func newEngines[S any](l *log) *engines[S] {
	return &engines[S]{log: l, processes: map[stream.Origin]*process[S]{}, byKey: map[engineKey]*engine{}, numbers: engineNumbers{}}
}

// of returns the process that wrote r.
func (e *engines[S]) of(r *stream.Record) *process[S] {
	if r.Origin != e.lastOrigin {
		e.lastOrigin, e.last = r.Origin, e.named(*r.Origin, r.Line)
	}
	return e.last
}

func (e *engines[S]) named(origin stream.Origin, line int) *process[S] {
	p := e.processes[origin]
	if p == nil {
		p = &process[S]{origin: origin, order: len(e.processes)}
		e.processes[origin] = p
		e.log.within(line, len(e.processes), maxProcesses, "processes")
	}
	return p
}

func (e *engines[S]) engineOf(origin *stream.Origin) *engine {
	key := engineKey{origin.Container, origin.DP}
	if origin.Worker && origin.Rank > 0 {
		// The ranks of one engine may be spread over containers, so these join any that is known.
		for other, found := range e.byKey {
			if other.dp == key.dp && found.leader != nil && found.leader.Rank < origin.Rank {
				return found
			}
		}
	}
	if e.byKey[key] == nil {
		e.byKey[key] = &engine{number: -1}
	}
	return e.byKey[key]
}

// nominate offers a process that the look-ahead saw logging steps. The lowest rank leads.
func (e *engines[S]) nominate(origin *stream.Origin) {
	found := e.engineOf(origin)
	old := found.leader
	if old == nil || old.Worker && (!origin.Worker || origin.Rank < old.Rank) {
		found.leader = origin
	}
}

// beginStep notes that p starts a step, and reports whether its steps count.
func (e *engines[S]) beginStep(p *process[S], line int) bool {
	p.from, p.to = cmp.Or(p.from, line), line
	p.steps++
	if p.steps > 1 && (!p.counted || e.numbers[p.engine] == p.order) {
		return p.counted
	}
	if p.counted { // it was taken to have been restarted, but runs on beside its successor
		p.engine = e.numbers.take(p.engine)
		e.numbers[p.engine] = p.order
		e.log.warn(line, "several servers", "%s logs beside another process of its name; from here on it is engine %d", &p.origin, p.engine)
		return true
	}
	found := e.engineOf(&p.origin)
	p.counted = e.leads(found, p)
	if !p.counted {
		return false
	}
	if found.number < 0 {
		found.number = e.numbers.take(p.origin.DP)
	}
	p.engine = found.number
	e.numbers[p.engine] = p.order
	return true
}

// leads reports whether a new process speaks for its engine.
func (e *engines[S]) leads(found *engine, p *process[S]) bool {
	leader := found.leader
	switch {
	case !p.origin.Worker:
		return true
	case leader == nil:
	case *leader == p.origin:
	case leader.Name != p.origin.Name:
		return false
	case !p.origin.Ranked && found.starts == e.log.startup.starts:
		return false // Ray's workers all have one name
	}
	found.leader, found.starts = &p.origin, e.log.startup.starts
	return true
}

// all returns the processes in order of appearance.
func (e *engines[S]) all() []*process[S] {
	return slices.SortedFunc(maps.Values(e.processes), func(a, b *process[S]) int { return a.order - b.order })
}

// checkRanks warns if a process that was passed over as a further rank does not look like one.
func (e *engines[S]) checkRanks() {
	const slack = 16                           // ranks lag each other, so a log may end with one ahead
	steps, end := map[int]int{}, map[int]int{} // of the processes that count, by data-parallel rank
	for _, p := range e.processes {
		dp := p.origin.DP
		if p.counted {
			steps[dp], end[dp] = steps[dp]+p.steps, max(end[dp], p.to)
		}
	}
	for _, p := range e.all() {
		more := p.steps > steps[p.origin.DP]+slack
		later := !p.origin.Ranked && p.steps > 1 && p.from > end[p.origin.DP] // it may be a restart
		if !p.counted && (more || later) {
			e.log.warnOnce(p.from, "uneven ranks", "the %d steps of %s are left out as a further rank's, but the rank that counts did not log them beside it",
				p.steps, &p.origin)
		}
	}
}

// engineNumbers has the holder of each engine's number: a process's order, or -1.
type engineNumbers map[int]int

// take returns the first free number from want on. Two servers in one log each have an engine 0.
func (n engineNumbers) take(want int) int {
	for ; want < maxEngines; want++ {
		_, taken := n[want]
		if !taken {
			break
		}
	}
	n[want] = -1
	return want
}

// engineNumber returns the engine of a server's data-parallel rank, for a format whose records name them.
func (l *log) engineNumber(line int, server string, rank int) int {
	number, ok := l.named[engineKey{server, rank}]
	if !ok && l.within(line, len(server), maxName, "bytes in a worker's id") {
		number = l.numbers.take(rank)
		l.named[engineKey{strings.Clone(server), rank}] = number
		l.within(line, number, maxEngines-1, "as an engine's number")
	}
	return number
}
