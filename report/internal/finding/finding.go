// Package finding looks through a tally for what a person should know about a run.
//
// No rule trusts the projector to be right. It is used to take out the effect of a batch's
// size, and a step is then judged against similar steps: those of the same phase and size.
package finding

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/tally"
)

// A Finding is report.Finding, which documents it.
type Finding struct {
	Kind     string
	Message  string
	Seconds  float64
	Engine   model.Optional[int]
	Evidence []string
	Lines    []model.Position
	Advice   string
}

// A Run is what the rules look at.
type Run struct {
	*tally.Tally
	Spec       model.Spec
	Deployment *model.Deployment // may be nil
	Budget     int               // tokens a step; 0 if unknown
	Scattered  bool              // steps between these are left out
	Telemetry  *gpu.History      // may be nil
	WhatIf     string            // the whatif command for this log, less its targets; empty if there is none
}

const (
	shownSteps = 3     // how many steps a finding gives as examples
	smallShare = 0.002 // of the run's time: less is too little to act on
)

// Find returns a run's findings, those that account for most seconds first.
func Find(r Run) []Finding {
	findings := append(ofSteps(r), ofLoad(r)...)
	for i := range findings {
		findings[i].Seconds = min(findings[i].Seconds, r.Seconds()) // a wrong deployment's limit may be many times the run
	}
	slices.SortStableFunc(findings, func(a, b Finding) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return findings
}

// ofSteps finds steps that take another time than they should. What one rule explains, the later ones leave out.
func ofSteps(r Run) []Finding {
	badTimer := timer(r)
	shifted := len(badTimer) > 0 // which spoils every step with prefill
	slow := findSpells(r)
	stalled, stallFindings := stalls(r, shifted, slow)
	sample := slices.DeleteFunc(slices.Clone(r.Sample), func(s tally.Step) bool {
		return shifted && s.Kind() == tally.WithPrefill || slow.factorAt(&s) > 1
	})
	ofModel := impossible(r, shifted)
	if len(ofModel) == 0 { // the shape of the wrong deployment's model says nothing
		ofModel = shapes(r, sample, stalled)
	}
	ofFleet := lockstep(r)
	if len(ofFleet) == 0 {
		ofFleet = slowEngines(r)
	}
	overTime := r.byEngine(func(e *tally.Engine) []Finding { return append(drift(r, e, sample), slowdown(r, e, slow[e.Number])...) })
	return slices.Concat(badTimer, ofModel, ofFleet, stallFindings, extrapolation(r), overTime)
}

// ofLoad finds requests that wait, however fast the steps are.
func ofLoad(r Run) []Finding {
	memory := kvFull(r)
	overload := r.byEngine(func(e *tally.Engine) []Finding { return saturated(r, e, len(memory) > 0) })
	// Under overload nearly every step has a prefill, and a smaller budget would only lengthen the queue.
	if 2*lo.SumBy(overload, func(f Finding) float64 { return f.Seconds }) >= r.Seconds() {
		return append(memory, overload...)
	}
	return slices.Concat(memory, overload, interference(r))
}

// byEngine applies a rule to each engine, and marks what it finds as that engine's if there are several.
func (r Run) byEngine(rule func(*tally.Engine) []Finding) (findings []Finding) {
	for _, e := range r.Engines {
		for _, f := range rule(e) {
			if len(r.Engines) > 1 {
				f.Engine, f.Message = model.Some(e.Number), fmt.Sprintf("Engine %d: %s", e.Number, f.Message)
			}
			findings = append(findings, f)
		}
	}
	return findings
}

// unlogged returns how many engines step together with the log's, and are not in it.
func (r Run) unlogged() int {
	if r.Deployment == nil || !r.Deployment.Lockstep() {
		return 0
	}
	return r.Spec.DP - len(r.Engines)
}

// small reports whether seconds are too few to act on.
func (r Run) small(seconds float64) bool { return seconds < smallShare*r.Seconds() }

// try returns advice that ends, on a line of its own, with the command that tries the targets.
func (r Run) try(advice string, targets ...string) string {
	switch {
	case r.Requests.Count == 0:
		return advice + " With a log that has request ids, as the recorder's has, whatif can try this first."
	case r.WhatIf == "":
		return advice
	}
	return advice + "\n" + r.WhatIf + " --to " + strings.Join(targets, " --to ")
}

func positions(steps []tally.Step) []model.Position {
	return lo.Map(steps, func(s tally.Step, _ int) model.Position { return s.Source })
}

// describe returns "Step 12 (mixed, 9 requests, 1,024 tokens)".
func describe(s tally.Step) string {
	return fmt.Sprintf("Step %s (%s, %s, %s)", human.Count(s.Iteration), s.Phase, human.Plural(s.Requests, "request"), human.Plural(s.Tokens, "token"))
}

// percent returns a share as a whole percentage.
func percent(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) }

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
