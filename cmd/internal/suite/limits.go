package suite

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Limits are what check holds a run to, on the command line or in a suite. A nil field is not stated.
type Limits struct {
	MaxMAPE   *Percent `name:"max-mape" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-mape,omitempty" help:"Fail above this MAPE, the mean absolute percentage error of a step."`
	MaxBias   *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-bias,omitempty" help:"Fail above this bias, the mean signed error, in either direction."`
	MaxP95    *Percent `name:"max-p95" group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"max-p95,omitempty" help:"Fail if the 95th percentile of the absolute error is above this."`
	MinScored *Percent `group:"Limits, on the whole and on each phase" placeholder:"PCT" yaml:"min-scored,omitempty" help:"Fail if a smaller share of the steps is scored. Without it, a failed projection is an error."`
	MinSteps  *int     `group:"Limits, on the whole and on each phase" placeholder:"N" yaml:"min-steps,omitempty" help:"A phase or batch size with fewer steps is not judged (default: 20)."`
	Tolerance *Percent `group:"Baseline" placeholder:"POINTS" yaml:"tolerance,omitempty" help:"The percentage points by which a figure may get worse (default: 1)."`
}

// Over returns l, with what it leaves out taken from base: flags.Over(suite).
func (l Limits) Over(base Limits) Limits { return overlay(l, base) }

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
