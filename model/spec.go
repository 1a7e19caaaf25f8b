package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/model/document"
)

// A Spec is what flags, a suite, a target or a log state of a deployment, before anything is
// looked up. A zero field is not stated; a setting for which zero is a value is an [Optional].
// Its JSON is that of a log's header, and [Settings] has its other names.
type Spec struct {
	Model          string          `json:"model,omitempty"`  // a catalogue name, a Hugging Face id or a path
	Config         json.RawMessage `json:"config,omitempty"` // the model's config.json, where a log carries it
	Device         string          `json:"device,omitempty"` // a catalogue name, the driver's name or a path
	TP             int             `json:"tp,omitempty"`
	PP             int             `json:"pp,omitempty"`          // pipeline stages
	DP             int             `json:"dp,omitempty"`          // data-parallel engines
	DType          string          `json:"dtype,omitempty"`       // of activations: "bfloat16", "float16", "float32"
	WeightBits     string          `json:"weight_bits,omitempty"` // "16", "8", "4", "fp8", or vLLM's name for a quantisation
	KVBits         string          `json:"kv_bits,omitempty"`
	ExpertParallel Optional[bool]  `json:"expert_parallel,omitzero"`
	Scheduling     string          `json:"scheduling,omitempty"`   // "sync" or "async"
	Eager          Optional[bool]  `json:"eager,omitzero"`         // no CUDA graphs
	NoHostTime     bool            `json:"no_host_time,omitempty"` // each step is the replay of one CUDA graph, as in vllm bench forward
	GraphTokens    int             `json:"max_cudagraph_capture_size,omitempty"`
	MemoryShare    float64         `json:"gpu_memory_utilization,omitempty"`
	Server         string          `json:"server,omitempty"`         // "vllm" if not stated
	ServerVersion  string          `json:"server_version,omitempty"` // its release, such as "0.32.0"
	TokenBudget    int             `json:"max_num_batched_tokens,omitempty"`
	MaxRequests    int             `json:"max_num_seqs,omitempty"`

	MaxModelLen         int            `json:"max_model_len,omitempty"`
	BlockSize           int            `json:"block_size,omitempty"`
	BlocksOverride      int            `json:"num_gpu_blocks_override,omitempty"`
	EnablePrefixCaching Optional[bool] `json:"enable_prefix_caching,omitzero"`

	RandomTokens Optional[bool] `json:"random_tokens,omitzero"` // the prompts are not text
	TopP         Optional[bool] `json:"top_p_sampling,omitzero"`

	AllToAll string `json:"all2all_backend,omitempty"` // vLLM's name

	SpeculativeTokens Optional[int] `json:"speculative_tokens,omitzero"`  // drafted for each request in a step
	SpeculativeMethod string        `json:"speculative_method,omitempty"` // vLLM's name, such as "mtp", "eagle3" or "ngram"
	DraftModel        string        `json:"draft_model,omitempty"`        // named as Model is
	Acceptance        float64       `json:"acceptance,omitempty"`         // accepted over drafted tokens

	Replicas        int           `json:"replicas,omitempty"`
	Route           Route         `json:"route,omitempty"`
	PrefillReplicas Optional[int] `json:"prefill_replicas,omitzero"`
	PrefillTP       int           `json:"prefill_tp,omitempty"`
	PrefillDP       int           `json:"prefill_dp,omitempty"`

	// The sizes that the server found, on one device. They beat our estimates.
	NumGPUBlocks int   `json:"num_gpu_blocks,omitempty"`
	KVTokens     int   `json:"kv_cache_tokens,omitempty"` // as vLLM prints them
	WeightBytes  int64 `json:"weight_bytes,omitempty"`

	// Lost names the settings that a log's lines were cut off before. They have no default.
	Lost []string `json:"lost,omitempty"`

	read *readModel // see WithModelRead
}

// A Route is a way to spread requests over replicas. The zero Route is RoundRobin.
type Route string

// The routes.
const (
	RoundRobin  Route = "round-robin"  // each replica in turn
	LeastLoaded Route = "least-loaded" // the one with the fewest requests in flight; equals take turns
	Sticky      Route = "sticky"       // the one that had the session before, and else the next in turn
	Prefix      Route = "prefix"       // one that was sent most of the prompt before, unless it is much busier than the others
)

// UnmarshalText refuses a name that is no route.
func (r *Route) UnmarshalText(text []byte) (err error) {
	*r, err = parseRoute(string(text))
	return err
}

// Over returns s, with what it leaves out taken from base: target.Over(source). If that changes
// base's server, the sizes that it found no longer hold.
func (s Spec) Over(base Spec) Spec {
	changes := func(row Setting) bool {
		return row.Group != ClusterGroup && row.text(&s) != "" && row.text(&s) != row.text(&base)
	}
	if base.hasSizes() && slices.ContainsFunc(settings, changes) {
		base = base.WithoutSizes()
	}
	return s.over(base)
}

func (s Spec) over(base Spec) Spec {
	if len(s.Config) > 0 || s.Model != "" && s.Model != base.Model {
		base.Config, base.read = s.Config, s.read
	}
	if s.hasSizes() {
		base.NumGPUBlocks, base.KVTokens, base.WeightBytes = s.NumGPUBlocks, s.KVTokens, s.WeightBytes
	}
	base.NoHostTime, base.Server, base.Lost = base.NoHostTime || s.NoHostTime, cmp.Or(s.Server, base.Server), slices.Concat(s.Lost, base.Lost)
	for _, row := range settings {
		row.lay(&s, &base)
	}
	return base
}

func (s Spec) hasSizes() bool { return s.NumGPUBlocks > 0 || s.KVTokens > 0 || s.WeightBytes > 0 }

// WithoutSizes returns s without what its server found, which varies from start to start.
func (s Spec) WithoutSizes() Spec {
	s.NumGPUBlocks, s.KVTokens, s.WeightBytes = 0, 0, 0
	return s
}

// Only returns the settings of some groups.
func (s Spec) Only(groups ...Group) (part Spec) {
	for _, row := range Settings(groups...) {
		row.lay(&s, &part)
	}
	return part
}

// Stated returns the text of each setting that has a value, by its name.
func (s Spec) Stated() map[string]string {
	return lo.FilterSliceToMap(settings, func(row Setting) (string, string, bool) { return row.Name, row.text(&s), row.text(&s) != "" })
}

// Set reads a value into the setting of that name.
func (s *Spec) Set(name, text string) error {
	row, ok := LookupSetting(name)
	if !ok {
		return document.Unknown("setting", name, SettingNames())
	}
	return row.set(s, text)
}

// Check refuses a value that [Spec.Set] would not take.
func (s Spec) Check() error {
	for _, row := range settings {
		text := row.text(&s)
		if text == "" || row.Kind == Text {
			continue
		}
		err := row.set(new(Spec), text)
		if err != nil {
			return fmt.Errorf("--%s: %w", row.Name, err)
		}
	}
	return nil
}

// Placeholders returns what an external model is told of one server. A value is empty if nothing states it.
func (s Spec) Placeholders() map[string]string {
	s.TP, s.DP, s.PP = cmp.Or(s.TP, 1), cmp.Or(s.DP, 1), cmp.Or(s.PP, 1)
	values := map[string]string{}
	for _, row := range Settings(DeploymentGroup, SchedulerGroup) {
		values[Placeholder(row.Name)] = row.text(&s)
	}
	values["speculative"] = strconv.Itoa(s.SpeculativeTokens.Value)
	return values
}

// Placeholder returns a setting's name as an external model and a log's header know it.
func Placeholder(name string) string { return strings.ReplaceAll(name, "-", "_") }

// RelativeTo returns s as read from a file in dir: a model or device that is a path starts there.
func (s Spec) RelativeTo(dir string) Spec {
	for _, name := range []*string{&s.Model, &s.Device, &s.DraftModel} {
		path := filepath.Join(dir, *name)
		if *name != "" && !filepath.IsAbs(*name) && (exists(path) || looksLikePath(*name)) {
			*name = path
		}
	}
	return s
}

// YAMLKeys lists the settings that a suite may state.
func (Spec) YAMLKeys() []string { return SettingNames(DeploymentGroup) }

// UnmarshalYAML reads those keys of a mapping that are among [Spec.YAMLKeys].
func (s *Spec) UnmarshalYAML(node *yaml.Node) error {
	var values map[string]yaml.Node
	err := node.Decode(&values)
	for _, name := range s.YAMLKeys() {
		value, text := values[name], ""
		err = cmp.Or(err, value.Decode(&text))
		if err == nil && text != "" {
			err = s.Set(name, text)
			if err != nil {
				return fmt.Errorf("line %d: %s: %w", value.Line, name, err)
			}
		}
	}
	return err
}

// MarshalYAML writes what [Spec.UnmarshalYAML] reads.
func (s Spec) MarshalYAML() (any, error) {
	mapping := &yaml.Node{Kind: yaml.MappingNode}
	for _, row := range settings {
		value := &yaml.Node{Kind: yaml.ScalarNode, Value: row.text(&s)}
		if row.Kind == Text {
			value.Tag = "!!str"
		}
		if row.Group == DeploymentGroup && value.Value != "" {
			mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: row.Name}, value)
		}
	}
	return mapping, nil
}
