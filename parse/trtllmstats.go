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
		is:      func(line []byte) bool { return stream.Has(line, `"inflightBatchingStats"`) },
		read:    readTRTLLMStats,
		timeKey: "gpuForwardTimeMS; with a release that lacks it, set print_iter_log: true and read the server's log",
	}.format()
}

func readTRTLLMStats(s *sums, j *stream.JSON) {
	drafts := 0
	for key := range fieldsOf(j) {
		switch string(key) {
		case "iter":
			s.number, s.isStep = j.Count(), true
		case "attentionDpRank":
			s.rank = j.Count()
		case "gpuForwardTimeMS":
			s.seconds = model.Some(j.Float() / 1e3)
		case "inflightBatchingStats":
			s.isStep = true
			readBatchingStats(s, j)
		case "specDecodingStats":
			for key := range fieldsOf(j) {
				if string(key) == "numDraftTokens" {
					drafts = min(j.Count(), maxTokens)
				} else {
					j.Skip()
				}
			}
		default:
			j.Skip()
		}
	}
	s.inclusive = true
	t := &s.totals
	if t.Decodes > 0 {
		t.DecodeTokens = min(t.Decodes, maxTokens) + drafts
	}
}

func readBatchingStats(s *sums, j *stream.JSON) {
	t := &s.totals
	for key := range fieldsOf(j) {
		switch string(key) {
		case "numContextRequests":
			t.Prefills = j.Count()
		case "numCtxTokens":
			t.PrefillTokens = j.Count()
		case "numCtxKvTokens":
			t.PrefillContext, s.scheduled = j.Count(), true
		case "numGenRequests":
			t.Decodes = j.Count()
		case "numGenKvTokens":
			t.DecodeContext = j.Count()
		case "numQueuedContextRequests", "numQueuedGenRequests":
			s.queue = model.Some(s.queue.Value + min(j.Count(), maxTokens))
		default:
			j.Skip()
		}
	}
}
