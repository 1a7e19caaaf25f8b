package cost

import (
	"cmp"

	"stepcheck/model/internal/arch"
)

// dense is the matrices that every token visits, the head, and the elementwise work between them.
type dense struct {
	gemms            []gemm // one for each format
	head             gemm
	elementwiseBytes float64 // for each token
	streamBytes      float64 // likewise, of hyper-connections, which mix copies of the hidden state around each block
	samplerBytes     float64 // for each sampled row
}

// A gemm is the weight matrices that share a format.
type gemm struct {
	flops, activationBytes float64 // for each row
	weightBytes            float64
	depth                  float64   // the matrices' inner dimensions, summed
	idleTiles              float64   // that the last wave of each multiplication leaves empty
	peak                   float64   // FLOP/s
	efficiency             Parameter // of that peak
	slowdown               float64   // of this format, against the efficiency
	bits                   float64   // of a quantised weight, which kernels are slower to read; else 0
	weightOnly             bool      // the kernel expands the weights as it goes
	tile                   int       // the most rows that the kernel works on at once
}

// newDense takes the bytes that a token's routed experts read and write, which elementwise kernels pass over too.
func newDense(d *Deployment, ideal bool, expertActivations float64) dense {
	m, q, act := d.Model, &d.Quantization, d.activationBytes()
	o := dense{head: newGEMM(d, q.Main(arch.RoleHead), false, ideal)}
	matrices, activations := m.Matrices(d.Split), expertActivations
	for _, format := range q.Formats() {
		g := newGEMM(d, format, false, ideal)
		for _, matrix := range matrices {
			if matrix.Role != arch.RoleHead && matrix.Role != arch.RoleExpert {
				g.add(matrix, q.ShareIn(format, matrix.Role), 1, format.Bytes(act), act)
			}
		}
		if g.flops > 0 {
			o.gemms = append(o.gemms, g)
			activations += g.activationBytes
		}
	}
	o.head.add(m.Head(d.Split), 1, 1, q.Bytes(arch.RoleHead, act), act)
	passes, hidden := numbers().Passes, float64(m.Blocks()*m.Hidden)*act // whatever the TP size
	o.elementwiseBytes, o.streamBytes = passes.Hidden*hidden+passes.Activations*activations, passes.Streams*float64(m.Streams)*hidden
	switch {
	case d.TopP && d.Release > 0 && d.Release < 16:
		passes.Sampler += passes.SortingTopP
	case d.TopP:
		passes.Sampler += passes.TopP
	}
	o.samplerBytes = passes.Sampler * 4 * float64(m.Vocab)
	return o
}

// narrowPeak is the rate of the unit of 8 or 4 bits that multiplies by a format's weights, or 0 if they are expanded.
func (d *Deployment) narrowPeak(format arch.Format, ofExperts bool) float64 {
	arithmetic := format.Arithmetic
	if ofExperts && format.Name == "mxfp4" && d.Family.NativeMXFP4 {
		arithmetic = arch.Float8
	}
	if arithmetic == arch.Float4 && d.Picks.WeightOnly {
		return 0
	}
	return d.peak(arithmetic)
}

// peak is 0 unless the device has a unit for the arithmetic that is faster than the 16-bit one.
func (d *Deployment) peak(arithmetic arch.Arithmetic) float64 {
	rate := [...]float64{arch.Float8: d.Device.FP8TFLOPS, arch.Int8: d.Device.INT8TOPS, arch.Float4: d.Device.FP4TFLOPS}[arithmetic]
	if rate <= d.Device.BF16TFLOPS {
		return 0
	}
	return rate * 1e12
}

// PeakFLOPS is the datasheet rate of the device's fastest unit that can multiply by weights in a format.
func (d *Deployment) PeakFLOPS(format arch.Format) float64 {
	if format.Name == "mxfp4" { // some kernels quantise its activations too
		format.Arithmetic = arch.Float4
	}
	return cmp.Or(d.peak(format.Arithmetic), d.plainPeak())
}

// newGEMM returns an empty group of matrices in a format.
func newGEMM(d *Deployment, format arch.Format, ofExperts, ideal bool) gemm {
	g := gemm{
		peak: d.plainPeak(), efficiency: GEMMEfficiency, slowdown: 1, bits: format.Bits,
		tile: cmp.Or(d.Family.Tile, 128), idleTiles: d.Family.IdleTiles,
	}
	switch narrow := d.narrowPeak(format, ofExperts); {
	case ideal:
		g.peak = max(narrow, d.PeakFLOPS(format))
	case narrow == 0:
		g.weightOnly = format != arch.Format{}
	case format.Arithmetic == arch.Float4:
		g.peak, g.efficiency = narrow, NarrowEfficiency
		g.slowdown = numbers().FP4Slowdown * max(1, narrow/(4e12*d.Device.BF16TFLOPS))
	default:
		g.peak, g.efficiency, g.tile = narrow, NarrowEfficiency, cmp.Or(d.Family.FP8Tile, g.tile)
	}
	return g
}

// add adds a share of a matrix, of which a row visits some copies.
func (g *gemm) add(m arch.Matrix, share, visits, weightBytes, activationBytes float64) {
	passes := share * visits * float64(m.Layers)
	g.flops += passes * 2 * float64(m.In) * float64(m.Out)
	g.activationBytes += passes * float64(m.In+m.Out) * activationBytes
	g.depth += passes * float64(m.In)
	g.weightBytes += share * float64(m.Size()) * weightBytes
}

func (o *dense) time(w *Work, rows float64, p *Parameters, perByte float64, t *Time) {
	for i := range o.gemms {
		t.Terms[GEMM] += o.gemms[i].time(w.Tokens, rows, p, perByte, t)
	}
	t.Terms[Head] += o.head.time(w.Sampled, w.Sampled, p, perByte, t)
	t.Terms[Other] += t.bounded((rows*(o.elementwiseBytes/p[ElementwiseEfficiency]+o.streamBytes)+w.Sampled*o.samplerBytes)*perByte, false)
	t.Bytes += w.Tokens*(o.elementwiseBytes+o.streamBytes) + w.Sampled*o.samplerBytes
}

func (o *dense) leastTime(w *Work, bandwidth float64, t *Time) {
	for i := range o.gemms {
		g := &o.gemms[i]
		t.Terms[GEMM] += t.least(w.Tokens*g.flops, g.peak, g.weightBytes, bandwidth)
	}
	t.Terms[Head] = t.least(w.Sampled*o.head.flops, o.head.peak, o.head.weightBytes, bandwidth)
}

func (g *gemm) time(tokens, rows float64, p *Parameters, perByte float64, t *Time) float64 {
	t.count(tokens*g.flops, g.weightBytes+tokens*g.activationBytes)
	idle := g.idleTiles * 2 * g.depth * 128 * min(rows, 128)
	weights := g.weightBytes
	if g.weightOnly { // such kernels are made for few rows, and read the weights again for each further tile of them
		weights *= max(1, rows/p[WeightOnlyRows])
	}
	if g.bits > 0 {
		weights /= p[PackedEfficiency]
	}
	compute := (tiledRows(rows, g.tile)*g.flops + idle) * g.slowdown / (g.peak * p[g.efficiency])
	return t.roofline(compute, (weights+rows*g.activationBytes)*perByte)
}

// tiledRows is the rows that a kernel computes: libraries have smaller tiles for few rows.
func tiledRows(rows float64, tile int) float64 {
	n := int(rows)
	for tile > 16 && n <= tile/2 {
		tile /= 2
	}
	return roundUp(n, tile)
}
