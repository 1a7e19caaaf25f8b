package results

import (
	"encoding/csv"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report"
)

// Value returns the figure with the key, or NaN.
func Value(figures []record.Figure, key string) float64 {
	for _, f := range figures {
		if f.Key == key {
			return f.Value
		}
	}
	return math.NaN()
}

// union returns a figure for each key of the lists, in the order that they have there.
func union(lists ...[]record.Figure) (all []record.Figure) {
	for _, figures := range lists {
		at := -1
		for _, f := range figures {
			found := slices.IndexFunc(all, func(a record.Figure) bool { return a.Key == f.Key })
			if found < 0 {
				found = at + 1
				all = slices.Insert(all, found, f)
			}
			at = found
		}
	}
	return all
}

// FigureColumns returns a column for each figure that any of the rows has.
func FigureColumns[R any](rows []R, figures func(R) []record.Figure) []report.Column[R] {
	lists := lo.Map(rows, func(row R, _ int) []record.Figure { return figures(row) })
	return lo.Map(union(lists...), func(f record.Figure, _ int) report.Column[R] {
		return report.Number(human.CSVText(f.Key), f.Label, human.Whole, func(row R) float64 { return Value(figures(row), f.Key) }).Sparse()
	})
}

// Ordinal returns a number for a table, where 0 stands for none.
func Ordinal[T int | float64](n T) model.Optional[T] { return knownIf(n > 0, n) }

func totals(s *metrics.Summary) []record.Figure {
	return slices.Concat(s.Totals(), s.Means(), s.Counts())
}

func labelColumn() report.Column[record.Figure] {
	return report.Text("", "figure", func(f record.Figure) string { return strings.TrimSpace(f.Label) }).
		Nest(func(f record.Figure) bool { return strings.HasPrefix(f.Label, " ") })
}

func totalsTable(s *metrics.Summary) report.Table {
	return report.NewTable(lo.Filter(totals(s), func(f record.Figure, _ int) bool { return f.Value != 0 }),
		labelColumn(), report.Number("", "value", human.Whole, func(f record.Figure) float64 { return f.Value }))
}

// A line is a named row of figures.
type line struct {
	name    string
	figures []record.Figure
	caveat  string
}

func linesTable(title string, lines []line) report.Table {
	columns := FigureColumns(lines, func(l line) []record.Figure { return l.figures })
	return report.NewTable(lines, slices.Insert(columns, 0, report.Text("", title, func(l line) string { return l.name }).
		Caveat(func(l line) string { return l.caveat }))...)
}

func latencyTable(s *metrics.Summary) report.Table {
	var lines []line
	for _, l := range s.Latencies() {
		figures := s.Statistics(l)
		for i := range figures {
			figures[i].Key = figures[i].Label // so that the latencies share their columns
		}
		if l.Percentile(100) > 0 {
			lines = append(lines, line{l.Label, figures, caveat(s, l.Key)})
		}
	}
	return linesTable("time (ms)", lines)
}

// caveat says what a warning means for one of the latencies.
func caveat(s *metrics.Summary, key string) string {
	switch {
	case warned(s, "bunched") && (key == "ttft" || key == "itl" || key == "tpot"):
		return "As the client saw it, in bunches; the server's own pace is not known."
	case warned(s, "coalesced") && key == "tpot":
		return "If the first event held one token."
	case warned(s, "coalesced") && key == "itl":
		return "Between events, which held several tokens."
	case (warned(s, "behind") || warned(s, "held")) && (key == "ttft" || key == "e2el"):
		return "From sending, which was late; a user would have waited from the schedule."
	}
	return ""
}

// groupSection has a row for each turn or replica, with its name if there are names.
func groupSection(title string, groups []metrics.Group, names []string) report.Section {
	lines := lo.Map(groups, func(g metrics.Group, _ int) line {
		return line{strings.TrimSpace(strconv.Itoa(g.Number) + " " + lo.NthOrEmpty(names, g.Number-1)), g.Figures(), ""}
	})
	return report.Section{Title: "By " + title, Table: linesTable(title, lines), Note: "Input and cached tokens are those of the mean request. Times are in ms."}
}

// summaryFile has a row for each run, with the keys of the JSON as columns.
func summaryFile(name string, runs []Run) report.Section {
	figures := map[*metrics.Summary][]record.Figure{}
	for _, run := range runs {
		figures[run.Summary] = flatFigures(run.Summary)
	}
	columns := append([]report.Column[Run]{
		report.Text("run", "", func(r Run) string { return r.Summary.Header.Run }),
		report.Text("label", "", Run.title),
		report.Text("backend", "", func(r Run) string { return r.Summary.Header.Backend }),
		report.Text("model_id", "", func(r Run) string { return r.Summary.Header.Model }),
		report.Flag("simulated", "", func(r Run) bool { return r.Summary.Header.Simulated }),
	}, FigureColumns(runs, func(r Run) []record.Figure { return figures[r.Summary] })...)
	return report.Section{Reach: report.InFile, File: name, Table: report.NewTable(runs, columns...)}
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

// A serverSeries is one of the servers' own metrics, in the CSV file and in a panel of a plot.
type serverSeries struct {
	key, label string
	scale      float64 // in the plot
	delays     bool    // it goes under the latencies, and not under the throughput
	value      func(sample) model.Optional[float64]
}

type sample = record.ServerSample

var allServerSeries = []serverSeries{
	{"kv_usage", "KV usage (%)", 100, true, func(m sample) model.Optional[float64] { return m.KVUsage }},
	{"running", "running", 1, false, func(m sample) model.Optional[float64] { return m.Running }},
	{"waiting", "waiting", 1, true, func(m sample) model.Optional[float64] { return m.Waiting }},
	{"preemptions", "preemptions", 1, true, func(m sample) model.Optional[float64] { return m.Preemptions }},
	{"prefix_hit_rate", "prefix hits (%)", 100, false, func(m sample) model.Optional[float64] { return m.PrefixHits }},
	{"acceptance_rate", "draft tokens accepted (%)", 100, false, func(m sample) model.Optional[float64] { return m.Acceptance }},
}

func serverTable(s *metrics.Summary) report.Table {
	columns := []report.Column[sample]{
		report.Number("time_s", "", nil, func(m sample) float64 { return float64(int(1e3*(m.At-s.From.Seconds()))) / 1e3 }),
		report.Number("replica", "", nil, func(m sample) model.Optional[int] { return Ordinal(m.Replica) }),
	}
	for _, series := range allServerSeries {
		columns = append(columns, report.Number(series.key, "", nil, series.value))
	}
	return report.NewTable(s.Ending.Server, columns...)
}

// writeRequestsCSV streams, since a run may have millions of requests.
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

func knownIf[T any](known bool, value T) model.Optional[T] {
	return model.Optional[T]{Value: value, Known: known}
}

// ordinal leaves a number empty if it is 0, which stands for none.
func ordinal(n int) string { return cell(knownIf(n > 0, n), strconv.Itoa) }

// cell leaves a missing value empty.
func cell[T any](o model.Optional[T], format func(T) string) string {
	if !o.Known {
		return ""
	}
	return format(o.Value)
}
