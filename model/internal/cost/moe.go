package cost

import (
	"math"

	"stepcheck/model/internal/arch"
)

// experts is the routed experts of the MoE layers.
type experts struct {
	gemm                 // for a row's top-k experts, with the bytes of all that the device holds
	held         float64 // experts on the device, in one layer; 0 in a dense model
	logMiss      float64 // of the chance that a token skips an expert
	leastShare   float64 // of the held experts that a step reads
	rowsPerToken float64 // engines that send their tokens here
	width        float64 // of an expert's slice on the device
	layers       float64
	even         bool    // the tokens are dealt out to the experts in turn, as in some timings of kernels
	skew         float64 // of the routing, against the usual
	busiestLoad  float64 // its rows over the mean
	busiest      float64 // the busiest device's distance from the mean, in standard deviations
}

func newExperts(d *Deployment, ideal bool) experts {
	e, q, act := d.Model.Experts, &d.Quantization, d.activationBytes()
	if e.Layers == 0 {
		return experts{}
	}
	x := experts{
		gemm: newGEMM(d, q.Main(arch.RoleExpert), true, ideal), layers: float64(e.Layers),
		leastShare: float64(e.TopK) / float64(e.Count), rowsPerToken: float64(d.DP), skew: 1,
	}
	if e.Balanced {
		x.skew = numbers().BalancedSkew
	}
	x.logMiss = math.Log1p(-x.leastShare)
	for _, matrix := range d.Model.Matrices(d.Split) {
		if matrix.Role == arch.RoleExpert {
			x.held, x.width = float64(matrix.Copies), float64(matrix.In) // the last matrix leads down from it
			x.add(matrix, 1, float64(e.TopK*matrix.Copies)/float64(e.Count), q.Bytes(arch.RoleExpert, act), act)
		}
	}
	if d.ExpertParallel {
		x.busiest = 0.5 * math.Log2(float64(d.TP*d.DP)) // the expected maximum of normal draws, within 12% up to 16
	}
	x.busiestLoad = 1 + x.busiest*numbers().ExpertLoadDeviation/math.Sqrt(x.held)
	return x
}

// shareRead is the share of the experts that some row visits. Rows favour the same experts, so they count as
// fewer independent draws; and the experts' popularity follows a gamma distribution, whose variance is the skew.
// One row visits exactly its top-k.
func (x *experts) shareRead(rows float64, p *Parameters) float64 {
	if x.even {
		return min(1, rows*x.leastShare)
	}
	draws := math.Exp(p[RoutingSpread] * math.Log(rows))
	skew := x.skew * p[RoutingSkew]
	return 1 - math.Exp(-math.Log1p(draws*math.Expm1(-skew*x.logMiss))/skew)
}

func (x *experts) time(tokens, rows float64, p *Parameters, perByte float64, t *Time) float64 {
	if x.held == 0 {
		return 0
	}
	tokens, rows = tokens*x.rowsPerToken, rows*x.rowsPerToken
	read := x.shareRead(rows, p) // a CUDA graph's padding is routed too
	if x.busiest > 0 {           // the step waits for the device with the most to do
		read = min(1, read+x.busiest*math.Sqrt(read*(1-read)/x.held))
	}
	t.count(tokens*x.flops, read*x.weightBytes+tokens*x.activationBytes)
	padding := read / x.leastShare * p[ExpertPadding] // each expert that is read fills up its last tile
	thin := 1 + p[ExpertRamp]/x.width                 // a tile starts and ends slowly, which shows on a thin slice
	compute := (rows*x.busiestLoad + padding) * x.flops * x.slowdown * thin / (x.peak * p[ExpertEfficiency])
	memory := (read*x.weightBytes + rows*x.activationBytes) * perByte / p[ExpertMemoryEfficiency]
	t.Terms[Other] += x.layers * (p[ExpertKernels] - 2) * p[KernelTime] // all but the two products
	// Experts differ in their rows, so some wait for memory while others compute: a softer knee.
	return t.bounded(math.Sqrt(compute*compute+memory*memory), compute > memory) + 2*x.layers*p[KernelTime]
}

func (x *experts) leastTime(w *Work, bandwidth float64, t *Time) float64 {
	if x.held == 0 {
		return 0
	}
	return t.least(w.Tokens*x.flops, x.peak, x.leastShare*x.weightBytes, bandwidth)
}
