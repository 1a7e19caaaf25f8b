package load

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// A traceReader turns a file's entries into the rows of a trace.
type traceReader struct {
	*trace
	traceMap
	columns
	isJSON bool
	seen   [len(roles)]bool // some entry has the role

	entries    int
	firstDate  time.Time      // if the times are dates; they count from it, which keeps their precision
	perSecond  float64        // if they are numbers
	usualUnit  string         // the format's, if nothing states another
	fractional bool           // a time is no whole number
	sessions   map[string]int // the row of each one's first turn
}

// read fills the trace from its file.
func (t *trace) read(ctx context.Context) error {
	names, _ := parseTraceMap(t.opts.TraceMap) // Check has seen it
	file, err := table.Open(ctx, t.opts.Trace)
	if err != nil {
		return err
	}
	defer file.Close()
	r := &traceReader{trace: t, traceMap: names, sessions: map[string]int{}}
	err = r.readAll(file)
	if err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("%s: %w", t.opts.Trace, err))
	}
	return nil
}

func (r *traceReader) readAll(file *table.File) (err error) {
	if len(bytes.TrimSpace(file.Head)) == 0 {
		return errors.New("the file is empty")
	}
	r.isJSON = file.IsJSON()
	entries := file.JSON(table.MaxEntry)
	if !r.isJSON {
		entries, err = file.Table(slices.Concat(r.namesOf(promptRole), r.namesOf(outputRole)), r.opts.NumberFormat, r.warnf)
		if err != nil {
			return fmt.Errorf("%w; --trace-map names a trace's columns", err)
		}
	}
	for err == nil {
		err = r.readNext(entries)
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, errEnough) {
		return fmt.Errorf("line %d: %w", entries.Line(), err)
	}
	for role, name := range r.names {
		if name != "" && !r.seen[role] && r.entries > 0 {
			return fmt.Errorf("--trace-map: %w", document.Unknown("column", name, r.keys))
		}
	}
	err = r.finish()
	if err != nil {
		return err
	}
	r.checkUnit()
	return nil
}

func (r *traceReader) readNext(entries table.Entries) error {
	err := entries.Next()
	if err != nil {
		return err
	}
	e, err := entries.Entry()
	if err != nil {
		return err
	}
	calls := e.Objects(slices.Index(e.Keys, "sub_requests"))
	if len(calls) > 0 {
		return r.readCalls(e, calls)
	}
	return r.readEntry(e)
}

func (r *traceReader) readEntry(e table.Entry) error {
	err := r.findColumns(e)
	if err != nil {
		return err
	}
	r.entries++
	next, err := r.lengths(e)
	if err != nil {
		return err
	}
	session := e.Text(r.at[sessionRole])
	first, known := r.sessions[session]
	if known && !e.Has(r.at[timeRole]) {
		return r.readTurn(e, first, next)
	}
	if known {
		r.warnf("rows of one %s that have a time of their own are sent as separate requests, without the history", e.Keys[r.at[sessionRole]])
	}
	return r.readRequest(e, session, next)
}

func (r *traceReader) findColumns(e table.Entry) (err error) {
	if r.entries > 0 && slices.Equal(e.Keys, r.keys) {
		return nil
	}
	r.columns, err = r.find(e)
	if err != nil {
		return err
	}
	for role := range role(len(roles)) {
		r.seen[role] = r.seen[role] || r.at[role] >= 0
		unused := r.unused(e, role)
		if role == timeRole && r.entries == 0 && r.opts.arrival(true) == traced {
			unused = lo.Union(unused, r.possibleTimes(e))
		}
		for _, key := range unused {
			if r.names[role] == "" {
				r.warnf("%.40q is not used; to use it, give --trace-map %s=COLUMN", key, roles[role].key)
			}
		}
	}
	if r.blockTokens == 0 {
		bailian, _ := e.Find("parent_chat_id")
		small := bailian >= 0 || slices.Contains(e.Keys, "input_toks") || r.at[tokenIDsRole] >= 0
		r.blockTokens = cmp.Or(r.block, lo.Ternary(small, smallBlock, mooncakeBlock))
		r.usualUnit = lo.Ternary(r.isJSON && bailian < 0 && table.Fold(e.Keys[r.at[promptRole]]) == "inputlength", "ms", "s")
	}
	return nil
}

func (r *traceReader) lengths(e table.Entry) (row, error) {
	prompt, promptErr := e.Count(r.at[promptRole], 0, maxLength)
	output, outputErr := e.Count(r.at[outputRole], 0, maxLength)
	return row{prompt: int32(prompt), output: int32(output)}, cmp.Or(promptErr, outputErr)
}

// readRequest takes a row that is no later turn.
func (r *traceReader) readRequest(e table.Entry, session string, next row) (err error) {
	timed := e.Has(r.at[timeRole])
	if r.entries == 1 {
		r.timed = timed
	}
	if timed != r.timed {
		return errors.New("only some rows have a time; just the later turns of a session_id may lack it")
	}
	if timed {
		next.at, err = r.seconds(e)
	}
	if err == nil {
		next.blocks, err = r.prefixBlocks(e, int(next.prompt))
	}
	if err != nil {
		return err
	}
	if e.Has(r.at[delayRole]) && e.Text(r.at[delayRole]) != "0" {
		r.warnf("%s is not used on a row that has a time or starts a session", e.Keys[r.at[delayRole]])
	}
	before := len(r.rows)
	err = r.add(next)
	if session != "" && len(r.rows) > before {
		r.sessions[session], r.scattered = before, true
	}
	return err
}

// seconds reads a row's time. The first says whether all are dates, and the unit of numbers.
func (r *traceReader) seconds(e table.Entry) (float64, error) {
	column := r.at[timeRole]
	text := e.Text(column)
	if r.dates != "" {
		text = slashedDate.ReplaceAllString(text, dateOrders[r.dates])
	}
	date, isDate := document.ParseDate(text)
	switch {
	case !isDate && slashedDate.MatchString(text):
		return 0, fmt.Errorf("%s %.40q may have the day or the month first; give --trace-map dates=dmy or dates=mdy", e.Keys[column], text)
	case isDate && r.perSecond == 0:
		r.firstDate = cmp.Or(r.firstDate, date)
		return date.Sub(r.firstDate).Seconds(), nil
	case !r.firstDate.IsZero() || strings.Contains(text, ":"):
		return 0, fmt.Errorf("%s %.40q: expected all to be numbers, or all dates such as 2023-11-16 18:15:46.68", e.Keys[column], text)
	}
	x, err := e.Float(column)
	if r.perSecond == 0 {
		r.settleUnit(e.Keys[column], x)
	}
	r.fractional = r.fractional || x != math.Trunc(x)
	return x / r.perSecond, err
}

func (r *traceReader) settleUnit(key string, first float64) {
	stated, unix := cmp.Or(r.unit, r.units[timeRole]), document.UnixUnit(first)
	unit := cmp.Or(stated, unix, r.usualUnit)
	if stated == "" && unit != r.usualUnit {
		r.warnf("%s is read as Unix time in %s; --trace-map unit=%s says so", key, unit, unit)
	}
	if stated != "" || unix != "" {
		r.usualUnit = ""
	}
	r.perSecond = document.PerSecond(unit)
}

// checkUnit warns where nothing stated the times' unit, and the usual one gives an odd trace.
func (r *traceReader) checkUnit() {
	const fast, slow = 0.02, 100 // seconds from one request to the next
	span := r.rows[len(r.rows)-1].at
	if r.perSecond == 0 || span == 0 || r.opts.arrival(r.timed) != traced || r.opts.Speed > 0 {
		return
	}
	gap, burstGPT := span/float64(len(r.rows)-1), table.Fold(r.keys[r.at[promptRole]]) == "requesttokens"
	switch {
	case r.usualUnit == "ms" && (r.fractional || gap <= fast):
		r.warnf("its times are read as Mooncake's milliseconds, and span %s; for seconds, as in guidellm, give --trace-map unit=s", seconds(span))
	case r.usualUnit == "s" && gap >= slow && !burstGPT:
		r.warnf("its times are read as seconds, and span %s; for milliseconds, give --trace-map unit=ms", seconds(span))
	}
}

// prefixBlocks returns a hash for each block of the prompt that the row names.
func (r *traceReader) prefixBlocks(e table.Entry, prompt int) (blocks []uint64, err error) {
	column, size := r.at[hashesRole], 1
	if !e.Has(column) {
		column, size = r.at[tokenIDsRole], r.blockTokens
	}
	if !e.Has(column) {
		return nil, nil
	}
	var ids []json.RawMessage // small numbers, or hashes of any width
	err = e.Decode(column, &ids, "a list such as [0, 1]")
	if err != nil {
		return nil, err
	}
	for block := range slices.Chunk(ids, size) {
		var hash uint64
		for i, id := range block {
			hash = lo.Ternary(i == 0, 0, mix(hash, 0)) ^ Hash(strings.TrimSuffix(strings.Trim(string(id), `"`), ".0"))
		}
		blocks = append(blocks, hash)
	}
	most := (prompt + r.blockTokens - 1) / r.blockTokens
	if len(blocks) > most+1 {
		return nil, fmt.Errorf("%d %s for %d tokens, but each stands for %d; give another size with --trace-map block=N", len(ids), e.Keys[column], prompt, r.blockTokens/size)
	}
	return blocks, nil
}
