package parse

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

func mapDescription() Format {
	return Format{Name: "map", Description: "your own CSV or JSON lines, with --map", Detail: model.DetailRequests, Clocks: []string{}}
}

// mapFormat reads "context=FIELD,tokens=FIELD,time_ms=FIELD".
func mapFormat(spec string) (format, error) {
	var f fields
	for term := range strings.SplitSeq(spec, ",") {
		key, name, _ := strings.Cut(term, "=")
		key, name = strings.TrimSpace(key), strings.TrimSpace(name)
		if key == "" && name == "" {
			continue
		}
		if name == "" {
			return format{}, fmt.Errorf("%q is not KEY=FIELD, as in context=cached,tokens=scheduled,time_ms=latency", term)
		}
		err := f.add(key, name)
		if err != nil {
			return format{}, err
		}
	}
	err := f.check()
	if err != nil {
		return format{}, err
	}
	const mostTitleLines = 100
	lines := 0
	return format{
		Format: f.format(mapDescription()),
		starts: func(line []byte) bool {
			lines++
			return f.inJSON(line) || lines <= mostTitleLines && f.inHeader(line)
		},
		message: braceAt,
		sure:    true,
		open:    f.open,
		absent:  f.absent,
	}, nil
}

func (f fields) names() []string { return lo.Map(f, func(f field, _ int) string { return f.name }) }

// inHeader reports whether the line is a table's header. A title may well be one field's name, so it takes two.
func (f fields) inHeader(line []byte) bool {
	if bytes.HasPrefix(line, []byte("{")) || len(line) > 1<<20 {
		return false
	}
	return lo.CountBy(f, func(f field) bool { return table.IsHeader(string(line), f.name) }) >= 2
}

// inJSON reports whether the line holds an object with a step's batch or time.
func (f fields) inJSON(line []byte) (found bool) {
	f.visitAll(line, func(field *field) { found = found || field.makesStep() })
	return found
}

// visitAll calls visit for each field that the line's objects have.
func (f fields) visitAll(line []byte, visit func(*field)) {
	for line = fromBrace(line); len(line) > 0; line = fromBrace(line) {
		j := stream.NewJSON(line)
		f.walk(&j, nil, func(field *field) {
			visit(field)
			j.Skip()
		})
		line, _ = j.Rest()
	}
}

// walk calls visit with the cursor at each field of an object. A name with dots reaches into nested objects.
func (f fields) walk(j *stream.JSON, path []byte, visit func(*field)) {
	for key := range j.Object() {
		name := append(path, key...) //nolint:gocritic // each key overwrites the one before
		i := slices.IndexFunc(f, func(f field) bool { return strings.EqualFold(f.name, string(name)) })
		switch {
		case j.Null():
		case i >= 0:
			visit(&f[i])
		case j.Peek() == '{' && len(name) < maxName:
			f.walk(j, append(name, '.'), visit)
		default:
			j.Skip()
		}
	}
}

func (f fields) absent(first []byte) string {
	wanted := strings.Join(f.names(), ", ")
	switch {
	case isDocument(first):
		return oneDocument
	case first[0] == '{':
		return fmt.Sprintf("no object has the fields %s; the first has %s", wanted, strings.Join(jsonKeys(first, nil), ", "))
	}
	return fmt.Sprintf("no header has the columns %s; the file starts with %.200q", wanted, first)
}

// jsonKeys adds the keys of an object that known lacks.
func jsonKeys(object []byte, known []string) []string {
	const most = 64
	j := stream.NewJSON(object)
	for key := range j.Object() {
		j.Skip()
		if len(known) < most && !slices.Contains(known, string(key)) {
			known = append(known, string(key))
		}
	}
	return known
}

func (f fields) open(l *log) (decoder, error) {
	first, _ := l.scanner.Peek()
	if f.inJSON(first.Text) {
		return decoder{record: (&mappedJSON{f, newOwnStep(l, f), make([]byte, 0, maxName)}).record}, f.checkJSON(l)
	}
	return f.openTable(l)
}

// checkJSON refuses a field that none of the first objects has, which is most likely misspelt.
func (f fields) checkJSON(l *log) error {
	const most = 1000
	missing, objects := f.names(), 0
	var keys []string
	for r := range l.scanner.Ahead() {
		f.visitAll(r.Text, func(field *field) {
			missing = slices.DeleteFunc(missing, func(name string) bool { return name == field.name })
		})
		keys, objects = jsonKeys(fromBrace(r.Text), keys), objects+1
		if len(missing) == 0 || objects == most {
			break
		}
	}
	if len(missing) > 0 {
		return document.Unknown("field", missing[0], keys)
	}
	f.checkUnmapped(l, keys)
	return nil
}

type mappedJSON struct {
	fields
	own  *ownStep
	path []byte
}

func (m *mappedJSON) record(r *stream.Record) {
	m.own.log.eachObject(r.Text, m.inJSON, func(object []byte) []byte { return m.object(r, object) })
}

// object reads a step. An object with none of a step's fields is some other event.
func (m *mappedJSON) object(r *stream.Record, data []byte) (rest []byte) {
	own, line := m.own, r.Line
	own.begin(line)
	isStep, j := false, stream.NewJSON(data)
	m.walk(&j, m.path, func(f *field) {
		isStep = isStep || f.makesStep()
		if f.role == roleIDs && j.Peek() == '[' {
			own.lists.readIDs(&j, &own.step)
		} else {
			own.set(f, j.Text())
		}
	})
	rest, err := j.Rest()
	if err != nil {
		own.log.skipJSON(line, err)
	} else if isStep {
		own.emit(r.Origin.Container)
	}
	return rest
}

// mappedCSV reads a user's table with one step in each row.
type mappedCSV struct {
	*ownStep
	columns   table.Columns[mappedCSV]
	single    bool   // the row has one request
	listMarks string // what rows have shown to separate the items of a list
}

func (f fields) openTable(l *log) (decoder, error) {
	m := &mappedCSV{ownStep: newOwnStep(l, f)}
	for i := range f {
		m.columns = append(m.columns, table.Column[mappedCSV]{Name: f[i].name, Read: func(m *mappedCSV, c table.Cell) { m.cell(&f[i], c) }})
	}
	d, header, err := tableDecoder(l, m.columns, m.beginRow, func(m *mappedCSV) { m.emit("") })
	if err != nil {
		return d, err
	}
	for _, name := range f.names() {
		if header.Cell(name).Key() == "" {
			return d, document.Unknown("column", name, header.Keys)
		}
	}
	f.checkUnmapped(l, header.Keys)
	return d, nil
}

func (m *mappedCSV) beginRow(row *table.Row, line int) *mappedCSV {
	m.begin(line)
	if !m.fields.hasTotals() {
		m.lists.context.known, m.lists.tokens.known = true, true // empty cells are an idle step
		m.single = m.isSingle(m.columns.Cell(row, m.fields.find(roleContext).name).Text(), m.columns.Cell(row, m.fields.find(roleTokens).name).Text())
	}
	return m
}

// oneNumber matches a cell with a comma or a space that may yet be a count: 1,500 or 1 500 or 12,0.
var oneNumber = regexp.MustCompile(`^([1-9]\d{0,2}([., \x{a0}\x{202f}']\d{2,3})*[., \x{a0}\x{202f}']\d{3}([.,]0+)?|\d+,0+|[^,;| \t\n()\[\]]*)$`)

// isSingle reports whether the row has one request, so that its cells are numbers in the table's
// style and not lists. A mark that has once separated a list's items does so in the whole table.
func (m *mappedCSV) isSingle(context, tokens string) bool {
	both := context + tokens
	i := strings.IndexAny(both, ", ")
	switch {
	case !oneNumber.MatchString(context) || !oneNumber.MatchString(tokens):
		if i >= 0 && !strings.Contains(m.listMarks, both[i:i+1]) && !strings.ContainsAny(both, ";|[(") {
			m.listMarks += both[i : i+1]
		}
		return false
	case i < 0:
		return true
	}
	mark, stated := both[i:i+1], m.log.options.NumberFormat
	switch {
	case strings.Count(context, mark) != strings.Count(tokens, mark), strings.Contains(tokens, mark+"0"):
		return mark == "," || !strings.Contains(m.listMarks, mark) // as lists they are unequal, or a request has no tokens
	case stated != "":
		return strings.HasPrefix(stated, "1"+mark+"234")
	case !strings.Contains(m.listMarks, mark):
		m.err = fmt.Errorf("%q and %q may be numbers with thousands, or lists; give --number-format '%s' for numbers, or 1234.5 for lists",
			context, tokens, map[string]string{",": "1,234.5", " ": "1 234,5"}[mark])
	}
	return false
}

func (m *mappedCSV) cell(f *field, c table.Cell) {
	cell := c.Text()
	switch {
	case f.role == roleStart && strings.Contains(cell, ":"):
	case f.perSecond > 0:
		m.setNumber(f, c.Float())
		return
	case f.role == roleTime:
		cell = m.withPoint(cell)
	case f.role <= roleTokens && m.single, f.role >= roleQueue && f.role <= roleStep, f.isTotal():
		cell = strconv.Itoa(c.Count())
	}
	m.set(f, []byte(cell))
}

// withPoint rewrites the decimal comma of a time with its unit. It leaves 1,500 ms to be
// refused, unless --number-format says that the comma marks decimals.
func (m *mappedCSV) withPoint(cell string) string {
	if mayBeThousands.MatchString(cell) && !strings.HasSuffix(m.log.options.NumberFormat, ",5") {
		return cell
	}
	return strings.Replace(cell, ",", ".", 1)
}

var mayBeThousands = regexp.MustCompile(`^[1-9]\d{0,2},\d{3}\D`)
