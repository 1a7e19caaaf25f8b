// Package simulation reads the prompts of "stepload simulate", and writes its results.
package simulation

import (
	"cmp"
	"context"
	"fmt"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
)

// Run simulates a job. Unless out is empty, it writes there the files that a real run has, and
// the step logs in the format "jsonl", "text" or "none".
func Run(ctx context.Context, env *cli.Env, s scenario.Server, job scenario.Job, out, format string) (*metrics.Summary, error) {
	if out == "" {
		return scenario.Run(ctx, s, job)
	}
	dir, err := outdir.Claim(env, out, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return nil, err
	}
	defer dir.Discard()
	logs, err := openLogs(dir, s, format)
	if err != nil {
		return nil, err
	}
	if logs != nil {
		job.Steps = func(replica int, step *model.Step) error { return logs[replica].Write(step) }
	}
	var recorder *results.Recorder
	job.Record = func(h record.Header) (_ scenario.Recorder, err error) {
		recorder, err = results.NewRecorder(out, h, job.Figures)
		return recorder, err
	}
	summary, err := scenario.Run(ctx, s, job)
	if recorder != nil {
		recorder.Close()
	}
	for _, log := range logs {
		err = cmp.Or(err, log.Flush())
	}
	if err != nil || summary.Completed == 0 {
		return summary, err
	}
	return summary, dir.Commit("steps.jsonl", "steps.log", otherLogs+"*.jsonl", otherLogs+"*.log")
}

// otherLogs is the folder of the step logs of all replicas but the first.
const otherLogs = "simulated-replicas/"

// openLogs starts a log for each replica, prefill replicas last, or none for the format "none".
func openLogs(dir *outdir.Dir, s scenario.Server, format string) (logs []*parse.Writer, _ error) {
	extension := map[string]string{"jsonl": ".jsonl", "text": ".log"}[format]
	for pool, kind := &s, ""; pool != nil && extension != ""; pool, kind = pool.Prefill, "prefill-" {
		for i := range pool.Replicas {
			file, err := dir.File(lo.Ternary(logs == nil, "steps", fmt.Sprint(otherLogs, kind, i+1)) + extension)
			if err != nil {
				return nil, err
			}
			log, err := pool.NewLog(file, format)
			if err != nil {
				return nil, err
			}
			logs = append(logs, log)
		}
	}
	return logs, nil
}
