package sweep

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/sweep/outcome"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// run measures a point on the prepared machine. A point that does not finish gets no
// marker, and its files are set aside when it is tried again.
func (m *machine) run(ctx context.Context, p plan.Point) error {
	dir := m.out.join(outcome.PointsFolder, filepath.FromSlash(p.Name()))
	err := results.SetAside(dir.path, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return err
	}
	m.sayf("Running %s", p.Name())
	srv := m.server
	summary, before, err := m.load(ctx, p, dir)
	var steps string
	if summary != nil {
		var sliceErr error
		steps, sliceErr = writeSlice(dir.path, before, srv.logs.settledMark())
		if sliceErr != nil {
			err = errors.Join(err, fmt.Errorf("cannot keep the point's steps: %w", sliceErr))
		}
	}
	// A load that came to its end with no failure stands, whatever has happened since.
	flawless := err == nil && summary.Completed > 0 && summary.Failed == 0 && !summary.Ending.Interrupted
	ill := srv.recheck(ctx)
	if ill != nil && ctx.Err() == nil {
		m.stopServer() // the next point starts it again
		if !flawless {
			return fmt.Errorf("the server failed under load: %w", ill)
		}
	}
	if err == nil && !flawless {
		err = errors.Join(ctx.Err(), unusable(summary))
	}
	if err != nil {
		return err
	}
	m.describe(p, summary, steps)
	return writeMarker(dir, p, steps)
}

// load also returns where the step logs ended when the measured requests began.
func (m *machine) load(ctx context.Context, p plan.Point, dir folder) (summary *metrics.Summary, before mark, err error) {
	ctx, cancel := m.server.whileAlive(ctx)
	defer cancel()
	options := p.Options()
	options.Server.URL = m.server.url
	show, clearProgress := drive.ShowProgress(m.env)
	defer clearProgress()
	m.monitor.Point(p.Name())
	defer m.monitor.Point("")

	before = m.server.logs.mark()
	warmups := 0
	summary, err = m.monitor.Run(ctx, options, drive.Setup{
		Out: dir.path, Warn: m.env.Warnf, Progress: show,
		Observe: func(r *record.Record) { // the measured requests wait for the last of these calls
			if !r.Warmup {
				return
			}
			warmups++
			if warmups == options.Workload.Warmup {
				before = m.server.logs.settledMark()
			}
		},
	}, p.Server.GPUs)
	m.lastLoadEnd = time.Now()
	return summary, before, err
}

// unusable returns why a run is no measurement, or nil. Some failed requests are one.
func unusable(s *metrics.Summary) error {
	switch {
	case s.Ending.Interrupted:
		return errors.New("the load broke off")
	case s.Completed == 0 && len(s.Failures) > 0:
		return fmt.Errorf("every request failed (%s: %s)", s.Failures[0].Cause, s.Failures[0].Example)
	case s.Completed == 0:
		return errors.New("no request was sent; lengthen the duration, or raise the rate")
	}
	return nil
}

func (m *machine) describe(p plan.Point, s *metrics.Summary, steps string) {
	m.sayf("  %d completed, %d failed, %s requests a second", s.Completed, s.Failed, results.Number(s.RequestRate().Or(0)))
	for _, w := range s.Warnings {
		m.env.Warnf("%s: %s", p.Name(), w.Message)
	}
	switch {
	case steps != "":
	case p.Server.StepLog != "":
		m.env.Warnf("%s: nothing was added to %s, so the point has no step log", p.Name(), p.Server.StepLog)
	case *p.Server.Recorder:
		m.env.Warnf("%s: the recorder logged no step; look for \"stepcheck recorder\" in %s", p.Name(), m.out.join("servers", p.Server.Name).shown)
	}
}
