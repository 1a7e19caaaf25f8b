package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
)

// Prepare returns the job with a search's defaults and its trace read, or says why it cannot be searched.
// Unless the workload has a length or times of its own, its trials are of a steady state.
func Prepare(ctx context.Context, job Job) (Job, error) {
	w := &job.Workload
	switch {
	case job.Figures.Objective.IsZero():
		return job, errors.New("a search needs --objective, such as ttft=500ms,tpot=50ms")
	case w.Rate > 0 || w.RampTo > 0 || w.Speed > 0 || w.Arrival == "burst":
		return job, errors.New("a search chooses the rate, so leave out --rate, --ramp-to, --speed and --arrival burst")
	}
	job.Figures.Attainment = cmp.Or(job.Figures.Attainment, defaultAttainment)
	if !w.Traced() {
		w.Rate = 1 // each trial sets its own
	}
	err := w.Check()
	if err == nil {
		err = w.Preload(ctx, cmp.Or(w.Requests, mostRows))
	}
	if err == nil {
		job.Profile, err = job.Describe(ctx, 0, true)
	}
	if w.Requests == 0 && w.Duration == 0 && !w.Traced() {
		w.Requests = runRequests
		if w.Concurrency == 0 { // a cap would hide the queue in the client
			job.Effort = Full
		}
	}
	return job, err
}

// throughput returns the requests a second that the server finishes when the job's all come at
// once, or else why it refuses more of them than the SLO allows.
//
// As a rate of conversations that is too high by their turns. This leaves room for the prefix cache,
// which a burst defeats, and a trial of conversations has its own test of overload.
func throughput(ctx context.Context, server Server, job Job) (rate float64, refusal string, _ error) {
	w := &job.Workload
	w.Arrival, w.Rate, w.Burstiness, w.Duration, w.Requests = "burst", 0, 0, 0, cmp.Or(w.Requests, runRequests)
	if job.Effort != (Effort{}) { // only a first guess
		w.Requests = Fine.Requests
	}
	w.Think, job.NoITL, job.logged = load.Think{}, true, false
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

const (
	runRequests       = 10_000  // of the run that describes a capacity, unless the workload has a length
	mostRows          = 200_000 // that a search reads of a trace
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

	Limit     string      `json:"limit,omitempty"`      // what gives way above the rate; see Trial
	RateRange *[2]float64 `json:"rate_range,omitempty"` // given the model's error

	Grade
}

// Capacity finds the highest rate at which the SLO of a job from [Prepare] is met, with its range.
func (s Server) Capacity(ctx context.Context, job Job) (Capacity, error) {
	c := Capacity{
		Target: job.Label, Device: s.Spec.Device, TP: cmp.Or(s.Spec.TP, 1), TokenBudget: s.Limits.TokenBudget, Grade: s.Grade,
		Fits: model.Optional[bool]{Value: true, Known: s.Deployment != nil}, Trials: []Trial{},
	}
	guess, refusal, err := throughput(ctx, s, job)
	if err == nil && (job.Texts != nil || job.Profile.Longest > s.Limits.MaxLength) { // rates are corrected by the mean lengths that it gets
		job.Profile, err = job.Describe(ctx, s.Limits.MaxLength, true)
	}
	if err != nil || refusal != "" {
		c.Note, c.Limit = refusal, refusalLimit
		return c, err
	}
	quick, full := NewSearch(s, job, Quick), NewSearch(s, job, Full)
	found, err := quick.Find(ctx, guess, 0.3, 0.04)
	if err == nil {
		found, err = full.Find(ctx, cmp.Or(found.Estimate, guess/lowestShare), 0.02, 0)
	}
	c.Trials, c.Limit = full.Trials(), found.Limit
	if err != nil || !found.Met {
		c.Note = fmt.Sprintf("even at %g req/s only %.1f%% of the requests are good", found.Rate, found.Attainment)
		return c, err
	}
	shares, err := quick.Range(ctx, found.Rate)
	if err == nil {
		err = c.describe(ctx, s, job, found.Trial)
	}
	c.RateRange = shares.Of(c.Rate.Value)
	return c, err
}

func (c *Capacity) describe(ctx context.Context, server Server, job Job, best Trial) error {
	c.LimitedBy = "objective"
	if strings.HasPrefix(c.Limit, throughputLimit) {
		c.LimitedBy = throughputLimit
	}
	rate := best.Rate
	for c.Summary == nil {
		err := job.Workload.SetRate(rate)
		if err == nil {
			c.Summary, err = Run(ctx, server, job)
		}
		if err != nil {
			return err
		}
		if !c.Summary.Meets(job.Figures.Attainment) && rate >= 0.9*best.Rate { // the run that a user would repeat is to meet the SLO as well
			c.Summary, rate = nil, OnGrid(0.99*rate, 0)
		}
	}
	share := rate / best.Rate
	c.Rate, c.Latencies, c.OutputRate = model.Some(rate), best.Latencies, model.Some(share*best.OutputRate)
	c.OutputCost, c.TotalCost = server.CostPerMillion(share*best.OutputRate), server.CostPerMillion(share*best.TokenRate)
	if job.Effort == (Effort{}) {
		c.Summary.Warnings = append(c.Summary.Warnings, Unsteady(c.Summary)...)
	}
	c.Warnings = c.Summary.Warnings
	spread, err := server.spread(ctx, job)
	c.Summary.Ending.Figures = append(c.Summary.Ending.Figures, spread.means(c.Summary)...)
	return err
}
