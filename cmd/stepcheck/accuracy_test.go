package main

import (
	"math"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/benchmarks"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/report/check"
	"stepcheck/testdata/need"
)

func ignoreWarning(model.Warning) error { return nil }

// TestAccuracyOnBenchmarks holds the defaults to the largest source that they were fitted to, and prints its figures under -v.
func TestAccuracyOnBenchmarks(t *testing.T) {
	t.Parallel()
	file := need.Shared(t, "data/serving/vllm.csv")
	report := resultOf[check.ResultsReport](t, 0, "check", "--results", file)
	atMost := func(what string, got, limit float64) {
		t.Logf("%s: %.1f%%", what, got)
		if !(got <= limit) {
			t.Errorf("%s is %.2f%%, over %g%%", what, got, limit)
		}
	}
	limits := map[string]float64{"TPOT": 5.1, "TTFT": 14.7, "throughput": 5.5, "speed-up": 6.5}
	for _, figure := range report.Runs {
		atMost(figure.Name, figure.Groups[0].MAPEPct, limits[figure.Name])
	}
	for _, e := range lo.Filter(report.Errors, func(e check.LabelError, _ int) bool { return e.Label == "device" }) {
		atMost("TPOT on "+e.Value, e.Figures["tpot"].MAPEPct, 6.6)
	}
	atMost("wrong winners", 100*float64(report.Winners.Wrong)/float64(report.Winners.Clear), 1.3)

	missed, halfWidth := speedupMargins(t, file, report.Results)
	atMost("speed-ups outside their range", missed, 15)
	atMost("the widest half range", halfWidth, 17)
}

// speedupMargins returns the percentage of the speed-ups between devices that their margin misses, and the greatest half width.
func speedupMargins(t *testing.T, file string, scored []benchmarks.Played) (missed, halfWidth float64) {
	results, err := benchmarks.Read(t.Context(), []string{file}, benchmarks.Given{}, ignoreWarning)
	if err != nil {
		t.Fatal(err)
	}
	type side struct {
		deployment model.Deployment
		ratio      float64 // projected over measured
	}
	experiments := map[string][]side{}
	for i, r := range results {
		server, err := scenario.Open(perfmodel.Flags{}, r.Settings, ignoreWarning)
		if err != nil {
			t.Fatal(err)
		}
		ratio := scored[i].Projected.TPOT.Value / scored[i].Measured.TPOT.Value
		experiments[r.Experiment()] = append(experiments[r.Experiment()], side{*server.Deployment, ratio})
	}
	var outside []bool
	for _, sides := range experiments {
		for _, pair := range lo.CrossJoin2(sides, sides) {
			if pair.A.deployment.Device.ID < pair.B.deployment.Device.ID {
				factor := model.SpeedupMargin(pair.A.deployment, pair.B.deployment, model.Size{}).Time
				outside = append(outside, math.Abs(math.Log(pair.A.ratio/pair.B.ratio)) > math.Log(factor))
				halfWidth = max(halfWidth, 100*(factor-1/factor)/2)
			}
		}
	}
	return 100 * float64(lo.Count(outside, true)) / float64(len(outside)), halfWidth
}
