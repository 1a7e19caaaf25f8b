package parse

import (
	"bytes"
	"cmp"
	"slices"

	"stepcheck/parse/internal/stream"
)

const (
	keyTotal = "total_num_scheduled_tokens:"

	deviceClock = "device"

	// maxLateSteps is how far behind its step a device time may be printed.
	maxLateSteps = 256
)

// The XPU runner's clocks, best first, and the key of each. Those after the first four time only a small part of a step.
var (
	xpuClocks = []string{deviceClock, "step", "execute-model", "forward", "preprocess", "postprocess", "sample-tokens"}
	xpuTimers = []string{"forward device:", "step time (worker):", "execute_model time:", "forward time:", "preprocess time:", "postprocess time:", "sample_tokens time:"}
	xpuKeys   = append([]string{keyHeader, keyTotal, keyID, keyContext, keyTokens}, xpuTimers...)
)

// A stepID joins a device time to its step. The number alone would not do: it starts over after the warm-up.
type stepID struct{ number, tokens int }

// A lateStep is whole but for its time.
type lateStep struct {
	queued
	id      stepID
	unclear bool // another that waits has the same id
}

// xpuStart reads the last "m = 65, step = 1:" of a text.
func xpuStart(text []byte) (id stepID, ok bool) {
	before := text[:max(0, bytes.LastIndex(text, []byte(", step = ")))]
	at := bytes.LastIndex(before, []byte("m = "))
	if at < 0 || at > 0 && stream.IsWord(before[at-1]) && !bytes.HasSuffix(before[:at], []byte(" ms")) {
		return id, false
	}
	tokens, extra, hasTokens := stream.Count(before[at+len("m = "):])
	number, rest, hasNumber := stream.Count(text[len(before)+len(", step = "):])
	return stepID{number, tokens}, hasTokens && len(extra) == 0 && hasNumber && bytes.HasPrefix(rest, []byte(":"))
}

func startsXPUStep(line []byte) bool {
	_, ok := xpuStart(line)
	return ok
}

// xpu reads blocks that are followed by their host times, and later by their device time.
type xpu struct {
	blocks
	timer string // the key of the run's clock
}

func openXPU(l *log) decoder {
	x := &xpu{}
	// A step's first line has no key but its colon.
	x.blocks = blocks{engines: newEngines[block](l), keys: append(slices.Clip(xpuKeys), ":"), survey: x.survey, field: x.field, close: x.close}
	return x.open()
}

// survey looks at the first steps for the ranks that log them, and for their best clock.
func (x *xpu) survey() {
	const enough, most, whole = 4, 64, 4
	best, steps := len(xpuTimers), map[*stream.Origin]int{}
	for r := range x.scanner.Ahead() {
		if startsXPUStep(r.Text) {
			steps[r.Origin]++
		} else if steps[r.Origin] > 0 {
			x.nominate(r.Origin)
		}
		if steps[r.Origin] > most || steps[r.Origin] > enough && best == 0 {
			break
		}
		timer := slices.IndexFunc(xpuTimers[:best], func(key string) bool { return stream.Has(r.Text, key) })
		if timer >= 0 {
			best = timer
		}
	}
	if x.timer == "" && x.options.Clock == "" && best < whole {
		x.run.Clock = xpuClocks[best]
	}
	x.timer = cmp.Or(x.timer, xpuTimers[max(0, slices.Index(xpuClocks, x.run.Clock))])
}

func (x *xpu) field(p *process[block], r *stream.Record, f *field) bool {
	b := &p.state
	x.settle(b)
	switch {
	case f.key == ":":
		id, starts := xpuStart(r.Text[bytes.LastIndexByte(f.lead, ':')+1 : len(f.lead)+1])
		if starts && x.begin(p, r) {
			b.id = id
		}
		return starts
	case !p.counted:
	case f.key == keyHeader && b.stage == wantHeader:
		b.header(r, f)
	case f.key == keyHeader:
		x.begin(p, r)
		b.header(r, f)
		if b.stage == wantID {
			b.drop(damagedStep, "the line with its number is missing")
		}
	case f.key == keyTotal:
		n, _, _ := stream.Count(f.value)
		if n != b.id.tokens && b.stage == wantID {
			b.drop(damagedStep, "line %d has %d tokens where the step began with %d", r.Line, n, b.id.tokens)
		}
	case f.key != x.timer:
	case f.key == xpuTimers[0]:
		x.deviceTime(b, f)
	case b.stage == between, r.Site != b.site, r.Site != "" && len(stream.Space(f.lead)) > 0: // another component's
	case b.takeTime(r, f):
		x.emit(&b.step)
	}
	return true
}

// settle checks a batch that has become whole. Under the device's clock it then waits for its time.
func (x *xpu) settle(b *block) {
	if b.stage != listed {
		return
	}
	switch tokens := b.step.Batch.Totals().Tokens(); {
	case tokens != b.id.tokens:
		b.drop(damagedStep, "its requests have %d tokens, but it began with m = %d", tokens, b.id.tokens)
	case b.want == 0:
		x.run.Idle++
		b.stage = discarded
	case x.timer == xpuTimers[0] && b.usable():
		twin := b.waitsFor(b.id)
		if twin >= 0 {
			b.waiting[twin].unclear = true
		}
		b.waiting, b.stage = append(b.waiting, lateStep{b.step.clone(), b.id, twin >= 0}), between
		x.hold(b.step.Source.Line, b.want)
		x.giveUp(b, len(b.waiting)-maxLateSteps)
	}
}

func (b *block) waitsFor(id stepID) int {
	return slices.IndexFunc(b.waiting, func(s lateStep) bool { return s.id == id })
}

// deviceTime reads "step = 53, m = 4, forward device: 29.995 ms".
func (x *xpu) deviceTime(b *block, f *field) {
	seconds, timed := stream.Duration(f.value)
	lead := f.lead[bytes.LastIndexByte(f.lead, ':')+1:]
	number, hasNumber := stream.CountAfter(lead, "step = ")
	tokens, hasTokens := stream.CountAfter(lead, ", m = ")
	i := b.waitsFor(stepID{number, tokens})
	if !timed || !hasNumber || !hasTokens || i < 0 { // its step is counted where it stands, or will be
		return
	}
	x.giveUp(b, i) // times are printed in order
	late := x.release(b)
	late.Seconds = seconds
	if late.unclear {
		x.skip(late.Source.Line, noTime, "two steps with the number %d wait for their device time", number)
	} else {
		x.emit(&late.queued)
	}
}

// giveUp skips the first n steps that wait. They never take a host time instead: a run has one clock.
func (x *xpu) giveUp(b *block, n int) {
	for range n {
		x.skip(x.release(b).Source.Line, noTime, "its device time was never printed")
	}
}

func (x *xpu) release(b *block) lateStep {
	first := b.waiting[0]
	b.waiting = slices.Delete(b.waiting, 0, 1)
	x.hold(0, -len(first.Batch))
	return first
}

func (x *xpu) close(b *block, why string) {
	x.settle(b)
	b.close(why, x.timer)
	if why == logEnds {
		x.giveUp(b, len(b.waiting))
	}
}
