package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

// mostOff is the factor by which the simulated change in latency, as a logarithm, may differ from the measured one.
const mostOff = 2.5

// servable returns the changes that a simulation can make. It knows no release, and no default that a log does not state.
func (c *Comparison) servable() (causes []*Cause) {
	for i, cause := range c.Changes {
		_, err := cause.target()
		simulated := slices.Contains([]string{stepTime, promptTokens, outputTokens, rate, concurrency, cacheBlocks, cacheTokens}, cause.Setting)
		if !cause.effect && (simulated || cause.Kind == "setting" && err == nil && cause.B != nil && cause.Setting != "server-version") {
			causes = append(causes, &c.Changes[i])
		}
	}
	return causes
}

// NeedsExplaining reports whether latency moved, and several causes could have moved it.
func (c *Comparison) NeedsExplaining() bool {
	several := lo.CountBy(c.Changes, func(cause Cause) bool { return !cause.effect && cause.Setting != prefixHits }) > 1
	return several && c.Latency.lead() != "" && c.servable() != nil
}

// Explain shares the change in latency among its causes, and puts first, within each kind, those that explain
// most. The source is A's, before its requests are read.
//
// Near capacity two changes do far more together than alone. So A's requests are served with each change alone, and with
// all the others; a change's share is the mean of what it adds to A and what it adds to the rest.
func (c *Comparison) Explain(ctx context.Context, source *scenario.Source) error {
	err := source.ReadRequests(ctx, metrics.Options{})
	if err != nil {
		return err
	} else if source.Evidence == scenario.Withheld {
		return errors.New(source.Because[0])
	}
	key, causes := c.Latency.lead(), c.servable()
	known := map[string]float64{}
	with := func(some ...*Cause) float64 { // the logarithm of the latency
		id := fmt.Sprint(some)
		if err == nil && !lo.HasKey(known, id) {
			known[id], err = c.serve(ctx, source, key, some)
		}
		return math.Log(known[id])
	}
	measured, together := math.Log(c.Latency.ratio(key)), with(causes...)-with()
	alone := lo.Map(causes, func(cause *Cause, _ int) float64 { return with(cause) - with() })
	shares := lo.Map(causes, func(cause *Cause, i int) float64 {
		return (alone[i] + with(causes...) - with(lo.Without(causes, cause)...)) / 2
	})
	if err != nil {
		return err
	} else if !(together/measured > 1/mostOff && together/measured < mostOff) {
		return fmt.Errorf("in a simulation they change %s by %s", nameOf(key), human.Signed(100*math.Expm1(together)))
	}
	whole := measured * max(1, together/measured)
	for i, cause := range causes {
		cause.ExplainsPct = model.Some(math.Round(100*shares[i]/lo.Sum(shares)*together/whole) + 0)
	}
	c.Explained, c.compound = key, lo.Sum(alone)/together < 0.5
	for kind := c.Changes; len(kind) > 0; {
		n := len(lo.TakeWhile(kind, func(cause Cause) bool { return cause.Kind == kind[0].Kind }))
		slices.SortStableFunc(kind[:n], func(a, b Cause) int { return cmp.Compare(b.ExplainsPct.Value, a.ExplainsPct.Value) })
		kind = kind[n:]
	}
	return nil
}

// serve returns a figure of A's requests with some of the changes.
func (c *Comparison) serve(ctx context.Context, source *scenario.Source, key string, causes []*Cause) (float64, error) {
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
		return 0, err
	}
	server, err := source.Open(target, func(model.Warning) error { return nil })
	if err != nil {
		return 0, err
	}
	defer server.Close()
	answer, _, err := server.Scaled(slower).Serve(ctx, job)
	if err != nil {
		return 0, err
	}
	return answer.Figure(key), nil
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
