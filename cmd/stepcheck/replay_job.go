package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"sync"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepcheck/internal/monitor"
	"stepcheck/parse"
	"stepcheck/projector/perfmodel"
	"stepcheck/report"
)

// A replayJob is what the runs of one command share.
type replayJob struct {
	*replayCmd
	env     *cli.Env
	folder  *reportFolder
	client  clientTimes
	trace   io.Writer
	monitor *monitor.Monitor // nil unless following
	drawing sync.Mutex       // one report at a time is finished, since that takes most memory
}

// traced runs work, with the trace's file open if there is to be one.
func (j *replayJob) traced(work func() error) error {
	if j.Perfetto == "" {
		return work()
	}
	return outdir.WriteFile(j.Perfetto, func(w io.Writer) error {
		j.trace = w
		return work()
	})
}

// replayAll returns each run's summary under the name of its subfolder. A run that is alone has none.
func (j *replayJob) replayAll(ctx context.Context, runs []suite.Run) (done []report.OverviewRun, err error) {
	if j.Follow {
		return j.follow(ctx, runs[0])
	}
	if len(runs) == 1 {
		summary, err := j.replay(ctx, runs[0], "")
		return []report.OverviewRun{{Summary: summary}}, err
	}
	for i, name := range folderNames(runs) {
		summary, err := j.replay(ctx, runs[i], name+"/")
		if err != nil {
			return nil, fmt.Errorf("run %s: %w", name, err)
		}
		done = append(done, report.OverviewRun{Name: name, Summary: summary})
	}
	return done, nil
}

// deliver puts the files in place, and prints the summary or the overview.
func (j *replayJob) deliver(done []report.OverviewRun) (err error) {
	var result printable = done[0].Summary
	if done[0].Name != "" {
		overview := report.NewOverview(done)
		result = overview
		if j.folder != nil {
			err = overview.WriteFiles(j.folder.creator(""), j.env.CommandLine())
		}
	}
	if err == nil && j.folder != nil {
		err = j.folder.commit()
	}
	if err == nil {
		err = printResult(j.env, result, j.JSON, j.folder.name())
	}
	failed := lo.SumBy(done, func(r report.OverviewRun) int { return r.Failed })
	if err == nil && failed > 0 {
		err = fmt.Errorf("%d of the projections failed; their steps are left out of the figures", failed)
	}
	return err
}

// replay makes one run's report, with its files under prefix.
func (j *replayJob) replay(ctx context.Context, run suite.Run, prefix string) (_ *report.Summary, err error) {
	options := report.Options{
		Command: j.env.CommandLine(), WhatIf: whatIfCommand(run, j.Follow), Diagnose: diagnoseCommand(run, j.Follow), Window: j.Window, Perfetto: j.trace,
	}
	if j.client != nil {
		options.Client = j.client.find
	}
	if j.Telemetry != "" {
		file, err := os.Open(j.Telemetry)
		if err != nil {
			return nil, fmt.Errorf("cannot read the telemetry: %w", err)
		}
		defer file.Close()
		options.Telemetry, err = parse.NewTelemetryReader(file, j.Telemetry)
		if err == nil {
			err = perfmodel.Warn(j.env.Warnings(run.Input.Strict).Add).All(options.Telemetry.Warnings())
		}
		if err != nil {
			return nil, err
		}
	}
	replay, err := lo.Ternary(j.Follow, run.Follow, run.Open)(ctx, j.env) // Follow returns only once the log has steps
	if err != nil {
		return nil, err
	}
	options.Run, options.Deployment, options.Projector = replay.Log.Run(), replay.Projector.Deployment, replay.Projector.Name
	options.Run.Spec, options.Scattered, options.Create = replay.Spec, replay.Log.Scattered(), j.folder.creator(prefix)
	builder, err := report.New(options)
	if err == nil {
		err = j.feed(ctx, run.Name, replay, builder)
	}
	if err := errors.Join(err, replay.Close()); err != nil {
		return nil, err
	}
	j.drawing.Lock()
	defer j.drawing.Unlock()
	// Drawing makes more garbage than all the rest; collecting it early keeps the peak low and steady.
	defer debug.SetGCPercent(debug.SetGCPercent(50))
	return builder.Finish(replay.Log.Run(), replay.Log.Unselected())
}

// feed gives the builder every step. A log that is followed ends with ctx, and is then read to that end.
func (j *replayJob) feed(ctx context.Context, name string, replay *suite.Replay, builder *report.Builder) error {
	if j.monitor == nil {
		return replay.Run(ctx, builder.Add)
	}
	log := j.monitor.Watch(name, builder)
	defer j.monitor.Forget(log)
	return replay.Run(context.WithoutCancel(ctx), log.Add)
}
