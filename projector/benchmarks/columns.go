package benchmarks

import (
	"errors"
	"math"
	"slices"
	"strconv"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A run is what a row of a CSV, or an object of JSON, states. Both have the same columns:
// our own, and the keys of "vllm bench serve --save-result", which stepload's summary has too.
type run struct {
	Result

	isl, osl                    int
	shortest                    float64 // length, as a share of the longest
	lengths, trace              string
	totalInput, totalOutput     float64
	inputLengths, outputLengths []int

	completed      model.Optional[int]
	failed         int
	burstiness     float64
	atOnce         bool // the rate is infinite
	traffic        *record.Traffic
	loggedKVTokens int
}

type column = table.Column[run]

// columns are all that is read. Where two say the same thing, the later counts.
var columns = slices.Concat(figureColumns, loadColumns, settingColumns())

var figureColumns = table.Columns[run]{
	{Name: "tpot_ms", Also: "mean_tpot_ms", Like: `tpot|itl(ms|s)?$|peroutputtoken|intertoken`,
		Read: func(r *run, c table.Cell) { r.Measured.TPOT = positive(amount(c)) }},
	{Name: "ttft_ms", Also: "mean_ttft_ms", Like: `^(mean|median|avg|p\d+)?ttft(mean|median|avg|p\d+)?(ms|s)?$|firsttoken`,
		Read: func(r *run, c table.Cell) { r.Measured.TTFT = positive(amount(c)) }},
	{Name: "output_tok_s", Also: "output_throughput", Like: `throughput|tput|tok(en)?s?(per)?s(ec(ond)?)?$|^tps$`,
		Read: func(r *run, c table.Cell) { r.Measured.Throughput = positive(amount(c)) }},
	{Name: "tpot_stat", Read: func(r *run, c table.Cell) { r.MedianTPOT = c.Choice("mean", "median") == "median" }},
	{Name: "ttft_stat", Read: func(r *run, c table.Cell) { r.MedianTTFT = c.Choice("mean", "median") == "median" }},
	{Name: "simulated", Read: func(r *run, c table.Cell) { r.Simulated = isOn(c) }},
	{Name: "schema", Read: func(_ *run, c table.Cell) { c.Fail(document.CheckSchema(c.Text(), metrics.Schema)) }},
}

var loadColumns = table.Columns[run]{
	{Name: "isl", Like: `^(random)?(input|prompt)(seq(uence)?)?(len(gth)?|tok(en)?s)$`, Read: func(r *run, c table.Cell) { r.isl = count(c) }},
	{Name: "osl", Like: `^(random)?output(seq(uence)?)?(len(gth)?|tok(en)?s)$`, Read: func(r *run, c table.Cell) { r.osl = count(c) }},
	{Name: "range_ratio", Like: `rangeratio`, Read: func(r *run, c table.Cell) {
		r.shortest = amount(c)
		if r.shortest > 1 {
			c.Fail(errors.New("it is the shortest length's share of the longest, so at most 1"))
		}
	}},
	{Name: "lengths", Read: func(r *run, c table.Cell) { r.lengths = c.Text() }},
	{Name: "trace", Read: func(r *run, c table.Cell) { r.trace = c.Text() }},
	{Name: "mean_in", Read: func(r *run, c table.Cell) { r.sample.meanPrompt = amount(c) }},
	{Name: "mean_out", Read: func(r *run, c table.Cell) { r.sample.meanOutput = amount(c) }},
	{Name: "total_input_tokens", Read: func(r *run, c table.Cell) { r.totalInput = float64(c.Count()) }},
	{Name: "total_output_tokens", Read: func(r *run, c table.Cell) { r.totalOutput = float64(c.Count()) }},
	{Name: "input_lens", Read: func(r *run, c table.Cell) { c.Decode(&r.inputLengths, "a list of counts") }},
	{Name: "output_lens", Read: func(r *run, c table.Cell) { c.Decode(&r.outputLengths, "a list of counts") }},

	{Name: "kind", Read: func(r *run, c table.Cell) { r.OneBatch = c.Choice("serving", "step") == "step" }},
	{Name: "arrival", Read: func(r *run, c table.Cell) { r.OneBatch = r.OneBatch || c.Text() == "step" }},
	{Name: "requests", Also: "num_prompts", Like: `^(num|n)(prompts|requests)$`, Read: func(r *run, c table.Cell) { r.Load.Requests = count(c) }},
	{Name: "completed", Read: func(r *run, c table.Cell) { r.completed = model.Some(count(c)) }},
	{Name: "failed", Read: func(r *run, c table.Cell) { r.failed = count(c) }},
	{Name: "max_concurrency", Also: "concurrency", Like: `^(max)?conc(urrency|urrent)?$|^(num)?users$|^batch(size)?$`,
		Read: func(r *run, c table.Cell) { r.Load.Concurrency = count(c) }},
	{Name: "rate", Also: "request_rate", Like: `^reqrate$|^[qr]ps$`, Read: func(r *run, c table.Cell) {
		r.atOnce = c.IsInfinite()
		if !r.atOnce {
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

// likeSettings matches what other programs call some of the settings.
var likeSettings = map[string]string{
	"model":       `^modelname$`,
	"device":      `^(gpu|accelerator|device)(type|name|model)?$|^(hardware|hw)$`,
	"tp":          `^t(ensor)?p(arallel(ism)?)?(size)?$|^(num|n)?gpus$|^gpucount$`,
	"dp":          `^d(ata)?p(arallel(ism)?)?(size)?$`,
	"pp":          `^p(ipeline)?p(arallel(ism)?)?(size)?$`,
	"weight-bits": `^quant|^precision$|^weights?(d?type|format)?$`,
	"kv-bits":     `^kv(cache)?(d?type|precision)$`,
	"eager":       `eager`,
	"speculative": `speculat|^spec(decod|tok)|^mtp`,
}

// otherNames has what else the settings are called.
var otherNames = map[string]string{"weight-bits": "weights_dtype", "kv-bits": "kv_dtype"}

func settingColumns() table.Columns[run] {
	all := table.Columns[run]{setting("model_id", "model")}
	for _, name := range model.SettingNames() {
		c := setting(model.Placeholder(name), name)
		c.Also, c.Like = otherNames[name], likeSettings[name]
		all = append(all, c)
	}
	expertParallel := func(r *run, c table.Cell) {
		if count(c) > 1 {
			r.Settings.ExpertParallel = model.Some(true)
		}
	}
	return append(all, setting("config", "model"), setting("decode_tp", "tp"), setting("decode_dp", "dp"), setting("decode_replicas", "replicas"),
		column{Name: "ep", Like: `^e(xpert)?p(arallel(ism)?)?size$|^enableexpertparallel$`, Read: expertParallel},
		column{Name: "decode_ep", Read: expertParallel},
		column{Name: "prefill_ep"}, // a prefill replica spreads its experts as the others do
		column{Name: "logged_kv_tokens", Read: func(r *run, c table.Cell) { r.loggedKVTokens = count(c) }})
}

// setting returns a column that gives a setting. Its numbers are in the table's style.
func setting(columnName, name string) column {
	row, _ := model.LookupSetting(name)
	return column{Name: columnName, Read: func(r *run, c table.Cell) {
		text := c.Text()
		switch {
		case c.IsObject(), c.IsList():
			return
		case row.Kind == model.Count:
			text = strconv.Itoa(count(c))
		case row.Kind == model.Share:
			text = strconv.FormatFloat(amount(c), 'f', -1, 64)
		}
		c.Fail(r.Settings.Set(name, text))
	}}
}

func count(c table.Cell) int { return c.Int(0, math.MaxInt32) }

func amount(c table.Cell) float64 {
	x := c.Float()
	if x < 0 {
		c.Fail(errors.New("it cannot be negative"))
	}
	return x
}

func isOn(c table.Cell) bool {
	return slices.Contains([]string{"true", "yes", "on", "1"}, table.Fold(c.Text()))
}

// positive takes a measured figure. A benchmark writes 0 for one that it could not measure.
func positive(v float64) model.Optional[float64] {
	return model.Optional[float64]{Value: v, Known: v > 0}
}
