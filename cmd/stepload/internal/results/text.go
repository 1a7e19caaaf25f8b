package results

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// SimulatedNote marks each table and plot whose figures come from the emulator.
const SimulatedNote = "Simulated: these figures come from a model, not from hardware."

// Print writes a run's table, or its JSON, to standard output and its warnings to standard error.
func Print(env *cli.Env, s *metrics.Summary, asJSON bool) error {
	var err error
	if asJSON {
		err = env.PrintJSON(s)
	} else {
		_, err = io.WriteString(env.Stdout, text(s))
	}
	for _, w := range s.Warnings {
		env.Warnf("%s", w.Message)
	}
	return err
}

// Verdict returns the error that a command ends with: status 1 if a check failed, and 2
// if there is nothing to report.
func Verdict(s *metrics.Summary, failOnError bool) error {
	switch want := s.Options.Attainment; {
	case failOnError && s.Failed > 0:
		return cli.Failedf("%d of %d requests failed; most often: %s", s.Failed, s.Failed+s.Completed, s.Failures[0].Example)
	case want > 0 && !s.Meets(want):
		return cli.Failedf("%g%% of the requests met the SLO %s, not the %g%% asked for",
			math.Floor(s.Attainment().Or(0)*100)/100, s.Options.Objective, want)
	case s.Completed == 0 && s.Failed > 0:
		return fmt.Errorf("no request succeeded: %s%s", s.Failures[0].Example, advice(s.Failures[0].Cause, s.Header))
	case s.Completed == 0:
		return errors.New("no request was completed")
	}
	return nil
}

// advice says what to try when every request fails for a cause that is usually a slip.
func advice(cause record.Cause, h record.Header) string {
	switch cause {
	case record.Refused, record.Unreachable:
		return "; check that a server listens at " + h.URL
	case record.TLS:
		return "; check that " + h.URL + " speaks TLS, and --ca-cert"
	case "http_401", "http_403":
		return "; check the API key (--api-key-env)"
	case "http_404", "http_405":
		return "; check the URL's path, --backend and --model"
	}
	return ""
}

func text(s *metrics.Summary) string {
	parts := []string{human.TerminalText(Describe(s)) + "\n"}
	if s.Header.Simulated {
		parts[0] += SimulatedNote + "\n"
	}
	for _, t := range tables(s) {
		parts = append(parts, t.String())
	}
	return strings.Join(parts, "\n")
}

const totalsTitle = "Totals"

// tables returns those of a run that have anything in them.
func tables(s *metrics.Summary) []page.Table {
	const groupNote = "Input and cached tokens are those of the mean request. Times are in ms."
	return slices.DeleteFunc([]page.Table{
		{Title: totalsTitle, Table: totalsTable(s)},
		{Title: "Latency", Table: latencyTable(s)},
		{Title: "By turn", Note: groupNote, Table: groupTable("Turn", s.ByTurn, nil)},
		{Title: "By replica", Note: groupNote, Table: groupTable("Replica", s.ByReplica, s.Header.Replicas)},
		{Title: "Failures", Table: failureTable(s)},
	}, func(t page.Table) bool { return len(t.Rows) == 0 })
}

// withoutZeros leaves out each row whose numbers are all zero.
func withoutZeros(t table.Table) table.Table {
	t.Rows = slices.DeleteFunc(t.Rows, func(row []string) bool { return strings.Trim(strings.Join(row[1:], ""), "0.-") == "" })
	return t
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
	var text string
	unit := lo.Ternary(t.Turns == "", "req/s", "conversations/s")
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
	default:
		text = t.Arrival
	}
	if t.Concurrency > 0 {
		text += fmt.Sprintf(", at most %d at a time", t.Concurrency)
	}
	return text
}

func totalsTable(s *metrics.Summary) table.Table {
	var t table.Table
	for _, f := range totals(s) {
		t.Add(f.Label, Number(f.Value))
	}
	return withoutZeros(t)
}

func totals(s *metrics.Summary) []record.Figure {
	return slices.Concat(s.Totals(), s.Means(), s.Counts())
}

// groupTable has a row for each turn or replica, with its name if there are names.
func groupTable(title string, groups []metrics.Group, names []string) table.Table {
	columns := align(lo.Map(groups, func(g metrics.Group, _ int) []record.Figure { return g.Figures() }))
	columns = slices.DeleteFunc(columns, func(c aligned) bool {
		return c.key == "failed" && lo.EveryBy(groups, func(g metrics.Group) bool { return g.Failed == 0 })
	})
	t := table.Table{Header: append([]string{title}, lo.Map(columns, func(c aligned, _ int) string { return c.label })...)}
	for i, g := range groups {
		row := []string{strings.TrimSpace(strconv.Itoa(g.Number) + " " + lo.NthOrEmpty(names, g.Number-1))}
		for _, c := range columns {
			row = append(row, cmp.Or(cell(c.values[i], Number), human.Missing))
		}
		t.Add(row...)
	}
	return t
}

func latencyTable(s *metrics.Summary) table.Table {
	var t table.Table
	for _, l := range s.Latencies() {
		t.Header = []string{"Times (ms)"}
		row := []string{l.Label}
		for _, f := range s.Statistics(l) {
			t.Header, row = append(t.Header, f.Label), append(row, strconv.FormatFloat(f.Value, 'f', 2, 64))
		}
		t.Add(row...)
	}
	return withoutZeros(t)
}

func failureTable(s *metrics.Summary) table.Table {
	t := table.Table{Header: []string{"Failures", "count", "first message"}, Left: []int{2}}
	for _, f := range s.Failures {
		t.Add(string(f.Cause), strconv.Itoa(f.Count), f.Example)
	}
	return t
}

// Number writes a figure for a table. A whole one is taken for a count.
func Number(v float64) string {
	if v == math.Trunc(v) {
		return human.Count(int(v))
	}
	return human.Number(v)
}
