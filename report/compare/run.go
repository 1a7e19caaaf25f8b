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
	"stepcheck/model/sample"
	"stepcheck/model/stats"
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

// Read reads a run, of whose deployment the user has stated given. For B, a is the other run; for A it is nil.
func Read(ctx context.Context, log Log, given model.Spec, a *Run) (*Run, error) {
	r, run := newRun(log.Run().Spec, given), log.Run()
	run.Spec = r.spec

	var yardstick projector.Projector // the two levels tell the speed of windows
	if run.Detail == model.DetailWindows {
		yardstick = cmp.Or(a, r).yardstick()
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

func newRun(logged, given model.Spec) *Run {
	r := &Run{logged: logged.Model != "", sample: sample.Sample[point]{Most: 8192}}
	r.spec, _ = given.OverLog(logged) // the caller warns
	d, _, err := model.Resolve(r.spec)
	if err == nil {
		r.deployment = &d
		r.cost, _ = model.NewCost(d) // it has been validated
	}
	return r
}

// Spec returns what the user has stated, over what the log does where the run begins.
func (r *Run) Spec() model.Spec { return r.spec }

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

// withLimitsOf returns r's model under the other's scheduler limits, or nil unless both have a model. vLLM sizes its
// CUDA graphs by them, and a step that only one side runs as a graph shows that setting, not a change of speed.
func (r *Run) withLimitsOf(other *Run) *model.Cost {
	if r == nil || r.cost == nil || other.cost == nil {
		return nil
	}
	spec := r.spec
	spec.TokenBudget, spec.MaxRequests, spec.GraphTokens = other.spec.TokenBudget, other.spec.MaxRequests, other.spec.GraphTokens
	return cmp.Or(newRun(spec, model.Spec{}).cost, r.cost)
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
