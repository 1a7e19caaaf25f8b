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

	"stepcheck/model"
	"stepcheck/parse/table"
)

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
		{Name: "logged_kv_tokens", Read: func(r *run, c table.Cell) { r.loggedKVTokens = count(c) }},
		{Name: "engine_version", Read: func(r *run, c table.Cell) { r.version = release.FindString(c.Text()) }},
		{Name: "async_scheduling", Read: func(r *run, c table.Cell) { r.setScheduling(isOn(c)) }},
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

// setting returns a column that gives a setting. Its numbers are in the table's style, and a count of 0 states nothing.
func setting(columnName, name string) column {
	row, _ := model.LookupSetting(name)
	return column{Name: columnName, Read: func(r *run, c table.Cell) {
		text := c.Text()
		switch {
		case c.IsObject(), c.IsList(), isUnstated(c), row.Kind == model.Count && count(c) == 0, name == "speculative" && isOff(c):
			return
		case name == "device" && slices.Contains([]string{"cuda", "rocm", "gpu"}, strings.ToLower(text)): // PyTorch's word for any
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

func readExpertParallel(r *run, c table.Cell) {
	if c.Text() != "1" && isOn(c) || !isOff(c) && count(c) > 1 {
		r.Settings.ExpertParallel = model.Some(true)
	}
}

func (r *run) setScheduling(async bool) {
	r.Settings.Scheduling = "sync"
	if async {
		r.Settings.Scheduling = "async"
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

// serverColumns are the settings in the server_info of SGLang's bench_serving, in vLLM's terms.
var serverColumns = table.Columns[run]{
	setting("model_path", "model"), setting("tp_size", "tp"), setting("pp_size", "pp"), setting("dtype", "dtype"),
	setting("quantization", "weight-bits"), setting("kv_cache_dtype", "kv-bits"), setting("context_length", "max-model-len"),
	setting("max_running_requests", "max-num-seqs"), setting("disable_cuda_graph", "eager"),
	{Name: "ep_size", Read: readExpertParallel},
	{Name: "dp_size", Read: func(r *run, c table.Cell) {
		s, n := &r.Settings, max(count(c), 1)
		if isOn(c.Row().Cell("enable_dp_attention")) { // tp_size then counts the devices of all engines
			s.TP, s.DP = max(s.TP/n, 1), n
		} else if n > 1 {
			s.Replicas = n
		}
	}},
	{Name: "chunked_prefill_size", Read: func(r *run, c table.Cell) { r.Settings.TokenBudget = max(0, c.Int(-1, math.MaxInt32)) }},
	{Name: "max_total_num_tokens", Read: func(r *run, c table.Cell) { r.loggedKVTokens = count(c) }},
	{Name: "disable_overlap_schedule", Read: func(r *run, c table.Cell) { r.setScheduling(!isOn(c)) }},
	{Name: "disable_radix_cache", Read: func(r *run, c table.Cell) { r.Settings.EnablePrefixCaching = model.Some(!isOn(c)) }},
	{Name: "speculative_algorithm", Read: func(r *run, c table.Cell) {
		s, method := &r.Settings, strings.ToLower(c.Text())
		s.SpeculativeMethod = cmp.Or(map[string]string{"nextn": "mtp", "standalone": "draft_model"}[method], method)
		s.SpeculativeTokens = model.Some(max(count(c.Row().Cell("speculative_num_draft_tokens"))-1, 1)) // it counts the verified token too
		if method == "standalone" {
			s.DraftModel = c.Row().Cell("speculative_draft_model_path").Text()
		}
	}},
	{Name: "disaggregation_mode", Also: "prefill decode", Read: func(_ *run, c table.Cell) { refuse(c, !isOff(c), "SGLang's separate prefill") }},
	{Name: "enable_lora", Read: func(_ *run, c table.Cell) { refuse(c, isOn(c), "LoRA") }},
	{Name: "cpu_offload_gb", Read: func(_ *run, c table.Cell) { refuse(c, !isOff(c), "offloading") }},
}

func readServerInfo(r *run, c table.Cell) {
	r.Settings.Server = "sglang"
	if c.IsObject() {
		c.Fail(serverColumns.Read(c.Object().Unwrap("server_args"), r))
	}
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
