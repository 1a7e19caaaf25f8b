// Package drive sends a workload to a server and keeps the time. [Run] performs a whole
// run; a [User] sends single requests for a caller that paces them itself.
package drive

import (
	"cmp"
	"context"
	"errors"
	"os"
	"runtime"
	"time"

	"github.com/shirou/gopsutil/v4/process"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Options are the flags of a run, and its keys in a plan. A zero field takes the default.
type Options struct {
	Server   backend.Options `embed:"" yaml:",inline"`
	Workload load.Options    `embed:"" yaml:",inline"`
	Text     prompt.Options  `embed:"" yaml:",inline"`
	Figures  metrics.Options `embed:"" yaml:",inline"`

	ServerMetrics bool `yaml:"server-metrics,omitempty" group:"Figures" help:"Read each server's /metrics during the run: KV usage, queue, preemptions, prefix hits and speculative acceptance."`

	Profile    bool          `yaml:"profile,omitempty" group:"Figures" help:"Have the server's torch profiler trace a steady stretch of the run."`
	ProfileFor time.Duration `yaml:"profile-for,omitempty" group:"Figures" placeholder:"D" help:"The length of that stretch (default: 2s)."`

	Label    string            `yaml:"label,omitempty" group:"Figures" placeholder:"TEXT" help:"A name for the run in tables and plots."`
	Metadata map[string]string `yaml:"metadata,omitempty" group:"Figures" placeholder:"KEY=VALUE" help:"A pair to add to the JSON. May be repeated."`
}

// Check reports what is wrong with the options, as far as can be told without the URL,
// the server or any file.
func (o Options) Check() error {
	if o.ProfileFor < 0 || o.ProfileFor > 0 && !o.Profile {
		return errors.New("--profile-for needs --profile, and a time above zero")
	}
	return cmp.Or(o.Server.Check(), o.Workload.Check(), o.Text.Check(o.Workload), o.Figures.Check())
}

// Setup is what a caller adds to the user's options. All of it is optional.
type Setup struct {
	// Warn is told what goes wrong before the run, but does not stop it.
	Warn func(format string, args ...any)

	// For the workers of a distributed test, which share Test and differ in Worker. They
	// then have the same shared prefixes, but no other prompts, lengths or ids in common.
	Test   string
	Worker int
	// Endless makes the workload go on for as long as it is asked, whatever a trace's times.
	Endless bool
	// DefaultOutput is the output's length where nothing else gives one, in place of 128.
	DefaultOutput int
	// Source supplies the prompts, in place of random ones or those of --prompts.
	Source load.Source

	// The rest is for [Run] alone.

	Out     string            // the folder for records, figures and plots; no files if empty
	Warm    func()            // is called between a warm-up and the measured requests
	Status  func(line string) // is told the progress a few times a second, and "" at the end
	Monitor *watch.Monitor
	GPUs    []int // in place of those in the monitor's options
}

func (s Setup) warn(format string, args ...any) {
	if s.Warn != nil {
		s.Warn(format, args...)
	}
}

// Run performs a whole run: warm-up, workload, figures and files.
//
// If ctx ends, the requests in flight are recorded as interrupted, and the run is reported
// as far as it got, with Ending.Interrupted set and no error. Failed requests are no error
// either. An error with a summary means that the run broke off, or that a file could not be written.
func Run(ctx context.Context, o Options, setup Setup) (*metrics.Summary, error) {
	c, err := Open(ctx, o, setup)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	recorder, err := results.NewRecorder(setup.Out, c.Header, o.Figures)
	if err != nil {
		return nil, err
	}
	defer recorder.Close()
	err = setup.Monitor.Record(recorder.Telemetry, setup.GPUs)
	if err != nil {
		return nil, err
	}
	end, runErr := c.play(ctx, recorder)
	c.Close() // idle connections may hold every file that the process is allowed
	summary, err := recorder.Finish(end, func(s *metrics.Summary) []record.Figure {
		servers := c.reportServers(s)
		gpus, err := setup.Monitor.Finish(ctx, s)
		runErr = cmp.Or(runErr, err)
		return append(servers, gpus...)
	})
	return summary, cmp.Or(runErr, err)
}

// ballastSize is the least garbage between two collections. A small heap would be collected
// several times a second, each time delaying sends by milliseconds where cores are few.
// The ballast itself is never touched, so it takes no memory.
const ballastSize = 64 << 20

func (c *Client) play(ctx context.Context, recorder *results.Recorder) (record.End, error) {
	defer runtime.KeepAlive(make([]byte, ballastSize))
	warmup := c.workload.Warmup()
	if warmup != nil {
		end, err := (&phase{Client: c, workload: warmup, warmup: true, recorder: recorder}).run(ctx)
		if end.Interrupted {
			return record.End{Interrupted: true, Warnings: end.Warnings}, err
		}
		if c.setup.Warm != nil {
			c.setup.Warm()
		}
	}
	return (&phase{Client: c, workload: c.workload, recorder: recorder}).run(ctx)
}

// A CPUMeter measures the share of its cores that the process uses.
type CPUMeter struct {
	*process.Process
	since time.Time
}

// StartCPUMeter starts measuring.
func StartCPUMeter() *CPUMeter {
	m := &CPUMeter{Process: &process.Process{Pid: int32(os.Getpid())}}
	m.Percent()
	return m
}

// Percent returns the share since the last call, or 0 for a time too short to tell.
func (m *CPUMeter) Percent() float64 {
	elapsed := time.Since(m.since)
	ofOneCore, _ := m.Process.Percent(0) // 0 where the system does not tell
	m.since = time.Now()
	if elapsed < 900*time.Millisecond {
		return 0
	}
	return ofOneCore / float64(runtime.GOMAXPROCS(0))
}

func (o Options) newWorkload(ctx context.Context, setup load.Setup) (*load.Workload, error) {
	w, err := load.New(ctx, o.Workload, setup)
	if err == nil && len(o.Server.Servers()) > 1 {
		err = w.CheckRoute(o.Server.Route)
	}
	return w, err
}

// CheckWorkload reads the trace or the prompts, and sees that the run can end. Endless is that of [Setup].
func (o Options) CheckWorkload(ctx context.Context, endless bool) error {
	_, err := o.newWorkload(ctx, load.Setup{Endless: endless})
	if err != nil {
		return err
	}
	// What goes by lengths in tokens must wait, since the server may be the one to count.
	o.Text.Class, o.Workload.OutputTokens = "", load.Fixed(1)
	_, err = o.Text.Source(ctx, prompt.Setup{Workload: o.Workload, Endless: endless, Warn: func(string, ...any) {}})
	return err
}
