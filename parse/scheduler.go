package parse

import (
	"bytes"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const keyTime = "execution time:"

func schedulerFormat() format {
	return format{
		Format: Format{
			Name:        "scheduler",
			Description: "a patched vLLM's text: total_requests_num, a block for each request, execution time",
			Detail:      model.DetailRequests,
			Clocks:      []string{"execution"},
		},
		starts:  func(line []byte) bool { return stream.Has(line, keyHeader) },
		inside:  func(line []byte) bool { return stream.Has(line, keyTokens) },
		message: markedBy(keyHeader, keyID, keyContext, keyTokens, keyTime),
		open:    openScheduler,
	}
}

// scheduler reads blocks that end in their time.
type scheduler struct {
	log     *log
	engines *engines[schedulerState]
	timer   model.Optional[timer]
}

type schedulerState struct {
	block
	lacksTime   bool   // the step before never got its time
	unconfirmed queued // a step that follows such a one, held back in case a second time comes
}

// A timer tells the step's "execution time" from another component's: by the source file
// that logs it, and by the word before it, as in "tool execution time".
type timer struct{ site, word string }

// lastWord returns the word that lead ends with, unless that is the end of the server's name.
func lastWord(r *stream.Record, lead []byte) []byte {
	lead = bytes.TrimRight(lead, " ")
	i := len(lead)
	for i > 0 && stream.IsWord(lead[i-1]) && !stream.IsDigit(lead[i-1]) {
		i--
	}
	if strings.HasSuffix(r.Origin.Container, string(lead[i:])) {
		return nil
	}
	return lead[i:]
}

func openScheduler(l *log) (decoder, error) {
	s := &scheduler{log: l, engines: newEngines[schedulerState](l)}
	s.survey()
	l.scanner.Prepare(func() stream.Preparer { return &plainBlocks{} })
	return decoder{record: s.record, prepared: s.prepared, finish: s.finish, resume: s.resume}, nil
}

// survey looks at the first steps for the ranks that log them, and for their timer.
func (s *scheduler) survey() {
	s.log.dropDoubledLines()
	const enough = 4 // steps of one process
	type seen struct {
		steps int
		site  string
	}
	headers := map[*stream.Origin]seen{}
	var timers []timer
	best := -1
	for r := range s.log.scanner.Ahead() {
		lead, line, _ := findKey(r.Text, keyHeader, keyTime)
		h := headers[r.Origin]
		if bytes.HasPrefix(line, []byte(keyHeader)) {
			headers[r.Origin] = (seen{h.steps + 1, r.Site})
			if h.steps == enough {
				break
			}
		} else if line != nil && h.steps > 0 {
			s.engines.nominate(r.Origin)
			t := timer{r.Site, string(lastWord(r, lead))}
			score := t.likelihood(h.site)
			if score > best {
				best, s.timer = score, model.Some(t)
			}
			if !slices.Contains(timers, t) && len(timers) < 2 {
				timers = append(timers, t)
			}
		}
	}
	t := s.timer.Value
	if len(timers) > 1 && (t.word != "" || best < t.likelihood(t.site)) {
		s.log.warn(0, "several timers", "several kinds of line have an execution time; the one read is %q", "["+t.site+"] "+t.word+" "+keyTime)
	}
}

// likelihood ranks the timers of a process whose headers come from the site.
func (t timer) likelihood(site string) (score int) {
	if t.word == "" {
		score += 2
	}
	if t.site == site {
		score++
	}
	return score
}

func (s *scheduler) record(r *stream.Record) {
	rest, ok := s.field(r, nil, stream.Space(r.Text))
	if !ok {
		rest = r.Text
	}
	for len(rest) > 0 { // an unknown prefix, or records glued together without one
		lead, line, found := findKey(rest, keyHeader, keyID, keyContext, keyTokens, keyTime)
		if !found {
			break
		}
		rest, _ = s.field(r, lead, line)
		ok = true
	}
	if !ok {
		s.log.other(r)
	}
}

// field takes the line if it starts with a key, and returns any text that follows the value.
func (s *scheduler) field(r *stream.Record, lead, line []byte) (rest []byte, ok bool) {
	p := s.engines.of(r)
	if p.counted {
		rest, ok := p.state.requestLine(r, line)
		if ok {
			return rest, true
		}
	}
	value, ok := stream.Cut(line, keyTime)
	if ok {
		return s.time(p, r, lead, value), true
	}
	value, ok = stream.Cut(line, keyHeader)
	if ok {
		return s.header(p, r, value), true
	}
	_, ok = stream.Cut(line, keyTokens)
	if ok && p.steps == 0 {
		p.state.startsInside(r.Line)
	}
	return nil, false
}

func (s *scheduler) header(p *process[schedulerState], r *stream.Record, value []byte) (rest []byte) {
	if !s.engines.beginStep(p, r.Line) {
		return nil
	}
	state := &p.state
	s.close(state, "the next step starts")
	state.begin(s.log, r, p.engine)
	return state.header(r, value)
}

// close ends whatever step is open.
func (s *scheduler) close(state *schedulerState, why string) {
	if len(state.unconfirmed.Batch) > 0 {
		s.log.emit(&state.unconfirmed)
		state.unconfirmed.begin(0)
	}
	state.lacksTime = false
	switch {
	case state.stage == listed && state.want == 0:
		s.log.run.Idle++
	case state.stage == listed:
		state.drop(noTime, "%s before its execution time", why)
		state.lacksTime = true
	case state.listing():
		state.drop(unfinishedStep, "%s where %s", why, state.missing())
	}
}

func (s *scheduler) time(p *process[schedulerState], r *stream.Record, lead, value []byte) (rest []byte) {
	seconds, rest, ok := stream.Duration(stream.Space(value))
	if !p.counted || !s.isTimer(r, lead) {
		return rest
	}
	state := &p.state
	switch {
	case state.stage == between:
		s.surplusTime(state, r)
	case state.stage != listed:
		state.outOfTurn(r, keyTime)
	case state.want == 0:
		s.log.run.Idle++
	case !ok:
		state.drop(noTime, "line %d has %s, which is not a time with its unit", r.Line, quote(stream.Space(value)))
	case r.Stamp.Known() && r.Stamp.Seconds < state.step.logged.Value-1:
		state.drop(damagedStep, "its time, at line %d, was logged before it began", r.Line)
	default:
		s.timed(state, seconds)
	}
	state.stage = between
	return rest
}

func (s *scheduler) timed(state *schedulerState, seconds float64) {
	state.step.Seconds = seconds
	switch {
	case !state.usable(-1):
	case state.lacksTime:
		state.unconfirmed = state.batch().clone()
	default:
		s.log.emit(state.batch())
	}
}

// surplusTime handles a time that has no batch.
func (s *scheduler) surplusTime(state *schedulerState, r *stream.Record) {
	if len(state.unconfirmed.Batch) == 0 {
		s.log.skip(r.Line, damagedStep, "an execution time has no batch before it")
		return
	}
	s.log.skip(state.unconfirmed.Source.Line, damagedStep, "two steps are followed by two times, so the log mixes steps that it does not label")
	state.unconfirmed.begin(0)
}

func (s *scheduler) isTimer(r *stream.Record, lead []byte) bool {
	word := lastWord(r, lead)
	if !s.timer.Known {
		s.timer = model.Some(timer{r.Site, string(word)})
	}
	return r.Site == s.timer.Value.site && string(word) == s.timer.Value.word
}

func (s *scheduler) finish() {
	for _, p := range s.engines.all() {
		if p.counted {
			s.close(&p.state, "the log ends")
		}
	}
	s.engines.checkRanks()
}

// A step of several lines may go on in the next part. But where the parts overlap, the lines
// that come next are an earlier step's, and must not finish the open one.

// resume goes by the next part's first request.
func (s *scheduler) resume() {
	s.survey()
	origin, id, context := firstRequest(s.log.scanner)
	p := s.engines.processes[origin]
	if p == nil || !p.counted || id == noID || !p.state.hasPassed(id, context) {
		return
	}
	for _, p := range s.engines.all() {
		p.state.abandon()
	}
}

// firstRequest looks ahead for the first request behind a header.
func firstRequest(scanner *stream.Scanner) (origin stream.Origin, id string, context int) {
	var writer *stream.Origin
	for r := range scanner.Ahead() {
		_, line, _ := findKey(r.Text, keyHeader, keyID, keyContext)
		key, value, _ := bytes.Cut(line, []byte(":"))
		switch key := string(key) + ":"; {
		case writer == nil && key == keyHeader:
			writer = r.Origin
		case r.Origin != writer:
		case key == keyID:
			id = string(bytes.Trim(value, " \t,"))
		case key == keyContext:
			context, _, _ = stream.Count(stream.Space(value))
			return *writer, id, context
		}
	}
	return origin, "", 0
}

// hasPassed reports whether the request has had that context, or a longer one, already.
func (b *block) hasPassed(id string, context int) bool {
	i := slices.Index(b.step.IDs[:min(len(b.step.IDs), len(b.step.Batch))], id)
	if i >= 0 {
		return context <= b.step.Batch[i].Context
	}
	was, _, known := b.log.engine(b.step.Engine).requests.find(id, 0)
	return known && context <= was.Context
}

// resume goes by the number of the next part's first step.
func (x *xpu) resume() {
	for r := range x.log.scanner.Ahead() {
		id, _, starts := xpuStart(r.Text)
		if !starts {
			continue
		}
		p := x.engines.of(r)
		if p.counted && id.number <= p.state.id.number {
			for _, p := range x.engines.all() {
				p.state.abandon()
			}
		}
		return
	}
}

// abandon skips the step that is open, if one is, since the next part starts before it.
func (b *block) abandon() {
	if b.listing() || b.stage == listed && b.want > 0 {
		b.drop(unfinishedStep, "the part before ends inside it, and this one starts earlier; it is read again if it comes whole")
	}
}
