package check

import (
	"math"

	"stepcheck/model/stats"
	"stepcheck/projector"
)

// A windowTally scores a log of windows, which tells only the model's level.
type windowTally struct {
	level             stats.Ratio
	busy              float64
	failed, unsampled int
}

func (t *windowTally) add(r *projector.Result) {
	switch {
	case r.Unsampled:
		t.unsampled++
	case r.Err != nil:
		t.failed++
	default:
		t.level.Add(r.Decoding())
		t.busy += r.Step.Window.Busy
	}
}

// fill gives every figure of error that of the level. Nothing is scored if the windows are too few for an interval.
func (t *windowTally) fill(score *Score) {
	var f stats.Figures
	level := t.level.Level()
	if !math.IsNaN(level.Low) {
		pct := 100 * (level.Efficiency - 1)
		f = stats.Figures{
			Steps: t.level.Count(), ProjectedS: level.Efficiency * t.busy, ActualS: t.busy,
			BiasPct: pct, MAPEPct: math.Abs(pct), P95APEPct: math.Abs(pct),
		}
		score.EfficiencyRange = []float64{stats.Round(level.Low, 4), stats.Round(level.High, 4)}
	}
	score.Groups, score.Unsampled = []Group{newGroup(whole, "", f, t.failed)}, t.unsampled
}
