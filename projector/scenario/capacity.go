package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
)

const (
	// trialRequests is the default length of a trial. Even an engine that runs 1,024 requests
	// at once then spends most of it in a steady state.
	trialRequests = 10_000
	// LongestTrial is the most requests that a caller may put in place of that default.
	LongestTrial      = 200_000
	defaultAttainment = 90
)

// A Capacity is the answer for one server.
type Capacity struct {
	Target      string `json:"target"`
	Device      string `json:"device"`
	TP          int    `json:"tp"`
	TokenBudget int    `json:"max_num_batched_tokens"`

	Fits      model.Optional[bool]    `json:"fits"`
	Rate      model.Optional[float64] `json:"rate"`                 // the highest that meets the SLO
	LimitedBy string                  `json:"limited_by,omitempty"` // "objective" or "throughput"
	Note      string                  `json:"note,omitempty"`       // why there is no rate

	// These are of the load kept up, and so differ a little from the Summary's.
	OutputRate model.Optional[float64] `json:"output_throughput"`
	OutputCost model.Optional[float64] `json:"cost_per_million_output_tokens"`
	TotalCost  model.Optional[float64] `json:"cost_per_million_tokens"`

	Latencies `json:"-"`

	Warnings []model.Warning  `json:"warnings,omitempty"`
	Trials   []Trial          `json:"trials"`  // by rate
	Summary  *metrics.Summary `json:"summary"` // of the run at Rate

	Limit      string      `json:"limit,omitempty"`      // what gives way above the rate; see Trial
	RateRange  *[2]float64 `json:"rate_range,omitempty"` // given the model's error
	Throughput float64     `json:"-"`                    // above which the search did not look
	Best       Trial       `json:"-"`                    // the trial at Rate

	Grade
}

// Prepare returns the job with a search's defaults and its trace read, or says why it cannot be searched.
func Prepare(ctx context.Context, job Job) (Job, error) {
	w := &job.Workload
	needed := cmp.Or(w.Requests, LongestTrial)
	switch {
	case job.Figures.Objective.IsZero():
		return job, errors.New("a search needs --objective, such as ttft=500ms,tpot=50ms")
	case w.Rate > 0 || w.RampTo > 0 || w.Speed > 0 || w.Arrival == "burst":
		return job, errors.New("a search chooses the rate, so leave out --rate, --ramp-to, --speed and --arrival burst")
	case w.Requests == 0 && w.Duration == 0 && !w.Traced():
		w.Requests = trialRequests
	}
	job.Figures.Attainment = cmp.Or(job.Figures.Attainment, defaultAttainment)
	paced := *w
	if !w.Traced() {
		paced.Rate = 1
	}
	err := paced.Check()
	if err == nil {
		err = w.Preload(ctx, needed)
	}
	return job, err
}

// A Hint makes a search shorter. Its zero value gives none.
type Hint struct {
	Rate      float64 // where the answer is expected
	OffPct    int     // by how much it may miss that
	WithinPct int     // by how much the answer may be too low, if more than 1%

	// Throughput is a rate that the server is known to finish, which saves the burst that measures
	// that. Requests is the length of the run that a short trial stands for, since a short burst reads
	// low. If the search comes up against either, it measures the throughput in full.
	Throughput float64
	Requests   int
}

// FindCapacity finds the highest rate at which the job's SLO is met. It looks no higher
// than the server's throughput: beyond that the queue grows without end, even if a finite
// run, or an SLO that ignores the queue, does not show it.
func FindCapacity(ctx context.Context, server Server, job Job, hint Hint) (Capacity, error) {
	c := Capacity{
		Target: job.Label, Device: server.Spec.Device, TP: cmp.Or(server.Spec.TP, 1), TokenBudget: server.Limits.TokenBudget, Grade: server.Grade,
		Fits: model.Optional[bool]{Value: true, Known: server.Deployment != nil}, Trials: []Trial{},
	}
	var err error
	c.Throughput = hint.Throughput
	if c.Throughput == 0 {
		c.Throughput, c.Note, err = Throughput(ctx, server, job)
	}
	if err != nil || c.Note != "" {
		c.Limit = refusalLimit
		return c, err
	}
	meets := func(rate float64) (bool, error) {
		trial, summary, err := Try(ctx, server, job, rate)
		c.Trials = append(c.Trials, trial)
		if trial.Met { // each that is has a higher rate than the last
			c.Summary = summary
		}
		return trial.Met, err
	}
	err = searchDownFrom(c.Throughput, hint, meets)
	allMet := !slices.ContainsFunc(c.Trials, func(t Trial) bool { return !t.Met })
	if err == nil && allMet && (hint.Throughput > 0 || hint.Requests > job.Workload.Requests) {
		long := job
		long.Workload.Requests = max(job.Workload.Requests, hint.Requests)
		hint.Rate, _, err = Throughput(ctx, server, long)
		if err == nil && hint.Rate > 0 {
			c.Trials, c.Throughput = nil, hint.Rate
			err = searchDownFrom(c.Throughput, hint, meets)
		}
	}
	if err == nil {
		c.conclude(server)
	}
	return c, err
}

// Throughput returns the requests a second that the server finishes when the job's all come at
// once, or else why it refuses more of them than the SLO allows.
//
// As a rate of conversations that is too high by their turns. This leaves room for the prefix cache,
// which a burst defeats, and a trial of conversations has its own test of overload.
func Throughput(ctx context.Context, server Server, job Job) (rate float64, refusal string, _ error) {
	w := &job.Workload
	w.Arrival, w.Burstiness, w.Duration, w.Requests = "burst", 0, 0, cmp.Or(w.Requests, trialRequests)
	w.Think, job.NoITL, job.LeaveOut = load.Think{}, true, nil
	burst, err := Run(ctx, server, job)
	if err != nil {
		return 0, "", err
	}
	served := 100 * float64(burst.Completed) / float64(len(burst.Requests))
	if served < job.Figures.Attainment {
		return 0, fmt.Sprintf("%.0f%% of the requests are refused: %s", 100-served, burst.Failures[0].Example), nil
	}
	return RoundDown(float64(len(burst.Requests)) / burst.Duration.Seconds()), "", nil
}

// The rates of a search are the highest, and the powers of 0.99 below it. Since they are fixed,
// the answer does not depend on where the search starts.
const (
	rateRatio = 0.99
	lastIndex = 458 // a hundredth of the highest
)

// searchDownFrom looks for the highest rate that meets. It strides out from the hint, twice as
// far each time, and then bisects.
func searchDownFrom(highest float64, hint Hint, meets func(rate float64) (bool, error)) error {
	within := max(hint.WithinPct, 1)
	index, stride := 0, 32
	power := func(rate float64) int { return int(math.Floor(math.Log(rate) / math.Log(rateRatio))) }
	if hint.Rate > 0 {
		index = min(max(power(hint.Rate)-power(highest), 0), lastIndex)
		stride = max(hint.OffPct, within)
	}
	for missed, met := -1, lastIndex+1; ; stride *= 2 {
		ok, err := meets(RoundDown(min(highest, math.Pow(rateRatio, float64(power(highest)+index)))))
		if ok {
			met = index
		} else {
			missed = index
		}
		switch {
		case err != nil || met == 0 || missed == lastIndex:
			return err
		case missed < 0:
			index = max(met-stride, 0)
		case met > lastIndex:
			index = min(missed+stride, lastIndex)
		case met-missed <= within:
			return nil
		default:
			index = (missed + met) / 2
		}
	}
}

func (c *Capacity) conclude(server Server) {
	slices.SortStableFunc(c.Trials, func(a, b Trial) int { return cmp.Compare(a.Rate, b.Rate) })
	c.Trials = slices.CompactFunc(c.Trials, func(a, b Trial) bool { return a.Rate == b.Rate }) // two may round alike
	missed := slices.IndexFunc(c.Trials, func(t Trial) bool { return !t.Met })
	switch missed {
	case 0:
		c.Limit = c.Trials[0].Limit
		c.Note = fmt.Sprintf("even at %g req/s only %.1f%% of the requests are good", c.Trials[0].Rate, c.Trials[0].Attainment)
		return
	case -1:
		c.Best, c.Limit = c.Trials[len(c.Trials)-1], throughputLimit
	default:
		c.Best, c.Limit = c.Trials[missed-1], c.Trials[missed].Limit
	}
	c.LimitedBy = "objective"
	if c.Limit == throughputLimit {
		c.LimitedBy = throughputLimit
	}
	if c.Best.cacheFull || missed > 0 && c.Trials[missed].cacheFull {
		c.Limit += ", KV cache full"
	}
	c.Rate, c.Latencies, c.OutputRate = model.Some(c.Best.Rate), c.Best.Latencies, model.Some(c.Best.OutputRate)
	c.OutputCost, c.TotalCost = server.CostPerMillion(c.Best.OutputRate), server.CostPerMillion(c.Best.TokenRate)
	c.Summary.Warnings = append(c.Summary.Warnings, Unsteady(c.Summary)...)
	c.Warnings = c.Summary.Warnings
}
