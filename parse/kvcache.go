package parse

import (
	"bytes"
	"cmp"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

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
