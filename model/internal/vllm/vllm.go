// Package vllm is what vLLM does when it is left to choose, by release and device: its limits, its
// share of memory, its CUDA graphs and kernels, and what it refuses. It is read from vLLM's source, up to 0.36.
package vllm

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"stepcheck/model/human"
	"stepcheck/model/internal/arch"
)

// A Release is 1,000 times a release's major number plus its minor one. Zero is unknown.
type Release int

// assumed stands for an unknown release.
const assumed Release = 32

// The first releases that do each thing.
const (
	asyncByDefault   Release = 14
	trtllmExperts    Release = 14 // on Blackwell, in 16 and 8 bits; the first benchmarks that are as fast are of 0.17
	leanSampler      Release = 16 // top-p sorts no copy of the logits
	fusedAllReduce   Release = 17 // between 0.15 and 0.21; benchmarks of 0.17 to 0.20 are as fast as with it
	batchedBudget    Release = 21 // a small budget for batched all-to-all
	graphsInProfile  Release = 21 // the share is 0.92, and CUDA graphs come out of it
	tokensByPeak     Release = 21 // the cache's size is printed in requests of the greatest length
	hybridPrefixes   Release = 26
	largerGraphs     Release = 27 // on Blackwell
	peakInFlight     Release = 28
	largestBudget    Release = 28
	overlappedStages Release = 32 // under async scheduling, by the second model runner
	smallGB10Budget  Release = 33
	measuredCache    Release = 34 // the cache takes all that warm-up leaves
	asyncNgrams      Release = 35
	prefillGraphs    Release = 35 // on Blackwell
	oneSidedDefault  Release = 35 // on Blackwell
	pipelineChunks   Release = 35
	noPPOnConsumer   Release = 35
	noConvLayout     Release = 36 // NIXL needs no setting for recurrent state
)

// ParseRelease reads "0.32.0". A version such as "nightly" is unknown, and so is the "0.1.dev" of a build without tags.
func ParseRelease(version string) Release {
	var major, minor int
	_, err := fmt.Sscanf(strings.TrimPrefix(version, "v"), "%d.%d", &major, &minor)
	if err != nil || strings.Contains(version, "0.1.dev") {
		return 0
	}
	return Release(1000*major + minor)
}

// ReleaseOn returns about the newest version on a day. Since 0.14 one has come out every two weeks, and before it every seven.
func ReleaseOn(day time.Time) string {
	days := day.Sub(time.Date(2026, time.January, 20, 0, 0, 0, 0, time.UTC)).Hours() / 24
	return fmt.Sprintf("0.%d.0", max(1, int(14+max(days/14.5, days/50))))
}

func (r Release) from(first Release) bool { return cmp.Or(r, assumed) >= first }

// mayBeFrom is for what a command must allow for, since it may be given to any release.
func (r Release) mayBeFrom(first Release) bool { return r == 0 || r >= first }

// A Server is what vLLM is started with. A zero limit is left to it.
type Server struct {
	Release Release
	Device  Device

	Model        *arch.Model // may be nil for Limits, Async and CachesPrefixes
	Quantization arch.Quantization
	KV           arch.KVFormat

	arch.Split
	PP            int
	AllToAll      string
	Disaggregated bool // it sends or receives KV caches, by NIXL

	TokenBudget, MaxRequests, MaxLength, GraphTokens int

	Eager       bool
	Drafted     int
	DraftMethod string
	DraftNamed  bool // the drafter has a checkpoint of its own
}

func (s *Server) devices() int { return s.TP * s.DP * s.PP }

// Limits returns the token budget and the most requests in a step of "vllm serve".
func (s *Server) Limits() (tokens, requests int) {
	d := s.Device
	switch {
	case d.on(cpu):
		tokens, requests = 2048*s.TP*s.PP, 128*s.TP*s.PP
	case d.on(tpu) && d.is("v6e"):
		tokens, requests = 1024, 256
	case d.on(tpu) && d.is("v5e"):
		tokens, requests = 512, 256
	case d.MemoryGB >= 160 && s.Release.from(largestBudget):
		tokens, requests = 16384, 1024
	case d.MemoryGB >= 70 && !d.is("a100") && (!d.is("gb10") || !s.Release.mayBeFrom(smallGB10Budget)):
		tokens, requests = 8192, 1024
	default:
		tokens, requests = 2048, 256
	}
	if s.ExpertParallel && s.DP > 1 && backends[s.AllToAll].batched && s.Release.from(batchedBudget) {
		tokens = 256
	}
	if s.Model != nil {
		tokens = max(tokens, s.Model.Vision.WholeTokens)
	}
	tokens = cmp.Or(s.TokenBudget, tokens)
	return tokens, cmp.Or(s.MaxRequests, min(requests, tokens))
}

// Async reports whether scheduling overlaps the steps by default.
func (s *Server) Async() bool {
	onHost := s.Drafted > 0 && (s.DraftMethod == "ngram" || s.DraftMethod == "suffix")
	return s.Release.from(asyncByDefault) && (!onHost || s.Release.mayBeFrom(asyncNgrams))
}

// AsyncLaunch returns the draft method with which the server overlaps its steps, and whether it has to be told to.
func (s *Server) AsyncLaunch() (method string, ask bool) {
	if s.DraftMethod == "ngram" && !s.Release.from(asyncNgrams) {
		return "ngram_gpu", false
	}
	return s.DraftMethod, !s.Async()
}

// CachesPrefixes reports whether the prefix cache is on by default.
func (s *Server) CachesPrefixes() bool {
	return s.Model == nil || s.Model.Recurrent.Layers == 0 || s.Release.from(hybridPrefixes)
}

// OverlapsStages reports whether a pipeline's stages work at once. Under async scheduling the first model runner has every
// stage wait for the last one's tokens. An unknown release is taken to do so too, as the only measured run did.
func (r Release) OverlapsStages(async bool) bool { return !async || r >= overlappedStages }

// PipelineChunks reports whether a pipeline cuts its backlog of prefills into a chunk for each stage.
func (r Release) PipelineChunks() bool { return r.from(pipelineChunks) }

// TokensInFlight is how many tokens vLLM allows for in unfinished steps, when it sizes a window's cache.
// There is a step for each stage, and one more if scheduling is asynchronous.
func (s *Server) TokensInFlight(async bool) int {
	budget, _ := s.Limits()
	switch {
	case !s.Release.from(peakInFlight):
		return budget
	case async:
		return budget * (s.PP + 1)
	}
	return budget * s.PP
}

// CountsTokensByPeak reports whether the cache's size is printed in requests of the greatest
// length. Before, every layer was taken to keep every token.
func (r Release) CountsTokensByPeak() bool { return r.from(tokensByPeak) }

const gib = 1 << 30

// CacheBytes is what a share of a device leaves beside the weights, or 0. A share of 0 is the default.
// The figures are fitted to the sizes that 36 servers logged.
func (s *Server) CacheBytes(share, weightBytes float64) float64 {
	measured := s.Release.from(measuredCache) && s.Device.on(olderCUDA, hopper, blackwell, rocm)
	measured = measured && (!s.Disaggregated || s.Device.inRack()) // NIXL can share such a cache only where a rack's fabric is
	usual := 0.9
	switch {
	case measured:
		usual = 1
	case s.Release.from(graphsInProfile):
		usual = 0.92
	}
	size := s.Device.MemoryGB * gib
	size -= min(0.5*gib, 0.02*size) // that the driver keeps
	left := func(logitBytes, collectives float64) float64 {
		reserve := s.workspaceBytes(logitBytes, collectives)
		if measured {
			reserve += min(2*gib, 0.04*size) // the runtime and the graphs, which the rest of the device held before
		}
		return max(0, size*cmp.Or(share, usual)-weightBytes-min(reserve, size/8))
	}
	switch {
	case s.Release.from(graphsInProfile):
		return left(8, 0.8*gib)
	case s.Release.from(leanSampler):
		return left(14.6, 1.85*gib)
	}
	// Where the sort would crowd out the cache, servers ran FlashInfer's sampler, which has none.
	return max(left(37, 1.85*gib), min(left(14.6, 1.85*gib), 8*gib))
}

// workspaceBytes is the activations of the profiling run, with so many bytes for each logit, and the buffers of the collectives.
func (s *Server) workspaceBytes(logitBytes, collectives float64) float64 {
	const runtime, encoder = 0.33 * gib, 0.3 * gib
	m := s.Model
	tokens, requests := s.Limits()
	widest := max(m.WidestMLP(), m.Experts.TopK*m.Experts.Width)
	layer := 2 * float64(tokens) * float64(3*widest/s.TP+4*m.Hidden)
	bytes := runtime + max(layer, logitBytes*float64(requests)*float64(m.Vocab))
	if m.Vision.Parameters > 0 {
		bytes += encoder
	}
	if s.TP > 1 || s.DP > 1 && m.Experts.Layers > 0 {
		if s.Device.Link == PCIe {
			collectives /= 4 // NCCL opens fewer channels, and has no multicast buffers
		}
		bytes += collectives
	}
	return bytes
}

// Hosts is how many machines a replica takes. vLLM gives each the same number of its devices.
func (s *Server) Hosts() int {
	hosts := (s.devices() + s.Device.PerHost() - 1) / s.Device.PerHost()
	for s.devices()%hosts != 0 {
		hosts++
	}
	return hosts
}

// Refusal says why vLLM would not start, or is empty. A consumer gets its KV cache from prefill replicas.
func (s *Server) Refusal(consumer bool) string {
	m := s.Model
	tokens, requests := s.Limits()
	perHost := s.devices() / s.Hosts()
	switch {
	case requests > tokens:
		return fmt.Sprintf("max-num-seqs is %d, over the token budget of %d", requests, tokens)
	case consumer && s.PP > 1 && s.Release.mayBeFrom(noPPOnConsumer):
		return "a replica that decodes for prefill replicas cannot have pipeline stages"
	case m.Has(arch.Attention.OneVector) && s.KV.Bits < 8 && (!m.Has(arch.Attention.Sparse) || !s.Device.on(blackwell)):
		return "latent attention has no KV cache under 8 bits, unless it is sparse and on Blackwell"
	case m.Quantization.Method.Name == "mxfp4" && s.Quantization.Name() == "fp8":
		return "an MXFP4 checkpoint is loaded as it is, whatever --quantization says"
	case s.Drafted > 0 && s.DraftMethod == "mtp" && !m.HasMTP && !s.DraftNamed:
		return "the checkpoint has no head for multi-token prediction"
	case perHost%(s.TP*s.PP) != 0 && (s.TP*s.PP)%perHost != 0:
		return fmt.Sprintf("engines of %d devices do not divide among hosts of %d", s.TP*s.PP, perHost)
	}
	return ""
}

// Environment lists the variables without which the server is not the one that is modelled, as NAME=VALUE.
func (s *Server) Environment() (variables human.Notes) {
	variables.AddIf(s.Device.on(rocm), "VLLM_ROCM_USE_AITER=1")
	variables.AddIf(s.Model.MaxLength > 0 && s.MaxLength > s.Model.MaxLength, "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1")
	variables.AddIf(s.Disaggregated && s.Model.Recurrent.Layers > 0 && !s.Release.from(noConvLayout), "VLLM_SSM_CONV_STATE_LAYOUT=DS")
	return variables
}

// KVCacheDType is vLLM's name for the cache's format, or empty for the type of the activations.
func (s *Server) KVCacheDType() string {
	switch {
	case s.KV.Bits == 16 && s.Model.Quantization.KV8:
		return "bfloat16"
	case s.KV.Bits >= 16:
		return ""
	case s.KV.Bits == 8:
		return cmp.Or(s.KV.Name, "fp8")
	case s.Model.Has(arch.Attention.OneVector):
		return "nvfp4_ds_mla"
	case s.Device.on(blackwell):
		return cmp.Or(s.KV.Name, "nvfp4")
	}
	return cmp.Or(s.KV.Name, "int4_per_token_head")
}
