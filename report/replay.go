package report

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
	"stepcheck/report/replay"
)

// Options describe a replay.
type Options = replay.Options

// A Builder takes the results of a replay.
type Builder = replay.Builder

// A Summary is what a replay found.
type Summary = replay.Summary

// New starts the summary of a replay.
func New(options Options) (*Builder, error) { return replay.New(options) }

// OfReplay says what a replay found.
func OfReplay(s *Summary) *Document {
	d := &Document{
		Title: filepath.Base(s.Log), Subtitle: scoredAgainst(s), Simulated: s.Simulated,
		Facts:   []Fact{{"log", s.Log}, {"deployment", s.Described}, {"projector", s.Projector}, {s.Unit() + "s", stepCounts(s)}},
		Notes:   slices.Clone(s.Notes),
		Next:    actions(s.Findings),
		Figures: headlines(s),
		Data:    s, DataFile: summaryFile,
	}
	d.Verdict, d.Tone = replayVerdict(s)
	if s.Diagnose != "" {
		d.Next = lo.Union([]Action{action(s.Diagnose)}, d.Next)
	}
	if s.Windows > 0 && s.Projector == "" {
		d.Next = append(d.Next, Action{Text: "The log does not name its GPU. Give --device, and the steps' speed is judged too."})
	}
	for _, failure := range s.Failures {
		d.Notes = append(d.Notes, failure.String())
	}
	if s.Profile != nil {
		return ofProfile(d, s)
	}
	slowest := slowestSection(s)
	if s.Latency.Arrivals[string(replay.FromClient)] > 0 {
		slowest.Reach = Everywhere
	}
	d.Sections = []Section{
		{Plots: s.Plots.Course},
		findingsSection(s.Findings, s.Log),
		latencySection(s), {Facts: servingFacts(s)}, slowest,
		phaseSection(s), stretchSection(s), engineSection(s),
		{Plots: s.Plots.Errors},
		sizeSection(s), workSection(s), termSection(s), worstSection(s), summarySection(s),
	}
	return d
}

const summaryFile = "summary.json"

func scoredAgainst(s *Summary) string {
	return strings.Join(lo.Compact([]string{s.Described, s.Projector}), "; projector: ")
}

// stepCounts says how the log was read, and what was left out of the figures.
func stepCounts(s *Summary) string {
	if s.Windows > 0 {
		return fmt.Sprintf("%s, and %s idle, %s skipped; format %s", human.Count(s.Windows), human.Count(s.Idle), human.Count(s.Skipped), s.Format)
	}
	return fmt.Sprintf("%s scored, %s idle, %s skipped, %s failed; format %s, clock %s, detail %s",
		human.Count(s.Steps), human.Count(s.Idle), human.Count(s.Skipped), human.Count(s.Failed), s.Format, s.Clock, s.Detail)
}

// replayVerdict names the finding that matters most, and says how the projection fared.
func replayVerdict(s *Summary) (string, Tone) {
	text := fmt.Sprintf("The steps took %s against a projection of %s, and a step's projection is off by %s on average.",
		human.Seconds(s.ActualS), human.Seconds(s.ProjectedS), human.Percent(s.MAPEPct))
	if s.Windows > 0 {
		text = windowsVerdict(s)
	}
	main := lo.FirstOrEmpty(byUrgency(s.Findings))
	switch {
	case main.Kind == "impossible":
		return main.Message, Bad
	case s.Failed > 0:
		return text + " Some projections failed.", Bad
	case main.Kind != "":
		return main.Message + " " + text, Warn
	case s.MAPEPct < replay.GoodMAPE:
		return "No finding calls for action. " + text, Good
	}
	return text, ""
}

func windowsVerdict(s *Summary) string {
	itl, running := s.Serving.TokenGapMS, human.Number(s.Serving.BatchSize.Mean)
	if !itl.Known {
		return "The server was nearly idle."
	}
	text := fmt.Sprintf("Mean ITL was %s%s, with %s requests running.", human.Millis(itl.Value.Mean), within(human.Millis, itl.Value.MeanWithin), running)
	if wait := s.Serving.QueueingMS.Value.Mean; wait > s.Serving.E2ELMS.Value.Mean/10 {
		text += fmt.Sprintf(" A request waited %s in the queue on average.", human.Millis(wait))
	}
	if s.Efficiency > 0 {
		text += fmt.Sprintf(" The model's efficiency is %s%s.", human.Ratio(s.Efficiency), within(human.Ratio, s.EfficiencyWithin))
	}
	return text
}

// interval is empty if there are no ends, or they read the same.
func interval(unit Unit, ends *[2]float64) string {
	return sayIf(ends != nil, span(unit, lo.FromPtr(ends)))
}

func within(unit Unit, ends *[2]float64) string {
	return sayIf(interval(unit, ends) != "", " ("+interval(unit, ends)+")")
}

func sayIf(applies bool, text string) string {
	if applies {
		return text
	}
	return ""
}

// byUrgency puts the findings that make the others doubtful or explain them first, then
// those about the server, and last those about the projector.
func byUrgency(findings []replay.Finding) []replay.Finding {
	rank := map[string]int{"impossible": -2, "kv_full": -1, "timer": 1, "shape": 2, "extrapolation": 2}
	return slices.SortedStableFunc(slices.Values(findings), func(a, b replay.Finding) int { return rank[a.Kind] - rank[b.Kind] })
}

// actions returns the advice of the findings that matter most.
func actions(findings []replay.Finding) []Action {
	const most = 2
	sameAdvice := map[string]string{"lockstep": "interference"} // both ask for a smaller budget
	kinds := lo.UniqBy(byUrgency(findings), func(f replay.Finding) string { return cmp.Or(sameAdvice[f.Kind], f.Kind) })
	return lo.Map(lo.Slice(kinds, 0, most), func(f replay.Finding, _ int) Action { return action(f.Advice) })
}

func action(advice string) Action {
	text, command, _ := strings.Cut(advice, "\n")
	return Action{text, command}
}

// place returns a position without the file's name, if that is the log's.
func place(p model.Position, log string) string {
	if p.File == log {
		p.File = ""
	}
	return p.String()
}

func findingsSection(findings []replay.Finding, log string) Section {
	s := Section{Title: "Findings, by the time they account for", Most: 5, Empty: "No findings."}
	for _, f := range findings {
		places := lo.Map(f.At, func(m replay.Moment, i int) string {
			when := fmt.Sprintf("%s %s at %s", f.Unit, human.Count(m.Step), replay.Elapsed(m.AtS))
			return strings.Join(lo.Compact([]string{sayIf(i == 0, f.Date), when, place(m.Position, log)}), ", ")
		})
		s.Items = append(s.Items, Item{
			Label: f.Kind, Aside: replay.Elapsed(f.Seconds), Text: f.Message, Details: f.Evidence, Places: places, Action: action(f.Advice),
		})
	}
	return s
}

func headlines(s *Summary) []Figure {
	v := s.Serving
	return []Figure{
		{"Mean ITL", human.Millis(mean(v.TokenGapMS)), interval(human.Millis, v.TokenGapMS.Value.MeanWithin)},
		{"p99 ITL", human.Millis(p99(v.TokenGapMS)), "p50 " + human.Millis(p50(v.TokenGapMS))},
		{"p99 TTFT", human.Millis(p99(v.TTFTMS)), "p50 " + human.Millis(p50(v.TTFTMS))},
		{"Decode tokens/s", human.Number(v.DecodeTokensPerS), "prefill " + human.Number(v.PrefillTokensPerS)},
		{"Requests a step", human.Number(v.BatchSize.Mean), "most " + human.Whole(v.BatchSize.Max)},
		{"Efficiency", human.Ratio(s.Efficiency), "projected / actual"},
		{"MAPE", human.Percent(s.MAPEPct), fmt.Sprintf("bias %s, %s", human.Signed(s.BiasPct), human.Plural(s.Steps, "step"))},
	}
}

// servingFacts returns the serving figures and the time's breakdown as phrases.
func servingFacts(s *Summary) (facts []Fact) {
	add := func(known bool, name, format string, args ...any) {
		if known {
			facts = append(facts, Fact{name, fmt.Sprintf(format, args...)})
		}
	}
	v, w, drafts := s.Serving, s.Work[replay.AllPhases], s.Serving.Speculation.Value
	add(loadPhrase(s) != "", "load", "%s", loadPhrase(s))
	add(true, "throughput", "%s prefill and %s decode tokens a second", human.Number(v.PrefillTokensPerS), human.Number(v.DecodeTokensPerS))
	add(true, "batch", "%s", countPhrase(v.BatchSize, map[string]string{"step": "requests a step", "window": "requests running"}[s.Unit()]))
	add(v.Speculation.Known, "speculation", "%s of draft tokens accepted: %s tokens a decode, %s accepted tokens a second",
		human.Percent(drafts.AcceptancePct), human.Number(drafts.TokensPerDraft), human.Number(drafts.AcceptedTokensPerS))
	add(v.TokenBudget.Known, "budget", "%s of steps hold the full %s tokens%s", human.Percent(v.AtBudgetPct.Value), human.Count(v.TokenBudget.Value),
		ifKnown(v.CapacityPerS, ", and run at %s tokens a second"))
	add(v.Queue.Known, "queue", "%s", countPhrase(v.Queue.Value, "requests waiting"))
	add(v.KVUsagePct.Known, "KV cache", "%s in use on average", human.Percent(v.KVUsagePct.Value))
	add(w.Operators.Known, "operators", "%s", shares(operatorTerms(w.Operators.Value), w.Operators.Value.Total()))
	add(s.Terms != nil, "terms", "%s", shares(ownTerms(s), s.ProjectedS))
	add(w.TFLOPS.Known, "achieved", "%s TFLOP/s%s and %s GB/s%s a device", human.Number(w.TFLOPS.Value), ifKnown(w.ComputePct, " (%s%% of peak)"),
		human.Number(w.BandwidthGBs.Value), ifKnown(w.BandwidthPct, " (%s%% of peak)"))
	return facts
}

func loadPhrase(s *Summary) string {
	l := s.Load
	hits := ifKnown(l.PrefixHitPct, "prefix hit rate %s%%")
	if !s.Deployment.EnablePrefixCaching.Or(true) {
		hits = "prefix caching is off"
	}
	parts := []string{ifKnown(l.PromptTokens, "%s tokens in") + ifKnown(l.OutputTokens, ", %s out")}
	if l.RequestsPerS.Known {
		parts = []string{human.Number(l.RequestsPerS.Value) + " requests a second", parts[0]}
	}
	if l.Estimated && parts[0] != "" {
		parts[len(parts)-1] += " (all from the KV usage)"
	}
	return strings.Join(lo.Compact(append(parts, ifKnown(l.Concurrency, "%s in flight"), hits)), "; ")
}

func ifKnown(v model.Optional[float64], format string) string {
	return sayIf(v.Known, fmt.Sprintf(format, human.Whole(math.Round(v.Value))))
}

func countPhrase(d replay.Distribution, unit string) string {
	if math.IsNaN(d.P99) {
		return human.Number(d.Mean) + " " + unit + " on average"
	}
	return fmt.Sprintf("%s %s on average; p50 %s, p99 %s, most %s", human.Number(d.Mean), unit, human.Whole(d.P50), human.Whole(d.P99), human.Whole(d.Max))
}

// A term is a named part of some time.
type term struct {
	name    string
	seconds float64
}

func operatorTerms(o replay.Operators) []term {
	return []term{{"linear", o.Linear}, {"attention", o.Attention}, {"head", o.Head}, {"communication", o.Communication}, {"overhead", o.Overhead}}
}

func ownTerms(s *Summary) (terms []term) {
	all := s.Terms[replay.AllPhases]
	for _, name := range slices.Sorted(maps.Keys(all)) {
		terms = append(terms, term{name, all[name]})
	}
	return terms
}

// shares returns "gemm 71.2%, kv_read 28.8%".
func shares(terms []term, total float64) string {
	return strings.Join(lo.Map(terms, func(t term, _ int) string { return t.name + " " + human.Percent(100*t.seconds/total) }), ", ")
}

// latencyNote says what made the slowest hundredth of the ITLs and of the TTFTs, and what the latencies include.
func latencyNote(s *Summary) (note string) {
	const leastPct = 5
	if s.Windows > 0 && !s.Serving.TTFTMS.Known {
		return "These follow from the requests that ran and waited (Little's law). This log shows no percentile and no TTFT."
	} else if s.Windows > 0 {
		return "Percentiles are known only to within the buckets of the server's histograms."
	}
	words := map[string]string{
		"decode": "slow decode steps", "others_prefill": "other requests' prefills", "preemption": "preemptions",
		"queueing": "queueing", "prefill": "their own prefill",
	}
	if s.Has("lockstep") {
		words["decode"] = "decode steps, which wait for other engines"
	}
	tail := func(name string, pct map[string]float64) string {
		large := slices.DeleteFunc(slices.Sorted(maps.Keys(pct)), func(part string) bool { return pct[part] < leastPct })
		if len(large) == 0 {
			return ""
		}
		slices.SortStableFunc(large, func(a, b string) int { return cmp.Compare(pct[b], pct[a]) })
		phrases := lo.Map(large, func(part string, _ int) string { return fmt.Sprintf("%s (%.0f%%)", words[part], pct[part]) })
		return fmt.Sprintf("The slowest 1%% of %s come from %s. ", name, strings.Join(phrases, ", "))
	}
	return tail("ITLs", s.Latency.ITLTailPct) + tail("TTFTs", s.Latency.TTFTTailPct) + latencyBasis(s.Latency)
}

func latencyBasis(l replay.Latency) string {
	if l.Requests == 0 {
		return "TTFT and E2EL need a log with request ids."
	}
	text := human.Plural(l.Requests, "request")
	if l.CutAtStart+l.CutAtEnd > 0 {
		text += fmt.Sprintf(" (%s began before the log, %s outlasted it)", human.Count(l.CutAtStart), human.Count(l.CutAtEnd))
	}
	words := map[requests.Evidence]string{
		replay.FromClient: "queueing is the client's time less the steps'", requests.Recorded: "arrivals are the server's",
		requests.Queue: "arrivals are inferred from the queue's length", requests.FirstStep: "the log shows no queueing, so TTFT and E2EL leave it out",
	}
	for _, from := range slices.Sorted(maps.Keys(l.Arrivals)) {
		text += "; " + sayIf(len(l.Arrivals) > 1, "for "+human.Count(l.Arrivals[from])+", ") + words[requests.Evidence(from)]
	}
	return text + "."
}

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
			return sayIf(t.Class == model.Communication.String() && s.Profile.WaitS == 0 && t.ActualS > 0,
				"This includes any wait for other ranks. Give all their traces to tell it apart.")
		}),
		Number("", "share", human.Percent, func(t row) float64 { return 100 * t.ActualS / s.ActualS }),
		Number("", "projected", human.Seconds, func(t row) model.Optional[float64] { return t.ProjectedS }).Caveat(func(t row) string {
			return sayIf(t.Class == model.Attention.String() && s.Profile.NoContexts,
				"Attention is not judged: the trace's marks lack contexts. The total counts it as measured.")
		}),
		Number("", "efficiency", human.Ratio, func(t row) model.Optional[float64] {
			return model.Optional[float64]{Value: t.ProjectedS.Value / t.ActualS, Known: t.ProjectedS.Known && t.ActualS > 0}
		}),
		Number("", "of roofline", human.Percent, func(t row) model.Optional[float64] { return t.RooflinePct }).Caveat(func(t row) string {
			return sayIf(t.RooflinePct.Known && t.Class == model.Experts.String(),
				"This roofline has every token go to the same experts. Real routing reads more of them.")
		}),
		Text("", "model's terms", func(t row) string { return strings.Join(lo.Without(t.ModelTerms, t.Class), ", ") }),
	)
}

func kernelTable(kernels []model.KernelSum) Table {
	const width = 64
	type row = model.KernelSum
	return NewTable(kernels,
		Text("", "class", func(k row) string { return cmp.Or(sayIf(k.Unknown, "unknown"), k.Class.String()) }),
		Number("", "time", human.Seconds, func(k row) float64 { return k.Seconds }),
		Number("", "calls", human.Whole, func(k row) int { return k.Calls }),
		Text("", "kernel", func(k row) string { return lo.Ellipsis(strings.TrimPrefix(k.Name, "void "), width) }),
	)
}
