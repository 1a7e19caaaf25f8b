package cost

import (
	"cmp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// A Parameter is one of the few numbers that turn datasheet peaks into real times.
type Parameter int

// The parameters, which docs/model.md explains.
const (
	GEMMEfficiency Parameter = iota
	NarrowEfficiency
	WeightOnlyRows
	MemoryEfficiency
	PackedEfficiency
	Quantisers
	ElementwiseEfficiency
	KernelTime
	AttentionEfficiency
	AttentionRamp
	KVEfficiency
	KVTailTime
	MixedRereads
	UnevenContexts
	NarrowKVRows
	ExpertEfficiency
	ExpertMemoryEfficiency
	ExpertPadding
	ExpertRamp
	ExpertKernels
	ExpertLaunches
	RoutingSpread
	RoutingSkew
	LinkLatency
	LinkLatencyGrowth
	LinkRamp
	LinkEfficiency
	LinkScaling
	StageStall
	HostTime
	RequestTime
	LaunchTime
	FrontEndTime
	FrontEndRequestTime
	FrontEndTokenTime
	Level
	NumParameters
)

// parameterNames are those of the files. A time's ends in _s.
var parameterNames = strings.Fields(`gemm_efficiency narrow_gemm_efficiency weight_only_rows
	memory_efficiency packed_efficiency quantisers elementwise_efficiency kernel_s
	attention_efficiency attention_ramp kv_efficiency kv_tail_s mixed_rereads uneven_contexts narrow_kv_rows
	expert_efficiency expert_memory_efficiency expert_padding expert_ramp expert_kernels expert_launches routing_spread routing_skew
	link_latency_s link_latency_growth link_ramp_s link_efficiency link_scaling stage_stall
	host_s request_s launch_s front_end_s front_end_request_s front_end_token_s level`)

func (p Parameter) String() string { return parameterNames[p] }

// ParameterNames lists the names, in order.
func ParameterNames() []string { return slices.Clone(parameterNames) }

// Parameters holds a value for each parameter.
type Parameters [NumParameters]float64

// An Owner is what a parameter belongs to, which decides who shares it.
type Owner string

// The owners.
const (
	OfDevice     Owner = "device"
	OfGEMM       Owner = "gemm" // the kernel for dense products in 8 or 4 bits
	OfAttention  Owner = "attention"
	OfExperts    Owner = "experts"
	OfRouting    Owner = "routing"
	OfLink       Owner = "link"
	OfScheduling Owner = "scheduling"
	OfHost       Owner = "host"
)

// A ParameterInfo is a parameter's row in numbers.yaml.
type ParameterInfo struct {
	Of                        Owner
	Start, Least, Most, Width float64
}

// Info describes the parameter.
func (p Parameter) Info() *ParameterInfo { return &numbers().infos[p] }

// Clamp returns the nearest value within the bounds.
func (i *ParameterInfo) Clamp(value float64) float64 { return min(max(value, i.Least), i.Most) }

// latent stands for the kernels of MLA and sparse attention, which have their own fits in numbers.yaml.
const latent = "latent"

// kernel names the code that an owner's parameters belong to on d, and the format that it works in. Either may be empty.
func (d *Deployment) kernel(of Owner) (name, format string) {
	switch of {
	case OfGEMM:
		return "", d.formatName(cmp.Or(d.Quantization.Main(arch.RoleMLP), d.Quantization.Main(arch.RoleAttention)), false)
	case OfExperts:
		return d.Picks.Experts, d.formatName(d.Quantization.Main(arch.RoleExpert), true)
	case OfAttention:
		switch {
		case d.Model.Has(arch.Attention.Latent) || d.Model.Has(arch.Attention.Sparse):
			return latent, ""
		case d.KV.Bits > 8:
			return d.Picks.Attention, ""
		}
		return d.Picks.Attention, "8-bit"
	case OfRouting:
		if d.Text {
			return "text", ""
		}
		return "random tokens", ""
	case OfLink:
		return d.Device.Link, ""
	case OfScheduling:
		if d.Sync {
			return "sync", ""
		}
		return "async", ""
	}
	return "", ""
}

func (d *Deployment) formatName(f arch.Format, ofExperts bool) string {
	switch peak := d.narrowPeak(f, ofExperts); {
	case f == arch.Format{}:
		return "16-bit"
	case peak == 0:
		return "weight-only"
	case f.Arithmetic == arch.Float8 && d.Quantization.Blocks:
		return "block fp8"
	}
	return f.Name
}

// Kernel names what an owner's parameters belong to on d, such as "marlin weight-only". It is empty for the device and the host.
func (d *Deployment) Kernel(of Owner) string {
	name, format := d.kernel(of)
	return strings.TrimSpace(name + " " + format)
}

// Format names the precision of the dense matrices or the experts, such as "block fp8".
func (d *Deployment) Format(of Owner) string {
	_, format := d.kernel(of)
	return format
}

// Groups names the deployments that share a factor on a parameter: all of them; those with one kernel,
// format or trait of devices; one family of devices; and one kernel on that family.
type Groups [4][]string

// Groups lists those whose factors apply to a parameter on d.
func (d *Deployment) Groups(p Parameter) Groups {
	of := p.Info().Of
	name, format := d.kernel(of)
	kernel := d.Kernel(of)
	traits := lo.Filter(d.Family.Traits, func(trait string, _ int) bool { return slices.Contains(numbers().Traits[trait], p.String()) })
	groups := Groups{{"all"}, append(lo.Compact(slices.Compact([]string{format, kernel, name})), traits...), {d.Family.Name}, {d.Family.Name + " " + kernel}}
	switch {
	case name == latent:
		return Groups{1: {latent}, 3: groups[3]}
	case of == OfRouting || of == OfScheduling || of == OfHost || d.Wired(p):
		return Groups{groups[0], groups[1]}
	case kernel == "":
		groups[3] = nil
	}
	return groups
}

// Wired reports whether a parameter tells how a host joins more than two cards, which is no trait of the card.
func (d *Deployment) Wired(p Parameter) bool {
	return d.Device.Link == vllm.PCIe && (p == LinkLatencyGrowth || p == LinkScaling)
}

// Factors multiply parameters, by group and then by the parameter's name.
type Factors map[string]map[string]float64

// Parameters returns the starts on d, times the estimates and then each fit's factors, held to the datasheet.
func (d *Deployment) Parameters(fits ...Factors) (values Parameters) {
	var groups [NumParameters]Groups
	for p := range NumParameters {
		groups[p] = d.Groups(p)
		values[p] = p.Info().Start * numbers().Estimates.on(p, groups[p])
	}
	for _, factors := range fits {
		values.Hold(true)
		for p := range values {
			values[p] *= factors.on(Parameter(p), groups[p])
		}
	}
	values.Hold(true)
	return values
}

// on returns the product of some groups' factors on a parameter.
func (f Factors) on(p Parameter, groups Groups) float64 {
	product := 1.0
	for _, group := range slices.Concat(groups[:]...) {
		product *= cmp.Or(f[group][p.String()], 1)
	}
	return product
}

// Defaults are the parameters without a calibration.
func (d *Deployment) Defaults() Parameters { return d.Parameters(Shipped().Kernels, Shipped().Runs) }

// Hold brings the values within their bounds. A calibration may pass the datasheet by a little, but physical ones do not.
func (p *Parameters) Hold(physical bool) {
	for i, info := range numbers().infos[:] {
		p[i] = info.Clamp(p[i])
	}
	if physical {
		p[GEMMEfficiency], p[NarrowEfficiency] = min(1, p[GEMMEfficiency]), min(1, p[NarrowEfficiency])
		p[PackedEfficiency] = min(p[PackedEfficiency], 1/p[MemoryEfficiency])
		p[ExpertMemoryEfficiency] = min(p[ExpertMemoryEfficiency], 1/p[MemoryEfficiency])
	}
}
