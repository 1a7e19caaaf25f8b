package report

import (
	"cmp"
	"fmt"
	"io"
	"regexp"
	"strings"

	"stepcheck/model/human"
)

// WriteMarkdown writes the document as a comment on a pull request. It has no plots, and what
// a terminal would not show is folded.
func (d *Document) WriteMarkdown(w io.Writer) error {
	var m markdown
	m.block("## %s", d.Title)
	m.facts(d.Facts)
	if d.Simulated {
		m.block("%s", SimulatedNote)
	}
	m.block("**%s**", d.Verdict)
	first, rest := d.notes()
	m.list("", first, 0)
	for _, s := range d.sections(OnPage, false) {
		m.section(s)
	}
	m.list("", rest, 0)
	for _, a := range d.Next {
		m.block("%s", a.Text)
		for line := range strings.Lines(a.Command) {
			m.WriteString("    " + human.TerminalText(strings.TrimSuffix(line, "\n")) + "\n")
		}
		m.WriteString("\n")
	}
	_, err := io.WriteString(w, strings.TrimRight(m.String(), "\n")+"\n")
	return err
}

type markdown struct{ strings.Builder }

// block writes text in a format, as a paragraph of its own, unless it is empty.
func (m *markdown) block(format, text string) {
	if text != "" {
		fmt.Fprintf(m, format+"\n\n", escape(text))
	}
}

func (m *markdown) list(indent string, entries []string, most int) {
	entries, more := cut(entries, most)
	for _, entry := range entries {
		m.WriteString(indent + "- " + escape(entry) + "\n")
	}
	if more > 0 {
		fmt.Fprintf(m, "%s- and %d more\n", indent, more)
	}
	if len(entries) > 0 && indent == "" {
		m.WriteString("\n")
	}
}

func (m *markdown) facts(facts []Fact) {
	var entries []string
	for _, f := range stated(facts) {
		entries = append(entries, f.Name+": "+f.Value)
	}
	m.list("", entries, 0)
}

func (m *markdown) section(s Section) {
	if s.isEmpty() {
		m.block("%s", s.Empty)
		return
	}
	if s.Reach == OnPage {
		m.block("<details><summary>%s</summary>", cmp.Or(s.Title, "More"))
		defer m.WriteString("</details>\n\n")
	} else {
		m.block("### %s", s.Title)
	}
	m.table(s.Table.grid(OnPage, s.Most))
	m.items(cut(s.Items, s.Most))
	m.facts(s.Facts)
	m.block("%s", s.Note)
}

func (m *markdown) items(items []Item, more int) {
	const mostDetails = 12 // keeps a suite's findings within what a comment can hold
	for _, item := range items {
		line := fmt.Sprintf("- **%s** %s", escape(item.Label), escape(strings.TrimSpace(item.Aside+" "+item.Text)))
		m.WriteString(strings.TrimSpace(line) + "\n")
		m.list("  ", item.Details, mostDetails)
	}
	if more > 0 {
		fmt.Fprintf(m, "- and %d more\n", more)
	}
	if len(items) > 0 {
		m.WriteString("\n")
	}
}

func (m *markdown) table(g grid) {
	if len(g.Headings) == 0 {
		return
	}
	m.row(g.Headings)
	for _, h := range g.Headings {
		if h.Words {
			m.WriteString("| :-- ")
		} else {
			m.WriteString("| --: ")
		}
	}
	m.WriteString("|\n")
	for _, row := range g.Rows {
		m.row(row)
	}
	m.WriteString("\n")
	if g.More > 0 {
		m.block("and %s more", human.Count(g.More))
	}
	for i, footnote := range g.Footnotes {
		m.block("%s", mark(i+1)+" "+footnote)
	}
}

func (m *markdown) row(cells []gridCell) {
	for _, c := range cells {
		text := escape(c.marked())
		if c.Nested {
			text = "&emsp;" + text
		}
		if c.Span != "" {
			text += " (" + c.Span + ")"
		}
		m.WriteString("| " + text + " ")
	}
	m.WriteString("|\n")
}

var markup = regexp.MustCompile("[\\\\`*_\\[\\]<|~#&$]")

// escape keeps text from being read as Markdown or HTML, or from mentioning anyone.
func escape(text string) string {
	return strings.ReplaceAll(markup.ReplaceAllString(human.TerminalText(text), `\$0`), "@", "@&#8203;")
}
