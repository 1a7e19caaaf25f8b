package parse

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const keyIteration, keyUsage = "Iteration(", " KV cache usage: "

// An iteration is one of vLLM's lines.
type iteration struct {
	engine  model.Optional[int]
	number  int
	totals  model.Totals // without contexts
	seconds model.Optional[float64]
	usage   model.Optional[float64] // of the KV cache, from 0 to 1
}

// glued yields the text after each key in a line, and that before it. Several records may be glued together.
func glued(line []byte, key string) iter.Seq2[[]byte, []byte] {
	return func(yield func(lead, text []byte) bool) {
		lead, rest, more := bytes.Cut(line, []byte(key))
		for more {
			var text []byte
			text, rest, more = bytes.Cut(rest, []byte(key))
			more, lead = yield(lead, text) && more, text
		}
	}
}

func parseIteration(lead, text []byte) (it iteration, whole bool) {
	t := &it.totals
	it.engine.Value, it.engine.Known = stream.CountAfter(lead, "Engine ")
	units := [...]string{"): ", " context requests, ", " context tokens, ", " generation requests, ", " generation tokens"}
	for i, count := range [...]*int{&it.number, &t.Prefills, &t.PrefillTokens, &t.Decodes, &t.DecodeTokens} {
		var counted bool
		*count, text, counted = stream.Count(text)
		text, whole = stream.Cut(text, units[i])
		if !counted || !whole {
			return it, false
		}
	}
	text, timed := stream.Cut(text, ", iteration elapsed time: ")
	it.seconds, it.usage = secondsIn(text), parseShare(stream.After(text, keyUsage))
	return it, timed == it.seconds.Known
}

// secondsIn reads the time that a text starts with.
func secondsIn(text []byte) model.Optional[float64] {
	seconds, ok := stream.Duration(text)
	return model.Optional[float64]{Value: seconds, Known: ok}
}

// parseShare reads "12.5%".
func parseShare(value []byte) model.Optional[float64] {
	percent, rest, ok := stream.Float(value)
	if ok && percent >= 0 && percent <= 100 && bytes.HasPrefix(rest, []byte("%")) {
		return model.Some(percent / 100)
	}
	return model.Optional[float64]{}
}

type vllm struct {
	*engines[vllmState]
	timer timerCheck
	step  queued

	usage map[engineKey]float64 // from the ten-second line, until the engine's next step
}

type vllmState struct {
	estimator estimator
	period    period
	usage     model.Optional[float64] // after the step before
	last      model.Totals            // that step
}

func openVLLM(l *log) decoder {
	v := &vllm{engines: newEngines[vllmState](l), usage: map[engineKey]float64{}}
	l.fail(0, chooseVLLMClock(l))
	return decoder{record: v.record, finish: v.finish}
}

// writer is the engine that an iteration is from. One API server logs for all of its engines.
func (it iteration) writer(r *stream.Record) stream.Origin {
	origin := *r.Origin
	origin.DP = it.engine.Or(origin.DP)
	return origin
}

func (v *vllm) record(r *stream.Record) {
	for lead, text := range glued(r.Text, keyIteration) {
		it, whole := parseIteration(lead, text)
		if whole {
			v.iteration(r, it)
		} else if r.Cut || stream.Has(r.Text, " context requests") {
			v.skipDamaged(r.Line, errDamagedLine)
		}
	}
	if stream.Has(r.Text, keyIteration) {
		return
	}
	usage := parseShare(stream.After(r.Text, keyUsage)) // of the ten-second line, which is all that the oldest variant has
	if !usage.Known {
		v.other(r)
	} else if engine, _ := stream.CountAfter(r.Text, "Engine "); len(v.usage) < maxEngines {
		v.usage[engineKey{r.Origin.Container, engine}] = usage.Value
	}
}

var errDamagedLine = errors.New("its line is cut short or damaged")

func (v *vllm) iteration(r *stream.Record, it iteration) {
	l, origin := v.log, it.writer(r)
	p := v.process(origin, r.Line)
	if !v.beginStep(p, r.Line) {
		return
	}
	state, key := &p.state, engineKey{origin.Container, origin.DP}
	if r.Cut && state.usage.Known && !it.usage.Known {
		l.skip(r.Line, unfinishedStep, "its line is cut short")
		return
	}
	if !l.isNew(mark{line: r.Line, engine: p.engine, number: it.number, content: digestOf(it.totals, it.seconds.Value), at: stampOf(r.Stamp)}) {
		return
	}
	if !l.engine(p.engine).follows {
		state.usage = it.usage
	}
	if it.number == 0 {
		*state = vllmState{}
	}
	usage, ok := v.usage[key]
	if ok && !it.usage.Known {
		state.usage = model.Some(usage)
		delete(v.usage, key)
	}
	state.period = state.period.then(it, r.Stamp)
	v.timer.add(it, state.period)
	state.estimator.budget = l.startup.spec.TokenBudget
	l.warnUnknownContext(r.Line, state.estimator.estimate(&it.totals, v.bounds(it, state)))
	if l.pool.assumed && state.estimator.isMostlyHits() {
		l.warnOnce(r.Line, "unknown cache layout", "the KV usage shows far more context than the steps have scheduled. That is taken for "+
			"prefix hits, but in a model with sliding windows it would make the contexts too large; name the model with --model")
	}
	state.usage, state.last = it.usage, it.totals
	v.emit(p, r, it)
}

// emit gives the step its time by the run's clock, or skips it.
func (v *vllm) emit(p *process[vllmState], r *stream.Record, it iteration) {
	l, step, stamp, period := v.log, &v.step, r.Stamp, p.state.period
	step.begin(r.Line)
	step.Engine, step.Number, step.KVUsage, step.Seconds = p.engine, model.Some(it.number), it.usage, it.seconds.Value
	if l.run.Clock == stampClock {
		step.Seconds = period.seconds
	}
	stamp.Fine = stamp.Fine && (!l.startup.timesOnDevice() || !it.seconds.Known) // a line with a device's time comes late
	step.endedAt(stamp)
	switch busy, byStamps := it.totals.Requests() > 0, l.run.Clock == stampClock; {
	case busy && byStamps && (!period.known || !period.fine):
		l.skip(r.Line, noTime, "it does not directly follow a step of a busy engine, so the timestamps do not give its time")
	case busy && !byStamps && !it.seconds.Known:
		l.skip(r.Line, noTime, "its line has no elapsed time")
	case busy && !byStamps && step.Seconds > 0 && step.Seconds < shortestStep && l.options.Clock == "":
		l.skip(r.Line, impossibleTime, "its elapsed time of %.2f ms is a wait for a step that had already ended", step.Seconds*1e3)
	default:
		l.emitTotals(step, it.totals, p.state.estimator.variance)
	}
}

// bounds turns KV usage into limits on the step's context. Usage is printed to a thousandth, is
// of whole blocks, and is taken after its step: under async scheduling, when the next is allocated.
func (v *vllm) bounds(it iteration, state *vllmState) bounds {
	before, pool := state.usage, v.pool
	if !before.Known {
		return unbounded()
	}
	allocated, requests, tokens := before.Value, it.totals.Requests(), it.totals.Tokens()
	if v.startup.spec.Scheduling == "sync" {
		allocated = it.usage.Or(allocated)
	} else if pool.blocks > 0 { // a window's blocks are freed a step late
		tokens += state.last.PrefillTokens
	}
	low := pool.least(allocated, requests, tokens)
	return bounds{low, max(low, pool.most(before.Value, it.totals.Decodes))}
}

func (v *vllm) finish() {
	const enough = 0.8
	share, known := v.timer.coverage()
	if known && share < enough && v.run.Clock == elapsedClock && !v.startup.timesOnDevice() {
		v.warnOnce(0, waitingTimer, "the elapsed times add up to only %.0f%% of the time that passed while the engine was busy, "+
			"so they leave out part of each step; for whole steps, %s", 100*share, useRecorder)
	}
}

// Until release 0.32, vLLM's "iteration elapsed time" is how long the engine waited for a step's
// result. That is often far less than the step, so it is checked before it is trusted.

const (
	elapsedClock = "elapsed"
	stampClock   = "timestamps"

	waitingTimer = "timer misses the step"

	shortestStep = 0.1e-3 // seconds; no model runs faster

	remedyTimer = "To get step times, " + useRecorder + ", or log with millisecond timestamps " +
		"('docker logs -t', 'kubectl logs --timestamps'), or start vLLM with --no-async-scheduling. " +
		"Its ten-second lines can be read as they are, with --format vllm-stats."
)

// timesOnDevice reports whether this vLLM times steps with device events, and logs them late.
func (s *startup) timesOnDevice() bool { return s.version >= 35 }

// A period is the time from an engine's line before to its last one, known if it was busy all along.
type period struct {
	seconds     float64
	known, fine bool
	first       bool // of a busy stretch

	next  int // the number that follows on
	stamp stream.Stamp
	busy  bool // the last step had requests
}

func (p period) then(it iteration, stamp stream.Stamp) period {
	return period{
		seconds: math.Round((stamp.Seconds-p.stamp.Seconds)*1e6) / 1e6, // a Unix time holds no finer digits
		// A request that decodes was running in the step before, so the engine cannot have paused.
		known: p.busy && it.number == p.next && it.totals.Decodes > 0 && p.stamp.Known() && stamp.Seconds >= p.stamp.Seconds,
		fine:  stamp.Fine && p.stamp.Fine, first: !p.known, next: it.number + 1, stamp: stamp, busy: it.totals.Requests() > 0,
	}
}

// A timerCheck compares the elapsed times with the timestamps.
type timerCheck struct {
	steps, timed, tooShort int
	periods, fine, coarse  int     // coarse counts busy stretches that have only whole seconds
	elapsed, passed        float64 // over the periods that have both
}

func (c *timerCheck) add(it iteration, p period) {
	if it.totals.Requests() == 0 {
		return
	}
	c.steps++
	if it.seconds.Known {
		c.timed++
	}
	if it.seconds.Known && it.seconds.Value < shortestStep {
		c.tooShort++
	}
	if !p.known {
		return
	}
	c.periods++
	if p.fine && p.seconds > 0 {
		c.fine++
	} else if p.first {
		c.coarse++
	}
	if it.seconds.Known {
		c.elapsed += it.seconds.Value
		c.passed += p.seconds
	}
}

// coverage returns the share of the busy time that the elapsed times account for. It is known
// if the shortfall is more than whole seconds can explain: each stretch may be off by one.
func (c *timerCheck) coverage() (share float64, known bool) {
	const fewest = 5
	return c.elapsed / c.passed, c.periods >= fewest && c.passed-c.elapsed > 1.5*math.Sqrt(float64(c.coarse))
}

// fault says why the elapsed times are not step times, or returns "".
func (c *timerCheck) fault(onDevice bool) string {
	share, known := c.coverage()
	switch {
	case c.steps > 0 && c.timed == 0:
		return "vLLM's lines have no elapsed time, as when its GPU timing is off"
	case onDevice:
		return ""
	case 4*c.tooShort > c.timed:
		return fmt.Sprintf("vLLM's elapsed time is a wait and not the step: %d of the first %d are under 0.1 ms, as on one GPU with async scheduling", c.tooShort, c.timed)
	case known && share < 0.5:
		return fmt.Sprintf("vLLM's elapsed time is a wait and not the step: it adds up to %.2f s of the %.2f s that passed while the engine was busy", c.elapsed, c.passed)
	}
	return ""
}

// surveyVLLM checks the timer on the first steps, until enough time has passed to tell.
func surveyVLLM(l *log) (c timerCheck) {
	const enoughSeconds, mostSteps = 20, 4000
	periods := map[stream.Origin]period{}
	for r := range l.scanner.Ahead() {
		for lead, text := range glued(r.Text, keyIteration) {
			it, whole := parseIteration(lead, text)
			writer := it.writer(r)
			if whole && it.number+1 != periods[writer].next { // or else the line is doubled
				periods[writer] = periods[writer].then(it, r.Stamp)
				c.add(it, periods[writer])
			}
		}
		if c.passed > enoughSeconds && c.steps > 100 || c.steps > mostSteps {
			break
		}
	}
	return c
}

// chooseVLLMClock names the run's clock, or refuses the log if neither gives step times.
func chooseVLLMClock(l *log) error {
	c := surveyVLLM(l)
	onDevice := l.startup.timesOnDevice() && c.timed > 0
	fault := c.fault(onDevice)
	stamps := 2*c.fine > c.periods
	switch chosen := l.options.Clock; {
	case chosen == stampClock && onDevice:
		return errors.New("this release of vLLM logs its steps late, so their timestamps are not step times; its elapsed time is the device's")
	case chosen == stampClock && !stamps:
		return errors.New("the log's timestamps are whole seconds or missing; 'docker logs -t' and 'kubectl logs --timestamps' add finer ones")
	case chosen == stampClock:
	case fault == "" && l.run.Spec.PP > 1 && !onDevice:
		l.warnOnce(0, waitingTimer, "under pipeline parallelism the elapsed time is the wait for one of several batches, and not a step's latency")
	case fault == "":
	case chosen == elapsedClock:
		l.warnOnce(0, waitingTimer, "%s", fault)
	case stamps:
		l.run.Clock = stampClock
		l.warn(0, waitingTimer, "%s; the time between its lines is used instead", fault)
	default:
		return fmt.Errorf("%s.\n%s", fault, remedyTimer)
	}
	return nil
}
