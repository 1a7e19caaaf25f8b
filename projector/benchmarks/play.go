package benchmarks

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// Open returns the server that the result was measured on, with the performance model that the flags choose.
func (r *Result) Open(flags perfmodel.Flags, warn perfmodel.Warn) (*scenario.Server, error) {
	return scenario.Open(flags, r.Settings, warn)
}

// Play returns the figures that the server gives for the result's load, worked out as the measured ones were.
func (r *Result) Play(ctx context.Context, server scenario.Server) (Figures, error) {
	return r.play(ctx, server, nil)
}

// play tells steps, unless it is nil, of each step.
func (r *Result) play(ctx context.Context, server scenario.Server, steps func(*model.Step)) (Figures, error) {
	if r.OneBatch {
		return r.playBatch(ctx, server.Projector, steps)
	}
	workload, err := r.Workload(ctx)
	if err != nil {
		return Figures{}, err
	}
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
		f.Throughput = model.Some(r.littlesLaw(f))
	}
	return f, nil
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
	played := lo.Map(results, func(r Result, _ int) Played {
		return Played{
			Source: r.Source, Device: r.Settings.Device, Model: r.Labels["model"], Experiment: r.Experiment(),
			Labels: r.Labels, Simulated: r.Simulated, Measured: r.Measured,
		}
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, alike := range lo.PartitionBy(lo.Range(len(results)), func(i int) string { return fmt.Sprint(results[i].Settings) }) {
		group.Go(func() error { return playAlike(ctx, results, alike, played, flags, warn) })
	}
	return played, group.Wait()
}

func playAlike(ctx context.Context, results []Result, alike []int, played []Played, flags perfmodel.Flags, warn perfmodel.Warn) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	server, err := results[alike[0]].Open(flags, warn)
	if err != nil {
		for _, i := range alike {
			played[i].Err = err
		}
		return ctx.Err()
	}
	for _, i := range alike {
		played[i].Projected, played[i].Err = results[i].Play(ctx, *server)
		played[i].Projector = server.Model.Name
		if server.Deployment != nil {
			played[i].Device = server.Deployment.Device.ID
			played[i].InSample = results[i].isIn(server.Model.Calibration, *server.Deployment)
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
}
