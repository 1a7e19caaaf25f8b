package benchmarks

import (
	"errors"
	"math"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A run is what a row of a CSV, or an object of JSON, states. Both have the same columns:
// our own, and the keys of "vllm bench serve --save-result", which SGLang's bench_serving and stepload have too.
type run struct {
	Result

	isl, osl                    int
	shortest                    float64 // length, as a share of the longest
	random                      randomDataset
	lengths, trace              string
	totalInput, totalOutput     float64
	inputLengths, outputLengths []int
	stdE2EL, stdTTFT, stdTPOT   float64

	completed            model.Optional[int]
	failed, mostInFlight int
	burstiness           float64
	atOnce               bool      // the rate is infinite
	starts, waits        []float64 // of each request: when it was sent, and how long the limit on concurrency held it
	traffic              *record.Traffic

	loggedKVTokens int
	version        string
	drafts         drafts
}

// A randomDataset is the flags of the one that vLLM's and SGLang's benchmarks draw.
type randomDataset struct {
	input, output, prefix int
	ratio                 model.Optional[float64]
}

type column = table.Column[run]

// columns are all that is read. Where two say the same thing, the later counts.
var columns = slices.Concat(figureColumns, loadColumns, settingColumns())

var figureColumns = table.Columns[run]{
	{Name: "median_tpot_ms", Read: func(r *run, c table.Cell) { r.Measured.TPOT, r.MedianTPOT = positive(amount(c)), true }},
	{Name: "median_ttft_ms", Read: func(r *run, c table.Cell) { r.Measured.TTFT, r.MedianTTFT = positive(amount(c)), true }},
	{Name: "tpot_ms", Also: "mean_tpot_ms", Like: `tpot|itl(ms|s)?$|peroutputtoken|intertoken`,
		Read: func(r *run, c table.Cell) { r.Measured.TPOT, r.MedianTPOT = positive(amount(c)), false }},
	{Name: "ttft_ms", Also: "mean_ttft_ms", Like: `^(mean|median|avg|p\d+)?ttft(mean|median|avg|p\d+)?(ms|s)?$|firsttoken`,
		Read: func(r *run, c table.Cell) { r.Measured.TTFT, r.MedianTTFT = positive(amount(c)), false }},
	{Name: "output_tok_s", Also: "output_throughput", Like: `throughput|tput|tok(en)?s?(per)?s(ec(ond)?)?$|^tps$`,
		Read: func(r *run, c table.Cell) { r.Measured.Throughput = positive(amount(c)) }},
	{Name: "tpot_stat", Read: func(r *run, c table.Cell) { r.MedianTPOT = c.Choice("mean", "median") == "median" }},
	{Name: "ttft_stat", Read: func(r *run, c table.Cell) { r.MedianTTFT = c.Choice("mean", "median") == "median" }},
	{Name: "std_e2el_ms", Also: "std_e2e_latency_ms", Read: func(r *run, c table.Cell) { r.stdE2EL = amount(c) }},
	{Name: "std_ttft_ms", Read: func(r *run, c table.Cell) { r.stdTTFT = amount(c) }},
	{Name: "std_tpot_ms", Read: func(r *run, c table.Cell) { r.stdTPOT = amount(c) }},
	{Name: "simulated", Read: func(r *run, c table.Cell) { r.Simulated = isOn(c) }},
	{Name: "schema", Read: func(_ *run, c table.Cell) { c.Fail(document.CheckSchema(c.Text(), metrics.Schema)) }},
}

var loadColumns = table.Columns[run]{
	{Name: "isl", Also: "input_len", Like: `^(input|prompt)(seq(uence)?)?(len(gth)?|tok(en)?s)$`, Read: func(r *run, c table.Cell) { r.isl = count(c) }},
	{Name: "osl", Also: "output_len", Like: `^output(seq(uence)?)?(len(gth)?|tok(en)?s)$`, Read: func(r *run, c table.Cell) { r.osl = count(c) }},
	{Name: "range_ratio", Like: `rangeratio`, Read: func(r *run, c table.Cell) {
		r.shortest = amount(c)
		if r.shortest > 1 {
			c.Fail(errors.New("it is the shortest length's share of the longest, so at most 1"))
		}
	}},
	{Name: "random_input_len", Read: func(r *run, c table.Cell) { r.random.input = count(c) }},
	{Name: "random_output_len", Read: func(r *run, c table.Cell) { r.random.output = count(c) }},
	{Name: "random_range_ratio", Read: func(r *run, c table.Cell) {
		r.random.ratio = model.Some(amount(c))
		refuse(c, r.random.ratio.Value > 1, "a ratio over 1")
	}},
	{Name: "random_prefix_len", Also: "prefix_len", Like: `^(shared|cached|common)?prefix(len(gth)?|tok(en)?s|ratio)$|^(prefix)?cachehit`,
		Read: func(r *run, c table.Cell) { r.random.prefix = count(c) }},
	{Name: "dataset_name", Read: func(r *run, c table.Cell) { r.lengths = c.Text() }},
	{Name: "lengths", Read: func(r *run, c table.Cell) { r.lengths = c.Text() }},
	{Name: "trace", Read: func(r *run, c table.Cell) { r.trace = c.Text() }},
	{Name: "mean_in", Read: func(r *run, c table.Cell) { r.sample.prompts.mean = amount(c) }},
	{Name: "mean_out", Read: func(r *run, c table.Cell) { r.sample.outputs.mean = amount(c) }},
	{Name: "total_input_tokens", Read: func(r *run, c table.Cell) { r.totalInput = float64(c.Count()) }},
	{Name: "total_output_tokens", Read: func(r *run, c table.Cell) { r.totalOutput = float64(c.Count()) }},
	{Name: "input_lens", Read: func(r *run, c table.Cell) { c.Decode(&r.inputLengths, "a list of counts") }},
	{Name: "output_lens", Read: func(r *run, c table.Cell) { c.Decode(&r.outputLengths, "a list of counts") }},

	{Name: "start_times", Read: func(r *run, c table.Cell) { c.Decode(&r.starts, "a list of seconds") }},
	{Name: "queue_times", Read: func(r *run, c table.Cell) { c.Decode(&r.waits, "a list of seconds") }},
	{Name: "max_concurrent_requests", Read: func(r *run, c table.Cell) { r.mostInFlight = count(c) }},
	{Name: "kind", Read: func(r *run, c table.Cell) { r.OneBatch = c.Choice("serving", "step") == "step" }},
	{Name: "arrival", Read: func(r *run, c table.Cell) { r.OneBatch = r.OneBatch || c.Text() == "step" }},
	{Name: "requests", Also: "num_prompts", Like: `^(num|n)(prompts|requests)$`, Read: func(r *run, c table.Cell) { r.Load.Requests = count(c) }},
	{Name: "completed", Read: func(r *run, c table.Cell) { r.completed = model.Some(count(c)) }},
	{Name: "failed", Read: func(r *run, c table.Cell) { r.failed = count(c) }},
	{Name: "max_concurrency", Also: "concurrency", Like: `^(max)?conc(urrency|urrent)?$|^(num)?users$|^batch(size)?$`,
		Read: func(r *run, c table.Cell) { r.Load.Concurrency = count(c) }},
	{Name: "concurrency"}, // beside max_concurrency, it is the mean that SGLang measured
	{Name: "rate", Also: "request_rate", Like: `^reqrate$|^[qr]ps$`, Read: func(r *run, c table.Cell) {
		r.atOnce = c.IsInfinite()
		if c.Text() == "trace" {
			r.needsTrace = "its requests came at a trace's times"
		} else if !r.atOnce {
			r.Load.Rate = amount(c)
		}
	}},
	{Name: "burstiness", Read: func(r *run, c table.Cell) {
		r.burstiness = math.Inf(1)
		if !c.IsInfinite() {
			r.burstiness = amount(c)
		}
	}},
	{Name: "ramp_up_strategy", Read: func(r *run, c table.Cell) { r.Load.Ramp = c.Choice("linear", "exponential") }},
	{Name: "ramp_up_start_rps", Read: func(r *run, c table.Cell) { r.Load.Rate = amount(c) }},
	{Name: "ramp_up_end_rps", Read: func(r *run, c table.Cell) { r.Load.RampTo = amount(c) }},
	{Name: "traffic", Read: func(r *run, c table.Cell) {
		if c.IsObject() {
			c.Decode(&r.traffic, "as stepload writes it")
		}
	}},
}

func count(c table.Cell) int {
	if isUnstated(c) {
		return 0
	}
	return c.Int(0, math.MaxInt32)
}

func amount(c table.Cell) float64 {
	if isUnstated(c) {
		return 0
	}
	x := c.Float(c.Unit())
	if x < 0 {
		c.Fail(errors.New("it cannot be negative"))
	}
	return x
}

// isUnstated knows what Python, pandas and people write for no value.
func isUnstated(c table.Cell) bool {
	return isAny(c, "", "none", "null", "nan", "n/a", "auto", "default")
}

func isOn(c table.Cell) bool { return isAny(c, "true", "yes", "on", "1") }

func isOff(c table.Cell) bool {
	return isUnstated(c) || isAny(c, "false", "no", "off", "0", "0.0", "[]", "{}")
}

func isAny(c table.Cell, words ...string) bool {
	return slices.Contains(words, strings.ToLower(c.Text()))
}

// positive takes a measured figure. A benchmark writes 0 for one that it could not measure.
func positive(v float64) model.Optional[float64] {
	return model.Optional[float64]{Value: v, Known: v > 0}
}
