package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
	"stepcheck/report/internal/tally"
	"stepcheck/report/table"
)

const tailFrom = 0.99

func milliseconds(v *stats.Values) model.Optional[Distribution] {
	if v.Weight() == 0 {
		return model.Optional[Distribution]{}
	}
	return model.Some(distribution(&v.Sketch, 1e3*v.Mean(), func(seconds float64) float64 { return 1e3 * seconds }))
}

// speculation takes each request's last draft, whose outcome no later step shows, to have fared like the others.
func speculation(engines []*tally.Engine) model.Optional[Speculation] {
	var drafts, drafted, accepted float64
	for _, e := range engines {
		drafts += float64(e.Drafts)
		drafted += float64(e.DraftTokens)
		accepted += float64(e.AcceptedTokens)
	}
	if drafts == 0 {
		return model.Optional[Speculation]{}
	}
	s := Speculation{AcceptancePct: 100 * accepted / drafted, TokensPerDraft: 1 + accepted/drafts}
	for _, e := range engines {
		s.AcceptedTokensPerS += (float64(e.Decodes) + float64(e.DecodeTokens-e.Decodes)*accepted/drafted) / e.Seconds.Value()
	}
	return model.Some(s)
}

func latency(t *tally.Tally, wallClock bool) Latency {
	q, merged := &t.Requests, tally.MergedLatency(t.Engines)
	l := Latency{
		WallClock: wallClock, Requests: q.Count, CutAtStart: q.CutAtStart, CutAtEnd: q.CutAtEnd, Preemptions: t.Preemptions(),
		Arrivals:   lo.MapKeys(q.Arrivals, func(_ int, from requests.Evidence) string { return string(from) }),
		ITLTailPct: itlTail(merged), TTFTTailPct: ttftTail(merged),
	}
	add := func(by string, ranked tally.Slowest) {
		const each = 3
		fresh := lo.Reject(ranked, func(r tally.Ranked, _ int) bool {
			return slices.ContainsFunc(l.Slowest, func(s SlowRequest) bool { return s.ID == r.ID && s.FirstIteration == r.FirstIteration })
		})
		for _, r := range lo.Slice(fresh, 0, each) {
			l.Slowest = append(l.Slowest, slowRequest(by, &r.Request))
		}
	}
	add("e2el", q.ByE2EL)
	add("ttft", q.ByTTFT)
	add("itl", q.ByITL)
	return l
}

func slowRequest(by string, r *requests.Request) SlowRequest {
	return SlowRequest{
		ID: r.ID, By: by, Engine: r.Engine, Position: r.Source, FirstIteration: r.FirstIteration, LastIteration: r.LastIteration,
		PromptTokens: r.Prompt, OutputTokens: r.Output, E2ELS: r.E2EL(), TTFTS: r.TTFT(),
		LongestITLS:         model.Optional[float64]{Value: r.LongestITL, Known: r.ITLs > 0},
		LongestITLIteration: model.Optional[int]{Value: r.LongestIteration, Known: r.ITLs > 0},
		QueueingS:           r.Queued(), PrefillS: r.PrefillS, DecodeS: r.DecodeS(), OthersPrefillS: r.OthersPrefillS, PreemptionS: r.PreemptedS,
	}
}

func itlTail(l *tally.Latency) map[string]float64 {
	from := l.AllITL().Quantile(tailFrom)
	return percentages(map[string]float64{
		"decode":         l.ITL[requests.Decode].WeightFrom(from),
		"others_prefill": l.ITL[requests.Prefill].WeightFrom(from),
		"preemption":     l.ITL[requests.Preemption].WeightFrom(from),
	})
}

func ttftTail(l *tally.Latency) map[string]float64 {
	from := l.TTFT.Quantile(tailFrom)
	return percentages(map[string]float64{
		"queueing": l.OfTTFT.Queued.WeightFrom(from), "prefill": l.OfTTFT.Prefill.WeightFrom(from),
		"others_prefill": l.OfTTFT.OthersPrefill.WeightFrom(from), "preemption": l.OfTTFT.Preempted.WeightFrom(from),
	})
}

// percentages returns each part's share of their sum, or nil if that is zero.
func percentages(parts map[string]float64) map[string]float64 {
	sum := lo.Sum(slices.Sorted(maps.Values(parts))) // in a fixed order, for the same last digit every time
	if sum == 0 {
		return nil
	}
	return lo.MapValues(parts, func(v float64, _ string) float64 { return 100 * v / sum })
}

// tails says in a sentence each what made the slowest hundredth of the ITLs and of the TTFTs.
func (l Latency) tails(lockstep bool) (sentences []string) {
	words := map[string]string{
		"decode": "slow decode steps", "others_prefill": "other requests' prefills", "preemption": "preemptions",
		"queueing": "queueing", "prefill": "their own prefill",
	}
	if lockstep {
		words["decode"] = "decode steps, which wait for other engines"
	}
	add := func(name string, parts map[string]float64) {
		const leastPct = 5
		large := lo.Entries(lo.PickBy(parts, func(_ string, pct float64) bool { return pct >= leastPct }))
		slices.SortFunc(large, func(a, b lo.Entry[string, float64]) int {
			return cmp.Or(cmp.Compare(b.Value, a.Value), cmp.Compare(a.Key, b.Key))
		})
		phrases := lo.Map(large, func(e lo.Entry[string, float64], _ int) string {
			return fmt.Sprintf("%s (%.0f%%)", words[e.Key], e.Value)
		})
		if len(phrases) > 0 {
			sentences = append(sentences, fmt.Sprintf("The slowest 1%% of %s come from %s.", name, strings.Join(phrases, ", ")))
		}
	}
	add("ITLs", l.ITLTailPct)
	add("TTFTs", l.TTFTTailPct)
	return sentences
}

// basis says what the latencies include.
func (l Latency) basis() string {
	if l.Requests == 0 {
		return "TTFT and E2EL need a log with request ids."
	}
	text := human.Plural(l.Requests, "request")
	if l.CutAtStart+l.CutAtEnd > 0 {
		text += fmt.Sprintf(" (%s began before the log, %s outlasted it)", human.Count(l.CutAtStart), human.Count(l.CutAtEnd))
	}
	for _, source := range []struct {
		from  requests.Evidence
		words string
	}{
		{fromClient, "queueing is the client's time less the steps'"}, {requests.Recorded, "arrivals are the server's"},
		{requests.Queue, "arrivals are inferred from the queue's length"}, {requests.FirstStep, "the log shows no queueing, so TTFT and E2EL leave it out"},
	} {
		n := l.Arrivals[string(source.from)]
		if n > 0 {
			text += "; " + lo.Ternary(len(l.Arrivals) > 1, "for "+human.Count(n)+", ", "") + source.words
		}
	}
	return text + "."
}

// latencyTable has a row for each latency that the log shows.
func (s Serving) latencyTable(first, last string) table.Table {
	t := table.Table{Header: []string{first, "mean", "p50", "p90", "p99", last}}
	names := []string{"TTFT", "queueing", "ITL", "TPOT", "E2EL"}
	for i, d := range []model.Optional[Distribution]{s.TTFTMS, s.QueueingMS, s.TokenGapMS, s.TPOTMS, s.E2ELMS} {
		addDistribution(&t, names[i], d, func(ms float64) string { return human.Seconds(ms / 1e3) })
	}
	return t
}

func addDistribution(t *table.Table, name string, d model.Optional[Distribution], format func(float64) string) {
	if d.Known {
		t.Add(name, format(d.Value.Mean), format(d.Value.P50), format(d.Value.P90), format(d.Value.P99), format(d.Value.Max))
	}
}

// latencyNote says what made the tails, and what the latencies include.
func (s *Summary) latencyNote() string {
	lockstep := slices.ContainsFunc(s.Findings, func(f Finding) bool { return f.Kind == "lockstep" })
	return strings.Join(append(s.Latency.tails(lockstep), s.Latency.basis()), " ")
}
