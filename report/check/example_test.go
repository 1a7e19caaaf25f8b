package check_test

import (
	"log"
	"os"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report/check"
)

// A model that is right on decodes and 30% low on the few mixed steps has a small
// overall error, and fails all the same.
func Example() {
	scorer := check.NewScorer()
	add := func(steps int, projected, actual float64, batch ...model.Request) {
		for range steps {
			// In a real program these come from projector.Replay.
			_ = scorer.Add(&projector.Result{Step: model.Step{Batch: batch, Seconds: actual}, Estimate: model.Estimate{Seconds: projected}})
		}
	}
	add(900, 0.01, 0.01, model.NewRequest(500, 1))
	add(100, 0.07, 0.10, model.NewRequest(500, 1), model.NewRequest(0, 800))

	score := scorer.Score(model.Run{Name: "server.log", Detail: model.DetailRequests})
	report := check.Judge([]check.Run{{Score: score, Limits: check.Limits{MaxMAPE: new(check.Percent(10.0))}}}, nil)
	if err := report.Document().WriteText(os.Stdout); err != nil {
		log.Fatal(err)
	}
	// Output:
	// Failed: 1 of 1 run.
	//
	// Failures
	//   server.log
	//     mixed: MAPE 30.0% is over the limit of 10%
	//
	// run and phase  steps  scored  efficiency   MAPE    bias    p95  result
	// server.log     1,000  100.0%       0.842   3.0%   -3.0%  30.0%  FAILED
	//   decode         900  100.0%       1.000   0.0%    0.0%   0.0%  passed
	//   mixed          100  100.0%       0.700  30.0%  -30.0%  30.0%  FAILED
}
