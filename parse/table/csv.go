package table

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"
	"golang.org/x/text/width"

	"stepcheck/model/document"
)

const (
	separators    = ",;\t|"
	maxTitleLines = 100      // that are not empty, above the header
	maxCSVRow     = 8 << 20  // bytes
	lookAhead     = 64 << 10 // bytes in which the decimal mark may show
)

var (
	summaryLabel = regexp.MustCompile(`^(?i)((grand |sub)?totals?|sum|average|avg|mean|median|std(ev|dev)?):?$`)
	errSummary   = errors.New("the row is labelled as a total or a mean; if it is a row like the others, change its label")
)

// csvRows are the rows below a header. A table has one separator and one decimal mark.
type csvRows struct {
	reader *Reader
	text   newlines
	lines  *bufio.Reader // which csv reads from directly
	csv    *csv.Reader
	header *header

	cells          []string
	headerLine, at int
}

// NewCSV reads a text up to its header, past any title.
func NewCSV(text io.Reader, o Options) (*Reader, error) {
	t := &csvRows{text: newlines{r: text}}
	t.lines = bufio.NewReaderSize(&t.text, lookAhead)
	t.reader = &Reader{options: o, source: t, numbers: &numbers{table: t, thousands: thousands, shown: map[int]map[byte]bool{}}}
	return t.reader, cmp.Or(t.reader.numbers.setFormat(o.NumberFormat), t.findHeader(o.Header))
}

func (t *csvRows) findHeader(names []string) error {
	var titles []string
	for ended := false; !ended && len(titles) <= maxTitleLines; {
		t.text.size = 0
		line, err := t.lines.ReadString('\n')
		ended = errors.Is(err, io.EOF)
		if err != nil && !ended {
			return err
		}
		t.headerLine++
		keys, separator := splitHeader(line, names)
		if len(keys) > 0 {
			t.header, t.csv, t.at = t.reader.headerOf(keys), newCSVReader(t.lines, separator), t.headerLine
			return nil
		}
		title := strings.TrimSpace(line)
		if title != "" {
			titles = append(titles, fmt.Sprintf("%.60s", title))
		}
	}
	if len(titles) == 0 {
		return errors.New("the file is empty")
	}
	return cmp.Or(document.CheckText([]byte(titles[0])),
		fmt.Errorf("no header names any of the columns %.200s; the file starts with %q", strings.Join(names, ", "), titles[0]))
}

func newCSVReader(r io.Reader, separator rune) *csv.Reader {
	c := csv.NewReader(r)
	c.Comma, c.FieldsPerRecord, c.ReuseRecord = separator, -1, true
	c.TrimLeadingSpace = separator != '\t' // it would swallow empty cells
	return c
}

// IsHeader reports whether NewCSV would take the line for the header.
func IsHeader(line string, names ...string) bool {
	keys, _ := splitHeader(line, names)
	return len(keys) > 0
}

// splitHeader returns the line's cells under the separator that shows the most of the names.
func splitHeader(line string, names []string) (keys []string, separator rune) {
	wanted, most := lo.CountValuesBy(names, Fold), 0
	for _, candidate := range separators {
		cells, err := newCSVReader(strings.NewReader(line), candidate).Read()
		found := 0
		for i, cell := range cells {
			cells[i] = strings.TrimSpace(cell)
			found += min(wanted[Fold(cell)], 1)
		}
		if err == nil && found > most {
			most, keys, separator = found, cells, candidate
		}
	}
	return lo.DropRightWhile(keys, lo.IsEmpty), separator
}

// next passes over empty rows and repeats of the header.
func (t *csvRows) next() (err error) {
	for skip := true; skip; skip = t.isEmptyFrom(0) || t.repeatsHeader() {
		t.text.size = 0
		t.cells, err = t.csv.Read()
		syntax, ok := errors.AsType[*csv.ParseError](err)
		if ok {
			t.at = t.headerLine + syntax.StartLine
			if syntax.Line > syntax.StartLine { // the rows after it were taken for its text
				return errors.New("a quote opens and does not close")
			}
			return RowError{syntax.Err}
		}
		if err != nil {
			return err
		}
		line, _ := t.csv.FieldPos(0)
		t.at = t.headerLine + line
	}
	switch cells, columns, label := len(t.cells), len(t.header.Keys), strings.TrimSpace(t.cells[0]); {
	case label >= "A" && columns > 1 && summaryLabel.MatchString(label):
		return RowError{errSummary}
	case cells < columns:
		return RowError{fmt.Errorf("the row %.40q has %d of the header's %d cells", strings.Join(t.cells, string(t.csv.Comma)), cells, columns)}
	case !t.isEmptyFrom(columns):
		return RowError{fmt.Errorf("the row has %d cells and the header %d; a number or a list that holds the separator needs quotes", cells, columns)}
	}
	return nil
}

func (t *csvRows) line() int { return t.at }

func (t *csvRows) row() Row {
	open := t.lines.Buffered() == 0 && len(t.cells) <= len(t.header.Keys) && !strings.ContainsRune("\r\n\"]", rune(t.text.last))
	return Row{header: t.header, reader: t.reader, values: t.cells, OpenEnd: open}
}

func (t *csvRows) isEmptyFrom(column int) bool {
	return !slices.ContainsFunc(t.cells[column:], func(cell string) bool { return strings.TrimSpace(cell) != "" })
}

func (t *csvRows) repeatsHeader() bool {
	keys := t.header.Keys
	return slices.EqualFunc(t.cells[:min(len(t.cells), len(keys))], keys, func(cell, key string) bool {
		return strings.EqualFold(strings.TrimPrefix(strings.TrimSpace(cell), "\ufeff"), key)
	})
}

// newlines turns every kind of line end into a newline, and bounds a row's size.
type newlines struct {
	r    io.Reader
	last byte // as read
	size int  // read since the row began
}

func (s *newlines) Read(p []byte) (int, error) {
	if s.size > maxCSVRow {
		return 0, fmt.Errorf("%w; is a quote left open?", LongRowError(maxCSVRow))
	}
	n, err := s.r.Read(p)
	kept := p[:0]
	for _, c := range p[:n] {
		if c == '\r' {
			kept = append(kept, '\n')
		} else if c != '\n' || s.last != '\r' {
			kept = append(kept, c)
		}
		s.last = c
	}
	s.size += n
	return len(kept), err
}

const (
	spaces    = " \u00a0\u202f"
	thousands = ".,'’" + spaces // whichever is not the decimal mark
	remedy    = "say how numbers are written, with --number-format 1,234.5 or 1.234,5"
)

// numbers is how a CSV writes them.
type numbers struct {
	table     *csvRows
	decimal   byte // 0 until a number has had a mark
	thousands string
	shown     map[int]map[byte]bool // what marksAhead found, by column
}

var numberFormat = regexp.MustCompile(`^1([.,' ]?)234([.,])5$`)

func (n *numbers) setFormat(example string) error {
	part := numberFormat.FindStringSubmatch(example)
	if part != nil && part[1] != part[2] {
		n.decimal = part[2][0]
		n.thousands = strings.NewReplacer(" ", spaces, "'", "'’").Replace(part[1])
	} else if example != "" {
		return fmt.Errorf("--number-format %q: write 1234.5 as the table would, such as 1234,5 or 1,234.5 or '1 234,5'", example)
	}
	return nil
}

// number reads the cell's text. A second decimal mark is the table's fault, and not the row's.
func (c Cell) number(text string, isCount bool) float64 {
	n := cmp.Or(c.row.reader.numbers, &numbers{decimal: '.'})
	text = width.Fold.String(text) // digits may be typed full-width
	if n.decimal == 0 && strings.ContainsAny(text, ".,") {
		mark, ambiguous := n.markOf(text)
		if ambiguous {
			mark = n.settle(text, c.at, isCount)
		}
		if ambiguous && mark == 0 {
			c.Fail(fmt.Errorf("%.40q is ambiguous: its mark may be that of decimals or of thousands; "+remedy, text))
			return 0
		}
		n.decimal = mark
	}
	x, ok := document.ParseNumber(text, cmp.Or(n.decimal, '.'), n.thousands)
	if ok && text != document.Infinity {
		return x
	}
	other, _ := n.markOf(text)
	if other != 0 && !c.row.IsJSON() && c.row.err == nil {
		c.row.err = fmt.Errorf("%q has %q for its decimal mark, and the table %q; %s", text, other, n.decimal, remedy)
	}
	c.Fail(fmt.Errorf("%.40q is not a number", strings.Replace(c.Text(), document.Infinity, "Infinity", 1)))
	return 0
}

// markOf returns the one decimal mark that makes the text a number, or else 0.
func (n *numbers) markOf(text string) (mark byte, ambiguous bool) {
	_, point := document.ParseNumber(text, '.', n.thousands)
	_, comma := document.ParseNumber(text, ',', n.thousands)
	switch {
	case point == comma:
		return 0, point
	case point:
		return '.', false
	}
	return ',', false
}

// settle returns the table's decimal mark, or 0, when the first number to have a mark is like 1.234 or 1,234.
func (n *numbers) settle(text string, column int, isCount bool) byte {
	usual, separator := byte('.'), n.table.csv.Comma
	if separator == ';' {
		usual = ','
	}
	hasUsual := strings.IndexByte(text, usual) >= 0
	if hasUsual && !isCount {
		return usual
	}
	shown := n.marksAhead(column, isCount)
	switch {
	case shown['.'] && !shown[','], len(shown) == 0 && separator == ',' && isCount && !hasUsual:
		return '.'
	case shown[','] && !shown['.']:
		return ','
	}
	return 0
}

// marksAhead returns the decimal marks that the coming rows show in the column, or in any.
// Counts show none of their own, so they need the other columns.
func (n *numbers) marksAhead(column int, anyColumn bool) map[byte]bool {
	if n.shown[column] != nil {
		return n.shown[column]
	}
	ahead, _ := n.table.lines.Peek(lookAhead) // a read error comes back with its row
	rows := newCSVReader(bytes.NewReader(ahead[:bytes.LastIndexByte(ahead, '\n')+1]), n.table.csv.Comma)
	shown := map[byte]bool{}
	for row := n.table.cells; row != nil; row, _ = rows.Read() {
		for i, cell := range row {
			mark, _ := n.markOf(strings.TrimSpace(cell))
			if mark != 0 && (anyColumn || i == column) {
				shown[mark] = true
			}
		}
	}
	n.shown[column] = shown
	return shown
}
