package parse

import (
	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// trtllmStatsFormat has one clock. The records' other timers hold waits for requests, and under
// the overlap scheduler belong to another batch.
func trtllmStatsFormat() format {
	return sumsFormat{
		Format: Format{
			Name:        "trtllm-stats",
			Description: "TensorRT-LLM's iteration stats, as GET /metrics returns them",
			Detail:      model.DetailTotals,
			Clocks:      []string{deviceClock},
		},
		is:   func(line []byte) bool { return stream.Has(line, `"inflightBatchingStats"`) },
		keys: trtllmStatsKeys, inclusive: true,
		timeKey: "gpuForwardTimeMS; with a release that lacks it, set print_iter_log: true and read the server's log",
	}.format()
}

var trtllmStatsKeys = objectKeys[sums]{
	"iter":                  func(s *sums, j *stream.JSON) { s.number, s.isStep = j.Count(), true },
	"attentionDpRank":       func(s *sums, j *stream.JSON) { s.rank = j.Count() },
	"gpuForwardTimeMS":      func(s *sums, j *stream.JSON) { s.seconds = model.Some(j.Float() / 1e3) },
	"inflightBatchingStats": func(s *sums, j *stream.JSON) { s.isStep = trtllmBatchKeys.read(s, j) > 0 || s.isStep },
	"specDecodingStats":     func(s *sums, j *stream.JSON) { trtllmBatchKeys.read(s, j) },
}

var trtllmBatchKeys = objectKeys[sums]{
	"numContextRequests":       func(s *sums, j *stream.JSON) { s.totals.Prefills = j.Count() },
	"numCtxTokens":             func(s *sums, j *stream.JSON) { s.totals.PrefillTokens = j.Count() },
	"numCtxKvTokens":           func(s *sums, j *stream.JSON) { s.totals.PrefillContext, s.scheduled = j.Count(), true },
	"numGenRequests":           func(s *sums, j *stream.JSON) { s.totals.Decodes = j.Count() },
	"numGenKvTokens":           func(s *sums, j *stream.JSON) { s.totals.DecodeContext = j.Count() },
	"numDraftTokens":           func(s *sums, j *stream.JSON) { s.drafts = min(j.Count(), maxTokens) },
	"numQueuedContextRequests": addQueued,
	"numQueuedGenRequests":     addQueued,
}

func addQueued(s *sums, j *stream.JSON) {
	s.queue = model.Some(s.queue.Value + min(j.Count(), maxTokens))
}
