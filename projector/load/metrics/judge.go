package metrics

import (
	"fmt"
	"slices"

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

// oddities counts the requests that a warning may be about.
type oddities struct {
	held, untimed, uncounted int
	events, tokens           int // of the streams whose server does not count each event's
	prompts, outputs         mismatch
}

func (o *oddities) add(r *Request) {
	if r.Held > 0 {
		o.held++
	}
	if r.Cause != "" {
		return
	}
	if r.untimed() {
		o.untimed++
	}
	if r.TPOT.Known && !r.firstCounted {
		o.events, o.tokens = o.events+r.EventCount, o.tokens+r.OutputTokens.Value
	}
	if r.PromptTokens.Known && r.AskedPrompt > 0 && r.Turn <= 1 { // a reply may have another length as history
		o.prompts.add(r.AskedPrompt, r.PromptTokens.Value, 1+promptTolerance*float64(r.AskedPrompt))
	}
	if r.OutputTokens.Known {
		o.outputs.add(r.AskedOutput, r.OutputTokens.Value, 0)
	} else {
		o.uncounted++
	}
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

// judgeRuns looks for runs that are not whole, or that the first one's header does not describe.
func (s *Summary) judgeRuns(parts []*part, overlap bool) {
	s.Warnings.AddIf(s.Ending.Interrupted && s.Interrupted == 0, "interrupted", "the run was interrupted")
	s.Warnings.AddIf(s.Ending.Interrupted && s.Interrupted > 0, "interrupted",
		"the run was interrupted; the figures leave out %s still in flight, so latency and throughput read low", requests(s.Interrupted))
	s.Warnings.AddIf(slices.ContainsFunc(parts, func(p *part) bool { return p.end == nil }), "unfinished",
		"the records stop without an end line, as when a run is killed; requests then in flight are missing")
	differ := func(of func(record.Header) any) bool {
		return slices.ContainsFunc(parts, func(p *part) bool { return of(p.header) != of(parts[0].header) })
	}
	s.Warnings.AddIf(differ(func(h record.Header) any { return [...]any{h.Model, h.Backend, h.Simulated} }), "unlike",
		"the merged runs differ in model or backend, or only some are simulated")
	s.Warnings.AddIf(differ(func(h record.Header) any {
		t := h.Traffic
		if overlap { // these are added up
			t.Rate, t.RampTo, t.Concurrency = 0, 0, 0
		}
		return [...]any{t.Arrival, t.Rate, t.RampTo, t.Concurrency, t.Speed, t.PromptTokens, t.OutputTokens}
	}), "unlike", "the merged runs differ in arrivals or lengths, and are described as the first one")
	t := parts[0].header.Traffic
	s.Warnings.AddIf(len(parts) > 1 && (t.Rate > 0 || t.Arrival == "trace") && !differ(func(h record.Header) any { return h.Traffic }), "same_arrivals",
		"the merged runs have the same seed, so their arrivals and lengths are identical and not independent; give each client its own --seed")
}

// judgeClient looks for sends that were late, and for replies whose events do not show when the tokens were made.
func (s *Summary) judgeClient(o oddities) {
	lag := s.Lag.Percentile(99)
	s.Warnings.AddIf(lag > lagLimitMS && (s.Completed == 0 || lag > lagLimitShare*s.E2EL.Percentile(50)), "behind",
		"the client fell behind its schedule: 1 request in 100 was sent %.0f ms late or more; see the latencies from the scheduled time", lag)
	s.Warnings.AddIf(float64(o.held) > heldLimitShare*float64(s.Count()), "held",
		"the concurrency cap kept %s behind the schedule, so the server saw less load than was asked for; see the latencies from the scheduled time", requests(o.held))
	s.Warnings.AddIf(s.Ending.Unsent > 0, "unsent", "the time was up with %s due but not sent", requests(s.Ending.Unsent))
	s.Warnings.AddIf(s.Ending.ClientCPU > busyClientPct, "busy",
		"the client used %.0f%% of its cores, so it may have been the bottleneck", s.Ending.ClientCPU)
	s.Warnings.AddIf(s.ITL.Percentile(50) == 0, "bunched",
		"most events came at the same instant as the one before, so TTFT reads high and ITL low; a proxy may be buffering the stream, or the client is short of CPU")
	s.Warnings.AddIf(o.untimed > 0 && s.Options.Objective.TPOT > 0, "untimed",
		"the SLO counts against %s whose TPOT is unknown, for want of a stream or a token count", requests(o.untimed))
	s.Warnings.AddIf(float64(o.tokens) > coalescedLimit*float64(o.events), "coalesced",
		"%s carried %s, and the server did not count each event's; TPOT takes the first event for one token, so it reads low if that held more, and ITL is the gap between events",
		human.Plural(o.events, "event"), human.Plural(o.tokens, "token"))
}

// judgeWorkload looks for requests that were not those asked for.
func (s *Summary) judgeWorkload(o oddities) {
	e, limit := s.Ending, s.Header.Traffic.MaxLength
	s.Warnings.AddIf(e.Clipped > 0, "clipped", "clipped %s to the model's limit of %d tokens", requests(e.Clipped), limit)
	s.Warnings.AddIf(e.Skipped > 0, "skipped", "skipped %s over the model's limit of %d tokens", requests(e.Skipped), limit)
	s.Warnings.AddIf(e.Empty > 0, "empty", "left out %s of the trace with no prompt or no output", requests(e.Empty))
	s.Warnings.AddIf(e.Repeated > 0, "repeated", "the prompts ran out, so %s repeated one and may have hit the prefix cache", requests(e.Repeated))
	t := s.Header.Traffic
	s.Warnings.AddIf(t.Arrival == "trace" && t.Seconds == 0 && s.Runs == 1 && !e.Interrupted && s.Count()+e.Skipped+e.Abandoned < t.Requests,
		"short", "only %d of the %s asked for were sent", s.Count(), requests(t.Requests))
	s.Warnings.AddIf(s.Ending.Abandoned > 0, "abandoned",
		"a failed turn ends its conversation, so %s did not get sent", human.Plural(s.Ending.Abandoned, "later turn"))
	s.Warnings.AddIf(len(s.ByTurn) > 1 && !s.CachedTokens.Known, "no_cached_tokens",
		"the server told of no cached tokens; vLLM does with --enable-prompt-tokens-details, and SGLang with --enable-cache-report")
	s.Warnings.AddIf(len(s.ByTurn) == 1 && s.Header.Traffic.Turns != "1" && s.Completed > 1, "single_turn",
		"no conversation got to its second turn; the prompts may have only one, or the run or the model's limit is too short")
	hint := ""
	if s.Header.FreeLength && o.outputs.got < o.outputs.asked {
		hint = "; the server was free to stop at an end of sequence"
	}
	s.Warnings.AddIf(o.prompts.count > 0, "prompt_length", "the prompt's length differs from that asked for in %s", o.prompts)
	s.Warnings.AddIf(o.outputs.count > 0, "output_length", "the output's length differs from that asked for in %s%s", o.outputs, hint)
	s.Warnings.AddIf(o.uncounted > 0, "uncounted",
		"the server gave no token count for %s, so figures that need one are missing; --tokenizer would count them", requests(o.uncounted))
	cached, input := s.CachedTokens.Value, float64(s.InputTokens.Value)
	s.Warnings.AddIf(!s.Header.Traffic.Shared && float64(cached-templateTokens*int64(s.Completed)) > cachedLimit*input && input > 0, "cached",
		"%.0f%% of the prompt tokens came from the prefix cache, though no prompts were meant to be shared", 100*float64(cached)/input)
	s.Warnings.AddIf(s.Stride > 1, "sampled", "of so many requests the plots show one in %d, and there is no requests.csv and no peak in flight", s.Stride)
}

func requests(n int) string { return human.Plural(n, "request") }
