package benchmarks

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// Feed gives the results to a fitter of the built-in model. One that cannot be played is a warning.
// sameSource has the data sources that are part of another.
func Feed(ctx context.Context, fitter *model.Fitter, results []Result, sameSource map[string]string, warn perfmodel.Warn) error {
	servers := map[string]*scenario.Server{} // by their settings
	for _, r := range results {
		fitter.Source = cmp.Or(sameSource[r.DataSource()], r.DataSource())
		err := r.feed(ctx, fitter, servers, warn)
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

func (r *Result) feed(ctx context.Context, fitter *model.Fitter, servers map[string]*scenario.Server, warn perfmodel.Warn) (err error) {
	settings := fmt.Sprint(r.Settings.Stated())
	if servers[settings] == nil {
		servers[settings], err = r.Open(perfmodel.Flags{}, warn)
	}
	if err != nil {
		return err
	}
	open := servers[settings]
	b := model.Benchmark{
		Name: filepath.Base(r.Source.File), Label: r, Load: r.traffic(), Simulated: r.Simulated, Measured: inSeconds(r.Measured),
		AtEngine: r.OneBatch, Open: r.Load.Rate > 0 || r.Load.Trace != "",
		Play: func(c, prefill *model.Cost, each func(*model.Step)) (model.Figures, error) {
			server := withCost(open, c)
			if open.Prefill != nil {
				server.Prefill = withCost(open.Prefill, prefill)
			}
			played, err := r.play(ctx, *server, each)
			return inSeconds(played), err
		},
	}
	if open.Prefill != nil {
		b.Prefill = open.Prefill.Deployment
	}
	return fitter.AddBenchmark(b, *open.Deployment)
}

func withCost(server *scenario.Server, c *model.Cost) *scenario.Server {
	s := *server
	s.Projector, s.FrontEnd = c, c.FrontEnd
	return &s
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
