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
	exact             bool // a histogram times the tokens
}

func (t *windowTally) add(r *projector.Result) {
	switch {
	case r.Unsampled:
		t.unsampled++
	case r.Err != nil:
		t.failed++
	default:
		t.level.Add(r.Decoding())
		t.exact = r.Step.Window.ITL.Count > 0
		t.busy += r.Step.Window.Busy
	}
}

// fill gives every figure of error that of the level. Nothing is scored if the windows are too few to tell it.
func (t *windowTally) fill(score *Score) {
	var f stats.Figures
	level := t.level.Level()
	if level.Low > 0 || t.exact && level.Efficiency > 0 {
		pct := 100 * (level.Efficiency - 1)
		f = stats.Figures{
			Steps: t.level.Count(), ProjectedS: level.Efficiency * t.busy, ActualS: t.busy,
			BiasPct: pct, MAPEPct: math.Abs(pct), P95APEPct: math.Abs(pct),
		}
	}
	if level.Low > 0 {
		score.EfficiencyRange = []float64{stats.Round(level.Low, 4), stats.Round(level.High, 4)}
	}
	score.Groups, score.Unsampled = []Group{newGroup(whole, "", f, t.failed)}, t.unsampled
}
