package replay

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/requests"
)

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
		f.show(s.It.moment(), "%s ended an ITL of %s.", describeStep(s.It), human.Seconds(s.Score))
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
	if preemptions < leastPreemptions && full.KVFull < min(fullShare*r.Seconds(), longTime) {
		return nil
	}
	f := Finding{Kind: "kv_full", Seconds: max(q.RecomputeS, full.KVFull), Advice: r.largerCache()}
	usage := fmt.Sprintf("was over %s full for %s", percent(kvFullShare), partOfRun(full.KVFull, r.Seconds()))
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
		f.show(Moment{worst.Source, worst.FirstIteration, worst.Start}, "Request %s lost %s to %s, and its longest ITL was %s.",
			worst.ID, human.Seconds(worst.PreemptedS), human.Plural(worst.Preemptions, "preemption"), human.Seconds(worst.LongestITL))
	}
	if full.KVFull > 0 {
		f.show(full.First, "The cache %s, with %s requests a step.", usage, human.Number(full.MeanRequests()))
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
