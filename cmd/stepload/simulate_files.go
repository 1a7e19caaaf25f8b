package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
)

// serve simulates a job. Unless --no-files is given, it writes to out the files that a real run has, and the step logs.
func (c *simulateCmd) serve(ctx context.Context, env *cli.Env, s *scenario.Server, job scenario.Job, out string) (*scenario.Answer, *metrics.Summary, error) {
	if c.NoFiles {
		return s.Serve(ctx, job)
	}
	dir, err := outdir.Claim(env, out, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return nil, nil, err
	}
	defer dir.Discard()
	logs, err := openStepLogs(dir, s, c.StepLogFormat)
	if err != nil {
		return nil, nil, err
	}
	if logs != nil {
		job.Steps = func(replica int, step *model.Step) error { return logs[replica].Write(step) }
	}
	var recorder *results.Recorder
	job.Record = func(h record.Header) (_ scenario.Recorder, err error) {
		recorder, err = results.NewRecorder(out, h, job.Figures)
		return recorder, err
	}
	answer, summary, err := s.Serve(ctx, job)
	if recorder != nil {
		recorder.Close()
	}
	for _, log := range logs {
		err = cmp.Or(err, log.Flush())
	}
	if err != nil || summary.Completed == 0 {
		return answer, summary, err
	}
	return answer, summary, dir.Commit("steps.jsonl", "steps.log", otherLogs+"*.jsonl", otherLogs+"*.log")
}

// otherLogs is the folder of the step logs of all replicas but the first.
const otherLogs = "simulated-replicas/"

// openStepLogs starts a log for each replica, prefill replicas last, or none for the format "none".
func openStepLogs(dir *outdir.Dir, s *scenario.Server, format string) (logs []*parse.Writer, _ error) {
	extension := map[string]string{"jsonl": ".jsonl", "text": ".log"}[format]
	for pool, kind := s, ""; pool != nil && extension != ""; pool, kind = pool.Prefill, "prefill-" {
		for i := range pool.Replicas {
			name := "steps"
			if logs != nil {
				name = fmt.Sprint(otherLogs, kind, i+1)
			}
			file, err := dir.File(name + extension)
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

// readTexts returns nil if the options name no file.
func readTexts(ctx context.Context, o prompt.Options, w load.Options, warn func(string, ...any)) (*scenario.Texts, error) {
	err := o.Check(w)
	if err != nil || o.Prompts == "" {
		return nil, err
	}
	if o.Tokenizer == "" || o.Tokenizer == prompt.FromServer {
		return nil, errors.New("with no server to count them, --prompts needs --tokenizer NAME or PATH")
	}
	vocabulary, err := prompt.LoadTokenizer(ctx, o.Tokenizer)
	if err != nil {
		return nil, err
	}
	prompts, err := o.Read(ctx, prompt.Setup{Workload: w, Counter: vocabulary, Added: vocabulary.Added(), Warn: warn})
	if err != nil {
		return nil, err
	}
	t := &scenario.Texts{Source: func() load.Source { return prompt.Cycle(prompts) }, Tokens: map[string][]int32{}}
	for _, p := range prompts {
		t.Tokens[p.Text], err = vocabulary.EncodePrompt(p.Text)
		if err != nil {
			return nil, err
		}
	}
	return t, nil
}
