package parse

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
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

// ownKeys are the keys of --map, and the names of the groups in --pattern.
var ownKeys = map[string]func(*entry, table.Cell){
	"context": readContexts, "context_after": readContexts,
	"tokens":   func(e *entry, c table.Cell) { e.tokens, e.hasTokens = e.appendCounts(e.tokens, c), true },
	"ids":      readOwnIDs,
	"decoding": readOwnDecoding,

	"prefills":        func(e *entry, c table.Cell) { e.totals.Prefills = c.Count() },
	"prefill_tokens":  func(e *entry, c table.Cell) { e.totals.PrefillTokens = c.Count() },
	"prefill_context": func(e *entry, c table.Cell) { e.totals.PrefillContext = c.Count() },
	"decodes":         func(e *entry, c table.Cell) { e.totals.Decodes = c.Count() },
	"decode_tokens":   func(e *entry, c table.Cell) { e.totals.DecodeTokens = c.Count() },
	"decode_context":  readDecodeContext, "decode_context_after": readDecodeContext,

	"time": readTimeWithUnit, "time_s": timeIn(1), "time_ms": timeIn(1e3), "time_us": timeIn(1e6), "time_ns": timeIn(1e9),
	"start": startIn("s"), "start_s": startIn("s"), "start_ms": startIn("ms"), "start_us": startIn("us"), "start_ns": startIn("ns"),

	"queue":   func(e *entry, c table.Cell) { e.addQueued(c.Count()) },
	"engine":  func(e *entry, c table.Cell) { e.rank = c.Count() },
	"step":    func(e *entry, c table.Cell) { e.number = c.Count() },
	"segment": func(e *entry, c table.Cell) { e.setSegment([]byte(c.Text())) },
}

func readContexts(e *entry, c table.Cell) {
	e.context, e.hasContext = e.appendCounts(e.context, c), true
}

func readDecodeContext(e *entry, c table.Cell) { e.totals.DecodeContext = c.Count() }

// listItems yields the items of a list in any of the usual spellings: "1 2", "[1, 2]", "1;2", "('a', 'b')".
func listItems(c table.Cell) iter.Seq[[]byte] {
	return bytes.FieldsFuncSeq([]byte(c.Text()), func(r rune) bool {
		return r == ' ' || r == ',' || (r < '0' || r > '9') && strings.ContainsRune("\t\n;|[]()'\"", r)
	})
}

func (e *entry) appendCounts(counts []int, c table.Cell) []int {
	if e.single {
		return append(counts, c.Count())
	}
	for item := range listItems(c) {
		x, rest, ok := stream.Float(item)
		n, whole := stream.Whole(x)
		// A leading zero is the tail of a number with a separator of thousands, as in "2,048".
		if !ok || !whole || len(rest) > 0 || len(item) == 3 && item[0] == '0' && item[1] != '.' {
			c.Fail(fmt.Errorf("%.40q is not a count or a list of counts", c.Text()))
			break
		}
		counts = append(counts[:min(len(counts), maxRequests)], n)
	}
	return counts
}

func readOwnIDs(e *entry, c table.Cell) {
	text := []byte(c.Text())
	if bytes.HasPrefix(text, []byte("[")) && json.Valid(text) { // an id may then hold a separator
		e.readIDs(new(stream.NewJSON(text)))
		return
	}
	for id := range listItems(c) {
		e.addID(id)
	}
}

func readOwnDecoding(e *entry, c table.Cell) {
	for item := range listItems(c) {
		decoding, err := strconv.ParseBool(string(item))
		if err != nil {
			c.Fail(fmt.Errorf("%.40q is not a list of true and false", c.Text()))
		}
		e.decoding = append(e.decoding, decoding)
	}
}

func timeIn(perSecond float64) func(*entry, table.Cell) {
	return func(e *entry, c table.Cell) { e.setTime(c.Float() / perSecond) }
}

func readTimeWithUnit(e *entry, c table.Cell) {
	unit := strings.TrimSpace(c.Text()[strings.LastIndexAny(c.Text(), "0123456789")+1:])
	if document.PerSecond(unit) == 0 {
		c.Fail(fmt.Errorf("%.40q is not a time with its unit; for a bare number, use time_ms or time_s", c.Text()))
	}
	e.setTime(c.Float(unit) / document.PerSecond(unit))
}

// startIn reads a date, or a number in the unit. One that is far too large for that is Unix time in a finer one.
func startIn(unit string) func(*entry, table.Cell) {
	return func(e *entry, c table.Cell) {
		if strings.Contains(c.Text(), ":") {
			readStartDate(e, c)
			return
		}
		x, unit := c.Float(), unit
		finer := document.UnixUnit(x)
		if document.PerSecond(finer) > document.PerSecond(unit) {
			e.log.warnOnce(e.Source.Line, "unit", "%s is too large for start_%s, and is read as Unix time in %s; start_%[3]s says so", c.Key(), unit, finer)
			unit = finer
		}
		e.Start = model.Some(x / document.PerSecond(unit))
	}
}

func readStartDate(e *entry, c table.Cell) {
	at, ok := document.ParseDate(c.Text())
	if !ok {
		at, ok = document.ParseDate(fmt.Sprint(stream.FirstYear, "-", c.Text())) // vLLM's have no year
	}
	if !ok {
		c.Fail(fmt.Errorf("%.40q is not a number, or a time such as 2026-03-04T10:00:00.5Z", c.Text()))
	}
	// Among times with fractions, Python leaves out one that is zero.
	e.fineStarts = e.fineStarts || strings.ContainsAny(c.Text()[strings.Index(c.Text(), ":"):], ".,")
	if ok && !e.fineStarts {
		e.log.warnOnce(e.Source.Line, "coarse start", "%s has whole seconds, which cannot show the gaps between steps, so it serves only --where time", c.Key())
	}
	e.startedAt(stream.Stamp{Seconds: float64(at.UnixMicro()) / 1e6, Fine: e.fineStarts})
}

// An ownField is a column, a JSON key or a group of someone's own log.
type ownField struct {
	key, name string
	says      string // the key without its unit or variant
}

var keyVariant = regexp.MustCompile(`_(after|[mun]?s)$`)

func (f ownField) isTotal() bool {
	return strings.HasPrefix(f.says, "prefill") || strings.HasPrefix(f.says, "decode")
}

// makesStep reports whether a record with this field is a step.
func (f ownField) makesStep() bool {
	return f.says == "context" || f.says == "tokens" || f.says == "time" || f.isTotal()
}

type ownFields []ownField

func (f *ownFields) add(key, name string) error {
	next := ownField{strings.ToLower(key), name, keyVariant.ReplaceAllString(strings.ToLower(key), "")}
	if ownKeys[next.key] == nil {
		return document.Unknown("key", key, slices.Sorted(maps.Keys(ownKeys)))
	}
	for _, other := range *f {
		if other.says == next.says {
			return fmt.Errorf("%s and %s say the same thing; give one", other.key, key)
		} else if strings.EqualFold(other.name, name) {
			return fmt.Errorf("%s and %s both name %q; give each a field of its own", other.key, key, name)
		}
	}
	*f = append(*f, next)
	return nil
}

// name returns that of the first field which says one of the things, or "".
func (f ownFields) name(things ...string) string {
	return lo.FindOrElse(f, ownField{}, func(field ownField) bool { return slices.Contains(things, field.says) }).name
}

func (f ownFields) hasTotals() bool { return slices.ContainsFunc(f, ownField.isTotal) }

// check wants a time, and the lists or else the prefills' sums, the decodes' or both, each complete.
func (f ownFields) check() error {
	has := func(things ...string) bool { return f.name(things...) != "" }
	switch totals := f.hasTotals(); {
	case !totals && !has("context"):
		return errors.New("context is missing: each request's tokens cached before the step (or context_after, which includes the step's)")
	case !totals && !has("tokens"):
		return errors.New("tokens is missing: each request's tokens scheduled in the step")
	case !has("time"):
		return errors.New("the step's time is missing: time_ms, time_s, time_us or time_ns")
	case totals && has("context", "tokens", "ids", "decoding"):
		return errors.New("a step is given by its requests (context, tokens, ids, decoding) or by its totals (prefills, decodes and their sums), not by both")
	case has("prefills") != has("prefill_tokens") || has("prefills") != has("prefill_context"):
		return errors.New("prefills, prefill_tokens and prefill_context go together: the requests, their scheduled tokens and their cached tokens")
	case has("decodes", "decode_tokens", "decode_context") && (!has("decodes") || !has("decode_context")):
		return errors.New("decodes and decode_context go together: the requests and their cached tokens")
	}
	return nil
}

// describe completes the description of a log with these fields. Its one clock is named after the field.
func (f ownFields) describe(base Format) Format {
	base.Clocks = []string{strings.ToLower(f.name("time"))}
	if f.hasTotals() {
		base.Detail = model.DetailTotals
	}
	return base
}

// An ownEntry reads the fields of a row, or the texts of an object or a match, as the same columns.
type ownEntry struct {
	entry
	fields  ownFields
	columns table.Columns[entry]
	texts   []string   // for each field
	row     *table.Row // of those
	shapes  map[int]*perRequest
}

func newOwnEntry(l *log, fields ownFields) *ownEntry {
	o := &ownEntry{entry: entry{log: l, timeKey: "time"}, fields: fields, texts: make([]string, len(fields)), shapes: map[int]*perRequest{}}
	for _, f := range fields {
		o.columns = append(o.columns, table.Column[entry]{Name: f.name, Need: f.isTotal(), Read: ownKeys[f.key]})
		o.inclusive = o.inclusive || strings.HasSuffix(f.key, "_after")
	}
	o.row = table.NewRow(o.columns.Names())
	return o
}

// readTexts reports whether they are sound, and else skips the step.
func (o *ownEntry) readTexts() bool {
	err := o.columns.Read(o.row.Of(o.texts), &o.entry)
	if err != nil {
		o.log.skipDamaged(o.Source.Line, err)
	}
	return err == nil
}

// emit takes the step, which is of the named server if the log has several.
func (o *ownEntry) emit(server string) {
	if o.fields.hasTotals() {
		o.scheduled = true
		o.emitSums(server)
		return
	}
	before := o.log.tail
	o.emitLists(server)
	if o.log.tail > before {
		o.shapes[o.Engine] = cmp.Or(o.shapes[o.Engine], &perRequest{number: -1})
		o.log.fail(o.Source.Line, o.shapes[o.Engine].check(&o.Step, o.number))
	}
}

// perRequest notices a user's log that has a record for each request. Read as steps, such
// records would count each time once for every request.
//
// Without step numbers, equal times alone prove nothing, since a clock may be coarse. The sign is
// that two requests which shared one time go on together under the next.
type perRequest struct {
	number        int // the last record's
	seconds       float64
	before, group []int // the contexts after each record of the last time, and of this one
	continued     int   // records of this time that go on from one of the last
}

// check takes an engine's next step, whose number is -1 if it has none.
func (p *perRequest) check(step *model.Step, number int) error {
	const rule = "a record must hold a whole step, with its requests as lists, as in 512 0"
	last := p.number
	p.number = number
	switch {
	case number >= 0 && number == last:
		return fmt.Errorf("step %d comes twice; %s", number, rule)
	case number >= 0 || len(step.Batch) != 1:
		p.before, p.group = p.before[:0], p.group[:0]
	case p.shows(step.Batch[0], step.Seconds):
		return errors.New("these look like records of single requests, which share their step's time; " + rule + ". If each is a step, name the field that numbers them as step")
	}
	return nil
}

func (p *perRequest) shows(r model.Request, seconds float64) bool {
	const mostKept = 256
	if seconds != p.seconds {
		p.seconds, p.before, p.group, p.continued = seconds, p.group, p.before[:0], 0
	}
	latest := p.group[max(0, len(p.group)-1):]
	if slices.Contains(latest, r.Context+r.Tokens) {
		return false // a doubled line
	}
	// The request's own last record may be in this group, if it runs alone.
	if !slices.Contains(latest, r.Context) && slices.Contains(p.before, r.Context) && len(p.before) > 1 {
		p.continued++
	}
	if len(p.group) < mostKept {
		p.group = append(p.group, r.Context+r.Tokens)
	}
	return p.continued > 1
}
