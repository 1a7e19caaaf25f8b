package report

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/internal/plots"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

func (s *Summary) newPage(run plots.Run, command string) *page.Page {
	p := &page.Page{
		Title: filepath.Base(s.Log), Subtitle: s.subtitle(), Simulated: s.Simulated, Next: s.actions(), Figures: s.headlines(),
		Opening:    append(plots.Latency(run), plots.Load(run)),
		Notes:      slices.Clone(s.Notes),
		Findings:   lo.Map(s.Findings, func(f Finding, _ int) page.Finding { return f.card(s.place) }),
		NoFindings: "None: no overload, interference, preemption, slowdown or faulty timer shows, and no range of batches stands out.",
		Lead: []page.Table{
			{Title: "Serving", Table: s.servingTable(), Note: s.latencyNote()},
			{Title: "Slowest requests", Table: s.slowestTable(), Note: "The five parts add up to a request's time in the log. Others' prefill is what other requests' prompts added to the steps that it waited for."},
		},
		Plots: plots.Of(run),
		Tables: []page.Table{
			{Title: "By phase", Table: s.phaseTable(), Note: "Efficiency is projected / actual. A step's error is (projected - actual) / actual: MAPE is its mean size, and bias its mean."},
			{Title: "By engine", Table: engineTable(s.Engines)},
			{Title: "By phase and size", Table: s.sizeTable()},
			{Title: "Where the time goes", Table: s.workTable(), Note: "The shares are the projector's. The rates are the model's FLOPs and bytes in the actual time, on one device."},
			{Title: "The model's terms", Table: s.termTable(), Note: "Each as a share of the phase's projected time. stepcheck diagnose says which are wrong."},
			{Title: "Worst steps", Table: s.worstTable(worstSteps)},
		},
		Deployment: s.setting(), Command: command,
	}
	p.Verdict, p.Tone = s.verdict()
	for _, failure := range s.Failures {
		p.Notes = append(p.Notes, failure.String())
	}
	return p
}

func (s *Summary) headlines() []page.Figure {
	v := s.Serving
	figures := []page.Figure{
		{Label: "p99 ITL", Value: ms(v.TokenGapMS, p99), Hint: "p50 " + ms(v.TokenGapMS, p50)},
		{Label: "p99 TTFT", Value: ms(v.TTFTMS, p99), Hint: "p50 " + ms(v.TTFTMS, p50)},
		{Label: "Decode tokens/s", Value: human.Number(v.DecodeTokensPerS), Hint: "prefill " + human.Number(v.PrefillTokensPerS)},
		{Label: "Requests a step", Value: human.Number(v.BatchSize.Mean), Hint: "most " + human.Count(int(v.BatchSize.Max))},
		{Label: "Efficiency", Value: human.Ratio(s.Efficiency), Hint: "projected / actual"},
		{Label: "MAPE", Value: human.Percent(s.MAPEPct), Hint: fmt.Sprintf("bias %s, %s", human.Signed(s.BiasPct), human.Plural(s.Steps, "step"))},
	}
	return slices.DeleteFunc(figures, func(f page.Figure) bool { return f.Value == human.Missing })
}

func (f Finding) action() page.Action {
	text, command, _ := strings.Cut(f.Advice, "\n")
	return page.Action{Text: text, Command: command}
}

// actions returns the advice of the findings that matter most.
func actions(findings []Finding) []page.Action {
	const most = 2
	kinds := lo.UniqBy(byUrgency(findings), func(f Finding) string {
		return lo.Ternary(f.Kind == "lockstep", "interference", f.Kind) // both ask for a smaller budget
	})
	return lo.Map(lo.Slice(kinds, 0, most), func(f Finding, _ int) page.Action { return f.action() })
}

func (f Finding) card(place func(model.Position) string) page.Finding {
	return page.Finding{
		Kind: f.Kind, Cost: human.Seconds(f.Seconds), Message: f.Message, Evidence: f.Evidence, Advice: f.action().Text, Command: f.action().Command,
		Lines: lo.Map(f.Lines, func(p model.Position, _ int) string { return place(p) }),
	}
}

func (s *Summary) servingTable() table.Table {
	v := s.Serving
	t := v.latencyTable("figure", "most")
	single := func(name, value string) {
		if value != human.Missing {
			t.Add(name, value, "", "", "", "")
		}
	}
	count := func(n float64) string { return lo.Ternary(n == float64(int(n)), human.Count(int(n)), human.Number(n)) }
	addDistribution(&t, "requests a step", model.Some(v.BatchSize), count)
	addDistribution(&t, "requests waiting", v.Queue, count)
	single("prefill tokens a second", human.Number(v.PrefillTokensPerS))
	single("decode tokens a second", human.Number(v.DecodeTokensPerS))
	d := v.Speculation.Value
	if v.Speculation.Known {
		single("accepted tokens a second", human.Number(d.AcceptedTokensPerS))
		single("draft tokens accepted", human.Percent(d.AcceptancePct))
	}
	single(fmt.Sprintf("steps at the budget of %s tokens", human.Count(v.TokenBudget.Value)), percent(v.AtBudgetPct))
	single("tokens a second in those steps", number(v.CapacityPerS))
	return t
}

// setting lists what is known of the deployment and the log.
func (s *Summary) setting() []page.Fact {
	d := s.Deployment
	count := func(n int) string { return lo.Ternary(n == 0, "", strconv.Itoa(n)) }
	toggle := func(on model.Optional[bool]) string { return lo.Ternary(on.Value, "yes", "") }
	facts := []page.Fact{
		{Name: "model", Value: d.Model}, {Name: "device", Value: d.Device},
		{Name: "tensor-parallel size", Value: count(d.TP)}, {Name: "engines", Value: count(max(d.DP, len(s.Engines)))},
		{Name: "expert-parallel", Value: toggle(d.ExpertParallel)},
		{Name: "weight bits", Value: d.WeightBits}, {Name: "KV bits", Value: d.KVBits},
		{Name: "scheduling", Value: d.Scheduling}, {Name: "eager", Value: toggle(d.Eager)},
		{Name: "projector", Value: s.Projector}, {Name: "log", Value: s.Log}, {Name: "steps", Value: s.counts()},
	}
	return slices.DeleteFunc(facts, func(f page.Fact) bool { return f.Value == "" })
}
