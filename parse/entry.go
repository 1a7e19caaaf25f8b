package parse

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"unique"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

// An entry puts together a step from one JSON object, row or match, which has its batch as lists or as totals.
type entry struct {
	log *log
	queued
	said
	context, tokens []int
	decoding        []bool

	timeKey    string // what a step without a time lacks
	inclusive  bool   // contexts include the step's tokens
	previous   roster
	escaped    bool // some id has needed an escape in JSON
	fineStarts bool // some start time has had a fraction of a second
	json       stream.JSON
}

// said is the rest of what one entry has.
type said struct {
	worker       []byte // the server's name, if the entry has one
	rank, number int    // number is -1 if it has none
	stamp        stream.Stamp

	isStep                bool // it is not some other event
	timed                 bool
	hasContext, hasTokens bool
	single                bool // its lists are one number each

	scheduled bool // it has the totals
	totals    model.Totals
	variance  float64 // of the decodes' contexts
	drafts    int     // tokens of the decodes, beyond one each
	idle      bool    // whatever its totals say
	sparse    bool    // its number may jump although nothing is lost
}

func (e *entry) begin(line int) {
	e.previous.take(&e.Step)
	e.queued.begin(line)
	e.said = said{}
	e.number, e.context, e.tokens, e.decoding = -1, e.context[:0], e.tokens[:0], e.decoding[:0]
}

func (e *entry) setTime(seconds float64) { e.Seconds, e.timed, e.isStep = seconds, true, true }

// setSegment shares the label's string between steps.
func (e *entry) setSegment(label []byte) { e.Segment = unique.Make(string(label)).Value() }

func (e *entry) readIDs(j *stream.JSON) {
	for range j.List() {
		known := e.previous.expected()
		if e.escaped {
			known = nil
		}
		known = known[:j.Strings(known)]
		e.IDs, e.previous.next = append(e.IDs, known...), e.previous.next+len(known)
		if len(known) == 0 {
			e.addID(j.Text())
		}
	}
}

func (e *entry) addID(id []byte) {
	e.log.within(e.Source.Line, len(id), maxName, "bytes in a request's id")
	e.IDs, e.escaped = append(e.IDs[:min(len(e.IDs), maxRequests)], e.previous.intern(id)), e.escaped || bytes.ContainsAny(id, `"\`)
}

// emitLists checks that the lists agree, and emits the step, which is of the named server if the log has several.
func (e *entry) emitLists(server string) {
	l, line, fault := e.log, e.Source.Line, e.fault()
	e.Engine, e.stated = l.engineNumber(line, server, e.rank), len(e.decoding) > 0
	if max(len(e.tokens), len(e.context)) > maxRequests {
		l.fail(line, fmt.Errorf("a step has more than the limit of %d requests", maxRequests))
	}
	for i := 0; fault == "" && i < len(e.tokens); i++ {
		r := model.NewRequest(e.context[i], e.tokens[i])
		if e.inclusive {
			r = model.NewRequest(r.Context-r.Tokens, r.Tokens)
		}
		if e.stated {
			r.Decoding = e.decoding[i]
		}
		e.Batch = append(e.Batch, r)
	}
	switch {
	case (e.number >= 0 || len(e.Batch) > 0) && !l.isNew(markOf(&e.queued, e.number)):
	case fault != "":
		l.skip(line, damagedStep, "%s", fault)
	case !e.timed && len(e.Batch) > 0:
		l.skip(line, noTime, "it has no %s", e.timeKey)
	default:
		l.emit(&e.queued)
	}
}

// fault says how the lists disagree, or returns "".
func (e *entry) fault() string {
	switch n := len(e.tokens); {
	case !e.hasTokens:
		return "it has no tokens"
	case !e.hasContext:
		return "it has no context"
	case len(e.context) != n:
		return fmt.Sprintf("it has %d contexts for %d token counts", len(e.context), n)
	case len(e.IDs) != n && len(e.IDs) > 0:
		return fmt.Sprintf("it has %d ids for %d requests", len(e.IDs), n)
	case len(e.decoding) != n && len(e.decoding) > 0:
		return fmt.Sprintf("it has %d decoding marks for %d requests", len(e.decoding), n)
	}
	return ""
}

// emitSums is emitLists for an entry of totals.
func (e *entry) emitSums(server string) {
	l, line, t := e.log, e.Source.Line, e.totals
	e.Engine = l.engineNumber(line, server+string(e.worker), e.rank)
	if e.inclusive {
		t.DecodeContext -= cmp.Or(t.DecodeTokens, t.Decodes)
	}
	if t.Decodes > 0 {
		t.DecodeTokens = cmp.Or(t.DecodeTokens, min(t.Decodes, maxTokens)+e.drafts)
	}
	if e.stamp.Known() {
		e.endedAt(e.stamp)
	}
	m := markOf(&e.queued, e.number)
	m.content, m.sparse = digestOf(t, e.Seconds), e.sparse
	switch {
	case !l.isNew(m):
	case e.idle:
		l.run.Idle++
	case !e.scheduled, t.Decodes > 0 && t.DecodeContext <= 0:
		l.skip(line, damagedStep, "it does not say what was scheduled, or on how much context")
	case !e.timed && t.Requests() > 0:
		l.skip(line, noTime, "it has no %s", e.timeKey)
	default:
		e.Number = model.Optional[int]{Value: max(e.number, 0), Known: e.number >= 0}
		l.emitTotals(&e.queued, t, e.variance)
	}
}

// emitTotals spreads the sums over the step's requests, and emits it. The variance is that of
// the decodes' contexts, or 0.
func (l *log) emitTotals(step *queued, t model.Totals, variance float64) {
	switch line := step.Source.Line; {
	case !l.within(line, max(t.Prefills, t.Decodes), maxRequests, "requests in a step"):
	case t.PrefillTokens < t.Prefills, t.Prefills == 0 && t.PrefillTokens > 0:
		l.skip(line, damagedStep, "it has %d prefill tokens for %d requests", t.PrefillTokens, t.Prefills)
	case t.DecodeTokens < t.Decodes, t.Decodes == 0 && t.DecodeTokens > 0:
		l.skip(line, damagedStep, "it has %d decode tokens for %d requests", t.DecodeTokens, t.Decodes)
	default:
		step.Batch = spread(step.Batch[:0], t.Decodes, t.DecodeTokens, t.DecodeContext, true)
		vary(step.Batch, t.DecodeContext, variance)
		step.Batch, step.stated = spread(step.Batch, t.Prefills, t.PrefillTokens, t.PrefillContext, false), true
		l.emit(step)
	}
}

// spread appends requests that differ by at most one token and add up to the sums exactly.
func spread(batch model.Batch, requests, tokens, context int, decoding bool) model.Batch {
	for i := range requests {
		batch = append(batch, model.Request{Context: share(context, requests, i), Tokens: share(tokens, requests, i), Decoding: decoding})
	}
	return batch
}

func share(sum, parts, i int) int { return sum/parts + min(1, max(0, sum%parts-i)) }

// vary gives the contexts the variance, and keeps their sum. A third become long and the rest
// short, as real lengths are skewed; fewer become long where the short would fall below 1.
func vary(batch model.Batch, sum int, variance float64) {
	n := float64(len(batch))
	room := float64(sum)/n - 1
	if n < 2 || !(variance > 0 && room > 0) || sum > maxTokens*len(batch) {
		return
	}
	long := max(1, math.Floor(min(n/3, n*room*room/(room*room+variance))))
	below := min(room, math.Sqrt(variance*long/(n-long)))
	shortSum, k := int(math.Round((room+1-below)*(n-long))), int(long)
	for i := range batch[:k] {
		batch[i].Context = share(sum-shortSum, k, i)
	}
	for i := range batch[k:] {
		batch[k+i].Context = share(shortSum, len(batch)-k, i)
	}
}

// objectKeys says what the keys of a JSON object mean for a T. Each function reads the key's value.
// That of the empty key, if there is one, reads those of all others.
type objectKeys[T any] map[string]func(*T, *stream.JSON)

// read passes over nulls and other keys, and returns how many it has read.
func (keys objectKeys[T]) read(to *T, j *stream.JSON) (n int) {
	for key := range j.Object() {
		read, known := keys[string(key)]
		if !known {
			read = keys[""]
		}
		if read == nil || j.Peek() == 'n' {
			j.Skip()
			continue
		}
		read(to, j)
		n++
	}
	return n
}

// eachObject begins an entry for each JSON object of a record: behind a prefix that is not known, or glued to the
// one before. It has read fill it from e.json, and take use it unless it is damaged. belongs tells the format's
// objects from a stray brace. It reports whether there was one.
func (e *entry) eachObject(r *stream.Record, belongs func([]byte) bool, read func(), take func(object []byte)) (found bool) {
	l, j, ours := e.log, &e.json, false
	for line := stream.Space(r.Text); len(line) > 0 && l.err == nil; line = stream.Space(j.Rest()) {
		ours = ours || line[0] != '{' && belongs(line)
		if ours {
			line = fromBrace(line)
		}
		if len(line) == 0 || line[0] != '{' {
			break
		}
		e.begin(r.Line)
		*j, found = stream.NewJSON(line), true
		read()
		switch err := j.Err(); {
		case errors.Is(err, stream.ErrTooDeep):
			l.fail(r.Line, err)
		case err != nil:
			l.skipDamaged(r.Line, err)
		default:
			take(line[:len(line)-len(j.Rest())])
		}
	}
	return found
}

func braceAt(line []byte) int { return bytes.IndexByte(line, '{') }

// fromBrace returns the line from its first brace on, or nothing.
func fromBrace(line []byte) []byte {
	return bytes.TrimLeftFunc(line, func(r rune) bool { return r != '{' })
}

// eachRow reads the rest of the log as a table with an entry in each row. begin starts on a row, the
// columns fill the entry, and take uses it unless the row has a fault. The header is nil if reading has failed.
func (e *entry) eachRow(columns table.Columns[entry], begin func(*table.Row), take func()) (_ decoder, header *table.Row) {
	l := e.log
	rows, err := table.NewCSV(l.scanner.Rest(), table.Options{Header: columns.Names(), NumberFormat: l.options.NumberFormat})
	if err != nil {
		l.fail(0, err)
		return decoder{}, nil
	}
	return decoder{row: func() error {
		err := rows.Next()
		if err == nil {
			row := rows.Row()
			e.begin(rows.Line())
			begin(row)
			err = columns.Read(row, e)
			if err == nil && row.OpenEnd && columns.Reads(row.Cells()[len(row.Keys)-1]) {
				l.warn(rows.Line(), "open end", "the row is used, but the file ends without a newline, so its last value may be cut short; add one if the row is whole")
			}
		}
		switch _, isRows := errors.AsType[table.RowError](err); {
		case err == nil:
			take()
		case isRows:
			l.skipDamaged(rows.Line(), err)
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return err
		default:
			l.fail(rows.Line(), err)
		}
		return nil
	}}, rows.Row()
}
