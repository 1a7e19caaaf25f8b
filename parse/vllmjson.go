package parse

import (
	"math"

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
		keys: vllmRecordKeys, counts: true,
		timeKey: "elapsed_ms, which needs CUDA and one API server",
	}.format()
}

var vllmRecordKeys = objectKeys[sums]{
	"engine_idx":              func(s *sums, j *stream.JSON) { s.rank = j.Count() },
	"iteration_index":         func(s *sums, j *stream.JSON) { s.number, s.isStep = j.Count(), true },
	"num_ctx_requests":        func(s *sums, j *stream.JSON) { s.totals.Prefills = j.Count() },
	"num_ctx_tokens":          func(s *sums, j *stream.JSON) { s.totals.PrefillTokens = j.Count() },
	"num_generation_requests": func(s *sums, j *stream.JSON) { s.totals.Decodes = j.Count() },
	"num_generation_tokens":   func(s *sums, j *stream.JSON) { s.totals.DecodeTokens = j.Count() },
	"elapsed_ms":              func(s *sums, j *stream.JSON) { s.seconds = model.Some(j.Float() / 1e3) },
	"is_dummy":                func(s *sums, j *stream.JSON) { s.idle = j.Bool() },
	"scheduled_workload":      func(s *sums, j *stream.JSON) { s.scheduled = workloadKeys.read(s, j) > 0 },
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
			return l.objectDecoder(isForward, l.readForward), nil
		},
	}
}

func isForward(line []byte) bool {
	return stream.Has(line, `"median_us"`) && stream.Has(line, `"query_len"`)
}

// readForward reads a case as a step, in a segment of its name.
func (l *log) readForward(r *stream.Record, j *stream.JSON) {
	step := &queued{stated: true}
	step.Source.Line, step.Engine, step.Seconds = r.Line, l.engineNumber(r.Line, r.Origin.Container, 0), math.NaN()
	forwardKeys.read(step, j)
	switch _, err := j.Rest(); {
	case err != nil, len(step.Batch) == 0:
	case math.IsNaN(step.Seconds):
		l.skip(r.Line, noTime, "it has no median_us")
	default:
		l.emitNew(step, -1)
	}
}

var forwardKeys = objectKeys[queued]{
	"case":      func(s *queued, j *stream.JSON) { s.Segment = string(j.Text()) },
	"median_us": func(s *queued, j *stream.JSON) { s.Seconds = j.Float() / 1e3 / 1e3 },
	"requests": func(s *queued, j *stream.JSON) {
		for i := range j.List() {
			var r forwardRequest
			forwardRequestKeys.read(&r, j)
			if i <= maxRequests {
				s.Batch = append(s.Batch, model.Request{Context: r.length - r.query, Tokens: r.query, Decoding: r.length > r.query && r.query-1 == r.drafts && !r.chunked})
			}
		}
	},
}

type forwardRequest struct {
	query, length, drafts int
	chunked               bool
}

var forwardRequestKeys = objectKeys[forwardRequest]{
	"query_len":        func(r *forwardRequest, j *stream.JSON) { r.query = j.Count() },
	"kv_len":           func(r *forwardRequest, j *stream.JSON) { r.length = j.Count() },
	"num_draft_tokens": func(r *forwardRequest, j *stream.JSON) { r.drafts = j.Count() },
	"chunked":          func(r *forwardRequest, j *stream.JSON) { r.chunked = j.Bool() },
}
