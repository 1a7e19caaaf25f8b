package finding

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/requests"
	"stepcheck/report/internal/tally"
)

// interference finds prefills that make the tail of ITL.
func interference(r Run) []Finding {
	const leastRatio, leastITL, leastSteps = 6, 0.05, 10
	l := tally.MergedLatency(r.Engines)
	all, held := l.AllITL(), &l.ITL[requests.Prefill]
	tail, usual := all.Quantile(0.99), l.ITL[requests.Decode].Quantile(0.5)
	steps := lo.FlatMap(r.Engines, func(e *tally.Engine, _ int) []tally.Scored { return e.Latency.HeldUp.Scored(tally.TopSize) })
	if !(tail >= leastRatio*usual && tail >= leastITL) || 2*held.WeightFrom(tail) < all.WeightFrom(tail) || len(steps) < leastSteps {
		return nil
	}
	f := Finding{
		Kind: "interference", Seconds: l.HeldUpS,
		Message: fmt.Sprintf("Prefills hold up decodes: p99 ITL is %s, %.0f times the %s of a step without them.",
			human.Seconds(tail), tail/usual, human.Seconds(usual)),
		Evidence: []string{fmt.Sprintf("Prefill was most of the wait for %s of the output tokens, and those waited %s on average.",
			human.Percent(100*held.Weight()/all.Weight()), human.Seconds(held.Mean()))},
		Advice: r.smallerBudget(steps),
	}
	slices.SortStableFunc(steps, func(a, b tally.Scored) int { return cmp.Compare(b.Score, a.Score) })
	for _, s := range steps[:shownSteps] {
		f.Lines = append(f.Lines, s.Source)
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s ended an ITL of %s.", describe(s.Step), human.Seconds(s.Score)))
	}
	return []Finding{f}
}

// smallerBudget advises on the steps that ended the longest ITLs.
func (r Run) smallerBudget(steps []tally.Scored) string {
	const leastBudget = 256
	mixed := lo.Filter(steps, func(s tally.Scored, _ int) bool { return s.Phase == model.Mixed })
	if 2*len(mixed) < len(steps) {
		return r.try("Decodes sit out whole steps of prefill. Chunked prefill lets them run along with it.",
			"max-num-batched-tokens=512,2048")
	}
	tokens := quartilesOf(lo.Map(mixed, func(s tally.Scored, _ int) float64 { return float64(s.Tokens) })).median
	round := 1 << (bits.Len(uint(1.25*tokens)) - 1)
	if round <= leastBudget {
		return r.try("The token budget is already small. Only a lower rate or separate prefill servers would shorten the tail.", "load=0.8x", "prefill-replicas=1")
	}
	budgets := lo.Uniq(lo.Map([]int{8, 4, 2}, func(by, _ int) string { return fmt.Sprint(max(round/by, leastBudget)) }))
	return r.try("A smaller token budget cuts prompts into shorter chunks. That lowers p99 ITL and raises TTFT.", "max-num-batched-tokens="+strings.Join(budgets, ","))
}

// kvFull finds a KV cache that is too small: by preemptions, or by its usage where the log has that.
func kvFull(r Run) []Finding {
	const leastPreemptions, fullShare = 2, 0.05
	q := &r.Requests
	preemptions := r.Preemptions()
	windows := lo.FlatMap(r.Engines, func(e *tally.Engine, _ int) []tally.Window { return e.Timeline.Windows })
	full := tally.Merged(lo.Filter(windows, func(w tally.Window, _ int) bool { return w.KVFull > 0 }))
	if preemptions < leastPreemptions && full.KVFull < fullShare*r.Seconds() {
		return nil
	}
	f := Finding{Kind: "kv_full", Seconds: max(q.RecomputeS, full.KVFull), Advice: r.largerCache()}
	usage := fmt.Sprintf("was over %s full for %s of the run", percent(tally.KVFull), percent(full.KVFull/r.Seconds()))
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
	for _, worst := range lo.Slice(q.ByPreemption, 0, shownSteps) {
		f.Lines = append(f.Lines, worst.Source)
		f.Evidence = append(f.Evidence, fmt.Sprintf("Request %s lost %s to %s, and its longest ITL was %s.",
			worst.ID, human.Seconds(worst.PreemptedS), human.Plural(worst.Preemptions, "preemption"), human.Seconds(worst.LongestITL)))
	}
	if full.KVFull > 0 {
		f.Lines = append(f.Lines, full.First)
		f.Evidence = append(f.Evidence, fmt.Sprintf("The cache %s, with %s requests a step.", usage, human.Number(full.MeanRequests())))
	}
	return []Finding{f}
}

func (r Run) largerCache() string {
	const share = 0.95
	var targets []string
	if r.Deployment != nil {
		larger := *r.Deployment
		larger.MemoryShare = share
		if larger.Memory().CacheBytes > r.Deployment.Memory().CacheBytes {
			targets = append(targets, fmt.Sprint("gpu-memory-utilization=", share))
		}
	}
	if r.Spec.KVBits == "" || r.Spec.KVBits == "16" {
		targets = append(targets, "kv-bits=fp8")
	}
	return r.try("Give the cache more memory, store it in fewer bits, or spread the load over more devices.", append(targets, "replicas=2")...)
}
