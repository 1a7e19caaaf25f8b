package report

import (
	"cmp"
	"encoding/csv"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
)

// A Table is rows of typed cells. Make one with [NewTable].
type Table struct {
	headings []heading
	rows     [][]cell
}

type heading struct {
	key, name string
	reach     Reach
	words     bool // it aligns left
	ranged    bool
	sparse    bool // people see it only if it has a value other than zero
}

type cell struct {
	shown  string  // for people; empty if missing
	field  string  // for CSV
	number float64 // to sort by; NaN if it has none
	ends   *[2]float64
	span   string // ends, for people
	caveat string
	link   string
	nested bool
}

// A Column is one value of each row of type R. Its key heads it in a CSV file and its name
// for people; it is left out of a medium whose heading is empty. People do not see a column
// in which every value is missing.
type Column[R any] struct {
	heading
	cell func(R) cell
	unit func(R) Unit
}

// A Unit writes a number for people, as human.Seconds and human.Percent do.
type Unit func(float64) string

// Numeric is what a column of numbers can hold. NaN is missing.
type Numeric interface {
	int | int64 | float64 | model.Optional[int] | model.Optional[float64]
}

// NewTable returns a table with the columns' values for each of rows.
func NewTable[R any](rows []R, columns ...Column[R]) Table {
	t := Table{rows: make([][]cell, len(rows))}
	for _, c := range columns {
		t.headings = append(t.headings, c.heading)
		for i, row := range rows {
			t.rows[i] = append(t.rows[i], c.cell(row))
		}
	}
	return t
}

// Text returns a column of words. An empty one is missing.
func Text[R any](key, name string, value func(R) string) Column[R] {
	return Column[R]{heading: heading{key: key, name: name, words: true}, cell: func(row R) cell {
		text := value(row)
		return cell{shown: text, field: human.CSVText(text), number: math.NaN()}
	}}
}

// Flag returns a column that is true or false in a CSV file, and yes or no for people.
func Flag[R any](key, name string, value func(R) bool) Column[R] {
	return Column[R]{heading: heading{key: key, name: name, words: true}, cell: func(row R) cell {
		if value(row) {
			return cell{shown: "yes", field: "true", number: 1}
		}
		return cell{shown: "no", field: "false"}
	}}
}

// Number returns a column of numbers. The unit may be nil if the column has no name.
func Number[R any, V Numeric](key, name string, unit Unit, value func(R) V) Column[R] {
	return Mixed(key, name, func(R) Unit { return unit }, value)
}

// Mixed returns a column of numbers whose unit depends on the row.
func Mixed[R any, V Numeric](key, name string, unit func(R) Unit, value func(R) V) Column[R] {
	return Column[R]{heading: heading{key: key, name: name}, unit: unit, cell: func(row R) cell {
		c := cell{number: float(value(row))}
		c.field = field(c.number)
		if c.field != "" && name != "" {
			c.shown = unit(row)(c.number)
		}
		return c
	}}
}

func float(value any) float64 {
	switch v := value.(type) {
	case int:
		return float64(v)
	case int64:
		return float64(v)
	case float64:
		return v
	case model.Optional[float64]:
		return v.Or(math.NaN())
	case model.Optional[int]:
		if v.Known {
			return float64(v.Value)
		}
	}
	return math.NaN()
}

func field(v float64) string {
	if math.IsNaN(v) {
		return ""
	}
	return strconv.FormatFloat(v, 'g', 12, 64)
}

// Within returns the columns of a part of each row, which are missing where the part is nil.
func Within[R, P any](part func(R) *P, columns ...Column[P]) []Column[R] {
	within := make([]Column[R], len(columns))
	for i, c := range columns {
		within[i] = Column[R]{heading: c.heading, unit: func(row R) Unit { return c.unit(*part(row)) }, cell: func(row R) cell {
			p := part(row)
			if p == nil {
				return cell{number: math.NaN()}
			}
			return c.cell(*p)
		}}
	}
	return within
}

// Only returns the column with a narrower reach.
func (c Column[R]) Only(reach Reach) Column[R] {
	c.reach = reach
	return c
}

// Sparse returns the column, hidden from people if it has only zeros.
func (c Column[R]) Sparse() Column[R] {
	c.sparse = true
	return c
}

// Range gives each number its low and high ends, if they are not nil. A CSV file has them
// after it, as KEY_low and KEY_high.
func (c Column[R]) Range(ends func(R) *[2]float64) Column[R] {
	c.ranged = true
	return c.with(func(row R, to *cell) {
		to.ends = ends(row)
		if to.ends != nil && to.shown != "" {
			to.span = span(c.unit(row), *to.ends)
		}
	})
}

// span returns "145 to 160 ms", or nothing if the ends read alike.
func span(unit Unit, ends [2]float64) string {
	low, high := unit(ends[0]), unit(ends[1])
	if low == high {
		return ""
	}
	number, suffix, _ := strings.Cut(low, " ")
	if strings.HasSuffix(high, " "+suffix) {
		low = number
	}
	return low + " to " + high
}

// Caveat hangs a footnote on each cell for which caveat is not empty.
func (c Column[R]) Caveat(caveat func(R) string) Column[R] {
	return c.with(func(row R, to *cell) { to.caveat = caveat(row) })
}

// Link gives each cell a relative address on the page.
func (c Column[R]) Link(address func(R) string) Column[R] {
	return c.with(func(row R, to *cell) { to.link = address(row) })
}

// Nest indents the rows that belong to the one above, and keeps them with it in a sort. It is
// for the first column that people see.
func (c Column[R]) Nest(nested func(R) bool) Column[R] {
	return c.with(func(row R, to *cell) { to.nested = nested(row) })
}

func (c Column[R]) with(add func(R, *cell)) Column[R] {
	plain := c.cell
	c.cell = func(row R) cell {
		made := plain(row)
		add(row, &made)
		return made
	}
	return c
}

// WriteCSV writes the columns that have a key. A missing value is an empty field.
func (t Table) WriteCSV(w io.Writer) error {
	records := make([][]string, 1+len(t.rows))
	for i, h := range t.headings {
		if h.key == "" {
			continue
		}
		records[0] = append(records[0], h.key)
		if h.ranged {
			records[0] = append(records[0], h.key+"_low", h.key+"_high")
		}
		for r, row := range t.rows {
			records[1+r] = append(records[1+r], row[i].field)
			if h.ranged {
				ends := cmp.Or(row[i].ends, &[2]float64{math.NaN(), math.NaN()})
				records[1+r] = append(records[1+r], field(ends[0]), field(ends[1]))
			}
		}
	}
	return csv.NewWriter(w).WriteAll(records)
}

// A grid is a table as people see it.
type grid struct {
	Headings  []gridCell
	Rows      [][]gridCell
	Footnotes []string // numbered from 1
	More      int      // rows left out
}

type gridCell struct {
	Text, Span, Link string
	Order            string // the number to sort by, if any
	Footnote         int
	Words, Nested    bool
}

// grid returns the first most rows, in the columns that a renderer of the given reach shows.
func (t Table) grid(reach Reach, most int) grid {
	rows, more := cut(t.rows, most)
	g := grid{Rows: make([][]gridCell, len(rows)), More: more}
	for i, h := range t.headings {
		tells := func(row []cell) bool {
			return row[i].caveat != "" || row[i].shown != "" && (!h.sparse || row[i].number != 0)
		}
		if h.name == "" || h.reach > reach || !slices.ContainsFunc(rows, tells) {
			continue
		}
		g.Headings = append(g.Headings, gridCell{Text: h.name, Words: h.words})
		for r, row := range rows {
			g.Rows[r] = append(g.Rows[r], g.place(row[i], h))
		}
	}
	return g
}

func (g *grid) place(c cell, h heading) gridCell {
	if c.caveat != "" && !slices.Contains(g.Footnotes, c.caveat) {
		g.Footnotes = append(g.Footnotes, c.caveat)
	}
	if c.shown == "" && !h.words {
		c.shown = human.Missing
	}
	return gridCell{
		Text: c.shown, Span: c.span, Link: c.link, Order: field(c.number),
		Footnote: 1 + slices.Index(g.Footnotes, c.caveat), Words: h.words, Nested: c.nested,
	}
}

// marked returns the cell's text with the mark of its footnote.
func (c gridCell) marked() string {
	if c.Footnote == 0 {
		return c.Text
	}
	return c.Text + " " + mark(c.Footnote)
}

func mark(footnote int) string { return "[" + strconv.Itoa(footnote) + "]" }
