package results

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// A Run is a summary and the path that it was read from.
type Run struct {
	Path    string
	Side    string // if not empty, a path that it shares with its repeats
	Summary *metrics.Summary
}

func (r Run) title() string { return cmp.Or(r.Summary.Header.Label, r.Path) }

// An aligned figure has a value for each run.
type aligned struct {
	key, label string
	values     []model.Optional[float64]
}

func figuresOf(runs []Run, figures func(*metrics.Summary) []record.Figure) [][]record.Figure {
	return lo.Map(runs, func(r Run, _ int) []record.Figure { return figures(r.Summary) })
}

// align lines up the runs' figures by key, keeping their order.
func align(runs [][]record.Figure) []aligned {
	var all []aligned
	for i, figures := range runs {
		at := -1
		for _, f := range figures {
			found := slices.IndexFunc(all, func(a aligned) bool { return a.key == f.Key })
			if found >= 0 {
				at = found
			} else {
				at++
				all = slices.Insert(all, at, aligned{f.Key, f.Label, make([]model.Optional[float64], len(runs))})
			}
			all[at].values[i] = model.Some(f.Value)
		}
	}
	return all
}

// A comparison is the JSON of several runs.
type comparison struct {
	Schema string             `json:"schema"`
	Paths  []string           `json:"paths"`
	Runs   []*metrics.Summary `json:"runs"`
	Sides  []side             `json:"sides"`

	runs []Run
}

func comparisonOf(runs []Run) comparison {
	c := comparison{Schema: "stepload.comparison/1", Sides: sidesOf(runs), runs: runs}
	for _, run := range runs {
		c.Paths, c.Runs = append(c.Paths, run.Path), append(c.Runs, run.Summary)
	}
	return c
}

// PrintComparison is [Print] for runs side by side.
func PrintComparison(env *cli.Env, runs []Run, asJSON bool) (err error) {
	c := comparisonOf(runs)
	if asJSON {
		err = env.PrintJSON(c)
	} else {
		_, err = io.WriteString(env.Stdout, c.String())
	}
	for _, warning := range c.warnings() {
		env.Warnf("%s", warning)
	}
	return err
}

// WriteComparison writes report.html, comparison.json, comparison.csv and the plots.
func WriteComparison(dir string, runs []Run) error {
	c := comparisonOf(runs)
	return Write(dir, comparisonPage(c), page.Files{
		"comparison.json": page.JSON(c),
		"comparison.csv":  func(w io.Writer) error { return writeSummaryCSV(w, runs) },
	}, "plots/comparison-*.png")
}

// warnings gives each kind once for a side, by the first repeat that has it.
func (c comparison) warnings() (all []string) {
	for _, s := range c.Sides {
		seen := map[string]bool{}
		for _, run := range s.repeats {
			for _, w := range lo.Reject(run.Summary.Warnings, func(w model.Warning, _ int) bool { return seen[w.Kind] }) {
				all = append(all, run.Path+": "+w.Message)
				seen[w.Kind] = true
			}
		}
		failed := lo.SumBy(s.repeats, func(r Run) int { return r.Summary.Failed })
		if failed > 0 && len(c.Sides) > 1 {
			all = append(all, fmt.Sprintf("%s: %s failed, and a failed request is in no latency", s.Path, human.Plural(failed, "request")))
		}
		if len(s.Differences) > 0 && workloadOf(s.repeats[0]) != workloadOf(c.runs[0]) {
			all = append(all, fmt.Sprintf("%s and %s ran different workloads, which may be all that their differences show", c.Sides[0].Path, s.Path))
		}
	}
	return all
}

// workloadOf returns what a run's repeats have in common.
func workloadOf(run Run) record.Traffic {
	t := run.Summary.Header.Traffic
	t.Seed, t.MaxLength = 0, 0
	return t
}

func (c comparison) String() string {
	figures, note := c.table()
	text := c.legend().String() + "\n" + figures.String() + "\n"
	for _, line := range lo.Compact(append([]string{note}, conclusions(c.Sides)...)) {
		text += human.TerminalText(line) + "\n"
	}
	return text
}

func (c comparison) legend() table.Table {
	legend := table.Table{Left: []int{1}}
	for _, s := range c.Sides {
		about := Describe(s.repeats[0].Summary)
		if s.repeats[0].Summary.Header.Simulated {
			about += "; simulated"
		}
		legend.Add(s.Path, about)
	}
	return legend
}

func (c comparison) table() (_ table.Table, note string) {
	if repeated(c.Sides) {
		return repeatsTable(c.Sides), repeatsNote
	}
	return runsTable(c.runs), ""
}

// runsTable gives each later run's figures with their change from the first run's.
func runsTable(runs []Run) table.Table {
	t := table.Table{Header: []string{""}}
	for i, run := range runs {
		t.Header = append(t.Header, run.title())
		if i > 0 {
			t.Header = append(t.Header, "change")
		}
	}
	for _, figure := range align(figuresOf(runs, comparedFigures)) {
		row, first := []string{figure.label}, figure.values[0]
		for i, v := range figure.values {
			row = append(row, cmp.Or(cell(v, Number), "-"))
			if i > 0 {
				row = append(row, change(first, v))
			}
		}
		t.Add(row...)
	}
	return withoutZeros(t)
}

func change(from, to model.Optional[float64]) string {
	if !to.Known || from.Value == 0 || from == to {
		return ""
	}
	return fmt.Sprintf("%+.1f%%", 100*(to.Value/from.Value-1))
}

// comparedFigures keeps, of each latency, the median and the highest percentile.
func comparedFigures(s *metrics.Summary) []record.Figure {
	figures := totals(s)
	for _, l := range s.Latencies() {
		all := s.Statistics(l) // mean, std, median, the percentiles, max
		for _, f := range []record.Figure{all[2], all[len(all)-2]} {
			f.Label = fmt.Sprintf("%s, %s (ms)", l.Label, f.Label)
			figures = append(figures, f)
		}
	}
	return figures
}
