// Package describe says what a deployment is: its sizes, the time of one batch on it, and the
// commands that start it. It lists the catalogues too.
package describe

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/report"
)

// A deployment is the JSON of show.
type deployment struct {
	Schema           string   `json:"schema"`
	Model            string   `json:"model"`
	Parameters       int64    `json:"parameters"`
	ActiveParameters int64    `json:"active_parameters"`
	Layers           []string `json:"layers"`

	Device         model.Device `json:"device"`
	DeviceSource   string       `json:"device_source,omitempty"`
	DefaultsSource string       `json:"defaults_source"`
	TP             int          `json:"tp"`
	DP             int          `json:"dp"`
	PP             int          `json:"pp"`
	Devices        int          `json:"devices"`
	AllToAll       string       `json:"all2all_backend,omitempty"` // between engines that share experts
	ExpertParallel bool         `json:"expert_parallel"`
	WeightBits     string       `json:"weight_bits"`
	KVBits         int          `json:"kv_bits"`
	KVFormat       string       `json:"kv_format,omitempty"`
	Scheduling     string       `json:"scheduling"`
	Eager          bool         `json:"eager"`

	SpeculativeTokens int     `json:"speculative_tokens,omitempty"`
	SpeculativeMethod string  `json:"speculative_method,omitempty"`
	Acceptance        float64 `json:"acceptance,omitempty"`

	WeightBytesPerGPU     int64 `json:"weight_bytes_per_gpu"`
	EncoderBytesPerGPU    int64 `json:"encoder_bytes_per_gpu,omitempty"`
	KVBytesPerToken       int64 `json:"kv_bytes_per_token"` // of the whole model, each value counted once
	KVBytesPerTokenPerGPU int64 `json:"kv_bytes_per_token_per_gpu"`
	StateBytesPerGPU      int64 `json:"state_bytes_per_request_per_gpu"`
	CacheBytesPerGPU      int64 `json:"cache_bytes_per_gpu"`
	KVCapacity            int   `json:"kv_capacity_tokens"`
	Fits                  bool  `json:"fits"`

	WeightsLogged bool `json:"weights_logged"` // the log states them; otherwise they are estimates
	CacheLogged   bool `json:"cache_logged"`

	MaxLength   model.Optional[int] `json:"max_model_len"`
	TokenBudget int                 `json:"max_num_batched_tokens"`
	MaxRequests int                 `json:"max_num_seqs"`
	Hosts       int                 `json:"hosts"`

	BlockSize   int           `json:"block_size"`
	Blocks      int           `json:"blocks"`
	Concurrency []concurrency `json:"concurrency"`

	Warnings []string `json:"warnings"`
}

// concurrency is how many decoding requests of a length an engine's cache holds.
type concurrency struct {
	Tokens      int   `json:"tokens"`
	BytesPerGPU int64 `json:"bytes_per_gpu"` // of one request
	Requests    int   `json:"requests"`
}

// Show sizes d, with a cache in blocks of that many tokens, or of the default for 0.
func Show(d model.Deployment, blockSize int, warnings []model.Warning) *report.Document {
	memory, whole := d.Memory(), d
	whole.TP, whole.DP, whole.PP = 1, 1, 1
	s := deployment{
		Schema: "stepcheck.deployment/1", Model: d.Model.Name, Layers: d.Model.Layers(), MaxLength: stated(cmp.Or(d.MaxLength, d.Model.MaxLength())),
		Device: d.Device, DeviceSource: d.Device.Source(), DefaultsSource: d.Device.DefaultsSource(),
		TP: d.TP, DP: d.DP, PP: d.PP, Devices: d.Devices(), Hosts: d.Hosts(), AllToAll: d.Exchange(), ExpertParallel: d.ExpertParallel,
		WeightBits: d.WeightBits, KVBits: d.KVBits, KVFormat: d.KVFormat, Scheduling: d.Scheduling, Eager: d.Eager,
		SpeculativeTokens: d.Speculation.Tokens, SpeculativeMethod: d.Speculation.Method, Acceptance: d.Speculation.Acceptance,
		WeightBytesPerGPU: memory.WeightBytes, EncoderBytesPerGPU: memory.EncoderBytes, WeightsLogged: memory.LoggedWeights,
		KVBytesPerToken: whole.Memory().KVBytesPerToken, KVBytesPerTokenPerGPU: memory.KVBytesPerToken, StateBytesPerGPU: memory.StateBytes,
		CacheBytesPerGPU: memory.CacheBytes, KVCapacity: memory.KVCapacity, CacheLogged: memory.LoggedCache, Fits: d.Fits(nil), Warnings: texts(warnings),
	}
	s.TokenBudget, s.MaxRequests = d.Limits()
	s.sizeRequests(d, blockSize)
	s.Parameters, s.ActiveParameters = d.Model.Parameters()
	return &report.Document{Facts: s.facts(d.Layout()), Data: s}
}

func (s *deployment) sizeRequests(d model.Deployment, blockSize int) {
	cache, longest := d.KVCache(blockSize), s.MaxLength.Or(131072)
	s.BlockSize, s.Blocks = cache.BlockSize, cache.Blocks
	for _, tokens := range lo.Uniq([]int{min(1024, longest), min(8192, longest), min(32768, longest), longest}) {
		held := max(1, cache.Held(tokens-1, 1))
		s.Concurrency = append(s.Concurrency, concurrency{tokens, int64(held) * cache.BlockBytes, cache.Blocks / held})
	}
}

// facts is a list in the making. A fact without a name continues the one before it.
type facts []report.Fact

func (f *facts) add(known bool, name, format string, args ...any) {
	if known {
		*f = append(*f, report.Fact{Name: name, Value: fmt.Sprintf(format, args...)})
	}
}

func (s deployment) facts(layout []string) (f facts) {
	d := s.Device
	f.add(s.ActiveParameters == s.Parameters, "model", "%s: %s parameters", s.Model, count(s.Parameters))
	f.add(s.ActiveParameters != s.Parameters, "model", "%s: %s parameters, %s active", s.Model, count(s.Parameters), count(s.ActiveParameters))
	for _, layers := range s.Layers {
		f.add(true, "", "%s", layers)
	}
	f.add(true, "device", "%s: %s", d.ID, d.Name)
	f.add(true, "", "dense TFLOPS: %s", rates(d))
	f.add(d.LinkGBs > 0, "", "%g GiB at %g GB/s; link: %s, %g GB/s one way", d.MemoryGB, d.BandwidthGBs, d.Link, d.LinkGBs)
	f.add(d.LinkGBs == 0, "", "%g GiB at %g GB/s; link: none", d.MemoryGB, d.BandwidthGBs)
	f.add(d.NodeSize > 0, "", "%d to a node; network: %g GB/s one way for each", d.NodeSize, d.NetworkGBs)
	f.add(s.DeviceSource != "", "", "figures from %s", s.DeviceSource)
	f.add(true, "defaults", "of the family %s, from %s", d.Family, s.DefaultsSource)
	f.add(true, "parallelism", "%s", s.parallelism(layout))
	f.add(true, "precision", "weights %s, KV %s", bits(s.WeightBits), bits(cmp.Or(s.KVFormat, strconv.Itoa(s.KVBits))))
	f.add(s.SpeculativeTokens > 0, "speculation", "%s", s.speculation())
	f.add(true, "scheduling", "%s; up to %s tokens and %s requests a step", s.Scheduling, count(s.TokenBudget), count(s.MaxRequests))
	f.add(s.Eager, "", "eager: no CUDA graphs")
	f.add(s.MaxLength.Known, "context", "up to %s tokens a request", count(s.MaxLength.Value))
	return append(f, s.memory()...)
}

func (s deployment) parallelism(layout []string) string {
	parts := human.Notes{strings.Join(append([]string{"tp " + strconv.Itoa(s.TP)}, layout...), ", ")}
	parts.AddIf(s.Devices > s.TP || s.Hosts > 1, ": %d GPUs", s.Devices)
	parts.AddIf(s.Hosts > 1, " in %d hosts", s.Hosts)
	parts.AddIf(s.AllToAll != "", ", in lockstep, with all-to-all by %s", s.AllToAll)
	return strings.Join(parts, "")
}

func (s deployment) speculation() string {
	text := fmt.Sprintf("%s a step by %s", human.Plural(s.SpeculativeTokens, "token"), s.SpeculativeMethod)
	if s.Acceptance > 0 {
		text += fmt.Sprintf("; with %.0f%% accepted, a decode yields %.2f", 100*s.Acceptance, 1+s.Acceptance*float64(s.SpeculativeTokens))
	}
	return text
}

func (s deployment) memory() (f facts) {
	capacity := count(s.KVCapacity) + " tokens an engine"
	if float64(s.CacheBytesPerGPU) < s.Device.MemoryGB*(1<<30) { // not so if the server spreads each context over devices
		capacity += ", in " + human.Bytes(s.CacheBytesPerGPU) + " per GPU"
	}
	f.add(true, "weights", "%s", sized(s.WeightsLogged, human.Bytes(s.WeightBytesPerGPU)+" per GPU"))
	f.add(s.EncoderBytesPerGPU > 0, "", "and %s for the vision encoder", human.Bytes(s.EncoderBytesPerGPU))
	f.add(true, "KV a token", "%s bytes per GPU, %s for the whole model", count(s.KVBytesPerTokenPerGPU), count(s.KVBytesPerToken))
	f.add(s.StateBytesPerGPU > 0, "state a request", "%s per GPU, from the same memory as the KV", human.Bytes(s.StateBytesPerGPU))
	f.add(!s.Fits, "KV capacity", "none: the model does not fit")
	f.add(s.Fits, "KV capacity", "%s", sized(s.CacheLogged, capacity))
	longest := s.Concurrency[len(s.Concurrency)-1]
	f.add(s.StateBytesPerGPU > 0 && longest.Requests*longest.Tokens > 2*s.KVCapacity, "", "as vLLM before 0.21 counts them; it holds")
	for _, c := range s.Concurrency {
		f.add(s.Fits, "", "%s of %s tokens, at %s each", human.Plural(c.Requests, "request"), count(c.Tokens), human.Bytes(c.BytesPerGPU))
	}
	return f
}

func sized(logged bool, size string) string {
	if logged {
		return size + ", as logged"
	}
	return "about " + size
}

func rates(d model.Device) string {
	var rates human.Notes
	for i, rate := range []float64{d.BF16TFLOPS, d.FP8TFLOPS, d.INT8TOPS, d.FP4TFLOPS} {
		rates.AddIf(rate > 0, "%g %s", rate, []string{"bf16", "fp8", "int8", "fp4"}[i])
	}
	return strings.Join(rates, ", ")
}

func bits(format string) string {
	if strings.Trim(format, "0123456789") == "" {
		return format + "-bit"
	}
	return format
}

func texts(warnings []model.Warning) []string {
	return lo.Map(warnings, func(w model.Warning, _ int) string { return w.String() })
}

func count[T int | int64](n T) string { return human.Count(int(n)) }

// stated takes 0 for a figure that is not known.
func stated[T int | float64](v T) model.Optional[T] { return model.Optional[T]{Value: v, Known: v > 0} }

func listing(key string, values any, section report.Section) *report.Document {
	return &report.Document{Sections: []report.Section{section}, Data: map[string]any{"schema": "stepcheck.list/1", key: values}}
}

// Models lists the model catalogue.
func Models() *report.Document {
	type entry struct {
		Name       string              `json:"name"`
		Parameters int64               `json:"parameters"`
		Active     int64               `json:"active_parameters"`
		MaxLength  model.Optional[int] `json:"max_model_len"`
		Layers     []string            `json:"layers"`
	}
	var entries []entry
	for _, m := range model.Models() {
		e := entry{Name: m.Name, MaxLength: stated(m.MaxLength()), Layers: m.Layers()}
		e.Parameters, e.Active = m.Parameters()
		entries = append(entries, e)
	}
	billions := func(n float64) string { return fmt.Sprintf("%.1f B", n/1e9) }
	return listing("models", entries, report.Section{Table: report.NewTable(entries,
		report.Text("", "name", func(e entry) string { return e.Name }),
		report.Number("", "parameters", billions, func(e entry) int64 { return e.Parameters }),
		report.Number("", "active", billions, func(e entry) int64 { return e.Active }),
		report.Number("", "context", human.Whole, func(e entry) model.Optional[int] { return e.MaxLength }),
	)})
}

// Devices lists the device catalogue.
func Devices() *report.Document {
	figure := func(name string, of func(model.Device) float64) report.Column[model.Device] {
		return report.Number("", name, human.Whole, func(d model.Device) model.Optional[float64] { return stated(of(d)) })
	}
	return listing("devices", model.Devices(), report.Section{Table: report.NewTable(model.Devices(),
		report.Text("", "name", func(d model.Device) string { return d.ID }),
		report.Text("", "family", func(d model.Device) string { return d.Family }),
		figure("bf16 TFLOPS", func(d model.Device) float64 { return d.BF16TFLOPS }),
		figure("fp8", func(d model.Device) float64 { return d.FP8TFLOPS }),
		figure("fp4", func(d model.Device) float64 { return d.FP4TFLOPS }),
		figure("GiB", func(d model.Device) float64 { return d.MemoryGB }),
		figure("GB/s", func(d model.Device) float64 { return d.BandwidthGBs }),
		report.Text("", "link", func(d model.Device) string { return d.Link }),
		figure("link GB/s", func(d model.Device) float64 { return d.LinkGBs }),
	)})
}

// Formats lists the log formats.
func Formats() *report.Document {
	var items []report.Item
	for _, f := range parse.Formats() {
		text := fmt.Sprintf("%s (detail: %s; clocks: %s)", f.Description, f.Detail, strings.Join(f.Clocks, ", "))
		items = append(items, report.Item{Label: f.Name, Text: text})
	}
	return listing("formats", parse.Formats(), report.Section{Items: items})
}
