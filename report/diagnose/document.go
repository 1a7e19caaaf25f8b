package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// Bounds on what a page shows.
const (
	maxPlots = 8
	maxDots  = 1000
)

// Document returns the diagnosis for people.
func (d *Diagnosis) Document() *report.Document {
	doc := &report.Document{
		Title: "Diagnosis", Subtitle: d.sampled() + "; projector: " + d.Projector, Simulated: d.Simulated, Verdict: d.verdict(), Notes: d.Notes, Data: d, DataFile: "diagnosis.json",
		Facts:   []report.Fact{{Name: "steps", Value: d.sampled()}, {Name: "projector", Value: d.Projector}},
		Figures: []report.Figure{{Label: "MAPE", Value: human.Percent(d.MAPEPct), Hint: "of the model as it is"}},
	}
	var suspects report.Section
	for _, s := range d.Suspects {
		details := []string{s.aside, s.effect()}
		if len(d.Suspects) > 1 {
			details = []string{s.Message + ".", s.aside, s.effect() + " Corrected alone, MAPE " + d.move(s.CorrectedMAPEPct) + "."}
		}
		suspects.Items = append(suspects.Items, report.Item{Label: s.names(), Aside: "(" + s.Kind + ")", Details: lo.Compact(details)})
		doc.Next = append(doc.Next, report.Action{Text: s.Advice})
	}
	firstSentence := func(a report.Action) string { return strings.Split(a.Text, ". ")[0] }
	doc.Next = lo.Slice(lo.UniqBy(lo.Compact(doc.Next), firstSentence), 0, 2)
	switch {
	case len(d.Suspects) > 0:
		doc.Tone = report.Bad
		doc.Figures = append(doc.Figures, report.Figure{Label: "Corrected", Value: human.Percent(d.CorrectedMAPEPct), Hint: "with the suspects corrected"})
	case d.MAPEPct <= poorFit:
		doc.Tone = report.Good
	}
	doc.Sections = []report.Section{suspects, {Plots: d.plots()}, d.termSection(), d.runSection()}
	return doc
}

func (d *Diagnosis) sampled() string {
	sampled := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Sampled })
	steps := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Steps })
	runs := d.Runs[0].Name
	if len(d.Runs) > 1 {
		runs = human.Plural(len(d.Runs), "run")
	}
	return fmt.Sprintf("%s of %s in %s", human.Count(sampled), human.Plural(steps, "step"), runs)
}

func (d *Diagnosis) move(to float64) string {
	return "goes from " + human.Percent(d.MAPEPct) + " to " + human.Percent(to)
}

func (d *Diagnosis) verdict() string {
	switch n := len(d.Suspects); {
	case n == 0 && d.evidence.runs[0].traced():
		return fmt.Sprintf("No suspect: MAPE is %s, and no term that matters is over 15%% off.", human.Percent(d.MAPEPct))
	case n == 0:
		return fmt.Sprintf("No suspect: MAPE is %s, and no correction clearly lowers it.", human.Percent(d.MAPEPct))
	case n == 1:
		return fmt.Sprintf("%s; corrected, MAPE %s.", d.Suspects[0].Message, d.move(d.CorrectedMAPEPct))
	}
	return fmt.Sprintf("%s: %s. With all corrected, MAPE %s.", human.Plural(len(d.Suspects), "suspect"),
		strings.Join(lo.Map(d.Suspects, func(s Suspect, _ int) string { return s.brief }), "; "), d.move(d.CorrectedMAPEPct))
}

func (d *Diagnosis) termSection() report.Section {
	columns := []report.Column[Term]{
		report.Text("", "term", func(t Term) string { return t.Term }),
		report.Number("", "share of time", human.Percent, func(t Term) float64 { return t.SharePct }),
		report.Number("", "corrected", human.Percent, func(t Term) float64 { return t.CorrectedSharePct }),
		report.Text("", "model over measured", func(t Term) string {
			if t.FactorHigh == 0 {
				return ""
			}
			return times(t.FactorLow) + " to " + times(t.FactorHigh)
		}),
	}
	if len(d.Suspects) == 0 {
		columns = slices.Delete(columns, 2, 3)
	}
	return report.Section{Table: report.NewTable(d.Terms, columns...)}
}

func (d *Diagnosis) runSection() report.Section {
	s := report.Section{Title: "Runs", Table: report.NewTable(d.Runs,
		report.Text("", "run", func(r RunFigures) string { return r.Name }),
		report.Number("", "steps", human.Whole, func(r RunFigures) int { return r.Steps }),
		report.Number("", "sampled", human.Whole, func(r RunFigures) int { return r.Sampled }),
		report.Number("", "MAPE", human.Percent, func(r RunFigures) model.Optional[float64] { return r.MAPEPct }),
		report.Number("", "corrected", human.Percent, func(r RunFigures) model.Optional[float64] { return r.CorrectedMAPEPct }),
		report.Text("", "detail", func(r RunFigures) string { return string(r.Detail) }))}
	if len(d.Runs) == 1 {
		s.Reach = report.OnPage
	}
	return s
}

// plots has the error against each term's share, the suspects first; for a model with no terms,
// against the batch.
func (d *Diagnosis) plots() (plots []chart.Plot) {
	e := d.evidence
	suspects := lo.FlatMap(d.Suspects, func(s Suspect, _ int) []string { return append([]string{s.Term}, s.joint...) })
	for _, term := range lo.Without(lo.Union(suspects, e.largestFirst(e.terms)), totalTerm) {
		shares := e.corrected(term, d.correction).over(e.corrected(totalTerm, d.correction)).scaled(100)
		caption := "The steps of a sound term lie level, around zero."
		if slices.Contains(suspects, term) {
			caption = "A wrong term's error grows with its share. Corrected, the steps should lie level, around zero."
		} else if len(suspects) > 0 {
			caption = "Not a suspect. A slope that the correction removes only mirrors a suspect's share."
		}
		if shares.rms() > 0 && len(plots) < maxPlots {
			x := chart.Axis{Label: term + "'s share of the corrected step (%)"}
			plots = append(plots, chart.Plot{Name: fmt.Sprint("term-", len(plots)+1), Caption: caption, Chart: d.errors(term, x, shares)})
		}
	}
	if plots != nil {
		return plots
	}
	return lo.Map(axes, func(a axis, _ int) chart.Plot {
		x := chart.Axis{Label: a.name + " in the step", Log: true}
		return chart.Plot{Name: a.name, Caption: "A slope shows what the error grows with.", Chart: d.errors(a.name, x, e.each(a.of))}
	})
}

func (d *Diagnosis) errors(against string, x chart.Axis, places series) chart.Chart {
	points := d.evidence.points
	dots := func(name string, color chart.Color, c correction) chart.Series {
		s, errors := chart.Series{Name: name, Kind: chart.Dots, Color: color}, d.evidence.errors(c)
		for i := 0; i < len(points); i += 1 + len(points)/maxDots {
			p := points[i]
			s.Points = append(s.Points, chart.Point{X: places[i], Y: errors[i]})
			s.Tips = append(s.Tips, fmt.Sprintf("%s, %s in %s: %s, projected %s", p.run.Log.Name, human.Plural(p.totals.Tokens(), "token"),
				human.Plural(p.totals.Requests(), "request"), human.Seconds(p.Seconds), human.Signed(errors[i])))
		}
		return s
	}
	c := chart.Chart{Title: "Error against " + against, X: x, Y: chart.Axis{Label: "error (%)", Zero: true}, Series: []chart.Series{chart.Level("", 0), dots("as it is", chart.Orange, nil)}}
	if len(d.Suspects) > 0 {
		c.Series = append(c.Series, dots("corrected", chart.Blue, d.correction))
	}
	return c
}
