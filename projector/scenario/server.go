package scenario

import (
	"cmp"
	"fmt"
	"strings"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/serving"
)

// A Server is a deployment as it is simulated. It holds no state, so runs may share it, and
// its Projector may be replaced.
type Server struct {
	Spec       model.Spec
	Deployment *model.Deployment // nil if only an external model knows the hardware
	Limits     serving.Limits
	Projector  projector.Projector
	Price      float64 // of one device for an hour; 0 if there is none

	KVBlocks, KVTokens int // an engine's cache, as vLLM states it
	// FrontEnd is the seconds until a prompt of so many tokens reaches an engine; nil for none.
	FrontEnd func(tokens int) float64

	// Interpolate says that stretches of decodes need not be projected step by step. It is
	// set for the built-in model, whose time grows evenly with the context.
	Interpolate bool

	// Margin is how far the step times may be off. It is zero where that is not known, as for an external model.
	Margin model.Margin

	Replicas int
	Route    model.Route
	Prefill  *Server // the replicas that compute the prompts, if they are apart
}

// A NoRoomError is a deployment whose weights leave no room for a KV cache.
type NoRoomError struct{ Deployment model.Deployment }

func (e *NoRoomError) Error() string {
	return e.Deployment.String() + ": the weights leave no room for a KV cache; use more devices (--tp) or fewer bits (--weight-bits)"
}

const (
	defaultBlockSize = 16
	unknownBlocks    = 1 << 20 // the capacity of a device that only an external model knows
)

// WithBudgets fills in the token budget and the sequence limit of "vllm serve", which go by the
// device's memory. A projector depends on them, so open it with the result.
func WithBudgets(spec model.Spec) model.Spec {
	tokens, requests := 2048, 256
	switch device, err := model.FindDevice(spec.Device); {
	case err != nil:
	case device.MemoryGB >= 160:
		tokens, requests = 16384, 1024
	case device.MemoryGB >= 70 && !strings.Contains(strings.ToLower(device.Name), "a100"):
		tokens, requests = 8192, 1024
	}
	spec.TokenBudget = cmp.Or(spec.TokenBudget, tokens)
	spec.MaxRequests = cmp.Or(spec.MaxRequests, min(requests, spec.TokenBudget))
	return spec
}

// NewServer gives a deployment the scheduler settings and the KV blocks that vLLM would, where
// the spec and the settings leave them open. The error is a *NoRoomError if the model does not fit.
func NewServer(spec model.Spec, d *model.Deployment, p projector.Projector, given model.Spec) (Server, error) {
	err := given.Check()
	if err != nil {
		return Server{}, err
	}
	spec = WithBudgets(given.Over(spec))
	s := Server{Spec: spec, Projector: p, Replicas: cmp.Or(given.Replicas, 1), Route: given.Route, Limits: serving.Limits{
		TokenBudget: spec.TokenBudget, MaxRequests: spec.MaxRequests, MaxLength: spec.MaxModelLen,
		BlockSize:     cmp.Or(spec.BlockSize, defaultBlockSize),
		PrefixCaching: spec.EnablePrefixCaching.Or(true), Async: !strings.EqualFold(spec.Scheduling, "sync"),
		Stages: spec.PP, Drafts: spec.SpeculativeTokens.Value, Acceptance: spec.Acceptance,
	}}
	_, s.Interpolate = p.(*model.Cost)
	if p, ok := p.(interface{ FrontEndSeconds(int) float64 }); ok {
		s.FrontEnd = p.FrontEndSeconds
	}
	err = s.check()
	if err != nil {
		return Server{}, err
	}
	if d == nil {
		s.Limits.Blocks = cmp.Or(given.BlocksOverride, unknownBlocks)
		s.KVBlocks, s.KVTokens = s.Limits.Blocks, s.Limits.Blocks*s.Limits.BlockSize
		return s, nil
	}
	s.Deployment = new(*d)
	s.Deployment.MemoryShare = cmp.Or(given.MemoryShare, d.MemoryShare)
	s.Limits.MaxLength = cmp.Or(spec.MaxModelLen, d.Model.MaxLength())
	err = s.sizeCache(given.BlocksOverride)
	return s, err
}

// mostEngines keeps a slip of the hand from filling the memory.
const mostEngines = 4096

func (s Server) check() error {
	switch engines := s.Replicas * cmp.Or(s.Spec.DP, 1); {
	case engines > mostEngines || s.Limits.Stages > mostEngines:
		return fmt.Errorf("%d engines of %d stages are too many to simulate; the most is %d", engines, max(s.Limits.Stages, 1), mostEngines)
	case s.Limits.Drafts > 0 && s.Limits.Acceptance == 0:
		return fmt.Errorf("say what share of the drafts is accepted, as in --speculative %d,acceptance=0.6; "+
			"vLLM logs it as 'Avg Draft acceptance rate', and 'stepcheck replay' reports it", s.Limits.Drafts)
	}
	return nil
}

// ModelName is the model's name as it was given.
func (s Server) ModelName() string { return cmp.Or(s.Spec.Model, "simulated") }

// Devices is the number of devices in all.
func (s Server) Devices() int {
	devices := s.Replicas * cmp.Or(s.Spec.TP, 1) * cmp.Or(s.Spec.DP, 1) * cmp.Or(s.Spec.PP, 1)
	if s.Prefill != nil {
		devices += s.Prefill.Devices()
	}
	return devices
}

// Title names the hardware in a few words.
func (s Server) Title() string {
	return fmt.Sprintf("%d x %s", s.Devices(), cmp.Or(s.Spec.Device, "device"))
}

// CostPerMillion is the money for a million tokens at so many a second, if there is a price.
func (s Server) CostPerMillion(tokensPerSecond float64) model.Optional[float64] {
	if s.Price == 0 || tokensPerSecond == 0 {
		return model.Optional[float64]{}
	}
	return model.Some(s.Price * float64(s.Devices()) / 3600 / tokensPerSecond * 1e6)
}
