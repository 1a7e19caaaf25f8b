package scenario

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/serving"
)

// A Server is a deployment as it is simulated. It holds no state, so runs may share it, and
// its Projector may be replaced.
type Server struct {
	side
	Deployment *model.Deployment // nil if only an external model knows the hardware
	Limits     serving.Limits
	Projector  projector.Projector

	KVBlocks, KVTokens int // an engine's cache, as vLLM states it
	// FrontEnd is the seconds until a prompt of so many tokens reaches an engine; nil for none.
	FrontEnd func(tokens int) (busy, delay float64)
	// Interpolate says that stretches of decodes need not be projected step by step. It is
	// set for the built-in model, whose time grows evenly with the context.
	Interpolate bool

	Replicas int
	Prefill  *Server // the replicas that compute the prompts, if they are apart
}

const noRoom = "the weights leave no room for a KV cache"

// A NoRoomError is a deployment whose weights leave no room for a KV cache.
type NoRoomError struct{ Deployment model.Deployment }

func (e *NoRoomError) Error() string {
	return e.Deployment.String() + ": " + noRoom + "; use more devices (--tp) or fewer bits (--weight-bits)"
}

// IsNoRoom reports whether err is a [NoRoomError].
func IsNoRoom(err error) bool { return errors.As(err, new(*NoRoomError)) }

// Open returns the server of a deployment that no log is behind. Close it after use.
func Open(flags perfmodel.Flags, spec model.Spec, warn perfmodel.Warn) (*Server, error) {
	return NewSource(spec, flags).Open(Target{}, warn)
}

// Open returns the server that a target makes of the source; the zero Target gives the source itself.
// It has vLLM's defaults where nothing states a setting. Close it after use.
func (s *Source) Open(t Target, warn perfmodel.Warn) (*Server, error) {
	spec := t.Over(s.Spec)
	err := spec.Check()
	if err != nil {
		return nil, err
	}
	if spec.PrefillReplicas.Value == 0 && spec.PrefillTP+spec.PrefillDP > 0 && t.PrefillReplicas != model.Some(0) {
		return nil, errors.New("prefill-tp and prefill-dp describe prefill replicas, so give prefill-replicas too")
	}
	server, err := s.openPool(t, warn)
	if err != nil || spec.PrefillReplicas.Value == 0 {
		return server, err
	}
	t.Spec = model.Spec{TP: spec.PrefillTP, DP: cmp.Or(spec.PrefillDP, 1), PP: 1, Replicas: spec.PrefillReplicas.Value}.Over(t.Spec)
	server.Prefill, err = s.openPool(t, warn)
	if err == nil {
		server.joinPrefill()
		err = server.checkTransfer(warn)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prefill replicas: %w", err), server.Close())
	}
	return server, nil
}

func (s *Source) openPool(t Target, warn perfmodel.Warn) (*Server, error) {
	spec := t.Over(s.Spec).WithDefaults()
	if spec.BlocksOverride == 0 {
		warn = unlessUnfit(warn)
	}
	to, err := s.side(t, spec, warn)
	if err != nil {
		return nil, err
	}
	server := &Server{
		side: to, Deployment: to.Model.Deployment, Projector: s.times(to), Interpolate: to.Model.Cost != nil, Replicas: cmp.Or(spec.Replicas, 1),
		Limits: serving.Limits{
			TokenBudget: spec.TokenBudget, MaxRequests: spec.MaxRequests, MaxLength: spec.MaxModelLen, BlockSize: cmp.Or(spec.BlockSize, defaultBlockSize),
			PrefixCaching: spec.EnablePrefixCaching.Or(true), Async: !strings.EqualFold(spec.Scheduling, "sync"),
			Stages: spec.OverlappingStages(), PipelineChunks: spec.PipelineChunks(), Drafts: spec.SpeculativeTokens.Value, Acceptance: spec.Acceptance,
		},
	}
	if to.Model.Cost != nil {
		server.FrontEnd = to.Model.Cost.FrontEnd
	}
	err = server.check()
	if err == nil {
		err = server.sizeCache(s.blocksOf(t, to), warn)
	}
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	return server, nil
}

// unlessUnfit drops the warning that a deployment does not fit, for a caller whose answer says so.
func unlessUnfit(warn perfmodel.Warn) perfmodel.Warn {
	return func(w model.Warning) error {
		if w.Kind == "does not fit" {
			return nil
		}
		return warn(w)
	}
}

// Close ends an external model's processes.
func (s *Server) Close() error {
	if s.Prefill == nil {
		return s.Model.Close()
	}
	return errors.Join(s.Model.Close(), s.Prefill.Close())
}

const (
	defaultBlockSize = 16
	unknownBlocks    = 1 << 20 // the capacity of a device that only an external model knows
	mostEngines      = 4096    // keeps a slip of the hand from filling the memory
)

func (s *Server) check() error {
	switch engines := s.Replicas * cmp.Or(s.Spec.DP, 1); {
	case engines > mostEngines || s.Limits.Stages > mostEngines:
		return fmt.Errorf("%d engines of %d stages are too many to simulate; the most is %d", engines, max(s.Limits.Stages, 1), mostEngines)
	case s.Limits.Drafts > 0 && s.Limits.Acceptance == 0:
		return fmt.Errorf("say what share of the drafts is accepted, as in --speculative %d,acceptance=0.6; "+
			"vLLM logs it as 'Avg Draft acceptance rate', and 'stepcheck replay' reports it", s.Limits.Drafts)
	}
	return nil
}

// sizeCache fits vLLM's pool of blocks, which has so many if that is not 0, to the engine's limits.
// There a block is one of all the layers that keep every token.
func (s *Server) sizeCache(blocks int, warn perfmodel.Warn) error {
	l := &s.Limits
	if s.Deployment == nil {
		l.Blocks = cmp.Or(blocks, unknownBlocks)
		s.KVBlocks, s.KVTokens = l.Blocks, l.Blocks*l.BlockSize
		if blocks > 0 {
			return nil
		}
		return warn(model.Warning{Kind: "KV capacity unknown", Message: fmt.Sprintf(
			"the KV cache is taken to hold %d tokens, since the model or the device is not known; set it with --num-gpu-blocks-override", s.KVTokens)})
	}
	const long = 1 << 10 // blocks; a model with no such layer gets a block this much smaller
	cache := s.Deployment.KVCache(s.Spec.BlockSize)
	s.KVBlocks, l.MaxLength = cmp.Or(blocks, cache.Blocks), cmp.Or(l.MaxLength, s.Deployment.Model.MaxLength())
	lasting := float64(max(1, cache.Lasting(long*cache.BlockSize))) / long
	inBlocks := func(pooled float64) int { return int(math.Ceil(pooled / lasting)) }
	state := cache.Held(0, 0)
	l.BlockSize, l.Blocks, l.StateBlocks = cache.BlockSize, int(float64(s.KVBlocks)/lasting), inBlocks(float64(state))
	l.WholeBlocks = l.PrefixCaching && cache.Recurrent
	l.WindowRatio = inBlocks(float64(cache.Held(0, cache.BlockSize) - cache.Lasting(cache.BlockSize) - state))
	l.WindowBlocks = inBlocks(windowBlocks(cache) - float64(state))
	if l.Blocks <= l.StateBlocks {
		return &NoRoomError{*s.Deployment}
	}
	s.KVTokens = l.Blocks * l.BlockSize
	if l.WindowBlocks+l.StateBlocks > 0 && l.MaxLength > 0 {
		cache.Blocks = s.KVBlocks
		s.KVTokens = s.Deployment.KVTokens(cache)
	}
	return nil
}

// windowBlocks is the mean of what a long request holds beside its lasting blocks, which goes
// up and down as its windows move.
func windowBlocks(cache model.KVCache) float64 {
	const samples, start, stride = 64, 1 << 22, 1021
	sum := 0
	for i := range samples {
		context := start + i*stride
		sum += cache.Held(context, 1) - cache.Lasting(context+1)
	}
	return float64(sum) / samples
}

// checkTransfer says what is not known of the way from the prefill replicas to the others.
func (s *Server) checkTransfer(warn perfmodel.Warn) error {
	err := s.WarnIfUntold(s.Prefill.Spec, "prefill and decode replicas", warn)
	switch {
	case err != nil:
		return err
	case s.Deployment == nil:
		return warn(model.Warning{Kind: "KV transfer unknown", Message: "the KV cache is taken to reach a decode replica at once, since the model or the device is not known"})
	case s.Deployment.Device.Bandwidth(s.Devices()) == 0:
		return fmt.Errorf("%s states no link or network that could carry the KV cache among %d devices", s.Deployment.Device.ID, s.Devices())
	}
	return nil
}

// WarnIfUntold warns if an external model cannot tell the server's deployment from another. both names the two.
func (s *Server) WarnIfUntold(other model.Spec, both string, warn perfmodel.Warn) error {
	name := s.Model.Untold(s.Spec, other)
	if name == "" {
		return nil
	}
	return warn(model.Warning{Kind: "setting not passed on", Message: fmt.Sprintf(
		"%s differ in %s, but not their steps' times, since the model's template has no {%[2]s}", both, name)})
}

func (s Server) layout(job Job) serving.Layout {
	layout := serving.Layout{Pool: s.pool(), Route: s.Spec.Route, Interpolate: s.Interpolate, Seed: uint64(job.Workload.Seed), Log: job.Steps}
	if s.Prefill != nil {
		layout.Prefill, layout.Transfer = new(s.Prefill.pool()), s.transferTime()
	}
	if s.FrontEnd != nil && !job.AtEngine {
		layout.FrontEnd = func(tokens int) (busy, delay time.Duration) {
			held, passed := s.FrontEnd(tokens)
			return seconds(held), seconds(passed)
		}
	}
	return layout
}

// pool takes it that the engines of a model that the catalogue lacks share experts.
func (s Server) pool() serving.Pool {
	return serving.Pool{Replicas: s.Replicas, Engines: cmp.Or(s.Spec.DP, 1), Lockstep: s.Deployment == nil || s.Deployment.Lockstep(),
		Limits: s.Limits, Projector: s.Projector}
}

// transferTime lets every device send or receive its own part of a prompt's KV cache at once, so
// the side with more bytes on a device sets the time. It is nil if the hardware is not known.
func (s Server) transferTime() func(tokens int) time.Duration {
	from, to := s.Prefill.Deployment, s.Deployment
	if from == nil || to == nil {
		return nil
	}
	bandwidth := to.Device.Bandwidth(s.Devices())
	return func(tokens int) time.Duration {
		prompt := model.Batch{{Context: tokens}}
		return seconds(float64(max(from.KVBytes(prompt), to.KVBytes(prompt))) / bandwidth)
	}
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// NewLog starts one replica's step log in the form "jsonl" or "text". Its header names the deployment, and
// says that it is simulated. Flush it at the end.
func (s Server) NewLog(w io.Writer, form string) (*parse.Writer, error) {
	spec := s.Spec.Only(model.DeploymentGroup, model.SchedulerGroup)
	spec.Scheduling, spec.TP = cmp.Or(spec.Scheduling, "async"), cmp.Or(spec.TP, 1)
	spec.NumGPUBlocks, spec.BlockSize = s.KVBlocks, s.Limits.BlockSize
	if s.Replicas > 1 && s.Spec.PrefillReplicas.Value == 0 { // then the others get requests like this one's
		spec.Replicas, spec.Route = s.Replicas, s.Spec.Route
	}
	here, err := os.Getwd()
	if err == nil && s.Deployment != nil { // the log may be read from elsewhere
		spec = spec.RelativeTo(here)
	}
	return parse.NewWriter(w, model.Run{Simulated: true, Detail: model.DetailRequests, Spec: spec}, form)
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

func (s Server) engines() int {
	engines := s.Replicas * cmp.Or(s.Spec.DP, 1)
	if s.Prefill != nil {
		engines += s.Prefill.engines()
	}
	return engines
}

// Title names the hardware in a few words.
func (s Server) Title() string {
	return fmt.Sprintf("%d x %s", s.Devices(), cmp.Or(s.Spec.Device, "device"))
}

// String describes the server in two lines.
func (s Server) String() string {
	what := s.Model.Name
	if s.Deployment != nil {
		what = s.Deployment.String() + "; model: " + what
	}
	return fmt.Sprintf("%s\n%d tokens and %d requests a step, KV cache of %d tokens", what, s.Limits.TokenBudget, s.Limits.MaxRequests, s.KVTokens)
}

// CostPerMillion is the money for a million tokens at so many a second, if there is a price.
func (s Server) CostPerMillion(tokensPerSecond float64) model.Optional[float64] {
	return s.Price.perMillion(tokensPerSecond / float64(s.Devices()))
}
