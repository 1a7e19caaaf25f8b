package parse

import (
	"strings"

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
		is: isFPM, read: readFPM, timeKey: "wall_time",
	}.format()
}

func isFPM(line []byte) bool {
	return stream.Has(line, `"scheduled_requests"`) && stream.Has(line, `"wall_time"`)
}

// readFPM reads one record, with or without the trace's envelope.
func readFPM(s *sums, j *stream.JSON) {
	for key := range fieldsOf(j) {
		switch string(key) {
		case "event", "fpm":
			readFPM(s, j)
		case "capture_mode":
			s.sampled = string(j.Text()) == "sampled"
		case "observed_at_unix_ms":
			s.stamp = stream.Stamp{Seconds: j.Float() / 1e3, Fine: true}
		case "worker_id":
			s.worker = j.Text()
		case "dp_rank":
			s.rank = j.Count()
		case "counter_id":
			s.number = j.Count()
		case "wall_time":
			s.seconds, s.isStep = model.Some(j.Float()), true
		case "scheduled_requests":
			s.scheduled, s.isStep = true, true
			readWorkload(s, j)
			s.totals.DecodeTokens = s.totals.Decodes // draft tokens are not reported
		case "queued_requests":
			var queued sums
			fields := readWorkload(&queued, j)
			s.queue = model.Optional[int]{Value: min(queued.totals.Prefills, maxTokens) + min(queued.totals.Decodes, maxTokens), Known: fields > 0}
		default:
			j.Skip()
		}
	}
}

// readWorkload reads the sums that Dynamo, SGLang and vLLM name alike, and returns how many there were.
func readWorkload(s *sums, j *stream.JSON) (fields int) {
	t := &s.totals
	for key := range j.Object() {
		fields++
		switch string(key) {
		case "num_prefill_requests":
			t.Prefills = j.Count()
		case "sum_prefill_tokens":
			t.PrefillTokens = j.Count()
		case "sum_prefill_kv_tokens":
			t.PrefillContext = j.Count()
		case "num_decode_requests":
			t.Decodes = j.Count()
		case "sum_decode_kv_tokens":
			t.DecodeContext = j.Count()
		case "var_decode_kv_tokens":
			if !j.Null() {
				s.variance = j.Float()
			}
		default:
			fields--
			j.Skip()
		}
	}
	return fields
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
		is: isFPM, timeKey: "wall_time",
		read: func(s *sums, j *stream.JSON) {
			s.inclusive = true
			readFPM(s, j)
		},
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

type fpmCSV struct {
	cells
	engines *servers
	step    queued

	// Columns.
	prefills, prefillTokens, prefillContext, decodes, decodeContext int
	time, worker, rank, queuedPrefills, queuedDecodes, segment      int
	number, variance                                                int

	perSecond float64 // the time's unit
	label     string  // the last segment
}

func openFPMCSV(l *log) (decoder, error) {
	t, err := l.openTable("sum_decode_kv_tokens", "num_decode_requests")
	if err != nil {
		return decoder{}, err
	}
	f := &fpmCSV{cells: cells{table: t}, engines: newServers(l), perSecond: 1e3}
	f.prefills, f.prefillTokens = f.required("num_prefill_requests"), f.required("sum_prefill_tokens")
	f.prefillContext = f.required("sum_prefill_kv_tokens")
	f.decodes, f.decodeContext = f.required("num_decode_requests"), f.required("sum_decode_kv_tokens")
	f.time = f.optional("latency_ms")
	if f.time < 0 {
		f.time, f.perSecond = f.required("latency_ms", "wall_time"), 1
	}
	f.worker, f.rank = f.optional("worker_id"), f.optional("dp_rank")
	f.queuedPrefills, f.queuedDecodes = f.optional("queued_prefill_requests"), f.optional("queued_decode_requests")
	f.segment, f.number, f.variance = f.optional("workload_segment"), f.optional("counter_id"), f.optional("var_decode_kv_tokens")
	return decoder{row: (&rowDecoder{row: f.row, log: l, table: t, columns: f.columns, fixedPoint: true}).decode}, f.err
}

func (f *fpmCSV) row() error {
	f.err = nil
	totals := model.Totals{
		Prefills: f.count(f.prefills), PrefillTokens: f.count(f.prefillTokens), PrefillContext: f.count(f.prefillContext),
		Decodes: f.count(f.decodes), DecodeContext: f.count(f.decodeContext),
	}
	totals.DecodeTokens = totals.Decodes
	step := &f.step
	step.begin(f.table.Line())
	step.Seconds = f.float(f.time) / f.perSecond
	if f.has(f.queuedPrefills) {
		step.Queue = model.Some(f.count(f.queuedPrefills))
		if f.has(f.queuedDecodes) {
			step.Queue.Value += f.count(f.queuedDecodes)
		}
	}
	label := f.table.Text(f.segment)
	if label != f.label {
		f.label = strings.Clone(label)
	}
	step.Segment = f.label
	rank, number, variance := 0, -1, 0.0
	if f.has(f.rank) {
		rank = f.count(f.rank)
	}
	if f.has(f.number) {
		number = f.count(f.number)
	}
	if f.has(f.variance) {
		variance = f.float(f.variance)
	}
	if f.err != nil {
		return f.err
	}
	l, line := f.engines.log, step.Source.Line
	step.Engine, step.Number = f.engines.number(line, f.table.Text(f.worker), rank), serverCount(number)
	// A table is often a selection of the steps, so its numbers have gaps.
	isNew, _ := l.admit(mark{line: line, engine: step.Engine, number: number, content: digest(0).totals(totals).float(step.Seconds), sparse: true})
	if isNew {
		l.emitTotals(step, totals, variance)
	}
	return nil
}
