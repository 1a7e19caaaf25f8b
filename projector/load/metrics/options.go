package metrics

import (
	"errors"
	"fmt"

	"stepcheck/projector/load/record"
)

// Options are the flags that say how records are judged, and their keys in a plan.
type Options struct {
	Objective   record.Objectives `yaml:"objective,omitempty" group:"Figures" aliases:"goodput" placeholder:"LIMITS" help:"The SLO: limits on TTFT, TPOT and E2EL, such as ttft=500ms,tpot=50ms,e2el=10s. Gives goodput."`
	Attainment  float64           `yaml:"attainment,omitempty" group:"Figures" placeholder:"PCT" help:"The share of requests that must meet the SLO."`
	Percentiles []float64         `yaml:"percentiles,omitempty" group:"Figures" placeholder:"P" help:"The percentiles to report besides the median (default: 90,95,99)."`
}

// Check reports an option that is out of range.
func (o Options) Check() error {
	for _, p := range o.Percentiles {
		if !(p >= 0 && p <= 100) {
			return fmt.Errorf("--percentiles must be from 0 to 100, not %g", p)
		}
	}
	switch {
	case !(o.Attainment >= 0 && o.Attainment <= 100):
		return fmt.Errorf("--attainment must be from 0 to 100, not %g", o.Attainment)
	case o.Attainment > 0 && o.Objective.IsZero():
		return errors.New("--attainment needs --objective")
	}
	return nil
}

func (o Options) percentiles() []float64 {
	if len(o.Percentiles) == 0 {
		return []float64{90, 95, 99}
	}
	return o.Percentiles
}
