package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/serve"
	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/serving"
)

type serveCmd struct {
	Host            string `default:"127.0.0.1" placeholder:"ADDRESS" help:"Listen here (default: loopback). There is no authentication."`
	Port            uint16 `default:"8000" placeholder:"N" help:"Listen on this port; 0 takes a free one (default: 8000)."`
	ServedModelName string `placeholder:"NAME" help:"The name that requests give (default: --model)."`
	StepLog         string `placeholder:"FILE" help:"Write each step to this file as it ends."`
	StepLogFormat   string `enum:"jsonl,text" default:"jsonl" placeholder:"jsonl|text" help:"Write the native step log (default), or the scheduler's text."`

	Spec      model.Spec      `settings:"Deployment Scheduler"`
	PerfModel perfmodel.Flags `embed:""`
}

func (*serveCmd) Help() string {
	return `Runs vLLM's scheduling in real time, with each step taking as long as the performance model says.
No model is loaded and no GPU is needed; the text is filler. It prints its URL, and stops on Ctrl-C.

Example:

  stepload serve -m llama-3.1-8b -d h100-sxm --step-log steps.jsonl &
  stepload run --url http://127.0.0.1:8000 --rate 20 --requests 200
  stepcheck replay steps.jsonl`
}

func (c *serveCmd) Run(ctx context.Context, env *cli.Env) (err error) {
	if c.Spec.DP > 1 {
		return errors.New("serve runs one engine, so it takes no --dp; 'stepload simulate' does")
	}
	m, err := scenario.Open(c.PerfModel, c.Spec, env.Warnings(false).Add)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	engine, err := serving.NewEngine(m.Limits, m.Projector)
	if err != nil {
		return err
	}
	// Listening comes first, so that a second server on the port leaves the first one's log alone.
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port))))
	if err != nil {
		return fmt.Errorf("%w; choose another with --port, or --port 0 for a free one", err)
	}
	defer listener.Close()
	var log func(*model.Step) error
	if c.StepLog != "" {
		var file *outdir.Record
		file, log, err = c.openLog(env, m)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, file.Close()) }()
	}
	server := serve.New(engine, m.FrontEnd, cmp.Or(c.ServedModelName, m.ModelName()), log)
	env.Sayf("Simulating %s", m)
	fmt.Fprintf(env.Stdout, "http://%s\n", listener.Addr())
	defer env.Sayf("%s", server)
	return server.Serve(ctx, listener)
}

// openLog returns a log that is flushed at each step, so that it can be read as it grows.
// That of an earlier start is set aside.
func (c *serveCmd) openLog(env *cli.Env, m *scenario.Server) (*outdir.Record, func(*model.Step) error, error) {
	err := outdir.Try(env.Command, nil, outdir.File{Flag: "--step-log", Path: c.StepLog})
	info, absent := os.Lstat(c.StepLog)
	if err == nil && absent == nil && info.Mode().IsRegular() {
		err = results.SetAside(filepath.Dir(c.StepLog), regexp.QuoteMeta(info.Name()))
	}
	if err != nil {
		return nil, nil, err
	}
	file, err := outdir.Start(env.Command, c.StepLog)
	if err != nil {
		return nil, nil, err
	}
	log, err := m.NewLog(file, c.StepLogFormat)
	if err == nil {
		err = log.Flush()
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, func(step *model.Step) error { return cmp.Or(log.Write(step), log.Flush()) }, nil
}
