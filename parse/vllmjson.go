package parse

import (
	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

func vllmRecordsFormat() format {
	return sumsFormat{
		Format: Format{
			Name:        "vllm-records",
			Description: "vLLM's iteration_records, as a stat logger writes them",
			Detail:      model.DetailTotals,
			Clocks:      []string{deviceClock},
		},
		is: func(line []byte) bool {
			return stream.Has(line, `"iteration_index"`) && stream.Has(line, `"num_ctx_requests"`)
		},
		read:    readVLLMRecord,
		timeKey: "elapsed_ms, which needs CUDA and one API server",
	}.format()
}

func readVLLMRecord(s *sums, j *stream.JSON) {
	t, dummy := &s.totals, false
	for key := range fieldsOf(j) {
		switch string(key) {
		case "engine_idx":
			s.rank = j.Count()
		case "iteration_index":
			s.number, s.isStep = j.Count(), true
		case "num_ctx_requests":
			t.Prefills = j.Count()
		case "num_ctx_tokens":
			t.PrefillTokens = j.Count()
		case "num_generation_requests":
			t.Decodes = j.Count()
		case "num_generation_tokens":
			t.DecodeTokens = j.Count()
		case "elapsed_ms":
			s.seconds = model.Some(j.Float() / 1e3)
		case "is_dummy":
			dummy = j.Bool()
		case "scheduled_workload":
			s.scheduled = readWorkload(s, j) > 0
		default:
			j.Skip()
		}
	}
	if dummy || t.Requests() == 0 {
		s.totals, s.scheduled = model.Totals{}, true
	}
}

func forwardFormat() format {
	return format{
		Format: Format{
			Name:        "vllm-forward",
			Description: "the results of 'vllm bench forward', which hold no host time",
			Detail:      model.DetailRequests,
			Clocks:      []string{"graph"},
		},
		starts:  isForward,
		message: braceAt,
		sure:    true,
		open: func(l *log) (decoder, error) {
			l.run.Spec.NoHostTime = true
			return l.objectDecoder(isForward, (&forward{log: l, servers: newServers(l)}).read), nil
		},
	}
}

func isForward(line []byte) bool {
	return stream.Has(line, `"median_us"`) && stream.Has(line, `"query_len"`)
}

// forward reads each case as a step, in a segment of its name.
type forward struct {
	log     *log
	servers *servers
	step    queued
}

func (f *forward) read(r *stream.Record, j *stream.JSON) {
	l, step, timed := f.log, &f.step, false
	step.begin(r.Line)
	step.Engine, step.stated = f.servers.number(r.Line, r.Origin.Container, 0), true
	for key := range fieldsOf(j) {
		switch string(key) {
		case "case":
			step.Segment = string(j.Text())
		case "median_us":
			step.Seconds, timed = j.Float()/1e3/1e3, true
		case "requests":
			for i := range j.List() {
				request := readForwardRequest(j)
				if i <= maxRequests {
					step.Batch = append(step.Batch, request)
				}
			}
		default:
			j.Skip()
		}
	}
	switch _, err := j.Rest(); {
	case err != nil, len(step.Batch) == 0:
	case !timed:
		l.skip(r.Line, noTime, "it has no median_us")
	default:
		isNew, _ := l.admit(markOf(step, -1))
		if isNew {
			l.emit(step)
		}
	}
}

func readForwardRequest(j *stream.JSON) model.Request {
	var query, length, drafts int
	chunked := false
	for key := range fieldsOf(j) {
		switch string(key) {
		case "query_len":
			query = j.Count()
		case "kv_len":
			length = j.Count()
		case "num_draft_tokens":
			drafts = j.Count()
		case "chunked":
			chunked = j.Bool()
		default:
			j.Skip()
		}
	}
	return model.Request{Context: length - query, Tokens: query, Decoding: length > query && query-1 == drafts && !chunked}
}
