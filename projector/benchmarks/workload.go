package benchmarks

import (
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"

	"stepcheck/projector/load"
)

// A sample is what is known of the requests that a benchmark drew. Two draws of 200 requests
// differ by a tenth in their load, so the requests that are played are held to it.
type sample struct {
	prompts, outputs lengths
	cached           int  // leading tokens of each prompt that were in the prefix cache
	exactRate        bool // the arrivals are paced as vllm bench serve paces them
}

type lengths struct {
	mean float64 // 0 if unknown
	tail bool    // they are those of real text, which are about exponential
}

// Workload returns the result's load as it ran.
func (r *Result) Workload(ctx context.Context) (load.Options, error) {
	o, s := r.Load, r.sample
	if s == (sample{}) || o.Trace != "" && len(o.Rows) == 0 || !o.Turns.IsZero() || r.OneBatch {
		return o, nil
	}
	rows, err := s.draw(ctx, o)
	if err != nil {
		return o, err
	}
	rng := rand.New(rand.NewPCG(1, 1))
	s.prompts.hold(rows, func(row *load.Row) *int { return &row.Prompt }, rng)
	s.outputs.hold(rows, func(row *load.Row) *int { return &row.Output }, rng)
	played := load.Options{Trace: "its requests", Rows: rows, Arrival: "burst", Concurrency: o.Concurrency, MaxModelLen: o.MaxModelLen}
	if o.Rate > 0 || o.Arrival == "trace" {
		played.Arrival = "trace"
	}
	if s.exactRate {
		pace(rows, o)
	}
	if s.cached > 0 {
		prefix := []load.Part{{Seed: 1, Tokens: s.cached}}
		played.Primers = []load.Row{{Prompt: s.cached + 1, Output: 1, Prefix: prefix}}
		for i := range rows {
			rows[i].Prefix = prefix
		}
	}
	return played, nil
}

func (s sample) draw(ctx context.Context, o load.Options) (rows []load.Row, err error) {
	if s.exactRate {
		o.Ramp, o.RampTo = "", 0
	}
	w, err := load.New(ctx, o, load.Setup{})
	for err == nil {
		var next load.Request
		next, err = w.Next()
		rows = append(rows, load.Row{At: next.At.Seconds(), Prompt: next.PromptTokens, Output: next.OutputTokens})
	}
	if errors.Is(err, io.EOF) {
		return rows[:len(rows)-1], nil
	}
	return nil, err
}

// pace turns arrivals at o.Rate into those of vllm bench serve. Its ramp goes by a request's
// number and not by time, and it rescales the gaps so that they add up to what is expected.
func pace(rows []load.Row, o load.Options) {
	var drawn, expected float64
	for i := 1; i < len(rows); i++ {
		rate, progress := o.Rate, float64(i-1)/float64(len(rows)-1)
		if o.Ramp == "exponential" {
			rate *= math.Pow(o.RampTo/o.Rate, progress)
		} else if o.RampTo > 0 {
			rate += (o.RampTo - o.Rate) * progress
		}
		gap := rows[i].At - drawn
		drawn, expected = rows[i].At, expected+1/rate
		rows[i].At = rows[i-1].At + gap*o.Rate/rate
	}
	for i := 1; i < len(rows) && drawn > 0; i++ {
		rows[i].At *= expected / rows[len(rows)-1].At
	}
}

// hold scales one length of the rows to its mean, if that is known. A tail is laid out by its
// quantiles, since its longest request decides how long a burst takes.
func (l lengths) hold(rows []load.Row, length func(*load.Row) *int, rng *rand.Rand) {
	if l.mean == 0 {
		return
	}
	n := float64(len(rows))
	shape, sum := make([]float64, len(rows)), 0.0
	for i, rank := range rng.Perm(len(rows)) {
		shape[i] = float64(*length(&rows[i]))
		if l.tail {
			shape[i] = -math.Log1p(-(float64(rank) + 0.5) / n)
		}
		sum += shape[i]
	}
	owed := 0.0 // by rounding, and carried to the next row
	for i := range rows {
		owed += shape[i] * l.mean * n / sum
		*length(&rows[i]) = max(1, int(math.Round(owed)))
		owed -= float64(*length(&rows[i]))
	}
}
