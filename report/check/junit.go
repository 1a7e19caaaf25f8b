package check

import (
	"encoding/xml"
	"fmt"
	"io"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

type junitReport struct {
	XMLName xml.Name `xml:"testsuites"`
	junitCounts
	Suites []junitSuite `xml:"testsuite"`
}

type junitSuite struct {
	junitCounts
	Cases []junitCase `xml:"testcase"`
}

type junitCounts struct {
	Name     string `xml:"name,attr"`
	Tests    int    `xml:"tests,attr"`
	Failures int    `xml:"failures,attr"`
	Errors   int    `xml:"errors,attr"`
	Skipped  int    `xml:"skipped,attr"`
}

type junitCase struct {
	Class   string      `xml:"classname,attr"`
	Name    string      `xml:"name,attr"`
	Failure *junitCause `xml:"failure"`
	Error   *junitCause `xml:"error"`
	Skipped *junitCause `xml:"skipped"`
	Output  string      `xml:"system-out"`
}

type junitCause struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// WriteJUnit writes the report as JUnit XML: a suite for each run, with a case for the
// whole and for each group. What was not judged is marked as skipped.
func (r *Report) WriteJUnit(w io.Writer) error {
	all := junitReport{junitCounts: junitCounts{Name: "stepcheck"}}
	for _, v := range r.Runs {
		suite := junitSuite{junitCounts: junitCounts{Name: v.Name}}
		for _, g := range v.mainGroups() {
			c := v.junitCase(g)
			suite.Cases = append(suite.Cases, c)
			suite.count(c)
			all.count(c)
		}
		all.Suites = append(all.Suites, suite)
	}
	data, err := xml.MarshalIndent(all, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, data)
	return err
}

func (v *Verdict) junitCase(g Group) junitCase {
	r := row{v, g}
	c := junitCase{Class: v.Name, Name: g.Name, Output: fmt.Sprintf("steps %s, scored %s, efficiency %s, MAPE %s, bias %s, p95 error %s, detail %s",
		human.Count(g.Count), human.Percent(r.scored()), human.Ratio(r.efficiency()),
		human.Percent(r.mape()), human.Signed(r.bias()), human.Percent(r.p95()), v.Detail)}
	if v.Simulated {
		c.Output += ", simulated"
	}
	leftOut := r.leftOut()
	if leftOut != "" {
		c.Output += "; left out: " + leftOut
	}
	lines := lo.Map(r.failures(), func(f Finding, _ int) string { return f.String() })
	switch {
	case v.Outcome == Errored && len(lines) > 0:
		c.Error = &junitCause{lines[0], strings.Join(lines, "\n")}
	case v.Outcome == Failed && len(lines) > 0:
		c.Failure = &junitCause{lines[0], strings.Join(lines, "\n")}
	case v.Outcome != Passed && v.Outcome != Failed:
		c.Skipped = &junitCause{string(v.Outcome), strings.Join(lines, "\n")}
	case !v.limits.enough(g, g.Count):
		c.Skipped = &junitCause{Message: tooFew}
	case !v.compared():
		c.Skipped = &junitCause{Message: "not comparable with the baseline"}
	}
	return c
}

func (n *junitCounts) count(c junitCase) {
	n.Tests++
	switch {
	case c.Failure != nil:
		n.Failures++
	case c.Error != nil:
		n.Errors++
	case c.Skipped != nil:
		n.Skipped++
	}
}
