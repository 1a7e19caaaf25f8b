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

// WithRequests returns o with a log's requests as its trace, with their arrivals, prefixes and conversations.
func (o Options) WithRequests(name string, logged []requests.Logged) Options {
	o.Trace, o.loaded = name, nil
	o.Rows, o.Primers = rowsOf(requests.WithPrefixes(logged))
	return o
}

// withStepLog reads the trace if it is a step log, or a folder of them. Any other is left to the readers of traces, with its faults.
func (o Options) withStepLog(ctx context.Context) (Options, error) {
	info, err := os.Stat(o.Trace)
	if len(o.Rows) > 0 || o.loaded != nil || o.TraceMap != "" || err != nil || !info.Mode().IsRegular() && !info.IsDir() || isTable(ctx, o.Trace) {
		return o, nil
	}
	open := func(path string) (io.ReadCloser, string, error) {
		file, err := os.Open(path)
		context.AfterFunc(ctx, func() { _ = file.Close() }) // which ends the reading
		return file, path, err
	}
	var warnings []model.Warning // the first of each kind
	log, err := parse.OpenFiles([]string{o.Trace}, parse.Options{Warn: func(w model.Warning) error {
		if !slices.ContainsFunc(warnings, func(seen model.Warning) bool { return seen.Kind == w.Kind }) {
			warnings = append(warnings, model.Warning{Kind: w.Kind, Message: w.String()})
		}
		return nil
	}}, open, false)
	switch {
	case err != nil && info.IsDir():
		return o, err
	case err != nil:
		return o, nil
	}
	defer log.Close()
	traffic, err := requests.Read(log, log.Run().Spec.Scheduling != "sync", nil)
	if err != nil {
		return o, cmp.Or(ctx.Err(), fmt.Errorf("%s is a step log, but %w", o.Trace, err))
	}
	o.warnings = warnings
	return o.WithRequests(o.Trace, traffic.Requests), nil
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
	for i, t := range texts {
		if t.isTurn {
			continue
		}
		r, root := logged[i], t.parts[0].Seed
		row := Row{At: r.At, Prompt: r.Prompt, Output: r.Output, Prefix: firstTokens(t.parts, t.shared), Cut: !r.Whole()}
		if sharers[root] > 1 {
			groups[root] = cmp.Or(groups[root], len(groups)+1)
			row.Group = groups[root]
		}
		for t = t.next; t != nil; t = t.next {
			before := r
			r = logged[t.index]
			added := r.Prompt - before.Prompt - before.Output
			row.Later = append(row.Later, Turn{
				Tokens: max(added, 1), OutputTokens: r.Output, Delay: model.Some(seconds(max(r.At-before.End, 0))),
				logged: &loggedTurn{prompt: r.Prompt, prefix: firstTokens(t.parts, t.shared), cut: !r.Whole()},
			})
		}
		row.end = r.End
		if r.CutAtEnd {
			row.end = math.Inf(1)
		}
		rows = append(rows, row)
	}
	return rows, primers
}

// A loggedTurn has the prompt that a log shows, which may leave out some of the history, such as a reply's reasoning.
type loggedTurn struct {
	prompt int
	prefix []Part
	cut    bool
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

// Cut returns, for each request of rows in the order of their indices, whether the log has only a part of it.
func Cut(rows []Row) (cut []bool) {
	for _, row := range rows {
		cut = append(cut, row.Cut)
		for _, turn := range row.Later {
			cut = append(cut, turn.logged != nil && turn.logged.cut)
		}
	}
	return cut
}

// firstTokens returns a copy of the parts that make up the first n tokens.
func firstTokens(parts []Part, n int) (first []Part) {
	for _, part := range parts {
		if n <= 0 {
			break
		}
		first = append(first, Part{Seed: part.Seed, Tokens: min(part.Tokens, n)})
		n -= part.Tokens
	}
	return first
}
