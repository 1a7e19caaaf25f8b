package parse

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

// A role is what a field of someone's own log means.
type role int

const (
	roleContext role = iota
	roleTokens
	roleTime
	roleIDs
	roleDecoding
	roleQueue
	roleEngine
	roleStep
	roleStart
	roleSegment

	// The totals of a step, in place of its lists.
	rolePrefills
	rolePrefillTokens
	rolePrefillContext
	roleDecodes
	roleDecodeTokens
	roleDecodeContext
)

// A meaning is a key of --map, or the name of a group in --pattern.
type meaning struct {
	role      role
	perSecond float64 // of a time; 0 if each value has its unit
	inclusive bool    // of a context: it includes the step's tokens
}

var meanings = map[string]meaning{
	"context": {role: roleContext}, "context_after": {role: roleContext, inclusive: true}, "tokens": {role: roleTokens},
	"time": {role: roleTime}, "time_s": {roleTime, 1, false}, "time_ms": {roleTime, 1e3, false},
	"time_us": {roleTime, 1e6, false}, "time_ns": {roleTime, 1e9, false},
	"start_s": {roleStart, 1, false}, "start_ms": {roleStart, 1e3, false}, "start": {roleStart, 1, false},
	"start_us": {roleStart, 1e6, false}, "start_ns": {roleStart, 1e9, false},
	"ids": {role: roleIDs}, "decoding": {role: roleDecoding}, "queue": {role: roleQueue},
	"engine": {role: roleEngine}, "step": {role: roleStep}, "segment": {role: roleSegment},
	"prefills": {role: rolePrefills}, "prefill_tokens": {role: rolePrefillTokens}, "prefill_context": {role: rolePrefillContext},
	"decodes": {role: roleDecodes}, "decode_tokens": {role: roleDecodeTokens},
	"decode_context": {role: roleDecodeContext}, "decode_context_after": {role: roleDecodeContext, inclusive: true},
}

// A field is a column, a JSON key or a group, with its meaning.
type field struct {
	meaning
	key, name string
}

type fields []field

var errNoTimeField = errors.New("the step's time is missing: time_ms, time_s, time_us or time_ns")

func (f *fields) add(key, name string) error {
	m, ok := meanings[strings.ToLower(key)]
	if !ok {
		return document.Unknown("key", key, slices.Sorted(maps.Keys(meanings)))
	}
	other := f.find(m.role)
	if other != nil {
		return fmt.Errorf("%s and %s say the same thing; give one", other.key, key)
	}
	i := slices.IndexFunc(*f, func(other field) bool { return strings.EqualFold(other.name, name) })
	if i >= 0 {
		return fmt.Errorf("%s and %s both name %q; give each a field of its own", (*f)[i].key, key, name)
	}
	*f = append(*f, field{m, key, name})
	return nil
}

func (f fields) find(r role) *field {
	i := slices.IndexFunc(f, func(f field) bool { return f.role == r })
	if i >= 0 {
		return &f[i]
	}
	return nil
}

// isTotal reports whether the field is one of a step's sums.
func (f field) isTotal() bool { return f.role >= rolePrefills }

// makesStep reports whether a record with this field is a step.
func (f field) makesStep() bool { return f.role <= roleTime || f.isTotal() }

func (f fields) hasTotals() bool { return slices.ContainsFunc(f, field.isTotal) }

// checkTotals wants the prefills' sums, the decodes' or both, each complete.
func (f fields) checkTotals() error {
	has := func(roles ...role) bool {
		return slices.ContainsFunc(f, func(f field) bool { return slices.Contains(roles, f.role) })
	}
	switch {
	case has(roleContext, roleTokens, roleIDs, roleDecoding):
		return errors.New("a step is given by its requests (context, tokens, ids, decoding) or by its totals (prefills, decodes and their sums), not by both")
	case has(rolePrefills, rolePrefillTokens, rolePrefillContext) && (!has(rolePrefills) || !has(rolePrefillTokens) || !has(rolePrefillContext)):
		return errors.New("prefills, prefill_tokens and prefill_context go together: the requests, their scheduled tokens and their cached tokens")
	case has(roleDecodes, roleDecodeTokens, roleDecodeContext) && (!has(roleDecodes) || !has(roleDecodeContext)):
		return errors.New("decodes and decode_context go together: the requests and their cached tokens")
	}
	return nil
}

func (f fields) check() error {
	switch {
	case f.hasTotals() && f.find(roleTime) != nil:
		return f.checkTotals()
	case f.find(roleTime) == nil && f.hasTotals():
		return errNoTimeField
	case f.find(roleContext) == nil:
		return errors.New("context is missing: each request's tokens cached before the step (or context_after, which includes the step's)")
	case f.find(roleTokens) == nil:
		return errors.New("tokens is missing: each request's tokens scheduled in the step")
	case f.find(roleTime) == nil:
		return errNoTimeField
	}
	return nil
}

// format describes a log with these fields. Its one clock is named after the field.
func (f fields) format(base Format) Format {
	base.Clocks = []string{strings.ToLower(f.find(roleTime).name)}
	if f.hasTotals() {
		base.Detail = model.DetailTotals
	}
	return base
}

// An ownStep puts together a step from the text of its fields.
type ownStep struct {
	log    *log
	step   queued
	lists  lists
	fields fields
	totals [roleDecodeContext - rolePrefills + 1]model.Optional[int]
	timed  bool
	number int
	err    error               // the first field that could not be read
	shapes map[int]*perRequest // by engine
}

func newOwnStep(l *log, f fields) *ownStep {
	o := &ownStep{log: l, fields: f, shapes: map[int]*perRequest{}}
	o.lists.inclusive = slices.ContainsFunc(f, func(f field) bool { return f.inclusive })
	return o
}

func (o *ownStep) begin(line int) {
	o.lists.begin(&o.step, line)
	o.timed, o.number, o.err = false, -1, nil
	clear(o.totals[:])
}

// set takes a field's value. A list may come in several calls.
func (o *ownStep) set(f *field, value []byte) {
	value = bytes.TrimSpace(value)
	ok := true
	switch f.role {
	case roleContext:
		ok = o.lists.context.addAll(value)
	case roleTokens:
		ok = o.lists.tokens.addAll(value)
	case roleIDs:
		for id := range listItems(value) {
			o.lists.addID(&o.step, id)
		}
	case roleDecoding:
		ok = o.lists.addDecoding(value)
	case roleSegment:
		o.step.Segment = string(value)
	default:
		ok = len(value) == 0 || o.setScalar(f, value)
	}
	if !ok && o.err == nil {
		o.err = fmt.Errorf("%s: %s is not %s", f.name, quote(value), f.expected())
	}
}

func (f *field) expected() string {
	switch {
	case f.role == roleTime && f.perSecond == 0:
		return "a time with its unit; for a bare number, use time_ms or time_s"
	case f.role == roleStart:
		return "a number, or a time such as 2026-03-04T10:00:00.5Z"
	case f.role == roleTime:
		return "a number"
	case f.role == roleDecoding:
		return "a list of true and false"
	case f.role <= roleTokens:
		return "a count or a list of counts"
	}
	return "a count"
}

func (o *ownStep) setScalar(f *field, value []byte) bool {
	if f.role == roleStart {
		stamp, ok := stream.ParseStamp(value)
		if ok {
			o.step.startedAt(stamp)
			return true
		}
		at, ok := document.ParseDate(string(value))
		if ok {
			o.step.startedAt(stream.Stamp{Seconds: float64(at.UnixMicro()) / 1e6, Fine: bytes.ContainsAny(value, ".,")})
			return true
		}
	}
	read := stream.Float
	if f.role == roleTime && f.perSecond == 0 {
		read = stream.Duration
	}
	x, rest, ok := read(value)
	return ok && len(rest) == 0 && o.setNumber(f, x)
}

// setNumber takes the value of a field that is no list.
func (o *ownStep) setNumber(f *field, x float64) (ok bool) {
	n, whole := stream.Whole(x)
	switch f.role {
	case roleTime:
		o.step.Seconds, o.timed = x/max(f.perSecond, 1), true
		return true
	case roleStart:
		o.step.Start = model.Some(o.startSeconds(f, x))
		return true
	case roleQueue:
		o.step.Queue = model.Some(n)
	case roleEngine:
		o.step.Engine = n
	case roleStep:
		o.number = n
	default:
		o.totals[f.role-rolePrefills] = model.Some(n)
	}
	return whole
}

// startSeconds converts a start time. One that is far too large for its unit is Unix time in a finer one.
func (o *ownStep) startSeconds(f *field, x float64) float64 {
	unit := document.UnixUnit(x)
	if document.PerSecond(unit) <= f.perSecond {
		return x / f.perSecond
	}
	o.log.warnOnce(o.step.Source.Line, "unit", "%s is too large for %s, and is read as Unix time in %s; start_%s says so", f.name, f.key, unit, unit)
	return x / document.PerSecond(unit)
}

// emit takes the step, which is of the named server if the log has several.
func (o *ownStep) emit(server string) {
	l, step, line := o.log, &o.step, o.step.Source.Line
	if o.err != nil {
		l.skip(line, damagedStep, "%v", o.err)
		l.lose()
		return
	}
	step.Engine = l.engineNumber(line, server, step.Engine)
	if o.fields.hasTotals() {
		o.emitTotals()
		return
	}
	before := l.tail
	o.lists.emit(l, step, o.number, o.timed)
	if l.tail == before {
		return
	}
	if o.shapes[step.Engine] == nil {
		o.shapes[step.Engine] = &perRequest{number: -1}
	}
	err := o.shapes[step.Engine].check(&step.Step, o.number)
	if err != nil {
		l.fail(line, err)
	}
}

func (o *ownStep) emitTotals() {
	for _, f := range o.fields {
		if f.isTotal() && !o.totals[f.role-rolePrefills].Known {
			o.log.skip(o.step.Source.Line, damagedStep, "it has no %s", f.name)
			o.log.lose()
			return
		}
	}
	sum := func(r role) model.Optional[int] { return o.totals[r-rolePrefills] }
	s := sums{
		number: o.number, scheduled: true, queue: o.step.Queue, seconds: model.Optional[float64]{Value: o.step.Seconds, Known: o.timed},
		totals: model.Totals{
			Prefills: sum(rolePrefills).Value, PrefillTokens: sum(rolePrefillTokens).Value, PrefillContext: sum(rolePrefillContext).Value,
			Decodes: sum(roleDecodes).Value, DecodeTokens: sum(roleDecodeTokens).Or(sum(roleDecodes).Value), DecodeContext: sum(roleDecodeContext).Value,
		},
	}
	if o.lists.inclusive {
		s.totals.DecodeContext -= s.totals.DecodeTokens
	}
	o.log.emitSums(&o.step, &s, "time")
}

const oneRecordAStep = "a record must hold a whole step, with its requests as lists, as in 512 0"

var errPerRequest = errors.New("these look like records of single requests, which share their step's time; " + oneRecordAStep +
	". If each is a step, name the field that numbers them as step")

// perRequest notices a user's log that has a record for each request, and no step numbers to
// show it. Read as steps, such records would count each time once for every request.
//
// Equal times alone prove nothing, since a clock may be coarse. The sign is that two requests
// which shared one time go on together under the next.
type perRequest struct {
	number        int // the last record's
	seconds       float64
	before, group []int // the contexts after each record of the last time, and of this one
	continued     int   // records of this time that go on from one of the last
}

// check takes the next step, whose number is -1 if it has none.
func (p *perRequest) check(step *model.Step, number int) error {
	last := p.number
	p.number = number
	switch {
	case number >= 0 && number == last:
		return fmt.Errorf("step %d comes twice; %s", number, oneRecordAStep)
	case number < 0 && p.shows(step):
		return errPerRequest
	}
	return nil
}

// shows takes the next step, and reports whether the log has shown itself.
func (p *perRequest) shows(step *model.Step) bool {
	const mostKept = 256
	if len(step.Batch) != 1 {
		p.before, p.group = p.before[:0], p.group[:0]
		return false
	}
	r := step.Batch[0]
	if step.Seconds == p.seconds && len(p.group) > 0 && p.group[len(p.group)-1] == r.Context+r.Tokens {
		return false // a doubled line
	}
	if step.Seconds != p.seconds {
		p.seconds, p.before, p.group, p.continued = step.Seconds, p.group, p.before[:0], 0
	}
	// The request's own last record may be in this group, if it runs alone.
	alone := len(p.group) > 0 && p.group[len(p.group)-1] == r.Context
	if !alone && slices.Contains(p.before, r.Context) && len(p.before) > 1 {
		p.continued++
	}
	if len(p.group) < mostKept {
		p.group = append(p.group, r.Context+r.Tokens)
	}
	return p.continued > 1
}
