package replay

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
)

// Windows take the way of steps into an engine's timeline, and so into the plots and the findings on
// load. Their figures come from sums, since one window alone is too noisy to tell anything.

// setWindow is Set for a window that starts so many seconds into the run.
func (e *entry) setWindow(r *projector.Result, start float64) {
	s, w := &r.Step, r.Step.Window
	*e = entry{Window: w, Replica: s.Segment, Queue: s.Queue, KVUsage: s.KVUsage, Logged: s.Start, Unsampled: r.Unsampled, Preemptions: int(w.Preemptions)}
	e.Source, e.Iteration, e.Engine, e.Start, e.Actual = s.Source, s.Iteration, s.Engine, start, s.Seconds
	e.Requests, e.Context, e.Service.End = int(math.Round(w.Running)), int(w.Context), start+s.Seconds
	if r.Scored() {
		e.Projected, _ = r.Decoding()
	}
}

func (t *tally) addWindow(e *engine, s *entry) {
	window := model.Step{Window: s.Window, Seconds: s.Actual, Start: s.Logged, Engine: s.Engine, Queue: s.Queue}
	if e.Traffic == nil {
		e.Name, e.Timeline.Most = s.Replica, windowPeriods
		e.Traffic, t.Traffic = new(model.Traffic), cmp.Or(t.Traffic, new(model.Traffic))
	}
	t.Traffic.Add(&window)
	e.Traffic.Add(&window)
	e.addLoad(s, t.maxRequests)
	if s.Projected > 0 {
		t.Scored++
	} else if s.Unsampled {
		t.Unsampled[0]++
	}
}

func (p *period) addWindow(s *entry) {
	w := s.Window
	p.Prefilled += w.PromptTokens
	p.ITLs += w.Decodes()
	p.ITLSeconds += w.Decoding
	if w.CachedTokens.Known {
		p.Cached, p.Prompt = p.Cached+w.CachedTokens.Value, p.Prompt+w.CachedTokens.Value+w.PromptTokens
	}
	if s.Projected > 0 {
		p.Scored.Merge(cell{1, s.Projected, w.Decoding})
	}
}

// inOrder returns the engines' periods by their start.
func inOrder(engines []*engine) []period {
	all := lo.FlatMap(engines, func(e *engine, _ int) []period { return e.Timeline.Periods })
	slices.SortStableFunc(all, func(a, b period) int { return cmp.Compare(a.Start, b.Start) })
	return all
}

func levelOf(periods []period) (efficiency float64, within *[2]float64) {
	var level stats.Ratio
	for _, p := range periods {
		level.Add(p.Scored.Projected, p.Scored.Actual)
	}
	l := level.Level()
	if math.IsNaN(l.Low) {
		return l.Efficiency, nil
	}
	return l.Efficiency, &[2]float64{l.Low, l.High}
}

// windowFigures leaves NaN where the windows do not tell.
func windowFigures(engines []*engine, t *model.Traffic) (Figures, *[2]float64) {
	periods := inOrder(engines)
	efficiency, within := levelOf(periods)
	return Figures{
		Steps: merged(periods).Scored.Steps, ActualS: t.Busy, ProjectedS: efficiency * t.Busy, Efficiency: efficiency,
		BiasPct: 100 * (efficiency - 1), MAPEPct: math.NaN(), P95APEPct: math.NaN(),
	}, within
}

func windowServing(engines []*engine, t *model.Traffic) Serving {
	s := loadOf(engines)
	s.PrefillTokensPerS, s.DecodeTokensPerS = t.PromptTokens/t.Duration(), t.OutputTokens/t.Duration()
	const leastWindows = 6
	if t.Windows < leastWindows*len(engines) && t.ITL.Count > 0 { // the gauges may all have been read while it was idle
		s = Serving{PrefillTokensPerS: s.PrefillTokensPerS, DecodeTokensPerS: s.DecodeTokensPerS, BatchSize: meanOnly(0)}
		s.Queue = model.Optional[Distribution]{Value: meanOnly(t.Queueing.Sum / t.Seconds), Known: t.Queueing.Count > 0}
	}
	s.BatchSize.Mean = t.MeanRunning()
	s.TokenGapMS, s.TTFTMS, s.TPOTMS = ofHistogram(&t.ITL), ofHistogram(&t.TTFT), ofHistogram(&t.TPOT)
	s.E2ELMS, s.QueueingMS = ofHistogram(&t.E2EL), ofHistogram(&t.Queueing)
	if !s.TokenGapMS.Known && t.MeanITL() > 0 {
		itl, factor := meanOnly(1e3*t.MeanITL()), math.Exp(1.96*t.ITLNoise())
		itl.MeanWithin = &[2]float64{itl.Mean / factor, itl.Mean * factor}
		s.TokenGapMS = model.Some(itl)
	}
	waiting, noise := t.MeanQueue()
	s.Queue.Value.MeanWithin = &[2]float64{max(waiting-1.96*noise, 0), waiting + 1.96*noise}
	if !s.E2ELMS.Known && s.Queue.Known && t.MeanE2EL() > 0 {
		s.E2ELMS, s.QueueingMS = model.Some(meanOnly(1e3*t.MeanE2EL())), model.Some(meanOnly(1e3*t.Stay(waiting)))
	}
	if t.Drafts > 0 && t.DraftTokens > 0 {
		s.Speculation = model.Some(Speculation{100 * t.AcceptedTokens / t.DraftTokens, 1 + t.AcceptedTokens/t.Drafts, s.DecodeTokensPerS})
	}
	if !s.TPOTMS.Known && t.Decoding > 0 && t.OutputTokens > 0 && s.Speculation.Known {
		s.TPOTMS = model.Some(meanOnly(1e3 * t.Decoding / (t.OutputTokens - t.FirstTokens)))
	}
	return s
}

func meanOnly(mean float64) Distribution {
	return Distribution{Mean: mean, P50: math.NaN(), P90: math.NaN(), P99: math.NaN(), Max: math.NaN()}
}

// ofHistogram claims no percentile: a server's buckets are far too wide.
func ofHistogram(h *model.Histogram) model.Optional[Distribution] {
	if h.Count == 0 {
		return model.Optional[Distribution]{}
	}
	d := meanOnly(1e3 * h.Mean())
	low, high := h.Quantile(tailFrom)
	if !math.IsInf(high, 0) {
		d.P99Within = &[2]float64{1e3 * low, 1e3 * high}
	}
	return model.Some(d)
}

// windowLoad takes lengths to vary about as much as they usually do, since windows do not tell.
func windowLoad(t *model.Traffic) Load {
	const variation, fromUsage, ofShared = 0.7, 0.015, 0.2
	noise, hits := 1/math.Sqrt(t.Rate()*t.Duration()), t.HitRate()
	if !t.CountsRequests() { // two logs of one service share most of that error, but for what their shared prefixes add
		noise += fromUsage + ofShared*known(hits).Value
	}
	return Load{
		RequestsPerS: known(t.Rate()), PromptTokens: known(t.PromptLength()), OutputTokens: known(t.OutputLength()), PrefixHitPct: known(100 * hits),
		Estimated: !t.CountsRequests(),
		Noise:     LoadNoise{noise, variation * noise, variation * noise, 100 * math.Sqrt(hits*(1-hits)) * noise},
	}
}

// stretchesOf cuts a run into parts that are long enough to judge, if it has several.
func stretchesOf(t *tally) (all []Stretch) {
	const most, leastWindows = 12, 18
	periods := inOrder(t.Engines)
	n := min(most, t.Traffic.Windows/len(t.Engines)/leastWindows)
	for i := 0; i < n && n > 1; i++ {
		part := periods[i*len(periods)/n : (i+1)*len(periods)/n]
		sum := merged(part)
		efficiency, within := levelOf(part)
		all = append(all, Stretch{
			StartS: sum.Start, EndS: sum.End, Running: sum.MeanRequests(), Waiting: known(sum.MeanQueue()),
			ITLMS: known(cmp.Or(1e3*sum.ITLSeconds, math.NaN()) / sum.ITLs), Efficiency: known(efficiency), EfficiencyWithin: within,
		})
	}
	return all
}

// fillFromWindows sets the figures that steps would give.
func (s *Summary) fillFromWindows(t *tally) {
	s.Figures, s.EfficiencyWithin = windowFigures(t.Engines, t.Traffic)
	s.Serving, s.Load, s.Stretches = windowServing(t.Engines, t.Traffic), windowLoad(t.Traffic), stretchesOf(t)
	s.Windows, s.Phases = t.Traffic.Windows, map[string]Figures{}
	s.Latency.Requests = int(t.Traffic.Requests.Value)
	for i := 0; i < len(t.Engines) && len(t.Engines) > 1; i++ {
		one := t.Engines[i : i+1]
		figures, _ := windowFigures(one, one[0].Traffic)
		s.Engines = append(s.Engines, EngineFigures{one[0].Number, one[0].Name, &figures, s.Phases, windowServing(one, one[0].Traffic)})
	}
}
