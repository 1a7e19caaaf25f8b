// Package deploy turns flags, suites and what a log says of itself into a deployment.
package deploy

import (
	"path/filepath"
	"slices"

	"stepcheck/projector/serving"
)

// Settings is the one table of deployment settings, with a field for each. A zero field is not stated.
//
// A row's yaml tag is its name as a flag, in a suite and in --to. With underscores, it is the
// name of the placeholder, of the worker's setting, and of the key in a log's header, which is
// the field of model.Spec that the row fills.
//
// A row is a string, a positive int or float64 (at most its tag "max"), a *bool, or a type with
// UnmarshalText and String. Its tag "unstated" is what an external model is told by default.
type Settings struct {
	Flags     `embed:"" yaml:",inline"`
	Scheduler `embed:"" yaml:",inline"`
	Lengths   `embed:"" yaml:",inline"`
	Cluster   `embed:"" yaml:",inline"`
}

// Flags are the settings that decide a batch's time.
type Flags struct {
	Model          string `yaml:"model,omitempty" short:"m" group:"Deployment" placeholder:"NAME|PATH" help:"The model: a catalogue name, a Hugging Face id, or a config.json or its folder."`
	Device         string `yaml:"device,omitempty" short:"d" group:"Deployment" placeholder:"NAME|PATH" help:"The GPU or other device: a catalogue name, the name that the driver prints, or a YAML file."`
	TP             int    `yaml:"tp,omitempty" short:"g" name:"tp" unstated:"1" group:"Deployment" placeholder:"N" help:"Tensor-parallel size (default: 1)."`
	DP             int    `yaml:"dp,omitempty" name:"dp" unstated:"1" group:"Deployment" placeholder:"N" help:"Data-parallel size: engines that share the experts (default: 1)."`
	PP             int    `yaml:"pp,omitempty" name:"pp" unstated:"1" group:"Deployment" placeholder:"N" help:"Pipeline-parallel size (default: 1)."`
	ExpertParallel *bool  `yaml:"expert-parallel,omitempty" negatable:"" group:"Deployment" help:"Use expert parallelism (EP): each device holds some experts whole."`
	AllToAll       string `yaml:"all2all-backend,omitempty" name:"all2all-backend" group:"Deployment" placeholder:"NAME" help:"With --dp, how tokens reach the experts: allgather_reducescatter (default), deepep_low_latency or deepep_high_throughput."`
	WeightBits     string `yaml:"weight-bits,omitempty" short:"w" group:"Deployment" placeholder:"BITS" help:"Precision of the weights: 16, 8, 4, fp8, int8, w8a16, awq, gptq, mxfp4, nvfp4 or vLLM's name (default: the checkpoint's)."`
	KVBits         string `yaml:"kv-bits,omitempty" name:"kv-bits" group:"Deployment" placeholder:"BITS" help:"Precision of the KV cache: 16, 8, fp8, 4 or vLLM's name (default: the checkpoint's)."`
	DType          string `yaml:"dtype,omitempty" name:"dtype" group:"Deployment" placeholder:"TYPE" help:"Type of the activations: bfloat16, float16 or float32 (default: 16 bits)."`
	Scheduling     string `yaml:"scheduling,omitempty" group:"Deployment" placeholder:"sync|async" help:"Whether the host's work adds to a step or overlaps it (default: async)."`
	Eager          *bool  `yaml:"eager,omitempty" negatable:"" group:"Deployment" help:"The server runs without CUDA graphs (--enforce-eager)."`

	Speculative   Speculation `yaml:"speculative,omitempty" group:"Deployment" placeholder:"K[,acceptance=P]" help:"Draft K tokens a step, of which a share P is accepted. Add method=mtp, eagle, eagle3 or ngram, or draft=MODEL."`
	GraphTokens   int         `yaml:"max-cudagraph-capture-size,omitempty" name:"max-cudagraph-capture-size" group:"Deployment" placeholder:"N" help:"Most tokens in a step that runs in a CUDA graph (default: vLLM's for the device)."`
	ServerVersion string      `yaml:"server-version,omitempty" group:"Deployment" placeholder:"RELEASE" help:"vLLM's release, such as 0.32.0, for its CUDA graph limit and share of memory."`
}

// Scheduler has the settings that decide which batches there are. They have vLLM's names.
type Scheduler struct {
	MaxNumSeqs           int     `yaml:"max-num-seqs,omitempty" group:"Scheduler" placeholder:"N" help:"Most requests running at once (default: vLLM's for the device)."`
	BlockSize            int     `yaml:"block-size,omitempty" group:"Scheduler" placeholder:"N" help:"Tokens in a block of the KV cache (default: 16)."`
	NumGPUBlocksOverride int     `yaml:"num-gpu-blocks-override,omitempty" name:"num-gpu-blocks-override" group:"Scheduler" placeholder:"N" help:"Blocks in the KV cache (default: what the weights leave room for)."`
	GPUMemoryUtilization float64 `yaml:"gpu-memory-utilization,omitempty" name:"gpu-memory-utilization" max:"1" group:"Scheduler" placeholder:"SHARE" help:"The share of a device's memory for the weights and the KV cache (default: that of --server-version, else 0.9)."`
	EnablePrefixCaching  *bool   `yaml:"enable-prefix-caching,omitempty" negatable:"" group:"Scheduler" help:"Use the prefix cache (default: on)."`
}

// Lengths stand apart from Scheduler for the commands that take a list of budgets, and whose
// workload has a --max-model-len of its own.
type Lengths struct {
	MaxNumBatchedTokens int `yaml:"max-num-batched-tokens,omitempty" group:"Scheduler" placeholder:"N" help:"The token budget: most tokens in a step (default: vLLM's for the device)."`
	MaxModelLen         int `yaml:"max-model-len,omitempty" group:"Scheduler" placeholder:"N" help:"Most tokens of prompt and output together (default: the model's limit)."`
}

// WarnOfSplitBudget warns of a list of token budgets, such as 8,192, that may have been meant as one number.
func WarnOfSplitBudget(budgets []int, warnf func(format string, args ...any)) {
	for i := 1; i < len(budgets); i++ {
		first, second := budgets[i-1], budgets[i]
		powerOfTwo := second > first && second&(second-1) == 0 // as in 64,128
		if first < 100 && second < 1000 && !powerOfTwo {
			warnf("--max-num-batched-tokens has the two budgets %d and %d; if you meant one, write %[1]d%03[2]d without a comma", first, second)
			return
		}
	}
}

// Cluster has the settings that put several servers behind one address.
type Cluster struct {
	Replicas        int           `yaml:"replicas,omitempty" max:"4096" group:"Cluster" placeholder:"N" help:"Servers that share the load, each with tp x dp x pp devices (default: 1)."`
	Route           serving.Route `yaml:"route,omitempty" group:"Cluster" placeholder:"ROUTE" help:"How requests are spread over replicas: round-robin (default), least-loaded, or sticky by conversation or prefix."`
	PrefillReplicas int           `yaml:"prefill-replicas,omitempty" max:"4096" group:"Cluster" placeholder:"N" help:"Disaggregate: further servers that do the prefills, and send their KV cache to the others."`
	PrefillTP       int           `yaml:"prefill-tp,omitempty" name:"prefill-tp" group:"Cluster" placeholder:"N" help:"Tensor-parallel size of a prefill replica (default: --tp)."`
	PrefillDP       int           `yaml:"prefill-dp,omitempty" name:"prefill-dp" group:"Cluster" placeholder:"N" help:"Data-parallel size of a prefill replica (default: 1)."`
}

// Over returns s, with what it leaves out taken from base: target.Over(flags).
func (s Settings) Over(base Settings) Settings {
	return Settings{s.Flags.Over(base.Flags), Overlay(s.Scheduler, base.Scheduler), Overlay(s.Lengths, base.Lengths), Overlay(s.Cluster, base.Cluster)}
}

// Over returns f, with what it leaves out taken from base: flags.Over(suite).
func (f Flags) Over(base Flags) Flags {
	f.Speculative = f.Speculative.over(base.Speculative)
	return Overlay(f, base)
}

// RelativeTo returns f as read from a file in dir: a model or device that is a path starts there.
func (f Flags) RelativeTo(dir string) Flags {
	for _, name := range []*string{&f.Model, &f.Device, &f.Speculative.Draft} {
		path := filepath.Join(dir, *name)
		if *name != "" && !filepath.IsAbs(*name) && (exists(path) || looksLikePath(*name)) {
			*name = path
		}
	}
	return f
}

// Reserved reports whether a setting's name is ours alone. Any other may also be an external
// model's own key, with values of its own, in --set and --to. The list can never grow.
func Reserved(name string) bool {
	return slices.Contains([]string{"model", "device", "tp", "weight-bits", "kv-bits", "scheduling", "expert-parallel", "eager"}, name)
}
