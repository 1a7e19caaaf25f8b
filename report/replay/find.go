package replay

import (
	"cmp"
	"fmt"
	"math"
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

const (
	stallRatio   = 2     // a stall takes at least this many times as long as its peers,
	stallSpread  = 3     // lies this many of their interquartile ranges above them,
	stallExcess  = 0.002 // and loses at least this many seconds
	noticedPause = 0.1   // seconds
	leastPeers   = 8
	warmupSteps  = 32 // a stall among a run's first steps is a warm-up
)

// An outlier is a step far over its peers.
type outlier struct {
	*step
	expected float64 // seconds, by its peers
}

func (o outlier) excess() float64 { return o.Actual - o.expected }

// stalls returns the single steps that are far over their peers, and their findings.
func stalls(r inquiry, shifted bool, slow spells) ([]outlier, []Finding) {
	// With a shifted timer, it is no stall if a step takes over time from the prefill after
	// it, or if a prefill keeps the time that its peers lose.
	explained := 0.0
	if shifted {
		explained = 3 * r.BeforePrefill.Excess.Quantile(0.75)
	}
	byTimer := func(o outlier) bool { return o.excess() < explained }
	var early, late []outlier
	partial := false
	for kind := range r.Peers {
		for class := range r.Peers[kind] {
			plain, beforePrefill := outliers(&r.Peers[kind], class)
			beforePrefill = slices.DeleteFunc(beforePrefill, byTimer)
			if stepKind(kind) == withPrefill {
				plain = slices.DeleteFunc(plain, byTimer)
			}
			partial = partial || len(plain) == topSize || len(beforePrefill) == topSize
			for _, o := range append(plain, beforePrefill...) {
				o.expected *= slow.factorAt(o.step)
				switch {
				case o.Actual < stallRatio*o.expected:
				case o.Iteration < warmupSteps:
					early = append(early, o)
				default:
					late = append(late, o)
				}
			}
		}
	}
	early, late = r.material(early), r.material(late)
	return slices.Concat(early, late), append(warmup(early), stallFinding(late, partial, r.unlogged())...)
}

// material returns the outliers, or none if they neither add up to much nor made a pause that a user notices.
func (r inquiry) material(found []outlier) []outlier {
	noticed := slices.ContainsFunc(found, func(o outlier) bool { return o.excess() >= noticedPause })
	if !noticed && r.small(lo.SumBy(found, outlier.excess)) {
		return nil
	}
	return found
}

// outliers returns those of one class.
func outliers(classes *[stats.Halves]peers, class int) (plain, beforePrefill []outlier) {
	if classes[class].Ratios.Weight() == 0 {
		return nil, nil
	}
	ratios := peerRatios(classes, class)
	if ratios.Weight() < leastPeers {
		return nil, nil
	}
	q := quartiles{ratios.Quantile(0.25), ratios.Quantile(0.5), ratios.Quantile(0.75)}
	limit := max(stallRatio*q.median, q.high*math.Pow(q.high/q.low, stallSpread))
	over := func(slowest top[step]) (found []outlier) {
		for _, s := range slowest {
			o := outlier{s.It, s.It.Projected * q.median}
			if o.Ratio() >= limit && o.excess() >= stallExcess {
				found = append(found, o)
			}
		}
		return found
	}
	return over(classes[class].Slowest), over(classes[class].SlowestBeforePrefill)
}

// peerRatios returns a class's ratios, with those of the nearest classes if it has few.
// It looks no further than to four times or a quarter of the size.
func peerRatios(classes *[stats.Halves]peers, class int) *stats.Sketch {
	const reach = 4
	var ratios stats.Sketch
	ratios.Merge(&classes[class].Ratios)
	for d := 1; d <= reach && ratios.Weight() < leastPeers; d++ {
		for _, other := range []int{class - d, class + d} {
			if other >= 0 && other < len(classes) {
				ratios.Merge(&classes[other].Ratios)
			}
		}
	}
	return &ratios
}

// summarise sorts the outliers, longest first, and makes a finding of them that lacks only its words.
func summarise(kind string, found []outlier) Finding {
	slices.SortStableFunc(found, func(a, b outlier) int { return cmp.Compare(b.excess(), a.excess()) })
	f := Finding{Kind: kind}
	for i, o := range found {
		f.Seconds += o.excess()
		if i < shownSteps {
			f.show(o.moment(), "%s took %s where similar steps take %s.", describeStep(o.step), human.Seconds(o.Actual), human.Seconds(o.expected))
		}
	}
	return f
}

func warmup(found []outlier) []Finding {
	if len(found) == 0 {
		return nil
	}
	f := summarise("warmup", found)
	last := slices.MaxFunc(found, func(a, b outlier) int { return a.Iteration - b.Iteration })
	f.Message = fmt.Sprintf("%s at the start took %s more than similar steps did later.", human.Plural(len(found), "step"), human.Seconds(f.Seconds))
	f.Advice = fmt.Sprintf("First steps pay for compiling and for filling caches. Leave them out with --warmup %d.", last.Iteration+1)
	return []Finding{f}
}

// stallFinding reports outliers after the start; partial says that there may be more than were kept.
func stallFinding(found []outlier, partial bool, unlogged int) []Finding {
	if len(found) == 0 {
		return nil
	}
	f := summarise("stall", found)
	count := human.Plural(len(found), "step")
	if partial {
		count = "At least " + count
	}
	f.Message = fmt.Sprintf("%s took over twice as long as similar steps; the worst took %s in place of %s.",
		count, human.Seconds(found[0].Actual), human.Seconds(found[0].expected))
	f.Advice = "Read the server's log around these lines for compilation, graph capture, preemption or garbage " +
		"collection, and check what else ran on the host."
	if unlogged > 0 {
		f.Message += fmt.Sprintf(" They may be waits for the prefills of the %s that the log lacks.", human.Plural(unlogged, "engine"))
		f.Advice = "Log every engine, and the waits can be told from real stalls. " + f.Advice
	}
	return []Finding{f}
}

// pauses finds time between steps in which requests waited for a token.
func pauses(r inquiry) []Finding {
	if len(r.Pauses) <= r.summary.Skipped { // a step that could not be read leaves such a gap
		return nil
	}
	worst := r.Pauses[0]
	f := Finding{
		Kind: "pause", At: momentsOf(r.Pauses), Seconds: lo.SumBy(r.Pauses, func(s ranked[step]) float64 { return s.Score }),
		Message: fmt.Sprintf("The engine ran no step for %s while requests were decoding, which made an ITL of %s.",
			human.Seconds(worst.Score), human.Seconds(worst.Score+worst.It.Actual)),
		Advice: "The time went between two steps, so look at the host: garbage collection, a blocked scheduler or front end, " +
			"or a process that was not given the CPU.",
	}
	if len(r.Pauses) > 1 {
		f.Message += fmt.Sprintf(" It is the longest of %d such pauses.", len(r.Pauses))
	}
	for _, s := range r.Pauses.First(shownSteps) {
		f.Evidence = append(f.Evidence, fmt.Sprintf("%s began %s after the one before it had ended.", describeStep(s.It), human.Seconds(s.Score)))
	}
	return []Finding{f}
}
