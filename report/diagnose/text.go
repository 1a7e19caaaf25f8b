package diagnose

import (
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteText writes the diagnosis for a terminal.
func (d *Diagnosis) WriteText(w io.Writer) error {
	var text strings.Builder
	paragraph := func(lead, words string) { text.WriteString(human.Wrap(lead, human.TerminalText(words))) }
	text.WriteString(human.TerminalText(d.subject()) + "\n")
	text.WriteString("\n")
	for i := range d.Suspects {
		s := &d.Suspects[i]
		text.WriteString(human.TerminalText(d.headline(s)) + "\n")
		paragraph("  ", strings.TrimSpace(s.steps()+" "+s.Advice))
	}
	if len(d.Suspects) != 1 {
		paragraph("", d.verdict())
	}
	if len(d.Terms) > 0 {
		text.WriteString("\n" + d.termTable().String())
	}
	if len(d.Runs) > 1 {
		text.WriteString("\n" + d.runTable().String())
	}
	notes := d.Notes
	if d.Simulated {
		notes = append([]string{page.SimulatedNote}, notes...)
	}
	for i, note := range notes {
		text.WriteString(lo.Ternary(i == 0, "\n", ""))
		paragraph("", note)
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func (d *Diagnosis) subject() string {
	sampled := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Sampled })
	steps := lo.SumBy(d.Runs, func(r RunFigures) int { return r.Steps })
	runs := lo.Ternary(len(d.Runs) == 1, d.Runs[0].Name, human.Plural(len(d.Runs), "run"))
	return fmt.Sprintf("%s: %s of %s; projector: %s", runs, human.Count(sampled), human.Plural(steps, "step"), d.Projector)
}

// headline says what is wrong with a term, and what correcting it would gain.
func (d *Diagnosis) headline(s *Suspect) string {
	if len(d.Suspects) == 1 {
		return fmt.Sprintf("%s; corrected, MAPE %s", s.Message, d.move(d.CorrectedMAPEPct))
	}
	return fmt.Sprintf("%s; corrected alone, MAPE %s", s.Message, d.move(s.CorrectedMAPEPct))
}

func (d *Diagnosis) move(to float64) string {
	return fmt.Sprintf("%s from %s to %s", lo.Ternary(to < d.MAPEPct, "falls", "goes"), human.Percent(d.MAPEPct), human.Percent(to))
}

func (d *Diagnosis) verdict() string {
	switch len(d.Suspects) {
	case 0:
		return fmt.Sprintf("No suspect: MAPE is %s, and no correction clearly lowers it.", human.Percent(d.MAPEPct))
	case 1:
		return d.headline(&d.Suspects[0]) + "."
	}
	terms := lo.Uniq(lo.Map(d.Suspects, func(s Suspect, _ int) string { return s.Term }))
	return fmt.Sprintf("With %s corrected in full, MAPE %s.", list(terms), d.move(d.CorrectedMAPEPct))
}

// steps says which steps the suspect makes wrong, and by how much.
func (s *Suspect) steps() string {
	var errors []string
	for phase := range model.Phase(model.NumPhases) {
		pct, occurs := s.ErrorPct[phase.String()]
		if occurs && math.Abs(pct) >= 0.5 {
			errors = append(errors, fmt.Sprintf("%s in %s steps", human.Signed(pct), phase))
		}
	}
	if errors == nil {
		return "Its errors cancel within each phase."
	}
	return "It causes an error of " + list(errors) + "."
}

func (d *Diagnosis) termTable() table.Table {
	t := table.Table{Header: []string{"term", "share of time", "corrected", "smallest fault that would show"}}
	for _, term := range d.Terms {
		resolution := lo.Ternary(d.suspects(term.Term), "", "not checked by these logs")
		if term.ResolutionPct.Known {
			resolution = fmt.Sprintf("%g%%", term.ResolutionPct.Value)
		}
		t.Add(term.Term, human.Percent(term.SharePct), human.Percent(term.CorrectedSharePct), resolution)
	}
	if len(d.Suspects) == 0 {
		t.Header = lo.DropByIndex(t.Header, 2)
		t.Rows = lo.Map(t.Rows, func(row []string, _ int) []string { return lo.DropByIndex(row, 2) })
	}
	return t
}

func (d *Diagnosis) runTable() table.Table {
	t := table.Table{Header: []string{"run", "steps", "sampled", "MAPE", "corrected", "detail"}, Left: []int{5}}
	for _, r := range d.Runs {
		before, after := r.MAPEPct.Or(math.NaN()), r.CorrectedMAPEPct.Or(math.NaN())
		t.Add(r.Name, human.Count(r.Steps), human.Count(r.Sampled), human.Percent(before), human.Percent(after), string(r.Detail))
	}
	return t
}
