// Package suite says what the runs of a command are, from its arguments or from a suite
// file, and replays each with the projector that it names.
package suite

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// Flags say how to read and project a run, on the command line or in a suite.
type Flags struct {
	Deploy    model.Spec        `settings:"Deployment" yaml:",inline"`
	Input     input.Flags       `embed:"" yaml:",inline"`
	PerfModel perfmodel.Flags   `embed:"" yaml:",inline"`
	Sample    int               `group:"External model" placeholder:"N" yaml:"sample,omitempty" help:"Score only N steps, spread over phases, sizes and time."`
	Terms     map[string]string `name:"term" group:"Profiler traces" mapsep:"none" placeholder:"MINE=CLASS[+CLASS]" yaml:"term,omitempty" help:"Which measured terms one of your model's is: gemm, experts, attention, head, communication or other; or host. Repeatable."`
}

// over returns f, with what it leaves out taken from base.
func (f Flags) over(base Flags) Flags {
	if len(base.Terms) > 0 {
		f.Terms = lo.Assign(base.Terms, f.Terms)
	}
	return Flags{
		Deploy: f.Deploy.Over(base.Deploy), Input: overlay(f.Input, base.Input),
		PerfModel: f.PerfModel.Over(base.PerfModel), Sample: cmp.Or(f.Sample, base.Sample), Terms: f.Terms,
	}
}

// overlay returns the struct top, with its zero fields taken from base.
func overlay[T any](top, base T) T {
	for field, value := range reflect.ValueOf(&top).Elem().Fields() {
		if value.IsZero() {
			value.Set(reflect.ValueOf(base).FieldByIndex(field.Index))
		}
	}
	return top
}

// A Run is one log of one deployment.
type Run struct {
	Name   string `yaml:"name,omitempty"` // unique among a command's runs; by default the log as it was written
	Log    Paths  `yaml:"log"`
	Flags  `yaml:",inline"`
	Limits Limits `yaml:",inline"`

	// Informational marks a run that check reports but that cannot fail it.
	Informational bool `yaml:"informational,omitempty"`

	// ModelOptional opens a log of windows that names no device with an empty Projector. Its results are all Unsampled.
	ModelOptional bool `yaml:"-"`

	// Shares say how the sample is shared among the phases.
	Shares sample.Shares `yaml:"-"`
}

// Args name a command's runs: LOG... or --suite FILE.
type Args struct {
	Logs  []string `arg:"" optional:"" name:"log" help:"A log, or - for standard input. Each is a run."`
	Suite string   `placeholder:"FILE" help:"Take the runs from a YAML file whose keys are flag names. A flag beats the file."`
	Join  bool     `help:"Read the logs as the parts of one run."`
}

// Runs returns the runs, with flags laid over what a suite says of each.
func (a Args) Runs(flags Flags) ([]Run, error) {
	switch {
	case a.Suite != "" && (len(a.Logs) > 0 || a.Join):
		return nil, errors.New("give logs or --suite, not both; in a suite, a run's log may be a list of parts")
	case a.Suite != "":
		return Load(a.Suite, flags)
	case len(a.Logs) == 0:
		return nil, errors.New("name a log, or a suite with --suite")
	case len(a.Logs) == 1 && slices.Contains([]string{".yaml", ".yml"}, filepath.Ext(a.Logs[0])):
		return nil, fmt.Errorf("%s is not a log; give a suite as --suite %[1]s", a.Logs[0])
	}
	return FromLogs(a.Logs, a.Join, flags)
}

// Inputs returns all that may be a file that the runs read.
func (a Args) Inputs(runs []Run) []string {
	inputs := []string{a.Suite}
	for _, run := range runs {
		inputs = append(append(inputs, run.Log...), run.Deploy.Model, run.Deploy.Device, run.PerfModel.Calibration)
	}
	return inputs
}

// FromLogs returns a run for each log, or one for all if join is set or they are the traces of its ranks.
func FromLogs(logs []string, join bool, flags Flags) ([]Run, error) {
	var runs []Run
	join = join || len(logs) > 1 && parse.AreRanks(logs)
	for i, log := range logs {
		if join && i > 0 {
			runs[0].Log = append(runs[0].Log, log)
		} else {
			runs = append(runs, Run{Log: Paths{log}, Flags: flags})
		}
	}
	return runs, errors.Join(flags.check(), name(runs))
}

func (f Flags) check() error {
	if f.Sample < 0 {
		return errors.New("--sample must be at least 1")
	}
	_, err := projector.ParseTermMap(f.Terms)
	return errors.Join(err, f.PerfModel.Check())
}

// name gives each run that has no name its log's, with a number if that is taken.
func name(runs []Run) error {
	taken := map[string]bool{}
	for _, run := range runs {
		if run.Name != "" && taken[run.Name] {
			return fmt.Errorf("two runs have the name %q", run.Name)
		}
		taken[run.Name] = true
	}
	for i := range runs {
		run := &runs[i]
		if run.Name != "" {
			continue
		}
		log := filepath.ToSlash(filepath.Clean(run.Log[0]))
		if log == stdin {
			log = "stdin"
		}
		run.Name = log
		for n := 2; taken[run.Name]; n++ {
			run.Name = fmt.Sprintf("%s #%d", log, n)
		}
		taken[run.Name] = true
	}
	return nil
}

const stdin = "-"
