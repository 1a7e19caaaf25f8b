package describe

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
)

// A Line is a program's arguments.
type Line []string

// String quotes the line for a shell.
func (c Line) String() string { return human.Quote(c) }

// Add appends a flag with its value, unless that is empty or zero.
func (c *Line) Add(flag string, value any) {
	text := fmt.Sprint(value)
	switch {
	case reflect.ValueOf(value).IsZero():
	case value == true:
		*c = append(*c, "--"+flag)
	case strings.HasPrefix(text, "-"): // it would pass for a flag
		*c = append(*c, "--"+flag+"="+text)
	default:
		*c = append(*c, "--"+flag, text)
	}
}

// addSwitch appends --flag or --no-flag, if either is stated.
func (c *Line) addSwitch(flag string, on model.Optional[bool]) {
	if on.Known {
		c.Add(lo.Ternary(on.Value, "", "no-")+flag, true)
	}
}

func asJSON(object map[string]any) string {
	text, _ := json.Marshal(object) // plain values
	return string(text)
}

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

// Forward returns the "vllm bench forward" command whose results calibrate a server of the built-in model.
func Forward(s model.Spec, server scenario.Server) Line {
	c := Line{"vllm"}
	devices := server.Deployment.Devices()
	if devices > 1 {
		c = Line{"torchrun", "--nproc-per-node", strconv.Itoa(devices), "-m", "vllm.entrypoints.cli.main"}
	}
	c = append(c, "bench", "forward")
	c.Add("model", Checkpoint(s.Model))
	c = append(c, engineFlags(s, server)...)
	c.Add("output-json", "forward.json")
	for i, batch := range forwardCases(server) {
		c.Add("case", fmt.Sprintf("case%d=%s", i+1, batch))
	}
	return c
}

const (
	shortContext = 256
	longContext  = 32768
	// vLLM draws each context from up to 1.5 times its value, and the real cache may be a little smaller.
	contextRoom = 2
)

// forwardCases returns batches that each put most of their time into one operator, so that a fit
// can tell the operators apart, and then some that mix them. All are within the server's limits.
func forwardCases(server scenario.Server) (cases []string) {
	l := server.Limits
	longest := min(longContext, l.Longest()/contextRoom)
	cached := l.Blocks * l.BlockSize / contextRoom
	decodes := func(requests, context int) string {
		context = min(context, longest, cached/requests)
		if l.Drafts > 0 {
			return fmt.Sprintf("%d*%d@%d:%d", requests, l.Drafts+1, context, l.Drafts)
		}
		return fmt.Sprintf("%d*1@%d", requests, context)
	}
	most := min(l.MaxRequests, l.TokenBudget/(l.Drafts+1), cached/(shortContext+l.StateBlocks*l.BlockSize))
	for requests := 1; requests <= most; requests *= 4 {
		cases = append(cases, decodes(requests, shortContext), decodes(requests, longContext)) // weights, and KV reads
	}
	prompt := min(l.TokenBudget, longest/2)
	for tokens := prompt; tokens >= 64; tokens /= 4 {
		chunk := fmt.Sprintf("%d@%dc", tokens, longest)
		cases = append(cases, strconv.Itoa(tokens), chunk) // GEMMs, and prefill attention
		running := min(most/4, 32)
		if running > 0 && tokens+running*(l.Drafts+1) <= l.TokenBudget {
			cases = append(cases, fmt.Sprintf("%d,%s", tokens, decodes(running, longContext/8)))
		}
	}
	return lo.Uniq(cases)
}
