package report

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/report/replay"
)

// ofProfile completes the document for a profiler's trace, which tells terms and no latencies.
func ofProfile(d *Document, s *Summary) *Document {
	p := s.Profile
	d.Figures = d.Figures[len(d.Figures)-2:]
	miss := func(t *replay.MeasuredTerm) float64 { return math.Abs(t.ProjectedS.Or(t.ActualS) - t.ActualS) }
	worst := lo.MaxBy(p.Rows, func(a, b *replay.MeasuredTerm) bool { return miss(a) > miss(b) })
	if len(s.Findings) == 0 && s.Failed == 0 {
		d.Verdict = fmt.Sprintf("The kernels took %s against a projection of %s.", human.Seconds(s.ActualS), human.Seconds(s.ProjectedS))
	}
	if 100*miss(worst) > replay.GoodMAPE*s.ActualS {
		d.Tone = cmp.Or(lo.Without([]Tone{d.Tone, Warn}, Good)...)
		d.Verdict += fmt.Sprintf(" The largest miss is in %s: %s against %s.", worst.Class, human.Seconds(worst.ActualS), human.Seconds(worst.ProjectedS.Value))
	}
	if p.NoContexts {
		d.Next = append(d.Next, Action{Text: "To judge attention, give a recorder's log of the run with --contexts, or trace with detailed_trace_annotation."})
	}
	if p.UnknownPct > 100*projector.MuchUnknown {
		d.Next = append(d.Next, Action{Text: "No pattern knows " + human.Percent(p.UnknownPct) + " of the kernels' time, which counts as other. Class it with --kernel-classes."})
	}
	facts := []Fact{{"unknown kernels", human.Percent(p.UnknownPct) + " of the time"}, {"gaps", human.Seconds(p.GapsS) + " between kernels: the host's time under a profiler, not scored"}}
	if p.WaitS > 0 {
		facts = append(facts, Fact{"wait", human.Seconds(p.WaitS) + " in collectives for the slowest rank, not scored"})
	}
	d.Sections = []Section{
		{Plots: s.Plots.Course}, {Title: "Terms", Table: measuredTable(s), Facts: facts}, phaseSection(s), engineSection(s),
		{Title: "The largest kernels", Table: kernelTable(p.Kernels)}, {Plots: s.Plots.Errors}, sizeSection(s), summarySection(s),
	}
	return d
}

func measuredTable(s *Summary) Table {
	type row = *replay.MeasuredTerm
	return NewTable(s.Profile.Rows,
		Text("", "class", func(t row) string { return t.Class }),
		Number("", "measured", human.Seconds, func(t row) float64 { return t.ActualS }).Caveat(func(t row) string {
			if t.Class == model.Communication.String() && s.Profile.WaitS == 0 && t.ActualS > 0 {
				return "This includes any wait for other ranks. Give all their traces to tell it apart."
			}
			return ""
		}),
		Number("", "share", human.Percent, func(t row) float64 { return 100 * t.ActualS / s.ActualS }),
		Number("", "projected", human.Seconds, func(t row) model.Optional[float64] { return t.ProjectedS }).Caveat(func(t row) string {
			if t.Class == model.Attention.String() && s.Profile.NoContexts {
				return "Attention is not judged: the trace's marks lack contexts. The total counts it as measured."
			}
			return ""
		}),
		Number("", "efficiency", human.Ratio, func(t row) model.Optional[float64] {
			return model.Optional[float64]{Value: t.ProjectedS.Value / t.ActualS, Known: t.ProjectedS.Known && t.ActualS > 0}
		}),
		Number("", "of roofline", human.Percent, func(t row) model.Optional[float64] { return t.RooflinePct }).Caveat(func(t row) string {
			if t.RooflinePct.Known && t.Class == model.Experts.String() {
				return "This roofline has every token go to the same experts. Real routing reads more of them."
			}
			return ""
		}),
		Text("", "model's terms", func(t row) string { return strings.Join(lo.Without(t.ModelTerms, t.Class), ", ") }),
	)
}

func kernelTable(kernels []model.KernelSum) Table {
	const width = 64
	type row = model.KernelSum
	return NewTable(kernels,
		Text("", "class", func(k row) string {
			if k.Unknown {
				return "unknown"
			}
			return k.Class.String()
		}),
		Number("", "time", human.Seconds, func(k row) float64 { return k.Seconds }),
		Number("", "calls", human.Whole, func(k row) int { return k.Calls }),
		Text("", "kernel", func(k row) string { return lo.Ellipsis(strings.TrimPrefix(k.Name, "void "), width) }),
	)
}
