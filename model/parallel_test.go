package model_test

import (
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

func experts(dp int) model.Spec {
	return model.Spec{Model: "qwen3-30b-a3b", Device: "h200", DP: dp, ExpertParallel: model.Some(true)}
}

// Only engine 0 was logged, so the steps that waited for another's prefill are part of the error.
func TestDataParallelRunsAreProjectedWithoutCalibration(t *testing.T) {
	for _, c := range []struct {
		log, config string
		tp, dp      int
		limit       float64
	}{
		{"b300-moe/tp1-dp2", "qwen3.6-35b-a3b", 1, 2, 5.8},
		{"b300-moe/tp2-dp4", "qwen3.6-35b-a3b", 2, 4, 4.8},
		{"b300-sparse/tp2-dp2", "deepseek-v4-flash", 2, 2, 10.2},
	} {
		device, err := model.LookupDevice("b300")
		check(t, err)
		d, _, err := model.NewDeployment(config(t, c.config), device, model.Spec{TP: c.tp, DP: c.dp, ExpertParallel: model.Some(true)})
		check(t, err)
		mape := run{steps: stepsOf(t, c.log+".csv")}.where(realTraffic).where(decoding).mape(builtIn(t, nil, d))
		t.Logf("%s: the MAPE of real decode steps is %.1f%%", c.log, mape)
		if !(mape <= c.limit) {
			t.Errorf("%s is over its limit of %g%%", c.log, c.limit)
		}
	}
}

func TestEnginesInLockstepTakeTheSlowestOnesTime(t *testing.T) {
	cost := costOf(t, nil, deploy(t, experts(2)))
	together := func(b model.Batch, peers ...model.Batch) model.Estimate {
		e, err := cost.ProjectWithPeers(t.Context(), b, peers)
		check(t, err)
		return e
	}
	decodes, prefill := batch(8, 2000, 1), batch(1, 0, 4096)
	if alike := together(decodes, decodes); !reflect.DeepEqual(alike, cost.Price(decodes)) {
		t.Errorf("a peer with the same batch gives %+v", alike)
	}
	waits, works := together(decodes, prefill), together(prefill, decodes)
	within(t, "the step of the engine that waits", waits.Seconds, works.Seconds, 0)
	within(t, "its wait", waits.Wait, works.Seconds-cost.Price(decodes).Seconds, exactly)
	// The prefill's engine has half of its experts' work done by the other.
	if works.Wait != 0 || works.Seconds >= cost.Price(prefill).Seconds || together(decodes, nil).Seconds > cost.Price(decodes).Seconds {
		t.Errorf("a lighter peer does not shorten the step: %+v", works)
	}

	dense := costOf(t, nil, deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "h200", DP: 2}))
	e, err := dense.ProjectWithPeers(t.Context(), decodes, []model.Batch{prefill})
	if err != nil || !reflect.DeepEqual(e, likely(t, llama("h200", 1), decodes)) {
		t.Errorf("the engines of a dense model are not independent: %+v, %v", e, err)
	}
}

func TestAFitSeesAStepWithItsPeers(t *testing.T) {
	r := run{name: "lockstep", deployment: deploy(t, experts(2))}
	cost := costOf(t, nil, r.deployment)
	for i := range 200 {
		step := model.Step{Batch: batch(4, 1000+i, 1), Peers: []model.Batch{batch(1, 0, 2000+10*i)}}
		e, err := cost.ProjectWithPeers(t.Context(), step.Batch, step.Peers)
		check(t, err)
		step.Seconds = e.Seconds
		r.steps = append(r.steps, step)
	}
	if fitted := calibrate(t, r).Fits[0].Runs[0]; fitted.HeldOut[0].BeforePct > 1e-6 || fitted.Outliers > 0 {
		t.Errorf("the model misses its own steps: %+v", fitted)
	}
}

func TestDataParallelismSpreadsOnlyTheExperts(t *testing.T) {
	const routed = 2 * 48 * 128 * 3 * 2048 * 768
	within(t, "weights", float64(deploy(t, experts(8)).Memory().WeightBytes), 2*30532122624-routed*7/8, exactly)
}

func TestAllToAllGrowsWithTheTokensOfEveryEngine(t *testing.T) {
	perToken := func(spec model.Spec) float64 {
		return (likely(t, spec, batch(1, 0, 65536)).Breakdown.Communication - likely(t, spec, batch(1, 0, 32768)).Breakdown.Communication) / 32768
	}
	const row = 2 * 48 * 2048 * 2 // bytes of a token, there and back in every layer
	within(t, "seven engines' tokens, against one's", perToken(experts(8))/perToken(experts(2)), 7, 0.35)
	// Of 32 engines, 24 are in other nodes, and each of a node's eight devices fetches for three.
	within(t, "across nodes", perToken(experts(32)), max(3*row/(0.8*50e9), perToken(experts(8))*31/7), 0.1)
	lowLatency := experts(16)
	lowLatency.AllToAll = "deepep_low_latency"
	within(t, "half of a token's eight copies leave the node", perToken(lowLatency), 4*row/(0.8*50e9), 1e-3)
}

func TestTensorParallelismAcrossNodesUsesTheNetwork(t *testing.T) {
	communication := func(device string, tp int) float64 {
		return likely(t, model.Spec{Model: "llama3-70b", Device: device, TP: tp}, batch(1, 0, 8192)).Breakdown.Communication
	}
	// In each of 160 all-reduces, a device exchanges its eighth of the rows with its counterpart.
	const between = 160 * (2*15e-6 + 8192*8192*2/8/(0.8*50e9))
	within(t, "two nodes", communication("h200", 16)-communication("h200", 8), between, 1e-3)
	if rack := communication("gb200", 16); rack > 1.25*communication("gb200", 8) {
		t.Errorf("16 devices of an NVL72 rack take %g s", rack)
	}
}

func TestAPipelineAddsItsSendsToTheWholeModelsTime(t *testing.T) {
	b := batch(1, 0, 4096)
	added := func(tp, pp int) float64 {
		whole := model.Spec{Model: "llama3-70b", Device: "h200", TP: tp}
		staged := whole
		staged.PP = pp
		return likely(t, staged, b).Breakdown.Communication - likely(t, whole, b).Breakdown.Communication
	}
	const sent = 2 * 4096 * 8192 * 2 // the hidden state and the residual
	within(t, "in a node", added(2, 4), 3*(30e-6+sent/2/(0.8*450e9)), 1e-6)
	within(t, "between nodes", added(8, 2), 45e-6+sent/8/(0.8*50e9), 1e-6)
}

func TestADeviceMustStateTheNetworkThatALayoutNeeds(t *testing.T) {
	d := deploy(t, llama("h200", 1))
	d.Device.NetworkGBs = 0
	_, _, err := model.NewDeployment(d.Model, d.Device, model.Spec{TP: 8, PP: 2})
	wantError(t, err, "16 devices take several nodes of 8, and h200 has no network_gbs")
}

func verifying(requests, context, drafted int) model.Batch {
	return slices.Repeat(model.Batch{{Context: context, Tokens: 1 + drafted, Decoding: true}}, requests)
}

func TestTheDrafterRunsOnceForEachToken(t *testing.T) {
	const requests, context, drafted = 4, 996, 3
	const layer, keys = 2 * llamaLayers / 32, requests * 1000 * llamaKV / 32
	small := least(t, model.Spec{Model: "llama-3.2-1b", Device: "h100"}, batch(requests, 999, 1)).Bytes
	for _, c := range []struct {
		method, draft string
		passBytes     float64
	}{
		{"ngram", "", 0},
		{"mtp", "", layer + 2*2*4096*4096 + 2*llamaHead + keys},
		{"eagle", "", layer + 2*2*4096*4096 + 2*llamaHead + keys},
		{"eagle3", "", layer + 2*4*4096*4096 + 2*4096*32000 + keys},
		{"", "meta-llama/Llama-3.2-1B", small},
	} {
		spec, b := llama("h100", 1), verifying(requests, context, drafted)
		without := least(t, spec, b).Bytes
		spec.SpeculativeTokens, spec.SpeculativeMethod, spec.DraftModel = model.Some(drafted), c.method, c.draft
		within(t, c.method+c.draft, least(t, spec, b).Bytes-without, drafted*c.passBytes, exactly)
	}
}

func TestSpeculationIsChosenAsVLLMDoesOrRefusedByName(t *testing.T) {
	for _, c := range []struct{ model, method, draft, want, err string }{
		{model: "deepseek-v3", want: "mtp"},
		{model: "deepseek-v3", method: "deepseek_mtp", draft: "deepseek-ai/DeepSeek-V3", want: "mtp"},
		{model: "llama-3.1-8b", want: "eagle3"},
		{model: "llama-3.1-8b", draft: "example/EAGLE-LLaMA3.1-8B", want: "eagle"},
		{model: "llama-3.1-8b", method: "suffix", want: "ngram"},
		{model: "llama-3.1-8b", method: "draft_model", err: "name the draft model"},
		{model: "llama-3.1-8b", method: "medusa", err: "medusa cannot be modelled"},
		{model: "llama-3.1-8b", method: "egle", err: `did you mean "eagle"`},
	} {
		base := deploy(t, model.Spec{Model: c.model, Device: "h200"})
		d, _, err := model.NewDeployment(base.Model, base.Device, model.Spec{SpeculativeTokens: model.Some(2), SpeculativeMethod: c.method, DraftModel: c.draft})
		if c.err != "" {
			wantError(t, err, c.err)
		} else if d.Speculation.Method != c.want {
			t.Errorf("%+v: got %q and %v", c, d.Speculation.Method, err)
		}
	}
}

func TestADraftModelThatIsNotHereIsLeftOutWithAWarning(t *testing.T) {
	base, b := deploy(t, llama("h200", 1)), verifying(4, 1000, 2)
	d, warnings, err := model.NewDeployment(base.Model, base.Device, model.Spec{SpeculativeTokens: model.Some(2), DraftModel: "lama-3.2-1b"})
	check(t, err)
	within(t, "seconds", costOf(t, nil, d).Price(b).Seconds, costOf(t, nil, base).Price(b).Seconds, 0)
	if len(warnings) != 1 || !strings.Contains(warnings[0].Message, `did you mean "llama-3.2-1b"`) {
		t.Errorf("got %v", warnings)
	}
}

func TestSparseSpeculativeStepsDoNotAllocate(t *testing.T) {
	d := deploy(t, model.Spec{Model: "deepseek-v4-flash", Device: "b200", DP: 2, SpeculativeTokens: model.Some(2)})
	cost, b := costOf(t, nil, d), verifying(8, 5000, 2)
	peers := []model.Batch{batch(1, 0, 500)}
	if n := testing.AllocsPerRun(10, func() { _, _ = cost.ProjectWithPeers(t.Context(), b, peers) }); n > 0 {
		t.Errorf("%g allocations", n)
	}
}

func stepsOf(t *testing.T, log string) (steps []model.Step) {
	reader, err := parse.NewReader(shared(t, "steps/"+log), parse.Options{Name: log})
	check(t, err)
	for {
		var step model.Step
		err := reader.Read(&step)
		if errors.Is(err, io.EOF) {
			return steps
		}
		check(t, err)
		steps = append(steps, step)
	}
}
