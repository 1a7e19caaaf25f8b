package scenario

// What a log's steps show of the settings that nothing states.

import (
	"cmp"
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/requests"
)

func (s *Source) notef(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

// infer fills in the Spec, and says so in the Notes.
func (s *Source) infer() error {
	s.inferLimits()
	s.inferCache()
	s.inferSpeculation()
	s.noteTraffic()
	s.inferEngines()
	server, err := s.Open(Target{}, ignore) // serving the source gives them
	if IsNoRoom(err) {                      // which serving it reports too
		return nil
	} else if err != nil {
		return err
	}
	s.kvTokens = float64(server.KVTokens)
	if s.windows == nil {
		s.inferClient()
	}
	return server.Close()
}

func (s *Source) inferLimits() {
	switch tokens, isBudget := s.Traffic.Scheduler.LargestStep(); {
	case s.Spec.TokenBudget != 0:
	case isBudget:
		s.Spec.TokenBudget = tokens
		s.notef("The token budget is taken to be %s, where the steps stop; --max-num-batched-tokens states it.", human.Count(tokens))
	default:
		s.Spec.TokenBudget = max(tokens, s.Spec.WithDefaults().TokenBudget)
		s.notef("No step shows the token budget, so it is taken to be %s; --max-num-batched-tokens states it.", human.Count(s.Spec.TokenBudget))
	}
	switch most, isLimit := s.Traffic.Scheduler.LargestBatch(); {
	case s.Spec.MaxRequests != 0:
	case isLimit:
		s.Spec.MaxRequests = most
		s.notef("The sequence limit is taken to be %d, at which requests had to wait; --max-num-seqs states it.", most)
	case most > s.Spec.WithDefaults().MaxRequests:
		s.Spec.MaxRequests = most
	}
	s.Longest = lo.Max(lo.Map(s.Traffic.Requests, func(r requests.Logged, _ int) int { return r.Prompt + r.Output }))
	if s.Spec.MaxModelLen == 0 && s.Longest > s.maxLength() {
		s.Spec.MaxModelLen = s.Longest
	}
}

// maxLength returns the most tokens that the source takes in a request.
func (s *Source) maxLength() int {
	if s.deployment == nil {
		return cmp.Or(s.Spec.MaxModelLen, math.MaxInt32)
	}
	return cmp.Or(s.Spec.MaxModelLen, s.deployment.Model.MaxLength(), math.MaxInt32)
}

// inferClient finds a closed loop, whose arrivals would follow a target's replies.
func (s *Source) inferClient() {
	all, running := s.Traffic.Requests, 0
	if s.Traffic.ArrivalFrom == requests.FirstStep {
		running = s.Traffic.Scheduler.Peak().Requests
	}
	s.concurrency = load.ClosedLoop(load.Options{}.WithRequests("", all).Rows, running)
	if running > 0 && (running >= cmp.Or(s.Spec.MaxRequests, running) || 2*lo.CountBy(all, s.metFullEngine) > len(all)) { // a queue would look the same
		s.concurrency, s.mayBeClosed = 0, s.concurrency
	}
	if s.concurrency > 0 {
		s.notef("The client kept %s in flight, and does so on each target; load= multiplies that.", human.Plural(s.concurrency, "request"))
	}
}

// inferCache takes a cache that ran full to be as large as its peak.
func (s *Source) inferCache() {
	scheduler := &s.Traffic.Scheduler
	_, sequenceLimited := scheduler.LargestBatch()
	ranFull := s.Traffic.Preemptions > 0 || scheduler.Held() && !sequenceLimited
	if ranFull && s.Spec.NumGPUBlocks+s.Spec.BlocksOverride == 0 {
		s.Spec.NumGPUBlocks = scheduler.PeakBlocks(cmp.Or(s.Spec.BlockSize, defaultBlockSize))
		s.notef("The KV cache ran full, so it is taken to hold its peak of %s blocks; --num-gpu-blocks-override states its size.", human.Count(s.Spec.NumGPUBlocks))
	}
}

// inferSpeculation takes the drafts' acceptance from the steps, and their length too if nothing states it.
func (s *Source) inferSpeculation() {
	drafts, spec := s.Traffic.Scheduler.Drafts, &s.Spec
	if drafts.Accepted == 0 || spec.Acceptance != 0 {
		return
	}
	if spec.SpeculativeTokens.Value == 0 {
		spec.SpeculativeTokens = model.Some((drafts.Proposed + drafts.Count - 1) / drafts.Count)
		spec.SpeculativeMethod = "ngram" // which adds no time, since a drafter's is already in the steps
	}
	spec.Acceptance = min(float64(drafts.Accepted)/float64(drafts.Count*spec.SpeculativeTokens.Value), 1)
	s.notef("Of %d speculative tokens a step, %s are accepted, as the steps show.", spec.SpeculativeTokens.Value, human.Percent(100*spec.Acceptance))
}

// inferEngines makes the log's engines and the deployment's agree.
func (s *Source) inferEngines() {
	inLog, dp := s.Traffic.Scheduler.Engines(), cmp.Or(s.Spec.DP, 1)
	if s.windows != nil {
		inLog = s.windows.engines()
	}
	switch stated := dp * cmp.Or(s.Spec.Replicas, 1); {
	case inLog > stated && s.Spec.Replicas == 0:
		s.Spec.Replicas = (inLog + dp - 1) / dp
		s.notef("The log has %d engines, which are taken to be %s behind one router.", inLog, human.Plural(s.Spec.Replicas, "replica"))
	case inLog < stated && stated%inLog == 0:
		s.copies = stated / inLog
		s.Traffic.Repeat(s.copies)
		s.notef("The log has %d of the %d engines, and the others are taken to get the same requests. The measured throughput and steps are those of the log alone.", inLog, stated)
	}
}

func (s *Source) noteTraffic() {
	t := s.Traffic
	cut := lo.CountBy(t.Requests, func(r requests.Logged) bool { return r.CutAtStart || r.CutAtEnd })
	if cut > 0 {
		s.notef("In no figure, but served as far as the log shows: %s that its ends may cut off.", human.Plural(cut, "request"))
	}
	if t.Waiting > 0 {
		s.notef("Left out, since the log ends before their lengths show: %s still in the queue.", human.Plural(t.Waiting, "request"))
	}
}
