package scenario_test

import (
	"bytes"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/testdata/need"
)

func to(text string) scenario.Target { return lo.Must(scenario.ParseTarget(text)) }

func whole(*model.Step) {}

// With the log's prefixes each answer is that of a simulation of the target. Without them there is none.
func TestAChangeOfCacheOrRouteNeedsThePrefixes(t *testing.T) {
	shared := load.Options{Rate: 8, Requests: 600, PromptTokens: load.Fixed(4000), PrefixTokens: 3500, Prefixes: 40, OutputTokens: load.Fixed(50)}
	talk := load.Options{Rate: 1, Requests: 300, PromptTokens: load.Fixed(1500), OutputTokens: load.Fixed(100)}
	lo.Must0(talk.Turns.UnmarshalText([]byte("6")))
	for _, c := range []struct {
		source, target string
		workload       load.Options
	}{
		{"", "num-gpu-blocks-override=4000", shared},
		{",enable-prefix-caching=false", "enable-prefix-caching=true", shared},
		{"", "replicas=2,route=prefix", shared},
		{"", "replicas=2,route=sticky", talk},
	} {
		spec := to("h100-sxm,model=llama-3.1-8b" + c.source).Spec
		source, log, _ := simulate(t, spec, scenario.Target{}, c.workload)
		truth, _, _ := simulate(t, spec, to(c.target), c.workload)
		got, want := whatif(t, log, model.Spec{}, whole, to(c.target)).Figure("mean_ttft_ms"), truth.Figure("mean_ttft_ms")
		if !(math.Abs(got/want-1) < 0.05) || math.Abs(source.Figure("mean_ttft_ms")/want-1) < 0.15 {
			t.Errorf("%s: mean TTFT is %.1f ms, want %.1f; the source has %.1f", c.target, got, want, source.Figure("mean_ttft_ms"))
		}
		blind := whatif(t, log, model.Spec{}, func(s *model.Step) { s.Prefixes = nil }, to(c.target))
		if blind.Evidence != scenario.Withheld || !math.IsNaN(blind.Figure("mean_ttft_ms")) {
			t.Errorf("%s, without prefixes: %v", c.target, blind.Grade)
		}
	}
}

// Every prompt begins alike, so sticky would send all to one replica, and call that no change.
func TestStickyNeedsSomethingToKeepApart(t *testing.T) {
	alike := load.Options{Rate: 8, Requests: 100, PromptTokens: load.Fixed(2000), PrefixTokens: 1000, OutputTokens: load.Fixed(20)}
	_, log, _ := simulate(t, to("h100-sxm,model=llama-3.1-8b").Spec, scenario.Target{}, alike)
	a := whatif(t, log, model.Spec{}, whole, to("replicas=2,route=sticky"))
	if a.Evidence != scenario.Withheld || !strings.Contains(a.Because[0], "route=prefix") {
		t.Errorf("got %v", a.Grade)
	}
}

// A replica's log states its cluster, so a target's replicas share the whole load. Taking turns scatters
// each prefix over them, and one log cannot tell what fewer of them would share.
func TestAReplicasLogStandsForItsCluster(t *testing.T) {
	w := load.Options{Rate: 24, Requests: 600, PromptTokens: load.Fixed(4000), PrefixTokens: 3500, Prefixes: 30, OutputTokens: load.Fixed(100)}
	spec := to("h100-sxm,model=llama-3.1-8b,replicas=3,route=prefix").Spec
	_, log, _ := simulate(t, spec, scenario.Target{}, w)
	truth, _, _ := simulate(t, spec, to("replicas=2"), w)
	got, want := whatif(t, log, model.Spec{}, whole, to("replicas=2")).Figure("mean_tpot_ms"), truth.Figure("mean_tpot_ms")
	if !(math.Abs(got/want-1) < 0.15) {
		t.Errorf("mean TPOT is %.1f ms, want %.1f", got, want)
	}
	spec.Route = model.RoundRobin
	_, log, _ = simulate(t, spec, scenario.Target{}, w)
	scattered := whatif(t, log, model.Spec{}, whole, to("replicas=2"))
	if scattered.Evidence != scenario.Withheld {
		t.Errorf("taking turns: %v", scattered.Grade)
	}
}

// Taking turns loses the histories that sticky kept, though each replica gets as many requests as before.
func TestAChangeOfRouteAloneMovesAReplicasRequests(t *testing.T) {
	w := load.Options{Rate: 4, Requests: 800, PromptTokens: load.Fixed(1500), OutputTokens: length("50-150")}
	lo.Must0(errors.Join(w.Turns.UnmarshalText([]byte("8")), w.Think.UnmarshalText([]byte("3s"))))
	spec := to("h100-sxm,model=llama-3.1-8b,replicas=4,route=sticky").Spec
	source, log, _ := simulate(t, spec, scenario.Target{}, w)
	truth, _, _ := simulate(t, spec, to("route=round-robin"), w)
	got, want := whatif(t, log, model.Spec{}, whole, to("route=round-robin")).Ranges["mean_tpot_ms"], truth.Figure("mean_tpot_ms")
	if want < got[0] || want > got[1] || source.Figure("mean_tpot_ms") > got[0] {
		t.Errorf("mean TPOT is %.1f ms, want %.1f; the source has %.1f", got, want, source.Figure("mean_tpot_ms"))
	}
}

// A fit would take fp8 weights for fast kernels, and then promise the gain of fp8 a second time.
func TestAForgottenPrecisionIsNoGain(t *testing.T) {
	w := load.Options{Rate: 8, Requests: 100, PromptTokens: load.Fixed(2000)}
	for _, name := range []string{"llama-3.1-8b", "qwen3-30b-a3b"} { // the second gains less, but its cache is too large
		_, log, _ := simulate(t, to("h200,weight-bits=fp8,model="+name).Spec, scenario.Target{}, w)
		a := whatif(t, bytes.Replace(log, []byte(`"weight_bits":"fp8",`), nil, 1), model.Spec{}, whole, to("weight-bits=fp8"))
		if a.Evidence != scenario.Withheld || !strings.Contains(a.Because[0], "--weight-bits fp8") {
			t.Errorf("%s: got %v", name, a.Grade)
		}
	}
}

// A trial shortens long pauses, and the cache's memory with them. A whole run must still bear out its rate, which
// here is where the histories no longer fit the cache.
func TestARateFoundWithShorterPausesHolds(t *testing.T) {
	job := scenario.Job{Workload: load.Options{PromptTokens: load.Fixed(300), OutputTokens: load.Fixed(10)}, NoITL: true}
	job.Figures.Objective.TTFT = 150 * time.Millisecond
	lo.Must0(errors.Join(job.Workload.Turns.UnmarshalText([]byte("4")), job.Workload.Think.UnmarshalText([]byte("exp:1m"))))
	server := lo.Must(scenario.Open(perfmodel.Flags{}, to("h200,model=llama-3.1-8b").Spec, ignore))
	found := lo.Must(scenario.NewSearch(*server, lo.Must(scenario.Prepare(t.Context(), job)), scenario.Fine).Find(t.Context(), 10, 0.2, 0.02))
	attainment := func(factor float64) float64 {
		job.Workload.Rate, job.Workload.Duration = factor*found.Rate, 15*time.Minute
		return lo.Must(scenario.Run(t.Context(), *server, job)).Attainment().Value
	}
	if at, above := attainment(1), attainment(1.3); found.Rate*180 < 2*scenario.MostOpen || at < 88 || above > 90 {
		t.Errorf("%g conversations a second keep %.1f%%, and 30%% more keep %.1f%%", found.Rate, at, above)
	}
}

func measuredLog(t *testing.T, name string) []byte {
	t.Helper()
	return lo.Must(os.ReadFile(filepath.Join(need.Shared(t, "data/steps"), name)))
}

func TestMeasuredLogsThatCannotAnswer(t *testing.T) {
	for _, c := range []struct{ log, source, because string }{
		{"a6000/chunk-2048-3.log.gz", "rtx-a6000,model=llama-3.1-8b,tp=2,scheduling=sync", "does not show how long requests waited"},
		{"h100/chunk-8196.log.gz", "h100-sxm,model=qwen2.5-32b", "--weight-bits fp8"},
	} {
		a := whatif(t, measuredLog(t, c.log), to(c.source).Spec, whole, to("max-num-batched-tokens=4096"))
		if a.Evidence != scenario.Withheld || !strings.Contains(a.Because[0], c.because) {
			t.Errorf("%s: %v", c.log, a.Grade)
		}
	}
}

// One device has no link, so a faster one must give the very figures of the source.
func TestAChangeThatDoesNothingGivesTheSource(t *testing.T) {
	log := measuredLog(t, "h100/chunk-1024.jsonl.gz")
	source, link := whatif(t, log, model.Spec{}, whole, to("load=1x")), whatif(t, log, model.Spec{}, whole, to("link=2x"))
	if got, want := link.Figure("mean_ttft_ms"), source.Figure("mean_ttft_ms"); !(math.Abs(got/want-1) < 1e-4) {
		t.Errorf("mean TTFT is %g ms, and the source's %g", got, want)
	}
}
