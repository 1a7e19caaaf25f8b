package vllm

import (
	"maps"
	"math/bits"
	"slices"

	"stepcheck/model/internal/arch"
)

// The kernels of attention and of experts. Those of other platforms have no name.
const (
	FA2        = "fa2"
	FA3        = "fa3"
	FlashInfer = "flashinfer"
	TRTLLM     = "trtllm"
	Triton     = "triton"
	ROCm       = "rocm"
	Marlin     = "marlin"
	CUTLASS    = "cutlass"
)

// The ways to send tokens to the experts of other engines, and their results back.
const (
	AllGather            = "allgather_reducescatter"     // NCCL gives every token to every device
	DeepEPLowLatency     = "deepep_low_latency"          // a copy of a token for each of its experts
	DeepEPHighThroughput = "deepep_high_throughput"      // a copy for each device that has one of them
	OneSided             = "flashinfer_nvlink_one_sided" // likewise, written straight into the peer's memory
)

// backends has each of vLLM's names for an all-to-all, with the nearest way that is modelled.
var backends = map[string]struct {
	like           string
	batched, eager bool
}{
	"": {}, "auto": {},
	AllGather: {like: AllGather}, "naive": {like: AllGather}, "pplx": {like: AllGather}, // vLLM runs it in place of those two

	DeepEPLowLatency:   {like: DeepEPLowLatency, batched: true},
	"nixl_ep":          {like: DeepEPLowLatency, batched: true},
	"mooncake_ep":      {like: DeepEPLowLatency, batched: true},
	"alltoall_batched": {like: DeepEPLowLatency, batched: true},
	"deepep_v2":        {like: DeepEPLowLatency},
	"mori":             {like: DeepEPLowLatency},
	"mori_low_latency": {like: DeepEPLowLatency},
	"moonep":           {like: DeepEPLowLatency, eager: true},

	DeepEPHighThroughput:   {like: DeepEPHighThroughput, eager: true},
	"mori_high_throughput": {like: DeepEPHighThroughput},

	OneSided:                      {like: OneSided},
	"flashinfer_nvlink_two_sided": {like: OneSided},
	"flashinfer_all2allv":         {like: OneSided},
	"passthrough":                 {like: OneSided}, // the experts' own kernel sends the tokens
}

// AllToAllNames lists what --all2all-backend takes.
func AllToAllNames() []string { return slices.Sorted(maps.Keys(backends)) }

// Picks are the kernels that a server runs. Attention on ROCm is AITER's, as [Server.Environment] asks for.
type Picks struct {
	Attention, Experts string
	WeightOnly         bool // 4-bit floats are expanded to 16 bits before they multiply

	OneShotBytes float64 // the largest message of an all-reduce that goes to every other device at once
	FusedNorm    bool    // an all-reduce and the norm after it are one kernel
	AllToAll     string

	Graphs Graphs
}

// Pick follows vLLM's order of preference, in which the first kernel that supports the case wins.
func (s *Server) Pick() Picks {
	fused := s.TP > 1 && s.Device.on(hopper, blackwell) && s.Device.Link != PCIe && !s.Eager && s.Release.from(fusedAllReduce)
	return Picks{
		Attention: s.attention(), Experts: s.experts(), WeightOnly: s.weightOnly(),
		OneShotBytes: s.oneShotBytes(fused), FusedNorm: fused, AllToAll: s.allToAll(), Graphs: s.graphs(),
	}
}

func (s *Server) weightOnly() bool { return s.Device.FP4TFLOPS == 0 || s.Device.is("gb10") }

func (s *Server) attention() string {
	wide := s.Model.Has(func(a arch.Attention) bool { return a.KeyDim > 256 && !a.Compressed() })
	switch p := platforms[s.Device.Family]; {
	case p == rocm:
		return ROCm
	case !s.Device.on(olderCUDA, hopper, blackwell):
		return ""
	case wide, p == olderCUDA && s.Model.Sinks:
		return Triton
	case p == blackwell:
		return TRTLLM
	case p == hopper:
		return FA3
	case s.KV.Bits <= 8:
		return FlashInfer
	}
	return FA2
}

func (s *Server) experts() string {
	p, format := platforms[s.Device.Family], s.Quantization.Main(arch.RoleExpert)
	switch {
	case s.Model.Experts.Layers == 0 || !s.Device.on(olderCUDA, hopper, blackwell, rocm):
		return ""
	case p == rocm: // AITER's have no measurement
		return Triton
	case p == blackwell && !s.Release.from(trtllmExperts) && (format.Name == "" || format.Arithmetic == arch.Float8):
		return Triton
	case p == blackwell && (format.Name == "" || format.Name == "mxfp4" || format.Arithmetic != arch.Float16):
		return TRTLLM
	case p == hopper && format.Name == "mxfp4":
		return Triton
	case format.Arithmetic == arch.Float4 && !s.weightOnly():
		return CUTLASS
	case format.Arithmetic == arch.Float4, format.Name != "" && format.Arithmetic == arch.Float16, format.Arithmetic == arch.Float8 && s.Device.FP8TFLOPS == 0:
		return Marlin
	case p == hopper && s.Quantization.Blocks && s.ExpertParallel:
		return CUTLASS
	}
	return Triton
}

func (s *Server) oneShotBytes(fused bool) float64 {
	mib := [3]float64{8, 0.5, 0.25} // at TP 2, 4 and 8, in vLLM's own kernel
	switch {
	case s.Device.Link == PCIe:
		mib = [3]float64{8, 0, 0}
	case fused && s.Device.on(hopper):
		mib = [3]float64{32, 2, 0.5}
	case fused && s.Device.is("b300"):
		mib = [3]float64{32, 4, 2}
	case fused:
		mib = [3]float64{32, 4, 1}
	}
	return mib[min(2, max(0, bits.Len(uint(s.TP-1))-1))] * (1 << 20)
}

func (s *Server) allToAll() string {
	format := s.Quantization.Main(arch.RoleExpert)
	takesFormat := format.Name == "" || format.Arithmetic == arch.Float4 || format.Name == "fp8" && s.Quantization.Blocks
	switch stated := backends[s.AllToAll].like; {
	case !s.ExpertParallel: // then every device needs every token
		return AllGather
	case stated != "":
		return stated
	case s.Device.on(blackwell) && s.Release.from(oneSidedDefault) && takesFormat && s.devices() <= s.Device.NodeSize:
		return OneSided
	}
	return AllGather
}

// Graphs are the sizes of step that run in a CUDA graph. The zero value has none.
type Graphs struct {
	decodeTokens, prefillTokens int // the largest, of decodes alone and with prefill
	requestTokens               int // of a decode, where decodes and prefills each have sizes of their own; else 0
}

func (s *Server) graphs() Graphs {
	const splitTokens = 8192
	if s.Eager || s.DP > 1 && backends[s.AllToAll].eager {
		return Graphs{}
	}
	tokens, requests := s.Limits()
	most, perRequest := 512, 1+s.Drafted
	if s.Device.on(blackwell) && s.Release.from(largerGraphs) {
		most = 1024
	}
	// Such a server's banner has its largest graph, as if that had been asked for.
	if s.Device.on(blackwell) && s.Release.from(prefillGraphs) && (s.GraphTokens == 0 || s.GraphTokens > most) {
		return Graphs{min(splitTokens, requests*perRequest), min(splitTokens, tokens), perRequest}
	}
	most = min(most, 2*requests*perRequest)
	if s.GraphTokens > 0 {
		most = s.GraphTokens
	}
	if s.TokenBudget > 0 {
		most = min(most, s.TokenBudget)
	}
	return Graphs{most, most, 0}
}

// Limit is the most tokens of a step that runs in a graph.
func (g Graphs) Limit(prefill bool) int {
	if prefill {
		return g.prefillTokens
	}
	return g.decodeTokens
}

// Padded is the size of the graph that runs a step, or the step's own size if none does.
func (g Graphs) Padded(tokens int, prefill bool) int {
	var stride int
	switch {
	case tokens > g.Limit(prefill) || tokens <= 2:
		return tokens
	case g.requestTokens > 0 && !prefill:
		stride = g.requestTokens * requestStride((tokens+g.requestTokens-1)/g.requestTokens)
	case tokens <= 4:
		stride = 4
	case g.requestTokens > 0: // four sizes to a doubling
		stride = min(max(8, 1<<bits.Len(uint(tokens-1))/8), 256)
	case tokens <= 256:
		stride = 8
	default:
		stride = 16
	}
	return min((tokens+stride-1)/stride*stride, g.Limit(prefill))
}

// requestStride is the step between the graphs of decodes, near so many requests.
func requestStride(requests int) int {
	stride := 1
	for _, last := range [...]int{6, 16, 48, 128, 352} {
		if requests > last {
			stride *= 2
		}
	}
	return stride
}
