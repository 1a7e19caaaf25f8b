package requests

import (
	"cmp"
	"slices"

	"stepcheck/model"
)

// A moment is a point in an engine's run.
type moment struct {
	wall    float64 // on the run's clock
	busy    float64 // step time
	prefill float64 // the sum of the steps' PrefillS
}

// An engine is one stream of steps, and the requests in them.
type engine struct {
	number int
	steps  int
	shift  float64 // from the log's clock to the run's

	// The step in hand, which runs from start to end.
	step                    *model.Step
	projected               float64
	out                     *Step
	start, end              moment
	previousStart, previous moment     // the start and the end of the step before
	planned                 [2]float64 // between when those arrived that an engine which plans ahead first sees now

	loads   [3]Load    // of the step in hand, and of the two before
	decodeS [2]float64 // the two latest decode steps' times

	byID       map[string]*state
	last, next []*state // the batches of the previous step and of this one
	admitted   []*state // those that are new in this one
	waiting    queue
	steady     int // requests that had a token from the previous step, and now another

	// Without ids: the end of the latest step that decoded, and the prefills that ran since.
	decoded moment
	joined  int
}

func (e *engine) begin(step *model.Step, projected float64, origin model.Optional[float64], out *Step) {
	e.steps++
	e.step, e.projected, e.out = step, projected, out
	e.previousStart, e.previous = e.start, e.end
	e.start = e.end
	if origin.Known && step.Start.Known {
		e.start.wall = e.wallOf(step.Start.Value - origin.Value)
	}
	e.loads = [3]Load{{out.Totals.Tokens(), out.Totals.Requests(), out.Totals.Context() + out.Totals.Tokens(), step.KVUsage.Value}, e.loads[0], e.loads[1]}
	out.PrefillS = e.prefillTime()
	e.end = moment{e.start.wall + step.Seconds, e.start.busy + step.Seconds, e.start.prefill + out.PrefillS}
	if e.steps == 1 {
		e.previousStart, e.previous = e.start, e.start
	} else if e.end.wall < e.previous.wall {
		e.end.wall = e.previous.wall
	}
	out.Start, out.End = e.start.wall, e.end.wall
}

// wallOf returns a step's start. A clock that goes back, as between joined logs, goes on from where it was.
func (e *engine) wallOf(logged float64) float64 {
	if e.steps > 1 && logged+e.shift < e.previousStart.wall {
		e.shift = e.previous.wall - logged
	}
	return logged + e.shift
}

// prefillTime returns what prefill added to the step. It takes the faster of two decode steps
// as the base, because some timers give part of a prefill's time to the step before it.
func (e *engine) prefillTime() float64 {
	t, seconds := e.out.Totals, e.step.Seconds
	switch {
	case t.Prefills == 0:
		e.decodeS = [2]float64{seconds, e.decodeS[0]}
		return 0
	case t.Decodes == 0:
		return seconds
	case e.decodeS[0] == 0:
		return seconds * float64(t.PrefillTokens) / float64(t.Tokens())
	case e.decodeS[1] == 0:
		return max(seconds-e.decodeS[0], 0)
	}
	return max(seconds-min(e.decodeS[0], e.decodeS[1]), 0)
}

// find returns a known request. A scheduler keeps its requests in order from step to
// step, so most are at the cursor in the previous batch or just past it.
func (e *engine) find(id string, cursor *int) *state {
	const nearby = 4
	for i := *cursor; i < min(*cursor+nearby, len(e.last)); i++ {
		if e.last[i].ID == id {
			*cursor = i + 1
			return e.last[i]
		}
	}
	return e.byID[id]
}

// addITL notes that count requests waited for a token for that long, and so much of it for prefills.
func (e *engine) addITL(seconds, prefill float64, count int) {
	if count <= 0 {
		return
	}
	cause := Decode
	if 2*prefill > seconds {
		cause = Prefill
	}
	e.out.ITLs = append(e.out.ITLs, ITL{seconds, count, cause})
}

func (e *engine) flushITLs() {
	e.addITL(e.end.wall-e.previous.wall, e.out.PrefillS, e.steady)
	e.steady = 0
}

// inferITLs gives each decode the step's time. If steps of prefill alone came before it, the
// decodes that they cannot have started sat those out too.
func (e *engine) inferITLs() {
	decodes, satOut := e.out.Totals.Decodes, 0
	if decodes == 0 {
		e.joined += e.out.Totals.Prefills
		return
	}
	if e.joined > 0 && e.decoded.busy > 0 {
		satOut = max(decodes-e.joined, 0)
	}
	e.addITL(e.step.Seconds, e.out.PrefillS, decodes-satOut)
	e.addITL(e.end.busy-e.decoded.busy, e.end.prefill-e.decoded.prefill, satOut)
	e.decoded, e.joined = e.end, 0
}

// mostWaiting bounds the arrivals that are held for one engine, whatever its log claims.
const mostWaiting = 1 << 20

// A queue holds the arrivals of the requests that have not yet run, oldest first.
type queue []arrival

// An arrival lies between the starts of two steps.
type arrival struct {
	after, by float64
	ahead     [2]float64 // the same, if the engine plans a step while the one before it runs
	early     bool       // it was already waiting when a log began in the middle of a run
}

// remove drops the entry that a request made by going back to the queue at that time.
func (q *queue) remove(at float64) {
	i, _ := slices.BinarySearchFunc(*q, at, func(a arrival, at float64) int { return cmp.Compare(a.by, at) })
	if i < len(*q) {
		*q = slices.Delete(*q, i, i+1)
	}
}

// describeAdmitted gives the step's new requests what the log says of their prompts, and the load that they met.
func (e *engine) describeAdmitted() {
	switch {
	case e.idled():
		e.planned = [2]float64{e.start.wall, e.start.wall}
	case len(e.admitted) == len(e.step.IDs): // no step could be planned while the last one ran
		e.planned = [2]float64{e.previousStart.wall, e.start.wall}
	default:
		e.planned = [2]float64{e.planned[1], e.previousStart.wall}
	}
	for _, p := range e.step.Prefixes {
		r := e.byID[p.ID]
		if r != nil && r.Steps == 1 {
			r.Prefix = p
		}
	}
	last, before := e.loads[1], e.loads[2]
	if e.idled() {
		last, before = Load{}, Load{}
	}
	for _, r := range e.admitted {
		r.Alone, r.ahead = len(e.admitted) == len(e.step.IDs), e.planned
		r.Before = Load{max(last.Tokens, before.Tokens), max(last.Requests, before.Requests), max(last.KVTokens, before.KVTokens), max(last.KVUsage, before.KVUsage)}
	}
}

// recordArrivals gives the step's new requests the arrivals that the log states. logged is
// the step's start on the log's clock.
func (e *engine) recordArrivals(logged float64) {
	for _, a := range e.step.Arrivals {
		r := e.byID[a.ID]
		if r != nil && r.Steps == 1 {
			r.Arrival = r.Start - max(logged-a.At, 0)
			r.ArrivedAfter, r.ArrivalFrom, r.CutAtStart = r.Arrival, Recorded, false
		}
	}
}

// inferArrivals gives the step's new requests their arrivals from the queue. That is counted
// after scheduling, so it grew by the arrivals less the requests that were admitted.
func (e *engine) inferArrivals() {
	latest := arrival{after: e.previousStart.wall, by: e.start.wall, ahead: e.planned}
	latest.early = e.steps == 1 && slices.ContainsFunc(e.admitted, func(r *state) bool { return r.CutAtStart })
	if e.idled() {
		latest.after = latest.by
	}
	for len(e.waiting) < min(e.step.Queue.Value, mostWaiting)+len(e.admitted) {
		e.waiting = append(e.waiting, latest)
	}
	for i, r := range e.admitted {
		r.ArrivedAfter, r.Arrival, r.ArrivalFrom = e.waiting[i].after, e.waiting[i].by, Queue
		r.CutAtStart, r.ahead = r.CutAtStart || e.waiting[i].early, e.waiting[i].ahead
	}
	e.waiting = e.waiting[len(e.admitted):]
	e.waiting = e.waiting[:min(len(e.waiting), max(e.step.Queue.Value, 0))] // the others were cancelled
}

// idled reports whether the engine had nothing to run before this step, which then began on an arrival.
func (e *engine) idled() bool {
	return len(e.admitted) == len(e.step.IDs) && e.start.wall-e.previous.wall > e.previous.wall-e.previousStart.wall
}
