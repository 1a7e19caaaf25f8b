package scenario

// The source against its own log: no target deserves more trust than that match.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
)

const (
	sampleSteps = 100  // of a log, to tell a model's error
	roughMiss   = 0.25 // on a latency that is hard to match
)

// onSample returns a sample of the log's steps, and a projector's times for them.
func (s *Source) onSample(ctx context.Context, p projector.Projector) (picks []sample.Pick[model.Step], seconds []float64, _ error) {
	picks = s.sample.Thin(sampleSteps, sample.Shares{})
	for _, pick := range picks {
		estimate, err := projector.Ask(ctx, p, pick.Step.Batch, pick.Step.Peers...)
		if err != nil {
			return nil, nil, fmt.Errorf("%s: %w", pick.Step.Source, err)
		}
		seconds = append(seconds, estimate.Seconds)
	}
	return picks, seconds, nil
}

// errorOn returns how far a projector is off on a sample of the log: in its sum, and in the mean of its steps,
// weighted by time. It leaves out stalls, one of which could outweigh the rest of a sample.
func (s *Source) errorOn(ctx context.Context, p projector.Projector) (bias, size float64, _ error) {
	const stall = 5 // times as slow as the median step, beside the model
	picks, projected, err := s.onSample(ctx, p)
	if err != nil {
		return 0, 0, err
	}
	slowness := lo.Map(projected, func(seconds float64, i int) float64 { return picks[i].Step.Seconds / seconds })
	median, actual := slices.Sorted(slices.Values(slowness))[len(picks)/2], 0.0
	for i, pick := range picks {
		if slowness[i] < stall*median {
			seconds, miss := pick.Weight*pick.Step.Seconds, 1/slowness[i]-1
			actual, bias, size = actual+seconds, bias+seconds*miss, size+seconds*math.Abs(miss)
		}
	}
	return bias / actual, size / actual, nil
}

// levelTo scales a model that the flags have chosen to the log, as a projection does, unless it is too far off
// to describe that server. efficiency is its time over the log's.
func (s *Source) levelTo(efficiency float64) {
	switch miss := math.Abs(math.Log(efficiency)); {
	case miss > 2*largeMiss:
		s.withhold("the model's steps take %s times as long as the log's; check the deployment's flags, and calibrate the model", human.Number(efficiency))
	case miss > leastError:
		s.level = 1 / efficiency
		s.Projector += ", times " + human.Number(s.level) + " to match this log"
	}
}

// gradeModel grades a model that the flags have chosen by its error on the log.
func (s *Source) gradeModel(ctx context.Context) error {
	const leastSteps = 2000 // of a log, to gain by a table
	bias, size, err := s.errorOn(ctx, s.model.Projector)
	if err != nil {
		return err
	}
	s.levelTo(1 + bias)
	s.offBy = max(s.offBy, size/2) // much of it evens out over a request's steps
	s.doubtIf(size > largeMiss, "the model is off by %s on the log's steps", human.Percent(100*size))
	if s.Traffic != nil && s.cost == nil && s.sample.Steps() >= leastSteps {
		s.tryTable(ctx)
	}
	return nil
}

// tryTable lets tables stand in for an external model, if the log's steps show little loss.
func (s *Source) tryTable(ctx context.Context) {
	picks, direct, errDirect := s.onSample(ctx, s.model.Projector)
	_, between, err := s.onSample(ctx, NewTable(s.model.Projector))
	if err != nil || errDirect != nil { // a model may know only real batches
		return
	}
	var asked, missed float64
	for i, pick := range picks {
		asked, missed = asked+pick.Weight*direct[i], missed+pick.Weight*math.Abs(between[i]-direct[i])
	}
	if missed <= leastError*asked {
		s.tabulated, s.offBy = true, math.Hypot(s.offBy, missed/asked)
		s.notef("The external model is asked about a grid of batches. Interpolating between them is off by %s on the log's steps, which the ranges allow for.",
			human.Percent(100*missed/asked))
	}
}

// serveAsItRan simulates the source itself, and grades it by how near that comes to the log.
func (s *Source) serveAsItRan(ctx context.Context, job Job) error {
	err := s.serveBaseline(ctx, job)
	if err != nil {
		return fmt.Errorf("the log's own deployment: %w", err)
	}
	a := s.Baseline
	if a.Evidence == Withheld {
		s.withhold("the source cannot serve its own log: %s; %s", a.Error, s.advice(ctx))
		return nil
	}
	s.offBy = max(s.offBy, math.Abs(s.Miss("mean_itl_ms").Or(0)))
	for _, f := range [][2]string{{"mean_ttft_ms", "mean TTFT"}, {"p99_itl_ms", "p99 ITL"}} {
		miss := s.Miss(f[0])
		s.doubtIf(miss.Known && math.Abs(miss.Value) > roughMiss, "the source's simulation is off by %s on the log's %s", human.Signed(100*miss.Value), f[1])
	}
	missed := s.missed(a, a)
	if missed == "" || s.Evidence == Withheld {
		return nil
	}
	// Near saturation the least error in step times makes a large one in latency, which a range shows.
	ranged, err := s.serve(ctx, Target{}, job, func(server *Server, _ *Job) Grade {
		server.Margin.Time, server.Margin.TTFT = 1+2*leastError, 0
		return Grade{}
	})
	if err != nil {
		return err
	}
	if s.missed(a, ranged) == "" {
		s.doubt("the source is so near saturation that its simulation misses the log's %s", missed)
	} else {
		s.withhold("the source's simulation misses the log's %s; %s", missed, s.advice(ctx))
	}
	a.doubt("it misses the log's %s", missed)
	return nil
}

// serveBaseline also moves a level that windows gave, within bounds, until the drawn requests have their mean ITL.
func (s *Source) serveBaseline(ctx context.Context, job Job) (err error) {
	const tries = 6
	level, most, damping, before := s.level, 1+largeMiss, 0.6, 0.0 // slower steps also make larger batches
	if s.guessedKV {                                               // the level came from contexts that were a guess
		most *= most
	}
	for try := 1; ; try++ {
		s.Baseline, err = s.serve(ctx, Target{Text: "source"}, job, func(server *Server, _ *Job) Grade {
			server.Margin, server.Grade = model.Margin{}, supported()
			return Grade{}
		})
		if err != nil || level == 0 || s.windows == nil || try == tries || math.Abs(s.Miss("mean_itl_ms").Or(0)) < leastError {
			return err
		}
		miss := math.Log1p(s.Miss("mean_itl_ms").Value)
		if miss*before < 0 { // it overshot, as it does near saturation, so it goes back to where the two misses point
			damping *= before / (before - miss)
		}
		s.level, before = lo.Clamp(s.level*math.Exp(-damping*miss), level/most, level*most), miss
	}
}

// missed names the first latency in which a simulated source is too far from the log, unless ranged has a range that holds the log's.
func (s *Source) missed(a, ranged *Answer) string {
	const frontEndMS = 50 // which the latencies of /metrics include
	for _, limit := range []struct {
		key, name     string
		factor, drawn float64
	}{{"mean_e2el_ms", "mean E2EL", 1.3, 0.2}, {"mean_itl_ms", "mean ITL", 1 + largeMiss, 0}, {"mean_ttft_ms", "mean TTFT", 1.5, 1.5}} {
		measured, simulated := s.measured(limit.key), a.Figure(limit.key)
		ends := ranged.Ranges[limit.key]
		slack := 0.0
		if limit.key == "mean_ttft_ms" && s.Traffic.ArrivalFrom != requests.Recorded {
			slack = s.Measured.figures["p99_itl_ms"]
		}
		if s.windows != nil { // other draws would differ, and a queue most
			limit.factor, slack = limit.factor+2*s.windows.Sums.ITLNoise()+limit.drawn, limit.drawn*frontEndMS
		}
		far := simulated > measured*limit.factor+slack || simulated < measured/limit.factor-slack
		if far && (measured < ends[0] || measured > ends[1]) {
			return fmt.Sprintf("%s (%s for %s)", limit.name, human.Millis(simulated), human.Millis(measured))
		}
	}
	return ""
}

// measured returns a figure of the log. Where that has no arrival times, TTFT and E2EL get the wait that it leaves out.
func (s *Source) measured(key string) float64 {
	if strings.HasSuffix(key, "_ttft_ms") || strings.HasSuffix(key, "_e2el_ms") {
		return s.Measured.Figure(key) + s.UnseenMS()
	}
	return s.Measured.Figure(key)
}

// UnseenMS is the mean wait before a request's first step that a log without arrival times leaves out.
func (s *Source) UnseenMS() float64 {
	return 1e3 * lo.MeanBy(s.Traffic.Requests, func(r requests.Logged) float64 { return r.Unseen })
}

// Miss returns the relative error of the simulated source on a figure.
func (s *Source) Miss(key string) model.Optional[float64] {
	measured, simulated := s.measured(key), s.Baseline.figures[key]
	return model.Optional[float64]{Value: simulated/measured - 1, Known: measured > 0 && simulated > 0}
}

// advice ends a reason with the flags that would describe the log's server better.
func (s *Source) advice(ctx context.Context) string {
	const check = "check the flags of the deployment and the scheduler"
	switch {
	case s.windows != nil:
		return check + ", or pick a steadier stretch with --where time=FROM..TO"
	case s.Traffic.HitRate() > 0.99:
		return "its steps compute no prompts, as a decode replica's do, whose log cannot be served alone"
	case s.flags.Chosen():
		return check + ", and the model ('stepcheck replay')"
	}
	return cmp.Or(s.lookalikes(ctx, 2*largeMiss), check+", such as --max-num-seqs and --num-gpu-blocks-override")
}

// lookalikes tries the settings that nothing states, and names the two with which the model comes nearest to
// the steps with no calibration, if within that error. The log's largest batch must fit.
func (s *Source) lookalikes(ctx context.Context, within float64) string {
	const perFlag = 0.02 // the error that a further flag must remove
	specs := []model.Spec{{}}
	for _, options := range [][]model.Spec{{{WeightBits: "fp8"}, {WeightBits: "4"}}, {{KVBits: "fp8"}}, {{TP: 2}, {TP: 4}, {TP: 8}}} {
		if len(lo.PickByKeys(s.Spec.Stated(), lo.Keys(options[0].Stated()))) == 0 {
			specs = append(specs, lo.CrossJoinBy2(options, specs, model.Spec.Over)...)
		}
	}
	errs := map[string]float64{}
	for _, spec := range specs {
		p, err := s.flags.Open(spec.Over(s.Spec), ignore)
		if err != nil || s.Traffic != nil && !p.Deployment.Fits(s.Traffic.Scheduler.PeakBatch()) {
			continue
		}
		stated := spec.Stated()
		flags := lo.Map(slices.Sorted(maps.Keys(stated)), func(name string, _ int) string { return "--" + name + " " + stated[name] })
		_, size, err := s.errorOn(ctx, p.Cost)
		if err == nil && size < within {
			errs[strings.Join(flags, " ")] = size + perFlag*float64(len(flags))
		}
	}
	likely := slices.SortedFunc(maps.Keys(errs), func(a, b string) int { return cmp.Or(cmp.Compare(errs[a], errs[b]), cmp.Compare(a, b)) })
	likely = lo.TakeWhile(lo.Take(likely, 2), func(flags string) bool { return flags != "" })
	if len(likely) == 0 {
		return ""
	}
	return "its steps look like those of a server with " + strings.Join(likely, ", or with ")
}

// readWindows takes the level of the model from the log, unless a flag chooses the model.
func (s *Source) readWindows(ctx context.Context) error {
	logged := s.log.Run().Spec
	s.windows, s.guessedKV = requests.NewWindows(0), s.deployment != nil && logged.KVTokens+logged.NumGPUBlocks == 0
	if s.guessedKV {
		s.windows = requests.NewWindows(float64(s.deployment.KVTokens(s.deployment.KVCache(s.Spec.BlockSize))))
	}
	level, err := projector.Level(ctx, observed{s.log, s.windows.Add}, s.model.Projector)
	s.tabulated = s.cost == nil // whose error is small beside that of windows
	miss := math.Abs(level.Efficiency - 1)
	if s.flags.Chosen() {
		s.levelTo(level.Efficiency)
	} else {
		s.level, s.Projector = 1/level.Efficiency, "built-in, at the level of this log"
	}
	s.doubtIf(miss > 2*largeMiss || s.flags.Chosen() && miss > largeMiss, "the model's steps take %s times as long as the log's, and windows cannot tell which part is off", human.Number(level.Efficiency))
	if level.High > level.Low {
		s.offBy = math.Hypot(s.offBy, (level.High-level.Low)/2/level.Efficiency)
	}
	s.offBy = max(s.offBy, windowsError)
	return errors.Join(err, s.model.Close())
}

// drawRequests gives the source traffic like that of its windows, and the figures that they show.
func (s *Source) drawRequests(ctx context.Context) error {
	err := s.readWindows(ctx)
	if err != nil {
		return err
	}
	s.Traffic, err = s.windows.Traffic(s.maxLength())
	t := &s.windows.Sums
	known := lo.OmitBy(figures{
		"mean_ttft_ms": 1e3 * t.TTFT.Mean(), "mean_tpot_ms": 1e3 * t.TPOT.Mean(), "mean_itl_ms": 1e3 * t.MeanITL(), "mean_e2el_ms": 1e3 * t.MeanE2EL(),
		"output_throughput": t.OutputTokens / t.Duration(), "windows": float64(t.Windows),
	}, func(_ string, value float64) bool { return math.IsNaN(value) })
	s.Measured = &Answer{Label: "measured", Grade: supported(), summary: known, figures: known}
	if err != nil {
		s.withhold("%v", err)
		return nil
	}
	s.notef("The log has windows, so %s are drawn with its rates and its hit rate, and with %s tokens in and %s out on average.",
		human.Plural(len(s.Traffic.Requests), "request"), human.Number(t.PromptLength()), human.Number(t.OutputLength()))
	counted := t.CountsRequests()
	s.doubtIf(counted && len(t.Prompts.Buckets) == 0, "the log does not show how the requests' lengths vary")
	s.doubtIf(!counted, "the log counts no requests, so their mean lengths come from the KV usage; /metrics has them ('stepload subscribe')")
	s.doubtIf(!counted && s.guessedKV && s.Spec.NumGPUBlocks == 0, "the log does not give the KV cache's size, on which those lengths depend; include the server's start-up lines")
	return nil
}
