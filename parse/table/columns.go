package table

import (
	"cmp"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/hbollon/go-edlib"
	"github.com/samber/lo"

	"stepcheck/model/document"
)

// A Column says what a table's column, or a key of its objects, means for a T.
type Column[T any] struct {
	Name   string
	Also   string // its other names, between spaces; the first that a table has counts
	Like   string // a pattern for folded names that may mean the same, but are not read
	Rivals bool   // such names count even where the table has the column
	Need   bool   // every row has it
	Timed  bool   // the name may end in a unit of time, as "Timestamp (ms)" does

	Read func(*T, Cell) // is not called for an empty cell; may be nil
}

func (c *Column[T]) names() []string { return append([]string{c.Name}, strings.Fields(c.Also)...) }

// Columns are all that is read of a kind of table. They are read in their order.
type Columns[T any] []Column[T]

// Names returns every name of the columns, as [Options.Header] takes them.
func (cs Columns[T]) Names() []string {
	return lo.FlatMap(cs, func(c Column[T], _ int) []string { return c.names() })
}

// A MissingError says that a table lacks a column that it needs.
type MissingError struct {
	Name string
	Keys []string
}

func (e MissingError) Error() string { return fmt.Sprintf("none of %.300q is %s", e.Keys, e.Name) }

// A binding is where rows with one header have each of some columns.
type binding struct {
	at      []int // or -1
	err     error
	checked bool // for unused keys
}

func (cs Columns[T]) bind(h *header) *binding {
	b := h.bindings[&cs[0]]
	if b != nil {
		return b
	}
	b = &binding{}
	for _, c := range cs {
		at, err := find(h.folded, c.names())
		if at < 0 && err == nil && c.Timed {
			at, err = find(h.withoutUnits(), c.names())
		}
		if at < 0 && err == nil && c.Need {
			err = MissingError{c.Name, h.Keys}
		}
		b.at, b.err = append(b.at, at), cmp.Or(b.err, err)
	}
	h.bindings[&cs[0]] = b
	return b
}

// Check reports a column that the row lacks and needs, or has twice.
func (cs Columns[T]) Check(row *Row) error { return cmp.Or(row.err, cs.bind(row.header).err) }

// Read reads the row into a T, and returns the first fault.
func (cs Columns[T]) Read(row *Row, to *T) error {
	err := cs.Check(row)
	if err != nil {
		return err
	}
	for i, at := range cs.bind(row.header).at {
		switch cell := (Cell{row, at}); {
		case !cell.Has() && cs[i].Need:
			row.err = cmp.Or[error](row.err, RowError{fmt.Errorf("%s is empty", cell.Key())})
		case cell.Has() && cs[i].Read != nil:
			cs[i].Read(to, cell)
		}
	}
	return row.err
}

// Cell returns the row's cell of the column with that Name.
func (cs Columns[T]) Cell(row *Row, name string) Cell {
	return Cell{row, cs.bind(row.header).at[slices.IndexFunc(cs, func(c Column[T]) bool { return c.Name == name })]}
}

// Reads reports whether one of the columns reads the cell.
func (cs Columns[T]) Reads(c Cell) bool { return slices.Contains(cs.bind(c.row.header).at, c.at) }

// Unused yields each key that is not read though it looks like a column, and that column's Name.
// A key is like a column if it misspells one of its names or, where the table lacks the column,
// matches its pattern. Later rows with the same keys yield nothing.
func (cs Columns[T]) Unused(row *Row) iter.Seq2[string, string] {
	return func(yield func(key, name string) bool) {
		b := cs.bind(row.header)
		if b.checked {
			return
		}
		b.checked = true
		taken := slices.Clone(b.at)
		for i := range cs {
			isLike := cs[i].likeness(b.at[i] < 0)
			for at, key := range row.folded {
				if slices.Contains(taken, at) || !isLike(key) {
					continue
				}
				taken = append(taken, at)
				if !yield(row.Keys[at], cs[i].Name) {
					return
				}
			}
		}
	}
}

// likeness returns the test for a folded key.
func (c *Column[T]) likeness(lacking bool) func(key string) bool {
	names, pattern := c.names(), regexp.MustCompile(c.Like)
	return func(key string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return Misspells(key, name) }) ||
			c.Like != "" && (lacking || c.Rivals) && pattern.MatchString(key)
	}
}

// Misspells reports whether a folded key is the name, but for a slip, or two in a long one.
func Misspells(key, name string) bool {
	name = Fold(name)
	slips := len(name) / 6
	return max(len(key)-len(name), len(name)-len(key)) <= slips && edlib.OSADamerauLevenshteinDistance(key, name) <= slips
}

// Fold keeps a name's letters and digits, in lower case. One that is folded already costs no copy.
func Fold(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, name)
}

// A header is the keys of some rows.
type header struct {
	Keys     []string // as they are written
	folded   []string
	bindings map[any]*binding // by the first of the columns
}

func (r *Reader) headerOf(keys []string) *header {
	const kept = 64
	if r.current.header != nil && slices.Equal(r.current.Keys, keys) {
		return r.current.header
	}
	id := strings.Join(keys, "\x00")
	h := r.headers[id]
	if h != nil && slices.Equal(h.Keys, keys) {
		return h
	}
	if r.headers == nil || len(r.headers) == kept {
		r.headers = map[string]*header{}
	}
	h = &header{bindings: map[any]*binding{}}
	for _, key := range keys {
		h.Keys, h.folded = append(h.Keys, strings.Clone(key)), append(h.folded, Fold(key))
	}
	r.headers[id] = h
	return h
}

// find returns the index of the first of the names among the keys, or -1.
func find(keys, names []string) (int, error) {
	for _, name := range names {
		i := slices.Index(keys, Fold(name))
		if i < 0 {
			continue
		}
		if slices.Contains(keys[i+1:], keys[i]) {
			return -1, fmt.Errorf("two columns are named %q", name)
		}
		return i, nil
	}
	return -1, nil
}

func (h *header) withoutUnits() (keys []string) {
	for _, key := range h.Keys {
		base, _ := cutUnit(key)
		keys = append(keys, Fold(base))
	}
	return keys
}

var unitSuffix = regexp.MustCompile(`^(.+?)[\s_(\[-]+(?:in[\s_])?(\pL+)[)\]]?$`)

// cutUnit splits "Timestamp (s)" or "delay_ms". The unit is empty if the name ends in none.
func cutUnit(name string) (base, unit string) {
	part := unitSuffix.FindStringSubmatch(name)
	if part != nil && document.PerSecond(part[2]) > 0 {
		return part[1], part[2]
	}
	return name, ""
}

// Unit returns the unit of time that the name of the cell's column ends in, or "".
func (c Cell) Unit() string {
	_, unit := cutUnit(c.Key())
	return unit
}
