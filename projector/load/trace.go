package load

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/requests"
)

// A trace is the rows that a run may need, in order of time.
type trace struct {
	rows, primers []Row
	timed         bool
	empty         int // rows left out for having no prompt or no output
	warnings      []model.Warning

	prefixed bool // rows name their prefixes
	usable   int  // requests that will not be skipped as too long
	turns    int  // that follow a first one
}

// A Row is a request of a trace.
type Row struct {
	At             float64 // seconds
	Prompt, Output int
	Prefix         []Part // the leading tokens that other prompts may have too, which may reach into the output
	Group          int    // from 1, if it begins as some other rows do
	Later          []Turn // of its conversation
	Cut            bool   // a log shows only a part of it

	end float64 // of its last turn in that log
}

// asTurn returns the row as a later turn of a conversation, which states its whole prompt.
func (r Row) asTurn(pauseS float64) Turn {
	return Turn{Tokens: r.Prompt, OutputTokens: r.Output, Delay: model.Some(seconds(max(pauseS, 0))), logged: &r}
}

// loadTrace returns what a run with those options needs of their trace.
func loadTrace(ctx context.Context, o Options) (whole trace, err error) {
	switch {
	case o.Trace == "":
		return trace{}, nil
	case o.loaded != nil:
		whole = *o.loaded
	case len(o.Rows) > 0:
		whole = trace{rows: o.Rows, primers: o.Primers, timed: true}
	default:
		whole, err = readTrace(ctx, o)
	}
	if err != nil {
		return trace{}, err
	}
	t := trace{primers: whole.primers, timed: whole.timed, empty: whole.empty, warnings: whole.warnings}
	for i := 0; i < len(whole.rows) && !t.ended(&o, whole.rows[i].At-whole.rows[0].At); i++ {
		t.rows = whole.rows[:i+1]
		t.count(&o, &whole.rows[i])
	}
	if t.usable == 0 {
		return t, errNoneFits(o.MaxModelLen)
	}
	return t, nil
}

// count notes a row that the run takes.
func (t *trace) count(o *Options, r *Row) {
	if o.Overlong != "skip" || o.MaxModelLen == 0 || r.Prompt+cmp.Or(o.OutputTokens.low, r.Output) <= o.MaxModelLen {
		t.usable++
	}
	t.usable, t.turns, t.prefixed = t.usable+len(r.Later), t.turns+len(r.Later), t.prefixed || len(r.Prefix) > 0
}

// span is the seconds from the first row to the last.
func (t *trace) span() float64 { return t.rows[len(t.rows)-1].At - t.rows[0].At }

// ended reports whether the run is over by that second of the trace.
func (t *trace) ended(o *Options, second float64) bool {
	return o.Requests > 0 && t.usable >= o.Requests ||
		o.Duration > 0 && o.arrival(t.timed) == traced && second/cmp.Or(o.Speed, 1) >= o.Duration.Seconds()
}

// Preload reads the trace now, for any number of workloads of up to so many requests; 0 reads it all.
func (o *Options) Preload(ctx context.Context, requests int) error {
	if o.Trace == "" || o.loaded != nil {
		return nil
	}
	whole := *o
	whole.Requests, whole.Duration = requests, 0
	if o.Overlong == "skip" { // how many rows that takes depends on the server
		whole.Requests = 0
	}
	loaded, err := loadTrace(ctx, whole)
	if err == nil {
		o.loaded = &loaded
	}
	return err
}

// Traced reports whether the options ask for a trace's own times.
func (o Options) Traced() bool { return o.Arrival == traced }

// SetRate sets the mean rate of arrivals. A trace with its own times, which must be preloaded, is sped up to it.
func (o *Options) SetRate(rate float64) error {
	if !o.Traced() || o.loaded == nil {
		o.Rate = rate
		return nil
	}
	if !o.loaded.timed || o.loaded.span() == 0 {
		return fmt.Errorf("%s has no times to speed up; leave out --arrival trace", o.Trace)
	}
	o.Speed = rate * o.loaded.span() / float64(len(o.loaded.rows)-1)
	return nil
}

// WithRequests returns o with a log's requests as its trace, with their arrivals, prefixes and conversations.
func (o Options) WithRequests(name string, logged []requests.Logged) Options {
	o.Trace, o.loaded = name, nil
	o.Rows, o.Primers = rowsOf(requests.WithPrefixes(logged))
	return o
}

// readTrace reads a table, or else a server's log or a folder of them. A file that is neither has the table's fault.
func readTrace(ctx context.Context, o Options) (trace, error) {
	t, notTable := readTable(ctx, o)
	info, err := os.Stat(o.Trace)
	if notTable == nil || o.TraceMap != "" || err != nil || !info.Mode().IsRegular() && !info.IsDir() { // a pipe can be read only once
		return t, notTable
	}
	open := func(path string) (io.ReadCloser, string, error) {
		file, err := os.Open(path)
		context.AfterFunc(ctx, func() { _ = file.Close() }) // which ends the reading
		return file, path, err
	}
	t.timed = true
	log, err := parse.OpenFiles([]string{o.Trace}, parse.Options{Warn: func(w model.Warning) error {
		t.warnings = lo.UniqBy(append(t.warnings, model.Warning{Kind: w.Kind, Message: w.String()}), func(w model.Warning) string { return w.Kind })
		return nil
	}}, open, false)
	if err != nil && info.IsDir() && tablesIn(o.Trace)[0] == o.Trace {
		return t, err
	} else if err != nil {
		return t, notTable
	}
	defer log.Close()
	traffic, err := requests.Rebuild(ctx, log, log.Run())
	if err != nil {
		return trace{}, cmp.Or(ctx.Err(), fmt.Errorf("%s is a step log, but %w", o.Trace, err))
	}
	t.rows, t.primers = rowsOf(requests.WithPrefixes(traffic.Requests))
	return t, nil
}

// A loggedText is a request's prompt and output, as parts that other prompts may begin with too.
type loggedText struct {
	parts  []Part
	known  int // how many of its tokens a cache has been given; less than all only for a request from before the log
	shared int // the most of it that any other prompt has
	index  int // in the log; -1 for a request from before it
	next   *loggedText
	isTurn bool // it is the next of another
}

// rowsOf returns rows whose prompts overlap as the log's did, with each conversation's later turns.
// Primers put into a cache what requests found there, and no earlier one in the log had left.
func rowsOf(logged []requests.Logged) (rows, primers []Row) {
	texts, primers := textsOf(logged)
	groups, sharers := map[uint64]int{}, lo.CountValuesBy(texts, func(t *loggedText) uint64 { return t.parts[0].Seed })
	rowOf := func(t *loggedText) Row {
		r := &logged[t.index]
		return Row{At: r.At, Prompt: r.Prompt, Output: r.Output, Prefix: firstTokens(t.parts, t.shared), Cut: !r.Whole()}
	}
	for i, t := range texts {
		if t.isTurn {
			continue
		}
		r, root, row := logged[i], t.parts[0].Seed, rowOf(t)
		if sharers[root] > 1 {
			groups[root] = cmp.Or(groups[root], len(groups)+1)
			row.Group = groups[root]
		}
		for t = t.next; t != nil; t = t.next {
			before := r
			r = logged[t.index]
			row.Later = append(row.Later, rowOf(t).asTurn(r.At-before.End))
		}
		row.end = r.End
		if r.CutAtEnd {
			row.end = math.Inf(1)
		}
		rows = append(rows, row)
	}
	return rows, primers
}

func textsOf(logged []requests.Logged) (texts []*loggedText, primers []Row) {
	const anyEngine = -1
	texts = make([]*loggedText, len(logged))
	order := lo.Range(len(logged)) // a number may come again after a restart, and stands for the latest to have it
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(logged[a].Start, logged[b].Start) })
	byNumber := map[[2]int]*loggedText{} // by engine too, since each may count for itself
	for _, i := range order {
		r, t := logged[i], &loggedText{index: i, known: math.MaxInt}
		find := func(number int) *loggedText {
			return cmp.Or(byNumber[[2]int{r.Engine, number}], byNumber[[2]int{anyEngine, number}])
		}
		p, known := r.Prefix, 0
		if p.From > 0 && find(p.From) == nil {
			byNumber[[2]int{r.Engine, p.From}] = &loggedText{parts: []Part{{Seed: ^uint64(i), Tokens: math.MaxInt32}}, index: -1}
		}
		if from := find(p.From); p.From > 0 {
			t.parts = firstTokens(from.parts, min(p.Tokens, r.Prompt))
			t.shared, known = length(t.parts), min(from.known, length(t.parts))
			from.shared, from.known = max(from.shared, t.shared), max(from.known, t.shared)
		}
		t.parts = append(t.parts, Part{Seed: uint64(i), Tokens: r.Prompt + r.Output - t.shared})
		if r.Cached > known {
			t.shared = max(t.shared, r.Cached)
			primers = append(primers, Row{Prompt: r.Cached + 1, Output: 1, Prefix: firstTokens(t.parts, r.Cached)})
		}
		before := find(p.Continues)
		if p.Continues > 0 && before != nil && before.index >= 0 && before.next == nil && logged[before.index].End <= r.Start {
			before.next, t.isTurn = t, true
		}
		texts[i], byNumber[[2]int{r.Engine, p.Number}], byNumber[[2]int{anyEngine, p.Number}] = t, t, t
	}
	return texts, primers
}

// ClosedLoop returns the concurrency of the client that sent a log's rows, or 0 if it kept to times of its own.
// Such a client sends so many at once, and then one each time that another has ended. If the rows have only the
// times of their first steps, give the most that ran at once; otherwise 0.
func ClosedLoop(rows []Row, running int) int {
	const leastSends, turnaroundS = 4, 0.05
	ends := slices.Sorted(slices.Values(lo.Map(rows, func(r Row, _ int) float64 { return r.end })))
	places := cmp.Or(running, lo.CountBy(rows, func(r Row) bool { return r.At < (rows[0].At+ends[0])/2 }))
	sends := len(rows) - places
	if places == 0 || sends < max(leastSends, places/2) {
		return 0
	}
	mostGap := turnaroundS + 0.03*float64(places)*(rows[len(rows)-1].At-rows[0].At)/float64(len(rows))
	prompt := lo.CountBy(lo.Range(sends), func(i int) bool { return math.Abs(rows[places+i].At-ends[i]) <= mostGap })
	if 2*prompt < sends || running == 0 && 10*prompt < 9*sends {
		return 0
	}
	return places
}
