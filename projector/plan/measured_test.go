package plan_test

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/projector/benchmarks"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/testdata/need"
)

// A run is a closed loop at one TP and concurrency.
type run struct {
	tp int
	benchmarks.Played
}

// bestPerGPU returns the run with the most output tokens for each GPU under a limit on TPOT, and that figure.
func bestPerGPU(runs []run, limitMs float64, figures func(run) benchmarks.Figures) (best run, perGPU float64) {
	for _, r := range runs {
		f := figures(r)
		if rate := f.Throughput.Value / float64(r.tp); f.TPOT.Value <= limitMs && rate > perGPU {
			best, perGPU = r, rate
		}
	}
	return best, perGPU
}

func TestModelPicksTheMeasuredTP(t *testing.T) {
	results := lo.Must(benchmarks.Read(t.Context(), []string{need.Shared(t, "data/serving/vllm.csv")}, benchmarks.Given{}, ignore))
	results = lo.Filter(results, func(r benchmarks.Result, _ int) bool { return strings.Contains(r.Labels["model"], "70B") })
	played := lo.Must(benchmarks.PlayAll(t.Context(), results, perfmodel.Flags{}, ignore))
	setups := map[string][]run{}
	for i, r := range results {
		setup := fmt.Sprint(r.Settings.Device, " ", r.Settings.WeightBits, " ", r.Labels["isl"], "/", r.Labels["osl"])
		setups[setup] = append(setups[setup], run{cmp.Or(r.Settings.TP, 1), played[i]})
	}
	measured, projected := func(r run) benchmarks.Figures { return r.Measured }, func(r run) benchmarks.Figures { return r.Projected }
	var cases, right int
	for setup, runs := range setups {
		for _, limitMs := range []float64{10, 15, 20, 25, 30, 40, 50, 75, 100} {
			best, most := bestPerGPU(runs, limitMs, measured)
			if most == 0 {
				continue
			}
			picked, _ := bestPerGPU(runs, limitMs, projected)
			_, got := bestPerGPU(lo.Filter(runs, func(r run, _ int) bool { return r.tp == picked.tp }), limitMs, measured)
			cases++
			if got >= 0.95*most {
				right++
			} else {
				t.Logf("%s under %g ms: TP %d gives %.0f%% of TP %d", setup, limitMs, picked.tp, 100*got/most, best.tp)
			}
		}
	}
	t.Logf("within 5%% of the best in %d of %d cases", right, cases)
	if cases < 100 || 10*right < 9*cases {
		t.Error("that is not nine cases of ten")
	}
}

// The rows were not in the fit. Their token budgets are not known, so this is a rough check.
func TestErrorWithPrefillReplicas(t *testing.T) {
	path := need.Shared(t, "data/serving/disaggregated.csv")
	lines := lo.Must(csv.NewReader(strings.NewReader(string(lo.Must(os.ReadFile(path))))).ReadAll())
	errs := map[string][]float64{}
	for _, line := range lines[1:] {
		row := lo.SliceToMap(lo.Range(len(line)), func(i int) (string, string) { return lines[0][i], line[i] })
		number := func(key string) float64 { return lo.Must(strconv.ParseFloat(row[key], 64)) }
		lengths := func(key string) load.Length {
			return lo.Must(load.ParseLength(fmt.Sprintf("%.0f-%s", 0.8*number(key), row[key])))
		}
		text := os.Expand("$device,expert-parallel,tp=$decode_tp,dp=$decode_dp,replicas=$decode_replicas,"+
			"prefill-replicas=$prefill_replicas,prefill-tp=$prefill_tp,prefill-dp=$prefill_dp", func(key string) string { return row[key] })
		server := lo.Must(problem{model: filepath.Join(filepath.Dir(path), row["config"])}.source().Open(lo.Must(scenario.ParseTarget(text)), ignore))
		concurrency := int(number("concurrency"))
		s := lo.Must(scenario.Run(t.Context(), *server, scenario.Job{NoITL: true, Workload: load.Options{
			Concurrency: concurrency, Requests: 10 * concurrency, PromptTokens: lengths("isl"), OutputTokens: lengths("osl"),
		}}))
		for _, engine := range []string{"all", row["engine"]} {
			errs[engine+" TPOT"] = append(errs[engine+" TPOT"], 100*(s.TPOT.Mean()/number("tpot_ms")-1))
			errs[engine+" TTFT"] = append(errs[engine+" TTFT"], 100*(s.TTFT.Mean()/number("ttft_ms")-1))
		}
	}
	for name, pcts := range errs {
		t.Logf("%s: MAPE %.1f%% and bias %+.1f%% on %d rows", name, lo.MeanBy(pcts, math.Abs), lo.Mean(pcts), len(pcts))
	}
	if lo.MeanBy(errs["all TPOT"], math.Abs) > 25 {
		t.Error("TPOT is off by more than a quarter")
	}
}
