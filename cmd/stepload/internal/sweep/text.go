package sweep

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/table"
)

type column struct{ key, title string }

var columns = []column{
	{"runs", "runs"}, {"request_throughput", "req/s"}, {"output_throughput", "out tok/s"},
	{"median_ttft_ms", "TTFT p50"}, {"p99_ttft_ms", "p99"}, {"median_tpot_ms", "TPOT p50"}, {"p99_tpot_ms", "p99"},
	{"p99_e2el_ms", "E2EL p99"}, {"failed", "failed"}, {"attainment_pct", "in SLO %"},
	{"server_peak_kv_pct", "KV %"}, {watch.MeanPower, "W"}, {watch.JoulesPerToken, "J/token"}, {watch.IdleGPUs, "idle GPUs"},
}

// String returns the table, and what the searches and the comparisons found.
func (all *Results) String() string {
	notes := []string{all.tableNote()}
	if all.simulated() {
		notes = append(notes, results.SimulatedNote)
	}
	text := pointsTable(all.means()).String()
	for _, lines := range [][]string{
		append(notes, all.warnings()...),
		lo.Map(all.answers(), func(a answer, _ int) string { return a.String() }),
		lo.Map(all.comparisons(), func(c comparison, _ int) string { return c.Conclusion }),
		all.failures(),
	} {
		if len(lines) > 0 {
			text += "\n" + strings.Join(lines, "\n") + "\n"
		}
	}
	return cli.SafeLines(text)
}

func (all *Results) tableNote() string {
	return "Times are in ms." + lo.Ternary(all.repeated(), " Each figure is the mean of the point's runs.", "")
}

// pointsTable leaves out the columns that no point has.
func pointsTable(rows []Row) table.Table {
	shown := slices.DeleteFunc(slices.Clone(columns), func(c column) bool {
		return !slices.ContainsFunc(rows, func(r Row) bool { return r.figure(c.key).Known })
	})
	t := table.Table{Header: []string{"point"}, Left: []int{len(shown) + 1}}
	for _, c := range shown {
		t.Header = append(t.Header, c.title)
	}
	t.Header = append(t.Header, "")
	for _, row := range rows {
		t.Add(row.cells(shown)...)
	}
	return t
}

func (r Row) cells(shown []column) []string {
	cells := []string{r.Point.Name()}
	for _, c := range shown {
		cell := "-"
		v := r.figure(c.key)
		if v.Known {
			cell = results.Number(v.Value)
		}
		cells = append(cells, cell)
	}
	if r.Status == Finished {
		return append(cells, strings.Join(lo.Uniq(lo.Map(r.warnings, func(w model.Warning, _ int) string { return w.Kind })), ", "))
	}
	return append(cells, string(r.Status))
}

// warnings explains each kind in the table once, by the first point that has it.
func (all *Results) warnings() (lines []string) {
	seen := map[string]bool{}
	for _, row := range all.Rows {
		for _, w := range row.warnings {
			if !seen[w.Kind] {
				lines = append(lines, fmt.Sprintf("%s, as in %s: %s", w.Kind, row.Point.Name(), w.Message))
			}
			seen[w.Kind] = true
		}
	}
	return lines
}

// failures gives each cause once, with the first point that it cost.
func (all *Results) failures() []string {
	return lo.FilterMap(lo.UniqBy(all.Rows, func(r Row) string { return r.Failure }), func(r Row, _ int) (string, bool) {
		return r.Point.Name() + ": " + r.Failure, r.Failure != ""
	})
}

// Preview says what a run of the plan would do.
func (all *Results) Preview(p *Plan) string {
	var text strings.Builder
	for _, s := range p.Servers {
		fmt.Fprintf(&text, "server %s: ", s.Name)
		if !s.Started() {
			text.WriteString("already running\n")
			continue
		}
		for _, name := range slices.Sorted(maps.Keys(s.Env)) {
			text.WriteString(name + "=... ") // the value may be a secret
		}
		text.WriteString(human.Quote(s.Command) + "\n")
	}
	t := table.Table{Header: []string{"point", "length", ""}, Left: []int{1, 2}}
	for _, row := range all.Rows {
		t.Add(row.Point.Name(), length(row.Point), map[Status]string{Finished: "finished", Waiting: "to run"}[row.Status])
	}
	fmt.Fprintf(&text, "\n%s\n%d of %d points to run, with a cooldown of %s between them.\n", t, all.Count(Waiting), len(all.Rows), *p.Cooldown)
	if slices.ContainsFunc(all.Searches, func(s searched) bool { return !s.Finished }) {
		text.WriteString("Each search adds more, at rates that depend on what it measures.\n")
	}
	if slices.ContainsFunc(p.Clocks, func(c Clock) bool { return c != Unlocked }) {
		fmt.Fprintf(&text, "GPU clocks are locked and restored with %s.\n", human.Quote(p.ClockCommand))
	}
	return cli.SafeLines(text.String())
}

func length(p Point) string {
	switch w := p.Workload.Run.Workload; {
	case w.Requests > 0 && w.Duration > 0:
		return fmt.Sprintf("%d requests or %s", w.Requests, w.Duration)
	case w.Requests == 1:
		return "1 request"
	case w.Requests > 0:
		return fmt.Sprintf("%d requests", w.Requests)
	case w.Duration > 0:
		return w.Duration.String()
	case w.Trace != "":
		return "the whole trace"
	}
	return "the default number of requests"
}
