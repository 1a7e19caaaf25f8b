package parse

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"

	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

// mapFormat reads "context=FIELD,tokens=FIELD,time_ms=FIELD".
func mapFormat(spec string) (_ []format, err error) {
	var f ownFields
	for term := range strings.SplitSeq(spec, ",") {
		key, name, _ := strings.Cut(term, "=")
		key, name = strings.TrimSpace(key), strings.TrimSpace(name)
		if name != "" {
			err = cmp.Or(err, f.add(key, name))
		} else if key != "" {
			err = cmp.Or(err, fmt.Errorf("%q is not KEY=FIELD, as in context=cached,tokens=scheduled,time_ms=latency", term))
		}
	}
	err = cmp.Or(err, f.check())
	if err != nil {
		return nil, fmt.Errorf("--map: %w", err)
	}
	const mostTitleLines = 100
	lines := 0
	starts := func(line []byte) bool {
		lines++
		return f.inJSON(line) || lines <= mostTitleLines && f.inHeader(line)
	}
	return []format{{f.describe(mapDescription), syntax{starts: starts, message: braceAt, sure: true, open: f.open, absent: f.absent}}}, nil
}

// inHeader reports whether the line is a table's header. A title may well be one field's name, so it takes two.
func (f ownFields) inHeader(line []byte) bool {
	named := func(f ownField) bool { return table.IsHeader(string(line), f.name) }
	return !bytes.HasPrefix(line, []byte("{")) && len(line) <= 1<<20 && lo.CountBy(f, named) >= 2
}

// inJSON reports whether the line holds an object with a step's batch or time.
func (f ownFields) inJSON(line []byte) (found bool) {
	f.walkAll(line, func(i int, _ []byte) { found = found || f[i].makesStep() })
	return found
}

// walkAll is walk for each of the line's objects.
func (f ownFields) walkAll(line []byte, visit func(field int, text []byte)) {
	for line = fromBrace(line); len(line) > 0; {
		j := stream.NewJSON(line)
		f.walk(&j, nil, visit)
		line = fromBrace(j.Rest())
	}
}

// walk visits each of the fields that an object has. A name with dots reaches into nested objects.
func (f ownFields) walk(j *stream.JSON, path []byte, visit func(field int, text []byte)) {
	for key := range j.Object() {
		name := append(path, key...) // each key overwrites the one before
		i := slices.IndexFunc(f, func(f ownField) bool { return strings.EqualFold(f.name, string(name)) })
		switch {
		case j.Null():
		case i >= 0:
			visit(i, j.Text())
		case j.Peek() == '{' && len(name) < maxName:
			f.walk(j, append(name, '.'), visit)
		default:
			j.Skip()
		}
	}
}

func (f ownFields) absent(first []byte) string {
	wanted := strings.Join(lo.Map(f, func(f ownField, _ int) string { return f.name }), ", ")
	switch {
	case isDocument(first):
		return oneDocument
	case bytes.HasPrefix(first, []byte("{")):
		return fmt.Sprintf("no object has the fields %s; the first has %s", wanted, strings.Join(jsonKeys(first), ", "))
	}
	return fmt.Sprintf("no header has the columns %s; the file starts with %.200q", wanted, first)
}

// jsonKeys returns the first keys of an object.
func jsonKeys(object []byte) []string {
	return lo.Map(lo.Slice(gjson.GetBytes(object, "@keys").Array(), 0, maxKeys), func(key gjson.Result, _ int) string { return key.Str })
}

func (f ownFields) open(l *log) decoder {
	first, _ := l.scanner.Peek()
	m := &mapped{ownEntry: newOwnEntry(l, f), path: make([]byte, 0, maxName)}
	if f.inJSON(first.Text) {
		m.surveyJSON()
		return decoder{record: m.record}
	}
	d, header := m.eachRow(m.columns, m.beginRow, func() { m.emit("") })
	if header != nil {
		missing := slices.DeleteFunc(m.columns.Names(), func(name string) bool { return header.Cell(name).Key() != "" })
		l.fail(0, header.Err())
		m.checkNames("column", header.Keys, missing)
	}
	return d
}

// mapped reads a user's JSON lines or table.
type mapped struct {
	*ownEntry
	path      []byte // room for the names of nested keys
	listMarks string // what rows have shown to separate the items of a list
}

// surveyJSON looks for the fields in the first objects.
func (m *mapped) surveyJSON() {
	const most = 1000
	missing, objects := m.columns.Names(), 0
	var keys []string
	for r := range m.log.scanner.Ahead() {
		m.fields.walkAll(r.Text, func(i int, _ []byte) { missing = lo.Without(missing, m.fields[i].name) })
		keys, objects = lo.Slice(lo.Union(keys, jsonKeys(fromBrace(r.Text))), 0, maxKeys), objects+1
		if len(missing) == 0 || objects == most {
			break
		}
	}
	m.checkNames("field", keys, missing)
}

// checkNames refuses a name that the log lacks, which is most likely misspelt. It warns of one of
// the log's that --map leaves out although it would change the result.
func (m *mapped) checkNames(what string, names, missing []string) {
	f := m.fields
	if len(missing) > 0 {
		m.log.fail(0, document.Unknown(what, missing[0], names))
	}
	for _, name := range names {
		our := resembles(name, []string{"engine", "decoding", "decode_tokens"})
		used := slices.ContainsFunc(f, func(f ownField) bool { return table.Fold(f.name) == table.Fold(name) })
		if our != "" && !used && f.name(our) == "" && (our == "engine" || (our == "decode_tokens") == f.hasTotals()) {
			m.log.warn(0, "unused key", "the field %q is not used; add %s=%s to --map if that is what it holds", name, our, name)
		}
	}
}

// record passes over an object with none of a step's fields, which is some other event.
func (m *mapped) record(r *stream.Record) {
	read := func() {
		clear(m.texts)
		m.fields.walk(&m.json, m.path, func(i int, text []byte) { m.texts[i], m.isStep = string(text), m.isStep || m.fields[i].makesStep() })
	}
	m.eachObject(r, m.fields.inJSON, read, func([]byte) {
		if m.isStep && m.readTexts() {
			m.emit(r.Origin.Container)
		}
	})
}

// oneNumber matches a cell with a comma or a space that may yet be a count: 1,500 or 1 500 or 12,0.
var oneNumber = regexp.MustCompile(`^([1-9]\d{0,2}([., \x{a0}\x{202f}']\d{2,3})*[., \x{a0}\x{202f}']\d{3}([.,]0+)?|\d+,0+|[^,;| \t\n()\[\]]*)$`)

// beginRow decides whether the row has one request, so that its cells are numbers in the table's
// style and not lists. A mark that has once separated a list's items does so in the whole table.
func (m *mapped) beginRow(row *table.Row) {
	if m.fields.hasTotals() {
		return
	}
	m.hasContext, m.hasTokens = true, true // empty cells are an idle step
	cell := m.columns.Cell(row, m.fields.name("context"))
	context, tokens, stated := cell.Text(), m.columns.Cell(row, m.fields.name("tokens")).Text(), m.log.options.NumberFormat
	both, mark := context+tokens, ""
	if i := strings.IndexAny(both, ", "); i >= 0 {
		mark = both[i : i+1]
	}
	switch known := strings.Contains(m.listMarks, mark); {
	case !oneNumber.MatchString(context) || !oneNumber.MatchString(tokens):
		if !known && !strings.ContainsAny(both, ";|[(") {
			m.listMarks += mark
		}
	case mark == "":
		m.single = true
	case strings.Count(context, mark) != strings.Count(tokens, mark), strings.Contains(tokens, mark+"0"):
		m.single = mark == "," || !known // as lists they are unequal, or a request has no tokens
	case stated != "":
		m.single = strings.HasPrefix(stated, "1"+mark+"234")
	case !known:
		cell.Fail(fmt.Errorf("%q and %q may be numbers with thousands, or lists; give --number-format '%s' for numbers, or 1234.5 for lists",
			context, tokens, map[string]string{",": "1,234.5", " ": "1 234,5"}[mark]))
	}
}
