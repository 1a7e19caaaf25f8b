package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/parse/table"
	"stepcheck/projector/load/record"
	"stepcheck/projector/perfmodel"
	"stepcheck/report"
	"stepcheck/report/replay"
)

type replayCmd struct {
	suite.Args
	Window    time.Duration `placeholder:"D" help:"Report only on this much of each engine's latest step time, such as 5m."`
	Requests  string        `placeholder:"RUN" help:"Join the records of the stepload run that made this log, to show each request's queueing."`
	Telemetry string        `placeholder:"FILE" help:"Plot the GPU telemetry that stepload recorded beside the steps."`

	Follow     bool   `group:"Monitoring" help:"Read a log, or a folder of rotating logs, as it grows. Ctrl-C gives the report."`
	Prometheus string `group:"Monitoring" placeholder:"[HOST:]PORT" help:"With --follow, serve the window's figures (default: 5m) at /metrics, on 127.0.0.1 unless a host is given. Files are then written only with --out."`

	Out      string `group:"Output" short:"o" xor:"files" placeholder:"DIR" help:"The folder for the CSVs, plots and page (default: stepcheck-report)."`
	NoFiles  bool   `group:"Output" xor:"files" help:"Write no files."`
	JSON     bool   `group:"Output" help:"Print summary.json in place of the text."`
	Perfetto string `group:"Output" placeholder:"FILE" help:"Also write the steps and requests as a trace for ui.perfetto.dev."`

	suite.Flags
}

func (*replayCmd) Help() string {
	return `Projects every step of a log, and reports accuracy, latency, and findings with what to do about them. Several logs, or a folder of them, are set side by side.

Examples:

  stepcheck replay server.log -m llama-3.1-8b -d h100-sxm -g 2
  stepcheck replay budget-512.log budget-1024.log -m qwen2.5-32b -d h100-sxm -w fp8
  stepcheck replay server.log --command 'python3 model.py -c {context} -t {tokens}'
  stepcheck replay --follow logs/ --window 5m --prometheus 9464`
}

func (c *replayCmd) Run(ctx context.Context, env *cli.Env) error {
	runs, err := c.runs(env)
	if err != nil {
		return err
	}
	j := &replayJob{replayCmd: c, env: env}
	if c.Requests != "" {
		j.client, err = readClientTimes(ctx, c.Requests)
		if err != nil {
			return err
		}
	}
	env.Inputs = append(env.Inputs, c.Inputs(runs)...)
	flags := outputFlags{Out: cmp.Or(c.Out, "stepcheck-report"), NoFiles: c.NoFiles || c.Prometheus != "" && c.Out == "", JSON: c.JSON}
	j.output, err = flags.claim(env, inEachFolder(runs, "summary.json", "summary.csv", "iterations.csv", report.PageFile)...)
	if err != nil {
		return err
	}
	defer j.output.discard()
	var done []*replay.Summary
	if c.Perfetto == "" {
		done, err = j.replayAll(ctx, runs)
	} else {
		err = outdir.WriteFile(env.Command, c.Perfetto, func(w io.Writer) (err error) {
			j.trace = w
			done, err = j.replayAll(ctx, runs)
			return err
		})
	}
	if err != nil {
		return err
	}
	return j.deliver(done, inEachFolder(runs, "requests.csv", "iterations.csv", report.PlotFile("*")))
}

// runs returns the command's runs, once its flags are known to fit them.
func (c *replayCmd) runs(env *cli.Env) ([]suite.Run, error) {
	runs, err := c.Runs(c.Flags)
	if err == nil && !c.Follow && len(c.Logs) == 1 && input.IsFolder(c.Logs[0]) {
		runs, err = runsIn(c.Logs[0], c.Join, c.Flags)
	}
	switch {
	case err != nil:
		return nil, err
	case c.Window < 0:
		return nil, errors.New("--window must be positive, such as 5m")
	case c.Prometheus != "" && !c.Follow:
		return nil, errors.New("--prometheus needs --follow")
	case c.Follow && len(runs) > 1:
		return nil, errors.New("--follow takes one log, or one folder of logs")
	case c.Perfetto != "" && (len(runs) > 1 || input.IsFolder(runs[0].Log[0])):
		return nil, errors.New("--perfetto takes one run; --join reads several logs as its parts or its engines")
	case c.Prometheus != "":
		c.Window = cmp.Or(c.Window, 5*time.Minute)
	}
	inputs := append(c.Inputs(runs), c.Telemetry, c.Requests)
	trace := outdir.File{Flag: "--perfetto", Path: c.Perfetto}
	return runs, cmp.Or(input.Exist(logsOf(runs)), outdir.Try(env.Command, inputs, trace))
}

func logsOf(runs []suite.Run) []string {
	return lo.FlatMap(runs, func(r suite.Run, _ int) []string { return r.Log })
}

// runsIn returns a run for each log in a folder, or one for all if join is set.
func runsIn(folder string, join bool, flags suite.Flags) (runs []suite.Run, err error) {
	logs, err := parse.LogsIn(folder, false)
	for _, name := range slices.Sorted(maps.Keys(logs)) {
		runs = append(runs, suite.Run{Name: name, Log: logs[name], Flags: flags})
	}
	if join && err == nil {
		return suite.FromLogs(logsOf(runs), true, flags)
	}
	return runs, err
}

// withNextCommands adds the commands that advice may end with, less the flags that it gives them.
func withNextCommands(o replay.Options, run suite.Run, followed bool) replay.Options {
	if run.PerfModel.External() {
		o.Diagnose = nextCommand("diagnose", run, followed)
	}
	run.PerfModel.Ideal = false // the others need real times
	o.WhatIf = nextCommand("whatif", run, followed)
	if len(run.Log) == 1 && !followed {
		run.PerfModel, run.Terms = perfmodel.Flags{}, nil // it judges by the log's own steps
		o.Compare = nextCommand("compare "+human.Quote(run.Log), run, followed)
	}
	return o
}

// nextCommand returns the command line of a verb that reads the run's log as replay did. It is
// empty for standard input, which cannot be read again.
func nextCommand(verb string, run suite.Run, followed bool) string {
	if slices.Contains(run.Log, "-") {
		return ""
	}
	logs := human.Quote(run.Log)
	prefix := parse.PartsPrefix(run.Log)
	switch {
	case prefix != "" && (followed || len(run.Log) > 1):
		logs = human.Quote([]string{prefix}) + ".*jsonl --join" // the parts that there are by then
	case len(run.Log) > 1:
		logs += " --join"
	}
	run.Sample = 0 // the verb decides how many steps it needs
	return strings.TrimSpace("stepcheck " + verb + " " + logs + " " + human.Quote(flagWords(run.Flags)))
}

// flagWords returns the flags as they are typed. Their keys in a suite are their names.
func flagWords(flags suite.Flags) (words []string) {
	var values map[string]any
	text, _ := yaml.Marshal(flags) // plain values, which cannot fail
	_ = yaml.Unmarshal(text, &values)
	text, _ = yaml.Marshal(flags.Deploy)
	_ = yaml.Unmarshal(text, &values)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch value := values[name].(type) {
		case bool:
			words = append(words, map[bool]string{true: "--", false: "--no-"}[value]+name)
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(value)) {
				words = append(words, "--"+name, fmt.Sprint(key, "=", value[key]))
			}
		default:
			words = append(words, "--"+name, fmt.Sprint(value))
		}
	}
	return words
}

// A replayJob is what the runs of one command share.
type replayJob struct {
	*replayCmd
	env     *cli.Env
	output  output
	client  clientTimes
	trace   io.Writer
	monitor *monitor   // nil unless following
	drawing sync.Mutex // one report at a time is finished, since that takes most memory
}

// inEachFolder returns the files' names in the report's folder, and in the subfolder of each of several runs.
func inEachFolder(runs []suite.Run, names ...string) []string {
	folders := []string{""}
	if len(runs) > 1 {
		folders = append(folders, folderNames(runs)...)
	}
	return lo.CrossJoinBy2(folders, names, func(folder, name string) string { return path.Join(folder, name) })
}

func folderNames(runs []suite.Run) []string {
	return outdir.ShortNames(lo.Map(runs, func(r suite.Run, _ int) string { return r.Name }), "plots")
}

// replayAll returns each run's summary under the name of its subfolder. A run that is alone has none.
func (j *replayJob) replayAll(ctx context.Context, runs []suite.Run) (done []*replay.Summary, err error) {
	if j.Follow {
		return j.follow(ctx, runs[0])
	}
	if len(runs) == 1 {
		summary, err := j.replay(ctx, runs[0], j.output.creator(""))
		return []*replay.Summary{summary}, err
	}
	for i, name := range folderNames(runs) {
		summary, err := j.replay(ctx, runs[i], j.output.creator(name))
		if err != nil {
			return nil, fmt.Errorf("run %s: %w", name, err)
		}
		summary.Name, done = name, append(done, summary)
	}
	return done, nil
}

// deliver puts the files in place, and prints the summary or the overview.
func (j *replayJob) deliver(done []*replay.Summary, stale []string) (err error) {
	d := report.OfReplay(done[0])
	if done[0].Name != "" {
		d = report.OfOverview(replay.NewOverview(done))
		err = j.output.stage(d, j.output.creator(""))
	}
	if err == nil {
		err = j.output.deliver(d, stale...)
	}
	failed := lo.SumBy(done, func(r *replay.Summary) int { return r.Failed })
	if err == nil && failed > 0 {
		err = fmt.Errorf("%d of the projections failed; their steps are left out of the figures", failed)
	}
	return err
}

// replay makes one run's report, and its files unless create is nil.
func (j *replayJob) replay(ctx context.Context, run suite.Run, create report.CreateFunc) (_ *replay.Summary, err error) {
	options := withNextCommands(replay.Options{Create: create, Window: j.Window, Perfetto: j.trace}, run, j.Follow)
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
	err = j.output.stage(report.OfReplay(summary), create)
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
