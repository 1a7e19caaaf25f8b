package replay

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

const (
	worstSteps     = 10
	leastFullSteps = 10 // for a capacity
	tailFrom       = 0.99
)

// summary returns that of a closed tally.
func (b *Builder) summary(t *tally, run model.Run, unselected int) *Summary {
	o := b.options
	budget, classes := t.Budget(o.Run.Spec.TokenBudget), mergedSizes(t.Engines)
	s := &Summary{
		Schema: "stepcheck.summary/1", Log: run.Name, Simulated: run.Simulated, Format: run.Format, Clock: run.Clock, Detail: run.Detail,
		Deployment: o.Run.Spec, Projector: o.Projector, Described: describe(o.Deployment, o.Run.Spec),
		Idle: run.Idle, Skipped: run.Skipped, SkippedFor: run.SkippedFor, Unselected: unselected,
		Failed: b.failed, Failures: b.failures, Unsampled: lo.Sum(t.Unsampled[:]), Terms: termsByPhase(t.Terms), WindowS: o.Window.Seconds(),
		Latency: latency(t, b.origin.Known),
		Sizes:   sizes(classes), Work: work(t, o.Deployment), Notes: []string{}, origin: b.origin,
	}
	if t.Traffic != nil {
		s.fillFromWindows(t)
	} else {
		s.fillFromSteps(t, classes, budget)
	}
	s.Load.Concurrency = concurrencyOf(t.Engines)
	if o.Unscored {
		s.Unsampled = 0
	}
	s.noteLimits(o.Scattered)
	s.note(t.Thinned, "The window is long, so they come from a sample that has all of its long steps.")
	s.Findings = findAll(inquiry{t, o, s, budget})
	s.pointToDiagnose(o.Diagnose)
	s.fleet = t.members()
	return s
}

func (s *Summary) fillFromSteps(t *tally, classes *sizeClasses, budget int) {
	s.Serving, s.Load = serving(t.Engines, budget), t.Requests.load(s.Latency.WallClock)
	s.Figures, s.Phases = accuracy(classes, t.Unsampled)
	for i := 0; i < len(t.Engines) && len(t.Engines) > 1; i++ {
		s.Engines = append(s.Engines, engineFigures(t.Engines[i], budget))
	}
	for _, worst := range lo.UniqBy(t.Worst.First(worstSteps), func(s ranked[step]) int { return s.It.Iteration }) {
		w := worst.It
		s.Worst = append(s.Worst, WorstStep{
			Iteration: w.Iteration, Position: w.Source, Engine: w.Engine, Phase: w.Phase.String(), Requests: w.Requests,
			Tokens: w.Tokens, Context: w.Context, ProjectedS: w.Projected, ActualS: w.Actual, ErrorPct: 100 * w.Error(),
		})
	}
}

// describe names a deployment. That of an external model may be any text, or none.
func describe(d *model.Deployment, spec model.Spec) string {
	if d != nil {
		return d.String()
	}
	return strings.Join(lo.Compact([]string{spec.Model, spec.Device}), " on ")
}

func (s *Summary) note(applies bool, format string, args ...any) {
	if applies {
		s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
	}
}

// noteLimits says what limits the figures.
func (s *Summary) noteLimits(scattered bool) {
	s.note(s.WindowS > 0, "The figures and findings are those of each engine's last %s of step time.", human.Seconds(s.WindowS))
	s.note(s.Failed > 0, "Left out of both sums: %s whose projection failed.", human.Plural(s.Failed, "step"))
	s.note(len(s.SkippedFor) > 0, "Skipped: %s.", human.Causes(s.SkippedFor))
	s.note(s.Unselected > 0, "Left out by --warmup or --where: %s.", human.Plural(s.Unselected, "step"))
	s.note(s.Unsampled > 0, "A sample: %s of %s are scored, spread over phases and sizes. "+
		"The errors are estimates, in which each phase weighs as it does in the run. Serving figures use every step.",
		human.Count(s.Steps), human.Plural(s.Steps+s.Failed+s.Unsampled, "step"))
	s.note(s.Windows > 0 && !s.Serving.TokenGapMS.Known, "No window caught a request running, so the log does not show ITL or the speed of steps. "+
		"The server's /metrics do: record them with stepload subscribe.")
	s.note(s.Detail == model.DetailTotals, "The log has only each step's totals, which are spread evenly over its requests.")
	s.note(s.Detail == model.DetailEstimated && s.Clock != "kernels", "The log has no context lengths. They are estimated, so part of the error is the estimate's.")
	s.note(scattered, "The steps are picked out by phase, so the serving figures are theirs and not the server's. Overload is not judged, and requests are not followed.")
}

func engineFigures(e *engine, budget int) EngineFigures {
	whole, phases := accuracy(&e.Sizes, [model.NumPhases]int{})
	f := EngineFigures{Engine: e.Number, Phases: phases, Serving: serving([]*engine{e}, budget)}
	if whole.Steps > 0 {
		f.Figures = &whole
	}
	return f
}

func accuracy(classes *sizeClasses, unsampled [model.NumPhases]int) (whole Figures, phases map[string]Figures) {
	var all [model.NumPhases]stats.Accuracy
	phases = map[string]Figures{}
	for phase := range model.Phase(model.NumPhases) {
		one := &all[phase]
		for i := range classes[phase] {
			one.Merge(&classes[phase][i].Accuracy)
		}
		if one.Steps() > 0 {
			phases[phase.String()] = one.Figures()
		}
	}
	return stats.Overall(&all, unsampled), phases
}

// loadOf returns the figures that steps and windows both have.
func loadOf(engines []*engine) (s Serving) {
	var running, queue stats.Sketch
	sum := wholeOf(engines)
	for _, e := range engines {
		running.Merge(&e.Requests)
		queue.Merge(&e.Queue)
	}
	s.BatchSize = counts(&running, sum.MeanRequests())
	if queue.Weight() > 0 {
		s.Queue = model.Some(counts(&queue, sum.MeanQueue()))
	}
	s.KVUsagePct = known(100 * sum.KVUsage / float64(sum.KVSteps))
	return s
}

// concurrencyOf returns the requests in flight if they were as many for most of the time, as in a closed loop.
// An engine counts for the part of the run that it was there, since one may take another's place,
// and the time in which none was there does not count.
func concurrencyOf(engines []*engine) model.Optional[float64] {
	const leastSteps = 12
	sum, served, end := 0.0, 0.0, math.Inf(-1)
	byStart := func(a, b *engine) int { return cmp.Compare(a.Timeline.Periods[0].Start, b.Timeline.Periods[0].Start) }
	for _, e := range slices.SortedFunc(slices.Values(engines), byStart) {
		most := math.Floor(e.InFlight.Quantile(0.99))
		if !(e.InFlight.Quantile(0.3) >= 0.9*most && most > 1 && e.Queue.Weight() >= leastSteps) {
			return model.Optional[float64]{}
		}
		whole := e.Timeline.Whole()
		served, end = served+max(whole.End-max(whole.Start, end), 0), max(end, whole.End)
		sum += most * (whole.End - whole.Start)
	}
	return model.Some(math.Round(sum / served))
}

func serving(engines []*engine, budget int) Serving {
	s := loadOf(engines)
	var capacity float64
	for _, e := range engines {
		s.PrefillTokensPerS += float64(e.PrefillTokens) / e.Seconds.Value()
		s.DecodeTokensPerS += float64(e.DecodeTokens) / e.Seconds.Value()
		capacity += capacityOf(e.Timeline.Whole().Full(budget))
	}
	l := mergedLatency(engines)
	s.TokenGapMS, s.QueueingMS = milliseconds(l.AllITL()), milliseconds(&l.Queued)
	s.TTFTMS, s.TPOTMS, s.E2ELMS = milliseconds(&l.TTFT), milliseconds(&l.TPOT), milliseconds(&l.E2EL)
	s.Speculation = speculation(engines)
	if budget > 0 {
		whole := wholeOf(engines)
		s.TokenBudget, s.AtBudgetPct = model.Some(budget), model.Some(100*float64(whole.Full(budget).Steps)/float64(whole.Steps))
	}
	s.CapacityPerS = known(capacity)
	return s
}

// capacityOf returns the tokens a second of full steps, or NaN if they are too few to say.
func capacityOf(full peak) float64 {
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

func sizes(classes *sizeClasses) []SizeFigures {
	var all []SizeFigures
	for phase := range model.Phase(model.NumPhases) {
		for i := range classes[phase] {
			class := &classes[phase][i]
			if class.Steps() > 0 {
				f := class.Figures()
				all = append(all, SizeFigures{
					Phase: phase.String(), Unit: stats.SizeUnit(phase), Min: class.Sizes.From, Max: class.Sizes.To,
					Figures: f, TokensPerS: float64(class.Tokens) / f.ActualS,
				})
			}
		}
	}
	return all
}

// peaksOf returns one device's datasheet FLOPs and bytes a second, or zeros if it is unknown.
func peaksOf(d *model.Deployment) (flops, bandwidth float64) {
	if d == nil {
		return 0, 0
	}
	return d.PeakFLOPS(), 1e9 * d.Device.BandwidthGBs
}

func work(t *tally, d *model.Deployment) map[string]Work {
	peakFLOPs, peakBandwidth := peaksOf(d)
	byPhase := map[string]Work{}
	add := func(name string, w *workSums) {
		flops, bandwidth := w.FLOPs/w.Seconds, w.Bytes/w.Seconds
		one := Work{
			TFLOPS: known(flops / 1e12), BandwidthGBs: known(bandwidth / 1e9),
			ComputePct: known(100 * flops / peakFLOPs), BandwidthPct: known(100 * bandwidth / peakBandwidth),
			Operators: model.Optional[Operators]{Value: w.Operators, Known: w.Operators.Total() > 0},
		}
		if one.Operators.Known || one.TFLOPS.Known {
			byPhase[name] = one
		}
	}
	var all workSums
	for phase := range model.Phase(model.NumPhases) {
		add(phase.String(), &t.Work[phase])
		all.Merge(&t.Work[phase])
	}
	add(AllPhases, &all)
	return byPhase
}

func milliseconds(v *stats.Values) model.Optional[Distribution] {
	if v.Weight() == 0 {
		return model.Optional[Distribution]{}
	}
	return model.Some(distribution(&v.Sketch, 1e3*v.Mean(), func(seconds float64) float64 { return 1e3 * seconds }))
}

// speculation takes each request's last draft, whose outcome no later step shows, to have fared like the others.
func speculation(engines []*engine) model.Optional[Speculation] {
	var drafts, drafted, accepted float64
	for _, e := range engines {
		drafts += float64(e.Drafts)
		drafted += float64(e.DraftTokens)
		accepted += float64(e.AcceptedTokens)
	}
	if drafts == 0 {
		return model.Optional[Speculation]{}
	}
	s := Speculation{AcceptancePct: 100 * accepted / drafted, TokensPerDraft: 1 + accepted/drafts}
	for _, e := range engines {
		s.AcceptedTokensPerS += (float64(e.Decodes) + float64(e.DecodeTokens-e.Decodes)*accepted/drafted) / e.Seconds.Value()
	}
	return model.Some(s)
}

func latency(t *tally, wallClock bool) Latency {
	q, merged := &t.Requests, mergedLatency(t.Engines)
	l := Latency{
		WallClock: wallClock, Requests: q.Count, CutAtStart: q.CutAtStart, CutAtEnd: q.CutAtEnd, Preemptions: t.Preemptions(),
		Arrivals:   q.Arrivals,
		ITLTailPct: itlTail(merged), TTFTTailPct: ttftTail(q, merged.TTFT.Quantile(tailFrom)),
	}
	add := func(by string, slowest top[requests.Request]) {
		const each = 3
		fresh := lo.Reject(slowest.First(each+2), func(r ranked[requests.Request], _ int) bool {
			return slices.ContainsFunc(l.Slowest, func(s SlowRequest) bool { return s.ID == r.It.ID && s.FirstIteration == r.It.FirstIteration })
		})
		for _, r := range lo.Slice(fresh, 0, each) {
			l.Slowest = append(l.Slowest, slowRequest(by, r.It))
		}
	}
	add("e2el", q.ByE2EL)
	add("ttft", q.ByTTFT)
	add("itl", q.ByITL)
	return l
}

func slowRequest(by string, r *requests.Request) SlowRequest {
	return SlowRequest{
		ID: r.ID, By: by, Engine: r.Engine, Position: r.Source, FirstIteration: r.FirstIteration, LastIteration: r.LastIteration,
		PromptTokens: r.Prompt, OutputTokens: r.Output, E2ELS: r.E2EL(), TTFTS: r.TTFT(),
		LongestITLS:         model.Optional[float64]{Value: r.LongestITL, Known: r.ITLs > 0},
		LongestITLIteration: model.Optional[int]{Value: r.LongestIteration, Known: r.ITLs > 0},
		QueueingS:           r.Queued(), PrefillS: r.PrefillS, DecodeS: r.DecodeS(), OthersPrefillS: r.OthersPrefillS, PreemptionS: r.PreemptedS,
	}
}

func itlTail(l *latencies) map[string]float64 {
	from := l.AllITL().Quantile(tailFrom)
	return percentages(map[string]float64{
		"decode":         l.ITL[requests.Decode].WeightFrom(from),
		"others_prefill": l.ITL[requests.Prefill].WeightFrom(from),
		"preemption":     l.ITL[requests.Preemption].WeightFrom(from),
	})
}

func ttftTail(l *requestTally, from float64) map[string]float64 {
	return percentages(map[string]float64{
		"queueing": l.OfTTFT.Queued.WeightFrom(from), "prefill": l.OfTTFT.Prefill.WeightFrom(from),
		"others_prefill": l.OfTTFT.OthersPrefill.WeightFrom(from), "preemption": l.OfTTFT.Preempted.WeightFrom(from),
	})
}

// percentages returns each part's share of their sum, or nil if that is zero.
func percentages(parts map[string]float64) map[string]float64 {
	sum := lo.Sum(slices.Sorted(maps.Values(parts))) // in a fixed order, for the same last digit every time
	if sum == 0 {
		return nil
	}
	return lo.MapValues(parts, func(v float64, _ string) float64 { return 100 * v / sum })
}

// termsByPhase returns the sums of the phases that have any, and of all; nil if none has.
func termsByPhase(sums [model.NumPhases]stats.Terms) map[string]map[string]float64 {
	byPhase := map[string]map[string]float64{}
	var all stats.Terms
	for phase, terms := range sums {
		if terms != nil {
			byPhase[model.Phase(phase).String()] = terms
			all.Merge(terms)
		}
	}
	if all == nil {
		return nil
	}
	byPhase[AllPhases] = all
	return byPhase
}
