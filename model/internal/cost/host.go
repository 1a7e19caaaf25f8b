package cost

import (
	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// host is the calls that the host makes to launch a step's kernels.
type host struct {
	piecewiseLaunches float64 // in a step with prefill, whose CUDA graphs leave attention out
	eagerLaunches     float64
	expertLayers      float64 // whose launches depend on their kernel
	graphs            vllm.Graphs
	stages            float64 // of a pipeline, each of which prepares the step for itself
	sync, absent      bool
	exposed           bool // the work for each request adds even to an async step, as old calibrations have it
}

// A block is what vLLM runs for one attention, recurrent or feed-forward block.
type block struct{ GEMM, Attention, Other, Launches, Outside float64 }

func (o *Operators) countKernels(d *Deployment) {
	m, blocks := d.Model, &numbers().Blocks
	o.host = host{stages: float64(d.PP), sync: d.Sync, absent: d.NoHostTime, expertLayers: float64(m.Experts.Layers), eagerLaunches: o.allToAll.launches}
	if !d.Family.NoGraphs && !d.NoHostTime { // which is a graph of each step's own size, with no padding
		o.host.graphs = d.Picks.Graphs
	}
	count := func(layers int, b block, quantising float64) {
		n := float64(layers)
		o.kernels[GEMM] += n * b.GEMM
		o.kernels[Attention] += n * b.Attention
		o.kernels[Other] += n * b.Other
		o.quantising += n * quantising
		o.host.piecewiseLaunches += n * b.Outside
		o.host.eagerLaunches += n * (b.Launches + b.Outside)
	}
	for _, a := range m.Attention {
		b := blocks.Attention
		if a.Latent() {
			b = blocks.Latent
		}
		count(a.Layers, b, d.quantising(arch.RoleAttention))
	}
	count(m.Recurrent.Layers, blocks.Recurrent, d.quantising(arch.RoleRecurrent))
	count(m.MLP.Layers, blocks.MLP, d.quantising(arch.RoleMLP))
	count(m.Experts.Layers, blocks.Experts, 0)
	count(min(1, m.Streams)*m.Blocks(), blocks.Streams, 0)
	if d.TP > 1 && d.Picks.FusedNorm {
		o.kernels[Other] -= float64(m.Blocks() - m.Experts.Layers)
	}
}

// quantising is the share of a role's blocks that quantise the inputs of their GEMMs.
func (d *Deployment) quantising(role arch.Role) float64 {
	if d.narrowPeak(d.Quantization.Main(role), false) == 0 {
		return 0
	}
	return d.Quantization.NarrowShare(role)
}

// graphTokens is the most tokens of a step of this kind that runs in a CUDA graph.
func (h *host) graphTokens(w *Work) int { return h.graphs.Limit(w.Prefills > 0) }

// paddedRows is the size of the CUDA graph that runs the step, or the step's own size.
func (h *host) paddedRows(w *Work) float64 {
	return max(w.Tokens, float64(h.graphs.Padded(int(w.Tokens), w.Prefills > 0)))
}

// exposedTime is what the host adds to a step that keeps the device busy for that long.
func (h *host) exposedTime(w *Work, p *Parameters, device float64) float64 {
	if h.absent {
		return 0
	}
	var added, alongside float64
	switch {
	case int(max(w.Tokens, w.Pool.Most)) > h.graphTokens(w):
		alongside = (h.eagerLaunches + h.expertLayers*p[ExpertLaunches]) * p[LaunchTime]
	case w.Prefills > 0:
		alongside = h.piecewiseLaunches * p[LaunchTime]
	}
	step, requests := p[HostTime], w.Requests*p[RequestTime]
	switch {
	case h.sync:
		added = h.stages*step + requests
	case h.exposed:
		added, alongside = requests, alongside+step
	default:
		alongside += step + requests
	}
	return added + max(0, overlap(alongside, device)-device)
}

// FrontEnd is the time from a client's sending a prompt to its reaching the engine's queue. The API
// server is busy with it for a part of that, in which other prompts wait.
func (p *Parameters) FrontEnd(promptTokens float64) (busy, delay float64) {
	return p[FrontEndRequestTime] + promptTokens*p[FrontEndTokenTime], p[FrontEndTime]
}
