package arch

import (
	"stepcheck/model/document"
)

// A KVFormat is a way to store keys and values.
type KVFormat struct {
	Name string // empty for a plain type, which Bits describes
	Bits int    // of a value, about

	exactBits float64 // with its share of scales; 0 for Bits
	headBytes float64 // of scales and norms, for each token and KV head
	ropeBits  float64 // of the rotated part of a latent vector, if the format keeps it wider
}

// ParseKVFormat reads a bit width, or vLLM's name for a cache's type.
func ParseKVFormat(name string) (KVFormat, error) {
	f, ok := kvFormats[name]
	if !ok {
		return f, document.Unknown("KV format", name, []string{"16", "8", "4", "fp8", "fp8_ds_mla", "nvfp4", "auto"})
	}
	if f != (KVFormat{Bits: f.Bits}) {
		f.Name = name
	}
	return f, nil
}

// CachedValues is the number of values that one of tp devices caches for a token in one layer.
// A KV head is never split, and every device holds the whole of a latent or compressed vector.
func (a Attention) CachedValues(tp int) int {
	switch {
	case a.Latent():
		return a.KVRank + a.RopeDim
	case a.Compressed():
		return a.KeyDim
	}
	return share(a.KVHeads, tp) * (a.KeyDim + a.ValueDim)
}

// KeyBytes is the size of one key with its value, in one layer on one of tp devices.
func (a Attention) KeyBytes(tp int, f KVFormat) float64 {
	values, rope, bits := float64(a.CachedValues(tp)), float64(a.RopeDim), float64(f.Bits)
	if f.exactBits > 0 {
		bits = f.exactBits
	} else if f == (KVFormat{Bits: 4}) { // no such cache does without scales
		bits = nvfp4.Bits
	}
	switch {
	case a.Compressed() && f.Bits == 8: // the rotated part stays in 16 bits, and the rest has 8 bytes of scales
		return values + rope + 8
	case a.Latent() && f.ropeBits > 0:
		return ((values-rope)*bits + rope*f.ropeBits) / 8
	case a.OneVector():
		return values*bits/8 + f.headBytes
	}
	return values*bits/8 + float64(share(a.KVHeads, tp))*f.headBytes
}

// KeyBytes is the size of one of the indexer's own keys: 16-bit values where it chooses blocks, else FP8 and a scale.
func (x Indexer) KeyBytes() float64 {
	switch {
	case x.Heads == 0:
		return 0
	case x.Block > 0:
		return float64(2 * x.Dim)
	}
	return float64(x.Dim + 4)
}

// SummaryBytes is what a token adds to one layer's cache besides its own key and value:
// its share of the compressed vectors and of the indexer's keys. No window frees them.
func (a Attention) SummaryBytes(f KVFormat) float64 {
	if a.Borrowed {
		return 0
	}
	bytes := a.Index.KeyBytes() / float64(max(1, a.Index.Pool))
	if a.Compression > 0 {
		bytes += a.KeyBytes(1, f) / float64(a.Compression)
	}
	return bytes
}

// TokenBytes is what a token takes in all the layers on one of tp devices, while it is inside their window.
func (a Attention) TokenBytes(tp int, f KVFormat) float64 {
	return float64(a.Layers) * (a.KeyBytes(tp, f) + a.SummaryBytes(f))
}

// CompressorBytes is a request's state in all the layers' compressors: in 32 bits, a value and a
// gate for each token that waits to be pooled.
func (a Attention) CompressorBytes() float64 {
	if a.Borrowed {
		return 0
	}
	overlap := a.overlap()
	return float64(a.Layers * overlap * a.Compression * 2 * overlap * (a.KeyDim + a.Index.Dim) * 4)
}

// overlap is how many compressed vectors a token goes into. Those of four tokens, which an indexer chooses from, overlap.
func (a Attention) overlap() int {
	if a.Index.TopK > 0 && a.Compression > 2 {
		return 2
	}
	return 1
}

// RequestBytes is one state of a request in all the layers, on one of tp devices.
// The convolution keeps an input more for each drafted token.
func (r Recurrent) RequestBytes(tp, activationBits, drafted int) float64 {
	convolution := r.Channels(tp) * (r.Kernel - 1 + drafted) * activationBits / 8
	return float64(r.Layers) * float64(r.StateValues(tp)*r.StateBytes+convolution)
}
