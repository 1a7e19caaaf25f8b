package diagnose

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

// Bounds on what a page shows.
const (
	maxPlots = 8
	maxDots  = 3000
)

// WriteFiles writes report.html, its plots and diagnosis.json, each to what create returns for its name.
func (d *Diagnosis) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	p := page.Page{
		Title: "Diagnosis", Subtitle: d.subject(), Simulated: d.Simulated, Verdict: d.verdict(), Notes: d.Notes, Command: command,
		Figures: []page.Figure{{Label: "MAPE", Value: human.Percent(d.MAPEPct), Hint: "of the model as it is"}},
		Plots:   d.plots(),
		Tables:  []page.Table{{Title: "Terms", Table: d.termTable()}, {Title: "Runs", Table: d.runTable()}},
	}
	for i := range d.Suspects {
		s := &d.Suspects[i]
		p.Findings = append(p.Findings, page.Finding{Kind: s.Kind, Message: d.headline(s) + ".", Evidence: []string{s.steps()}, Advice: s.Advice})
	}
	switch {
	case len(d.Suspects) > 0:
		p.Tone = page.Bad
		p.Figures = append(p.Figures, page.Figure{Label: "Corrected", Value: human.Percent(d.CorrectedMAPEPct), Hint: "on held-out steps"})
	case d.MAPEPct <= unexplained:
		p.Tone = page.Good
	}
	return p.WriteFiles(create, page.Files{"diagnosis.json": page.JSON(d)})
}

// plots has the error against each term's share, the suspects first; for a model with no terms,
// against the batch.
func (d *Diagnosis) plots() (plots []page.Plot) {
	terms := slices.Clone(d.Terms)
	rank := func(t Term) int {
		return slices.IndexFunc(append(slices.Clone(d.Suspects), Suspect{Term: t.Term}), func(s Suspect) bool { return s.Term == t.Term })
	}
	slices.SortStableFunc(terms, func(a, b Term) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(b.SharePct, a.SharePct)) })
	terms = slices.DeleteFunc(terms, func(t Term) bool { return t.CorrectedSharePct == 0 })
	for i, t := range terms[:min(len(terms), maxPlots)] {
		x := chart.Axis{Label: t.Term + "'s share of the corrected step (%)"}
		plots = append(plots, page.Plot{
			Name: fmt.Sprintf("term-%d", i+1), Caption: d.caption(t.Term),
			Chart: d.errors("Error against "+t.Term, x, func(p *point) float64 { return 100 * d.correction.term(t.Term, p) / d.correction.project(p) }),
		})
	}
	for _, a := range lo.Ternary(len(terms) == 0, axes[:3], nil) {
		plots = append(plots, page.Plot{
			Name: a.name, Caption: "A slope shows what the error grows with.",
			Chart: d.errors("Error against "+a.name, chart.Axis{Label: a.name + " in the step", Log: true}, a.of),
		})
	}
	return plots
}

func (d *Diagnosis) caption(term string) string {
	switch {
	case d.suspects(term):
		return "A wrong term's error grows with its share. Corrected, the steps should lie level, around zero."
	case len(d.Suspects) > 0:
		return "Not a suspect. A slope that the correction removes only mirrors a suspect's share."
	}
	return "The steps of a sound term lie level, around zero."
}

func (d *Diagnosis) errors(title string, x chart.Axis, place func(*point) float64) chart.Chart {
	points := d.evidence.points
	dots := func(name string, color chart.Color, c correction) chart.Series {
		s := chart.Series{Name: name, Kind: chart.Dots, Color: color}
		for i := 0; i < len(points); i += 1 + len(points)/maxDots {
			p := &points[i]
			s.Points = append(s.Points, chart.Point{X: place(p), Y: 100 * (c.project(p)/p.Seconds - 1)})
		}
		return s
	}
	c := chart.Chart{Title: title, X: x, Y: chart.Axis{Label: "error (%)", Zero: true}, Series: []chart.Series{chart.Level("", 0), dots("as it is", chart.Orange, correction{})}}
	if len(d.Suspects) > 0 {
		c.Series = append(c.Series, dots("corrected", chart.Blue, d.correction))
	}
	if d.Simulated {
		c.Note = "Simulated"
	}
	return c
}
