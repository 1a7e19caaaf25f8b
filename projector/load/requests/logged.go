package requests

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// The traffic of a step log, rebuilt so that it can be served or sent again.

// ErrNoIDs is the error of a log that does not tell its requests apart.
var ErrNoIDs = errors.New("its steps have no request ids, so its requests cannot be rebuilt; the recorder writes a log that has them ('stepload recorder')")

// Traffic is the requests of a log, and what its steps show of the scheduler.
type Traffic struct {
	Requests []Logged // by arrival
	Waiting  int      // still queued at the end, so their lengths are not known

	ArrivalFrom Evidence // the worst of any request
	Timed       bool     // the log has wall time; without it, idle time is lost
	Preemptions int
	Engines     int
	Scheduler   Scheduler
}

// A Logged is as much of a request as it takes to send it again.
type Logged struct {
	At, Start, End         float64 // seconds of its arrival, its first step and its last token
	Earliest               float64 // that it may have arrived, unless it waited where the log shows no queue
	Unseen                 float64 // of its wait, which its measured latencies leave out
	Prompt, Cached, Output int
	Prefix                 model.Sharing // zero if the log does not say
	Engine                 int
	Before                 Load
	Alone                  bool // no earlier request was in its first step
	// A request that an end of the log cuts off is served as far as it shows, and is in no figure.
	CutAtStart, CutAtEnd bool
}

// SortByArrival keeps the order of those that arrived together.
func SortByArrival(all []Logged) {
	slices.SortStableFunc(all, func(a, b Logged) int { return cmp.Compare(a.At, b.At) })
}

// Whole reports whether the log has all of the request.
func (r Logged) Whole() bool { return !r.CutAtStart && !r.CutAtEnd }

// KnowPrefixes reports whether a log says what its prompts share.
func KnowPrefixes(all []Logged) bool {
	return slices.ContainsFunc(all, func(r Logged) bool { return r.Prefix.Number > 0 })
}

// Repeat gives each request so many times, as if further engines got the like. A copy's prompts share only among themselves.
func (t *Traffic) Repeat(copies int) {
	t.Requests = lo.CrossJoinBy2(t.Requests, lo.Range(copies), func(r Logged, n int) Logged {
		for _, number := range []*int{&r.Prefix.Number, &r.Prefix.From, &r.Prefix.Continues} {
			*number = *number*copies + min(*number, 1)*n // 0 stands for none
		}
		return r
	})
}

// Staggered returns repeated requests whose conversations begin anywhere in the gap to the next. As they
// are, a router that takes turns would give each replica the log's own again.
func Staggered(repeated []Logged) []Logged {
	all, rng := slices.Clone(repeated), rand.New(rand.NewPCG(1, 1))
	at, next := lo.LastOrEmpty(all).At, lo.LastOrEmpty(all).At
	for i, r := range slices.Backward(repeated) {
		if r.Prefix.Continues == 0 && r.At < at {
			at, next = r.At, at
		}
		if r.Prefix.Continues == 0 {
			all[i].At += rng.Float64() * (next - at)
		}
	}
	SortByArrival(all)
	return all
}

// HitRate returns the share of the prompts' tokens that were found in the prefix cache.
func (t *Traffic) HitRate() float64 {
	cached, all := 0, 1
	for _, r := range t.Requests {
		if !r.CutAtStart {
			cached, all = cached+r.Cached, all+r.Prompt
		}
	}
	return float64(cached) / float64(all)
}

// Read rebuilds the requests of a log. Its memory grows with their number, and not with the steps.
// async says that the engine planned each step during the one before. If measured is not nil, it gets a record of each whole request.
func Read(ctx context.Context, log projector.Source, async bool, measured *metrics.Accumulator) (*Traffic, error) {
	t := &Traffic{ArrivalFrom: Recorded, Scheduler: Scheduler{ends: map[int]float64{}}}
	var scratch record.Record
	tracker := Tracker{KeepTokens: measured != nil, Done: func(r *Request) error {
		t.add(r, async)
		if measured != nil && r.E2EL().Known {
			measured.Add(fillRecord(&scratch, r))
		}
		return nil
	}}
	err := projector.Replay(ctx, log, nil, projector.Options{}, func(r *projector.Result) error { // which parses on another core
		if len(r.Step.IDs) == 0 {
			return ErrNoIDs
		}
		tracked, err := tracker.Add(&r.Step, 0)
		t.Scheduler.add(&r.Step, tracked)
		return err
	})
	t.Waiting, t.Timed, t.Engines = tracker.Waiting(), tracker.Origin().Known, len(tracker.engines)
	err = cmp.Or(err, tracker.Close())
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(t.Requests, Logged.Whole) {
		return nil, errors.New("no request both starts and ends within it; give a longer log")
	}
	SortByArrival(t.Requests)
	t.spreadOut()
	SortByArrival(t.Requests) // engines' steps overlap
	return t, nil
}

// spreadOut spaces evenly the requests that are only known to have arrived between the same two steps.
func (t *Traffic) spreadOut() {
	for rest := t.Requests; len(rest) > 0; {
		first, n := rest[0], 1
		for n < len(rest) && rest[n].Earliest == first.Earliest && rest[n].At-first.At < 2e-6 {
			n++
		}
		for i := range n {
			shift := (first.At - first.Earliest) * (float64(2*i+1)/float64(n) - 1)
			if first.Unseen > 0 {
				rest[i].At, rest[i].Unseen = rest[i].At+shift, rest[i].Unseen-shift
			}
		}
		rest = rest[n:]
	}
}

func (t *Traffic) add(r *Request, async bool) {
	request := Logged{
		At: r.Arrival, Start: r.Start, End: r.End, Earliest: r.ArrivedAfter, Prompt: r.Prompt, Cached: r.Cached, Output: r.Output,
		Engine: r.Engine, Prefix: r.Prefix, Before: r.Before, Alone: r.Alone, CutAtStart: r.CutAtStart, CutAtEnd: r.CutAtEnd,
	}
	request.Prefix.ID = ""
	latest := r.Arrival
	switch {
	case r.ArrivalFrom == Recorded:
	case async:
		request.Earliest, latest = r.ahead[0], r.ahead[1]
	case r.ArrivalFrom == FirstStep && r.Before == (Load{}):
		request.Earliest = latest
	}
	request.At = (request.Earliest + latest) / 2
	request.Unseen = r.Arrival - request.At
	if r.Cached >= r.Prompt { // it was already decoding, and its first step here yields a token
		request.Prompt, request.Output = r.Cached+1, max(r.Output-1, 1)
	}
	// Requests that the log cannot tell apart in time keep the order in which they started.
	request.At += 1e-9 * min(r.Start-r.Arrival, 1e3)
	t.Requests = append(t.Requests, request)
	t.Preemptions += r.Preemptions
	if slices.Contains(t.Scheduler.peak.IDs, r.ID) {
		t.Scheduler.peakPrefixes = append(t.Scheduler.peakPrefixes, r.Cached)
	}
	if request.Whole() && (r.ArrivalFrom == FirstStep || t.ArrivalFrom == Recorded) {
		t.ArrivalFrom = r.ArrivalFrom
	}
}

func fillRecord(to *record.Record, r *Request) *record.Record {
	*to = record.Record{
		ID: r.ID, Scheduled: duration(r.Arrival), Sent: duration(r.Arrival), End: duration(r.End), Events: to.Events[:0],
		AskedPrompt: r.Prompt, AskedOutput: r.Output,
		PromptTokens: model.Some(r.Prompt), OutputTokens: model.Some(r.Output), CachedTokens: model.Some(r.Cached),
	}
	for _, token := range r.Tokens {
		to.Events = append(to.Events, record.Event{At: duration(token.At), Tokens: token.Count})
	}
	return to
}

func duration(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(time.Microsecond)
}

// evidenceSteps is how many steps must stop at a value for it to count as a limit.
const evidenceSteps = 3

// A Scheduler is what a log's steps show of the server's limits.
type Scheduler struct {
	Steps  int
	Drafts Drafts

	tokens, requests maximum    // of the requests, only the times that are held count
	held             int        // steps that left requests waiting although the budget had room
	peak             model.Step // that held the most KV
	peakKV           int
	peakPrefixes     []int // the cached tokens of its requests
	ends             map[int]float64
	pauses           int
	pausedS          float64
}

// Drafts count speculative decodes, and their tokens.
type Drafts struct{ Count, Proposed, Accepted int }

// A maximum is the largest of some values, and how often it came.
type maximum struct{ value, times int }

func (p *maximum) add(value int) {
	if value > p.value {
		*p = maximum{value, 0}
	}
	if value == p.value {
		p.times++
	}
}

func (s *Scheduler) add(step *model.Step, tracked *Step) {
	totals := tracked.Totals
	s.Steps++
	kv := totals.Context() + totals.Tokens()
	if kv > s.peakKV {
		s.peakKV, s.peak, s.peakPrefixes = kv, step.Clone(), nil
	}
	s.Drafts.Count += tracked.Drafts
	s.Drafts.Proposed += tracked.DraftTokens
	s.Drafts.Accepted += tracked.AcceptedTokens
	s.tokens.add(totals.Tokens())
	s.addRunning(totals.Requests(), step.Queue.Or(0) > 0 && totals.Tokens() < s.tokens.value)
	end, ran := s.ends[step.Engine]
	if ran && len(tracked.ITLs) > 0 { // requests waited for a token between the two steps
		s.pauses++
		s.pausedS += tracked.Start - end
	}
	s.ends[step.Engine] = tracked.End
}

// addRunning notes that so many requests ran, and whether others waited for something but the token budget.
func (s *Scheduler) addRunning(requests int, held bool) {
	if requests > s.requests.value {
		s.requests = maximum{requests, 0}
	}
	if held {
		s.held++
		s.requests.add(requests)
	}
}

// PeakBlocks returns how many KV blocks of that size the largest batch held. Cached prefixes of
// one length are taken to be one prefix.
func (s *Scheduler) PeakBlocks(blockSize int) (blocks int) {
	for _, r := range s.peak.Batch {
		blocks += (r.Context + r.Tokens + blockSize - 1) / blockSize
	}
	return blocks - (lo.Sum(s.peakPrefixes)-lo.Sum(lo.Uniq(s.peakPrefixes)))/blockSize
}

// Peak returns the most tokens, requests and KV in any step. A shared prefix counts once for each request.
func (s *Scheduler) Peak() Load {
	return Load{Tokens: s.tokens.value, Requests: s.requests.value, KVTokens: s.peakKV}
}

// PeakBatch returns the batch that held the most KV.
func (s *Scheduler) PeakBatch() model.Batch { return s.peak.Batch }

// PauseS returns the mean time between two steps of a busy engine, which the log's clock leaves out.
func (s *Scheduler) PauseS() float64 { return max(s.pausedS/float64(max(s.pauses, 1)), 0) }

// LargestStep returns the most tokens in a step, and whether they came often enough to be the token budget.
func (s *Scheduler) LargestStep() (tokens int, isBudget bool) {
	return s.tokens.value, s.tokens.times >= evidenceSteps && s.tokens.value > s.requests.value
}

// LargestBatch returns the most requests in a step, and whether that number is what kept others waiting.
func (s *Scheduler) LargestBatch() (requests int, isLimit bool) {
	return s.requests.value, s.requests.times >= evidenceSteps && 2*s.requests.times > s.held
}

// Held reports whether requests often waited while the token budget had room.
func (s *Scheduler) Held() bool {
	return s.Steps > 0 && s.held >= evidenceSteps && 100*s.held > s.Steps
}

const (
	// lookBack is how many earlier requests are searched for the one that a cached prefix came from.
	lookBack = 4096
	// recentTokens is what even a small KV cache still holds. An older prompt may have been evicted,
	// so it is the source only if no recent one can be.
	recentTokens = 1 << 17
	// blockTokens is the usual size of the blocks in which a cache finds prefixes.
	blockTokens = 16
)

// WithPrefixes returns the requests with what their prompts share. Where the log does not say, each
// request's cached tokens are taken from an earlier one that could have left them.
func WithPrefixes(all []Logged) []Logged {
	if KnowPrefixes(all) {
		return all
	}
	all = slices.Clone(all)
	for i := range all {
		r := &all[i]
		r.Prefix = model.Sharing{Number: i + 1}
		from, continues := prefixSource(all[max(0, i-lookBack):i], r)
		if from != nil {
			r.Prefix.From, r.Prefix.Tokens = from.Prefix.Number, r.Cached
		}
		if continues {
			r.Prefix.Continues = from.Prefix.Number
		}
	}
	return all
}

// prefixSource returns the earlier request that best explains r's cached tokens, or nil. That is one that has ended
// and had just so many, which r then continues; or one that had as many cached, as with a system prompt; or else
// the shortest that is long enough.
func prefixSource(earlier []Logged, r *Logged) (best *Logged, continues bool) {
	if r.Cached == 0 || r.CutAtStart {
		return nil, false
	}
	age, alike := 0, false
	for i := len(earlier) - 1; i >= 0 && (best == nil || age < recentTokens); i-- {
		p := &earlier[i]
		age += p.Prompt - p.Cached
		spare := p.Prompt + p.Output - r.Cached
		follows := func(later Logged) bool { return later.Prefix.Continues == p.Prefix.Number }
		switch {
		case spare >= 0 && spare <= blockTokens && r.Cached > p.Prompt && p.End <= r.Start && !slices.ContainsFunc(earlier[i+1:], follows):
			return p, true
		case alike:
		case p.Cached == r.Cached && p.Prefix.Continues == 0:
			return p, false
		case p.Cached == r.Cached: // conversations may be of one shape
			best, alike = p, true
		case p.Prompt >= r.Cached && (best == nil || p.Prompt < best.Prompt):
			best = p
		}
	}
	return best, false
}
