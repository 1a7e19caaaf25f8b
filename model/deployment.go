package model

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"stepcheck/model/document"
	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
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

	serverVersion string // vLLM's release, which decides the defaults of MemoryShare and graphTokens; empty if unknown
	graphTokens   int    // the largest step that runs in a CUDA graph; 0 for the default
}

// NewDeployment joins a model and a device with the rest of spec, whose Model, Config and
// Device it ignores. What spec leaves out follows the checkpoint and vLLM's defaults.
// The warnings name what is modelled only roughly, and weights that do not fit.
func NewDeployment(model Architecture, device Device, spec Spec) (Deployment, []Warning, error) {
	d := Deployment{
		Model: model, Device: device,
		TP: cmp.Or(spec.TP, 1), DP: cmp.Or(spec.DP, 1), PP: cmp.Or(spec.PP, 1),
		ExpertParallel: spec.ExpertParallel.Value, AllToAll: strings.ToLower(spec.AllToAll),
		Scheduling: cmp.Or(strings.ToLower(spec.Scheduling), "async"), Eager: spec.Eager.Value, NoHostTime: spec.NoHostTime,
		TokenBudget: spec.TokenBudget, MaxRequests: spec.MaxRequests, MaxLength: spec.MaxModelLen,
		serverVersion: vllmVersion(spec), graphTokens: spec.GraphTokens, MemoryShare: spec.MemoryShare,
	}
	if model.shape == nil {
		return Deployment{}, nil, errNoModel
	}
	d.Speculation = newSpeculation(model, spec)
	err := d.setPrecision(spec)
	if err != nil {
		return Deployment{}, nil, err
	}
	err = d.validate()
	if err != nil {
		return Deployment{}, nil, err
	}
	return d, d.warnings(), nil
}

var errNoModel = errors.New("the deployment has no model")

func (d Deployment) split() arch.Split {
	return arch.Split{TP: d.TP, DP: d.DP, ExpertParallel: d.ExpertParallel}
}

// plain returns a valid deployment as package cost takes it.
func (d Deployment) plain() *cost.Deployment {
	q, _ := d.quantization()
	family, _ := cost.LookupFamily(d.Device.Family)
	return &cost.Deployment{
		Model: d.Model.shape, Quantization: q, Device: cost.Device(d.Device), Family: family, Split: d.split(),
		KVBits: d.KVBits, ActivationBits: d.ActivationBits, Sync: d.Scheduling == "sync", Eager: d.Eager, MaxRequests: d.MaxRequests,
		Release: d.release(), GraphTokens: d.graphTokens, NoHostTime: d.NoHostTime,
		KV: d.kvFormat(), PP: d.stages(), AllToAll: d.allToAll(), Draft: d.drafter(), Drafted: d.Speculation.Tokens,
	}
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

// String names the deployment in one line.
func (d Deployment) String() string {
	s := fmt.Sprintf("%s on %d x %s", d.Model.Name, d.TP, d.Device.ID)
	if d.DP > 1 {
		s += fmt.Sprintf(", %d engines", d.DP)
	}
	if d.PP > 1 {
		s += fmt.Sprintf(", %d pipeline stages", d.PP)
	}
	if d.ExpertParallel {
		s += ", expert-parallel"
	}
	_, err := strconv.Atoi(d.WeightBits)
	if err != nil {
		s += ", " + d.WeightBits + " weights"
	} else if d.WeightBits != "16" {
		s += ", " + d.WeightBits + "-bit weights"
	}
	if d.KVBits != d.ActivationBits {
		s += fmt.Sprintf(", %d-bit KV", d.KVBits)
	}
	if d.Speculation.Tokens > 0 {
		s += ", " + d.Speculation.String()
	}
	if d.Eager {
		s += ", eager"
	}
	if d.NoHostTime {
		return s + ", no host time"
	}
	return s + ", " + d.Scheduling
}

// Spec names the deployment as it was understood.
func (d Deployment) Spec() Spec {
	spec := Spec{
		Model: d.Model.Name, Device: d.Device.ID, TP: d.TP, DP: d.DP,
		WeightBits: d.WeightBits, KVBits: cmp.Or(d.kvFormat().Name, strconv.Itoa(d.KVBits)), Scheduling: d.Scheduling,
		ExpertParallel: Some(d.ExpertParallel), Eager: Some(d.Eager), TokenBudget: d.TokenBudget, MaxRequests: d.MaxRequests,
		ServerVersion: d.serverVersion, GraphTokens: d.graphTokens, MemoryShare: d.MemoryShare, MaxModelLen: d.MaxLength,
		NoHostTime: d.NoHostTime,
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
