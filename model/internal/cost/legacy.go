package cost

import (
	"cmp"
	"math"
	"slices"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// Calibrations of forms 1 and 2 keep no steps, so they cannot be fitted anew. On their own deployment they
// get the formulas that they were fitted to, by settings that turn off each effect that was added since.

// RetiredNames are the parameters that only stored calibrations have. The first three are factors on the experts' efficiency, by format.
func RetiredNames() []string {
	return []string{"narrow_expert_efficiency", "block_expert_efficiency", "expanded_expert_efficiency", "exposed_share"}
}

// Legacy returns the operators and the parameters of an old calibration, which has the stored values.
func Legacy(d Deployment, first bool, stored map[string]float64) (*Operators, Parameters) {
	p := d.Defaults()
	for known := range NumParameters {
		p[known] = cmp.Or(stored[known.String()], p[known])
	}
	p[WeightOnlyRows], p[ExpertMemoryEfficiency], p[ExpertLaunches], p[Level] = math.Inf(1), 1, 15, 1
	p[AttentionRamp], p[StageStall], p[FrontEndRequestTime] = 0, 0, 0
	devices, blackwell := d.Device.InNode(d.TP), d.Family.Name == "blackwell"
	d.Picks, d.TopP = vllm.Picks{FusedNorm: blackwell, OneShotBytes: 1.5e6 / float64(devices-1), AllToAll: d.Picks.AllToAll, Graphs: d.Picks.Graphs}, false
	narrow, block, expanded := stored[RetiredNames()[0]], stored[RetiredNames()[1]], stored[RetiredNames()[2]]
	if first {
		m := *d.Model
		m.WideQKNorm = false
		d.Model, d.Quantization.Blocks, d.Family.NativeMXFP4 = &m, false, false
		d.Release, d.GraphTokens = 1, min(512, d.Picks.Graphs.Limit(false))
		d.Picks.Graphs = d.Pick().Graphs
		d.kernels = &kernelSet{Prefill: 1, Decode: 1, Read: 1}
		p[PackedEfficiency], p[ElementwiseEfficiency], p[RoutingSkew] = 1, 1, 1e-12
		p[UnevenContexts], p[ExpertPadding], p[LinkRamp], p[NarrowKVRows] = 0, 0, 0, 0
		narrow, expanded = 0.7, 1/1.1
		devices = max(devices, d.TP*d.DP*min(1, m.Experts.Layers))
	}
	if d.Picks.AllToAll == vllm.OneSided {
		d.Picks.AllToAll = vllm.AllGather
	}
	d.legacyLink(&p, devices, first)
	format := d.Quantization.Main(arch.RoleExpert)
	p[ExpertEfficiency] *= cmp.Or(map[string]float64{"16-bit": 1, "weight-only": expanded, "block fp8": block}[d.formatName(format, true)], narrow, 1)
	p[ExpertKernels], p[ExpertRamp], p[Quantisers] = 7, 0, 2
	if d.Quantization.Blocks {
		p[Quantisers] = 4
	}
	if !first && blackwell && d.Model.Experts.SharedWidth == 0 && (format.Name == "mxfp4" || format.Arithmetic == arch.Float4) {
		p[ExpertKernels] = 5
	}

	o := New(&d, false)
	o.host.stages, o.host.exposed = 1, true
	for i := range o.dense.gemms {
		g := &o.dense.gemms[i]
		if g.weightOnly {
			g.slowdown = 1.1
		}
		if g.bits >= 8 {
			g.bits = 0
		}
	}
	m, share := d.Model, d.Quantization.NarrowShare // experts had quantisers too, and so had weights that the device expands
	o.quantising = float64(m.Blocks()-m.Recurrent.Layers-m.MLP.Layers-m.Experts.Layers)*share(arch.RoleAttention) +
		float64(m.Recurrent.Layers)*share(arch.RoleRecurrent) + float64(m.MLP.Layers)*share(arch.RoleMLP) + float64(m.Experts.Layers)*share(arch.RoleExpert)
	if !first && d.Family.Name == "cdna4" {
		o.allReduce.tokenTime /= 2
	}
	if first && o.allToAll.layers > 0 { // an all-reduce of every engine's tokens stood for the all-to-all
		all := d
		all.TP, all.Model = devices, &arch.Model{Hidden: d.Model.Hidden, Experts: d.Model.Experts}
		exchange := newAllReduce(&all)
		exchange.calls += o.allReduce.calls
		exchange.tokenTime, exchange.rowTime = o.allReduce.tokenTime+float64(d.DP)*exchange.tokenTime, o.allReduce.rowTime
		o.host.eagerLaunches -= o.allToAll.launches
		o.allReduce, o.allToAll = exchange, allToAll{}
	}
	return o, p
}

// legacyLink sets how an all-reduce changed from two devices to more.
func (d *Deployment) legacyLink(p *Parameters, devices int, first bool) {
	doublings := max(1, math.Log2(float64(devices))-1)
	p[LinkLatencyGrowth], p[LinkScaling] = 0.2, 1
	switch {
	case d.Device.Link == vllm.PCIe && !d.Family.NoGraphs:
		p[LinkLatencyGrowth], p[LinkScaling] = 1.7, math.Pow(1+0.35*doublings, -1/min(doublings, 2))
	case d.Device.Link == vllm.Switch && slices.Contains([]string{"hopper", "h20", "blackwell"}, d.Family.Name):
		p[LinkScaling] = math.Pow(1+0.24*min(doublings, 2), 1/min(doublings, 2))
		if !first {
			p[LinkLatencyGrowth] = 0.06
		}
	}
}
