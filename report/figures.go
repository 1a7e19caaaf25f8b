package report

import (
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/report/internal/finding"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/tally"
)

const (
	worstSteps     = 10
	leastFullSteps = 10    // for a capacity
	allPhases      = "all" // in place of a phase
)

// summary returns that of a closed tally. history may be nil.
func (b *Builder) summary(t *tally.Tally, run model.Run, unselected int, history *gpu.History) *Summary {
	o := b.options
	budget := t.Budget(o.Run.Spec.TokenBudget)
	s := &Summary{
		Schema: summarySchema, Log: run.Name, Simulated: run.Simulated, Format: run.Format, Clock: run.Clock, Detail: run.Detail,
		Deployment: o.Run.Spec, Projector: o.Projector, deployment: describe(o.Deployment, o.Run.Spec),
		Idle: run.Idle, Skipped: run.Skipped, SkippedFor: run.SkippedFor, Unselected: unselected,
		Failed: b.failed, Failures: b.failures, Unsampled: lo.Sum(t.Unsampled[:]), Terms: termsByPhase(t.Terms), WindowS: o.Window.Seconds(),
		Latency: latency(t, b.tracker.Origin().Known),
		Serving: serving(t.Engines, budget), Sizes: sizes(t), Work: work(t, peakOf(o.Deployment)), Findings: []Finding{},
	}
	s.Figures, s.Phases = accuracy(t.Engines, t.Unsampled)
	for i := 0; i < len(t.Engines) && len(t.Engines) > 1; i++ {
		s.Engines = append(s.Engines, engineFigures(t.Engines[i], budget))
	}
	for _, w := range t.Worst.Steps(worstSteps) {
		s.Worst = append(s.Worst, WorstStep{
			Iteration: w.Iteration, Position: w.Source, Engine: w.Engine, Phase: w.Phase.String(), Requests: w.Requests,
			Tokens: w.Tokens, Context: w.Context, ProjectedS: w.Projected, ActualS: w.Actual, ErrorPct: 100 * w.Error(),
		})
	}
	s.Notes = s.notes(o)
	judged := finding.Run{Tally: t, Spec: o.Run.Spec, Deployment: o.Deployment, Budget: budget, Scattered: o.Scattered, Telemetry: history, WhatIf: o.WhatIf}
	for _, f := range finding.Find(judged) {
		s.Findings = append(s.Findings, Finding(f))
	}
	s.pointToDiagnose(o.Diagnose)
	for _, e := range t.Engines {
		s.fleet = append(s.fleet, finding.MemberOf(e))
	}
	return s
}

func engineFigures(e *tally.Engine, budget int) EngineFigures {
	whole, phases := accuracy([]*tally.Engine{e}, [model.NumPhases]int{})
	f := EngineFigures{Engine: e.Number, Phases: phases, Serving: serving([]*tally.Engine{e}, budget)}
	if whole.Steps > 0 {
		f.Figures = &whole
	}
	return f
}

func accuracy(engines []*tally.Engine, unsampled [model.NumPhases]int) (whole Figures, phases map[string]Figures) {
	var all [model.NumPhases]stats.Accuracy
	phases = map[string]Figures{}
	for phase := range model.Phase(model.NumPhases) {
		one := &all[phase]
		for _, e := range engines {
			one.Merge(&e.Phases[phase])
		}
		if one.Steps() > 0 {
			phases[phase.String()] = Figures(one.Figures())
		}
	}
	return Figures(stats.Overall(&all, unsampled)), phases
}

func serving(engines []*tally.Engine, budget int) Serving {
	var s Serving
	var requests, queue stats.Sketch
	var sum tally.Window
	var full int
	var capacity float64
	for _, e := range engines {
		s.PrefillTokensPerS += float64(e.PrefillTokens) / e.Seconds.Value()
		s.DecodeTokensPerS += float64(e.DecodeTokens) / e.Seconds.Value()
		requests.Merge(&e.Requests)
		queue.Merge(&e.Queue)
		whole := e.Timeline.Whole()
		sum.Merge(whole)
		full += whole.Full(budget).Steps
		capacity += capacityOf(whole.Full(budget))
	}
	s.BatchSize = counts(&requests, sum.MeanRequests())
	if queue.Weight() > 0 {
		s.Queue = model.Some(counts(&queue, sum.MeanQueue()))
	}
	l := tally.MergedLatency(engines)
	s.TokenGapMS, s.QueueingMS = milliseconds(l.AllITL()), milliseconds(&l.Queued)
	s.TTFTMS, s.TPOTMS, s.E2ELMS = milliseconds(&l.TTFT), milliseconds(&l.TPOT), milliseconds(&l.E2EL)
	s.Speculation = speculation(engines)
	if budget > 0 {
		s.TokenBudget, s.AtBudgetPct = model.Some(budget), model.Some(100*float64(full)/float64(sum.Steps))
	}
	s.CapacityPerS = known(capacity)
	return s
}

// capacityOf returns the tokens a second of full steps, or NaN if they are too few to say.
func capacityOf(full tally.Peak) float64 {
	if full.Steps < leastFullSteps {
		return math.NaN()
	}
	return float64(full.Tokens) * float64(full.Steps) / full.Seconds
}

// counts describes whole numbers. Each up to 255 has a bucket of its own, whose middle lies above it.
func counts(s *stats.Sketch, mean float64) Distribution { return distribution(s, mean, math.Floor) }

func distribution(s *stats.Sketch, mean float64, convert func(float64) float64) Distribution {
	at := func(q float64) float64 { return convert(s.Quantile(q)) }
	return Distribution{Mean: mean, P50: at(0.5), P90: at(0.9), P99: at(0.99), Max: at(1)}
}

// known returns v, or nothing if it came of dividing by what is not known.
func known(v float64) model.Optional[float64] {
	if math.IsNaN(v) || math.IsInf(v, 0) {
		return model.Optional[float64]{}
	}
	return model.Some(v)
}

func sizes(t *tally.Tally) []SizeFigures {
	var all []SizeFigures
	for phase := range model.Phase(model.NumPhases) {
		for i := range t.Sizes[phase] {
			class := &t.Sizes[phase][i]
			if class.Steps() > 0 {
				f := Figures(class.Figures())
				all = append(all, SizeFigures{
					Phase: phase.String(), Unit: stats.SizeUnit(phase), Min: class.Range.Low, Max: class.Range.High,
					Figures: f, TokensPerS: float64(class.Tokens) / f.ActualS,
				})
			}
		}
	}
	return all
}

// A peak is one device's datasheet rates, or zero if the device is unknown.
type peak struct{ flops, bandwidth float64 }

func peakOf(d *model.Deployment) peak {
	if d == nil {
		return peak{}
	}
	return peak{d.PeakFLOPS(), 1e9 * d.Device.BandwidthGBs}
}

func work(t *tally.Tally, limit peak) map[string]Work {
	byPhase := map[string]Work{}
	add := func(name string, w *tally.Work) {
		flops, bandwidth := w.FLOPs/w.Seconds, w.Bytes/w.Seconds
		one := Work{
			TFLOPS: known(flops / 1e12), BandwidthGBs: known(bandwidth / 1e9),
			ComputePct: known(100 * flops / limit.flops), BandwidthPct: known(100 * bandwidth / limit.bandwidth),
		}
		if w.Breakdown.Total() > 0 {
			one.Operators = model.Some(Operators(w.Breakdown))
		}
		if one.Operators.Known || one.TFLOPS.Known {
			byPhase[name] = one
		}
	}
	var all tally.Work
	for phase := range model.Phase(model.NumPhases) {
		add(phase.String(), &t.Work[phase])
		all.Merge(&t.Work[phase])
	}
	add(allPhases, &all)
	return byPhase
}
