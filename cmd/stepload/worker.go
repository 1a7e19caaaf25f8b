package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/locust"
)

type workerCmd struct {
	Master string `required:"" placeholder:"HOST:PORT" help:"The master's port for workers; 5557 if only a host is given."`
	Out    string `short:"o" default:"stepload-workers" placeholder:"DIR" help:"Keep the records in a folder for each test inside this one (default: ${default})."`

	Options drive.Options `embed:""`
}

func (*workerCmd) Help() string {
	return `The master says how many users there are, and each sends one request after another. Its host and options, where set, beat the flags here. The worker waits for a master that is not there yet, and ends when the master quits.

The master's port has no authentication. Keep it on a private network.

Example:

  stepload worker --master 127.0.0.1:5557 --prompt-tokens 1024 --output-tokens 256
  stepload report stepload-workers`
}

// leftToMaster reports whether a flag of a run has no meaning for a worker.
func leftToMaster(flag *kong.Flag) bool {
	return flag.Group != nil && flag.Group.Key == "Arrivals" && flag.Name != "seed" ||
		slices.Contains([]string{"attainment", "percentiles", "server-metrics", "profile", "profile-for"}, flag.Name)
}

// BeforeReset keeps those flags out of the help, and gives the worker's own default length.
func (*workerCmd) BeforeReset(parsed *kong.Context) error { //nolint:unparam // the form of kong's hooks
	for _, flag := range parsed.Flags() {
		flag.Hidden = flag.Hidden || leftToMaster(flag)
		switch flag.Name {
		case "turns":
			flag.Help = "Turns in each user's conversations: N, MIN-MAX or exp:MEAN. Each adds --prompt-tokens to the history."
		case "output-tokens":
			flag.Help = fmt.Sprintf("Output length, in the same forms (default: a trace's or a file's own, else %d).", locust.DefaultOutput)
		}
	}
	return nil
}

// AfterApply refuses them.
func (*workerCmd) AfterApply(parsed *kong.Context) error {
	for _, part := range parsed.Path {
		if part.Flag != nil && leftToMaster(part.Flag) {
			return fmt.Errorf("a worker takes no --%s: the master paces and ends the test, and 'stepload report' judges it", part.Flag.Name)
		}
	}
	return nil
}

func (c *workerCmd) Run(ctx context.Context, env *cli.Env) error {
	master, err := masterAddress(c.Master)
	variables, envErr := locust.OptionsFromEnv(os.Getenv)
	settings := locust.Settings{Flags: c.Options, Env: variables, Out: c.Out, Warn: env.Warnf}
	err = cmp.Or(err, envErr, settings.Check(ctx))
	if err != nil {
		return err
	}
	_ = os.MkdirAll(c.Out, 0o777) // so that it stays, for other workers too; Create says what is wrong
	dir, err := outdir.Create(env.Command, c.Out)
	if err != nil {
		return err
	}
	dir.Discard()
	worker := locust.Worker{Master: master, Settings: settings, Logf: func(format string, args ...any) {
		env.Sayf(time.Now().Format(time.TimeOnly)+" "+format, args...)
	}}
	worker.Run(ctx)
	return nil
}

func masterAddress(text string) (string, error) {
	host, port, err := net.SplitHostPort(strings.TrimPrefix(text, "tcp://"))
	if err != nil {
		host, port = strings.Trim(strings.TrimPrefix(text, "tcp://"), "[]"), "5557"
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 || host == "" || strings.Contains(host, "/") {
		return "", fmt.Errorf("--master %q: expected HOST:PORT, such as 10.0.0.5:5557", text)
	}
	return net.JoinHostPort(host, port), nil
}

type locustfileCmd struct{}

func (*locustfileCmd) Help() string {
	return `The file needs nothing but Locust. It adds its options to the web UI, serves /stats/custom_metrics, and writes a CSV of each test's requests.

Example:

  stepload locustfile > locustfile.py
  locust --master --master-bind-host 127.0.0.1 --web-host 127.0.0.1 --host http://localhost:8000 --stop-timeout 60`
}

func (*locustfileCmd) Run(_ context.Context, env *cli.Env) error {
	_, err := io.WriteString(env.Stdout, locust.MasterFile)
	return err
}
