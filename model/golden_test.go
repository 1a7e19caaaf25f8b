package model_test

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
)

var update = flag.Bool("update", false, "rewrite testdata/projections.txt")

// TestGoldenProjections shows any change in the model's numbers, meant or not.
func TestGoldenProjections(t *testing.T) {
	const file = "testdata/projections.txt"
	on := model.Some(true)
	batches := []struct {
		name  string
		batch model.Batch
	}{
		{"one decode", batch(1, 500, 1)},
		{"many decodes", append(batch(60, 2000, 1), batch(7, 30000, 1)...)},
		{"mixed", append(batch(20, 3000, 1), model.NewRequest(9000, 300))},
		{"prefill", model.Batch{model.NewRequest(0, 6000), model.NewRequest(1000, 2000)}},
		{"speculative", slices.Repeat(model.Batch{{Context: 1500, Tokens: 4, Decoding: true}}, 12)},
	}
	var got strings.Builder
	for _, spec := range []model.Spec{
		{Model: "llama-3.1-8b", Device: "rtx-a6000", TP: 2, Scheduling: "sync"},
		{Model: "llama3-70b", Device: "h100", TP: 4, WeightBits: "fp8", KVBits: "fp8"},
		{Model: "gemma-3-27b", Device: "l40s", WeightBits: "int4", Eager: on},
		{Model: "qwen3-32b", Device: "b200", TP: 2, WeightBits: "nvfp4"},
		{Model: "gpt-oss-120b", Device: "h200", TP: 2},
		{Model: "llama-4-scout", Device: "mi300x", TP: 4, ExpertParallel: on},
		{Model: "deepseek-v3", Device: "h200", TP: 8},
		{Model: "deepseek-v3", Device: "b200", TP: 2, DP: 4, ExpertParallel: on},
		{Model: "qwen3.6-35b-a3b", Device: "b300", TP: 2},
		{Model: "glm-5.2", Device: "h200", TP: 8, PP: 2, KVBits: "fp8"},
		{Model: "deepseek-v4-flash", Device: "b200", DP: 16, ExpertParallel: on, AllToAll: "deepep_low_latency", SpeculativeTokens: model.Some(3)},
	} {
		d := deploy(t, spec)
		fmt.Fprintf(&got, "%s\n", d)
		for _, b := range batches {
			e := costOf(t, nil, d).Price(b.batch)
			terms := e.Breakdown
			fmt.Fprintf(&got, "  %-12s  %.7g ms = linear %.6g + attention %.6g + head %.6g + communication %.6g + overhead %.6g; %.6g FLOPs, %.6g bytes, %s; ideal %.6g ms\n",
				b.name, 1e3*e.Seconds, 1e3*terms.Linear, 1e3*terms.Attention, 1e3*terms.Head, 1e3*terms.Communication, 1e3*terms.Overhead,
				e.FLOPs, e.Bytes, e.Bound, 1e3*ideal(t, d)(b.batch))
		}
	}
	if *update {
		check(t, os.WriteFile(file, []byte(got.String()), 0o644))
	}
	want, err := os.ReadFile(file)
	check(t, err)
	if got.String() != string(want) {
		t.Errorf("the projections have changed; to see how, run go test ./model -run Golden -update, and git diff %s", file)
	}
}
