package arch

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
)

// Arithmetic is the kind of unit that multiplies by a format's weights, where the device has it.
type Arithmetic int

// The kinds of arithmetic. Weight-only formats expand to Float16 before they multiply.
const (
	Float16 Arithmetic = iota
	Float8
	Int8
	Float4
)

// A Format is a way to store weights. The zero Format is the model's unquantised type.
type Format struct {
	Name       string
	Bits       float64 // of a weight, with its share of scales and zero points
	Arithmetic Arithmetic
}

// The formats. Grouped integers keep a 16-bit scale and a zero point for 128 weights;
// MXFP4 and MXFP8 an 8-bit scale for 32, and NVFP4 one for 16.
var (
	fp8   = Format{"fp8", 8, Float8}
	w8a8  = Format{"int8", 8, Int8}
	w8a16 = Format{"w8a16", 8, Float16}
	w4a16 = Format{"int4", 4 + 20.0/128, Float16}
	w4a8  = Format{"w4a8", 4 + 16.0/128, Float8}
	mxfp4 = Format{"mxfp4", 4.25, Float16}
	nvfp4 = Format{"nvfp4", 4.5, Float4}
	mxfp8 = Format{"mxfp8", 8.25, Float8}

	nvfp4a16 = Format{"nvfp4a16", 4.5, Float16}
)

// formatNames has each format's bit width, its names, and vLLM's names for the methods that make it.
var formatNames = map[Format][]string{
	{}:       {"16", "bf16", "fp16", "bfloat16", "float16", "half"},
	fp8:      {"8", "fp8", "fbgemm_fp8", "ptpc_fp8", "modelopt", "modelopt_fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "deepseek_v4_fp8", "w8a8_fp8"},
	mxfp8:    {"mxfp8", "modelopt_mxfp8"},
	w8a8:     {"int8", "w8a8", "w8a8_int8", "blockwise_int8"},
	w4a8:     {"w4a8", "w4afp8"},
	w8a16:    {"w8a16", "experts_int8", "int8_per_channel_weight_only"},
	w4a16:    {"4", "int4", "w4a16", "sym_int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16", "auto_awq", "auto_gptq", "cpu_awq", "cpu_gptq", "gptq_marlin_24", "gptq_bitblas"},
	mxfp4:    {"mxfp4", "gpt_oss_mxfp4"},
	nvfp4:    {"nvfp4", "fp4", "modelopt_fp4", "nvfp4_per_token"},
	nvfp4a16: {"nvfp4a16", "w4a16_nvfp4", "petit_nvfp4"},
}

// ParseFormat reads any of a format's names.
func ParseFormat(name string) (Format, error) {
	folded := strings.ReplaceAll(strings.ToLower(name), "-", "_")
	f, ok := lo.FindKeyBy(formatNames, func(_ Format, names []string) bool { return slices.Contains(names, folded) })
	if !ok {
		return f, document.Unknown("weight format", name, []string{"16", "8", "4", "fp8", "int8", "w8a16", "int4", "awq", "gptq", "mxfp4", "mxfp8", "nvfp4"})
	}
	return f, nil
}

// Bytes is the size of a weight, where an unquantised one takes plain bytes.
func (f Format) Bytes(plain float64) float64 { return cmp.Or(f.Bits/8, plain) }

// IsMethod reports whether name is a quantisation method that comes in several formats,
// so that a checkpoint's own config says more than the name does.
func IsMethod(name string) bool {
	methods := []string{"awq", "gptq", "modelopt", "marlin", "moe_wna16", "deepseek_v4"}
	return HasAnyWidth(name) || slices.ContainsFunc(methods, func(method string) bool { return strings.Contains(name, method) })
}

// HasAnyWidth reports whether name is a method that has no usual format either.
func HasAnyWidth(name string) bool {
	return slices.Contains([]string{
		"compressed-tensors", "compressed_tensors", "quark", "auto-round", "inc", "modelopt_mixed", "fp_quant", "humming",
		"torchao", "online", "bitsandbytes", "gguf", "hqq", "ipex", "bitblas", "rtn",
	}, name)
}

// Quantization says how a checkpoint stores its matrices. The zero value is unquantised.
type Quantization struct {
	Method Format // that the checkpoint names for itself, though it may hold others
	KV8    bool   // the checkpoint asks for an 8-bit KV cache
	Blocks bool   // 8-bit weights have a scale for each block, such as 128 x 128, and need slower kernels
	Unread error  // the checkpoint is quantised in a way that is not understood

	parts   [numRoles][]part // the rest of each role's weights are unquantised
	formats []Format         // in use, the one with the most weights first
}

type part struct {
	format Format
	share  float64
}

// Name is that of the format, or of several as in "mxfp4+fp8". It is empty if there is none.
func (q *Quantization) Name() string {
	return strings.Join(lo.Uniq(lo.Map(q.formats, func(f Format, _ int) string { return f.Name })), "+")
}

// IsCalled reports whether a name or a width means the checkpoint's own method, or its main format.
func (q *Quantization) IsCalled(name string) bool {
	named, _ := ParseFormat(name)
	_, notWidth := strconv.Atoi(name)
	is := func(f Format) bool {
		return f.Name != "" && (name == f.Name || name == strconv.Itoa(int(f.Bits)) || notWidth != nil && named.Name == f.Name)
	}
	return len(q.formats) > 0 && (name == q.Name() || is(q.Method) || is(q.formats[0]))
}

// Formats lists the formats in use, the unquantised one first.
func (q *Quantization) Formats() []Format { return append([]Format{{}}, q.formats...) }

// ShareIn is the share of a role's weights that are in a format.
func (q *Quantization) ShareIn(f Format, role Role) float64 {
	if f == (Format{}) {
		return 1 - q.shareWhere(role, func(Format) bool { return true })
	}
	return q.shareWhere(role, func(other Format) bool { return other == f })
}

// NarrowShare is the share of a role's weights whose inputs are quantised too.
func (q *Quantization) NarrowShare(role Role) float64 {
	return q.shareWhere(role, func(f Format) bool { return f.Arithmetic != Float16 })
}

func (q *Quantization) shareWhere(role Role, counts func(Format) bool) float64 {
	share := 0.0
	for _, p := range q.parts[role] {
		if counts(p.format) {
			share += p.share
		}
	}
	return math.Round(share*1e12) / 1e12 // so that the layers' shares add up to exactly 1
}

// Main is the format of most of a role's quantised weights, or the zero Format if it has none.
func (q *Quantization) Main(role Role) Format {
	return lo.MaxBy(q.parts[role], func(a, b part) bool { return a.share > b.share }).format
}

// Bytes is the mean size of a role's weights, where an unquantised one takes plain bytes.
func (q *Quantization) Bytes(role Role, plain float64) float64 {
	return lo.SumBy(q.Formats(), func(f Format) float64 { return q.ShareIn(f, role) * f.Bytes(plain) })
}

// add puts a share of a role's weights in a format.
func (q *Quantization) add(role Role, f Format, share float64) {
	switch known := slices.IndexFunc(q.parts[role], func(p part) bool { return p.format == f }); {
	case f == Format{}:
	case known >= 0:
		q.parts[role][known].share += share
	default:
		q.parts[role] = append(q.parts[role], part{f, share})
		q.formats = lo.Uniq(append(q.formats, f))
	}
}

// Quantize returns what tools make of m in a format: every matrix of the layers but the
// routers. MXFP4 is applied to the routed experts alone, where there are any.
func (m *Model) Quantize(f Format) Quantization {
	q := Quantization{Method: f, Blocks: f == fp8 && m.Experts.Layers > 0} // as most are published
	for role := range RoleRouter {
		if m.usuallyCovers(f, role) {
			q.add(role, f, 1)
		}
	}
	return q
}

func (m *Model) usuallyCovers(f Format, role Role) bool {
	return f != mxfp4 || m.Experts.Layers == 0 || role == RoleExpert
}
