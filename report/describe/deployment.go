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
		Schema: "stepcheck.deployment/1", Model: d.Model.Name, Layers: d.Model.Layers(),
		Device: d.Device, DefaultsSource: d.Device.DefaultsSource(), TP: d.TP, DP: d.DP, ExpertParallel: d.ExpertParallel,
		WeightBits: d.WeightBits, KVBits: d.KVBits, Scheduling: d.Scheduling, Eager: d.Eager,
		WeightBytesPerGPU: memory.WeightBytes, EncoderBytesPerGPU: memory.EncoderBytes, KVBytesPerToken: whole.Memory().KVBytesPerToken,
		KVBytesPerTokenPerGPU: memory.KVBytesPerToken, StateBytesPerGPU: memory.StateBytes,
		CacheBytesPerGPU: memory.CacheBytes, KVCapacity: memory.KVCapacity, Fits: d.Fits(nil), Warnings: texts(warnings),
	}
	s.DeviceSource, s.PP, s.Devices, s.KVFormat = d.Device.Source(), d.PP, d.Devices(), d.KVFormat
	s.SpeculativeTokens, s.SpeculativeMethod, s.Acceptance = d.Speculation.Tokens, d.Speculation.Method, d.Speculation.Acceptance
	s.AllToAll = d.Exchange()
	s.WeightsLogged, s.CacheLogged, s.Hosts = memory.LoggedWeights, memory.LoggedCache, d.Hosts()
	s.TokenBudget, s.MaxRequests = d.Limits()
	longest := cmp.Or(d.MaxLength, d.Model.MaxLength())
	s.MaxLength = model.Optional[int]{Value: longest, Known: longest > 0}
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

func (f *facts) add(name, value string) { *f = append(*f, report.Fact{Name: name, Value: value}) }

func (s deployment) facts(layout string) (t facts) {
	size := count(s.Parameters) + " parameters"
	if s.ActiveParameters != s.Parameters {
		size += ", " + count(s.ActiveParameters) + " active"
	}
	t.add("model", s.Model+": "+size)
	for _, layers := range s.Layers {
		t.add("", layers)
	}
	d := s.Device
	t.add("device", d.ID+": "+d.Name)
	t.add("", rates(d))
	t.add("", fmt.Sprintf("%g GiB at %g GB/s; link: %s", d.MemoryGB, d.BandwidthGBs, cmp.Or(link(d), "none")))
	if d.NodeSize > 0 {
		t.add("", fmt.Sprintf("%d to a node; network: %g GB/s one way for each", d.NodeSize, d.NetworkGBs))
	}
	if s.DeviceSource != "" {
		t.add("", "figures from "+s.DeviceSource)
	}
	t.add("defaults", fmt.Sprintf("of the family %s, from %s", d.Family, s.DefaultsSource))
	t.add("parallelism", s.parallelism(layout))
	t.add("precision", fmt.Sprintf("weights %s, KV %s", bits(s.WeightBits), bits(cmp.Or(s.KVFormat, strconv.Itoa(s.KVBits)))))
	if s.SpeculativeTokens > 0 {
		t.add("speculation", s.speculation())
	}
	t.add("scheduling", fmt.Sprintf("%s; up to %s tokens and %s requests a step", s.Scheduling, count(s.TokenBudget), count(s.MaxRequests)))
	if s.Eager {
		t.add("", "eager: no CUDA graphs")
	}
	if s.MaxLength.Known {
		t.add("context", "up to "+count(s.MaxLength.Value)+" tokens a request")
	}
	s.addMemory(&t)
	return t
}

func (s deployment) parallelism(layout string) string {
	text := fmt.Sprintf("tp %d%s", s.TP, layout)
	if s.Devices > s.TP || s.Hosts > 1 {
		text += fmt.Sprintf(": %d GPUs", s.Devices)
	}
	if s.Hosts > 1 {
		text += fmt.Sprintf(" in %d hosts", s.Hosts)
	}
	if s.AllToAll != "" {
		text += ", in lockstep, with all-to-all by " + s.AllToAll
	}
	return text
}

func (s deployment) speculation() string {
	text := fmt.Sprintf("%s a step by %s", human.Plural(s.SpeculativeTokens, "token"), s.SpeculativeMethod)
	if s.Acceptance > 0 {
		text += fmt.Sprintf("; with %.0f%% accepted, a decode yields %.2f", 100*s.Acceptance, 1+s.Acceptance*float64(s.SpeculativeTokens))
	}
	return text
}

func (s deployment) addMemory(t *facts) {
	t.add("weights", sized(s.WeightsLogged, human.Bytes(s.WeightBytesPerGPU)+" per GPU"))
	if s.EncoderBytesPerGPU > 0 {
		t.add("", "and "+human.Bytes(s.EncoderBytesPerGPU)+" for the vision encoder")
	}
	t.add("KV a token", fmt.Sprintf("%s bytes per GPU, %s for the whole model", count(s.KVBytesPerTokenPerGPU), count(s.KVBytesPerToken)))
	if s.StateBytesPerGPU > 0 {
		t.add("state a request", human.Bytes(s.StateBytesPerGPU)+" per GPU, from the same memory as the KV")
	}
	if !s.Fits {
		t.add("KV capacity", "none: the model does not fit")
		return
	}
	capacity := count(s.KVCapacity) + " tokens an engine"
	if float64(s.CacheBytesPerGPU) < s.Device.MemoryGB*(1<<30) { // not so if the server spreads each context over devices
		capacity += ", in " + human.Bytes(s.CacheBytesPerGPU) + " per GPU"
	}
	t.add("KV capacity", sized(s.CacheLogged, capacity))
	for _, c := range s.Concurrency {
		t.add("", fmt.Sprintf("%s of %s tokens, at %s each", human.Plural(c.Requests, "request"), count(c.Tokens), human.Bytes(c.BytesPerGPU)))
	}
}

func sized(logged bool, size string) string {
	if logged {
		return size + ", as logged"
	}
	return "about " + size
}

func rates(d model.Device) string {
	text := fmt.Sprintf("dense TFLOPS: %g bf16", d.BF16TFLOPS)
	for i, rate := range []float64{d.FP8TFLOPS, d.INT8TOPS, d.FP4TFLOPS} {
		if rate > 0 {
			text += fmt.Sprintf(", %g %s", rate, []string{"fp8", "int8", "fp4"}[i])
		}
	}
	return text
}

func link(d model.Device) string {
	if d.LinkGBs == 0 {
		return ""
	}
	return fmt.Sprintf("%s, %g GB/s one way", d.Link, d.LinkGBs)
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
