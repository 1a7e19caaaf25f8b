package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/human"
)

// A Setting is one thing that a [Spec] can state, as users name it.
type Setting struct {
	// Name is its flag, and its key in a suite and a target. With underscores it is an
	// external model's placeholder and the key in a log's header.
	Name  string
	Short rune   // its flag of one letter, or 0
	Form  string // of its value, in a command's help
	Group Group
	field
	Help string
}

// A Group is the settings that commands take together.
type Group string

// The groups of settings.
const (
	DeploymentGroup Group = "Deployment" // decides a batch's time
	SchedulerGroup  Group = "Scheduler"  // decides which batches there are
	ClusterGroup    Group = "Cluster"    // puts several servers behind one address
)

// A Kind is the type of a setting's value.
type Kind int

// The kinds of setting.
const (
	Text   Kind = iota
	Switch      // true or false; its name alone turns it on
	Count       // a whole number
	Share       // above 0, and at most 1
)

var settings = []Setting{
	{"model", 'm', "NAME|PATH", DeploymentGroup, textField(func(s *Spec) *string { return &s.Model }),
		"The model: a catalogue name, a Hugging Face id, or a config.json or its folder."},
	{"device", 'd', "NAME|PATH", DeploymentGroup, textField(func(s *Spec) *string { return &s.Device }),
		"The GPU or other device: a catalogue name, the name that the driver prints, or a YAML file."},
	{"tp", 'g', "N", DeploymentGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.TP }),
		"Tensor-parallel size (default: 1)."},
	{"dp", 0, "N", DeploymentGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.DP }),
		"Data-parallel size: engines that share the experts (default: 1)."},
	{"pp", 0, "N", DeploymentGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.PP }),
		"Pipeline-parallel size (default: 1)."},
	{"expert-parallel", 0, "", DeploymentGroup, switchField(func(s *Spec) *Optional[bool] { return &s.ExpertParallel }),
		"Use expert parallelism (EP): each device holds some experts whole."},
	{"all2all-backend", 0, "NAME", DeploymentGroup, textField(func(s *Spec) *string { return &s.AllToAll }),
		"With --dp and EP, how tokens reach the experts: vLLM's name, such as deepep_low_latency (default: vLLM's)."},
	{"weight-bits", 'w', "BITS", DeploymentGroup, textField(func(s *Spec) *string { return &s.WeightBits }),
		"Precision of the weights: 16, 8, 4, fp8, int8, w8a16, awq, gptq, mxfp4, nvfp4 or vLLM's name (default: the checkpoint's)."},
	{"kv-bits", 0, "BITS", DeploymentGroup, textField(func(s *Spec) *string { return &s.KVBits }),
		"Precision of the KV cache: 16, 8, fp8, 4 or vLLM's name (default: the checkpoint's)."},
	{"dtype", 0, "TYPE", DeploymentGroup, textField(func(s *Spec) *string { return &s.DType }),
		"Type of the activations: bfloat16, float16 or float32 (default: 16 bits)."},
	{"scheduling", 0, "sync|async", DeploymentGroup, textField(func(s *Spec) *string { return &s.Scheduling }),
		"Whether the host's work adds to a step or overlaps it (default: async)."},
	{"eager", 0, "", DeploymentGroup, switchField(func(s *Spec) *Optional[bool] { return &s.Eager }),
		"The server runs without CUDA graphs (--enforce-eager)."},
	{"speculative", 0, "K[,acceptance=P]", DeploymentGroup, field{Text, (*Spec).speculationText, (*Spec).setSpeculation, (*Spec).laySpeculation},
		"Draft K tokens a step, of which a share P is accepted. Add method=mtp, eagle, eagle3 or ngram, or draft=MODEL."},
	{"random-tokens", 0, "", DeploymentGroup, switchField(func(s *Spec) *Optional[bool] { return &s.RandomTokens }),
		"The prompts are random tokens, as load generators draw them; real text reaches more experts (default: on, unless a trace or a prompts file gives the requests)."},
	{"top-p-sampling", 0, "", DeploymentGroup, switchField(func(s *Spec) *Optional[bool] { return &s.TopP }),
		"Requests sample with top-p or top-k, which costs more than greedy decoding."},
	{"max-cudagraph-capture-size", 0, "N", DeploymentGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.GraphTokens }),
		"Most tokens in a step that runs in a CUDA graph (default: vLLM's for the device)."},
	{"server-version", 0, "RELEASE", DeploymentGroup, textField(func(s *Spec) *string { return &s.ServerVersion }),
		"vLLM's release, such as 0.32.0, for its defaults and kernels (default: as 0.32, but that PP's stages take turns under async scheduling, as was measured)."},

	{"max-num-seqs", 0, "N", SchedulerGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.MaxRequests }),
		"Most requests running at once (default: vLLM's for the device)."},
	{"block-size", 0, "N", SchedulerGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.BlockSize }),
		"Tokens in a block of the KV cache (default: 16)."},
	{"num-gpu-blocks-override", 0, "N", SchedulerGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.BlocksOverride }),
		"Blocks in the KV cache (default: what the weights leave room for)."},
	{"gpu-memory-utilization", 0, "SHARE", SchedulerGroup, newField(Share, parseShare, func(s *Spec) *float64 { return &s.MemoryShare }),
		"The share of a device's memory for the weights and the KV cache (default: that of --server-version, else 0.92)."},
	{"enable-prefix-caching", 0, "", SchedulerGroup, switchField(func(s *Spec) *Optional[bool] { return &s.EnablePrefixCaching }),
		"Use the prefix cache (default: on)."},
	{"max-num-batched-tokens", 0, "N", SchedulerGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.TokenBudget }),
		"The token budget: most tokens in a step (default: vLLM's for the device)."},
	{"max-model-len", 0, "N", SchedulerGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.MaxModelLen }),
		"Most tokens of prompt and output together (default: the model's limit)."},

	{"replicas", 0, "N", ClusterGroup, countField(maxDevices, func(s *Spec) *int { return &s.Replicas }),
		"Servers that share the load, each with tp x dp x pp devices (default: 1)."},
	{"route", 0, "ROUTE", ClusterGroup, newField(Text, parseRoute, func(s *Spec) *Route { return &s.Route }),
		"How requests are spread over replicas: round-robin (default), least-loaded, sticky by conversation, or prefix, which is cache-aware."},
	{"prefill-replicas", 0, "N", ClusterGroup, newField(Count, parseReplicas, func(s *Spec) *Optional[int] { return &s.PrefillReplicas }),
		"Disaggregate: further servers that do the prefills, and send their KV cache to the others."},
	{"prefill-tp", 0, "N", ClusterGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.PrefillTP }),
		"Tensor-parallel size of a prefill replica (default: --tp)."},
	{"prefill-dp", 0, "N", ClusterGroup, countField(math.MaxInt32, func(s *Spec) *int { return &s.PrefillDP }),
		"Data-parallel size of a prefill replica (default: 1)."},
}

// Settings lists the settings of some groups, or all of them.
func Settings(groups ...Group) []Setting {
	return slices.DeleteFunc(slices.Clone(settings), func(row Setting) bool { return len(groups) > 0 && !slices.Contains(groups, row.Group) })
}

// SettingNames lists the names of [Settings].
func SettingNames(groups ...Group) []string {
	return lo.Map(Settings(groups...), func(row Setting, _ int) string { return row.Name })
}

// LookupSetting finds a setting by its name.
func LookupSetting(name string) (Setting, bool) {
	return lo.Find(settings, func(row Setting) bool { return row.Name == name })
}

// A field is where a Spec keeps a setting.
type field struct {
	Kind Kind
	text func(*Spec) string // empty if it is not stated
	set  func(*Spec, string) error
	lay  func(top, base *Spec) // copies it to base, if top states it
}

func newField[T comparable](kind Kind, parse func(string) (T, error), in func(*Spec) *T) field {
	var unstated T
	text := func(s *Spec) string {
		if *in(s) == unstated {
			return ""
		}
		optional, ok := any(in(s)).(interface{ text() string })
		if ok {
			return optional.text()
		}
		return fmt.Sprint(*in(s))
	}
	set := func(s *Spec, text string) (err error) {
		*in(s), err = parse(text)
		return err
	}
	return field{kind, text, set, func(top, base *Spec) { *in(base) = cmp.Or(*in(top), *in(base)) }}
}

func textField(in func(*Spec) *string) field {
	return newField(Text, func(text string) (string, error) { return text, nil }, in)
}

func countField(most int, in func(*Spec) *int) field {
	return newField(Count, func(text string) (int, error) { return parseCount(text, 1, most) }, in)
}

func switchField(in func(*Spec) *Optional[bool]) field { return newField(Switch, parseSwitch, in) }

// parseCount takes 4.0, as programs write it, but not 4.000, which may be four thousand.
func parseCount(text string, least, most int) (int, error) {
	n, err := strconv.Atoi(strings.TrimSuffix(strings.ReplaceAll(text, "_", ""), ".0"))
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("expected a whole number from %d to %d, not %q", least, most, text)
	}
	return n, nil
}

func parseReplicas(text string) (Optional[int], error) {
	n, err := parseCount(text, 0, maxDevices)
	return Some(n), err
}

func parseShare(text string) (float64, error) {
	share, err := strconv.ParseFloat(text, 64)
	if err != nil || !(share > 0 && share <= 1) {
		return 0, fmt.Errorf("expected a share above 0 and at most 1, not %q", text)
	}
	return share, nil
}

func parseSwitch(text string) (Optional[bool], error) {
	switch strings.ToLower(text) {
	case "true", "t", "yes", "y", "on", "1":
		return Some(true), nil
	case "false", "f", "no", "n", "off", "0":
		return Some(false), nil
	}
	return Optional[bool]{}, fmt.Errorf("expected true or false, not %q", text)
}

func parseRoute(text string) (Route, error) {
	names := []string{string(RoundRobin), string(LeastLoaded), string(Sticky), string(Prefix)}
	if !slices.Contains(names, text) {
		return "", document.Unknown("route", text, names)
	}
	return Route(text), nil
}

// SpeculationKeys lists what may follow the number of tokens in the setting "speculative".
func SpeculationKeys() []string { return []string{"acceptance", "method", "draft"} }

// setSpeculation reads K[,acceptance=P][,method=M][,draft=MODEL]. Without K it keeps that of the log or the source.
func (s *Spec) setSpeculation(text string) (err error) {
	s.SpeculativeTokens, s.Acceptance, s.SpeculativeMethod, s.DraftModel = Optional[int]{}, 0, "", ""
	for i, part := range strings.Split(text, ",") {
		key, value, hasKey := strings.Cut(part, "=")
		if !hasKey && i == 0 {
			key, value = "", key
		}
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		_, notNumber := strconv.Atoi(key)
		switch {
		case value == "" || notNumber == nil:
			return errors.New("write K[,acceptance=P][,method=M][,draft=MODEL], as in 3,acceptance=0.7")
		case key == "":
			tokens, err := strconv.Atoi(value)
			if err != nil || tokens < 0 {
				return fmt.Errorf("%q is not a number of tokens to draft; write it as in 3,acceptance=0.7", value)
			}
			s.SpeculativeTokens = Some(tokens)
		case key == "acceptance":
			s.Acceptance, err = parseShare(value)
			if err != nil {
				return fmt.Errorf("acceptance=%s: expected the share of drafted tokens that are accepted, above 0 and at most 1", value)
			}
		case key == "method":
			s.SpeculativeMethod = value
		case key == "draft":
			s.DraftModel = value
		default:
			return document.Unknown("key", key, SpeculationKeys())
		}
	}
	return nil
}

func (s *Spec) speculationText() string {
	var parts human.Notes
	parts.AddIf(s.SpeculativeTokens.Known, "%d", s.SpeculativeTokens.Value)
	parts.AddIf(s.Acceptance > 0, "acceptance=%g", s.Acceptance)
	parts.AddIf(s.SpeculativeMethod != "", "method=%s", s.SpeculativeMethod)
	parts.AddIf(s.DraftModel != "", "draft=%s", s.DraftModel)
	return strings.Join(parts, ",")
}

// laySpeculation keeps a method and its draft together. No tokens turn all of it off.
func (s *Spec) laySpeculation(base *Spec) {
	if s.SpeculativeTokens == Some(0) {
		base.Acceptance, base.SpeculativeMethod, base.DraftModel = 0, "", ""
	}
	if s.SpeculativeMethod != "" && s.SpeculativeMethod != base.SpeculativeMethod {
		base.DraftModel = ""
	}
	base.SpeculativeTokens, base.Acceptance = cmp.Or(s.SpeculativeTokens, base.SpeculativeTokens), cmp.Or(s.Acceptance, base.Acceptance)
	base.SpeculativeMethod, base.DraftModel = cmp.Or(s.SpeculativeMethod, base.SpeculativeMethod), cmp.Or(s.DraftModel, base.DraftModel)
}
