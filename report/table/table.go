// Package table lays out tables for a terminal, and keeps users' text harmless in
// terminals and spreadsheets.
package table

import (
	"io"
	"slices"
	"strings"

	"stepcheck/model/human"

	"github.com/rivo/uniseg"
)

// A Table is rows of text under a header.
type Table struct {
	Header []string // none if empty
	Rows   [][]string
	Left   []int // the columns, from 0, that hold words and align left; the first always does
	Indent int   // spaces before each line of text
}

// Add appends a row.
func (t *Table) Add(cells ...string) { t.Rows = append(t.Rows, cells) }

// String returns the table in aligned columns, with control characters made harmless.
func (t Table) String() string {
	rows := t.Rows
	if len(t.Header) > 0 {
		rows = append([][]string{t.Header}, rows...)
	}
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], uniseg.StringWidth(human.TerminalText(cell)))
		}
	}
	var text strings.Builder
	for _, row := range rows {
		text.WriteString(t.line(row, widths))
	}
	return text.String()
}

// WriteText writes what String returns.
func (t Table) WriteText(w io.Writer) error {
	_, err := io.WriteString(w, t.String())
	return err
}

// AlignsLeft reports whether a column holds words.
func (t Table) AlignsLeft(column int) bool { return column == 0 || slices.Contains(t.Left, column) }

func (t Table) line(row []string, widths []int) string {
	cells := make([]string, len(row))
	for i, cell := range row {
		cell = human.TerminalText(cell)
		pad := strings.Repeat(" ", widths[i]-uniseg.StringWidth(cell))
		if t.AlignsLeft(i) {
			cells[i] = cell + pad
		} else {
			cells[i] = pad + cell
		}
	}
	return strings.TrimRight(strings.Repeat(" ", t.Indent)+strings.Join(cells, "  "), " ") + "\n"
}
