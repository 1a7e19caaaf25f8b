package parse

import (
	"bytes"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

// records is a server's format of JSON objects, among which there may be headers.
type records struct {
	is        func(line []byte) bool
	keys      objectKeys[entry]
	timeKey   string
	inclusive bool                          // a decode's context includes this step's token
	emit      func(e *entry, server string) // emitSums, or what stands in for it
}

func (f records) syntax() syntax {
	return syntax{starts: f.is, message: braceAt, sure: true, open: f.open}
}

func (f records) open(l *log) decoder {
	l.scanner.JSON = true
	e := &entry{log: l, timeKey: f.timeKey, inclusive: f.inclusive}
	return decoder{record: func(r *stream.Record) {
		header, ok := headerIn(r.Text)
		if ok {
			l.header(r, header)
		}
		e.eachObject(r, f.is, func() { f.keys.read(e, &e.json) }, func([]byte) {
			if e.isStep {
				f.emit(e, r.Origin.Container)
			}
		})
	}}
}

// hasAll returns the test for a line with every one of the keys.
func hasAll(keys ...string) func([]byte) bool {
	return func(line []byte) bool {
		return lo.EveryBy(keys, func(key string) bool { return stream.Has(line, key) })
	}
}

// Dynamo's forward-pass metrics, with or without the trace's envelope. They do not report draft tokens.

var isFPM = hasAll(`"scheduled_requests"`, `"wall_time"`)

func fpmRecords() records {
	keys := objectKeys[entry]{
		"capture_mode":        readCaptureMode,
		"observed_at_unix_ms": func(e *entry, j *stream.JSON) { e.stamp = stream.Stamp{Seconds: j.Float() / 1e3, Fine: true} },
		"worker_id":           func(e *entry, j *stream.JSON) { e.worker = j.Text() },
		"dp_rank":             readRank,
		"counter_id":          readNumber,
		"wall_time":           func(e *entry, j *stream.JSON) { e.setTime(j.Float()) },
		"scheduled_requests": func(e *entry, j *stream.JSON) {
			workloadKeys.read(e, j)
			e.scheduled, e.isStep = true, true
		},
		"queued_requests": func(e *entry, j *stream.JSON) { queueKeys.read(e, j) },
	}
	keys["event"] = func(e *entry, j *stream.JSON) { keys.read(e, j) }
	keys["fpm"] = keys["event"]
	return records{is: isFPM, keys: keys, timeKey: "wall_time", emit: (*entry).emitSums}
}

func readCaptureMode(e *entry, j *stream.JSON) {
	e.sparse = string(j.Text()) == "sampled"
	if e.sparse {
		e.log.warnOnce(e.Source.Line, "sampled trace", "the trace holds one step in every few seconds, so its totals are not the run's; set DYN_FPM_MODE=full")
	}
}

func readRank(e *entry, j *stream.JSON)   { e.rank = j.Count() }
func readNumber(e *entry, j *stream.JSON) { e.number = j.Count() }
func readMillis(e *entry, j *stream.JSON) { e.setTime(j.Float() / 1e3) }
func readQueued(e *entry, j *stream.JSON) { e.addQueued(j.Count()) }

func (e *entry) addQueued(n int) { e.Queue = model.Some(e.Queue.Value + min(n, maxTokens)) }

var queueKeys = objectKeys[entry]{"num_prefill_requests": readQueued, "num_decode_requests": readQueued}

// workloadKeys are the sums that Dynamo, SGLang and vLLM name alike.
var workloadKeys = objectKeys[entry]{
	"num_prefill_requests":  func(e *entry, j *stream.JSON) { e.totals.Prefills = j.Count() },
	"sum_prefill_tokens":    func(e *entry, j *stream.JSON) { e.totals.PrefillTokens = j.Count() },
	"sum_prefill_kv_tokens": func(e *entry, j *stream.JSON) { e.totals.PrefillContext = j.Count() },
	"num_decode_requests":   func(e *entry, j *stream.JSON) { e.totals.Decodes = j.Count() },
	"sum_decode_kv_tokens":  func(e *entry, j *stream.JSON) { e.totals.DecodeContext = j.Count() },
	"var_decode_kv_tokens":  func(e *entry, j *stream.JSON) { e.variance = j.Float() },
}

// sglangSyntax is Dynamo's, but that a decode's context includes the step's token. It is told by
// what Dynamo's records lack: an iteration_id, or an empty name for the worker.
func sglangSyntax() syntax {
	f := fpmRecords()
	f.inclusive = true
	s := f.syntax()
	s.only = func(line []byte) bool {
		unnamed := bytes.HasPrefix(stream.Space(stream.After(line, `"worker_id":`)), []byte(`""`))
		return stream.Has(line, `"iteration_id"`) || unnamed && !stream.Has(line, `"fpm"`)
	}
	return s
}

func isFPMHeader(line []byte) bool {
	likely := stream.Has(line, "ecode") && stream.Has(line, "equests") || stream.Has(line, "DECODE")
	return likely && line[0] != '{' && table.IsHeader(string(line), "sum_decode_kv_tokens", "num_decode_requests")
}

var fpmColumns = table.Columns[entry]{
	{Name: "num_prefill_requests", Need: true, Read: ownKeys["prefills"]},
	{Name: "sum_prefill_tokens", Need: true, Read: ownKeys["prefill_tokens"]},
	{Name: "sum_prefill_kv_tokens", Need: true, Read: ownKeys["prefill_context"]},
	{Name: "num_decode_requests", Need: true, Read: ownKeys["decodes"]},
	{Name: "sum_decode_kv_tokens", Need: true, Read: ownKeys["decode_context"]},
	{Name: "latency_ms", Also: "wall_time", Need: true, Read: func(e *entry, c table.Cell) {
		e.setTime(c.Float())
		if table.Fold(c.Key()) == "latencyms" {
			e.Seconds /= 1e3
		}
	}},
	{Name: "var_decode_kv_tokens", Read: func(e *entry, c table.Cell) { e.variance = c.Float() }},
	{Name: "worker_id", Read: func(e *entry, c table.Cell) { e.worker = []byte(c.Text()) }},
	{Name: "dp_rank", Read: ownKeys["engine"]},
	{Name: "counter_id", Read: ownKeys["step"]},
	{Name: "queued_prefill_requests", Read: ownKeys["queue"]},
	{Name: "queued_decode_requests", Read: ownKeys["queue"]},
	{Name: "workload_segment", Read: ownKeys["segment"]},
}

func openFPMTable(l *log) decoder {
	e := &entry{log: l}
	begin := func(*table.Row) { e.scheduled, e.sparse = true, true } // a table is often a selection of the steps
	d, header := e.eachRow(fpmColumns, begin, func() { e.emitSums("") })
	if header != nil {
		l.fail(0, fpmColumns.Check(header))
	}
	return d
}

var vllmRecords = records{
	is:      hasAll(`"iteration_index"`, `"num_ctx_requests"`),
	timeKey: "elapsed_ms, which needs CUDA and one API server",
	keys: objectKeys[entry]{
		"engine_idx":              readRank,
		"iteration_index":         func(e *entry, j *stream.JSON) { e.number, e.isStep = j.Count(), true },
		"num_ctx_requests":        workloadKeys["num_prefill_requests"],
		"num_ctx_tokens":          workloadKeys["sum_prefill_tokens"],
		"num_generation_requests": workloadKeys["num_decode_requests"],
		"num_generation_tokens":   func(e *entry, j *stream.JSON) { e.totals.DecodeTokens = j.Count() },
		"elapsed_ms":              readMillis,
		"is_dummy":                func(e *entry, j *stream.JSON) { e.idle = j.Bool() },
		"scheduled_workload":      func(e *entry, j *stream.JSON) { e.scheduled = workloadKeys.read(e, j) > 0 },
	},
	emit: func(e *entry, server string) {
		e.idle = e.idle || e.totals.Requests() == 0 // such a step has no workload
		e.emitSums(server)
	},
}

// forwardRecords reads each case of "vllm bench forward" as a step, in a segment of its name.
var forwardRecords = records{
	is:      hasAll(`"median_us"`, `"query_len"`),
	timeKey: "median_us",
	keys: objectKeys[entry]{
		"case":      func(e *entry, j *stream.JSON) { e.setSegment(j.Text()) },
		"median_us": func(e *entry, j *stream.JSON) { e.Seconds, e.timed = j.Float()/1e3/1e3, true },
		"requests":  readForwardRequests,
	},
	emit: (*entry).emitLists,
}

type forwardRequest struct {
	query, length, drafts int
	chunked               bool
}

var forwardKeys = objectKeys[forwardRequest]{
	"query_len":        func(r *forwardRequest, j *stream.JSON) { r.query = j.Count() },
	"kv_len":           func(r *forwardRequest, j *stream.JSON) { r.length = j.Count() },
	"num_draft_tokens": func(r *forwardRequest, j *stream.JSON) { r.drafts = j.Count() },
	"chunked":          func(r *forwardRequest, j *stream.JSON) { r.chunked = j.Bool() },
}

func readForwardRequests(e *entry, j *stream.JSON) {
	for range j.List() {
		var r forwardRequest
		forwardKeys.read(&r, j)
		e.isStep, e.hasContext, e.hasTokens = true, true, true
		e.context, e.tokens = append(e.context, r.length-r.query), append(e.tokens, r.query)
		e.decoding = append(e.decoding, r.length > r.query && r.query-1 == r.drafts && !r.chunked)
	}
}

// trtllmRecords have one clock. Their other timers hold waits for requests, and under
// the overlap scheduler belong to another batch.
var trtllmRecords = records{
	is:        hasAll(`"inflightBatchingStats"`),
	timeKey:   "gpuForwardTimeMS; with a release that lacks it, set print_iter_log: true and read the server's log",
	inclusive: true,
	keys: objectKeys[entry]{
		"iter":                  vllmRecords.keys["iteration_index"],
		"attentionDpRank":       readRank,
		"gpuForwardTimeMS":      readMillis,
		"inflightBatchingStats": func(e *entry, j *stream.JSON) { e.isStep = trtllmBatchKeys.read(e, j) > 0 || e.isStep },
		"specDecodingStats":     func(e *entry, j *stream.JSON) { trtllmBatchKeys.read(e, j) },
	},
	emit: (*entry).emitSums,
}

var trtllmBatchKeys = objectKeys[entry]{
	"numContextRequests":       workloadKeys["num_prefill_requests"],
	"numCtxTokens":             workloadKeys["sum_prefill_tokens"],
	"numCtxKvTokens":           func(e *entry, j *stream.JSON) { e.totals.PrefillContext, e.scheduled = j.Count(), true },
	"numGenRequests":           workloadKeys["num_decode_requests"],
	"numGenKvTokens":           workloadKeys["sum_decode_kv_tokens"],
	"numDraftTokens":           func(e *entry, j *stream.JSON) { e.drafts = min(j.Count(), maxTokens) },
	"numQueuedContextRequests": readQueued,
	"numQueuedGenRequests":     readQueued,
}
