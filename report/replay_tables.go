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
	"stepcheck/report/replay"
)

type (
	distribution = model.Optional[replay.Distribution]
	maybe        = model.Optional[float64]
)

func mean(d distribution) float64 { return d.Or(replay.Distribution{Mean: math.NaN()}).Mean }
func p50(d distribution) float64  { return d.Or(replay.Distribution{P50: math.NaN()}).P50 }
func p90(d distribution) float64  { return d.Or(replay.Distribution{P90: math.NaN()}).P90 }
func p99(d distribution) float64  { return d.Or(replay.Distribution{P99: math.NaN()}).P99 }

// figureColumns gives the lesser columns that reach, for a table that has many others.
func figureColumns[R any](lesser Reach, of func(R) *replay.Figures) []Column[R] {
	type row = replay.Figures
	return Within(of,
		Number("steps", "steps", human.Whole, func(f row) int { return f.Steps }),
		Number("", "actual", human.Seconds, func(f row) float64 { return f.ActualS }),
		Number("", "projected", human.Seconds, func(f row) float64 { return f.ProjectedS }).Only(lesser),
		Number("efficiency", "efficiency", human.Ratio, func(f row) float64 { return f.Efficiency }),
		Number("projected_s", "", nil, func(f row) float64 { return f.ProjectedS }),
		Number("actual_s", "", nil, func(f row) float64 { return f.ActualS }),
		Number("mape_pct", "MAPE", human.Percent, func(f row) float64 { return f.MAPEPct }),
		Number("bias_pct", "bias", human.Signed, func(f row) float64 { return f.BiasPct }),
		Number("p95_ape_pct", "p95 error", human.Percent, func(f row) float64 { return f.P95APEPct }).Only(lesser),
	)
}

func servingColumns[R any](of func(R) *replay.Serving) []Column[R] {
	type row = replay.Serving
	return Within(of,
		Number("prefill_tokens_per_s", "prefill/s", human.Number, func(v row) float64 { return v.PrefillTokensPerS }),
		Number("decode_tokens_per_s", "decode/s", human.Number, func(v row) float64 { return v.DecodeTokensPerS }),
		Number("mean_batch_size", "batch", human.Number, func(v row) float64 { return v.BatchSize.Mean }),
		Number("", "mean ITL", human.Millis, func(v row) float64 { return mean(v.TokenGapMS) }),
		Number("token_gap_p50_ms", "p50 ITL", human.Millis, func(v row) float64 { return p50(v.TokenGapMS) }).Only(OnPage),
		Number("token_gap_p90_ms", "", nil, func(v row) float64 { return p90(v.TokenGapMS) }),
		Number("token_gap_p99_ms", "p99 ITL", human.Millis, func(v row) float64 { return p99(v.TokenGapMS) }),
		Number("", "p99 TTFT", human.Millis, func(v row) float64 { return p99(v.TTFTMS) }),
		Number("token_budget", "budget", human.Whole, func(v row) model.Optional[int] { return v.TokenBudget }),
		Number("at_budget_pct", "at budget", human.Percent, func(v row) maybe { return v.AtBudgetPct }).Only(OnPage),
		Number("capacity_tokens_per_s", "capacity", human.Number, func(v row) maybe { return v.CapacityPerS }),
		Number("mean_queue", "", nil, func(v row) float64 { return mean(v.Queue) }),
	)
}

// tableOf returns a table whose first column names its rows.
func tableOf[R any](rows []R, first Column[R], rest ...[]Column[R]) Table {
	return NewTable(rows, append([]Column[R]{first}, slices.Concat(rest...)...)...)
}

// phaseNames returns "all" and then the phases that a map has, in order.
func phaseNames[T any](byPhase map[string]T) []string {
	return lo.Union([]string{replay.AllPhases}, slices.Sorted(maps.Keys(byPhase)))
}

func itself(name string) string { return name }

func phaseSection(s *Summary) Section {
	if s.Windows > 0 {
		return Section{}
	}
	figures := figureColumns(Everywhere, func(phase string) *replay.Figures { return new(lo.ValueOr(s.Phases, phase, s.Figures)) })
	return Section{Title: "Accuracy", Table: tableOf(phaseNames(s.Phases), Text("", "phase", itself), figures)}
}

// engineSection has the engines that findings are about first, since text shows only a few.
func engineSection(s *Summary) Section {
	type row = replay.EngineFigures
	named, others := lo.FilterReject(s.Engines, func(e row, _ int) bool { return slices.Contains(s.NamedEngines(), e.Engine) })
	return Section{Title: "By engine", Most: 8, Table: tableOf(append(named, others...),
		Text("", "engine", func(e row) string { return strings.TrimSpace(strconv.Itoa(e.Engine) + " " + e.Name) }),
		figureColumns(OnPage, func(e row) *replay.Figures { return e.Figures }), servingColumns(func(e row) *replay.Serving { return &e.Serving }))}
}

func stretchSection(s *Summary) Section {
	type row = replay.Stretch
	return Section{Table: NewTable(s.Stretches,
		Number("", "from", replay.Elapsed, func(r row) float64 { return r.StartS }),
		Text("", "date", func(r row) string { return s.Date(r.StartS) }),
		Number("", "running", human.Number, func(r row) float64 { return r.Running }),
		Number("", "waiting", human.Number, func(r row) maybe { return r.Waiting }),
		Number("", "mean ITL", human.Millis, func(r row) maybe { return r.ITLMS }),
		Number("", "efficiency", human.Ratio, func(r row) maybe { return r.Efficiency }),
		Text("", "95% interval", func(r row) string { return interval(human.Ratio, r.EfficiencyWithin) }),
	)}
}

func sizeSection(s *Summary) Section {
	type row = replay.SizeFigures
	return Section{Title: "By phase and size", Reach: OnPage, Table: tableOf(s.Sizes,
		Text("", "phase and size", func(c row) string { return c.Phase + ", " + stats.Range{Low: c.Min, High: c.Max}.Of(c.Unit) }),
		figureColumns(OnPage, func(c row) *replay.Figures { return &c.Figures }), []Column[row]{
			Number("", "mean step", human.Seconds, func(c row) float64 { return c.ActualS / float64(c.Steps) }),
			Number("", "tokens/s", human.Number, func(c row) float64 { return c.TokensPerS }),
		})}
}

func workSection(s *Summary) Section {
	if len(s.Work) == 0 {
		return Section{}
	}
	var operators []Column[string]
	for i, t := range operatorTerms(replay.Operators{}) {
		operators = append(operators, Number("", t.name, human.Percent, func(phase string) float64 {
			o := s.Work[phase].Operators.Value
			return 100 * operatorTerms(o)[i].seconds / o.Total()
		}))
	}
	return Section{
		Title: "Where the time goes", Reach: OnPage,
		Note: "The shares are the projector's. The rates are the model's FLOPs and bytes in the actual time, on one device.",
		Table: tableOf(phaseNames(s.Work), Text("", "phase", itself), operators, []Column[string]{
			Number("", "TFLOP/s", human.Number, func(phase string) maybe { return s.Work[phase].TFLOPS }),
			Number("", "of peak", human.Percent, func(phase string) maybe { return s.Work[phase].ComputePct }),
			Number("", "GB/s", human.Number, func(phase string) maybe { return s.Work[phase].BandwidthGBs }),
			Number("", "of peak", human.Percent, func(phase string) maybe { return s.Work[phase].BandwidthPct }),
		}),
	}
}

func termSection(s *Summary) Section {
	phases := lo.Map(phaseNames(s.Phases), func(phase string, _ int) Column[term] {
		return Number("", phase, human.Percent, func(t term) float64 {
			return 100 * s.Terms[phase][t.name] / lo.ValueOr(s.Phases, phase, s.Figures).ProjectedS
		})
	})
	return Section{
		Title: "The model's terms", Reach: OnPage, Note: "Each as a share of the phase's projected time. stepcheck diagnose says which are wrong.",
		Table: tableOf(ownTerms(s), Text("", "term", func(t term) string { return t.name }), phases),
	}
}

func latencySection(s *Summary) Section {
	v := s.Serving
	ms := map[string]distribution{"TTFT": v.TTFTMS, "queueing": v.QueueingMS, "ITL": v.TokenGapMS, "TPOT": v.TPOTMS, "E2EL": v.E2ELMS}
	known := slices.DeleteFunc([]string{"TTFT", "queueing", "ITL", "TPOT", "E2EL"}, func(name string) bool { return !ms[name].Known })
	return Section{Note: latencyNote(s), Table: NewTable(known,
		Text("", "latency", itself),
		Number("", "mean", human.Millis, func(name string) float64 { return mean(ms[name]) }).
			Range(func(name string) *[2]float64 { return ms[name].Value.MeanWithin }),
		Number("", "p50", human.Millis, func(name string) float64 { return p50(ms[name]) }),
		Number("", "p90", human.Millis, func(name string) float64 { return p90(ms[name]) }),
		Number("", "p99", human.Millis, func(name string) float64 { return p99(ms[name]) }),
		Text("", "p99 within", func(name string) string { return interval(human.Millis, ms[name].Value.P99Within) }),
		Number("", "longest", human.Millis, func(name string) float64 { return ms[name].Value.Max }),
	)}
}

func worstSection(s *Summary) Section {
	type row = replay.WorstStep
	return Section{Title: "Worst steps", Reach: OnPage, Table: NewTable(s.Worst,
		Number("", "step", human.Whole, func(w row) int { return w.Iteration }),
		Text("", "phase", func(w row) string { return w.Phase }),
		Number("", "requests", human.Whole, func(w row) int { return w.Requests }),
		Number("", "tokens", human.Whole, func(w row) int { return w.Tokens }),
		Number("", "context", human.Whole, func(w row) int { return w.Context }),
		Number("", "actual", human.Seconds, func(w row) float64 { return w.ActualS }),
		Number("", "projected", human.Seconds, func(w row) float64 { return w.ProjectedS }),
		Number("", "error", human.Signed, func(w row) float64 { return w.ErrorPct }),
		Text("", "in the log", func(w row) string { return place(w.Position, s.Log) }),
	)}
}

func slowestSection(s *Summary) Section {
	type row = replay.SlowRequest
	return Section{
		Title: "Slowest requests", Reach: OnPage,
		Note: "The five parts add up to a request's time in the log. Others' prefill is what other requests' prompts added to the steps that it waited for.",
		Table: NewTable(s.Latency.Slowest,
			Text("", "request", func(r row) string { return r.ID }),
			Text("", "by", func(r row) string { return strings.ToUpper(r.By) }),
			Number("", "prompt", human.Whole, func(r row) int { return r.PromptTokens }).Only(OnPage),
			Number("", "output", human.Whole, func(r row) int { return r.OutputTokens }).Only(OnPage),
			Number("", "E2EL", human.Seconds, func(r row) maybe { return r.E2ELS }).Only(OnPage),
			Number("", "TTFT", human.Seconds, func(r row) maybe { return r.TTFTS }).Only(OnPage),
			Number("", "queueing", human.Seconds, func(r row) maybe { return r.QueueingS }),
			Number("", "prefill", human.Seconds, func(r row) float64 { return r.PrefillS }),
			Number("", "decode", human.Seconds, func(r row) float64 { return r.DecodeS }),
			Number("", "others' prefill", human.Seconds, func(r row) float64 { return r.OthersPrefillS }),
			Number("", "preemption", human.Seconds, func(r row) float64 { return r.PreemptionS }),
			Text("", "steps", func(r row) string { return stats.Range{Low: r.FirstIteration, High: r.LastIteration}.String() }),
			Number("", "longest ITL", human.Seconds, func(r row) maybe { return r.LongestITLS }).Only(OnPage),
			Number("", "at step", human.Whole, func(r row) model.Optional[int] { return r.LongestITLIteration }).Only(OnPage),
		),
	}
}

// A summaryRow is the whole or a phase, of a run or of one of its engines.
type summaryRow struct {
	run           *Summary
	engine, phase string
	figures       replay.Figures
	serving       *replay.Serving // nil for a phase
	whole         *Summary        // nil for a phase or an engine
}

func summaryRows(s *Summary) (rows []summaryRow) {
	add := func(engine string, all replay.Figures, phases map[string]replay.Figures, serving *replay.Serving, whole *Summary) {
		rows = append(rows, summaryRow{s, engine, replay.AllPhases, all, serving, whole})
		for _, phase := range phaseNames(phases)[1:] {
			rows = append(rows, summaryRow{run: s, engine: engine, phase: phase, figures: phases[phase]})
		}
	}
	add("all", s.Figures, s.Phases, &s.Serving, s)
	for _, e := range s.Engines {
		if e.Figures != nil {
			add(strconv.Itoa(e.Engine), *e.Figures, e.Phases, &e.Serving, nil)
		}
	}
	return rows
}

func summarySection(runs ...*Summary) Section {
	type row = summaryRow
	serving := func(r row) *replay.Serving { return r.serving }
	return Section{File: "summary.csv", Reach: InFile, Table: tableOf(lo.FlatMap(runs, func(s *Summary, _ int) []row { return summaryRows(s) }),
		Text("phase", "", func(r row) string { return r.phase }),
		figureColumns(OnPage, func(r row) *replay.Figures { return &r.figures }),
		Within(func(r row) *Summary { return r.whole },
			Number("idle", "", nil, func(s Summary) int { return s.Idle }),
			Number("skipped", "", nil, func(s Summary) int { return s.Skipped }),
			Number("failed", "", nil, func(s Summary) int { return s.Failed }),
			Number("unsampled", "", nil, func(s Summary) int { return s.Unsampled }),
			Number("unselected", "", nil, func(s Summary) int { return s.Unselected })),
		servingColumns(serving),
		[]Column[row]{
			Text("engine", "", func(r row) string { return r.engine }),
			Text("log", "", func(r row) string { return r.run.Log }),
			Text("clock", "", func(r row) string { return r.run.Clock }),
			Text("detail", "", func(r row) string { return string(r.run.Detail) }),
			Number("simulated", "", nil, func(r row) int { return lo.Count([]bool{r.run.Simulated}, true) }),
		},
		Within(serving,
			Number("mean_ttft_ms", "", nil, func(v replay.Serving) float64 { return mean(v.TTFTMS) }),
			Number("p99_ttft_ms", "", nil, func(v replay.Serving) float64 { return p99(v.TTFTMS) }),
			Number("mean_e2el_ms", "", nil, func(v replay.Serving) float64 { return mean(v.E2ELMS) }),
			Number("p99_e2el_ms", "", nil, func(v replay.Serving) float64 { return p99(v.E2ELMS) }),
			Number("token_gap_mean_ms", "", nil, func(v replay.Serving) float64 { return mean(v.TokenGapMS) })),
	)}
}
