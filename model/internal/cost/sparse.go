package cost

import (
	"cmp"
	"slices"

	"stepcheck/model/internal/arch"
)

// sparse is one kind of sparse attention, in all its layers: an indexer scores the context for
// each query, and attention gathers the best keys, the compressed ones, or those of a window.
type sparse struct {
	// The places in a Work of what a token sees: its window, as much of its context as it
	// can choose, and all of it.
	window, chosen, whole int
	hasWindow             float64 // 1 or 0
	chosenShare           float64 // keys for each token of that span: under 1 if they are compressed
	slots                 float64 // keys that a token can choose

	pairFLOPs, paddedFLOPs float64 // for a query and a key; padded, with the heads that the kernel adds
	keyBytes               float64
	peak                   float64

	indexFLOPs, indexBytes float64 // for a query and a token of its context; for such a token
	scoreBytes             float64 // for a query and a token of its context
	indexPeak              float64

	copies copies
	kernelSet
}

func (o *Operators) newSparse(d *Deployment, kind int, ideal bool) sparse {
	a := d.Model.Attention[kind]
	layers, heads, x := float64(a.Layers), float64(a.Heads/d.TP), a.Index
	s := sparse{
		window: kind, whole: o.spanOf(0), chosen: o.spanOf(x.TopK * max(1, a.Compression)), slots: float64(x.TopK),
		keyBytes: layers * a.KeyBytes(d.TP, d.KV), peak: d.attentionPeak(ideal),
		kernelSet: kernelsOf(d, a),
	}
	if a.Compressed() {
		s.hasWindow = 1
	}
	if x.TopK > 0 || a.Compression > 0 {
		s.chosenShare = 1 / float64(max(1, a.Compression))
	}
	width := float64(a.KeyDim + a.ValueDim)
	if a.Latent() { // it attends to the latent vectors themselves, even in a prefill
		width = float64(2*a.KVRank + a.RopeDim)
	}
	padded := s.paddedHeads(d, a)
	s.pairFLOPs, s.paddedFLOPs = layers*2*heads*width, layers*2*padded*width
	if d.KV.Bits <= 8 {
		s.paddedFLOPs /= s.Narrow
	}
	s.copies = o.newCopies(d, a, s.kernelSet, padded*width)
	s.addIndexer(d, x, layers)
	return s
}

func (s *sparse) addIndexer(d *Deployment, x arch.Indexer, layers float64) {
	s.indexPeak = max(d.plainPeak(), d.Device.FP8TFLOPS*1e12)
	if x.Heads == 0 {
		return
	}
	keys := layers / float64(x.Pool)
	s.indexFLOPs, s.indexBytes, s.scoreBytes = keys*2*float64(x.Heads*x.Dim), keys*x.KeyBytes(), keys*4
	if x.Block > 0 { // each device scores for its own KV heads, in 16 bits, and keeps a block's best
		heads := float64(max(1, x.Heads/d.TP))
		s.indexFLOPs, s.scoreBytes, s.indexPeak = keys*2*heads*float64(x.Dim), keys*4*heads/float64(x.Block), d.plainPeak()
	}
}

// spanOf returns the place in a Work of a sliding window, or of the whole context for 0.
func (o *Operators) spanOf(window int) int {
	if !slices.Contains(o.spans, span{window: window}) {
		o.spans = append(o.spans, span{window: window})
	}
	return slices.Index(o.spans, span{window: window})
}

// attended is the pairs of a query and a key that it attends to.
func (s *sparse) attended(w *Work) (prefill, decode float64) {
	window, chosen := &w.Attention[s.window], &w.Attention[s.chosen]
	return s.hasWindow*window.prefillPairs + s.chosenShare*chosen.prefillPairs, s.hasWindow*window.decodePairs + s.chosenShare*chosen.decodePairs
}

// needed is the work that no kernel avoids.
func (s *sparse) needed(w *Work) (flops, indexFLOPs, bytes float64) {
	window, chosen, whole := &w.Attention[s.window], &w.Attention[s.chosen], &w.Attention[s.whole]
	prefill, decode := s.attended(w)
	keys := s.hasWindow*(window.prefillKeys+window.decodeKeys) + s.chosenShare*(chosen.prefillKeys+chosen.decodeKeys)
	return (prefill + decode) * s.pairFLOPs, (whole.prefillPairs + whole.decodePairs) * s.indexFLOPs,
		keys*s.keyBytes + (whole.prefillKeys+whole.decodeKeys)*s.indexBytes
}

func (s *sparse) time(w *Work, p *Parameters, perByte float64, t *Time) float64 {
	flops, indexFLOPs, bytes := s.needed(w)
	t.count(flops+indexFLOPs, bytes)

	// Each query has its own keys, so a decode of several tokens gathers for each.
	prefill, decode := s.attended(w)
	chosen, whole := &w.Attention[s.chosen], &w.Attention[s.whole]
	prefill += s.EmptySlot * max(0, w.PrefillTokens*s.slots-s.chosenShare*chosen.prefillPairs)
	decode += s.EmptySlot * max(0, (w.Tokens-w.PrefillTokens)*s.slots-s.chosenShare*chosen.decodePairs)
	perPair := s.paddedFLOPs / s.peak
	seconds := t.roofline(decode*perPair/share(p, s.Decode), decode*s.keyBytes*perByte/min(s.Read, 1/p[KVEfficiency]))
	seconds += t.bounded(prefill*perPair/share(p, s.Prefill), true)
	seconds += s.copies.time(w, p, perByte, t)

	perScore := s.indexFLOPs / (s.indexPeak * share(p, s.Index))
	seconds += t.roofline(whole.decodePairs*perScore, whole.decodeKeys*s.indexBytes*perByte/s.IndexRead)
	seconds += t.bounded(whole.prefillKeys*s.indexBytes*perByte/s.IndexRead, false)
	return seconds + t.bounded(whole.prefillPairs*(perScore+s.scoreBytes*s.ScorePasses*perByte), true)
}

func (s *sparse) leastTime(w *Work, bandwidth float64, t *Time) float64 {
	flops, indexFLOPs, bytes := s.needed(w)
	// Some indexers multiply in FP4, at twice the rate of FP8.
	return t.least(flops+indexFLOPs, cmp.Or((flops+indexFLOPs)/(flops/s.peak+indexFLOPs/(2*s.indexPeak)), s.peak), bytes, bandwidth)
}

// A kernelSet describes vLLM's kernels for latent or sparse attention. Efficiencies multiply the parameters.
type kernelSet struct {
	// A layer's fixed time, in usual kernels, besides those of its block.
	Kernels        float64
	PrefillKernels float64 `yaml:"prefill_kernels"` // more in a step with prefill
	IndexKernels   float64 `yaml:"index_kernels"`   // with an indexer
	UnfusedKernels float64 `yaml:"unfused_kernels"` // without torch.compile, which fuses the small ones

	PrefillPasses float64 `yaml:"prefill_passes"` // over a token's queries and outputs
	DecodePasses  float64 `yaml:"decode_passes"`
	HiddenPasses  float64 `yaml:"hidden_passes"` // over its hidden state, which TP does not split
	ScorePasses   float64 `yaml:"score_passes"`  // over the indexer's scores in a prefill

	Prefill, Decode, Index float64 // efficiencies of the arithmetic
	Read                   float64 // and of a decode's reads
	IndexRead              float64 `yaml:"index_read"`
	Narrow                 float64 // of the sparse kernel's arithmetic on a cache of 8 bits, against one of 16
	EmptySlot              float64 `yaml:"empty_slot"`  // the cost of a key that a short context cannot fill, against a real one's
	LeastHeads             float64 `yaml:"least_heads"` // fewer take the sparse kernel as long
}

func kernelsOf(d *Deployment, a arch.Attention) kernelSet {
	name := "block_sparse"
	switch {
	case d.kernels != nil:
		return *d.kernels
	case !a.Sparse():
		name = "mla"
	case a.Latent():
		name = "dsa"
	case a.Compressed():
		name = "compressed"
	}
	return ofFamily(numbers().Modules, name, d.Family)
}

// share is the share of the peak that a kernel reaches, which has a factor on the efficiency of attention.
func share(p *Parameters, factor float64) float64 { return min(1, p[AttentionEfficiency]*factor) }

// paddedHeads is the heads that the sparse kernel works on. On Blackwell vLLM runs FlashInfer's for a latent
// cache of 8 bits or up to 16 heads, and otherwise FlashMLA's, which pads to 128.
func (k *kernelSet) paddedHeads(d *Deployment, a arch.Attention) float64 {
	heads := a.Heads / d.TP
	if d.Family.Name == "blackwell" && a.Latent() && d.KV.Bits > 8 && heads > 16 {
		return float64(max(heads, 128))
	}
	return max(float64(heads), k.LeastHeads)
}

// copies is the small kernels around some layers' attention, which norm, rotate, quantise and lay out its values.
type copies struct {
	prefillBytes, decodeBytes float64 // for each token
	prefillKernels            float64
}

// newCopies takes the values of a token's queries and outputs in one layer. It adds the kernels to the host's.
func (o *Operators) newCopies(d *Deployment, a arch.Attention, k kernelSet, values float64) copies {
	layers, kernels := float64(a.Layers), k.Kernels
	if a.Index.Heads > 0 {
		kernels += k.IndexKernels
	}
	if d.Eager {
		kernels += k.UnfusedKernels
	}
	o.kernels[Attention] += layers * kernels
	o.host.eagerLaunches += layers * max(0, kernels)
	hidden := k.HiddenPasses * float64(d.Model.Hidden)
	return copies{
		prefillBytes:   layers * (k.PrefillPasses*values + hidden) * d.activationBytes(),
		decodeBytes:    layers * (k.DecodePasses*values + hidden) * d.activationBytes(),
		prefillKernels: layers * k.PrefillKernels,
	}
}

func (c *copies) time(w *Work, p *Parameters, perByte float64, t *Time) float64 {
	seconds := t.bounded((w.PrefillTokens*c.prefillBytes+(w.Tokens-w.PrefillTokens)*c.decodeBytes)*perByte, false)
	return seconds + min(1, w.Prefills)*c.prefillKernels*p[KernelTime]
}
