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

// errorOn returns how far a projector is off on a sample of the log: in its sum, and in the mean of its steps,
// weighted by time. It leaves out stalls, one of which could outweigh the rest of a sample.
func (s *Source) errorOn(ctx context.Context, p projector.Projector) (bias, size float64, _ error) {
	const stall = 5 // times as slow as the median step, beside the model
	picks := s.sample.Thin(sampleSteps, sample.Shares{})
	slowness := make([]float64, len(picks))
	for i, pick := range picks {
		estimate, err := projector.Ask(ctx, p, pick.Step.Batch, pick.Step.Peers...)
		if err != nil {
			return 0, 0, fmt.Errorf("%s: %w", pick.Step.Source, err)
		}
		slowness[i] = pick.Step.Seconds / estimate.Seconds
	}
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
	p, err := s.flags.Open(s.Spec, ignore) // opening the source gave the warnings
	if err != nil {
		return err
	}
	bias, size, err := s.errorOn(ctx, p.Projector)
	if err == nil {
		s.levelTo(1 + bias)
		s.offBy = max(s.offBy, size/2) // much of it evens out over a request's steps
	}
	if size > largeMiss {
		s.doubt("the model is off by %s on the log's steps", human.Percent(100*size))
	}
	if err == nil && s.Traffic != nil {
		err = s.tryTable(ctx, p)
	}
	return errors.Join(err, p.Close())
}

// serveAsItRan simulates the source itself, and grades it by how near that comes to the log.
func (s *Source) serveAsItRan(ctx context.Context, job Job) error {
	err := s.serveBaseline(ctx, job)
	if err != nil {
		return fmt.Errorf("the log's own deployment: %w", err)
	}
	a := s.Baseline
	if a.Evidence == Withheld {
		s.withhold("the source cannot serve its own log: %s%s", a.Error, s.likelySettings(ctx))
		return nil
	}
	s.offBy = max(s.offBy, math.Abs(s.Miss("mean_itl_ms").Or(0)))
	for _, f := range [][2]string{{"mean_ttft_ms", "mean TTFT"}, {"p99_itl_ms", "p99 ITL"}} {
		miss := s.Miss(f[0])
		if miss.Known && math.Abs(miss.Value) > roughMiss {
			s.doubt("the source's simulation is off by %s on the log's %s", human.Signed(100*miss.Value), f[1])
		}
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
		s.withhold("the source's simulation misses the log's %s%s", missed, s.likelySettings(ctx))
	}
	a.doubt("it misses the log's %s", missed)
	return nil
}

// serveBaseline also moves a level that windows gave, within bounds, until the drawn requests have their mean ITL.
func (s *Source) serveBaseline(ctx context.Context, job Job) (err error) {
	const tries, damping = 4, 0.6 // slower steps also make larger batches
	level, most := s.level, 1+largeMiss
	if s.windows != nil && s.windows.kvTokens > 0 { // the level came from contexts that were a guess
		most *= most
	}
	for try := 1; ; try++ {
		s.Baseline, err = s.serve(ctx, Target{Text: "source"}, job, func(server *Server, _ *Job) Grade {
			server.Margin, server.Grade = model.Margin{}, supported()
			return Grade{}
		})
		if err != nil || level == 0 || s.windows == nil || try == tries || math.Abs(s.Miss("mean_itl_ms").Value) < leastError || !s.Miss("mean_itl_ms").Known {
			return err
		}
		s.level = lo.Clamp(s.level/math.Pow(1+s.Miss("mean_itl_ms").Value, damping), level/most, level*most)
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
			limit.factor, slack = limit.factor+2*s.windows.sums.ITLNoise()+limit.drawn, limit.drawn*frontEndMS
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

// likelySettings ends a reason with the flags that would describe the log's server better. It tries the settings
// that nothing states: the log's largest batch must fit, and the model must come near the steps with no calibration.
func (s *Source) likelySettings(ctx context.Context) string {
	const (
		check     = "; check the flags of the deployment and the scheduler"
		perFlag   = 0.02 // the error that a further flag must remove
		mostNamed = 2
	)
	if s.windows != nil {
		return check + ", or pick a steadier stretch with --where time=FROM..TO"
	} else if s.flags.Chosen() {
		return check + ", and the model ('stepcheck replay')"
	}
	specs := []model.Spec{{}}
	for _, options := range [][]model.Spec{{{WeightBits: "fp8"}, {WeightBits: "4"}}, {{KVBits: "fp8"}}, {{TP: 2}, {TP: 4}, {TP: 8}}} {
		if len(lo.PickByKeys(s.Spec.Stated(), lo.Keys(options[0].Stated()))) == 0 {
			specs = append(specs, lo.CrossJoinBy2(options, specs, model.Spec.Over)...)
		}
	}
	errs := map[string]float64{}
	for _, spec := range specs {
		p, err := s.flags.Open(spec.Over(s.Spec), ignore)
		if err != nil || !p.Deployment.Fits(s.Traffic.Scheduler.PeakBatch()) {
			continue
		}
		stated := spec.Stated()
		flags := lo.Map(slices.Sorted(maps.Keys(stated)), func(name string, _ int) string { return "--" + name + " " + stated[name] })
		_, size, err := s.errorOn(ctx, p.Cost)
		if err == nil && size < 2*largeMiss {
			errs[strings.Join(flags, " ")] = size + perFlag*float64(len(flags))
		}
	}
	likely := slices.SortedFunc(maps.Keys(errs), func(a, b string) int { return cmp.Or(cmp.Compare(errs[a], errs[b]), cmp.Compare(a, b)) })
	likely = lo.TakeWhile(lo.Take(likely, mostNamed), func(flags string) bool { return flags != "" })
	if len(likely) == 0 {
		return check + ", such as --max-num-seqs and --num-gpu-blocks-override"
	}
	return "; its steps look like those of a server with " + strings.Join(likely, ", or with ")
}
