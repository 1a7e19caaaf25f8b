package study

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/requests"
	"stepcheck/projector/scenario"
)

func (s *Source) notef(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

// inferSettings fills in, from the log's steps, the limits that nothing states, and says so.
func (s *Source) inferSettings(given model.Spec) {
	s.inferBudget()
	s.inferSequenceLimit()
	if given.BlocksOverride == 0 && given.MemoryShare == 0 {
		s.inferCache()
	}
	s.inferSpeculation()
	s.noteTraffic()
	s.inferEngines()
}

// inferEngines makes the log's engines and the deployment's agree.
func (s *Source) inferEngines() {
	inLog, dp := s.Traffic.Scheduler.Engines(), cmp.Or(s.Settings.DP, 1)
	switch stated := dp * cmp.Or(s.Settings.Replicas, 1); {
	case inLog > stated && s.Settings.Replicas == 0:
		s.Settings.Replicas = (inLog + dp - 1) / dp
		s.notef("The log has %d engines, which are taken to be %s behind one router.", inLog, human.Plural(s.Settings.Replicas, "replica"))
	case inLog < stated && stated%inLog == 0:
		s.Traffic.Requests = lo.FlatMap(s.Traffic.Requests, func(r requests.Logged, _ int) []requests.Logged {
			return slices.Repeat([]requests.Logged{r}, stated/inLog)
		})
		s.notef("The log has %d of the %d engines, and the others are taken to get the same requests. The measured throughput and steps are those of the log alone.", inLog, stated)
	}
}

func (s *Source) inferBudget() {
	tokens, isBudget := s.Traffic.Scheduler.LargestStep()
	switch {
	case s.Settings.TokenBudget != 0:
	case isBudget:
		s.Settings.TokenBudget = tokens
		s.notef("The token budget is taken to be %s, where the steps stop; --max-num-batched-tokens states it.", human.Count(tokens))
	default:
		s.Settings.TokenBudget = max(tokens, scenario.WithBudgets(s.spec).TokenBudget)
		s.notef("No step shows the token budget, so it is taken to be %s; --max-num-batched-tokens states it.", human.Count(s.Settings.TokenBudget))
	}
}

func (s *Source) inferSequenceLimit() {
	most, isLimit := s.Traffic.Scheduler.LargestBatch()
	switch {
	case s.Settings.MaxRequests != 0:
	case isLimit:
		s.Settings.MaxRequests = most
		s.notef("The sequence limit is taken to be %d, at which requests had to wait; --max-num-seqs states it.", most)
	case most > scenario.WithBudgets(s.Settings.Over(s.spec)).MaxRequests:
		s.Settings.MaxRequests = most
	}
}

// inferSpeculation takes the drafts' acceptance from the steps, and their length too if nothing states it.
func (s *Source) inferSpeculation() {
	drafts, speculation := s.Traffic.Scheduler.Drafts, &s.Settings
	if drafts.Accepted == 0 || speculation.Acceptance != 0 {
		return
	}
	if !speculation.SpeculativeTokens.Known {
		speculation.SpeculativeTokens = model.Some((drafts.Proposed + drafts.Count - 1) / drafts.Count)
		speculation.SpeculativeMethod = "ngram" // which adds no time, since a drafter's is already in the steps
	}
	speculation.Acceptance = min(float64(drafts.Accepted)/float64(drafts.Count*max(speculation.SpeculativeTokens.Value, 1)), 1)
	s.notef("Of %d speculative tokens a step, %s are accepted, as the steps show.", speculation.SpeculativeTokens.Value, human.Percent(100*speculation.Acceptance))
}

// inferCache takes the size that the log states. Failing that, a cache that ran full is as large as its peak.
func (s *Source) inferCache() {
	scheduler := &s.Traffic.Scheduler
	_, sequenceLimited := scheduler.LargestBatch()
	ranFull := s.Traffic.Preemptions > 0 || scheduler.Held() && !sequenceLimited
	s.Settings.BlocksOverride = s.spec.NumGPUBlocks
	if !ranFull || s.spec.NumGPUBlocks != 0 {
		return
	}
	s.Settings.BlocksOverride = scheduler.PeakBlocks(cmp.Or(s.Settings.BlockSize, 16))
	s.notef("The KV cache ran full, so it is taken to hold its peak of %s blocks; --num-gpu-blocks-override states its size.", human.Count(s.Settings.BlocksOverride))
}

func (s *Source) noteTraffic() {
	t := s.Traffic
	if !t.Timed {
		s.notef("The log has no wall time, so idle time between requests is lost, and a target may look more loaded than it would be.")
	}
	if t.ArrivalFrom == requests.FirstStep {
		s.notef("The log shows no queue, so each request is taken to arrive at its first step. If requests waited, their real TTFT was longer; the recorder logs arrivals.")
	}
	var atStart, atEnd int
	for _, r := range t.Requests {
		atStart += lo.Ternary(r.CutAtStart, 1, 0)
		atEnd += lo.Ternary(r.CutAtEnd && !r.CutAtStart, 1, 0)
	}
	if atStart+atEnd > 0 {
		s.notef("The log cuts off %s at its start and %d at its end. They are served as far as it shows them, and are in no figure.", human.Plural(atStart, "request"), atEnd)
	}
	if t.Waiting > 0 {
		s.notef("Left out, since the log ends before their lengths show: %s still in the queue.", human.Plural(t.Waiting, "request"))
	}
}
