package compare

import (
	"cmp"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/stats"
)

// A Cause is something that differs between the runs.
type Cause struct {
	Kind    string `json:"kind"`    // "setting", "load" or "speed"
	Setting string `json:"setting"` // a flag's name, or one of the constants below
	A       any    `json:"a"`       // null for a default that is not known
	B       any    `json:"b"`

	// ExplainsPct is how much of the change in latency is its share, when A's requests are served again.
	ExplainsPct model.Optional[float64] `json:"explains_pct"`

	effect bool // of the latency, and no cause of it
}

// The causes that are no flag of a deployment.
const (
	cacheBlocks  = "num-gpu-blocks"
	cacheTokens  = "kv-cache-tokens"
	rate         = "rate"
	concurrency  = "concurrency"
	promptTokens = "prompt-tokens"
	outputTokens = "output-tokens"
	prefixHits   = "prefix-hit-pct"
	stepTime     = "step-time" // of comparable steps, with A's as 1
)

// followers are the settings that vLLM derives from others, and so come after them.
var followers = []string{"max-cudagraph-capture-size", "block-size", "max-model-len"}

// settings returns the run's, by their flags. resolved spells them one way, and adds the checkpoint's.
func (r *Run) settings(resolved bool) map[string]string {
	spec := r.spec
	if resolved {
		spec = r.deployment.Spec().Over(spec)
	}
	spec.TokenBudget = cmp.Or(spec.TokenBudget, r.budget())
	if resolved && r.spec.ServerVersion != "" && r.logged {
		spec = spec.WithDefaults()
	}
	if r.logged {
		spec = spec.Over(model.Spec{TP: 1, DP: 1, PP: 1, Eager: model.Some(false), ExpertParallel: model.Some(false), EnablePrefixCaching: model.Some(true)})
	}
	return spec.Stated()
}

func settingCauses(a, b *Run) (causes []Cause) {
	resolved := a.deployment != nil && b.deployment != nil
	x, y := a.settings(resolved), b.settings(resolved)
	for _, name := range append(lo.Without(model.SettingNames(), followers...), followers...) {
		if x[name] != y[name] && (x[name] != "" && y[name] != "" || onlyOneStates(name, a, b)) {
			causes = append(causes, Cause{Kind: "setting", Setting: name, A: typed(x[name]), B: typed(y[name])})
		}
	}
	const betweenStarts = 1.05
	name, from, to := cacheBlocks, a.spec.NumGPUBlocks, b.spec.NumGPUBlocks
	if a.spec.KVTokens > 0 && b.spec.KVTokens > 0 {
		name, from, to = cacheTokens, a.spec.KVTokens, b.spec.KVTokens
	} else if a.spec.BlockSize > 0 && b.spec.BlockSize > 0 {
		to = to * b.spec.BlockSize / a.spec.BlockSize
	}
	if from > 0 && to > 0 && float64(max(from, to)) > betweenStarts*float64(min(from, to)) && x["num-gpu-blocks-override"] == y["num-gpu-blocks-override"] {
		causes = append(causes, Cause{Kind: "setting", Setting: name, A: float64(from), B: float64(to)})
	}
	return causes
}

// onlyOneStates reports whether a setting that one side lacks is a change, and not just unknown.
func onlyOneStates(name string, a, b *Run) bool {
	if name == "max-num-batched-tokens" { // a side that never reached its budget may have passed the other's
		budget := max(a.budget(), b.budget())
		if budget > 0 {
			return max(a.mostTokens, b.mostTokens) > budget
		}
	}
	unlogged := append([]string{"device", "scheduling", "server-version", "dtype"}, followers...) // by some releases, or some formats
	return a.logged && b.logged && a.log.Format == b.log.Format && !slices.Contains(unlogged, name)
}

// typed returns a setting's value as JSON would have it.
func typed(text string) any {
	number, err := strconv.ParseFloat(text, 64)
	switch {
	case text == "":
		return nil
	case text == "true" || text == "false":
		return text == "true"
	case err == nil && strconv.FormatFloat(number, 'f', -1, 64) == text:
		return number
	}
	return text
}

// loadCauses returns what differs by more than chance would, and by enough to matter.
func loadCauses(a, b *Run) (causes []Cause) {
	const standardErrors, leastShare, leastPoints = 3, 0.05, 5
	x, y := a.summary.Load, b.summary.Load
	add := func(name string, from, to model.Optional[float64], change, least, noise float64) {
		if from.Known && to.Known && math.Abs(change) > max(least, standardErrors*noise) {
			causes = append(causes, Cause{Kind: "load", Setting: name, A: stats.Round(from.Value, 4), B: stats.Round(to.Value, 4)})
		}
	}
	grows := func(name string, from, to model.Optional[float64], noiseA, noiseB float64) {
		add(name, from, to, math.Log(to.Value/from.Value), leastShare, math.Hypot(noiseA, noiseB))
	}
	grows(promptTokens, x.PromptTokens, y.PromptTokens, x.Noise.Prompt, y.Noise.Prompt)
	grows(outputTokens, x.OutputTokens, y.OutputTokens, x.Noise.Output, y.Noise.Output)
	grows(concurrency, x.Concurrency, y.Concurrency, leastShare, 0)
	grows(rate, x.RequestsPerS, y.RequestsPerS, x.Noise.Rate, y.Noise.Rate)
	add(prefixHits, x.PrefixHitPct, y.PrefixHitPct, y.PrefixHitPct.Value-x.PrefixHitPct.Value, leastPoints, math.Hypot(x.Noise.Hits, y.Noise.Hits))
	return causes
}

// causes lists the settings, the load and the speed, in that order. A rate that fell while latency rose, or
// the reverse, comes last: it is an effect, of clients that wait for their answers.
func (c *Comparison) causes(a, b *Run) []Cause {
	const leastPct = 2 // two starts of one server differ by about this
	causes := append(append([]Cause{}, settingCauses(a, b)...), loadCauses(a, b)...)
	if c.clear() && math.Abs(c.SlowdownPct.Value) > leastPct {
		causes = append(causes, Cause{Kind: "speed", Setting: stepTime, A: 1.0, B: stats.Round(1+c.SlowdownPct.Value/100, 4)})
	}
	closed := a.summary.Load.Concurrency.Known && b.summary.Load.Concurrency.Known
	i := slices.IndexFunc(causes, func(cause Cause) bool { return cause.Setting == rate })
	latency := c.Latency.ratio(c.Latency.lead())
	if i < 0 || !closed && !((causes[i].factor()-1)*(latency-1) < 0) {
		return causes
	}
	causes[i].effect = true
	return slices.Concat(causes[:i], causes[i+1:], causes[i:i+1])
}

// factor returns B over A, or NaN if they are not numbers.
func (c Cause) factor() float64 {
	a, isNumber := c.A.(float64)
	b, isToo := c.B.(float64)
	if !isNumber || !isToo {
		return math.NaN()
	}
	return b / a
}
