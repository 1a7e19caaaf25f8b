package serving

import (
	"math"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/gammazero/deque"

	"stepcheck/model"
)

// A scheduler follows vLLM's V1 scheduler under its first-come-first-served policy.
// There is no prefill phase and no decode phase: each step lets every request compute
// as many of its outstanding tokens as the budget allows.
type scheduler struct {
	limits    Limits
	longest   int // of the limits
	cache     kvCache
	chance    float64 // see acceptChance
	rng       *rand.Rand
	cohort    *cohort    // nil if each request is scheduled by itself
	running   []*Request // in order of admission
	waiting   deque.Deque[*Request]
	steps     []*Step // the first are in flight, oldest first
	inFlight  int
	scheduled int           // steps
	latest    time.Duration // in a cluster, the end of the latest step
	counts    *Counts       // which a cluster's engines share
}

func newScheduler(limits Limits, seed uint64, counts *Counts) *scheduler {
	s := &scheduler{limits: limits, longest: limits.Longest(), chance: acceptChance(limits), rng: rand.New(rand.NewPCG(seed, 1)), counts: counts}
	s.cache = newKVCache(&s.limits)
	for range max(limits.Stages, 1) {
		s.steps = append(s.steps, &Step{})
	}
	if limits.Async {
		s.steps = append(s.steps, &Step{})
	}
	return s
}

func (s *scheduler) add(r *Request) {
	if s.limits.PrefixCaching {
		r.path = newPath(r.Shared, s.limits.BlockSize)
	}
	s.waiting.PushBack(r)
}

// current is the oldest step in flight. It is empty if there is none.
func (s *scheduler) current() *Step { return s.steps[0] }

// fill schedules steps until enough are in flight, or nothing is left to schedule.
func (s *scheduler) fill(now time.Duration) {
	for ; s.inFlight < len(s.steps); s.inFlight++ {
		step := s.steps[s.inFlight]
		s.schedule(step)
		if len(step.Batch) == 0 {
			s.scheduled--
			return
		}
		step.scheduled = now
	}
}

func (s *scheduler) schedule(step *Step) {
	step.Batch, step.Requests, step.sampled = step.Batch[:0], step.Requests[:0], step.sampled[:0]
	step.admitted, step.preempted = step.admitted[:0], step.preempted[:0]
	step.repeats, step.follows, step.awaits = math.MaxInt, true, false
	s.scheduled++
	first := 0
	if s.cohort != nil {
		s.continueCohort(step)
		first = s.cohort.span
	}
	budget := s.continueRunning(step, first)
	// An async pipeline gives new requests a step of their own, if it has room for one.
	later := s.limits.Async && s.limits.Stages > 1 && len(step.Batch) > 0 && s.inFlight+1 < s.limits.Stages
	if len(step.preempted) == 0 && !later {
		s.admitWaiting(step, budget)
	}
	if s.cohort != nil {
		s.enrol()
	}
	if s.limits.Stages > 1 || s.limits.Drafts > 0 {
		step.repeats = 0
	}
	step.queue, step.kvUsage = s.waiting.Len(), s.cache.usage()
	s.counts.PeakKVUsage = max(s.counts.PeakKVUsage, step.kvUsage)
}

// continueRunning serves the running requests from the first given, and returns what is left of the budget.
func (s *scheduler) continueRunning(step *Step, first int) int {
	budget, pipeline, drafts := s.budget()-len(step.Batch), s.limits.Stages > 1, s.limits.Drafts
	for i := first; i < len(s.running) && budget > 0; i++ {
		r := s.running[i]
		if r.planned == r.Output || pipeline && s.heldBack(r) {
			continue // its last step is in flight, or the one whose token it needs
		}
		step.awaits = step.awaits || pipeline && r.planned > r.Generated
		outstanding := r.length() - r.computed
		decodes := outstanding == 1 && r.planned > 0
		tokens := s.limits.chunk(outstanding, budget)
		if decodes { // vLLM trims drafts near max_model_len, and not near max_tokens
			tokens = min(1+drafts, s.longest-r.length(), budget)
		} else if tokens == 0 {
			continue
		}
		if r.computed+tokens > r.kv.room && !s.makeRoom(step, r, r.computed+tokens) {
			break
		}
		if decodes {
			s.decode(step, r, tokens)
		} else {
			s.prefill(step, r, tokens)
		}
		budget -= tokens
	}
	return budget
}

// heldBack reports whether a request's next step must wait for the one that it has in a pipeline. An
// async scheduler does not wait for the token, but lets a request decode only once in as many steps as there are stages.
func (s *scheduler) heldBack(r *Request) bool {
	return r.planned > r.Generated && (!s.limits.Async || s.scheduled-r.sampledIn < s.limits.Stages)
}

// budget returns the tokens that the next step may have.
func (s *scheduler) budget() int {
	const leastChunk = 4096
	l := &s.limits
	if !l.PipelineChunks || l.Stages <= 1 || l.TokenBudget <= leastChunk {
		return l.TokenBudget
	}
	decodes, backlog := 0, 0
	for _, r := range s.running {
		switch {
		case r.planned == 0:
			backlog += r.Prompt - r.computed
		case r.planned < r.Output && !s.heldBack(r):
			decodes += 1 + l.Drafts
		}
	}
	for i := 0; i < s.waiting.Len() && backlog < l.Stages*l.TokenBudget; i++ {
		backlog += s.waiting.At(i).length()
	}
	return min(l.TokenBudget, decodes+max(leastChunk, l.BlockSize, backlog/l.Stages))
}

// makeRoom preempts the latest requests until r has room for so many tokens.
// It fails if r itself had to go.
func (s *scheduler) makeRoom(step *Step, r *Request, tokens int) bool {
	for !s.cache.grow(r, tokens) {
		last := s.running[len(s.running)-1]
		s.running = s.running[:len(s.running)-1]
		s.counts.Preemptions++
		step.repeats, step.follows, step.preempted = 0, false, append(step.preempted, last)
		s.cache.release(last)
		if last.planned < last.Output {
			s.waiting.PushFront(last)
		}
		if last == r {
			return false
		}
	}
	return true
}

// admitWaiting starts waiting requests in order, up to the first that does not fit.
func (s *scheduler) admitWaiting(step *Step, budget int) {
	for budget > 0 && s.waiting.Len() > 0 && len(s.running) < s.limits.MaxRequests {
		r := s.waiting.Front()
		cached, fits := s.cache.admit(r, budget)
		if !fits {
			return
		}
		s.running = append(s.running, s.waiting.PopFront())
		r.computed, step.follows = cached, false
		if !r.admitted {
			s.admitFirstTime(step, r)
		}
		tokens := s.limits.chunk(r.length()-r.computed, budget)
		s.cache.grow(r, r.computed+tokens) // admit found room for all of it
		if r.length()-r.computed == 1 && r.planned > 0 {
			s.decode(step, r, 1)
		} else {
			s.prefill(step, r, tokens)
		}
		budget -= tokens
	}
}

func (s *scheduler) admitFirstTime(step *Step, r *Request) {
	r.admitted, step.admitted = true, append(step.admitted, r)
	if r.prefilled {
		r.computed = r.Prompt - 1 // the last token is computed again, for its logits
		return
	}
	r.Cached = r.computed
	s.counts.PromptTokens += r.Prompt
	s.counts.CachedTokens += r.Cached
}

// prefill puts in the step a chunk of a prompt, or of what a preempted request computes again.
func (s *scheduler) prefill(step *Step, r *Request, tokens int) {
	step.Batch = append(step.Batch, model.Request{Context: r.computed, Tokens: tokens, Decoding: r.prefilled && r.computed == r.Prompt-1 && tokens == 1})
	step.Requests = append(step.Requests, r)
	r.decoding = false
	r.computed += tokens
	s.cache.publish(r, r.computed)
	step.repeats = min(step.repeats, max(0, r.length()-r.computed-1)/tokens) // up to the last chunk
	if s.limits.WholeBlocks {                                                // which may be longer than this one
		step.repeats = 0
	}
	if r.computed == r.length() {
		r.planned++
		step.sampled, r.sampledIn = append(step.sampled, r), s.scheduled
		if s.limits.Drafts > 0 {
			r.gains = append(r.gains, 1)
		}
	}
}

// decode puts a request's next token in the step, with any drafts. How many of those will be
// accepted is settled now, so that the next step can be scheduled before this one ends.
func (s *scheduler) decode(step *Step, r *Request, tokens int) {
	step.Batch = append(step.Batch, model.Request{Context: r.computed, Tokens: tokens, Decoding: true})
	step.Requests, step.sampled = append(step.Requests, r), append(step.sampled, r)
	gain := 1
	if s.limits.Drafts > 0 {
		accepted := 0
		for accepted < tokens-1 && s.rng.Float64() < s.chance {
			accepted++
		}
		gain = min(1+accepted, r.Output-r.planned)
		r.gains = append(r.gains, gain)
		s.counts.DraftTokens += tokens - 1
		s.counts.AcceptedTokens += accepted
	}
	r.decoding, r.sampledIn = true, s.scheduled
	r.computed += gain
	r.planned += gain
	step.repeats = min(step.repeats, r.Output-r.planned)
}

// complete ends the current step, and returns the requests that got tokens from it.
func (s *scheduler) complete() []*Request {
	if s.inFlight == 0 {
		return nil
	}
	step := s.current()
	copy(s.steps, s.steps[1:])
	s.steps[len(s.steps)-1] = step
	s.inFlight--
	served := step.sampled[:0]
	for _, r := range step.sampled {
		if r.gone {
			continue
		}
		served = append(served, r)
		r.Generated += r.gain(r.Outputs)
		r.Outputs++
		if r.Finished() {
			s.retire(r)
		}
	}
	return served
}

func (s *scheduler) retire(r *Request) {
	r.gone = true
	i := slices.Index(s.running, r)
	if i >= 0 {
		s.running = slices.Delete(s.running, i, i+1)
		s.cache.release(r)
		if s.cohort != nil && i < s.cohort.span {
			s.cohort.span--
		}
	}
}

// count books steps like the current one, unless the engine is idle.
func (s *scheduler) count(steps int, extrapolated bool) {
	if s.inFlight == 0 {
		return
	}
	s.counts.Steps += steps
	if extrapolated {
		s.counts.Extrapolated += steps
	}
}

// acceptChance returns the chance that a speculative token is accepted if all before it were, which gives the share of them in the limits.
func acceptChance(l Limits) float64 {
	const parts = 1 << 40
	return float64(sort.Search(parts, func(n int) bool {
		mean := 0.0
		for range l.Drafts {
			mean = float64(n) / parts * (1 + mean)
		}
		return mean >= l.Acceptance*float64(l.Drafts)
	})) / parts
}
