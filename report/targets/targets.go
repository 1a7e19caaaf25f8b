// Package targets says the answers of project, whatif and simulate, each as a report.Document
// whose main table has a row for each target.
package targets

import (
	"fmt"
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

// labelColumn names each row, and has its caveats.
func labelColumn[R any](label func(R) string, caveat func(R) string) report.Column[R] {
	return report.Text("target", "target", label).Caveat(caveat)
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
