// Package compare says what changed between two runs: what their users felt, which settings and what
// of the load differ, and whether comparable steps take another time.
//
// [Read] each run, and call [Compare]. No performance model is needed, but for [Comparison.Explain].
package compare

import (
	"cmp"
	"context"
	"math"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report/replay"
)

// A Log is a run's steps or windows.
type Log interface {
	projector.Source
	Run() model.Run
	Scattered() bool // steps are picked out from between others
}

// A Run is one side of a comparison, in bounded memory.
type Run struct {
	steps
	log     model.Run
	summary *replay.Summary

	spec       model.Spec
	logged     bool // the log has the server's settings, so one that it lacks is at its default
	deployment *model.Deployment
	cost       *model.Cost // nil if the deployment is not known

	onA, onB float64 // what the model gives for B's steps, if the deployments differ
}

// Read reads a run, of whose deployment the user has stated given. For B, a is the other run; for A it is nil.
func Read(ctx context.Context, log Log, given model.Spec, a *Run) (*Run, error) {
	r, run := new(Run), log.Run()
	r.describe(run.Spec, given)
	run.Spec = r.spec

	var yardstick projector.Projector // the two levels tell the speed of windows
	if run.Detail == model.DetailWindows {
		yardstick = cmp.Or(a, r).yardstick()
	}
	builder, err := replay.New(replay.Options{Run: run, Unscored: yardstick == nil, Scattered: log.Scattered()})
	if err != nil {
		return nil, err
	}
	add := r.adder(a)
	err = projector.Replay(ctx, log, yardstick, projector.Options{}, func(result *projector.Result) error {
		if result.Step.Window == nil {
			add(&result.Step)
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

func (r *Run) describe(logged, given model.Spec) {
	r.spec, _ = given.OverLog(logged) // the caller warns
	r.logged = logged.Model != ""
	d, _, err := model.Resolve(r.spec)
	if err == nil {
		r.deployment = &d
		r.cost, _ = model.NewCost(d) // it has been validated
	}
}

// Spec returns what the user has stated, over what the log does where the run begins.
func (r *Run) Spec() model.Spec { return r.spec }

func (r *Run) described() string {
	if r.deployment == nil {
		return ""
	}
	return r.deployment.String()
}

// adder returns what takes the run's steps.
func (r *Run) adder(a *Run) func(*model.Step) {
	if a == nil || a.cost == nil || r.cost == nil {
		return func(step *model.Step) { r.add(step, false) }
	}
	differ, limited := a.described() != r.described(), a.withLimitsOf(r)
	return func(step *model.Step) {
		const alike = 0.01
		apart := false
		if differ || limited != nil {
			onA := a.cost.Price(step.Batch).Seconds
			apart = limited != nil && math.Abs(limited.Price(step.Batch).Seconds/onA-1) > alike
			if differ {
				r.onA, r.onB = r.onA+onA, r.onB+r.cost.Price(step.Batch).Seconds
			}
		}
		r.add(step, apart)
	}
}

// withLimitsOf returns r's model under the other's scheduler limits, or nil if they are the same. vLLM sizes its
// CUDA graphs by them, and a step that only one side runs as a graph shows that setting, not a change of speed.
func (r *Run) withLimitsOf(other *Run) *model.Cost {
	spec := r.spec
	if spec.TokenBudget == other.spec.TokenBudget && spec.MaxRequests == other.spec.MaxRequests {
		return nil
	}
	spec.TokenBudget, spec.MaxRequests, spec.GraphTokens = other.spec.TokenBudget, other.spec.MaxRequests, other.spec.GraphTokens
	var limited Run
	limited.describe(spec, model.Spec{})
	return limited.cost
}

// yardstick returns what takes the effect of the load out of windows.
func (r *Run) yardstick() projector.Projector {
	if r.cost != nil {
		return r.cost
	}
	return constantTime{}
}

// constantTime leaves the level a measure of ITL alone.
type constantTime struct{}

func (constantTime) Project(context.Context, model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: 1}, nil
}

// windowSpeed compares the levels of two logs of windows. Its interval is widened for what the yardstick
// may get wrong of the difference in their loads.
func windowSpeed(a, b *Run) Change {
	x, y := a.summary, b.summary
	if x.EfficiencyWithin == nil || y.EfficiencyWithin == nil {
		return Change{}
	}
	away := func(a, b float64) float64 { return math.Abs(math.Log(b / a)) }
	ratio := math.Log(x.Efficiency / y.Efficiency)
	margin := math.Hypot(away(x.Efficiency, x.EfficiencyWithin[1]), away(y.Efficiency, y.EfficiencyWithin[1]))
	u, v := x.Serving, y.Serving
	if a.cost != nil {
		const modelError = 0.25
		margin += modelError * away(x.Efficiency*u.TokenGapMS.Value.Mean, y.Efficiency*v.TokenGapMS.Value.Mean)
	} else { // slower steps alone change either the requests that run or the tokens a second, as the load is open or closed
		const gain = 4 // on a busy server, more work lengthens steps, which adds requests to them
		margin += min(away(u.BatchSize.Mean, v.BatchSize.Mean), gain*away(u.DecodeTokensPerS, v.DecodeTokensPerS)) +
			gain*away((u.PrefillTokensPerS+1)/u.DecodeTokensPerS, (v.PrefillTokensPerS+1)/v.DecodeTokensPerS)
	}
	return Change{SlowdownPct: percent(ratio), LowPct: percent(ratio - margin), HighPct: percent(ratio + margin), StepsA: x.Windows, StepsB: y.Windows}
}
