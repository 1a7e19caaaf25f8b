package parse

import (
	"errors"
	"slices"

	"stepcheck/parse/table"
)

// openTable reads the rest of the log as a table whose header has one of the names.
func (l *log) openTable(names ...string) (*table.Reader, error) {
	t, err := table.NewReader(l.scanner.Rest(), names...)
	if err != nil {
		return nil, err
	}
	return t, t.SetNumberFormat(l.options.NumberFormat)
}

// A rowDecoder reads a table with one step in each row.
type rowDecoder struct {
	row        func() error // emits the current row, or says why it is skipped
	log        *log
	table      *table.Reader
	columns    []int // those that the format reads
	fixedPoint bool  // every time has the same number of decimals, so one that has not is cut
	rows       int
}

func (d *rowDecoder) decode() error {
	err := d.table.Next()
	if err == nil && d.isWhole() {
		err = d.row()
	}
	fault, ok := errors.AsType[*table.RowError](err)
	if ok {
		d.log.skip(fault.Line, damagedStep, "%v", fault.Err)
		return nil
	}
	return err
}

// isWhole judges a last row that lacks its newline. People save tables so, and in a small one
// the last number may be the shortest by chance; such a row is kept, but never in silence.
func (d *rowDecoder) isWhole() bool {
	const (
		convincing = 32 // rows above it
		mayBeCut   = "the file ends without a newline, so its last value may be cut short; add a newline if the row is whole"
	)
	d.rows++
	switch {
	case !slices.ContainsFunc(d.columns, d.table.MayBeCut):
	case d.fixedPoint, d.rows > convincing && slices.ContainsFunc(d.columns, d.table.LooksCut):
		d.log.skip(d.table.Line(), unfinishedStep, mayBeCut)
		return false
	default:
		d.log.warn(d.table.Line(), "open end", "the row is used, but "+mayBeCut)
	}
	return true
}

// cells reads a table's row, and keeps the first error.
type cells struct {
	table   *table.Reader
	columns []int
	err     error
}

func (c *cells) keep(err error) {
	if c.err == nil {
		c.err = err
	}
}

// required finds a column that must be there.
func (c *cells) required(names ...string) int {
	column, err := c.table.Require(names...)
	c.keep(err)
	c.columns = append(c.columns, column)
	return column
}

// optional finds a column, or returns -1.
func (c *cells) optional(names ...string) int {
	column, err := c.table.Column(names...)
	c.keep(err)
	c.columns = append(c.columns, column)
	return column
}

func (c *cells) count(column int) int {
	n, err := c.table.Int(column)
	c.keep(err)
	if n < 0 {
		c.keep(&table.RowError{Line: c.table.Line(), Err: errors.New(c.table.Header()[column] + " is negative")})
	}
	return n
}

func (c *cells) float(column int) float64 {
	x, err := c.table.Float(column)
	c.keep(err)
	return x
}

// has reports whether the row has a value in the column.
func (c *cells) has(column int) bool { return c.table.Text(column) != "" }
