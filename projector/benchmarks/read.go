package benchmarks

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/perfmodel"
)

// Files is a flag that takes every word up to the next flag, so that a shell's pattern works.
type Files []string

// Decode implements kong.MapperValue.
func (f *Files) Decode(ctx *kong.DecodeContext) error {
	for first := true; first || ctx.Scan.Peek().IsValue(); first = false {
		var path string
		err := ctx.Scan.PopValueInto("file", &path)
		if err != nil {
			return err
		}
		*f = append(*f, path)
	}
	return nil
}

// maxResults is far above the largest public collection. Each result is a simulation.
const maxResults = 20_000

func checkCount(results []Result) error {
	if len(results) > maxResults {
		return fmt.Errorf("there are more than the limit of %d results; split the file", maxResults)
	}
	return nil
}

// Read returns the results in the files: CSV tables, or the JSON of vllm bench serve or stepload.
func Read(ctx context.Context, paths []string, given Given, warn perfmodel.Warn) (all []Result, err error) {
	for i, path := range paths {
		if slices.ContainsFunc(paths[:i], func(other string) bool { return document.SameFile(other, path) }) {
			return nil, fmt.Errorf("%s is given twice", path)
		}
		f := &file{path: path, numberFormat: given.NumberFormat}
		results, err := f.read(ctx)
		if err == nil {
			err = warn.All(f.warnings) // first, since they may tell why a result lacks something
		}
		if err == nil {
			err = completeAll(results, given, warn)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, results...)
	}
	return all, nil
}

func completeAll(results []Result, given Given, warn perfmodel.Warn) error {
	for i := range results {
		warnings, err := results[i].complete(given)
		if err != nil {
			return fmt.Errorf("%s: %w", results[i].Source, err)
		}
		err = warn.All(warnings)
		if err != nil {
			return err
		}
	}
	return nil
}

// A file is one that has results.
type file struct {
	path, numberFormat string
	warnings           []model.Warning
}

func (f *file) warnf(format string, args ...any) {
	w := model.Warning{Position: model.Position{File: f.path}, Kind: "results", Message: fmt.Sprintf(format, args...)}
	if !slices.Contains(f.warnings, w) {
		f.warnings = append(f.warnings, w)
	}
}

func (f *file) read(ctx context.Context) ([]Result, error) {
	source, err := table.Open(ctx, f.path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the results: %w", err)
	}
	defer source.Close()
	read := lo.Ternary(source.IsJSON(), f.readJSON, f.readCSV)
	results, err := read(source)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", f.path, err)
	case len(results) == 0:
		return nil, fmt.Errorf("%s holds no result", f.path)
	}
	return results, nil
}

// Assumptions says what stood in for things that the files do not say.
func Assumptions(results []Result) (notes []string) {
	assumed := lo.Uniq(lo.FlatMap(results, func(r Result, _ int) []string { return r.assumed }))
	if len(assumed) > 0 {
		notes = append(notes, "Where a file does not say, this is assumed: "+strings.Join(assumed, "; ")+".")
	}
	if lo.SomeBy(results, func(r Result) bool { return r.ByLittlesLaw }) {
		notes = append(notes, "Where a closed loop has no throughput, both sides' follows from TTFT and TPOT by Little's law.")
	}
	return notes
}

// positive takes a measured figure. A benchmark writes 0 for one that it could not measure.
func positive(v float64) model.Optional[float64] {
	return model.Optional[float64]{Value: v, Known: v > 0}
}
