package finding

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/internal/tally"
)

// timer finds time that is given to the neighbouring step.
func timer(r Run) []Finding {
	const leastCases, leastRatio = 8, 1.15
	h := &r.BeforePrefill
	cases, ratio := int(h.Ratios.Weight()), h.Ratios.Quantile(0.5)
	if cases < leastCases || ratio < leastRatio {
		return nil
	}
	excess := h.Excess.Quantile(0.5)
	return []Finding{{
		Kind:    "timer",
		Seconds: excess * float64(cases),
		Message: fmt.Sprintf("The log gives time to the wrong step: a decode step just before a prefill reads %.1f times "+
			"as long as the one before it. Totals hold, but single steps with prefill do not.", ratio),
		Evidence: []string{
			fmt.Sprintf("Of %s such steps, half read at least %s over; the middle half read %.2f to %.2f times as long.",
				human.Count(cases), human.Seconds(excess), h.Ratios.Quantile(0.25), h.Ratios.Quantile(0.75)),
			"What this explains is not reported again as stalls, drift, shape or impossible steps.",
		},
		Lines: positions(h.Worst.Steps(shownSteps)),
		Advice: "Trust the overall efficiency and the decode steps. For true times of single steps, record with " +
			"synchronous scheduling or a device timer, or try another --clock.",
	}}
}

// impossible finds steps that are faster than the hardware's peak allows.
func impossible(r Run, shifted bool) []Finding {
	// Caches and shared prefixes can save a little of what the limit assumes.
	const beatenBy, material, leastSteps = 1.1, 0.1, 3
	f := Finding{Kind: "impossible"}
	var speedups stats.Sketch
	scale := float64(r.Scored) / float64(len(r.Sample))
	for kind := range tally.Kind(tally.Kinds) {
		var fast []*tally.Step
		steps := 0
		for i := range r.Sample {
			s := &r.Sample[i]
			if s.Kind() == kind {
				steps++
				if s.Limit > beatenBy*s.Actual {
					fast = append(fast, s)
				}
			}
		}
		if len(fast) < min(leastSteps, r.Scored) || float64(len(fast)) < material*float64(steps) || shifted && kind == tally.WithPrefill {
			continue
		}
		slices.SortStableFunc(fast, func(a, b *tally.Step) int { return cmp.Compare(speedup(b), speedup(a)) })
		for _, s := range fast {
			speedups.Add(speedup(s), 1)
			f.Seconds += scale * (s.Limit - s.Actual)
		}
		f.Lines = append(f.Lines, positions(lo.FromSlicePtr(lo.Slice(fast, 0, 2)))...)
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s of the %s beat it, by %.1f times at the median and %.1f at most.",
			percent(float64(len(fast))/float64(steps)), kind, speedup(fast[len(fast)/2]), speedup(fast[0])))
	}
	if speedups.Weight() == 0 {
		return nil
	}
	f.Message = fmt.Sprintf("%s of the steps beat the hardware's limit, typically by %.1f times: the device, TP, precision or clock is wrong.",
		percent(speedups.Weight()/float64(len(r.Sample))), speedups.Quantile(0.5))
	f.Advice = "Check --device, --tp, --weight-bits and --kv-bits against the server's command line, and that --clock " +
		"names a timer that waits for the device. Until then, trust no efficiency here."
	return []Finding{f}
}

func speedup(s *tally.Step) float64 { return s.Limit / s.Actual }

// extrapolation finds steps outside the calibration.
func extrapolation(r Run) []Finding {
	e := &r.Extrapolated
	if e.Steps() == 0 || r.small(e.Figures().ActualS) {
		return nil
	}
	outside, all := e.Figures(), r.Accuracy().Figures()
	evidence := []string{fmt.Sprintf("They have %s requests, %s tokens and %s tokens of context.", e.Requests, e.Tokens, e.Context)}
	inside := float64(all.Steps - outside.Steps)
	if inside > 0 {
		mape := (all.MAPEPct*float64(all.Steps) - outside.MAPEPct*float64(outside.Steps)) / inside
		evidence = append(evidence, fmt.Sprintf("Their MAPE is %s, against %s inside the calibration.", human.Percent(outside.MAPEPct), human.Percent(mape)))
	}
	return []Finding{{
		Kind:    "extrapolation",
		Seconds: outside.ActualS,
		Message: fmt.Sprintf("The calibration does not cover %s, with %s of the time; their projections are extrapolations.",
			human.Plural(outside.Steps, "step"), human.Percent(100*outside.ActualS/all.ActualS)),
		Evidence: evidence,
		Lines:    positions(e.Longest.Steps(shownSteps)),
		Advice:   "Calibrate again with a log that holds such steps; this one will do.",
	}}
}
