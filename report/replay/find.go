package replay

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
)

// An inquiry is what the rules look at. No rule trusts the projector to be right. It is used to take
// out the effect of a batch's size, and a step is then judged against those of its phase and size.
type inquiry struct {
	*tally
	options Options
	summary *Summary // less its findings
	Budget  int      // tokens a step; 0 if unknown
}

const (
	shownSteps = 3     // how many steps a finding gives as examples
	smallShare = 0.002 // of the run's time: less is too little to act on
	longTime   = 300   // seconds of overload that count, however long the run is
)

// findAll returns a run's findings, those that account for most seconds first.
func findAll(r inquiry) []Finding {
	findings := append(append([]Finding{}, ofSteps(r)...), ofLoad(r)...)
	for i := range findings {
		f := &findings[i]
		f.Lines = lo.Map(f.At, func(m Moment, _ int) model.Position { return m.Position })
		f.Unit, f.Date = r.summary.Unit(), r.summary.Date(lo.FirstOrEmpty(f.At).AtS)
		f.Seconds = min(f.Seconds, r.Seconds()) // a wrong deployment's limit may be many times the run
	}
	slices.SortStableFunc(findings, mostSeconds)
	return findings
}

func mostSeconds(a, b Finding) int { return cmp.Compare(b.Seconds, a.Seconds) }

// GoodMAPE is the error, in percent, of a projector that needs no work.
const GoodMAPE = 10

// Has reports whether there is a finding of that kind.
func (s *Summary) Has(kind string) bool {
	return slices.ContainsFunc(s.Findings, func(f Finding) bool { return f.Kind == kind })
}

// pointToDiagnose makes a command, unless it is empty, the advice on the projector's errors.
func (s *Summary) pointToDiagnose(command string) {
	if command == "" || s.Has("impossible") || !(s.MAPEPct >= GoodMAPE) && !s.Has("shape") {
		return
	}
	s.Diagnose = "Find out which of your model's terms is wrong, and by what factor.\n" + command
	for i := range s.Findings {
		if s.Findings[i].Kind == "shape" {
			s.Findings[i].Advice = s.Diagnose
		}
	}
}

// ofSteps finds steps that take another time than they should. What one rule explains, the later ones leave out.
func ofSteps(r inquiry) []Finding {
	badTimer := timer(r)
	shifted := len(badTimer) > 0 // which spoils every step with prefill
	slow := findSpells(r)
	stalled, stallFindings := stalls(r, shifted, slow)
	sample := slices.DeleteFunc(slices.Clone(r.Sample), func(s step) bool {
		return shifted && s.Kind() == withPrefill || slow.factorAt(&s) > 1
	})
	ofModel := impossible(r, shifted)
	if len(ofModel) == 0 { // the shape of the wrong deployment's model says nothing
		ofModel = shapes(r, sample, stalled)
	}
	ofFleet := lockstep(r)
	if len(ofFleet) == 0 {
		ofFleet = lo.Flatten(slowMembers(r.members()))
	}
	overTime := r.byEngine(func(e *engine) []Finding { return append(drift(r, e, sample), slowdown(r, e, slow[e.Number])...) })
	return slices.Concat(badTimer, ofModel, ofFleet, stallFindings, pauses(r), extrapolation(r), overTime)
}

// ofLoad finds requests that wait, however fast the steps are.
func ofLoad(r inquiry) []Finding {
	memory := kvFull(r)
	overload := r.byEngine(func(e *engine) []Finding { return saturated(r, e, len(memory) > 0) })
	// Under overload nearly every step has a prefill, and a smaller budget would only lengthen the queue.
	if 2*lo.SumBy(overload, func(f Finding) float64 { return f.Seconds }) >= r.Seconds() {
		return append(memory, overload...)
	}
	return slices.Concat(memory, overload, interference(r))
}

// byEngine applies a rule to each engine, and marks what it finds as that engine's if there are several.
func (r inquiry) byEngine(rule func(*engine) []Finding) (findings []Finding) {
	for _, e := range r.Engines {
		for _, f := range rule(e) {
			if len(r.Engines) > 1 {
				f.Engine, f.Message = model.Some(e.Number), e.String()+": "+f.Message
			}
			findings = append(findings, f)
		}
	}
	return findings
}

// unlogged returns how many engines step together with the log's, and are not in it.
func (r inquiry) unlogged() int {
	if r.options.Deployment == nil || !r.options.Deployment.Lockstep() {
		return 0
	}
	return r.options.Run.Spec.DP - len(r.Engines)
}

// scale returns how many steps each of the sample stands for.
func (r inquiry) scale() float64 { return float64(r.Scored) / float64(len(r.Sample)) }

// pick returns the steps that are wanted.
func pick(steps []step, wanted func(*step) bool) []*step {
	return slices.DeleteFunc(lo.ToSlicePtr(steps), func(s *step) bool { return !wanted(s) })
}

// small reports whether seconds are too few to act on.
func (r inquiry) small(seconds float64) bool { return seconds < smallShare*r.Seconds() }

// try returns advice that ends, on a line of its own, with the command that tries the targets.
func (r inquiry) try(advice string, targets ...string) string {
	switch {
	case r.Requests.Count == 0 && r.Traffic == nil:
		return advice + " With a log that has request ids, as the recorder's has, whatif can try this first."
	case r.options.WhatIf == "":
		return advice
	}
	return advice + "\n" + r.options.WhatIf + " --to " + strings.Join(targets, " --to ")
}

// about narrows the commands of advice to a period and what led up to it, unless the user has chosen the steps.
func (r inquiry) about(p period) inquiry {
	if r.options.WhatIf != "" && r.summary.Unselected == 0 {
		r.options.WhatIf += fmt.Sprintf(" --where time=%.0fs..%.0fs", max(p.Start-longTime, 0), p.End)
	}
	return r
}

// show adds an example.
func (f *Finding) show(at Moment, format string, args ...any) {
	f.At, f.Evidence = append(f.At, at), append(f.Evidence, fmt.Sprintf(format, args...))
}

// momentsOf returns those of the first few steps.
func momentsOf(steps top[step]) []Moment {
	return lo.Map(steps.First(shownSteps), func(s ranked[step], _ int) Moment { return s.It.moment() })
}

// describeStep returns "Step 12 (mixed, 9 requests, 1,024 tokens)".
func describeStep(s *step) string {
	return fmt.Sprintf("Step %s (%s, %s, %s)", human.Count(s.Iteration), s.Phase, human.Plural(s.Requests, "request"), human.Plural(s.Tokens, "token"))
}

// percent returns a share as a whole percentage.
func percent(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) }

// partOfRun returns "23% of the run", or the time itself where that would read as nothing.
func partOfRun(seconds, run float64) string {
	if seconds < run/20 {
		return Elapsed(seconds) + " in all"
	}
	return percent(seconds/run) + " of the run"
}

// quartiles describe a set of values.
type quartiles struct{ low, median, high float64 }

// quartilesOf sorts values, of which there is at least one.
func quartilesOf(values []float64) quartiles {
	slices.Sort(values)
	at := func(q float64) float64 {
		place := q * float64(len(values)-1)
		i := int(place)
		return values[i] + (place-float64(i))*(values[min(i+1, len(values)-1)]-values[i])
	}
	return quartiles{at(0.25), at(0.5), at(0.75)}
}

// timer finds time that is given to the neighbouring step.
func timer(r inquiry) []Finding {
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
		At: momentsOf(h.Worst),
		Advice: "Trust the overall efficiency and the decode steps. For true times of single steps, record with " +
			"synchronous scheduling or a device timer, or try another --clock.",
	}}
}

// impossible finds steps that are faster than the hardware's peak allows.
func impossible(r inquiry, shifted bool) []Finding {
	// Caches and shared prefixes can save a little of what the limit assumes.
	const beatenBy, material, leastSteps = 1.1, 0.1, 3
	f := Finding{Kind: "impossible"}
	var speedups stats.Sketch
	for kind := range stepKind(numKinds) {
		all := pick(r.Sample, func(s *step) bool { return s.Kind() == kind })
		fast, steps := lo.Filter(all, func(s *step, _ int) bool { return s.Limit > beatenBy*s.Actual }), len(all)
		if len(fast) < max(min(leastSteps, r.Scored), 1) || float64(len(fast)) < material*float64(steps) || shifted && kind == withPrefill {
			continue
		}
		slices.SortStableFunc(fast, func(a, b *step) int { return cmp.Compare(speedup(b), speedup(a)) })
		for _, s := range fast {
			speedups.Add(speedup(s), 1)
			f.Seconds += r.scale() * (s.Limit - s.Actual)
		}
		for _, s := range lo.Slice(fast, 0, 2) {
			f.At = append(f.At, s.moment())
		}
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

func speedup(s *step) float64 { return s.Limit / s.Actual }

// extrapolation finds steps outside the calibration.
func extrapolation(r inquiry) []Finding {
	e := &r.Extrapolated
	if e.Steps() == 0 || r.small(e.Figures().ActualS) {
		return nil
	}
	outside, all := e.Figures(), r.summary.Figures
	evidence := []string{fmt.Sprintf("They have %s requests, %s tokens and %s tokens of context.", e.Requests.Range(), e.Tokens.Range(), e.Context.Range())}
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
		At:       momentsOf(e.Longest),
		Advice:   "Calibrate again with a log that holds such steps; this one will do.",
	}}
}
