package describe

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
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

func asJSON(object map[string]any) string {
	text, _ := json.Marshal(object) // plain values
	return string(text)
}

// Placeholders stand in a command for what only the user knows.
const (
	unknownCheckpoint = "CHECKPOINT"
	unknownDraft      = "DRAFT"
)

// launchOf says what it can of a server whose model only an external projector knows.
func launchOf(server *scenario.Server) model.Launch {
	if server.Deployment != nil {
		return server.Deployment.Launch(server.KVBlocks)
	}
	fp8 := map[string]string{"8": "fp8", "fp8": "fp8"}
	return model.Launch{
		Checkpoint: server.Spec.Model, Quantization: fp8[server.Spec.WeightBits], KVCacheDType: fp8[server.Spec.KVBits],
		MaxRequests: server.Limits.MaxRequests, Draft: server.Spec.DraftModel, DraftMethod: server.Spec.SpeculativeMethod,
		AllToAll: server.Spec.AllToAll, ExpertParallel: server.Spec.ExpertParallel.Value, VisibleDevices: "CUDA_VISIBLE_DEVICES",
	}
}

// checkpoint is a name that cannot pass for a flag.
func checkpoint(l model.Launch) string {
	if strings.HasPrefix(l.Checkpoint, "-") {
		return "./" + l.Checkpoint
	}
	return cmp.Or(l.Checkpoint, unknownCheckpoint)
}

// engineFlags start one replica, whose requests have at most longest tokens if that is not 0.
func engineFlags(server *scenario.Server, l model.Launch, longest int) (c Line) {
	spec := server.Spec
	c.Add("tensor-parallel-size", cmp.Or(spec.TP, 1))
	if spec.DP > 1 {
		c.Add("data-parallel-size", spec.DP)
	}
	if spec.PP > 1 {
		c.Add("pipeline-parallel-size", spec.PP)
	}
	c.Add("enable-expert-parallel", l.ExpertParallel)
	c.Add("all2all-backend", l.AllToAll)
	c.Add("max-num-batched-tokens", server.Limits.TokenBudget)
	c.Add("max-num-seqs", l.MaxRequests)
	c.Add("max-model-len", maxModelLen(server, longest))
	c.Add("trust-remote-code", l.RemoteCode)
	c.Add("language-model-only", l.TextOnly)
	c.Add("quantization", l.Quantization)
	c.Add("kv-cache-dtype", l.KVCacheDType)
	c.Add("dtype", dtype(spec))
	c.Add("block-size", spec.BlockSize)
	c.Add("gpu-memory-utilization", spec.MemoryShare)
	c.Add("num-gpu-blocks-override", spec.BlocksOverride)
	c.Add("enable-prefix-caching", spec.EnablePrefixCaching == model.Some(true))
	c.Add("no-enable-prefix-caching", spec.EnablePrefixCaching == model.Some(false))
	c.Add("async-scheduling", l.AskForAsync)
	c.Add("no-async-scheduling", !server.Limits.Async)
	c.Add("enforce-eager", spec.Eager.Value)
	c.Add("max-cudagraph-capture-size", spec.GraphTokens)
	c.Add("speculative-config", speculativeConfig(spec, l))
	return c
}

// maxModelLen is the stated limit, or a lower one if the KV cache cannot hold a request of that
// length, since vLLM would then refuse to start.
func maxModelLen(server *scenario.Server, longest int) any {
	limit := server.Limits.MaxLength
	switch room := max(longest, server.Limits.SafeLength()); {
	case room < limit:
		return room
	case limit == 0 && server.Deployment != nil:
		return "auto" // the checkpoint's limit, or what the cache holds
	}
	return server.Spec.MaxModelLen
}

func dtype(spec model.Spec) string {
	if spec.WeightBits == "32" {
		return "float32"
	}
	name := strings.TrimPrefix(strings.ToLower(spec.DType), "torch.")
	return cmp.Or(map[string]string{"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[name], name)
}

func speculativeConfig(spec model.Spec, l model.Launch) string {
	if spec.SpeculativeTokens.Value == 0 {
		return ""
	}
	config := map[string]any{"num_speculative_tokens": spec.SpeculativeTokens.Value, "method": l.DraftMethod}
	switch {
	case strings.HasPrefix(l.DraftMethod, "eagle"):
		config["model"] = cmp.Or(l.Draft, spec.DraftModel, unknownDraft)
	case !strings.HasPrefix(l.DraftMethod, "ngram"):
		config["model"] = cmp.Or(l.Draft, spec.DraftModel)
	}
	return asJSON(lo.OmitByValues(config, []any{""}))
}

// Forward returns the "vllm bench forward" command whose results calibrate a server of the built-in model.
func Forward(server *scenario.Server) Line {
	c := Line{"vllm"}
	devices := server.Deployment.Devices()
	if devices > 1 {
		c = Line{"torchrun", "--nproc-per-node", strconv.Itoa(devices), "-m", "vllm.entrypoints.cli.main"}
	}
	c = append(c, "bench", "forward")
	launch := launchOf(server)
	c.Add("model", checkpoint(launch))
	c = append(c, engineFlags(server, launch, 0)...)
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
func forwardCases(server *scenario.Server) (cases []string) {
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
