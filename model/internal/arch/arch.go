// Package arch describes a language model's shapes. It reads them from a Hugging Face
// config or the catalogue, and derives the matrices and the cache that each device holds.
package arch

import (
	"cmp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

// A Model is a decoder, as groups of like layers. It is not changed once read.
type Model struct {
	Layers, Hidden, Vocab int
	MaxLength             int  // of a request, in tokens; 0 if unknown
	TiedHead              bool // the head is the embedding table
	Streams               int  // copies of the hidden state that hyper-connections mix; 0 without them

	// WideQKNorm is a norm over all of a layer's query and key heads, whose sums cross the devices.
	WideQKNorm bool
	Sinks      bool // each attention head has a learned sink, which FlashAttention 2 lacks

	Attention []Attention
	Recurrent Recurrent
	MLP       MLP
	Experts   Experts
	Linears   []Linear
	Vision    Vision

	// Vectors counts the parameters outside the matrices and the embedding table:
	// norms, biases, convolutions and learned positions.
	Vectors int64

	HasMTP       bool // the checkpoint has a head for multi-token prediction, which is not counted above
	RemoteCode   bool // the checkpoint brings code of its own, which vLLM has to be told to trust
	DraftVocab   int  // tokens that an EAGLE head chooses from, if this is one and they are not all
	Quantization Quantization
	Caveats      human.Notes // features that are modelled only roughly, or not at all
}

// Vision is an image encoder, which takes memory but no part in a step of text.
type Vision struct {
	Parameters  int64
	WholeTokens int // of the largest image or video, if its prefill cannot be cut into chunks
}

// Attention is a group of like attention layers.
type Attention struct {
	Layers           int
	Heads, KVHeads   int
	KeyDim, ValueDim int  // of one head
	Window           int  // a token sees at most this many keys; 0 if it sees all
	Chunked          bool // Window is a fixed chunk, not a sliding one
	Gated            bool // a further projection yields an output gate
	KeysAreValues    bool // one projection serves both
	Borrowed         bool // the layers read an earlier layer's cache, or its compressed vectors, and add nothing to it

	// Latent attention (MLA) caches one vector of KVRank+RopeDim values a token.
	KVRank, QueryRank, RopeDim int

	// Compressed attention (DeepSeek-V4) has one vector that is key and value to all heads. A token sees those
	// of its window, and one for every Compression tokens before it. Its output projection is of low rank, in groups.
	Compression, OutputGroups, OutputRank int

	Index Indexer
}

// An Indexer scores the cached tokens for each query, so that attention reads only the best.
type Indexer struct {
	TopK       int // keys that a query attends to; 0 if there is no indexer
	Heads, Dim int // 0 in layers that reuse an earlier layer's choice
	Pool       int // tokens that share one of its keys
	Block      int // keys are chosen in blocks of this many, for each KV head; 0 if one by one
}

// Recurrent is the linear-attention or Mamba layers, whose state does not grow with the context.
type Recurrent struct {
	Layers     int
	Heads      int
	HeadDim    int
	StateDim   int // a head's state is HeadDim x StateDim
	Groups     int // heads share this many key and query vectors of StateDim values
	Gates      int // scalars a head and token
	Kernel     int // width of the short convolution
	StateBytes int // of one value

	// Kimi's delta attention decays each channel by its own rate, which a projection of low rank yields.
	DecayRank int
	GateRank  int // of the output gate's projection; 0 if it is of full rank
}

// MLP is the dense feed-forward layers.
type MLP struct {
	Layers int
	Widths []Width
	Gated  bool // three matrices, not two
}

// A Width is that of some MLP layers.
type Width struct{ Layers, Width int }

// Experts is the mixture-of-experts layers.
type Experts struct {
	Layers      int
	Count, TopK int
	Width       int
	Hidden      int   // what a routed expert reads and writes: the model's hidden size, or a smaller latent one
	Biases      int64 // of one routed expert
	SharedWidth int   // of the experts that every token visits, together
	Gated       bool
	Balanced    bool // the router has a bias that training tuned to even out the experts' load
}

// A Linear is a matrix that stands alone, in place of a block or before a drafter's layer.
type Linear struct{ Layers, In, Out int }

// Latent reports whether the layers use multi-head latent attention.
func (a Attention) Latent() bool { return a.KVRank > 0 }

// Compressed reports whether the layers use compressed attention, even if only over their window.
func (a Attention) Compressed() bool { return a.OutputRank > 0 }

// Sparse reports whether a token attends to a chosen or compressed part of its context.
func (a Attention) Sparse() bool { return a.Index.TopK > 0 || a.Compressed() }

// OneVector reports whether the layers cache one vector for all their heads, which TP cannot split.
func (a Attention) OneVector() bool { return a.Latent() || a.Compressed() }

// Has reports whether some of the model's attention is of a kind, such as [Attention.Sparse].
func (m *Model) Has(kind func(Attention) bool) bool { return slices.ContainsFunc(m.Attention, kind) }

// Channels is the width of the convolution on one of tp devices.
func (r Recurrent) Channels(tp int) int {
	return share(r.Heads, tp)*r.HeadDim + 2*share(r.Groups, tp)*r.StateDim
}

// StateValues is the size of a request's state in one layer on one of tp devices.
func (r Recurrent) StateValues(tp int) int { return share(r.Heads, tp) * r.HeadDim * r.StateDim }

// share is the most that one of n devices gets of total.
func share(total, n int) int { return (total + n - 1) / n }

// Blocks counts the attention, recurrent and feed-forward blocks. Each ends in an all-reduce.
func (m *Model) Blocks() int {
	return m.Recurrent.Layers + m.MLP.Layers + m.Experts.Layers + lo.SumBy(m.Attention, func(a Attention) int { return a.Layers })
}

// MTP returns the head for multi-token prediction: a projection that joins a token's embedding to the hidden
// state, and one layer with the model's attention over the whole context and its MLP or experts.
// It uses the model's own embedding table and head.
func (m *Model) MTP() *Model {
	head := &Model{Layers: 1, Hidden: m.Hidden, Vocab: m.Vocab, TiedHead: true, Streams: m.Streams, Quantization: m.Quantization}
	head.Linears = []Linear{{1, 2 * m.Hidden, m.Hidden}}
	if len(m.Attention) > 0 {
		a := m.Attention[0]
		if a.Compressed() { // it sees only its window
			a.Compression, a.Index = 0, Indexer{}
		} else {
			a = slices.MaxFunc(m.Attention, func(a, b Attention) int { return cmp.Compare(a.Index.Heads, b.Index.Heads) })
		}
		a.Layers, a.Borrowed = 1, false
		head.Attention = []Attention{a}
	}
	if m.Experts.Layers > 0 {
		head.Experts = m.Experts
		head.Experts.Layers = 1
	} else {
		head.MLP = MLP{Layers: 1, Widths: []Width{{1, m.WidestMLP()}}, Gated: m.MLP.Gated}
	}
	return head
}

// WidestMLP is the largest width of a dense feed-forward layer, or 0.
func (m *Model) WidestMLP() int {
	return lo.MaxBy(m.MLP.Widths, func(a, b Width) bool { return a.Width > b.Width }).Width
}

// EAGLE returns an EAGLE head that reads the hidden states of some of the model's layers. config is the head's
// own. Without one it is as most published heads are: one unquantised Llama layer of the model's width.
func (m *Model) EAGLE(config *Model, layersRead, usualVocab int) *Model {
	head := Model{Layers: 1, Hidden: m.Hidden, DraftVocab: min(m.Vocab, usualVocab)}
	if config != nil {
		head = *config
	} else {
		a := Attention{Layers: 1, Heads: 64, KVHeads: 8, KeyDim: 128, ValueDim: 128}
		if len(m.Attention) > 0 && !m.Attention[0].OneVector() {
			own := m.Attention[0]
			a.Heads, a.KVHeads, a.KeyDim, a.ValueDim = own.Heads, own.KVHeads, own.KeyDim, own.KeyDim
		}
		head.Attention = []Attention{a}
		head.MLP = MLP{Layers: 1, Widths: []Width{{1, max(m.WidestMLP(), 3*m.Hidden)}}, Gated: true}
	}
	head.Vocab, head.TiedHead = cmp.Or(head.DraftVocab, m.Vocab), true
	head.Linears = []Linear{{1, (layersRead + 1) * m.Hidden, head.Hidden}}
	return &head
}

var kvFormats = map[string]KVFormat{
	"32": {Bits: 32}, "float32": {Bits: 32},
	"16": {Bits: 16}, "bf16": {Bits: 16}, "fp16": {Bits: 16}, "bfloat16": {Bits: 16}, "float16": {Bits: 16},
	"8": {Bits: 8}, "fp8": {Bits: 8}, "fp8_e4m3": {Bits: 8}, "fp8_e5m2": {Bits: 8}, "fp8_inc": {Bits: 8}, "int8": {Bits: 8},
	"4": {Bits: 4}, "fp4": {Bits: 4}, "int4": {Bits: 4},

	"fp8_ds_mla":          {Bits: 8, exactBits: 8.25, ropeBits: 16},
	"nvfp4_ds_mla":        {Bits: 4, exactBits: 4.5, ropeBits: 8},
	"nvfp4":               {Bits: 4, exactBits: 4.5},
	"nvfp4_4over6":        {Bits: 4, exactBits: 4.5},
	"ultraquant_4bit":     {Bits: 4, exactBits: 4.25},
	"fp8_per_token_head":  {Bits: 8, headBytes: 8},
	"int8_per_token_head": {Bits: 8, headBytes: 8},
	"int4_per_token_head": {Bits: 4, headBytes: 8},
	"turboquant_k8v4":     {Bits: 6, headBytes: 4},
	"turboquant_4bit_nc":  {Bits: 4, headBytes: 6},
	"turboquant_k3v4_nc":  {Bits: 4, exactBits: 3.5, headBytes: 6},
	"turboquant_3bit_nc":  {Bits: 3, headBytes: 6},
}
