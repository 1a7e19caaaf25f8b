package report

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// What keeps a summary to one screen.
const (
	shownFindings = 5
	shownWorst    = 3
	shownEngines  = 8
)

// A screen is text for a terminal.
type screen struct{ strings.Builder }

// paragraph adds wrapped text that begins with lead.
func (s *screen) paragraph(lead, text string) {
	if text != "" {
		s.WriteString(human.Wrap(human.TerminalText(lead), human.TerminalText(text)))
	}
}

func (s *screen) table(t table.Table) { s.WriteString("\n" + t.String()) }

func (s *screen) finding(f Finding, where string) {
	s.paragraph(fmt.Sprintf("  %-13s %8s  ", f.Kind, human.Seconds(f.Seconds)), f.Message+where)
}

// next says what to do.
func (s *screen) next(actions []page.Action) {
	for i, a := range actions {
		s.WriteString(lo.Ternary(i == 0, "\nWhat to do\n", ""))
		s.paragraph("  - ", a.Text)
		if a.Command != "" {
			s.WriteString("    " + human.TerminalText(a.Command) + "\n") // never wrapped, so that it can be pasted
		}
	}
}

func (s *screen) writeTo(w io.Writer) error {
	_, err := io.WriteString(w, s.String())
	return err
}

// WriteText writes the summary for a terminal, on one screen of 100 columns.
func (s *Summary) WriteText(w io.Writer) error {
	var out screen
	out.paragraph("", s.Log)
	out.paragraph("", s.subtitle())
	out.paragraph("", s.counts())
	if s.Simulated {
		out.paragraph("", page.SimulatedNote)
	}
	for _, note := range s.Notes {
		out.paragraph("", note)
	}
	out.table(s.phaseTable())
	if len(s.Engines) > 0 {
		out.table(engineTable(s.enginesToShow()))
		out.more(len(s.Engines)-shownEngines, "engine")
	}
	s.writeLatency(&out)
	out.WriteString("\n")
	for _, fact := range s.facts() {
		out.paragraph(fmt.Sprintf("%-12s", fact.Name), fact.Value)
	}
	if s.Latency.Arrivals[string(fromClient)] > 0 {
		out.table(pick(s.slowestTable(), "request", "by", "queueing", "prefill", "decode", "others' prefill", "preemption", "steps"))
	} else {
		worst := s.worstTable(shownWorst)
		worst.Header[0] = "worst step"
		out.table(worst)
	}
	s.writeFindings(&out)
	out.next(s.actions())
	return out.writeTo(w)
}

// enginesToShow returns those that fit on the screen, with any that a finding is about.
func (s *Summary) enginesToShow() []EngineFigures {
	named, others := lo.FilterReject(s.Engines, func(e EngineFigures, _ int) bool { return slices.Contains(s.namedEngines(), e.Engine) })
	shown := lo.Slice(append(named, others...), 0, shownEngines)
	slices.SortFunc(shown, func(a, b EngineFigures) int { return a.Engine - b.Engine })
	return shown
}

func (s *Summary) writeLatency(out *screen) {
	t := s.Serving.latencyTable("latency", "longest")
	if len(t.Rows) > 0 {
		out.table(t)
		out.paragraph("", s.latencyNote())
	}
}

func (s *Summary) writeFindings(out *screen) {
	if len(s.Findings) == 0 {
		out.WriteString("\nNo findings.\n")
		return
	}
	out.WriteString("\nFindings, by the time they account for\n")
	for _, f := range s.Findings[:min(len(s.Findings), shownFindings)] {
		where := ""
		if len(f.Lines) > 0 && f.Lines[0].Line > 0 {
			where = " (" + s.place(f.Lines[0]) + ")"
		}
		out.finding(f, where)
	}
	out.more(len(s.Findings)-shownFindings, "finding")
}

// more says how many things there was no room for.
func (s *screen) more(n int, noun string) {
	if n > 0 {
		fmt.Fprintf(s, "  and %s, on the page and in the JSON\n", human.Plural(n, "more "+noun))
	}
}
