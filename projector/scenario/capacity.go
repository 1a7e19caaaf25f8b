package scenario

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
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

// Bounds confine a search. Rates are in requests a second.
type Bounds struct {
	Lowest, Start, Highest float64
	Tolerance              float64 // the search ends when Missed is within this share of Met
}

// A Bracket holds the answer between two rates that were tried.
type Bracket struct {
	Met    float64 // the highest that met the objective; 0 if even Lowest did not
	Missed float64 // the lowest that did not; 0 if even Highest did
}

// Highest doubles or halves the rate until the answer changes, and then bisects. It takes
// it that a rate which misses the objective is not followed by one that meets it.
//
// The rates depend only on the bounds and on the answers so far, so a caller can resume a
// search by answering from what it has stored. After an error, the bracket is the one
// reached by then.
func Highest(bounds Bounds, meets func(rate float64) (bool, error)) (Bracket, error) {
	if !(0 < bounds.Lowest && bounds.Lowest <= bounds.Highest && bounds.Highest < math.Inf(1) && bounds.Tolerance > 0) {
		return Bracket{}, fmt.Errorf("cannot search from %g to %g requests a second with a tolerance of %g: "+
			"all three must be positive, and the lowest rate must come first", bounds.Lowest, bounds.Highest, bounds.Tolerance)
	}
	var b Bracket
	for rate := bounds.clamp(bounds.Start); rate > b.Met && (b.Missed == 0 || rate < b.Missed); rate = bounds.next(b) {
		met, err := meets(rate)
		if err != nil {
			return b, err
		}
		if met {
			b.Met = rate
		} else {
			b.Missed = rate
		}
	}
	return b, nil
}

// next returns a rate inside the bracket, or one of its ends if the search is over.
func (bounds Bounds) next(b Bracket) float64 {
	switch {
	case b.Missed == 0:
		return bounds.clamp(b.Met * 2)
	case b.Met == 0:
		return bounds.clamp(b.Missed / 2)
	case b.Missed <= b.Met*(1+bounds.Tolerance):
		return b.Met
	}
	return bounds.clamp(math.Sqrt(b.Met * b.Missed))
}

// clamp also rounds to three digits, since people read these rates and type them again.
func (bounds Bounds) clamp(rate float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(rate, 'g', 3, 64), 64)
	return min(max(rounded, bounds.Lowest), bounds.Highest)
}

// RoundDown cuts a positive rate to the three digits that a search's rates have.
func RoundDown(rate float64) float64 {
	text := strconv.FormatFloat(rate, 'e', 12, 64) // D.DDDDDDDDDDDDeXX
	cut, _ := strconv.ParseFloat(text[:4]+text[14:], 64)
	return cut
}
