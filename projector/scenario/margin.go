package scenario

import (
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// withPrefill returns the margin of a server whose prompts are computed by another.
func withPrefill(decode, prefill model.Margin) model.Margin {
	if decode.Time == 0 {
		return decode
	}
	unmeasured := lo.Union(strings.Split(decode.Unmeasured, ", "), strings.Split(prefill.Unmeasured, ", "))
	return model.Margin{
		Time: max(decode.Time, prefill.Time), TTFT: max(decode.TTFT, prefill.TTFT), Held: decode.Held,
		Unmeasured: strings.Join(lo.Compact(unmeasured), ", "),
	}
}

// MarginWarnings says what the margin does not cover.
func (s Server) MarginWarnings() (warnings []model.Warning) {
	if s.Margin.Unmeasured != "" {
		warnings = append(warnings, model.Warning{
			Kind: "unmeasured", Message: "no measurement is behind the model of " + s.Margin.Unmeasured + ", so the range is a guess",
		})
	}
	if s.Prefill != nil && s.Margin.Time > 0 {
		warnings = append(warnings, model.Warning{
			Kind: "prefill replicas", Message: "the range leaves out that in the only measured runs with prefill replicas, TTFT was about twice the simulated one",
		})
	}
	return warnings
}

// ranges applies the margin as it was measured: to the mean latencies of whole runs.
func (s Server) ranges(summary *metrics.Summary) (figures []record.Figure) {
	add := func(name string, d *metrics.Distribution, factor float64) {
		if d.Count() == 0 || factor == 0 {
			return
		}
		key := "mean_" + strings.ToLower(name) + "_ms"
		figures = append(figures,
			record.Figure{Key: key + "_low", Label: "Range of mean " + name + ", from (ms)", Value: d.Mean() / factor},
			record.Figure{Key: key + "_high", Label: "Range of mean " + name + ", to (ms)", Value: d.Mean() * factor})
	}
	add("TTFT", &summary.TTFT, s.Margin.TTFT)
	add("TPOT", &summary.TPOT, s.Margin.Time)
	return figures
}
