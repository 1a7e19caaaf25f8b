package report

import (
	"encoding/csv"
	"io"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/plots"
	"stepcheck/report/internal/tally"
	"stepcheck/report/page"
)

const (
	iterationsFile  = "iterations.csv"
	requestsFile    = "requests.csv"
	summaryCSVFile  = "summary.csv"
	summaryJSONFile = "summary.json"
)

// Files lists every file that a report may have. Which ones it has depends on the log, so
// a caller that reuses a folder should remove those that were not written again.
func Files() []string {
	names := []string{iterationsFile, requestsFile, summaryCSVFile, summaryJSONFile, page.File}
	for _, plot := range append(plots.Names(), itlPlot, capacityPlot) {
		names = append(names, page.PlotFile(plot))
	}
	return names
}

func (b *Builder) writeFiles(t *tally.Tally, s *Summary, history *gpu.History) error {
	err := b.iterations.Flush()
	if err != nil {
		return err
	}
	if b.requests != nil {
		err := b.requests.Flush()
		if err != nil {
			return err
		}
	}
	limit := peakOf(b.options.Deployment)
	run := plots.Run{
		Tally: t, Simulated: s.Simulated, WallClock: s.Latency.WallClock, PeakFLOPs: limit.flops, PeakBandwidth: limit.bandwidth, Telemetry: history,
		Named: s.namedEngines(),
	}
	s.page = s.newPage(run, b.options.Command)
	return b.options.Create.results(s, []*Summary{s}, s.page)
}

// results writes the files that one run and several both have; document goes into the JSON.
func (create CreateFunc) results(document any, runs []*Summary, p *page.Page) error {
	return p.WriteFiles(create, page.Files{
		summaryJSONFile: page.JSON(document),
		summaryCSVFile:  func(w io.Writer) error { return writeCSV(w, runs) },
	})
}

// writeCSV writes a row for the whole and for each phase: of each run, and of each of its engines.
func writeCSV(w io.Writer, runs []*Summary) error {
	records := [][]string{{
		"phase", "steps", "efficiency", "projected_s", "actual_s", "mape_pct", "bias_pct", "p95_ape_pct",
		"idle", "skipped", "failed", "unsampled", "unselected",
		"prefill_tokens_per_s", "decode_tokens_per_s", "mean_batch_size", "token_gap_p50_ms", "token_gap_p90_ms", "token_gap_p99_ms",
		"token_budget", "at_budget_pct", "capacity_tokens_per_s", "mean_queue",
		"engine", "log", "clock", "detail", "simulated", "mean_ttft_ms", "p99_ttft_ms", "mean_e2el_ms", "p99_e2el_ms",
	}}
	for _, s := range runs {
		leftOut := fields(float64(s.Idle), float64(s.Skipped), float64(s.Failed), float64(s.Unsampled), float64(s.Unselected))
		records = append(records, s.records("all", s.Figures, s.Phases, leftOut, s.Serving)...)
		for _, e := range s.Engines {
			if e.Figures != nil {
				records = append(records, s.records(strconv.Itoa(e.Engine), *e.Figures, e.Phases, make([]string, len(leftOut)), e.Serving)...)
			}
		}
	}
	return csv.NewWriter(w).WriteAll(records)
}

// records returns rows of summary.csv. Only the whole's has the totals.
func (s *Summary) records(engine string, whole Figures, phases map[string]Figures, leftOut []string, v Serving) [][]string {
	totals := slices.Concat(leftOut, v.fields())
	latencies := append(fieldsIf(v.TTFTMS, v.TTFTMS.Value.Mean, v.TTFTMS.Value.P99), fieldsIf(v.E2ELMS, v.E2ELMS.Value.Mean, v.E2ELMS.Value.P99)...)
	var records [][]string
	simulated := map[bool]string{false: "0", true: "1"}[s.Simulated]
	for _, phase := range phaseNames(phases) {
		f := lo.ValueOr(phases, phase, whole)
		figures := fields(float64(f.Steps), f.Efficiency, f.ProjectedS, f.ActualS, f.MAPEPct, f.BiasPct, f.P95APEPct)
		records = append(records, row(phase, figures, totals, []string{engine, human.CSVText(s.Log), human.CSVText(s.Clock), string(s.Detail), simulated}, latencies))
		totals, latencies = make([]string, len(totals)), make([]string, len(latencies))
	}
	return records
}

func (s Serving) fields() []string {
	gap := s.TokenGapMS.Value
	return slices.Concat(fields(s.PrefillTokensPerS, s.DecodeTokensPerS, s.BatchSize.Mean),
		fieldsIf(s.TokenGapMS, gap.P50, gap.P90, gap.P99),
		fieldsIf(s.TokenBudget, float64(s.TokenBudget.Value), s.AtBudgetPct.Value),
		fieldsIf(s.CapacityPerS, s.CapacityPerS.Value), fieldsIf(s.Queue, s.Queue.Value.Mean))
}

func fields(values ...float64) []string {
	return lo.Map(values, func(v float64, _ int) string { return human.Cell(model.Some(v)) })
}

// fieldsIf returns the values, or empty fields if what they come from is missing.
func fieldsIf[T any](source model.Optional[T], values ...float64) []string {
	if !source.Known {
		return make([]string, len(values))
	}
	return fields(values...)
}
