package parse

import (
	"bytes"
	"errors"
	"fmt"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const keyIteration = "Iteration("

func vllmFormat() format {
	return format{
		Format: Format{
			Name:        "vllm",
			Description: "stock vLLM with --enable-logging-iteration-details",
			Detail:      model.DetailEstimated,
			Clocks:      []string{elapsedClock, stampClock},
		},
		starts:  func(line []byte) bool { return stream.Has(line, keyIteration) && stream.Has(line, " context requests") },
		message: markedBy("Engine ", keyIteration),
		open:    openVLLM,
	}
}

// An iteration is one of vLLM's lines.
type iteration struct {
	engine  model.Optional[int]
	number  int
	totals  model.Totals // without contexts
	seconds model.Optional[float64]
	usage   model.Optional[float64] // of the KV cache, from 0 to 1
}

// parseIteration reads the first iteration of the line, and returns the text from the next one on.
// found is false if there is none, and ok if it is damaged.
func parseIteration(line []byte) (it iteration, next []byte, found, ok bool) {
	lead, rest, found := bytes.Cut(line, []byte(keyIteration))
	if !found {
		return it, nil, false, false
	}
	i := bytes.Index(rest, []byte(keyIteration))
	if i >= 0 {
		e := bytes.LastIndex(rest[:i], []byte("Engine "))
		if e >= 0 {
			i = e
		}
		rest, next = rest[:i], rest[i:]
	}
	it.engine.Value, it.engine.Known = stream.CountAfter(lead, "Engine ")
	t := &it.totals
	for _, field := range []struct {
		value *int
		after string
	}{
		{&it.number, "): "},
		{&t.Prefills, " context requests, "}, {&t.PrefillTokens, " context tokens, "},
		{&t.Decodes, " generation requests, "}, {&t.DecodeTokens, " generation tokens"},
	} {
		*field.value, rest, ok = stream.Count(rest)
		if ok {
			rest, ok = stream.Cut(rest, field.after)
		}
		if !ok {
			return it, next, true, false
		}
	}
	value, timed := stream.Cut(rest, ", iteration elapsed time: ")
	if timed {
		it.seconds.Value, rest, it.seconds.Known = stream.Duration(value)
		if !it.seconds.Known {
			return it, next, true, false
		}
	}
	it.usage = parseUsage(rest)
	return it, next, true, true
}

func parseUsage(line []byte) model.Optional[float64] {
	value, _ := stream.After(line, " KV cache usage: ")
	return parseShare(value)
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
	log     *log
	engines *engines[vllmState]
	timer   timerCheck
	step    queued

	usage map[engineKey]float64 // from the ten-second line, until the engine's next step
}

type vllmState struct {
	estimator estimator
	pace      pace
	usage     model.Optional[float64] // after the step before
	last      model.Totals            // that step
}

func openVLLM(l *log) (decoder, error) {
	v := &vllm{log: l, engines: newEngines[vllmState](l), usage: map[engineKey]float64{}}
	return decoder{record: v.record, finish: v.finish}, chooseVLLMClock(l)
}

func (it iteration) digest() digest { return digest(0).totals(it.totals).float(it.seconds.Value) }

// writer is the engine that an iteration is from. One API server logs for all of its engines.
func (it iteration) writer(r *stream.Record) stream.Origin {
	origin := *r.Origin
	origin.DP = it.engine.Or(origin.DP)
	return origin
}

func (v *vllm) record(r *stream.Record) {
	it, next, found, ok := parseIteration(r.Text)
	if !found {
		v.other(r)
	}
	isStep := r.Cut || stream.Has(r.Text, " context requests")
	for ; found; it, next, found, ok = parseIteration(next) {
		if ok {
			v.iteration(r, it, r.Cut && next == nil)
		} else if isStep {
			v.log.skip(r.Line, damagedStep, "its line is cut short or damaged")
			v.log.lose()
		}
	}
}

// other takes the KV usage of the ten-second line, which is all that the oldest variant has.
func (v *vllm) other(r *stream.Record) {
	usage := parseUsage(r.Text)
	if !usage.Known {
		v.log.other(r)
	} else if engine, _ := stream.CountAfter(r.Text, "Engine "); len(v.usage) < maxEngines {
		v.usage[engineKey{r.Origin.Container, engine}] = usage.Value
	}
}

func (v *vllm) iteration(r *stream.Record, it iteration, cut bool) {
	l, origin := v.log, it.writer(r)
	p := v.engines.named(origin, r.Line)
	if !v.engines.beginStep(p, r.Line) {
		return
	}
	state, key := &p.state, engineKey{origin.Container, origin.DP}
	if cut && state.usage.Known && !it.usage.Known {
		l.skip(r.Line, unfinishedStep, "its line is cut short")
		return
	}
	isNew, follows := l.admit(mark{line: r.Line, engine: p.engine, number: it.number, content: it.digest(), at: known(r.Stamp)})
	if !isNew {
		return
	}
	if !follows {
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
	period := state.pace.period(it, r.Stamp)
	v.timer.add(it, period)
	state.estimator.budget = l.startup.spec.TokenBudget
	v.estimate(r.Line, &it, state)
	state.usage, state.last = it.usage, it.totals

	step := &v.step
	step.begin(r.Line)
	step.Engine, step.Number, step.KVUsage = p.engine, model.Some(it.number), it.usage
	if it.totals.Requests() == 0 || v.time(step, it, period, r.Stamp) {
		l.emitTotals(step, it.totals, state.estimator.variance)
	}
}

// estimate fills in the iteration's contexts.
func (v *vllm) estimate(line int, it *iteration, state *vllmState) {
	l, e := v.log, &state.estimator
	l.warnUnknownContext(line, e.estimate(&it.totals, v.bounds(*it, state)))
	if l.pool.assumed && e.isMostlyHits() {
		l.warnOnce(line, "unknown cache layout", "the KV usage shows far more context than the steps have scheduled. That is taken for "+
			"prefix hits, but in a model with sliding windows it would make the contexts too large; name the model with --model")
	}
}

// time gives the step its time by the run's clock, or skips it.
func (v *vllm) time(step *queued, it iteration, period period, stamp stream.Stamp) bool {
	l, line := v.log, step.Source.Line
	switch {
	case l.run.Clock == stampClock && (!period.known || !period.fine):
		l.skip(line, noTime, "it does not directly follow a step of a busy engine, so the timestamps do not give its time")
		return false
	case l.run.Clock == stampClock:
		step.Seconds = period.seconds
	case !it.seconds.Known:
		l.skip(line, noTime, "its line has no elapsed time")
		return false
	case it.seconds.Value > 0 && it.seconds.Value < shortestStep && l.options.Clock == "":
		l.skip(line, impossibleTime, "its elapsed time of %.2f ms is a wait for a step that had already ended", it.seconds.Value*1e3)
		return false
	default:
		step.Seconds = it.seconds.Value
	}
	if l.startup.timesOnDevice() && it.seconds.Known {
		stamp.Fine = false // the line came late
	}
	step.endedAt(stamp)
	return true
}

// bounds turns KV usage into limits on the step's context. Usage is printed to a thousandth, is
// of whole blocks, and is taken after its step: under async scheduling, when the next is allocated.
func (v *vllm) bounds(it iteration, state *vllmState) bounds {
	before, pool := state.usage, v.log.pool
	if !before.Known {
		return unbounded()
	}
	allocated, requests, tokens := before.Value, it.totals.Requests(), it.totals.Tokens()
	if v.log.startup.spec.Scheduling == "sync" {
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
	if known && share < enough && v.log.run.Clock == elapsedClock && !v.log.startup.timesOnDevice() {
		v.log.warnOnce(0, waitingTimer, "the elapsed times add up to only %.0f%% of the time that passed while the engine was busy, "+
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

// pace follows the timestamps of one engine's lines.
type pace struct {
	next    int // the number that follows on
	stamp   stream.Stamp
	busy    bool // the last step had requests
	running bool // and its period was known
}

// A period is the time from an engine's line to its next, known if it was busy all along.
type period struct {
	seconds     float64
	known, fine bool
	first       bool // of a busy stretch
}

func (p *pace) period(it iteration, stamp stream.Stamp) period {
	// A request that decodes was running in the step before, so the engine cannot have paused.
	known := p.busy && it.number == p.next && it.totals.Decodes > 0 && p.stamp.Known() && stamp.Seconds >= p.stamp.Seconds
	seconds := math.Round((stamp.Seconds-p.stamp.Seconds)*1e6) / 1e6 // a Unix time holds no finer digits
	out := period{seconds, known, stamp.Fine && p.stamp.Fine, !p.running}
	*p = pace{it.number + 1, stamp, it.totals.Requests() > 0, known}
	return out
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
		if it.seconds.Value < shortestStep {
			c.tooShort++
		}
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
	paces := map[stream.Origin]*pace{}
	for r := range l.scanner.Ahead() {
		for it, next, found, ok := parseIteration(r.Text); found; it, next, found, ok = parseIteration(next) {
			writer := it.writer(r)
			if ok {
				if paces[writer] == nil {
					paces[writer] = &pace{}
				}
				p := paces[writer]
				if it.number+1 != p.next { // or else the line is doubled
					c.add(it, p.period(it, r.Stamp))
				}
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
	case fault == "":
		if l.run.Spec.PP > 1 && !onDevice {
			l.warnOnce(0, waitingTimer, "under pipeline parallelism the elapsed time is the wait for one of several batches, and not a step's latency")
		}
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
