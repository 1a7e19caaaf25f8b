package parse

import (
	"bytes"
	"cmp"
	"math/bits"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// What vLLM's first lines begin with.
const (
	keyArguments = "non-default args: {"
	keyBanner    = " LLM engine (v"
)

// startup is what a log has said outside its steps.
type startup struct {
	header model.Optional[header] // the first
	engine int                    // that the last header names

	spec    model.Spec // from vLLM's start-up lines, as of its latest start
	version int        // of vLLM: 1000 times the major number, plus the minor
	cache   loggedCache
	starts  int // engines that have started

	requests int // that the web server has logged since the last window

	said               []string // the keys that the arguments and the banner have given
	cutArgs, cutBanner bool     // the line ends early, as when it was copied from a terminal
	wholeArgs          bool     // so what they leave out has its default
	workers            workers

	clues clues
}

// other takes a record that is no part of a step.
func (l *log) other(r *stream.Record) {
	s, line := &l.startup, r.Text
	object, ok := headerIn(line)
	if ok {
		l.header(r, object)
		return
	}
	if l.run.Format == "" {
		s.clues.note(r)
		if isRequest(line) {
			s.requests++
		}
	}
	args, ok := stream.After(line, keyArguments)
	if ok {
		s.spec, s.cache, s.said, s.workers = model.Spec{}, loggedCache{}, nil, workers{} // a server's first words; they may hold secrets, so none is echoed
		s.wholeArgs = s.readSettings(args, ':')
		s.cutArgs = !s.wholeArgs
	} else if banner, ok := stream.After(line, keyBanner); ok {
		s.readBanner(banner, r.Cut)
		ranks, _ := stream.CountAfter(banner, "decode_context_parallel_size=")
		if ranks > 1 {
			s.cache.spread = true
			l.warnOnce(r.Line, "context parallelism", "the server spreads each context over %d GPUs, which the built-in model "+
				"does not know of: it overstates attention's time; use an external model", ranks)
		}
		if l.run.Format != "" && l.run.Spec.Model != "" && !s.cutBanner && !sameEngine(s.spec, l.run.Spec) {
			l.warnDeployment(r.Line)
		}
		if l.run.Format != "" {
			l.run.Restarted = new(s.spec)
		}
	} else if !r.Cut {
		cache := s.cache
		s.readNotice(line)
		if s.cache != cache && l.run.Format != "" { // the server has restarted
			l.run.Restarted = new(s.spec)
			l.run.Restarted.NumGPUBlocks, l.run.Restarted.KVTokens = int(min(l.sizePool(), maxTokens)), s.cache.tokens
		}
	}
	if l.run.Format == "" && !s.header.Known {
		s.readWorker(r)
		l.run.Spec = s.spec
	}
}

// A StartOnlyError is the error for a log that has no step, but does say what server it is of.
type StartOnlyError struct {
	error
	Spec model.Spec
}

func (e *StartOnlyError) Unwrap() error { return e.error }

func (l *log) startOnly(noSteps error) error {
	if l.run.Spec.Model == "" {
		return noSteps
	}
	l.resolve()
	return &StartOnlyError{noSteps, l.run.Spec}
}

// workers is what a log shows of an engine's processes, where no line states their number.
type workers struct {
	tp, pp, all int // each one more than the highest rank
}

// readWorker takes the size of a worker's weights, and its rank.
func (s *startup) readWorker(r *stream.Record) {
	w, name := &s.workers, []byte(r.Origin.Name)
	for marker, size := range map[string]*int{"TP": &w.tp, "PP": &w.pp, "rank=": &w.all} {
		rank, ok := stream.CountAfter(name, marker)
		if ok {
			*size = max(*size, min(rank, maxRequests)+1)
		}
	}
	size, ok := stream.After(r.Text, "Model loading took ")
	if !ok {
		size, ok = stream.After(r.Text, "Loading model weights took ") // until 0.7
	}
	if !ok || r.Cut {
		return
	}
	s.spec.WeightBytes = max(s.spec.WeightBytes, int64(gibibytes(size)))
	if strings.HasPrefix(r.Origin.Name, "EngineCore") || r.Origin.Name == "Worker" { // it has the one device
		w.all = max(w.all, 1)
	}
}

// lost reports whether the lines were cut off before they gave a key.
func (s *startup) lost(key string) bool {
	return (s.cutBanner || s.cutArgs && s.starts == 0) && !slices.Contains(s.said, key) && !s.wholeArgs
}

// recoverLayout takes what the lines do not state of the parallelism from the workers' names.
func (l *log) recoverLayout() {
	s, spec := &l.startup, &l.run.Spec
	lost := s.lost("tensor_parallel_size")
	if spec.PP == 0 && spec.WeightBytes > 0 && s.workers.pp > 1 {
		spec.PP = s.workers.pp
	}
	if !lost && (spec.TP > 0 || spec.WeightBytes == 0) {
		return
	}
	switch w := s.workers; {
	case w.tp > 1:
		spec.TP = 1 << bits.Len(uint(w.tp-1)) // the last ranks may have said nothing
	case w.tp == 0 && w.pp > 1:
		spec.TP = 1
	case w.tp == 0 && w.all > 0:
		spec.TP = max(1, w.all/max(1, spec.PP))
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

// readBanner reads "0.25.1) with config: model='...', ...".
func (s *startup) readBanner(banner []byte, cut bool) {
	config, ok := stream.After(banner, "with config: ")
	if !ok {
		return
	}
	major, rest, _ := stream.Count(banner)
	minor, _ := stream.CountAfter(rest, ".")
	s.version = 1000*min(major, 1000) + min(minor, 999)
	s.starts++
	// vLLM's banner goes from the model by the tokenizer and the dtype to the device, and far beyond.
	last := lo.LastOrEmpty(splitPython(config))
	endsEarly := !stream.Has(config, "device_config=") && (s.cutArgs || stream.Has(config, "tokenizer=") || !stream.Has(config, "dtype="))
	s.cutBanner = cut || endsEarly || isOpen(last)
	if s.cutBanner && !wholeValue.Match(last) {
		config = config[:len(config)-len(last)]
	}
	s.readSettings(config, '=')
	version, _, ok := bytes.Cut(banner[:min(len(banner), 64)], []byte(")"))
	if ok {
		s.spec.ServerVersion = string(version)
	}
	s.spec.GraphTokens, _ = stream.CountAfter(config, "'max_cudagraph_capture_size': ")
	ranges := compileRanges.FindSubmatch(config)
	if ranges != nil && s.spec.TokenBudget == 0 && s.spec.SpeculativeTokens.Value == 0 { // some releases add room for drafts
		s.set("max_num_batched_tokens", string(ranges[1]))
	}
}

// compileRanges finds the end of the last range that vLLM compiles for, which is its token budget.
var compileRanges = regexp.MustCompile(`'compile_ranges_\w+': \[(?:\d+, )*(\d+)\]`)

var wholeValue = regexp.MustCompile(`=('.*'|None|True|False|auto)$`)

// isOpen reports whether a setting ends before its value, or inside a quote.
func isOpen(item []byte) bool {
	_, value, _ := bytes.Cut(item, []byte("="))
	return len(value) == 0 || value[0] == '\'' && bytes.Count(value, []byte("'")) == 1
}

func (s *startup) readNotice(line []byte) {
	n, ok := stream.CountAfter(line, "Chunked prefill is enabled with max_num_batched_tokens=")
	if ok {
		s.spec.TokenBudget = n
	}
	n, ok = stream.CountAfter(line, "Setting attention block size to ")
	if ok {
		s.spec.BlockSize, s.cache.hybrid = min(n, maxTokens), s.cache.hybrid || stream.Has(line, "mamba")
	}
	s.cache.read(line)
	s.spec.MaxModelLen = cmp.Or(s.spec.MaxModelLen, s.cache.length)
	s.readKVType(line)
	// Later releases print neither line, so silence says nothing.
	if stream.Has(line, "Asynchronous scheduling is enabled") {
		s.spec.Scheduling = "async"
	} else if stream.Has(line, "Asynchronous scheduling is disabled") {
		s.spec.Scheduling = "sync"
	}
}

var (
	kvFormatNotice = regexp.MustCompile(`Using (?:DeepSeek's )?(\w+_ds_mla) KV cache format`)
	kvFP8Notice    = regexp.MustCompile(`FlashInfer resolved query dtypes:.* kv_cache_dtype=torch\.float8|Using KV cache scaling factor 1\.0 for fp8`)
)

// readKVType takes the lines in which a checkpoint or an attention backend corrects the banner's KV type.
func (s *startup) readKVType(line []byte) {
	if !stream.Has(line, "cache") {
		return
	}
	name := kvFormatNotice.FindSubmatch(line)
	if name != nil {
		s.spec.KVBits = string(name[1])
	} else if s.spec.KVBits == "" && kvFP8Notice.Match(line) {
		s.spec.KVBits = "fp8"
	}
}

// readSpeculation reads "SpeculativeConfig(method='eagle3', ...)", or the dictionary of vLLM's arguments.
func (s *startup) readSpeculation(config string) {
	spec := &s.spec
	if config == "" {
		spec.SpeculativeTokens, spec.SpeculativeMethod, spec.DraftModel = model.Optional[int]{}, "", ""
	}
	for _, item := range splitPython([]byte(config[strings.IndexAny(config, "({")+1:])) {
		at := bytes.IndexAny(item, "=:")
		value := strings.Trim(string(item[at+1:]), ` '"`)
		if at < 0 || value == "None" {
			continue
		}
		switch strings.Trim(string(item[:at]), ` '"`) {
		case "method":
			spec.SpeculativeMethod = value
		case "model":
			spec.DraftModel = modelName(value)
		case "num_spec_tokens", "num_speculative_tokens":
			n, _, _ := stream.Count([]byte(value))
			spec.SpeculativeTokens = model.Some(min(n, maxRequests))
		}
	}
	if spec.DraftModel == spec.Model || spec.DraftModel == spec.SpeculativeMethod { // MTP's head, or n-grams
		spec.DraftModel = ""
	}
}

// readSettings reports whether a bracket closes the list. A dictionary that has none is cut, and loses its last item.
func (s *startup) readSettings(settings []byte, separator byte) (closed bool) {
	items := splitPython(settings)
	closed = lo.SumBy(items, func(item []byte) int { return len(item) + 1 }) <= len(settings)
	if !closed && separator == ':' {
		items = items[:len(items)-1]
	}
	for _, item := range items {
		key, value, ok := bytes.Cut(item, []byte{separator})
		if ok && len(value) <= maxName {
			s.set(strings.Trim(string(key), ` '"`), strings.Trim(string(value), ` '"`))
		}
	}
	return closed
}

func (s *startup) set(key, value string) {
	spec := &s.spec
	n, _ := strconv.Atoi(value) // 0 is "not stated"
	n = min(max(n, 0), maxTokens)
	if value == "None" || value == "auto" {
		value = ""
	}
	switch key {
	case "model", "model_tag":
		spec.Model = modelName(value)
	case "dtype":
		spec.DType = strings.TrimPrefix(value, "torch.")
	case "quantization":
		spec.WeightBits = value
	case "kv_cache_dtype":
		spec.KVBits = value
	case "tensor_parallel_size":
		spec.TP = n
	case "pipeline_parallel_size":
		spec.PP = n
	case "data_parallel_size":
		spec.DP = max(spec.DP, n) // each engine of a dense model calls itself the only one
	case "max_num_batched_tokens":
		spec.TokenBudget = n
	case "max_num_seqs":
		spec.MaxRequests = n
	case "max_model_len", "max_seq_len":
		spec.MaxModelLen = n
	case "block_size":
		spec.BlockSize = n
	case "num_gpu_blocks_override":
		spec.NumGPUBlocks = n
	case "gpu_memory_utilization":
		share, err := strconv.ParseFloat(value, 64)
		if err == nil && share > 0 && share <= 1 {
			spec.MemoryShare = share
		}
	case "enable_prefix_caching":
		spec.EnablePrefixCaching = model.Optional[bool]{Value: value == "True", Known: value != ""}
	case "all2all_backend":
		spec.AllToAll = value
	case "enforce_eager":
		spec.Eager = model.Some(value == "True")
	case "enable_expert_parallel":
		spec.ExpertParallel = model.Some(value == "True")
	case "speculative_config":
		s.readSpeculation(value)
	case "async_scheduling":
		spec.Scheduling = map[string]string{"True": "async", "False": "sync"}[value]
	default:
		return
	}
	if !slices.Contains(s.said, key) {
		s.said = append(s.said, key)
	}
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

// splitPython splits Python's printed arguments or dictionary items at the commas outside
// brackets and quotes, since a nested value has a "model" of its own.
func splitPython(b []byte) (items [][]byte) {
	const most = 1024
	var quote byte
	start, depth := 0, 0
	for i := 0; i < len(b) && len(items) < most; i++ {
		switch c := b[i]; {
		case quote != 0 && c == '\\':
			i++
		case quote != 0:
			if c == quote {
				quote = 0
			}
		case c == '\'' || c == '"':
			quote = c
		case c == '(' || c == '[' || c == '{':
			depth++
		case c == ')' || c == ']' || c == '}':
			depth--
			if depth < 0 {
				return append(items, b[start:i])
			}
		case c == ',' && depth == 0:
			items, start = append(items, b[start:i]), i+1
		}
	}
	return append(items, b[start:])
}
