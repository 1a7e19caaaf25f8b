package replay

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/requests"
)

const (
	fullShare    = 0.9 // of a period's time: at the budget, or with requests waiting
	longStretch  = 10  // seconds, or half of a shorter run
	stretchSteps = 20  // or slowSteps, if those alone last a longStretch
	slowSteps    = 5
	leastShare   = 0.1 // of the run, in long stretches
)

// saturated finds long stretches in which the engine had more work than a step can hold.
func saturated(r inquiry, e *engine, kvFull bool) []Finding {
	if r.options.Scattered {
		return nil // the steps that would break a stretch may be the ones left out
	}
	whole := e.Timeline.Whole()
	found := stretches(e.Timeline.Periods, r.Budget, min(longStretch, whole.Seconds/2))
	full := merged(found)
	if full.Seconds < leastShare*whole.Seconds {
		return nil
	}
	cause, advice := limitOf(r, full, kvFull)
	longest := slices.MaxFunc(found, func(a, b period) int { return int(1000 * (a.Seconds - b.Seconds)) })
	return []Finding{{
		Kind:    "saturated",
		Seconds: full.Seconds,
		Message: fmt.Sprintf("The server was overloaded: it %s for %s of the run, with %s requests a step.%s",
			cause, percent(full.Seconds/whole.Seconds), human.Number(full.MeanRequests()), r.cachingOff()),
		Evidence: r.saturationEvidence(whole, full, longest, len(found)),
		At:       []Moment{longest.First, longest.Last},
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

const leastGain = 0.1

// gainFromDoubling bounds what twice the budget could add to the capacity. It would halve the number of
// steps, and each step that goes saves no more than a decode step takes. It is NaN if the log has none.
func (r inquiry) gainFromDoubling(full peak) float64 {
	decodes := r.summary.Phases[model.Decode.String()]
	saved := min(decodes.ActualS/float64(decodes.Steps)/(full.Seconds/float64(full.Steps)), 1) / 2
	return saved / (1 - saved)
}

// cachingOff returns a sentence to add, if the server has no prefix cache.
func (r inquiry) cachingOff() string {
	if r.options.Run.Spec.EnablePrefixCaching.Or(true) {
		return ""
	}
	return " Prefix caching is off."
}

// tryCachingFirst is try for a server that is short of time or memory, both of which a prefix cache may save.
func (r inquiry) tryCachingFirst(advice string, targets ...string) string {
	if r.cachingOff() == "" {
		return r.try(advice, targets...)
	}
	return r.try("If prompts share prefixes, switch prefix caching on first. "+advice, append([]string{"enable-prefix-caching=true"}, targets...)...)
}

// stretches returns the runs of full periods that last at least that many seconds.
func stretches(periods []period, budget int, seconds float64) []period {
	var found []period
	var current period
	end := func() {
		if current.Seconds >= seconds && current.Steps >= stretchSteps || current.Seconds >= longStretch && current.Steps >= slowSteps {
			found = append(found, current)
		}
		current = period{}
	}
	for _, w := range periods {
		if max(w.Full(budget).Seconds, w.Queued) >= fullShare*w.Seconds {
			current.Merge(w)
		} else {
			end()
		}
	}
	end()
	return found
}

func (r inquiry) saturationEvidence(whole, full, longest period, stretches int) []string {
	where := fmt.Sprintf("from %s to %s into the run", Elapsed(longest.Start), Elapsed(longest.End))
	evidence := []string{"It did so without a break " + where + "."}
	if stretches > 1 {
		evidence[0] = fmt.Sprintf("It did so in %d stretches; the longest ran %s.", stretches, where)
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

// interference finds prefills that make the tail of ITL.
func interference(r inquiry) []Finding {
	const leastRatio, leastITL, leastSteps = 6, 0.05, 10
	l := mergedLatency(r.Engines)
	all, held := l.AllITL(), &l.ITL[requests.Prefill]
	tail, usual := all.Quantile(0.99), l.ITL[requests.Decode].Quantile(0.5)
	steps := r.HeldUp
	if !(tail >= leastRatio*usual && tail >= leastITL) || 2*held.WeightFrom(tail) < all.WeightFrom(tail) || len(steps) < leastSteps {
		return nil
	}
	f := Finding{
		Kind: "interference", Seconds: r.HeldUpS,
		Message: fmt.Sprintf("Prefills hold up decodes: p99 ITL is %s, %.0f times the %s of a step without them.",
			human.Seconds(tail), tail/usual, human.Seconds(usual)),
		Evidence: []string{fmt.Sprintf("Prefill was most of the wait for %s of the output tokens, and those waited %s on average.",
			human.Percent(100*held.Weight()/all.Weight()), human.Seconds(held.Mean()))},
		Advice: r.smallerBudget(steps),
	}
	for _, s := range steps[:shownSteps] {
		f.At = append(f.At, s.It.moment())
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s ended an ITL of %s.", describeStep(s.It), human.Seconds(s.Score)))
	}
	return []Finding{f}
}

// smallerBudget advises on the steps that ended the longest ITLs.
func (r inquiry) smallerBudget(steps []ranked[step]) string {
	const leastBudget = 256
	mixed := lo.Filter(steps, func(s ranked[step], _ int) bool { return s.It.Phase == model.Mixed })
	if 2*len(mixed) < len(steps) {
		return r.try("Decodes sit out whole steps of prefill. Chunked prefill lets them run along with it.",
			"max-num-batched-tokens=512,2048")
	}
	tokens := quartilesOf(lo.Map(mixed, func(s ranked[step], _ int) float64 { return float64(s.It.Tokens) })).median
	round := 1 << (bits.Len(uint(1.25*tokens)) - 1)
	if round <= leastBudget {
		return r.try("The token budget is already small. Only a lower rate or separate prefill servers would shorten the tail.", "load=0.8x", "prefill-replicas=1")
	}
	budgets := lo.Uniq(lo.Map([]int{8, 4, 2}, func(by, _ int) string { return fmt.Sprint(max(round/by, leastBudget)) }))
	return r.try("A smaller token budget cuts prompts into shorter chunks. That lowers p99 ITL and raises TTFT.", "max-num-batched-tokens="+strings.Join(budgets, ","))
}

// kvFull finds a KV cache that is too small: by preemptions, or by its usage where the log has that.
func kvFull(r inquiry) []Finding {
	const leastPreemptions, fullShare = 2, 0.05
	q := &r.Requests
	preemptions := r.Preemptions()
	periods := lo.FlatMap(r.Engines, func(e *engine, _ int) []period { return e.Timeline.Periods })
	full := merged(lo.Filter(periods, func(w period, _ int) bool { return w.KVFull > 0 }))
	if preemptions < leastPreemptions && full.KVFull < fullShare*r.Seconds() {
		return nil
	}
	f := Finding{Kind: "kv_full", Seconds: max(q.RecomputeS, full.KVFull), Advice: r.largerCache()}
	usage := fmt.Sprintf("was over %s full for %s of the run", percent(kvFullShare), percent(full.KVFull/r.Seconds()))
	switch {
	case preemptions == 0:
		f.Message = "The KV cache " + usage + ". A full cache keeps requests waiting, and preempts those that grow."
	case q.Preemptions == 0:
		f.Message = fmt.Sprintf("The KV cache is too small: there were %s.", human.Plural(preemptions, "preemption"))
	default:
		f.Message = fmt.Sprintf("The KV cache is too small: %s hit %s of %s, and computing %s again took %s.",
			human.Plural(preemptions, "preemption"), human.Count(q.Preempted), human.Plural(q.Count, "request"),
			human.Plural(q.RecomputedTokens, "token"), human.Seconds(q.RecomputeS))
	}
	f.Message += r.cachingOff()
	for _, preempted := range q.ByPreemption.First(shownSteps) {
		worst := preempted.It
		f.At = append(f.At, Moment{worst.Source, worst.FirstIteration, worst.Start})
		f.Evidence = append(f.Evidence, fmt.Sprintf("Request %s lost %s to %s, and its longest ITL was %s.",
			worst.ID, human.Seconds(worst.PreemptedS), human.Plural(worst.Preemptions, "preemption"), human.Seconds(worst.LongestITL)))
	}
	if full.KVFull > 0 {
		f.At = append(f.At, full.First)
		f.Evidence = append(f.Evidence, fmt.Sprintf("The cache %s, with %s requests a step.", usage, human.Number(full.MeanRequests())))
	}
	return []Finding{f}
}

func (r inquiry) largerCache() string {
	const share = 0.95
	var targets []string
	if r.options.Deployment != nil {
		larger := *r.options.Deployment
		larger.MemoryShare = share
		if larger.Memory().CacheBytes > r.options.Deployment.Memory().CacheBytes {
			targets = append(targets, fmt.Sprint("gpu-memory-utilization=", share))
		}
	}
	if r.options.Run.Spec.KVBits == "" || r.options.Run.Spec.KVBits == "16" {
		targets = append(targets, "kv-bits=fp8")
	}
	return r.tryCachingFirst("Give the cache more memory, store it in fewer bits, or spread the load over more devices.", append(targets, "replicas=2")...)
}
