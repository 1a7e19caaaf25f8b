// Package metrics makes a run's figures from its records, and judges whether they can
// be trusted. A live run, a stored one and a simulated one all come through here.
//
// Counts and sums are exact, and so are percentiles up to [MostKept] requests. Memory is bounded.
package metrics

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// MostKept is how many requests a summary holds. Of more it holds a sample, and their times
// are rounded by less than 0.01%.
const MostKept = 1 << 20

// An Accumulator takes the records of one run, or of several that are reported as one.
// It is not safe for concurrent use.
type Accumulator struct {
	opts    Options
	parts   []*part
	warmups int

	all             tally
	turns, replicas map[int]*tally
	waits           waits
	gaps            histogram
	oddities        oddities

	requests []Request // each with a chance of 1 in stride
	stride   int
	random   *rand.Rand

	tokens       map[int64]float64 // output tokens in each period of the first run's clock
	period       int64             // in seconds; 1 unless there are too many
	second       int64             // of AddEvents' latest event
	secondTokens int               // in that second, and not yet in tokens
}

// A part is one of the runs.
type part struct {
	header   record.Header
	end      *record.End   // nil if it was killed, or is still going
	offset   time.Duration // of its clock from the first run's
	requests int
	from, to time.Duration // the first scheduled time and the last end
}

// A Request is a record without its events, and on the clock of the first run.
type Request struct {
	record.Record

	EventCount   int
	firstCounted bool // the server said how many tokens the first event held
	TTFT, TPOT   model.Optional[time.Duration]
	MaxGap       model.Optional[time.Duration]
	Good         bool // it succeeded and met the SLO
}

// New returns an accumulator for the run with that header. Without objectives in the
// options, the header's are used.
func New(h record.Header, o Options) *Accumulator {
	if o.Objective.IsZero() {
		o.Objective = h.Objectives
	}
	return &Accumulator{
		opts: o, parts: []*part{{header: h}}, turns: map[int]*tally{}, replicas: map[int]*tally{},
		stride: 1, random: rand.New(rand.NewPCG(0, 0)), tokens: map[int64]float64{}, period: 1,
	}
}

// Merge starts another run, which Add and End then refer to. The runs' clocks are lined
// up by their headers' Start.
func (a *Accumulator) Merge(h record.Header) {
	a.parts = append(a.parts, &part{header: h, offset: h.Start.Round(0).Sub(a.parts[0].header.Start.Round(0))})
}

// End notes how the run ended.
func (a *Accumulator) End(end record.End) { a.parts[len(a.parts)-1].end = &end }

// Add takes a record, in any order, and keeps no reference to it. Its times must be in
// whole microseconds; see [record.Record.Truncate].
func (a *Accumulator) Add(rec *record.Record) {
	if rec.Warmup {
		a.warmups++
		return
	}
	r := Request{Record: *rec, EventCount: len(rec.Events)}
	offset := a.parts[len(a.parts)-1].offset
	r.Events, r.Scheduled, r.Sent, r.End = nil, r.Scheduled+offset, r.Sent+offset, r.End+offset
	if rec.Cause == "" {
		r.TTFT, r.TPOT = rec.TTFT(), rec.TPOT()
		r.firstCounted = len(rec.Events) > 0 && rec.Events[0].Tokens > 0
		r.MaxGap = a.addGaps(rec.Events)
		r.Good = r.keeps(a.opts.Objective)
		a.addTokens(rec, offset)
	}
	a.count(&r)
}

func (a *Accumulator) count(r *Request) {
	p := a.parts[len(a.parts)-1]
	if p.requests == 0 {
		p.from, p.to = r.Scheduled, r.End
	}
	p.requests, p.from, p.to = p.requests+1, min(p.from, r.Scheduled), max(p.to, r.End)
	a.waits.add(r, &a.all)
	a.all.add(r)
	addToGroup(a.turns, r.Turn, r)
	addToGroup(a.replicas, r.Replica, r)
	a.oddities.add(r)
	a.keep(r)
	if len(a.waits.wait.list) > MostKept || len(a.gaps.rest) > MostKept {
		a.roundTimes()
	}
	if len(a.tokens) > MostKept {
		a.period *= 16
		seconds := a.tokens
		a.tokens = map[int64]float64{}
		for second, tokens := range seconds {
			a.addOutput(second, tokens)
		}
	}
}

func (a *Accumulator) keep(r *Request) {
	if len(a.requests) == MostKept {
		a.stride *= 2
		a.requests = slices.DeleteFunc(a.requests, func(Request) bool { return a.random.IntN(2) == 0 })
	}
	if a.stride == 1 || a.random.IntN(a.stride) == 0 {
		a.requests = append(a.requests, *r)
	}
}

func (a *Accumulator) roundTimes() {
	all := []*histogram{&a.gaps, &a.waits.wait, &a.waits.lag, &a.waits.ttft, &a.waits.e2el}
	for _, t := range slices.Concat([]*tally{&a.all}, lo.Values(a.turns), lo.Values(a.replicas)) {
		all = append(all, &t.ttft, &t.tpot, &t.e2el)
	}
	for _, h := range all {
		h.round()
	}
}

func (a *Accumulator) addOutput(second int64, tokens float64) {
	a.tokens[second-second%a.period] += tokens
}

func (a *Accumulator) addGaps(events []record.Event) model.Optional[time.Duration] {
	var longest time.Duration
	for i := 1; i < len(events); i++ {
		gap := events[i].At - events[i-1].At
		a.gaps.add(gap, 1)
		longest = max(longest, gap)
	}
	return model.Optional[time.Duration]{Value: longest, Known: len(events) > 1}
}

// addTokens counts a request's output in the seconds when it came. Events that have
// no count share evenly what the others leave over.
func (a *Accumulator) addTokens(rec *record.Record, offset time.Duration) {
	if !rec.OutputTokens.Known {
		return
	}
	events := rec.Events
	if len(events) == 0 {
		events = []record.Event{{At: rec.End}}
	}
	left, uncounted := rec.OutputTokens.Value, 0
	for _, e := range events {
		left -= e.Tokens
		if e.Tokens == 0 {
			uncounted++
		}
	}
	share := float64(max(left, 0)) / float64(max(uncounted, 1))
	second, sum := secondOf(events[0].At+offset), 0.0
	for _, e := range events {
		now := secondOf(e.At + offset)
		if now != second {
			a.addOutput(second, sum)
			second, sum = now, 0
		}
		sum += float64(e.Tokens)
		if e.Tokens == 0 {
			sum += share
		}
	}
	a.addOutput(second, sum)
}

// secondOf rounds down, also before the first run's start.
func secondOf(t time.Duration) int64 {
	if t < 0 {
		t -= time.Second - 1
	}
	return int64(t / time.Second)
}

// Wait returns the time from when the request was due until it was sent.
func (r *Request) Wait() time.Duration { return r.Sent - r.Scheduled }

// keeps reports whether a request that succeeded is within the objectives. They count from
// the scheduled time. A reply that came whole has its first token at its end, and cannot
// show that it kept a limit on TPOT.
func (r *Request) keeps(o record.Objectives) bool {
	within := func(t, limit time.Duration) bool { return limit == 0 || t <= limit }
	total := r.End - r.Sent
	return within(r.Wait()+r.TTFT.Or(total), o.TTFT) && within(r.Wait()+total, o.E2EL) &&
		within(r.TPOT.Or(0), o.TPOT) && (o.TPOT == 0 || !r.untimed())
}

// untimed reports whether the reply may hold several tokens, but does not show the time that each took.
func (r *Request) untimed() bool {
	return !r.TPOT.Known && (r.EventCount == 0 && r.OutputTokens.Or(2) > 1 || r.EventCount > 1 && !r.OutputTokens.Known)
}

// A simulator knows the events of many requests at once. It gives those apart from the
// records, and gets the same figures but for MaxGap.

// Expect makes room for so many requests.
func (a *Accumulator) Expect(requests int) {
	a.requests = slices.Grow(a.requests, min(requests, MostKept))
}

// AddWithoutEvents is Add for a record whose events go to AddEvents. There were so many, the
// first of one token, and the last at the record's end.
func (a *Accumulator) AddWithoutEvents(rec *record.Record, events int, first time.Duration) {
	if rec.Warmup || rec.Cause != "" {
		a.Add(rec)
		return
	}
	ends := record.Record{Sent: rec.Sent, OutputTokens: rec.OutputTokens, Events: []record.Event{{At: first, Tokens: 1}, {At: rec.End}}}
	r := Request{Record: *rec, EventCount: events, firstCounted: true, TTFT: ends.TTFT(), TPOT: ends.TPOT()}
	r.Good = r.keeps(a.opts.Objective)
	a.count(&r)
}

// AddEvents counts an event of so many tokens at each of the times, for each of some requests.
// Before is the time of their event before those, or negative if there was none.
func (a *Accumulator) AddEvents(before time.Duration, times []time.Duration, requests, tokens int) {
	for _, at := range times {
		if before >= 0 {
			a.gaps.add(at.Truncate(time.Microsecond)-before.Truncate(time.Microsecond), requests)
		}
		second := secondOf(at)
		if second != a.second {
			a.flushTokens()
			a.second = second
		}
		a.secondTokens += requests * tokens
		before = at
	}
}

func (a *Accumulator) flushTokens() {
	if a.secondTokens > 0 {
		a.addOutput(a.second, float64(a.secondTokens))
		a.secondTokens = 0
	}
}

// Options are the flags that say how records are judged, and their keys in a plan.
type Options struct {
	Objective   record.Objectives `yaml:"objective,omitempty" group:"Figures" placeholder:"LIMITS" help:"The SLO: limits on TTFT, TPOT and E2EL, such as ttft=500ms,tpot=50ms,e2el=10s. Gives goodput."`
	Attainment  float64           `yaml:"attainment,omitempty" group:"Figures" placeholder:"PCT" help:"The share of requests that must meet the SLO."`
	Percentiles []float64         `yaml:"percentiles,omitempty" group:"Figures" placeholder:"P" help:"The percentiles to report besides the median (default: 90,95,99)."`
}

// Check reports an option that is out of range.
func (o Options) Check() error {
	for _, p := range o.Percentiles {
		if !(p >= 0 && p <= 100) {
			return fmt.Errorf("--percentiles must be from 0 to 100, not %g", p)
		}
	}
	switch {
	case !(o.Attainment >= 0 && o.Attainment <= 100):
		return fmt.Errorf("--attainment must be from 0 to 100, not %g", o.Attainment)
	case o.Attainment > 0 && o.Objective.IsZero():
		return errors.New("--attainment needs --objective")
	}
	return nil
}

func (o Options) percentiles() []float64 {
	if len(o.Percentiles) == 0 {
		return []float64{90, 95, 99}
	}
	return o.Percentiles
}

// A tally counts some of a run's requests: all, or those of one turn or replica.
type tally struct {
	completed, failed, interrupted, good int
	failures                             []Failure

	input, output, cached              int64
	lacksInput, lacksOutput, hasCached bool // a total is missing unless every request has its count

	ttft, tpot, e2el histogram
}

func (t *tally) add(r *Request) {
	switch r.Cause {
	case "":
		t.addSuccess(r)
	case record.Interrupted:
		t.interrupted++
	default:
		t.addFailure(r)
	}
}

func (t *tally) addSuccess(r *Request) {
	t.completed++
	if r.Good {
		t.good++
	}
	t.input, t.lacksInput = t.input+int64(r.PromptTokens.Value), t.lacksInput || !r.PromptTokens.Known
	t.output, t.lacksOutput = t.output+int64(r.OutputTokens.Value), t.lacksOutput || !r.OutputTokens.Known
	t.cached, t.hasCached = t.cached+int64(r.CachedTokens.Value), t.hasCached || r.CachedTokens.Known // vLLM leaves it out where it is zero
	t.e2el.append(r.End - r.Sent)
	if r.TTFT.Known {
		t.ttft.append(r.TTFT.Value)
	}
	if r.TPOT.Known {
		t.tpot.append(r.TPOT.Value)
	}
}

func (t *tally) addFailure(r *Request) {
	t.failed++
	at := slices.IndexFunc(t.failures, func(f Failure) bool { return f.Cause == r.Cause })
	if at < 0 {
		at, t.failures = len(t.failures), append(t.failures, Failure{Cause: r.Cause})
	}
	f := &t.failures[at]
	if f.Count == 0 || r.Scheduled < f.first {
		f.Example, f.first = r.Error, r.Scheduled
	}
	f.Count++
}

func (t *tally) summary(o Options) *Summary {
	slices.SortStableFunc(t.failures, func(x, y Failure) int { return cmp.Or(y.Count-x.Count, cmp.Compare(x.first, y.first)) })
	return &Summary{
		Options: o, Completed: t.completed, Failed: t.failed, Interrupted: t.interrupted, Good: t.good, Failures: t.failures,
		InputTokens:  model.Optional[int64]{Value: t.input, Known: !t.lacksInput},
		OutputTokens: model.Optional[int64]{Value: t.output, Known: !t.lacksOutput},
		CachedTokens: model.Optional[int64]{Value: t.cached, Known: t.hasCached},
		TTFT:         t.ttft.distribution(), TPOT: t.tpot.distribution(), E2EL: t.e2el.distribution(),
	}
}

// A Group is the requests of one turn, or of one replica.
type Group struct {
	Number   int // from 1
	*Summary     // with their counts, tokens and TTFT, TPOT and E2EL, over the whole run's duration
}

// addToGroup leaves out a request whose number is 0.
func addToGroup(groups map[int]*tally, number int, r *Request) {
	if number == 0 {
		return
	}
	if groups[number] == nil {
		groups[number] = &tally{}
	}
	groups[number].add(r)
}

func (s *Summary) groups(tallies map[int]*tally) (groups []Group) {
	for _, n := range slices.Sorted(maps.Keys(tallies)) {
		g := tallies[n].summary(s.Options)
		g.Duration, g.CachedTokens.Known = s.Duration, s.CachedTokens.Known
		groups = append(groups, Group{n, g})
	}
	return groups
}

// waits collects the times that count from the schedule. Until a request has waited, as none
// does in a simulation without a cap, they are those from sending.
type waits struct {
	some                  bool
	wait, lag, ttft, e2el histogram
}

// add comes before the request is added to all.
func (w *waits) add(r *Request, all *tally) {
	if !w.some && r.Wait() != 0 {
		w.some, w.lag, w.ttft, w.e2el = true, w.wait.clone(), all.ttft.clone(), all.e2el.clone()
	}
	w.wait.append(r.Wait())
	if !w.some {
		return
	}
	w.lag.append(r.Lag())
	if r.TTFT.Known {
		w.ttft.append(r.Wait() + r.TTFT.Value)
	}
	if r.Cause == "" {
		w.e2el.append(r.End - r.Scheduled)
	}
}

func (w *waits) fill(s *Summary) {
	s.Wait = w.wait.distribution()
	s.Lag, s.TTFTScheduled, s.E2ELScheduled = s.Wait, s.TTFT, s.E2EL
	if w.some {
		s.Lag, s.TTFTScheduled, s.E2ELScheduled = w.lag.distribution(), w.ttft.distribution(), w.e2el.distribution()
	}
}
