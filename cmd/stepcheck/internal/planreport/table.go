package planreport

import (
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

type figure = model.Optional[float64]

// A column is a figure of each plan.
type column struct {
	key, name string
	value     func(Plan) figure
	format    func(float64) string
	headline  bool // it is in the main table
}

func (r *Report) columns() []column {
	percentile := fmt.Sprintf("p%g ", r.Attainment)
	ms := func(ms float64) string { return human.Seconds(ms / 1e3) }
	priced, slo := r.answer.Priced, r.Objectives
	return []column{
		{"goodput_per_gpu", "per GPU", func(p Plan) figure { return model.Some(p.Goodput) }, human.Number, !priced},
		{"cost_per_million_tokens", "cost/M tok", func(p Plan) figure { return p.TotalCost }, human.Number, true},
		{"cost_per_million_output_tokens", "cost/M output", func(p Plan) figure { return p.OutputCost }, human.Number, false},
		{"cost_per_hour", "cost/hour", func(p Plan) figure { return p.HourlyCost }, human.Number, false},
		{"output_throughput", "output tok/s", func(p Plan) figure { return model.Some(p.OutputRate) }, human.Number, false},
		{"ttft_ms", percentile + "TTFT", func(p Plan) figure { return p.TTFT }, ms, true},
		{"tpot_ms", percentile + "TPOT", func(p Plan) figure { return p.TPOT }, ms, true},
		{"e2el_ms", percentile + "E2EL", func(p Plan) figure { return p.E2EL }, ms, slo.E2EL > 0},
	}
}

// shown returns the headlines, or the other columns, that some plan has a figure for.
func (r *Report) shown(headline bool) []column {
	return lo.Filter(r.columns(), func(c column, _ int) bool {
		return c.headline == headline && slices.ContainsFunc(r.rows(), func(p Plan) bool { return c.value(p).Known })
	})
}

func cells(columns []column, p Plan) []string {
	return lo.Map(columns, func(c column, _ int) string { return c.format(c.value(p).Or(math.NaN())) })
}

func names(columns []column) []string {
	return lo.Map(columns, func(c column, _ int) string { return c.name })
}

func (r *Report) table() table.Table {
	columns := r.shown(true)
	t := table.Table{Header: slices.Concat([]string{"plan", "on", "layout", "budget", "GPUs", r.RateUnit, "range"}, names(columns), []string{"limited by"})}
	t.Left = []int{1, 2, len(t.Header) - 1}
	for i, p := range r.rows() {
		number := strconv.Itoa(i+1) + lo.Ternary(p.TooClose, " ~", "")
		row := []string{number, p.On, p.Layout, strconv.Itoa(p.Budget), strconv.Itoa(p.GPUs), fmt.Sprint(p.Rate), scenario.FormatRange(p.RateRange)}
		t.Add(slices.Concat(row, cells(columns, p), []string{p.Limit})...)
	}
	return t
}

// key says how to read the table.
func (r *Report) key() string {
	if r.Nearest != nil {
		return "This is the nearest plan, and it does not meet the question."
	}
	text := "The rate is the highest that keeps the SLO. It has no range, since this model's error is not known."
	first := r.Plans[0]
	if first.RateRange != nil {
		text = fmt.Sprintf("The rate is the highest that keeps the SLO. Its range allows for the model's error on %.0f%% of the "+
			"benchmarks that were left out of its fit.", 100*first.Server.Margin.Held)
	}
	if r.Rate > 0 {
		text += fmt.Sprintf(" The other figures are at %g %s.", r.Rate, r.RateUnit)
	}
	if slices.ContainsFunc(r.Plans, func(p Plan) bool { return p.TooClose }) {
		text += " A plan marked ~ could be the best."
	}
	return text
}

// WriteText writes the report for a terminal.
func (r *Report) WriteText(w io.Writer) error {
	var b strings.Builder
	wrap := func(lead, text string) { b.WriteString(human.Wrap(lead, human.TerminalText(text))) }
	for _, fact := range r.facts() {
		wrap(fmt.Sprintf("%-11s", fact.Name), fact.Value)
	}
	if r.Simulated {
		b.WriteString(page.SimulatedNote + "\n")
	}
	b.WriteString("\n")
	wrap("", r.verdict())
	if len(r.rows()) > 0 {
		fmt.Fprintf(&b, "\n%s\n", r.table())
		wrap("", r.key())
		fmt.Fprintf(&b, "\nAs a target of 'stepload simulate' and 'stepcheck whatif':\n  --to %s\n", cli.SafeLines(human.Quote([]string{r.rows()[0].Target})))
	}
	for _, action := range r.actions() {
		fmt.Fprintf(&b, "%s:\n  %s\n", action.Text, cli.SafeLines(action.Command))
	}
	if len(r.Notes) > 0 {
		b.WriteString("\n")
	}
	for _, note := range r.Notes {
		wrap("note: ", note)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func (r *Report) writeCSV(w io.Writer) error {
	header := []string{"target", "layout", "gpus", "meets_slo", "rate", "rate_low", "rate_high", "limit", "too_close_to_call"}
	records := [][]string{append(header, lo.Map(r.columns(), func(c column, _ int) string { return c.key })...)}
	for _, p := range r.rows() {
		end := func(i int) string {
			return human.Cell(figure{Value: lo.FromPtr(p.RateRange)[i], Known: p.RateRange != nil})
		}
		record := []string{
			human.CSVText(p.Target), p.Layout, strconv.Itoa(p.GPUs), strconv.FormatBool(r.Nearest == nil),
			human.Cell(model.Some(p.Rate)), end(0), end(1), p.Limit, strconv.FormatBool(p.TooClose),
		}
		for _, c := range r.columns() {
			record = append(record, human.Cell(c.value(p)))
		}
		records = append(records, record)
	}
	return csv.NewWriter(w).WriteAll(records)
}
