package parse

import (
	"bytes"
	"cmp"
	"math"
	"sort"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// An estimator estimates contexts for a log that has only counts of requests and tokens. It adds
// up the tokens that have been scheduled, and takes away an average share for each request
// that leaves. It cannot see prefix hits, nor which request left, so it is held within
// whatever bounds the log gives on the total.
type estimator struct {
	running int     // requests in the step before
	held    float64 // their tokens after it
	chunked float64 // of those, the tokens of a last prefill that may go on
	budget  int     // the most tokens that a step can have, if the log says
	largest int     // or else the most that one has had
	alone   int     // full steps in a row with one request

	prefills, scheduled, hits float64 // so far: the last two are tokens

	prompts, meanPrompt float64 // of recent prompts: their count and length
	variance            float64 // of that length, which stands in for that of the decodes' contexts
}

// addPrompts takes prompts that have been prefilled in one step. Only their mean length is known,
// which varies less than a single prompt's.
func (e *estimator) addPrompts(count, meanLength float64) {
	const recent = 64
	e.prompts = min(e.prompts+1, recent)
	before := meanLength - e.meanPrompt
	e.meanPrompt += before / e.prompts
	e.variance += (count*before*(meanLength-e.meanPrompt) - e.variance) / e.prompts
}

// isMostlyHits reports whether the bounds have added far more context than the steps themselves.
func (e *estimator) isMostlyHits() bool { return e.prefills >= 8 && e.hits > e.scheduled }

// mostChunks is how many full steps in a row are taken for one prompt where the budget is a
// guess. More are likely prompts of one length, as in a benchmark of prefill.
const mostChunks = 32

// bounds limit the tokens cached before a step, over all its requests.
type bounds struct{ low, high float64 }

func unbounded() bounds { return bounds{0, math.Inf(1)} }

// estimate fills in the contexts of t. It reports how many requests decode that it never saw
// start, and of whose context the bounds say nothing.
func (e *estimator) estimate(t *model.Totals, b bounds) (unknown int) {
	if t.Requests() == 0 {
		return 0 // an empty step may fall between two of a request's
	}
	decodes, prefill, decode, fresh := e.running, 0.0, e.held, t.Prefills
	if e.chunked > 0 && t.Prefills > 0 && t.Decodes < e.running {
		decodes, prefill, decode, fresh = decodes-1, e.chunked, decode-e.chunked, fresh-1
	}
	decode *= float64(min(decodes, 1)*t.Decodes) / float64(max(decodes, 1))
	if decodes <= 0 && b.low <= 0 {
		unknown = t.Decodes
	}
	switch total := prefill + decode; {
	case total > b.high:
		prefill, decode = prefill*b.high/total, decode*b.high/total
	case total >= b.low:
	case t.Decodes == 0 || fresh > 0 && decodes > 0:
		prefill += b.low - total // a prefix hit
		e.hits += b.low - total
	default:
		decode += b.low - total
	}
	const most = maxTokens * maxRequests
	t.PrefillContext = int(math.Round(min(prefill, most)))
	t.DecodeContext = max(int(math.Round(min(prefill+decode, most)))-t.PrefillContext, t.Decodes)
	e.prefills += float64(t.Prefills)
	e.scheduled += float64(t.Tokens())
	e.record(*t)
	return unknown
}

// record enters a step whose contexts are filled in.
func (e *estimator) record(t model.Totals) {
	e.running, e.held, e.chunked = t.Requests(), float64(t.Context())+float64(t.Tokens()), 0
	// A prefill is cut into chunks only when the step is full. The last one is the one that is cut.
	e.largest = max(e.largest, e.budget, t.Tokens())
	full := t.Prefills > 0 && t.Tokens() == e.largest
	e.alone++
	if !full || t.Requests() > 1 {
		e.alone = 0
	}
	if full && (e.budget > 0 || e.alone <= mostChunks) {
		e.chunked = float64(t.PrefillTokens) / float64(t.Prefills)
		if t.Prefills == 1 {
			e.chunked += float64(t.PrefillContext)
		}
	} else if n := float64(t.Prefills); n > 0 {
		e.addPrompts(n, (float64(t.PrefillContext)+float64(t.PrefillTokens))/n)
	}
}

func (l *log) warnUnknownContext(line, requests int) {
	if requests > 0 {
		l.warnOnce(line, "unknown context", "the log lacks the prompts of requests that decode here, so their contexts, and the "+
			"projected times, are too small; use a log that begins with the server's start-up lines")
	}
}

// A pool is an engine's KV cache, of which vLLM logs the share that is in use.
type pool struct {
	model.KVCache // its layout, if the model is known and has windows or states

	blocks float64 // of that layout; or else
	tokens float64 // that the pool holds, if a request takes room in proportion to its length

	assumed bool // that it does, for want of the model
}

// usageResolution is half of the last digit to which vLLM prints the usage.
const usageResolution = 0.0005

// most returns the most context that the usage leaves room for, over so many requests.
func (p pool) most(usage float64, requests int) float64 {
	switch {
	case p.tokens > 0:
		return (usage + usageResolution) * p.tokens
	case p.blocks == 0:
		return math.Inf(1)
	}
	// Blocks go furthest if one request is long, since it outgrows its windows.
	blocks := int(min((usage+usageResolution)*p.blocks, maxTokens)) - max(0, requests-1)*p.Held(0, 1)
	return float64(p.contextFor(blocks+1) + requests*p.BlockSize)
}

// least returns the least context that explains the usage, when the requests have so many tokens in steps that are under way.
func (p pool) least(usage float64, requests, tokens int) float64 {
	const block = 16
	switch {
	case p.tokens > 0:
		return (usage-usageResolution)*p.tokens - float64(tokens) - block/2*float64(requests)
	case p.blocks == 0 || requests == 0:
		return 0
	}
	// They go least far if all are equally long.
	blocks := int(min((usage-usageResolution)*p.blocks, maxTokens)) - (p.Held(0, min(tokens, maxTokens)) - p.Held(0, 1))
	context := p.contextFor(blocks / requests)
	if context == maxTokens { // no length explains it, as when all layers have a window
		return 0
	}
	return float64(requests) * float64(context)
}

// contextFor returns about the shortest context with which a decode holds the blocks, or maxTokens.
func (p pool) contextFor(blocks int) int {
	return sort.Search(maxTokens, func(context int) bool { return p.Held(context, 1) >= blocks })
}

// loggedCache is what vLLM's start-up lines say of an engine's KV cache. A zero field is not stated.
type loggedCache struct {
	tokens      int // in requests of the greatest length, which with windows or states is not what it holds of shorter ones
	bytes       float64
	length      int     // that greatest length
	concurrency float64 // of such requests
	hybrid      bool    // it has recurrent states
	spread      bool    // contexts are spread over several devices
}

func (c *loggedCache) read(line []byte, blockSize int) {
	gpu, _ := stream.CountAfter(line, "# GPU blocks: ") // of the V0 engine
	cuda, _ := stream.CountAfter(line, "# cuda blocks: ")
	tokens := cmp.Or(int(amountAfter(line, " KV cache size: ", " tokens")), min(max(gpu, cuda), maxTokens)*blockSize)
	if tokens > 0 && (c.tokens == 0 || tokens < c.tokens) { // each worker may tell its own, and the least holds
		c.tokens = tokens
	}
	c.length = cmp.Or(int(min(amountAfter(line, "Maximum concurrency for ", " tokens"), maxTokens)), c.length)
	c.bytes = cmp.Or(gibibytes(line, "Available KV cache memory: "), c.bytes)
	c.concurrency = cmp.Or(amountAfter(line, " tokens per request: ", "x"), c.concurrency)
	c.hybrid = c.hybrid || stream.Has(stream.After(line, "Setting attention block size to "), "mamba")
}

// amountAfter reads the positive number between a key and its unit, or returns 0.
func amountAfter(line []byte, key, unit string) float64 {
	x, rest, _ := stream.Float(bytes.ReplaceAll(stream.After(line, key), []byte(","), nil))
	if x > 0 && x < 1e12 && bytes.HasPrefix(rest, []byte(unit)) {
		return x
	}
	return 0
}

// gibibytes reads "1.5 GiB" as bytes. SGLang and early releases of vLLM write GB for the same unit.
func gibibytes(line []byte, key string) float64 {
	return min(amountAfter(line, key, " G"), 1e6) * (1 << 30)
}

// resolve completes what the log says of its deployment with what the user and the model add.
func (l *log) resolve() {
	s, spec := &l.startup, &l.run.Spec
	l.deployment = model.Deployment{}
	s.recoverLayout(spec)
	if l.options.Deployment != nil {
		l.deployment = l.options.Deployment(*spec)
		l.correctWeights()
		l.correctKVType()
	}
	if s.cutArgs || s.lost("enforce_eager") {
		l.warnOnce(0, "cut start-up lines", "the start-up lines are cut off, as by a terminal's width; give as flags any "+
			"other settings that the server had, such as --eager, --expert-parallel or --speculative")
	}
	l.drafts = cmp.Or(l.deployment.Speculation.Tokens, spec.SpeculativeTokens.Value)
	spec.NumGPUBlocks, spec.KVTokens = cmp.Or(spec.NumGPUBlocks, l.sizePool()), cmp.Or(spec.KVTokens, s.cache.tokens)
}

// correctWeights takes the weights' format from their logged size, where the banner has lost it, or
// says that there is none although the model's name has one.
func (l *log) correctWeights() {
	spec, lost := l.run.Spec, l.startup.lost("quantization")
	if spec.WeightBits != "" || l.deployment.Weighs(spec.WeightBytes) {
		return
	}
	formats := []string{"16"}
	if lost || spec.Server == "sglang" { // whose arguments do not name a checkpoint's format
		formats = append(formats, "fp8", "int4")
	}
	for _, spec.WeightBits = range formats {
		other := l.options.Deployment(spec)
		if other.Weighs(spec.WeightBytes) {
			l.run.Spec, l.deployment = spec, other
			l.warnOnce(0, "weight format", "the weights' %.1f GiB are those of the format %s, so that is taken; --weight-bits states it", float64(spec.WeightBytes)/(1<<30), spec.WeightBits)
			return
		}
	}
	if lost {
		l.run.Spec.Lost = append(l.run.Spec.Lost, "weight-bits")
	}
}

// knowsLayout reports whether the deployment tells how the logged cache is laid out.
func (l *log) knowsLayout() bool {
	logged, d := l.startup.cache, l.deployment
	return logged.tokens > 0 && !logged.spread && d.TP == cmp.Or(l.run.Spec.TP, d.TP) && d.KVCache(0).BlockBytes > 0
}

// correctKVType notices a checkpoint that has turned the banner's "auto" into fp8 without a word.
func (l *log) correctKVType() {
	spec := l.run.Spec
	checkable := l.knowsLayout() && spec.NumGPUBlocks == 0
	if spec.KVBits != "" || checkable && l.explainsCache(l.deployment) {
		return
	}
	spec.KVBits = "fp8"
	other := l.options.Deployment(spec)
	switch {
	case checkable && l.explainsCache(other):
		l.run.Spec, l.deployment = spec, other
		l.warnOnce(0, "KV type", "the KV cache's memory holds its %d tokens only in fp8, so that is taken for its type; --kv-bits states it", l.startup.cache.tokens)
	case l.startup.lost("kv_cache_dtype"):
		l.run.Spec.Lost = append(l.run.Spec.Lost, "kv-bits")
	}
}

// sizePool takes the pool from the latest start-up lines, and returns its blocks, or 0.
func (l *log) sizePool() int {
	l.pool = pool{}
	if !l.startup.cache.hybrid {
		l.pool.tokens = float64(l.startup.cache.tokens)
	}
	if !l.knowsLayout() {
		l.pool.assumed = l.options.Deployment != nil
		return 0
	}
	cache := l.deployment.KVCache(l.run.Spec.BlockSize)
	blocks := l.poolBlocks(l.deployment, cache)
	if !isUniform(cache) {
		l.pool = pool{KVCache: cache, blocks: blocks}
	}
	return int(min(blocks, maxTokens))
}

func isUniform(c model.KVCache) bool {
	const blocks = 1 << 16
	return c.Held(blocks*c.BlockSize-1, 1) == blocks && c.Lasting(blocks*c.BlockSize) == blocks
}

// explainsCache reports whether the logged memory holds the logged tokens in the deployment's KV type.
func (l *log) explainsCache(d model.Deployment) bool {
	const tolerance = 0.1
	logged, c := l.startup.cache, d.KVCache(l.run.Spec.BlockSize)
	c.Blocks = int(logged.bytes / float64(max(c.BlockBytes, 1)))
	return c.BlockBytes > 0 && math.Abs(float64(d.KVTokens(c))/float64(logged.tokens)-1) < tolerance
}

// poolBlocks returns the blocks of the pool, or 0.
func (l *log) poolBlocks(d model.Deployment, c model.KVCache) float64 {
	logged := l.startup.cache
	switch {
	case l.startup.spec.NumGPUBlocks > 0:
		return float64(l.startup.spec.NumGPUBlocks)
	case isUniform(c):
		return float64(logged.tokens / c.BlockSize)
	case logged.bytes > 0 && (logged.concurrency == 0 || l.explainsCache(d)):
		return math.Floor(logged.bytes / float64(c.BlockBytes))
	case logged.concurrency > 0:
		return math.Floor(logged.concurrency * float64(d.PeakBlocks(c)))
	}
	return float64(d.BlocksFor(logged.tokens, c))
}
