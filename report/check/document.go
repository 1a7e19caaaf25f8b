package check

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report"
)

// Document returns the report for people: what decided it, a row for the whole of each run and for each
// of its groups, and then what did not decide it.
func (r *Report) Document() *report.Document {
	var rows []row
	notes := r.Notes
	for _, v := range r.Runs {
		rows, notes = append(rows, v.rows()...), lo.Without(notes, v.caveats(v.Name)...) // they hang on its row
	}
	short := func(name string) string { // a long path would push the result off the line
		const longest = 32
		if len(name) > longest && lo.CountBy(r.Runs, func(v Verdict) bool { return filepath.Base(v.Name) == filepath.Base(name) }) == 1 {
			return filepath.Base(name)
		}
		return name
	}
	w := r.words()
	table := report.NewTable(rows,
		report.Text("", w.run+" and "+w.group, func(r row) string { return cmp.Or(r.ifWhole(short(r.run.Name)), r.Name) }).
			Nest(func(r row) bool { return !r.isWhole() }).Caveat(row.caveat),
		report.Number("", w.unit+"s", human.Whole, func(r row) int { return r.Count }),
		report.Number("", "scored", human.Percent, row.scored),
		report.Number("", w.ratio, human.Ratio, row.efficiency),
		report.Number("", "MAPE", human.Percent, row.mape),
		report.Number("", "bias", human.Signed, row.bias),
		report.Number("", "p95", human.Percent, row.p95),
		report.Text("", "result", row.result),
		report.Text("", "detail", func(r row) string { return r.ifWhole(string(r.run.Detail)) }).Only(report.OnPage),
	)
	decisive, others := r.findings()
	return &report.Document{
		Title: "Model accuracy", Verdict: r.summary(), Notes: notes, Data: r, DataFile: "check.json",
		Tone:     map[Outcome]report.Tone{Passed: report.Good, Failed: report.Bad, Errored: report.Bad}[r.Outcome],
		Sections: slices.Concat(decisive, []report.Section{{Table: table}}, others),
	}
}

func (r *Report) words() words { return new(lo.FirstOrEmpty(r.Runs)).words() }

// summary returns the outcome in one sentence.
func (r *Report) summary() string {
	runs, decided := human.Plural(len(r.Runs), r.words().run), r.count(r.Outcome)
	switch {
	case r.Outcome == Errored:
		return fmt.Sprintf("Error: %d of %s could not be checked.", decided, runs)
	case r.Outcome == Failed:
		return fmt.Sprintf("Failed: %d of %s.", decided, runs)
	case r.Outcome == Unchecked:
		return "Scored " + runs + ". None had a limit or a baseline, so none could fail."
	case decided < len(r.Runs):
		return fmt.Sprintf("Passed: %d of %s; the rest were not judged.", decided, runs)
	}
	return "Passed: " + runs + "."
}

// findings returns a section for each sort of them, with an item for each run.
func (r *Report) findings() (decisive, others []report.Section) {
	section := func(title string, of func(Verdict) []Finding, outcomes ...Outcome) report.Section {
		return report.Section{Title: title, Items: lo.FilterMap(r.Runs, func(v Verdict, _ int) (report.Item, bool) {
			lines := lo.FilterMap(of(v), func(f Finding, _ int) (string, bool) { return f.String(), !f.tooFew })
			return report.Item{Label: v.Name, Details: strings.Split(strings.Join(lines, "\n"), "\n")}, len(lines) > 0 && (outcomes == nil || outcomes[0] == v.Outcome)
		})}
	}
	failures := func(v Verdict) []Finding { return v.Failures }
	terms := section("Terms that moved", func(v Verdict) []Finding { return v.MovedTerms })
	moved := section("Predictions that moved without failing", func(v Verdict) []Finding { return v.Moved })
	return []report.Section{section("Errors", failures, Errored), section("Failures", failures, Failed), terms},
		[]report.Section{section("Informational runs, which cannot fail", failures, Informational), moved}
}

// A row is a group of a run. Its figures are NaN if nothing in it was scored.
type row struct {
	run *Verdict
	Group
}

func (v *Verdict) rows() []row {
	return lo.Map(v.mainGroups(), func(g Group, _ int) row { return row{v, g} })
}

func (g Group) ifScored(figure float64) float64 {
	if g.Count == 0 {
		return math.NaN()
	}
	return figure
}

func (g Group) mape() float64 { return g.ifScored(g.MAPEPct) }
func (g Group) bias() float64 { return g.ifScored(g.BiasPct) }
func (g Group) p95() float64  { return g.ifScored(g.P95APEPct) }

func (r row) ifWhole(text string) string {
	if !r.isWhole() {
		return ""
	}
	return text
}

func (r row) scored() float64 {
	share := r.run.scoredPct(r.Group)
	if share < 100 {
		share = min(share, 99.9) // never rounded up to all
	}
	return r.ifScored(share)
}

func (r row) efficiency() float64 {
	if r.isWhole() && r.run.SampleEfficiency > 0 {
		return r.run.SampleEfficiency
	}
	return r.ifScored(r.ProjectedS / r.ActualS)
}

const tooFew = "too few steps"

// result is the outcome of the run on its own row, and on a group's row that group's part in it.
func (r row) result() string {
	switch v := r.run; {
	case v.Outcome == Failed && (r.isWhole() || len(r.failures()) > 0):
		return "FAILED"
	case v.Outcome == Errored && r.isWhole():
		return "ERROR"
	case r.isWhole():
		return string(v.Outcome)
	case !v.limits.enough(r.Group, r.Count):
		return tooFew
	case v.Outcome == Passed || v.Outcome == Failed && v.compared():
		return string(Passed)
	}
	return ""
}

// compared reports whether the run's groups were held to all that they should have been.
func (v *Verdict) compared() bool {
	return !slices.ContainsFunc(v.Failures, func(f Finding) bool { return f.Kind != kindLimit && f.Kind != kindWorse })
}

func (r row) failures() []Finding {
	return lo.Filter(r.run.Failures, func(f Finding, _ int) bool { return f.Name == r.Name })
}

func (r row) caveat() string {
	text := r.ifWhole(strings.Join(r.run.caveats("This run"), " "))
	if r.leftOut() != "" {
		text += " Left out: " + r.leftOut() + "."
	}
	return strings.TrimSpace(text)
}

func (r row) leftOut() string {
	var parts human.Notes
	parts.AddIf(r.Failed > 0, "%s failed", human.Count(r.Failed))
	for i, n := range []int{r.run.Skipped, r.run.Idle, r.run.Unselected, r.run.Unsampled} {
		parts.AddIf(n > 0 && r.isWhole(), "%s %s", human.Count(n), []string{"skipped", "idle", "unselected", "unsampled"}[i])
	}
	return strings.Join(parts, ", ")
}

// An element is one of XML.
type element struct {
	XMLName    xml.Name
	Attributes []xml.Attr `xml:",any,attr"`
	Text       string     `xml:",chardata"`
	Children   []element
}

// newElement takes each attribute as a name and a value.
func newElement(name, text string, children []element, attributes ...any) element {
	return element{xml.Name{Local: name}, lo.Map(lo.Chunk(attributes, 2), func(pair []any, _ int) xml.Attr {
		return xml.Attr{Name: xml.Name{Local: fmt.Sprint(pair[0])}, Value: fmt.Sprint(pair[1])}
	}), text, children}
}

// WriteJUnit writes the report as JUnit XML: a suite for each run, with a case for the
// whole and for each group. What was not judged is marked as skipped.
func (r *Report) WriteJUnit(w io.Writer) error {
	counted := func(tag, name string, children, cases []element) element {
		n := lo.CountValuesBy(cases, func(c element) string { return c.Children[0].XMLName.Local })
		return newElement(tag, "", children, "name", name, "tests", len(cases), "failures", n["failure"], "errors", n["error"], "skipped", n["skipped"])
	}
	var suites, all []element
	for _, v := range r.Runs {
		cases := lo.Map(v.rows(), func(r row, _ int) element { return r.testCase() })
		suites, all = append(suites, counted("testsuite", v.Name, cases, cases)), append(all, cases...)
	}
	data, err := xml.MarshalIndent(counted("testsuites", "stepcheck", suites, all), "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, data)
	}
	return err
}

func (r row) testCase() element {
	v, lines := r.run, lo.Map(r.failures(), func(f Finding, _ int) string { return f.String() })
	output := fmt.Sprintf("steps %s, scored %s, efficiency %s, MAPE %s, bias %s, p95 error %s, detail %s", human.Count(r.Count),
		human.Percent(r.scored()), human.Ratio(r.efficiency()), human.Percent(r.mape()), human.Signed(r.bias()), human.Percent(r.p95()), v.Detail)
	if v.Simulated {
		output += ", simulated"
	}
	if r.leftOut() != "" {
		output += "; left out: " + r.leftOut()
	}
	var children []element
	cause := func(tag, message string) {
		children = append(children, newElement(tag, strings.Join(lines, "\n"), nil, "message", message))
	}
	switch {
	case v.Outcome == Errored && len(lines) > 0:
		cause("error", lines[0])
	case v.Outcome == Failed && len(lines) > 0:
		cause("failure", lines[0])
	case v.Outcome != Passed && v.Outcome != Failed:
		cause("skipped", string(v.Outcome))
	case !v.limits.enough(r.Group, r.Count):
		cause("skipped", tooFew)
	case !v.compared():
		cause("skipped", "not comparable with the baseline")
	}
	return newElement("testcase", "", append(children, newElement("system-out", output, nil)), "classname", v.Name, "name", r.Name)
}
