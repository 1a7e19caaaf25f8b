package metrics

import (
	"cmp"
	"maps"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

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
