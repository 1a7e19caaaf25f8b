package projector

import (
	"context"
	"errors"
	"math"

	"stepcheck/model"
	"stepcheck/model/stats"
)

// askMix projects the steps that stand for a window. The estimate is that of all of them together.
func askMix(ctx context.Context, p Projector, mix []model.Repeat) (sum model.Estimate, _ error) {
	for _, r := range mix {
		e, err := Ask(ctx, p, r.Batch)
		if err != nil {
			return model.Estimate{}, err
		}
		sum.Seconds += r.Steps * e.Seconds
		sum.Extrapolated = sum.Extrapolated || e.Extrapolated
	}
	return sum, nil
}

// Decoding returns the seconds that a window's requests waited for their tokens, summed. Windows
// are judged by these, since they tell them without bias, and the engine's busy time they do not.
func (r *Result) Decoding() (projected, actual float64) {
	return r.Estimate.Seconds * float64(len(r.Step.Batch)), r.Step.Window.Decoding
}

// Level returns a projector's efficiency on a log of windows, which is all that such a log can tell of it.
func Level(ctx context.Context, source Source, p Projector) (stats.Level, error) {
	var l stats.Ratio
	err := Replay(ctx, source, p, Options{}, func(r *Result) error {
		if r.Step.Window != nil && r.Scored() {
			l.Add(r.Decoding())
		}
		return r.Err
	})
	level := l.Level()
	if err == nil && math.IsNaN(level.Efficiency) {
		err = errors.New("no window caught a request running, so the log does not show how long steps take")
	}
	return level, err
}
