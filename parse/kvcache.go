package parse

import (
	"bytes"
	"cmp"
	"math"
	"sort"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// loggedCache is what vLLM's start-up lines say of an engine's KV cache. A zero field is not stated.
type loggedCache struct {
	tokens      int // in requests of the greatest length, which with windows or states is not what it holds of shorter ones
	bytes       float64
	concurrency float64 // of such requests
	hybrid      bool    // it has recurrent states
	spread      bool    // contexts are spread over several devices
}

func (c *loggedCache) read(line []byte) {
	size, ok := stream.After(line, " KV cache size: ")
	if ok {
		n, rest, _ := stream.Count(bytes.ReplaceAll(size, []byte(","), nil))
		if bytes.HasPrefix(rest, []byte(" tokens")) {
			c.tokens = n
		}
	}
	size, ok = stream.After(line, "Available KV cache memory: ")
	if ok {
		gib, rest, _ := stream.Float(size)
		if bytes.HasPrefix(rest, []byte(" GiB")) && gib > 0 && gib < 1e6 {
			c.bytes = gib * (1 << 30)
		}
	}
	times, ok := stream.After(line, " tokens per request: ")
	if ok {
		x, rest, _ := stream.Float(times)
		if bytes.HasPrefix(rest, []byte("x")) && x > 0 && x < 1e9 {
			c.concurrency = x
		}
	}
}

// A pool is an engine's KV cache, of which vLLM logs the share that is in use.
type pool struct {
	model.KVCache // its layout, if the model is known and has windows or states

	blocks float64 // of that layout; or else
	tokens float64 // that the pool holds, if a request takes room in proportion to its length

	assumed bool // that it does, for want of the model
}

// resolve completes what the log says of its deployment with what the user and the model add.
func (l *log) resolve() {
	l.deployment = model.Deployment{}
	if l.options.Deployment != nil {
		l.deployment = l.options.Deployment(l.run.Spec)
		l.correctKVType()
	}
	l.drafts = cmp.Or(l.deployment.Speculation.Tokens, l.run.Spec.SpeculativeTokens.Value)
	blocks := l.sizePool()
	l.run.Spec.NumGPUBlocks = cmp.Or(l.run.Spec.NumGPUBlocks, int(min(blocks, maxTokens)))
}

// knowsLayout reports whether the deployment tells how the logged cache is laid out.
func (l *log) knowsLayout() bool {
	logged, d := l.startup.cache, l.deployment
	return logged.tokens > 0 && !logged.spread && d.TP == cmp.Or(l.run.Spec.TP, d.TP) && d.KVCache(0).BlockBytes > 0
}

// correctKVType notices a checkpoint that has turned the banner's "auto" into fp8 without a word.
func (l *log) correctKVType() {
	spec := l.run.Spec
	if !l.knowsLayout() || spec.KVBits != "" || spec.NumGPUBlocks > 0 || l.explainsCache(l.deployment) {
		return
	}
	spec.KVBits = "fp8"
	other := l.options.Deployment(spec)
	if l.explainsCache(other) {
		l.run.Spec, l.deployment = spec, other
		l.warnOnce(0, "KV type", "the KV cache's memory holds its %d tokens only in fp8, so that is taken for its type; --kv-bits states it", l.startup.cache.tokens)
	}
}

// sizePool takes the pool from the latest start-up lines, and returns its blocks, or 0.
func (l *log) sizePool() (blocks float64) {
	l.pool = pool{}
	if !l.startup.cache.hybrid {
		l.pool.tokens = float64(l.startup.cache.tokens)
	}
	if !l.knowsLayout() {
		l.pool.assumed = l.options.Deployment != nil
		return 0
	}
	cache := l.deployment.KVCache(l.run.Spec.BlockSize)
	blocks = l.poolBlocks(l.deployment, cache)
	if !isUniform(cache) {
		l.pool = pool{KVCache: cache, blocks: blocks}
	}
	return blocks
}

func isUniform(c model.KVCache) bool {
	const blocks = 1 << 16
	return c.Held(blocks*c.BlockSize, 0) == blocks && c.Lasting(blocks*c.BlockSize) == blocks
}

// peak returns the greatest length of a request, and the blocks that vLLM allows for one.
func peak(d model.Deployment, c model.KVCache) (length, blocks float64) {
	const usualBudget = 8192
	tokens, inFlight := cmp.Or(d.MaxLength, d.Model.MaxLength()), cmp.Or(d.TokenBudget, usualBudget)
	if d.Scheduling == "async" {
		inFlight *= 2
	}
	return float64(tokens), float64(c.Peak(tokens, inFlight))
}

// explainsCache reports whether the logged memory holds the logged tokens in the deployment's KV type.
func (l *log) explainsCache(d model.Deployment) bool {
	const tolerance = 0.1
	logged, c := l.startup.cache, d.KVCache(l.run.Spec.BlockSize)
	length, blocks := peak(d, c)
	tokens := logged.bytes / float64(c.BlockBytes) / blocks * length
	return math.Abs(tokens/float64(logged.tokens)-1) < tolerance
}

// poolBlocks returns the blocks of the pool, or 0.
func (l *log) poolBlocks(d model.Deployment, c model.KVCache) float64 {
	logged := l.startup.cache
	length, blocks := peak(d, c)
	switch {
	case l.startup.spec.NumGPUBlocks > 0:
		return float64(l.startup.spec.NumGPUBlocks)
	case isUniform(c):
		return float64(logged.tokens / c.BlockSize)
	case logged.bytes > 0 && (logged.concurrency == 0 || l.explainsCache(d)):
		return math.Floor(logged.bytes / float64(c.BlockBytes))
	case logged.concurrency > 0:
		return math.Floor(logged.concurrency * blocks)
	case length > 0:
		return math.Floor(float64(logged.tokens) / length * blocks)
	}
	return 0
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
