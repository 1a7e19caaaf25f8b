package compare

import (
	"fmt"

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
	var over []string
	for _, r := range c.rows() {
		judged := r.SlowdownPct
		if r.size != "" {
			judged = r.LowPct
		}
		if judged.Known && judged.Value > limitPct && (r.phase == all || r.Compared >= minVotes) {
			over = append(over, fmt.Sprintf("%s: %s", r.name(), human.Signed(r.SlowdownPct.Value)))
		}
	}
	return over
}
