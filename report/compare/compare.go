package compare

import (
	"fmt"
	"math"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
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
	Notes  []string         `json:"notes"`

	// ExpectedPct is the slowdown that a model expects on B's batches from the change of
	// deployment alone. It is missing if they are alike or not known.
	ExpectedPct model.Optional[float64] `json:"expected_slowdown_pct"`

	loadKnown bool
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
	if b.onA > 0 {
		c.ExpectedPct = model.Some(100 * (b.onB/b.onA - 1))
	}
	queues := a.summary.Serving.QueueingMS.Known && b.summary.Serving.QueueingMS.Known
	if !queues && !c.A.windows() && (c.Latency.ratio("mean_ttft_ms") > 0 || c.Latency.queues != nil) {
		c.Latency.onlyITL = true
		c.Notes = append(c.Notes, "TTFT is not compared, since the logs do not both show how long requests queued.")
	}
	c.Changes = c.causes(a, b)
	c.noteLimits()
	return c
}

func (s Side) windows() bool { return s.Detail == model.DetailWindows }

func (c *Comparison) compareSteps(a, b *Run) {
	pair := pair{runs: [2]*Run{a, b}, points: [2][]point{a.points(), b.points()}}
	cutStalls(pair.points[0])
	cutStalls(pair.points[1])
	separateSpikes(pair.points[:]...)
	pair.jackknife = newJackknife(pair.points[0], pair.points[1])

	c.Change = pair.change(everything)
	for phase := range model.Phase(model.NumPhases) {
		p := pair.phase(phase)
		if len(p.Sizes) > 0 {
			c.Phases[phase.String()] = p
		}
	}
	left := (c.B.ActualS - stalls(pair.points[1], everything) - c.ComparedS) / c.B.ActualS
	if c.Compared < c.StepsB && left > 1-mostCompared {
		c.Notes = append(c.Notes, fmt.Sprintf("Not comparable: %s of B, about %.0f%% of its time, of kinds that A lacks. Any change in their speed is counted as workload.",
			human.Plural(c.StepsB-c.Compared, "step"), 100*left))
	}
}

func everything(model.Phase, int) bool { return true }

type pair struct {
	runs   [2]*Run
	points [2][]point
	*jackknife
}

func (p pair) phase(phase model.Phase) Phase {
	result := Phase{Change: p.change(func(of model.Phase, _ int) bool { return of == phase })}
	for class := range stats.Halves {
		if p.runs[0].classes[phase][class].steps+p.runs[1].classes[phase][class].steps == 0 {
			continue
		}
		low, high := sample.SizeBounds(class, 1)
		change := p.change(func(of model.Phase, in int) bool { return of == phase && in == class })
		result.Sizes = append(result.Sizes, Size{stats.SizeUnit(phase), low, high, change})
	}
	return result
}

func (p pair) change(in selection) Change {
	like := p.whole.sum(in)
	stepsA, secondsA := p.runs[0].sum(in)
	stepsB, secondsB := p.runs[1].sum(in)
	ratio, margin := like.logRatio(), p.margin(in)
	c := Change{
		SlowdownPct: percent(ratio), LowPct: percent(ratio - margin), HighPct: percent(ratio + margin),
		StepsA: stepsA, StepsB: stepsB, Compared: int(math.Round(like.steps)),
		ComparedS: like.seconds, SpeedS: like.seconds - like.onA, StallsS: stalls(p.points[1], in) - stalls(p.points[0], in),
	}
	c.ComparedShare = float64(c.Compared) / float64(max(1, stepsB))
	c.WorkloadS = secondsB - secondsA - c.SpeedS - c.StallsS
	return c
}

// percent rounds off the noise of floating point, so that equal runs differ by exactly 0.
func percent(logRatio float64) model.Optional[float64] {
	if math.IsNaN(logRatio) {
		return model.Optional[float64]{}
	}
	return model.Some(math.Round(math.Expm1(logRatio)*1e8)/1e6 + 0) // adding 0 turns -0 into 0
}

func stalls(points []point, in selection) (seconds float64) {
	for i := range points {
		p := &points[i]
		if p.stall > 0 && in(p.phase, p.class) {
			seconds += p.weight * p.stall
		}
	}
	return seconds
}

func (r *Run) sum(in selection) (steps int, seconds float64) {
	for phase := range r.classes {
		for class := range r.classes[phase] {
			c := &r.classes[phase][class]
			if in(model.Phase(phase), class) {
				steps, seconds = steps+c.steps, seconds+c.seconds.Value()
			}
		}
	}
	return steps, seconds
}

func (r *Run) side() Side {
	steps, seconds := r.sum(everything)
	t, log := r.totals, r.log
	s := Side{
		Log: log.Name, Deployment: r.described(), Clock: log.Clock, Detail: log.Detail,
		Steps: steps, Idle: log.Idle, Skipped: log.Skipped, SkippedFor: log.SkippedFor, ActualS: seconds,
		PrefillTokens: t.prefillTokens, DecodeTokens: t.decodeTokens,
	}
	if s.windows() {
		s.Steps, s.ActualS, s.RequestsPerStep = r.summary.Windows, r.summary.ActualS, r.summary.Serving.BatchSize.Mean
		return s
	}
	s.RequestsPerStep, s.TokensPerStep = float64(t.requests)/float64(steps), float64(t.prefillTokens+t.decodeTokens)/float64(steps)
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
