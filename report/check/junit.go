package check

import (
	"encoding/xml"
	"fmt"
	"io"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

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
