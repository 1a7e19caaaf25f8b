package arch

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"
)

// A rule gives a format to the modules that it covers. The first rule that covers one decides.
type rule struct {
	covers func(module string) bool
	format Format
}

func (r *reader) readQuantization(layers []layer) {
	c := r.object("quantization_config", "compression_config")
	inner := c.object("quantization")
	if inner.values != nil { // ModelOpt nests its keys
		c = inner
	}
	if len(c.values) == 0 {
		return
	}
	q := &r.m.Quantization
	q.Blocks = c.has("weight_block_size") || strings.HasPrefix(c.text("quant_algo"), "FP8_PB")
	q.KV8 = c.text("kv_cache_quant_algo") == "FP8" || c.object("kv_cache_scheme").count(0, "num_bits") == 8
	var rules []rule
	q.Method, rules, q.Unread = r.rules(c)
	if q.Unread != nil {
		return
	}
	for role := range RoleRouter {
		r.probe(role, layers, rules, r.usualFormat(c, q.Method, role))
	}
	var head Format
	if c.flag(false, "lm_head") {
		head = q.Method
	}
	q.add(RoleHead, decide(rules, []string{"lm_head"}, head), 1)

	weights := map[Format]float64{}
	for _, matrix := range r.m.Matrices(Split{TP: 1, DP: 1}) {
		for _, p := range q.parts[matrix.Role] {
			weights[p.format] += p.share * float64(matrix.Size())
		}
	}
	q.formats = slices.DeleteFunc(q.formats, func(f Format) bool { return weights[f] == 0 })
	slices.SortStableFunc(q.formats, func(a, b Format) int { return cmp.Compare(weights[b], weights[a]) })
}

func decide(rules []rule, names []string, otherwise Format) Format {
	for _, rule := range rules {
		if slices.ContainsFunc(names, rule.covers) {
			return rule.format
		}
	}
	return otherwise
}

// usualFormat is that of a role's modules where no rule covers them.
func (r *reader) usualFormat(c config, method Format, role Role) Format {
	switch {
	case role == RoleExpert && c.text("moe_quant_algo") == "NVFP4":
		return nvfp4
	case role == RoleExpert && r.text("expert_dtype") == "fp4":
		return mxfp4
	case c.text("quant_method") == "mxfp4" && !r.m.usuallyCovers(method, role):
		return Format{}
	}
	return method
}

// rules reads the format of the modules that the config does not name, and the rules for those that it does.
func (r *reader) rules(c config) (rest Format, rules []rule, err error) {
	algorithm, groups := c.text("quant_algo"), c.object("config_groups")
	ignored := rule{covers: r.matcher(c.list("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules", "exclude", "llm_int8_skip_modules"))}
	switch method := strings.ToLower(c.text("quant_method")); {
	case algorithm == "MIXED_PRECISION" && c.has("quantized_layers"):
		// What ModelOpt ignored stays as it was, which may be FP8.
		rules, err = r.layerRules(c.object("quantized_layers"))
		if method == "fp8" {
			rest = fp8
		}
		return rest, rules, err
	case algorithm == "MIXED_PRECISION" && len(groups.values) > 0, algorithm == "" && strings.HasPrefix(method, "compressed"):
		rest, rules = r.groupRules(groups, groupFormat)
	case algorithm != "":
		rest, err = modelOptFormat(algorithm)
		if len(groups.values) > 0 {
			rest, rules = r.groupRules(groups, func(config) Format { return rest })
		}
	default:
		rest, err = methodFormat(method, c)
	}
	return rest, append([]rule{ignored}, rules...), err
}

// layerRules reads ModelOpt's list of modules, each with its algorithm.
func (r *reader) layerRules(modules config) (rules []rule, err error) {
	byAlgorithm := lo.GroupByMap(lo.Keys(modules.values), func(name string) (string, any) { return modules.object(name).text("quant_algo"), name })
	for _, algorithm := range slices.Sorted(maps.Keys(byAlgorithm)) {
		format, unknown := modelOptFormat(algorithm)
		rules, err = append(rules, rule{r.matcher(byAlgorithm[algorithm]), format}), errors.Join(err, unknown)
	}
	return rules, err
}

// groupRules reads config_groups. A group lists modules, or their class; with no list it covers all.
func (r *reader) groupRules(groups config, formatOf func(group config) Format) (rest Format, rules []rule) {
	for _, name := range slices.Sorted(maps.Keys(groups.values)) {
		group := groups.object(name)
		targets := group.list("targets")
		if len(targets) > 0 && !slices.Contains(targets, "Linear") {
			rules = append(rules, rule{r.matcher(targets), formatOf(group)})
		} else {
			rest = cmp.Or(rest, formatOf(group))
		}
	}
	return rest, rules
}

func modelOptFormat(algorithm string) (Format, error) {
	switch {
	case strings.HasPrefix(algorithm, "FP8"):
		return fp8, nil
	case strings.HasPrefix(algorithm, "NVFP4"):
		return nvfp4, nil
	case strings.HasSuffix(algorithm, "_AWQ"):
		return w4a16, nil
	}
	format, err := ParseFormat(algorithm)
	if err != nil {
		err = fmt.Errorf("the quantisation %q cannot be modelled", algorithm)
	}
	return format, err
}

func methodFormat(method string, c config) (Format, error) {
	switch quarkType := c.object("global_quant_config").object("weight").text("dtype"); {
	case slices.Contains([]string{"fp8", "fbgemm_fp8", "deepseek_v4_fp8", "mxfp4", "gpt_oss_mxfp4", "mxfp8"}, method):
		return ParseFormat(method)
	case slices.Contains([]string{"awq", "gptq", "auto-round"}, method):
		bits := c.size(4, "bits", "w_bit")
		return grouped(bits, c, bits), nil
	case quarkType == "fp8_e4m3":
		return fp8, nil
	case quarkType == "fp4":
		return mxfp4, nil
	}
	return Format{}, fmt.Errorf("the quantisation %q cannot be modelled", method)
}

// grouped is a weight-only integer format whose groups have a 16-bit scale and a zero point.
func grouped(bits int, c config, zeroBits int) Format {
	f := Format{Name: fmt.Sprintf("int%d", bits), Bits: float64(bits)}
	if bits == 8 {
		f.Name = w8a16.Name
	}
	group := c.number("group_size")
	if group >= 1 { // -1 is one scale a row
		f.Bits += float64(16+zeroBits) / group
	}
	return f
}

// groupFormat is the zero Format for a group that quantises no weights.
func groupFormat(group config) Format {
	weights := group.object("weights")
	bits, float := weights.count(0, "num_bits"), weights.text("type") == "float"
	activations, microscaled := group.object("input_activations").count(16, "num_bits"), float && weights.number("group_size") == 32
	switch {
	case bits == 0:
		return Format{}
	case bits == 8 && microscaled:
		return mxfp8
	case bits == 8 && activations == 8 && float:
		return fp8
	case bits == 8 && activations == 8:
		return w8a8
	case bits == 4 && microscaled:
		return mxfp4
	case bits == 4 && float && activations == 4:
		return nvfp4
	case bits == 4 && float:
		return nvfp4a16
	case weights.flag(true, "symmetric"):
		return grouped(bits, weights, 0)
	}
	return grouped(bits, weights, bits)
}

// matcher returns a test of whether a module is in a list. Checkpoints list
// modules by name, by a part of the name, by glob, or as "re:" and a regular expression.
func (r *reader) matcher(entries []any) func(module string) bool {
	names := map[string]bool{}
	var prefixes []string
	var patterns []*regexp.Regexp
	for _, entry := range entries {
		name, _ := entry.(string)
		expression, isPattern := strings.CutPrefix(name, "re:")
		if !isPattern {
			// Multimodal checkpoints put the decoder under one of two prefixes.
			name = strings.Replace(name, "language_model.", "", 1)
			switch strings.IndexByte(name, '*') {
			case -1:
				names[name] = true
				continue
			case len(name) - 1:
				prefixes = append(prefixes, name[:len(name)-1])
				continue
			}
			expression = strings.ReplaceAll(regexp.QuoteMeta(name), `\*`, ".*") + `(\.|$)`
		}
		pattern, err := regexp.Compile("^(?:" + expression + ")")
		if err == nil {
			patterns = append(patterns, pattern)
		}
		r.m.Caveats.AddIf(err != nil, "the quantisation's pattern %q is not understood, and is taken to match no layer", name)
	}
	return func(module string) bool {
		return len(names) > 0 && hasPart(names, module) ||
			slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(module, prefix) }) ||
			slices.ContainsFunc(patterns, func(p *regexp.Regexp) bool { return p.MatchString(module) })
	}
}

// hasPart reports whether any run of a module's dotted words is in the set.
func hasPart(set map[string]bool, module string) bool {
	for rest, more := module, true; more; _, rest, more = strings.Cut(rest, ".") {
		for end := range len(rest) + 1 {
			if (end == len(rest) || rest[end] == '.') && set[rest[:end]] {
				return true
			}
		}
	}
	return false
}

// probe gives each block of a role the format of its output matrix. In attention and recurrent
// blocks an input matrix stands for the others, since checkpoints may treat them apart.
func (r *reader) probe(role Role, layers []layer, rules []rule, usual Format) {
	block := [...]layer{RoleAttention: global | local, RoleRecurrent: recurrent, RoleMLP: dense, RoleShared: routed, RoleExpert: routed}[role]
	each, output := 1/float64(max(1, countLayers(layers, block))), r.m.outputShare(role)
	for i, l := range layers {
		if l&block == 0 {
			continue
		}
		parents, inputs, outputs := r.moduleNames(role, l)
		r.m.Quantization.add(role, decide(rules, spell(i, parents, outputs), usual), each*output)
		if output < 1 {
			r.m.Quantization.add(role, decide(rules, spell(i, parents, inputs), usual), each*(1-output))
		}
	}
}

// moduleNames lists what checkpoints call a block, its largest input matrix and its output matrix.
func (r *reader) moduleNames(role Role, l layer) (parents, inputs, outputs string) {
	switch {
	case role == RoleAttention || role == RoleRecurrent && r.m.Recurrent.DecayRank > 0:
		return "self_attn mixer attn", "q_proj qkv_proj q_b_proj wq_b", "o_proj wo_b"
	case role == RoleRecurrent:
		return "linear_attn mixer", "in_proj in_proj_qkv in_proj_qkvz", "out_proj"
	case role == RoleMLP:
		return "mlp feed_forward mixer", "", "down_proj"
	case role == RoleShared:
		return "mlp feed_forward mixer block_sparse_moe ffn", "", "shared_experts.down_proj shared_expert.down_proj shared_experts.w2"
	case l&dense != 0: // "mlp" is the dense block beside them
		return "experts moe.experts", "", "0.down_proj"
	}
	return "mlp feed_forward mixer block_sparse_moe ffn", "", "experts.0.down_proj experts.0.w2"
}

// spell lists the names that checkpoints may have for a matrix of a layer.
func spell(layer int, parents, children string) (names []string) {
	for _, root := range []string{"model", "backbone"} {
		root += ".layers." + strconv.Itoa(layer) + "."
		for parent := range strings.FieldsSeq(parents) {
			for child := range strings.FieldsSeq(children) {
				names = append(names, root+parent+"."+child)
			}
		}
	}
	return names
}

// outputShare is the share of a role's weights that its output matrix stands for.
func (m *Model) outputShare(role Role) float64 {
	var shapes []shape
	switch {
	case role == RoleAttention && len(m.Attention) > 0:
		shapes = m.Attention[0].shapes(m.Hidden, 1)
	case role == RoleRecurrent && m.Recurrent.Layers > 0:
		shapes = m.Recurrent.shapes(m.Hidden, 1)
	default:
		return 1
	}
	sizes := lo.Map(shapes, func(s shape, _ int) float64 { return float64(s.in) * float64(s.out) })
	return sizes[len(sizes)-1] / lo.Sum(sizes)
}
