package finding

import (
	"fmt"
	"slices"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/internal/tally"
)

const (
	fullShare    = 0.9 // of a window's time: at the budget, or with requests waiting
	longStretch  = 10  // seconds, or half of a shorter run
	stretchSteps = 20  // or slowSteps, if those alone last a longStretch
	slowSteps    = 5
	leastShare   = 0.1 // of the run, in long stretches
)

// saturated finds long stretches in which the engine had more work than a step can hold.
func saturated(r Run, e *tally.Engine, kvFull bool) []Finding {
	if r.Scattered {
		return nil // the steps that would break a stretch may be the ones left out
	}
	whole := e.Timeline.Whole()
	found := stretches(e.Timeline.Windows, r.Budget, min(longStretch, whole.Seconds/2))
	full := tally.Merged(found)
	if full.Seconds < leastShare*whole.Seconds {
		return nil
	}
	cause, advice := limitOf(r, full, kvFull)
	longest := slices.MaxFunc(found, func(a, b tally.Window) int { return int(1000 * (a.Seconds - b.Seconds)) })
	return []Finding{{
		Kind:    "saturated",
		Seconds: full.Seconds,
		Message: fmt.Sprintf("The server was overloaded: it %s for %s of the run, with %s requests a step.",
			cause, percent(full.Seconds/whole.Seconds), human.Number(full.MeanRequests())),
		Evidence: saturationEvidence(whole, full, longest, len(found)),
		Lines:    []model.Position{longest.First, longest.Last},
		Advice:   advice,
	}}
}

// limitOf names the limit that held the engine back, and says what would lift it.
func limitOf(r Run, full tally.Window, kvFull bool) (cause, advice string) {
	cause, advice = "had requests waiting", ". Steps had room for more tokens, so check --max-num-seqs and the KV cache's size."
	targets := []string{"load=0.8x", "replicas=2"}
	switch {
	case 2*full.AtLimit >= full.Seconds:
		cause, advice = "ran at its limit of "+human.Plural(r.Spec.MaxRequests, "request"), ", or raise --max-num-seqs, which lengthens ITL."
		targets = append(targets, fmt.Sprintf("max-num-seqs=%d", 2*r.Spec.MaxRequests))
	case full.Full(r.Budget).Seconds >= fullShare*full.Queued:
		cause, advice = fmt.Sprintf("ran at its budget of %s tokens a step", human.Count(r.Budget)), ". A larger token budget clears prompts sooner, but lengthens ITL."
		targets = append(targets, fmt.Sprintf("max-num-batched-tokens=%d", 2*r.Budget))
	}
	if kvFull {
		advice, targets = ", unless the KV cache can be made larger: it is what limits the batch.", targets[:2]
	}
	return cause, r.try("Latency here comes from the load, not from slow steps. Lower the rate or add a replica"+advice, targets...)
}

// stretches returns the runs of full windows that last at least that many seconds.
func stretches(windows []tally.Window, budget int, seconds float64) []tally.Window {
	var found []tally.Window
	var current tally.Window
	end := func() {
		if current.Seconds >= seconds && current.Steps >= stretchSteps || current.Seconds >= longStretch && current.Steps >= slowSteps {
			found = append(found, current)
		}
		current = tally.Window{}
	}
	for _, w := range windows {
		if max(w.Full(budget).Seconds, w.Queued) >= fullShare*w.Seconds {
			current.Merge(w)
		} else {
			end()
		}
	}
	end()
	return found
}

func saturationEvidence(whole, full, longest tally.Window, stretches int) []string {
	where := fmt.Sprintf("from %s to %s into the run", human.Seconds(longest.Start), human.Seconds(longest.End))
	evidence := []string{"It did so without a break " + where + "."}
	if stretches > 1 {
		evidence[0] = fmt.Sprintf("It did so in %d stretches; the longest ran %s.", stretches, where)
	}
	others := float64(whole.Steps - full.Steps)
	if others >= stretchSteps {
		evidence = append(evidence, fmt.Sprintf("A step then took %s on average, against %s with %s requests at other times.",
			human.Seconds(full.Seconds/float64(full.Steps)), human.Seconds((whole.Seconds-full.Seconds)/others),
			human.Number(float64(whole.Requests-full.Requests)/others)))
	}
	if full.QueueSteps > 0 {
		evidence = append(evidence, fmt.Sprintf("On average %s requests were waiting.", human.Number(full.MeanQueue())))
	}
	return evidence
}
