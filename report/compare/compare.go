// Package compare says what changed between two runs: what their users felt, which settings and what
// of the load differ, and whether comparable steps take another time.
//
// [Read] each run, and call [Compare]. No performance model is needed, but for [Comparison.Explain].
package compare

import (
	"cmp"
	"context"
	"math"
	"reflect"
	"slices"

	"stepcheck/model/sample"
	"stepcheck/model/stats"
	"stepcheck/projector"
	"stepcheck/report/replay"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

// A Comparison is run B against run A. It marshals to comparison.json.
type Comparison struct {
	Schema    string `json:"schema"`
	Simulated bool   `json:"simulated"` // either run is
	A         Side   `json:"a"`
	B         Side   `json:"b"`

	Latency   Latency `json:"latency"`
	Changes   []Cause `json:"changes"`             // settings, then the load, then the speed
	Explained string  `json:"explained,omitempty"` // the key of the latency that their ExplainsPct are of

	Change
	Phases map[string]Phase `json:"phases"` // those that either run has
	Notes  human.Notes      `json:"notes"`

	// ExpectedPct is the slowdown that a model expects on the compared steps from the change of
	// deployment alone. It is missing if they are alike or not known.
	ExpectedPct model.Optional[float64] `json:"expected_slowdown_pct"`

	rows      []row // the whole, then each phase followed by its sizes
	loadKnown bool
	compound  bool // the causes do far more together than alone
}

// A Side is one run's workload.
type Side struct {
	Log        string         `json:"log"`
	Deployment string         `json:"deployment,omitempty"`
	Clock      string         `json:"clock"`
	Detail     model.Detail   `json:"detail"`
	Steps      int            `json:"steps"`
	Idle       int            `json:"idle"`
	Skipped    int            `json:"skipped"`
	SkippedFor map[string]int `json:"skipped_for,omitempty"`
	ActualS    float64        `json:"actual_s"`

	RequestsPerStep   float64 `json:"requests_per_step"`
	TokensPerStep     float64 `json:"tokens_per_step"` // this and the rest are 0 for windows
	ContextPerRequest float64 `json:"context_per_request"`
	PrefillTokens     int     `json:"prefill_tokens"`
	DecodeTokens      int     `json:"decode_tokens"`
}

// A Change is how some of B's steps differ from A's.
type Change struct {
	// SlowdownPct is how much longer B took on comparable steps. It is missing if none could be
	// compared, and its 95% interval is missing if they all lie in one stretch of time.
	SlowdownPct model.Optional[float64] `json:"slowdown_pct"`
	LowPct      model.Optional[float64] `json:"slowdown_low_pct"`
	HighPct     model.Optional[float64] `json:"slowdown_high_pct"`

	StepsA        int     `json:"steps_a"`
	StepsB        int     `json:"steps_b"`
	Compared      int     `json:"compared"`       // of B's steps
	ComparedShare float64 `json:"compared_share"` // Compared / StepsB
	ComparedS     float64 `json:"compared_s"`     // what those steps took, stalls aside

	// B's time less A's is the sum of these three. The workload has all that the others
	// leave, so it also holds any change of speed in steps that could not be compared.
	SpeedS    float64 `json:"speed_s"`
	StallsS   float64 `json:"stalls_s"`
	WorkloadS float64 `json:"workload_s"`
}

// A Phase is the change in one phase, and in each of its sizes.
type Phase struct {
	Change
	Sizes []Size `json:"sizes"`
}

// A Size is the change in steps of Min to Max requests, if they decode, or else tokens.
type Size struct {
	Unit string `json:"unit"`
	Min  int    `json:"min"`
	Max  int    `json:"max"`
	Change
}

// Compare compares b with a.
func Compare(a, b *Run) *Comparison {
	c := &Comparison{
		Schema: "stepcheck.comparison/1", Simulated: a.log.Simulated || b.log.Simulated, A: a.side(), B: b.side(),
		Latency: latencyOf(a.summary, b.summary), Phases: map[string]Phase{}, Notes: []string{},
		loadKnown: a.summary.Load.PromptTokens.Known && b.summary.Load.PromptTokens.Known,
	}
	switch {
	case !c.A.windows() && !c.B.windows():
		c.compareSteps(a, b)
	case c.A.windows() && c.B.windows():
		c.Change = windowSpeed(a, b)
	}
	c.rows = slices.Insert(c.rows, 0, row{phase: all, Change: c.Change})
	queues := a.summary.Serving.QueueingMS.Known && b.summary.Serving.QueueingMS.Known
	c.Latency.onlyITL = !queues && !c.A.windows() && (c.Latency.ratio("mean_ttft_ms") > 0 || c.Latency.queues != nil)
	c.Notes.AddIf(c.Latency.onlyITL, "TTFT is not compared, since the logs do not both show how long requests queued.")
	c.Changes = c.causes(a, b)
	c.Notes.AddIf(c.A.Clock != c.B.Clock && c.Compared > 0,
		"The clocks differ (A: %s, B: %s), and what one spans and the other does not looks like a change of speed.", c.A.Clock, c.B.Clock)
	c.Notes.AddIf(c.A.windows() && c.B.windows() && c.A.Deployment == "", "With --device, the model would tell the effect of the load from the speed of steps.")
	for i, side := range []Side{c.A, c.B} {
		c.Notes.AddIf(side.Detail != model.DetailRequests && !side.windows(), "%c has the detail %q, so its batches are known only roughly.", 'A'+i, side.Detail)
		c.Notes.AddIf(side.Skipped > 0, "%c leaves out %s: %s.", 'A'+i, human.Plural(side.Skipped, "skipped step"), human.Causes(side.SkippedFor))
	}
	return c
}

func (s Side) windows() bool { return s.Detail == model.DetailWindows }

func (r *Run) side() Side {
	t, log, all := r.totals, r.log, r.sums[everyPhase][everyClass]
	s := Side{
		Log: log.Name, Deployment: r.described(), Clock: log.Clock, Detail: log.Detail,
		Steps: int(all.steps), Idle: log.Idle, Skipped: log.Skipped, SkippedFor: log.SkippedFor, ActualS: all.seconds,
		PrefillTokens: t.prefillTokens, DecodeTokens: t.decodeTokens,
	}
	if s.windows() {
		s.Steps, s.ActualS, s.RequestsPerStep = r.summary.Windows, r.summary.ActualS, r.summary.Serving.BatchSize.Mean
		return s
	}
	s.RequestsPerStep, s.TokensPerStep = float64(t.requests)/all.steps, float64(t.prefillTokens+t.decodeTokens)/all.steps
	s.ContextPerRequest = float64(t.context) / float64(t.requests)
	return s
}

// minVotes is the fewest compared steps with which a phase or a size can fail a limit.
const minVotes = 30

// Over describes each part of B that is slower than A by more than limitPct. The whole
// and the phases are judged by their estimates. Sizes are many, and one would fail by
// chance, so a size fails only if its whole interval is over the limit.
func (c *Comparison) Over(limitPct float64) []string {
	return lo.FilterMap(c.rows, func(r row, _ int) (string, bool) {
		judged := r.SlowdownPct
		if r.size != "" {
			judged = r.LowPct
		}
		return r.name() + ": " + human.Signed(r.SlowdownPct.Value), judged.Known && judged.Value > limitPct && (r.phase == all || r.Compared >= minVotes)
	})
}

// A Log is a run's steps or windows.
type Log interface {
	projector.Source
	Run() model.Run
	Scattered() bool // steps are picked out from between others
}

// A Run is one side of a comparison, in bounded memory.
type Run struct {
	log     model.Run
	summary *replay.Summary

	spec       model.Spec
	logged     bool // the log has the server's settings, so one that it lacks is at its default
	deployment *model.Deployment
	cost       *model.Cost // nil if the deployment is not known

	sums       table
	totals     struct{ requests, context, prefillTokens, decodeTokens int }
	mostTokens int
	sample     sample.Sample[point]
}

// Read reads a run, whose deployment is spec: what the user states, over what the log does where the run begins.
// For B, a is the other run; for A it is nil.
func Read(ctx context.Context, log Log, spec model.Spec, a *Run) (*Run, error) {
	r, run := &Run{spec: spec, sample: sample.Sample[point]{Most: 6144}}, log.Run()
	r.logged, run.Spec = run.Spec.Model != "", spec
	r.deployment, r.cost = modelOf(spec)

	var yardstick projector.Projector // it takes the effect of the load out of windows, so that the two levels tell their speed
	if run.Detail == model.DetailWindows {
		yardstick = projector.Constant // which leaves the level a measure of ITL alone
		if cmp.Or(a, r).cost != nil {
			yardstick = cmp.Or(a, r).cost
		}
	}
	builder, err := replay.New(replay.Options{Run: run, Unscored: yardstick == nil, Scattered: log.Scattered()})
	if err != nil {
		return nil, err
	}
	limited := a.withLimitsOf(r)
	err = projector.Replay(ctx, log, yardstick, projector.Options{}, func(result *projector.Result) error {
		if result.Step.Window == nil {
			r.add(&result.Step, a, limited)
		}
		return builder.Add(result)
	})
	if err != nil {
		return nil, err
	}
	r.log = log.Run()
	r.summary, err = builder.Finish(r.log, 0)
	return r, err
}

// modelOf returns nil for a deployment that the built-in model does not know.
func modelOf(spec model.Spec) (*model.Deployment, *model.Cost) {
	d, _, err := model.Resolve(spec)
	if err != nil {
		return nil, nil
	}
	cost, _ := model.NewCost(d) // it has been validated
	return &d, cost
}

func (r *Run) described() string {
	if r.deployment == nil {
		return ""
	}
	return r.deployment.String()
}

// add takes the run's next step. The sample is also stratified by time, so that it holds every large stall.
func (r *Run) add(step *model.Step, a *Run, limited *model.Cost) {
	t := step.Batch.Totals()
	s := size{t.Phase(), stats.Half(stats.Size(t))}
	p := r.sample.Add(sample.Stratum{Kind: stats.Octave(int(1e3*step.Seconds))/2*int(everyPhase) + int(s.phase), Size: s.class})
	if p != nil {
		*p = point{size: s, seconds: step.Seconds, expected: 1, at: r.sums[everyPhase][everyClass].seconds}
		p.shape(step.Batch, t)
	}
	if p != nil && limited != nil {
		const alike = 0.01
		onA := a.cost.Price(step.Batch).Seconds
		p.expected, p.apart = r.cost.Price(step.Batch).Seconds/onA, math.Abs(limited.Price(step.Batch).Seconds/onA-1) > alike
	}
	r.sums.add(s, tally{steps: 1, seconds: step.Seconds})
	r.mostTokens = max(r.mostTokens, t.Tokens())
	r.totals.requests += t.Requests()
	r.totals.context += t.Context()
	r.totals.prefillTokens += t.PrefillTokens
	r.totals.decodeTokens += t.DecodeTokens
}

// budget returns the run's token budget, or 0 if it does not show one.
func (r *Run) budget() int { return r.summary.Serving.TokenBudget.Value }

// withLimitsOf returns r's model under the other's scheduler limits, or nil unless both have a model and they differ.
// vLLM sizes its CUDA graphs by them, and a step that only one side runs as a graph shows that setting, not a change of speed.
func (r *Run) withLimitsOf(other *Run) *model.Cost {
	if r == nil || r.cost == nil || other.cost == nil || reflect.DeepEqual(r.spec, other.spec) {
		return nil
	}
	spec := r.spec
	spec.TokenBudget, spec.MaxRequests, spec.GraphTokens = other.spec.TokenBudget, other.spec.MaxRequests, other.spec.GraphTokens
	_, cost := modelOf(spec)
	return cmp.Or(cost, r.cost)
}
