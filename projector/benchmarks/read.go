package benchmarks

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/model/human"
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

const (
	maxResults = 20_000  // far above the largest public collection; each is a simulation
	maxObject  = 1 << 30 // bytes, far above the JSON of a long run of "vllm bench serve --save-detailed"
)

// Read returns the results in the files: CSV tables, or the JSON of vllm bench serve, SGLang's bench_serving or stepload.
func Read(ctx context.Context, paths []string, given Given, warn perfmodel.Warn) (all []Result, err error) {
	for i, path := range paths {
		if slices.ContainsFunc(paths[:i], func(other string) bool { return document.SameFile(other, path) }) {
			return nil, fmt.Errorf("%s is given twice", path)
		}
		results, warnings, err := readFile(ctx, path, given)
		err = cmp.Or(warn.All(warnings), err) // first, since they may tell why a result lacks something
		if err != nil {
			return nil, err
		}
		all = append(all, results...)
	}
	return all, nil
}

func readFile(ctx context.Context, path string, given Given) (results []Result, warnings []model.Warning, err error) {
	file, err := table.Open(ctx, path)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot read the results: %w", err)
	}
	defer file.Close()
	rows, err := file.Rows(table.Options{Header: figureColumns[:5].Names(), NumberFormat: given.NumberFormat, MaxRow: maxObject, Warn: func(message string) {
		warnings = append(warnings, model.Warning{Position: model.Position{File: path}, Kind: "results", Message: message})
	}})
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w; results are a CSV with tpot_ms, ttft_ms or output_tok_s, or the JSON of vllm bench serve, SGLang's bench_serving or stepload", path, err)
	}
	unused := map[string]string{} // keys, with the column that each looks like
	err = rows.Each(func(row *table.Row) error {
		if len(results) == maxResults {
			return fmt.Errorf("there are more than the limit of %d results; split the file", maxResults)
		}
		for key, name := range columns.Unused(row) {
			if !slices.Contains(figureColumns.Names(), name) {
				unused[key] = name
			} else if !figureColumns.Cell(row, name).Has() {
				row.Warnf("%.40q is not used; if it is %s, give it that name", key, name)
			}
		}
		r, err := readResult(row, model.Position{File: path, Line: rows.Line()}, given)
		for _, key := range slices.Sorted(maps.Keys(unused)) {
			err = cmp.Or(err, checkUnused(row, key, unused[key], given.states(unused[key]) || unused[key] == "model" && r.Settings.Model != ""))
		}
		results = append(results, r)
		return err
	})
	switch {
	case err != nil:
		return nil, warnings, fmt.Errorf("%s: %w", path, err)
	case len(results) == 0:
		return nil, warnings, fmt.Errorf("%s holds no result", path)
	}
	for i := range results {
		differences, err := results[i].complete(given)
		if err != nil {
			return nil, warnings, fmt.Errorf("%s: %w", results[i].Source, err)
		}
		warnings = append(warnings, differences...)
	}
	return results, warnings, nil
}

// Assumptions says what stood in for things that the files do not say.
func Assumptions(results []Result) (notes human.Notes) {
	assumed := lo.Uniq(lo.FlatMap(results, func(r Result, _ int) []string { return r.assumed }))
	notes.AddIf(len(assumed) > 0, "Where a file does not say, this is assumed: %s.", strings.Join(assumed, "; "))
	notes.AddIf(lo.SomeBy(results, func(r Result) bool { return r.ByLittlesLaw }), "Where a closed loop has no throughput, both sides' follows from TTFT and TPOT by Little's law.")
	return notes
}
