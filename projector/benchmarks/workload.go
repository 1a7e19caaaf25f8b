package benchmarks

import (
	"context"
	"math"
	"math/rand/v2"

	"stepcheck/projector/load"
)

// A sample is what was measured of the requests that a benchmark drew. Two draws of 200 requests
// differ by a tenth in their load, so the requests that are played are held to it.
type sample struct {
	meanPrompt, meanOutput float64 // 0 if unknown
	tail                   bool    // the lengths are those of real text, which are about exponential
	cached                 int     // leading tokens of each prompt that were in the prefix cache
	exactRate              bool    // the gaps were rescaled so that N requests take N / rate, as vllm bench serve does
}

// Workload returns the result's load as it ran.
func (r *Result) Workload(ctx context.Context) (load.Options, error) {
	o, s := r.Load, r.sample
	if s == (sample{}) || o.Trace != "" || r.OneBatch {
		return o, nil
	}
	rows, err := draw(ctx, o)
	if err != nil {
		return o, err
	}
	rng := rand.New(rand.NewPCG(1, 1))
	s.hold(rows, s.meanPrompt, func(row *load.Row) *int { return &row.Prompt }, rng)
	s.hold(rows, s.meanOutput, func(row *load.Row) *int { return &row.Output }, rng)
	last := rows[len(rows)-1].At
	prefix := []load.Part{{Seed: 1, Tokens: s.cached}}
	for i := range rows {
		if s.exactRate && last > 0 {
			rows[i].At *= float64(len(rows)-1) / o.Rate / last
		}
		if s.cached > 0 {
			rows[i].Prefix = prefix
		}
	}
	played := load.Options{Trace: "its requests", Rows: rows, Arrival: "burst", Concurrency: o.Concurrency}
	if o.Rate > 0 {
		played.Arrival = "trace"
	}
	if s.cached > 0 {
		played.Primers = []load.Row{{Prompt: s.cached + 1, Output: 1, Prefix: prefix}}
	}
	return played, nil
}

func draw(ctx context.Context, o load.Options) ([]load.Row, error) {
	w, err := load.New(ctx, o, load.Setup{})
	if err != nil {
		return nil, err
	}
	rows := make([]load.Row, o.Requests)
	for i := range rows {
		next, err := w.Next()
		if err != nil {
			return nil, err
		}
		rows[i] = load.Row{At: next.At.Seconds(), Prompt: next.PromptTokens, Output: next.OutputTokens}
	}
	return rows, nil
}

// hold scales one length of the rows to a mean, if that is known. A tail is laid out by its
// quantiles, since its longest request decides how long a burst takes.
func (s sample) hold(rows []load.Row, mean float64, length func(*load.Row) *int, rng *rand.Rand) {
	if mean == 0 {
		return
	}
	n := float64(len(rows))
	shape, sum := make([]float64, len(rows)), 0.0
	for i, rank := range rng.Perm(len(rows)) {
		shape[i] = float64(*length(&rows[i]))
		if s.tail {
			shape[i] = -math.Log1p(-(float64(rank) + 0.5) / n)
		}
		sum += shape[i]
	}
	owed := 0.0 // by rounding, and carried to the next row
	for i := range rows {
		owed += shape[i] * mean * n / sum
		*length(&rows[i]) = max(1, int(math.Round(owed)))
		owed -= float64(*length(&rows[i]))
	}
}
