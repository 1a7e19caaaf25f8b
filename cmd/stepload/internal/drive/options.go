// Package drive sends a workload to a server and keeps the time. [Run] performs a whole
// run; a [User] sends single requests for a caller that paces them itself.
package drive

import (
	"cmp"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Options are the flags of a run, and its keys in a plan. A zero field takes the default.
type Options struct {
	Server   backend.Options `embed:"" yaml:",inline"`
	Workload load.Options    `embed:"" yaml:",inline"`
	Text     TextOptions     `embed:"" yaml:",inline"`
	Figures  metrics.Options `embed:"" yaml:",inline"`

	ServerMetrics bool `yaml:"server-metrics,omitempty" group:"Figures" help:"Read each server's /metrics during the run: KV usage, queue, preemptions, prefix hits and speculative acceptance."`

	Label    string            `yaml:"label,omitempty" group:"Figures" placeholder:"TEXT" help:"A name for the run in tables and plots."`
	Metadata map[string]string `yaml:"metadata,omitempty" group:"Figures" placeholder:"KEY=VALUE" help:"A pair to add to the JSON. May be repeated."`
}

// Check reports what is wrong with the options, as far as can be told without the URL,
// the server or any file.
func (o Options) Check() error {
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

	Out string // the folder for records, figures and plots; no files if empty
	// Observe sees each record, warm-up too, once it is stored. Calls come from one goroutine,
	// and delay no send. It must not change the record.
	Observe func(*record.Record)
	// Progress is called a few times a second, from one goroutine.
	Progress func(Progress)
	// Figures adds figures of the caller's, such as energy, once the last request has ended.
	Figures func(*metrics.Summary) []record.Figure
}

func (s Setup) warn(format string, args ...any) {
	if s.Warn != nil {
		s.Warn(format, args...)
	}
}
