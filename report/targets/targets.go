// Package targets says the answers of project, whatif and simulate, each as a report.Document
// whose main table has a row for each target.
package targets

import (
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// caveat is the footnote of a target's row.
func caveat(g scenario.Grade, notes ...string) string {
	var sentences []string
	if len(g.Because) > 0 {
		sentences = append(sentences, string(g.Evidence)+": "+strings.Join(g.Because, "; "))
	}
	return strings.Join(lo.Map(append(sentences, notes...), func(s string, _ int) string { return strings.ToUpper(s[:1]) + s[1:] + "." }), " ")
}

// labelColumns has each row's target as it was typed in a file, and for people its name with its caveats.
func labelColumns[R any](label, name, caveat func(R) string) []report.Column[R] {
	return []report.Column[R]{report.Text("target", "", label), report.Text("", "target", name).Caveat(caveat)}
}

// gradeColumns end a file's columns.
func gradeColumns[R any](grade func(R) scenario.Grade) []report.Column[R] {
	return []report.Column[R]{
		report.Text("evidence", "", func(r R) string { return string(grade(r).Evidence) }),
		report.Text("because", "", func(r R) string { return strings.Join(grade(r).Because, "; ") }),
	}
}

// withheld is the verdict if no target has an answer.
func withheld(grades []scenario.Grade) string {
	reasons := lo.Uniq(lo.FlatMap(grades, func(g scenario.Grade, _ int) []string { return g.Because }))
	if len(reasons) > 2 {
		return "Every answer is withheld; each row says why."
	}
	return "The answer is withheld: " + strings.Join(reasons, "; and ") + "."
}

// othersWithheld ends a verdict.
func othersWithheld(n int) string {
	if n == 0 {
		return ""
	}
	return " The answer is withheld for " + human.Plural(n, "other target") + "."
}

func toneOf[R any](answered []R) report.Tone {
	if len(answered) == 0 {
		return report.Bad
	}
	return ""
}

// names shortens targets to what differs between them. It holds the parts that they all have.
type names []string

func newNames(labels []string) names {
	var common names
	for i, label := range lo.Uniq(labels) {
		if i == 0 {
			common = strings.Split(label, ",")
		}
		common = lo.Intersect(common, strings.Split(label, ","))
	}
	if slices.ContainsFunc(labels, func(label string) bool { return len(lo.Without(strings.Split(label, ","), common...)) == 0 }) {
		return nil
	}
	return common
}

func (common names) of(label string) string {
	return strings.TrimSpace(strings.Join(lo.Without(strings.Split(label, ","), common...), ","))
}

func (common names) title() string {
	if len(common) == 0 {
		return ""
	}
	return "Each target has " + strings.Join(common, ",")
}

func joined[R any](rows []R, label func(R) string) string {
	return strings.Join(lo.Map(rows, func(r R, _ int) string { return label(r) }), "; ")
}

func between(unit report.Unit, ends [2]float64) string { return unit(ends[0]) + " to " + unit(ends[1]) }

func times(factor float64) string { return human.Number(factor) + "x" }

// heatMaps draws a figure for each list of targets that has two axes. value takes an index of scenario.AllTargets.
func heatMaps(lists []scenario.TargetList, key, caption string, value func(int) float64, draw func(x, y chart.Axis, values [][]float64) chart.Picture) (plots []chart.Plot) {
	first := 0
	for _, l := range lists {
		if len(l.Axes) == 2 {
			rows, columns := l.Axes[0], l.Axes[1]
			values := lo.Chunk(lo.Times(len(l.Targets), func(i int) float64 { return value(first + i) }), len(columns.Values))
			plots = append(plots, chart.Plot{
				Name: fmt.Sprintf("map%d_%s", len(plots)+1, key), Caption: caption + " An empty cell has no answer.",
				Chart: draw(chart.Axis{Label: columns.Key, Names: columns.Values}, chart.Axis{Label: rows.Key, Names: rows.Values}, values),
			})
		}
		first += len(l.Targets)
	}
	return plots
}
