package check

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"stepcheck/model/human"
	"stepcheck/report/table"
)

// WriteText writes the report for a terminal.
func (r *Report) WriteText(w io.Writer) error {
	_, err := io.WriteString(w, r.table().String()+r.conclusion())
	return err
}

// conclusion is all that follows the table.
func (r *Report) conclusion() string {
	var text strings.Builder
	for _, s := range r.sections() {
		fmt.Fprintf(&text, "\n%s\n", s.title)
		for _, run := range s.runs {
			fmt.Fprintf(&text, "  %s\n", human.TerminalText(run.name))
			for _, f := range run.findings {
				for line := range strings.SplitSeq(f.String(), "\n") {
					fmt.Fprintf(&text, "    %s\n", human.TerminalText(line))
				}
			}
		}
	}
	text.WriteString("\n")
	for _, note := range r.Notes {
		fmt.Fprintf(&text, "%s\n", human.TerminalText(note))
	}
	return text.String() + r.summary() + "\n"
}

// table has a row for the whole of each run, and one for each of its phases.
func (r *Report) table() table.Table {
	t := table.Table{
		Header: []string{"run", "phase", "steps", "scored", "efficiency", "MAPE", "bias", "p95", "result", "detail", "left out"},
		Left:   []int{1, 8, 9, 10},
	}
	if r.ofResults() {
		copy(t.Header, []string{"figure", "device", "results", "scored", "ratio of sums"})
	}
	for _, v := range r.Runs {
		for _, g := range v.phases() {
			row := slices.Concat([]string{"", g.Phase}, v.figures(g), []string{v.result(g), "", v.leftOut(g)})
			if g.isWhole() {
				row[0], row[9] = v.Name, string(v.Detail)
			}
			t.Add(row...)
		}
	}
	return t
}

// figures returns a group's steps, share scored, efficiency, MAPE, bias and p95 error.
func (v *Verdict) figures(g Group) []string {
	if g.Steps == 0 {
		return append([]string{"0"}, slices.Repeat([]string{human.Missing}, 5)...)
	}
	share := v.scoredPct(g)
	if share < 100 {
		share = min(share, 99.9) // never rounded up to all
	}
	efficiency := g.ProjectedS / g.ActualS
	if g.isWhole() {
		efficiency = cmp.Or(v.SampleEfficiency, efficiency)
	}
	return []string{
		human.Count(g.Steps), human.Percent(share), human.Ratio(efficiency),
		human.Percent(g.MAPEPct), human.Signed(g.BiasPct), human.Percent(g.P95APEPct),
	}
}

const tooFew = "too few steps"

// result is the outcome of the run on its own row, and on a phase's row that phase's part in it.
func (v *Verdict) result(g Group) string {
	failed := len(v.failuresIn(g)) > 0
	switch {
	case v.Outcome == Failed && (failed || g.isWhole()):
		return "FAILED"
	case v.Outcome == Errored && g.isWhole():
		return "ERROR"
	case g.isWhole():
		return string(v.Outcome)
	case !v.limits.enough(g, g.Steps):
		return tooFew
	case v.Outcome == Passed || v.Outcome == Failed && v.compared():
		return string(Passed)
	}
	return ""
}

// compared reports whether the run's phases were held to all that they should have been.
func (v *Verdict) compared() bool {
	return !slices.ContainsFunc(v.Failures, func(f Finding) bool { return f.Kind != kindLimit && f.Kind != kindWorse })
}

func (v *Verdict) failuresIn(g Group) []Finding {
	return slices.DeleteFunc(slices.Clone(v.Failures), func(f Finding) bool { return f.Phase != g.Phase })
}

func (v *Verdict) leftOut(g Group) string {
	var parts []string
	add := func(n int, why string) {
		if n > 0 {
			parts = append(parts, human.Count(n)+" "+why)
		}
	}
	add(g.Failed, "failed")
	if g.isWhole() {
		add(v.Skipped, "skipped")
		add(v.Idle, "idle")
		add(v.Unselected, "unselected")
		add(v.Unsampled, "unsampled")
	}
	return strings.Join(parts, ", ")
}

// A section lists findings of one sort, by run.
type section struct {
	title    string
	decisive bool
	runs     []runFindings
}

type runFindings struct {
	name     string
	findings []Finding
}

// sections returns those that have any findings.
func (r *Report) sections() []section {
	errors, failures := section{title: "Errors", decisive: true}, section{title: "Failures", decisive: true}
	informational, moved := section{title: "Informational runs, which cannot fail"}, section{title: "Predictions that moved without failing"}
	terms := section{title: "Terms that moved", decisive: true}
	for _, v := range r.Runs {
		switch v.Outcome {
		case Errored:
			errors.add(v.Name, v.Failures)
		case Informational:
			informational.add(v.Name, v.Failures)
		default:
			failures.add(v.Name, v.Failures)
		}
		moved.add(v.Name, slices.DeleteFunc(slices.Clone(v.Moved), func(f Finding) bool { return f.tooFew }))
		terms.add(v.Name, v.MovedTerms)
	}
	return slices.DeleteFunc([]section{moved, informational, terms, failures, errors}, func(s section) bool { return len(s.runs) == 0 })
}

func (s *section) add(name string, findings []Finding) {
	if len(findings) > 0 {
		s.runs = append(s.runs, runFindings{name, findings})
	}
}
