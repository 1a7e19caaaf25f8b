package benchmarks

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse"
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

	version string
	drafts  drafts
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
	{Name: "sonnet_prefix_len", Read: func(r *run, c table.Cell) { r.sample.cached = count(c) }}, // a part of the prompt's length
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
	{Name: "arrival", Read: func(r *run, c table.Cell) {
		r.OneBatch, r.atOnce = r.OneBatch || c.Text() == "step", c.Text() == "burst"
	}},
	{Name: "requests", Also: "num_prompts", Like: `^(num|n)(prompts|requests)$`, Read: func(r *run, c table.Cell) { r.Load.Requests = count(c) }},
	{Name: "completed", Read: func(r *run, c table.Cell) { r.completed = model.Some(count(c)) }},
	{Name: "failed", Read: func(r *run, c table.Cell) { r.failed = count(c) }},
	{Name: "errors", Read: func(r *run, c table.Cell) {
		var errs []string // one for each request
		if c.IsList() {
			c.Decode(&errs, "a list of texts")
		}
		r.failed = max(r.failed, len(lo.Compact(errs)))
	}},
	{Name: "max_concurrency", Also: "concurrency", Like: `^(max)?conc(urrency|urrent)?$|^(num)?users$|^batch(size)?$`,
		Read: func(r *run, c table.Cell) { r.Load.Concurrency = count(c) }},
	{Name: "concurrency"}, // beside max_concurrency, it is the mean that SGLang measured
	{Name: "rate", Also: "request_rate", Like: `^reqrate$|^[qr]ps$`, Read: func(r *run, c table.Cell) {
		r.atOnce = r.atOnce || c.IsInfinite()
		if c.Text() == "trace" {
			r.needsTrace = "its requests came at a trace's times"
		} else if !c.IsInfinite() {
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

// otherNames has, for a setting, its other names and a pattern for those that only may mean it.
var otherNames = map[string][2]string{
	"model":           {"", `^modelname$`},
	"device":          {"", `^(gpu|accelerator|device)(type|name|model)?$|^(hardware|hw)$`},
	"tp":              {"tensor_parallel_size tp_size", `^t(ensor)?p(arallel(ism)?)?(size)?$`},
	"dp":              {"data_parallel_size dp_size", `^d(ata)?p(arallel(ism)?)?(size)?$|^(enable)?dpattention$`},
	"pp":              {"pipeline_parallel_size pp_size", `^p(ipeline)?p(arallel(ism)?)?(size)?$`},
	"expert-parallel": {"enable_expert_parallel"},
	"weight-bits":     {"weights_dtype quantization", `^quant|^precision$|^weights?(d?type|format)?$`},
	"kv-bits":         {"kv_dtype kv_cache_dtype", `^kv(cache)?(d?type|precision)$`},
	"eager":           {"enforce_eager", `eager|cudagraphmode`},
	"scheduling":      {"", `async|overlap`},
	"speculative":     {"", `speculat|^spec(decod|tok)|^(mtp|eagle)|^draft`},
	"server-version":  {"vllm_version"},

	"enable-prefix-caching":  {"prefix_caching", `prefixcach|radix`},
	"max-num-batched-tokens": {"", `batchedtokens|tokenbudget|chunk.*size`},
	"max-num-seqs":           {"", `^max(running|batchsize|seqs)`},
	"replicas":               {"", `^(num|n)(replicas|instances|servers)$`},
	"prefill-replicas":       {"", `disagg|^(num)?prefill(num)?(workers|gpus?|instances)$|kvtransfer|kvconnector`},
}

// unplayed matches keys for what changes a server's speed, and has no setting.
const unplayed = `lora|offload|contextparallel|^[dp]cp(size)?$|^(enable)?dbo$|beamsearch|^bestof$|schedulersteps|^diffusion|^rtfx$|visiontokens|` +
	`^(server|serve|engine|vllm|extra)(args|flags|command)$`

func settingColumns() table.Columns[run] {
	all := table.Columns[run]{setting("model_id", "model")}
	for _, name := range model.SettingNames() {
		c := setting(model.Placeholder(name), name)
		c.Also, c.Like = otherNames[name][0], otherNames[name][1]
		all = append(all, c)
	}
	return append(all, table.Columns[run]{
		setting("config", "model"), setting("decode_tp", "tp"), setting("decode_dp", "dp"), setting("decode_replicas", "replicas"),
		{Name: "ep", Also: "ep_size expert_parallel_size", Read: readExpertParallel},
		{Name: "decode_ep", Read: readExpertParallel},
		{Name: "prefill_ep"}, // a prefill replica spreads its experts as the others do
		{Name: "gpus", Also: "num_gpus n_gpus gpu_count", Read: func(r *run, c table.Cell) { r.devices, r.devicesKey = count(c), c.Key() }},
		{Name: "logged_kv_tokens", Also: "kv_cache_tokens max_total_tokens", Like: `^kvcache(memory|size)`, Read: readKVTokens},
		{Name: "engine_version", Read: func(r *run, c table.Cell) { r.version = release.FindString(c.Text()) }},
		{Name: "async_scheduling", Read: func(r *run, c table.Cell) {
			r.Settings.Scheduling = map[bool]string{true: "async", false: "sync"}[isOn(c)]
		}},
		{Name: "enable_chunked_prefill", Read: func(_ *run, c table.Cell) { refuse(c, !isOn(c) && !isUnstated(c), "a server without it") }},
		{Name: "server_info", Read: readServerInfo},

		{Name: "num_speculative_tokens", Read: func(r *run, c table.Cell) { r.Settings.SpeculativeTokens = model.Some(count(c)) }},
		{Name: "speculative_config", Read: readSpeculativeConfig},
		{Name: "spec_decode_num_drafts", Read: func(r *run, c table.Cell) { r.drafts.steps = float64(c.Count()) }},
		{Name: "spec_decode_draft_tokens", Read: func(r *run, c table.Cell) { r.drafts.drafted = float64(c.Count()) }},
		{Name: "spec_decode_accepted_tokens", Read: func(r *run, c table.Cell) { r.drafts.accepted = float64(c.Count()) }},
		{Name: "spec_decode_acceptance_rate", Also: "acceptance_pct", Read: func(r *run, c table.Cell) { r.drafts.percent = amount(c) }},
		{Name: "spec_decode_acceptance_length", Also: "accept_length", Read: func(r *run, c table.Cell) { r.drafts.length = amount(c) }},
		{Name: "spec_decode_per_position_acceptance_rates", Read: func(r *run, c table.Cell) { c.Decode(&r.drafts.positions, "a list of shares") }},
		{Name: unplayedName, Like: unplayed},
	}...)
}

const unplayedName = "(unplayed)"

var release = regexp.MustCompile(`^v?\d+\.\d+(\.\d+)?`)

// setting returns a column that gives a setting. Its numbers are in the table's style, and a count of 0 or -1 states nothing.
func setting(columnName, name string) column {
	row, _ := model.LookupSetting(name)
	return column{Name: columnName, Read: func(r *run, c table.Cell) {
		text := c.Text()
		switch {
		case c.IsObject(), c.IsList(), isUnstated(c), row.Kind == model.Count && (text == "-1" || count(c) == 0), name == "speculative" && isOff(c):
			return
		case name == "device" && isAny(c, "cuda", "rocm", "gpu"): // PyTorch's word for any
			return
		case row.Kind == model.Count:
			text = strconv.Itoa(count(c))
		case row.Kind == model.Share:
			text = strconv.FormatFloat(amount(c), 'f', -1, 64)
		}
		c.Fail(r.Settings.Set(name, text))
	}}
}

func refuse(c table.Cell, is bool, what string) {
	if is {
		c.Fail(fmt.Errorf("%s cannot be played", what))
	}
}

func readKVTokens(r *run, c table.Cell) { r.Settings.KVTokens = count(c) }

func readExpertParallel(r *run, c table.Cell) {
	if c.Text() != "1" && isOn(c) || !isOff(c) && count(c) > 1 {
		r.Settings.ExpertParallel = model.Some(true)
	}
}

// readSpeculativeConfig takes vLLM's, as an object or as the text of one.
func readSpeculativeConfig(r *run, c table.Cell) {
	var config struct {
		Method, Model string
		Tokens        int `json:"num_speculative_tokens"`
	}
	if isOff(c) {
		return
	}
	c.Decode(&config, "vLLM's JSON, with its method and num_speculative_tokens")
	s := &r.Settings
	s.SpeculativeTokens, s.SpeculativeMethod = model.Some(config.Tokens), config.Method
	if config.Method == "" || config.Method == "draft_model" {
		s.DraftModel = config.Model
	}
}

// serverColumns are the keys in the server_info of SGLang's bench_serving that [parse.SGLangSpec] does not read.
var serverColumns = table.Columns[run]{
	setting("mem_fraction_static", "gpu-memory-utilization"),
	{Name: "max_total_num_tokens", Also: "max_total_tokens", Read: readKVTokens},
	{Name: "speculative_eagle_topk", Read: func(_ *run, c table.Cell) { refuse(c, count(c) > 1, "a tree of drafts") }},
	{Name: "disaggregation_mode", Also: "prefill decode", Read: func(_ *run, c table.Cell) { refuse(c, !isOff(c), "SGLang's separate prefill") }},
	{Name: "enable_lora", Read: func(_ *run, c table.Cell) { refuse(c, isOn(c), "LoRA") }},
	{Name: "torchao_config", Read: func(_ *run, c table.Cell) { refuse(c, !isOff(c), "torchao's quantisation") }},
	{Name: "cpu_offload_gb", Read: func(_ *run, c table.Cell) { refuse(c, !isOff(c), "offloading") }},
}

func readServerInfo(r *run, c table.Cell) {
	r.Settings.Server = "sglang"
	if !c.IsObject() {
		return
	}
	args := c.Object().Unwrap("server_args")
	r.Settings = parse.SGLangSpec(func(name string) string {
		if isUnstated(args.Cell(name)) {
			return ""
		}
		return args.Cell(name).Text()
	}).Over(r.Settings)
	c.Fail(serverColumns.Read(args, r))
}

// drafts is what a benchmark has counted of speculation. Any of it may be missing, and is then 0.
type drafts struct {
	steps, drafted, accepted float64
	length                   float64 // tokens that a step gave
	percent                  float64 // of the drafted tokens
	positions                []float64
}

// takeDrafts sets the acceptance that gives the measured tokens a step, also where some steps drafted fewer than the most.
// A flag may give the draft tokens.
func (r *run) takeDrafts(given model.Optional[int]) error {
	d, s := r.drafts, &r.Settings
	accepted, tokens := d.length-1, float64(cmp.Or(s.SpeculativeTokens.Value, len(d.positions)))
	switch {
	case given == model.Some(0):
		return nil
	case d.steps > 0:
		accepted, tokens = d.accepted/d.steps, cmp.Or(tokens, math.Ceil(d.drafted/d.steps))
	case d.length > 0 && d.percent > 0:
		tokens = cmp.Or(tokens, math.Round(100*accepted/d.percent))
	case d.percent > 0:
		tokens = cmp.Or(tokens, float64(given.Value))
		accepted = tokens * d.percent / 100
	case d.length <= 1:
		return nil
	}
	tokens = cmp.Or(tokens, float64(given.Value))
	if tokens < 1 || tokens > math.MaxInt32 || accepted > tokens {
		return errors.New("it has speculated, but does not say with how many draft tokens; give them with --speculative")
	}
	const least = 1e-6 // since 0 is not stated
	s.SpeculativeTokens, s.Acceptance = model.Some(int(tokens)), max(accepted/tokens, least)
	return nil
}

// sizeKey matches keys for which 1 is the default.
var sizeKey = regexp.MustCompile(`(parallel|size|steps|bestof|replicas|instances|servers|^[dp]cp)$`)

// checkUnused refuses a key that is not read, if it would change the projection. The column is the one that it
// looks like, which may be stated in another way.
func checkUnused(row *table.Row, key, name string, stated bool) error {
	c := row.Cell(key)
	switch {
	case isOff(c), c.Text() == "1" && sizeKey.MatchString(table.Fold(key)), c.Text() == columns.Cell(row, name).Text(), stated:
		return nil
	case name == unplayedName:
		return fmt.Errorf("%.40q is %.40s, which would change the projection but cannot be played; to play the run without it, remove it", key, c.Text())
	}
	return fmt.Errorf("%.40q would change the projection, but is not used; if it is %s, give it that name or give its flag, and else remove it", key, name)
}
