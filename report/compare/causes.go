package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"

	"github.com/samber/lo"

	"stepcheck/model"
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
			causes = append(causes, Cause{Kind: "load", Setting: name, A: human.Round(from.Value, 4), B: human.Round(to.Value, 4)})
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
// the reverse, comes last. It is only an effect if clients wait for their answers, or the server cannot keep up.
func (c *Comparison) causes(a, b *Run) []Cause {
	const leastPct = 2 // two starts of one server differ by about this
	causes := append(append([]Cause{}, settingCauses(a, b)...), loadCauses(a, b)...)
	if c.clear() && math.Abs(c.SlowdownPct.Value) > leastPct {
		causes = append(causes, Cause{Kind: "speed", Setting: stepTime, A: 1.0, B: human.Round(1+c.SlowdownPct.Value/100, 4)})
	}
	closed := a.summary.Load.Concurrency.Known && b.summary.Load.Concurrency.Known
	i := slices.IndexFunc(causes, func(cause Cause) bool { return cause.Setting == rate })
	latency := c.Latency.ratio(c.Latency.lead())
	if i < 0 || !closed && !((causes[i].factor()-1)*(latency-1) < 0) {
		return causes
	}
	steady := math.Abs(a.summary.Serving.BatchSize.Mean/b.summary.Serving.BatchSize.Mean-1) < 0.15
	causes[i].effect = closed || steady || c.Latency.queues != nil
	return slices.Concat(causes[:i], causes[i+1:], causes[i:i+1])
}

// factor returns B over A, for a cause whose values are numbers.
func (c Cause) factor() float64 {
	a, _ := c.A.(float64)
	b, _ := c.B.(float64)
	return b / a
}

// mostOff is the factor by which the simulated change in latency, as a logarithm, may differ from the measured one.
const mostOff = 2.5

// servable returns the changes that a simulation can make. It knows no release, and no default that a log does not state.
func (c *Comparison) servable() []*Cause {
	return lo.Filter(lo.ToSlicePtr(c.Changes), func(cause *Cause, _ int) bool {
		_, err := cause.target()
		simulated := slices.Contains([]string{stepTime, promptTokens, outputTokens, rate, concurrency, cacheBlocks, cacheTokens}, cause.Setting)
		return !cause.effect && (simulated || cause.Kind == "setting" && err == nil && cause.B != nil && cause.Setting != "server-version")
	})
}

// Explain shares the change in latency among its causes, if it moved and there are several, and puts first, within each
// kind, those that explain most. It reads A's log again.
//
// Near capacity two changes do far more together than alone. So A's requests are served with each change alone, and with
// all the others; a change's share is the mean of what it adds to A and what it adds to the rest.
func (c *Comparison) Explain(ctx context.Context, a *Run, log scenario.Log) error {
	moved, causes := c.Latency.moved(), c.servable()
	if len(moved) == 0 || len(causes) == 0 || lo.CountBy(c.Changes, func(cause Cause) bool { return !cause.effect && cause.Setting != prefixHits }) < 2 {
		return nil
	}
	source, err := a.source(ctx, log)
	known := map[string]*scenario.Answer{}
	with := func(key string, some ...*Cause) float64 { // the logarithm of a latency
		id := fmt.Sprint(some)
		if err == nil && known[id] == nil {
			known[id], err = c.serve(ctx, source, some)
		}
		return math.Log(cmp.Or(known[id], new(scenario.Answer)).Figure(key))
	}
	reproduced := func(key string) float64 { return (with(key, causes...) - with(key)) / math.Log(c.Latency.ratio(key)) }
	key, found := lo.Find(moved, func(key string) bool { return reproduced(key) > 1/mostOff && reproduced(key) < mostOff })
	if !found {
		pct := 100 * math.Expm1(with(moved[0], causes...)-with(moved[0]))
		return cmp.Or(err, fmt.Errorf("in a simulation they change %s by %s", nameOf(moved[0]), human.Signed(pct)))
	}
	together := with(key, causes...) - with(key)
	alone := lo.Map(causes, func(cause *Cause, _ int) float64 { return with(key, cause) - with(key) })
	shares := lo.Map(causes, func(cause *Cause, i int) float64 {
		return alone[i] + with(key, causes...) - with(key, lo.Without(causes, cause)...)
	})
	if err != nil {
		return err
	}
	for i, cause := range causes {
		cause.ExplainsPct = model.Some(math.Round(100*shares[i]/lo.Sum(shares)*min(reproduced(key), 1)) + 0)
	}
	c.Explained, c.compound = key, lo.Sum(alone)/together < 0.5
	for _, kind := range lo.PartitionBy(causes, func(cause *Cause) string { return cause.Kind }) {
		sorted := slices.SortedStableFunc(slices.Values(lo.FromSlicePtr(kind)), byShare)
		for i, cause := range kind {
			*cause = sorted[i]
		}
	}
	return nil
}

// source rebuilds the run's requests. What that warns of has been said, or concerns only the simulation.
func (r *Run) source(ctx context.Context, log scenario.Log) (*scenario.Source, error) {
	if r.cost == nil {
		return nil, errors.New("that needs A's model and device")
	}
	err := log.Rewind()
	if err != nil {
		return nil, err
	}
	source, err := scenario.OpenSource(quietLog{log}, r.spec, perfmodel.Flags{})
	if err == nil {
		err = source.ReadRequests(ctx, metrics.Options{})
	}
	if err == nil && source.Evidence == scenario.Withheld {
		err = errors.New(source.Because[0])
	}
	return source, err
}

type quietLog struct{ scenario.Log }

func (quietLog) Warn(model.Warning) error { return nil }

func byShare(a, b Cause) int { return cmp.Compare(b.ExplainsPct.Value, a.ExplainsPct.Value) }

// serve returns what A's requests see with some of the changes.
func (c *Comparison) serve(ctx context.Context, source *scenario.Source, causes []*Cause) (*scenario.Answer, error) {
	job, slower := source.Job(metrics.Options{}), 1.0
	var target scenario.Target
	for _, cause := range causes {
		switch cause.Setting {
		case stepTime: // beyond what the settings give
			slower = cause.factor() / (1 + c.ExpectedPct.Value/100)
		case promptTokens, outputTokens:
			job.Workload.Rows = lo.Map(job.Workload.Rows, cause.lengthen)
		case rate, concurrency:
			target.Load = cause.factor()
		case cacheBlocks, cacheTokens:
			target.BlocksOverride = int(cause.factor() * float64(source.Spec.NumGPUBlocks))
		default:
			setting, _ := cause.target()
			target.Spec = setting.Over(target.Spec)
		}
	}
	job, err := target.Apply(job)
	if err != nil {
		return nil, err
	}
	server, err := source.Open(target, func(model.Warning) error { return nil })
	if err != nil {
		return nil, err
	}
	defer server.Close()
	answer, _, err := server.Scaled(slower).Serve(ctx, job)
	return answer, err
}

// target returns a change of setting as a target.
func (c *Cause) target() (scenario.Target, error) {
	return scenario.ParseTarget(fmt.Sprint(c.Setting, "=", c.B))
}

func (c *Cause) lengthen(r load.Row, _ int) load.Row {
	length := &r.Prompt
	if c.Setting == outputTokens {
		length = &r.Output
	}
	*length = max(int(math.Round(c.factor()*float64(*length))), 1)
	return r
}
