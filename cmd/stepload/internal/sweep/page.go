package sweep

import (
	"fmt"
	"path"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// pointsFolder holds a folder for each point, in the sweep's.
const pointsFolder = "points"

func (all *Results) page() *page.Page {
	means := all.means()
	points := page.Table{Title: "Points", Note: all.tableNote() + " Each name leads to that run's page.", Table: pointsTable(means)}
	points.Links = lo.Map(means, func(r Row, _ int) string {
		return lo.Ternary(r.Status == Finished, path.Join(pointsFolder, r.Point.Name(), page.File), "")
	})
	p := &page.Page{
		Program: results.Program, Title: "Sweep", Simulated: all.simulated(),
		Subtitle: fmt.Sprintf("%d of %s finished", all.Count(Finished), human.Plural(len(all.Rows), "run")),
		Verdict:  all.headline(), Opening: all.searchPlots(), Notes: append(all.failures(), all.warnings()...),
		Lead: []page.Table{points, all.differencesTable()}, Plots: all.plots(),
	}
	if all.Verdict() != nil {
		p.Tone = page.Bad
	}
	for _, a := range all.answers() {
		if a.rate() > 0 {
			p.Figures = append(p.Figures, page.Figure{Label: a.name(), Value: fmt.Sprint(a.rate()), Hint: unit(a.point.Workload) + " a second within the SLO"})
		}
	}
	return p
}

func (all *Results) differencesTable() page.Table {
	t := table.Table{Header: []string{"point", "against", "worse", "better", "largest change"}, Left: []int{1, 4}}
	for _, c := range all.comparisons() {
		worse, better, largest := results.Tally(c.Differences)
		t.Add(c.Point, c.Baseline, human.Count(worse), human.Count(better), largest.String()+", "+largest.Verdict)
	}
	return page.Table{Title: "Differences", Note: "How many figures are distinguishably worse and better, with 95% confidence.", Table: t}
}

// headline gives what went wrong, and the best that the sweep found for each workload.
func (all *Results) headline() string {
	var sentences []string
	err := all.Verdict()
	if err != nil {
		sentences = append(sentences, "Warning: "+err.Error()+".")
	}
	for _, rows := range all.byWorkload() {
		answers := lo.Filter(all.answers(), func(a answer, _ int) bool { return a.point.Workload == rows[0].Point.Workload })
		best := lo.MaxBy(answers, func(a, b answer) bool { return a.rate() > b.rate() })
		if best.rate() > 0 {
			sentences = append(sentences, best.String()+".")
			continue
		}
		most := lo.MaxBy(rows, func(a, b Row) bool {
			return a.figure("request_throughput").Value > b.figure("request_throughput").Value
		})
		sentences = append(sentences, fmt.Sprintf("The highest throughput of %s is %s requests a second, at %s.",
			most.Point.Workload.Name, human.Number(most.figure("request_throughput").Value), most.Point.Name()))
	}
	return strings.Join(sentences, " ")
}
