package parse

import (
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A roster is the requests of the step before, by their ids. Schedulers keep their requests in
// order, so the one that is asked for is nearly always the next.
type roster struct {
	ids   []string
	batch model.Batch

	next, searches int
	index          map[string]int // one past each; made once searches have become costly
}

// take makes the roster that of the step, which gets the old lists in exchange.
func (r *roster) take(step *model.Step) {
	r.ids, r.batch, step.IDs, step.Batch = step.IDs, step.Batch, r.ids, r.batch
	r.next, r.searches, r.index = 0, 0, nil
}

// expected returns the ids that are likely to come.
func (r *roster) expected() []string { return r.ids[r.next:] }

// find returns the id's index, or -1.
func (r *roster) find(id string) int {
	i := r.next
	if i == len(r.ids) || r.ids[i] != id {
		i = r.search(id)
	}
	if i >= 0 {
		r.next = i + 1
	}
	return i
}

func (r *roster) search(id string) int {
	const fewSearches, fewIDs = 8, 32
	r.searches++
	if r.searches < fewSearches || len(r.ids) < fewIDs {
		return slices.Index(r.ids, id)
	}
	if r.index == nil {
		r.index = lo.SliceToMapI(r.ids, func(known string, i int) (string, int) { return known, i + 1 })
	}
	return r.index[id] - 1
}

// intern returns the id as the roster's own string if it has it, so that a request costs one allocation in its life.
func (r *roster) intern(id []byte) string {
	if r.next < len(r.ids) && r.ids[r.next] == string(id) {
		r.next++
	} else if r.find(string(id)) < 0 {
		return string(id)
	}
	return r.ids[r.next-1]
}

// mostDrafts is the most draft tokens that a decode is taken to have where the log does not say.
const mostDrafts = 16

// A tracker follows one engine's requests by their ids, to tell which of them decode where
// the log does not say. One token on a non-empty context is a decode, unless the request is
// new; more than one is a prefill, unless the server speculates.
type tracker struct {
	roster
	absent, longAbsent map[string]model.Request // the last state of requests that may come back
	seen               []bool                   // of the roster, in this step
	fresh              []int                    // the indices of this step's requests that no step has had

	steps      int  // since the start of the log, or the last loss
	continuous bool // ids last from step to step, and no step is left out
	drafts     int  // the most that a decode was seen to have
	turns      int  // steps that went on with none of the requests of the step before, though both only decoded
}

// classify sets Decoding for the step's requests, unless the log has stated it. drafts is 0 if it is not known.
func (t *tracker) classify(step *model.Step, drafts, stages int, stated bool) {
	drafts = max(drafts, t.drafts)
	if len(step.IDs) == 0 {
		for i := 0; drafts > 0 && !stated && i < len(step.Batch); i++ {
			r := &step.Batch[i]
			r.Decoding = r.Context > 0 && r.Tokens <= 1+drafts
		}
		return
	}
	if t.followsOn(step) {
		copy(t.batch, step.Batch)
		t.continuous, t.steps = true, t.steps+1
		return
	}
	t.compare(step, drafts, stated)
	if !stated && t.continuous && t.steps >= max(1, stages) {
		for _, i := range t.fresh {
			step.Batch[i].Decoding = false
		}
	}
	t.advance(step)
}

// followsOn is the shortcut for the usual step, in which the same requests each decode one more token.
func (t *tracker) followsOn(step *model.Step) bool {
	return slices.Equal(step.IDs, t.ids) &&
		slices.EqualFunc(step.Batch, t.batch, func(r, was model.Request) bool { return r.Tokens == 1 && r.Context == was.Context+was.Tokens })
}

// compare holds each request against its last state.
func (t *tracker) compare(step *model.Step, drafts int, stated bool) {
	t.seen, t.fresh, t.next = append(t.seen[:0], make([]bool, len(t.ids))...), t.fresh[:0], 0
	jumps, resumed := false, 0
	for i, id := range step.IDs {
		r := &step.Batch[i]
		was, at, known := t.last(id)
		if at >= 0 {
			t.seen[at] = true
		}
		switch {
		case !known:
			t.fresh = append(t.fresh, i)
		case r.Context == was.Context+was.Tokens:
			t.continuous = true
			resumed++
		case r.Context > was.Context+was.Tokens && r.Tokens == 1:
			jumps = true
		case r.Context < was.Context && resumed > 0 && drafts == 0 && !stated:
			r.Decoding = false // it starts over, or its id is reused
		}
		if r.Tokens > 1 && r.Context > 0 && !stated {
			r.Decoding = t.speculates(*r, was, known, drafts)
		}
	}
	if resumed == len(step.IDs) && !slices.Contains(t.seen, true) && step.Batch.Totals().Prefills+t.batch.Totals().Prefills == 0 {
		t.turns++
	}
	if jumps {
		t.continuous, t.steps = false, 0
	}
}

// speculates reports whether a request with several tokens on a context decodes.
func (t *tracker) speculates(r, was model.Request, known bool, drafts int) bool {
	switch {
	case !known:
		return t.steps == 0 && r.Tokens == 1+drafts
	case r.Context <= was.Context || r.Context > was.Context+was.Tokens: // preempted, or another request under a reused id
		return r.Tokens == 1+drafts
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

// last returns a request's last state, and its index in the roster or -1.
func (t *tracker) last(id string) (was model.Request, at int, known bool) {
	at = t.find(id)
	if at >= 0 {
		return t.batch[at], at, true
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
	if t.absent == nil || len(t.absent) >= kept {
		t.longAbsent, t.absent = t.absent, map[string]model.Request{}
	}
	for i, seen := range t.seen {
		if !seen {
			t.absent[t.ids[i]] = t.batch[i]
		}
	}
	t.roster = roster{ids: append(t.ids[:0], step.IDs...), batch: append(t.batch[:0], step.Batch...)}
	t.steps++
}

// followRequests says which of the step's requests decode, and warns of what their course shows.
func (l *log) followRequests(step *queued) {
	t, stages := &l.engine(step.Engine).requests, max(l.run.Spec.PP, l.deployment.PP)
	t.classify(&step.Step, l.drafts, stages, step.stated)
	if l.drafts == 0 && t.drafts > 0 {
		l.warnOnce(step.Source.Line, "speculation", "requests decode with several tokens, but the log does not state speculation, "+
			"so their steps before this one were read as prefill; name it with --speculative")
	}
	if t.turns >= 3 && stages <= 1 {
		l.warnOnce(step.Source.Line, "several servers", "separate sets of requests take turns, so the log mixes servers that it does not name, "+
			"or is a pipeline's; all count as one engine. Put each server's name before its lines, or give --pp")
	}
}
