package whatif

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteText writes the answer for a terminal.
func (a *Answer) WriteText(w io.Writer) error {
	var b strings.Builder
	for _, fact := range a.facts() {
		b.WriteString(human.Wrap(fmt.Sprintf("%-11s", fact.Name), human.TerminalText(fact.Value)))
	}
	if a.Simulated {
		b.WriteString(page.SimulatedNote + "\n")
	}
	headlines := lo.Filter(a.shown(), func(c column, _ int) bool { return c.headline })
	fmt.Fprintf(&b, "\n%s\n%s\n", human.Wrap("", human.TerminalText(a.verdict())), a.table(headlines, len(a.Targets) <= 6))
	for _, note := range append([]string{a.trust()}, a.Notes...) {
		b.WriteString(human.Wrap("note: ", human.TerminalText(note)))
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func (a *Answer) facts() []page.Fact {
	facts := []page.Fact{
		{Name: "log", Value: a.Log + ": " + columnOf("steps").of(a.Measured) + " steps"},
		{Name: "source", Value: a.Source.Deployment},
		{Name: "projector", Value: a.Projector},
	}
	return lo.Filter(facts, func(f page.Fact, _ int) bool { return f.Value != "" })
}

func (a *Answer) outcomes() []*Outcome { return append([]*Outcome{a.Measured, a.Source}, a.Targets...) }

// shown returns the columns in which some outcome has a figure that is not zero.
func (a *Answer) shown() []column {
	return lo.Filter(columns, func(c column, _ int) bool {
		return slices.ContainsFunc(a.outcomes(), func(o *Outcome) bool {
			return o.value(c.key) > 0 || c.key == "attainment_pct" && !math.IsNaN(o.value(c.key))
		})
	})
}

// table has a row for each outcome and, if asked, one for its ranges below it.
func (a *Answer) table(columns []column, withRanges bool) table.Table {
	t := table.Table{Header: row("target", columns, func(c column) string { return c.name })}
	for _, o := range a.outcomes() {
		label := o.Label + lo.Ternary(o.Error != "", " (does not fit)", "")
		t.Add(row(label, columns, func(c column) string { return c.of(o) })...)
		if withRanges && o.Ranges != nil {
			t.Add(row("  range", columns, func(c column) string { return c.spreadOf(o) })...)
		}
	}
	return t
}

func row(label string, columns []column, cell func(column) string) []string {
	return append([]string{label}, lo.Map(columns, func(c column, _ int) string { return cell(c) })...)
}

// spreadOf returns a range in a few characters: as shares of the figure, or as it is for a count or a share.
func (c column) spreadOf(o *Outcome) string {
	r, central := o.Ranges[c.key], o.value(c.key)
	switch {
	case r[1]-r[0] <= 0.01*central || math.IsNaN(central):
		return ""
	case c.key == "attainment_pct" || c.key == "preemptions" || central == 0:
		return fmt.Sprintf("%.0f to %.0f", r[0], r[1])
	}
	return fmt.Sprintf("-%.0f/+%.0f%%", 100*(1-r[0]/central), 100*(r[1]/central-1))
}
