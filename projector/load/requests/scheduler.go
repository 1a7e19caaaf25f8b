package requests

import (
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// evidenceSteps is how many steps must stop at a value for it to count as a limit.
const evidenceSteps = 3

// A Scheduler is what a log's steps show of the server's limits.
type Scheduler struct {
	Steps  int
	Drafts struct{ Count, Proposed, Accepted int } // of speculative decodes, and their tokens

	tokens, requests maximum
	held             int        // steps that left requests waiting although the budget had room
	heldAtMost       int        // of those, the ones with the most requests seen so far
	peak             model.Step // that held the most KV
	peakKV           int
	peakPrefixes     []int
	ends             map[int]float64
	pauses           int
	pausedS          float64
}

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
	totals := step.Batch.Totals()
	s.Steps++
	kv := totals.Context() + totals.Tokens()
	if kv > s.peakKV {
		s.peakKV, s.peak, s.peakPrefixes = kv, step.Clone(), nil
	}
	s.Drafts.Count += tracked.Drafts
	s.Drafts.Proposed += tracked.DraftTokens
	s.Drafts.Accepted += tracked.AcceptedTokens
	s.tokens.add(totals.Tokens())
	if totals.Requests() > s.requests.value {
		s.heldAtMost = 0
	}
	s.requests.add(totals.Requests())
	if step.Queue.Or(0) > 0 && totals.Tokens() < s.tokens.value {
		s.held++
		if totals.Requests() == s.requests.value {
			s.heldAtMost++
		}
	}
	s.addPause(step.Engine, tracked)
}

// addPause notes the time between two steps, if requests waited through it for a token.
func (s *Scheduler) addPause(engine int, tracked *Step) {
	if s.ends == nil {
		s.ends = map[int]float64{}
	}
	end, ran := s.ends[engine]
	if ran && len(tracked.ITLs) > 0 {
		s.pauses++
		s.pausedS += tracked.Start - end
	}
	s.ends[engine] = tracked.End
}

// ended notes a request's cached prefix, if it was in the largest batch.
func (s *Scheduler) ended(r *Request) {
	if slices.Contains(s.peak.IDs, r.ID) {
		s.peakPrefixes = append(s.peakPrefixes, r.Cached)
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

// Engines returns how many engines ran steps.
func (s *Scheduler) Engines() int { return len(s.ends) }

// PauseS returns the mean time between two steps of a busy engine, which the log's clock leaves out.
func (s *Scheduler) PauseS() float64 { return max(s.pausedS/float64(max(s.pauses, 1)), 0) }

// LargestStep returns the most tokens in a step, and whether they came often enough to be the token budget.
func (s *Scheduler) LargestStep() (tokens int, isBudget bool) {
	return s.tokens.value, s.tokens.times >= evidenceSteps && s.tokens.value > s.requests.value
}

// LargestBatch returns the most requests in a step, and whether that number is what kept others waiting.
func (s *Scheduler) LargestBatch() (requests int, isLimit bool) {
	return s.requests.value, s.heldAtMost >= evidenceSteps && 2*s.heldAtMost > s.held
}

// Held reports whether requests often waited while the token budget had room.
func (s *Scheduler) Held() bool { return s.held >= evidenceSteps && 100*s.held > s.Steps }
