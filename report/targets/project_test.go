package targets_test

import (
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/projector/scenario"
	"stepcheck/report/targets"
)

// The targets are twice as fast, within 10%, and cost 20% and 5% more for each token.
func TestTheSourceMayCostLeast(t *testing.T) {
	outcome := func(label string, speedup, spread, cost float64) *scenario.Outcome {
		return &scenario.Outcome{Label: label, Grade: scenario.Grade{Evidence: scenario.Supported}, Times: &scenario.Times{
			Speedup: speedup, SpeedupLow: speedup / spread, SpeedupHigh: speedup * spread, CostPerMillionTokens: model.Some(cost),
		}}
	}
	p := &scenario.Projection{Source: outcome("source", 1, 1, 2), Targets: []*scenario.Outcome{outcome("dear", 2, 1.1, 2.4), outcome("close", 2, 1.1, 2.1)}}
	const want = "the source costs least: 2.00 a million tokens (supported). Too close to call: close."
	if got := targets.Projection(p, nil).Verdict; !strings.HasSuffix(got, want) {
		t.Errorf("got %s", got)
	}
}
