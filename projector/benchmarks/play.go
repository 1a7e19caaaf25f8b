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
	"stepcheck/projector/target"
	"stepcheck/report/check"
)

// Open returns the server that the result was measured on, with the performance model that the flags choose.
func (r *Result) Open(flags perfmodel.Flags, warn perfmodel.Warn) (*scenario.OpenServer, error) {
	return scenario.Open(flags, target.Target{}, model.Spec{}, r.Settings, warn)
}

// Play returns the figures that the server gives for the result's load, worked out as the measured ones were.
func (r *Result) Play(ctx context.Context, server scenario.Server) (check.Figures, error) {
	return r.play(ctx, server, nil)
}

// play tells steps, unless it is nil, of each step.
func (r *Result) play(ctx context.Context, server scenario.Server, steps func(*model.Step)) (check.Figures, error) {
	if r.OneBatch {
		return r.playBatch(ctx, server.Projector, steps)
	}
	workload, err := r.Workload(ctx)
	if err != nil {
		return check.Figures{}, err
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
		return check.Figures{}, err
	}
	if s.Failed > 0 {
		return check.Figures{}, fmt.Errorf("the simulated server refuses %d of the requests: %s", s.Failed, s.Failures[0].Example)
	}
	f := check.Figures{TPOT: positive(s.TPOT.Mean()), TTFT: positive(s.TTFT.Mean()), Throughput: s.OutputRate()}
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
func (r *Result) playBatch(ctx context.Context, p projector.Projector, steps func(*model.Step)) (check.Figures, error) {
	prompt, promptErr := strconv.Atoi(r.Load.PromptTokens.String())
	output, outputErr := strconv.Atoi(r.Load.OutputTokens.String())
	if promptErr != nil || outputErr != nil {
		return check.Figures{}, errors.New("a result of one batch needs fixed lengths")
	}
	project := func(request model.Request) (model.Optional[float64], error) {
		batch := slices.Repeat(model.Batch{request}, r.Load.Concurrency)
		estimate, err := projector.Price(ctx, p, batch)
		if steps != nil && err == nil {
			steps(&model.Step{Batch: batch, Seconds: estimate.Seconds})
		}
		return positive(1e3 * estimate.Seconds), err
	}
	tpot, decodeErr := project(model.Request{Context: prompt + output/2, Tokens: 1, Decoding: true})
	ttft, prefillErr := project(model.Request{Tokens: prompt})
	return check.Figures{TTFT: ttft, TPOT: tpot}, errors.Join(prefillErr, decodeErr)
}

// PlayAll plays every result, and returns them in order, ready to be scored. One that cannot be
// played has its Err set. Results with equal settings share a server.
func PlayAll(ctx context.Context, results []Result, flags perfmodel.Flags, warn perfmodel.Warn) ([]check.Result, error) {
	played := lo.Map(results, func(r Result, _ int) check.Result {
		return check.Result{
			Source: r.Source, Device: r.Settings.Device, Model: r.Labels["model"], Experiment: r.Experiment(),
			Labels: r.Labels, Simulated: r.Simulated, Measured: r.Measured,
		}
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, alike := range lo.PartitionBy(lo.Range(len(results)), func(i int) string { return fmt.Sprint(results[i].Settings.Stated()) }) {
		group.Go(func() error { return playAlike(ctx, results, alike, played, flags, warn) })
	}
	return played, group.Wait()
}

func playAlike(ctx context.Context, results []Result, alike []int, played []check.Result, flags perfmodel.Flags, warn perfmodel.Warn) error {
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
		played[i].Projected, played[i].Err = results[i].Play(ctx, server.Server)
		played[i].Projector = server.Model.Name
		if server.Deployment != nil {
			played[i].Device = server.Deployment.Device.ID
			played[i].InSample = results[i].isIn(server.Model.Calibration, *server.Deployment)
		}
	}
	return errors.Join(ctx.Err(), server.Close())
}
