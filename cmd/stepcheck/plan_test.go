package main

import (
	"math"
	"path/filepath"
	"regexp"
	"testing"

	"stepcheck/testdata/need"
)

// At the rate of a plan for a log's own arrivals, whatif must find the same latencies.
func TestPlanAgreesWithWhatif(t *testing.T) {
	log := filepath.Join(need.Root(t), "testdata", "sample", "synthetic.log.gz")
	plans := resultOf[struct {
		Plans []struct {
			Target  string
			TPOT    float64 `json:"tpot_ms"`
			Confirm string  `json:"confirm_command"`
		}
	}](t, 0, "plan", log, "--on", "h200", "--gpus", "2", "--arrival", "trace", "--objective", "tpot=15ms", "--max-num-batched-tokens", "1024").Plans
	speed := regexp.MustCompile(`--speed (\S+)`).FindStringSubmatch(plans[0].Confirm)[1]
	served := resultOf[struct {
		Targets []struct {
			TPOT float64 `json:"p90_tpot_ms"`
		}
	}](t, 0, "whatif", log, "--to", plans[0].Target+",load="+speed+"x").Targets[0]
	if !(math.Abs(served.TPOT/plans[0].TPOT-1) < 0.005) || served.TPOT > 15.05 {
		t.Errorf("%s: a p90 TPOT of %g ms in plan, and %g ms in whatif", plans[0].Target, plans[0].TPOT, served.TPOT)
	}
}
