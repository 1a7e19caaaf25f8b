package compare

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/replay"
)

// Latency is what each run's users felt, by the keys of whatif's JSON, such as "p99_itl_ms".
// What a log does not show is null.
type Latency struct {
	A map[string]model.Optional[float64] `json:"a"`
	B map[string]model.Optional[float64] `json:"b"`

	noise   float64 // the standard error of the ratio of the mean ITLs, where they are estimates
	few     bool    // a run has too few requests for a p99 of its TTFTs
	onlyITL bool
	queues  *[2]float64 // the requests that wait, if they clearly differ and windows show no TTFT; E2EL is then judged
}

func latencyOf(a, b *replay.Summary) Latency {
	const leastRequests = 100
	noise := func(s *replay.Summary) float64 {
		itl := s.Serving.TokenGapMS.Value
		return math.Log(cmp.Or(itl.MeanWithin, &[2]float64{1: itl.Mean})[1]/itl.Mean) / 1.96
	}
	return Latency{
		A: figuresOf(a), B: figuresOf(b), noise: math.Hypot(noise(a), noise(b)),
		few: min(a.Latency.Requests, b.Latency.Requests) < leastRequests, queues: changedQueues(a.Serving, b.Serving),
	}
}

// changedQueues returns the two means, if they lie apart by more than their noise and by enough to be felt.
func changedQueues(a, b replay.Serving) *[2]float64 {
	ends := func(s replay.Serving) *[2]float64 {
		return cmp.Or(s.Queue.Value.MeanWithin, &[2]float64{s.Queue.Value.Mean, s.Queue.Value.Mean})
	}
	apart := max(ends(b)[0]-ends(a)[1], ends(a)[0]-ends(b)[1])
	if !a.Queue.Known || !b.Queue.Known || a.TTFTMS.Known && b.TTFTMS.Known || cmp.Or(a.Queue.Value.MeanWithin, b.Queue.Value.MeanWithin) == nil ||
		apart <= feltPct/100.0*(a.BatchSize.Mean+a.Queue.Value.Mean) {
		return nil
	}
	return &[2]float64{a.Queue.Value.Mean, b.Queue.Value.Mean}
}

func figuresOf(s *replay.Summary) map[string]model.Optional[float64] {
	v := s.Serving
	figures := map[string]model.Optional[float64]{
		"request_throughput": s.Load.RequestsPerS, "mean_input_tokens": s.Load.PromptTokens, "mean_output_tokens": s.Load.OutputTokens,
		"prefix_hit_pct": s.Load.PrefixHitPct, "preemptions": model.Some(float64(s.Latency.Preemptions)),
	}
	for name, d := range map[string]model.Optional[replay.Distribution]{"ttft": v.TTFTMS, "tpot": v.TPOTMS, "itl": v.TokenGapMS, "e2el": v.E2ELMS} {
		for statistic, value := range map[string]float64{"mean": d.Value.Mean, "median": d.Value.P50, "p90": d.Value.P90, "p99": d.Value.P99, "max": d.Value.Max} {
			figures[statistic+"_"+name+"_ms"] = model.Optional[float64]{Value: value, Known: d.Known && !math.IsNaN(value)}
		}
	}
	return figures
}

// ratio returns B's figure over A's, or NaN.
func (l Latency) ratio(key string) float64 { return l.B[key].Or(math.NaN()) / l.A[key].Or(math.NaN()) }

// judged returns the keys that both runs tell well enough.
func (l Latency) judged() []string {
	return lo.Filter([]string{"p99_ttft_ms", "mean_ttft_ms", "mean_e2el_ms", "p99_itl_ms", "mean_itl_ms"}, func(key string, _ int) bool {
		return l.ratio(key) > 0 && (!l.few || key != "p99_ttft_ms") && (l.queues != nil || key != "mean_e2el_ms") && !l.lacksQueueing(key)
	})
}

func (l Latency) lacksQueueing(key string) bool {
	return l.onlyITL && (strings.Contains(key, "ttft") || strings.Contains(key, "e2el"))
}

// feltPct is the least change in latency that is worth a word.
const feltPct = 5

// sure reports whether a figure differs by more than the noise of its estimates.
func (l Latency) sure(key string) bool {
	return key != "mean_itl_ms" || math.Abs(math.Log(l.ratio(key))) > 1.96*l.noise
}

// moved returns the one figure of TTFT, of ITL and of E2EL that moved most, favouring a p99. What rose comes first.
func (l Latency) moved() []string {
	felt := func(key string) float64 {
		if strings.HasPrefix(key, "p99") {
			return 1.5 * math.Abs(math.Log(l.ratio(key)))
		}
		return math.Abs(math.Log(l.ratio(key)))
	}
	moved := lo.Filter(l.judged(), func(key string, _ int) bool { return math.Abs(l.ratio(key)-1) > feltPct/100.0 && l.sure(key) })
	slices.SortStableFunc(moved, func(a, b string) int { return cmp.Compare(felt(b), felt(a)) })
	rose, fell := lo.FilterReject(moved, func(key string, _ int) bool { return l.ratio(key) > 1 })
	return lo.UniqBy(append(rose, fell...), kindOf)
}

// lead returns the figure that the verdict begins with, or "".
func (l Latency) lead() string { return lo.FirstOrEmpty(l.moved()) }

// nameOf returns "p99 ITL" for "p99_itl_ms", and kindOf "ITL".
func nameOf(key string) string { return strings.Split(key, "_")[0] + " " + kindOf(key) }
func kindOf(key string) string { return strings.ToUpper(lo.NthOrEmpty(strings.Split(key, "_"), 1)) }

func (l Latency) phrase(key string) string {
	way := "fell"
	if l.ratio(key) > 1 {
		way = "rose"
	}
	return fmt.Sprintf("%s %s from %s to %s", nameOf(key), way, human.Millis(l.A[key].Value), human.Millis(l.B[key].Value))
}

func (l Latency) verdict() string {
	phrases := lo.Map(l.moved(), func(key string, _ int) string { return l.phrase(key) })
	if l.queues != nil {
		phrases = append(phrases, fmt.Sprintf("the mean queue went from %s to %s requests", human.Number(math.Round(100*l.queues[0])/100), human.Number(l.queues[1])))
	}
	known := strings.Join(lo.Uniq(lo.Map(l.judged(), func(key string, _ int) string { return kindOf(key) })), " or ")
	switch {
	case len(phrases) > 0:
		return "In B, " + strings.Join(phrases, ", and ") + "."
	case l.noise > 0:
		return fmt.Sprintf("Mean ITL shows no clear change: %s against %s.", human.Millis(l.B["mean_itl_ms"].Value), human.Millis(l.A["mean_itl_ms"].Value))
	case known != "":
		return fmt.Sprintf("No change in %s is over %d%%.", known, feltPct)
	}
	return ""
}

// Over describes each of the mean and p99 of TTFT and ITL that rose by more than limitPct. It is an error if none
// clearly did, and the logs cannot rule that out.
func (l Latency) Over(limitPct float64) ([]string, error) {
	risen := lo.Filter(l.judged(), func(key string, _ int) bool { return 100*(l.ratio(key)-1) > limitPct })
	text := func(key string, _ int) (string, bool) {
		return l.phrase(key) + " (" + human.Signed(100*(l.ratio(key)-1)) + ")", l.sure(key)
	}
	switch over := lo.FilterMap(risen, text); {
	case len(over) > 0:
		return over, nil
	case len(l.judged()) == 0 || l.queues != nil && l.queues[1] > l.queues[0] && math.IsNaN(l.ratio("mean_e2el_ms")):
		return nil, errors.New("the logs do not both show how long requests waited")
	case len(risen) > 0:
		return nil, fmt.Errorf("%s, but that is within the noise of so few windows; give longer logs", l.phrase(risen[0]))
	}
	return nil, nil
}
