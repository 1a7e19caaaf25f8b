package check

import (
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/table"
)

// listedPerRun keeps a suite's findings within what a pull request's comment can hold.
const listedPerRun = 12

// WriteMarkdown writes the report for a pull request: what decided it, the table, and
// then the rest, folded.
func (r *Report) WriteMarkdown(w io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "## Model accuracy\n\n**%s**\n", r.summary())
	sections := r.sections()
	for _, s := range slices.Backward(sections) {
		if s.decisive {
			fmt.Fprintf(&text, "\n### %s\n\n%s", s.title, s.markdown())
		}
	}
	text.WriteString("\n" + markdownTable(r.table()))
	for _, note := range r.Notes {
		fmt.Fprintf(&text, "\n%s\n", escape(note))
	}
	for _, s := range sections {
		if !s.decisive {
			fmt.Fprintf(&text, "\n<details><summary>%s</summary>\n\n%s\n</details>\n", s.title, s.markdown())
		}
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func (s section) markdown() string {
	var text strings.Builder
	for _, run := range s.runs {
		fmt.Fprintf(&text, "- **%s**\n", escape(run.name))
		for _, f := range run.findings[:min(len(run.findings), listedPerRun)] {
			fmt.Fprintf(&text, "  - %s\n", escape(f.String()))
		}
		more := len(run.findings) - listedPerRun
		if more > 0 {
			fmt.Fprintf(&text, "  - and %d more\n", more)
		}
	}
	return text.String()
}

func markdownTable(t table.Table) string {
	line := func(cells []string) string {
		return "| " + strings.Join(lo.Map(cells, func(cell string, _ int) string { return escape(cell) }), " | ") + " |\n"
	}
	text := line(t.Header) + line(lo.Times(len(t.Header), func(column int) string { return lo.Ternary(t.AlignsLeft(column), ":--", "--:") }))
	for _, row := range t.Rows {
		text += line(row)
	}
	return text
}

var markup = regexp.MustCompile("[\\\\`*_\\[\\]<|~#&$]")

// escape keeps text from being read as Markdown or HTML, or from mentioning anyone.
func escape(text string) string {
	return strings.ReplaceAll(markup.ReplaceAllString(human.TerminalText(text), `\$0`), "@", "@&#8203;")
}
