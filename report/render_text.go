package report

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/rivo/uniseg"

	"stepcheck/model/human"
)

// WriteText writes the document for a terminal of human.Width columns. Only a command, or a
// single long word, is wider.
func (d *Document) WriteText(w io.Writer) error {
	var t terminal
	t.facts(d.Facts)
	if d.Simulated {
		t.paragraph("", SimulatedNote)
	}
	first, rest := d.notes()
	t.gap()
	t.paragraph("", d.Verdict)
	t.notes(first)
	for _, s := range d.sections(Everywhere, false) {
		t.section(s)
	}
	t.gap()
	t.notes(rest)
	t.actions(d.Next)
	_, err := io.WriteString(w, t.text.String())
	return err
}

// A terminal collects harmless lines.
type terminal struct {
	text   strings.Builder
	gapDue bool
}

// gap asks for an empty line, if anything stands before it and anything follows.
func (t *terminal) gap() { t.gapDue = t.text.Len() > 0 }

func (t *terminal) write(lines string) {
	if t.gapDue {
		t.text.WriteByte('\n')
	}
	t.gapDue = false
	t.text.WriteString(lines)
}

func (t *terminal) paragraph(lead, text string) {
	if text != "" {
		t.write(human.Wrap(human.TerminalText(lead), human.TerminalText(text)))
	}
}

func (t *terminal) notes(notes []string) {
	for _, note := range notes {
		t.paragraph("note: ", note)
	}
}

func (t *terminal) facts(facts []Fact) {
	facts = stated(facts)
	widest := widestOf(facts, func(f Fact) string { return f.Name })
	for _, f := range facts {
		t.paragraph(pad(f.Name, widest, true)+"  ", f.Value)
	}
}

func (t *terminal) actions(actions []Action) {
	if len(actions) == 0 {
		return
	}
	t.gap()
	t.paragraph("", "What to do")
	for _, a := range actions {
		t.paragraph("  - ", a.Text)
		for line := range strings.Lines(a.Command) { // never wrapped, so that it can be pasted
			t.write("    " + human.TerminalText(strings.TrimSuffix(line, "\n")) + "\n")
		}
	}
}

func (t *terminal) section(s Section) {
	t.gap()
	if s.isEmpty() {
		t.paragraph("", s.Empty)
		return
	}
	t.paragraph("", s.Title)
	t.table(s.Table.grid(Everywhere, s.Most))
	t.items(cut(s.Items, s.Most))
	t.facts(s.Facts)
	t.paragraph("", s.Note)
}

func (t *terminal) items(items []Item, more int) {
	labels := widestOf(items, func(i Item) string { return i.Label })
	asides := widestOf(items, func(i Item) string { return i.Aside })
	for _, item := range items {
		if item.Text == "" {
			t.paragraph("  ", item.Label+" "+item.Aside)
			for _, detail := range item.Details {
				t.paragraph("    ", detail)
			}
			continue
		}
		lead := "  " + pad(item.Label, labels, true) + "  "
		if asides > 0 {
			lead += pad(item.Aside, asides, false) + "  "
		}
		if len(item.Places) > 0 {
			item.Text += " (" + item.Places[0] + ")"
		}
		t.paragraph(lead, item.Text)
	}
	t.more(more)
}

func (t *terminal) more(n int) {
	if n > 0 {
		t.paragraph("  ", fmt.Sprintf("and %s more, on the page and in the JSON", human.Count(n)))
	}
}

const gutter = "  "

// table writes a grid. The columns that do not fit follow below, beside the first one again.
func (t *terminal) table(g grid) {
	if len(g.Headings) == 0 {
		return
	}
	lines := g.lines()
	widths := make([]int, len(g.Headings))
	for i := range widths {
		widths[i] = widestOf(lines, func(line []string) string { return line[i] })
	}
	for n, columns := range folds(widths) {
		if n > 0 {
			t.gap()
		}
		for _, line := range lines {
			var cells []string
			for _, i := range columns {
				cells = append(cells, pad(line[i], widths[i], g.Headings[i].Words || i == 0))
			}
			text := strings.TrimRight(strings.Join(cells, gutter), " ")
			if text != rangeLabel {
				t.write(text + "\n")
			}
		}
	}
	t.more(g.More)
	for i, footnote := range g.Footnotes {
		t.paragraph(mark(i+1)+" ", footnote)
	}
}

const rangeLabel = "  range"

// lines returns the headings and the rows as text, with a line under each row that has ranges.
func (g grid) lines() (lines [][]string) {
	for _, row := range slices.Concat([][]gridCell{g.Headings}, g.Rows) {
		values, spans := make([]string, len(row)), make([]string, len(row))
		for i, c := range row {
			values[i], spans[i] = c.marked(), c.Span
		}
		if row[0].Nested {
			values[0] = gutter + values[0]
		}
		lines = append(lines, values)
		if strings.Join(spans, "") != "" {
			spans[0] = rangeLabel
			lines = append(lines, spans)
		}
	}
	return lines
}

// folds groups columns of the given widths to fit a terminal. Each group begins with the first.
func folds(widths []int) [][]int {
	groups, used := [][]int{{0}}, widths[0]
	for i := 1; i < len(widths); i++ {
		needed := len(gutter) + widths[i]
		if used+needed > human.Width && i > 1 {
			groups, used = append(groups, []int{0}), widths[0]
		}
		groups[len(groups)-1] = append(groups[len(groups)-1], i)
		used += needed
	}
	return groups
}

func widestOf[T any](all []T, text func(T) string) (widest int) {
	for _, one := range all {
		widest = max(widest, uniseg.StringWidth(human.TerminalText(text(one))))
	}
	return widest
}

func pad(text string, width int, left bool) string {
	text = human.TerminalText(text)
	spaces := strings.Repeat(" ", width-uniseg.StringWidth(text))
	if left {
		return text + spaces
	}
	return spaces + text
}
