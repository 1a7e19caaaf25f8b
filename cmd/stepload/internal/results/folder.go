package results

import (
	"encoding/csv"
	"io"
	"strconv"
	"time"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report/page"
)

// SummaryFiles lists what WriteFolder may write or remove.
func SummaryFiles() []string {
	return []string{
		page.File, "summary.json", "summary.csv", "requests.csv", serverFile,
		"plots/ttft.png", "plots/tpot.png", "plots/e2el.png", "plots/requests.png", "plots/throughput.png",
	}
}

// RunFiles lists what a run's folder may hold.
func RunFiles() []string { return append(SummaryFiles(), RecordsFile, TelemetryFile) }

// ComparisonFiles lists what WriteComparison may write or remove, as globs.
func ComparisonFiles() []string {
	return []string{page.File, "comparison.json", "comparison.csv", "plots/comparison-*.png"}
}

// WriteFolder writes all that is made from a run's records: report.html, summary.json,
// the CSV files and the plots.
func WriteFolder(dir string, s *metrics.Summary) error {
	files := page.Files{
		"summary.json": page.JSON(s),
		"summary.csv":  func(w io.Writer) error { return writeSummaryCSV(w, []Run{{Summary: s}}) },
		"requests.csv": func(w io.Writer) error { return writeRequestsCSV(w, s) },
	}
	if len(s.Ending.Server) > 0 {
		files[serverFile] = func(w io.Writer) error { return writeServerCSV(w, s) }
	}
	return Write(dir, RunPage(s), files, SummaryFiles()...)
}

const serverFile = "server-metrics.csv"

// Write replaces a page and its files together, and removes the stale ones that it has not written.
func Write(dir string, p *page.Page, files page.Files, stale ...string) error {
	out, err := outdir.Create(dir)
	if err != nil {
		return err
	}
	defer out.Discard()
	err = p.WriteFiles(out.File, files)
	if err != nil {
		return err
	}
	return out.Commit(stale...)
}

// flatFigures returns every figure of a summary that has a key of its own.
func flatFigures(s *metrics.Summary) []record.Figure {
	figures := append(s.Totals(), s.Means()...)
	for _, l := range s.Latencies() {
		figures = append(figures, s.Statistics(l)...)
	}
	for _, f := range s.Failures {
		figures = append(figures, record.Figure{Key: "failed_" + string(f.Cause), Value: float64(f.Count)})
	}
	return append(figures, s.Counts()...)
}

// writeSummaryCSV writes a row for each run, with the keys of the JSON as columns.
func writeSummaryCSV(w io.Writer, runs []Run) error {
	columns := align(figuresOf(runs, flatFigures))
	out := csv.NewWriter(w)
	header := []string{"run", "label", "backend", "model_id", "simulated"}
	for _, c := range columns {
		header = append(header, human.CSVText(c.key))
	}
	_ = out.Write(header) // an error stays, for the end
	for i, run := range runs {
		h := run.Summary.Header
		row := []string{human.CSVText(h.Run), human.CSVText(run.title()), human.CSVText(h.Backend), human.CSVText(h.Model), strconv.FormatBool(h.Simulated)}
		for _, c := range columns {
			row = append(row, cell(c.values[i], func(v float64) string { return strconv.FormatFloat(v, 'f', -1, 64) }))
		}
		_ = out.Write(row)
	}
	out.Flush()
	return out.Error()
}

func writeRequestsCSV(w io.Writer, s *metrics.Summary) error {
	second := func(t time.Duration) string { return strconv.FormatFloat((t - s.From).Seconds(), 'f', 6, 64) }
	ms := func(t time.Duration) string { return strconv.FormatFloat(metrics.Milliseconds(t), 'f', 3, 64) }
	out := csv.NewWriter(w)
	_ = out.Write([]string{ // an error stays, for the end
		"id", "scheduled_s", "sent_s", "end_s", "ttft_ms", "tpot_ms", "max_itl_ms", "e2el_ms",
		"asked_prompt_tokens", "asked_output_tokens", "prompt_tokens", "output_tokens", "cached_tokens",
		"events", "good", "finish", "cause", "error", "simulated", "conversation", "turn", "replica"})
	for i := range s.Requests {
		r := &s.Requests[i]
		_ = out.Write([]string{
			human.CSVText(r.ID), second(r.Scheduled), second(r.Sent), second(r.End),
			cell(r.TTFT, ms), cell(r.TPOT, ms), cell(r.MaxGap, ms), cell(knownIf(r.Cause == "", r.End-r.Sent), ms),
			ordinal(r.AskedPrompt), strconv.Itoa(r.AskedOutput),
			cell(r.PromptTokens, strconv.Itoa), cell(r.OutputTokens, strconv.Itoa), cell(r.CachedTokens, strconv.Itoa),
			strconv.Itoa(r.EventCount), cell(knownIf(!s.Options.Objective.IsZero(), r.Good), strconv.FormatBool),
			human.CSVText(r.Finish), human.CSVText(string(r.Cause)), human.CSVText(r.Error), strconv.FormatBool(s.Header.Simulated),
			ordinal(r.Conversation), ordinal(r.Turn), ordinal(r.Replica)})
	}
	out.Flush()
	return out.Error()
}

func writeServerCSV(w io.Writer, s *metrics.Summary) error {
	rows := [][]string{{"time_s", "replica", "kv_usage", "running", "waiting", "preemptions", "prefix_hit_rate", "acceptance_rate"}}
	for _, m := range s.Ending.Server {
		rows = append(rows, []string{
			strconv.FormatFloat(m.At-s.From.Seconds(), 'f', 3, 64), ordinal(m.Replica), human.Cell(m.KVUsage), human.Cell(m.Running),
			human.Cell(m.Waiting), human.Cell(m.Preemptions), human.Cell(m.PrefixHits), human.Cell(m.Acceptance)})
	}
	return csv.NewWriter(w).WriteAll(rows)
}

// ordinal leaves a number empty if it is 0, which stands for none.
func ordinal(n int) string { return cell(knownIf(n > 0, n), strconv.Itoa) }

func knownIf[T any](known bool, value T) model.Optional[T] {
	return model.Optional[T]{Value: value, Known: known}
}

// cell leaves a missing value empty.
func cell[T any](o model.Optional[T], format func(T) string) string {
	if !o.Known {
		return ""
	}
	return format(o.Value)
}
