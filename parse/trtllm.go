package parse

import (
	"bytes"
	"maps"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const (
	keyIter   = "iter = "
	hostClock = "host"
)

func trtllmFormat() format {
	return format{
		Format: Format{
			Name:        "trtllm",
			Description: "TensorRT-LLM's print_iter_log",
			Detail:      model.DetailTotals,
			Clocks:      []string{deviceClock, hostClock},
		},
		starts:  isLoop,
		message: markedBy("[TRT-LLM]", keyIter),
		open:    openTRTLLM,
	}
}

type trtllm struct {
	log       *log
	ranks     map[engineKey]*trtllmRank
	firstRank int  // the rank that counts, unless each is an engine; -1 until one is seen
	apart     bool // the ranks have different batches: attention is data-parallel
	width     int  // the tokens of a decode, with its drafts; 0 if that varies
}

type trtllmRank struct {
	engine    int
	estimator estimator
	idle      bool    // the last loop had no request
	usual     float64 // the last step's time

	// The step that waits for the next line, if its line is not 0.
	step      queued
	totals    model.Totals
	afterIdle bool
}

func openTRTLLM(l *log) (decoder, error) {
	t := &trtllm{log: l, ranks: map[engineKey]*trtllmRank{}, firstRank: -1}
	loops, device := t.firstLoops()
	t.findRanks(loops)
	t.findWidth(loops)
	cached := slices.ContainsFunc(loops, func(p loop) bool { return p.cached.Known })
	if !device && l.options.Clock == "" {
		l.run.Clock = hostClock
	}
	if !cached {
		l.run.Detail = model.DetailEstimated
	}
	return decoder{record: t.record, finish: t.finish}, nil
}

// firstLoops looks ahead at the first lines, and reports whether this release has device times.
func (t *trtllm) firstLoops() (loops []loop, device bool) {
	const enough = 64 // lines with requests
	busy := 0
	for r := range t.log.scanner.Ahead() {
		line, _ := cutLoop(r.Text)
		device = device || stream.Has(line, "prev_device_step_time")
		p, ok := parseLoop(line)
		if ok && p.whole {
			p.container = r.Origin.Container
			loops = append(loops, p)
			busy += min(1, p.totals.Requests())
		}
		if busy == enough {
			break
		}
	}
	return loops, device
}

// findRanks learns whether further ranks repeat the first one's steps. A server's ranks may be in several containers.
func (t *trtllm) findRanks(loops []loop) {
	if len(loops) == 0 {
		return
	}
	t.firstRank = slices.MinFunc(loops, func(a, b loop) int { return a.rank - b.rank }).rank
	first := lo.GroupBy(lo.Filter(loops, func(p loop, _ int) bool { return p.rank == t.firstRank }), func(p loop) int { return p.number })
	t.apart = slices.ContainsFunc(loops, func(p loop) bool {
		same := func(other loop) bool { return other.totals == p.totals && other.cached == p.cached }
		return len(first[p.number]) > 0 && !slices.ContainsFunc(first[p.number], same)
	})
}

func (t *trtllm) record(r *stream.Record) {
	cut := r.Cut && stream.Has(r.Text, "[TRT-LLM]") && stream.Has(r.Text, keyIter)
	if !cut && !isLoop(r.Text) {
		return
	}
	for line, rest := cutLoop(r.Text); len(line) > 0; line, rest = cutLoop(rest) {
		p, ok := parseLoop(line)
		if !ok {
			t.log.skip(r.Line, damagedStep, "its line is cut short or damaged")
			t.log.lose()
		} else if rank := t.rank(r, p.rank); rank != nil {
			t.loop(rank, r, p)
		}
	}
}

// rank returns the state of a rank, or nil if it only repeats another's steps.
func (t *trtllm) rank(r *stream.Record, number int) *trtllmRank {
	key := engineKey{r.Origin.Container, number}
	if t.ranks[key] == nil {
		if t.firstRank < 0 {
			t.firstRank = number
		}
		if number != t.firstRank && !t.apart || !t.log.within(r.Line, len(t.ranks)+1, maxEngines, "engines") {
			return nil
		}
		if !t.apart {
			number = 0
		}
		t.ranks[key] = &trtllmRank{engine: t.log.numbers.take(number)}
	}
	return t.ranks[key]
}

func (t *trtllm) loop(rank *trtllmRank, r *stream.Record, p loop) {
	l := t.log
	content := digest(0).totals(p.totals).int(p.cached.Value).float(p.host.Value)
	isNew, follows := l.admit(mark{line: r.Line, engine: rank.engine, number: p.number, content: content, at: known(p.stamp)})
	if !isNew {
		return
	}
	if !follows {
		p.lastDevice.Known = false // it is the time of a step that is not in the log
	}
	t.emit(rank, p.lastDevice)
	rank.afterIdle = rank.idle || p.number <= 1 // the first loop starts with the server
	rank.idle = p.whole && p.totals.Requests() == 0
	t.unpad(&p.totals)
	switch {
	case rank.idle:
		l.run.Idle++
		return
	case !p.whole || l.run.Detail == model.DetailTotals && !p.cached.Known:
		l.skip(r.Line, damagedStep, "its line is cut short or damaged")
		return
	case p.split:
		rank.estimator.record(p.totals)
	case p.cached.Known: // the estimator only divides it between prefills and decodes
		rank.estimator.estimate(&p.totals, bounds{float64(p.cached.Value), float64(p.cached.Value)})
	default:
		l.warnUnknownContext(r.Line, rank.estimator.estimate(&p.totals, unbounded()))
	}
	rank.step.begin(r.Line)
	rank.step.Source.File = l.options.Name // its time may be in the next part
	rank.step.Engine, rank.step.Number, rank.totals = rank.engine, model.Some(p.number), p.totals
	rank.step.startedAt(stream.Stamp{Seconds: p.stamp.Seconds})
	if l.run.Clock == hostClock {
		t.emit(rank, p.host)
	}
}

// emit gives the step that waits its time.
func (t *trtllm) emit(rank *trtllmRank, seconds model.Optional[float64]) {
	switch line := rank.step.Source.Line; {
	case line == 0:
	case !seconds.Known && t.log.run.Clock == deviceClock:
		t.log.skip(line, noTime, "the line after it, which would have its device time, is not in the log")
	case !seconds.Known:
		t.log.skip(line, noTime, "its line has no host time")
	case rank.waited(seconds.Value):
		t.log.skip(line, noTime, "the engine had no request before it, so its time includes the wait for one")
	default:
		rank.step.Seconds, rank.usual = seconds.Value, seconds.Value
		t.log.emitTotals(&rank.step, rank.totals, rank.estimator.variance)
	}
	rank.step.Source.Line = 0
}

// waited reports whether the step's time holds a wait for a request. A loop that finds no
// request blocks until one comes, and need not log an idle line first.
func (r *trtllmRank) waited(seconds float64) bool {
	const stall = 10 // times the step before
	tooLong := seconds > 1+1e-3*float64(r.totals.Tokens())
	if r.afterIdle {
		return r.totals.Decodes == 0 || r.usual > 0 && seconds > stall*r.usual || r.usual == 0 && tooLong
	}
	return r.totals.Decodes == 0 && tooLong && seconds > stall*r.usual
}

func (t *trtllm) finish() {
	for _, rank := range slices.SortedFunc(maps.Values(t.ranks), func(a, b *trtllmRank) int { return a.engine - b.engine }) {
		t.emit(rank, model.Optional[float64]{})
	}
}

func isLoop(line []byte) bool {
	return stream.Has(line, keyIter) && (stream.Has(line, "currank_total_requests") || stream.Has(line, "num_scheduled_requests"))
}

// A loop is one of TensorRT-LLM's lines. Fields differ in order from release to release, so each is found by its key.
type loop struct {
	container    string
	number, rank int
	host         model.Optional[float64]
	lastDevice   model.Optional[float64] // the device time of the loop before
	stamp        stream.Stamp

	whole  bool // the batch could be read
	totals model.Totals
	cached model.Optional[int] // over all requests
	split  bool                // totals has the contexts
}

// cutLoop returns the line's first record, and any that are glued to it.
func cutLoop(line []byte) (first, rest []byte) {
	for at, found := 0, 0; ; at += len(keyIter) {
		next := bytes.Index(line[at:], []byte(keyIter))
		if next < 0 {
			return line, nil
		}
		at += next
		if at == 0 || !stream.IsWord(line[at-1]) {
			found++
			if found == 2 {
				return line[:at], line[at:]
			}
		}
	}
}

func parseLoop(line []byte) (p loop, ok bool) {
	rest, _ := stream.After(line, keyIter)
	p.number, rest, ok = stream.Count(rest)
	if !ok || !bytes.HasPrefix(rest, []byte(",")) {
		return p, false
	}
	p.rank = loopCount(line, "global_rank").Value
	p.host = loopTime(line, "host_step_time = ")
	if !p.host.Known {
		p.host = loopTime(line, "elapsed_time = ")
	}
	p.lastDevice = loopTime(line, "prev_device_step_time = ")
	stamp, ok := stream.After(line, "timestamp = ")
	if ok {
		stamp, _, _ = bytes.Cut(stamp, []byte(","))
		p.stamp, _ = stream.ParseStamp(stamp)
	}
	p.readBatch(line)
	return p, true
}

func (p *loop) readBatch(line []byte) {
	requests := loopCount(line, "num_scheduled_requests")
	p.whole = requests == model.Some(0)
	if p.whole {
		return // the states are those of the last busy loop
	}
	states, _ := stream.After(line, "states = {")
	prefills, prefillTokens := loopCount(states, "'num_ctx_requests'"), loopCount(states, "'num_ctx_tokens'")
	decodeTokens := loopCount(states, "'num_generation_tokens'")
	p.whole = requests.Known && prefills.Known && prefillTokens.Known && decodeTokens.Known && stream.Has(states, "}") && prefills.Value <= requests.Value
	p.totals = model.Totals{
		Prefills: prefills.Value, PrefillTokens: prefillTokens.Value,
		Decodes: requests.Value - prefills.Value, DecodeTokens: decodeTokens.Value,
	}
	p.cached = loopCount(states, "'cached_kv_tokens'")
	p.cached.Value = max(0, p.cached.Value-loopCount(states, "'cached_kv_tokens_cuda_graph_padding'").Value)
	list, ok := stream.After(states, "'cached_kv_tokens_per_req':")
	if ok && p.cached.Known {
		j := stream.NewJSON(list)
		for i := range j.List() { // context requests come first
			n := min(j.Count(), maxTokens+1)
			if i < p.totals.Prefills {
				p.totals.PrefillContext += n
			}
		}
		_, err := j.Rest()
		p.totals.DecodeContext, p.split = p.cached.Value-p.totals.PrefillContext, err == nil
	}
}

// loopCount reads "KEY = 3", "KEY: 3" or "KEY: tensor(3)". Something must follow, or it may be cut short.
func loopCount(line []byte, key string) model.Optional[int] {
	rest, _ := stream.After(line, key)
	rest, _ = stream.Cut(bytes.TrimLeft(rest, " =:"), "tensor(")
	n, rest, ok := stream.Count(rest)
	return model.Optional[int]{Value: n, Known: ok && len(rest) > 0}
}

func loopTime(line []byte, key string) model.Optional[float64] {
	rest, _ := stream.After(line, key)
	seconds, _, ok := stream.Duration(rest)
	return model.Optional[float64]{Value: seconds, Known: ok}
}

// TensorRT-LLM pads a batch of decodes with dummy requests up to the size of a CUDA graph, and
// counts their tokens in num_generation_tokens. Draft tokens are in there too, so the tokens
// of one decode, its width, must be known to take the padding off.

// findWidth takes the width from the user or a header, or else from the first loops.
func (t *trtllm) findWidth(loops []loop) {
	const convincing = 3 // steps without an accepted draft
	loops = slices.DeleteFunc(slices.Clone(loops), func(p loop) bool { return p.totals.Decodes == 0 })
	plain, accepted := countGrowth(loops)
	switch drafts := t.log.drafts; {
	case drafts > 0:
		t.width = 1 + drafts
	case accepted == 0 && plain >= convincing, len(loops) == 0:
		t.width = 1
	default:
		t.width = widest(loops)
		if t.width == 1 && accepted > 0 {
			t.width = 0
		}
		t.warnOfPadding(loops, accepted > 0)
	}
}

// countGrowth counts the pairs of like loops between which the cache grew by one token a decode, and by more.
func countGrowth(loops []loop) (plain, accepted int) {
	last := map[engineKey]loop{}
	for _, p := range loops {
		key := engineKey{p.container, p.rank}
		before := last[key]
		last[key] = p
		if before.number+1 != p.number || !p.cached.Known || p.totals.Prefills+before.totals.Prefills > 0 || before.totals.Decodes != p.totals.Decodes {
			continue
		}
		grew := p.cached.Value - before.cached.Value
		if grew == p.totals.Decodes {
			plain++
		} else if grew > p.totals.Decodes && grew <= before.totals.DecodeTokens {
			accepted++
		}
	}
	return plain, accepted
}

// widest returns the largest width at which every loop is unpadded, or padded to a usual size of graph.
func widest(loops []loop) int {
	for width := 1 + mostDrafts; width > 1; width-- {
		misfit := func(p loop) bool {
			size := p.totals.DecodeTokens / width
			padded := p.totals.Prefills == 0 && size > p.totals.Decodes && (size%8 == 0 || size == 2 || size == 4)
			return p.totals.DecodeTokens%width != 0 || size != p.totals.Decodes && !padded
		}
		if !slices.ContainsFunc(loops, misfit) {
			return width
		}
	}
	return 1
}

func (t *trtllm) warnOfPadding(loops []loop, speculates bool) {
	const kind = "padded batches"
	padded := slices.ContainsFunc(loops, func(p loop) bool { return p.totals.DecodeTokens != t.width*p.totals.Decodes })
	switch {
	case t.width == 0:
		t.log.warn(0, kind, "decodes have varying numbers of draft tokens, which cannot be told from the padding of CUDA graphs; all are counted as drafts")
	case t.width > 1 && (padded || !speculates):
		t.log.warn(0, kind, "each decode is taken to have %d draft tokens, and the rest of num_generation_tokens to be the padding of CUDA graphs; --speculative states the drafts", t.width-1)
	}
}

// unpad takes off the dummy requests' tokens. A step with a prefill runs without a graph, and so shows the width.
func (t *trtllm) unpad(totals *model.Totals) {
	switch {
	case t.width == 0 || totals.Decodes == 0 || totals.Decodes > maxRequests:
	case totals.Prefills > 0:
		t.width = max(t.width, min(totals.DecodeTokens/totals.Decodes, 1+mostDrafts))
	default:
		totals.DecodeTokens = min(totals.DecodeTokens, t.width*totals.Decodes)
	}
}

// trtllmStatsFormat has one clock. The records' other timers hold waits for requests, and under
// the overlap scheduler belong to another batch.
func trtllmStatsFormat() format {
	return sumsFormat{
		Format: Format{
			Name:        "trtllm-stats",
			Description: "TensorRT-LLM's iteration stats, as GET /metrics returns them",
			Detail:      model.DetailTotals,
			Clocks:      []string{deviceClock},
		},
		is:   func(line []byte) bool { return stream.Has(line, `"inflightBatchingStats"`) },
		keys: trtllmStatsKeys, inclusive: true,
		timeKey: "gpuForwardTimeMS; with a release that lacks it, set print_iter_log: true and read the server's log",
	}.format()
}

var trtllmStatsKeys = objectKeys[sums]{
	"iter":                  func(s *sums, j *stream.JSON) { s.number, s.isStep = j.Count(), true },
	"attentionDpRank":       func(s *sums, j *stream.JSON) { s.rank = j.Count() },
	"gpuForwardTimeMS":      func(s *sums, j *stream.JSON) { s.seconds = model.Some(j.Float() / 1e3) },
	"inflightBatchingStats": func(s *sums, j *stream.JSON) { s.isStep = trtllmBatchKeys.read(s, j) > 0 || s.isStep },
	"specDecodingStats":     func(s *sums, j *stream.JSON) { trtllmBatchKeys.read(s, j) },
}

var trtllmBatchKeys = objectKeys[sums]{
	"numContextRequests":       func(s *sums, j *stream.JSON) { s.totals.Prefills = j.Count() },
	"numCtxTokens":             func(s *sums, j *stream.JSON) { s.totals.PrefillTokens = j.Count() },
	"numCtxKvTokens":           func(s *sums, j *stream.JSON) { s.totals.PrefillContext, s.scheduled = j.Count(), true },
	"numGenRequests":           func(s *sums, j *stream.JSON) { s.totals.Decodes = j.Count() },
	"numGenKvTokens":           func(s *sums, j *stream.JSON) { s.totals.DecodeContext = j.Count() },
	"numDraftTokens":           func(s *sums, j *stream.JSON) { s.drafts = min(j.Count(), maxTokens) },
	"numQueuedContextRequests": addQueued,
	"numQueuedGenRequests":     addQueued,
}

func addQueued(s *sums, j *stream.JSON) {
	s.queue = model.Some(s.queue.Value + min(j.Count(), maxTokens))
}
