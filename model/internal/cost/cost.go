// Package cost gives a batch its time on one device of a deployment. [New] reduces the deployment
// to operators, one to a file; [Measure] reduces a batch to its sums; and [Operators.Time] joins
// the two under a set of [Parameters].
package cost

import (
	"math"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// A Deployment is what a step's time depends on besides its batch. Package model documents its settings.
type Deployment struct {
	vllm.Server
	Picks  vllm.Picks
	Family Family
	Draft  *arch.Model // nil if nothing drafts on the device

	ActivationBits               int
	Sync, NoHostTime, Text, TopP bool

	kernels *kernelSet // in place of the usual ones for latent and sparse attention
}

// On returns a server with the kernels that it picks, in 16 bits and under async scheduling.
func On(s vllm.Server) *Deployment {
	family, _ := LookupFamily(s.Device.Family) // a valid device has one
	return &Deployment{Server: s, Picks: s.Pick(), Family: family, ActivationBits: 16}
}

// SamePrecision reports whether two deployments store their weights and their cache alike.
func (d *Deployment) SamePrecision(other *Deployment) bool {
	return d.Quantization.Name() == other.Quantization.Name() && d.KV == other.KV
}

// plainPeak is the rate for unquantised values.
func (d *Deployment) plainPeak() float64 {
	return d.Device.BF16TFLOPS * 1e12 * 16 / float64(d.ActivationBits)
}

func (d *Deployment) activationBytes() float64 { return float64(d.ActivationBits) / 8 }

// Operators is what one device does for a token, a key and a step, summed over the layers.
// It holds no parameter, so a fit can reuse it.
type Operators struct {
	bandwidth float64 // bytes a second
	spans     []span  // one for each kind of attention

	dense      dense
	experts    experts
	attention  []attention
	mla        []mla
	sparse     []sparse
	recurrent  recurrent
	allReduce  allReduce
	allToAll   allToAll
	network    network
	draft      draft
	host       host
	kernels    Terms   // how many, of which each takes a fixed time
	quantising float64 // blocks that run more, to quantise their inputs
}

// New reduces a valid deployment to its operators. Ideal ones are for [Operators.LeastTime].
func New(d *Deployment, ideal bool) *Operators {
	o := &Operators{
		bandwidth: d.Device.BandwidthGBs * 1e9, experts: newExperts(d, ideal), recurrent: newRecurrent(d),
		allReduce: newAllReduce(d), allToAll: newAllToAll(d), network: newNetwork(d),
	}
	o.dense = newDense(d, ideal, o.experts.activationBytes)
	o.countKernels(d)
	for _, a := range d.Model.Attention {
		o.spans = append(o.spans, span{a.Window, a.Chunked})
	}
	for kind, a := range d.Model.Attention {
		switch {
		case a.Sparse():
			o.sparse = append(o.sparse, o.newSparse(d, kind, ideal))
		case a.Latent():
			o.mla = append(o.mla, o.newMLA(d, kind, ideal))
		default:
			o.attention = append(o.attention, newAttention(d, kind, ideal))
		}
	}
	o.draft = o.newDraft(d, ideal)
	return o
}

// Time is how long the work takes under the parameters.
func (o *Operators) Time(w *Work, p *Parameters) Time {
	t := o.deviceTime(w, p)
	o.draft.addTime(w, p, &t)
	t.Terms[Host] = o.network.waiting * p[StageStall] * t.Total()
	t.Terms[Host] += o.host.exposedTime(w, p, t.Total())
	t.Terms.Scale(p[Level])
	return t
}

// deviceTime is one pass through the model.
func (o *Operators) deviceTime(w *Work, p *Parameters) (t Time) {
	t.Terms = o.kernels
	t.Terms[Other] += o.quantising * p[Quantisers]
	t.Terms.Scale(p[KernelTime])
	rows := o.host.paddedRows(w)
	perByte := 1 / (o.bandwidth * p[MemoryEfficiency])
	o.dense.time(w, rows, p, perByte, &t)
	pooledTokens, pooledRows := o.pooled(w, rows)
	t.Terms[Experts] += o.experts.time(pooledTokens, pooledRows, p, perByte, &t)

	perCachedByte := 1 / (o.bandwidth * p[KVEfficiency])
	seconds := o.recurrent.time(w, p, perCachedByte, &t)
	for i := range o.attention {
		seconds += o.attention[i].time(w, p, perCachedByte, &t)
	}
	for i := range o.mla {
		seconds += o.mla[i].time(w, p, perCachedByte, &t)
	}
	for i := range o.sparse {
		seconds += o.sparse[i].time(w, p, perCachedByte, &t)
	}
	t.Terms[Attention] += seconds
	t.Terms[Communication] = o.allReduce.time(w, rows, p) + o.allToAll.time(pooledRows) + o.network.time(rows)
	return t
}

// LeastTime is a lower bound: each operator at the datasheet's peak, one after another,
// moving only the weights and the cache that no routing or fusion could avoid.
func (o *Operators) LeastTime(w *Work) (t Time) {
	o.dense.leastTime(w, o.bandwidth, &t)
	t.Terms[Experts] = o.experts.leastTime(w, o.bandwidth, &t)
	seconds := o.recurrent.leastTime(w, o.bandwidth, &t)
	for i := range o.attention {
		seconds += o.attention[i].leastTime(w, o.bandwidth, &t)
	}
	for i := range o.mla {
		seconds += o.mla[i].leastTime(w, o.bandwidth, &t)
	}
	for i := range o.sparse {
		seconds += o.sparse[i].leastTime(w, o.bandwidth, &t)
	}
	t.Terms[Attention], t.Terms[Communication] = seconds, o.allReduce.leastTime(w)
	o.draft.addTime(w, nil, &t)
	return t
}

// The terms of a step: the classes of kernel, in the order of model.Class, and the host's exposed time.
const (
	GEMM = iota
	Experts
	Attention
	Head
	Communication
	Other
	Host
)

// Terms has a value for each term.
type Terms [Host + 1]float64

// Scale multiplies each term.
func (t *Terms) Scale(factor float64) {
	for i := range t {
		t[i] *= factor
	}
}

// A Time is a step's seconds by term, with the work behind them.
type Time struct {
	Terms Terms

	FLOPs, Bytes              float64 // that the step needs, without padding or rereads
	ComputeBound, MemoryBound float64 // seconds in the operators that each bounds
}

// Total is the sum of the terms.
func (t *Time) Total() float64 {
	s := &t.Terms
	return s[GEMM] + s[Experts] + s[Attention] + s[Head] + s[Communication] + s[Other] + s[Host]
}

// count records an operator's work.
func (t *Time) count(flops, bytes float64) {
	t.FLOPs += flops
	t.Bytes += bytes
}

// bounded records what bounds an operator, and returns its seconds.
func (t *Time) bounded(seconds float64, byCompute bool) float64 {
	if byCompute {
		t.ComputeBound += seconds
	} else {
		t.MemoryBound += seconds
	}
	return seconds
}

// roofline is the time of an operator that computes and moves data at once.
func (t *Time) roofline(compute, memory float64) float64 {
	return t.bounded(overlap(compute, memory), compute > memory)
}

// least is the time of an operator that reaches the peak of whichever bounds it.
func (t *Time) least(flops, peak, bytes, bandwidth float64) float64 {
	t.count(flops, bytes)
	compute, memory := flops/peak, bytes/bandwidth
	return t.bounded(max(compute, memory), compute > memory)
}

// overlap is the time of two activities that run at once. Where they are about as long,
// neither hides the other fully.
func overlap(a, b float64) float64 {
	a, b = a*a, b*b
	return math.Sqrt(math.Sqrt(a*a + b*b))
}

// roundUp rounds n to a multiple of a power of two.
func roundUp(n, multiple int) float64 { return float64((n + multiple - 1) &^ (multiple - 1)) }

// draft is the drafter of speculative decoding. After the model it runs over the step's
// tokens, and then once on one token of each request for every further token that it drafts.
type draft struct {
	operators *Operators // nil if nothing drafts on the device
	first     int        // the place of its first span in a Work
	tokens    int
}

func (o *Operators) newDraft(d *Deployment, ideal bool) draft {
	if d.Draft == nil {
		return draft{}
	}
	own := *d
	own.Model, own.Quantization, own.Draft, own.PP = d.Draft, d.Draft.Quantization, nil, 1
	drafter := draft{operators: New(&own, ideal), first: len(o.spans), tokens: d.Drafted}
	drafter.operators.kernels[Other] += numbers().Blocks.Drafter.Other
	o.spans = append(o.spans, drafter.operators.spans...)
	return drafter
}

// passes returns the work of the drafter's first pass, and of each later one, which points into the buffer.
func (d *draft) passes(w *Work, buffer *Buffer) (first, later Work) {
	first = *w
	first.Sampled, first.Attention = w.Requests, w.Attention[d.first:]
	later = Work{Requests: w.Requests, Tokens: w.Requests, Sampled: w.Requests, Context: w.Context + w.Tokens, Attention: buffer[:0]}
	for i, s := range d.operators.spans {
		keys := first.Attention[i].prefillKeys + first.Attention[i].decodeKeys
		if s.window > 0 {
			keys = min(keys, w.Requests*float64(s.window))
		}
		later.Attention = append(later.Attention, attentionWork{decodePairs: keys, decodeKeys: keys})
	}
	return first, later
}

// addTime adds the drafter's time to t, or its least time if p is nil.
func (d *draft) addTime(w *Work, p *Parameters, t *Time) {
	if d.operators == nil {
		return
	}
	var buffer Buffer
	first, later := d.passes(w, &buffer)
	if p == nil {
		t.add(d.operators.LeastTime(&first), 1)
		t.add(d.operators.LeastTime(&later), float64(d.tokens-1))
		return
	}
	t.add(d.operators.deviceTime(&first, p), 1)
	t.add(d.operators.deviceTime(&later, p), float64(d.tokens-1))
}

func (t *Time) add(other Time, times float64) {
	for i, seconds := range other.Terms {
		t.Terms[i] += times * seconds
	}
	t.ComputeBound += times * other.ComputeBound
	t.MemoryBound += times * other.MemoryBound
	t.count(times*other.FLOPs, times*other.Bytes)
}
