package cost

import (
	"stepcheck/model/document"
)

// The families that other code treats apart.
const (
	GenericFamily = "generic"
	CPUFamily     = "cpu"
)

// A Family is devices that run the same kernels about equally well. Its figures are the
// priors of the fit that gives the defaults: fits to NVIDIA's published timings of vLLM's kernels, or estimates.
type Family struct {
	Name, Source                                string
	gemm, narrow, memory, attention, kv, expert float64 // shares of the datasheet's peak
	kernel, tail, latency                       float64 // in microseconds
	link                                        float64
	traits
}

// traits are how a family's kernels differ in kind.
type traits uint16

const (
	flash2          traits = 1 << iota // FlashAttention 2, whose decodes lose their packed heads in a mixed step
	multicast                          // the switch reduces in the network, so all-reduce gains with size
	fusedNorm                          // all-reduce and the norm after it are one kernel
	pairedFP8                          // 8-bit GEMMs work on pairs of tiles
	noGraphs                           // every kernel is launched by the host
	waves                              // GEMMs run in waves of fixed tiles; later kernels balance their cores
	nativeMXFP4                        // MXFP4 experts multiply in 8 bits, and are not expanded
	quantisedReduce                    // all-reduce sends half the bytes, as in AMD's published recipes
	largeGraphs                        // vLLM captures larger CUDA graphs
	evenLatency                        // a small all-reduce takes hardly longer on eight devices than on two
	fusedExperts                       // 4-bit experts are routed, multiplied and summed in a few kernels
	untiled                            // GEMMs cost what their rows do
)

func families() []Family {
	const fromKernels, estimated = "public kernel timings", "estimates"
	return []Family{
		// An RTX 4090 measures its whole (halved) peak, and has no peer-to-peer link. The H20 is Hopper with few cores,
		// which are easy to feed. The best measured GEMMs reach 0.51 to 0.62 on CDNA, and 0.74 to 0.97 on Gaudi.
		// name, source, gemm, narrow, memory, attention, kv, expert, kernel, tail, latency, link
		{"ampere", fromKernels, 0.80, 0.60, 0.80, 0.50, 0.75, 0.30, 4, 0.05, 5, 0.56, flash2 | waves},
		{"ampere-gddr", estimated, 0.70, 0.50, 0.88, 0.50, 0.88, 0.40, 3.5, 0.05, 5, 0.55, flash2 | waves},
		{"ada", fromKernels, 0.63, 0.45, 0.82, 0.48, 0.85, 0.49, 3, 0.05, 5, 0.55, flash2 | waves},
		{"hopper", fromKernels, 0.75, 0.55, 0.85, 0.50, 0.87, 0.50, 3.5, 0.04, 4, 0.53, multicast | evenLatency | pairedFP8},
		{"blackwell", fromKernels, 0.71, 0.46, 0.83, 0.39, 0.90, 0.50, 4, 0.02, 7, 0.39,
			multicast | evenLatency | fusedNorm | largeGraphs | nativeMXFP4 | fusedExperts},
		{"blackwell-gddr", fromKernels, 0.82, 0.70, 0.90, 0.53, 0.90, 0.35, 3, 0.05, 5, 0.55, flash2 | waves},
		{"geforce", estimated, 0.95, 0.80, 0.90, 0.70, 0.90, 0.50, 3, 0.05, 10, 0.40, flash2 | waves},
		{"h20", estimated, 0.90, 0.85, 0.80, 0.75, 0.80, 0.60, 3.5, 0.05, 4, 0.53, multicast | evenLatency | pairedFP8},
		{"battlemage", fromKernels, 0.90, 0.60, 0.90, 0.60, 0.90, 0.49, 12, 0.05, 35, 0.57, noGraphs},
		{"cdna", estimated, 0.52, 0.42, 0.72, 0.30, 0.65, 0.30, 4, 0.05, 10, 0.70, 0},
		{"cdna4", estimated, 0.52, 0.42, 0.72, 0.30, 0.65, 0.30, 4, 0.05, 10, 0.70, nativeMXFP4 | quantisedReduce},
		{"gaudi", estimated, 0.75, 0.60, 0.80, 0.35, 0.60, 0.35, 5, 0.05, 20, 0.70, 0},
		{"tpu", estimated, 0.70, 0.55, 0.80, 0.35, 0.65, 0.35, 3, 0.05, 6, 0.70, 0},
		{CPUFamily, estimated, 0.55, 0.45, 0.65, 0.30, 0.50, 0.35, 20, 0.5, 30, 0.50, noGraphs | untiled},
		{GenericFamily, estimated, 0.75, 0.50, 0.85, 0.50, 0.85, 0.40, 3.5, 0.05, 6, 0.55, 0},
	}
}

// LookupFamily finds a family. No name is the generic one.
func LookupFamily(name string) (Family, error) {
	var names []string
	for _, f := range families() {
		if f.Name == name || name == "" && f.Name == GenericFamily {
			return f, nil
		}
		names = append(names, f.Name)
	}
	return Family{}, document.Unknown("device family", name, names)
}

func (t traits) has(trait traits) bool { return t&trait != 0 }

// Priors are the parameters as kernel timings or estimates give them, before any fit to whole steps. They depend
// only on the family and the scheduling, so that fitted values mean the same on any model and at any size.
func (f Family) Priors(sync bool) Parameters {
	p := Parameters{
		GEMMEfficiency: f.gemm, NarrowEfficiency: f.narrow, PackedEfficiency: 0.8,
		MemoryEfficiency: f.memory, ElementwiseEfficiency: 0.8, KernelTime: f.kernel * us,
		AttentionEfficiency: f.attention, KVEfficiency: f.kv, KVTailTime: f.tail * us, MixedRereads: 0.02, UnevenContexts: 0.5, NarrowKVRows: 4,
		ExpertEfficiency: f.expert, NarrowExperts: 0.8, BlockExperts: 0.5, ExpandedExperts: 0.9,
		ExpertPadding: 24, RoutingSpread: 0.9, RoutingSkew: 1.1,
		LinkLatency: f.latency * us, LinkRamp: 1.5 * us, LinkEfficiency: f.link,
		HostTime: 1500 * us, RequestTime: 10 * us, LaunchTime: 30 * us, FrontEndTime: 5000 * us, FrontEndTokenTime: 3 * us,
	}
	switch f.Name {
	case "hopper": // FlashAttention 3 splits long contexts among the cores, and steps on an H100 show no cost of their spread
		p[ExpandedExperts], p[NarrowKVRows], p[UnevenContexts] = 0.5, 80, 0.05
	case "h20":
		p[UnevenContexts] = 0.05
	case "blackwell": // Marlin's kernels run no faster here than on Hopper
		p[NarrowExperts], p[BlockExperts], p[ExpandedExperts] = 1.1, 0.4, 0.2
		p[UnevenContexts], p[LinkRamp] = 1, 5*us
	case CPUFamily:
		p[ExpertPadding] = 1
	}
	if f.has(flash2) {
		p[MixedRereads], p[UnevenContexts] = 0.42, 0.25
	}
	if sync {
		p[RequestTime] = 40 * us
	}
	return p
}
