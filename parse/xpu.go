package parse

import (
	"bytes"
	"slices"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const (
	keyDevice = "forward device:"
	keyTotal  = "total_num_scheduled_tokens:"

	deviceClock = "device"

	// maxLateSteps is how far behind its step a device time may be printed.
	maxLateSteps = 256
)

// hostTimers are the XPU runner's other timers, by clock.
var hostTimers = []struct{ clock, key string }{
	{"step", "step time (worker):"},
	{"execute-model", "execute_model time:"},
	{"forward", "forward time:"},
	{"preprocess", "preprocess time:"},
	{"postprocess", "postprocess time:"},
	{"sample-tokens", "sample_tokens time:"},
}

func xpuFormat() format {
	clocks := []string{deviceClock}
	marks := []string{"m = ", "step = ", keyHeader, keyTotal, keyID, keyContext, keyTokens}
	for _, t := range hostTimers {
		clocks, marks = append(clocks, t.clock), append(marks, t.key)
	}
	return format{
		Format: Format{
			Name:        "xpu",
			Description: "the trace of Intel's XPU model runner (TRACE=1), with device and host timers",
			Detail:      model.DetailRequests,
			Clocks:      clocks,
		},
		starts:  func(line []byte) bool { _, _, ok := xpuStart(line); return ok },
		message: markedBy(marks...),
		open:    openXPU,
	}
}

// xpuStart reads "m = 65, step = 1:".
func xpuStart(line []byte) (id stepID, rest []byte, ok bool) {
	before, after, found := bytes.Cut(line, []byte(", step = "))
	at := bytes.LastIndex(before, []byte("m = "))
	if !found || at < 0 || at > 0 && stream.IsWord(before[at-1]) {
		return id, nil, false
	}
	tokens, extra, tokensOK := stream.Count(before[at+len("m = "):])
	number, after, numberOK := stream.Count(after)
	rest, ok = stream.Cut(after, ":")
	return stepID{number, tokens}, rest, ok && tokensOK && numberOK && len(extra) == 0
}

// A stepID joins a device time to its step. The number alone would not do: it starts over after the warm-up.
type stepID struct{ number, tokens int }

// xpu reads blocks that are followed by their host times, and later by their device time.
type xpu struct {
	log     *log
	engines *engines[xpuState]
	timer   string // the key of the host timer in use, or "" for device time
	keys    []string
}

type xpuState struct {
	block
	id      stepID
	started bool // its first line is read, and its header is due
	waiting []lateStep
}

// A lateStep is whole but for its device time.
type lateStep struct {
	queued
	id      stepID
	unclear bool // another that waits has the same id
}

func openXPU(l *log) (decoder, error) {
	l.dropDoubledLines()
	x := &xpu{log: l, engines: newEngines[xpuState](l)}
	seen := x.survey()
	if l.options.Clock == "" {
		for _, t := range hostTimers[:3] { // the others time only a small part of a step
			if !seen[deviceClock] && seen[t.clock] {
				l.run.Clock = t.clock
				break
			}
		}
	}
	for _, t := range hostTimers {
		if t.clock == l.run.Clock {
			x.timer = t.key
		}
	}
	x.keys = []string{keyHeader, keyTotal, keyID, keyContext, keyTokens, keyDevice}
	if x.timer != "" {
		x.keys = append(x.keys, x.timer)
	}
	return decoder{record: x.record, finish: x.finish, resume: x.resume}, nil
}

// survey looks at the first steps for the ranks that log them, and returns the clocks that they have.
func (x *xpu) survey() map[string]bool {
	const enough, most = 4, 64
	seen, steps := map[string]bool{}, map[*stream.Origin]int{}
	for r := range x.log.scanner.Ahead() {
		_, _, ok := xpuStart(r.Text)
		if ok {
			steps[r.Origin]++
			if steps[r.Origin] > most || steps[r.Origin] > enough && seen[deviceClock] {
				break
			}
		} else if steps[r.Origin] > 0 {
			x.engines.nominate(r.Origin)
		}
		seen[deviceClock] = seen[deviceClock] || stream.Has(r.Text, keyDevice)
		for _, t := range hostTimers {
			seen[t.clock] = seen[t.clock] || stream.Has(r.Text, t.key)
		}
	}
	return seen
}

func (x *xpu) record(r *stream.Record) {
	p := x.engines.of(r)
	rest, known := r.Text, false
	if p.counted && p.state.listing() {
		after, ok := p.state.requestLine(r, stream.Space(rest))
		if ok {
			rest, known = after, true
		}
	}
	for len(rest) > 0 {
		lead, line, found := findKey(rest, x.keys...)
		if !found {
			lead = rest
		}
		for id, after, ok := xpuStart(lead); ok; id, after, ok = xpuStart(lead) {
			x.start(p, r, id)
			lead, known = after, true
		}
		if !found {
			break
		}
		rest, known = x.field(p, r, lead, line), true
	}
	if !known && !bytes.HasSuffix(r.Text, []byte(" ms")) {
		x.log.other(r)
	}
	state := &p.state
	if p.counted && state.stage == listed && !state.checked {
		x.listed(state)
	}
}

func (x *xpu) start(p *process[xpuState], r *stream.Record, id stepID) {
	if x.engines.beginStep(p, r.Line) {
		x.close(&p.state, "the next step starts")
		p.state.begin(x.log, r, p.engine)
		p.state.id, p.state.started = id, true
	}
}

// field takes a line that starts with a key, and returns any text that follows the value.
func (x *xpu) field(p *process[xpuState], r *stream.Record, lead, line []byte) (rest []byte) {
	state := &p.state
	if !p.counted {
		if p.steps == 0 && bytes.HasPrefix(line, []byte(keyTokens)) {
			state.startsInside(r.Line)
		}
		return nil
	}
	if state.stage == listed && !state.checked { // its last request is glued to this line
		x.listed(state)
	}
	key, value, _ := bytes.Cut(line, []byte(":"))
	switch string(line[:len(key)+1]) {
	case keyHeader:
		return x.header(state, r, value)
	case keyTotal:
		n, rest, _ := stream.Count(stream.Space(value))
		if n != state.id.tokens && state.listing() {
			state.drop(damagedStep, "line %d has %d tokens where the step began with %d", r.Line, n, state.id.tokens)
		}
		return rest
	case keyDevice:
		return x.deviceTime(state, lead, value)
	case x.timer:
		return x.hostTime(state, r, lead, value)
	}
	if state.started {
		state.started = false
		state.drop(damagedStep, "its %q line is missing", keyHeader)
	}
	rest, _ = state.requestLine(r, line)
	return rest
}

func (x *xpu) header(state *xpuState, r *stream.Record, value []byte) (rest []byte) {
	if state.started {
		state.started = false
		return state.header(r, value)
	}
	x.close(state, "the next step starts")
	state.begin(x.log, r, state.step.Engine)
	n, _, ok := stream.Count(stream.Space(value))
	if ok && n == 0 {
		x.log.run.Idle++
	} else {
		state.drop(damagedStep, "the line with its number is missing")
	}
	return nil
}

// listed takes a batch that has just become whole.
func (x *xpu) listed(state *xpuState) {
	state.checked = true
	switch tokens := state.step.Batch.Totals().Tokens(); {
	case tokens != state.id.tokens:
		state.drop(damagedStep, "its requests have %d tokens, but it began with m = %d", tokens, state.id.tokens)
	case state.want == 0:
		x.log.run.Idle++
		state.stage = discarded
	case x.timer == "" && state.usable(state.id.number):
		late := lateStep{queued: state.batch().clone(), id: state.id}
		for i := range state.waiting {
			if state.waiting[i].id == late.id {
				state.waiting[i].unclear, late.unclear = true, true
			}
		}
		state.waiting, state.stage = append(state.waiting, late), between
		x.log.hold(late.Source.Line, len(late.Batch))
		x.giveUp(state, len(state.waiting)-maxLateSteps)
	}
}

// deviceTime reads "step = 53, m = 4, forward device: 29.995 ms".
func (x *xpu) deviceTime(state *xpuState, lead, value []byte) (rest []byte) {
	seconds, rest, timed := stream.Duration(stream.Space(value))
	number, numberOK := stream.CountAfter(lead, "step = ")
	tokens, tokensOK := stream.CountAfter(lead, ", m = ")
	i := slices.IndexFunc(state.waiting, func(s lateStep) bool { return s.id == stepID{number, tokens} })
	if !timed || !numberOK || !tokensOK || i < 0 { // its step is counted where it stands, or will be
		return rest
	}
	x.giveUp(state, i) // times are printed in order
	late := &state.waiting[0]
	if late.unclear {
		x.log.skip(late.Source.Line, noTime, "two steps with the number %d wait for their device time", number)
	} else {
		late.Seconds = seconds
		x.log.emit(&late.queued)
	}
	x.release(state)
	return rest
}

// giveUp skips the first n steps that wait. They never take a host time instead: a run has one clock.
func (x *xpu) giveUp(state *xpuState, n int) {
	for range max(n, 0) {
		x.log.skip(state.waiting[0].Source.Line, noTime, "its device time was never printed")
		x.release(state)
	}
}

func (x *xpu) release(state *xpuState) {
	x.log.hold(0, -len(state.waiting[0].Batch))
	state.waiting = slices.Delete(state.waiting, 0, 1)
}

func (x *xpu) hostTime(state *xpuState, r *stream.Record, lead, value []byte) (rest []byte) {
	seconds, rest, timed := stream.Duration(stream.Space(value))
	switch {
	case state.stage == between, r.Site != state.site, r.Site != "" && len(stream.Space(lead)) > 0:
		return rest // another component's
	case state.stage != listed:
		state.outOfTurn(r, x.timer)
	case !timed:
		state.drop(noTime, "line %d has %s, which is not a time with its unit", r.Line, quote(stream.Space(value)))
	case state.usable(state.id.number):
		state.step.Seconds = seconds
		x.log.emit(state.batch())
	}
	state.stage = between
	return rest
}

// close ends whatever step is open.
func (x *xpu) close(state *xpuState, why string) {
	if state.stage == listed && !state.checked {
		x.listed(state)
	}
	switch {
	case state.started && state.id.tokens == 0:
		x.log.run.Idle++
	case state.started:
		state.drop(unfinishedStep, "%s before its requests", why)
	case state.stage == listed:
		state.drop(noTime, "%s before its %q", why, x.timer)
	case state.listing():
		state.drop(unfinishedStep, "%s where %s", why, state.missing())
	}
	state.started = false
}

func (x *xpu) finish() {
	for _, p := range x.engines.all() {
		if p.counted {
			x.close(&p.state, "the log ends")
			x.giveUp(&p.state, len(p.state.waiting))
		}
	}
	x.engines.checkRanks()
}
