package check

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"
)

// Limits are what a run must meet, as a whole and in each group. They are flags, and the keys of a suite. A nil one is not stated.
type Limits struct {
	MaxMAPE   *Percent `name:"max-mape" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-mape,omitempty" help:"Fail above this MAPE, the mean absolute percentage error of a step."`
	MaxBias   *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-bias,omitempty" help:"Fail above this bias, the mean signed error, in either direction."`
	MaxP95    *Percent `name:"max-p95" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-p95,omitempty" help:"Fail if the 95th percentile of the absolute error is above this."`
	MinScored *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"min-scored,omitempty" help:"Fail if a smaller share of the steps is scored. Without it, a failed projection is an error."`
	MinSteps  *int     `group:"Limits, on the whole and on each phase" placeholder:"N" yaml:"min-steps,omitempty" help:"A phase or batch size with fewer steps is not judged (default: 20)."`
	Tolerance *Percent `group:"Baseline" placeholder:"POINTS" yaml:"tolerance,omitempty" help:"The percentage points by which a figure may get worse (default: 1)."`
}

// Check refuses limits that make no sense.
func (l Limits) Check() error {
	switch {
	case l.MinScored != nil && *l.MinScored > 100:
		return errors.New("min-scored cannot be over 100")
	case l.MinSteps != nil && *l.MinSteps < 0:
		return errors.New("min-steps cannot be negative")
	}
	return nil
}

// A Percent is a limit that may be written as 7.5 or as 7.5%.
type Percent float64

// UnmarshalText refuses what no figure could be held to: NaN would pass everything.
func (p *Percent) UnmarshalText(text []byte) error {
	value, err := strconv.ParseFloat(strings.TrimSpace(strings.TrimSuffix(strings.TrimSpace(string(text)), "%")), 64)
	if err != nil || !(value >= 0) || math.IsInf(value, 0) {
		return fmt.Errorf("expected a percentage such as 7.5, found %q", text)
	}
	*p = Percent(value)
	return nil
}

// UnmarshalYAML is UnmarshalText with the line in its error.
func (p *Percent) UnmarshalYAML(node *yaml.Node) error {
	err := p.UnmarshalText([]byte(node.Value))
	if err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return nil
}

func (l Limits) minSteps() int { return lo.FromPtrOr(l.MinSteps, 20) }

// enough reports whether a figure made from so many of a group's steps is judged. A sample judges
// every phase that the whole log would.
func (l Limits) enough(g Group, steps int) bool {
	return steps > 0 && (g.isWhole() || g.isTerm || steps+g.Unsampled >= l.minSteps())
}

// exceeded returns a finding for each limit that the whole or a group does not meet.
func (l Limits) exceeded(s *Score, g Group) (found []Finding) {
	over := func(figure string, value float64, limit *Percent) {
		if limit != nil && !(Percent(math.Abs(value)) <= *limit) && l.enough(g, g.Count) {
			found = append(found, g.finding(kindLimit, "%s %s is over the limit of %v%%", figure, beside(value, *limit), *limit))
		}
	}
	over("MAPE", g.MAPEPct, l.MaxMAPE)
	over("bias", g.BiasPct, l.MaxBias)
	over("p95 error", g.P95APEPct, l.MaxP95)
	share := s.scoredPct(g)
	if l.MinScored != nil && Percent(share) < *l.MinScored && l.enough(g, g.Count+g.Failed) {
		found = append(found, g.finding(kindLimit, "%s of %ss were scored, under the limit of %v%%", beside(share, *l.MinScored), s.words().unit, *l.MinScored))
	}
	return found
}

// beside writes a percentage with the decimals that it takes to tell it from a limit.
func beside(pct float64, limit Percent) string {
	if math.Abs(pct) >= 1e6 {
		return fmt.Sprintf("%.3g%%", pct)
	}
	decimals := math.Ceil(-math.Log10(math.Abs(math.Abs(pct) - float64(limit))))
	return fmt.Sprintf("%.*f%%", int(min(max(decimals, 1), 6)), pct)
}

// SampleLeast returns how many steps a sample of the named run should have of each phase: enough to
// judge it, unless the baseline, which may be nil, was sampled otherwise.
func (l Limits) SampleLeast(name string, baseline *Baseline) int {
	sampled := lo.Filter(lo.FromPtr(baseline).Runs, func(s Score, _ int) bool { return s.Unsampled > 0 })
	if len(sampled) == 0 {
		return l.minSteps()
	}
	return lo.FindOrElse(sampled, sampled[0], func(s Score) bool { return s.Name == name }).SampleLeast
}
