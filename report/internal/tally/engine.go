package tally

import (
	"stepcheck/model"
	"stepcheck/model/stats"
)

// KVFull is the share of the KV cache from which it counts as full: the rest is too little for a prompt.
const KVFull = 0.97

// An Engine is one stream of steps. All but Phases, Speed and Waits count unscored steps too.
type Engine struct {
	Number   int
	Phases   [model.NumPhases]stats.Accuracy
	Timeline Timeline
	Latency  Latency
	Speed    Speed
	Waits    Waits

	Seconds                     stats.Sum
	PrefillTokens, DecodeTokens int
	Decodes                     int          // requests, summed over the steps
	Requests                    stats.Sketch // a step
	Queue                       stats.Sketch // a step, where known
	Preemptions                 int          // that the log states

	Drafts, DraftTokens, AcceptedTokens int // of the speculative decodes whose outcome is known

	earlier, last Step // the two latest steps
}

func (e *Engine) add(s *Entry, maxRequests int) {
	totals := &s.Service.Totals
	e.Seconds.Add(s.Actual)
	e.PrefillTokens += totals.PrefillTokens
	e.DecodeTokens += totals.DecodeTokens
	e.Decodes += totals.Decodes
	e.Preemptions += s.Preemptions
	e.Drafts += s.Service.Drafts
	e.DraftTokens += s.Service.DraftTokens
	e.AcceptedTokens += s.Service.AcceptedTokens
	e.Requests.Add(float64(s.Requests), 1)
	if s.Queue.Known {
		e.Queue.Add(float64(s.Queue.Value), 1)
	}
	e.Latency.addStep(s)
	e.Timeline.window(&s.Step).add(s, maxRequests)
	if s.Projected > 0 {
		e.Speed.add(s)
		e.Waits.add(s)
	}
	e.earlier, e.last = e.last, s.Step
}

func (w *Window) add(s *Entry, maxRequests int) {
	w.Steps++
	w.Seconds += s.Actual
	w.Requests += s.Requests
	w.Last, w.End = s.Source, s.Service.End
	w.Peak.merge(Peak{Tokens: s.Tokens, Steps: 1, Seconds: s.Actual, prefillTokens: s.Service.Totals.PrefillTokens})
	w.addPressure(s, maxRequests)
	for _, itl := range s.Service.ITLs {
		w.ITLs += itl.Count
		w.ITLSeconds += itl.Seconds * float64(itl.Count)
		w.LongestITL = max(w.LongestITL, itl.Seconds)
	}
	if s.Logged.Known {
		w.Wall.Merge(Wall{Known: true, From: s.Logged.Value, To: s.Logged.Value + s.Actual})
	}
	if s.Projected > 0 {
		w.Scored.add(&s.Step)
	}
}

// addPressure counts the signs that the engine had more work than it could take.
func (w *Window) addPressure(s *Entry, maxRequests int) {
	if s.Queue.Known {
		w.QueueSteps++
		w.Queue += s.Queue.Value
	}
	atLimit := maxRequests > 0 && s.Requests >= maxRequests
	if atLimit {
		w.AtLimit += s.Actual
	}
	if atLimit || s.Queue.Or(0) > 0 {
		w.Queued += s.Actual
	}
	if s.KVUsage.Or(0) >= KVFull {
		w.KVFull += s.Actual
	}
}
