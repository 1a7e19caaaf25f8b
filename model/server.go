package model

import (
	"cmp"
	"strings"
	"time"

	"stepcheck/model/internal/vllm"
)

// vllmVersion is empty for another server, whose numbers say nothing of vLLM's defaults.
func vllmVersion(spec Spec) string {
	if spec.Server != "" && !strings.EqualFold(spec.Server, "vllm") {
		return ""
	}
	return spec.ServerVersion
}

// ReleaseOn returns about the newest version of vLLM on a day.
func ReleaseOn(day time.Time) string { return vllm.ReleaseOn(day) }

// server is the deployment as the table of vLLM's choices takes it.
func (d Deployment) server() *vllm.Server {
	s := &vllm.Server{
		Release: vllm.ParseRelease(d.serverVersion), Device: vllm.Device(d.Device), Model: d.Model.shape, KV: d.kvFormat(),
		Split: d.split(), PP: d.stages(), AllToAll: d.AllToAll, Disaggregated: d.disaggregated,
		TokenBudget: d.TokenBudget, MaxRequests: d.MaxRequests, MaxLength: d.MaxLength, GraphTokens: d.graphTokens,
		Eager: d.Eager, Drafted: d.Speculation.Tokens, DraftMethod: d.Speculation.Method, DraftNamed: d.Speculation.named,
	}
	if s.Model != nil {
		s.Quantization, _ = d.quantization() // validate reports a format that is not known
	}
	return s
}

func scheduling(s *vllm.Server) string {
	if s.Async() {
		return "async"
	}
	return "sync"
}

// WithDefaults fills in what "vllm serve" would choose for its scheduler, as far as the model
// and the device are known. A projector depends on that, so open it with the result.
func (s Spec) WithDefaults() Spec {
	d := Deployment{
		TP: cmp.Or(s.TP, 1), DP: s.DP, PP: s.PP, ExpertParallel: s.ExpertParallel.Value, AllToAll: strings.ToLower(s.AllToAll),
		TokenBudget: s.TokenBudget, MaxRequests: s.MaxRequests, serverVersion: vllmVersion(s),
		Speculation: Speculation{Tokens: s.SpeculativeTokens.Value, Method: strings.ToLower(s.SpeculativeMethod)},
	}
	d.Device, _ = FindDevice(s.Device) // an external model may know names that we do not
	if s.TokenBudget == 0 || !s.EnablePrefixCaching.Known {
		d.Model, _ = findModel(s)
	}
	server := d.server()
	s.TokenBudget, s.MaxRequests = server.Limits()
	if !server.Async() {
		s.Scheduling = cmp.Or(s.Scheduling, "sync")
	}
	if !server.CachesPrefixes() {
		s.EnablePrefixCaching = cmp.Or(s.EnablePrefixCaching, Some(false))
	}
	return s
}

// OverlappingStages is how many of a pipeline's stages work at once: all of them, or one.
func (s Spec) OverlappingStages() int {
	if vllm.ParseRelease(vllmVersion(s)).OverlapsStages(!strings.EqualFold(s.Scheduling, "sync")) {
		return s.PP
	}
	return min(1, s.PP)
}

// PipelineChunks reports whether a pipeline cuts its backlog of prefills into a chunk for each stage.
func (s Spec) PipelineChunks() bool { return vllm.ParseRelease(vllmVersion(s)).PipelineChunks() }

// Exchange names the all-to-all that is modelled between engines in lockstep. It is empty for other deployments.
func (d Deployment) Exchange() string {
	if !d.Lockstep() {
		return ""
	}
	return d.server().Pick().AllToAll
}

// Limits returns the token budget and the most requests in a step: those that are stated, or else vLLM's.
func (d Deployment) Limits() (tokens, requests int) { return d.server().Limits() }

// Hosts is how many machines a replica takes.
func (d Deployment) Hosts() int { return d.server().Hosts() }

// PerHost is how many devices one machine has: 8 if the device does not say. A rack's NVLink joins many machines.
func (d Device) PerHost() int { return vllm.Device(d).PerHost() }

// A RefusedError is a deployment that vLLM would not start.
type RefusedError struct{ Reason string }

func (e *RefusedError) Error() string { return "vLLM would not start it: " + e.Reason }

// Refusal returns a *RefusedError, or nil. A consumer is a replica that gets its KV cache from prefill replicas.
func (d Deployment) Refusal(consumer bool) error {
	reason := d.server().Refusal(consumer)
	if reason == "" {
		return nil
	}
	return &RefusedError{reason}
}

// A Launch is what a command line needs, beyond the settings, to start the server that is modelled.
type Launch struct {
	Checkpoint   string // empty if none is known that has these weights
	Quantization string // that vLLM applies as it loads the checkpoint
	KVCacheDType string
	Environment  []string // as NAME=VALUE

	VisibleDevices string // the variable that gives a server some of a host's devices

	MaxRequests    int  // the deployment's own, or fewer if vLLM would refuse so many
	TextOnly       bool // the token budget is too small for the model's largest image
	RemoteCode     bool // the checkpoint brings code of its own
	AskForAsync    bool // since the release's default is not
	ExpertParallel bool // which vLLM refuses for a model without experts
	AllToAll       string

	DraftMethod string
	Draft       string // the checkpoint of the draft model or the EAGLE head, if it is known
}

// Launch takes the blocks of the deployment's cache.
func (d Deployment) Launch(blocks int) Launch {
	s := d.server()
	tokens, requests := s.Limits()
	l := Launch{
		KVCacheDType: s.KVCacheDType(), Environment: s.Environment(), Draft: d.Speculation.draft.origin.Checkpoint,
		MaxRequests: requests, TextOnly: tokens < s.Model.Vision.WholeTokens, VisibleDevices: s.Device.Selector(),
		ExpertParallel: d.ExpertParallel && s.Model.Experts.Layers > 0, DraftMethod: d.Speculation.Method, RemoteCode: s.Model.RemoteCode,
	}
	if l.ExpertParallel && d.Lockstep() {
		l.AllToAll = cmp.Or(d.AllToAll, d.Exchange()) // releases differ in their default
	}
	if d.Scheduling == "async" {
		l.DraftMethod, l.AskForAsync = s.AsyncLaunch()
	}
	if s.Model.Recurrent.Layers > 0 {
		// vLLM wants a block for each request. One that runs takes at least two, so this limits nothing.
		l.MaxRequests = min(requests, max(1, blocks*2/3))
	}
	switch format := s.Quantization.Name(); {
	case format == d.Model.origin.CheckpointFormat:
		l.Checkpoint = d.Model.origin.Checkpoint
	case format == "fp8" && d.Model.origin.CheckpointFormat == "":
		l.Checkpoint, l.Quantization = d.Model.origin.Checkpoint, format
	}
	return l
}
