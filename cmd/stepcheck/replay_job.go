package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"unicode"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/parse"
	"stepcheck/parse/table"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// A replayJob is what the runs of one command share.
type replayJob struct {
	*replayCmd
	env     *cli.Env
	folder  *outdir.Dir // nil if no file is written
	stale   []string    // every file that the reports may have
	client  clientTimes
	trace   io.Writer
	monitor *monitor   // nil unless following
	drawing sync.Mutex // one report at a time is finished, since that takes most memory
}

// claimFolder claims the files of a report, and of one in a subfolder for each of several runs.
func (j *replayJob) claimFolder(runs []suite.Run) (err error) {
	folders := []string{""}
	if len(runs) > 1 {
		folders = append(folders, folderNames(runs)...)
	}
	inEach := func(names ...string) []string {
		return lo.CrossJoinBy2(folders, names, func(folder, name string) string { return path.Join(folder, name) })
	}
	j.env.Inputs = append(j.env.Inputs, j.Inputs(runs)...)
	j.stale = inEach("requests.csv", "iterations.csv", report.PlotFile("*"))
	j.folder, err = outdir.Claim(j.env, j.Out, inEach("summary.json", "summary.csv", "iterations.csv", report.PageFile)...)
	return err
}

func folderNames(runs []suite.Run) []string {
	return outdir.ShortNames(lo.Map(runs, func(r suite.Run, _ int) string { return r.Name }), "plots")
}

// creator returns what starts the files of a report in a subfolder, or nil if none is written.
func (j *replayJob) creator(subfolder string) report.CreateFunc {
	if j.folder == nil {
		return nil
	}
	return func(name string) (io.Writer, error) { return j.folder.File(path.Join(subfolder, name)) }
}

// write writes a document's files, if any are written.
func (j *replayJob) write(d *report.Document, create report.CreateFunc) error {
	if create == nil {
		return nil
	}
	j.env.Sign(d)
	return d.WriteFiles(create)
}

// traced runs work, with the trace's file open if there is to be one.
func (j *replayJob) traced(work func() error) error {
	if j.Perfetto == "" {
		return work()
	}
	return outdir.WriteFile(j.env.Command, j.Perfetto, func(w io.Writer) error {
		j.trace = w
		return work()
	})
}

// replayAll returns each run's summary under the name of its subfolder. A run that is alone has none.
func (j *replayJob) replayAll(ctx context.Context, runs []suite.Run) (done []*replay.Summary, err error) {
	if j.Follow {
		return j.follow(ctx, runs[0])
	}
	if len(runs) == 1 {
		summary, err := j.replay(ctx, runs[0], j.creator(""))
		return []*replay.Summary{summary}, err
	}
	for i, name := range folderNames(runs) {
		summary, err := j.replay(ctx, runs[i], j.creator(name))
		if err != nil {
			return nil, fmt.Errorf("run %s: %w", name, err)
		}
		summary.Name, done = name, append(done, summary)
	}
	return done, nil
}

// deliver puts the files in place, and prints the summary or the overview.
func (j *replayJob) deliver(done []*replay.Summary) (err error) {
	d := report.OfReplay(done[0])
	if done[0].Name != "" {
		d = report.OfOverview(replay.NewOverview(done))
		err = j.write(d, j.creator(""))
	}
	if err == nil && j.folder != nil {
		err = j.folder.Commit(j.stale...)
	}
	if err == nil {
		err = printWithFolder(j.env, d, j.JSON, j.Out)
	}
	failed := lo.SumBy(done, func(r *replay.Summary) int { return r.Failed })
	if err == nil && failed > 0 {
		err = fmt.Errorf("%d of the projections failed; their steps are left out of the figures", failed)
	}
	return err
}

// replay makes one run's report, and its files unless create is nil.
func (j *replayJob) replay(ctx context.Context, run suite.Run, create report.CreateFunc) (_ *replay.Summary, err error) {
	options := replay.Options{
		Create: create, WhatIf: whatIfCommand(run, j.Follow), Diagnose: diagnoseCommand(run, j.Follow), Window: j.Window, Perfetto: j.trace,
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
		options.Telemetry, err = parse.NewTelemetryReader(file, j.Telemetry, run.Input.Numbers)
		if err == nil {
			err = perfmodel.Warn(j.env.Warnings(run.Input.Strict).Add).All(options.Telemetry.Warnings())
		}
		if err != nil {
			return nil, err
		}
	}
	run.ModelOptional = true
	open := run.Open
	if j.Follow {
		open = run.Follow // which returns only once the log has steps
	}
	r, err := open(ctx, j.env)
	if err != nil {
		return nil, err
	}
	options.Run, options.Deployment, options.Projector = r.Log.Run(), r.Projector.Deployment, r.Projector.Name
	options.Run.Spec, options.Scattered = r.Spec, r.Log.Scattered()
	options.Unscored = r.Projector.Projector == nil
	builder, err := replay.New(options)
	if err == nil {
		err = j.feed(ctx, run.Name, r, builder)
	}
	err = errors.Join(err, r.Close())
	if err != nil {
		return nil, err
	}
	j.drawing.Lock()
	defer j.drawing.Unlock()
	// Drawing makes more garbage than all the rest; collecting it early keeps the peak low and steady.
	defer debug.SetGCPercent(debug.SetGCPercent(50))
	summary, err := builder.Finish(r.Log.Run(), r.Log.Unselected())
	if err != nil {
		return nil, err
	}
	err = j.write(report.OfReplay(summary), create)
	summary.Plots.Errors = nil // a page of several runs does not show them
	return summary, err
}

// feed gives the builder every step. A log that is followed ends with ctx, and is then read to that end.
func (j *replayJob) feed(ctx context.Context, name string, r *suite.Replay, builder *replay.Builder) error {
	if j.monitor == nil {
		return r.Run(ctx, builder.Add)
	}
	log := j.monitor.Watch(name, builder)
	defer log.Release()
	return r.Run(context.WithoutCancel(ctx), log.Add)
}

// clientTimes are the requests of a stepload run that succeeded, by their ids.
type clientTimes map[string]replay.ClientTimes

// readClientTimes takes a run's folder, or its file of records.
func readClientTimes(ctx context.Context, path string) (clientTimes, error) {
	if input.IsFolder(path) {
		path = filepath.Join(path, "requests.jsonl")
	}
	file, err := table.Open(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("--requests takes the folder of a stepload run: %w", err)
	}
	defer file.Close()
	all := clientTimes{}
	reader, err := record.NewReader(file)
	for err == nil {
		var r *record.Record
		r, err = reader.Read()
		if err == nil && r.Cause == "" {
			all[r.ID] = replay.ClientTimes{TTFT: r.TTFT(), E2EL: r.End - r.Sent, OutputTokens: r.OutputTokens}
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return all, nil
}

// find looks for the client's id inside the server's, as in "cmpl-ID-0-be2b93e6".
func (all clientTimes) find(id string) (replay.ClientTimes, bool) {
	words := strings.FieldsFunc(id, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	for _, word := range append([]string{id}, words...) {
		times, found := all[word]
		if found {
			return times, true
		}
	}
	return replay.ClientTimes{}, false
}
