package parse

import (
	"bytes"
	"cmp"
	"math/bits"
	"regexp"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// What the servers' first lines begin with.
const (
	keyArguments    = "non-default args: {"
	keyAllArguments = "args: Namespace(" // until 0.8
	keyBanner       = " LLM engine (v"
	keySGLang       = "server_args="
)

// startup is what a log has said outside its steps.
type startup struct {
	header model.Optional[header] // the first
	engine int                    // that the last header names

	server
	version            int  // of vLLM: 1000 times the major number, plus the minor
	starts             int  // engines that have started
	cutArgs, cutBanner bool // the line ends early, as when it was copied from a terminal
	wholeArgs          bool // so what they leave out has its default

	requests accessLines // since the last window
	clues    clues
}

// A server is what the start-up lines say, as of the latest start.
type server struct {
	spec  model.Spec
	cache loggedCache
	said  arguments // by vLLM's arguments and its banner

	tp, pp, workers int // that the processes' names show: each is one more than the highest rank
}

// other takes a record that is no part of a step. The start-up lines may hold secrets, so none is echoed.
func (l *log) other(r *stream.Record) {
	s, line, begun := &l.startup, r.Text, l.run.Format != ""
	cache := s.cache
	switch object, isHeader := headerIn(line); {
	case isHeader:
		l.header(r, object)
		return
	case stream.Has(line, keyArguments):
		l.readArguments(r.Line, stream.After(line, keyArguments))
	case stream.Has(line, keyAllArguments) && stream.Has(line, "tensor_parallel_size="):
		l.readArguments(r.Line, stream.After(line, keyAllArguments))
	case stream.Has(line, keyBanner):
		l.readBanner(r)
	case stream.Has(line, keySGLang+"ServerArgs("), stream.Has(line, keySGLang+"{"):
		s.readSGLang(stream.After(line, keySGLang))
	case !r.Cut:
		s.readNotice(line)
		if s.cache != cache && begun { // the server has restarted
			l.run.Restarted = new(s.spec)
			l.run.Restarted.NumGPUBlocks, l.run.Restarted.KVTokens = l.sizePool(), s.cache.tokens
		}
	}
	if begun {
		return
	}
	s.clues.note(line)
	s.requests.take(line)
	if !s.header.Known {
		s.readWorker(r)
		l.run.Spec = s.spec
	}
}

func (l *log) readArguments(line int, text []byte) {
	s := &l.startup
	args, closed := parseArguments(text)
	s.server, s.wholeArgs, s.cutArgs = server{}, closed, !closed
	s.set(args)
	if strings.Trim(args["cpu_offload_gb"], "0.") != "" {
		l.warnOnce(line, "offloading", "the server keeps weights in the host's memory, which the built-in model does not know of: it understates the steps' times")
	}
}

// A StartOnlyError is the error for a log that has no step, but does say what server it is of.
type StartOnlyError struct {
	error
	Spec model.Spec
}

func (e *StartOnlyError) Unwrap() error { return e.error }

func (l *log) startOnly(noSteps error) error {
	if l.run.Spec.Model == "" && !l.startup.cutArgs && l.startup.starts == 0 && l.startup.cache.tokens == 0 {
		return noSteps
	}
	l.resolve()
	return &StartOnlyError{noSteps, l.run.Spec}
}

// readWorker takes the size of a worker's weights, and its rank.
func (s *server) readWorker(r *stream.Record) {
	for marker, size := range map[string]*int{"TP": &s.tp, "PP": &s.pp, "rank=": &s.workers} {
		rank, ok := stream.CountAfter([]byte(r.Origin.Name), marker)
		if ok {
			*size = max(*size, min(rank, maxRequests)+1)
		}
	}
	size := max(gibibytes(r.Text, "Model loading took "), gibibytes(r.Text, "Loading model weights took "), // until 0.7
		gibibytes(stream.After(r.Text, "Load weight end."), "mem usage="))
	if size == 0 || r.Cut {
		return
	}
	s.spec.WeightBytes = max(s.spec.WeightBytes, int64(size))
	if strings.HasPrefix(r.Origin.Name, "EngineCore") || r.Origin.Name == "Worker" { // it has the one device
		s.workers = max(s.workers, 1)
	}
}

// lost reports whether the lines were cut off before they gave a key.
func (s *startup) lost(key string) bool {
	return (s.cutBanner || s.cutArgs && s.starts == 0) && !lo.HasKey(s.said, key) && !s.wholeArgs
}

// recoverLayout takes what the lines do not state of the parallelism from the workers' names.
func (s *startup) recoverLayout(spec *model.Spec) {
	lost := s.lost("tensor_parallel_size")
	if spec.PP == 0 && spec.WeightBytes > 0 && s.pp > 1 {
		spec.PP = s.pp
	}
	switch {
	case !lost && (spec.TP > 0 || spec.WeightBytes == 0):
	case s.tp > 1:
		spec.TP = 1 << bits.Len(uint(s.tp-1)) // the last ranks may have said nothing
	case s.tp == 0 && s.pp > 1:
		spec.TP = 1
	case s.tp == 0 && s.workers > 0:
		spec.TP = max(1, s.workers/max(1, spec.PP))
	case lost:
		spec.Lost = append(spec.Lost, "tp")
	}
}

// sameEngine compares what is known by the engine's banner.
func sameEngine(a, b model.Spec) bool {
	return a.Model == b.Model && a.TP == b.TP && a.PP == b.PP && a.DP == b.DP && a.Eager == b.Eager && a.DType == b.DType &&
		a.WeightBits == b.WeightBits && (a.KVBits == "" || a.KVBits == b.KVBits || strings.HasSuffix(b.KVBits, "_ds_mla")) && // a later line may yet correct it
		a.SpeculativeTokens == b.SpeculativeTokens && a.ServerVersion == b.ServerVersion &&
		a.TokenBudget == b.TokenBudget && a.MaxRequests == b.MaxRequests && a.MemoryShare == b.MemoryShare && a.EnablePrefixCaching == b.EnablePrefixCaching
}

var (
	bannerStart = regexp.MustCompile(` LLM engine \(v((\d{0,3})\.?(\d{0,3})[^)]{0,60})\).*?with config: `)
	openEnd     = regexp.MustCompile(`(^|, ?)\w*(=('[^']*)?)?$`) // before a value, or inside its quotes
	wholeEnd    = regexp.MustCompile(`=('[^']*'|None|True|False|auto)$`)
	noGraphs    = regexp.MustCompile(`cudagraph_mode['"]: ?(<CUDAGraphMode.NONE|0,)`)

	// compileRanges finds the end of the last range that vLLM compiles for, which is its token budget.
	compileRanges = regexp.MustCompile(`'compile_ranges_\w+': \[(?:\d+, )*(\d{1,8})\]`)
)

// readBanner reads "Initializing a V1 LLM engine (v0.25.1) with config: model='...', ...".
func (l *log) readBanner(r *stream.Record) {
	s, start := &l.startup, bannerStart.FindSubmatch(r.Text)
	if start == nil {
		return
	}
	config := bytes.Clone(stream.After(r.Text, "with config: "))
	s.version, s.starts = 1000*wholeNumber(string(start[2]))+wholeNumber(string(start[3])), s.starts+1
	// The banner goes from the model by the tokenizer and the dtype to the device, and far beyond.
	endsEarly := !stream.Has(config, "device_config=") && (s.cutArgs || stream.Has(config, "tokenizer=") || !stream.Has(config, "dtype="))
	s.cutBanner = r.Cut || endsEarly || openEnd.Match(config)
	if !s.cutBanner || wholeEnd.Match(config) {
		config = append(config, ')')
	}
	args, _ := parseArguments(config)
	s.set(args)
	s.spec.ServerVersion, s.cache.tokens = string(start[1]), 0
	if noGraphs.Match(config) {
		s.spec.Eager = model.Some(true)
	}
	s.spec.GraphTokens, _ = stream.CountAfter(config, "'max_cudagraph_capture_size': ")
	ranges := compileRanges.FindSubmatch(config)
	if ranges != nil && s.spec.TokenBudget == 0 && s.spec.SpeculativeTokens.Value == 0 { // some releases add room for drafts
		s.spec.TokenBudget = wholeNumber(string(ranges[1]))
	}
	if ranks := wholeNumber(args["decode_context_parallel_size"]); ranks > 1 {
		s.cache.spread = true
		l.warnOnce(r.Line, "context parallelism", "the server spreads each context over %d GPUs, which the built-in model "+
			"does not know of: it overstates attention's time; use an external model", ranks)
	}
	if l.run.Format == "" {
		return
	}
	l.run.Restarted = new(s.spec)
	if l.run.Spec.Model != "" && !s.cutBanner && !sameEngine(s.spec, l.run.Spec) {
		l.warnDeployment(r.Line)
	}
}

// The lines in which a checkpoint or an attention backend corrects the KV type.
var (
	kvFormatNotice = regexp.MustCompile(`Using (?:DeepSeek's )?(\w+_ds_mla) KV cache format`)
	kvFP8Notice    = regexp.MustCompile(`FlashInfer resolved query dtypes:.* kv_cache_dtype=torch\.float8|Using KV cache scaling factor 1\.0 for fp8|KV Cache is allocated\. dtype: torch\.float8`)
)

func (s *server) readNotice(line []byte) {
	for key, to := range map[string]*int{
		"Chunked prefill is enabled with max_num_batched_tokens=": &s.spec.TokenBudget,
		"Setting attention block size to ":                        &s.spec.BlockSize,
		"max_total_num_tokens=":                                   &s.spec.KVTokens, // SGLang's
	} {
		n, _ := stream.CountAfter(line, key)
		*to = cmp.Or(min(n, maxTokens), *to)
	}
	s.cache.read(line, cmp.Or(s.spec.BlockSize, 16))
	s.spec.MaxModelLen = cmp.Or(s.spec.MaxModelLen, s.cache.length)
	switch {
	case stream.Has(line, "Asynchronous scheduling is enabled"): // later releases print neither line, so silence says nothing
		s.spec.Scheduling = "async"
	case stream.Has(line, "Asynchronous scheduling is disabled"):
		s.spec.Scheduling = "sync"
	case !stream.Has(line, "ache"):
	case kvFormatNotice.Match(line):
		s.spec.KVBits = string(kvFormatNotice.FindSubmatch(line)[1])
	case s.spec.KVBits == "" && kvFP8Notice.Match(line):
		s.spec.KVBits = "fp8"
	}
}

// vllmSettings has our setting for each of vLLM's arguments that is just one.
var vllmSettings = map[string]string{
	"quantization": "weight-bits", "kv_cache_dtype": "kv-bits", "tensor_parallel_size": "tp", "pipeline_parallel_size": "pp",
	"max_num_batched_tokens": "max-num-batched-tokens", "max_num_seqs": "max-num-seqs", "max_model_len": "max-model-len", "max_seq_len": "max-model-len",
	"block_size": "block-size", "gpu_memory_utilization": "gpu-memory-utilization", "enable_prefix_caching": "enable-prefix-caching",
	"all2all_backend": "all2all-backend", "enforce_eager": "eager", "enable_expert_parallel": "expert-parallel",
}

func (s *server) set(args arguments) {
	spec := &s.spec
	s.said = lo.Assign(s.said, lo.PickByKeys(args, lo.Keys(vllmSettings)))
	spec.Model = cmp.Or(modelName(cmp.Or(args["model_tag"], args["model"])), spec.Model)
	for key, value := range args {
		switch key {
		case "dtype":
			spec.DType = strings.TrimPrefix(value, "torch.")
		case "data_parallel_size":
			spec.DP = max(spec.DP, args.count(key)) // each engine of a dense model calls itself the only one
		case "num_gpu_blocks_override":
			spec.NumGPUBlocks = args.count(key)
		case "async_scheduling":
			spec.Scheduling = map[string]string{"True": "async", "False": "sync"}[value]
		case "speculative_config":
			s.readSpeculation(value)
		default:
			_ = spec.Set(vllmSettings[key], value) // what is no value of a setting leaves it unstated
		}
	}
}

// readSpeculation reads "SpeculativeConfig(method='eagle3', ...)", or the dictionary of vLLM's arguments.
func (s *server) readSpeculation(config string) {
	spec := &s.spec
	if config == "" {
		spec.SpeculativeTokens, spec.SpeculativeMethod, spec.DraftModel = model.Optional[int]{}, "", ""
	}
	args, _ := parseArguments([]byte(config[strings.IndexAny(config, "({")+1:]))
	spec.SpeculativeMethod, spec.DraftModel = cmp.Or(args["method"], spec.SpeculativeMethod), cmp.Or(modelName(args["model"]), spec.DraftModel)
	if drafts := cmp.Or(args.count("num_spec_tokens"), args.count("num_speculative_tokens")); drafts > 0 {
		spec.SpeculativeTokens = model.Some(min(drafts, maxRequests))
	}
	if spec.DraftModel == spec.Model || spec.DraftModel == spec.SpeculativeMethod { // MTP's head, or n-grams
		spec.DraftModel = ""
	}
}

// readSGLang reads "ServerArgs(model_path='...', ...)", or the dictionary that later releases print.
func (s *startup) readSGLang(text []byte) {
	args, closed := parseArguments(text[bytes.IndexAny(text, "({")+1:])
	s.server = server{spec: SGLangSpec(func(name string) string { return args[name] })}
	for _, key := range []string{"tp_size", "quantization", "kv_cache_dtype"} {
		if !closed && !lo.HasKey(args, key) {
			s.spec.Lost = append(s.spec.Lost, sglangSettings[key])
		}
	}
}

// sglangSettings is vllmSettings for SGLang.
var sglangSettings = map[string]string{
	"quantization": "weight-bits", "kv_cache_dtype": "kv-bits", "dtype": "dtype", "tp_size": "tp", "pp_size": "pp", "disable_cuda_graph": "eager",
	"chunked_prefill_size": "max-num-batched-tokens", "max_running_requests": "max-num-seqs", "context_length": "max-model-len",
}

// SGLangSpec returns SGLang's server_args in vLLM's terms. arg returns the text of one, or "" if it has no value.
func SGLangSpec(arg func(name string) string) model.Spec {
	spec := model.Spec{Server: "sglang", Model: modelName(arg("model_path"))}
	for key, name := range sglangSettings {
		_ = spec.Set(name, arg(key)) // what is no value of a setting leaves it unstated
	}
	count := func(name string) int { return min(wholeNumber(arg(name)), maxRequests) }
	isOn := func(name string) bool { return strings.EqualFold(arg(name), "true") }
	if engines := count("dp_size"); engines > 1 && isOn("enable_dp_attention") { // tp_size then counts the devices of all engines
		spec.TP, spec.DP = max(spec.TP/engines, 1), engines
	} else if engines > 1 {
		spec.Replicas = engines
	}
	spec.ExpertParallel = model.Optional[bool]{Value: count("ep_size") > 1, Known: count("ep_size") > 1}
	if arg("disable_radix_cache") != "" {
		spec.EnablePrefixCaching = model.Some(!isOn("disable_radix_cache"))
	}
	spec.Scheduling = map[string]string{"true": "sync", "false": "async"}[strings.ToLower(arg("disable_overlap_schedule"))]
	if method := strings.ToLower(arg("speculative_algorithm")); method != "" {
		spec.SpeculativeMethod = cmp.Or(map[string]string{"nextn": "mtp", "standalone": "draft_model"}[method], method)
		spec.SpeculativeTokens = model.Some(max(count("speculative_num_draft_tokens")-1, 1)) // it counts the verified token too
	}
	if spec.SpeculativeMethod == "draft_model" {
		spec.DraftModel = modelName(arg("speculative_draft_model_path"))
	}
	return spec
}

// modelName turns a path in a Hugging Face cache, which holds on the server alone, into the model's id.
func modelName(path string) string {
	for part := range strings.SplitSeq(path, "/") {
		id, ok := strings.CutPrefix(part, "models--")
		if ok {
			return strings.Replace(id, "--", "/", 1)
		}
	}
	return path
}

// arguments are Python's, by name and without their quotes. None and auto are empty.
type arguments map[string]string

func (a arguments) count(name string) int { return min(wholeNumber(a[name]), maxTokens) }

func wholeNumber(digits string) int {
	n, _ := strconv.Atoi(digits) // 0 for anything else
	return max(n, 0)
}

// parseArguments reads printed arguments or a dictionary's items, up to the bracket that closes them. Without one
// they are cut, and lose the last. It splits them outside brackets and quotes, since a nested value has a "model" of its own.
func parseArguments(b []byte) (args arguments, closed bool) {
	var quote byte
	args = arguments{}
	for i, start, depth := 0, 0, 0; i < len(b) && !closed; i++ {
		switch c := b[i]; {
		case quote != 0 && c == '\\':
			i++
		case quote != 0 && c != quote:
		case c == '\'' || c == '"':
			quote ^= c
		case c == '(' || c == '[' || c == '{':
			depth++
		case depth > 0 && (c == ')' || c == ']' || c == '}'):
			depth--
		case depth == 0 && (c == ',' || c == ')' || c == ']' || c == '}'):
			args.add(string(b[start:i]))
			start, closed = i+1, c != ','
		}
	}
	return args, closed
}

func (a arguments) add(item string) {
	const most = 1024
	at := strings.IndexAny(item, "=:")
	value := strings.Trim(item[at+1:], ` '"`)
	if value == "None" || value == "auto" {
		value = ""
	}
	if at >= 0 && len(a) < most && len(value) <= maxName {
		a[strings.Trim(item[:at], ` '"`)] = value
	}
}
