package parse

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"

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
		s.spec, s.cache = model.Spec{}, loggedCache{} // a server's first words; they may hold secrets, so none is echoed
		s.readSettings(args, ':')
	} else if banner, ok := stream.After(line, keyBanner); ok && !r.Cut {
		s.readBanner(banner)
		ranks, _ := stream.CountAfter(banner, "decode_context_parallel_size=")
		if ranks > 1 {
			s.cache.spread = true
			l.warnOnce(r.Line, "context parallelism", "the server spreads each context over %d GPUs, which the built-in model "+
				"does not know of: it overstates attention's time and the KV memory; use an external model", ranks)
		}
		if l.run.Format != "" && l.run.Spec.Model != "" && !sameEngine(s.spec, l.run.Spec) {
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
			l.run.Restarted.NumGPUBlocks = int(min(l.sizePool(), maxTokens))
		}
	}
	if l.run.Format == "" && !s.header.Known {
		l.run.Spec = s.spec
	}
}

// sameEngine compares what the engine's banner says.
func sameEngine(a, b model.Spec) bool {
	return a.Model == b.Model && a.TP == b.TP && a.PP == b.PP && a.DP == b.DP && a.Eager == b.Eager && a.DType == b.DType &&
		a.WeightBits == b.WeightBits && (a.KVBits == "" || a.KVBits == b.KVBits || strings.HasSuffix(b.KVBits, "_ds_mla")) && // a later line may yet correct it
		a.SpeculativeTokens == b.SpeculativeTokens && a.ServerVersion == b.ServerVersion
}

// readBanner reads "0.25.1) with config: model='...', ...".
func (s *startup) readBanner(banner []byte) {
	config, ok := stream.After(banner, "with config: ")
	if !ok {
		return
	}
	major, rest, _ := stream.Count(banner)
	minor, _ := stream.CountAfter(rest, ".")
	s.version = 1000*min(major, 1000) + min(minor, 999)
	s.starts++
	s.readSettings(config, '=')
	version, _, ok := bytes.Cut(banner[:min(len(banner), 64)], []byte(")"))
	if ok {
		s.spec.ServerVersion = string(version)
	}
	s.spec.GraphTokens, _ = stream.CountAfter(config, "'max_cudagraph_capture_size': ")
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

func (s *startup) readSettings(settings []byte, separator byte) {
	for _, item := range splitPython(settings) {
		key, value, ok := bytes.Cut(item, []byte{separator})
		if ok && len(value) <= maxName {
			s.set(strings.Trim(string(key), ` '"`), strings.Trim(string(value), ` '"`))
		}
	}
}

func (s *startup) set(key, value string) {
	spec := &s.spec
	n, _ := strconv.Atoi(value) // 0 is "not stated"
	n = min(max(n, 0), maxTokens)
	if value == "None" || value == "auto" {
		value = ""
	}
	switch key {
	case "model":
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
