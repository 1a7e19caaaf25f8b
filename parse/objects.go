package parse

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

// eachObject calls read for each JSON object of a line: behind a prefix that is not known,
// or glued to the one before. It reports whether there was one. read returns the text after
// its object, and belongs tells the format's objects from a stray brace.
func (l *log) eachObject(line []byte, belongs func([]byte) bool, read func(object []byte) (rest []byte)) (found bool) {
	for ours := false; len(line) > 0 && l.err == nil; {
		line = stream.Space(line)
		if !bytes.HasPrefix(line, []byte("{")) {
			ours = ours || belongs(line)
			if !ours {
				break
			}
			line = fromBrace(line)
		}
		if len(line) > 0 {
			line, found = read(line), true
		}
	}
	return found
}

// fromBrace returns the line from its first brace on, or nothing.
func fromBrace(line []byte) []byte {
	at := braceAt(line)
	if at >= 0 {
		return line[at:]
	}
	return nil
}

// A sums is one record of a JSON format that gives a step as totals.
type sums struct {
	worker       []byte // the server's name, if the record has one
	rank, number int    // number is -1 if it has none
	stamp        stream.Stamp
	seconds      model.Optional[float64]
	queue        model.Optional[int]

	isStep    bool // it is not some other event
	scheduled bool // it has the batch
	sampled   bool // it is one step in every few seconds
	sparse    bool // its number may jump although nothing is lost
	totals    model.Totals
	variance  float64 // of the decodes' contexts
	drafts    int     // tokens of the decodes, beyond one each
	idle      bool    // whatever its sums say
}

// A sumsFormat is such a format.
type sumsFormat struct {
	Format
	is        func(line []byte) bool
	keys      objectKeys[sums]
	counts    bool // it counts requests outside the batch's sums, which an idle step leaves out
	inclusive bool // a decode's context includes this step's token
	timeKey   string
}

func (f sumsFormat) format() format {
	return format{Format: f.Format, starts: f.is, message: braceAt, sure: true, open: func(l *log) (decoder, error) {
		s, step := &sums{}, &queued{}
		return l.objectDecoder(f.is, func(r *stream.Record, j *stream.JSON) {
			*s = sums{number: -1}
			f.keys.read(s, j)
			_, err := j.Rest()
			s.idle = s.idle || f.counts && s.totals.Requests() == 0
			if f.inclusive {
				s.totals.DecodeContext -= s.totals.Decodes
			}
			if err == nil && s.isStep {
				step.begin(r.Line)
				step.Engine = l.engineNumber(r.Line, r.Origin.Container+string(s.worker), s.rank)
				l.emitSums(step, s, f.timeKey)
			}
		}), nil
	}}
}

// objectKeys says what the keys of a JSON object mean for a T. Each function reads the key's value.
type objectKeys[T any] map[string]func(*T, *stream.JSON)

// read passes over nulls and other keys, and returns how many it has read.
func (keys objectKeys[T]) read(to *T, j *stream.JSON) (n int) {
	for key := range j.Object() {
		read := keys[string(key)]
		if read == nil || j.Peek() == 'n' {
			j.Skip()
			continue
		}
		read(to, j)
		n++
	}
	return n
}

// objectDecoder reads a format of JSON objects, among which there may be headers.
func (l *log) objectDecoder(is func(line []byte) bool, read func(*stream.Record, *stream.JSON)) decoder {
	l.scanner.JSON = true
	j := new(stream.JSON)
	return decoder{record: func(r *stream.Record) {
		header, ok := headerIn(r.Text)
		if ok {
			l.header(r, header)
		}
		l.eachObject(r.Text, is, func(object []byte) []byte {
			*j = stream.NewJSON(object)
			read(r, j)
			rest, err := j.Rest()
			if err != nil {
				l.skipJSON(r.Line, err)
			}
			return rest
		})
	}}
}

func (l *log) emitSums(step *queued, s *sums, timeKey string) {
	line, t := step.Source.Line, s.totals
	if t.Decodes > 0 {
		t.DecodeTokens = cmp.Or(t.DecodeTokens, min(t.Decodes, maxTokens)+s.drafts)
	}
	if s.sampled {
		l.warnOnce(line, "sampled trace", "the trace holds one step in every few seconds, so its totals are not the run's; set DYN_FPM_MODE=full")
	}
	step.Seconds, step.Queue = s.seconds.Value, s.queue
	if s.stamp.Known() {
		step.endedAt(s.stamp)
	}
	m := markOf(step, s.number)
	m.content, m.sparse = m.content.totals(t), s.sparse || s.sampled
	isNew, _ := l.admit(m)
	switch {
	case !isNew:
	case s.idle:
		l.run.Idle++
	case !s.scheduled, t.Decodes > 0 && t.DecodeContext <= 0:
		l.skip(line, damagedStep, "it does not say what was scheduled, or on how much context")
	case !s.seconds.Known && t.Requests() > 0:
		l.skip(line, noTime, "it has no %s", timeKey)
	default:
		step.Number = serverCount(s.number)
		l.emitTotals(step, t, s.variance)
	}
}

func known(stamp stream.Stamp) model.Optional[float64] {
	return model.Optional[float64]{Value: stamp.Seconds, Known: stamp.Known()}
}

func serverCount(number int) model.Optional[int] {
	return model.Optional[int]{Value: max(number, 0), Known: number >= 0}
}

func braceAt(line []byte) int { return bytes.IndexByte(line, '{') }

// emitTotals spreads the sums over the step's requests, and emits it. The variance is that of
// the decodes' contexts, or 0.
func (l *log) emitTotals(step *queued, t model.Totals, variance float64) {
	line := step.Source.Line
	switch {
	case !l.within(line, max(t.Prefills, t.Decodes), maxRequests, "requests in a step"):
	case t.PrefillTokens < t.Prefills, t.Prefills == 0 && t.PrefillTokens > 0:
		l.skip(line, damagedStep, "it has %d prefill tokens for %d requests", t.PrefillTokens, t.Prefills)
	case t.DecodeTokens < t.Decodes, t.Decodes == 0 && t.DecodeTokens > 0:
		l.skip(line, damagedStep, "it has %d decode tokens for %d requests", t.DecodeTokens, t.Decodes)
	default:
		step.Batch = spread(step.Batch[:0], t.Decodes, t.DecodeTokens, t.DecodeContext, true)
		vary(step.Batch, t.DecodeContext, variance)
		step.Batch = spread(step.Batch, t.Prefills, t.PrefillTokens, t.PrefillContext, false)
		step.stated = true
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
	shortSum := int(math.Round((room + 1 - below) * (n - long)))
	for i := range batch {
		k := int(long)
		if i < k {
			batch[i].Context = share(sum-shortSum, k, i)
		} else {
			batch[i].Context = share(shortSum, len(batch)-k, i-k)
		}
	}
}

// tableDecoder reads the rest of the log as a table with one step in each row, and returns its header too.
// begin starts the step of a row at its line. The columns fill it, and emit takes it unless the row has a fault.
func tableDecoder[T any](l *log, columns table.Columns[T], begin func(*table.Row, int) *T, emit func(*T)) (decoder, *table.Row, error) {
	rows, err := table.NewCSV(l.scanner.Rest(), table.Options{Header: columns.Names(), NumberFormat: l.options.NumberFormat})
	if err != nil {
		return decoder{}, nil, err
	}
	read := func(row *table.Row) error {
		step := begin(row, rows.Line())
		err := columns.Read(row, step)
		if err != nil {
			return err
		}
		if row.OpenEnd && columns.Reads(row.Cells()[len(row.Keys)-1]) {
			l.warn(rows.Line(), "open end", "the row is used, but the file ends without a newline, so its last value may be cut short; add one if the row is whole")
		}
		emit(step)
		return nil
	}
	return decoder{row: func() error {
		err := rows.Next()
		if err == nil {
			err = read(rows.Row())
		}
		_, isRows := errors.AsType[table.RowError](err)
		switch {
		case isRows:
			l.skip(rows.Line(), damagedStep, "%v", err)
			l.lose()
		case err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return err
		default:
			l.fail(rows.Line(), err)
		}
		return nil
	}}, rows.Row(), columns.Check(rows.Row())
}
