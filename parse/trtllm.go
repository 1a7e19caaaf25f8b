package parse

import (
	"bytes"
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const (
	keyIter   = "iter = "
	hostClock = "host"
)

type trtllm struct {
	*log
	ranks     [maxEngines]*trtllmRank // by engine
	firstRank int                     // the rank that counts, unless each is an engine; -1 until one is seen
	apart     bool                    // the ranks have different batches: attention is data-parallel
	width     int                     // the tokens of a decode, with its drafts; 0 if that varies
}

type trtllmRank struct {
	estimator estimator
	idle      bool    // the last loop had no request
	usual     float64 // the last step's time

	// The step that waits for the next line, if its line is not 0.
	step      queued
	totals    model.Totals
	afterIdle bool
}

// openTRTLLM looks ahead at the first lines, for what this release logs.
func openTRTLLM(l *log) decoder {
	const enough = 64 // lines with requests
	var loops []loop
	busy, device := 0, false
	for r := range l.scanner.Ahead() {
		device = device || stream.Has(r.Text, "prev_device_step_time")
		for _, text := range glued(r.Text, keyIter) {
			p := parseLoop(r.Origin.Container, text)
			if p.numbered && p.whole {
				loops, busy = append(loops, p), busy+min(1, p.totals.Requests())
			}
		}
		if busy >= enough {
			break
		}
	}
	if !device && l.options.Clock == "" {
		l.run.Clock = hostClock
	}
	if !slices.ContainsFunc(loops, func(p loop) bool { return p.cached.Known }) {
		l.run.Detail = model.DetailEstimated
	}
	t := &trtllm{log: l, firstRank: -1}
	t.findRanks(loops)
	t.findWidth(loops)
	return decoder{record: t.record, finish: t.finish}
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
	if !isLoop(r.Text) && (!r.Cut || !stream.Has(r.Text, trtllmTag)) {
		return
	}
	for _, text := range glued(r.Text, keyIter) {
		p := parseLoop(r.Origin.Container, text)
		if t.firstRank < 0 && p.numbered {
			t.firstRank = p.rank
		}
		switch {
		case !p.numbered:
			t.skipDamaged(r.Line, errDamagedLine)
		case t.apart:
			t.loop(t.engineNumber(r.Line, p.container, p.rank), r, p)
		case p.rank == t.firstRank: // the others only repeat its steps
			t.loop(t.engineNumber(r.Line, p.container, 0), r, p)
		}
	}
}

func (t *trtllm) loop(engine int, r *stream.Record, p loop) {
	if t.ranks[engine] == nil {
		t.ranks[engine] = &trtllmRank{}
	}
	l, rank := t.log, t.ranks[engine]
	content := digestOf(p.totals, p.cached.Value) + math.Float64bits(p.host.Value)
	if !l.isNew(mark{line: r.Line, engine: engine, number: p.number, content: content, at: stampOf(p.stamp)}) {
		return
	}
	p.lastDevice.Known = p.lastDevice.Known && l.engine(engine).follows // else it is the time of a step that is not in the log
	t.emit(rank, p.lastDevice)
	rank.afterIdle = rank.idle || p.number <= 1 // the first loop starts with the server
	rank.idle = p.whole && p.totals.Requests() == 0
	t.unpad(&p.totals)
	switch {
	case rank.idle:
		l.run.Idle++
		return
	case !p.whole || l.run.Detail == model.DetailTotals && !p.cached.Known:
		l.skip(r.Line, damagedStep, "%v", errDamagedLine)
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
	rank.step.Engine, rank.step.Number, rank.totals = engine, model.Some(p.number), p.totals
	rank.step.startedAt(stream.Stamp{Seconds: p.stamp.Seconds})
	if l.run.Clock == hostClock {
		t.emit(rank, p.host)
	}
}

// emit gives the step that waits its time.
func (t *trtllm) emit(rank *trtllmRank, seconds model.Optional[float64]) {
	switch line := rank.step.Source.Line; {
	case line == 0:
	case !seconds.Known && t.run.Clock == deviceClock:
		t.skip(line, noTime, "the line after it, which would have its device time, is not in the log")
	case !seconds.Known:
		t.skip(line, noTime, "its line has no host time")
	case rank.waited(seconds.Value):
		t.skip(line, noTime, "the engine had no request before it, so its time includes the wait for one")
	default:
		rank.step.Seconds, rank.usual = seconds.Value, seconds.Value
		t.emitTotals(&rank.step, rank.totals, rank.estimator.variance)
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
	for _, rank := range lo.Compact(t.ranks[:]) {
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
	numbered     bool // else nothing could be read
	host         model.Optional[float64]
	lastDevice   model.Optional[float64] // the device time of the loop before
	stamp        stream.Stamp

	whole  bool // the batch could be read
	totals model.Totals
	cached model.Optional[int] // over all requests
	split  bool                // totals has the contexts
}

func parseLoop(container string, line []byte) loop {
	number, rest, ok := stream.Count(line)
	p := loop{
		container: container, number: number, numbered: ok && bytes.HasPrefix(rest, []byte(",")),
		rank:       loopCount(line, "global_rank").Value,
		host:       cmp.Or(secondsIn(stream.After(line, "host_step_time = ")), secondsIn(stream.After(line, "elapsed_time = "))),
		lastDevice: secondsIn(stream.After(line, "prev_device_step_time = ")),
		stamp:      stream.ParseStamp(stream.After(line, "timestamp = ")),
	}
	p.readBatch(line)
	return p
}

func (p *loop) readBatch(line []byte) {
	requests := loopCount(line, "num_scheduled_requests")
	p.whole = requests == model.Some(0)
	if p.whole {
		return // the states are those of the last busy loop
	}
	states := stream.After(line, "states = {")
	prefills, prefillTokens := loopCount(states, "'num_ctx_requests'"), loopCount(states, "'num_ctx_tokens'")
	decodeTokens := loopCount(states, "'num_generation_tokens'")
	p.whole = requests.Known && prefills.Known && prefillTokens.Known && decodeTokens.Known && stream.Has(states, "}") && prefills.Value <= requests.Value
	p.totals = model.Totals{
		Prefills: prefills.Value, PrefillTokens: prefillTokens.Value,
		Decodes: requests.Value - prefills.Value, DecodeTokens: decodeTokens.Value,
	}
	p.cached = loopCount(states, "'cached_kv_tokens'")
	p.cached.Value = max(0, p.cached.Value-loopCount(states, "'cached_kv_tokens_cuda_graph_padding'").Value)
	j := stream.NewJSON(stream.After(states, "'cached_kv_tokens_per_req':"))
	if j.Peek() != '[' || !p.cached.Known {
		return
	}
	for _, n := range j.Counts(nil, min(p.totals.Prefills, maxRequests)) { // context requests come first
		p.totals.PrefillContext += min(n, maxTokens+1)
	}
	p.totals.DecodeContext, p.split = p.cached.Value-p.totals.PrefillContext, j.Err() == nil
}

// loopCount reads "KEY = 3", "KEY: 3" or "KEY: tensor(3)". Something must follow, or it may be cut short.
func loopCount(line []byte, key string) model.Optional[int] {
	rest, _ := stream.Cut(bytes.TrimLeft(stream.After(line, key), " =:"), "tensor(")
	n, rest, ok := stream.Count(rest)
	return model.Optional[int]{Value: n, Known: ok && len(rest) > 0}
}

// TensorRT-LLM pads a batch of decodes with dummy requests up to the size of a CUDA graph, and
// counts their tokens in num_generation_tokens. Draft tokens are in there too, so the tokens
// of one decode, its width, must be known to take the padding off.

// findWidth takes the width from the user or a header, or else from the first loops.
func (t *trtllm) findWidth(loops []loop) {
	const kind, convincing = "padded batches", 3 // steps without an accepted draft
	loops = slices.DeleteFunc(slices.Clone(loops), func(p loop) bool { return p.totals.Decodes == 0 })
	plain, accepted := countGrowth(loops)
	if t.drafts > 0 || accepted == 0 && plain >= convincing || len(loops) == 0 {
		t.width = 1 + t.drafts
		return
	}
	t.width = widest(loops)
	padded := slices.ContainsFunc(loops, func(p loop) bool { return p.totals.DecodeTokens != t.width*p.totals.Decodes })
	if t.width == 1 && accepted > 0 {
		t.width = 0
		t.warn(0, kind, "decodes have varying numbers of draft tokens, which cannot be told from the padding of CUDA graphs; all are counted as drafts")
	} else if t.width > 1 && (padded || accepted == 0) {
		t.warn(0, kind, "each decode is taken to have %d draft tokens, and the rest of num_generation_tokens to be the padding of CUDA graphs; --speculative states the drafts", t.width-1)
	}
}

// countGrowth counts the pairs of like loops between which the cache grew by one token a decode, and by more.
func countGrowth(loops []loop) (plain, accepted int) {
	last := map[engineKey]loop{}
	for _, p := range loops {
		key := engineKey{p.container, p.rank}
		before := last[key]
		last[key] = p
		switch grew := p.cached.Value - before.cached.Value; {
		case before.number+1 != p.number, !p.cached.Known, p.totals.Prefills+before.totals.Prefills > 0, before.totals.Decodes != p.totals.Decodes:
		case grew == p.totals.Decodes:
			plain++
		case grew > p.totals.Decodes && grew <= before.totals.DecodeTokens:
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
