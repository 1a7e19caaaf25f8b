package results

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
)

// Program is the name that heads each page.
const Program = "stepload"

// Show prints a document, or its JSON. Its notes are warnings, and go to standard error.
func Show(env *cli.Env, d *report.Document, asJSON bool) error {
	for _, note := range d.Notes {
		env.Warnf("%s", note)
	}
	shown := *d
	shown.Notes = nil
	return env.Print(&shown, asJSON)
}

// Print shows a run.
func Print(env *cli.Env, s *metrics.Summary, asJSON bool) error {
	d := withoutPlots(s)
	d.Facts = []report.Fact{{Name: "run", Value: d.Subtitle}}
	return Show(env, d, asJSON)
}

// Document says what one run measured. It leaves out the command line, which may hold a key.
func Document(s *metrics.Summary) *report.Document {
	d := withoutPlots(s)
	if s.Completed > 0 {
		d.Sections = slices.Concat([]report.Section{{Plots: timePlots(s)}}, d.Sections, []report.Section{{Plots: percentilePlots(s)}})
	}
	return d
}

func withoutPlots(s *metrics.Summary) *report.Document {
	h := s.Header
	d := &report.Document{
		Program: Program, Title: "Load test", Subtitle: Describe(s), Simulated: h.Simulated, Figures: headline(s),
		Notes: lo.Map(s.Warnings, func(w model.Warning, _ int) string { return w.Message }),
		Facts: []report.Fact{
			{Name: "Server", Value: strings.Join(lo.Uniq(append([]string{h.URL}, h.Replicas...)), ", ")}, {Name: "Model", Value: h.Model},
			{Name: "Prompt tokens", Value: h.Traffic.PromptTokens}, {Name: "Output tokens", Value: h.Traffic.OutputTokens},
			{Name: "Trace", Value: h.Traffic.Trace}, {Name: "Run", Value: h.Run},
		},
		Sections: []report.Section{
			{Title: "Latency", Table: latencyTable(s)},
			groupSection("turn", s.ByTurn, nil),
			groupSection("replica", s.ByReplica, h.Replicas),
			{Title: "Failures", Table: report.NewTable(s.Failures,
				report.Text("", "cause", func(f metrics.Failure) string { return string(f.Cause) }),
				report.Number("", "count", human.Whole, func(f metrics.Failure) int { return f.Count }),
				report.Text("", "first message", func(f metrics.Failure) string { return f.Example }))},
			{Title: "Totals", Table: report.NewTable(lo.Filter(totals(s), func(f record.Figure, _ int) bool { return f.Value != 0 }),
				labelColumn(), report.Number("", "value", human.Whole, func(f record.Figure) float64 { return f.Value }))},
			summaryFile("summary.csv", []Run{{Summary: s}}),
		},
		Data: s, DataFile: "summary.json",
	}
	if len(s.Ending.Server) > 0 {
		d.Sections = append(d.Sections, report.Section{Reach: report.InFile, File: serverFile, Table: serverTable(s)})
	}
	d.Verdict, d.Tone = runVerdict(s)
	if len(h.Because) > 0 {
		d.Verdict += " This is " + h.Evidence + ": " + strings.Join(h.Because, "; ") + "."
	} else if h.Evidence != "" {
		d.Verdict += " This is " + h.Evidence + " by measurements."
	}
	return d
}

func runVerdict(s *metrics.Summary) (verdict string, tone report.Tone) {
	if s.Completed == 0 {
		return "No request succeeded.", report.Bad
	}
	verdict = fmt.Sprintf("The server completed %s in %s, or %s a second.",
		human.Plural(s.Completed, "request"), human.Seconds(s.Duration.Seconds()), human.Number(s.RequestRate().Value))
	if s.Attainment().Known {
		verdict = fmt.Sprintf("%s of %s met the SLO %s, for a goodput of %s a second.",
			human.Count(s.Good), human.Plural(s.Completed+s.Failed+s.Ending.Unsent, "request"), s.Options.Objective, human.Number(s.Goodput().Value))
	}
	if s.Failed > 0 {
		verdict += fmt.Sprintf(" %s failed, most often with %q.", human.Plural(s.Failed, "request"), s.Failures[0].Example)
	}
	overloaded := s.Header.Traffic.Rate > 0 && s.Header.Traffic.RampTo == 0 && scenario.Overloaded(s.Requests)
	if overloaded {
		verdict = "The latency was still growing at the end, so the server cannot keep up this rate. " + verdict
	}
	switch {
	case s.Ending.Interrupted || warned(s, "unfinished"):
		verdict = "The run was cut short, which leaves out its slowest requests. " + verdict
	case warned(s, "busy"):
		verdict = "The client was short of CPU, so the figures are partly its own. " + verdict
	}
	switch want := s.Options.Attainment; {
	case want > 0 && !s.Meets(want):
		return fmt.Sprintf("The SLO is missed: %g%% were to meet it. %s", want, verdict), report.Bad
	case overloaded || s.Failed+len(s.Warnings) > 0 || want == 0 && s.Attainment().Or(100) < 100:
		return verdict, report.Warn
	case s.Attainment().Known:
		return verdict, report.Good
	}
	return verdict, ""
}

func warned(s *metrics.Summary, kind string) bool {
	return slices.ContainsFunc(s.Warnings, func(w model.Warning) bool { return w.Kind == kind })
}

func headline(s *metrics.Summary) (figures []report.Figure) {
	figures = []report.Figure{{Label: "Throughput", Value: human.Number(cmp.Or(s.OutputRate().Value, math.NaN())), Hint: "output tokens a second"}}
	for _, l := range s.Latencies() {
		if slices.Contains(mainLatencies, l.Key) {
			figures = append(figures, report.Figure{
				Label: "Median " + l.Label, Value: human.Seconds(l.Percentile(50) / 1e3), Hint: "p99 " + human.Seconds(l.Percentile(99)/1e3)})
		}
	}
	return figures
}

// Verdict returns the error that a command ends with: status 1 if a check failed, and 2
// if there is nothing to report.
func Verdict(s *metrics.Summary, failOnError bool) error {
	listens, path := "; check that a server listens at "+s.Header.URL, "; check the URL's path, --backend and --model"
	advice := map[record.Cause]string{ // for when every request fails for a cause that is usually a slip
		record.Refused: listens, record.Unreachable: listens, "http_404": path, "http_405": path, record.TLS: "; check that " + s.Header.URL + " speaks TLS, and --ca-cert",
	}
	switch want := s.Options.Attainment; {
	case failOnError && s.Failed > 0:
		return cli.Failedf("%d of %d requests failed; most often: %s", s.Failed, s.Failed+s.Completed, s.Failures[0].Example)
	case want > 0 && !s.Meets(want):
		return cli.Failedf("%g%% of the requests met the SLO %s, not the %g%% asked for",
			math.Floor(s.Attainment().Or(0)*100)/100, s.Options.Objective, want)
	case s.Completed == 0 && s.Failed > 0:
		return fmt.Errorf("no request succeeded: %s%s", s.Failures[0].Example, advice[s.Failures[0].Cause])
	case s.Completed == 0:
		return errors.New("no request was completed")
	}
	return nil
}

// Describe says in one line what was run.
func Describe(s *metrics.Summary) string {
	h := s.Header
	line := strings.TrimSpace(h.Model + " (" + h.Backend + "): " + describeTraffic(h.Traffic))
	if h.Label != "" {
		line = h.Label + ": " + line
	}
	t := h.Traffic
	if t.Turns != "" && t.Turns != "trace" {
		line += "; " + t.Turns + " turns each"
	}
	if h.Traffic.Think != "" {
		line += "; think time " + h.Traffic.Think
	}
	if len(h.Replicas) > 0 {
		line += fmt.Sprintf("; %d replicas, %s", len(h.Replicas), h.Route)
	}
	if s.Runs > 1 {
		line += fmt.Sprintf("; %d runs merged", s.Runs)
	}
	if !h.Objectives.IsZero() {
		line += "; SLO " + h.Objectives.String()
	}
	return line
}

func describeTraffic(t record.Traffic) string {
	text, unit := t.Arrival, RateUnit(t.Turns != "")+"/s"
	switch {
	case t.Arrival == "burst" && t.Concurrency > 0:
		return fmt.Sprintf("closed loop, %d at a time", t.Concurrency)
	case t.Arrival == "burst":
		return "all at once"
	case t.Arrival == "trace" && t.Speed > 0:
		text = fmt.Sprintf("%s at %g times its speed", t.Trace, t.Speed)
	case t.Arrival == "trace":
		text = t.Trace + " at its own times"
	case t.RampTo > 0:
		text = fmt.Sprintf("%s arrivals, from %.4g to %.4g %s", t.Arrival, t.Rate, t.RampTo, unit)
	case t.Rate > 0:
		text = fmt.Sprintf("%s arrivals at %.5g %s", t.Arrival, t.Rate, unit)
	}
	if t.Concurrency > 0 {
		text += fmt.Sprintf(", at most %d at a time", t.Concurrency)
	}
	return text
}

// RateUnit returns what a workload's rate counts.
func RateUnit(conversations bool) string {
	if conversations {
		return "conversations"
	}
	return "requests"
}

// union returns a figure for each key of the lists, in the order that they have there.
func union(lists ...record.Figures) (all record.Figures) {
	for _, figures := range lists {
		at := -1
		for _, f := range figures {
			found := slices.IndexFunc(all, func(a record.Figure) bool { return a.Key == f.Key })
			if found < 0 {
				found, all = at+1, slices.Insert(all, at+1, f)
			}
			at = found
		}
	}
	return all
}

// FigureTable follows the leading columns with one for each figure that any of the rows has, as they first appear.
func FigureTable[R any](rows []R, figures func(R) record.Figures, leading ...report.Column[R]) report.Table {
	for _, f := range lo.UniqBy(lo.FlatMap(rows, func(row R, _ int) []record.Figure { return figures(row) }), func(f record.Figure) string { return f.Key }) {
		leading = append(leading, report.Number(human.CSVText(f.Key), f.Label, human.Whole, func(row R) float64 { return figures(row).Value(f.Key) }).Sparse())
	}
	return report.NewTable(rows, leading...)
}

// Ordinal returns a number for a table, where 0 stands for none.
func Ordinal[T int | float64](n T) model.Optional[T] { return knownIf(n > 0, n) }

func totals(s *metrics.Summary) record.Figures {
	return slices.Concat(s.Totals(), s.Means(), s.Counts())
}

func labelColumn() report.Column[record.Figure] {
	return report.Text("", "figure", func(f record.Figure) string { return strings.TrimSpace(f.Label) }).
		Nest(func(f record.Figure) bool { return strings.HasPrefix(f.Label, " ") })
}

func latencyTable(s *metrics.Summary) report.Table {
	figures := lo.Associate(s.Latencies(), func(l metrics.Latency) (string, record.Figures) { // keyed so that the latencies share their columns
		return l.Key, lo.Map(s.Statistics(l), func(f record.Figure, _ int) record.Figure {
			return record.Figure{Key: f.Label, Label: f.Label, Value: f.Value}
		})
	})
	return FigureTable(lo.Filter(s.Latencies(), func(l metrics.Latency, _ int) bool { return l.Percentile(100) > 0 }),
		func(l metrics.Latency) record.Figures { return figures[l.Key] },
		report.Text("", "time (ms)", func(l metrics.Latency) string { return l.Label }).Caveat(func(l metrics.Latency) string { return caveat(s, l.Key) }))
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
	figures := lo.Associate(groups, func(g metrics.Group) (int, record.Figures) { return g.Number, g.Figures() })
	name := func(g metrics.Group) string {
		return strings.TrimSpace(strconv.Itoa(g.Number) + " " + lo.NthOrEmpty(names, g.Number-1))
	}
	return report.Section{Title: "By " + title, Note: "Input and cached tokens are those of the mean request. Times are in ms.",
		Table: FigureTable(groups, func(g metrics.Group) record.Figures { return figures[g.Number] }, report.Text("", title, name))}
}

// summaryFile has a row for each run, with the keys of the JSON as columns.
func summaryFile(name string, runs []Run) report.Section {
	figures := lo.Associate(runs, func(r Run) (*metrics.Summary, record.Figures) {
		s := r.Summary
		failures := lo.Map(s.Failures, func(f metrics.Failure, _ int) record.Figure {
			return record.Figure{Key: "failed_" + string(f.Cause), Value: float64(f.Count)}
		})
		return s, slices.Concat(s.Totals(), s.Means(), s.AllStatistics(), failures, s.Counts())
	})
	return report.Section{Reach: report.InFile, File: name, Table: FigureTable(runs, func(r Run) record.Figures { return figures[r.Summary] },
		report.Text("run", "", func(r Run) string { return r.Summary.Header.Run }),
		report.Text("label", "", func(r Run) string { return cmp.Or(r.Summary.Header.Label, r.Path) }),
		report.Text("backend", "", func(r Run) string { return r.Summary.Header.Backend }),
		report.Text("model_id", "", func(r Run) string { return r.Summary.Header.Model }),
		report.Flag("simulated", "", func(r Run) bool { return r.Summary.Header.Simulated }))}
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
	ordinal := func(n int) string { return cell(Ordinal(n), strconv.Itoa) }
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

// cell leaves a missing value empty.
func cell[T any](o model.Optional[T], format func(T) string) string {
	if !o.Known {
		return ""
	}
	return format(o.Value)
}
