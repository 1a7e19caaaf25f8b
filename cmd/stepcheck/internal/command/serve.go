package command

import (
	"cmp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/scenario"
)

// Serve returns the command of one of a server's replicas.
func Serve(s model.Spec, server scenario.Server) Line {
	return append(Line{"vllm", "serve", Checkpoint(s.Model)}, engineFlags(s, server)...)
}

// WithKVRole returns c for a replica that sends or receives KV caches: "kv_producer" or "kv_consumer".
func (c Line) WithKVRole(role string) Line {
	return append(c, "--kv-transfer-config", asJSON(map[string]any{"kv_connector": "NixlConnector", "kv_role": role}))
}

func engineFlags(s model.Spec, server scenario.Server) (c Line) {
	spec := server.Spec
	c.Add("tensor-parallel-size", cmp.Or(spec.TP, 1))
	c.Add("data-parallel-size", lo.Ternary(spec.DP > 1, spec.DP, 0))
	c.Add("pipeline-parallel-size", lo.Ternary(spec.PP > 1, spec.PP, 0))
	c.Add("enable-expert-parallel", s.ExpertParallel.Value)
	c.Add("all2all-backend", s.AllToAll)
	c.Add("max-num-batched-tokens", server.Limits.TokenBudget)
	c.Add("max-num-seqs", server.Limits.MaxRequests)
	c.Add("max-model-len", maxModelLen(s, server))
	c.Add("quantization", quantization(s, server.Deployment))
	c.Add("kv-cache-dtype", kvCacheDType(s.KVBits))
	c.Add("dtype", dtype(s.DType))
	c.Add("block-size", s.BlockSize)
	c.Add("gpu-memory-utilization", s.MemoryShare)
	c.Add("num-gpu-blocks-override", s.BlocksOverride)
	c.addSwitch("enable-prefix-caching", s.EnablePrefixCaching)
	c.Add("no-async-scheduling", !server.Limits.Async)
	c.Add("enforce-eager", s.Eager.Value)
	c.Add("max-cudagraph-capture-size", s.GraphTokens)
	c.Add("speculative-config", speculativeConfig(server))
	return c
}

// Checkpoint returns a model's name as vLLM takes it: a folder, and not the config.json in it.
func Checkpoint(name string) string {
	name = cmp.Or(strings.TrimSuffix(name, "/config.json"), "MODEL")
	switch {
	case name == "config.json":
		return "."
	case strings.HasPrefix(name, "-"):
		return "./" + name
	}
	return name
}

// maxModelLen is the stated limit, or a lower one if the KV cache cannot hold a request of that
// length, since vLLM would then refuse to start.
func maxModelLen(s model.Spec, server scenario.Server) int {
	const margin = 0.9 // the real cache may be a little smaller
	l := server.Limits
	limit := l.MaxLength
	l.MaxLength = 0
	room := int(margin * float64(l.Longest()))
	if room < limit {
		return room
	}
	return s.MaxModelLen
}

// quantization names FP8 if the checkpoint lacks it, since vLLM can then quantise as it loads.
func quantization(s model.Spec, d *model.Deployment) string {
	return lo.Ternary(OtherWeights(s, d) == "fp8", "fp8", "")
}

// OtherWeights returns the format of the weights, unless it is the checkpoint's own.
func OtherWeights(s model.Spec, d *model.Deployment) string {
	if d == nil {
		return lo.Ternary(s.WeightBits == "16", "", s.WeightBits)
	}
	own, _, err := model.NewDeployment(d.Model, d.Device, model.Spec{DType: s.DType})
	if err == nil && own.WeightBits == d.WeightBits {
		return ""
	}
	return d.WeightBits
}

func kvCacheDType(bits string) string {
	bits = strings.ToLower(bits)
	if slices.Contains([]string{"auto", "16", "bf16", "fp16", "32", "float32"}, bits) {
		return ""
	}
	return cmp.Or(map[string]string{"8": "fp8", "int8": "int8_per_token_head", "4": "nvfp4", "fp4": "nvfp4", "int4": "int4_per_token_head"}[bits], bits)
}

func dtype(name string) string {
	name = strings.TrimPrefix(strings.ToLower(name), "torch.")
	return cmp.Or(map[string]string{"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[name], name)
}

func speculativeConfig(server scenario.Server) string {
	spec := server.Spec
	if spec.SpeculativeTokens.Value == 0 {
		return ""
	}
	method := spec.SpeculativeMethod
	if server.Deployment != nil {
		method = cmp.Or(method, server.Deployment.Speculation.Method)
	}
	config := map[string]any{"num_speculative_tokens": spec.SpeculativeTokens.Value, "method": method, "model": spec.DraftModel}
	if strings.HasPrefix(method, "eagle") {
		config["model"] = cmp.Or(spec.DraftModel, "DRAFT")
	}
	return asJSON(lo.OmitByValues(config, []any{""}))
}
