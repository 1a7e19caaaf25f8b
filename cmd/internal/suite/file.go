package suite

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/model/document"
	"stepcheck/report/check"
)

const schema = "stepcheck.suite/1"

type file struct {
	Schema   string   `yaml:"schema"`
	Defaults defaults `yaml:"defaults,omitempty"`
	Runs     []*Run   `yaml:"runs"` // pointers, since the decoder would drop an empty entry unseen
}

// defaults hold for each run that does not say otherwise.
type defaults struct {
	Flags  Flags        `yaml:",inline"`
	Limits check.Limits `yaml:",inline"`
}

// Paths are a run's log, or the parts of it in order. One path need not be written as a list.
type Paths []string

// UnmarshalYAML reads a path or a list of them.
func (p *Paths) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		*p = Paths{node.Value}
		return nil
	}
	return node.Decode((*[]string)(p))
}

// MarshalYAML writes one path bare.
func (p Paths) MarshalYAML() (any, error) {
	if len(p) == 1 {
		return p[0], nil
	}
	return []string(p), nil
}

// Load reads a suite, and lays flags over each of its runs. The paths that it returns
// start from the working directory.
func Load(path string, flags Flags) ([]Run, error) {
	return document.ReadFile("suite", path, func(r io.Reader) ([]Run, error) { return read(r, filepath.Dir(path), flags) })
}

func read(r io.Reader, dir string, flags Flags) ([]Run, error) {
	var suite file
	err := document.Decode(r, schema, &suite)
	if err != nil {
		return nil, err
	}
	if len(suite.Runs) == 0 {
		return nil, errors.New(`it has no runs; list them under "runs:", as in "- {log: server.log, model: llama-3.1-8b, device: l4}"`)
	}
	runs := lo.FromSlicePtr(suite.Runs)
	i := slices.IndexFunc(runs, func(run Run) bool { return len(run.Log) == 0 || slices.Contains(run.Log, "") })
	if i >= 0 {
		return nil, fmt.Errorf("run %d names no log", i+1)
	}
	err = name(runs)
	if err != nil {
		return nil, err
	}
	for i := range runs {
		err := runs[i].complete(suite.Defaults, dir, flags)
		if err != nil {
			return nil, fmt.Errorf("run %s: %w", runs[i].Name, err)
		}
	}
	return runs, nil
}

// complete puts a run from a file in dir between that file's defaults and the flags.
func (r *Run) complete(d defaults, dir string, flags Flags) error {
	r.Flags, r.Limits = r.over(d.Flags), Overlay(r.Limits, d.Limits)
	for i, path := range r.Log {
		if path != stdin && !filepath.IsAbs(path) {
			r.Log[i] = filepath.Join(dir, path)
		}
	}
	for _, path := range []*string{&r.Input.Classes, &r.Input.Contexts} {
		if strings.Trim(*path, "0123456789") != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(dir, *path)
		}
	}
	// The suite's own external model runs in dir, where its paths are right as they stand.
	if !r.PerfModel.External() || flags.PerfModel.Replaces(r.PerfModel) {
		r.Deploy = r.Deploy.RelativeTo(dir)
	}
	r.PerfModel = r.PerfModel.RelativeTo(dir)
	r.Flags = flags.over(r.Flags)
	return errors.Join(r.validate(), r.Limits.Check())
}

// MarshalYAML puts the deployment after the log. The library leaves out an inline field that decodes itself.
func (r Run) MarshalYAML() (any, error) {
	type plain Run
	var run, deployment yaml.Node
	err := errors.Join(run.Encode(plain(r)), deployment.Encode(r.Deploy))
	log := slices.IndexFunc(run.Content, func(n *yaml.Node) bool { return n.Value == "log" })
	run.Content = slices.Insert(run.Content, log+2, deployment.Content...)
	return run, err
}

// Write writes a suite. The runs' paths must be relative to where it will be saved.
func Write(w io.Writer, runs []Run) error {
	encoder := yaml.NewEncoder(w)
	encoder.SetIndent(2)
	return errors.Join(encoder.Encode(file{Schema: schema, Runs: lo.ToSlicePtr(runs)}), encoder.Close())
}
