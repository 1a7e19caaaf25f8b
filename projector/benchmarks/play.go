package benchmarks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// play returns the figures that the server gives for the result's load, worked out as the measured ones were.
// It tells steps, unless that is nil, of each step.
func (r *Result) play(ctx context.Context, server scenario.Server, steps func(*model.Step)) (Figures, error) {
	if r.OneBatch {
		return r.playBatch(ctx, server.Projector, steps)
	}
	workload, err := r.Workload(ctx)
	if err != nil {
		return Figures{}, err
	}
	admit(&server, longest(workload))
	job := scenario.Job{Workload: workload, NoITL: true}
	if steps != nil {
		job.Steps = func(_ int, step *model.Step) error {
			steps(step)
			return nil
		}
	}
	s, err := scenario.Run(ctx, server, job)
	if err != nil {
		return Figures{}, err
	}
	if s.Failed > 0 {
		return Figures{}, fmt.Errorf("the simulated server refuses %d of the requests: %s", s.Failed, s.Failures[0].Example)
	}
	f := Figures{TPOT: positive(s.TPOT.Mean()), TTFT: positive(s.TTFT.Mean()), Throughput: s.OutputRate()}
	if r.MedianTTFT {
		f.TTFT = positive(s.TTFT.Percentile(50))
	}
	if r.MedianTPOT {
		f.TPOT = positive(s.TPOT.Percentile(50))
	}
	if r.ByLittlesLaw {
		f.Throughput = positive(r.littlesLaw(f))
	}
	return f, nil
}

// open returns the result's server. It did run, so if the weights seem to leave no room, it had nearly all the memory.
func (r *Result) open(flags perfmodel.Flags, warn perfmodel.Warn) (*scenario.Server, error) {
	server, err := scenario.Open(flags, r.Settings, warn)
	if scenario.IsNoRoom(err) {
		return scenario.Open(flags, model.Spec{MemoryShare: 0.98}.Over(r.Settings), warn)
	}
	return server, err
}

// admit lets a server take the longest request, as the measured one did. Our estimate of its
// cache may be a little short, and it may have been started with a longer context than the config's.
func admit(server *scenario.Server, longest int) {
	l := &server.Limits
	l.MaxLength = server.Spec.MaxModelLen
	for l.Longest() < min(longest, cmp.Or(l.MaxLength, longest)) {
		l.Blocks += 1 + l.Blocks/64
	}
	if server.Prefill != nil {
		server.Prefill = new(*server.Prefill)
		admit(server.Prefill, longest)
	}
}

// longest is the most tokens of a request, as far as the load bounds them.
func longest(o load.Options) int {
	most := func(l load.Length) int {
		n, _ := strconv.Atoi(lo.LastOrEmpty(strings.Split(l.String(), "-")))
		return n
	}
	return lo.Reduce(o.Rows, func(n int, row load.Row, _ int) int { return max(n, row.Prompt+row.Output) }, most(o.PromptTokens)+most(o.OutputTokens))
}

// playBatch projects one prefill of all the requests, and one decode at their mean context.
func (r *Result) playBatch(ctx context.Context, p projector.Projector, steps func(*model.Step)) (Figures, error) {
	prompt, promptErr := strconv.Atoi(r.Load.PromptTokens.String())
	output, outputErr := strconv.Atoi(r.Load.OutputTokens.String())
	if promptErr != nil || outputErr != nil {
		return Figures{}, errors.New("a result of one batch needs fixed lengths")
	}
	project := func(request model.Request) (model.Optional[float64], error) {
		batch := slices.Repeat(model.Batch{request}, r.Load.Concurrency)
		estimate, err := projector.Ask(ctx, p, batch)
		if steps != nil && err == nil {
			steps(&model.Step{Batch: batch, Seconds: estimate.Seconds})
		}
		return positive(1e3 * estimate.Seconds), err
	}
	tpot, decodeErr := project(model.Request{Context: prompt + output/2, Tokens: 1, Decoding: true})
	ttft, prefillErr := project(model.Request{Tokens: prompt})
	return Figures{TTFT: ttft, TPOT: tpot}, errors.Join(prefillErr, decodeErr)
}

// PlayAll plays every result, and returns them in order, ready to be scored. One that cannot be
// played has its Err set. Results with equal settings share a server.
func PlayAll(ctx context.Context, results []Result, flags perfmodel.Flags, warn perfmodel.Warn) ([]Played, error) {
	played := lo.Map(results, func(r Result, i int) Played {
		return Played{
			Source: r.Source, Device: r.Settings.Device, Model: r.Labels["model"], Experiment: r.Experiment(),
			Labels: r.Labels, Simulated: r.Simulated, Measured: r.Measured, result: &results[i],
		}
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, alike := range lo.PartitionBy(lo.ToSlicePtr(played), func(p *Played) string { return fmt.Sprint(p.result.Settings) }) {
		group.Go(func() error { return playAlike(ctx, alike, flags, warn) })
	}
	return played, group.Wait()
}

func playAlike(ctx context.Context, alike []*Played, flags perfmodel.Flags, warn perfmodel.Warn) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	server, err := alike[0].result.open(flags, warn)
	if err != nil {
		for _, p := range alike {
			p.Err = err
		}
		return ctx.Err()
	}
	for _, p := range alike {
		p.Projected, p.Err = p.result.play(ctx, *server, nil)
		p.Projector = server.Model.Name
		if server.Deployment != nil {
			p.Device = server.Deployment.Device.ID
			p.InSample = p.result.isIn(server.Model.Calibration, *server.Deployment)
		}
	}
	return errors.Join(ctx.Err(), server.Close())
}

// Figures are what a serving benchmark reports of one run.
type Figures struct {
	TPOT       model.Optional[float64] `json:"tpot_ms"`
	TTFT       model.Optional[float64] `json:"ttft_ms"`
	Throughput model.Optional[float64] `json:"output_tok_s"`
}

// A Played is one run of a serving benchmark, as measured and as projected.
type Played struct {
	Source    model.Position `json:"source"`
	Device    string         `json:"device"`
	Model     string         `json:"model"`
	Measured  Figures        `json:"measured"`
	Projected Figures        `json:"projected"`
	Simulated bool           `json:"simulated,omitempty"` // the "measurement" is not one
	InSample  bool           `json:"in_sample,omitempty"` // the model was calibrated on its file and deployment

	// Experiment is equal for results that differ only in their device. Two such give a speed-up.
	Experiment string            `json:"-"`
	Labels     map[string]string `json:"-"` // what errors can be grouped by
	Projector  string            `json:"-"`
	Err        error             `json:"-"` // it could not be projected
	result     *Result
}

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
