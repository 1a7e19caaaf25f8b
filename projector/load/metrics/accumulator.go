// Package metrics makes a run's figures from its records, and judges whether they can
// be trusted. A live run, a stored one and a simulated one all come through here.
//
// Counts and sums are exact, and so are percentiles up to [MostKept] requests. Memory is bounded.
package metrics

import (
	"cmp"
	"errors"
	"fmt"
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
	all             Summary // its counts and times so far
	turns, replicas map[int]*Summary
	parts           []*part
	random          *rand.Rand
	oddities        oddities

	period       int64   // of all.Tokens, in seconds; 1 unless there are too many
	second       int64   // of the latest output
	secondTokens float64 // in that second, and not yet in all.Tokens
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
	a := &Accumulator{all: *newSummary(o), turns: map[int]*Summary{}, replicas: map[int]*Summary{}, parts: []*part{{header: h}}, random: rand.New(rand.NewPCG(0, 0)), period: 1}
	a.all.Tokens = map[int64]float64{}
	return a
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
		a.all.Warmups++
		return
	}
	r := Request{Record: *rec, EventCount: len(rec.Events)}
	offset := a.parts[len(a.parts)-1].offset
	r.Scheduled, r.Sent, r.End = r.Scheduled+offset, r.Sent+offset, r.End+offset
	if rec.Cause == "" {
		r.TTFT, r.TPOT, r.firstCounted = rec.TTFT(), rec.TPOT(), len(rec.Events) > 0 && rec.Events[0].Tokens > 0
		for i := 1; i < len(rec.Events); i++ {
			gap := rec.Events[i].At - rec.Events[i-1].At
			a.all.ITL.addGap(gap, 1)
			r.MaxGap = model.Some(max(r.MaxGap.Value, gap))
		}
		a.addTokens(rec, offset)
	}
	a.count(&r)
}

func (a *Accumulator) count(r *Request) {
	p, s := a.parts[len(a.parts)-1], &a.all
	if p.requests == 0 {
		p.from, p.to = r.Scheduled, r.End
	}
	p.requests, p.from, p.to = p.requests+1, min(p.from, r.Scheduled), max(p.to, r.End)
	r.Events, r.Good = nil, r.Cause == "" && r.keeps(s.Options.Objective)
	if len(s.Requests) == MostKept {
		s.Stride *= 2
		s.Requests = slices.DeleteFunc(s.Requests, func(Request) bool { return a.random.IntN(2) == 0 })
	}
	exact := s.Stride == 1
	if exact || a.random.IntN(s.Stride) == 0 {
		s.Requests = append(s.Requests, *r)
	}
	s.add(r, exact)
	s.addWaits(r, exact)
	a.addToGroup(a.turns, r.Turn, r)
	a.addToGroup(a.replicas, r.Replica, r)
	a.oddities.add(r)
}

// addToGroup leaves out a request whose number is 0.
func (a *Accumulator) addToGroup(groups map[int]*Summary, number int, r *Request) {
	if number == 0 {
		return
	}
	if groups[number] == nil {
		groups[number] = newSummary(a.all.Options)
	}
	groups[number].add(r, a.all.Stride == 1)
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
	left := rec.OutputTokens.Value - lo.SumBy(events, func(e record.Event) int { return e.Tokens })
	share := float64(max(left, 0)) / float64(lo.CountBy(events, func(e record.Event) bool { return e.Tokens == 0 }))
	for _, e := range events {
		a.addOutput(e.At+offset, cmp.Or(float64(e.Tokens), share))
	}
}

func (a *Accumulator) addOutput(at time.Duration, tokens float64) {
	if at < 0 { // so that it is rounded down, also before the first run's start
		at -= time.Second - 1
	}
	if int64(at/time.Second) != a.second {
		a.flushTokens()
		a.second = int64(at / time.Second)
	}
	a.secondTokens += tokens
}

func (a *Accumulator) flushTokens() {
	if a.secondTokens > 0 {
		a.all.Tokens[a.second-a.second%a.period] += a.secondTokens
		a.secondTokens = 0
	}
	if len(a.all.Tokens) > MostKept {
		seconds := a.all.Tokens
		a.period, a.all.Tokens = 16*a.period, map[int64]float64{}
		for second, tokens := range seconds {
			a.all.Tokens[second-second%a.period] += tokens
		}
	}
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
	a.all.Requests = slices.Grow(a.all.Requests, min(requests, MostKept))
}

// AddWithoutEvents is Add for a record whose events go to AddEvents. There were so many, the
// first of one token, and the last at the record's end.
func (a *Accumulator) AddWithoutEvents(rec *record.Record, events int, first time.Duration) {
	if rec.Warmup || rec.Cause != "" {
		a.Add(rec)
		return
	}
	ends := record.Record{Sent: rec.Sent, OutputTokens: rec.OutputTokens, Events: []record.Event{{At: first, Tokens: 1}, {At: rec.End}}}
	a.count(&Request{Record: *rec, EventCount: events, firstCounted: true, TTFT: ends.TTFT(), TPOT: ends.TPOT()})
}

// AddEvents counts an event of so many tokens at each of the times, for each of some requests.
// Before is the time of their event before those, or negative if there was none.
func (a *Accumulator) AddEvents(before time.Duration, times []time.Duration, requests, tokens int) {
	for _, at := range times {
		if before >= 0 {
			a.all.ITL.addGap(at.Truncate(time.Microsecond)-before.Truncate(time.Microsecond), requests)
		}
		a.addOutput(at, float64(requests*tokens))
		before = at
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
