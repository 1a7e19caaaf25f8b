package parse

import (
	"cmp"
	"strings"

	"stepcheck/parse/internal/stream"
)

// An engineKey is an engine as the log names it.
type engineKey struct {
	server string
	dp     int
}

// engineNumber returns the engine of a server's data-parallel rank: the first number from
// the rank on that is free, since two servers in one log each have a rank 0.
func (l *log) engineNumber(line int, server string, rank int) int {
	for number := rank; l.within(line, number, maxEngines-1, "as an engine's number"); number++ {
		e := l.engine(number)
		if e.name == nil && l.within(line, len(server), maxName, "bytes in a worker's id") {
			e.name = &engineKey{strings.Clone(server), rank}
		}
		if e.name != nil && *e.name == (engineKey{server, rank}) {
			return number
		}
	}
	return 0
}

// A process is one writer of steps, with the state S that its format keeps for it.
// Lines of two processes never meet, however they interleave.
type process[S any] struct {
	origin   stream.Origin
	counted  bool      // it is not just another rank of its engine, and then has
	key      engineKey // that engine's name,
	engine   int       // and its number
	replaced bool      // a later process has taken over its engine, as after a restart
	steps    int
	from, to int // the lines of its first and last step
	state    S
}

// An engine knows which of its processes speaks for it.
type engine[S any] struct {
	key     engineKey
	leader  *stream.Origin // of its ranks, the one that counts
	starts  int            // of engines in the log, when the leader took over
	current *process[S]
}

// engines sorts the processes of a log into engines, and picks one rank of each.
type engines[S any] struct {
	*log
	all       []*process[S] // in order of appearance
	processes map[stream.Origin]*process[S]
	byKey     map[engineKey]*engine[S]

	lastOrigin *stream.Origin
	last       *process[S]
}

func newEngines[S any](l *log) *engines[S] {
	return &engines[S]{log: l, processes: map[stream.Origin]*process[S]{}, byKey: map[engineKey]*engine[S]{}}
}

// of returns the process that wrote r.
func (e *engines[S]) of(r *stream.Record) *process[S] {
	if r.Origin != e.lastOrigin {
		e.lastOrigin, e.last = r.Origin, e.process(*r.Origin, r.Line)
	}
	return e.last
}

func (e *engines[S]) process(origin stream.Origin, line int) *process[S] {
	p := e.processes[origin]
	if p == nil {
		p = &process[S]{origin: origin}
		e.processes[origin], e.all = p, append(e.all, p)
		e.within(line, len(e.all), maxProcesses, "processes")
	}
	return p
}

func (e *engines[S]) engineOf(origin *stream.Origin) *engine[S] {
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
		e.byKey[key] = &engine[S]{key: key}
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
	p.from, p.to, p.steps = cmp.Or(p.from, line), line, p.steps+1
	switch {
	case p.replaced: // yet it runs on beside its successor
		p.key, p.replaced = engineKey{p.origin.String() + "+", p.engine}, false
		p.engine = e.engineNumber(line, p.key.server, p.key.dp)
		e.warn(line, "several servers", "%s logs beside another process of its name; from here on it is engine %d", &p.origin, p.engine)
	case p.steps == 1 && e.leads(p):
		found := e.engineOf(&p.origin)
		if found.current != nil {
			found.current.replaced = true
		}
		found.current, p.counted, p.key = p, true, found.key
		p.engine = e.engineNumber(line, p.key.server, p.key.dp)
	}
	return p.counted
}

// leads reports whether a new process speaks for its engine.
func (e *engines[S]) leads(p *process[S]) bool {
	found := e.engineOf(&p.origin)
	switch leader := found.leader; {
	case !p.origin.Worker:
		return true
	case leader == nil, *leader == p.origin:
	case leader.Name != p.origin.Name, !p.origin.Ranked && found.starts == e.startup.starts: // Ray's workers all have one name
		return false
	}
	found.leader, found.starts = &p.origin, e.startup.starts
	return true
}

// checkRanks warns if a process that was passed over as a further rank does not look like one.
func (e *engines[S]) checkRanks() {
	const slack = 16                           // ranks lag each other, so a log may end with one ahead
	steps, end := map[int]int{}, map[int]int{} // of the processes that count, by data-parallel rank
	for _, p := range e.all {
		if p.counted {
			steps[p.origin.DP], end[p.origin.DP] = steps[p.origin.DP]+p.steps, max(end[p.origin.DP], p.to)
		}
	}
	for _, p := range e.all {
		more := p.steps > steps[p.origin.DP]+slack
		later := !p.origin.Ranked && p.steps > 1 && p.from > end[p.origin.DP] // it may be a restart
		if !p.counted && (more || later) {
			e.warnOnce(p.from, "uneven ranks", "the %d steps of %s are left out as a further rank's, but the rank that counts did not log them beside it",
				p.steps, &p.origin)
		}
	}
}
