package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
)

const (
	mooncakeBlock = 512 // tokens that one of its hash_ids stands for
	smallBlock    = 16  // and one of Bailian's
)

// A traceReader turns a file's entries into the rows of a trace.
type traceReader struct {
	trace
	traceMap
	opts      Options
	scattered bool           // a row that the run needs may come anywhere, so the file is read to its end
	first     []string       // the keys of the first entry; nil before it
	sessions  map[string]int // the row of each one's first turn
	chats     map[string]int // in Bailian's trace, where a row names the one that it follows, the row of each

	// Of the file's current entry:
	entries uint64  // its number
	scope   uint64  // sets its hashes apart from those of other entries; 0 unless it nests requests
	offset  float64 // seconds that its times count from

	firstDate  time.Time // if the times are dates; they count from it, which keeps their precision
	perSecond  float64   // if they are numbers
	usualUnit  string    // the format's, if nothing states another
	sparse     bool      // the format's requests may be minutes apart
	nested     bool      // conversations hold requests with times
	fractional bool      // a time is no whole number
}

// tablesIn returns the files of a folder that has one for each conversation, as kv-cache-tester's has, or else the path itself.
func tablesIn(path string) []string {
	names, _ := fs.Glob(os.DirFS(path), "trace_*.json") // the pattern is well formed
	if len(names) == 0 {
		return []string{path}
	}
	return lo.Map(names, func(name string, _ int) string { return filepath.Join(path, name) })
}

// readTable reads as much of a table as the run needs.
func readTable(ctx context.Context, o Options) (trace, error) {
	r := &traceReader{opts: o, sessions: map[string]int{}, usualUnit: "s"}
	r.traceMap, _ = parseTraceMap(o.TraceMap) // Check has seen it
	for _, path := range tablesIn(o.Trace) {
		file, err := table.Open(ctx, path)
		if err != nil {
			return trace{}, err
		}
		err = r.readFile(file)
		file.Close()
		if errors.Is(err, errEnough) {
			break
		} else if err != nil {
			return trace{}, cmp.Or(ctx.Err(), fmt.Errorf("%s: %w", path, err))
		}
	}
	err := r.finish()
	if err != nil {
		return trace{}, fmt.Errorf("%s: %w", o.Trace, err)
	}
	return r.trace, nil
}

func (r *traceReader) warn(message string) {
	r.warnings = lo.Uniq(append(r.warnings, model.Warning{Kind: "trace", Message: filepath.Base(r.opts.Trace) + ": " + message}))
}

// errEnough stops the reading of a long trace.
var errEnough = errors.New("enough rows")

func (r *traceReader) readFile(file *table.File) error {
	rows, err := file.Rows(table.Options{Header: r.columns[:2].Names(), NumberFormat: r.opts.NumberFormat, Warn: r.warn})
	if err != nil {
		return fmt.Errorf("%w; --trace-map names a trace's columns", err)
	}
	err = rows.Each(func(row *table.Row) error {
		r.entries, r.offset, r.scope = r.entries+1, 0, 0
		if len(r.rows)+r.turns > maxRequests {
			return fmt.Errorf("%w; play a part with --requests or --duration", errManyRequests)
		}
		return r.readRow(row)
	})
	missing, ok := errors.AsType[table.MissingError](err)
	if ok {
		return fmt.Errorf("%w; name the column with --trace-map %s=COLUMN", err, r.keyOf(missing.Name))
	}
	return err
}

// finish checks the rows that were read, and puts them in order.
func (r *traceReader) finish() error {
	switch {
	case len(r.unseen) > 0 && r.first != nil:
		return fmt.Errorf("--trace-map: %w", document.Unknown("column", r.unseen[0], r.first))
	case len(r.rows) == 0:
		return errors.New("the trace holds no request with a prompt and an output")
	}
	slices.SortStableFunc(r.rows, func(a, b Row) int { return cmp.Compare(a.At, b.At) })
	if r.nested && r.opts.arrival(true) != traced {
		r.foldConversations()
	}
	return r.checkUnit()
}

// readRow takes a request, or a conversation that holds its requests in a list.
func (r *traceReader) readRow(row *table.Row) error {
	list := r.columns.Cell(row, nestedColumn)
	if r.first == nil && row.Cell("block_size").Has() {
		r.block = cmp.Or(r.block, row.Cell("block_size").Int(1, maxLength))
	}
	calls := list.Objects()
	switch {
	case slices.ContainsFunc(calls, func(call *table.Row) bool { return r.timeOf(call).Has() }):
		return r.readTimed(row, calls)
	case len(calls) > 0:
		return r.readCalls(row, calls)
	case list.IsList() && !r.columns.Cell(row, r.columns[0].Name).Has():
		return row.Err()
	}
	_, err := r.readRequest(row)
	return err
}

func (r *traceReader) timeOf(row *table.Row) table.Cell {
	return r.columns.Cell(row, r.columns[2].Name)
}

// readTimed takes a conversation whose requests each have a time, or are conversations in turn, as an agent's helpers are.
// Their times count from its own start if they would otherwise lie before it. Its hashes are its own, unless it says otherwise.
func (r *traceReader) readTimed(row *table.Row, calls []*table.Row) error {
	if r.scope == 0 {
		r.scope = 1
		if !strings.EqualFold(row.Cell("hash_id_scope").Text(), "global") {
			r.scope += r.entries
		}
	}
	outer := r.offset
	defer func() { r.offset = outer }()
	start := outer + r.seconds(r.timeOf(row))
	if outer+r.seconds(r.timeOf(calls[0])) < start {
		r.offset = start
	}
	r.scattered, r.nested = true, true
	first, err := len(r.rows), row.Err()
	for i := 0; i < len(calls) && err == nil; i++ {
		err = r.readRow(calls[i])
	}
	for i := first; i < len(r.rows); i++ {
		r.rows[i].Group = first + 1
	}
	return err
}

// foldConversations makes each the unit that arrives, for a run that does not keep the trace's times. Its requests keep their gaps, as pauses.
func (r *traceReader) foldConversations() {
	alone := 0
	conversation := func(row Row) int {
		alone--
		return cmp.Or(row.Group, alone)
	}
	r.rows = lo.Map(lo.PartitionBy(r.rows, conversation), func(rows []Row, _ int) Row {
		for i := 1; i < len(rows); i++ {
			rows[0].Later = append(rows[0].Later, rows[i].asTurn(rows[i].At-rows[i-1].At))
		}
		return rows[0]
	})
}

// readCalls takes one of LLMServingSim's sessions. Each of its calls states its whole prompt, and how long a tool runs before the next.
func (r *traceReader) readCalls(row *table.Row, calls []*table.Row) error {
	first := len(r.rows)
	last, err := r.readRequest(row.With(calls[0]))
	history := last.prompt + last.output
	for _, call := range calls[1:] {
		if err != nil || len(r.rows) == first {
			break
		}
		before := last
		last, err = r.entryOf(row.With(call))
		if err != nil {
			break
		}
		if last.prompt <= history {
			row.Warnf("where a call's prompt is no longer than its history, it is sent as the history and one token")
		}
		last.prompt = max(last.prompt-history, 1)
		history += last.prompt + last.output
		err = r.readTurn(first, last, before.toolTime)
	}
	return err
}

func (r *traceReader) entryOf(row *table.Row) (e entry, err error) {
	err = r.columns.Read(row, &e)
	if err != nil {
		return e, err
	}
	r.unseen = slices.DeleteFunc(r.unseen, func(name string) bool { return r.columns.Cell(row, name).Key() != "" })
	for key, name := range r.columns.Unused(row) {
		row.Warnf("%.40q is not used; to use it, give --trace-map %s=COLUMN", key, cmp.Or(r.keyOf(name), "delay"))
	}
	if r.first == nil {
		r.learnFormat(row, e)
	}
	return e, nil
}

var notTime = regexp.MustCompile(`id$|idx|index|^(n|row|turn)?$|^unnamed|tok|len`)

// learnFormat takes what the first entry's keys tell of the others.
func (r *traceReader) learnFormat(row *table.Row, e entry) {
	prompt, bailian := table.Fold(r.columns.Cell(row, r.columns[0].Name).Key()), row.Cell("parent_chat_id").Key() != ""
	if bailian && row.Cell("chat_id").Has() {
		r.chats = map[string]int{}
	}
	r.first, r.timed, r.sparse = row.Keys, e.time.Has(), prompt == "requesttokens" || r.scope > 0
	if bailian || prompt == "inputtoks" || e.tokenIDs.Has() {
		r.block = cmp.Or(r.block, smallBlock)
	}
	r.block = cmp.Or(r.block, mooncakeBlock)
	if row.IsJSON() && !bailian && r.scope == 0 && prompt == "inputlength" {
		r.usualUnit = "ms"
	}
	if r.timed || r.opts.arrival(true) != traced {
		return
	}
	for _, c := range row.Cells() {
		_, isNumber := document.ParseNumber(strings.ReplaceAll(c.Text(), ",", "."), '.', "")
		_, isDate := document.ParseDate(c.Text())
		if (isNumber || isDate) && !r.columns.Reads(c) && !notTime.MatchString(table.Fold(c.Key())) {
			row.Warnf("%.40q is not used; to use it, give --trace-map time=COLUMN", c.Key())
		}
	}
}

// readRequest takes a row, which is a later turn if it has a known session and no time.
func (r *traceReader) readRequest(fields *table.Row) (entry, error) {
	e, err := r.entryOf(fields)
	first, known := r.sessions[e.session]
	switch {
	case err != nil:
		return e, err
	case known && !e.time.Has():
		return e, r.readTurn(first, e, e.delay)
	case e.time.Has() != r.timed:
		return e, errors.New("only some rows have a time; just the later turns of a session_id may lack it")
	case known:
		fields.Warnf("rows of one session that have a time of their own are sent as separate requests, without the history")
	}
	if e.delay.Has() && e.delay.Text() != "0" {
		fields.Warnf("%s is not used on a row that has a time or starts a session", e.delay.Key())
	}
	next, before := Row{At: r.offset + r.seconds(e.time), Prompt: e.prompt, Output: e.output, Prefix: r.prefixOf(e)}, len(r.rows)
	r.scattered = r.scattered || before > 0 && next.At < r.rows[before-1].At
	switch {
	case fields.Err() != nil:
		return e, fields.Err()
	case before > 0 && !r.scattered && r.ended(&r.opts, next.At-r.rows[0].At):
		return e, errEnough
	case r.leavesOut(e):
		return e, nil
	}
	r.rows = append(r.rows, next)
	r.count(&r.opts, &next)
	if e.session != "" {
		r.sessions[e.session], r.scattered = before, true
	}
	if r.chats != nil {
		first, known = r.chats[fields.Cell("parent_chat_id").Text()]
		r.chats[fields.Cell("chat_id").Text()] = before
	}
	if known { // the route sticky keeps them together
		r.rows[first].Group = cmp.Or(r.rows[first].Group, first+1)
		r.rows[before].Group = r.rows[first].Group
	}
	return e, nil
}

// leavesOut counts an entry that has no prompt or no output.
func (r *traceReader) leavesOut(e entry) bool {
	empty := e.prompt == 0 || e.output == 0 && r.opts.OutputTokens.IsZero()
	if empty {
		r.empty++
	}
	return empty
}

// readTurn takes an entry that continues the session of a row, after a delay.
func (r *traceReader) readTurn(first int, e entry, delay table.Cell) error {
	turn := Turn{Tokens: e.prompt, OutputTokens: e.output}
	prefix, opening := r.prefixOf(e), r.rows[first].Prefix
	if len(prefix) > 0 && len(opening) > 0 && prefix[0] == opening[0] { // so it states its whole prompt
		turn.logged = &Row{Prompt: e.prompt, Prefix: prefix}
	} else if e.hashes.Has() {
		e.hashes.Row().Warnf("%s is not used on a later turn, whose prefix is its history", e.hashes.Key())
	}
	if delay.Has() {
		pause := delay.Float() / document.PerSecond(cmp.Or(delay.Unit(), "ms"))
		if pause < 0 || pause > longestRun.Seconds() {
			delay.Fail(fmt.Errorf("%g s is not from 0 to %s", pause, longestRunText))
		}
		turn.Delay = model.Some(seconds(pause))
	}
	row := &r.rows[first]
	switch {
	case delay.Has() && delay.Row().Err() != nil:
		return delay.Row().Err()
	case len(row.Later) >= maxTurns:
		return fmt.Errorf("a session has more than the limit of %d turns", maxTurns)
	case !r.leavesOut(e):
		row.Later, r.turns = append(row.Later, turn), r.turns+1
	}
	return nil
}

// seconds reads a row's time, if it has one. The first says whether all are dates, and the unit of numbers.
func (r *traceReader) seconds(c table.Cell) float64 {
	text := c.Text()
	if r.dates != "" {
		text = slashedDate.ReplaceAllString(text, dateOrders[r.dates])
	}
	date, isDate := document.ParseDate(text)
	switch {
	case text == "":
		return 0
	case !isDate && slashedDate.MatchString(text):
		c.Fail(fmt.Errorf("%.40q may have the day or the month first; give --trace-map dates=dmy or dates=mdy", text))
	case isDate && r.perSecond == 0:
		r.firstDate = cmp.Or(r.firstDate, date)
		return date.Sub(r.firstDate).Seconds()
	case !r.firstDate.IsZero() || strings.Contains(text, ":"):
		c.Fail(fmt.Errorf("%.40q: expected all to be numbers, or all dates such as 2023-11-16 18:15:46.68", text))
	}
	x := c.Float()
	if r.perSecond == 0 {
		r.settleUnit(c, x)
	}
	r.fractional = r.fractional || x != math.Trunc(x)
	return x / r.perSecond
}

func (r *traceReader) settleUnit(c table.Cell, first float64) {
	stated, unix := cmp.Or(r.unit, c.Unit()), document.UnixUnit(first)
	unit := cmp.Or(stated, unix, r.usualUnit)
	if stated == "" && unit != r.usualUnit {
		c.Row().Warnf("%s is read as Unix time in %s; --trace-map unit=%s says so", c.Key(), unit, unit)
	}
	if stated != "" || unix != "" {
		r.usualUnit = ""
	}
	r.perSecond = document.PerSecond(unit)
}

// checkUnit refuses times that no run could take, and warns where nothing stated their unit and the usual one gives an odd trace.
func (r *traceReader) checkUnit() error {
	const fast, slow = 0.02, 100 // seconds from one request to the next
	span := r.span() / cmp.Or(r.opts.Speed, 1)
	switch gap := span / float64(len(r.rows)-1); {
	case r.opts.arrival(r.timed) != traced:
	case span > longestRun.Seconds():
		return fmt.Errorf("its times span %.3g s, which is over %s; if they are not seconds, give --trace-map unit=ms, us or ns", span, longestRunText)
	case r.perSecond == 0 || span == 0 || r.opts.Speed > 0:
	case r.usualUnit == "ms" && (r.fractional || gap <= fast):
		r.warn(fmt.Sprintf("its times are read as Mooncake's milliseconds, and span %s; for seconds, as in guidellm, give --trace-map unit=s", seconds(span)))
	case r.usualUnit == "s" && gap >= slow && !r.sparse:
		r.warn(fmt.Sprintf("its times are read as seconds, and span %s; for milliseconds, give --trace-map unit=ms", seconds(span)))
	}
	return nil
}

// prefixOf returns a part for each block of the prompt that the entry names.
func (r *traceReader) prefixOf(e entry) (blocks []Part) {
	list, size := e.hashes, 1
	if !list.Has() {
		list, size = e.tokenIDs, r.block
	}
	if !list.Has() {
		return nil
	}
	ids := 0 // small numbers, or hashes of any width
	for id := range list.Items {
		if ids%size == 0 {
			blocks = append(blocks, Part{Seed: r.scope, Tokens: r.block})
		}
		last := &blocks[len(blocks)-1].Seed
		*last = mix(*last, Hash(strings.TrimSuffix(strings.Trim(id, `"`), ".0")))
		ids++
	}
	if len(blocks) > (e.prompt+r.block-1)/r.block+1 {
		list.Fail(fmt.Errorf("%d for %d tokens, but each stands for %d; give another size with --trace-map block=N", ids, e.prompt, r.block/size))
	}
	return firstTokens(blocks, e.prompt)
}

// An entry is a row of a trace's file. What its cells mean depends on the rows before it.
type entry struct {
	prompt, output                          int
	session                                 string
	time, hashes, tokenIDs, delay, toolTime table.Cell
}

// traceColumns has the names that public traces use. The first are in the order of mapKeys.
var traceColumns = table.Columns[entry]{
	{Name: "prompt_tokens", Need: true, Read: func(e *entry, c table.Cell) { e.prompt = c.Int(0, maxLength) },
		Also: "ContextTokens Request_tokens input_length num_prefill_tokens input_toks input_tokens input_len prompt_len isl in"},
	{Name: "output_tokens", Need: true, Read: func(e *entry, c table.Cell) { e.output = c.Int(0, maxLength) },
		Also: "GeneratedTokens Response_tokens output_length num_decode_tokens output_toks completion_tokens output_len osl out"},
	{Name: "timestamp", Also: "arrived_at arrival_time t", Timed: true, Read: func(e *entry, c table.Cell) { e.time = c },
		Like: `^(ts|at|when|sec(ond)?s?|m?s)$|^(time|date|start|sent|schedul|creat|submit|offset|unix|epoch|elapsed)|arriv|stamp|(date|request)time`},
	{Name: "hash_ids", Like: `hash|^blocks?(ids)?$|^prefix`, Read: func(e *entry, c table.Cell) { e.hashes = c }},
	{Name: "input_tok_ids", Like: `^(prompt|input)(token)?ids$`, Read: func(e *entry, c table.Cell) { e.tokenIDs = c }},
	{Name: "session_id", Like: `^(session|conv(ersation)?)(id)?$`, Read: func(e *entry, c table.Cell) { e.session = c.Text() }},
	{Name: "delay", Like: `delay|think`, Timed: true, Read: func(e *entry, c table.Cell) { e.delay = c }},
	{Name: "tool_duration", Timed: true, Read: func(e *entry, c table.Cell) { e.toolTime = c }},
	{Name: "hash_id_scope"},
	{Name: nestedColumn, Also: "requests turns"},
}

// nestedColumn is the list in which a conversation holds its requests.
const nestedColumn = "sub_requests"

// mapKeys are what --trace-map calls the columns.
var mapKeys = []string{"prompt", "output", "time", "hashes", "token-ids", "session", "delay"}
