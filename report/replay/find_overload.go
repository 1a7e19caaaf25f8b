package replay

import (
	"fmt"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/requests"
)

const (
	tickSeconds  = 0.5 // of step time, which is judged as one
	fullShare    = 0.9 // of a tick's time: at the budget, or with requests waiting
	longStretch  = 10  // seconds, or half of a shorter run
	stretchSteps = 20  // or slowSteps, if those alone last a longStretch
	slowSteps    = 5
	leastShare   = 0.1 // of the run, in long stretches
	leastGain    = 0.1 // from a larger budget, for it to be advised
)

// overloads follows the stretches in which an engine may have had more work than it could take.
type overloads struct {
	Queued  stretches // with requests waiting
	Full    stretches // with those, or with steps of Largest
	Largest int       // tokens in a step; whether that is the budget shows only at the end
	tick    period
}

func (o *overloads) add(s *entry, maxRequests int) {
	o.tick.addLoad(s, maxRequests)
	if o.tick.Seconds >= tickSeconds {
		o.endTick()
	}
}

func (o *overloads) endTick() {
	t := &o.tick
	if t.Peak.Tokens > o.Largest {
		o.Largest, o.Full = t.Peak.Tokens, o.Queued
	}
	o.Queued.add(t, t.Queued)
	o.Full.add(t, max(t.Queued, t.Full(o.Largest).Seconds))
	*t = period{}
}

func (o *overloads) close() {
	if o.tick.Steps > 0 {
		o.endTick()
	}
	o.Queued.end()
	o.Full.end()
}

// stretches are runs of full ticks.
type stretches struct {
	Count   int    // of the long ones
	Sum     period // likewise
	Longest period // even if none is long
	open    period
}

func (all *stretches) add(tick *period, fullSeconds float64) {
	if fullSeconds >= fullShare*tick.Seconds {
		all.open.Merge(tick)
	} else {
		all.end()
	}
}

func (all *stretches) end() {
	long := all.open.Seconds >= longStretch && all.open.Steps >= slowSteps
	if long {
		all.Sum.Merge(&all.open)
		all.Count++
	}
	if (long || all.open.Steps >= stretchSteps) && all.open.Seconds > all.Longest.Seconds {
		all.Longest = all.open
	}
	all.open = period{}
}

// saturated finds long stretches in which the engine had more work than a step can hold.
func saturated(r inquiry, e *engine, kvFull bool) []Finding {
	if r.options.Scattered {
		return nil // the steps that would break a stretch may be the ones left out
	}
	whole, found := e.Timeline.Whole(), e.Overloads.Queued
	if e.Overloads.Largest == r.Budget {
		found = e.Overloads.Full
	}
	if found.Count == 0 && 2*found.Longest.Seconds >= whole.Seconds {
		found.Sum = found.Longest
	}
	full := found.Sum
	if full.Seconds < leastShare*whole.Seconds && found.Longest.Seconds < longTime {
		return nil
	}
	if found.Longest.Seconds < leastShare*whole.Seconds && whole.Seconds > longRun {
		r = r.about(found.Longest)
	}
	cause, advice := limitOf(r, full, kvFull)
	return []Finding{{
		Kind:    "saturated",
		Seconds: full.Seconds,
		Message: fmt.Sprintf("The server was overloaded: it %s for %s, with %s requests a step.%s",
			cause, partOfRun(full.Seconds, whole.Seconds), human.Number(full.MeanRequests()), r.cachingOff()),
		Evidence: r.saturationEvidence(whole, found),
		At:       []Moment{found.Longest.First, found.Longest.Last},
		Advice:   advice,
	}}
}

// limitOf names the limit that held the engine back, and says what would lift it.
func limitOf(r inquiry, full period, kvFull bool) (cause, advice string) {
	cause, advice = "had requests waiting", " Check --max-num-seqs, the token budget and the KV cache's size."
	targets := []string{"load=0.8x", "replicas=2"}
	most := r.options.Run.Spec.MaxRequests
	switch {
	case 2*full.AtLimit >= full.Seconds:
		cause, advice = "ran at its limit of "+human.Plural(most, "request"), " Raising --max-num-seqs would let more run, and lengthen ITL."
		targets = append(targets, fmt.Sprintf("max-num-seqs=%d", 2*most))
	case full.Full(r.Budget).Seconds >= fullShare*full.Queued:
		cause, advice = fmt.Sprintf("ran at its budget of %s tokens a step", human.Count(r.Budget)), " A larger token budget would gain little: the steps are already mostly prefill."
		gain := r.gainFromDoubling(full.Full(r.Budget))
		if gain >= leastGain {
			advice = fmt.Sprintf(" Twice the token budget could add at most %s to its capacity, and would lengthen ITL.", percent(gain))
			targets = append(targets, fmt.Sprintf("max-num-batched-tokens=%d", 2*r.Budget))
		}
	}
	if kvFull {
		advice, targets = " The KV cache is what limits the batch.", targets[:2]
	}
	advice = "Latency here comes from the load, not from slow steps. Lower the rate or add a replica." + advice
	if 2*r.Requests.Arrivals[string(requests.FirstStep)] > r.Requests.Count {
		return cause, advice + " The log does not show how long requests waited, so it cannot tell what a change would gain; the recorder's log can."
	}
	return cause, r.tryCachingFirst(advice, targets...)
}

// gainFromDoubling bounds what twice the budget could add to the capacity. It would halve the number of
// steps, and each step that goes saves no more than a decode step takes. It is NaN if the log has none.
func (r inquiry) gainFromDoubling(full peak) float64 {
	decodes := r.summary.Phases[model.Decode.String()]
	saved := min(decodes.ActualS/float64(decodes.Steps)/(full.Seconds/float64(full.Steps)), 1) / 2
	return saved / (1 - saved)
}

func (r inquiry) saturationEvidence(whole period, found stretches) []string {
	full, where := found.Sum, fmt.Sprintf("from %s to %s into the run", Elapsed(found.Longest.Start), Elapsed(found.Longest.End))
	evidence := []string{"It did so without a break " + where + "."}
	if found.Count > 1 {
		evidence[0] = fmt.Sprintf("It did so in %d stretches; the longest ran %s.", found.Count, where)
	}
	others := float64(whole.Steps - full.Steps)
	if others >= stretchSteps && r.Traffic == nil {
		evidence = append(evidence, fmt.Sprintf("A step then took %s on average, against %s with %s requests at other times.",
			human.Seconds(full.Seconds/float64(full.Steps)), human.Seconds((whole.Seconds-full.Seconds)/others),
			human.Number(float64(whole.Requests-full.Requests)/others)))
	}
	if full.QueueSteps > 0 {
		evidence = append(evidence, fmt.Sprintf("On average %s requests were waiting.", human.Number(full.MeanQueue())))
	}
	return evidence
}
