// Package perfmodel turns flags into a projector: the built-in model, or an external one.
package perfmodel

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"
)

// Flags choose a projector, on the command line or in a suite. A zero field is not stated.
type Flags struct {
	Calibration string `group:"Projector (default: the built-in model)" placeholder:"FILE" yaml:"calibration,omitempty" help:"What 'stepcheck calibrate' fitted: the built-in model, or the knobs of --command or --worker."`
	Ideal       bool   `group:"Projector (default: the built-in model)" yaml:"ideal,omitempty" help:"Use the roofline: datasheet peak with no overhead, so that efficiency means headroom."`
	Command     string `group:"Projector (default: the built-in model)" placeholder:"TEMPLATE" yaml:"command,omitempty" help:"Run your own model for each step, and read its 'total time: X'. Placeholders: {context}, {tokens}, {model}, {device}, {tp}, {weight_bits} and more. No shell runs."`
	Worker      string `group:"Projector (default: the built-in model)" placeholder:"COMMAND" yaml:"worker,omitempty" help:"Keep your own model running, which is far faster than --command: a Python script's --command template, unchanged, or a program that answers JSON lines."`

	Set           map[string]string `group:"External model" mapsep:"none" placeholder:"KEY=VALUE" yaml:"set,omitempty" help:"A setting for the model: the placeholder {KEY}, and part of a worker's requests. Repeatable."`
	ResultPattern string            `group:"External model" placeholder:"REGEX" yaml:"result-pattern,omitempty" help:"Find the time in other output than 'total time: X'. The pattern's first group is the time."`
	Timeout       time.Duration     `group:"External model" placeholder:"D" yaml:"timeout,omitempty" help:"Kill a call that takes longer (default: 1m)."`
	Jobs          int               `short:"j" group:"External model" placeholder:"N" yaml:"jobs,omitempty" help:"How many calls run at once (default: the cores, up to 16)."`
	Cache         string            `group:"External model" placeholder:"DIR" yaml:"cache,omitempty" help:"Keep answers for later runs. Needs --model-version."`
	ModelVersion  string            `group:"External model" placeholder:"TEXT" yaml:"model-version,omitempty" help:"Text that changes whenever the model does, such as its commit."`

	dir string // where Command or Worker runs, if a file gave it
}

// External reports whether the flags name a model that is a program of its own.
func (f Flags) External() bool { return f.Command != "" || f.Worker != "" }

// Chosen reports whether the flags name any projector but the default one.
func (f Flags) Chosen() bool { return f.External() || f.Ideal || f.Calibration != "" }

// Replaces reports whether f chooses another projector than base. The calibration of an
// external model does not.
func (f Flags) Replaces(base Flags) bool {
	fillsKnobs := f.Calibration != "" && base.External() && f.holdsKnobs()
	return f.External() || f.Ideal || f.Calibration != "" && !fillsKnobs
}

// Over returns f, with what it leaves out taken from base: flags.Over(suite).
// A projector that f chooses replaces base's.
func (f Flags) Over(base Flags) Flags {
	switch {
	case !f.Chosen():
		f.Calibration, f.Ideal, f.Command, f.Worker, f.dir = base.Calibration, base.Ideal, base.Command, base.Worker, base.dir
	case f.Replaces(base) && !f.External():
		return f
	case !f.External():
		f.Command, f.Worker, f.dir = base.Command, base.Worker, base.dir
	case f.Calibration == "" && base.holdsKnobs():
		f.Calibration = base.Calibration
	}
	f.ResultPattern = cmp.Or(f.ResultPattern, base.ResultPattern)
	f.Timeout, f.Jobs = cmp.Or(f.Timeout, base.Timeout), cmp.Or(f.Jobs, base.Jobs)
	f.Cache, f.ModelVersion = cmp.Or(f.Cache, base.Cache), cmp.Or(f.ModelVersion, base.ModelVersion)
	if len(base.Set) > 0 {
		f.Set = lo.Assign(base.Set, f.Set)
	}
	return f
}

// RelativeTo returns f as read from a file in dir: its paths start there, and its model runs there.
func (f Flags) RelativeTo(dir string) Flags {
	for _, path := range []*string{&f.Calibration, &f.Cache} {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(dir, *path)
		}
	}
	f.dir = dir
	return f
}

// Check refuses flags that contradict each other, or that would be ignored.
func (f Flags) Check() error {
	chosen := given(map[string]bool{
		"--calibration": f.Calibration != "" && !f.External(), "--ideal": f.Ideal, "--command": f.Command != "", "--worker": f.Worker != "",
	})
	forExternal := given(map[string]bool{
		"--set": len(f.Set) > 0, "--result-pattern": f.ResultPattern != "", "--cache": f.Cache != "",
	})
	switch {
	case len(chosen) > 1:
		return fmt.Errorf("%s each choose the projector; give one", strings.Join(chosen, " and "))
	case len(forExternal) > 0 && !f.External():
		return fmt.Errorf("%s is for an external model; name one with --command or --worker", forExternal[0])
	case f.Cache != "" && strings.TrimSpace(f.ModelVersion) == "":
		return errors.New("--cache needs --model-version, which must change whenever the model does: a stale answer would pass a changed model")
	case f.Timeout < 0:
		return errors.New("--timeout must be positive")
	case f.Jobs < 0 || f.Jobs > maxJobs:
		return fmt.Errorf("--jobs must be from 1 to %d", maxJobs)
	}
	return nil
}

const maxJobs = 1024

// given returns the flags that are set, sorted.
func given(flags map[string]bool) []string {
	return slices.Sorted(maps.Keys(lo.PickByValues(flags, []bool{true})))
}
