// Package benchmarks reads the results of serving benchmarks, which have a run's TPOT, TTFT and
// throughput but not its steps, and plays them again through the simulator.
package benchmarks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
)

// A Result is one measured run.
type Result struct {
	Source   model.Position
	Settings model.Spec
	Load     load.Options
	Measured Figures

	// Labels are all that the file says of the run, as text, to group errors by.
	Labels map[string]string

	OneBatch   bool // the times are those of one prefill of all the requests, and of one decode
	MedianTTFT bool // the measured TTFT is a median, not a mean
	MedianTPOT bool
	Simulated  bool
	// ByLittlesLaw marks a throughput that was not published, and follows from TTFT and TPOT.
	ByLittlesLaw bool

	sample     sample
	meanOutput float64
	devices    int // that the file counts, or 0
	devicesKey string
	needsTrace string   // why it cannot be played without its trace
	assumed    []string // what stands in for things that the file does not say
}

// Load is what flags say of a result's traffic. A zero field is not stated.
type Load struct {
	PromptTokens load.Length `group:"Benchmark results" placeholder:"LENGTH" help:"The benchmark's input length: N or MIN-MAX."`
	OutputTokens load.Length `group:"Benchmark results" placeholder:"LENGTH" help:"Its output length, in the same forms."`
	Trace        string      `group:"Benchmark results" placeholder:"FILE" help:"The trace that the benchmark sent."`
	TraceMap     string      `group:"Benchmark results" placeholder:"KEY=VALUE,..." help:"That trace's columns, as for stepload."`
	Requests     int         `group:"Benchmark results" placeholder:"N" help:"How many requests it sent."`
	Concurrency  int         `group:"Benchmark results" placeholder:"C" help:"The most requests that it had in flight."`
}

// Given is what flags say of every result. It beats the file.
type Given struct {
	Settings model.Spec
	Load     Load

	NumberFormat string    // of the tables
	Stdin        io.Reader // what the path "-" reads
}

// StdinName is the file's name in results from standard input.
const StdinName = "stdin"

// states reports whether a flag gives what the column does.
func (g Given) states(column string) bool {
	l := g.Load
	stated := map[string]bool{
		"isl": l.Trace != "" || !l.PromptTokens.IsZero(), "osl": l.Trace != "" || !l.OutputTokens.IsZero(), "random_prefix_len": l.Trace != "",
		"requests": l.Requests > 0, "max_concurrency": l.Concurrency > 0,
	}
	return stated[column] || g.Settings.Stated()[strings.ReplaceAll(column, "_", "-")] != ""
}

// complete lays the flags over what the file says, and refuses a result that still lacks something.
func (r *Result) complete(given Given) (warnings []model.Warning, _ error) {
	r.Settings, warnings = given.Settings.OverLog(r.Settings)
	for name, value := range given.Settings.Stated() {
		r.Labels[model.Placeholder(name)] = value
	}
	r.setLoad(given.Load)
	r.Load.TraceMap, r.Load.NumberFormat = given.Load.TraceMap, given.NumberFormat
	if r.Settings.TP == 0 {
		r.assumed = append(r.assumed, "TP 1 (--tp)")
	}
	r.Labels["tp"] = fmt.Sprint(cmp.Or(r.Settings.TP, 1))
	r.deriveThroughput()
	for i := range warnings {
		warnings[i].Position = r.Source
	}
	return warnings, cmp.Or(r.missing(), r.checkDevices(given.Settings), r.Settings.Check(), r.Load.Check())
}

func (r *Result) setLoad(given Load) {
	l := &r.Load
	if given.Trace != "" {
		r.needsTrace = ""
		l.Trace, l.Rows, l.PromptTokens, l.OutputTokens = given.Trace, nil, load.Length{}, load.Length{}
	}
	if !given.PromptTokens.IsZero() {
		l.Trace, l.Rows, l.Arrival = "", nil, strings.Replace(l.Arrival, "trace", "", 1)
	}
	if given.Trace != "" || !given.PromptTokens.IsZero() {
		r.assumed, r.sample.prompts, r.sample.cached = nil, lengths{}, 0
	}
	if !given.OutputTokens.IsZero() {
		r.sample.outputs = lengths{}
	}
	l.PromptTokens = cmp.Or(given.PromptTokens, l.PromptTokens)
	l.OutputTokens = cmp.Or(given.OutputTokens, l.OutputTokens)
	l.Requests = cmp.Or(given.Requests, l.Requests)
	l.Concurrency = cmp.Or(given.Concurrency, l.Concurrency)
}

func (r *Result) missing() error {
	l, traced := r.Load, r.Load.Trace != ""
	if r.needsTrace != "" {
		return fmt.Errorf("%s, which the result does not describe; give its requests with --trace", r.needsTrace)
	}
	for _, need := range []struct {
		missing    bool
		what, flag string
	}{
		{r.Settings.Model == "", "model", "--model"},
		{r.Settings.Device == "", "device", "--device"},
		{l.PromptTokens.IsZero() && !traced, "length of the prompts (isl)", "--prompt-tokens or --trace"},
		{l.OutputTokens.IsZero() && !traced, "length of the outputs (osl)", "--output-tokens or --trace"},
		{l.Concurrency == 0 && l.Rate == 0 && l.Arrival == "" && !traced, "concurrency or rate", "--concurrency"},
		{l.Requests == 0 && l.Duration == 0 && !r.OneBatch && !traced, "number of requests", "--requests"},
	} {
		if need.missing {
			return fmt.Errorf("the result does not say its %s; give it with %s", need.what, need.flag)
		}
	}
	if r.Measured == (Figures{}) {
		return errors.New("the result has no TPOT, TTFT or throughput")
	}
	return nil
}

// checkDevices refuses a count of devices that the layout does not explain, unless flags give the layout.
func (r *Result) checkDevices(given model.Spec) error {
	s := r.Settings
	used := max(s.TP, 1) * max(s.DP, 1) * max(s.PP, 1) * max(s.Replicas, 1)
	if r.devices == 0 || r.devices == used || s.PrefillReplicas.Value > 0 || given.TP+given.DP+given.PP+given.Replicas > 0 {
		return nil
	}
	return fmt.Errorf("%q is %d, but its layout has %s; say how they were used, with --tp, --dp, --pp or --replicas", r.devicesKey, r.devices, human.Plural(used, "device"))
}

func (r *Result) deriveThroughput() {
	m := &r.Measured
	closed := !r.OneBatch && r.Load.Concurrency > 0 && r.Load.Rate == 0
	if closed && r.meanOutput > 0 && !m.Throughput.Known && m.TTFT.Known && m.TPOT.Known {
		r.ByLittlesLaw = true
		m.Throughput = model.Some(r.littlesLaw(*m))
	}
}

// littlesLaw returns the output tokens a second of a closed loop with these latencies.
func (r *Result) littlesLaw(f Figures) float64 {
	requestMS := f.TTFT.Value + (r.meanOutput-1)*f.TPOT.Value
	return 1e3 * float64(r.Load.Concurrency) * r.meanOutput / requestMS
}

// DataSource names the group that measured the result: its source column, or else its file.
func (r *Result) DataSource() string { return cmp.Or(r.Labels["source"], filepath.Base(r.Source.File)) }

// Experiment is equal for results that differ only in their device, and in what each device's
// operator chose for it, such as the KV precision and the token budget. Stored baselines depend on its bytes.
func (r *Result) Experiment() string {
	s := r.Settings
	return fmt.Sprintf("%s %q %v", r.traffic(), []string{r.Labels["model"], s.WeightBits},
		[]any{r.Labels["tp"], max(s.DP, 1), max(s.PP, 1), s.ExpertParallel.Value}) + unlessZero(float64(s.SpeculativeTokens.Value))
}

// traffic is equal for results that differ only in their deployment.
func (r *Result) traffic() string {
	l := r.Load
	return fmt.Sprintf("%q %v", []string{r.Labels["source"], r.Labels["engine"], r.Labels["period"]},
		[]any{l.PromptTokens, l.OutputTokens, l.Trace, len(l.Rows), l.Concurrency, l.Rate, r.OneBatch}) + unlessZero(l.Burstiness, l.RampTo, float64(r.sample.cached))
}

func unlessZero(values ...float64) string {
	if lo.Sum(values) == 0 {
		return ""
	}
	return fmt.Sprint(values)
}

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
	var file *table.File
	if path == "-" {
		path = StdinName
		file, err = table.NewFile(given.Stdin, path)
	} else {
		file, err = table.Open(ctx, path)
	}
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
