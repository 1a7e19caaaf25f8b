package benchmarks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

// Feed gives the results to a fitter of the built-in model. One that cannot be played is a warning.
// sameSource has the data sources that are part of another.
func Feed(ctx context.Context, fitter *model.Fitter, results []Result, sameSource map[string]string, warn perfmodel.Warn) error {
	for _, r := range results {
		fitter.Source = cmp.Or(sameSource[r.DataSource()], r.DataSource())
		err := r.feed(ctx, fitter, warn)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			err = warn(model.Warning{Position: r.Source, Kind: "left out of the fit", Message: "left out of the fit: " + err.Error()})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *Result) feed(ctx context.Context, fitter *model.Fitter, warn perfmodel.Warn) error {
	open, err := r.open(perfmodel.Flags{}, warn)
	if err != nil {
		return err
	}
	b := model.Benchmark{
		Name: filepath.Base(r.Source.File), Label: r, Load: r.traffic(), Simulated: r.Simulated, Measured: inSeconds(r.Measured),
		AtEngine: r.OneBatch, Open: r.Load.Rate > 0 || r.Load.Trace != "",
		Play: func(c, prefill *model.Cost, each func(*model.Step)) (model.Figures, error) {
			server := withCost(open, c)
			if open.Prefill != nil {
				server.Prefill = withCost(open.Prefill, prefill)
			}
			played, err := r.play(ctx, *server, each)
			return inSeconds(played), err
		},
	}
	if open.Prefill != nil {
		b.Prefill = open.Prefill.Deployment
	}
	return fitter.AddBenchmark(b, *open.Deployment)
}

func withCost(server *scenario.Server, c *model.Cost) *scenario.Server {
	s := *server
	s.Projector, s.FrontEnd = c, c.FrontEnd
	return &s
}

// isIn reports whether a calibration, which may be nil, was fitted on the result's file and deployment.
func (r *Result) isIn(c *model.Calibration, d model.Deployment) bool {
	return c != nil && slices.ContainsFunc(c.Fits, func(fit model.DeviceFit) bool {
		return slices.ContainsFunc(fit.Runs, func(run model.FittedRun) bool {
			return run.Benchmarks > 0 && run.Name == filepath.Base(r.Source.File) && run.Deployment == d.String()
		})
	})
}

func inSeconds(f Figures) model.Figures {
	return model.Figures{TPOT: f.TPOT.Value / 1e3, TTFT: f.TTFT.Value / 1e3, Throughput: f.Throughput.Value}
}

// ErrOtherKernels is a table of kernels that the model has no parameter for.
var ErrOtherKernels = errors.New("it is no table of GEMMs, attention, experts or vLLM's all-reduce")

type timing = model.KernelTiming

// kernelNames finds vLLM's kernel in the name of the code that was timed. The first that matches counts.
var kernelNames = [][2]string{
	{"marlin", "marlin"}, {"trtllm", "trtllm"}, {"cutlass", "cutlass"}, {"flashinfer", "flashinfer"},
	{"fa3", "fa3"}, {"fa4", "fa3"}, {"fa2", "fa2"}, {"triton", "triton"}, {"fused_moe", "triton"},
}

var weightFormat = regexp.MustCompile(`mxfp4|nvfp4|int4|w8a16|int8`)

func size(name string, least int, in func(*timing) *int) table.Column[timing] {
	return table.Column[timing]{Name: name, Need: least > 0, Read: func(t *timing, c table.Cell) { *in(t) = c.Int(least, 1<<30) }}
}

var everyKernel = table.Columns[timing]{
	{Name: "latency", Need: true, Timed: true, Read: func(t *timing, c table.Cell) {
		t.Seconds = c.Float() / document.PerSecond(cmp.Or(c.Unit(), "ms"))
		if !(t.Seconds > 0) {
			c.Fail(errors.New("it must be above 0"))
		}
	}},
	{Name: "version", Read: func(t *timing, c table.Cell) { t.Release = c.Text() }},
	{Name: "kernel_source", Read: func(t *timing, c table.Cell) {
		text := strings.ToLower(c.Text())
		i := slices.IndexFunc(kernelNames, func(name [2]string) bool { return strings.Contains(text, name[0]) })
		if i >= 0 && t.Of != model.TimedGEMM {
			t.Kernel = kernelNames[i][1]
		}
		t.Eager = strings.Contains(text, "eager")
	}},
}

func format(name string) table.Column[timing] {
	return table.Column[timing]{Name: name, Need: true, Read: func(t *timing, c table.Cell) {
		text := strings.ToLower(c.Text())
		t.Format = cmp.Or(weightFormat.FindString(text), strings.Replace(text, "fp8_block", "fp8_per_block", 1))
	}}
}

// A kernelTable is known by its first column.
type kernelTable struct {
	kind    timing
	columns table.Columns[timing]
}

var kernelTables = []kernelTable{
	{timing{Of: model.TimedGEMM}, slices.Concat(table.Columns[timing]{
		format("gemm_dtype"), size("m", 1, func(t *timing) *int { return &t.Tokens }),
		size("k", 1, func(t *timing) *int { return &t.In }), size("n", 1, func(t *timing) *int { return &t.Out }),
	}, everyKernel)},
	{timing{Of: model.TimedExperts}, slices.Concat(table.Columns[timing]{
		format("moe_dtype"), size("num_tokens", 1, func(t *timing) *int { return &t.Tokens }),
		size("hidden_size", 1, func(t *timing) *int { return &t.In }), size("inter_size", 1, func(t *timing) *int { return &t.Out }),
		size("num_experts", 1, func(t *timing) *int { return &t.Experts }), size("topk", 1, func(t *timing) *int { return &t.TopK }),
		size("moe_tp_size", 0, func(t *timing) *int { return &t.TP }), size("moe_ep_size", 0, func(t *timing) *int { return &t.EP }),
		{Name: "distribution", Read: func(t *timing, c table.Cell) { t.Routing, t.Even = strings.Clone(c.Text()), c.Text() == "balanced" }},
	}, everyKernel)},
	{timing{Of: model.TimedAttention}, slices.Concat(table.Columns[timing]{
		size("num_key_value_heads", 1, func(t *timing) *int { return &t.KVHeads }), format("kv_cache_dtype"),
		size("num_heads", 1, func(t *timing) *int { return &t.Heads }), size("head_dim", 1, func(t *timing) *int { return &t.HeadDim }),
		size("batch_size", 1, func(t *timing) *int { return &t.Requests }), size("isl", 1, func(t *timing) *int { return &t.Tokens }),
		size("step", 0, func(t *timing) *int { return &t.Context }), size("window_size", 0, func(t *timing) *int { return &t.Window }),
	}, everyKernel)},
	{timing{Of: model.TimedAllReduce}, slices.Concat(table.Columns[timing]{
		{Name: "allreduce_dtype"}, size("message_size", 1, func(t *timing) *int { return &t.Tokens }),
		size("num_gpus", 2, func(t *timing) *int { return &t.TP }),
	}, everyKernel)},
}

// FeedKernels gives a fitter the timings in a table, which were made on a device. The error may be [ErrOtherKernels].
func FeedKernels(ctx context.Context, fitter *model.Fitter, device model.Device, path string, o table.Options) error {
	file, err := table.Open(ctx, path)
	if err != nil {
		return err
	}
	defer file.Close()
	o.Header = []string{"latency", "version", "kernel_source"}
	for _, known := range kernelTables {
		o.Header = append(o.Header, known.columns.Names()...)
	}
	rows, err := file.Rows(o)
	kind := -1
	if err == nil {
		err = rows.Each(func(row *table.Row) error {
			if row.Cell("model").Has() { // a whole module's table
				return ErrOtherKernels
			}
			if kind < 0 {
				kind = slices.IndexFunc(kernelTables, func(t kernelTable) bool { return row.Cell(t.columns[0].Name).Has() })
			}
			if kind < 0 { // such as a row of units
				return nil
			}
			t := kernelTables[kind].kind
			err := kernelTables[kind].columns.Read(row, &t)
			if err == nil {
				fitter.AddKernel(device, t)
			}
			return err
		})
	}
	if err == nil && kind < 0 {
		err = ErrOtherKernels
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
