package main

import (
	"context"
	"fmt"
	"path/filepath"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/model/human"
)

type recorderCmd struct {
	Dir    string `arg:"" help:"The folder to write stepcheck_recorder.py into. The step logs go there too."`
	Plugin bool   `help:"For vLLM 0.35 and later on CUDA: record the GPU's own time with a stat-logger plug-in. Its log has totals, and no request ids."`
}

func (recorderCmd) Help() string {
	return `vLLM 0.11.1 or later loads the file with --scheduler-cls and then writes one step log for each engine,
which stepcheck reads with no flag. Scheduling stays as it was. 'stepload sweep' does all this itself.

An engine begins a new part of its log every 256 MiB (STEPCHECK_LOG_BYTES), deletes none unless STEPCHECK_LOG_FILES is set,
and stops before the disk is full (STEPCHECK_LOG_FREE).

Example:

  stepload recorder rec
  PYTHONPATH=rec vllm serve Qwen/Qwen3-8B --scheduler-cls stepcheck_recorder.Scheduler
  stepcheck replay --join rec/steps-*.jsonl`
}

func (c recorderCmd) Run(_ context.Context, env *cli.Env) error {
	dir, err := filepath.Abs(c.Dir)
	if err != nil {
		return err
	}
	flags := recorder.Flag + " " + recorder.Class
	if c.Plugin {
		flags = recorder.PluginFlag
	}
	path, err := recorder.Write(c.Dir, c.Plugin)
	if err != nil {
		return err
	}
	folder := human.Quote([]string{dir})
	_, err = fmt.Fprint(env.Stdout, cli.SafeLines(fmt.Sprintf(
		"Wrote %s. Start vLLM with it:\n\n  PYTHONPATH=%s vllm serve MODEL %s\n\nPut load on the server, and then:\n\n  stepcheck replay --join %s\n",
		path, folder, flags, filepath.Join(folder, recorder.Logs))))
	return err
}
