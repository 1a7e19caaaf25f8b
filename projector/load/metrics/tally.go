package metrics

import (
	"slices"
	"time"

	"stepcheck/projector/load/record"
)

// A simulator knows the events of many requests at once. It gives those apart from the
// records, and gets the same figures but for MaxGap.

// Expect makes room for so many requests.
func (a *Accumulator) Expect(requests int) {
	const most = 1 << 20 // a run may end long before its count
	a.requests = slices.Grow(a.requests, min(requests, most))
}

// AddWithoutEvents is Add for a record whose events go to AddEvents. There were so many, the
// first of one token, and the last at the record's end.
func (a *Accumulator) AddWithoutEvents(rec *record.Record, events int, first time.Duration) {
	if rec.Warmup || rec.Cause != "" {
		a.Add(rec)
		return
	}
	ends := record.Record{Sent: rec.Sent, OutputTokens: rec.OutputTokens, Events: []record.Event{{At: first, Tokens: 1}, {At: rec.End}}}
	a.requests = append(a.requests, Request{Record: *rec, EventCount: events, firstCounted: true, TTFT: ends.TTFT(), TPOT: ends.TPOT()})
	r := &a.requests[len(a.requests)-1]
	r.Good = r.keeps(a.opts.Objective)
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
		a.tokens[a.second] += float64(a.secondTokens)
		a.secondTokens = 0
	}
}
