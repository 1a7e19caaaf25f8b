package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/serving"
)

// A Server is a deployment as it is simulated. Runs may share it, unless a Table times its steps,
// and its Projector may be replaced.
type Server struct {
	side
	source     *Source
	Deployment *model.Deployment // nil if only an external model knows the hardware
	Limits     serving.Limits
	Projector  projector.Projector

	KVBlocks, KVTokens int // an engine's cache, as vLLM states it
	// FrontEnd is the seconds until a prompt of so many tokens reaches an engine; nil for none.
	FrontEnd func(tokens int) (busy, delay float64)
	// Interpolate says that stretches of decodes need not be projected step by step. It is
	// set for the built-in model, whose time grows evenly with the context.
	Interpolate bool
	GuessesHits bool // the requests were drawn with a log's hit rate, which another layout may not keep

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
// It has vLLM's defaults where nothing states a setting. Close it if it has been run.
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
	if err != nil {
		return nil, err
	} else if spec.PrefillReplicas.Value == 0 {
		return server, nil
	}
	t.Spec = model.Spec{TP: spec.PrefillTP, DP: cmp.Or(spec.PrefillDP, 1), PP: 1, Replicas: spec.PrefillReplicas.Value}.Over(t.Spec)
	server.Prefill, err = s.openPool(t, warn)
	if err == nil {
		err = server.joinPrefill(warn)
	}
	if err != nil {
		return nil, fmt.Errorf("prefill replicas: %w", err)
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
		side: to, source: s, Deployment: to.Model.Deployment, Projector: s.times(to), Interpolate: to.Model.Cost != nil || s.tabulated, Replicas: cmp.Or(spec.Replicas, 1),
		Limits: serving.Limits{
			TokenBudget: spec.TokenBudget, MaxRequests: spec.MaxRequests, MaxLength: spec.MaxModelLen, BlockSize: cmp.Or(spec.BlockSize, defaultBlockSize),
			PrefixCaching: spec.EnablePrefixCaching.Or(true), Async: !strings.EqualFold(spec.Scheduling, "sync"),
			Stages: spec.OverlappingStages(), PipelineChunks: spec.PipelineChunks(), Drafts: spec.SpeculativeTokens.Value, Acceptance: spec.Acceptance,
		},
	}
	if server.Limits.PrefixCaching {
		server.join(s.ifCaching)
		server.GuessesHits = s.windows != nil && s.ifCaching.Evidence == Rough
	}
	if to.Model.Cost != nil {
		server.FrontEnd = to.Model.Cost.FrontEnd
	}
	engines, l := server.engines(), server.Limits
	switch {
	case max(engines, l.Stages) > mostEngines:
		return nil, fmt.Errorf("%d engines of %d stages are too many to simulate; the most is %d", engines, max(l.Stages, 1), mostEngines)
	case l.Drafts > 0 && l.Acceptance == 0:
		return nil, fmt.Errorf("say what share of the drafts is accepted, as in --speculative %d,acceptance=0.6; "+
			"vLLM logs it as 'Avg Draft acceptance rate', and 'stepcheck replay' reports it", l.Drafts)
	}
	return server, server.sizeCache(s.blocksOf(t, to), warn)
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
	if s == nil {
		return nil
	}
	return errors.Join(s.Model.Close(), s.Prefill.Close())
}

const (
	defaultBlockSize = 16
	unknownBlocks    = 1 << 20 // the capacity of a device that only an external model knows
	mostEngines      = 4096    // keeps a slip of the hand from filling the memory
)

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
	const samples, start, stride = 64, 1 << 22, 1021 // what a long request holds goes up and down as its windows move
	held := lo.Times(samples, func(i int) float64 { return float64(cache.Held(start+i*stride, 1) - cache.Lasting(start+i*stride+1)) })
	l.WindowBlocks = inBlocks(lo.Mean(held) - float64(state))
	if l.Blocks <= l.StateBlocks {
		return &NoRoomError{*s.Deployment}
	}
	s.KVTokens = l.Blocks * l.BlockSize
	if l.WindowBlocks+l.StateBlocks > 0 && l.MaxLength > 0 {
		cache.Blocks = s.KVBlocks
		s.KVTokens = s.Deployment.KVTokens(cache)
	}
	if l.WindowBlocks > 0 { // whose layers need room for the token budget too
		cache.Blocks = s.KVBlocks * 9 / 10
		l.LongestStart = max(s.Deployment.LongestStart(cache), 1)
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
		layout.Prefill = new(s.Prefill.pool())
		layout.Prefill.Limits.Haste = s.Limits.Haste
	}
	if s.Prefill != nil && s.Deployment != nil && s.Prefill.Deployment != nil {
		bandwidth := s.Deployment.Device.Bandwidth(s.Devices())
		layout.Transfer = func(tokens int) time.Duration { // each device moves its own part at once, so the side with more bytes on one sets the time
			prompt := model.Batch{{Context: tokens}}
			return seconds(float64(max(s.Prefill.Deployment.KVBytes(prompt), s.Deployment.KVBytes(prompt))) / bandwidth)
		}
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
func (s *Server) Devices() int {
	if s == nil {
		return 0
	}
	return s.Replicas*cmp.Or(s.Spec.TP, 1)*cmp.Or(s.Spec.DP, 1)*cmp.Or(s.Spec.PP, 1) + s.Prefill.Devices()
}

func (s *Server) engines() int {
	if s == nil {
		return 0
	}
	return s.Replicas*cmp.Or(s.Spec.DP, 1) + s.Prefill.engines()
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

// A Table stands in for an external model, which could not answer a search's millions of steps.
// It asks the model about the points of a grid as they are needed, and interpolates between them.
// It is not safe for concurrent use.
type Table struct {
	model   projector.Projector
	seconds map[point]float64
}

// A point describes a batch by its prefill tokens, the keys that each of those sees, its decodes, their
// mean context, and the tokens of each.
type point [5]int

// NewTable returns an empty table of a model's answers.
func NewTable(p projector.Projector) *Table { return &Table{p, map[point]float64{}} }

// Project interpolates.
func (t *Table) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	sum, pairs := batch.Totals(), 0
	for _, r := range batch {
		if !r.Decoding {
			pairs += r.Tokens * (r.Context + r.Tokens/2)
		}
	}
	per := func(total, n int) float64 { return float64(total) / float64(max(n, 1)) }
	seconds, err := t.interpolate(ctx, point{}, []float64{
		float64(sum.PrefillTokens), per(pairs, sum.PrefillTokens), float64(sum.Decodes), per(sum.DecodeContext, sum.Decodes), per(sum.DecodeTokens, sum.Decodes),
	})
	return model.Estimate{Seconds: seconds}, err
}

// interpolate fills in the last coordinates of p, which are to have the values of rest.
func (t *Table) interpolate(ctx context.Context, p point, rest []float64) (float64, error) {
	if len(rest) == 0 {
		return t.at(ctx, p)
	}
	// The grid is 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
	axis, whole := len(p)-len(rest), int(rest[0])
	gap := 1 << max(0, bits.Len(uint(whole))-2)
	p[axis] = whole / gap * gap
	weight := (rest[0] - float64(p[axis])) / float64(gap)
	below, err := t.interpolate(ctx, p, rest[1:])
	if err != nil || weight == 0 {
		return below, err
	}
	p[axis] += gap
	above, err := t.interpolate(ctx, p, rest[1:])
	return below + weight*(above-below), err
}

func (t *Table) at(ctx context.Context, p point) (float64, error) {
	seconds, known := t.seconds[p]
	if known {
		return seconds, nil
	}
	batch := append(slices.Repeat(model.Batch{{Context: p[3], Tokens: p[4], Decoding: true}}, p[2]), Prefills(p[0], 2*p[1], 0)...)
	estimate, err := projector.Ask(ctx, t.model, batch)
	if err != nil && ctx.Err() == nil { // a worker that died has been replaced, and no point can be left out
		estimate, err = projector.Ask(ctx, t.model, batch)
	}
	if err == nil {
		t.seconds[p] = estimate.Seconds
	}
	return estimate.Seconds, err
}

// Prefills returns so many tokens of prompts of one length, each after so many cached ones. A part of a prompt is its middle.
func Prefills(tokens, prompt, cached int) (batch model.Batch) {
	prompt = max(prompt, 1)
	for ; tokens > 0; tokens -= prompt {
		part := min(tokens, prompt)
		batch = append(batch, model.Request{Context: cached + (prompt-part)/2, Tokens: part})
	}
	return batch
}
