package report

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/page"
)

// describe names a deployment. That of an external model may be any text, or none.
func describe(d *model.Deployment, spec model.Spec) string {
	if d != nil {
		return d.String()
	}
	return strings.Join(lo.Compact([]string{spec.Model, spec.Device}), " on ")
}

// subtitle says what the log was scored against.
func (s *Summary) subtitle() string {
	parts := []string{s.deployment}
	if s.Projector != "" {
		parts = append(parts, "projector: "+s.Projector)
	}
	return strings.Join(lo.Compact(parts), "; ")
}

// counts says how the log was read, and what was left out of the figures.
func (s *Summary) counts() string {
	text := fmt.Sprintf("%s scored, %s idle, %s skipped, %s failed",
		human.Plural(s.Steps, "step"), human.Count(s.Idle), human.Count(s.Skipped), human.Count(s.Failed))
	return fmt.Sprintf("%s; format %s, clock %s, detail %s", text, s.Format, s.Clock, s.Detail)
}

const scatteredNote = "The steps are picked out by phase, so the serving figures are theirs and not the server's. Overload is not judged, and requests are not followed."

// notes returns what limits the figures.
func (s *Summary) notes(o Options) []string {
	notes := []string{}
	add := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	add(o.Window > 0, "The figures and findings are those of each engine's last %s of step time.", human.Seconds(s.WindowS))
	add(s.Failed > 0, "Left out of both sums: %s whose projection failed.", human.Plural(s.Failed, "step"))
	add(len(s.SkippedFor) > 0, "Skipped: %s.", human.Causes(s.SkippedFor))
	add(s.Unselected > 0, "Left out by --warmup or --where: %s.", human.Plural(s.Unselected, "step"))
	add(s.Unsampled > 0, "A sample: %s of %s are scored, spread over phases and sizes. "+
		"The errors are estimates, in which each phase weighs as it does in the run. Serving figures use every step.",
		human.Count(s.Steps), human.Plural(s.Steps+s.Failed+s.Unsampled, "step"))
	add(s.Detail == model.DetailTotals, "The log has only each step's totals, which are spread evenly over its requests.")
	add(s.Detail == model.DetailEstimated, "The log has no context lengths. They are estimated, so part of the error is the estimate's.")
	add(o.Scattered, scatteredNote)
	return notes
}

// namedEngines returns the engines that findings are about, the worst first.
func (s *Summary) namedEngines() []int {
	return lo.Uniq(lo.FilterMap(s.Findings, func(f Finding, _ int) (int, bool) { return f.Engine.Value, f.Engine.Known }))
}

// byUrgency puts the findings that make the others doubtful or explain them first, then
// those about the server, and last those about the projector.
func byUrgency(findings []Finding) []Finding {
	rank := map[string]int{"impossible": -2, "kv_full": -1, "timer": 1, "shape": 2, "extrapolation": 2}
	return slices.SortedStableFunc(slices.Values(findings), func(a, b Finding) int { return rank[a.Kind] - rank[b.Kind] })
}

// goodMAPE is the error, in percent, of a projector that needs no work.
const goodMAPE = 10

// pointToDiagnose makes a command, unless it is empty, the advice on the projector's errors.
func (s *Summary) pointToDiagnose(command string) {
	const advice = "Find out which of your model's terms is wrong, and by what factor."
	if command == "" || slices.ContainsFunc(s.Findings, func(f Finding) bool { return f.Kind == "impossible" }) {
		return
	}
	wrong := s.MAPEPct >= goodMAPE
	for i := range s.Findings {
		if s.Findings[i].Kind == "shape" {
			s.Findings[i].Advice, wrong = advice+"\n"+command, true
		}
	}
	if wrong {
		s.forModel = []page.Action{{Text: advice, Command: command}}
	}
}

// actions returns what to do next.
func (s *Summary) actions() []page.Action { return lo.Union(s.forModel, actions(s.Findings)) }

// verdict names the finding that matters most, and says how the projection fared.
func (s *Summary) verdict() (string, page.Tone) {
	text := fmt.Sprintf("The steps took %s against a projection of %s, and a step's projection is off by %s on average.",
		human.Seconds(s.ActualS), human.Seconds(s.ProjectedS), human.Percent(s.MAPEPct))
	main := lo.FirstOrEmpty(byUrgency(s.Findings))
	switch {
	case main.Kind == "impossible":
		return main.Message, page.Bad
	case s.Failed > 0:
		return text + " Some projections failed.", page.Bad
	case main.Kind != "":
		return main.Message + " " + text, page.Warn
	case s.MAPEPct < goodMAPE:
		return "No finding calls for action. " + text, page.Good
	}
	return text, ""
}

func seconds(v model.Optional[float64]) string { return human.Seconds(v.Or(math.NaN())) }

func number(v model.Optional[float64]) string { return human.Number(v.Or(math.NaN())) }

func percent(v model.Optional[float64]) string { return human.Percent(v.Or(math.NaN())) }

// ms returns one figure of a distribution of milliseconds.
func ms(d model.Optional[Distribution], figure func(Distribution) float64) string {
	return lo.Ternary(d.Known, human.Seconds(figure(d.Value)/1e3), human.Missing)
}

func p50(d Distribution) float64 { return d.P50 }
func p99(d Distribution) float64 { return d.P99 }

// facts returns the serving figures and the time's breakdown as phrases.
func (s *Summary) facts() []page.Fact {
	v := s.Serving
	facts := []page.Fact{
		{Name: "throughput", Value: fmt.Sprintf("%s prefill and %s decode tokens a second", human.Number(v.PrefillTokensPerS), human.Number(v.DecodeTokensPerS))},
		{Name: "batch", Value: countPhrase(v.BatchSize, "requests a step")},
	}
	add := func(name, format string, args ...any) {
		facts = append(facts, page.Fact{Name: name, Value: fmt.Sprintf(format, args...)})
	}
	d := v.Speculation.Value
	if v.Speculation.Known {
		add("speculation", "%s of draft tokens accepted: %s tokens a decode, %s accepted tokens a second",
			human.Percent(d.AcceptancePct), human.Number(d.TokensPerDraft), human.Number(d.AcceptedTokensPerS))
	}
	if v.TokenBudget.Known {
		add("budget", "%s of steps hold the full %s tokens", percent(v.AtBudgetPct), human.Count(v.TokenBudget.Value))
		if v.CapacityPerS.Known {
			facts[len(facts)-1].Value += fmt.Sprintf(", and run at %s tokens a second", number(v.CapacityPerS))
		}
	}
	if v.Queue.Known {
		add("queue", "%s", countPhrase(v.Queue.Value, "requests waiting"))
	}
	w := s.Work[allPhases]
	if w.Operators.Known {
		shares := w.Operators.Value.shares()
		add("operators", "linear %s, attention %s, head %s, communication %s, overhead %s", lo.ToAnySlice(shares)...)
	}
	if s.Terms != nil {
		add("terms", "%s", s.termShares())
	}
	if w.TFLOPS.Known {
		add("achieved", "%s TFLOP/s%s and %s GB/s%s a device", number(w.TFLOPS), ofPeak(w.ComputePct), number(w.BandwidthGBs), ofPeak(w.BandwidthPct))
	}
	return facts
}

func countPhrase(d Distribution, unit string) string {
	return fmt.Sprintf("%s %s on average; p50 %s, p99 %s, most %s", human.Number(d.Mean), unit, human.Count(int(d.P50)), human.Count(int(d.P99)), human.Count(int(d.Max)))
}

func ofPeak(pct model.Optional[float64]) string {
	return lo.Ternary(pct.Known, fmt.Sprintf(" (%.0f%% of peak)", pct.Value), "")
}

func (o Operators) shares() []string {
	total := model.Breakdown(o).Total()
	return lo.Map([]float64{o.Linear, o.Attention, o.Head, o.Communication, o.Overhead}, func(seconds float64, _ int) string {
		return human.Percent(100 * seconds / total)
	})
}
