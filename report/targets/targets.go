// Package targets says the answers of project, whatif and simulate, each as a report.Document
// whose main table has a row for each target.
package targets

import (
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// columns puts before some others each row's target, as it was typed in a file and for people by its name with its caveats.
// A file's columns end with its evidence.
func columns[R scenario.Graded](common names, label func(R) string, notes func(R) []string, own ...report.Column[R]) []report.Column[R] {
	caveat := func(r R) string {
		g, sentences := r.Graded(), lo.Without(notes(r), r.Graded().Because...)
		if len(g.Because) > 0 {
			sentences = slices.Insert(sentences, 0, string(g.Evidence)+": "+strings.Join(g.Because, "; "))
		}
		return strings.Join(lo.Map(lo.Compact(sentences), func(s string, _ int) string { return strings.ToUpper(s[:1]) + s[1:] + "." }), " ")
	}
	name := report.Text("", "target", func(r R) string { return common.of(label(r)) }).Caveat(caveat)
	return append(slices.Insert(own, 0, report.Text("target", "", label), name),
		report.Text("evidence", "", func(r R) string { return string(r.Graded().Evidence) }),
		report.Text("because", "", func(r R) string { return strings.Join(r.Graded().Because, "; ") }))
}

// conclude gives a document the verdict on the targets that are answered, or else the reasons that none is.
func conclude[R scenario.Graded](d *report.Document, targets []R, verdict func(answered []R) string) *report.Document {
	answered := scenario.Answered(targets)
	switch reasons := lo.Uniq(lo.FlatMap(targets, func(r R, _ int) []string { return r.Graded().Because })); {
	case len(answered) == len(targets):
		d.Verdict = verdict(answered)
	case len(answered) > 0:
		d.Verdict = verdict(answered) + " The answer is withheld for " + human.Plural(len(targets)-len(answered), "other target") + "."
	case len(reasons) > 2:
		d.Verdict, d.Tone = "Every answer is withheld; each row says why.", report.Bad
	default:
		d.Verdict, d.Tone = "The answer is withheld: "+strings.Join(reasons, "; and ")+".", report.Bad
	}
	return d
}

// names shortens targets to what differs between them. It holds the parts that they all have.
type names []string

func newNames[R any](targets []R, label func(R) string) names {
	parts := lo.Map(targets, func(r R, _ int) []string { return strings.Split(label(r), ",") })
	common := lo.Filter(parts[0], func(part string, _ int) bool {
		return lo.EveryBy(parts, func(own []string) bool { return slices.Contains(own, part) })
	})
	if slices.ContainsFunc(parts, func(own []string) bool { return len(own) <= len(common) }) {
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

type optional = model.Optional[float64]

// best returns the first of those with the highest score.
func best[R any](rows []R, score func(R) float64) R {
	return lo.MaxBy(rows, func(a, b R) bool { return score(a) > score(b) })
}
