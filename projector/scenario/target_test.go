package scenario_test

import (
	"reflect"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

func TestATargetChangesOnlyWhatItNames(t *testing.T) {
	source := model.Spec{Model: "m", Device: "a100", TP: 2, KVBits: "fp8"}
	for text, want := range map[string]model.Spec{
		"h200":                           {Model: "m", Device: "h200", TP: 2, KVBits: "fp8"},
		"tp=4":                           {Model: "m", Device: "a100", TP: 4, KVBits: "fp8"},
		"NVIDIA L4, TP=1, weight_bits=4": {Model: "m", Device: "NVIDIA L4", TP: 1, KVBits: "fp8", WeightBits: "4"},
		"eager=false":                    {Model: "m", Device: "a100", TP: 2, KVBits: "fp8", Eager: model.Some(false)},
		"expert-parallel":                {Model: "m", Device: "a100", TP: 2, KVBits: "fp8", ExpertParallel: model.Some(true)},
		"b200,expert-parallel":           {Model: "m", Device: "b200", TP: 2, KVBits: "fp8", ExpertParallel: model.Some(true)},
	} {
		parsed, err := scenario.ParseTarget(text)
		if got := parsed.Over(source); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v; want %+v", text, got, err, want)
		}
	}
}

func TestBadTargetsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                    "write DEVICE",
		"h200,b200":           "write DEVICE",
		"h200,tp=0":           "whole number",
		"h200,tp=2,TP=4":      "given twice",
		"h200,bandwidth=4800": "such as 2x",
		"h200,flops=NaNx":     "such as 2x",
		"h200,price=-1":       "for an hour",
		"h200,bandwdth=2x":    `did you mean "bandwidth"`,
	} {
		parsed, err := scenario.ParseTarget(text)
		if err == nil {
			_, err = perfmodel.Edit(model.Device{}, parsed.Extra)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestEditScalesTheDatasheet(t *testing.T) {
	parsed, err := scenario.ParseTarget("flops=2x,Bandwidth=0.5X")
	if err != nil {
		t.Fatal(err)
	}
	got, err := perfmodel.Edit(model.Device{BF16TFLOPS: 100, FP8TFLOPS: 200, BandwidthGBs: 1000, LinkGBs: 50}, parsed.Extra)
	if want := (model.Device{BF16TFLOPS: 200, FP8TFLOPS: 400, BandwidthGBs: 500, LinkGBs: 50}); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
}
