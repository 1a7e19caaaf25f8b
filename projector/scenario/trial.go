package scenario

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A Trial is one simulated run of a search.
type Trial struct {
	Rate       float64 `json:"rate"`
	Attainment float64 `json:"attainment_pct"`

	Met    bool    `json:"-"`
	Limit  string  `json:"-"` // what fails, or would first: "TTFT", "TPOT", "E2EL" or one of the constants
	Excess float64 `json:"-"` // the largest ratio of a latency to its limit

	Latencies   `json:"-"`
	ArrivalRate float64 `json:"-"` // as it came out by chance
	OutputRate  float64 `json:"-"` // tokens a second, if the load is kept up
	TokenRate   float64 `json:"-"` // the same, in and out
	UserRate    float64 `json:"-"` // output tokens a second of each request, or 0

	Overloaded bool `json:"-"` // conversations come faster than they end

	cacheFull bool
}

const (
	throughputLimit = "throughput"
	refusalLimit    = "refused requests"
)

// Latencies are in milliseconds, at the percentile that the SLO is about.
type Latencies struct {
	TTFT model.Optional[float64] `json:"ttft_ms"`
	TPOT model.Optional[float64] `json:"tpot_ms"`
	E2EL model.Optional[float64] `json:"e2el_ms"`
}

// Try serves a job from [Prepare] at a rate.
func Try(ctx context.Context, server Server, job Job, rate float64) (Trial, *metrics.Summary, error) {
	err := job.Workload.SetRate(rate)
	if err != nil {
		return Trial{}, nil, err
	}
	s, err := Run(ctx, server, job)
	if err != nil {
		return Trial{}, nil, err
	}
	if len(s.Requests) == 0 {
		return Trial{}, nil, fmt.Errorf("at %g req/s no whole request arrives; raise --duration", rate)
	}
	t := Trial{Rate: rate, Attainment: s.Attainment().Value, Met: s.Meets(job.Figures.Attainment), cacheFull: cacheFull(s)}
	t.addLatencies(s)
	arrivals := s.Requests
	if s.Header.Traffic.Turns != "" {
		arrivals = lo.Filter(arrivals, func(r metrics.Request, _ int) bool { return r.Turn <= 1 })
		t.Overloaded = Overloaded(arrivals)
	}
	if t.Met && t.Overloaded {
		t.Met, t.Limit = false, throughputLimit
	}
	if 100*float64(s.Failed) > (100-job.Figures.Attainment)*float64(s.Count()) {
		t.Limit = refusalLimit
	}
	seconds := arrivalSeconds(arrivals, s.Duration)
	t.ArrivalRate = float64(len(arrivals)) / seconds
	t.OutputRate = float64(s.OutputTokens.Value) / seconds
	t.TokenRate = t.OutputRate + float64(s.InputTokens.Value)/seconds
	return t, s, nil
}

func cacheFull(s *metrics.Summary) bool {
	const fullPct = 95 // the rest may be too little for a waiting prompt
	return slices.ContainsFunc(s.Ending.Figures, func(f record.Figure) bool { return f.Key == "peak_kv_pct" && f.Value > fullPct })
}

func (t *Trial) addLatencies(s *metrics.Summary) {
	at := func(name string, d *metrics.Distribution, limit time.Duration) model.Optional[float64] {
		if d.Count() == 0 {
			return model.Optional[float64]{}
		}
		ms := d.Percentile(s.Options.Attainment)
		excess := ms / metrics.Milliseconds(limit)
		if limit > 0 && excess > t.Excess {
			t.Limit, t.Excess = name, excess
		}
		return model.Some(ms)
	}
	slo := s.Options.Objective
	t.TTFT = at("TTFT", &s.TTFTScheduled, slo.TTFT)
	t.TPOT = at("TPOT", &s.TPOT, slo.TPOT)
	t.E2EL = at("E2EL", &s.E2ELScheduled, slo.E2EL)
	if s.TPOT.Count() > 0 {
		t.UserRate = 1e3 / s.TPOT.Mean()
	}
}

// arrivalSeconds is the time that requests took to arrive, with a gap after the last. The rest
// of a run only drains the engine, which takes the longer the larger its batches are.
func arrivalSeconds(requests []metrics.Request, run time.Duration) float64 {
	n := len(requests)
	span := requests[n-1].Scheduled - requests[0].Scheduled
	if span > 0 {
		return (span + span/time.Duration(n-1)).Seconds()
	}
	return run.Seconds()
}
