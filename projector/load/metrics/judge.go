package metrics

import (
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
)

const (
	// A run is behind its schedule if the 99th percentile of the send lag is over both.
	lagLimitMS    = 10
	lagLimitShare = 0.01 // of the median latency

	busyClientPct   = 80
	cachedLimit     = 0.05 // of the prompt tokens, where none were meant to be shared
	templateTokens  = 64   // what a chat template may have in the cache for every prompt
	coalescedLimit  = 1.1  // tokens an event; a character may take several tokens
	heldLimitShare  = 0.01 // of the requests
	promptTolerance = 0.01 // and one token, for a start token
)

// judge looks for what would make the figures mean something else than they seem to.
func judge(s *Summary, parts []*part, overlap bool) []model.Warning {
	var j judgement
	j.ending(s, parts)
	j.merge(parts, overlap)
	j.schedule(s)
	j.streams(s)
	j.coalescing(s)
	j.workload(s)
	j.conversations(s)
	j.lengths(s)
	j.cache(s)
	return j
}

type judgement []model.Warning

func (j *judgement) warnIf(condition bool, kind, format string, args ...any) {
	if condition {
		*j = append(*j, model.Warning{Kind: kind, Message: fmt.Sprintf(format, args...)})
	}
}

func (j *judgement) ending(s *Summary, parts []*part) {
	j.warnIf(s.Ending.Interrupted, "interrupted",
		"the run was interrupted; the figures leave out %s still in flight, so latency and throughput read low", requests(s.Interrupted))
	j.warnIf(slices.ContainsFunc(parts, func(p *part) bool { return p.end == nil }), "unfinished",
		"the records stop without an end line, as when a run is killed; requests then in flight are missing")
}

// merge looks for runs that the first one's header does not describe.
func (j *judgement) merge(parts []*part, overlap bool) {
	differ := func(of func(record.Header) any) bool {
		return slices.ContainsFunc(parts, func(p *part) bool { return of(p.header) != of(parts[0].header) })
	}
	j.warnIf(differ(func(h record.Header) any { return [...]any{h.Model, h.Backend, h.Simulated} }), "unlike",
		"the merged runs differ in model or backend, or only some are simulated")
	j.warnIf(differ(func(h record.Header) any {
		t := h.Traffic
		if overlap { // these are added up
			t.Rate, t.RampTo, t.Concurrency = 0, 0, 0
		}
		return [...]any{t.Arrival, t.Rate, t.RampTo, t.Concurrency, t.Speed, t.PromptTokens, t.OutputTokens}
	}), "unlike", "the merged runs differ in arrivals or lengths, and are described as the first one")
	t := parts[0].header.Traffic
	j.warnIf(len(parts) > 1 && (t.Rate > 0 || t.Arrival == "trace") && !differ(func(h record.Header) any { return h.Traffic }), "same_arrivals",
		"the merged runs have the same seed, so their arrivals and lengths are identical and not independent; give each client its own --seed")
}

// streams looks for replies whose events do not show when the tokens were made.
func (j *judgement) streams(s *Summary) {
	j.warnIf(s.ITL.Percentile(50) == 0, "bunched",
		"most events came at the same instant as the one before, so TTFT reads high and ITL low; a proxy may be buffering the stream, or the client is short of CPU")
	untimed := lo.CountBy(s.Requests, func(r Request) bool { return r.Cause == "" && r.untimed() })
	j.warnIf(untimed > 0 && s.Options.Objective.TPOT > 0, "untimed",
		"the SLO counts against %s whose TPOT is unknown, for want of a stream or a token count", requests(untimed))
}

// coalescing looks for streams with several tokens in an event, where the server does not say how many.
func (j *judgement) coalescing(s *Summary) {
	events, tokens := 0, 0
	for r := range s.succeeded {
		if r.TPOT.Known && !r.firstCounted {
			events, tokens = events+r.EventCount, tokens+r.OutputTokens.Value
		}
	}
	j.warnIf(float64(tokens) > coalescedLimit*float64(events), "coalesced",
		"%s carried %s, and the server did not count each event's; TPOT takes the first event for one token, so it reads low if that held more, and ITL is the gap between events",
		human.Plural(events, "event"), human.Plural(tokens, "token"))
}

func (j *judgement) conversations(s *Summary) {
	j.warnIf(s.Ending.Abandoned > 0, "abandoned",
		"a failed turn ends its conversation, so %s did not get sent", human.Plural(s.Ending.Abandoned, "later turn"))
	j.warnIf(len(s.ByTurn) > 1 && !s.CachedTokens.Known, "no_cached_tokens",
		"the server told of no cached tokens; vLLM does with --enable-prompt-tokens-details, and SGLang with --enable-cache-report")
	j.warnIf(len(s.ByTurn) == 1 && s.Header.Traffic.Turns != "1" && s.Completed > 1, "single_turn",
		"no conversation got to its second turn; the prompts may have only one, or the run or the model's limit is too short")
}

func (j *judgement) schedule(s *Summary) {
	lag := s.Lag.Percentile(99)
	j.warnIf(lag > lagLimitMS && (s.Completed == 0 || lag > lagLimitShare*s.E2EL.Percentile(50)), "behind",
		"the client fell behind its schedule: 1 request in 100 was sent %.0f ms late or more; see the latencies from the scheduled time", lag)
	held := lo.CountBy(s.Requests, func(r Request) bool { return r.Held > 0 })
	j.warnIf(float64(held) > heldLimitShare*float64(len(s.Requests)), "held",
		"the concurrency cap kept %s behind the schedule, so the server saw less load than was asked for; see the latencies from the scheduled time", requests(held))
	j.warnIf(s.Ending.Unsent > 0, "unsent", "the time was up with %s due but not sent", requests(s.Ending.Unsent))
	j.warnIf(s.Ending.ClientCPU > busyClientPct, "busy",
		"the client used %.0f%% of its cores, so it may have been the bottleneck", s.Ending.ClientCPU)
}

func (j *judgement) workload(s *Summary) {
	e, limit := s.Ending, s.Header.Traffic.MaxLength
	j.warnIf(e.Clipped > 0, "clipped", "clipped %s to the model's limit of %d tokens", requests(e.Clipped), limit)
	j.warnIf(e.Skipped > 0, "skipped", "skipped %s over the model's limit of %d tokens", requests(e.Skipped), limit)
	j.warnIf(e.Empty > 0, "empty", "left out %s of the trace with no prompt or no output", requests(e.Empty))
	j.warnIf(e.Repeated > 0, "repeated", "the prompts ran out, so %s repeated one and may have hit the prefix cache", requests(e.Repeated))
	t := s.Header.Traffic
	j.warnIf(t.Arrival == "trace" && t.Seconds == 0 && s.Runs == 1 && !e.Interrupted && len(s.Requests)+e.Skipped+e.Abandoned < t.Requests,
		"short", "only %d of the %s asked for were sent", len(s.Requests), requests(t.Requests))
}

// A mismatch sums the lengths of requests that differ from those asked for.
type mismatch struct{ count, asked, got int }

func (m *mismatch) add(asked, got int, tolerance float64) {
	if float64(max(asked-got, got-asked)) > tolerance {
		m.count, m.asked, m.got = m.count+1, m.asked+asked, m.got+got
	}
}

func (m mismatch) String() string {
	return fmt.Sprintf("%s: on average %.1f tokens, not %.1f",
		requests(m.count), float64(m.got)/float64(m.count), float64(m.asked)/float64(m.count))
}

func (j *judgement) lengths(s *Summary) {
	var prompts, outputs mismatch
	uncounted := 0
	for r := range s.succeeded {
		if r.PromptTokens.Known && r.AskedPrompt > 0 && r.Turn <= 1 { // a reply may have another length as history
			prompts.add(r.AskedPrompt, r.PromptTokens.Value, 1+promptTolerance*float64(r.AskedPrompt))
		}
		if r.OutputTokens.Known {
			outputs.add(r.AskedOutput, r.OutputTokens.Value, 0)
		} else {
			uncounted++
		}
	}
	hint := ""
	if s.Header.FreeLength && outputs.got < outputs.asked {
		hint = "; the server was free to stop at an end of sequence"
	}
	j.warnIf(prompts.count > 0, "prompt_length", "the prompt's length differs from that asked for in %s", prompts)
	j.warnIf(outputs.count > 0, "output_length", "the output's length differs from that asked for in %s%s", outputs, hint)
	j.warnIf(uncounted > 0, "uncounted",
		"the server gave no token count for %s, so figures that need one are missing; --tokenizer would count them", requests(uncounted))
}

func (j *judgement) cache(s *Summary) {
	cached, input := s.CachedTokens.Value, float64(s.InputTokens.Value)
	j.warnIf(!s.Header.Traffic.Shared && float64(cached-templateTokens*int64(s.Completed)) > cachedLimit*input && input > 0, "cached",
		"%.0f%% of the prompt tokens came from the prefix cache, though no prompts were meant to be shared", 100*float64(cached)/input)
}

func requests(n int) string { return human.Plural(n, "request") }
