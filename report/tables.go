package report

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/table"
)

// The tables here are shared by the terminal and the page.

func row(first string, rest ...[]string) []string {
	return append([]string{first}, slices.Concat(rest...)...)
}

func figuresHeader() []string {
	return []string{"steps", "actual", "projected", "efficiency", "MAPE", "bias", "p95 error"}
}

func (f *Figures) cells() []string {
	if f == nil {
		return slices.Repeat([]string{human.Missing}, len(figuresHeader()))
	}
	return []string{
		human.Count(f.Steps), human.Seconds(f.ActualS), human.Seconds(f.ProjectedS), human.Ratio(f.Efficiency),
		human.Percent(f.MAPEPct), human.Signed(f.BiasPct), human.Percent(f.P95APEPct),
	}
}

func servingHeader() []string {
	return []string{"batch", "prefill/s", "decode/s", "p50 ITL", "p99 ITL", "p99 TTFT", "budget", "at budget", "capacity"}
}

func (s Serving) cells() []string {
	budget := lo.Ternary(s.TokenBudget.Known, human.Count(s.TokenBudget.Value), human.Missing)
	return []string{
		human.Number(s.BatchSize.Mean), human.Number(s.PrefillTokensPerS), human.Number(s.DecodeTokensPerS),
		ms(s.TokenGapMS, p50), ms(s.TokenGapMS, p99), ms(s.TTFTMS, p99), budget, percent(s.AtBudgetPct), number(s.CapacityPerS),
	}
}

// phaseNames returns "all" and then the phases that a map has, in order.
func phaseNames[T any](byPhase map[string]T) []string {
	return append([]string{allPhases}, slices.DeleteFunc(slices.Sorted(maps.Keys(byPhase)), func(name string) bool { return name == allPhases })...)
}

func (s *Summary) phaseTable() table.Table {
	t := table.Table{Header: row("phase", figuresHeader())}
	for _, phase := range phaseNames(s.Phases) {
		f := lo.ValueOr(s.Phases, phase, s.Figures)
		t.Add(row(phase, f.cells())...)
	}
	return t
}

func engineTable(engines []EngineFigures) table.Table {
	t := table.Table{Header: row("engine", figuresHeader(), servingHeader())}
	for _, e := range engines {
		t.Add(row(strconv.Itoa(e.Engine), e.cells(), e.Serving.cells())...)
	}
	return pick(t, "engine", "steps", "actual", "efficiency", "MAPE", "batch", "prefill/s", "decode/s", "p50 ITL", "p99 ITL")
}

// pick returns the named columns of t.
func pick(t table.Table, names ...string) table.Table {
	picked := table.Table{Header: names, Rows: make([][]string, len(t.Rows))}
	for i, name := range names {
		column := slices.Index(t.Header, name)
		if t.AlignsLeft(column) {
			picked.Left = append(picked.Left, i)
		}
		for r, cells := range t.Rows {
			picked.Rows[r] = append(picked.Rows[r], cells[column])
		}
	}
	return picked
}

func (s *Summary) sizeTable() table.Table {
	t := table.Table{Header: row("phase", []string{"size"}, figuresHeader(), []string{"mean step", "tokens/s"}), Left: []int{1}}
	for _, c := range s.Sizes {
		unit := lo.Ternary(c.Max == 1, strings.TrimSuffix(c.Unit, "s"), c.Unit)
		t.Add(row(c.Phase, []string{stats.Range{Low: c.Min, High: c.Max}.String() + " " + unit}, c.cells(),
			[]string{human.Seconds(c.ActualS / float64(c.Steps)), human.Number(c.TokensPerS)})...)
	}
	return t
}

func (s *Summary) workTable() table.Table {
	t := table.Table{Header: []string{"phase", "linear", "attention", "head", "communication", "overhead", "TFLOP/s", "of peak", "GB/s", "of peak"}}
	if len(s.Work) == 0 {
		return t
	}
	for _, phase := range phaseNames(s.Work) {
		w := s.Work[phase]
		operators := w.Operators.Or(Operators{Linear: math.NaN()})
		t.Add(row(phase, operators.shares(), []string{number(w.TFLOPS), percent(w.ComputePct), number(w.BandwidthGBs), percent(w.BandwidthPct)})...)
	}
	return t
}

// place returns a position without the file's name, if that is the run's.
func (s *Summary) place(p model.Position) string {
	if p.File == s.Log {
		p.File = ""
	}
	return p.String()
}

func (s *Summary) worstTable(n int) table.Table {
	t := table.Table{Header: []string{"step", "phase", "requests", "tokens", "context", "actual", "projected", "error", "in the log"}, Left: []int{1, 8}}
	for _, w := range s.Worst[:min(n, len(s.Worst))] {
		t.Add(human.Count(w.Iteration), w.Phase, human.Count(w.Requests), human.Count(w.Tokens), human.Count(w.Context),
			human.Seconds(w.ActualS), human.Seconds(w.ProjectedS), human.Signed(w.ErrorPct), s.place(w.Position))
	}
	return t
}

func (s *Summary) slowestTable() table.Table {
	t := table.Table{Left: []int{1}, Header: []string{
		"request", "by", "prompt", "output", "E2EL", "TTFT", "queueing", "prefill", "decode", "others' prefill", "preemption",
		"steps", "longest ITL", "at step",
	}}
	for _, r := range s.Latency.Slowest {
		t.Add(r.ID, strings.ToUpper(r.By), human.Count(r.PromptTokens), human.Count(r.OutputTokens), seconds(r.E2ELS), seconds(r.TTFTS),
			seconds(r.QueueingS), human.Seconds(r.PrefillS), human.Seconds(r.DecodeS), human.Seconds(r.OthersPrefillS), human.Seconds(r.PreemptionS),
			stats.Range{Low: r.FirstIteration, High: r.LastIteration}.String(), seconds(r.LongestITLS),
			lo.Ternary(r.LongestITLIteration.Known, human.Count(r.LongestITLIteration.Value), human.Missing))
	}
	return t
}
