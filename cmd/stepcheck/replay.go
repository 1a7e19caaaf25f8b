package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model/human"
	"stepcheck/parse"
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
	if !c.NoFiles && (c.Prometheus == "" || c.Out != "") {
		c.Out = cmp.Or(c.Out, "stepcheck-report")
		err = j.claimFolder(runs)
		if err != nil {
			return err
		}
		defer j.folder.Discard()
	}
	var done []*replay.Summary
	err = j.traced(func() (err error) {
		done, err = j.replayAll(ctx, runs)
		return err
	})
	if err != nil {
		return err
	}
	return j.deliver(done)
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
	logs, err := parse.LogsIn(folder)
	for _, name := range slices.Sorted(maps.Keys(logs)) {
		runs = append(runs, suite.Run{Name: name, Log: logs[name], Flags: flags})
	}
	switch {
	case len(runs) == 0:
		return nil, cmp.Or(err, fmt.Errorf("the folder %s has no file named *.jsonl or *.log; name the log itself", folder))
	case join:
		return suite.FromLogs(logsOf(runs), true, flags)
	}
	return runs, nil
}

// whatIfCommand returns the whatif command for a run, less its targets.
func whatIfCommand(run suite.Run, followed bool) string {
	run.PerfModel.Ideal = false // whatif needs real times
	return nextCommand("whatif", run, followed)
}

// diagnoseCommand returns the diagnose command for a run with an external model, or "".
func diagnoseCommand(run suite.Run, followed bool) string {
	if !run.PerfModel.External() {
		return ""
	}
	return nextCommand("diagnose", run, followed)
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
