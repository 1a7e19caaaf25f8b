package simulation

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/table"
)

// Capacities are the answers of one command, as its JSON has them.
type Capacities struct {
	Schema     string              `json:"schema"`
	Simulated  bool                `json:"simulated"`
	Objectives record.Objectives   `json:"objectives"`
	Attainment float64             `json:"attainment_pct"`
	Targets    []scenario.Capacity `json:"targets"`
}

// NewCapacities starts the answers for a job from [scenario.Prepare].
func NewCapacities(job scenario.Job) *Capacities {
	return &Capacities{Schema: "stepload.capacity/1", Simulated: true, Objectives: job.Figures.Objective, Attainment: job.Figures.Attainment}
}

// conversations reports whether the rates count those, and not requests.
func (all *Capacities) conversations() bool {
	return lo.SomeBy(all.Targets, func(c scenario.Capacity) bool { return c.Summary != nil && len(c.Summary.ByTurn) > 0 })
}

func (all *Capacities) unit() string { return results.RateUnit(all.conversations()) }

// A column is a figure of the run at the rate that was found.
type column struct {
	key, label string
	value      func(scenario.Capacity) model.Optional[float64]
}

// columns gives latencies at the percentile that the objective is about.
func (all *Capacities) columns() []column {
	p := "p" + strconv.FormatFloat(all.Attainment, 'f', -1, 64)
	type figure = model.Optional[float64]
	return []column{
		{"rate", lo.Ternary(all.conversations(), "conv/s", "req/s"), func(c scenario.Capacity) figure { return c.Rate }},
		{"output_throughput", "output tok/s", func(c scenario.Capacity) figure { return c.OutputRate }},
		{p + "_ttft_ms", p + " TTFT ms", func(c scenario.Capacity) figure { return c.TTFT }},
		{p + "_tpot_ms", p + " TPOT ms", func(c scenario.Capacity) figure { return c.TPOT }},
		{"cost_per_million_output_tokens", "cost/M output", func(c scenario.Capacity) figure { return c.OutputCost }},
		{"cost_per_million_tokens", "cost/M in+out", func(c scenario.Capacity) figure { return c.TotalCost }},
	}
}

func (col column) known(c scenario.Capacity) bool { return col.value(c).Known }

func (all *Capacities) question() string {
	return fmt.Sprintf("Highest rate at which %g%% of requests keep %s", all.Attainment, all.Objectives)
}

// String returns the text for a terminal.
func (all *Capacities) String() string {
	text := fmt.Sprintf("%s\n%s\n\n%s", all.question(), report.SimulatedNote, all.table())
	for _, note := range all.notes() {
		text += "\n" + human.TerminalText(note) + "\n"
	}
	return text
}

// table leaves out the columns that would be empty.
func (all *Capacities) table() table.Table {
	columns := lo.Filter(all.columns(), func(col column, _ int) bool { return slices.ContainsFunc(all.Targets, col.known) })
	t := table.Table{Header: []string{"target", "token budget"}, Left: []int{2 + len(columns)}}
	t.Header = append(append(t.Header, lo.Map(columns, func(col column, _ int) string { return col.label })...), "limited by")
	for _, c := range all.Targets {
		row := []string{c.Target, strconv.Itoa(c.TokenBudget)}
		for _, col := range columns {
			row = append(row, human.Number(col.value(c).Or(math.NaN())))
		}
		t.Add(append(row, cmp.Or(c.LimitedBy, human.Missing))...)
	}
	return t
}

// name adds the token budget where that tells two rows apart.
func (all *Capacities) name(c scenario.Capacity) string {
	if lo.CountBy(all.Targets, func(other scenario.Capacity) bool { return other.Target == c.Target }) == 1 {
		return c.Target
	}
	return fmt.Sprintf("%s, budget %d", c.Target, c.TokenBudget)
}

func (all *Capacities) notes() []string {
	notes := lo.FilterMap(all.Targets, func(c scenario.Capacity, _ int) (string, bool) { return all.name(c) + ": " + c.Note, c.Note != "" })
	ranges := lo.FilterMap(all.Targets, func(c scenario.Capacity, _ int) (string, bool) {
		return scenario.FormatRange(c.RateRange) + " for " + all.name(c), c.RateRange != nil
	})
	if len(ranges) > 0 {
		notes = append(notes, "With the model's error, the rate is "+strings.Join(ranges, "; ")+".")
	}
	return notes
}

func (all *Capacities) warnings() (lines []string) {
	for _, c := range all.Targets {
		for _, w := range c.Warnings {
			lines = append(lines, all.name(c)+": "+w.Message)
		}
	}
	return lines
}

// Warn passes on the warnings of all the rows.
func (all *Capacities) Warn(warnf func(string, ...any)) {
	for _, line := range all.warnings() {
		warnf("%s", line)
	}
}

// CapacityFiles lists what Write may write or remove.
func CapacityFiles() []string {
	return []string{report.PageFile, "capacity.json", "capacity.csv", report.PlotFile("capacity"), report.PlotFile("capacity-cost")}
}

// Write commits report.html, its plots, capacity.json and capacity.csv.
func (all *Capacities) Write(dir *outdir.Dir) error {
	err := cmp.Or(all.page().WriteFiles(dir.File), dir.Write("capacity.csv", all.writeCSV))
	if err != nil {
		return err
	}
	return dir.Commit(CapacityFiles()...)
}

func (all *Capacities) writeCSV(w io.Writer) error {
	rows := [][]string{{"target", "device", "tp", "max_num_batched_tokens", "limited_by", "note", "simulated"}}
	for _, col := range all.columns() {
		rows[0] = append(rows[0], col.key)
	}
	for _, c := range all.Targets {
		row := []string{human.CSVText(c.Target), human.CSVText(c.Device), strconv.Itoa(c.TP), strconv.Itoa(c.TokenBudget),
			c.LimitedBy, human.CSVText(c.Note), "true"}
		for _, col := range all.columns() {
			row = append(row, human.Cell(col.value(c)))
		}
		rows = append(rows, row)
	}
	return csv.NewWriter(w).WriteAll(rows)
}
