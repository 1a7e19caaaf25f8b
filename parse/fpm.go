package parse

import (
	"unique"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

func fpmFormat() format {
	return sumsFormat{
		Format: Format{
			Name:        "fpm",
			Description: "Dynamo's ForwardPassMetrics as JSON lines (--fpm-trace)",
			Detail:      model.DetailTotals,
			Clocks:      []string{"wall"},
		},
		is: isFPM, keys: fpmKeys(), timeKey: "wall_time",
	}.format()
}

func isFPM(line []byte) bool {
	return stream.Has(line, `"scheduled_requests"`) && stream.Has(line, `"wall_time"`)
}

// fpmKeys reads one record, with or without the trace's envelope. It does not report draft tokens.
func fpmKeys() objectKeys[sums] {
	keys := objectKeys[sums]{
		"capture_mode":        func(s *sums, j *stream.JSON) { s.sampled = string(j.Text()) == "sampled" },
		"observed_at_unix_ms": func(s *sums, j *stream.JSON) { s.stamp = stream.Stamp{Seconds: j.Float() / 1e3, Fine: true} },
		"worker_id":           func(s *sums, j *stream.JSON) { s.worker = j.Text() },
		"dp_rank":             func(s *sums, j *stream.JSON) { s.rank = j.Count() },
		"counter_id":          func(s *sums, j *stream.JSON) { s.number = j.Count() },
		"wall_time":           func(s *sums, j *stream.JSON) { s.seconds, s.isStep = model.Some(j.Float()), true },
		"scheduled_requests": func(s *sums, j *stream.JSON) {
			workloadKeys.read(s, j)
			s.scheduled, s.isStep = true, true
		},
		"queued_requests": func(s *sums, j *stream.JSON) {
			scheduled, variance := s.totals, s.variance
			s.totals = model.Totals{}
			s.queue.Known = workloadKeys.read(s, j) > 0
			s.queue.Value, s.totals, s.variance = min(s.totals.Prefills, maxTokens)+min(s.totals.Decodes, maxTokens), scheduled, variance
		},
	}
	keys["event"] = func(s *sums, j *stream.JSON) { keys.read(s, j) }
	keys["fpm"] = keys["event"]
	return keys
}

// workloadKeys are the sums that Dynamo, SGLang and vLLM name alike.
var workloadKeys = objectKeys[sums]{
	"num_prefill_requests":  func(s *sums, j *stream.JSON) { s.totals.Prefills = j.Count() },
	"sum_prefill_tokens":    func(s *sums, j *stream.JSON) { s.totals.PrefillTokens = j.Count() },
	"sum_prefill_kv_tokens": func(s *sums, j *stream.JSON) { s.totals.PrefillContext = j.Count() },
	"num_decode_requests":   func(s *sums, j *stream.JSON) { s.totals.Decodes = j.Count() },
	"sum_decode_kv_tokens":  func(s *sums, j *stream.JSON) { s.totals.DecodeContext = j.Count() },
	"var_decode_kv_tokens":  func(s *sums, j *stream.JSON) { s.variance = j.Float() },
}

// sglangFormat is the fpm format, but that a decode's context includes the step's token.
func sglangFormat() format {
	f := sumsFormat{
		Format: Format{
			Name:        "sglang-fpm",
			Description: "SGLang's forward-pass metrics, as JSON lines or msgpack",
			Detail:      model.DetailTotals,
			Clocks:      []string{deviceClock},
		},
		is: isFPM, keys: fpmKeys(), inclusive: true, timeKey: "wall_time",
	}.format()
	f.detects = isSGLang
	return f
}

// isSGLang goes by what Dynamo's records lack: an iteration_id, or an empty name for the worker.
func isSGLang(line []byte) bool {
	worker, _ := stream.After(line, `"worker_id":`)
	_, unnamed := stream.Cut(stream.Space(worker), `""`)
	return isFPM(line) && (stream.Has(line, `"iteration_id"`) || unnamed && !stream.Has(line, `"fpm"`))
}

func fpmCSVFormat() format {
	return format{
		Format: Format{
			Name:        "fpm-csv",
			Description: "Dynamo's ForwardPassMetrics as a table, one column a field",
			Detail:      model.DetailTotals,
			Clocks:      []string{"wall"},
		},
		starts: func(line []byte) bool {
			likely := stream.Has(line, "ecode") && stream.Has(line, "equests") || stream.Has(line, "DECODE")
			return likely && line[0] != '{' && table.IsHeader(string(line), "sum_decode_kv_tokens", "num_decode_requests")
		},
		sure: true,
		open: openFPMCSV,
	}
}

// An fpmRow is a row of the table. Its step has the line and the segment.
type fpmRow struct {
	sums
	step queued
}

var fpmColumns = table.Columns[fpmRow]{
	{Name: "num_prefill_requests", Need: true, Read: func(r *fpmRow, c table.Cell) { r.totals.Prefills = c.Count() }},
	{Name: "sum_prefill_tokens", Need: true, Read: func(r *fpmRow, c table.Cell) { r.totals.PrefillTokens = c.Count() }},
	{Name: "sum_prefill_kv_tokens", Need: true, Read: func(r *fpmRow, c table.Cell) { r.totals.PrefillContext = c.Count() }},
	{Name: "num_decode_requests", Need: true, Read: func(r *fpmRow, c table.Cell) { r.totals.Decodes = c.Count() }},
	{Name: "sum_decode_kv_tokens", Need: true, Read: func(r *fpmRow, c table.Cell) { r.totals.DecodeContext = c.Count() }},
	{Name: "latency_ms", Also: "wall_time", Need: true, Read: func(r *fpmRow, c table.Cell) {
		r.seconds = model.Some(c.Float())
		if table.Fold(c.Key()) == "latencyms" {
			r.seconds.Value /= 1e3
		}
	}},
	{Name: "var_decode_kv_tokens", Read: func(r *fpmRow, c table.Cell) { r.variance = c.Float() }},
	{Name: "worker_id", Read: func(r *fpmRow, c table.Cell) { r.worker = []byte(c.Text()) }},
	{Name: "dp_rank", Read: func(r *fpmRow, c table.Cell) { r.rank = c.Count() }},
	{Name: "counter_id", Read: func(r *fpmRow, c table.Cell) { r.number = c.Count() }},
	{Name: "queued_prefill_requests", Read: func(r *fpmRow, c table.Cell) { r.queue = model.Some(c.Count()) }},
	{Name: "queued_decode_requests", Read: func(r *fpmRow, c table.Cell) { r.queue = model.Some(r.queue.Value + c.Count()) }},
	{Name: "workload_segment", Read: func(r *fpmRow, c table.Cell) { r.step.Segment = unique.Make(c.Text()).Value() }},
}

func openFPMCSV(l *log) (decoder, error) {
	var r fpmRow
	begin := func(_ *table.Row, line int) *fpmRow {
		r.step.begin(line)
		r.sums = sums{number: -1, scheduled: true, sparse: true} // a table is often a selection of the steps
		return &r
	}
	d, _, err := tableDecoder(l, fpmColumns, begin, func(r *fpmRow) {
		r.step.Engine = l.engineNumber(r.step.Source.Line, string(r.worker), r.rank)
		l.emitSums(&r.step, &r.sums, "time")
	})
	return d, err
}
