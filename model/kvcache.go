package model

import (
	"cmp"
	"math"
	"slices"
	"sort"

	"github.com/samber/lo"

	"stepcheck/model/internal/arch"
)

// A KVCache is vLLM's pool of blocks on one device. vLLM puts the layers in groups of one kind
// and size, and a request takes blocks from the one pool for each group.
type KVCache struct {
	BlockSize  int // tokens; vLLM raises it until a block holds a recurrent layer's state
	BlockBytes int64
	Blocks     int  // that the deployment's memory has room for
	Recurrent  bool // some layers keep a state, which is cached only where a block ends

	groups      []cacheGroups
	stateBlocks int // for each request
}

// cacheGroups is the groups of one kind.
type cacheGroups struct {
	count, blockTokens int
	cacheKind
}

// A cacheKind is what a layer keeps of a request.
type cacheKind struct {
	tokenBytes float64
	window     int // 0 if it keeps every token
	chunked    bool
}

// Held is the blocks that a request holds in a step that adds some tokens to its context.
func (c KVCache) Held(context, tokens int) int {
	blocks := c.stateBlocks
	for _, g := range c.groups {
		freed := 0
		if g.chunked {
			freed = context / g.window * g.window
		} else if g.window > 0 {
			freed = max(0, context-g.window+1)
		}
		blocks += g.count * (divideUp(context+tokens, g.blockTokens) - freed/g.blockTokens)
	}
	return blocks
}

// Lasting is the blocks of a request of that length which no window frees.
func (c KVCache) Lasting(tokens int) int {
	blocks := 0
	for _, g := range c.groups {
		if g.window == 0 {
			blocks += g.count * divideUp(tokens, g.blockTokens)
		}
	}
	return blocks
}

// Peak is the blocks that vLLM allows for a request of the greatest length, with at most inFlight of
// its tokens in unfinished steps.
func (c KVCache) Peak(maxLength, inFlight int) int {
	blocks := c.stateBlocks
	for _, g := range c.groups {
		switch {
		case g.chunked:
			blocks += g.count * divideUp(min(maxLength, g.window+inFlight), g.blockTokens)
		case g.window > 0: // a window need not begin where a block does
			blocks += g.count * (divideUp(min(maxLength, g.window-1+inFlight), g.blockTokens) + 1)
		default:
			blocks += g.count * divideUp(maxLength, g.blockTokens)
		}
	}
	return blocks
}

func divideUp(n, by int) int { return (n + by - 1) / by }

// KVCache lays the cache out in blocks of that many tokens, or of vLLM's 16 for 0.
// It is zero for a deployment that is not valid.
func (d Deployment) KVCache(blockSize int) KVCache {
	if d.validate() != nil {
		return KVCache{}
	}
	return d.kvCache(blockSize, d.Memory().CacheBytes)
}

func (d Deployment) kvCache(blockSize int, bytes int64) KVCache {
	c := KVCache{BlockSize: cmp.Or(blockSize, 16), Recurrent: d.Model.shape.Recurrent.Layers > 0}
	var blockBytes float64
	if d.Model.shape.Has(arch.Attention.Compressed) {
		blockBytes = c.pack(d)
	} else {
		blockBytes = c.group(d)
	}
	c.BlockBytes = int64(math.Ceil(blockBytes * d.stageShare()))
	c.Blocks = int(bytes / max(1, c.BlockBytes))
	return c
}

// group makes groups of equally many layers, with pages of one size, and returns a block's bytes.
func (c *KVCache) group(d Deployment) float64 {
	kinds, layers := d.cacheKinds()
	widest := lo.Max(lo.Map(kinds, func(k cacheKind, _ int) float64 { return k.tokenBytes }))
	r := d.Model.shape.Recurrent
	if r.Layers > 0 {
		state := r.RequestBytes(d.TP, d.ActivationBits, d.Speculation.Tokens) / float64(r.Layers)
		if d.Model.shape.Has(arch.Attention.Latent) {
			c.BlockSize = max(c.BlockSize, 128)
		}
		widest = cmp.Or(widest, state/float64(c.BlockSize))
		c.BlockSize *= int(math.Ceil(state / (widest * float64(c.BlockSize))))
		layers = append(layers, r.Layers)
	} else if len(lo.UniqBy(kinds, func(k cacheKind) cacheKind { return cacheKind{0, k.window, k.chunked} })) == 1 {
		c.groups = []cacheGroups{{1, c.BlockSize, kinds[0]}} // one group, whatever the layers' sizes
		return float64(c.BlockSize) * d.tokenBytes()
	}
	size := lo.Min(layers)
	if 2*lo.Max(layers) < 3*size { // padding the smaller kind wastes less
		size = lo.Max(layers)
	}
	for i, k := range kinds {
		g := cacheGroups{divideUp(layers[i], size), c.BlockSize, k}
		if math.Mod(widest, k.tokenBytes) == 0 { // otherwise its page is padded
			g.blockTokens *= int(widest / k.tokenBytes)
		}
		c.groups = append(c.groups, g)
	}
	c.stateBlocks = divideUp(r.Layers, max(1, size)) * (1 + d.Speculation.Tokens)
	return float64(size*c.BlockSize) * widest
}

// pack lays out compressed attention, whose pages of several sizes vLLM packs with little waste.
func (c *KVCache) pack(d Deployment) float64 {
	c.BlockSize = max(c.BlockSize, 256)
	var lasting, state float64
	var window cacheKind
	for _, a := range d.cachedAttention() {
		lasting += float64(a.Layers) * a.SummaryBytes(d.kvFormat())
		state += a.CompressorBytes()
		window.tokenBytes += float64(a.Layers) * a.KeyBytes(d.TP, d.kvFormat())
		window.window = max(window.window, a.Window)
	}
	blockBytes := max(lasting*float64(c.BlockSize), window.tokenBytes)
	c.groups = []cacheGroups{{1, int(blockBytes / window.tokenBytes), window}}
	if lasting > 0 {
		c.groups = append(c.groups, cacheGroups{1, c.BlockSize, cacheKind{tokenBytes: lasting}})
	}
	c.stateBlocks = int(math.Ceil(state / blockBytes))
	return blockBytes
}

// cacheKinds lists the kinds of attention cache, and the layers that have each.
func (d Deployment) cacheKinds() (kinds []cacheKind, layers []int) {
	for _, a := range d.cachedAttention() {
		kind := cacheKind{a.TokenBytes(d.TP, d.kvFormat()) / float64(a.Layers), a.Window, a.Chunked}
		i := slices.Index(kinds, kind)
		if i >= 0 {
			layers[i] += a.Layers
		} else {
			kinds, layers = append(kinds, kind), append(layers, a.Layers)
		}
	}
	return kinds, layers
}

// cachedAttention lists the attention layers that have a cache, of the model and its drafter.
func (d Deployment) cachedAttention() []arch.Attention {
	all, drafter := d.Model.shape.Attention, d.drafter()
	if drafter != nil {
		all = slices.Concat(all, drafter.Attention)
	}
	keepsNothing := func(a arch.Attention) bool { return a.Borrowed && !a.Compressed() }
	if slices.ContainsFunc(all, keepsNothing) {
		return slices.DeleteFunc(slices.Clone(all), keepsNothing)
	}
	return all
}

// tokenBytes is what a token takes in every layer, on one device of each pipeline stage.
func (d Deployment) tokenBytes() float64 {
	return lo.SumBy(d.cachedAttention(), func(a arch.Attention) float64 { return a.TokenBytes(d.TP, d.kvFormat()) })
}

// stateBytes is what a request takes whatever its length, on one device of each pipeline stage.
// Recurrent layers keep a state for each token that may be the last one accepted.
func (d Deployment) stateBytes() float64 {
	drafted := d.Speculation.Tokens
	recurrent := d.Model.shape.Recurrent.RequestBytes(d.TP, d.ActivationBits, drafted) * float64(1+drafted)
	return recurrent + lo.SumBy(d.Model.shape.Attention, arch.Attention.CompressorBytes)
}

// stageShare is the share of the layers that the largest pipeline stage has.
func (d Deployment) stageShare() float64 {
	layers := d.Model.shape.Layers
	return float64(divideUp(layers, d.stages())) / float64(layers)
}

// kvCapacity is the size that vLLM prints: the tokens that the cache holds in requests of the greatest length.
func (d Deployment) kvCapacity(m Memory) int {
	c := d.kvCache(0, m.CacheBytes)
	if len(c.groups) == 1 && c.groups[0].window == 0 && c.stateBlocks == 0 {
		return int(m.CacheBytes / max(1, m.KVBytesPerToken))
	}
	return d.KVTokens(c)
}

// KVTokens is the size that vLLM prints for a cache of the deployment.
func (d Deployment) KVTokens(c KVCache) int {
	if !d.server().Release.CountsTokensByPeak() {
		groups := lo.SumBy(c.groups, func(g cacheGroups) int { return g.count }) + c.stateBlocks/(1+d.Speculation.Tokens)
		return c.Blocks / max(1, groups) * c.BlockSize
	}
	return int(float64(c.Blocks) / float64(d.PeakBlocks(c)) * float64(d.longest()))
}

// BlocksFor is the inverse of KVTokens.
func (d Deployment) BlocksFor(tokens int, c KVCache) int {
	const many = 1 << 24
	c.Blocks = many
	return int(math.Round(min(many*float64(tokens)/float64(max(1, d.KVTokens(c))), math.MaxInt32)))
}

// longest is the greatest length of a request, or a usual one.
func (d Deployment) longest() int { return cmp.Or(d.MaxLength, d.Model.MaxLength(), 131072) }

// PeakBlocks is the blocks that vLLM allows for a request of the greatest length.
// The "maximum concurrency" that it prints is the cache's blocks over this.
func (d Deployment) PeakBlocks(c KVCache) int {
	return max(1, c.Peak(d.longest(), d.server().TokensInFlight(d.Scheduling == "async")))
}

// LongestStart is the greatest --max-model-len with which vLLM starts on a cache. A layer with a window needs room for that and the token budget.
func (d Deployment) LongestStart(c KVCache) int {
	inFlight := d.server().TokensInFlight(d.Scheduling == "async")
	return sort.Search(math.MaxInt32, func(length int) bool { return c.Peak(length+1, inFlight) > c.Blocks })
}

// KVBytes is the cache that the batch's requests hold on one device after its step. It counts a shared
// prefix once for each request, and leaves out what blocks waste. Without speculation it does not allocate.
func (d Deployment) KVBytes(b Batch) int64 {
	total, format := float64(len(b))*d.stateBytes(), d.kvFormat()
	for _, a := range d.cachedAttention() {
		all, kept := 0, 0
		for _, r := range b {
			all += r.Context + r.Tokens
			kept += min(r.Context, cmp.Or(a.Window, r.Context)) + r.Tokens
		}
		total += float64(a.Layers) * (float64(kept)*a.KeyBytes(d.TP, format) + float64(all)*a.SummaryBytes(format))
	}
	return int64(total * d.stageShare())
}

const gib = 1 << 30

// Memory is how a deployment fills one device of its largest pipeline stage, in bytes.
type Memory struct {
	WeightBytes     int64
	EncoderBytes    int64 // of a vision encoder, unless logged weights have it in them
	KVBytesPerToken int64 // while the token is inside every layer's window
	StateBytes      int64 // of recurrent layers, for each request
	CacheBytes      int64 // left for KV and state within the deployment's share of memory; 0 if none is

	// KVCapacity is the tokens that CacheBytes holds in requests of the model's greatest length, as
	// vLLM prints it. With windows or recurrent layers it depends on that length: see [KVCache].
	KVCapacity int

	LoggedWeights, LoggedCache bool // the server's log states them; otherwise they are estimates
}

// loggedSizes is what a server found. It holds for one deployment, and not for an edited copy.
type loggedSizes struct {
	of                      Deployment
	weightBytes, cacheBytes int64
	kvTokens                int
}

func (d *Deployment) keepSizes(spec Spec) {
	if spec.hasSizes() {
		c := d.kvCache(spec.BlockSize, 0)
		blocks := cmp.Or(spec.NumGPUBlocks, d.BlocksFor(spec.KVTokens, c))
		d.logged = &loggedSizes{*d, spec.WeightBytes, int64(blocks) * c.BlockBytes, spec.KVTokens}
	}
}

// Memory sizes the deployment's weights and cache. It is zero for one that is not valid.
func (d Deployment) Memory() Memory {
	if d.validate() != nil {
		return Memory{}
	}
	logged := lo.FromPtr(d.logged)
	d.logged = nil
	if logged.of != d {
		logged = loggedSizes{}
	}
	m := Memory{WeightBytes: cmp.Or(logged.weightBytes, int64(d.weightBytes())), LoggedWeights: logged.weightBytes > 0}
	if !m.LoggedWeights {
		m.EncoderBytes = int64(d.encoderBytes())
	}
	m.KVBytesPerToken, m.StateBytes = int64(d.tokenBytes()*d.stageShare()), int64(d.stateBytes()*d.stageShare())
	m.CacheBytes = cmp.Or(logged.cacheBytes, int64(d.server().CacheBytes(d.MemoryShare, float64(m.WeightBytes+m.EncoderBytes))))
	m.KVCapacity, m.LoggedCache = cmp.Or(logged.kvTokens, d.kvCapacity(m)), logged.kvTokens > 0 || logged.cacheBytes > 0
	return m
}

// Fits reports whether the weights and the batch's cache fit in memory. With no batch it
// asks whether the weights leave any room for a cache. In a loop, compare [Deployment.KVBytes]
// with [Memory.CacheBytes] instead.
func (d Deployment) Fits(b Batch) bool {
	free := d.Memory().CacheBytes
	return free > 0 && d.KVBytes(b) <= free
}

// Weighs reports whether a logged size of the weights is about what the deployment's format gives.
func (d Deployment) Weighs(bytes int64) bool {
	const tolerance = 0.15 // a checkpoint keeps some layers wide
	return d.validate() == nil && math.Abs((d.weightBytes()+d.encoderBytes())/float64(bytes)-1) < tolerance
}

func (d Deployment) encoderBytes() float64 {
	return 2 * float64(d.Model.shape.Vision.Parameters) / float64(d.TP)
}

func (d Deployment) weightBytes() float64 {
	q, _ := d.quantization() // the deployment is valid
	layers, head, table := d.weightsOf(d.Model.shape, &q)
	drafter := d.drafter()
	if drafter != nil {
		own, ownHead, ownTable := d.weightsOf(drafter, &drafter.Quantization)
		head += own
		if d.Speculation.Method == "draft_model" || drafter.Vocab != d.Model.shape.Vocab { // others use the model's
			head += ownHead + ownTable
		}
	}
	m := d.Model.shape
	if d.PP > 1 { // the first stage has the table, and the last the head and the drafter
		return layers*d.stageShare() + max(head, table) + m.RotationBytes()
	}
	return layers + head + table + m.RotationBytes()
}

// weightsOf sizes a model's layers, its head, and its embedding table if that is not the head.
func (d Deployment) weightsOf(m *arch.Model, q *arch.Quantization) (layers, head, table float64) {
	plain := float64(d.ActivationBits) / 8
	layers = float64(m.Vectors) * plain
	for _, matrix := range m.Matrices(d.split()) {
		bytes := float64(matrix.Size()) * q.Bytes(matrix.Role, plain)
		if matrix.Role == arch.RoleExpert && q.Main(arch.RoleExpert).Name == "mxfp4" {
			bytes *= m.Experts.MXFP4Padding(d.split())
		}
		if matrix.Role == arch.RoleHead {
			head = bytes
		} else {
			layers += bytes
		}
	}
	if !m.TiedHead {
		table = float64(m.Head(d.split()).Size()) * plain
	}
	return layers, head, table
}
