package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
	"stepcheck/model/internal/vllm"
)

// A Deployment is a model on a device, with its parallelism, precision and scheduling.
// Make one with [NewDeployment]. A copy may be edited and used again.
type Deployment struct {
	Model  Architecture
	Device Device

	TP             int // devices that share each layer
	DP             int // engines, each with its own requests; they share an MoE model's experts
	PP             int // pipeline stages of an engine; 0 is 1
	ExpertParallel bool
	AllToAll       string // vLLM's back end between engines that share experts; empty for its default

	WeightBits     string // "16", "fp8", "int8", "w8a16", "int4", "mxfp4", "nvfp4", or what the checkpoint has
	KVBits         int
	KVFormat       string // a format of KVBits that stores more than plain values, such as "fp8_ds_mla"
	ActivationBits int    // also of the weights that are not quantised

	Scheduling  string  // "sync" or "async"
	Eager       bool    // no CUDA graphs
	NoHostTime  bool    // each step is the replay of one CUDA graph, so the host adds nothing
	TokenBudget int     // tokens a step; 0 if unknown
	MaxRequests int     // requests a step; 0 if unknown
	MaxLength   int     // of a request; 0 for the model's own
	MemoryShare float64 // of each device that the server may use; 0 for the default

	Speculation Speculation

	Text bool // the prompts are real text, which reaches more experts than a benchmark's random tokens do
	TopP bool // requests sample with top-p or top-k

	serverVersion string // vLLM's release, which decides the defaults of MemoryShare and graphTokens; empty if unknown
	graphTokens   int    // the largest step that runs in a CUDA graph; 0 for the default
	disaggregated bool   // it is a prefill replica, or decodes for one
	logged        *loggedSizes
}

// NewDeployment joins a model and a device with the rest of spec, whose Model, Config and
// Device it ignores. What spec leaves out follows the checkpoint and vLLM's defaults.
// The warnings name what is modelled only roughly, and weights that do not fit.
func NewDeployment(model Architecture, device Device, spec Spec) (Deployment, []Warning, error) {
	d := Deployment{
		Model: model, Device: device,
		TP: cmp.Or(spec.TP, 1), DP: cmp.Or(spec.DP, 1), PP: cmp.Or(spec.PP, 1),
		ExpertParallel: spec.ExpertParallel.Value, AllToAll: strings.ToLower(spec.AllToAll),
		Scheduling: strings.ToLower(spec.Scheduling), Eager: spec.Eager.Value, NoHostTime: spec.NoHostTime,
		TokenBudget: spec.TokenBudget, MaxRequests: spec.MaxRequests, MaxLength: spec.MaxModelLen,
		serverVersion: vllmVersion(spec), graphTokens: spec.GraphTokens, MemoryShare: spec.MemoryShare,
		Text: !spec.RandomTokens.Or(true), TopP: spec.TopP.Value, disaggregated: spec.PrefillReplicas.Value > 0,
	}
	if model.shape == nil {
		return Deployment{}, nil, errNoModel
	}
	lost := slices.DeleteFunc(slices.Clone(spec.Lost), func(name string) bool { return spec.Stated()[name] != "" })
	if len(lost) > 0 {
		return Deployment{}, nil, fmt.Errorf("the log's start-up lines are cut off, and nothing else in it tells %s; give --%s", strings.Join(lost, ", "), strings.Join(lost, " and --"))
	}
	d.Speculation = newSpeculation(model, spec)
	err := d.setPrecision(spec)
	if err != nil {
		return Deployment{}, nil, err
	}
	d.Scheduling = cmp.Or(d.Scheduling, scheduling(d.server()))
	err = d.validate()
	if err != nil {
		return Deployment{}, nil, err
	}
	d.keepSizes(spec)
	return d, d.warnings(spec), nil
}

var errNoModel = errors.New("the deployment has no model")

func (d Deployment) split() arch.Split {
	return arch.Split{TP: d.TP, DP: d.DP, ExpertParallel: d.ExpertParallel}
}

// plain returns a valid deployment as package cost takes it.
func (d Deployment) plain() *cost.Deployment {
	plain := cost.On(*d.server())
	plain.ActivationBits, plain.Draft = d.ActivationBits, d.drafter()
	plain.Sync, plain.NoHostTime, plain.Text, plain.TopP = d.Scheduling == "sync", d.NoHostTime, d.Text, d.TopP
	return plain
}

func (d Deployment) validate() error {
	switch {
	case d.Model.shape == nil:
		return errNoModel
	case !(d.MemoryShare >= 0 && d.MemoryShare <= 1):
		return fmt.Errorf("the share of memory is %g; it must be from 0 to 1", d.MemoryShare)
	case d.KVBits < 1 || d.ActivationBits < 1:
		return errors.New("the deployment needs KV bits and activation bits")
	case d.Scheduling != "sync" && d.Scheduling != "async":
		return document.Unknown("scheduling", d.Scheduling, []string{"sync", "async"})
	}
	_, err := d.quantization()
	return cmp.Or(d.validateLayout(), d.validateSpeculation(), err, d.Device.validate())
}

// Layout names what the deployment has beside TP.
func (d Deployment) Layout() (parts human.Notes) {
	parts.AddIf(d.DP > 1, "%d engines", d.DP)
	parts.AddIf(d.PP > 1, "%d pipeline stages", d.PP)
	parts.AddIf(d.ExpertParallel, "expert-parallel")
	return parts
}

// String names the deployment in one line.
func (d Deployment) String() string {
	parts := append(human.Notes{fmt.Sprintf("%s on %d x %s", d.Model.Name, d.TP, d.Device.ID)}, d.Layout()...)
	_, notWidth := strconv.Atoi(d.WeightBits)
	parts.AddIf(notWidth != nil, "%s weights", d.WeightBits)
	parts.AddIf(notWidth == nil && d.WeightBits != "16", "%s-bit weights", d.WeightBits)
	parts.AddIf(d.KVBits != d.ActivationBits, "%d-bit KV", d.KVBits)
	parts.AddIf(d.Speculation.Tokens > 0, "%s", d.Speculation)
	parts.AddIf(d.Eager, "eager")
	parts.AddIf(d.NoHostTime, "no host time")
	parts.AddIf(!d.NoHostTime, "%s", d.Scheduling)
	return strings.Join(parts, ", ")
}

// Spec names the deployment as it was understood.
func (d Deployment) Spec() Spec {
	spec := Spec{
		Model: d.Model.Name, Device: d.Device.ID, TP: d.TP, DP: d.DP,
		WeightBits: d.WeightBits, KVBits: cmp.Or(d.kvFormat().Name, strconv.Itoa(d.KVBits)), Scheduling: d.Scheduling,
		ExpertParallel: Some(d.ExpertParallel), Eager: Some(d.Eager), TokenBudget: d.TokenBudget, MaxRequests: d.MaxRequests,
		ServerVersion: d.serverVersion, GraphTokens: d.graphTokens, MemoryShare: d.MemoryShare, MaxModelLen: d.MaxLength,
		NoHostTime: d.NoHostTime, RandomTokens: Optional[bool]{Known: d.Text}, TopP: Optional[bool]{d.TopP, d.TopP},
	}
	if d.PP > 1 {
		spec.PP = d.PP
	}
	s := d.Speculation
	spec.AllToAll, spec.SpeculativeMethod = d.AllToAll, s.Method
	spec.SpeculativeTokens = Optional[int]{s.Tokens, s.Tokens > 0}
	spec.DraftModel, spec.Acceptance = s.draft.Name, s.Acceptance
	if d.ActivationBits == 32 {
		spec.DType = "float32"
	}
	return spec
}

// maxDevices bounds TP, DP and PP, far above any real deployment.
const maxDevices = 4096

// Devices is how many a replica has: TP x DP x PP.
func (d Deployment) Devices() int { return d.TP * d.DP * d.stages() }

func (d Deployment) stages() int { return max(1, d.PP) }

// linked is how many devices exchange activations in a step.
func (d Deployment) linked() int {
	if d.Lockstep() {
		return d.Devices()
	}
	return d.TP * d.stages()
}

func (d Deployment) usesLink() bool { return d.linked() > 1 }

func (d Deployment) spansNodes() bool { return d.Device.NodeSize > 0 && d.linked() > d.Device.NodeSize }

// validateLayout checks that the model splits over the devices, and that they can reach each other.
func (d Deployment) validateLayout() error {
	m, device := d.Model.shape, d.Device
	switch {
	case d.TP < 1 || d.TP > maxDevices || d.DP < 1 || d.DP > maxDevices:
		return fmt.Errorf("tp is %d and dp %d; each must be from 1 to %d", d.TP, d.DP, maxDevices)
	case d.PP < 0 || d.PP > m.Layers:
		return fmt.Errorf("pp is %d; it must be from 1 to the %d layers of %s", d.PP, m.Layers, d.Model.Name)
	case d.usesLink() && device.LinkGBs == 0:
		return fmt.Errorf("%s has no link_gbs, so it cannot be modelled on several devices", device.ID)
	case d.spansNodes() && device.NetworkGBs == 0:
		return fmt.Errorf("%d devices take several nodes of %d, and %s has no network_gbs", d.linked(), device.NodeSize, device.ID)
	case !slices.Contains(vllm.AllToAllNames(), d.AllToAll):
		return document.Unknown("all-to-all back end", d.AllToAll, vllm.AllToAllNames())
	}
	return cmp.Or(d.Model.splitsOver(d.TP), d.Speculation.draft.splitsOver(d.TP))
}

func (a Architecture) splitsOver(tp int) error {
	if a.shape == nil {
		return nil
	}
	for _, at := range a.shape.Attention {
		if at.Heads%tp != 0 {
			return fmt.Errorf("%s has %d attention heads, which tp=%d does not divide", a.Name, at.Heads, tp)
		}
		if at.KVHeads%tp != 0 && tp%at.KVHeads != 0 {
			return fmt.Errorf("%s has %d KV heads, which tp=%d does not divide or repeat evenly", a.Name, at.KVHeads, tp)
		}
	}
	return nil
}

func (d Deployment) warnings(spec Spec) []Warning {
	const rough = "modelled roughly"
	var w Warnings
	m, s, device := d.Model.shape, d.Speculation, d.Device
	for _, caveat := range m.Caveats {
		w.AddIf(true, rough, "%s: %s", d.Model.Name, caveat)
	}
	const byName, advice = "known by name only", "; give its config.json, or state it with"
	w.AddIf(d.Model.origin.ShapeOnly && d.MaxLength == 0, byName, "%s only resembles %s, whose shapes it is given, so its context limit is not known"+advice+" --max-model-len", d.Model.origin.Checkpoint, d.Model.Name)
	w.AddIf(d.Model.origin.GuessedFormat && spec.WeightBits == "" && !d.Weighs(spec.WeightBytes), byName,
		"the precision of %s is not known, and is taken to be that of %s (%s)"+advice+" --weight-bits", d.Model.origin.Checkpoint, d.Model.Name, d.WeightBits)
	w.AddIf(d.ExpertParallel && m.Experts.Layers == 0, "no experts", "%s has no experts, so expert parallelism changes nothing", d.Model.Name)
	w.AddIf(d.ExpertParallel && m.Experts.Layers > 0 && d.TP*d.DP > m.Experts.Count, rough,
		"%d devices share only %d experts; each is modelled as holding one", d.TP*d.DP, m.Experts.Count)
	w.AddIf(d.ActivationBits == 32 && device.Family != cost.CPUFamily, rough,
		"float32 is modelled at half the 16-bit rate, as TF32 runs; without it, prefill is several times slower")
	w.AddIf(d.linked() > 8 && device.NodeSize == 0 && device.Link != vllm.Torus, rough,
		"%d devices are modelled as one node; a network between nodes is slower, so give a device file with node_size and network_gbs", d.linked())
	way := d.Exchange()
	w.AddIf(way != "" && way != vllm.AllGather && !slices.Contains([]string{way, "", "auto"}, d.AllToAll), rough,
		"the all-to-all back end %s is modelled as %s", d.AllToAll, way)
	w.AddIf(s.Method == "mtp" && !m.HasMTP, rough, "the config of %s states no MTP head; one is modelled as one more of its layers", d.Model.Name)
	w.AddIf((s.Method == "eagle" || s.Method == "eagle3") && s.draft.shape == nil, rough,
		"the drafter is taken to be a usual %s head, of one layer; name its config.json or another method, as in --speculative %d,draft=PATH", s.Method, s.Tokens)
	if s.Method == "draft_model" && s.draft.shape == nil {
		_, unknown := LookupModel(s.draft.Name)
		w.AddIf(true, rough, "the drafter's time and memory are left out; name its config.json, as in --speculative %d,draft=PATH: %v", s.Tokens, unknown)
	}
	d.addUnchecked(&w)
	memory := d.Memory()
	w.AddIf(memory.CacheBytes == 0, "does not fit", "%s does not fit: its weights take %.1f GiB of each device's %g; check the device, tp and weight bits",
		d, float64(memory.WeightBytes)/gib, device.MemoryGB)
	return w
}

// addUnchecked names the parts of the model that no measurement has checked.
func (d Deployment) addUnchecked(w *Warnings) {
	const kind, lead = "not measured", "no measurement has checked "
	w.AddIf(d.spansNodes(), kind, lead+"the network between nodes: %d devices take several nodes of %d, joined at %g GB/s a device",
		d.linked(), d.Device.NodeSize, d.Device.NetworkGBs)
	w.AddIf(d.linked() > 8 && d.Device.NodeSize > 8 && !d.spansNodes(), kind, lead+"an NVLink domain of more than 8 devices")
	w.AddIf(d.drafter() != nil, kind, lead+"the drafter's time, which each step's projection includes")
	w.AddIf(d.Model.shape.Has(arch.Attention.Sparse) && d.Device.Family != "hopper" && d.Device.Family != "blackwell",
		kind, lead+"sparse attention on %s: it is modelled with Hopper's kernels", d.Device.ID)
}

// setPrecision settles the formats of the activations, the weights and the cache.
func (d *Deployment) setPrecision(spec Spec) (err error) {
	switch dtype := strings.TrimPrefix(strings.ToLower(spec.DType), "torch."); dtype {
	case "", "auto", "bfloat16", "float16", "half", "bf16", "fp16":
		d.ActivationBits = 16
	case "float32", "float", "fp32":
		d.ActivationBits = 32
	default:
		return document.Unknown("dtype", dtype, []string{"bfloat16", "float16", "float32"})
	}
	stated := strings.ToLower(spec.WeightBits)
	// Unquantised weights and activations are of one type, so stating either states both.
	if format, err := arch.ParseFormat(stated); err == nil && format == (arch.Format{}) {
		d.ActivationBits = 16
	} else if stated == "32" {
		d.ActivationBits = 32
	}
	d.WeightBits, err = d.weightFormat(stated)
	if err != nil {
		return err
	}
	format, err := d.statedKVFormat(strings.ToLower(spec.KVBits))
	d.KVBits, d.KVFormat = format.Bits, format.Name
	return err
}

// weightFormat settles a stated width or method against what the checkpoint says.
func (d *Deployment) weightFormat(stated string) (string, error) {
	own, plain := &d.Model.shape.Quantization, strconv.Itoa(d.ActivationBits)
	unstated := slices.Contains([]string{"", "auto", "none"}, stated)
	vague := unstated || arch.IsMethod(stated)
	doubted := d.Model.origin.GuessedFormat && arch.HasAnyWidth(stated) // another tool than the namesake's may have quantised it
	switch {
	case vague && own.Unread != nil:
		return "", fmt.Errorf("%s: %w; state the nearest weight bits (-w 16, 8 or 4) to model it as that", d.Model.Name, own.Unread)
	case own.Name() != "" && (vague || own.IsCalled(stated)) && !doubted:
		return own.Name(), nil // the checkpoint is more exact
	case unstated || stated == "32":
		return plain, nil
	case arch.HasAnyWidth(stated):
		return "", fmt.Errorf("the quantisation %q does not tell the weights' width; state the weight bits with -w, or give the checkpoint's config.json", stated)
	}
	format, err := arch.ParseFormat(stated)
	return cmp.Or(format.Name, plain), err
}

func (d *Deployment) statedKVFormat(stated string) (arch.KVFormat, error) {
	m := d.Model.shape
	switch {
	case stated != "" && stated != "auto":
		return arch.ParseKVFormat(stated)
	case m.Quantization.KV8 || m.Has(arch.Attention.Compressed):
		return arch.KVFormat{Bits: 8}, nil
	}
	return arch.KVFormat{Bits: d.ActivationBits}, nil
}

// kvFormat is the named format, unless an edit has given KVBits another width.
func (d Deployment) kvFormat() arch.KVFormat {
	if d.KVFormat != "" {
		named, err := arch.ParseKVFormat(d.KVFormat)
		if err == nil && named.Bits == d.KVBits {
			return named
		}
	}
	return arch.KVFormat{Bits: d.KVBits}
}

// quantization is the checkpoint's own, unless WeightBits names another format.
func (d Deployment) quantization() (arch.Quantization, error) {
	m := d.Model.shape
	switch d.WeightBits {
	case "", m.Quantization.Name():
		return m.Quantization, nil
	case "32":
		return arch.Quantization{}, nil
	}
	format, err := arch.ParseFormat(d.WeightBits)
	return m.Quantize(format), err
}

// PeakFLOPS is the datasheet rate of one device's fastest unit that can multiply by the
// weights. [NewIdealCost] multiplies at that rate.
func (d Deployment) PeakFLOPS() float64 {
	peak := 0.0
	for name := range strings.SplitSeq(d.WeightBits, "+") {
		format, _ := arch.ParseFormat(name) // float32 has no format
		peak = max(peak, d.plain().PeakFLOPS(format))
	}
	return peak
}
