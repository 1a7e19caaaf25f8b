package benchmarks

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
)

// Feed gives the results to a fitter of the built-in model. One that cannot be played is a warning.
func Feed(ctx context.Context, fitter *model.Fitter, results []Result, warn perfmodel.Warn) error {
	for _, r := range results {
		err := r.feed(ctx, fitter, warn)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			err = warn(model.Warning{Position: r.Source, Kind: "left out of the fit", Message: "left out of the fit: " + err.Error()})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *Result) feed(ctx context.Context, fitter *model.Fitter, warn perfmodel.Warn) error {
	open, err := r.Open(perfmodel.Flags{}, warn)
	if err != nil {
		return err
	}
	if open.Prefill != nil {
		return errors.New("its prefill and decode replicas are two deployments")
	}
	return fitter.AddBenchmark(model.Benchmark{
		Name: filepath.Base(r.Source.File), Load: r.traffic(), Simulated: r.Simulated, Measured: inSeconds(r.Measured), AtEngine: r.OneBatch,
		Play: func(c *model.Cost, each func(*model.Step)) (model.Figures, error) {
			server := *open
			server.Projector, server.FrontEnd = c, c.FrontEndSeconds
			played, err := r.play(ctx, server, each)
			return inSeconds(played), err
		},
	}, *open.Deployment)
}

// isIn reports whether a calibration, which may be nil, was fitted on the result's file and deployment.
func (r *Result) isIn(c *model.Calibration, d model.Deployment) bool {
	return c != nil && slices.ContainsFunc(c.Fits, func(fit model.DeviceFit) bool {
		return slices.ContainsFunc(fit.Runs, func(run model.FittedRun) bool {
			return run.Benchmarks > 0 && run.Name == filepath.Base(r.Source.File) && run.Deployment == d.String()
		})
	})
}

func inSeconds(f Figures) model.Figures {
	return model.Figures{TPOT: f.TPOT.Value / 1e3, TTFT: f.TTFT.Value / 1e3, Throughput: f.Throughput.Value}
}
