package cost

import (
	"slices"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// A Timing is the measured time of one kernel. It has the sizes of its kind.
type Timing struct {
	Of      Owner // OfGEMM, OfAttention, OfExperts or OfLink
	Seconds float64
	Format  string // of the weights or the cache; "fp8_block" has a scale for each block
	Kernel  string // as in [vllm.Picks], if it is known
	Release string // of the code that was timed
	Eager   bool   // the host launched it

	Tokens  int // a product's rows, an all-reduce's values, or the new tokens of each request
	In, Out int // a product's other sizes; the hidden size, and an expert's width

	Requests, Context, Heads, KVHeads, HeadDim, Window int

	Experts, TopK, EP int
	Routing           string // names the experts' popularity
	Even              bool   // the tokens were dealt out to the experts in turn
	TP                int
}

// Alone returns a timed kernel as a deployment on a device, with its time under any parameters.
func Alone(device vllm.Device, k Timing) (*Deployment, func(*Parameters) Time, error) {
	m := &arch.Model{Hidden: k.In}
	s := vllm.Server{Model: m, Device: device, Split: arch.Split{TP: max(1, k.TP), DP: 1}, PP: 1, KV: arch.KVFormat{Bits: 16}, Eager: true}
	var format arch.Format
	var err error
	batch := []request{{Tokens: k.Tokens}}
	switch k.Of {
	case OfAttention:
		m.Attention = []arch.Attention{{Layers: 1, Heads: k.Heads, KVHeads: k.KVHeads, KeyDim: k.HeadDim, ValueDim: k.HeadDim, Window: k.Window}}
		batch = slices.Repeat([]request{{k.Context, k.Tokens, k.Tokens == 1}}, k.Requests)
		s.KV, err = arch.ParseKVFormat(k.Format)
	case OfExperts:
		m.Experts = arch.Experts{Layers: 1, Count: k.Experts, TopK: k.TopK, Hidden: k.In, Width: k.Out / s.TP, Gated: true}
		s.TP, s.ExpertParallel = max(1, k.EP), k.EP > 1
		format, err = arch.ParseFormat(k.Format)
	case OfLink:
		m.Hidden, m.MLP.Layers = 1, 1
	default:
		m.MLP.Layers = 1
		format, err = arch.ParseFormat(k.Format)
	}
	if err != nil {
		return nil, nil, err
	}
	s.Quantization = m.Quantize(format)
	s.Quantization.Blocks = k.Format == "fp8_per_block"
	d := On(s)
	d.NoHostTime = true
	if k.Kernel != "" {
		d.Picks.Attention, d.Picks.Experts = k.Kernel, k.Kernel
	}
	return d, k.time(d, format, batch), nil
}

func (k Timing) time(d *Deployment, format arch.Format, batch []request) func(*Parameters) Time {
	o := New(d, false)
	w := Measure(o, batch, new(Buffer))
	o.experts.even = k.Even
	product := newGEMM(d, format, false, false)
	product.add(arch.Matrix{Layers: 1, Copies: 1, In: k.In, Out: k.Out}, 1, 1, format.Bytes(2), 2)
	quantisers := d.quantising(arch.RoleMLP)
	return func(p *Parameters) (t Time) {
		perByte := 1 / (o.bandwidth * p[MemoryEfficiency])
		switch k.Of {
		case OfAttention:
			t.Terms[Attention] = o.attention[0].time(&w, p, 1/(o.bandwidth*p[KVEfficiency]), &t) + o.kernels[Attention]*p[KernelTime]
			t.Terms[Other] = p[KernelTime] // the cache write
		case OfExperts:
			t.Terms[Experts] = o.experts.time(w.Tokens, w.Tokens, p, perByte, &t)
		case OfLink:
			t.Terms[Communication] = o.allReduce.time(&w, w.Tokens, p)
		default: // with the quantiser, which reads the input in 16 bits and writes it in 8
			t.Terms[GEMM] = product.time(w.Tokens, w.Tokens, p, perByte, &t) + (1+quantisers)*p[KernelTime]
			t.Terms[Other] = quantisers * 3 * w.Tokens * float64(k.In) * perByte
		}
		return t
	}
}
