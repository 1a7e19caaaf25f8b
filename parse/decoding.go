package parse

import (
	"bytes"
	"slices"

	"stepcheck/model"
)

// mostDrafts is the most draft tokens that a decode is taken to have where the log does not say.
const mostDrafts = 16

// A tracker follows one engine's requests by their ids, to tell which of them decode where
// the log does not say. One token on a non-empty context is a decode, unless the request is
// new; more than one is a prefill, unless the server speculates.
type tracker struct {
	ids   []string // of the step before
	batch model.Batch

	absent, longAbsent map[string]model.Request // the last state of requests that may come back
	seen               []bool                   // of ids, in this step
	index              idIndex                  // of ids

	steps      int  // since the start of the log, or the last loss
	continuous bool // ids last from step to step, and no step is left out
	drafts     int  // the most that a decode was seen to have
	turns      int  // steps that went on with none of the requests of the step before, though both only decoded
}

// takesTurns reports whether the steps are of separate sets of requests, as those of two servers or of a pipeline are.
func (t *tracker) takesTurns() bool { return t.turns >= 3 }

func onlyDecodes(batch model.Batch) bool {
	return !slices.ContainsFunc(batch, func(r model.Request) bool { return !r.Decoding })
}

// lose notes that steps are missing, in which any request may have started.
func (t *tracker) lose() { t.steps = 0 }

// classify sets Decoding for the step's requests, unless the log has stated it.
// It reports whether it has just found speculation that drafts, which is 0 if not known, did not announce.
func (t *tracker) classify(step *model.Step, drafts, stages int, stated bool) (found bool) {
	drafts = max(drafts, t.drafts)
	if len(step.IDs) == 0 {
		for i := 0; drafts > 0 && !stated && i < len(step.Batch); i++ {
			r := &step.Batch[i]
			r.Decoding = r.Context > 0 && r.Tokens <= 1+drafts
		}
		return false
	}
	if t.followsOn(step) {
		return false
	}
	at, fresh, jumps, resumed := 0, -1, false, 0
	for i, id := range step.IDs {
		r := &step.Batch[i]
		var was model.Request
		known := true
		if at < len(t.ids) && t.ids[at] == id { // schedulers keep their requests in order
			was = t.batch[at]
			at++
		} else {
			was, at, known = t.find(id, at)
		}
		if at > 0 && t.ids[at-1] == id {
			t.seen[at-1] = true
		}
		switch {
		case known && r.Context == was.Context+was.Tokens:
			t.continuous = true
			resumed++
		case known && r.Context > was.Context+was.Tokens && r.Tokens == 1:
			jumps = true
		case known && r.Context < was.Context && resumed > 0 && drafts == 0 && !stated:
			r.Decoding = false // it starts over, or its id is reused
		case !known && fresh < 0:
			fresh = i
		}
		if r.Tokens > 1 && r.Context > 0 && !stated {
			r.Decoding = t.speculates(*r, was, known, drafts)
		}
	}
	if resumed == len(step.IDs) && !slices.Contains(t.seen, true) && onlyDecodes(step.Batch) && onlyDecodes(t.batch) {
		t.turns++
	}
	if jumps {
		t.continuous, t.steps = false, 0
	}
	if fresh >= 0 && !stated && t.continuous && t.steps >= max(1, stages) {
		t.markNew(step, fresh)
	}
	t.advance(step)
	return drafts == 0 && t.drafts > 0
}

// followsOn is the shortcut for the usual step, in which the same requests each decode one more token.
func (t *tracker) followsOn(step *model.Step) bool {
	if len(step.IDs) != len(t.ids) {
		return false
	}
	for i, r := range step.Batch {
		was := t.batch[i]
		if r.Tokens != 1 || r.Context != was.Context+was.Tokens || step.IDs[i] != t.ids[i] {
			return false
		}
	}
	copy(t.batch, step.Batch)
	t.continuous = true
	t.steps++
	return true
}

// speculates reports whether a request with several tokens on a context decodes.
func (t *tracker) speculates(r, was model.Request, known bool, drafts int) bool {
	switch {
	case !known:
		return t.steps == 0 && r.Tokens == 1+drafts
	case r.Context <= was.Context || r.Context > was.Context+was.Tokens: // preempted, or another request under a reused id
		return drafts > 0 && r.Tokens == 1+drafts
	case r.Tokens <= 1+drafts:
		return true
	}
	// A context that grew by less than its tokens has had drafts rejected.
	rejected := r.Context < was.Context+was.Tokens && was.Tokens <= 1+mostDrafts
	if r.Tokens <= 1+mostDrafts && (rejected || was.Decoding) {
		t.drafts = r.Tokens - 1
		return true
	}
	return false
}

// markNew makes a prefill of each request from the index on that no step has had.
func (t *tracker) markNew(step *model.Step, from int) {
	for i := from; i < len(step.Batch); i++ {
		if step.Batch[i].Decoding {
			_, _, known := t.find(step.IDs[i], 0)
			step.Batch[i].Decoding = known
		}
	}
}

// find returns the last state of a request that is not the expected one, and where the next is expected.
func (t *tracker) find(id string, at int) (was model.Request, next int, known bool) {
	i := t.index.find(t.ids, id)
	if i >= 0 {
		return t.batch[i], i + 1, true
	}
	was, known = t.absent[id]
	if !known {
		was, known = t.longAbsent[id]
	}
	return was, at, known
}

// advance makes the step the one before.
func (t *tracker) advance(step *model.Step) {
	const kept = 4096 // absent requests, at the least
	for i, seen := range t.seen {
		if seen {
			continue
		}
		if t.absent == nil || len(t.absent) >= kept {
			t.longAbsent, t.absent = t.absent, map[string]model.Request{}
		}
		t.absent[t.ids[i]] = t.batch[i]
	}
	t.ids, t.batch = append(t.ids[:0], step.IDs...), append(t.batch[:0], step.Batch...)
	t.seen, t.index = append(t.seen[:0], make([]bool, len(t.ids))...), idIndex{}
	t.steps++
}

// An idIndex finds ids in one list: by a search while few are asked for, and then by a map.
type idIndex struct {
	searches int
	at       map[string]int // one past each
}

// find returns the id's index, or -1.
func (x *idIndex) find(ids []string, id string) int {
	const fewSearches, fewIDs = 8, 32
	x.searches++
	if x.searches < fewSearches || len(ids) < fewIDs {
		return slices.Index(ids, id)
	}
	if x.at == nil {
		x.at = make(map[string]int, len(ids))
		for i, known := range ids {
			x.at[known] = i + 1
		}
	}
	return x.at[id] - 1
}

// An idCache hands out the id strings of the step before, so that a request costs one
// allocation in its life and not one in every step.
type idCache struct {
	previous []string
	index    idIndex // of previous
	at       int     // the index that the next id most likely has
	escaped  bool    // some id needs an escape in JSON
	longest  int     // of all ids, in bytes
}

// remember starts a step that follows one with the ids. It keeps the list, and returns another to fill.
func (c *idCache) remember(ids []string) (spare []string) {
	spare, c.previous, c.at, c.index = c.previous, ids, 0, idIndex{}
	return spare
}

// indexOf returns the id's index in the step before, or -1.
func (c *idCache) indexOf(id string) int {
	i := c.at
	if i >= len(c.previous) || c.previous[i] != id {
		i = c.index.find(c.previous, id)
	}
	if i >= 0 {
		c.at = i + 1
	}
	return i
}

// next returns the id if it is the expected one: schedulers keep their requests in order.
func (c *idCache) next(id []byte) (string, bool) {
	if c.at < len(c.previous) && c.previous[c.at] == string(id) {
		c.at++
		return c.previous[c.at-1], true
	}
	return "", false
}

// intern returns the id as a string, a new one only if the step before did not have it.
func (c *idCache) intern(id []byte) string {
	known, ok := c.next(id)
	if ok {
		return known
	}
	i := c.indexOf(string(id))
	if i >= 0 {
		return c.previous[i]
	}
	c.escaped = c.escaped || bytes.ContainsAny(id, `"\`)
	c.longest = max(c.longest, len(id))
	return string(id)
}

func (l *log) checkIDs(line int, c *idCache) {
	l.within(line, c.longest, maxName, "bytes in a request's id")
}

// hold counts requests that a format keeps in memory.
func (l *log) hold(line, requests int) {
	l.held += requests
	l.within(line, l.held, maxHeld, "requests in unfinished steps")
}
