package replay

import (
	"encoding/json"
	"math"
	"time"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/chart"
)

// A Summary is a run's results, as summary.json holds them.
type Summary struct {
	Name       string       `json:"name,omitempty"` // among several runs, and so that of its folder
	Schema     string       `json:"schema"`
	Log        string       `json:"log"`
	Simulated  bool         `json:"simulated"` // the log was not measured, and proves nothing about a model
	Format     string       `json:"format"`
	Clock      string       `json:"clock"`
	Detail     model.Detail `json:"detail"`
	Deployment model.Spec   `json:"deployment"`
	Projector  string       `json:"projector"`
	WindowS    float64      `json:"window_s,omitempty"` // of step time, if the figures are those of the last stretch

	Figures

	// Of a log of windows, Figures has only the model's level, and the rest is NaN. So is that without a projector.
	Windows          int         `json:"windows,omitempty"`
	EfficiencyWithin *[2]float64 `json:"efficiency_within,omitempty"` // the 95% interval
	Stretches        []Stretch   `json:"stretches,omitempty"`

	// The steps that Figures leave out. Serving counts the failed and the unsampled ones.
	Idle       int            `json:"idle"`
	Skipped    int            `json:"skipped"`
	Failed     int            `json:"failed"`
	Unsampled  int            `json:"unsampled"`
	Unselected int            `json:"unselected"`
	SkippedFor map[string]int `json:"skipped_for,omitempty"` // Skipped, by cause

	Phases   map[string]Figures `json:"phases"` // those that have scored steps
	Serving  Serving            `json:"serving"`
	Load     Load               `json:"load"`
	Latency  Latency            `json:"latency"`
	Findings []Finding          `json:"findings"` // most seconds first
	Notes    []string           `json:"notes"`    // what limits the figures

	Sizes    []SizeFigures   `json:"sizes"`
	Work     map[string]Work `json:"work"`              // by phase, and "all"
	Engines  []EngineFigures `json:"engines,omitempty"` // if there are several
	Worst    []WorstStep     `json:"worst"`
	Failures []model.Warning `json:"failures,omitempty"` // the first few

	// Terms has the seconds of each of an external model's own terms: by phase, and "all".
	Terms map[string]map[string]float64 `json:"terms,omitempty"`

	Profile *Profile `json:"-"` // of a profiler's trace; its keys join the others, and it has the terms

	Described string `json:"-"` // the deployment in words
	Diagnose  string `json:"-"` // the advice on the user's own model, if it needs any; as a finding's
	Plots     Plots  `json:"-"`

	origin model.Optional[float64] // the first step's start on the log's clock
	fleet  []member                // its engines, to be set against those of other runs
}

// Unit returns what the log is made of: "step" or "window".
func (s *Summary) Unit() string {
	if s.Windows > 0 {
		return "window"
	}
	return "step"
}

// Date returns the day and time so many seconds into a log of hours, or "" if the log is short or has no dates.
func (s *Summary) Date(at float64) string {
	const year2000 = 946684800 // a monotonic clock reads less
	if s.origin.Value < year2000 || s.ActualS < longRun {
		return ""
	}
	return time.Unix(int64(s.origin.Value+at), 0).UTC().Format("Jan 2 15:04")
}

// AllPhases stands in place of a phase's name.
const AllPhases = "all"

// Figures say how well projected times match actual ones.
type Figures = stats.Figures

// levelOnly shadows the Figures of windows in JSON, which has no NaN.
type levelOnly struct {
	ProjectedS model.Optional[float64] `json:"projected_s"`
	Efficiency model.Optional[float64] `json:"efficiency"`
	BiasPct    model.Optional[float64] `json:"bias_pct"`
	MAPEPct    any                     `json:"mape_pct"`
	P95APEPct  any                     `json:"p95_ape_pct"`
}

func levelOnlyOf(f Figures) levelOnly {
	return levelOnly{ProjectedS: known(f.ProjectedS), Efficiency: known(f.Efficiency), BiasPct: known(f.BiasPct)}
}

// MarshalJSON writes NaN as null.
func (s *Summary) MarshalJSON() ([]byte, error) {
	type plain Summary
	if s.Profile != nil {
		return human.JSON(struct {
			*plain
			*Profile
			Terms any `json:"terms"`
		}{(*plain)(s), s.Profile, s.Profile.Terms})
	}
	if s.Windows == 0 {
		return human.JSON((*plain)(s))
	}
	return human.JSON(struct {
		*plain
		levelOnly
	}{(*plain)(s), levelOnlyOf(s.Figures)})
}

// MarshalJSON writes NaN as null.
func (e EngineFigures) MarshalJSON() ([]byte, error) {
	type plain EngineFigures
	if e.Figures == nil || !math.IsNaN(e.MAPEPct) {
		return human.JSON(plain(e))
	}
	return human.JSON(struct {
		plain
		levelOnly
	}{plain(e), levelOnlyOf(*e.Figures)})
}

// Plots are a run's plots, not yet drawn.
type Plots struct {
	Course []chart.Plot // what the server did
	Errors []chart.Plot // how the projector fared
}

// Serving is what the server did; no projection enters it. Rates are per second of step
// time, which leaves out idle time, and are summed over engines.
type Serving struct {
	PrefillTokensPerS float64                      `json:"prefill_tokens_per_s"`
	DecodeTokensPerS  float64                      `json:"decode_tokens_per_s"`
	BatchSize         Distribution                 `json:"batch_size"`
	TokenGapMS        model.Optional[Distribution] `json:"token_gap_ms"` // ITL
	Queue             model.Optional[Distribution] `json:"queue"`
	KVUsagePct        model.Optional[float64]      `json:"kv_usage_pct"` // the mean

	TokenBudget  model.Optional[int]     `json:"token_budget"` // as stated, or as the steps show it
	AtBudgetPct  model.Optional[float64] `json:"at_budget_pct"`
	CapacityPerS model.Optional[float64] `json:"capacity_tokens_per_s"` // in the steps at the budget, if there are ten

	// These need a log with ids. Latency says what they include.
	TTFTMS      model.Optional[Distribution] `json:"ttft_ms"`
	TPOTMS      model.Optional[Distribution] `json:"tpot_ms"`
	E2ELMS      model.Optional[Distribution] `json:"e2el_ms"`
	QueueingMS  model.Optional[Distribution] `json:"queueing_ms"` // from arrival to the first step
	Speculation model.Optional[Speculation]  `json:"speculation,omitzero"`
}

// Speculation is what came of the draft tokens, as the requests' contexts show it.
type Speculation struct {
	AcceptancePct      float64 `json:"acceptance_pct"`        // accepted / drafted tokens
	TokensPerDraft     float64 `json:"tokens_per_draft"`      // the accepted ones, and the one that any decode yields
	AcceptedTokensPerS float64 `json:"accepted_tokens_per_s"` // decode tokens a second, less the rejected drafts
}

// Latency says what the latencies of [Serving] rest on, and what made their tails.
type Latency struct {
	WallClock bool `json:"wall_clock"` // else they are step time, which leaves out the time between steps

	Requests    int            `json:"requests"`
	CutAtStart  int            `json:"cut_at_start"` // by the log's ends, and so without a TTFT or an E2EL
	CutAtEnd    int            `json:"cut_at_end"`
	Arrivals    map[string]int `json:"arrivals,omitempty"` // requests by what shows their arrival: "client", "recorded", "queue" or "first_step"
	Preemptions int            `json:"preemptions"`

	// The parts of the slowest hundredth, in percent: of the ITLs by what took most of
	// each, and of the TTFTs by time. The keys are those of SlowRequest, less "_s".
	ITLTailPct  map[string]float64 `json:"itl_tail_pct,omitempty"`
	TTFTTailPct map[string]float64 `json:"ttft_tail_pct,omitempty"`

	Slowest []SlowRequest `json:"slowest,omitempty"`
}

// A SlowRequest is one of the few with the longest E2EL, TTFT or ITL.
type SlowRequest struct {
	ID     string `json:"id"`
	By     string `json:"by"` // "e2el", "ttft" or "itl"
	Engine int    `json:"engine"`
	model.Position
	FirstIteration      int                 `json:"first_iteration"`
	LastIteration       int                 `json:"last_iteration"`
	LongestITLIteration model.Optional[int] `json:"longest_itl_iteration"`

	PromptTokens int `json:"prompt_tokens"`
	OutputTokens int `json:"output_tokens"`

	E2ELS       model.Optional[float64] `json:"e2el_s"`
	TTFTS       model.Optional[float64] `json:"ttft_s"`
	LongestITLS model.Optional[float64] `json:"longest_itl_s"`

	// These add up to its time in the log.
	QueueingS      model.Optional[float64] `json:"queueing_s"`
	PrefillS       float64                 `json:"prefill_s"`
	DecodeS        float64                 `json:"decode_s"`
	OthersPrefillS float64                 `json:"others_prefill_s"`
	PreemptionS    float64                 `json:"preemption_s"`
}

// A Distribution describes a set of values.
type Distribution struct {
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	Max  float64 `json:"max"`

	// Windows tell no percentile, which is then NaN. They tell these bounds.
	MeanWithin *[2]float64 `json:"mean_within,omitempty"` // the 95% interval, if the mean is an estimate
	P99Within  *[2]float64 `json:"p99_within,omitempty"`  // of its histogram's bucket
}

// MarshalJSON writes NaN as null.
func (d Distribution) MarshalJSON() ([]byte, error) {
	type plain Distribution
	if !math.IsNaN(d.P99) {
		return json.Marshal(plain(d))
	}
	return json.Marshal(struct {
		plain
		P50 any `json:"p50"`
		P90 any `json:"p90"`
		P99 any `json:"p99"`
		Max any `json:"max"`
	}{plain: plain(d)})
}

// Load is what the clients asked for. It needs request ids, or windows.
type Load struct {
	RequestsPerS model.Optional[float64] `json:"requests_per_s"`
	PromptTokens model.Optional[float64] `json:"prompt_tokens"` // the mean, with the cached ones
	OutputTokens model.Optional[float64] `json:"output_tokens"`
	PrefixHitPct model.Optional[float64] `json:"prefix_hit_pct"`       // of the prompts' tokens
	Concurrency  model.Optional[float64] `json:"concurrency,omitzero"` // the requests in flight, if clients hold them fixed
	Estimated    bool                    `json:"estimated,omitempty"`  // nothing counts the requests, so the first three follow from the KV usage
	Noise        LoadNoise               `json:"-"`
}

// LoadNoise has the standard errors of a Load: shares of the first three, and points of the hit rate.
type LoadNoise struct{ Rate, Prompt, Output, Hits float64 }

// A Stretch is a part of a log of windows that is long enough to judge.
type Stretch struct {
	StartS           float64                 `json:"start_s"`
	EndS             float64                 `json:"end_s"`
	Running          float64                 `json:"running"` // the mean of an engine
	Waiting          model.Optional[float64] `json:"waiting"`
	ITLMS            model.Optional[float64] `json:"mean_itl_ms"`
	Efficiency       model.Optional[float64] `json:"efficiency"`
	EfficiencyWithin *[2]float64             `json:"efficiency_within,omitempty"`
}

// A Moment is where a step is: in the log, in iterations.csv, and on the plots' axis of time.
type Moment struct {
	model.Position `json:"-"`
	Step           int     `json:"step"`
	AtS            float64 `json:"at_s"`
}

// A Finding is something that a person should know about a run.
type Finding struct {
	// Kind is "saturated", "kv_full", "interference", "lockstep", "slow_engine", "slowdown", "drift",
	// "stall", "pause", "warmup", "shape", "timer", "impossible" or "extrapolation".
	Kind     string              `json:"kind"`
	Message  string              `json:"message"`
	Seconds  float64             `json:"seconds"`         // that it accounts for; findings may overlap
	Engine   model.Optional[int] `json:"engine,omitzero"` // if it is about one of several
	Evidence []string            `json:"evidence"`
	Lines    []model.Position    `json:"lines"`
	At       []Moment            `json:"at,omitempty"`   // for each of Lines
	Date     string              `json:"date,omitempty"` // of the first of those, in a long log that has dates
	Unit     string              `json:"-"`              // what those are: "step" or "window"
	Advice   string              `json:"advice"`         // a second line, if there is one, is a command to paste
}

// SizeFigures are those of one phase's steps in a range of sizes.
type SizeFigures struct {
	Phase string `json:"phase"`
	Unit  string `json:"unit"` // of the size: "requests" for decode steps, else "tokens"
	Min   int    `json:"min"`
	Max   int    `json:"max"`
	Figures
	TokensPerS float64 `json:"tokens_per_s"`
}

// Work is what steps are made of: the projector's account, and the rates that its FLOPs
// and bytes come to in the actual time, on one device.
type Work struct {
	Operators    model.Optional[Operators] `json:"operators"`
	TFLOPS       model.Optional[float64]   `json:"tflops"`
	BandwidthGBs model.Optional[float64]   `json:"bandwidth_gbs"`
	ComputePct   model.Optional[float64]   `json:"compute_pct"`   // TFLOPS, of the datasheet's
	BandwidthPct model.Optional[float64]   `json:"bandwidth_pct"` // likewise
}

// Operators split projected time, in seconds.
type Operators struct {
	Linear        float64 `json:"linear_s"`
	Attention     float64 `json:"attention_s"`
	Head          float64 `json:"head_s"`
	Communication float64 `json:"communication_s"`
	Overhead      float64 `json:"overhead_s"`
}

// EngineFigures are those of one data-parallel engine. Figures is nil if none of its steps was scored.
type EngineFigures struct {
	Engine int    `json:"engine"`
	Name   string `json:"name,omitempty"` // of its replica
	*Figures
	Phases  map[string]Figures `json:"phases"`
	Serving Serving            `json:"serving"`
}

// A WorstStep is one of the steps furthest from their projection, by the ratio of the times.
type WorstStep struct {
	Iteration int `json:"iteration"`
	model.Position
	Engine     int     `json:"engine"`
	Phase      string  `json:"phase"`
	Requests   int     `json:"requests"`
	Tokens     int     `json:"tokens"`
	Context    int     `json:"context"`
	ProjectedS float64 `json:"projected_s"`
	ActualS    float64 `json:"actual_s"`
	ErrorPct   float64 `json:"error_pct"`
}

func (o *Operators) merge(other Operators) {
	o.Linear += other.Linear
	o.Attention += other.Attention
	o.Head += other.Head
	o.Communication += other.Communication
	o.Overhead += other.Overhead
}

// Total is the sum of the parts.
func (o Operators) Total() float64 {
	return o.Linear + o.Attention + o.Head + o.Communication + o.Overhead
}
