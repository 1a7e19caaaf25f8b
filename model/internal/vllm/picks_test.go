package vllm_test

import (
	"testing"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

var (
	h100 = vllm.Device{Name: "h100", Family: "hopper", MemoryGB: 80, FP8TFLOPS: 1}
	b300 = vllm.Device{Name: "b300", Family: "blackwell", MemoryGB: 268, FP8TFLOPS: 1, FP4TFLOPS: 1}
	a100 = vllm.Device{Name: "a100", Family: "ampere", MemoryGB: 80, Link: vllm.PCIe}
)

func picks(name string, s vllm.Server) vllm.Picks {
	m, _ := arch.Find(name)
	s.Model, s.Quantization, s.KV = m.Model, m.Model.Quantization, arch.KVFormat{Bits: 16}
	s.TP, s.DP, s.PP = max(1, s.TP), max(1, s.DP), 1
	return s.Pick()
}

func TestStepsArePaddedToTheirGraphs(t *testing.T) {
	for _, c := range []struct {
		server  vllm.Server
		prefill bool
		padded  map[int]int
	}{
		{vllm.Server{Device: h100}, false, map[int]int{1: 1, 3: 4, 9: 16, 257: 272, 512: 512, 513: 513}},
		{vllm.Server{Device: h100, MaxRequests: 10}, true, map[int]int{17: 20, 21: 21}},
		{vllm.Server{Device: h100, Split: arch.Split{DP: 2}, AllToAll: vllm.DeepEPHighThroughput}, false, map[int]int{9: 9}},
		{vllm.Server{Device: b300, Release: 26}, true, map[int]int{520: 520}},
		{vllm.Server{Device: b300, Release: 34}, true, map[int]int{520: 528, 1030: 1030}},
		{vllm.Server{Device: b300, Release: 35}, true, map[int]int{5: 8, 64: 64, 65: 80, 512: 512, 520: 640, 1030: 1280, 8193: 8193}},
		{vllm.Server{Device: b300, Release: 35, Drafted: 1}, false, map[int]int{10: 10, 14: 16, 34: 40, 2048: 2048}},
	} {
		for tokens, want := range c.padded {
			if got := picks("llama-3.1-8b", c.server).Graphs.Padded(tokens, c.prefill); got != want {
				t.Errorf("%+v: %d tokens run as %d, want %d", c.server, tokens, got, want)
			}
		}
	}
}

func TestKernels(t *testing.T) {
	for _, c := range []struct {
		model              string
		server             vllm.Server
		attention, experts string
		oneShotMiB         float64
	}{
		{"qwen3-30b-a3b", vllm.Server{Device: h100, Split: arch.Split{TP: 4}}, vllm.FA3, vllm.Triton, 2},
		{"qwen3-30b-a3b-nvfp4", vllm.Server{Device: h100, Split: arch.Split{TP: 4}, Release: 15}, vllm.FA3, vllm.Marlin, 0.5},
		{"deepseek-v3", vllm.Server{Device: h100, Split: arch.Split{TP: 8, ExpertParallel: true}}, vllm.FA3, vllm.CUTLASS, 0.5},
		{"gpt-oss-120b", vllm.Server{Device: b300, Split: arch.Split{TP: 8}}, vllm.TRTLLM, vllm.TRTLLM, 2},
		{"gpt-oss-120b", vllm.Server{Device: a100, Split: arch.Split{TP: 4}}, vllm.Triton, vllm.Marlin, 0},
		{"llama-3.1-8b", vllm.Server{Device: a100, Split: arch.Split{TP: 2}}, vllm.FA2, "", 8},
	} {
		got := picks(c.model, c.server)
		if got.Attention != c.attention || got.Experts != c.experts || got.OneShotBytes != c.oneShotMiB*(1<<20) {
			t.Errorf("%s on %s: got %+v", c.model, c.server.Device.Name, got)
		}
	}
}
